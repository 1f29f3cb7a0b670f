package microvm

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/agent-runner/agent-runner/helper/internal/backend"
	"github.com/agent-runner/agent-runner/helper/internal/disk"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/proto/vmproto"
)

// maxStateBytes is the most that Firecracker reads of a snapshot's state.
const maxStateBytes = 10 << 20

var errSaved = errors.New("the microVM has been saved, and has ended")

// keptFiles are those that outlast a live microVM's VMM.
type keptFiles struct {
	id    helperproto.VolumeID
	drive disk.Drive
	// memory takes each diff that the VMM writes. sealed is what a resumed guest has mapped, or nil.
	memory, sealed *os.File
	// unsavedBase, unless nil, is the warm snapshot that the guest has come from, which memory still lacks.
	unsavedBase *os.File
}

// A savedGuest is all that a guest has beside its memory and its drive.
type savedGuest struct {
	// Protocols are the versions that its init and its agent speak.
	Protocols [2]int
	// CPU has the words by which the host described its processor.
	CPU []string
	// Machine is what its drives and its jail were made for, as JSON.
	Machine json.RawMessage
	// State is Firecracker's, which root only passes on.
	State []byte
}

func (m *machine) describeGuest() (g savedGuest, err error) {
	g.Protocols = [...]int{vmproto.Version, guestproto.Version}
	if g.CPU, err = describeCPU(); err == nil {
		g.Machine, err = json.Marshal([]any{m.hardware.MemoryMB, m.hardware.CPUs, m.plan})
	}
	return g, err
}

// describeCPU returns the first processor's maker, model and features.
func describeCPU() (words []string, _ error) {
	text, err := os.ReadFile("/proc/cpuinfo")
	first, _, _ := strings.Cut(string(text), "\n\n")
	for line := range strings.Lines(first) {
		key, value, _ := strings.Cut(line, ":")
		switch key = strings.TrimSpace(key); key {
		case "vendor_id", "cpu family", "model", "CPU implementer", "CPU part":
			words = append(words, key+" "+strings.TrimSpace(value))
		case "flags", "Features":
			words = append(words, strings.Fields(value)...)
		}
	}
	return words, err
}

// obstacle says why a saved guest cannot run where now describes, or returns "". Firecracker itself hardly looks at the processor.
func (g *savedGuest) obstacle(now *savedGuest) string {
	lacking := slices.IndexFunc(g.CPU, func(word string) bool { return !slices.Contains(now.CPU, word) })
	switch {
	case g.Protocols != now.Protocols:
		return "its memory was saved by another version of agent-runner"
	case lacking >= 0:
		return fmt.Sprintf("its memory was saved on another CPU (%s)", g.CPU[lacking])
	case !bytes.Equal(g.Machine, now.Machine):
		return "its memory was saved with other limits, or under another policy"
	}
	return ""
}

func (m *machine) openKept(spec *backend.Spec) (err error) {
	volumes, k := m.shared.volumes, &m.kept
	if k.drive, err = volumes.OpenVMDrive(spec.Drive, m.diskMB, spec.NewDrive); err != nil {
		return err
	}
	k.id = spec.Drive
	if !spec.Resume {
		k.memory, err = volumes.NewMemory(k.id, m.hardware.MemoryMB<<20)
	}
	return err
}

// provideKept gives the next VMM the drive, and the files to save its guest to. Its chroot takes none later.
func (m *machine) provideKept() error {
	bind := m.shared.volumes.Bind
	m.files[vmproto.Scratch] = chrootFile{File: m.kept.drive.Image, writable: true, bind: bind}
	m.files[vmproto.NextMemory] = chrootFile{File: m.kept.memory, writable: true, bind: bind}
	_, err := m.create(m.Scratch.Path, vmproto.NextState)
	return err
}

// closeKept also drops memory that does not go with the drive.
func (m *machine) closeKept() {
	volumes, k := m.shared.volumes, &m.kept
	k.memory.Close()
	k.sealed.Close()
	if _, err := volumes.Saved(k.id); errors.Is(err, fs.ErrNotExist) {
		_ = volumes.ForgetMemory(k.id) // Otherwise it goes at the next start.
	}
	k.drive.Image.Close()
}

// resume has a saved guest go on. It keeps the guest saved if the host is at fault, and gives it up if the snapshot is.
func (m *machine) resume(ctx context.Context, wake func(context.Context) error) error {
	giveUp := func(why, console string) error {
		return cmp.Or[error](m.shared.volumes.Unmark(m.kept.id), &helperproto.Problem{Message: why, Console: console, NotResumed: true})
	}
	text, err := m.shared.volumes.Saved(m.kept.id)
	if errors.Is(err, fs.ErrNotExist) {
		return giveUp(helperproto.NothingSaved, "")
	}
	now, errNow := m.describeGuest()
	if err := errors.Join(err, errNow); err != nil {
		return err
	}
	var saved savedGuest
	if json.Unmarshal(text, &saved) != nil {
		return giveUp("the record of its memory is damaged", "")
	}
	if why := saved.obstacle(&now); why != "" {
		return giveUp(why, "")
	}
	if err := m.launchSaved(saved.State); errors.Is(err, fs.ErrNotExist) {
		return giveUp("the file of its memory is missing", "")
	} else if err != nil {
		return err
	}
	var timedOut bool
	err = m.withBootTimeout(ctx, func(ctx context.Context) error {
		err := m.vmm.command(ctx, vmproto.Load)
		timedOut = ctx.Err() != nil
		return err
	})
	if err != nil && (timedOut || strings.Contains(err.Error(), "SIGKILL")) { // The guest has not run, and the host may do better next time.
		return err
	}
	if err == nil {
		err = m.shared.volumes.Unmark(m.kept.id)
	}
	if err == nil {
		err = m.withBootTimeout(ctx, func(ctx context.Context) error { return m.vmm.startGuest(ctx, vmproto.Resume) })
	}
	if err == nil {
		err = m.withBootTimeout(ctx, wake)
	}
	if problem, ok := errors.AsType[*helperproto.Problem](err); ok && ctx.Err() == nil {
		return giveUp(fmt.Sprintf("Firecracker %s cannot restore its memory (%s)", m.release.firecracker.Version, problem.Message), problem.Console)
	}
	return err
}

