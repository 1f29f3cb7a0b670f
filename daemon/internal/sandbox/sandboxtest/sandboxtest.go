// Package sandboxtest provides fake instances for tests. Each holds a guest in memory that speaks
// the real protocol over a net.Pipe, so it works under testing/synctest. The test plays its processes.
package sandboxtest

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
)

// A Provider creates fake instances. Set its fields before the first Create.
type Provider struct {
	// OnCreate, unless nil, is called by Create, which it can hold or fail.
	OnCreate func(context.Context, helperproto.Spec) error
	// OnBoot, unless nil, is called before a guest says hello, which it can hold until Guest.Gone
	// is closed. If it returns a *guestproto.Failure, the guest sends that instead. Any other error is a crash.
	OnBoot func(*Guest) error
	// OnStart, unless nil, is called before a process is reported as started, which it can hold until
	// Guest.Gone is closed. If it returns a *guestproto.Failure, the process does not start. Any other error is a crash.
	OnStart func(*Process) error

	started chan *Process
	live    atomic.Int64
}

// maxUnclaimed is how many started processes can wait in the channel of Provider.Started. One more holds its guest up.
const maxUnclaimed = 1024

// NewProvider returns a Provider whose instances boot at once. Under synctest, call it inside the bubble.
func NewProvider() *Provider { return &Provider{started: make(chan *Process, maxUnclaimed)} }

// Create returns an instance whose guest has begun to boot.
func (p *Provider) Create(ctx context.Context, spec helperproto.Spec) (*helperproto.Instance, error) {
	if p.OnCreate != nil {
		if err := p.OnCreate(ctx, spec); err != nil {
			return nil, err
		}
	}
	ours, theirs := net.Pipe()
	g := newGuest(p, theirs)
	p.live.Add(1)
	g.running.Go(g.run)
	teardown := sync.OnceValue(func() error {
		g.Crash()
		g.running.Wait()
		p.live.Add(-1)
		return nil
	})
	return &helperproto.Instance{Guest: Socket{ours}, Usage: g.readUsage, Teardown: teardown}, nil
}

// Profiles returns no profiles.
func (p *Provider) Profiles(context.Context) (none map[string]helperproto.Profile, _ error) {
	return none, nil
}

// Images returns no images.
func (p *Provider) Images(context.Context, []string) (none []helperproto.Image, _ error) {
	return none, nil
}

// Hold finds no layers.
func (p *Provider) Hold(context.Context, assets.HoldID, assets.Digest) (none []helperproto.ImageLayer, _ error) {
	return none, nil
}

// EndHold does nothing, as there are no layers.
func (p *Provider) EndHold(context.Context, assets.HoldID) error { return nil }

// Load returns no load.
func (p *Provider) Load(context.Context) (none helperproto.Load, _ error) { return none, nil }

// OpenMounts fails, as no fake instance has files.
func (p *Provider) OpenMounts(context.Context, syscall.Conn, []helperproto.Source) (*helperproto.Mounts, error) {
	return nil, errors.ErrUnsupported
}

// RemoveVolume does nothing, as no fake instance has a drive.
func (p *Provider) RemoveVolume(context.Context, helperproto.VolumeID) error { return nil }

// CopyVolume fails, as no fake instance has a drive.
func (p *Provider) CopyVolume(context.Context, helperproto.VolumeID, helperproto.VolumeID, bool) error {
	return errors.ErrUnsupported
}

// ForgetMemory does nothing, as no fake instance is saved.
func (p *Provider) ForgetMemory(context.Context, helperproto.VolumeID) error { return nil }

// Borrowed returns zero, as there are no copies.
func (p *Provider) Borrowed(context.Context, []helperproto.VolumeID) (int64, error) { return 0, nil }

// Started yields each process that has started, in any instance. It runs until the test calls its Exit, or it is killed.
func (p *Provider) Started() <-chan *Process { return p.started }

// Live returns how many instances have been created and not destroyed.
func (p *Provider) Live() int { return int(p.live.Load()) }

// A Socket makes a helperproto.Socket of a connection that has no descriptor.
type Socket struct{ net.Conn }

// SyscallConn fails, so bytes are copied where they would be spliced.
func (Socket) SyscallConn() (syscall.RawConn, error) { return nil, errors.ErrUnsupported }
