package files

import (
	"context"
	"io"
	"path"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/live"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/jail/layout"
	"github.com/agent-runner/agent-runner/rpc"
)

// A server is a file server's process, as a stream: a write goes to its stdin, and a read comes from its stdout.
// Once the process has ended, a read returns an error that says how.
type server struct {
	*io.PipeReader
	process *sandbox.Process
	stdout  *io.PipeWriter
	// unwatch ends the watch on the call's context.
	unwatch func() bool
}

// startServer returns a server that is killed once ctx has ended, after what grace then returns. It must be stopped.
func startServer(ctx context.Context, in *live.Use, user string, grace func() time.Duration) (*server, error) {
	cwd := "."
	if path.IsAbs(in.Cwd) || layout.IsFromHome(in.Cwd) { // The server needs no workspace then.
		cwd = "/"
	}
	process, err := in.Start(&guestproto.Start{
		Files: true, Privileged: in.PrivilegedFiles, User: user, Cwd: cwd, Env: []string{"GOMAXPROCS=1"}, Stdin: true, Leftovers: guestproto.KeepRunning,
	})
	if err != nil {
		return nil, err
	}
	if err := process.Started(ctx); err != nil {
		return nil, err
	}
	stdout, written := io.Pipe()
	go func() {
		var ended endedError
		exit, err := process.Wait(func(stream rpc.Stream, _ int64, data []byte) {
			if stream == rpc.Stdout {
				_, _ = written.Write(data) // It fails once the call is over.
			} else {
				ended.stderr = append(ended.stderr, data[:min(len(data), maxStderr-len(ended.stderr))]...)
			}
		})
		if err == nil {
			ended.Exit = exit
			err = &ended
		}
		written.CloseWithError(err)
	}()
	return &server{stdout, process, written, context.AfterFunc(ctx, func() { time.AfterFunc(grace(), process.Close) })}, nil
}

// maxStderr is enough for the first line of a crash.
const maxStderr = 200

func (s *server) Write(data []byte) (int, error) {
	if err := s.process.Input(context.Background(), data, false, func([]byte) {}); err != nil { // The process's end interrupts it.
		if rpc.CodeOf(err) != "" { // The sandbox could not be woken, so no answer would ever come.
			s.stdout.CloseWithError(err)
		}
		return 0, err
	}
	return len(data), nil
}

func (s *server) stop() {
	s.unwatch()
	s.Close()
	s.process.Close()
}
