package inner

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// Finish completes a jail that was left unfinished. The workspace must be filled by then, and DropPrivileges must follow.
func (j *Jail) Finish(view *guestproto.View) error {
	j.ownPath, j.readOnly = view.OwnPath, view.ReadOnly
	for _, m := range view.Mounts {
		if m.Source < 0 || m.Source >= len(j.Plan.Sources) {
			return fmt.Errorf("the jail has no source for %s", m.Target)
		}
	}
	if j.Plan.Reduced { // The job finds each source where the host has it.
		for _, m := range view.Mounts {
			j.Plan.Readable = append(j.Plan.Readable, j.Plan.Sources[m.Source].Path)
		}
		return nil
	}
	if j.Plan.Image.HasUsers() { // Each user has a home of the image's.
		view.Home = ""
	}
	f := finisher{Jail: j, View: view, grafts: []string{"/"}}
	for _, step := range []func() error{f.mountInWorkspace, f.mountTheRest, f.addLinksAndFiles, f.shareWithHome, f.closeGrafts} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// A finisher carries out a View. The jail's root is writable until it is done.
type finisher struct {
	*Jail
	*guestproto.View
	// grafts are the file systems that hold only mount points, and end up read-only.
	grafts []string
}

// A placement is something to mount at a path.
type placement struct {
	target string
	place  func() error
}

// placeAll mounts what holds a path before what lies in it.
func placeAll(all []placement) error {
	slices.SortStableFunc(all, func(a, b placement) int { return strings.Compare(a.target, b.target) })
	for _, p := range all {
		if err := p.place(); err != nil {
			return fmt.Errorf("mount %s: %w", p.target, sys.WithoutPath(err))
		}
	}
	return nil
}

func (f *finisher) placementsOf(inWorkspace bool) (all []placement) {
	for i := range f.Mounts {
		if m := &f.Mounts[i]; layout.Within(m.Target, layout.WorkspacePath) == inWorkspace {
			all = append(all, placement{m.Target, func() error { return f.mount(m) }})
		}
	}
	return all
}

// mountInWorkspace completes the workspace, before it gets its second path.
func (f *finisher) mountInWorkspace() error {
	if err := placeAll(f.placementsOf(true)); err != nil || !f.ReadOnly {
		return err
	}
	if !mount.IsPoint(unix.AT_FDCWD, layout.WorkspacePath) { // It is a directory of an image's root.
		if err := bind(layout.WorkspacePath, layout.WorkspacePath); err != nil {
			return err
		}
	}
	return mount.MakeReadOnly(layout.WorkspacePath)
}

func (f *finisher) mountTheRest() error {
	var all []placement
	if f.Home != "" && f.Plan.PrivateFD != 0 {
		all = append(all, placement{f.Home, f.makeHome})
	}
	all = append(all, f.placementsOf(false)...)
	if f.OwnPath != "" {
		all = append(all, placement{f.OwnPath, f.showWorkspace})
	}
	return placeAll(all)
}

// newPrivateDir makes a directory on the sandbox's disk that only the agent can reach. The path leads through a descriptor.
func (j *Jail) newPrivateDir() (string, error) {
	j.privateNames++
	dir := sys.PathOf(j.Plan.PrivateFD) + "/" + strconv.Itoa(j.privateNames)
	return dir, sys.Mkdir(dir, 0o755)
}

// checkTarget says why nothing may be put at a path, by where that leads now.
func (f *finisher) checkTarget(path string) error {
	actual := resolveExisting(path)
	switch {
	case layout.Within(path, layout.WorkspacePath) && actual != path:
		return errors.New("the workspace has a symlink there")
	case path == layout.WorkspacePath:
		return nil
	case f.KeepPrograms && f.hasProgramsAt(actual):
		return errors.New("the operator lists programs, and it would change what one of those names runs")
	}
	return layout.CheckTarget(actual)
}

// resolveExisting resolves the symlinks in as much of a path as exists. For a link that leads nowhere, it returns "/".
func resolveExisting(path string) string {
	if _, err := os.Lstat(path); err != nil && path != "/" {
		return filepath.Join(resolveExisting(filepath.Dir(path)), filepath.Base(path))
	}
	actual, _ := filepath.EvalSymlinks(path)
	return cmp.Or(actual, "/")
}

func (f *finisher) hasProgramsAt(path string) bool {
	dirs := slices.Concat(layout.SystemDirs, []string{"/etc"}, filepath.SplitList(f.Env["PATH"]))
	for _, t := range f.Plan.Toolchains {
		dirs = append(dirs, t.Path)
	}
	return slices.ContainsFunc(dirs, func(dir string) bool {
		return filepath.IsAbs(dir) && !layout.Within(dir, layout.WorkspacePath) && (layout.Within(path, resolveExisting(dir)) || layout.Within(dir, path))
	})
}

func (f *finisher) makeHome() error {
	if f.checkTarget(f.Home) != nil {
		return nil //nolint:nilerr // The job then has only its own home.
	}
	dir, err := f.newPrivateDir()
	if err != nil {
		return err
	}
	if err := f.makeWay(f.Home, true); err != nil {
		return err
	}
	return bind(dir, f.Home)
}

func bind(source, target string) error {
	return unix.Mount(source, target, "", unix.MS_BIND|unix.MS_REC, "")
}

func (f *finisher) showWorkspace() error {
	// A path beneath /workspace is made anew, whatever the workspace has there.
	f.hasOwnPath = fstree.Beneath(f.OwnPath, layout.WorkspacePath) || f.OwnPath != layout.WorkspacePath && f.checkTarget(f.OwnPath) == nil
	f.hasOwnPath = f.hasOwnPath && f.Workspace == layout.WorkspacePath
	if !f.hasOwnPath {
		return nil
	}
	workspace, err := mount.Clone(layout.WorkspacePath)
	if err != nil {
		return err
	}
	defer unix.Close(workspace)
	if inside, isInside := strings.CutPrefix(f.OwnPath, layout.WorkspacePath+"/"); isInside { // The mount point must not become a part of the copy.
		first, _, _ := strings.Cut(inside, "/")
		if err := f.graft(layout.WorkspacePath, func(name string) bool { return name != first }); err != nil {
			return err
		}
	}
	if err := f.makeWay(f.OwnPath, true); err != nil {
		return err
	}
	if err := mount.MoveFollowing(workspace, f.OwnPath); err != nil {
		return err
	}
	return f.guardAgainAt(f.OwnPath)
}

func (f *finisher) mount(m *guestproto.Mount) error {
	source := f.Plan.Sources[m.Source].FD
	defer unix.Close(source)
	if err := f.checkTarget(m.Target); err != nil {
		if m.Optional {
			return nil
		}
		return err
	}
	var st unix.Stat_t
	if err := sys.Fstat(source, &st); err != nil {
		return err
	}
	isDir := st.Mode&unix.S_IFMT == unix.S_IFDIR
	if err := f.makeWay(m.Target, isDir); err != nil {
		return err
	}
	if err := mount.MoveFollowing(source, m.Target); err != nil {
		return err
	}
	if isDir && m.PrivateWrites {
		// Not every file system can lie beneath or above an overlay. The source is then read-only, and a write says so.
		if layer, err := f.layerOver(source); err == nil {
			defer unix.Close(layer)
			if err := mount.MoveOnto(layer, source); err != nil {
				return err
			}
			context, err := unix.Fspick(layer, "", unix.FSPICK_EMPTY_PATH|unix.FSPICK_CLOEXEC)
			if err != nil {
				return err
			}
			source, f.layers = layer, append(f.layers, context)
		}
	}
	if m.Target == layout.WorkspacePath {
		var err error
		if f.MountedWorkspace, err = fstree.OpenRoot(m.Target); err != nil {
			return err
		}
	}
	return f.cover(source, m)
}

// layerOver returns a detached overlay on a mount, whose writes stay on the sandbox's disk.
func (f *finisher) layerOver(lower int) (fd int, _ error) {
	upper, errUpper := f.newPrivateDir()
	work, errWork := f.newPrivateDir()
	if err := errors.Join(errUpper, errWork); err != nil {
		return -1, err
	}
	return mount.NewDetached("overlay", layout.Writable, "lowerdir="+sys.PathOf(lower), "upperdir="+upper, "workdir="+work, "userxattr", "volatile")
}

// RefreshLayers makes each overlay look at its source anew. It would otherwise go on finding what the host has since replaced, and missing what is new.
// The kernel forgets the names that a file system has looked up whenever that is reconfigured.
func (j *Jail) RefreshLayers() error {
	for _, context := range j.layers {
		if err := unix.FsconfigReconfigure(context); err != nil {
			return fmt.Errorf("refresh the mounts: %w", err)
		}
	}
	return nil
}

func (f *finisher) addLinksAndFiles() error {
	add := func(all []guestproto.NamedText, create func(path, text string) error) error {
		for _, t := range all {
			if _, err := os.Lstat(t.Path); err == nil || f.checkTarget(t.Path) != nil {
				continue
			}
			if err := f.createIn(filepath.Dir(t.Path), func() error { return create(t.Path, t.Text) }); err != nil {
				return fmt.Errorf("create %s: %w", t.Path, sys.WithoutPath(err))
			}
		}
		return nil
	}
	return errors.Join(
		add(f.Links, func(path, target string) error { return os.Symlink(target, path) }),
		add(f.Files, func(path, text string) error { return os.WriteFile(path, []byte(text), 0o644) }),
	)
}

// shareWithHome shows each directory that is mounted in the caller's home in the job's too. A home that lasts
// keeps what it has of its own there, and whatever else is in the way.
func (f *finisher) shareWithHome() error {
	for _, m := range f.Mounts {
		inside, isInside := strings.CutPrefix(m.Target, f.Home+"/")
		if info, err := os.Stat(m.Target); f.Home == "" || !isInside || err != nil || !info.IsDir() {
			continue
		}
		target := filepath.Join(layout.HomePath, inside)
		_ = os.MkdirAll(target, 0o755) // Reading it fails if this has.
		if actual, _ := filepath.EvalSymlinks(target); actual != target {
			continue
		}
		if own, err := os.ReadDir(target); err != nil || len(own) > 0 {
			continue
		}
		if err := bind(m.Target, target); err != nil {
			return fmt.Errorf("mount %s: %w", target, err)
		}
	}
	return nil
}

func (f *finisher) closeGrafts() (err error) {
	for _, dir := range f.grafts {
		var volume unix.Statfs_t
		if sys.Statfs(dir, &volume) == nil && volume.Type == unix.TMPFS_MAGIC && mount.IsPoint(unix.AT_FDCWD, dir) { // Nothing has been mounted over it since.
			err = errors.Join(err, mount.MakeReadOnly(dir))
		}
	}
	return err
}

func (f *finisher) graft(dir string, keep func(name string) bool) error {
	f.grafts = append(f.grafts, dir)
	return layout.GraftOnto(dir, keep)
}

// makeWay sees to it that there is a mount point at path, and that the job can get there.
func (f *finisher) makeWay(path string, isDir bool) error {
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) && sys.Access(path, unix.F_OK) == nil {
		return nil
	}
	return f.createIn(filepath.Dir(path), func() error { return layout.MakeMountPoint(path, isDir) })
}

