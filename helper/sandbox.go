package helper

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys/unixsock"
)

// This file has the handlers of the requests that are about one sandbox.

func (l *lease) create(ctx context.Context, c *call) (err error) {
	if err := c.Limits.Check(l.config.Limits); err != nil && !c.IsForLayers() { // The builder chooses those limits.
		return err
	}
	if c.Keep != "" {
		if err := l.takePlace(ctx, c.Keep); err != nil {
			return err
		}
		if err := l.kept.empty(); err != nil {
			return err
		}
	}
	if c.Kind == helperproto.MicroVM && !c.Resume { // A boot takes long enough for its job to be cancelled. Half a resume would lose the guest.
		var stop func()
		ctx, stop = unixsock.UntilHangUp(ctx, l.conn)
		defer stop()
	}
	if c.Resume {
		ctx = context.WithoutCancel(ctx)
	}
	if l.sandbox, err = l.pool.Create(ctx, c.Spec); err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	l.spec, c.reply.Features, c.out = c.Spec, l.sandbox.Features, l.sandbox.Guest
	if l.kept != nil {
		l.kept.sandbox, l.kept.spec = l.sandbox, l.spec
		if !c.Resume && unixsock.Gone(l.conn) { // Nothing has run in it, so no daemon will want it.
			return cmp.Or(l.kept.empty(), io.EOF)
		}
		return nil
	}
	l.free = l.sandbox.Destroy
	return nil
}

func (l *lease) takePlace(ctx context.Context, id helperproto.KeepID) error {
	ctx, stop := unixsock.UntilHangUp(ctx, l.conn)
	defer stop()
	place, err := l.keeper.take(ctx, id)
	if err != nil {
		return err
	}
	l.kept, l.free = place, func() error {
		place.leave()
		return nil
	}
	return nil
}

func (l *lease) claim(ctx context.Context, c *call) error {
	if err := l.takePlace(ctx, c.Keep); err != nil {
		return err
	}
	if l.kept.sandbox == nil {
		_, err := l.volumes.Saved(c.Drive)
		l.state, c.reply.Absent, c.reply.Saved = idle, true, err == nil
		return l.end()
	}
	l.sandbox, l.spec, c.reply.Features = l.kept.sandbox, l.kept.spec, l.kept.sandbox.Features
	if l.kept.deposit == nil {
		return nil
	}
	fd, err := unix.FcntlInt(l.kept.deposit.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err == nil {
		c.out = os.NewFile(uintptr(fd), "deposit")
	}
	return err
}

func (l *lease) deposit(_ context.Context, c *call) error {
	if l.kept == nil {
		return errors.New("the sandbox is not kept")
	}
	l.kept.deposit, c.in = c.in, l.kept.deposit
	return nil
}

// answer tells the daemon of a failure that is no fault of the request's, so that the lease goes on.
func (l *lease) answer(c *call, what string, err error) error {
	if err != nil {
		l.warn(what, err)
		c.reply, c.out = helperproto.Refusal(err), nil
	}
	return nil
}

func (l *lease) usage(_ context.Context, c *call) (err error) {
	c.reply.Usage, err = l.sandbox.Usage()
	return l.answer(c, "cannot account for a job", err)
}

func (l *lease) freeze(_ context.Context, c *call) error {
	return l.answer(c, "cannot freeze a sandbox", l.sandbox.Freeze())
}

func (l *lease) thaw(_ context.Context, c *call) error {
	return l.answer(c, "cannot thaw a sandbox", l.sandbox.Thaw())
}

// save ends the lease on a microVM that it has saved to its own drive, so that no daemon can claim what has ended.
func (l *lease) save(ctx context.Context, c *call) error {
	if l.kept != nil && !l.spec.MaySave { // The daemon that gave it a secret may not be the one that asks.
		return l.answer(c, "cannot save a microVM", errors.New("its memory may hold a secret"))
	}
	if err := l.sandbox.Save(c.Into); err != nil || c.Into != "" {
		return l.answer(c, "cannot save a microVM", err)
	}
	l.state = idle
	return l.destroy(ctx, c)
}

func (l *lease) connect(_ context.Context, c *call) (err error) {
	c.out, err = l.sandbox.Connect()
	return l.answer(c, "cannot connect to a sandbox", err)
}

func (l *lease) commit(_ context.Context, c *call) (err error) {
	c.reply.Layers, err = l.sandbox.Commit(c.Top, c.Hold)
	return err
}

func (l *lease) destroy(context.Context, *call) (err error) {
	if l.kept != nil {
		err = l.kept.empty()
	}
	if err := errors.Join(err, l.end()); err != nil {
		return err
	}
	l.pool.Refill(l.spec) // only now, so that building the next jail takes no CPU from this job
	return nil
}
