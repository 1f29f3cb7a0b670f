package cgroup

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// A counter is a number in one of a group's files. The key is empty if the file holds nothing else.
//
// The library does not read pids.events. It gives the peak of memory, and on v1 the OOM kills,
// only with all of memory.stat and more, at five times the cost, on a job's path. On v1 it
// gives the CPU time only with two more files, which adds 2% to the latency of a short job.
type counter struct{ path, key string }

// open does without package os, which would register the file with the poller, at twice the cost of reading it.
func (c counter) open() (int, error) {
	fd, err := sys.Open(c.path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, &fs.PathError{Op: "open", Path: c.path, Err: err}
	}
	return fd, nil
}

func (c counter) read() (int64, error) {
	fd, err := c.open()
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	count, err := sys.ReadCounter(fd, c.key)
	if err != nil {
		return 0, &fs.PathError{Op: "read", Path: c.path, Err: err}
	}
	return count, nil
}

// events returns the counter of each field of sys.CgroupEvents. It is zero where the group lacks the controller.
func (g *Group) events() [sys.CgroupEventCount]counter {
	var kills, atLimit, forks counter
	if n, ok := g.nodes[Memory]; ok {
		kills, atLimit = n.driver().memoryEvents()
	}
	if n, ok := g.nodes[Pids]; ok {
		forks = counter{filepath.Join(n.dir, "pids.events"), "max"}
	}
	return [...]counter{kills, atLimit, forks}
}

// Usage reads the group's counters.
func (g *Group) Usage() (usage sys.CgroupUsage, err error) {
	for _, c := range controllers {
		if n, ok := g.nodes[c]; ok {
			err = errors.Join(err, n.driver().measure(c, &usage))
		}
	}
	counts := usage.Each()
	for i, c := range g.events() {
		if c.path == "" || counts[i] == &usage.MemoryAtLimit && usage.OOMKills == 0 { // That count only explains a kill.
			continue
		}
		var errRead error
		*counts[i], errRead = c.read()
		err = errors.Join(err, errRead)
	}
	return usage, err
}

// OpenEvents opens the files that count the group's events.
func (g *Group) OpenEvents() (files sys.EventFiles, _ error) {
	for i, c := range g.events() {
		if c.path == "" {
			continue
		}
		fd, err := c.open()
		if err != nil {
			files.Close()
			return sys.EventFiles{}, err
		}
		files[i] = sys.EventFile{File: os.NewFile(uintptr(fd), c.path), Key: c.key}
	}
	return files, nil
}

// HeldMemory returns the bytes that the group and those beneath it hold, without the caches that the kernel can drop.
func (g *Group) HeldMemory() (bytes int64, _ error) {
	n, ok := g.nodes[Memory]
	if !ok {
		return 0, nil
	}
	for _, key := range n.driver().heldMemoryKeys() {
		part, err := counter{filepath.Join(n.dir, "memory.stat"), key}.read()
		if err != nil {
			return 0, err
		}
		bytes += part
	}
	return bytes, nil
}
