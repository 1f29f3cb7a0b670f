package cgroup

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// Control files are read and written with bare system calls: os.File would add
// each to the poller, at twice the cost.

func write(dir, name, value string) error {
	path := filepath.Join(dir, name)
	fd, err := sys.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		_, err = sys.Write(fd, []byte(value))
		unix.Close(fd)
	}
	if err != nil {
		return &fs.PathError{Op: "write " + value + " to", Path: path, Err: err}
	}
	return nil
}

// counters keeps files open, as opening one costs more than reading it.
type counters struct {
	mu   sync.Mutex
	open map[string]int
}

func (c *counters) read(path string, buf []byte) (_ int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	fd, known := c.open[path]
	if !known {
		if fd, err = sys.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0); err != nil {
			return 0, err
		}
		if c.open == nil {
			c.open = map[string]int{}
		}
		c.open[path] = fd
	}
	return sys.Pread(fd, buf, 0)
}

func (c *counters) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, fd := range c.open {
		unix.Close(fd)
	}
	c.open = nil
}

// number reads a file that holds one number or, given a key, lines of "key number".
func (c *counters) number(dir, name, key string) (int64, error) {
	path := filepath.Join(dir, name)
	var buf [1024]byte
	n, err := c.read(path, buf[:])
	if err != nil {
		return 0, &fs.PathError{Op: "read", Path: path, Err: err}
	}
	if key != "" {
		key += " "
	}
	for line := range strings.Lines(string(buf[:n])) {
		if value, found := strings.CutPrefix(line, key); found {
			return strconv.ParseInt(strings.TrimSpace(value), 10, 64)
		}
	}
	return 0, fmt.Errorf("%s has no %q", path, key)
}

func members(dir string) ([]int, error) {
	text, err := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
	if err != nil {
		return nil, err
	}
	var pids []int
	for field := range strings.FieldsSeq(string(text)) {
		pid, err := strconv.Atoi(field)
		if err != nil {
			return nil, err
		}
		pids = append(pids, pid)
	}
	return pids, nil
}
