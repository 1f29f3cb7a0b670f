package fileserver

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/fileproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/tarcopy"
)

const (
	appeared = unix.IN_CREATE | unix.IN_MOVED_TO
	vanished = unix.IN_DELETE | unix.IN_MOVED_FROM
	selfGone = unix.IN_DELETE_SELF | unix.IN_MOVE_SELF | unix.IN_UNMOUNT
	watched  = appeared | vanished | selfGone | unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_ONLYDIR | unix.IN_DONT_FOLLOW | unix.IN_EXCL_UNLINK
)

// A watcher follows one directory. Its paths start at that directory, which is "".
type watcher struct {
	*server
	top     string // absolute, and without symlinks
	inotify int
	dirs    map[int]string // by watch descriptor
	// parent is the descriptor of the directory above, or -1. While a process is in a directory that has been removed, only that tells of it.
	parent int
	// draftMove is the cookie of the latest move that gave a draft its name.
	draftMove uint32
}

// watch sends events until the directory has gone. Usually the daemon kills the process before that.
func (s *server) watch() (wire.Message, error) {
	info, err := s.at.describe(0)
	if err != nil {
		return nil, err
	}
	if err := os.Chdir("/"); err != nil { // The kernel would not report the removal of our own directory.
		return nil, err
	}
	w := watcher{server: s, top: info.RealPath, dirs: map[int]string{}}
	if w.inotify, err = unix.InotifyInit1(unix.IN_CLOEXEC); err != nil {
		return nil, s.tooManyWatches(err)
	}
	defer unix.Close(w.inotify)
	if err := w.add("", false); err != nil {
		return nil, err
	}
	w.parent = -1
	if w.top != "/" {
		w.parent, _ = unix.InotifyAddWatch(w.inotify, filepath.Dir(w.top), unix.IN_DELETE|unix.IN_MOVED_TO) // It may be closed to us.
	}
	w.report(fileproto.Watching, "", true)
	for records := make([]byte, 64<<10); ; {
		if err := s.conn.Flush(); err != nil {
			return nil, err
		}
		n, err := sys.Read(w.inotify, records)
		if err != nil {
			return nil, err
		}
		if ended, err := w.handleAll(records[:n]); ended || err != nil {
			return done, err
		}
	}
}

func (s *server) tooManyWatches(err error) error {
	f := s.at.failure(err)
	f.Cause = fileproto.CauseWatches
	return f
}

func (w *watcher) report(kind fileproto.EventKind, path string, isDir bool) {
	w.send(fileproto.Event{Kind: kind, Path: path, Directory: isDir})
}

// reportContent follows the creation of a file that has content already. If that came before its name, the kernel tells of no write.
func (w *watcher) reportContent(path string) {
	var st unix.Stat_t
	if sys.Lstat(browse.Join(w.top, path), &st) == nil && fstree.KindOf(&st) == fstree.File && st.Size > 0 {
		w.report(fileproto.Modified, path, false)
	}
}

func (w *watcher) send(event fileproto.Event) {
	event.Path = place{shown: browse.Join(w.at.shown, event.Path)}.name()
	_ = w.conn.Queue(fileproto.TypeEvent, wire.Encode(&event)) // The next Flush fails too.
}

// add watches a directory and, in a recursive watch, those beneath it. In a new directory
// it reports every entry, since that may have been made before the watch began.
func (w *watcher) add(dir string, isNew bool) error {
	path := browse.Join(w.top, dir)
	descriptor, err := unix.InotifyAddWatch(w.inotify, path, watched)
	var entries []fs.DirEntry
	if err == nil {
		w.dirs[descriptor] = dir
		if w.Recursive {
			entries, err = os.ReadDir(path)
		}
	}
	switch {
	case errors.Is(err, unix.ENOSPC):
		return w.tooManyWatches(err)
	case err != nil && (dir == "" || !browse.OutOfReach(err)):
		return err
	}
	for _, entry := range entries {
		if isDraft(entry.Name()) {
			continue
		}
		path := fstree.Join(dir, entry.Name())
		if isNew {
			w.report(fileproto.Created, path, entry.IsDir())
			w.reportContent(path)
		}
		if entry.IsDir() {
			if err := w.add(path, isNew); err != nil {
				return err
			}
		}
	}
	return nil
}

