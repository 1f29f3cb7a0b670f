package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/metrics"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox/layer"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/helper/client"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// A Provider builds the host's half of sandboxes: the root helper does, or this process itself.
type Provider interface {
	Create(context.Context, helperproto.Spec) (*helperproto.Instance, error)
	// Profiles describes the operator's profiles.
	Profiles(context.Context) (map[string]helperproto.Profile, error)
	// Images returns the first of the operator's images that has one of the names, if any does. Without names it returns all.
	Images(ctx context.Context, names []string) ([]helperproto.Image, error)
	// Hold describes a layer and those beneath it. Unless in is empty, it keeps them until EndHold.
	Hold(ctx context.Context, in assets.HoldID, top assets.Digest) ([]helperproto.ImageLayer, error)
	EndHold(context.Context, assets.HoldID) error
	Load(context.Context) (helperproto.Load, error)
	// OpenMounts opens sources for a Spec to name. The helper uses the rights of the caller on the connection, and this process its own.
	OpenMounts(ctx context.Context, caller syscall.Conn, sources []helperproto.Source) (*helperproto.Mounts, error)
	// RemoveVolume deletes the Drive of a Spec, if it is there.
	RemoveVolume(context.Context, helperproto.VolumeID) error
	// CopyVolume makes a drive that has what another has now, and shares its blocks. With memory, the copy of a microVM that is saved is saved too.
	CopyVolume(ctx context.Context, from, to helperproto.VolumeID, memory bool) error
	// ForgetMemory leaves the drive of a saved microVM with only its files.
	ForgetMemory(context.Context, helperproto.VolumeID) error
	// Borrowed returns the bytes of the host that some copies keep together.
	Borrowed(ctx context.Context, copies []helperproto.VolumeID) (int64, error)
}

// A Manager opens sandboxes, and knows what each backend can do on this host.
type Manager struct {
	Provider
	config  func() *config.Config
	metrics *metrics.Metrics
	log     *slog.Logger
	// helper and layers are nil unless the Provider is the root helper.
	helper *client.Client
	layers *layer.Cache

	gauge          gauge
	boundsTogether atomic.Bool
	// retired keeps a second Close from starting the helper again through its socket.
	retired atomic.Bool

	probing sync.Mutex
	mu      sync.Mutex
	seen    map[rpc.BackendKind]observation
}

// NewManager returns a Manager, which must be closed once its sandboxes are.
func NewManager(p Provider, current func() *config.Config, counts *metrics.Metrics, log *slog.Logger) *Manager {
	m := &Manager{Provider: p, config: current, metrics: counts, log: log, seen: map[rpc.BackendKind]observation{}}
	if helper, ok := p.(*client.Client); ok {
		m.helper = helper
		m.layers = layer.NewCache(helper, func() layer.Bounds {
			c := current().Layers
			return layer.Bounds{Count: c.Max, Idle: time.Duration(c.KeepSeconds) * time.Second}
		}, log)
	}
	return m
}

// HasHelper reports whether the root helper builds the sandboxes.
func (m *Manager) HasHelper() bool { return m.helper != nil }

// Open returns a sandbox that is booting.
func (m *Manager) Open(ctx context.Context, spec helperproto.Spec) (*Sandbox, error) {
	instance, err := m.Create(ctx, m.withBound(spec))
	if err != nil {
		return nil, err
	}
	return m.adopt(spec, instance), nil
}

// Resume returns the instance of a microVM that goes on from where it was saved, for Sandbox.Reconnect.
func (m *Manager) Resume(ctx context.Context, spec helperproto.Spec) (*helperproto.Instance, error) {
	spec.Resume = true
	return m.Create(ctx, m.withBound(spec))
}

// Claim takes over a sandbox that an earlier daemon has left with the helper, which the Manager must have.
func (m *Manager) Claim(ctx context.Context, id helperproto.KeepID, drive helperproto.VolumeID) (*helperproto.Claim, error) {
	return m.helper.Claim(ctx, id, drive)
}

// OpenOnLayer is like Open, but the sandbox may start with a layer of the caller's that is like the snapshot.
// The plan has what the sandbox still lacks of the snapshot.
func (m *Manager) OpenOnLayer(ctx context.Context, spec helperproto.Spec, caller store.Caller, files *snapshot.Snapshot) (*Sandbox, *fstree.Plan, error) {
	if m.layers != nil && !spec.HasUsers() { // The files of a layer have only one owner.
		if instance, plan := m.layers.Create(ctx, caller, m.withBound(spec), files); instance != nil {
			return m.adopt(spec, instance), plan, nil
		}
	}
	s, err := m.Open(ctx, spec)
	return s, fstree.NewPlan(nil, files.Entries, nil), err
}

