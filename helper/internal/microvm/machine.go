package microvm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/helper/config"
	"github.com/agent-runner/agent-runner/helper/internal/backend"
	"github.com/agent-runner/agent-runner/helper/internal/disk"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/proto/vmproto"
	"github.com/agent-runner/agent-runner/jail"
)

const (
	// vmmMemoryMB is what a VMM may use beside its guest's memory and page tables, mostly as its drives' cache.
	vmmMemoryMB = 128
	// vmmThreads is how many threads a VMM may have beside those of its guest's CPUs.
	vmmThreads = 16
	// saveTimeout bounds the writing of a guest's files, and that of its memory.
	saveTimeout = 4 * time.Minute
)

// A machine is a sandbox behind KVM.
type machine struct {
	*backend.Resources
	shared *Machines
	vmConfig
	profile      *config.Profile
	maxProcesses int64

	// mu keeps the calls on a machine that has started apart.
	mu    sync.Mutex
	vmm   *vmm
	drive disk.Drive
	kept  keptFiles
	files map[vmproto.File]chrootFile // what vmm has, or is about to get
}

func (m *machine) Start(ctx context.Context, spec *backend.Spec) (guest *os.File, _ helperproto.Features, err error) {
	m.profile, m.maxProcesses = spec.Profile, spec.Limits.MaxProcesses
	if m.vmConfig, err = m.shared.configure(ctx, m.Resources, spec); err != nil {
		return nil, helperproto.Features{}, err
	}
	if err := m.confine(); err != nil {
		return nil, helperproto.Features{}, err
	}
	if spec.Drive != "" {
		if err := m.openKept(spec); err != nil {
			return nil, helperproto.Features{}, err
		}
	}
	wake := func(ctx context.Context) (err error) {
		if err = m.vmm.wake(ctx, m.maxProcesses); err == nil {
			guest, err = m.vmm.connectAgent(ctx)
		}
		return err
	}
	switch {
	case spec.Resume:
		err = m.resume(ctx, wake)
	case m.warm:
		err = m.startWarm(ctx, wake)
	default:
		if err = m.boot(ctx, m.Scratch.Path); err == nil {
			err = m.withBootTimeout(ctx, wake)
		}
	}
	if err != nil {
		return nil, helperproto.Features{}, annotate(err, "cannot start a microVM: ", startHint(err))
	}
	filtered, err := m.vmm.filtered()
	if err != nil {
		guest.Close()
		return nil, helperproto.Features{}, fmt.Errorf("read the VMM's seccomp status: %w", err)
	}
	const v2 = cgroup.V2 // the version in the guest
	return guest, helperproto.Features{MicroVM: true, Unfiltered: !filtered, Memory: v2, CPU: v2, Pids: v2, CPUAcct: v2, Disk: true, Freezer: true}, nil
}

func startHint(err error) string {
	if strings.Contains(err.Error(), jail.ErrNoOverlay.Error()) {
		return "the operator can import the guest kernel again, or a newer one, with `agent-runner image kernel`"
	}
	return "the operator can check the profile's kernel and boot_args, and that KVM works on this host"
}

// confine makes the cgroup that holds the sandbox's VMMs.
func (m *machine) confine() error {
	if err := m.Scratch.RecordGroup(m.Group); err != nil {
		return err
	}
	join, err := m.Group.Create()
	if err != nil {
		return err
	}
	for _, f := range join {
		f.Close()
	}
	memory := m.hardware.MemoryMB + m.hardware.MemoryMB/128 + vmmMemoryMB
	return m.Group.Limit(cgroup.Limits{MemoryBytes: memory << 20, CPUs: m.hardware.CPUs, Pids: m.hardware.CPUs + vmmThreads})
}

// annotate adds a preface and a hint to a Problem from vmm.explain, and returns any other error as it is.
func annotate(err error, preface, hint string) error {
	if p, ok := errors.AsType[*helperproto.Problem](err); ok && p.Hint == "" && !p.NotResumed {
		return &helperproto.Problem{Message: preface + p.Message, Hint: hint, Console: p.Console}
	}
	return err
}

