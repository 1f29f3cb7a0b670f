package guestagent

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// keptFiles has, by path, the files that the environment of every process names.
type keptFiles map[string][]byte

// write creates each file that is missing, since a command may have removed it. It leaves alone what is there.
func (k keptFiles) write() (err error) {
	for path, content := range k {
		if sys.Access(path, unix.F_OK) != nil {
			err = errors.Join(err, create(path, content))
		}
	}
	return err
}

// remove removes the files, for write to make anew.
func (k keptFiles) remove() {
	for path := range k {
		_ = sys.Unlink(path) // Most starts find none.
	}
}

// create follows no link to a descriptor of the agent's, and opens nothing that a process has put at the path.
func create(path string, content []byte) error {
	_ = os.Mkdir(filepath.Dir(path), 0o755) // It may exist. Otherwise the open says what is wrong.
	fd, err := sys.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{
		Flags: unix.O_WRONLY | unix.O_CREAT | unix.O_EXCL | unix.O_CLOEXEC, Mode: 0o444, Resolve: unix.RESOLVE_NO_MAGICLINKS,
	})
	if err != nil {
		return &os.PathError{Op: "create", Path: path, Err: err}
	}
	f := os.NewFile(uintptr(fd), path)
	defer f.Close()
	if _, err := f.Write(content); err != nil { // Part of a file would stay for good.
		return errors.Join(err, os.Remove(path))
	}
	return nil
}
