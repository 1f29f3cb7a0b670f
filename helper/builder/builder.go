// Package builder makes sandboxes with the rights of the process that calls it: the
// root helper, or an embedded daemon on user namespaces.
package builder

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/helper/config"
	"github.com/agent-runner/agent-runner/helper/internal/backend"
	"github.com/agent-runner/agent-runner/helper/internal/blocks"
	"github.com/agent-runner/agent-runner/helper/internal/disk"
	"github.com/agent-runner/agent-runner/helper/internal/microvm"
	"github.com/agent-runner/agent-runner/helper/internal/scratch"
	"github.com/agent-runner/agent-runner/helper/sources"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/proto/imageproto"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/rootonly"
	"github.com/agent-runner/agent-runner/jail"
	"github.com/agent-runner/agent-runner/jail/etc"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// Options configure a Builder.
type Options struct {
	// Agent is the path of the guest agent's executable.
	Agent string
	// Scratch is a directory that this user owns, and that will hold a directory per sandbox.
	Scratch string
	// Etc is another, for the /etc of jails on the host's programs.
	Etc        string
	Cgroups    *cgroup.Parent
	Toolchains []string
	Reduced    bool
	// IDs are the host uids for jobs. The zero value runs them as this user.
	IDs config.IDRange
	// Disks asks for a file system for each job, which takes root.
	Disks bool
	// Base, unless nil, pays off for a Builder of many jails. It needs Disks.
	Base *jail.Base
	// Images, unless nil, has the profiles and assets of the backends that need an image. That takes root too.
	Images *config.Config
	// Volumes, unless nil, are those that a Spec may name.
	Volumes *disk.Volumes
	// Sources has the mounts that a Spec may name.
	Sources *sources.Table

	embedded, importing bool
}

// A Builder makes sandboxes with the rights of this process.
type Builder struct {
	options Options
	agent   *os.File
	probe   jail.Probe
	etc     etc.Copy
	ids     idPool
	runs    runPool
	// disks is nil if none were asked for, or diskProblem says why there are none.
	disks       *disk.Pool
	diskProblem error
	// sharingProblem says why the disks cannot share their blocks.
	sharingProblem error
	layers         layerSet
	imageLayers    disk.Layers
	store          assets.Layers
	machines       *microvm.Machines // nil without Images
	shared         sharedGroup
}

// New returns a Builder, after clearing away what dead builders left in Scratch.
func New(o Options) (*Builder, error) {
	for _, dir := range o.Toolchains {
		if err := jail.CheckToolchain(dir); err != nil {
			return nil, err
		}
	}
	if o.IDs.Count == 0 && isHostRoot() {
		return nil, errors.New("a job must not run as root, and there is no other uid to give it")
	}
	if err := scratch.Prepare(o.Scratch); err != nil {
		return nil, err
	}
	agent, err := openProgram(os.Open, o.Agent, o.IDs.Count == 0)
	if err != nil {
		return nil, fmt.Errorf("guest agent: %w", err)
	}
	scratch.Sweep(o.Scratch, o.Cgroups)
	b := &Builder{options: o, agent: agent, probe: jail.Probe{Agent: agent}, etc: etc.Copy{Source: "/etc", Dir: o.Etc}, ids: idPool{known: map[int]bool{}}, layers: layerSet{byID: map[helperproto.LayerID]*Layer{}}}
	if o.Disks {
		b.disks, b.diskProblem = disk.NewPool(o.Scratch)
		b.sharingProblem = blocks.Obstacle()
	}
	if o.Images != nil {
		open := rootonly.Open
		if o.embedded { // Root has chosen to run the program that these lie beside, whoever owns it.
			open = os.Open
		}
		program := func(path string) (*os.File, error) { return openProgram(open, path, false) }
		if b.machines, err = microvm.NewMachines(o.Images, o.Volumes, agent, o.Cgroups, program); err != nil {
			return nil, errors.Join(err, b.Close())
		}
		b.store = o.Images.Layers()
		b.store.Importing = o.importing
	}
	return b, nil
}

// Embedded has what a Builder needs for root in a process other than the helper.
type Embedded struct {
	Config  *config.Config
	Agent   string
	Cgroups *cgroup.Parent
	Sources *sources.Table
	Log     *slog.Logger
	// Importing has the Builder make layers for the operator's own images.
	Importing bool
}

