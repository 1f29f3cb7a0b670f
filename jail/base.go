package jail

import (
	"errors"
	"math"
	"os"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
	"github.com/agent-runner/agent-runner/internal/sys/spawn"
	"github.com/agent-runner/agent-runner/jail/layout"
	"github.com/agent-runner/agent-runner/jail/seccomp"
)

// baseLife bounds how long a Base keeps the host's mounts as they were. Its
// stamp sees files that are replaced, and not what is mounted deep in /usr.
const baseLife = time.Minute

// A Base caches what jails on the host's programs have in common and no job can
// change: the read-only root, and for each uid a user namespace that only maps
// it. A jail gets a copy of the root's mounts, and every other namespace anew.
// The zero value is empty. Only root can use a Base, and only with one list of toolchains.
type Base struct {
	mu     sync.RWMutex     // read-locked during a launch
	root   *os.File         // a mount namespace, or nil
	host   layout.HostStamp // taken just before root was built
	lacks  map[string]bool  // the paths of the Mask steps for which this kernel has no file
	expiry *time.Timer

	usersMu sync.Mutex
	users   map[int]*os.File // by host id
}

// fitsBase reports whether the launcher can complete the jail on its Base.
func (l *launcher) fitsBase() bool {
	inJobDir := func(dir string) bool {
		return layout.Within(dir, layout.TmpPath) || layout.Within(dir, layout.HomePath)
	}
	// Only an agent that has built its jail has the power to finish it later.
	return l.Base != nil && (l.ScratchMount != nil || !l.NeedsScratch()) && l.Image == nil && !l.Unfinished && !slices.ContainsFunc(l.Toolchains, inJobDir)
}

// hold keeps the Base open until release. If the Base is empty or the host has
// changed, it first carries out those steps of the table that are not PerJail.
func (b *Base) hold(table []layout.Step, host layout.HostStamp) (release func(), _ error) {
	b.mu.RLock()
	if b.root != nil && b.host == host {
		return b.mu.RUnlock, nil
	}
	b.mu.RUnlock()

	b.mu.Lock()
	if b.root != nil && b.host == host {
		return b.mu.Unlock, nil
	}
	b.clear()
	b.host, b.lacks, b.users, b.expiry = host, map[string]bool{}, map[int]*os.File{}, time.AfterFunc(baseLife, b.expire)
	var shared []layout.Step
	for _, step := range table {
		if !step.PerJail {
			shared = append(shared, step)
		} else if step.Op == layout.Mask {
			b.lacks[step.Path] = errors.Is(sys.Access(step.Path, unix.F_OK), unix.ENOENT)
		}
	}
	err := mount.InNamespace(func() (err error) {
		if b.root, err = os.Open("/proc/thread-self/ns/mnt"); err != nil {
			return err
		}
		return layout.Build(shared)
	})
	if err != nil {
		b.clear()
		b.mu.Unlock()
		return nil, err
	}
	return b.mu.Unlock, nil
}

// expire empties the Base. The jails that were built on it live on.
func (b *Base) expire() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.clear()
}

func (b *Base) clear() {
	if b.expiry != nil {
		b.expiry.Stop()
	}
	b.root.Close()
	for _, namespace := range b.users {
		namespace.Close()
	}
	b.root, b.users = nil, nil
}

// userNamespace returns the one for a host id, from a Base that is held.
func (b *Base) userNamespace(agent *os.File, id int) (_ *os.File, err error) {
	b.usersMu.Lock()
	defer b.usersMu.Unlock()
	if b.users[id] == nil {
		b.users[id], err = newUserNamespace(agent, only(layout.JobID, id), only(layout.JobID, id))
	}
	return b.users[id], err
}

// agentTimerSlack is the nanoseconds that the kernel may add to a sleep of the agent's.
// Go's monitor thread sleeps for 20 µs at a time while anything runs.
const agentTimerSlack = 250_000

// startOnBase builds the jail between the agent's fork and its exec. That saves
// a copy of this process and of the host's mounts. As the building is root's, the
// jail's namespaces belong to the host's user namespace, and the agent never has
// power over them. The network's alone is the jail's own, as the agent sets its routes.
func (l *launcher) startOnBase(p *layout.Plan, program string) (*os.Process, error) {
	table := p.Table()
	release, err := l.Base.hold(table, layout.StampHost(l.Toolchains))
	if err != nil {
		return nil, err
	}
	defer release()
	users, err := l.Base.userNamespace(l.Agent, l.ID)
	if err != nil {
		return nil, err
	}
	s := &spawn.Script{Namespaces: layout.Namespaces &^ (unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWNET)}
	s.Call("enter the base", unix.SYS_SETNS, l.Base.root.Fd(), unix.CLONE_NEWNS)
	s.Call("copy its mounts", unix.SYS_UNSHARE, unix.CLONE_NEWNS)
	usersFD, freeFD := inherit(s, l.files, users)
	for _, step := range table {
		if step.PerJail && !l.Base.lacks[step.Path] {
			scriptStep(s, &step)
		}
	}
	layout.SetHostName(s)
	s.Call("set the timer slack", unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, agentTimerSlack)
	scriptUser(s, usersFD)
	scriptNetwork(s, freeFD)
	scriptDropPrivileges(s)
	pid, err := s.Exec(program, []string{layout.AgentName}, agentEnv)
	runtime.KeepAlive(l)
	if err != nil {
		return nil, err
	}
	return os.FindProcess(pid)
}

// inherit makes files the child's descriptors from 0 on, and closes all others but
// last, which lasts until the exec. It returns that one's number, and the next.
func inherit(s *spawn.Script, files []*os.File, last *os.File) (lastFD, nextFD uintptr) {
	lastFD, nextFD = uintptr(len(files)), uintptr(len(files)+1)
	var sources []uintptr
	above := nextFD
	for _, f := range append(files[:lastFD:lastFD], last) {
		sources = append(sources, f.Fd())
		above = max(above, f.Fd()+1)
	}
	for i, fd := range sources {
		if fd < nextFD { // in the way of another
			s.Call("move a descriptor", unix.SYS_DUP3, fd, above, 0)
			sources[i], above = above, above+1
		}
	}
	for i, fd := range sources[:lastFD] {
		s.Call("pass a descriptor", unix.SYS_DUP3, fd, uintptr(i), 0)
	}
	s.Call("pass a descriptor", unix.SYS_DUP3, sources[lastFD], lastFD, unix.O_CLOEXEC)
	s.Call("close the launcher's descriptors", unix.SYS_CLOSE_RANGE, nextFD, math.MaxUint32, 0)
	return lastFD, nextFD
}

// scriptStep adds the calls for one PerJail step. The child is inside the new root already, as root.
func scriptStep(s *spawn.Script, step *layout.Step) {
	cwd := unix.AT_FDCWD
	name, target := "mount "+step.Path, s.Text(step.Path)
	switch step.Op {
	case layout.Attach:
		s.Call(name, unix.SYS_MOVE_MOUNT, uintptr(step.Source.FD), s.Text(""), uintptr(cwd), target, unix.MOVE_MOUNT_F_EMPTY_PATH)
		s.Call(name, unix.SYS_FCNTL, uintptr(step.Source.FD), unix.F_SETFD, unix.FD_CLOEXEC)
		s.Call(name, unix.SYS_MOUNT_SETATTR, uintptr(cwd), target, 0, spawn.Ref(s, &unix.MountAttr{Attr_set: step.Attr}), unix.MOUNT_ATTR_SIZE_VER0)
	case layout.Alias, layout.Mask:
		s.Call(name, unix.SYS_MOUNT, s.Text(step.Text), target, 0, unix.MS_BIND)
	case layout.MountNew:
		s.Call(name, unix.SYS_MOUNT, s.Text(step.FSType), target, s.Text(step.FSType), step.Flags|unix.MS_NOSUID, s.Text(step.Text))
	case layout.Detach:
		s.Call("detach "+step.Path, unix.SYS_UMOUNT2, target, unix.MNT_DETACH)
	default:
		panic("jail: the step for " + step.Path + " cannot be PerJail")
	}
}

// scriptUser makes the child the job's user, with every capability in the jail's user namespace.
func scriptUser(s *spawn.Script, userNamespace uintptr) {
	s.Call("start a session", unix.SYS_SETSID)
	s.Call("drop root's groups", unix.SYS_SETGROUPS, 0, 0)
	s.Call("enter the user namespace", unix.SYS_SETNS, userNamespace, unix.CLONE_NEWUSER)
	s.Call("take the job's gid", unix.SYS_SETRESGID, layout.JobID, layout.JobID, layout.JobID)
	s.Call("take the job's uid", unix.SYS_SETRESUID, layout.JobID, layout.JobID, layout.JobID)
}

// scriptNetwork makes the network namespace. freeFD is the lowest descriptor that is free.
func scriptNetwork(s *spawn.Script, freeFD uintptr) {
	s.Call("make a network namespace", unix.SYS_UNSHARE, unix.CLONE_NEWNET)
	s.Call("free the low ports", unix.SYS_OPENAT, 0, s.Text(layout.LowPortsPath), unix.O_WRONLY)
	s.Call("free the low ports", unix.SYS_WRITE, freeFD, s.Text("0"), 1)
	s.Call("free the low ports", unix.SYS_CLOSE, freeFD)
	s.Call("open a socket", unix.SYS_SOCKET, unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC)
	layout.BringUpLoopback(s, freeFD)
}

// scriptDropPrivileges puts the child under the filter, with only the AgentCapabilities.
func scriptDropPrivileges(s *spawn.Script) {
	caps := layout.AgentCapset()
	caps[0].Inheritable = caps[0].Permitted &^ (1 << unix.CAP_SETPCAP)
	layout.SetCapabilities(s, caps)
	for _, capability := range layout.AgentCapabilities { // only ambient ones survive the exec
		s.Call("keep a capability", unix.SYS_PRCTL, unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_RAISE, capability)
	}
	layout.BoundCapabilities(s)
	seccomp.Install(s, seccomp.Full)
}
