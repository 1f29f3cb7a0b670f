package builder

import (
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/helper/config"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/jail"
)

// A runPool hands out runs of jail.ImageIDs host ids. Each run in use is a locked range of
// one file in the state, so the helper and root's own runners never give out the same.
type runPool struct {
	mu    sync.Mutex
	locks *os.File // nil until the first run is taken
	taken map[int]bool
}

func (p *runPool) lock(first int, kind int16) error {
	return sys.FcntlFlock(p.locks.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: kind, Start: int64(first), Len: jail.ImageIDs})
}

// take returns the first id of a free run, which it chooses at random.
func (p *runPool) take(c *config.Config) (first int, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.locks == nil {
		if p.locks, err = os.OpenFile(filepath.Join(c.StateDir, "sandbox-ids"), os.O_RDWR|os.O_CREATE, 0o600); err != nil {
			return 0, err
		}
		p.taken = map[int]bool{}
	}
	count := c.SandboxIDs.Count / jail.ImageIDs
	start := rand.N(count)
	for i := range count {
		run := config.IDRange{First: c.SandboxIDs.First + (start+i)%count*jail.ImageIDs, Count: jail.ImageIDs}
		if p.taken[run.First] || c.IsTaken(run) || run.Overlaps(embeddedIDs) {
			continue
		}
		if err := p.lock(run.First, unix.F_WRLCK); !errors.Is(err, unix.EAGAIN) {
			p.taken[run.First] = err == nil
			return run.First, err
		}
	}
	return 0, &helperproto.Problem{Message: "every run of the helper's sandbox_ids is in use", Hint: "stop a sandbox, or have the operator widen sandbox_ids"}
}

// release does nothing for an id that begins no run in use.
func (p *runPool) release(first int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.taken[first] {
		delete(p.taken, first)
		_ = p.lock(first, unix.F_UNLCK) // The run would only stay closed to other processes.
	}
}
