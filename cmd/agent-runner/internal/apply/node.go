package apply

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/diff3"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/rpc"
)

// A node describes the file, directory or symlink at a path. The zero value means that the path does not exist.
type node struct {
	Kind   rpc.FileKind // never rpc.KindExecutable
	SHA256 string       // of a file's content or a symlink's target
	Size   int64
	Mode   uint32
	// Umask is set if the umask, or the directory's default ACL, is still to narrow Mode.
	Umask bool
	// Owner is nil for a new node, which gets the owner and group that its directory gives it.
	Owner *owner
	// Inode is set for a file with several names. Nodes that agree in it, in content and in mode are hard links.
	Inode inode
}

type inode struct{ Dev, Ino uint64 }

const permissions = 0o777

func (n node) exists() bool { return n.Kind != "" }
func (n node) isDir() bool  { return n.Kind == rpc.KindDirectory }
func (n node) isFile() bool { return n.Kind == rpc.KindFile }
func (n node) isLink() bool { return n.Kind == rpc.KindSymlink }

func (n node) sameContent(other node) bool { return n.Kind == other.Kind && n.SHA256 == other.SHA256 }

func (n node) same(other node) bool {
	return n.sameContent(other) && (n.Umask || other.Umask || (n.Mode^other.Mode)&permissions == 0)
}

// defaultMode is what the sandbox's umask gives a new file or directory.
func defaultMode(kind rpc.FileKind) uint32 {
	if kind == rpc.KindFile {
		return 0o644
	}
	return 0o755
}

// nodeOf converts a FileState to a node, and makes the node readable by its owner.
func nodeOf(state *rpc.FileState) node {
	if state == nil {
		return node{}
	}
	n := node{Kind: state.Kind, SHA256: state.SHA256, Size: state.SizeBytes, Mode: defaultMode(state.Kind)}
	mode, err := strconv.ParseUint(state.Mode, 8, 32)
	if err == nil {
		n.Mode = uint32(mode)&permissions | 0o400 // An undo has to read the file.
	}
	switch state.Kind {
	case rpc.KindExecutable:
		n.Kind = rpc.KindFile
	case rpc.KindSymlink:
		n.Mode = 0
	case rpc.KindDirectory:
		n.SHA256, n.Size, n.Mode = "", 0, n.Mode|0o100
	default:
	}
	return n
}

// newNode returns the node to create for state, at a path that has nothing of the same kind.
func newNode(state *rpc.FileState) node {
	n := nodeOf(state)
	if n.exists() && n.Mode == defaultMode(state.Kind) {
		n.Mode, n.Umask = n.Mode|0o022, true
	}
	return n
}

// changedMode returns mode with those bits changed that the job changed.
func changedMode(mode uint32, c *rpc.FileChange) uint32 {
	from, to := nodeOf(c.Before), nodeOf(c.After)
	if from.Kind != to.Kind { // Both sides created the path.
		from.Mode = defaultMode(c.After.Kind)
	}
	changed := from.Mode ^ to.Mode
	if c.After.Mode == "" { // The record has only the executable bit, which goes to whoever may read.
		to.Mode &= 0o100 | mode&0o044>>2
	}
	return mode&^changed | to.Mode&changed
}

func hashOf(content string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(content))) }

// A tree is the directory that an apply writes into.
type tree struct{ *fstree.Root }