func (m *machine) withBootTimeout(ctx context.Context, step func(context.Context) error) error {
	seconds := m.profile.BootTimeoutSeconds
	ctx, cancel := context.WithTimeoutCause(ctx, time.Duration(seconds)*time.Second, fmt.Errorf("the guest stayed silent for %d s", seconds))
	defer cancel()
	return step(ctx)
}

// startWarm restores the configuration's snapshot, which it makes first if need be.
func (m *machine) startWarm(ctx context.Context, wake func(context.Context) error) error {
	snapshots := &m.shared.snapshots
	key, err := m.shared.snapshotKey(&m.vmConfig)
	if err != nil {
		return err
	}
	for retried := false; ; retried = true {
		dir, fresh, err := snapshots.obtain(ctx, key, func(dir string) error { return m.save(ctx, dir) })
		if err != nil {
			return err
		}
		if err = m.restore(ctx, dir); err == nil {
			err = m.withBootTimeout(ctx, wake)
		}
		if err == nil || ctx.Err() != nil {
			return err
		}
		m.close()
		// An old snapshot may be damaged, and any may have been evicted since it was found.
		_, damaged := errors.AsType[*helperproto.Problem](err)
		evicted := errors.Is(err, fs.ErrNotExist)
		if damaged || evicted {
			snapshots.discard(key)
		}
		if retried || !evicted && (fresh || !damaged) {
			return err
		}
	}
}

// save boots a guest that will never see a job, and leaves its snapshot in dir.
func (m *machine) save(ctx context.Context, dir string) error {
	defer m.close()
	for _, name := range []vmproto.File{vmproto.NextState, vmproto.NextMemory} {
		if _, err := m.create(dir, name); err != nil {
			return err
		}
	}
	if err := m.boot(ctx, dir); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, saveTimeout, errors.New("the snapshot took too long to write"))
	defer cancel()
	if err := m.vmm.snapshot(ctx); err != nil {
		return err
	}
	errs := []error{
		os.Rename(filepath.Join(dir, string(vmproto.NextState)), filepath.Join(dir, string(vmproto.State))),
		os.Rename(filepath.Join(dir, string(vmproto.NextMemory)), filepath.Join(dir, string(vmproto.Memory))),
	}
	for _, name := range []vmproto.File{vmproto.NextState, vmproto.NextMemory, vmproto.Scratch} {
		errs = append(errs, m.files[name].Chown(0, 0), m.files[name].Chmod(0o444))
	}
	return errors.Join(errs...)
}

// boot starts a guest whose scratch drive is a new file in dir.
func (m *machine) boot(ctx context.Context, dir string) error {
	initramfs, err := m.create(m.Scratch.Path, vmproto.Initramfs)
	if err == nil {
		err = writeInitramfs(initramfs, m.shared.init, m.shared.agent, m.kernel, m.plan)
		m.files[vmproto.Initramfs] = chrootFile{File: initramfs} // the VMM only reads it
	}
	if err == nil {
		err = m.share(vmproto.Kernel, m.kernel.Open, assets.KernelFile)
	}
	if err == nil {
		err = m.image.writePack(dir)
	}
	if err == nil {
		err = m.launch(dir, dir, (*disk.Drive).Format)
	}
	if err != nil {
		return err
	}
	hardware, err := json.Marshal(m.hardware)
	if err != nil {
		return err
	}
	return m.withBootTimeout(ctx, func(ctx context.Context) error { return m.vmm.startGuest(ctx, vmproto.Boot, string(hardware)) })
}

func (m *machine) restore(ctx context.Context, snapshot string) error {
	for _, name := range []vmproto.File{vmproto.State, vmproto.Memory} {
		if err := m.share(name, os.Open, filepath.Join(snapshot, string(name))); err != nil {
			return err
		}
	}
	empty, err := os.Open(filepath.Join(snapshot, string(vmproto.Scratch)))
	if err != nil {
		return err
	}
	defer empty.Close()
	if err := m.launch(snapshot, m.Scratch.Path, func(d *disk.Drive) error { return d.CopyFrom(empty) }); err != nil {
		return err
	}
	m.kept.unsavedBase = m.files[vmproto.Memory].File
	return m.withBootTimeout(ctx, func(ctx context.Context) error {
		if m.plan.KeepsFiles {
			return m.vmm.startGuest(ctx, vmproto.Load, string(vmproto.Resume))
		}
		return m.vmm.startGuest(ctx, vmproto.Restore)
	})
}