func (m *Manager) adopt(spec helperproto.Spec, instance *helperproto.Instance) *Sandbox {
	if m.helper != nil && spec.Kind == helperproto.HostJail && !spec.Live {
		m.metrics.Pooled(instance.Features.Warm)
	}
	return New(instance)
}

// Destroy closes a sandbox. A failure is only logged, as no caller could mend it.
func (m *Manager) Destroy(s *Sandbox) {
	if err := s.Close(); err != nil {
		m.log.Error("cannot destroy a sandbox", "cause", err)
	}
}

// ForgetLayers drops a caller's layers, after a sandbox could not bring one up to date.
func (m *Manager) ForgetLayers(caller store.Caller) {
	if m.layers != nil {
		m.layers.Forget(caller)
	}
}

// Reconfigure applies a configuration that has been reloaded.
func (m *Manager) Reconfigure() {
	m.gauge.expire()
	if m.layers != nil {
		m.layers.Trim()
	}
}

// Close gives up the layers and the idle connections to the helper. A daemon has the helper retire.
func (m *Manager) Close() {
	if m.helper != nil {
		m.layers.Close()
		if m.boundsTogether.Load() && !m.retired.Swap(true) { // A restart of the daemon then also brings a helper that has read its configuration anew.
			ctx, cancel := context.WithTimeout(context.Background(), loadTimeout)
			defer cancel()
			_ = m.helper.Retire(ctx) // It may have stopped already.
		}
		m.helper.Close()
	}
}

const namespaceRemedies = "install the agent-runner package, whose root helper and AppArmor profile provide user namespaces, " +
	`or accept less with --isolation reduced ([jail] isolation = "reduced")`

// Unavailable explains why a backend has given no sandbox.
func (m *Manager) Unavailable(kind rpc.BackendKind, err error) *rpc.Error {
	if problem := Explained(err, rpc.CodeBackendUnavailable, ""); problem != nil {
		return problem
	}
	var hint string
	switch {
	case rpc.CodeOf(err) != "":
		return fault.From(err, rpc.CodeBackendUnavailable, "")
	case m.helper != nil:
		hint = fault.HelperHint
	case kind != rpc.LocalProcess:
	case m.config().Jail.Isolation == config.IsolationReduced:
		hint = "use a host that allows user namespaces"
	default:
		hint, err = namespaceRemedies, fmt.Errorf("%w (%s); %s", err, namespaceObstacle(), namespaceRemedies)
	}
	return fault.New(rpc.CodeBackendUnavailable, hint, "cannot build a sandbox: %v", err)
}

// Explained returns the provider's own account of a failure, or nil if err holds none.
func Explained(err error, code rpc.Code, hint string) *rpc.Error {
	problem, ok := errors.AsType[*helperproto.Problem](err)
	if !ok {
		return nil
	}
	if problem.HostDisk != "" {
		code = rpc.CodeStoreFailed
	}
	e := fault.New(code, cmp.Or(problem.Hint, hint), "%s", problem.Message)
	if problem.Console != "" {
		return fault.With(e, "console", fault.Tail(problem.Console))
	}
	return e
}

// namespaceObstacle guesses what forbids user namespaces.
func namespaceObstacle() string {
	for _, setting := range []struct{ name, forbidding string }{
		{"kernel.apparmor_restrict_unprivileged_userns", "1"},
		{"kernel.unprivileged_userns_clone", "0"},
		{"user.max_user_namespaces", "0"},
	} {
		value, _ := os.ReadFile("/proc/sys/" + strings.ReplaceAll(setting.name, ".", "/")) // Most kernels lack some of these settings.
		if strings.TrimSpace(string(value)) == setting.forbidding {
			return "the host forbids user namespaces: " + setting.name + " is " + setting.forbidding
		}
	}
	return "the host may forbid user namespaces, as containers do"
}

// MissingProgramHint says how to get a program into the sandbox. near is the
// guest's suggestion, if it has one.
func (m *Manager) MissingProgramHint(kind rpc.BackendKind, program, near string) string {
	if kind != rpc.LocalProcess {
		return cmp.Or(near, "a job sees its workspace and the image: check the name, or choose a backend.image that has it")
	}
	if strings.Contains(program, "/") {
		return "a job sees its workspace, the host's /usr, its mounts and the configured toolchains: check the path, and the result's excluded"
	}
	return cmp.Or(near, "`agent-runner exec` brings the programs on your PATH, unless you give --no-tools; a request names a program's directory in mounts and environment.path")
}
