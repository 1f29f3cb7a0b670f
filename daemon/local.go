package daemon

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"time"

	systemd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/image/fetch"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	guestagent "github.com/agent-runner/agent-runner/guest-agent"
	"github.com/agent-runner/agent-runner/helper/builder"
	helperconfig "github.com/agent-runner/agent-runner/helper/config"
	"github.com/agent-runner/agent-runner/helper/sources"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

func init() {
	if guestagent.Wanted() {
		os.Exit(guestagent.Main())
	}
	if fetch.Wanted() {
		os.Exit(fetch.Main())
	}
}

// localSandboxes builds sandboxes in this process. It sets up at the first, so
// that a Runner which only reads its store touches no cgroup.
type localSandboxes struct {
	// current returns the configuration in force, whose [jail] never changes.
	current func() *config.Config
	store   *store.Store
	// helperConfig is the file with the profiles, or "" for the installed one.
	helperConfig string
	// importing has the layers be made for the operator's own images.
	importing bool
	log       *slog.Logger

	sources sources.Table

	mu sync.Mutex
	// Images are the operator's, so the sandboxes on them have a builder of their own.
	onHost, onImages *builder.Builder
	profiles         *helperconfig.Config
}

func (l *localSandboxes) Create(ctx context.Context, spec helperproto.Spec) (*helperproto.Instance, error) {
	ready := l.imageBuilder
	if spec.Kind == helperproto.HostJail {
		ready = l.hostBuilder
	}
	l.mu.Lock()
	builder, err := ready()
	l.mu.Unlock()
	if err != nil {
		return nil, fault.From(fmt.Errorf("cannot prepare for sandboxes: %w", err), rpc.CodeBackendUnavailable, "")
	}
	return builder.Create(ctx, spec)
}

func (l *localSandboxes) Profiles(context.Context) (map[string]helperproto.Profile, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.loadProfiles(); err != nil {
		return nil, err
	}
	return l.profiles.Profiles.Describe(), nil
}

// images returns the builder of the sandboxes on images.
func (l *localSandboxes) images() (*builder.Builder, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.imageBuilder()
}

func (l *localSandboxes) Images(_ context.Context, names []string) ([]helperproto.Image, error) {
	b, err := l.images()
	if err != nil {
		return nil, err
	}
	return b.Images(names)
}

func (l *localSandboxes) Hold(_ context.Context, in assets.HoldID, top assets.Digest) ([]helperproto.ImageLayer, error) {
	b, err := l.images()
	if err != nil {
		return nil, err
	}
	return b.Hold(in, top)
}

func (l *localSandboxes) EndHold(_ context.Context, id assets.HoldID) error {
	b, err := l.images()
	if err != nil {
		return err
	}
	return b.EndHold(id)
}

func (l *localSandboxes) OpenMounts(_ context.Context, _ syscall.Conn, wanted []helperproto.Source) (*helperproto.Mounts, error) {
	return l.sources.Open(wanted)
}

func (l *localSandboxes) RemoveVolume(_ context.Context, drive helperproto.VolumeID) error {
	builder, err := l.images()
	if rpc.CodeOf(err) != "" { // Only root can have made a drive.
		return nil
	}
	if err != nil {
		return err
	}
	return builder.Volumes().Remove(drive)
}

func (l *localSandboxes) CopyVolume(_ context.Context, from, to helperproto.VolumeID, memory bool) error {
	b, err := l.images()
	if err != nil {
		return err
	}
	return b.Volumes().Copy(from, to, memory)
}

func (l *localSandboxes) ForgetMemory(_ context.Context, drive helperproto.VolumeID) error {
	b, err := l.images()
	if err != nil {
		return err
	}
	return b.Volumes().ForgetMemory(drive)
}

func (l *localSandboxes) Borrowed(_ context.Context, copies []helperproto.VolumeID) (int64, error) {
	b, err := l.images()
	if err != nil {
		return 0, err
	}
	return b.Volumes().Borrowed(copies)
}

// sweep clears away the host jails of a daemon that died, which would otherwise stay until the next job.
func (l *localSandboxes) sweep() {
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if left, _ := os.ReadDir(l.hostScratch()); len(left) > 0 {
		_, _ = l.hostBuilder() // If there is no builder, the next job is told why.
	}
}

func (l *localSandboxes) hostScratch() string {
	if l.current().Jail.Isolation == config.IsolationReduced { // The job goes there by path, and must find no repository above it.
		return filepath.Join(os.TempDir(), "agent-runner-"+strconv.Itoa(os.Geteuid()))
	}
	return l.store.ScratchDir()
}