// NewEmbedded returns a Builder on the operator's profiles. It shares the helper's assets, layers and
// snapshots. Its jobs' uids are its own, as it cannot know which ones the helper is using.
func NewEmbedded(e Embedded) (*Builder, error) {
	if EmbeddedIDs() != embeddedIDs {
		return nil, errors.New("an image needs more uids than this user namespace has")
	}
	c := e.Config
	if err := c.PrepareState(); err != nil {
		return nil, err
	}
	if err := c.Layers().Migrate(); err != nil {
		e.Log.Warn("cannot bring every image up to date", "cause", err)
	}
	for _, p := range c.Profiles {
		p.JobIDs = embeddedIDs
	}
	return New(Options{
		Agent: e.Agent, Scratch: filepath.Join(c.StateDir, "embedded"), Cgroups: e.Cgroups, IDs: embeddedIDs, Disks: true, Images: c,
		Volumes: disk.NewVolumes(c.VolumesDir(), e.Log), Sources: e.Sources, embedded: true, importing: e.Importing,
	})
}

// Close releases the Builder, once its sandboxes are destroyed.
func (b *Builder) Close() error {
	if b.disks != nil {
		b.disks.Close()
	}
	b.imageLayers.Close()
	b.probe.Close()
	b.runs.locks.Close()
	if b.options.embedded {
		b.options.Volumes.Close()
	}
	if b.machines != nil {
		b.machines.Close()
	}
	return errors.Join(b.shared.remove(), b.agent.Close(), b.etc.Close())
}

// resolve checks a request, and looks up its profile and its image.
func (b *Builder) resolve(spec helperproto.Spec) (o backend.Spec, err error) {
	o = backend.Spec{Spec: spec}
	switch {
	case spec.Keep != "" && !spec.Live, (spec.Resume || spec.MaySave) && (spec.Kind != helperproto.MicroVM || spec.Drive == ""):
		return o, errors.New("only a live sandbox is kept, and only a microVM with a drive is saved")
	case spec.Layer != "" && spec.Kind == helperproto.MicroVM:
		return o, errors.New("a microVM takes no layer")
	case spec.Persistent() && (spec.Kind == helperproto.MicroVM || spec.Layer != ""):
		return o, errors.New("a volume goes with no microVM, and no layer")
	case (spec.Drive != "" || spec.HasUsers()) && spec.Layer != "":
		return o, errors.New("a layer goes with no drive, and no users")
	case spec.HasUsers() && (spec.Persistent() || spec.Cache != "" || spec.CacheDir != ""):
		return o, &helperproto.Problem{Message: "a workspace has only one user's files", CopyInstead: true}
	case spec.HasSources() && (spec.Kind == helperproto.MicroVM || !spec.Unfinished):
		return o, errors.New("only an unfinished jail takes mounts")
	case (spec.Volume != "" || spec.Cache != "") && (b.options.Volumes == nil || b.options.embedded):
		return o, errors.New("only the helper has volumes")
	case spec.Dir != "" && b.options.Reduced:
		return o, &helperproto.Problem{Message: "reduced isolation has no mounts", CopyInstead: true}
	case spec.Kind == helperproto.HostJail && spec.Profile == "" && spec.Top == "" && spec.Drive == "" && spec.ImageUse == imageproto.ImageUse{}:
		return o, nil
	case spec.Kind != helperproto.ImageJail && spec.Kind != helperproto.MicroVM || b.options.Images == nil:
		return o, fmt.Errorf("there is no such sandbox as %.40q with the profile %.80q", spec.Kind, spec.Profile)
	}
	return o, b.resolveImage(&o)
}

