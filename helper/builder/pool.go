package builder

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys/unixsock"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// A Pool builds jails ahead of their jobs. Each job that ends asks for a jail like
// its own, so the pool follows the load and needs no list of sizes. A warm sandbox
// is new like any other: it has seen no job, and serves only one.
type Pool struct {
	builder *Builder
	log     *slog.Logger
	keep    time.Duration

	mu       sync.Mutex
	warm     []*warmSandbox // the oldest first
	building int
	size     int // zero once the Pool is closed
	// work counts the warm sandboxes, from Refill until they are taken or destroyed.
	work sync.WaitGroup
}

type warmSandbox struct {
	*helperproto.Instance
	spec   helperproto.Spec
	host   layout.HostStamp // taken just before the sandbox was built
	expiry *time.Timer
}

// NewPool returns a Pool that keeps at most size warm sandboxes, each for at most keep.
func NewPool(b *Builder, size int, keep time.Duration, log *slog.Logger) *Pool {
	if err := b.etc.Watch(); err != nil {
		log.Warn("cannot watch /etc, so some jobs start later", "cause", err)
	}
	return &Pool{builder: b, log: log, size: size, keep: keep}
}

// Create is Builder.Create, from a warm sandbox if the pool has one of that spec.
func (p *Pool) Create(ctx context.Context, spec helperproto.Spec) (*helperproto.Instance, error) {
	alike := func(s *warmSandbox) bool { return s.spec == spec }
	for s := p.remove(alike); s != nil; s = p.remove(alike) {
		if p.isCurrent(s) {
			p.work.Done()
			s.Features.Warm = true
			return s.Instance, nil
		}
		p.destroy(s)
	}
	sandbox, err := p.builder.Create(ctx, spec)
	if err != nil && spec.Kind != helperproto.MicroVM && !spec.NewDrive && p.discard(always) { // the warm sandboxes may have held the last uid, or the room
		return p.builder.Create(ctx, spec)
	}
	return sandbox, err
}

// isCurrent reports whether the agent still runs, and a new jail would see the same host.
func (p *Pool) isCurrent(s *warmSandbox) bool {
	return !unixsock.Gone(s.Guest) && s.host == layout.StampHost(p.builder.options.Toolchains) && p.builder.etc.Refresh() == nil
}

// Refill builds a warm sandbox in the background. An image, a layer,
// a mount or a volume may be dropped, so only plain jails on the host's programs are built ahead.
func (p *Pool) Refill(spec helperproto.Spec) {
	p.mu.Lock()
	defer p.mu.Unlock()
	alike := p.building
	for _, s := range p.warm {
		if s.spec == spec {
			alike++
		}
	}
	if spec.Kind == helperproto.HostJail && spec.Layer == "" && !spec.Persistent() && !spec.HasSources() && !spec.Live && alike < p.size {
		p.building++
		p.work.Add(1)
		go p.build(spec)
	}
}

func (p *Pool) build(spec helperproto.Spec) {
	host := layout.StampHost(p.builder.options.Toolchains)
	instance, err := p.builder.Create(context.Background(), spec)
	p.mu.Lock()
	p.building--
	if err != nil { // the next job will meet that error too, and report it
		p.work.Done()
	} else {
		s := &warmSandbox{Instance: instance, spec: spec, host: host}
		s.expiry = time.AfterFunc(p.keep, func() { p.discard(func(other *warmSandbox) bool { return other == s }) })
		p.warm = append(p.warm, s)
	}
	p.mu.Unlock()
	p.discard(func(*warmSandbox) bool { return len(p.warm) > p.size })
}

// remove takes out the oldest warm sandbox that matches, or returns nil. It calls match with the lock held.
func (p *Pool) remove(match func(*warmSandbox) bool) *warmSandbox {
	p.mu.Lock()
	defer p.mu.Unlock()
	i := slices.IndexFunc(p.warm, match)
	if i < 0 {
		return nil
	}
	s := p.warm[i]
	s.expiry.Stop()
	p.warm = slices.Delete(p.warm, i, i+1)
	return s
}

func (p *Pool) destroy(s *warmSandbox) {
	defer p.work.Done()
	if err := s.Destroy(); err != nil {
		p.log.Error("cannot destroy a sandbox", "cause", err)
	}
}

// discard destroys warm sandboxes for as long as one matches, and reports whether any did.
func (p *Pool) discard(match func(*warmSandbox) bool) (some bool) {
	for s := p.remove(match); s != nil; s = p.remove(match) {
		p.destroy(s)
		some = true
	}
	return some
}

func always(*warmSandbox) bool { return true }

// Close destroys the warm sandboxes, and waits for those that are being built.
func (p *Pool) Close() {
	p.mu.Lock()
	p.size = 0
	p.mu.Unlock()
	p.discard(always)
	p.work.Wait()
}
