package fstree

import (
	"errors"
	"io"
	"io/fs"

	"golang.org/x/sys/unix"
)

// Open returns the content of the regular file at path, up to the size that it
// has now, so that a file which keeps growing still has an end.
func (f *Root) Open(path string) (io.ReadCloser, error) {
	// O_NONBLOCK and O_NOCTTY: a pipe or terminal may have taken the file's place.
	fd, err := f.OpenAt(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	var st unix.Stat_t
	if err = unix.Fstat(fd, &st); err == nil && st.Mode&unix.S_IFMT != unix.S_IFREG {
		err = unix.EINVAL
	}
	if err != nil {
		unix.Close(fd)
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return &file{fd: fd, left: st.Size}, nil
}

// openToRemember is Open for content that will be remembered by its stamp. A write
// through a shared mapping changes the stamp only if its page was clean, so this
// has the kernel start to write back those that are not.
func (f *Root) openToRemember(path string) (io.ReadCloser, error) {
	content, err := f.Open(path)
	if opened, ok := content.(*file); ok {
		_ = unix.SyncFileRange(opened.fd, 0, 0, unix.SYNC_FILE_RANGE_WAIT_BEFORE|unix.SYNC_FILE_RANGE_WRITE) // the content is right either way
	}
	return content, err
}

// HashFile returns the digest of the regular file at path.
func (f *Root) HashFile(path string) (Hash, error) {
	content, err := f.Open(path)
	if err != nil {
		return Hash{}, err
	}
	defer content.Close()
	hash, _, err := CopyHashed(io.Discard, content)
	return hash, err
}

// file is a plain descriptor. An os.File would spend system calls on the
// poller, which counts when a tree has thousands of small files.
type file struct {
	fd   int
	left int64
}

func (f *file) Read(p []byte) (int, error) {
	for f.left > 0 {
		n, err := unix.Read(f.fd, p[:min(int64(len(p)), f.left)])
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			return 0, err
		}
		if n == 0 && len(p) > 0 {
			break
		}
		f.left -= int64(n)
		return n, nil
	}
	return 0, io.EOF
}

func (f *file) Write(p []byte) (written int, err error) {
	for written < len(p) {
		n, err := unix.Write(f.fd, p[written:])
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			return written, err
		}
		written += n
	}
	return written, nil
}

func (f *file) Close() error { return unix.Close(f.fd) }
