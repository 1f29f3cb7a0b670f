package network

import (
	"errors"
	"io"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/mux/muxtest"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// agreeable returns a guest's end whose daemon refuses port 0, and passes every other stream to the test.
func agreeable(t *testing.T) (*mux.Mux, <-chan *mux.Stream) {
	t.Helper()
	served := make(chan *mux.Stream, 2*guestproto.MaxConnections)
	guest, _ := muxtest.Pair(t, func(s *mux.Stream, request []byte) {
		call, _ := wire.Parse[guestproto.Call](wire.Frame{Payload: request})
		if call.Port != 0 {
			served <- s
		}
		go func() { _ = s.Answer(wire.Encode(&guestproto.Reply{Refused: call.Port == 0})) }()
	})
	return guest, served
}

// bridged returns the program's end of a new connection.
func bridged(t *testing.T, cs *connections, guest *mux.Mux) *os.File {
	t.Helper()
	c, err := cs.open(guest, &guestproto.Call{Port: 1})
	program, ours, errPair := wire.Pair()
	if err := errors.Join(err, errPair); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { program.Close() })
	cs.bridge(c, socket{ours})
	return program
}

func TestAtTheLimitOnlyAConnectionThatHasFinishedWritingGivesWay(t *testing.T) {
	var cs connections
	guest, served := agreeable(t)
	if _, err := cs.open(guest, &guestproto.Call{}); !errors.Is(err, unix.ECONNREFUSED) {
		t.Errorf("a refused connection: %v", err)
	}
	program, finished := bridged(t, &cs, guest), <-served
	for range guestproto.MaxConnections - 1 {
		if _, err := cs.open(guest, &guestproto.Call{Port: 1}); err != nil {
			t.Fatal(err)
		}
	}
	if _, err := cs.open(guest, &guestproto.Call{Port: 1}); !errors.Is(err, guestproto.ErrTooManyConnections) {
		t.Errorf("one more: %v", err)
	}
	var n Network
	n.mux.Store(guest)
	if _, err := n.ask(&guestproto.Call{}); err != nil {
		t.Errorf("a question beside them: %v", err)
	}
	_ = socket{program}.CloseWrite()
	cs.awaitUploads()
	if _, err := cs.open(guest, &guestproto.Call{Port: 1}); err != nil {
		t.Fatalf("in the place of the finished one: %v", err)
	}
	<-finished.Gone()
}

func TestWhatAProgramWroteLastIsSentBeforeTheWaitEnds(t *testing.T) {
	var cs connections
	guest, served := agreeable(t)
	program, stream := bridged(t, &cs, guest), <-served
	c := cs.all[0]
	const size = 100 << 10 // more than the first window
	if _, err := program.Write(make([]byte, size)); err != nil {
		t.Fatal(err)
	}
	program.Close()
	go func() { _, _ = io.Copy(io.Discard, stream) }()
	cs.awaitUploads()
	if sent, ended := c.stream.Sent(); sent != size || !ended {
		t.Errorf("%d bytes were sent, and their end: %v", sent, ended)
	}
}
