package builder

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/helper/config"
)

// These ranges lie in gaps of the allocations that systemd documents for distributions.
var (
	embeddedIDs = config.IDRange{First: 0x7100_0000, Count: 1 << 24}
	// containerIDs are for a container that has 16 bits of ids.
	containerIDs = config.IDRange{First: 60_800, Count: 384}
)

// EmbeddedIDs returns the ids that a process without a helper gives to jobs. That is
// the zero range unless it is root, and has ids to give.
func EmbeddedIDs() config.IDRange {
	if os.Geteuid() != 0 {
		return config.IDRange{}
	}
	for _, want := range []config.IDRange{embeddedIDs, containerIDs} {
		for _, have := range uidMap() {
			if have.inside.Contains(want.First) && have.inside.Contains(want.First+want.Count-1) {
				return want
			}
		}
	}
	return config.IDRange{}
}

// isHostRoot reports whether this process is root, and not merely the root of a user namespace that a plain user made.
func isHostRoot() bool {
	for _, m := range uidMap() {
		if m.inside.First == 0 && m.outside != 0 {
			return false
		}
	}
	return os.Geteuid() == 0
}

type mapping struct {
	inside  config.IDRange
	outside int
}

func uidMap() (mappings []mapping) {
	text, err := os.ReadFile("/proc/self/uid_map")
	if err != nil { // a kernel without user namespaces
		return []mapping{{inside: config.IDRange{First: 0, Count: 1<<32 - 1}}}
	}
	for line := range strings.Lines(string(text)) {
		var m mapping
		if _, err := fmt.Sscan(line, &m.inside.First, &m.outside, &m.inside.Count); err == nil {
			mappings = append(mappings, m)
		}
	}
	return mappings
}

// quarantine is how long an id rests after its job, while the kernel frees what was charged to it.
const quarantine = time.Second

// An idPool hands out host ids. It tracks single ids, so the ranges that it is asked for may overlap.
type idPool struct {
	mu sync.Mutex
	// known is true for an id in use, and false for one in freed.
	known map[int]bool
	freed []freedID // the oldest first
}

type freedID struct {
	id int
	at time.Time
}

// take returns a free id, or 0 from an empty range. It prefers an id that has rested,
// which a jail.Base has set up. A new id is chosen at random, which keeps apart
// processes that cannot see each other's pools.
func (p *idPool) take(r config.IDRange) (int, error) {
	if r.Count == 0 {
		return 0, nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	oldest := slices.IndexFunc(p.freed, func(f freedID) bool { return r.Contains(f.id) })
	if oldest < 0 || time.Since(p.freed[oldest].at) < quarantine {
		start := rand.N(r.Count)
		for i := range r.Count {
			id := r.First + (start+i)%r.Count
			if _, known := p.known[id]; !known {
				p.known[id] = true
				return id, nil
			}
		}
	}
	if oldest < 0 {
		return 0, errors.New("every job uid is in use")
	}
	id := p.freed[oldest].id
	p.freed, p.known[id] = slices.Delete(p.freed, oldest, oldest+1), true
	return id, nil
}

func (p *idPool) release(id int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.known[id] {
		p.known[id], p.freed = false, append(p.freed, freedID{id, time.Now()})
	}
}
