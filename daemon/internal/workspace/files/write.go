package files

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	newFileMode   = 0o644
	newFolderMode = 0o755
)

// Write replaces a file in one step, and makes the folders above it. admit is
// called once before anything changes, with the bytes that the workspace will
// gain, which are negative if it shrinks. Its error is returned as it is.
func Write(root *fstree.Root, p rpc.WriteParams, admit func(growthBytes int64) error) (*rpc.FileInfo, error) {
	data := p.Data
	if (p.Content == nil) == (p.Data == nil) {
		return nil, invalid("content", `an empty file has "content": ""`, "give either content or base64")
	}
	if p.Content != nil {
		data = []byte(*p.Content)
	}
	at, err := locate(root, p.Path)
	if err != nil {
		return nil, err
	}
	if strings.HasSuffix(p.Path, "/") {
		return nil, invalid("path", "name a file: the folders above it are made", "%q ends in a slash", p.Path)
	}
	mode, freed, err := replaced(root, at.actual)
	if err != nil {
		return nil, explain(p.Path, err)
	}
	switch {
	case p.Executable == nil:
	case *p.Executable:
		mode |= unix.S_IXUSR | mode&0o044>>2 // for those who may read it
	default:
		mode &^= 0o111
	}
	if err := admit(int64(len(data)) - freed); err != nil {
		return nil, err
	}
	entry, err := install(root, at.actual, data, mode)
	if err != nil {
		return nil, explain(p.Path, err)
	}
	return new(describe(at.asked, &entry)), nil
}

// replaced returns the mode of the file at a path, and the bytes that replacing it frees.
func replaced(root *fstree.Root, actual string) (mode uint32, freed int64, err error) {
	st, err := stat(root, actual)
	if errors.Is(err, fs.ErrNotExist) {
		return newFileMode, 0, nil
	}
	if err != nil {
		return 0, 0, err
	}
	if st.Nlink == 1 {
		freed = min(st.Size, st.Blocks*512) // holes take no room
	}
	return st.Mode & 0o777, freed, regular(&st)
}

func install(root *fstree.Root, actual string, data []byte, mode uint32) (fstree.Entry, error) {
	dir, name := fstree.Split(actual)
	parent, err := makeFolder(root, dir)
	if err != nil {
		return fstree.Entry{}, err
	}
	defer parent.Close()
	at, temporary := int(parent.Fd()), ".task_env_write_"+rand.Text() // a hidden name
	// The file has no name until it is whole, so neither a job nor a crash finds half of it.
	fd, err := unix.Openat(at, ".", unix.O_WRONLY|unix.O_TMPFILE|unix.O_CLOEXEC, 0o600)
	named := errors.Is(err, unix.EOPNOTSUPP)
	if named {
		fd, err = unix.Openat(at, temporary, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	}
	if err != nil {
		return fstree.Entry{}, err
	}
	file := os.NewFile(uintptr(fd), actual)
	defer file.Close() // fill has synced it
	info, err := fill(file, data, mode)
	if err == nil && !named {
		err = unix.Linkat(unix.AT_FDCWD, descriptorPath(fd), at, temporary, unix.AT_SYMLINK_FOLLOW)
	}
	if err == nil {
		err = unix.Renameat(at, temporary, at, name)
	}
	if err != nil {
		_ = unix.Unlinkat(at, temporary, 0) // it may not have come to exist
		return fstree.Entry{}, err
	}
	return fstree.Entry{Kind: fstree.File, Mode: fstree.Mode(mode), Size: int64(len(data)), MTime: info.ModTime().UnixNano()}, parent.Sync()
}

func fill(file *os.File, data []byte, mode uint32) (fs.FileInfo, error) {
	if _, err := file.Write(data); err != nil {
		return nil, err
	}
	if err := errors.Join(file.Chmod(fs.FileMode(mode)), file.Sync()); err != nil {
		return nil, err
	}
	return file.Stat()
}

// makeFolder opens a folder, after making it and those above it where they are missing.
func makeFolder(root *fstree.Root, actual string) (*os.File, error) {
	folder, err := openFolder(root, actual)
	if actual == "" || !errors.Is(err, fs.ErrNotExist) {
		return folder, err
	}
	dir, name := fstree.Split(actual)
	parent, err := makeFolder(root, dir)
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	switch err := unix.Mkdirat(int(parent.Fd()), name, newFolderMode); {
	case errors.Is(err, unix.EEXIST):
		return openFolder(root, actual)
	case err != nil:
		return nil, err
	}
	if folder, err = openFolder(root, actual); err != nil {
		return nil, err
	}
	if err := errors.Join(folder.Chmod(newFolderMode), parent.Sync()); err != nil { // whatever the umask
		folder.Close()
		return nil, err
	}
	return folder, nil
}

// descriptorPath names the very thing that fd is open on, for calls that take no such descriptor.
func descriptorPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }
