package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

const (
	cpuPeriod = 100_000 // microseconds, the kernel's default
	// removeTimeout is how long killed processes get to leave a group.
	removeTimeout = 10 * time.Second
)

// A node is a group's directory in one hierarchy.
type node struct {
	dir     string
	version int
}

// A driver operates on a node, through the library's package for the node's version.
type driver interface {
	create() error
	// joinFile names the file through which a single-threaded process moves itself.
	joinFile() string
	add(pid int) error
	// limit and measure handle the fields that belong to one controller.
	limit(Controller, Limits) error
	measure(Controller, *sys.CgroupUsage) error
	// memoryEvents returns the counters of sys.CgroupEvents' OOMKills and MemoryAtLimit.
	memoryEvents() (kills, atLimit counter)
	// heldMemoryKeys returns the keys of memory.stat that count anonymous and shared memory.
	heldMemoryKeys() []string
	// freeze starts to freeze the node, and reports whether that is done.
	freeze() (frozen bool, _ error)
	thaw() error
	// kill makes one attempt to kill every process in the node and beneath it.
	kill()
	// delete removes the node and those beneath it, if they hold no process.
	delete() error
}

func (n node) driver() driver {
	if n.version == V1 {
		return v1Dir(n.dir)
	}
	return v2Dir(n.dir)
}

// A Group is one job's cgroup, in every hierarchy that its Parent has.
type Group struct {
	nodes map[Controller]node
	// distinct lists each node once, although several controllers may share it.
	distinct []node
	cpuset   string // as in its Parent
	// freezer has no directory if the group cannot be frozen.
	freezer node
}

// Group names a child of the parent, which need not exist.
func (p *Parent) Group(name string) *Group {
	g := &Group{nodes: map[Controller]node{}, cpuset: p.cpuset}
	for _, c := range controllers {
		if n, ok := p.nodes[c]; ok {
			n.dir = filepath.Join(n.dir, name)
			g.nodes[c] = n
			if !slices.Contains(g.distinct, n) {
				g.distinct = append(g.distinct, n)
			}
			if n.version == V2 {
				g.freezer = n
			}
		}
	}
	if g.freezer.dir == "" && p.freezer != "" {
		g.freezer = node{filepath.Join(p.freezer, name), V1}
	}
	return g
}

// Location returns the directories of the group's parent, as a text that At accepts.
func (g *Group) Location() string {
	var text strings.Builder
	for _, n := range g.distinct {
		fmt.Fprintf(&text, "%d %q\n", n.version, filepath.Dir(n.dir))
	}
	return text.String()
}

// At returns the group of a name at a Location. That group supports only Remove.
func At(location, name string) *Group {
	g := &Group{}
	for line := range strings.Lines(location) {
		var n node
		if _, err := fmt.Sscanf(line, "%d %q\n", &n.version, &n.dir); err == nil {
			g.distinct = append(g.distinct, node{filepath.Join(n.dir, name), n.version})
		}
	}
	return g
}

// Create makes the group, and returns files by which a single-threaded process
// joins it: it writes "0" to each. The kernel checks the rights of whoever
// opened them, so that process needs none. The library can move a process only by its pid.
func (g *Group) Create() (join []*os.File, err error) { return create(g.distinct) }

// CreateFreezable is like Create, for a group that may be frozen. On v1 that takes one more hierarchy, which a short job is spared.
func (g *Group) CreateFreezable() (join []*os.File, err error) { return create(g.withFreezer()) }

func (g *Group) withFreezer() []node {
	if !g.CanFreeze() || slices.Contains(g.distinct, g.freezer) {
		return g.distinct
	}
	return append([]node{g.freezer}, g.distinct...)
}

func create(nodes []node) (join []*os.File, err error) {
	for _, n := range nodes {
		d := n.driver()
		path, fd := filepath.Join(n.dir, d.joinFile()), -1
		if err = d.create(); err == nil {
			fd, err = sys.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
		}
		if err != nil {
			for _, f := range join {
				f.Close()
			}
			return nil, &fs.PathError{Op: "create cgroup", Path: n.dir, Err: sys.WithoutPath(err)}
		}
		join = append(join, os.NewFile(uintptr(fd), path))
	}
	return join, nil
}

// Add moves a process into the group, with all its threads.
func (g *Group) Add(pid int) error {
	var errs []error
	for _, n := range g.distinct {
		errs = append(errs, n.driver().add(pid))
	}
	return errors.Join(errs...)
}

// Limits bound a group. A limit that is zero stays as it is.
type Limits struct {
	// MemoryBytes cannot be stretched by swap, where the kernel accounts for swap.
	MemoryBytes int64
	CPUs        int64
	Pids        int64
}

// Limit applies the limits for which the group has a controller.
func (g *Group) Limit(l Limits) error {
	var errs []error
	for c, value := range map[Controller]int64{Memory: l.MemoryBytes, CPU: l.CPUs, Pids: l.Pids} {
		if n, ok := g.nodes[c]; ok && value != 0 {
			errs = append(errs, n.driver().limit(c, l))
		}
	}
	return errors.Join(errs...)
}

// Remove kills whatever is still in the group, and deletes it with any groups beneath it.
func (g *Group) Remove() error {
	var errs []error
	deadline := time.Now().Add(removeTimeout)
	for _, n := range g.withFreezer() {
		// The library first visits every file of a group, at four times the cost of
		// the removal. So it gets only a group that still has processes or children.
		err := sys.Rmdir(n.dir)
		for ; errors.Is(err, unix.EBUSY) && time.Now().Before(deadline); err = sys.Rmdir(n.dir) {
			n.driver().kill()
			_ = g.Thaw() // On v1 a frozen process does not die. Most groups have no freezer.
			time.Sleep(time.Millisecond)
			_ = n.driver().delete() // the next rmdir tells the outcome as an errno
		}
		if err != nil && !errors.Is(err, unix.ENOENT) {
			errs = append(errs, &fs.PathError{Op: "remove cgroup", Path: n.dir, Err: err})
		}
	}
	return errors.Join(errs...)
}

// hasFile reports whether the kernel offers a control file, which for swap depends on its
// configuration. The library writes with O_CREAT, so a missing file gives it EACCES, and not ENOENT.
func hasFile(dir, name string) bool {
	_, err := os.Lstat(filepath.Join(dir, name))
	return err == nil
}

// killEach kills the processes that members lists. The library cannot kill on v1.
func killEach(members func() []int) {
	// A pid may be reused once its process is gone. A pid that is still listed
	// after we hold its pidfd is the process that we mean.
	for batch := range slices.Chunk(members(), 128) {
		held := map[int]int{}
		for _, pid := range batch {
			if fd, err := unix.PidfdOpen(pid, 0); err == nil {
				held[pid] = fd
			}
		}
		still := members()
		for pid, fd := range held {
			if slices.Contains(still, pid) {
				_ = unix.PidfdSendSignal(fd, unix.SIGKILL, nil, 0)
			}
			unix.Close(fd)
		}
	}
}
