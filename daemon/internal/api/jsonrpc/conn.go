// Package jsonrpc is the transport for JSON-RPC 2.0 on a stream, one message a line.
//
// The end of a client's input is not the end of its calls: it may have closed
// only its own half, and still be reading. They are cancelled when it hangs up.
package jsonrpc

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/agent-runner/agent-runner/daemon/internal/api"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/sys/unixsock"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// maxCalls is how many messages of one connection are served at once. Further
	// ones stay unread meanwhile.
	maxCalls = 1024
	// finalReplyTimeout is how long a client gets to read its replies from a runner that stops.
	finalReplyTimeout = 5 * time.Second
	// hangUpPoll is how often a connection that is not being read is looked at.
	hangUpPoll = 100 * time.Millisecond
)

var errHungUp = errors.New("the caller hung up")

type session struct {
	conn   net.Conn
	lines  *bufio.Reader
	server *api.Server
	caller auth.Caller
	hangUp context.CancelCauseFunc

	writeMu sync.Mutex
	order   order
}

// Serve answers one client, and closes its connection. When stopping ends, it
// takes no further calls, and returns once those that it has are answered.
func Serve(stopping context.Context, conn net.Conn, server *api.Server, caller auth.Caller) {
	growStack()
	defer conn.Close()
	ctx, hangUp := context.WithCancelCause(context.WithoutCancel(stopping))
	defer hangUp(errHungUp)
	s := &session{conn: conn, server: server, caller: caller, hangUp: hangUp}
	connected, refusal := server.Connect(caller)
	if refusal != nil {
		_ = conn.SetWriteDeadline(time.Now().Add(finalReplyTimeout)) // The connection is open.
		s.send(failure(nil, numberOurs, refusal))
		return
	}
	defer connected.Release()
	defer context.AfterFunc(stopping, func() { // These calls fail only on a closed connection.
		_ = conn.SetReadDeadline(time.Now())
		_ = conn.SetWriteDeadline(time.Now().Add(finalReplyTimeout))
	})()

	var calls sync.WaitGroup
	slots := make(chan struct{}, maxCalls)
	s.lines = bufio.NewReader(conn)
	for {
		held := server.Allowances.Messages.Hold(caller)
		line, refusal, err := readLine(s.lines, held)
		whole := len(line) > 0 && (err == nil || errors.Is(err, io.EOF))
		if whole {
			refusal = held.Take(api.CallWeight)
		}
		if refusal != nil || !whole {
			held.Release()
			if refusal != nil { // Sending here holds up a client that does not read.
				s.send(refuse(line, refusal))
			}
		} else if answer, input := s.prepare(line, held); input != nil {
			more := s.serveUpload(ctx, stopping, answer, input)
			held.Release()
			if !more {
				break
			}
		} else {
			s.acquire(ctx, slots)
			calls.Go(func() {
				defer func() { <-slots }()
				defer held.Release()
				growStack()
				if reply := answer(ctx); reply != nil {
					s.send(reply)
				}
			})
		}
		if err != nil {
			break
		}
	}
	if stopping.Err() == nil {
		go s.awaitHangUp() // The goroutine ends with the connection.
	}
	calls.Wait()
}

// growStack takes at once the stack that decoding JSON needs. Growing it on the way
// means several copies, each of which has to adjust every frame.
//
//go:noinline
func growStack() {
	var room [12 << 10]byte
	runtime.KeepAlive(&room)
}

// acquire waits for a slot. Nothing is read meanwhile, so it has to look for a hang-up.
func (s *session) acquire(ctx context.Context, slots chan<- struct{}) {
	for {
		select {
		case slots <- struct{}{}:
			return
		default:
		}
		select {
		case slots <- struct{}{}:
			return
		case <-time.After(hangUpPoll):
			if socket, ok := s.conn.(syscall.Conn); ok && ctx.Err() == nil {
				s.hangUpIf(unixsock.Gone(socket))
			}
		}
	}
}

func (s *session) hangUpIf(gone bool) {
	if gone {
		s.hangUp(errHungUp)
	}
}

// awaitHangUp waits in the poller, which wakes it at each change of the socket's state.
func (s *session) awaitHangUp() {
	socket, ok := s.conn.(syscall.Conn)
	if !ok { // A pipe cannot be half closed.
		s.hangUpIf(true)
		return
	}
	raw, err := socket.SyscallConn()
	s.hangUpIf(err != nil || raw.Read(func(fd uintptr) bool { return unixsock.HungUp(int(fd)) }) == nil)
}

// send writes one message. A client that cannot be written to is gone.
func (s *session) send(message []byte) bool {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	_, err := s.conn.Write(append(message, '\n'))
	s.hangUpIf(err != nil)
	return err == nil
}

// readLine returns a line without the white space and byte-order mark around
// it. It drops one that it must refuse, so that the next can be served.
func readLine(r *bufio.Reader, held *auth.Hold) (line []byte, refusal *rpc.Error, err error) {
	for err = bufio.ErrBufferFull; errors.Is(err, bufio.ErrBufferFull); {
		var part []byte
		switch part, err = r.ReadSlice('\n'); {
		case refusal != nil:
		case len(line)+len(part) > codec.MaxMessage:
			refusal = fault.TooLarge("the message", codec.MaxMessage, "bytes")
		case len(line) > 0:
			refusal = held.Take(len(part))
		}
		line = append(line, part...)
		if refusal != nil {
			line = nil
			held.Release()
		}
	}
	return bytes.TrimSpace(bytes.TrimPrefix(line, []byte("\uFEFF"))), refusal, err
}

// order lines up a connection's ordered calls, job by job. The zero value is ready.
type order struct {
	mu sync.Mutex
	// last is closed when a job's latest call has returned.
	last map[rpc.JobID]chan struct{}
}

// join takes the next place for the job in params. await waits for its turn, and pass ends that.
func (o *order) join(params []byte) (await, pass func()) {
	var p rpc.JobParams
	_ = json.Unmarshal(params, &p, lenient) // The method says what is wrong with its parameters.
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.last == nil {
		o.last = map[rpc.JobID]chan struct{}{}
	}
	previous, own := o.last[p.JobID], make(chan struct{})
	o.last[p.JobID] = own
	await = func() {
		if previous != nil {
			<-previous
		}
	}
	return await, func() {
		close(own)
		o.mu.Lock()
		defer o.mu.Unlock()
		if o.last[p.JobID] == own {
			delete(o.last, p.JobID)
		}
	}
}
