package sandbox

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	probeTimeout = 3 * time.Minute
	cgroupHint   = "use the installed daemon, or start agent-runner in a cgroup that it may manage: " +
		"systemd-run --user --scope -p Delegate=yes agent-runner ..."
)

// An observation is what came of the latest attempt to run a command on a backend's default profile.
type observation struct {
	features helperproto.Features
	image    rpc.Digest
	problem  *rpc.Error
}

// NoteStart notes that a command has started in a sandbox of a backend.
func (m *Manager) NoteStart(backend rpc.Backend, image rpc.Digest, s *Sandbox) {
	if cmp.Or(backend.Profile, helperproto.DefaultProfile) == helperproto.DefaultProfile && backend.Image == "" {
		m.observe(backend.Kind, observation{features: s.Features(), image: image})
	}
}

func (m *Manager) observe(kind rpc.BackendKind, o observation) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.seen[kind] = o
}

// Backends describes each backend. If reserve grants it a slot, it first runs `true` in a sandbox of each.
// Otherwise it tells what it has seen before, since a busy runner must still be able to describe itself.
func (m *Manager) Backends(ctx context.Context, reserve func() (release func(), granted bool)) (all []rpc.BackendInfo) {
	profiles, _ := m.Profiles(ctx) // The probes say why there are none.
	m.probing.Lock()
	defer m.probing.Unlock()
	release, granted := reserve()
	defer release()
	for _, kind := range request.Backends {
		if granted {
			m.probe(ctx, kind)
		}
		backend := m.describe(kind)
		if kind != rpc.LocalProcess {
			backend.Profiles = slices.Sorted(maps.Keys(profiles))
		}
		all = append(all, backend)
	}
	return all
}

func (m *Manager) describe(kind rpc.BackendKind) rpc.BackendInfo {
	m.mu.Lock()
	defer m.mu.Unlock()
	o, known := m.seen[kind]
	if !known {
		o.problem = fault.New(rpc.CodeQueueFull, "call again when a job has ended", "the backend %s has not been tried, as jobs hold every slot", kind)
	}
	if o.problem != nil {
		return rpc.BackendInfo{Kind: kind, Problems: []rpc.Error{*o.problem}}
	}
	return rpc.BackendInfo{Kind: kind, Available: true, Image: o.image, Isolation: isolation(o.features), Problems: shortcomings(o.features)}
}

func (m *Manager) probe(ctx context.Context, kind rpc.BackendKind) {
	var features helperproto.Features
	image, err := m.imageToProbe(ctx, kind)
	if err == nil {
		features, err = m.runTrue(ctx, &rpc.RunJobRequest{Backend: rpc.Backend{Kind: kind}}, image)
	}
	switch {
	case ctx.Err() != nil: // The caller has gone, which says nothing about the backend.
	case err != nil:
		m.observe(kind, observation{problem: m.Unavailable(kind, err)})
	default:
		m.observe(kind, observation{features: features, image: image.ID()})
	}
}

// imageToProbe returns the default profile's image, or nil for a backend without any. Where callers can have their own pulled, an empty one will do.
func (m *Manager) imageToProbe(ctx context.Context, kind rpc.BackendKind) (image *Image, _ error) {
	if kind == rpc.LocalProcess {
		return image, nil
	}
	name, err := m.ImageOfProfile(ctx, "")
	if err == nil {
		image, err = m.Imported(ctx, name)
	}
	switch {
	case image != nil || err != nil:
		return image, err
	case len(m.config().Images.Pull) > 0:
		return &Image{}, nil
	}
	return nil, NotImported(name)
}

func (m *Manager) runTrue(ctx context.Context, r *rpc.RunJobRequest, image *Image) (helperproto.Features, error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	limits := request.Effective(rpc.Limits{}, UnderProfile(ctx, m, m.config(), r).Ceilings())
	spec, err := m.SpecFor(r, image, &limits)
	if err != nil {
		return helperproto.Features{}, err
	}
	instance, err := m.Create(ctx, m.withBound(spec))
	if err != nil {
		return helperproto.Features{}, err
	}
	s := New(instance)
	defer m.Destroy(s)
	defer context.AfterFunc(ctx, s.Disconnect)()
	exit, err := s.run(ctx, image, &guestproto.Start{Argv: []string{"true"}, Cwd: ".", Rlimits: s.Rlimits(&limits)})
	failure, refused := errors.AsType[*guestproto.Failure](err)
	switch {
	case refused && failure.Cause == guestproto.CauseNotFound && image != nil:
		err = nil // An image may hold nothing but its one program.
	case refused && failure.Cause != guestproto.CauseSandbox:
		err = fault.From(err, rpc.CodeBackendUnavailable, failure.Hint)
	case err == nil && (exit.Code != 0 || exit.Signal != 0):
		err = fault.New(rpc.CodeBackendUnavailable, "check the default limits", "`true` failed in the sandbox: exit code %d, signal %d", exit.Code, exit.Signal)
	}
	return s.Features(), err
}

// run runs one command in a sandbox that is booting, and drops its output.
func (s *Sandbox) run(ctx context.Context, image *Image, start *guestproto.Start) (none guestproto.Exit, _ error) {
	if err := s.AwaitBoot(ctx); err != nil {
		return none, err
	}
	if err := s.UseImage(ctx, image, ""); err != nil {
		return none, err
	}
	if err := s.SetUp(ctx, &guestproto.Setup{}, nil); err != nil {
		return none, err
	}
	p, err := s.Start(start)
	if err != nil {
		return none, err
	}
	defer p.Close()
	if err := p.Started(ctx); err != nil {
		return none, err
	}
	return p.Wait(func(rpc.Stream, int64, []byte) {})
}

// shortcomings lists what a sandbox with these features does not enforce, each with its remedy.
func shortcomings(f helperproto.Features) (problems []rpc.Error) {
	note := func(hint, format string, args ...any) {
		problems = append(problems, *fault.New(rpc.CodeBackendUnavailable, hint, format, args...))
	}
	if f.Reduced {
		note("leave out --isolation reduced where the host allows user namespaces", "isolation is reduced: there are no namespaces")
	}
	if f.Unfiltered {
		note("install an official release of Firecracker", "this Firecracker runs without a seccomp filter of its own, as a debug build or one against glibc does")
	}
	if f.CgroupProblem != "" {
		note(cgroupHint, "memory, CPU or processes are not limited for the job as a whole: %s", f.CgroupProblem)
	}
	switch {
	case f.DiskProblem != "":
		note("install e2fsprogs and load the loop module, then restart the helper", "limits.disk_mb does not bound what a job writes: %s", f.DiskProblem)
	case !f.Disk:
		note("use the installed daemon", "without the root helper, limits.disk_mb bounds the snapshot, but not what a job writes")
	case f.SharingProblem != "":
		note("load the fuse module, then restart the helper", "no microVM can be live, a sandbox on an image has no checkpoints or forks, and those of any other are whole copies: %s", f.SharingProblem)
	}
	return problems
}
