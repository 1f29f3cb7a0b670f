package live

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/rpc"
)

// lostProcesses says, for each cause of a stop, what the next call is told.
var lostProcesses = map[rpc.StopCause]string{
	rpc.StopRequested: "was stopped on request", rpc.StopRestored: "was restored to a checkpoint", rpc.StopShutdown: "was stopped with its runner",
	rpc.StopCrash: "ended when its runner or its host crashed", rpc.StopLost: "was lost to a failure of its guest agent, microVM, helper or disk",
	rpc.StopExpired: "was stopped at the end of its lifetime", rpc.StopRevoked: "was stopped with its key", rpc.StopPolicy: "was stopped for a change of its workspace's write_policy",
}

// start returns the sandbox's machine, which is Running. It wakes one that is paused, and boots one if there is none that works.
func (b *Sandbox) start(ctx context.Context, caller auth.Caller) (*machine, error) {
	if b.record.hasUsers() && policy.ListsPrograms(b.service.Config()) {
		return nil, fault.New(rpc.CodeUserDenied, "make a new sandbox", "the sandbox %s has root, and the operator now lists programs in autonomy.allowed_commands", b.ID)
	}
	if err := b.takeOverUnlessRunning(ctx); err != nil {
		return nil, err
	}
	b.followWorkspace()
	if m := b.running(); m != nil {
		if err := b.wake(ctx, m); err == nil || m.Cause() == nil {
			return m, err
		}
		b.stopAndLog(rpc.StopLost)
	}
	if err := b.service.admitMachine(*b.record.Settings.Limits.MemoryMB); err != nil {
		return nil, err
	}
	m, err := b.boot(ctx, caller, nil)
	if err != nil {
		return nil, err
	}
	b.noteBoot(m)
	return m, nil
}

// working is like running, but first stops a machine that has been lost. Only the holder of the turn may call it.
func (b *Sandbox) working() *machine {
	if m := b.running(); m != nil && m.Cause() != nil {
		b.stopAndLog(rpc.StopLost)
	}
	return b.running()
}

// noteBoot records a machine that has just booted, and makes it the sandbox's.
func (b *Sandbox) noteBoot(m *machine) {
	b.noteState(func(r *record) {
		b.notice = strings.TrimPrefix(strings.Join(append([]string{b.lossNotice(m)}, m.notes...), "; "), "; ")
		r.StopCause, r.Isolation, r.Machine = "", m.Isolation(), machineRecord{machineLayout: m.machineLayout, Features: m.Features()}
	})
	b.obstacle, b.isBlank = "", false
	b.attach(m)
	b.service.Metrics.SandboxStarted(b.record.Settings.Backend.Kind)
}

// lossNotice returns what a caller must be told of the processes that a boot does without.
func (b *Sandbox) lossNotice(m *machine) string {
	r := &b.record
	switch {
	case b.obstacle != "":
		return fmt.Sprintf("the sandbox has been started from its files alone, and its processes were lost: %s", b.obstacle)
	case !r.Complete, r.StopCause == rpc.StopRestored:
		return ""
	}
	notice := fmt.Sprintf("the sandbox %s, and has been started again: its processes were lost", lostProcesses[r.stopCause()])
	if r.Drive == "" && (r.Settings.Workspace.ID != "" || m.Copied) {
		notice += ", and /tmp is empty"
	}
	return notice
}

// followWorkspace holds a running sandbox to its workspace's quota and write policy, as they are now. The policy takes a new machine.
func (b *Sandbox) followWorkspace() {
	m, settings := b.running(), &b.record.Settings
	if m == nil || settings.Workspace.ID == "" {
		return
	}
	now, err := b.service.Workspaces.Manager.Record(b.owner, settings.Workspace.ID)
	if err != nil {
		return // Setting the network's access fails in the same way.
	}
	r := rpc.RunJobRequest{Policy: rpc.Policy{WritePolicy: settings.Policy.WritePolicy}}
	workspace.Apply(&now.Settings, &r)
	if strings.EqualFold(string(r.Policy.WritePolicy), string(rpc.WriteReadOnly)) != m.ReadOnly {
		b.stopAndLog(rpc.StopPolicy)
	} else {
		m.setQuota(*now.Settings.QuotaMB)
	}
}

