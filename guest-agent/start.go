package guestagent

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/guest-agent/internal/inner"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/rootfs"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/spawn"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// newProcess writes the part of a script that is the same for every process.
func (t *table) newProcess() (*process, streamFDs, error) {
	p := &process{table: t, reaped: make(chan struct{}), reported: make(chan struct{})}
	theirs, err := p.openStreams()
	s := &p.script
	t.jail.Confine(s)
	s.Call("start a session", unix.SYS_SETSID)
	for target, fd := range theirs {
		s.Call("connect the standard streams", unix.SYS_DUP3, uintptr(fd), uintptr(target), 0)
	}
	return p, theirs, err
}

// exec completes the process's script, and runs it. user is nil in a sandbox without users. The table's mutex must be held.
func (p *process) exec(program string, start *guestproto.Start, user *rootfs.User) (err error) {
	t, s := p.table, &p.script
	switch {
	case start.Terminal != guestproto.Size{}:
		if err := p.useTerminal(start.Terminal); err != nil {
			if p != t.forked { // A child that was forked ahead still waits, and serves the next process.
				p.closeStreams()
			}
			return failure(guestproto.CauseSpawn, err)
		}
	case !start.Stdin:
		p.stdin.Close()
		p.stdin = nil
		s.Call("close stdin", unix.SYS_CLOSE, 0)
		s.Call("open "+os.DevNull, unix.SYS_OPENAT, 0, s.Text(os.DevNull), unix.O_RDONLY)
	}
	cwd, _ := t.jail.Locate(start.Cwd)
	s.Call("enter command.cwd", unix.SYS_CHDIR, s.Text(cwd))
	s.Call("set the umask", unix.SYS_UMASK, uintptr(t.jail.Umask))
	t.pin(s, &start.CPUs)
	limits := start.Rlimits
	if limits.Processes != 0 {
		limits.Processes += t.otherThreads()
	}
	limit(s, limits)
	if t.live != nil {
		p.tag = t.live.tags.next()
		p.tag.apply(s)
		p.watched = t.watchLimits(start)
	}
	switch {
	case user == nil:
	case start.Files && start.Privileged:
		start.Argv = append(start.Argv, strconv.Itoa(user.UID), strconv.Itoa(user.GID))
		inner.Become(s, &rootfs.User{})
	default:
		p.giveStreamsTo(user)
		inner.Become(s, user)
	}
	t.forked, p.start = nil, start
	if p.pid, err = s.Exec(program, start.Argv, environment(t.jail, start, user)); err != nil {
		p.closeStreams()
		return spawnFailure(program, err)
	}
	return nil
}

// vet checks a Start, and returns the path of its program. It may change the Argv.
func (t *table) vet(start *guestproto.Start) (program string, err error) {
	jail := t.jail
	if t.live != nil {
		if err := jail.RefreshLayers(); err != nil {
			return "", failure(guestproto.CauseSpawn, err)
		}
	}
	if jail.Plan.Image.IsForLayers() && (start.Files || !start.Layers) {
		return "", fmt.Errorf("%w: this jail runs only the layer server", wire.ErrProtocol)
	}
	if start.Files {
		start.Argv = []string{layout.FileServerName}
		return layout.OwnProgram, nil
	}
	if start.Layers {
		start.Argv = append([]string{layout.LayerServerName}, start.Argv...)
		return layout.OwnProgram, nil
	}
	if len(start.Argv) == 0 {
		return "", failure(guestproto.CauseSpawn, errors.New("argv is empty"))
	}
	if start.Terminal != (guestproto.Size{}) && jail.Plan.Reduced {
		return "", &guestproto.Failure{Cause: guestproto.CauseSpawn, Message: "under reduced isolation a job has no terminals of its own", Hint: "use command.interactive in place of command.tty"}
	}
	if err := t.enterCwd(start.Cwd); err != nil {
		return "", err
	}
	if start.Fallback != "" && lookPath(start.Argv[0], jail) == "" {
		start.Argv[0] = start.Fallback
	}
	// The runner's PATH, and the request's only if the daemon says so: an allowed name means the system's program.
	if program = searchFirst(start); program == "" {
		if program, err = findProgram(start.Argv[0], jail); err != nil {
			return "", err
		}
	}
	if start.SHA256 != "" && t.reaping && (strings.Contains(start.Argv[0], "/") || jail.HasWritableRoot()) {
		return "", failure(guestproto.CauseDigest, fmt.Errorf("%q is pinned, and the running job could swap it after the check", program))
	}
	return program, checkDigest(program, start.SHA256)
}

// enterCwd checks the working directory, and moves the agent there to find the program.
func (t *table) enterCwd(cwd string) error {
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_MAGICLINKS}
	path, inWorkspace := t.jail.Locate(cwd)
	if isInImage := t.jail.Plan.Image.FD != 0 && inWorkspace == ""; t.live == nil && !isInImage {
		path, how.Resolve = cmp.Or(inWorkspace, path), how.Resolve|unix.RESOLVE_BENEATH
	}
	fd, err := sys.Openat2(t.workspace.FD(), path, how)
	if err == nil {
		err = sys.Fchdir(fd)
		unix.Close(fd)
	}
	if errors.Is(err, unix.EXDEV) {
		err = errors.New("a symlink leads out of the workspace")
	}
	if err != nil {
		return failure(guestproto.CauseCwd, fmt.Errorf("command.cwd %q: %w", cwd, err))
	}
	return nil
}

