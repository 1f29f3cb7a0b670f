package wire

import (
	"bytes"
	"errors"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
)

func TestBadContentIsNeverTakenForItsEnd(t *testing.T) {
	for input, want := range map[string]error{
		"":                         io.ErrUnexpectedEOF,
		"\x01\x00":                 io.ErrUnexpectedEOF,
		"\x01\x00\x00\x00\x01":     io.ErrUnexpectedEOF,
		"\x01\x00\x00\x00\x01x":    io.ErrUnexpectedEOF,
		"\x01\x00\x80\x00\x01":     ErrProtocol,
		"\x01\xff\xff\xff\xff":     ErrProtocol,
		"\x09\x00\x00\x00\x00":     ErrProtocol,
		"\x03\x00\x00\x00\x00":     ErrProtocol,
		"\x03\x00\x00\x00\x01\x0d": syscall.EACCES,
	} {
		_, read := io.ReadAll(NewConn(bytes.NewBufferString(input)).Content())
		_, copied := io.Copy(io.Discard, NewConn(bytes.NewBufferString(input)).Content())
		if !errors.Is(read, want) || !errors.Is(copied, want) {
			t.Errorf("%q: got %v and %v, want %v", input, read, copied, want)
		}
	}
}

func TestABrokenFileLeavesTheConnectionInStep(t *testing.T) {
	c, long := NewConn(new(bytes.Buffer)), strings.Repeat("abc", Chunk)
	readErr, sendErr := c.SendContent(io.MultiReader(strings.NewReader("x"), iotest.ErrReader(errors.New("odd"))))
	if readErr == nil || sendErr != nil {
		t.Fatalf("got %v and %v", readErr, sendErr)
	}
	readErr, sendErr = c.SendContent(iotest.DataErrReader(strings.NewReader(long)))
	if err := errors.Join(readErr, sendErr, SendJSON(c, FirstFree, 7)); err != nil {
		t.Fatal(err)
	}
	if got, err := io.ReadAll(c.Content()); string(got) != "x" || !errors.Is(err, syscall.EIO) {
		t.Errorf("the broken file gave %q, %v", got, err)
	}
	if got, err := io.ReadAll(c.Content()); string(got) != long || err != nil {
		t.Errorf("the next gave %d bytes, %v", len(got), err)
	}
	f, _ := c.Recv()
	if n, err := Decode[int](f); n != 7 || err != nil {
		t.Errorf("the message is %d, %v", n, err)
	}
	if _, err := Decode[string](f); !errors.Is(err, ErrProtocol) {
		t.Errorf("a message of the wrong type gave %v", err)
	}
	if err := c.Send(FirstFree, make([]byte, MaxPayload+1)); !errors.Is(err, ErrProtocol) {
		t.Errorf("an over-long frame gave %v", err)
	}
}

func TestClosingASocketInterruptsRecv(t *testing.T) {
	ours, theirs, err := Pair()
	if err != nil {
		t.Fatal(err)
	}
	defer theirs.Close()
	go ours.Close()
	if _, err := NewConn(ours).Recv(); !errors.Is(err, os.ErrClosed) {
		t.Errorf("got %v", err)
	}
}

func FuzzReceivedFramesEncodeAsTheyCame(f *testing.F) {
	f.Add([]byte("\x08\x00\x00\x00\x02hi\x09\x00\x00\x00\x00\x01\xff"))
	f.Fuzz(func(t *testing.T, input []byte) {
		var sent bytes.Buffer
		in, out := NewConn(bytes.NewBuffer(input)), NewConn(&sent)
		frame, err := in.Recv()
		for ; err == nil && out.Send(frame.Type, frame.Payload) == nil; frame, err = in.Recv() {
			if !bytes.HasPrefix(input, sent.Bytes()) {
				t.Fatalf("%q became %q", input, sent.Bytes())
			}
		}
		if errors.Is(err, io.EOF) != (sent.Len() == len(input)) {
			t.Fatalf("%v after %d of %d bytes", err, sent.Len(), len(input))
		}
	})
}