// withFD calls use with an O_PATH descriptor of path, without following a symlink.
func (t tree) withFD(path string, use func(fd int) error) error {
	fd, err := t.OpenAt(path, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return use(fd)
}

// lookup returns the node at path. A path that lies behind a symlink counts as nonexistent.
func (t tree) lookup(path string) (n node, _ error) {
	err := t.withFD(path, func(fd int) error {
		var st unix.Stat_t
		if err := sys.Fstat(fd, &st); err != nil {
			return err
		}
		n = node{Kind: rpc.KindSpecial, Mode: st.Mode &^ unix.S_IFMT, Owner: &owner{UID: int(st.Uid), GID: int(st.Gid)}}
		switch st.Mode & unix.S_IFMT {
		case unix.S_IFDIR:
			n.Kind, n.Owner.Attributes = rpc.KindDirectory, attributesOf(sys.PathOf(fd))
		case unix.S_IFLNK:
			e, err := t.Stat(path)
			n.Kind, n.Mode, n.SHA256, n.Size = rpc.KindSymlink, 0, hashOf(e.Target), int64(len(e.Target))
			return err
		case unix.S_IFREG:
			if st.Nlink > 1 {
				n.Inode = inode{st.Dev, st.Ino}
			}
			hash, err := t.HashFile(path)
			n.Kind, n.SHA256, n.Size, n.Owner.Attributes = rpc.KindFile, hash.String(), st.Size, attributesOf(sys.PathOf(fd))
			return err
		}
		return nil
	})
	if fstree.Gone(err) {
		return node{}, nil
	}
	return n, err
}

// walk visits every entry that the user may list beneath dir. It enters a directory if visit returns true.
func (t tree) walk(dir string, visit func(n *fstree.Node) (enter bool)) error {
	return t.withFD(dir, func(fd int) error {
		root, err := fstree.OpenRoot(sys.PathOf(fd))
		if err != nil {
			return err
		}
		defer root.Close()
		_, err = root.Walk(fstree.Visitor{
			Visit: func(n *fstree.Node) (fstree.Verdict, error) {
				if visit(n) && n.Kind == fstree.Dir {
					return fstree.Pass, nil
				}
				return fstree.Skip, nil
			},
			Unreadable: func(string, error) error { return nil }, // What cannot be listed cannot be written either.
		})
		return err
	})
}

// names lists a directory.
func (t tree) names(dir string) (names []string, _ error) {
	err := t.walk(dir, func(n *fstree.Node) bool {
		names = append(names, n.Path)
		return false
	})
	return names, err
}

// nearestDirectory returns the closest directory above path that exists.
func (t tree) nearestDirectory(path string) string {
	for dir := range fstree.Parents(path) {
		e, err := t.Stat(dir)
		if err == nil && e.Kind == fstree.Dir {
			return dir
		}
	}
	return ""
}

// A source writes to w the content that has the given hash.
type source func(w io.Writer, sha256 string) error

// verified copies the content with the hash want to w, and fails if the source supplies anything else.
func (read source) verified(w io.Writer, want string) error {
	digest := sha256.New()
	if err := read(io.MultiWriter(w, digest), want); err != nil {
		return err
	}
	if hex.EncodeToString(digest.Sum(nil)) != want {
		return errDamaged
	}
	return nil
}

var errDamaged = errors.New("the stored copy is damaged")

// text returns a node's content, and whether it is text. A node that does not exist counts as empty text.
func (read source) text(n node) (_ string, isText bool, _ error) {
	if !n.isFile() || n.Size > diff3.MaxText {
		return "", !n.exists(), nil
	}
	var content strings.Builder
	err := read.verified(&content, n.SHA256)
	return content.String(), !strings.Contains(content.String(), "\x00"), err
}

// at returns a source that reads the file or symlink at path, whatever hash it is asked for.
func (t tree) at(path string) source {
	return func(w io.Writer, _ string) error {
		e, err := t.Stat(path)
		if err != nil {
			return err
		}
		if e.Kind == fstree.Symlink {
			_, err := io.WriteString(w, e.Target)
			return err
		}
		content, err := t.Open(path)
		if err != nil {
			return err
		}
		defer content.Close()
		_, err = io.Copy(w, content)
		return err
	}
}

// reading returns a source that copies r, whatever hash it is asked for. The source can be used once.
func reading(r io.Reader) source {
	return func(w io.Writer, _ string) error {
		_, err := io.Copy(w, r)
		return err
	}
}

// contents is the path of a directory that holds the old and new files of a journal, each under its hash.
type contents string

func (c contents) path(sha256 string) string { return filepath.Join(string(c), filepath.Base(sha256)) }

// add stores the content with a hash. It trusts an existing file, as history.prune leaves only synced ones.
func (c contents) add(sha256 string, read source) error {
	beforeWrite()
	f, err := os.OpenFile(c.path(sha256), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return errors.Join(read.verified(f, sha256), f.Close())
}

func (c contents) copyTo(w io.Writer, sha256 string) error {
	f, err := os.Open(c.path(sha256))
	if err != nil {
		return errDamaged
	}
	defer f.Close()
	return reading(f).verified(w, sha256)
}
