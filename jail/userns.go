package jail

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// only maps one id to a host id.
func only(id, hostID int) []syscall.SysProcIDMap {
	return []syscall.SysProcIDMap{{ContainerID: id, HostID: hostID, Size: 1}}
}

// newUserNamespace returns a user namespace without processes. Only a process can make
// one, so it starts an agent, with the first id of each map, and ends it.
func newUserNamespace(agent *os.File, uids, gids []syscall.SysProcIDMap) (*os.File, error) {
	ours, theirs, err := wire.Pair() // on which the agent waits
	if err != nil {
		return nil, err
	}
	defer ours.Close()
	defer theirs.Close()
	holder, err := os.StartProcess("/proc/self/fd/4", []string{layout.AgentName}, &os.ProcAttr{
		Dir: "/", Env: agentEnv, Files: []*os.File{nil, nil, nil, theirs, agent},
		Sys: &syscall.SysProcAttr{
			Cloneflags: unix.CLONE_NEWUSER, UidMappings: uids, GidMappings: gids, GidMappingsEnableSetgroups: true,
			Credential: &syscall.Credential{Uid: uint32(uids[0].ContainerID), Gid: uint32(gids[0].ContainerID)},
		},
	})
	if err != nil {
		return nil, fmt.Errorf("make a user namespace: %w", sys.WithoutPath(err))
	}
	// This map is the one thing in a user namespace that a process without
	// capabilities can write. It can be written once.
	errMap := os.WriteFile(fmt.Sprintf("/proc/%d/projid_map", holder.Pid), []byte("0 0 1"), 0)
	namespace, err := userNamespaceOf(holder.Pid)
	errKill := holder.Kill()
	_, errWait := holder.Wait()
	if err = errors.Join(errMap, err, errKill, errWait); err != nil {
		namespace.Close()
		return nil, fmt.Errorf("make a user namespace: %w", err)
	}
	return namespace, nil
}

// userNamespaceOf opens the user namespace of an agent that has just been started.
// Some kernels close a process's descriptors, which is how Go learns of the exec, before
// they replace its memory. Until then it is a copy of ours that has changed its
// user, and looking into it takes CAP_SYS_PTRACE, which the helper has not.
func userNamespaceOf(pid int) (*os.File, error) {
	for pause := 100 * time.Microsecond; ; pause *= 2 {
		namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/user", pid))
		if !errors.Is(err, unix.EACCES) || pause > 2*time.Second {
			return namespace, err
		}
		time.Sleep(pause)
	}
}

// inJobsMapping calls do in a mount namespace of its own, with a user namespace that shows the files of uid and gid as the job's.
// Before Linux 6.15 a mount must be attached somewhere to be cloned.
func (l *launcher) inJobsMapping(uid, gid int, do func(mapping *os.File) error) error {
	mapping, err := newUserNamespace(l.Agent, only(uid, l.ID), only(gid, l.ID))
	if err != nil {
		return err
	}
	defer mapping.Close()
	return mount.InNamespace(func() error { return do(mapping) })
}

// mapOwners makes the ids in a detached mount mean those of a user namespace, and sets attr.
func mapOwners(fd int, attr uint64, namespace *os.File) error {
	return unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: attr | unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(namespace.Fd())})
}
