package files

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

const maxPage = 1000

// List returns a page of a folder's entries, in the order of fstree.Compare, or a
// file's own entry. It shows the symlinks in the folder, and follows none of them.
func List(ctx context.Context, root *fstree.Root, p rpc.FilesParams) (*rpc.FileList, error) {
	if err := checkLimit(p.Limit); err != nil {
		return nil, err
	}
	// A cursor is the last path given out, from the listed folder. It holds whatever changes meanwhile.
	after, err := base64.RawURLEncoding.DecodeString(p.Cursor)
	if err != nil || p.Cursor != "" && !fstree.ValidPath(string(after)) {
		return nil, invalid("cursor", "leave it out to start from the beginning", "is not a next_cursor")
	}
	at, err := locate(root, p.Path)
	if err != nil {
		return nil, err
	}
	l := lister{root: root, at: at, recursive: p.Recursive, limit: cmp.Or(p.Limit, maxPage), page: rpc.FileList{Entries: []rpc.FileInfo{}}}
	names, err := readNames(root, at.actual)
	switch {
	case err == nil:
		err = l.folder(ctx, "", names, string(after))
	case errors.Is(err, unix.ENOTDIR):
		var entry fstree.Entry
		entry, err = root.Stat(at.actual)
		l.page.Entries = append(l.page.Entries, describe(at.asked, &entry))
	}
	if err != nil && !errors.Is(err, fs.SkipAll) {
		return nil, explain(p.Path, err)
	}
	return &l.page, nil
}

type lister struct {
	root      *fstree.Root
	at        place
	recursive bool
	limit     int
	page      rpc.FileList
	last      string
}

// folder adds the names in dir that come after the path after, which is from dir.
// It examines nothing before that path, but the folders that lead to it.
func (l *lister) folder(ctx context.Context, dir string, names []string, after string) error {
	resume, rest, _ := strings.Cut(after, "/")
	start, found := slices.BinarySearch(names, resume)
	if found {
		if err := l.descend(ctx, fstree.Join(dir, resume), rest); err != nil {
			return err
		}
		start++
	}
	for _, name := range names[start:] {
		if err := ctx.Err(); err != nil {
			return err
		}
		path := fstree.Join(dir, name)
		actual := fstree.Join(l.at.actual, path)
		entry, err := l.root.Stat(actual)
		if !fstree.ValidPath(actual) || outOfReach(err) {
			continue
		}
		if err != nil {
			return err
		}
		if len(l.page.Entries) == l.limit {
			l.page.NextCursor = base64.RawURLEncoding.EncodeToString([]byte(l.last))
			return fs.SkipAll
		}
		l.page.Entries, l.last = append(l.page.Entries, describe(l.at.show(actual), &entry)), path
		if entry.Kind == fstree.Dir {
			if err := l.descend(ctx, path, ""); err != nil {
				return err
			}
		}
	}
	return nil
}

func (l *lister) descend(ctx context.Context, dir, after string) error {
	if !l.recursive {
		return nil
	}
	names, err := readNames(l.root, fstree.Join(l.at.actual, dir))
	if outOfReach(err) {
		return nil
	}
	if err != nil {
		return err
	}
	return l.folder(ctx, dir, names, after)
}

// outOfReach reports whether err is a job's doing: it has removed, replaced or locked what a walk had found.
func outOfReach(err error) bool {
	causes := []error{unix.ENOENT, unix.ENOTDIR, unix.ELOOP, unix.EINVAL, unix.EACCES, unix.ENAMETOOLONG, unix.ENXIO, unix.EAGAIN}
	return slices.ContainsFunc(causes, func(cause error) bool { return errors.Is(err, cause) })
}

// readNames returns, sorted, the names in a folder that are not hidden.
func readNames(root *fstree.Root, actual string) ([]string, error) {
	dir, err := openFolder(root, actual)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	names = slices.DeleteFunc(names, hidden)
	slices.Sort(names)
	return names, err
}

func openFolder(root *fstree.Root, actual string) (*os.File, error) {
	fd, err := root.OpenAt(actual, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), actual), nil
}

func describe(path string, e *fstree.Entry) rpc.FileInfo {
	info := rpc.FileInfo{Path: path, Kind: rpc.KindSpecial, SizeBytes: e.Size, ModifiedAt: time.Unix(0, e.MTime).UTC(), Target: printable(e.Target)}
	switch {
	case e.Kind == fstree.Dir:
		info.Kind = rpc.KindDirectory
	case e.Kind == fstree.Symlink:
		info.Kind = rpc.KindSymlink
	case e.Exec():
		info.Kind = rpc.KindExecutable
	case e.Kind == fstree.File:
		info.Kind = rpc.KindFile
	}
	return info
}
