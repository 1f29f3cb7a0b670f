package live

import (
	"context"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/rpc"
)

// Measure returns what a sandbox uses now. It neither wakes one, nor keeps it from being idle.
func (s *Service) Measure(ctx context.Context, caller auth.Caller, p *rpc.SandboxIDParams) (*rpc.SandboxLoad, error) {
	b, err := s.Find(ctx, caller, p.ID)
	if err != nil {
		return nil, err
	}
	var m *machine
	if err := b.change(ctx, func() error {
		if m = b.working(); m == nil || b.record.Machine.Paused {
			return fault.New(rpc.CodeConflict, "resume it first", "the sandbox %s is not running", b.ID)
		}
		return nil
	}); err != nil {
		return nil, err
	}
	claimed, err := m.Measure(ctx) // It does not have the turn, for which each command would wait.
	if err != nil {
		return nil, b.failedTo("measure", err)
	}
	load := &rpc.SandboxLoad{CPUMS: claimed.CPU.Milliseconds(), MemoryBytes: claimed.MemoryBytes, DiskBytes: claimed.DiskBytes}
	if b.Image() != nil {
		return load, nil
	}
	return load, m.withWorkspace(func(w *workspace.Workspace) error {
		if w.Volume != "" {
			return nil
		}
		usage, err := w.Usage() // The guest has counted all of the host's file system.
		load.DiskBytes = usage.Used
		return err
	})
}
