package job

import (
	"context"
	"errors"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// lacksImage reports whether the job will make a sandbox on an image that it does not have yet.
func (j *job) lacksImage() bool {
	return j.image == nil && j.request.Backend.Kind != rpc.LocalProcess
}

// findImage gives the job its image, unless that must be pulled first. A job that runs in another's sandbox has that one's.
func (j *job) findImage(ctx context.Context) *failure {
	switch {
	case j.step != nil:
		j.image = j.step.Image
	case j.host != nil:
		j.image = j.host.image
	case j.live != nil:
		j.image = j.live.Sandbox.Image()
	case j.lacksImage():
		wanted, err := j.service.Images.Find(ctx, j.run.Caller, j.request.Backend, j.state.Image)
		j.image = wanted.Image
		return j.imageFailure(err)
	}
	return nil
}

// An imageError is why a job has not got its image.
type imageError struct{ error }

func (j *job) imageFailure(err error) *failure {
	switch {
	case err == nil:
		return nil
	case rpc.CodeOf(err).IsPolicy():
		return denied(fault.From(err, rpc.CodeImageDenied, ""))
	}
	return j.unavailable(err)
}

// enqueue is its placement's. A job whose image must be pulled waits for that first, so that it holds no slot meanwhile.
func (j *job) enqueue() (wait func() error) {
	if j.lacksImage() {
		return func() error {
			if err := j.obtainImage(); err != nil {
				return err
			}
			return j.enqueue()()
		}
	}
	inLine := j.place.enqueue()
	if j.image == nil || j.hasSlotAtOnce || j.step != nil || j.host != nil || j.live != nil {
		return inLine
	}
	return func() error {
		if err := inLine(); err != nil {
			return err
		}
		_, err := j.service.Sandboxes.Hold(j.ctx, "", j.image.Top)
		if problem, ok := errors.AsType[*helperproto.Problem](err); ok && problem.NoLayer { // It has been removed while the job waited.
			return j.obtainImage()
		}
		return nil // The sandbox meets any other error too.
	}
}

func (j *job) obtainImage() (err error) {
	switch j.image, err = j.service.Images.Obtain(j.queued, j.run.Caller, j.request.Backend, j.state.Image, j.progress); {
	case err == nil:
		return nil
	case j.queued.Err() != nil:
		return context.Cause(j.queued)
	}
	return imageError{err}
}