// drop ends the watches of a directory that has been moved, and of those beneath it.
func (w *watcher) drop(dir string) {
	for descriptor, path := range w.dirs {
		if path == dir || fstree.Beneath(path, dir) {
			_, _ = unix.InotifyRmWatch(w.inotify, uint32(descriptor)) // The directory may have been removed since.
			delete(w.dirs, descriptor)
		}
	}
}

// isDraft reports whether a name is that of a file which a write has not finished.
func isDraft(name string) bool { return strings.HasPrefix(name, tarcopy.DraftPrefix) }

// isUnnamed reports whether an event is about a file from O_TMPFILE, which the kernel calls "#" and its inode.
func (w *watcher) isUnnamed(path, name string) bool {
	return strings.TrimRight(name, "0123456789") == "#" && sys.Lstat(browse.Join(w.top, path), new(unix.Stat_t)) != nil
}

func (w *watcher) handleAll(records []byte) (ended bool, err error) {
	for len(records) > 0 && !ended && err == nil {
		var event unix.InotifyEvent
		size, _ := binary.Decode(records, binary.NativeEndian, &event) // The kernel returns whole records.
		name := unix.ByteSliceToString(records[size : size+int(event.Len)])
		records = records[size+int(event.Len):]
		ended, err = w.handle(&event, name)
	}
	return ended, err
}

func (w *watcher) handle(event *unix.InotifyEvent, name string) (ended bool, _ error) {
	has := func(bits uint32) bool { return event.Mask&bits != 0 }
	dir, known := w.dirs[int(event.Wd)]
	path, isDir := browse.Join(dir, name), has(unix.IN_ISDIR)
	switch {
	case has(unix.IN_Q_OVERFLOW):
		return false, w.recover()
	case int(event.Wd) == w.parent && name == filepath.Base(w.top), known && has(selfGone) && dir == "":
		w.report(fileproto.Removed, "", true)
		return true, nil
	case !known:
	case has(unix.IN_IGNORED):
		delete(w.dirs, int(event.Wd))
	case name == "" && dir != "": // The directory above reports the same.
	case has(unix.IN_ATTRIB|unix.IN_MODIFY) && w.isUnnamed(path, name):
	case isDraft(name):
		w.draftMove = event.Cookie
	case has(unix.IN_MOVED_TO) && event.Cookie == w.draftMove && !isDir, has(unix.IN_MODIFY):
		w.report(fileproto.Modified, path, isDir)
	case has(unix.IN_ATTRIB):
		w.report(fileproto.Attributes, path, isDir)
	case has(vanished):
		w.send(fileproto.Event{Kind: fileproto.Removed, Path: path, Directory: isDir, Moved: has(unix.IN_MOVED_FROM)})
		if isDir && has(unix.IN_MOVED_FROM) {
			w.drop(path)
		}
	case has(appeared):
		w.send(fileproto.Event{Kind: fileproto.Created, Path: path, Directory: isDir, Moved: has(unix.IN_MOVED_TO)})
		if !has(unix.IN_MOVED_TO) {
			w.reportContent(path)
		}
		if isDir && w.Recursive {
			return false, w.add(path, true)
		}
	}
	return false, nil
}

// recover follows the loss of events, which may have been about directories. It watches those that are there now, and no others.
func (w *watcher) recover() error {
	before := w.dirs
	w.dirs = map[int]string{}
	if err := w.add("", false); err != nil {
		return err
	}
	for descriptor := range before {
		if _, kept := w.dirs[descriptor]; !kept {
			_, _ = unix.InotifyRmWatch(w.inotify, uint32(descriptor)) // The directory may have been removed.
		}
	}
	w.report(fileproto.Overflow, "", true)
	return nil
}
