package e2b

import (
	"cmp"
	"context"
	"crypto/rand"
	"math"
	"net/http"
	"path"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// A sandbox's timeout is its lifetime. A pause takes that away, and a resume gives it a new one.

const defaultTimeout = 5 * time.Minute

func timeoutOf(field string, seconds *int64) (time.Duration, error) {
	switch {
	case seconds == nil:
		return defaultTimeout, nil
	case *seconds < 0 || *seconds > math.MaxInt32:
		return 0, fault.Invalid(field, "must be from 0 to %d seconds, not %d", math.MaxInt32, *seconds)
	}
	return time.Duration(*seconds) * time.Second, nil
}

// milliseconds returns a lifetime or a timeout that is never zero, which would mean none.
func milliseconds(d time.Duration) *int64 { return new(max(d.Milliseconds(), 1)) }

func (c client) setLifetime(ctx context.Context, id rpc.SandboxID, ms *int64) error {
	return tell(ctx, c.call, "sandbox.update", rpc.SandboxUpdateParams{ID: id, LifetimeMS: ms})
}

// change calls do with a sandbox whose state no other request changes meanwhile.
func (c client) change(ctx context.Context, id rpc.SandboxID, do func(*sandbox) error) error {
	done, err := c.turns.take(ctx, string(id))
	if err != nil {
		return err
	}
	defer done()
	b, err := c.load(ctx, id)
	if err != nil {
		return err
	}
	return do(b)
}

// changeRunning is like change, and answers the request.
func (x exchange) changeRunning(do func(*sandbox) error) error {
	return x.noContent(x.change(x.r.Context(), x.id(), func(b *sandbox) error {
		if !b.isRunning() {
			return fault.New(rpc.CodeConflict, "connect to it, which resumes it", "the sandbox %s is paused", b.ID)
		}
		return do(b)
	}))
}

func (x exchange) setTimeout() error {
	p, err := fromBody[struct {
		Timeout *int64 `json:"timeout"`
	}](x)
	if err != nil {
		return err
	}
	if p.Timeout == nil {
		return fault.Invalid("timeout", "is required")
	}
	timeout, err := timeoutOf("timeout", p.Timeout)
	if err != nil {
		return err
	}
	return x.changeRunning(func(b *sandbox) error { return x.setLifetime(x.r.Context(), b.ID, milliseconds(timeout)) })
}

func (x exchange) refresh() error {
	p, err := fromBody[struct {
		Duration *int64 `json:"duration"`
	}](x)
	if err != nil {
		return err
	}
	timeout, err := timeoutOf("duration", p.Duration)
	if err != nil {
		return err
	}
	return x.changeRunning(func(b *sandbox) error { return x.extend(x.r.Context(), b, timeout) })
}

// extend gives a running sandbox a timeout, unless it has a longer one.
func (c client) extend(ctx context.Context, b *sandbox, timeout time.Duration) error {
	if time.Until(*b.ExpiresAt) >= timeout {
		return nil
	}
	return c.setLifetime(ctx, b.ID, milliseconds(timeout))
}

func (x exchange) pause() error {
	p, err := fromBody[struct {
		Memory *bool `json:"memory"`
		// RequireHealthyGuest always holds: a pause fails unless the guest agent answers.
		RequireHealthyGuest bool `json:"requireHealthyGuest"`
	}](x)
	if err != nil {
		return err
	}
	method := "sandbox.pause"
	if isFalse(p.Memory) {
		method = "sandbox.stop"
	}
	ctx := context.WithoutCancel(x.r.Context()) // After half a pause, the next use would wake it.
	return x.noContent(x.change(ctx, x.id(), func(b *sandbox) error {
		if !b.isRunning() {
			return fault.New(rpc.CodeConflict, "", "the sandbox %s is paused already", b.ID)
		}
		if err := x.extend(ctx, b, defaultTimeout); err != nil { // Its timeout must not come during the pause.
			return err
		}
		err := tell(ctx, x.call, method, rpc.SandboxIDParams{ID: b.ID})
		if err == nil {
			return x.setLifetime(ctx, b.ID, new(int64))
		}
		_ = x.setLifetime(ctx, b.ID, milliseconds(time.Until(*b.ExpiresAt))) // The first error is what the client needs to hear.
		if rpc.CodeOf(err) == rpc.CodeConflict {                             // Clients take that status for a sandbox that is paused.
			return web.WithStatus(http.StatusServiceUnavailable, err)
		}
		return err
	}))
}

func (x exchange) connect() error {
	p, err := fromBody[struct {
		Timeout   *int64  `json:"timeout"`
		Memory    *bool   `json:"memory"`
		CPUCount  lacking `json:"cpuCount"`
		MemoryMB  lacking `json:"memoryMB"`
		AutoPause lacking `json:"autoPause"`
	}](x)
	if err != nil {
		return err
	}
	timeout, err := timeoutOf("timeout", p.Timeout)
	if err := cmp.Or(err, refuseGiven(map[string]lacking{"cpuCount": p.CPUCount, "memoryMB": p.MemoryMB, "autoPause": p.AutoPause})); err != nil {
		return err
	}
	ctx := x.r.Context()
	return x.change(ctx, x.id(), func(b *sandbox) (err error) {
		status := http.StatusCreated
		switch {
		case b.isRunning() && path.Base(x.r.URL.Path) == "resume":
			return fault.New(rpc.CodeConflict, "", "the sandbox %s is running already", b.ID)
		case b.isAwake():
			status, err = http.StatusOK, x.extend(ctx, b, timeout)
		case b.isRunning():
			status, err = http.StatusOK, x.resume(ctx, b, true, max(timeout, time.Until(*b.ExpiresAt)))
		default:
			err = x.resume(ctx, b, !isFalse(p.Memory), timeout)
		}
		if err != nil {
			return err
		}
		return reply(x, status, x.connectionTo(b))
	})
}

// resume lets a sandbox that is not awake run until a timeout. After an error it is as it was.
func (c client) resume(ctx context.Context, b *sandbox, withMemory bool, timeout time.Duration) error {
	ctx, id := context.WithoutCancel(ctx), rpc.SandboxIDParams{ID: b.ID}
	if !withMemory {
		if err := tell(ctx, c.call, "sandbox.stop", id); err != nil {
			return err
		}
	}
	if err := c.setLifetime(ctx, b.ID, milliseconds(timeout+2*readyTimeout)); err != nil { // No sandbox ever runs without one.
		return err
	}
	info, err := ask[rpc.SandboxInfo](ctx, c.call, "sandbox.resume", id)
	if err != nil {
		before := new(int64)
		if b.isRunning() {
			before = milliseconds(time.Until(*b.ExpiresAt))
		}
		_ = c.setLifetime(ctx, b.ID, before) // The first error is what the client needs to hear.
		return err
	}
	if !withMemory || b.State == rpc.SandboxStopped || info.Notice != "" {
		_ = c.startAgain(ctx, b) // The context never ends.
	}
	return c.setLifetime(ctx, b.ID, milliseconds(timeout))
}

// running returns a sandbox for the use of its services. See wake.
func (c client) running(ctx context.Context, id rpc.SandboxID, mayResume bool) (*sandbox, error) {
	b, err := c.load(ctx, id)
	if err != nil {
		return nil, unlessGone(id, err)
	}
	return c.wake(ctx, b, mayResume)
}

// wake returns a sandbox that runs. It resumes a paused one only if that has asked for it. For a mere look, it resumes none.
func (c client) wake(ctx context.Context, b *sandbox, mayResume bool) (*sandbox, error) {
	switch {
	case b.isAwake(), b.isRunning() && !mayResume:
		return b, nil
	case !b.isRunning() && (!b.AutoResume || !mayResume):
		return nil, notRunning(b.ID, isPaused)
	}
	return b, unlessGone(b.ID, c.change(ctx, b.ID, func(b *sandbox) error {
		switch {
		case b.isAwake():
			return nil
		case b.isRunning():
			return c.resume(ctx, b, true, time.Until(*b.ExpiresAt))
		case b.AutoResume:
			return c.resume(ctx, b, true, max(defaultTimeout, time.Duration(b.TimeoutMS)*time.Millisecond))
		}
		return notRunning(b.ID, isPaused)
	}))
}

// whileRunning returns the context for a request to a sandbox's services. That ends a while after a pause, or the request would wait for a resume.
func (c client) whileRunning(ctx context.Context, id rpc.SandboxID) (_ context.Context, done func()) {
	ctx, end := context.WithCancelCause(ctx)
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(heartbeat):
			}
			if b, err := c.load(ctx, id); err == nil && !b.isRunning() {
				end(notRunning(id, isPaused))
			}
		}
	}()
	return ctx, func() { end(nil) }
}

type forked struct {
	Sandbox connection `json:"sandbox"`
}

// fork makes all of the sandboxes, or none.
func (x exchange) fork() error {
	p, err := fromBody[struct {
		Timeout *int64 `json:"timeout"`
		Count   *int64 `json:"count"`
	}](x)
	if err != nil {
		return err
	}
	const most = 100
	ctx, count := x.r.Context(), *cmp.Or(p.Count, new(int64(1)))
	if count < 1 || count > most {
		return fault.Invalid("count", "must be from 1 to %d, not %d", most, count)
	}
	timeout, errTimeout := timeoutOf("timeout", p.Timeout)
	parent, err := x.load(ctx, x.id())
	if err := cmp.Or(errTimeout, err); err != nil {
		return err
	}
	if err := x.checkBackend(parent.Backend.Kind); err != nil {
		return err
	}
	params := rpc.SandboxForkParams{ID: parent.ID}
	for range count {
		params.IDs = append(params.IDs, x.newID(rand.Text()))
	}
	forks, err := ask[rpc.SandboxForks](ctx, x.call, "sandbox.fork", params)
	if err != nil {
		return err
	}
	var children []forked
	var beginning errgroup.Group
	for i := range forks.Sandboxes {
		b := sandboxOf(&forks.Sandboxes[i])
		children = append(children, forked{x.connectionTo(b)})
		beginning.Go(func() error {
			hasProcesses := parent.State != rpc.SandboxStopped && b.Backend.Kind == rpc.Firecracker && b.Notice == ""
			if hasProcesses || b.timeToStart() == 0 {
				return x.setLifetime(ctx, b.ID, milliseconds(timeout))
			}
			if err := x.setLifetime(ctx, b.ID, milliseconds(timeout+b.timeToStart())); err != nil {
				return err
			}
			if err := x.startAgain(ctx, b); err != nil {
				return err
			}
			return x.setLifetime(ctx, b.ID, milliseconds(timeout))
		})
	}
	if err := beginning.Wait(); err != nil {
		for _, id := range params.IDs {
			x.discard(ctx, id)
		}
		return err
	}
	return reply(x, http.StatusCreated, children)
}
