package sandbox

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// Admission goes by what sandboxes really use. Their limits are only ceilings, and a host
// holds many times more idle sandboxes than the sum of those would allow.

const (
	// minLoadAge is how long a measurement serves. A slow one serves loadShare times as long as it took.
	minLoadAge, loadShare = 200 * time.Millisecond, 50
	// loadWait is how long an admission waits for a measurement, before it goes by the last one.
	loadWait = 250 * time.Millisecond
	// loadTimeout ends a measurement whose helper does not answer.
	loadTimeout = 2 * time.Second
)

// A gauge has the latest measurement of the host's load.
type gauge struct {
	mu      sync.Mutex
	load    helperproto.Load
	expires time.Time
	// measuring is closed when the measurement that is under way has ended. It is nil if there is none.
	measuring chan struct{}
}

// load returns a recent measurement. Only an admission causes one, so an idle runner measures nothing.
func (m *Manager) load() helperproto.Load {
	g := &m.gauge
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.measuring == nil && time.Now().After(g.expires) {
		done := make(chan struct{})
		g.measuring = done
		go m.measure(done)
		g.mu.Unlock()
		select {
		case <-done:
		case <-time.After(loadWait):
		}
		g.mu.Lock()
	}
	return g.load
}

func (g *gauge) expire() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.expires = time.Time{}
}

// admit returns what refusal makes of the load. It refuses only on a new measurement, since the caller may just have made room.
func (m *Manager) admit(refusal func(helperproto.Load) error) error {
	if refusal(m.load()) == nil {
		return nil
	}
	m.gauge.expire()
	return refusal(m.load())
}

func (m *Manager) measure(done chan<- struct{}) {
	defer close(done)
	ctx, cancel := context.WithTimeout(context.Background(), loadTimeout)
	defer cancel()
	began := time.Now()
	load, err := m.Load(ctx)
	age := max(minLoadAge, loadShare*time.Since(began))
	if err != nil { // No sandbox can be opened either, and that error will say why.
		load, age = helperproto.Load{}, minLoadAge
	}
	g := &m.gauge
	g.mu.Lock()
	defer g.mu.Unlock()
	g.load, g.expires, g.measuring = load, time.Now().Add(age), nil
}

// AdmitMemory refuses another job or running sandbox, of that limit, if the memory of all together is at its bound.
func (m *Manager) AdmitMemory(limitMB int64) error {
	const roomToStartMB = 128
	if !m.boundsTogether.Load() { // Nothing adds the memory up.
		return nil
	}
	return m.admit(func(load helperproto.Load) error {
		bound, used := m.config().Sandboxes.MemoryMB(), load.MemoryBytes>>20
		if used+min(limitMB, roomToStartMB, bound/4) <= bound {
			return nil
		}
		return OverBound("sandboxes.max_memory_mb", "call again when a job has ended, or stop a sandbox",
			"jobs and sandboxes hold %d MiB of memory, of the %d MiB that they may have together", used, bound)
	})
}

// AdmitDisk refuses another job or sandbox with files of its own, if the files of all together are at their bound.
func (m *Manager) AdmitDisk() error {
	if !m.boundsTogether.Load() && m.config().Sandboxes.MaxDiskMB == 0 { // A short-lived runner would measure anew for each job.
		return nil
	}
	return m.admit(func(load helperproto.Load) error {
		bound, used := m.config().Sandboxes.DiskMB(load.HostDiskBytes), load.DiskBytes>>20
		if used < bound || used == 0 {
			return nil
		}
		return OverBound("sandboxes.max_disk_mb", "delete a sandbox or a workspace, or files in one",
			"jobs, sandboxes and workspaces take %d MiB of disk, of the %d MiB that they may have together", used, bound)
	})
}

// OverBound returns the refusal of a call that would pass the bound of a setting.
func OverBound(setting, hint, format string, args ...any) *rpc.Error {
	return fault.With(fault.New(rpc.CodeQueueFull, hint+"; or have the operator raise "+setting, "%s (%s)", fmt.Sprintf(format, args...), setting), "limit", setting)
}

// BoundTogether has the kernel hold all later sandboxes to the bound on their memory. It is for a daemon: its cgroup for
// all would cost each short-lived runner a millisecond, and bound only that runner's one job.
func (m *Manager) BoundTogether() { m.boundsTogether.Store(true) }

func (m *Manager) withBound(spec helperproto.Spec) helperproto.Spec {
	if m.boundsTogether.Load() {
		spec.TotalMemoryMB = m.config().Sandboxes.MemoryMB()
	}
	return spec
}
