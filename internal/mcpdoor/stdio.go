package mcpdoor

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/agent-runner/agent-runner/internal/unixsock"
)

// patientStdio answers the calls that it has before it takes the end of its input
// for the end, as long as anyone can read that. So requests can be piped in.
type patientStdio struct{}

func (patientStdio) Connect(ctx context.Context) (mcp.Connection, error) {
	conn, err := (&mcp.StdioTransport{}).Connect(ctx)
	return &patientConn{Connection: conn}, err
}

type patientConn struct {
	mcp.Connection
	unanswered sync.Map // by jsonrpc.ID
}

func (c *patientConn) Read(ctx context.Context) (jsonrpc.Message, error) {
	m, err := c.Connection.Read(ctx)
	if request, ok := m.(*jsonrpc.Request); ok && request.IsCall() && request.Method != "subscriptions/listen" { // which has no end
		c.unanswered.Store(request.ID, nil)
	}
	for errors.Is(err, io.EOF) && c.owes() && ctx.Err() == nil && !unixsock.HungUp(int(os.Stdout.Fd())) {
		time.Sleep(20 * time.Millisecond)
	}
	return m, err
}

func (c *patientConn) Write(ctx context.Context, m jsonrpc.Message) error {
	if response, ok := m.(*jsonrpc.Response); ok {
		defer c.unanswered.Delete(response.ID)
	}
	return c.Connection.Write(ctx, m)
}

func (c *patientConn) owes() bool {
	for range c.unanswered.Range {
		return true
	}
	return false
}