// Create starts a guest agent in a new sandbox. The agent's first frame says
// whether it could build the inside.
func (b *Builder) Create(ctx context.Context, request helperproto.Spec) (*helperproto.Instance, error) {
	spec, err := b.resolve(request)
	if err != nil {
		return nil, err
	}
	host := &backend.Resources{}
	jailed := &jailBackend{Resources: host, builder: b}
	var inside backend.Backend = jailed
	if request.Kind == helperproto.MicroVM {
		inside = b.machines.New(host)
	}
	// An error stops the teardown. The scratch directory then stays as the record of
	// what is left, for the next sweep, and the uid stays out of use.
	teardown := func() error {
		if err := inside.Stop(); err != nil {
			return err
		}
		return b.free(host)
	}
	instance := &helperproto.Instance{
		Usage: inside.Usage, Freeze: inside.Freeze, Thaw: inside.Thaw, Save: inside.Save, Commit: jailed.commit, Teardown: teardown,
		Connect: func() (helperproto.Socket, error) { return inside.Connect() },
	}
	if err = b.allocate(host, &spec); err == nil {
		instance.Guest, instance.Features, err = inside.Start(ctx, &spec)
	}
	if err != nil {
		return nil, errors.Join(err, teardown())
	}
	return instance, nil
}

// allocate gives a sandbox its uid, its directory and the name of its cgroup.
func (b *Builder) allocate(r *backend.Resources, spec *backend.Spec) (err error) {
	ids := b.options.IDs
	if spec.Profile != nil {
		ids = spec.Profile.JobIDs
	}
	if spec.Kind == helperproto.ImageJail && spec.HasUsers() {
		r.ID, err = b.runs.take(b.options.Images)
	} else {
		r.ID, err = b.ids.take(ids)
	}
	if err != nil {
		return err
	}
	parent, err := b.shared.parentFor(&b.options, spec.TotalMemoryMB)
	if err != nil {
		return err
	}
	if r.Scratch, err = scratch.New(b.options.Scratch); err != nil {
		return err
	}
	r.Group = parent.Group(r.Scratch.Name())
	return nil
}

// free undoes allocate, also one that failed halfway.
func (b *Builder) free(r *backend.Resources) error {
	if r.Scratch != nil {
		if err := r.Scratch.Remove(r.Group); err != nil {
			return err
		}
	}
	b.ids.release(r.ID)
	b.runs.release(r.ID)
	return nil
}

// Probe tells which sources this Builder's jails can have with the rights of another user.
func (b *Builder) Probe() *jail.Probe { return &b.probe }

// Alive returns unless the Builder is stuck.
func (b *Builder) Alive() { b.ids.release(0) }

// DiskProblem says why jobs have no disks, where Options.Disks asked for them.
func (b *Builder) DiskProblem() error { return b.diskProblem }

// NeedDisks refuses, for the reason given, what a Builder without disks cannot offer.
func (b *Builder) NeedDisks(reason string) error {
	if b.disks == nil {
		return &helperproto.Problem{Message: fmt.Sprint(reason, ": ", b.diskProblem), CopyInstead: true}
	}
	return nil
}

// InstalledAgent returns the guest agent that lies beside this program, or
// where an installation puts it.
func InstalledAgent() (string, error) { return backend.Installed(layout.AgentName) }

// openProgram opens one of our executables, or a sealed copy in memory where the
// file would not do: if the job's user cannot run it, or could alter it. A job
// can get at the agent's file, by having the agent exec /proc/self/exe.
func openProgram(open func(string) (*os.File, error), path string, jobsAreThisUser bool) (*os.File, error) {
	f, err := open(path)
	if err != nil {
		return nil, err
	}
	var st unix.Stat_t
	if sys.Fstat(int(f.Fd()), &st) == nil && st.Mode&0o007 == 0o005 &&
		(!jobsAreThisUser || int(st.Uid) != os.Geteuid() && st.Mode&0o020 == 0) {
		return f, nil
	}
	defer f.Close()
	sealed, err := sealedCopy(f)
	if err != nil {
		return nil, fmt.Errorf("copy %s into memory: %w", path, err)
	}
	return sealed, nil
}

func sealedCopy(f *os.File) (*os.File, error) {
	const flags = unix.MFD_CLOEXEC | unix.MFD_ALLOW_SEALING
	fd, err := unix.MemfdCreate(layout.AgentName, flags|unix.MFD_EXEC)
	if errors.Is(err, unix.EINVAL) { // before Linux 6.3, where all are executable
		fd, err = unix.MemfdCreate(layout.AgentName, flags)
	}
	if err != nil {
		return nil, err
	}
	memory := os.NewFile(uintptr(fd), layout.AgentName)
	defer memory.Close()
	if _, err := io.Copy(memory, f); err != nil {
		return nil, err
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SEAL|unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_WRITE); err != nil {
		return nil, err
	}
	return os.Open(sys.PathOf(fd))
}
