// Package atomicfile replaces a file so that a reader, or a crash of the writer,
// finds either all of the old content or all of the new.
package atomicfile

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
)

// TempPrefix starts the name of a file that is still being written.
const TempPrefix = ".new-"

// Temp creates a file in dir, making dir if need be, for Commit to rename.
func Temp(dir string) (*os.File, error) {
	path := filepath.Join(dir, TempPrefix+rand.Text())
	const flags = unix.O_WRONLY | unix.O_CREAT | unix.O_EXCL | unix.O_CLOEXEC
	fd, err := unix.Open(path, flags, 0o600) // not os.OpenFile, which tries the poller in five more calls
	if errors.Is(err, unix.ENOENT) {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return nil, err
		}
		fd, err = unix.Open(path, flags, 0o600)
	}
	if err != nil {
		return nil, &fs.PathError{Op: "create a file in", Path: dir, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// Commit closes a file from Temp and moves it to path, unless writing it gave
// an error. Then it removes the file, and returns that error.
func Commit(temp *os.File, path string, writeErr error) error {
	err := errors.Join(writeErr, temp.Close())
	if err == nil {
		if err = unix.Rename(temp.Name(), path); errors.Is(err, unix.ENOENT) {
			if err = os.MkdirAll(filepath.Dir(path), 0o700); err == nil {
				err = unix.Rename(temp.Name(), path)
			}
		}
		if err != nil {
			err = &fs.PathError{Op: "write", Path: path, Err: err}
		}
	}
	if err != nil {
		_ = os.Remove(temp.Name()) // the first error is the one that matters
	}
	return err
}

// Write replaces the file at path.
func Write(path string, data []byte) error {
	temp, err := Temp(filepath.Dir(path))
	if err != nil {
		return err
	}
	_, err = temp.Write(data)
	return Commit(temp, path, err)
}

// WriteJSON replaces the file at path with v.
func WriteJSON[T any](path string, v T) error {
	data, err := codec.Indent(v)
	if err != nil {
		return err
	}
	return Write(path, data)
}

// ReadJSON reads what WriteJSON wrote.
func ReadJSON[T any](path string) (*T, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	v, err := codec.Unmarshal[T](data)
	if err != nil {
		return nil, &fs.PathError{Op: "read the damaged", Path: path, Err: err}
	}
	return v, nil
}