// findProgram and checkDigest ask access(2) first, which judges by the job's
// rights, where the agent's reach into all of an image.
func findProgram(name string, jail *inner.Jail) (string, error) {
	if strings.Contains(name, "/") {
		if err := sys.Access(name, unix.F_OK); errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) {
			return "", failure(guestproto.CauseNotFound, fmt.Errorf("%q does not exist in the sandbox", name))
		}
		return name, nil
	}
	if path := lookPath(name, jail); path != "" {
		return path, nil
	}
	missing := &guestproto.Failure{Cause: guestproto.CauseNotFound, Message: fmt.Sprintf("%q is not on the sandbox's PATH", name)}
	if lookPath(name+"3", jail) != "" {
		missing.Hint = fmt.Sprintf("the sandbox has %q: run that", name+"3")
	} else if isProgram(name) {
		missing.Hint = fmt.Sprintf("to run the file in the workspace, write %q", "./"+name)
	}
	return "", missing
}

func searchFirst(start *guestproto.Start) string {
	if name := start.Argv[0]; !strings.Contains(name, "/") {
		for _, dir := range filepath.SplitList(start.SearchFirst) {
			if path := cmp.Or(dir, ".") + "/" + name; isProgram(path) {
				return path
			}
		}
	}
	return ""
}

func lookPath(name string, jail *inner.Jail) string {
	for _, dir := range filepath.SplitList(jail.Env["PATH"]) {
		if path := filepath.Join(dir, name); isProgram(path) && jail.IsSystem(path) {
			return path
		}
	}
	return ""
}

func isProgram(path string) bool {
	if sys.Access(path, unix.X_OK) != nil {
		return false
	}
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

// checkDigest has no race with the exec: nothing else runs in the sandbox yet, or no process can change the program.
func checkDigest(program, want string) error {
	if want == "" {
		return nil
	}
	if err := sys.Access(program, unix.R_OK); err != nil {
		return failure(guestproto.CauseDigest, fmt.Errorf("read %q: %w", program, err))
	}
	f, err := os.OpenFile(program, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return failure(guestproto.CauseDigest, err)
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		return failure(guestproto.CauseDigest, fmt.Errorf("%q is not a regular file", program))
	}
	got, _, err := fstree.CopyHashed(io.Discard, f)
	if err == nil && got.String() != want {
		err = fmt.Errorf("%q has the SHA-256 %s, not %s", program, got, want)
	}
	return failure(guestproto.CauseDigest, err)
}

// limit sets each rlimit soft and hard, so that the job cannot raise it.
func limit(s *spawn.Script, limits guestproto.Rlimits) {
	set := func(step string, resource uintptr, value uint64) {
		s.Call(step, unix.SYS_PRLIMIT64, 0, resource, spawn.Ref(s, &unix.Rlimit{Cur: value, Max: value}), 0)
	}
	for _, l := range []struct {
		step     string
		resource uintptr
		value    uint64
	}{
		{"set RLIMIT_CPU for limits.cpu_time_ms", unix.RLIMIT_CPU, limits.CPUSeconds},
		{"set RLIMIT_AS for limits.address_space_mb", unix.RLIMIT_AS, limits.AddressSpace},
		{"set RLIMIT_NOFILE for limits.max_open_files", unix.RLIMIT_NOFILE, limits.OpenFiles},
		{"set RLIMIT_NPROC for limits.max_processes", unix.RLIMIT_NPROC, atMostOurs(unix.RLIMIT_NPROC, limits.Processes)},
	} {
		if l.value != 0 {
			set(l.step, l.resource, l.value)
		}
	}
	// These are also charged to whoever made the user namespace, and so to all jobs together.
	set("limit message queues", unix.RLIMIT_MSGQUEUE, atMostOurs(unix.RLIMIT_MSGQUEUE, 800<<10))
	set("limit pending signals", unix.RLIMIT_SIGPENDING, atMostOurs(unix.RLIMIT_SIGPENDING, 16<<10))
	set("limit locked memory", unix.RLIMIT_MEMLOCK, atMostOurs(unix.RLIMIT_MEMLOCK, 8<<20))
}

// atMostOurs lowers an rlimit that no request named to our own hard limit,
// which then does its work, as a tighter cgroup above a job's would.
func atMostOurs(resource int, value uint64) uint64 {
	var ours unix.Rlimit
	if unix.Getrlimit(resource, &ours) != nil {
		return value
	}
	return min(value, ours.Max)
}

func spawnFailure(program string, err error) error {
	f := &guestproto.Failure{Cause: guestproto.CauseSpawn, Message: fmt.Sprintf("cannot start %q: %v", program, err)}
	refused, _ := errors.AsType[*spawn.Error](err)
	if refused != nil && refused.Step == spawn.StepExec {
		f.Cause = guestproto.CauseExec
		if refused.Errno == unix.EACCES {
			f.Cause = guestproto.CauseAccess
		}
	}
	switch {
	case refused == nil:
	case strings.HasPrefix(refused.Step, "set RLIMIT"):
		f.Hint = "the limit is above the runner's own hard limit: ask for less, or raise the runner's"
	case refused.Step != spawn.StepExec:
	case refused.Errno == unix.ENOENT:
		f.Hint = "the interpreter on its #! line, or its dynamic loader, is not in the sandbox"
	case refused.Errno == unix.EACCES && sys.Access(program, unix.F_OK) != nil:
		f.Hint = "the job is a plain user, and may not enter a directory on the way there"
	case refused.Errno == unix.EACCES:
		f.Hint = "it is not an executable file: chmod +x it, or run it through its interpreter"
	case refused.Errno == unix.ENOEXEC:
		f.Hint = "it has no #! line, or was built for another machine"
	case refused.Errno == unix.E2BIG:
		f.Hint = "pass long data in command.stdin or a file"
	}
	return f
}