func (m *machine) launchSaved(state []byte) (err error) {
	volumes, k := m.shared.volumes, &m.kept
	if k.sealed, k.memory, err = volumes.OpenMemory(k.id); err != nil {
		return err
	}
	m.files[vmproto.Memory] = chrootFile{File: k.sealed, bind: volumes.Bind}
	f, err := m.create(m.Scratch.Path, vmproto.State)
	if err != nil {
		return err
	}
	m.files[vmproto.State] = chrootFile{File: f} // The VMM only reads it.
	if _, err := f.Write(state); err != nil {
		return err
	}
	if err := m.image.writePack(m.Scratch.Path); err != nil {
		return err
	}
	return m.launch(m.Scratch.Path, m.Scratch.Path, nil)
}

// ask has do talk to a guest that runs.
func (m *machine) ask(what string, do func(context.Context) error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.vmm == nil {
		return errSaved
	}
	ctx, cancel := context.WithTimeoutCause(context.Background(), saveTimeout, errors.New("the guest has stopped answering"))
	defer cancel()
	return annotate(do(ctx), "cannot "+what+" the microVM: ", "")
}

func (m *machine) Freeze() error {
	return m.ask("freeze", func(ctx context.Context) error {
		switch answer, err := m.vmm.request(ctx, vmproto.Request{Op: vmproto.Freeze}); {
		case err != nil:
			return m.vmm.explain(ctx, err)
		case answer.Running:
			return &helperproto.Problem{Message: "a process does not stop"}
		case answer.WritesLost:
			return disk.WritesLost("the sandbox's disk")
		}
		return nil
	})
}

func (m *machine) Thaw() error {
	return m.ask("thaw", func(ctx context.Context) error { return m.vmm.wake(ctx, m.maxProcesses) })
}

func (m *machine) Connect() (guest *os.File, _ error) {
	err := m.ask("connect to", func(ctx context.Context) (err error) {
		guest, err = m.vmm.connectAgent(ctx)
		return err
	})
	return guest, err
}

func (m *machine) Save(into helperproto.VolumeID) error {
	if m.kept.id == "" {
		return errors.New("only a microVM with a drive can be saved")
	}
	defer m.shared.volumes.Making(into)()
	return m.ask("save", func(ctx context.Context) error {
		if err := m.copyBase(); err != nil {
			return err
		}
		saved, err := m.snapshot(ctx)
		switch {
		case err != nil:
		case into != "":
			err = m.shared.volumes.CopyMachine(m.kept.id, into, saved)
		default:
			if err = m.shared.volumes.MarkSaved(m.kept.id, saved); err == nil {
				m.close()
				return nil
			}
			if m.shared.volumes.Unmark(m.kept.id) != nil { // The guest must not write to a drive that may pass for saved.
				m.close()
				return err
			}
		}
		return cmp.Or(err, m.goOn())
	})
}

// copyBase gives the memory's file what the first diff builds on.
func (m *machine) copyBase() error {
	k := &m.kept
	if k.unsavedBase == nil {
		return nil
	}
	if err := disk.CopyData(k.memory, 0, k.unsavedBase); err != nil {
		return disk.Explain(err, "the guest's memory")
	}
	k.unsavedBase = nil
	return nil
}

// snapshot leaves the guest paused, with its drive and its memory synced, and returns its savedGuest.
func (m *machine) snapshot(ctx context.Context) ([]byte, error) {
	if err := m.vmm.snapshot(ctx); err != nil {
		if strings.Contains(err.Error(), "No space left") { // Firecracker keeps its account of the pages, for another attempt.
			err = disk.Explain(syscall.ENOSPC, "the guest's memory")
		}
		return nil, err
	}
	if err := errors.Join(m.kept.drive.Image.Sync(), m.kept.memory.Sync()); err != nil {
		return nil, disk.Explain(err, "the guest's memory")
	}
	saved, err := m.describeGuest()
	if err != nil {
		return nil, err
	}
	if saved.State, err = io.ReadAll(io.NewSectionReader(m.files[vmproto.NextState], 0, maxStateBytes)); err != nil {
		return nil, err
	}
	return json.Marshal(saved)
}

// goOn resumes a guest after a snapshot, with its processes still frozen.
func (m *machine) goOn() error {
	return m.withBootTimeout(context.Background(), func(ctx context.Context) error {
		m.vmm.control.Close()
		if err := m.vmm.startGuest(ctx, vmproto.Resume); err != nil {
			return err
		}
		_, err := m.vmm.request(ctx, vmproto.Request{Op: vmproto.Freeze}) // From now on a hang-up stops the machine again.
		return m.vmm.explain(ctx, err)
	})
}
