package changes

import (
	"io"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/guest"
	"github.com/agent-runner/agent-runner/daemon/internal/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/guestproto"
	"github.com/agent-runner/agent-runner/internal/wire"
)

// stampMargin allows for a file system that counts in seconds. A file that is
// younger when it is listed could change without its stamp.
const stampMargin = 2 * time.Second

// A Watch finds the changes in a folder of ours that a job works on in place. It is
// the Source of the job's snapshot, and keeps the stamps that that does not.
type Watch struct {
	*fstree.Root
	filter  fstree.Filter
	listed  []fstree.Entry
	settled int64
}

// List implements fstree.Source.
func (w *Watch) List(filter fstree.Filter) (fstree.Listing, error) {
	w.filter, w.settled = filter, time.Now().Add(-stampMargin).UnixNano()
	listing, err := w.Root.List(filter)
	w.listed = slices.Clone(listing.Entries)
	return listing, err
}

// Close leaves the folder open.
func (*Watch) Close() error { return nil }

// Compare says what a guest agent's scan would, of the paths that the snapshot's filter takes.
func (w *Watch) Compare(before *snapshot.Snapshot) (*guest.Scan, error) {
	now, err := w.Root.List(w.filter)
	if err != nil {
		return nil, err
	}
	return compare(before, now.Entries, w.differs, func(string) bool { return false }), nil
}

func compare(before *snapshot.Snapshot, now []fstree.Entry, differs func(old, now *fstree.Entry) bool, isLeftOut func(path string) bool) *guest.Scan {
	scan, kept := &guest.Scan{}, 0
	note := func(e *fstree.Entry, finding guestproto.Finding) {
		if isLeftOut(e.Path) {
			finding |= guestproto.Derived
		} else if kept++; kept > guestproto.MaxChanges {
			scan.MoreChanges = true
			return
		}
		scan.Found = append(scan.Found, guest.Found{Entry: *e, Finding: finding})
	}
	for i := range now {
		if e := &now[i]; e.Kind != fstree.Dir && !scan.MoreChanges && differs(before.Find(e.Path), e) {
			note(e, guestproto.Changed)
		}
	}
	for i := range before.Entries {
		e := &before.Entries[i]
		if at, found := fstree.Find(now, e.Path); e.Kind != fstree.Dir && (!found || now[at].Kind == fstree.Dir) {
			note(e, guestproto.Deleted)
		}
	}
	slices.SortFunc(scan.Found, func(a, b guest.Found) int { return strings.Compare(a.Path, b.Path) })
	return scan
}

func differsOnItsFace(before, now *fstree.Entry) bool {
	return before == nil || before.Kind != now.Kind || before.Exec != now.Exec || before.Size != now.Size || before.Target != now.Target
}

func (w *Watch) differs(before, now *fstree.Entry) bool {
	if differsOnItsFace(before, now) {
		return true
	}
	if i, found := fstree.Find(w.listed, now.Path); now.Kind != fstree.File || found && w.listed[i].Stamp == now.Stamp && now.Stamp.CTime < w.settled {
		return false
	}
	hash, err := w.HashFile(now.Path)
	return err != nil || hash != before.Hash
}

// Fetch implements Fetcher.
func (w *Watch) Fetch(files []*guest.Found, use func(*guest.Found, io.Reader) error) error {
	for _, f := range files {
		content, err := w.Open(f.Path)
		if err != nil {
			content = io.NopCloser(unreadable{})
		}
		err = use(f, io.LimitReader(content, f.Size))
		if content.Close(); err != nil {
			return err
		}
	}
	return nil
}

type unreadable struct{}

func (unreadable) Read([]byte) (int, error) { return 0, &wire.BrokenError{Errno: syscall.EACCES} }
