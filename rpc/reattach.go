package rpc

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"io"
	"io/fs"
	"net"
	"syscall"
	"time"
)

// restartTimeout is how long a call waits for a daemon to listen again.
const restartTimeout = 30 * time.Second

// isCutOff reports whether a call has ended with its daemon, and not with its job.
func isCutOff(err error) bool {
	e, isAnswer := errors.AsType[*Error](err)
	return isAnswer && e.Details["attach"] == "true" || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) || isBrokenWrite(err)
}

// isBrokenWrite tells the EPIPE of a connection from that of a callback's own file.
func isBrokenWrite(err error) bool {
	_, isConn := errors.AsType[*net.OpError](err)
	return isConn && errors.Is(err, syscall.EPIPE)
}

// counting returns events that move p's offsets past each chunk.
func (p *AttachParams) counting(events Events) Events {
	if output := events.Output; output != nil {
		events.Output = func(chunk OutputChunk) error {
			offset := &p.StdoutOffset
			if chunk.Stream == Stderr {
				offset = &p.StderrOffset
			}
			*offset = chunk.Offset + int64(len(chunk.Data))
			return output(chunk)
		}
	}
	return events
}

// isAway reports whether no daemon listens.
func isAway(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED)
}

// afterRestart repeats a call until a daemon that stays has answered it, or none has come in time.
func afterRestart(call func() error) (err error) {
	for deadline := time.Now().Add(restartTimeout); time.Now().Before(deadline); time.Sleep(retryPause) {
		began := time.Now()
		switch err = call(); {
		case isCutOff(err), CodeOf(err) == CodeBackendUnavailable:
			deadline = deadline.Add(time.Since(began))
		case !isAway(err):
			return err
		}
	}
	return err
}

// attachAgain follows a job on the next daemon. If none comes, or that has no such job, it returns the error that has cut the call off.
func (c *Client) attachAgain(ctx context.Context, p *AttachParams, events Events, cutOff error) (result *RunJobResult, _ error) {
	switch err := afterRestart(func() (err error) {
		result, err = c.follow(ctx, *p, events)
		return cmp.Or(context.Cause(ctx), err)
	}); {
	case result != nil:
		return result, nil
	case ctx.Err() != nil:
		cancelling, stop := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer stop()
		_, _ = call[RunJobResult](cancelling, c, "job.cancel", JobParams{JobID: p.JobID}) // No hang-up cancels the job any more.
		return nil, err
	case isAway(err), CodeOf(err) == CodeNotFound:
		return nil, cutOff
	default:
		return nil, err
	}
}

func (c *Client) follow(ctx context.Context, p AttachParams, events Events) (*RunJobResult, error) {
	if events.Output == nil {
		return callOnce[RunJobResult](ctx, c, "job.wait", JobParams{JobID: p.JobID}, events.deliver)
	}
	return callOnce[RunJobResult](ctx, c, "job.attach", p, events.deliver)
}

// NewJobID returns an id such as the runner assigns.
func NewJobID() JobID {
	var random [16]byte
	rand.Read(random[:])
	return JobID("job_" + hex.EncodeToString(random[:]))
}
