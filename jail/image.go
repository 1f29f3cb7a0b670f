package jail

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// ImageIDs is how many of an image's uids and gids a jail shows as they are, from 0 on.
const ImageIDs = 65_536

// An Image takes the place of the host's programs as a jail's root. It needs Config.ID.
type Image struct {
	// Mount is a detached mount, of a file system with the Fittings, for the jail to take.
	Mount *os.File
	// Env is the image's, as KEY=VALUE.
	Env []string
	// FirstID begins ImageIDs host ids that stand for the image's owners. No
	// process ever has one, so all jails may share them.
	FirstID int
}

// imagePlan is an Image as the agent has it. FD is zero if there is none.
type imagePlan struct {
	FD  int
	Env []string
}

// owners maps every id but the job's own.
func (i *Image) owners() []syscall.SysProcIDMap {
	return []syscall.SysProcIDMap{
		{ContainerID: 0, HostID: i.FirstID, Size: insideID},
		{ContainerID: insideID + 1, HostID: i.FirstID + insideID + 1, Size: ImageIDs - insideID - 1},
	}
}

// showOwners makes the ids in the image mean those of the agent's user namespace.
func (i *Image) showOwners(agent int) error {
	namespace, err := userNamespaceOf(agent)
	if err != nil {
		return err
	}
	defer namespace.Close()
	attr := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(namespace.Fd())}
	if err := unix.MountSetattr(int(i.Mount.Fd()), "", unix.AT_EMPTY_PATH, attr); err != nil {
		return fmt.Errorf("map the image's owners: %w", err)
	}
	return nil
}

// imageRoot makes a root of an image, which has all but its /dev already, and enters it.
func imageRoot(p *plan) error {
	if err := attach(p.Image.FD, staging, readOnly); err != nil {
		return err
	}
	if err := unix.Chdir(staging); err != nil {
		return fmt.Errorf("enter the image: %w", err)
	}
	if err := mountNew("tmpfs", "dev", unix.MS_NODEV, "mode=755,size=1m"); err != nil {
		return err
	}
	return errors.Join(runSteps(p, makeDevices, bindScratch, mountKernel), makeReadOnly("dev"))
}

// layEnv lays an image's variables over a job's. Those that say who the job is,
// and where it can write, stay.
func layEnv(env map[string]string, image []string) {
	for _, setting := range image {
		switch key, value, _ := strings.Cut(setting, "="); key {
		case "HOME", "TMPDIR", "USER", "LOGNAME":
		default:
			env[key] = value
		}
	}
}

// IsSystem reports whether no request can have chosen what is at a path on the
// job's PATH. An image's may lead into the workspace, by name or through a link.
func (c *Cell) IsSystem(path string) bool {
	if c.plan.Image.FD == 0 {
		return true
	}
	fd, err := sys.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_XDEV})
	if err == nil {
		unix.Close(fd)
	}
	return err == nil && strings.HasPrefix(path, "/")
}
