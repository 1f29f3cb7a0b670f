// Package cgroup limits, measures and kills a job's processes, on v1, v2 and
// hybrid hosts. Groups go beneath the cgroup that this process was started in.
// It drives the kernel through the library github.com/containerd/cgroups.
//
// It is a part of agent-runner's implementation: programs use packages rpc and daemon.
package cgroup

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/cgroups/v3/cgroup2"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
)

// A Controller is a resource that the kernel accounts by group.
type Controller string

// The controllers that jobs use. On v2, CPUAcct stands for the cpu.stat that
// every group has.
const (
	Memory  Controller = "memory"
	CPU     Controller = "cpu"
	Pids    Controller = "pids"
	CPUAcct Controller = "cpuacct"
)

var controllers = []Controller{Memory, CPU, Pids, CPUAcct}

// The versions of the kernel's cgroup interface.
const (
	V1 = 1
	V2 = 2
)

// selfLeaf is where this process moves on v2, whose groups hold either
// processes or limited children.
const selfLeaf = "supervisor"

// A Parent is where groups can be made. The zero value has no controllers.
type Parent struct {
	nodes map[Controller]node
	// cpuset is this process's own directory in that hierarchy of v1, or "". No group is made there.
	cpuset string
	// freezer is its directory in that hierarchy of v1, or "". Only a group that asks for it is made there.
	freezer string
	// Problem says why a controller is missing, and is nil if none is.
	Problem error
}

// Version returns that of the hierarchy in which groups get a controller, or zero if there is none.
func (p *Parent) Version(c Controller) int { return p.nodes[c].version }

// Nest makes a group whose limit on memory holds for many groups together, and returns the Parent for those.
// The group is in the memory controller's hierarchy alone. It must be removed, also after an error.
func (p *Parent) Nest(name string) (*Parent, *Group, error) {
	outer, ok := p.nodes[Memory]
	if !ok {
		return p, &Group{}, nil
	}
	inner := node{filepath.Join(outer.dir, name), outer.version}
	group := &Group{nodes: map[Controller]node{Memory: inner}, distinct: []node{inner}}
	nested := &Parent{nodes: maps.Clone(p.nodes), cpuset: p.cpuset, freezer: p.freezer, Problem: p.Problem}
	var enable []string
	for c, n := range p.nodes {
		if n != outer {
			continue
		}
		nested.nodes[c] = inner
		if c != CPUAcct {
			enable = append(enable, string(c))
		}
	}
	err := inner.driver().create()
	if err == nil && inner.version == V2 { // This enables them for every child of inner.
		err = v2Dir(filepath.Join(inner.dir, selfLeaf)).manager().ToggleControllers(enable, cgroup2.Enable)
	}
	return nested, group, err
}

// Discover finds the controllers that this process may use. On v2 it moves the
// process into a leaf of its cgroup, if it is alone there.
func Discover() *Parent {
	membership, err1 := os.ReadFile("/proc/self/cgroup")
	mounts, err2 := os.ReadFile("/proc/self/mountinfo")
	if err := errors.Join(err1, err2); err != nil {
		return &Parent{Problem: err}
	}
	own := locate(string(membership), string(mounts))
	p := &Parent{nodes: map[Controller]node{}}
	if dir := own["cpuset"]; dir != "" && hasFile(dir, "cpuset.cpus") {
		p.cpuset = dir
	}
	// SIGKILL does not end what v1 has frozen. After a crash, systemd would wait for those processes before it started their thawer.
	if dir := own["freezer"]; dir != "" && writable(dir) == nil && os.Getenv("INVOCATION_ID") == "" {
		p.freezer = dir
	}
	var unified []Controller
	for _, c := range controllers {
		dir, onV1 := own[c]
		if !onV1 {
			unified = append(unified, c)
		} else if err := writable(dir); err != nil {
			p.Problem = cmp.Or(p.Problem, err)
		} else {
			p.nodes[c] = node{dir, V1}
		}
	}
	if len(unified) > 0 {
		err := p.addUnified(own[""], unified)
		p.Problem = cmp.Or(p.Problem, err)
	}
	return p
}

func writable(dir string) error {
	if err := sys.Faccessat(unix.AT_FDCWD, dir, unix.W_OK, unix.AT_EACCESS); err != nil {
		return fmt.Errorf("cannot make a cgroup in %s: %w", dir, err)
	}
	return nil
}

func (p *Parent) addUnified(dir string, wanted []Controller) error {
	if dir == "" {
		return fmt.Errorf("no cgroup hierarchy with the %s controller is mounted", wanted[0])
	}
	if filepath.Base(dir) == selfLeaf {
		dir = filepath.Dir(dir)
	}
	if err := writable(dir); err != nil {
		return err
	}
	available, err := v2Dir(dir).manager().Controllers()
	if err != nil {
		return err
	}
	var usable []Controller
	var enable []string
	for _, c := range wanted {
		switch {
		case c == CPUAcct:
			usable = append(usable, c)
		case slices.Contains(available, string(c)):
			usable, enable = append(usable, c), append(enable, string(c))
		default:
			p.Problem = cmp.Or(p.Problem, fmt.Errorf("the %s controller is not delegated to %s", c, dir))
		}
	}
	if len(enable) > 0 {
		leaf := v2Dir(filepath.Join(dir, selfLeaf))
		if err := vacate(dir, leaf); err != nil {
			return err
		}
		// This enables them for every child of dir, whether or not leaf exists.
		if err := leaf.manager().ToggleControllers(enable, cgroup2.Enable); err != nil {
			return err
		}
	}
	for _, c := range usable {
		p.nodes[c] = node{dir, V2}
	}
	return nil
}

// vacate moves this process from dir into leaf. It moves no other process: those are not ours.
func vacate(dir string, leaf v2Dir) error {
	if !hasFile(dir, "cgroup.type") {
		return nil // the root may have both processes and children
	}
	// The library's Procs would fail if another process removed a child of dir meanwhile.
	pids, err := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
	if err != nil || len(pids) == 0 {
		return err
	}
	if string(pids) != strconv.Itoa(os.Getpid())+"\n" {
		return fmt.Errorf("the cgroup %s is shared with other processes", dir)
	}
	if err := leaf.create(); err != nil {
		return err
	}
	return leaf.add(os.Getpid())
}

// locate returns this process's directory for each v1 controller, and under ""
// for v2, from the texts of /proc/self/cgroup and /proc/self/mountinfo.
// The library assumes that the hierarchies have their usual names and places.
func locate(membership, mountinfo string) map[Controller]string {
	paths := map[Controller]string{}
	for line := range strings.Lines(membership) {
		if fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3); len(fields) == 3 {
			for name := range strings.SplitSeq(fields[1], ",") {
				paths[Controller(name)] = fields[2]
			}
		}
	}
	dirs := map[Controller]string{}
	for _, m := range mount.ParseTable(mountinfo) {
		if !strings.HasPrefix(m.Type, "cgroup") {
			continue
		}
		names := []string{""}
		if m.Type == "cgroup" {
			names = m.Options
		}
		for _, name := range names {
			path, member := paths[Controller(name)]
			// A path with ".." lies outside our cgroup namespace.
			if !member || strings.HasPrefix(path, "/..") || strings.HasPrefix(m.Root, "/..") {
				continue
			}
			if rel, err := filepath.Rel(m.Root, path); err == nil && filepath.IsLocal(rel) {
				dirs[Controller(name)] = filepath.Join(m.Point, rel)
			}
		}
	}
	return dirs
}