// launch starts a VMM with the files so far, the image with its pack in packDir, and a scratch drive in dir that fill sets up.
func (m *machine) launch(packDir, dir string, fill func(*disk.Drive) error) (err error) {
	if err := m.image.open(packDir, m.files); err != nil {
		return err
	}
	if err := m.provideDrive(dir, fill); err != nil {
		return fmt.Errorf("make the job's drive: %w", err)
	}
	// The limit on files leaves room for Firecracker, in case a jailer copies that under the same limit.
	j := &jailer{release: m.release, dir: m.Scratch.Path, id: m.ID, files: m.files, maxFileBytes: max(m.drive.Bytes(), m.release.firecracker.Stamp.Size)}
	if m.files[vmproto.NextMemory].writable {
		j.maxFileBytes = max(j.maxFileBytes, m.hardware.MemoryMB<<20)
	}
	m.vmm, err = startVMM(j, m.Group, m.shared.vmctl)
	return err
}

// provideDrive gives the next VMM its scratch drive. A guest that boots for a snapshot never gets the kept one.
func (m *machine) provideDrive(dir string, fill func(*disk.Drive) error) (err error) {
	m.drive = disk.Drive{SizeMB: m.diskMB}
	switch {
	case m.plan.KeepsFiles && dir == m.Scratch.Path:
		m.drive = m.kept.drive
		return m.provideKept()
	case m.plan.KeepsFiles:
		m.drive = disk.BlankVMDrive(m.diskMB)
	}
	if m.drive.Image, err = m.create(dir, vmproto.Scratch); err != nil {
		return err
	}
	return fill(&m.drive)
}

// share opens a file that the next VMM may read.
func (m *machine) share(name vmproto.File, open func(string) (*os.File, error), path string) error {
	f, err := open(path)
	if err == nil {
		m.files[name] = chrootFile{File: f}
	}
	return err
}

// create makes an empty file that the next VMM owns.
func (m *machine) create(dir string, name vmproto.File) (*os.File, error) {
	f, err := os.OpenFile(filepath.Join(dir, string(name)), os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	m.files[name] = chrootFile{File: f, writable: true}
	return f, f.Chown(m.ID, m.ID)
}

func (m *machine) Usage() (usage helperproto.Usage, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.vmm == nil {
		return usage, errSaved
	}
	claimed, err := m.vmm.usage()
	if err != nil {
		if host, _ := m.Group.Usage(); host.OOMKills > 0 {
			return usage, annotate(err, "the host had no memory for the microVM: ", "")
		}
		return usage, annotate(err, "the microVM ended under the job: ", "")
	}
	usage.CgroupUsage = claimed.CgroupUsage
	usage.MemoryAtLimit = usage.OOMKills                                           // All of a guest's memory is its job's.
	if claimed.WritesLost || m.kept.id != "" && m.kept.drive.Image.Sync() != nil { // The guest does not count a flush that has failed.
		return usage, disk.WritesLost("the job's disk")
	}
	taken, _, errHost := m.drive.OnHost() // a guest cannot understate this
	usage.DiskFull, err = m.drive.Gauge(disk.Fill{UsedBytes: max(claimed.DiskUsed, taken), FreeBytes: claimed.DiskFree, FreeInodes: claimed.InodesFree})
	return usage, errors.Join(err, errHost)
}

// close ends the VMM, after which the sandbox can start another.
func (m *machine) close() {
	if m.vmm != nil {
		m.vmm.close()
	}
	for _, f := range m.files {
		if f.bind == nil { // The others are kept.
			f.Close()
		}
	}
	m.vmm = nil
	clear(m.files)
}

func (m *machine) Stop() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.vmm != nil && m.plan.KeepsFiles {
		m.vmm.halt()
	}
	m.close()
	m.closeKept()
	return nil
}