func (l *localSandboxes) hostBuilder() (_ *builder.Builder, err error) {
	if l.onHost != nil {
		return l.onHost, nil
	}
	l.onHost, err = builder.New(builder.Options{
		Agent: guestAgent(), Scratch: l.hostScratch(), Etc: l.store.JailEtcDir(), Sources: &l.sources, Cgroups: cgroups(), Toolchains: l.current().Jail.Toolchains,
		Reduced: l.current().Jail.Isolation == config.IsolationReduced, IDs: builder.EmbeddedIDs(),
	})
	return l.onHost, err
}

func (l *localSandboxes) imageBuilder() (_ *builder.Builder, err error) {
	if l.onImages != nil {
		return l.onImages, nil
	}
	if err := l.loadProfiles(); err != nil {
		return nil, err
	}
	l.onImages, err = builder.NewEmbedded(builder.Embedded{
		Config: l.profiles, Agent: guestAgent(), Cgroups: cgroups(), Sources: &l.sources, Log: l.log, Importing: l.importing,
	})
	return l.onImages, err
}

func (l *localSandboxes) loadProfiles() (err error) {
	if os.Geteuid() != 0 {
		return fault.New(rpc.CodeBackendUnavailable, "send the job to the installed daemon, with --socket "+rpc.DefaultSocket+`, or set backend.kind to "local_process"`,
			"the backends container and firecracker need root or its helper, and this runner has neither")
	}
	if l.profiles == nil {
		l.profiles, err = helperconfig.Load(l.helperConfig)
	}
	return err
}

func guestAgent() string {
	if path, err := builder.InstalledAgent(); err == nil {
		return path
	}
	return "/proc/self/exe"
}

func (l *localSandboxes) close() (err error) {
	if l == nil {
		return nil
	}
	for _, builder := range []*builder.Builder{l.onHost, l.onImages} {
		if builder != nil {
			err = errors.Join(err, builder.Close())
		}
	}
	return err
}

// cgroups finds this process's cgroups once, since finding them may move the process.
var cgroups = sync.OnceValue(func() *cgroup.Parent {
	parent := cgroup.Discover()
	if parent.Problem == nil || parent.Version(cgroup.Memory) != 0 {
		return parent
	}
	if err := enterScope(context.Background()); err != nil {
		parent.Problem = fmt.Errorf("%w; %w", parent.Problem, err)
		return parent
	}
	return cgroup.Discover()
})

const scopeTimeout = 5 * time.Second

// enterScope moves this process into a new transient scope with delegation, from its
// user's systemd or, for root, the system's. The scope ends with the process.
func enterScope(ctx context.Context) error {
	// The manager's own socket needs no message bus, which servers often lack.
	socket := "/run/systemd/private"
	if uid := os.Geteuid(); uid != 0 {
		socket = filepath.Join("/run/user", strconv.Itoa(uid), "systemd/private")
	}
	if _, err := os.Stat(socket); err != nil {
		return fmt.Errorf("no systemd to ask for one: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, scopeTimeout)
	defer cancel()
	manager, err := systemd.NewConnection(func() (*dbus.Conn, error) {
		conn, err := dbus.Dial("unix:path="+socket, dbus.WithContext(ctx))
		if err != nil {
			return nil, err
		}
		if err := conn.Auth([]dbus.Auth{dbus.AuthExternal(strconv.Itoa(os.Geteuid()))}); err != nil {
			conn.Close()
			return nil, err
		}
		return conn, nil
	})
	if err != nil {
		return fmt.Errorf("connect to systemd: %w", err)
	}
	defer manager.Close()
	done := make(chan string, 1)
	_, err = manager.StartTransientUnitContext(ctx, "agent-runner-"+rand.Text()[:12]+".scope", "fail", []systemd.Property{
		systemd.PropDescription("agent-runner's jobs"),
		systemd.PropPids(uint32(os.Getpid())),
		{Name: "Delegate", Value: dbus.MakeVariant(true)},
		{Name: "CollectMode", Value: dbus.MakeVariant("inactive-or-failed")},
	}, done)
	if err != nil {
		return fmt.Errorf("ask systemd for a scope: %w", err)
	}
	select {
	case result := <-done:
		if result != "done" {
			return fmt.Errorf("systemd's job for a scope ended as %q", result)
		}
		return nil
	case <-ctx.Done():
		return fmt.Errorf("wait for systemd's scope: %w", ctx.Err())
	}
}
