// Package etc keeps the /etc of jails on the host's programs: a copy of the host's public configuration, with the
// jail's own users and hosts. It is a copy so that nothing shows in a jail before it has been judged.
package etc

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/credential"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// How long one look at the source serves. A watch misses mounts, and writes through a hard link from elsewhere.
const (
	freshFor        = time.Second
	freshUnderWatch = time.Minute
)

// A Copy is updated in place, so the jails that run see the host's changes too. Several processes may share one.
type Copy struct {
	// Source is the host's /etc, and Dir a directory for the Copy alone.
	Source, Dir string

	mu      sync.Mutex
	checked time.Time
	watch   *watch // or nil
}

// Watch spares most calls of Refresh their look at the source. It comes before the first, and needs a Close.
func (c *Copy) Watch() (err error) {
	c.watch, err = newWatch()
	return err
}

// Close ends the watch, if there is one.
func (c *Copy) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	w := c.watch
	if w == nil {
		return nil
	}
	c.watch = nil
	return unix.Close(w.inotify)
}

// Files returns the directory that a jail has as its /etc.
func (c *Copy) Files() string { return filepath.Join(c.Dir, "files") }

func (c *Copy) stampPath() string { return filepath.Join(c.Dir, "stamp") }

// Refresh brings the copy up to date.
func (c *Copy) Refresh() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isFresh() {
		return nil
	}
	began := time.Now()
	c.checked = time.Time{} // A look that fails has still used up the watch's news.
	if err := c.refresh(); err != nil {
		return fmt.Errorf("copy the host's public configuration: %w", err)
	}
	c.checked = began
	return nil
}

func (c *Copy) isFresh() bool {
	age := time.Since(c.checked)
	return age < freshFor || age < freshUnderWatch && c.watch != nil && c.watch.isQuiet()
}

func (c *Copy) refresh() error {
	if c.watch != nil {
		c.watch.restart()
		c.watch.add(c.Source)
	}
	source, err := fstree.OpenRoot(c.Source)
	if err != nil {
		return err
	}
	defer source.Close()
	at := fstree.Now()
	listing, err := source.Walk(fstree.Visitor{Visit: c.visit, Unreadable: c.passOver, Parallel: true})
	if err != nil {
		return err
	}
	own := identityOf(c.Source)
	stamp := stampOf(listing.Entries, own, at)
	if c.has(stamp) {
		return nil
	}
	if err := errors.Join(os.MkdirAll(c.Files(), 0o700), os.Chmod(c.Files(), 0o755)); err != nil {
		return err
	}
	lock, err := atomicfs.Lock(c.Dir, atomicfs.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Unlock()
	if c.has(stamp) { // Another process has done the work meanwhile.
		return nil
	}
	if err := os.RemoveAll(c.stampPath()); err != nil {
		return err
	}
	if err := c.write(read(source, listing.Entries, own)); err != nil {
		return err
	}
	return os.WriteFile(c.stampPath(), stamp, 0o600)
}

// Unaltered returns the paths of the host's own files that the copy has whole, for a jail that can have no copy.
func (c *Copy) Unaltered() (paths []string, _ error) {
	root, err := fstree.OpenRoot(c.Files())
	if err != nil {
		return nil, err
	}
	defer root.Close()
	listing, err := root.List(fstree.Filter{Verbatim: true})
	for _, e := range listing.Entries {
		if e.Kind != fstree.File || describesTheMachine(e.Path) {
			continue
		}
		path := filepath.Join(c.Source, e.Path)
		if info, err := os.Lstat(path); err == nil && info.Size() == e.Size {
			paths = append(paths, path)
		}
	}
	return paths, err
}

func (c *Copy) visit(n *fstree.Node) (fstree.Verdict, error) {
	n.Shared = false
	if !isPublic(&n.Entry) {
		return fstree.Skip, nil
	}
	if c.watch != nil && n.Kind == fstree.Dir {
		c.watch.add(filepath.Join(c.Source, n.Path))
	}
	return fstree.Take, nil
}

// passOver leaves out what cannot be read. The cause may go away with no event.
func (c *Copy) passOver(string, error) error {
	if c.watch != nil {
		c.watch.partial.Store(true)
	}
	return nil
}

// stampOf returns what changes whenever the copy must. It is nil if a file is too new for its next edit to show.
// It changes with each boot too, so the copy needs no sync.
func stampOf(entries []fstree.Entry, own identity, at time.Time) []byte {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // The kernel always has it.
	text := fmt.Append(boot, credential.Rules, own, layout.Skeleton)
	for i := range entries {
		if !entries[i].Stamp.Settled(at) {
			return nil
		}
		text = entries[i].Append(text)
	}
	sum := sha256.Sum256(text)
	return sum[:]
}

func (c *Copy) has(stamp []byte) bool {
	recorded, _ := os.ReadFile(c.stampPath()) // A new copy has none.
	return stamp != nil && bytes.Equal(recorded, stamp)
}

// A tree is the entries of a copy, with the content of each file.
type tree struct {
	entries  []fstree.Entry
	contents map[string][]byte
}

// read returns the listed entries that come, with the jail's own files.
func read(source *fstree.Root, listed []fstree.Entry, own identity) tree {
	t := tree{contents: map[string][]byte{}}
	t.entries = fstree.Without(listed, func(e *fstree.Entry) bool {
		e.Mode = fstree.UsualMode(e.Kind, e.Exec())
		if e.Kind != fstree.File {
			return false
		}
		content, err := source.ReadFile(e.Path)
		content, comes := own.publicPart(e.Path, content)
		t.contents[e.Path], e.Size = content, int64(len(content))
		return err != nil || !comes
	})
	for _, step := range layout.Skeleton {
		switch name, inEtc := strings.CutPrefix(step.Path, "/etc/"); {
		case !inEtc:
		case step.Op == layout.Symlink:
			t.entries = append(t.entries, fstree.Entry{Path: name, Kind: fstree.Symlink, Target: step.Text})
		default:
			t.entries = append(t.entries, fstree.Entry{Path: name, Kind: fstree.File, Mode: 0o644, Size: int64(len(step.Text))})
			t.contents[name] = []byte(step.Text)
		}
	}
	slices.SortFunc(t.entries, func(a, b fstree.Entry) int { return fstree.Compare(a.Path, b.Path) })
	return t
}

// write makes the copy equal to a tree. Each file changes in one step.
func (c *Copy) write(t tree) error {
	root, err := fstree.OpenRoot(c.Files())
	if err != nil {
		return err
	}
	defer root.Close()
	old, err := root.List(fstree.Filter{Verbatim: true})
	if err != nil {
		return err
	}
	plan := fstree.NewPlan(old.Entries, t.entries, func(was, _ *fstree.Entry) bool {
		content, err := root.ReadFile(was.Path)
		return err == nil && bytes.Equal(content, t.contents[was.Path])
	})
	// No jail has a copy that is empty, so that one is filled in place.
	writer := fstree.Writer{Root: root, Room: fstree.Unbounded, Shared: len(old.Entries) > 0}
	return writer.Apply(plan, func(paths []string, use func(int, io.Reader) error) error {
		for i, path := range paths {
			if err := use(i, bytes.NewReader(t.contents[path])); err != nil {
				return err
			}
		}
		return nil
	})
}
