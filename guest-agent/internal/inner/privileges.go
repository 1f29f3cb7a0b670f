package inner

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/spawn"
	"github.com/agent-runner/agent-runner/jail/layout"
	"github.com/agent-runner/agent-runner/jail/seccomp"
)

// jobTimerSlack is the kernel's default, in nanoseconds. The agent's own may be larger.
const jobTimerSlack = 50_000

// DropPrivileges takes from the agent what it needed to build the jail, puts it under
// the seccomp filter that the job will inherit, and makes it ignore signals.
func (j *Jail) DropPrivileges() (err error) {
	if j.Plan.Built {
		return spawn.IgnoreSignals()
	}
	variant := seccomp.Full
	if len(j.guarded) > 0 {
		variant = seccomp.Guarding
	}
	switch {
	case j.Plan.Reduced:
		variant = seccomp.Reduced
		j.ruleset, err = j.landlockRuleset()
	case j.Plan.Image.HasUsers(): // The last capability reads the limits of another user's process, which have its tag.
		variant |= seccomp.WithUsers
		err = dropCapabilities(layout.AgentCapset(append([]uintptr{unix.CAP_SYS_RESOURCE}, layout.RootCapabilities...)...))
	default:
		err = dropCapabilities(layout.AgentCapset())
	}
	if err != nil {
		return err
	}
	var s spawn.Script
	seccomp.Install(&s, variant)
	if err := s.Run(); err != nil {
		return err
	}
	return spawn.IgnoreSignals()
}

// dropCapabilities leaves the agent only these.
func dropCapabilities(caps layout.Capset) error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	_, _, errno := syscall.AllThreadsSyscall(unix.SYS_CAPSET, uintptr(unsafe.Pointer(&header)), uintptr(unsafe.Pointer(&caps)), 0)
	// A program built with cgo cannot reach all its threads. Its agent keeps the
	// others too, with the filter barring their use. The job has none either way.
	if errno != 0 && errno != unix.ENOTSUP {
		return fmt.Errorf("drop capabilities: %w", errno)
	}
	return nil
}

// Confine adds the steps that turn a child of the agent into the job. DropPrivileges must have run.
func (j *Jail) Confine(s *spawn.Script) {
	self := byte('0')
	for _, fd := range j.Plan.CgroupFDs {
		s.Call("join the cgroup", unix.SYS_WRITE, uintptr(fd), spawn.Ref(s, &self), 1)
	}
	if len(j.Plan.CgroupBinds) > 0 && !j.Plan.Reduced { // Runtimes look for their limits at the top of /sys/fs/cgroup only if that is their root.
		s.Call("make a cgroup namespace", unix.SYS_UNSHARE, unix.CLONE_NEWCGROUP)
	}
	var kept []uintptr
	if j.Plan.Image.HasUsers() {
		kept = layout.RootCapabilities
	}
	if j.Plan.Reduced {
		s.Call("apply the Landlock rules", unix.SYS_LANDLOCK_RESTRICT_SELF, uintptr(j.ruleset), 0)
	} else if !j.Plan.Built {
		layout.BoundCapabilities(s, kept...)
	}
	s.Call("set the timer slack", unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, jobTimerSlack)
	layout.SetCapabilities(s, layout.CapsetOf(kept...))
}

const (
	// Before version 3 (Linux 6.2) Landlock let any file be truncated.
	minLandlockABI = 3
	// From version 6 (Linux 6.12) it keeps signals inside the job.
	scopedLandlockABI = 6

	accessAll  = unix.LANDLOCK_ACCESS_FS_TRUNCATE<<1 - 1
	accessRead = unix.LANDLOCK_ACCESS_FS_EXECUTE | unix.LANDLOCK_ACCESS_FS_READ_FILE | unix.LANDLOCK_ACCESS_FS_READ_DIR
	// accessFile is all that a rule may name for something that is no directory.
	accessFile = unix.LANDLOCK_ACCESS_FS_EXECUTE | unix.LANDLOCK_ACCESS_FS_READ_FILE |
		unix.LANDLOCK_ACCESS_FS_WRITE_FILE | unix.LANDLOCK_ACCESS_FS_TRUNCATE
)

// reducedExtras take the place of what a full jail generates or alters.
var reducedExtras = []string{"/proc", "/etc/passwd", "/etc/group", "/etc/nsswitch.conf", "/etc/hosts", "/etc/ssl/openssl.cnf"}

func landlockABI() (int, error) {
	abi, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, 0, 0, unix.LANDLOCK_CREATE_RULESET_VERSION)
	if errno != 0 {
		return 0, fmt.Errorf("reduced isolation needs Landlock, which this kernel does not offer: %w", errno)
	}
	if abi < minLandlockABI {
		return 0, fmt.Errorf("reduced isolation needs Landlock version %d (Linux 6.2), and this kernel has %d", minLandlockABI, abi)
	}
	return int(abi), nil
}

// landlockRuleset returns the rules of the reduced mode as a descriptor, for the
// job alone to take on. That the agent stays outside them is what shields it.
func (j *Jail) landlockRuleset() (int, error) {
	p := &j.Plan
	abi, err := landlockABI()
	if err != nil {
		return -1, err
	}
	attr := unix.LandlockRulesetAttr{Handled_access_fs: accessAll}
	if abi >= scopedLandlockABI {
		attr.Scoped = unix.LANDLOCK_SCOPE_SIGNAL | unix.LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET
	}
	ruleset, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, uintptr(unsafe.Pointer(&attr)), unsafe.Sizeof(attr), 0)
	if errno != 0 {
		return -1, fmt.Errorf("create a Landlock ruleset: %w", errno)
	}
	rules := map[string]uint64{"/etc": unix.LANDLOCK_ACCESS_FS_READ_DIR}
	for _, dir := range []string{layout.ScratchWorkspace, layout.ScratchHome, layout.ScratchTmp} {
		rules[p.Scratch.Path+dir] = accessAll
	}
	if j.readOnly {
		rules[p.Scratch.Path+layout.ScratchWorkspace] = accessRead
	}
	for _, path := range slices.Concat(p.Readable, reducedExtras) {
		rules[path] = accessRead
	}
	for _, step := range p.Table() {
		switch {
		case step.Attr == layout.Device:
			rules[step.Path] = accessFile
		case step.Op == layout.Toolchain, step.Op == layout.Mirror:
			rules[step.Path] = accessRead
		}
	}
	for _, c := range p.CgroupBinds {
		rules[c.Path] = accessRead
	}
	for path, access := range rules {
		if err := allow(int(ruleset), path, access); err != nil {
			return -1, fmt.Errorf("allow %s: %w", path, err)
		}
	}
	// The file server is the agent's own program. A copy in memory can have no rule, and needs none.
	if err := allow(int(ruleset), layout.OwnProgram, accessRead); err != nil && !errors.Is(err, unix.EBADFD) {
		return -1, fmt.Errorf("allow the agent's program: %w", err)
	}
	return int(ruleset), nil
}

func allow(ruleset int, path string, access uint64) error {
	fd, err := sys.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EACCES) {
		return nil // nothing that the job could reach
	}
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	var st unix.Stat_t
	if err := sys.Fstat(fd, &st); err != nil {
		return err
	}
	if st.Mode&unix.S_IFMT != unix.S_IFDIR {
		access &= accessFile
	}
	rule := unix.LandlockPathBeneathAttr{Allowed_access: access, Parent_fd: int32(fd)}
	_, _, errno := unix.Syscall6(unix.SYS_LANDLOCK_ADD_RULE, uintptr(ruleset), unix.LANDLOCK_RULE_PATH_BENEATH, uintptr(unsafe.Pointer(&rule)), 0, 0, 0)
	if errno != 0 {
		return errno
	}
	return nil
}
