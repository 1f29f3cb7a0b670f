package fstree

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// A sourceError is a failure to read a file's content, as opposed to a failure to write it.
type sourceError struct{ error }

// write creates a file. The space of the file that it replaces counts as room, unless that file has names other than
// e.Path and otherNames.
func (p *placer) write(e *Entry, content io.Reader, otherNames []string) (stamp Stamp, _ error) {
	if e.Attributes != nil {
		return stamp, errors.ErrUnsupported
	}
	var credit, space int64
	names := append([]string{e.Path}, otherNames...)
	h := p.heritageOf(File, names...)
	if p.shared {
		credit = p.spaceOf(names)
	} else {
		for _, name := range otherNames { // They would keep the old content on the disk.
			_ = p.remove(&Entry{Path: name}) // The new link meets the same error.
		}
	}
	fd := -1
	create := func(dir int, name string) (err error) {
		fd, err = sys.Openat(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, uint32(e.Mode&Copied))
		return err
	}
	err := p.replace(e.Path, h, create, func(int, string) (err error) {
		if space, err = fillFile(fd, content, p.room+credit); err == nil {
			stamp, err = finishFile(fd, e)
		}
		closeErr := unix.Close(fd)
		return cmp.Or(err, closeErr)
	})
	p.root.users.noteWrite(e.Path, h, err)
	if err != nil {
		return stamp, err
	}
	p.room -= space
	if h != nil { // Its owner has changed the stamp.
		if st := p.find(e.Path); st != nil {
			stamp = stampOf(st)
		}
	}
	return stamp, nil
}

// spaceOf returns the space of the files all of whose names are in paths.
func (p *placer) spaceOf(paths []string) (space int64) {
	names, seen := map[uint64]uint64{}, map[string]bool{}
	for _, path := range paths {
		st := p.find(path)
		if st == nil || KindOf(st) != File || seen[path] {
			continue
		}
		seen[path] = true
		names[st.Ino]++
		if names[st.Ino] == uint64(st.Nlink) { //nolint:unconvert // Nlink has 32 bits on arm64
			space += st.Blocks * 512
		}
	}
	return space
}

// fillFile writes content to fd, and returns the space that it takes. It fails with ErrTooLarge if that exceeds room.
func fillFile(fd int, content io.Reader, room int64) (space int64, _ error) {
	blocksTo := func(offset int64) int64 { return (offset + BlockSize - 1) / BlockSize }
	var end int64
	var writeErr error
	size, err := EachPiece(content, func(offset int64, piece []byte) error {
		space += (blocksTo(offset+int64(len(piece))) - max(offset/BlockSize, blocksTo(end))) * BlockSize
		end = offset + int64(len(piece))
		writeErr = ErrTooLarge
		if space <= room {
			writeErr = WriteAt(fd, offset, piece)
		}
		return writeErr
	})
	switch {
	case writeErr != nil:
		return 0, writeErr
	case err != nil:
		return 0, &sourceError{err}
	case end != size:
		return space, sys.Ftruncate(fd, size)
	}
	return space, nil
}

// WriteSparse fills an empty file, and leaves holes for blocks of zeros. It returns the file's size. A failed write names path.
func WriteSparse(fd int, path string, content io.Reader) (size int64, _ error) {
	var end int64
	size, err := EachPiece(content, func(offset int64, piece []byte) error {
		end = offset + int64(len(piece))
		if err := WriteAt(fd, offset, piece); err != nil {
			return &fs.PathError{Op: "write", Path: path, Err: err}
		}
		return nil
	})
	if err == nil && end < size { // The file ends in a hole.
		err = os.NewSyscallError("ftruncate", sys.Ftruncate(fd, size))
	}
	return size, err
}

// WriteAt writes all of data to a plain descriptor.
func WriteAt(fd int, offset int64, data []byte) error {
	for len(data) > 0 {
		n, err := sys.Pwrite(fd, data, offset)
		if err != nil {
			return err
		}
		data, offset = data[n:], offset+int64(n)
	}
	return nil
}

func finishFile(fd int, e *Entry) (Stamp, error) {
	if err := setTime(fd, "", e.MTime); err != nil {
		return Stamp{}, err
	}
	st, err := fstat(fd)
	if err != nil || modeOf(&st) == e.Mode&Copied {
		return stampOf(&st), err
	}
	if err := chmod(fd, e.Mode&Copied); err != nil { // The umask has taken some bits.
		return Stamp{}, err
	}
	st, err = fstat(fd)
	return stampOf(&st), err
}
