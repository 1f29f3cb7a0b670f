package files

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/rpc"
)

// List returns a page of a directory's entries, or a file's own entry.
func List(ctx context.Context, root *fstree.Root, p rpc.FilesParams) (*rpc.FileList, error) {
	at, err := locate(root, p.Path)
	if err != nil {
		return nil, err
	}
	page, err := browse.List(ctx, at, browse.Listing{Recursive: p.Recursive, Limit: p.Limit, Cursor: p.Cursor})
	if errors.Is(err, unix.ENOTDIR) {
		var entry fstree.Entry
		entry, err = root.Stat(at.Path)
		entry.Path = at.Shown
		page = &browse.Page{Entries: []fstree.Entry{entry}}
	}
	if err != nil {
		return nil, explain(p.Path, err)
	}
	return ListOf(page), nil
}

// Grep returns the lines that match, in the order of List.
func Grep(ctx context.Context, root *fstree.Root, p rpc.GrepParams) (*rpc.GrepResult, error) {
	at, err := locate(root, p.Path)
	if err != nil {
		return nil, err
	}
	if _, err := stat(root, at.Path); err != nil {
		return nil, explain(p.Path, err)
	}
	found, err := browse.Grep(ctx, at, browse.Query{Pattern: p.Pattern, Fixed: p.Fixed, IgnoreCase: p.IgnoreCase, Include: Unescaped(p.Include), Limit: p.Limit})
	if err != nil {
		return nil, explain(p.Path, err)
	}
	return MatchesOf(found), nil
}

// Read returns a part of a file.
func Read(root *fstree.Root, p rpc.ReadParams) (*rpc.FileContent, error) {
	file, err := Open(root, p.Path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	part, err := browse.Read(file, browse.Range{Offset: p.Offset, Length: p.Length})
	if err != nil {
		return nil, explain(p.Path, err)
	}
	return ContentOf(part), nil
}

// Open returns a regular file, for reading.
func Open(root *fstree.Root, path string) (*os.File, error) {
	at, err := locate(root, path)
	if err != nil {
		return nil, err
	}
	// O_NONBLOCK and O_NOCTTY: it may be a pipe or a terminal.
	fd, err := root.OpenAt(at.Path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, explain(path, err)
	}
	var st unix.Stat_t
	if err = sys.Fstat(fd, &st); err == nil {
		err = regular(&st)
	}
	if err != nil {
		unix.Close(fd)
		return nil, explain(path, err)
	}
	return os.NewFile(uintptr(fd), at.Path), nil
}
