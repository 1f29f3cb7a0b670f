package fstree

import (
	"errors"
	"math/rand/v2"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// tempPrefix starts the name of a temporary entry that is about to replace another.
const tempPrefix = ".agent-runner-new-"

// A placer makes and removes single entries for a Writer, and counts their space.
type placer struct {
	root   *Root // a view from AsOwner
	room   int64
	shared bool
	// fd is open on the directory dir, or is -1. It is kept because neighbours in a plan usually share a directory.
	dir string
	fd  int
}

func (p *placer) leave() {
	if p.fd >= 0 {
		unix.Close(p.fd)
	}
	p.fd = -1
}

// enter opens a directory. With create, it first creates the directory and its parents if they are missing.
func (p *placer) enter(dir string, create bool) error {
	if p.fd >= 0 && p.dir == dir {
		return nil
	}
	fd, err := p.root.OpenAt(dir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if create && dir != "" && errors.Is(err, unix.ENOENT) {
		err = p.at(dir, true, func(parent int, name string) error { return p.mkdir(parent, name, 0o755) })
		if err == nil || errors.Is(err, unix.EEXIST) {
			fd, err = p.root.OpenAt(dir, unix.O_PATH|unix.O_DIRECTORY, 0)
		}
	}
	if err != nil {
		return err
	}
	p.leave()
	p.dir, p.fd = dir, fd
	return nil
}

// at calls do with a descriptor of path's directory, made writable if necessary, and with path's last name.
func (p *placer) at(path string, create bool, do func(dir int, name string) error) error {
	dir, name := Split(path)
	if !validName(name) {
		return unix.EINVAL
	}
	if err := p.enter(dir, create); err != nil {
		return err
	}
	return p.root.withRights(dir, 0o300, func() error { return sys.Retry(func() error { return do(p.fd, name) }) })
}

// find returns the status of what is at path, or nil.
func (p *placer) find(path string) *unix.Stat_t {
	var st unix.Stat_t
	if p.at(path, false, func(dir int, name string) error { return sys.Fstatat(dir, name, &st, unix.AT_SYMLINK_NOFOLLOW) }) != nil {
		return nil
	}
	return &st
}

func (p *placer) mkdir(dir int, name string, mode Mode) error {
	if p.room < BlockSize {
		return ErrTooLarge
	}
	if err := sys.Mkdirat(dir, name, uint32(mode&Copied|0o700)); err != nil {
		return err
	}
	p.room -= BlockSize
	return p.heritageHere().passTo(dir, name)
}

// remove deletes an entry. In a shared tree it keeps what others have put into the directory or in its place.
func (p *placer) remove(e *Entry) error {
	old := p.find(e.Path)
	if old == nil || p.shared && (KindOf(old) == Dir) != (e.Kind == Dir) {
		return nil
	}
	err := p.at(e.Path, false, func(dir int, name string) error {
		if p.shared && e.Kind == Dir {
			return sys.Unlinkat(dir, name, unix.AT_REMOVEDIR)
		}
		return removeAt(dir, name, nil)
	})
	if err == nil {
		p.room += freed(old)
	}
	if Gone(err) || p.shared && errors.Is(err, unix.ENOTEMPTY) {
		return nil
	}
	return err
}

// freed returns the space that is freed by removing one name of the file that st describes. st may be nil.
func freed(st *unix.Stat_t) int64 {
	switch {
	case st == nil:
		return 0
	case KindOf(st) == Dir:
		return BlockSize
	case st.Nlink > 1:
		return 0
	case KindOf(st) == Symlink:
		return symlinkSpace(st.Size)
	}
	return st.Blocks * 512
}

func symlinkSpace(length int64) int64 {
	if length < 60 { // ext4 keeps these in the inode.
		return 0
	}
	return BlockSize
}

// replace creates an entry at path, in place of any other. create makes the entry under a name that must be free, and
// fill completes it. In a shared tree that name is a temporary one, which replace then renames.
func (p *placer) replace(path string, h *heritage, create, fill func(dir int, name string) error) error {
	var old *unix.Stat_t
	temp := path
	if p.shared {
		dir, _ := Split(path)
		old, temp = p.find(path), Join(dir, tempPrefix+strconv.FormatUint(rand.Uint64(), 36))
	}
	err := p.at(temp, true, create)
	if errors.Is(err, unix.EEXIST) && !p.shared {
		if err = p.remove(&Entry{Path: path}); err == nil {
			err = p.at(path, true, create)
		}
	}
	if err != nil {
		return err
	}
	_, tempName := Split(temp)
	if err = fill(p.fd, tempName); err == nil {
		err = h.passTo(p.fd, tempName)
	}
	if err == nil && p.shared {
		err = p.at(path, false, func(dir int, name string) error { return renameOver(dir, tempName, name) })
	}
	if err != nil {
		_ = sys.Unlinkat(p.fd, tempName, 0) // The first error is the one that matters.
		return err
	}
	p.room += freed(old)
	return nil
}

func renameOver(dir int, from, to string) error {
	if err := sys.Renameat(dir, from, dir, to); !errors.Is(err, unix.EISDIR) {
		return err
	}
	err := removeAt(dir, to, nil)
	if err == nil {
		err = sys.Renameat(dir, from, dir, to)
	}
	if errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.EISDIR) || errors.Is(err, unix.EXDEV) {
		return unix.ENOENT // Somebody is still changing the directory, so the error must satisfy Gone.
	}
	return err
}

// make creates an entry that needs no content.
func (p *placer) make(e *Entry) error {
	switch {
	case e.Attributes != nil:
	case e.Kind == Dir:
		return p.makeDirectory(e)
	case e.Kind == File:
		return p.makeLink(e)
	case e.Kind == Symlink:
		return p.makeSymlink(e)
	case e.Kind == FIFO:
		mkfifo := func(dir int, name string) error { return sys.Mknodat(dir, name, unix.S_IFIFO|0o600, 0) }
		if err := p.replace(e.Path, p.heritageOf(FIFO, e.Path), mkfifo, noFill); err != nil {
			return err
		}
		return p.adjust(e, Make)
	}
	return errors.ErrUnsupported
}

// noFill is the fill function for an entry that is complete as soon as it is created.
func noFill(int, string) error { return nil }

func (p *placer) makeDirectory(e *Entry) error {
	if old := p.find(e.Path); old != nil {
		if KindOf(old) == Dir {
			return nil
		}
		if err := p.remove(&Entry{Path: e.Path, Kind: File}); err != nil {
			return err
		}
	}
	err := p.at(e.Path, true, func(dir int, name string) error { return p.mkdir(dir, name, e.Mode) })
	if errors.Is(err, unix.EEXIST) { // Somebody else has just made it.
		return nil
	}
	return err
}

func (p *placer) makeSymlink(e *Entry) error {
	space := symlinkSpace(int64(len(e.Target)))
	if space > 0 && space > p.room+freed(p.find(e.Path)) {
		return ErrTooLarge
	}
	err := p.replace(e.Path, p.heritageOf(Symlink, e.Path),
		func(dir int, name string) error { return sys.Symlinkat(e.Target, dir, name) },
		func(dir int, name string) error { return setTime(dir, name, e.MTime) })
	if err == nil {
		p.room -= space
	}
	return err
}

func (p *placer) makeLink(e *Entry) error {
	old := p.find(e.Path)
	first := p.find(e.Link) // This leaves p.fd open on the directory of e.Link.
	if first == nil || KindOf(first) != File {
		return unix.ENOENT
	}
	if old != nil && stampOf(old).inode() == stampOf(first).inode() { // A rename between two names of one file would leave both.
		return nil
	}
	firstDir, err := unix.FcntlInt(uintptr(p.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(firstDir)
	_, firstName := Split(e.Link)
	return p.replace(e.Path, nil, func(dir int, name string) error { return sys.Linkat(firstDir, firstName, dir, name, 0) }, noFill)
}

// adjust gives an existing file the entry's time and mode. A directory gets its mode only when AsOwner returns.
func (p *placer) adjust(e *Entry, action Action) error {
	if e.Attributes != nil {
		return errors.ErrUnsupported
	}
	fd, err := p.root.OpenAt(e.Path, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	st, err := fstat(fd)
	if err == nil && KindOf(&st) != e.Kind {
		err = unix.ENOENT
	}
	if err == nil && action&(Make|SetTime) != 0 {
		err = setTime(fd, "", e.MTime)
	}
	if err != nil || action&(Make|SetMode) == 0 || e.Kind == Symlink {
		return err
	}
	mode := p.root.keptMode(&st, e.Mode)
	if e.Kind != Dir {
		return chmod(fd, mode)
	}
	if _, unlocked := p.root.owner.pending[e.Path]; unlocked || modeOf(&st) != mode {
		p.root.owner.pending[e.Path] = modeChange{inode: st.Ino, seen: modeOf(&st), final: mode}
	}
	return nil
}
