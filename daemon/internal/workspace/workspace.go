package workspace

import (
	"context"
	"errors"
	"io"
	"strings"

	"golang.org/x/crypto/ssh"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/helper/client"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/jail"
	"github.com/agent-runner/agent-runner/rpc"
)

// A Workspace is a persistent directory that is open for use.
type Workspace struct {
	ID rpc.WorkspaceID
	Record
	// Top is what a job sees as /workspace, and Home as its $HOME. Root holds both.
	Root, Top, Home *fstree.Root

	dir     store.WorkspaceDir
	lock    *atomicfs.LockedFile
	helper  *client.Client
	volume  *client.Volume       // nil if the files are in a directory
	job     *atomicfs.LockedFile // held from BeginJob to EndJob
	private bool                 // see OpenPrivate
	// isShared is set in a new workspace that has started with another's blocks.
	isShared bool
	mixture  error // why a restore that was cut off could not be finished
}

// Open opens a workspace's files, and keeps the workspace from being deleted until Close.
func (m *Manager) Open(ctx context.Context, caller store.Caller, id rpc.WorkspaceID) (*Workspace, error) {
	return m.open(ctx, caller, id, atomicfs.Shared)
}

func (m *Manager) open(ctx context.Context, caller store.Caller, id rpc.WorkspaceID, kind atomicfs.LockFlags) (*Workspace, error) {
	dir, lock, err := m.lock(ctx, caller, id, kind)
	if err != nil {
		return nil, err
	}
	w := &Workspace{ID: id, dir: dir, lock: lock, helper: m.Helper}
	r, err := readRecord(dir)
	if err == nil {
		w.Record = *r
		err = w.openFiles(ctx)
	}
	if err != nil {
		w.Close()
		return nil, err
	}
	w.mixture = w.finishRestore(ctx)
	return w, nil
}

var errNoHelper = fault.New(rpc.CodeBackendUnavailable, "call the daemon that made it", "this workspace's files are with the helper, and this runner has none")

func (w *Workspace) openFiles(ctx context.Context) (err error) {
	path := w.Dir()
	if w.Volume != "" {
		if w.helper == nil {
			return errNoHelper
		}
		if w.volume, err = w.helper.OpenVolume(ctx, w.Volume, w.private); err != nil {
			return helperFault(err)
		}
		path = sys.PathOf(int(w.volume.Root.Fd()))
	}
	if w.Root, err = fstree.OpenRoot(path); err != nil {
		return err
	}
	if w.Top, err = openPart(w.Root, jail.WorkspaceDir); err == nil {
		w.Home, err = openPart(w.Root, jail.HomeDir)
	}
	if err == nil {
		w.adoptFound()
	}
	return err
}

// openPart opens a directory at the top of a workspace's files, and makes it if it is missing.
// It restores a mode with which a job has locked out the daemon and every later job.
func openPart(root *fstree.Root, name string) (*fstree.Root, error) {
	made := sys.Mkdirat(root.FD(), name, 0o755) == nil
	fd, err := root.OpenAt(name, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	var st unix.Stat_t
	if err = sys.Fstat(fd, &st); err == nil && (made || st.Mode&0o700 != 0o700) {
		err = sys.Chmod(sys.PathOf(fd), 0o755)
	}
	if err != nil {
		return nil, err
	}
	return fstree.OpenRoot(sys.PathOf(fd))
}

// Dir returns where the files are, unless they are on a Volume.
func (w *Workspace) Dir() string { return w.dir.Files() }

func (w *Workspace) closeFiles() {
	for _, directory := range []*fstree.Root{w.Root, w.Top, w.Home} {
		if directory != nil {
			directory.Close()
		}
	}
	if w.volume != nil {
		w.volume.Close()
	}
	w.Root, w.Top, w.Home, w.volume = nil, nil, nil, nil
}

// Close releases the workspace.
func (w *Workspace) Close() {
	w.EndJob()
	w.closeFiles()
	w.lock.Unlock()
	w.lock = nil
}

// Info describes the workspace.
func (w *Workspace) Info() (*rpc.WorkspaceInfo, error) {
	info, err := w.describe()
	usage, errUsage := w.Usage()
	info.UsedBytes, info.DiskError = usage.Used, w.DiskError()
	return info, errors.Join(errUsage, err)
}

// describe returns the part of Info that needs none of the workspace's files.
func (w *Workspace) describe() (*rpc.WorkspaceInfo, error) {
	checkpoints, err := w.checkpoints()
	info := &rpc.WorkspaceInfo{
		WorkspaceSummary: w.summary(w.ID),
		Withheld:         w.Withheld, Quota: "watched", Checkpoints: checkpoints,
	}
	if s, _ := w.SSH(); s != nil { // A damaged key is left out, and an update can replace it.
		info.SSHPublicKey = strings.TrimSpace(string(ssh.MarshalAuthorizedKey(s.Key.PublicKey())))
	}
	if w.Volume != "" {
		info.Quota = "loop_ext4"
	}
	return info, err
}

// copyTo gives a new workspace this one's files, unless it shares them already, and syncs it.
func (w *Workspace) copyTo(ctx context.Context, other *Workspace, room int64) error {
	if err := w.Whole(); err != nil || other.isShared {
		return err
	}
	err := w.Root.AsOwner(func(from *fstree.Root) error {
		listing, err := from.List(fstree.Filter{Verbatim: true})
		if err != nil {
			return err
		}
		if err := fill(ctx, fstree.Writer{Root: other.Root, Room: room}, listing.Entries, from.Contents); err != nil {
			return err
		}
		return from.CopyAttributes(other.Root, listing.Entries)
	})
	if err != nil {
		return other.Explain(err, "the files do not fit")
	}
	return sys.Syncfs(other.Root.FD())
}

// Fill writes a snapshot's files into an empty workspace, and syncs them.
func (w *Workspace) Fill(ctx context.Context, files *snapshot.Snapshot) error {
	if err := fill(ctx, fstree.Writer{Root: w.Top, Room: fstree.Unbounded}, files.Entries, files.ReadEach); err != nil {
		return w.Explain(err, "the directory does not fit")
	}
	return sys.Syncfs(w.Root.FD())
}

// fill writes a whole tree, unless ctx ends first.
func fill(ctx context.Context, writer fstree.Writer, entries []fstree.Entry, contents fstree.Contents) error {
	return writer.Apply(fstree.NewPlan(nil, entries, nil), func(paths []string, use func(int, io.Reader) error) error {
		return contents(paths, func(i int, content io.Reader) error {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			return use(i, content)
		})
	})
}
