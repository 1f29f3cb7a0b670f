package jsonrpc

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"syscall"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/agent-runner/agent-runner/daemon/internal/api"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/sys/unixsock"
	"github.com/agent-runner/agent-runner/rpc"
)

// The bytes of a transfer travel raw, each piece after a line that announces its length. A client sends none until it is
// asked to, and a connection whose upload has failed halfway is read no further. So no file is ever taken for calls.

// fileStreams returns the streams of the call with an id. input is nil unless the call is an upload.
func (s *session) fileStreams(id jsontext.Value, input *upload) api.FileStreams {
	streams := api.FileStreams{Output: download{s, id}, Event: func(event rpc.FileEvent) error {
		event.RequestID = orNull(id)
		if !s.send(notification(rpc.NotifyFileEvent, event)) {
			return errHungUp
		}
		return nil
	}}
	if input != nil {
		streams.Input = input
	}
	return streams
}

// A download sends what is written to it.
type download struct {
	*session
	id jsontext.Value
}

func (d download) Write(data []byte) (int, error) {
	if len(data) == 0 {
		return 0, nil
	}
	header := notification(rpc.NotifyData, rpc.DataHeader{RequestID: orNull(d.id), Bytes: int64(len(data))})
	d.writeMu.Lock()
	defer d.writeMu.Unlock()
	_, err := (&net.Buffers{append(header, '\n'), data}).WriteTo(d.conn)
	d.hangUpIf(err != nil)
	if err != nil {
		return 0, errHungUp
	}
	return len(data), nil
}

// An upload reads the bytes that follow a call.
type upload struct {
	lines *bufio.Reader
	// ask tells the client to begin.
	ask          func()
	asked, whole bool
	left         int64 // of the piece that was last announced
}

func (s *session) newUpload(id jsontext.Value) *upload {
	return &upload{lines: s.lines, ask: func() { s.send(notification(rpc.NotifyReady, rpc.Ready{RequestID: orNull(id)})) }}
}

func (u *upload) Read(p []byte) (n int, err error) {
	if !u.asked {
		u.asked = true
		u.ask()
	}
	if u.left == 0 && !u.whole {
		err = u.readHeader()
	}
	if u.whole {
		return 0, io.EOF
	}
	if err == nil {
		n, err = u.lines.Read(p[:min(int64(len(p)), u.left)])
		u.left -= int64(n)
	}
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}

func (u *upload) readHeader() error {
	line, err := u.lines.ReadSlice('\n')
	if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
		return err
	}
	var header struct {
		Method string `json:"method"`
		Params struct {
			Bytes *int64 `json:"bytes"`
		} `json:"params"`
	}
	if err != nil || json.Unmarshal(line, &header) != nil || header.Method != rpc.NotifyData || header.Params.Bytes == nil || *header.Params.Bytes < 0 {
		return fault.Invalid("bytes", `before each piece of an upload, want the line {"jsonrpc":"2.0","method":%q,"params":{"bytes":N}}`, rpc.NotifyData)
	}
	u.left, u.whole = *header.Params.Bytes, *header.Params.Bytes == 0
	return nil
}

// serveUpload answers the call that has the connection's input to itself. It reports whether messages follow.
func (s *session) serveUpload(ctx, stopping context.Context, answer answer, u *upload) (more bool) {
	served := make(chan struct{})
	defer close(served)
	go s.pollForHangUp(stopping, served)
	s.send(answer(ctx))
	return !u.asked || u.whole
}

// pollForHangUp notices a client that goes while its upload is waiting for the sandbox, and so is not being read.
func (s *session) pollForHangUp(stopping context.Context, served <-chan struct{}) {
	for {
		select {
		case <-served:
			return
		case <-time.After(hangUpPoll):
		}
		if socket, ok := s.conn.(syscall.Conn); ok {
			s.hangUpIf(unixsock.Gone(socket))
			continue
		}
		s.hangUpIf(s.conn.SetReadDeadline(time.Time{}) != nil) // A pipe refuses that once its other end is closed.
		if stopping.Err() != nil {
			_ = s.conn.SetReadDeadline(time.Now()) // This restores the deadline of a runner that stops.
		}
	}
}
