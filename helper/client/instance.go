package client

import (
	"context"
	"os"
	"sync/atomic"

	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
)

// Create has the helper start a guest agent in a new sandbox.
func (c *Client) Create(ctx context.Context, spec helperproto.Spec) (*helperproto.Instance, error) {
	l, answer, guest, err := c.open(ctx, helperproto.Request{Op: helperproto.OpCreate, Spec: spec}, nil)
	if err != nil {
		return nil, err
	}
	instance := c.instanceOn(l, answer.Features)
	instance.Guest = guest
	return instance, nil
}

// Claim takes over a sandbox that an earlier daemon has left, if that still runs. drive is empty if it has none.
func (c *Client) Claim(ctx context.Context, id helperproto.KeepID, drive helperproto.VolumeID) (*helperproto.Claim, error) {
	l, answer, deposit, err := c.open(ctx, helperproto.Request{Op: helperproto.OpClaim, Spec: helperproto.Spec{Keep: id, Drive: drive}}, nil)
	switch {
	case err != nil:
		return nil, err
	case answer.Absent:
		c.keep(l)
		return &helperproto.Claim{Saved: answer.Saved}, nil
	}
	return &helperproto.Claim{Instance: c.instanceOn(l, answer.Features), Deposit: deposit}, nil
}

func (c *Client) instanceOn(l *lease, features helperproto.Features) *helperproto.Instance {
	do := func(r helperproto.Request) error {
		_, _, err := l.call(r, nil, longTimeout)
		return err
	}
	var ended atomic.Bool // The helper has ended the lease by itself.
	leave := func() {
		l.unwatch()
		l.conn.Close()
	}
	return &helperproto.Instance{
		Features: features, OnLost: l.watch, Leave: leave,
		Usage: func() (helperproto.Usage, error) {
			answer, _, err := l.call(helperproto.Request{Op: helperproto.OpUsage}, nil, callTimeout)
			return answer.Usage, err
		},
		Freeze: func() error { return do(helperproto.Request{Op: helperproto.OpFreeze}) },
		Thaw:   func() error { return do(helperproto.Request{Op: helperproto.OpThaw}) },
		Save: func(into helperproto.VolumeID) error {
			err := do(helperproto.Request{Op: helperproto.OpSave, Into: into})
			if err == nil && into == "" {
				ended.Store(true)
				leave()
			}
			return err
		},
		Connect: func() (helperproto.Socket, error) {
			_, guest, err := l.call(helperproto.Request{Op: helperproto.OpConnect}, nil, longTimeout)
			return guest, err
		},
		Deposit: func(f *os.File) error {
			_, _, err := l.call(helperproto.Request{Op: helperproto.OpDeposit}, f, callTimeout)
			return err
		},
		Commit: func(id assets.Digest, in assets.HoldID) ([]helperproto.ImageLayer, error) {
			answer, _, err := l.call(helperproto.Request{Op: helperproto.OpCommit, Spec: helperproto.Spec{Top: id}, Hold: in}, nil, longTimeout)
			return answer.Layers, err
		},
		Teardown: func() error {
			if ended.Load() {
				return nil
			}
			return c.finish(l, helperproto.OpDestroy, longTimeout)
		},
	}
}
