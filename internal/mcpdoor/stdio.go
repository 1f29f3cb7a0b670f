package mcpdoor

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"slices"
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
	sound, filter := io.Pipe()
	go func() { filter.CloseWithError(passSoundLines(filter)) }()
	conn, err := (&mcp.IOTransport{Reader: sound, Writer: os.Stdout}).Connect(ctx)
	return &patientConn{Connection: conn}, err
}

// maxLine is past what the runner takes, so that it is the one to refuse.
const maxLine = 64 << 20

// passSoundLines answers a line that is no message itself, since the SDK would end the session for it.
func passSoundLines(to io.Writer) error {
	lines := bufio.NewScanner(os.Stdin)
	for lines.Buffer(nil, maxLine); lines.Scan(); {
		line := bytes.TrimSpace(bytes.TrimPrefix(lines.Bytes(), []byte("\uFEFF")))
		_, err := jsonrpc.DecodeMessage(line)
		switch {
		case len(line) == 0:
			continue
		case err == nil, line[0] == '[' && json.Valid(line):
			_, err = to.Write(slices.Concat(line, []byte("\n")))
		case json.Valid(line):
			_, err = os.Stdout.WriteString(`{"jsonrpc":"2.0","id":null,"error":{"code":-32600,"message":"not a message of JSON-RPC 2.0"}}` + "\n")
		default:
			_, err = os.Stdout.WriteString(`{"jsonrpc":"2.0","id":null,"error":{"code":-32700,"message":"not JSON: send each message on one line"}}` + "\n")
		}
		if err != nil {
			return err
		}
	}
	return lines.Err()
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