// attach makes a machine the sandbox's, and sees to it that the sandbox is stopped if the machine goes.
func (b *Sandbox) attach(m *machine) {
	s := b.service
	b.mu.Lock()
	b.machine, b.idleSince, b.isDisturbed = m, time.Now(), false
	m.awake, m.fallAsleep = context.WithCancel(m.Context())
	b.armTimers()
	b.mu.Unlock()
	stopFor := func(cause rpc.StopCause) {
		b.inTurn(func() {
			if b.running() == m {
				b.stopAndLog(cause)
			}
		})
	}
	context.AfterFunc(m.Context(), func() { stopFor(rpc.StopLost) })
	s.Keys.OnRevokedWhileIdle(m.Context(), auth.Caller{Name: b.owner}, func() { go stopFor(rpc.StopRevoked) })
}

// detach takes the sandbox's machine from it.
func (b *Sandbox) detach() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.machine = nil
	b.armTimers()
}

// A StoppedError ends the commands and calls of a sandbox that is stopped or deleted under them.
type StoppedError struct {
	ID rpc.SandboxID
	// Cause is empty for a deletion.
	Cause rpc.StopCause
}

func (e StoppedError) Error() string {
	return fmt.Sprintf("the sandbox %s %s", e.ID, cmp.Or(lostProcesses[e.Cause], "was deleted"))
}

// stop ends the sandbox's processes. After an error it is still paused, or is stopped without some of its latest files.
func (b *Sandbox) stop(cause rpc.StopCause) (err error) {
	m := b.running()
	if m == nil {
		if cause == rpc.StopRequested && b.record.Machine.Features.MicroVM {
			b.noteState(func(r *record) { r.StopCause, r.Machine = r.stopCause(), machineRecord{} })
			b.forgetMemory()
		}
		return nil
	}
	wanted := cause != rpc.StopLost && cause != rpc.StopShutdown
	switch lost := m.Cause(); {
	case lost == nil:
		err = b.recallForFiles(context.Background(), m)
		if err != nil && cause == rpc.StopRequested && m.Cause() == nil { // A later stop can still have those files.
			return err
		}
	case errors.Is(lost, sandbox.ErrHelperStopped):
		cause = rpc.StopShutdown
	default:
		cause = rpc.StopLost
		b.service.Log.Warn("a sandbox was lost", "sandbox", b.ID, "caller", b.owner, "cause", lost)
	}
	err = cmp.Or(m.stop(StoppedError{b.ID, cause}), err)
	b.noteState(func(r *record) {
		r.StopCause, r.Machine = cause, machineRecord{}
		if !wanted && b.obstacle == "" { // A helper that was stopping may have saved it all the same.
			r.Machine = machineRecord{machineLayout: m.machineLayout, Features: m.Features()}
		}
	})
	if wanted && m.Features().MicroVM {
		b.forgetMemory()
	}
	b.detach()
	b.service.Metrics.SandboxStopped(cause)
	return err
}

func (b *Sandbox) forgetMemory() {
	if err := b.service.Sandboxes.ForgetMemory(context.Background(), b.record.Drive); err != nil {
		b.service.Log.Warn("a stopped sandbox keeps its memory on the disk until its next start", "sandbox", b.ID, "cause", err)
	}
}

func (b *Sandbox) stopAndLog(cause rpc.StopCause) {
	if err := b.stop(cause); err != nil {
		b.service.Log.Error("a sandbox has stopped without all of its latest files", "sandbox", b.ID, "caller", b.owner, "cause", err)
	}
}

// delete ends the sandbox's processes, and removes it. After an error the sandbox is only stopped.
func (b *Sandbox) delete() error {
	switch m := b.running(); {
	case m == nil:
	case b.record.Settings.Workspace.ID == "":
		m.close(StoppedError{ID: b.ID})
	default:
		errRecall := b.recallForFiles(context.Background(), m)
		if err := cmp.Or(m.stop(StoppedError{ID: b.ID}), errRecall); err != nil && !errors.Is(err, context.Canceled) {
			b.service.Log.Error("a sandbox was deleted before its workspace had all of its latest files", "sandbox", b.ID, "caller", b.owner, "cause", err)
		}
	}
	b.detach()
	if err := b.service.remove(context.Background(), b.dir); err != nil {
		return err
	}
	b.end(notFound(b.ID))
	b.letGo()
	return nil
}

// letGo ends this process's ownership of a sandbox that has ended, and does not run.
func (b *Sandbox) letGo() {
	b.detach()
	b.closePorts()
	b.service.forget(b)
	b.lock.Unlock()
	b.lock = nil
}
