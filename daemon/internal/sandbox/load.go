package sandbox

import (
	"context"
	"errors"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// Measure returns what the guest says that it uses. The sandbox must be Running.
// A process can hold up the guest's look at its memory, so a late answer fails this call alone.
func (s *Sandbox) Measure(ctx context.Context) (load guestproto.Load, _ error) {
	l, err := s.linkIn("measure", Running)
	if err != nil {
		return load, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, answerTimeout, errors.New("the guest agent has not answered in time"))
	defer cancel()
	stream, err := l.mux.Open(guestproto.EncodeRequest(guestproto.RequestMeasure, nil))
	if err != nil {
		return load, s.explain(ctx, err)
	}
	defer stream.Close()
	defer context.AfterFunc(ctx, func() { stream.Close() })()
	answer, err := stream.AwaitAnswer()
	if err != nil {
		return load, s.explain(ctx, err)
	}
	load, err = wire.Parse[guestproto.Load](wire.Frame{Payload: answer})
	return guestproto.Load{CPU: max(load.CPU, 0), MemoryBytes: max(load.MemoryBytes, 0), DiskBytes: max(load.DiskBytes, 0)}, err
}
