package mcp

import (
	"bytes"
	"context"
	"strings"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/agent-runner/agent-runner/internal/escape"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	progressEvery = time.Second
	progressBytes = 200
)

// A progress holds what a long call reports to its client: the job's id and the end of its output.
type progress struct {
	mu   sync.Mutex
	job  rpc.JobID
	tail []byte
}

// reportProgress sends progress notifications for r until stop is called. It returns nil if the client asked for none.
func reportProgress(ctx context.Context, r *mcp.CallToolRequest) (_ *progress, stop func()) {
	token := r.Params.GetProgressToken()
	if token == nil {
		return nil, func() {}
	}
	p, done, began := &progress{}, make(chan struct{}), time.Now()
	var reporting sync.WaitGroup
	reporting.Go(func() {
		for {
			select {
			case <-time.After(progressEvery):
				// If the client is gone, the call is cancelled anyway.
				_ = r.Session.NotifyProgress(ctx, &mcp.ProgressNotificationParams{
					ProgressToken: token, Progress: time.Since(began).Round(time.Millisecond).Seconds(), Message: p.message(),
				})
			case <-done:
				return
			}
		}
	})
	return p, func() {
		close(done)
		reporting.Wait()
	}
}

func (p *progress) message() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.job == "" {
		return "working"
	}
	text := bytes.TrimSpace(p.tail)
	line := strings.ToValidUTF8(string(text[bytes.LastIndexAny(text, "\r\n")+1:]), "")
	return strings.TrimSuffix(string(p.job)+": "+escape.Text(line), ": ")
}

func (p *progress) events() rpc.Events {
	if p == nil {
		return rpc.Events{}
	}
	return rpc.Events{
		Started: func(id rpc.JobID) {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.job = id
		},
		Output: func(chunk rpc.OutputChunk) error {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.tail = append(p.tail, chunk.Data[max(len(chunk.Data)-progressBytes, 0):]...)
			p.tail = p.tail[max(len(p.tail)-progressBytes, 0):]
			return nil
		},
	}
}
