package guestagent

import (
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// tick is the unit of the times in /proc, on every architecture.
const tick = 10 * time.Millisecond

// sendLoad answers with what the sandbox uses. It goes by /proc, which every sandbox has, with cgroups or without.
func (a *agent) sendLoad(s *mux.Stream) {
	defer s.Close()
	own, _ := readStat(procPath(os.Getpid()))
	load := guestproto.Load{CPU: time.Duration(own.reapedTicks) * tick}
	for _, p := range descendants() {
		load.CPU += time.Duration(p.ticks+p.reapedTicks) * tick
		load.MemoryBytes += proportionalBytes(p.pid)
	}
	var disk unix.Statfs_t
	if sys.Fstatfs(a.processes.workspace.FD(), &disk) == nil {
		load.DiskBytes = int64(disk.Blocks-disk.Bfree) * disk.Bsize
	}
	_ = s.Answer(wire.Encode(&load)) // If the daemon is gone, serve notices.
}
