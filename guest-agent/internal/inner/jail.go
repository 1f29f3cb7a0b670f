// Package inner is the half of a jail's set-up that runs inside it. The guest agent calls
// Enter to build the root file system, Jail.DropPrivileges to give up its own powers, and
// Jail.Confine for what is left to do between a job's fork and its exec. On a jail.Base,
// the launcher has done most of the first two before the agent starts.
package inner

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/imageproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
	"github.com/agent-runner/agent-runner/internal/sys/spawn"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// A Jail is the sandbox as its guest agent sees it.
type Jail struct {
	// Workspace is the path of the job's directory, and Tmp that of the sandbox's temporary files, whatever $TMPDIR is set to.
	Workspace, Tmp string
	// Env is the environment that a job starts from, and Umask is its umask.
	Env   map[string]string
	Umask int
	// MountedWorkspace is nil unless Finish has mounted a directory of the host as the workspace.
	MountedWorkspace *fstree.Root
	// ToolchainPath is the part of the PATH that stays at its start.
	ToolchainPath []string
	// Plan is what the launcher asked for.
	Plan layout.Plan

	ruleset int    // Landlock's, in reduced mode
	image   int    // a descriptor of the image's root, or zero
	user    string // who runs a process that names nobody, in a jail with users

	// Finish sets these.
	ownPath              string
	hasOwnPath, readOnly bool
	privateNames         int
	guarded              []coveredMount
	guarding             bool
	layers               []int // a file system context for each overlay
}

// Connect returns the socket that jail.Launch gave the agent.
func Connect() (*os.File, error) { return wire.Inherit(layout.SocketFD) }

// Enter builds the jail that jail.Launch planned around the calling process.
func Enter(conn *wire.Conn) (*Jail, error) {
	// Where the host, or a cgroup above the job's, runs out of memory, the sandbox goes before its runner.
	if fd, err := sys.Open("/proc/self/oom_score_adj", unix.O_WRONLY|unix.O_CLOEXEC, 0); err == nil {
		_, _ = sys.Write(fd, []byte("1000")) // anyone may raise it
		unix.Close(fd)
	}
	// top would show the number of the descriptor that this was started from.
	name := []byte(layout.AgentName + "\x00")
	_, _, _ = unix.RawSyscall(unix.SYS_PRCTL, unix.PR_SET_NAME, uintptr(unsafe.Pointer(&name[0])), 0) // The call cannot fail.
	// The job will share our uid. This keeps it out of our memory and descriptors.
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return nil, fmt.Errorf("become undumpable: %w", err)
	}
	f, err := conn.Recv()
	if err != nil {
		return nil, err
	}
	if f.Type != layout.TypePlan {
		return nil, f.Unexpected()
	}
	p, err := wire.Parse[layout.Plan](f)
	if err != nil {
		return nil, err
	}
	const usualUmask = 0o022
	unix.Umask(usualUmask)
	j := &Jail{Plan: p, Workspace: layout.WorkspacePath, Tmp: layout.TmpPath, Umask: usualUmask, Env: map[string]string{
		"HOME": layout.HomePath, "TMPDIR": layout.TmpPath, "USER": layout.UserName, "LOGNAME": layout.UserName, "LANG": "C.UTF-8",
	}}
	if p.Image.HasUsers() {
		j.Env = map[string]string{"LANG": j.Env["LANG"], "TMPDIR": layout.TmpPath, "HOSTNAME": layout.HostName}
	}
	if p.Image.HasUsers() && p.Image.Purpose != imageproto.ForUsers {
		j.Workspace = "/"
	}
	if p.Reduced {
		j.Workspace, j.Tmp = p.Scratch.Path+layout.ScratchWorkspace, p.Scratch.Path+layout.ScratchTmp
		j.Env["HOME"], j.Env["TMPDIR"] = p.Scratch.Path+layout.ScratchHome, j.Tmp
		// These files exist but cannot be read, which git takes for fatal.
		j.Env["GIT_CONFIG_NOSYSTEM"], j.Env["GIT_ATTR_NOSYSTEM"] = "1", "1"
		err = enterReduced()
	} else if !p.Built {
		err = j.enterNamespaces()
	}
	j.ToolchainPath = searchPath(p.Toolchains)
	j.Env["PATH"] = strings.Join(append(slices.Clone(j.ToolchainPath), layout.SystemPath), ":")
	return j, err
}

func (j *Jail) enterNamespaces() error {
	if os.Getpid() != 1 {
		return errors.New("the guest agent is not in a pid namespace of its own")
	}
	if err := mount.MakePrivate(); err != nil {
		return err
	}
	if j.Plan.Image.FD != 0 {
		if err := j.holdImage(); err != nil {
			return err
		}
	}
	if err := j.holdSources(); err != nil {
		return err
	}
	if err := layout.Build(j.Plan.Table()); err != nil {
		return err
	}
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("bring up the loopback: %w", err)
	}
	defer unix.Close(socket)
	_ = os.WriteFile(layout.LowPortsPath, []byte("0"), 0) // most jobs do without, and a network's set-up would say so
	var s spawn.Script
	layout.SetHostName(&s)
	layout.BringUpLoopback(&s, uintptr(socket))
	return s.Run()
}

// holdSources clones the sources that came as paths, before the host's root is out of reach.
func (j *Jail) holdSources() (err error) {
	for i := range j.Plan.Sources {
		s, attr := &j.Plan.Sources[i], uint64(layout.ReadOnly)
		if s.FD != 0 {
			continue
		}
		if s.Writable {
			attr = layout.Writable
		}
		if s.FD, err = mount.Clone(s.Path); err != nil {
			return err
		}
		if err := unix.MountSetattr(s.FD, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: attr}); err != nil {
			return fmt.Errorf("bind %s: %w", s.Path, err)
		}
	}
	return nil
}

func enterReduced() error {
	if _, err := landlockABI(); err != nil {
		return err
	}
	// Orphans come to us, as they would to PID 1.
	return unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
}

// searchPath returns the directories that have the toolchains' programs.
func searchPath(toolchains []layout.Bind) (dirs []string) {
	for _, t := range toolchains {
		before := len(dirs)
		for _, sub := range []string{"/shims", "/bin"} {
			if info, err := os.Stat(t.Path + sub); err == nil && info.IsDir() {
				dirs = append(dirs, t.Path+sub)
			}
		}
		if len(dirs) == before {
			dirs = append(dirs, t.Path)
		}
	}
	return dirs
}

// KeptDir returns the directory for the files that the variables of every process name.
func (j *Jail) KeptDir() string {
	if j.Plan.Image.HasUsers() {
		return layout.KeptDir
	}
	return j.Tmp
}
