package live

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// minRoomAge is how long an answer of checkRoom serves every command. A slow one serves nine times as long as it took.
const minRoomAge = 200 * time.Millisecond

// A machine is a live sandbox from one start to the next stop. Each of its files is in one of three places:
//
//	mounted   a jail has the directories of a workspace, persistent or private
//	a drive   a sandbox on an image has a drive of its own for all but a named workspace, and syncs that after each process
//	a copy    any other sandbox gets a workspace's changes before each call, and gives its own back after
type machine struct {
	*sandbox.Sandbox
	machineLayout
	manager *sandbox.Manager
	// kept says that the helper keeps the machine for the next daemon, and isRejoined that this process has not booted it.
	kept, isRejoined bool
	// awake ends with the next pause, and with it the connections to the ports. The sandbox's mutex guards both.
	awake      context.Context //nolint:containedctx // It is the life of those connections.
	fallAsleep context.CancelFunc
	// notes say what the machine goes without, and withheld what is hidden from it in a live directory.
	notes, withheld []string
	// connections has a slot for each connection to a port.
	connections *semaphore.Weighted
	// settingAccess keeps an older policy for the network from overtaking a newer.
	settingAccess sync.Mutex

	// copying is held during an exchange, and to keep any from starting. It comes before inUse.
	copying sync.Mutex
	copy    *workspace.Copy // nil unless the files are a copy
	// inUse is held for reading while the workspace is used, and for writing to open or close it.
	inUse     sync.RWMutex
	workspace *workspace.Workspace // nil on a drive, and while the machine is saved or closed

	room struct {
		sync.Mutex
		measured, expires time.Time
		usage             workspace.Usage
		err               error
	}
}

func (s *Service) newMachine(layout machineLayout) *machine {
	return &machine{machineLayout: layout, manager: s.Sandboxes, kept: s.keepsSandboxes(), connections: semaphore.NewWeighted(maxConnections)}
}

// admitMachine refuses to start another sandbox that the host, or this process, has no room for.
func (s *Service) admitMachine(memoryMB int64) error {
	const descriptorsEach, forOthers = 14, 512
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // It fails only on a bad argument.
	running, paused, stopped := s.Count()
	if uint64((running+paused+1)*descriptorsEach+stopped+forOthers) > limit.Cur {
		return fault.With(fault.New(rpc.CodeQueueFull, "stop a sandbox, or have the operator raise the runner's limit on open files",
			"%d sandboxes are running or paused, and the runner may open only %d files (RLIMIT_NOFILE)", running+paused, limit.Cur), "limit", "RLIMIT_NOFILE")
	}
	return s.Sandboxes.AdmitMemory(memoryMB)
}

// withWorkspace calls use with the machine's workspace, unless it has none.
func (m *machine) withWorkspace(use func(*workspace.Workspace) error) error {
	m.inUse.RLock()
	defer m.inUse.RUnlock()
	if m.workspace == nil {
		return m.Cause()
	}
	return use(m.workspace)
}

// setQuota follows a change of the workspace's quota. Only the holder of the sandbox's turn may call it.
func (m *machine) setQuota(mb int64) {
	if m.workspace == nil || *m.workspace.Settings.QuotaMB == mb {
		return
	}
	m.inUse.Lock()
	defer m.inUse.Unlock()
	m.workspace.Settings.QuotaMB = &mb
}

// exchange runs one direction of a copy, if the machine has one. For one that is saved, the error is sandbox.ErrDetached.
func (m *machine) exchange(ctx context.Context, direction func(*workspace.Copy, context.Context) error) error {
	if !m.Copied {
		return nil
	}
	m.copying.Lock()
	defer m.copying.Unlock()
	if m.State() == sandbox.Detached {
		return sandbox.ErrDetached
	}
	return m.withWorkspace(func(w *workspace.Workspace) error {
		ctx, cancel := context.WithTimeout(ctx, workspace.CopyTimeout)
		defer cancel()
		if err := direction(m.copy, ctx); !fstree.Gone(err) { // The next exchange repeats a change that another has overtaken.
			return w.Explain(err, "not all of the work was kept")
		}
		return nil
	})
}

// refresh gives a copy the workspace's changes. One that has no room for them must still be able to make some.
func (m *machine) refresh(ctx context.Context) error {
	if err := m.exchange(ctx, (*workspace.Copy).In); rpc.CodeOf(err) != rpc.CodeQuotaExceeded {
		return unlessDetached(err)
	}
	return nil
}

