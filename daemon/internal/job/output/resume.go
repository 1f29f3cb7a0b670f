package output

import (
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

// A Mark is how far a capture has come. The ring's file begins with one. It need only outlast this process, and not the host,
// as the command does. While the stream is short and unmasked there is no such file, and the size of the other says it all.
type Mark struct {
	// Total counts the bytes that the capture has.
	Total int64
	// Start and Done are the secret.Masker's position in what the command has printed. Without a Masker they equal Total.
	Start, Done int64
}

const markSize = 24

func (c *Capture) openRing() (err error) {
	switch {
	case c.ring != nil:
	case c.progress == "":
		c.ring, err = atomicfs.Unnamed(filepath.Dir(c.path))
	default:
		c.ring, err = os.OpenFile(c.progress, os.O_RDWR|os.O_CREATE, 0o600)
	}
	return err
}

// MarkMasked notes a Masker's position, after all that it has passed on has been written.
func (c *Capture) MarkMasked(start, done int64) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.mark(Mark{c.total, start, done})
}

// MarkPlain follows each write of a stream that is not masked.
func (c *Capture) MarkPlain() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ring == nil {
		return nil
	}
	return c.mark(Mark{c.total, c.total, c.total})
}

func (c *Capture) mark(m Mark) error {
	if c.progress == "" {
		return nil
	}
	if err := c.openRing(); err != nil {
		return err
	}
	return binary.Write(io.NewOffsetWriter(c.ring, 0), binary.LittleEndian, m)
}

// Resume goes on with a capture that a process has left, or has died on. It drops what was written after the Mark that it returns.
func Resume(path, progress string, capBytes int64, masked bool) (c *Capture, m Mark, err error) {
	c = &Capture{path: path, cap: capBytes, progress: progress}
	if err := os.Rename(headOf(progress), path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, m, err
	}
	if c.file, err = os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600); err != nil {
		return nil, m, err
	}
	if c.ring, err = os.OpenFile(progress, os.O_RDWR, 0); err == nil {
		err = binary.Read(c.ring, binary.LittleEndian, &m)
	}
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, io.EOF) {
		err = nil
	}
	if err == nil && m == (Mark{}) && !masked {
		m.Total, err = c.file.Seek(0, io.SeekEnd)
		m.Start, m.Done = m.Total, m.Total
	}
	c.total = m.Total
	if err == nil {
		err = c.file.Truncate(min(c.total, c.cap))
	}
	if err == nil {
		_, err = c.file.Seek(0, io.SeekEnd)
	}
	if err != nil {
		c.close()
		return nil, m, err
	}
	return c, m, nil
}

// headOf returns the name under which Finish keeps the file that it replaces.
func headOf(progress string) string { return progress + "-head" }

// RemoveProgress removes what a Resume would need, once none can come.
func RemoveProgress(progress string) {
	if os.Remove(progress) == nil { // Few captures have any.
		_ = os.Remove(headOf(progress))
	}
}

// Leave closes the capture, for another process to resume.
func (c *Capture) Leave() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.close()
}

func (c *Capture) close() {
	c.file.Close()
	c.ring.Close()
	c.file, c.ring = nil, nil
}
