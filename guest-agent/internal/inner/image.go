package inner

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/imageproto"
	"github.com/agent-runner/agent-runner/internal/rootfs"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/spawn"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// The descriptors by which the layer server has the image, and what that is compared with.
const (
	ImageFD  = 3
	BeforeFD = 4
)

// OwnPaths are what a jail with users puts into its image. They are no part of a layer.
var OwnPaths = []string{"/dev", "/proc", "/sys", "/etc/hostname", "/etc/hosts", "/etc/mtab", "/etc/resolv.conf"}

// holdImage keeps descriptors of the image's mounts, and gives a fresh root the files that the jail needs.
func (j *Jail) holdImage() (err error) {
	image := &j.Plan.Image
	if j.image, err = sys.Openat(image.FD, ".", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err != nil {
		return err
	}
	if image.IsForLayers() {
		return nil
	}
	root := rootfs.At(j.image)
	switch {
	case !image.Fresh && image.HasUsers() && !root.Has(layout.WorkspacePath): // Root has removed it.
		_ = root.PutDir(layout.WorkspacePath, 0o755) // The disk may be full.
	case !image.Fresh:
	case image.HasUsers():
		err = addForUsers(root, image.Purpose == imageproto.ForUsers)
	default:
		err = AddForJob(root)
	}
	if err != nil {
		return fmt.Errorf("add the sandbox's own files to the image: %w", err)
	}
	if !j.imageHasDir("dev") || !j.imageHasDir("proc") { // A mount would follow a symlink.
		return errors.New("the image's /dev or /proc is no directory")
	}
	if image.HasUsers() && !image.OwnWorkspace && !image.Fresh && !root.LeadsToDir(layout.WorkspacePath) {
		j.Workspace = "/" // The sandbox must still start, for root to mend that.
	}
	image.HasSys = j.imageHasDir("sys")
	return nil
}

func (j *Jail) imageHasDir(name string) bool {
	var st unix.Stat_t
	return sys.Fstatat(j.image, name, &st, unix.AT_SYMLINK_NOFOLLOW) == nil && st.Mode&unix.S_IFMT == unix.S_IFDIR
}

func put(root *rootfs.Tree, step layout.Step) error {
	switch step.Op {
	case layout.Mkdir:
		return root.PutDir(step.Path, 0o755)
	case layout.Symlink:
		return root.PutLink(step.Path, step.Text)
	default:
		return root.PutFile(step.Path, step.Text)
	}
}

// AddForJob gives an image the job's user, and the paths that a jail has on the host's programs too.
func AddForJob(root *rootfs.Tree) error {
	for _, step := range layout.Skeleton {
		if !step.InImage {
			continue
		}
		if step.Path == "/etc/passwd" || step.Path == "/etc/group" {
			theirs, err := root.Text(step.Path)
			if err != nil {
				return err
			}
			if strings.TrimSpace(theirs) != "" {
				step.Text = withJob(theirs, step.Text)
			}
		}
		if err := put(root, step); err != nil {
			return err
		}
	}
	return nil
}

// withJob puts the job's line from our own list of users or groups into an
// image's, in place of any with its name or id.
func withJob(theirs, ours string) string {
	isJob := func(line string) bool {
		fields := strings.Split(line, ":")
		return fields[0] == layout.UserName || len(fields) > 2 && fields[2] == strconv.Itoa(layout.JobID)
	}
	lines := func(text string) []string { return strings.Split(strings.TrimSuffix(text, "\n"), "\n") }
	job := lines(ours)[slices.IndexFunc(lines(ours), isJob)]
	return strings.Join(append(slices.DeleteFunc(lines(theirs), isJob), job), "\n") + "\n"
}

// addForUsers adds the OwnPaths and, unless they would end up in a layer, the directories that commands count on.
func addForUsers(root *rootfs.Tree, withDirs bool) (err error) {
	for _, step := range layout.Skeleton {
		if slices.Contains(OwnPaths, step.Path) {
			err = errors.Join(err, put(root, step))
		}
	}
	for dir, mode := range map[string]int64{layout.TmpPath: 0o1777, layout.WorkspacePath: 0o755, "/root": 0o700} {
		if withDirs && !root.Has(dir) {
			err = errors.Join(err, root.PutDir(dir, mode))
		}
	}
	return err
}

// UseImage takes on an image's settings. It returns the owner of the files that are copied in, or nil for the agent's own user.
func (j *Jail) UseImage(image *guestproto.Image) (*rootfs.User, error) {
	users := j.Plan.Image.HasUsers()
	for _, setting := range image.Env {
		// For the job, the variables that say who it is, and where it can write, stay.
		if key, value, _ := strings.Cut(setting, "="); users || !slices.Contains([]string{"HOME", "TMPDIR", "USER", "LOGNAME"}, key) {
			j.Env[key] = value
		}
	}
	if !users {
		return nil, nil //nolint:nilnil // The comment says what nil means.
	}
	j.user = image.User
	owner, err := j.LookUpUser("")
	if !j.Plan.Image.Fresh { // A sandbox that has lost its user, or filled its disk, must still start for root to mend that.
		return cmp.Or(owner, &rootfs.User{}), nil
	}
	if err != nil {
		return nil, err
	}
	if root := rootfs.At(j.image); image.Cwd != "" && !root.Has(image.Cwd) {
		_ = root.PutDir(image.Cwd, 0o755) // It may lie in a mount. A command that needs it is told so.
	}
	if j.Plan.Image.Purpose != imageproto.ForUsers {
		return owner, nil
	}
	if info, err := os.Lstat(layout.TmpPath); err == nil && info.Mode() == fs.ModeDir|0o755 { // An image may have it as a bare mount point.
		_ = os.Chmod(layout.TmpPath, fs.ModeSticky|0o777) // Most commands do without.
	}
	if entries, err := os.ReadDir(layout.WorkspacePath); err == nil && len(entries) == 0 {
		return owner, os.Lchown(layout.WorkspacePath, owner.UID, owner.GID)
	}
	return owner, nil
}

// LookUpUser returns one of the image's users, as that lists them now, or for "" the sandbox's own. In a jail without users it returns nil.
func (j *Jail) LookUpUser(spec string) (*rootfs.User, error) {
	if !j.Plan.Image.HasUsers() {
		if spec != "" && spec != layout.UserName {
			return nil, fmt.Errorf("the sandbox has no user %.80q, and none but %q", spec, layout.UserName)
		}
		return nil, nil //nolint:nilnil // The comment says what nil means.
	}
	u, err := rootfs.At(j.image).LookUp(cmp.Or(spec, j.user))
	if err != nil {
		return nil, err
	}
	return &u, nil
}

// Become adds the steps that turn a child with the RootCapabilities into a user.
func Become(s *spawn.Script, u *rootfs.User) {
	groups := make([]uint32, len(u.Groups)+1)
	for i, gid := range u.Groups {
		groups[i] = uint32(gid)
	}
	uid, gid := uintptr(u.UID), uintptr(u.GID)
	s.Call("take the user's groups", unix.SYS_SETGROUPS, uintptr(len(u.Groups)), spawn.Ref(s, &groups[0]))
	s.Call("take the user's gid", unix.SYS_SETRESGID, gid, gid, gid)
	s.Call("take the user's uid", unix.SYS_SETRESUID, uid, uid, uid)
	// The child has the agent's memory until its exec, and a new uid has given that the host's fs.suid_dumpable.
	s.Call("stay undumpable", unix.SYS_PRCTL, unix.PR_SET_DUMPABLE, 0)
}

// PassImage adds the steps that give the layer server its descriptors. It returns the first descriptor after those.
func (j *Jail) PassImage(s *spawn.Script) (next int) {
	image := &j.Plan.Image
	s.Call("pass the image", unix.SYS_DUP3, uintptr(j.image), ImageFD, 0) // The agent's own are all above these two.
	if image.BeforeFD == 0 {
		return ImageFD + 1
	}
	s.Call("pass the image", unix.SYS_DUP3, uintptr(image.BeforeFD), BeforeFD, 0)
	return BeforeFD + 1
}

// IsSystem reports whether no request can have chosen what is at a path on the job's PATH.
// An image's may lead into the workspace, by name or through a link. Root may choose anything.
func (j *Jail) IsSystem(path string) bool {
	if j.image == 0 || j.Plan.Image.HasUsers() {
		return true
	}
	fd, err := sys.Openat2(j.image, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_XDEV | unix.RESOLVE_IN_ROOT})
	if err == nil {
		unix.Close(fd)
	}
	return err == nil && strings.HasPrefix(path, "/")
}

// HasWritableRoot reports whether a process could replace one of the system's programs.
func (j *Jail) HasWritableRoot() bool { return j.image != 0 && !j.Plan.Image.ReadOnly }

// SyncRoot returns once what has been written to the image's root is on the disk.
func (j *Jail) SyncRoot() { _ = sys.Syncfs(j.image) } // The helper tells the daemon of lost writes.
