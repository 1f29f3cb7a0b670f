package layer

import (
	"bufio"
	"errors"
	"os"
	"strconv"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/snapshot"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/helper"
	"github.com/agent-runner/agent-runner/internal/fstree"
)

// A layer's fields are under its Cache's mutex, but lease is anyone's once ready is closed.
type layer struct {
	caller store.Caller
	root   fstree.Hash
	count  int
	bytes  int64
	// spent is the cost of the deltas so far. Once a new layer would have been
	// cheaper, this one has served its time.
	cost, spent snapshot.Cost
	expiry      *time.Timer
	// holders are the list, and the jobs whose sandboxes are still to be built.
	holders int

	// building has the entries until listing does, which keeps them out of an idle daemon's memory.
	building []fstree.Entry
	listing  *os.File
	lease    *helper.Layer // nil if it could not be filled
	ready    chan struct{}
}

func newLayer(caller store.Caller, files *snapshot.Snapshot) *layer {
	l := &layer{caller: caller, root: files.Root, count: len(files.Entries), cost: files.Cost(), building: files.Entries, holders: 1, ready: make(chan struct{})}
	for i := range files.Entries {
		l.bytes += files.Entries[i].Size + blockSize
	}
	return l
}

func (l *layer) isLost() bool { return l.lease != nil && l.lease.Lost() }

func (l *layer) releaseLocked() {
	if l.holders--; l.holders == 0 && l.lease != nil {
		l.listing.Close()
		l.lease.Close()
	}
}

func pathOf(f *os.File) string { return "/proc/self/fd/" + strconv.Itoa(int(f.Fd())) }

// saveListing returns a file that was made in dir, and has no name any more.
func saveListing(dir *os.File, entries []fstree.Entry) (*os.File, error) {
	f, err := os.CreateTemp(pathOf(dir), "")
	if err != nil {
		return nil, err
	}
	w := bufio.NewWriterSize(f, 64<<10)
	for i := range entries {
		_, _ = w.Write(entries[i].Append(w.AvailableBuffer())) // Flush reports it
	}
	return f, errors.Join(os.Remove(f.Name()), w.Flush())
}

func (l *layer) entries() ([]fstree.Entry, error) {
	if l.listing == nil {
		return l.building, nil
	}
	encoded, err := os.ReadFile(pathOf(l.listing))
	if err != nil {
		return nil, err
	}
	return fstree.DecodeEntries(nil, encoded)
}
