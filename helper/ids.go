package helper

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/agent-runner/agent-runner/jail"
)

// An IDRange is a run of host ids that belong to no user or group. Each live
// sandbox has one of them to itself, as its uid and its gid.
type IDRange struct {
	First int `toml:"first"`
	Count int `toml:"count"`
}

func (r IDRange) contains(id int) bool { return id >= r.First && id-r.First < r.Count }

func (r IDRange) overlaps(other IDRange) bool {
	return r.contains(other.First) || other.contains(r.First)
}

func (r IDRange) isSpare() bool { return r.First >= 1000 && r.Count >= 1 && r.Count <= 1<<31-r.First }

// These lie in gaps of the allocations that systemd documents for distributions.
var (
	defaultIDs      = IDRange{0x7000_0000, 1024}
	defaultImageIDs = IDRange{0x7080_0000, jail.ImageIDs}
	embeddedIDs     = IDRange{0x7100_0000, 1 << 27}
	// containerIDs are for a container that has 16 bits of ids.
	containerIDs = IDRange{60_800, 384}
)

// SpareIDs returns the ids that a process without a helper gives to jobs. That is
// the zero range unless it is root, and has ids to give.
func SpareIDs() IDRange {
	if os.Geteuid() != 0 {
		return IDRange{}
	}
	for _, want := range []IDRange{embeddedIDs, containerIDs} {
		for _, have := range uidMap() {
			if have.inside.contains(want.First) && have.inside.contains(want.First+want.Count-1) {
				return want
			}
		}
	}
	return IDRange{}
}

// isHostRoot is false for the root of a user namespace that a plain user made.
func isHostRoot() bool {
	for _, m := range uidMap() {
		if m.inside.First == 0 && m.outside != 0 {
			return false
		}
	}
	return os.Geteuid() == 0
}

type mapping struct {
	inside  IDRange
	outside int
}

func uidMap() (mappings []mapping) {
	text, err := os.ReadFile("/proc/self/uid_map")
	if err != nil { // a kernel without user namespaces
		return []mapping{{inside: IDRange{0, 1<<32 - 1}}}
	}
	for line := range strings.Lines(string(text)) {
		var m mapping
		if _, err := fmt.Sscan(line, &m.inside.First, &m.outside, &m.inside.Count); err == nil {
			mappings = append(mappings, m)
		}
	}
	return mappings
}

// idPool knows the ids in use, so ranges may overlap.
type idPool struct {
	mu   sync.Mutex
	used map[int]bool
	// freed are ids that were in use, the latest last. A jail.Base has them set up.
	freed []int
}

// take returns a free id, or 0 from an empty range. A new one is chosen at random,
// which keeps apart processes that cannot see each other's pools.
func (p *idPool) take(r IDRange) (int, error) {
	if r.Count == 0 {
		return 0, nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.used == nil {
		p.used = map[int]bool{}
	}
	for i, id := range slices.Backward(p.freed) {
		if r.contains(id) {
			p.freed, p.used[id] = slices.Delete(p.freed, i, i+1), true
			return id, nil
		}
	}
	start := rand.N(r.Count)
	for i := range r.Count {
		if id := r.First + (start+i)%r.Count; !p.used[id] {
			p.used[id] = true
			return id, nil
		}
	}
	return 0, errors.New("every job uid is in use")
}

func (p *idPool) release(id int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.used[id] {
		delete(p.used, id)
		p.freed = append(p.freed, id)
	}
}
