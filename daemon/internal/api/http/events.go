package http

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/escape"
	"github.com/agent-runner/agent-runner/rpc"
)

// heartbeat keeps a proxy from taking a quiet job for a dead connection.
const heartbeat = 15 * time.Second

// An eventStream sends a job's output as server-sent events. An event's id is the two streams' offsets after it.
type eventStream struct {
	w       http.ResponseWriter
	r       *http.Request
	offsets map[rpc.Stream]int64
	partial map[rpc.Stream][]byte // These bytes are the start of a character.
	sending sync.Mutex
	// stopBeating is nil until the stream is open.
	stopBeating func()
}

func newEventStream(x exchange, stdoutOffset, stderrOffset int64) *eventStream {
	return &eventStream{w: x.w, r: x.r, offsets: map[rpc.Stream]int64{rpc.Stdout: stdoutOffset, rpc.Stderr: stderrOffset}, partial: map[rpc.Stream][]byte{}}
}

func (x exchange) output() error {
	id, err := x.job()
	if err != nil {
		return err
	}
	from := rpc.AttachParams{JobID: id}
	if last := x.r.Header.Get("Last-Event-ID"); last != "" {
		if _, err := fmt.Sscanf(last, "%d,%d", &from.StdoutOffset, &from.StderrOffset); err != nil || from.StdoutOffset < 0 || from.StderrOffset < 0 {
			return fault.Invalid("Last-Event-ID", "is not the id of an event")
		}
	}
	if _, err := invoke(x, "job.get", rpc.JobParams{JobID: id}); err != nil { // An error must come before the status is sent.
		return err
	}
	s := newEventStream(x, from.StdoutOffset, from.StderrOffset)
	s.open()
	defer s.close()
	x.Events.Output = s.output
	s.end(invoke(x, "job.attach", from))
	return nil
}

// withProgress is like posted, for a method that answers with events if its parameters ask for them.
func withProgress[P any](method string, status int, streams func(*P) bool) func(exchange) error {
	return func(x exchange) error {
		params, err := fromBody[P](x)
		switch {
		case err != nil:
			return err
		case streams(params):
			return streamEvents(x, method, params)
		}
		return relay(x, method, params, status)
	}
}

// streamEvents answers with a method's events. A refusal that comes before the first still has its own status.
func streamEvents[P any](x exchange, method string, params P) error {
	s := newEventStream(x, 0, 0)
	defer s.close()
	x.Events = rpc.Events{
		Output: s.output,
		Started: func(id rpc.JobID) {
			clear(s.offsets) // A build has many jobs.
			clear(s.partial)
			announce(s, "started", rpc.JobParams{JobID: id})
		},
		Progress: func(p rpc.Progress) { announce(s, "progress", p) },
	}
	result, err := invoke(x, method, params)
	if err != nil && !s.isOpen() {
		return err
	}
	s.end(result, err)
	return nil
}

func announce[T rpc.JobParams | rpc.Progress](s *eventStream, event string, value T) {
	s.open()
	data, _ := codec.Marshal(value)                    // Plain data always encodes.
	_ = s.send("event: %s\ndata: %s\n\n", event, data) // A client that has gone has cancelled the call.
}

func (s *eventStream) isOpen() bool { return s.stopBeating != nil }

// open sends the status and the headers, unless it has done so already.
func (s *eventStream) open() {
	if !s.isOpen() {
		s.w.Header().Set("Content-Type", "text/event-stream")
		s.w.Header().Set("X-Accel-Buffering", "no")
		s.stopBeating = s.keepAlive()
	}
}

func (s *eventStream) close() {
	if s.isOpen() {
		s.stopBeating()
	}
}

// end sends the last event, with what a method has returned.
func (s *eventStream) end(data []byte, err error) {
	s.open()
	event := "result"
	if err != nil {
		event = "failure"                                              // Browsers keep the name "error" for themselves.
		data, _ = codec.Marshal(fault.From(err, rpc.CodeInternal, "")) // An error is plain data, which always encodes.
	}
	_ = s.send("event: %s\ndata: %s\n\n", event, data) // A client that has gone needs no answer.
}

func (s *eventStream) keepAlive() (stop func()) {
	done, ticker := make(chan struct{}), time.NewTicker(heartbeat)
	var beating sync.WaitGroup
	beating.Go(func() {
		defer ticker.Stop()
		for s.send(":\n\n") == nil {
			select {
			case <-ticker.C:
			case <-done:
				return
			}
		}
	})
	return func() {
		close(done)
		beating.Wait()
	}
}

func (s *eventStream) output(chunk rpc.OutputChunk) error {
	if err := context.Cause(s.r.Context()); err != nil { // Stored output is sent without a look at the context.
		return err
	}
	s.open()
	text := slices.Concat(s.partial[chunk.Stream], chunk.Data)
	whole := escape.WholeLen(text)
	s.partial[chunk.Stream], s.offsets[chunk.Stream] = text[whole:], chunk.Offset+int64(len(chunk.Data))
	data, err := codec.Marshal(struct {
		rpc.OutputChunk
		Text string `json:"text"`
	}{chunk, strings.ToValidUTF8(string(text[:whole]), "\uFFFD")})
	if err != nil {
		return err
	}
	return s.send("event: output\nid: %d,%d\ndata: %s\n\n", s.offsets[rpc.Stdout], s.offsets[rpc.Stderr], data)
}

func (s *eventStream) send(format string, args ...any) error {
	s.sending.Lock()
	defer s.sending.Unlock()
	if _, err := fmt.Fprintf(s.w, format, args...); err != nil {
		return err
	}
	return http.NewResponseController(s.w).Flush()
}