// createIn calls create once there is a directory that the job can pass through, and the agent can add to.
func (f *finisher) createIn(dir string, create func() error) error {
	if err := f.makeWay(dir, true); err != nil {
		return err
	}
	if errors.Is(sys.Access(dir, unix.X_OK), unix.EACCES) { // The job loses nothing, as with an image's /root.
		f.grafts = append(f.grafts, dir)
		if err := layout.CoverWithEmpty(dir); err != nil {
			return err
		}
	}
	if err := create(); !errors.Is(err, unix.EROFS) {
		return err
	}
	if err := f.graft(dir, func(string) bool { return true }); err != nil {
		return err
	}
	return create()
}

// Locate returns the path under which the job has a directory that the daemon has named.
// If that is relative, or lies in the workspace's own path, inWorkspace is the path from the workspace's top.
func (j *Jail) Locate(dir string) (path, inWorkspace string) {
	switch {
	case !filepath.IsAbs(dir):
		return filepath.Join(j.Workspace, dir), dir
	case j.ownPath == "" || !layout.Within(dir, j.ownPath):
		return dir, ""
	}
	inWorkspace = filepath.Clean("." + strings.TrimPrefix(dir, strings.TrimSuffix(j.ownPath, "/")))
	if j.hasOwnPath {
		return dir, inWorkspace
	}
	return filepath.Join(j.Workspace, inWorkspace), inWorkspace
}
