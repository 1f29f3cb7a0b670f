// Package scratch gives each sandbox a locked directory on the host, and removes those that a crash left behind.
package scratch

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

const (
	// Prefix begins the name of every Dir.
	Prefix = "agent-runner-"
	// writerTimeout is how long a removal is repeated while somebody adds files.
	writerTimeout = 10 * time.Second
)

// A Dir is a sandbox's directory on the host. Its cgroup has the same name. The
// directory is locked while the sandbox lives, so that one which nobody holds is
// known to be left over from a crash.
type Dir struct {
	Path string
	lock *atomicfs.LockedFile
}

// Name returns the name that the directory and its cgroup share.
func (d *Dir) Name() string { return filepath.Base(d.Path) }

// NewName returns a name that Sweep takes for that of a Dir.
func NewName() string { return Prefix + rand.Text() }

// Prepare makes the parent of scratch directories, or checks the one that is there.
func Prepare(dir string) error {
	if err := os.MkdirAll(dir, 0o711); err != nil {
		return err
	}
	var st unix.Stat_t
	if err := sys.Lstat(dir, &st); err != nil {
		return &fs.PathError{Op: "stat", Path: dir, Err: err}
	}
	if st.Mode&syscall.S_IFMT != syscall.S_IFDIR || int(st.Uid) != os.Geteuid() || st.Mode&0o022 != 0 {
		return fmt.Errorf("%s must be a directory that only uid %d can write", dir, os.Geteuid())
	}
	return os.Chmod(dir, 0o711) // whatever the umask: see Admit
}

// New makes a locked directory in parent.
func New(parent string) (*Dir, error) { return newDir(parent, Prefix) }

// NewShared is like New, for the cgroup that holds the others. Its name tells it from a sandbox's.
func NewShared(parent string) (*Dir, error) { return newDir(parent, sharedPrefix) }

const sharedPrefix = Prefix + "all-"

func newDir(parent, prefix string) (*Dir, error) {
	lock, err := atomicfs.DraftDir(parent, prefix)
	if err != nil {
		return nil, err
	}
	return &Dir{lock.Name(), lock}, nil
}

// Admit lets a job pass through to its own directories.
func (d *Dir) Admit(gid int) error {
	return errors.Join(d.lock.Chown(-1, gid), d.lock.Chmod(0o710))
}

// groupFile says where a sandbox's cgroup is, for a sweep by a process that has another parent cgroup.
const groupFile = "cgroup"

// RecordGroup lets any Sweep find the cgroup of a sandbox whose processes may outlive
// their builder. No job may have a way into such a sandbox's directory.
func (d *Dir) RecordGroup(g *cgroup.Group) error {
	return os.WriteFile(filepath.Join(d.Path, groupFile), []byte(g.Location()), 0o600)
}

// Unlock leaves the directory to the next Sweep.
func (d *Dir) Unlock() { d.lock.Unlock() }

// Remove deletes the cgroup and then the directory. After an error, the directory is left to the next Sweep.
func (d *Dir) Remove(g *cgroup.Group) error {
	defer d.lock.Unlock()
	if err := g.Remove(); err != nil {
		return err
	}
	// A daemon that was filling a layer goes on until it finds a directory of it gone.
	err := fstree.Remove(d.Path)
	for deadline := time.Now().Add(writerTimeout); errors.Is(err, unix.ENOTEMPTY) && time.Now().Before(deadline); {
		err = fstree.Remove(d.Path)
	}
	return err
}

// Sweep removes what dead builders left in parent. What cannot be removed stays for the next Sweep.
func Sweep(parent string, cgroups *cgroup.Parent) {
	atomicfs.Sweep(parent, atomicfs.TempPrefix, os.Remove)
	remove := func(path string) error {
		d := Dir{Path: path}
		if location, err := os.ReadFile(filepath.Join(path, groupFile)); err == nil {
			return d.Remove(cgroup.At(string(location), d.Name()))
		}
		return d.Remove(cgroups.Group(d.Name()))
	}
	atomicfs.Sweep(parent, Prefix, func(path string) error {
		if strings.HasPrefix(filepath.Base(path), sharedPrefix) { // It comes last, as only a sandbox's own cgroup can thaw that.
			return nil
		}
		return remove(path)
	})
	atomicfs.Sweep(parent, sharedPrefix, remove)
}
