package checkpoint

import (
	"fmt"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/mirror"
)

// Room is what a restored tree may take. A field that is zero bounds nothing.
type Room struct {
	// Bytes are in blocks, so holes are free.
	Bytes   int64
	Entries int
}

// check comes before anything is removed. written is the space of the files that the plan writes.
func (room Room) check(found, wanted []mirror.Entry, plan *mirror.Plan, written int64) error {
	goes := map[string]bool{}
	for _, path := range cleared(plan) {
		goes[path] = true
	}
	space, counted := written, map[uint64]bool{}
	for i := range found {
		if e := &found[i]; !goes[e.Path] && (e.Kind != fstree.File || !counted[e.Stamp.Ino]) {
			space, counted[e.Stamp.Ino] = space+e.Space, true
		}
	}
	grows := false
	for i := range plan.Steps {
		if s := &plan.Steps[i]; !s.SameContent {
			if grows = true; s.Kind == fstree.Dir {
				space += fstree.BlockSize
			}
		}
	}
	inodes := 0
	for i := range wanted {
		if wanted[i].Link == "" {
			inodes++
		}
	}
	if grows && (room.Bytes > 0 && space > room.Bytes || room.Entries > 0 && inodes > room.Entries) {
		return fmt.Errorf("%w (%d bytes in %d entries)", mirror.ErrTooLarge, space, inodes)
	}
	return nil
}
