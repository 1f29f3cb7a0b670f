package sandbox

import (
	"context"
	"time"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// Measure returns what the guest says that it uses. The sandbox must be Running.
func (s *Sandbox) Measure() (load guestproto.Load, _ error) {
	l, err := s.linkIn("measure", Running)
	if err != nil {
		return load, err
	}
	defer time.AfterFunc(answerTimeout, s.Disconnect).Stop()
	stream, answer, err := l.mux.Call(guestproto.EncodeRequest(guestproto.RequestMeasure, nil))
	if err != nil {
		return load, s.explain(context.Background(), err)
	}
	stream.Close()
	return wire.Parse[guestproto.Load](wire.Frame{Payload: answer})
}