// unlessDetached is for an exchange that a saved machine needs no more, or makes up for when it is woken.
func unlessDetached(err error) error {
	if errors.Is(err, sandbox.ErrDetached) {
		return nil
	}
	return err
}

// copyOut gives the workspace a copy's changes. The workspace's own go in first, so that they win where both have changed a file.
func (m *machine) copyOut(ctx context.Context) error {
	return cmp.Or(m.refresh(ctx), m.exchange(ctx, (*workspace.Copy).Out))
}

// commit makes the files safe. A disk that has lost writes takes no more, so the machine then ends, and its next start repairs that.
func (m *machine) commit(ctx context.Context) error {
	copyErr := m.copyOut(ctx)
	lost := m.withWorkspace(func(w *workspace.Workspace) error { return w.Confirm(ctx, nil) })
	if problem := m.diskProblem(); lost == nil && problem != nil && problem.HostDisk == helperproto.DiskFailed {
		lost = sandbox.Explained(problem, rpc.CodeStoreFailed, "")
	}
	if _, stopped := errors.AsType[StoppedError](lost); stopped { // The stop has synced all that is not in a copy.
		return copyErr
	}
	if lost != nil {
		m.DisconnectFor(lost)
	}
	return cmp.Or(lost, copyErr)
}

// diskProblem returns what the host's disk has done to the sandbox's, or nil.
func (m *machine) diskProblem() *helperproto.Problem {
	if !m.Features().Disk {
		return nil
	}
	_, err := m.Usage()
	if problem, ok := errors.AsType[*helperproto.Problem](err); ok && problem.HostDisk != "" {
		return problem
	}
	return nil
}

// checkRoom answers for a call that began at the given time. A growth that was found before is not held against it.
func (m *machine) checkRoom(since time.Time) error {
	room := &m.room
	room.Lock()
	defer room.Unlock()
	if time.Now().After(room.expires) {
		m.renewRoom()
	}
	if rpc.CodeOf(room.err) == rpc.CodeQuotaExceeded && room.measured.Before(since) {
		return nil
	}
	return room.err
}

// markRoom measures files that were last seen past their quota, so that the next check finds only what has been added.
func (m *machine) markRoom() {
	m.room.Lock()
	defer m.room.Unlock()
	if m.room.usage.Used > 0 && m.room.usage.Full() {
		m.renewRoom()
	}
}

func (m *machine) renewRoom() {
	room := &m.room
	room.measured = time.Now()
	room.err = m.measureRoom()
	room.expires = time.Now().Add(max(minRoomAge, 9*time.Since(room.measured)))
}

func (m *machine) measureRoom() (refusal error) {
	if problem := m.diskProblem(); problem != nil {
		return sandbox.Explained(problem, rpc.CodeStoreFailed, "")
	}
	m.withWatchedQuota(func(w *workspace.Workspace, usage workspace.Usage) {
		if before := m.room.usage.Used; usage.Full() && before > 0 && usage.Used > before {
			refusal = w.OverQuota("the command was stopped")
		}
		m.room.usage = usage
	})
	return refusal
}

// withWatchedQuota measures the workspace for use, if nothing else holds the machine to its quota. What cannot be measured is not refused.
func (m *machine) withWatchedQuota(use func(*workspace.Workspace, workspace.Usage)) {
	_ = m.withWorkspace(func(w *workspace.Workspace) error {
		if w.Volume != "" || m.Copied {
			return nil
		}
		usage, err := w.Usage()
		if err == nil {
			use(w, usage)
		}
		return err
	})
}

// stop keeps what background processes have written since the last call, and then closes the machine.
func (m *machine) stop(cause error) (err error) {
	if m.Cause() == nil {
		err = unlessDetached(m.copyOut(context.Background()))
	}
	m.DisconnectFor(cause)
	m.manager.Destroy(m.Sandbox)
	if rpc.CodeOf(m.Cause()) != rpc.CodeStoreFailed && m.workspace != nil { // Otherwise a call has been told already.
		err = m.workspace.Confirm(context.Background(), err)
	}
	m.close(cause)
	return err
}

// close ends the machine's processes and calls with the cause, and releases all that it has. It also undoes a boot that has failed halfway.
func (m *machine) close(cause error) {
	if m.Sandbox != nil {
		m.DisconnectFor(cause)
		m.manager.Destroy(m.Sandbox)
		m.CloseNetwork()
	}
	m.closeWorkspace()
}

func (m *machine) closeWorkspace() {
	m.inUse.Lock()
	defer m.inUse.Unlock()
	if m.workspace != nil {
		m.workspace.Close()
		m.workspace = nil
	}
}
