package follow

import (
	"io"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
)

// tables is the file that changes with each reference of a reftable. It stands for all of them.
const tables = "reftable/tables.list"

// wholeIn returns a file of git's in a snapshot, or "" if there is none.
func wholeIn(s *snapshot.Snapshot, name string) (string, error) {
	e := s.Find(name)
	if !isFile(e) {
		return "", nil
	}
	return readWhole(s.Open(e))
}

// wholeAt is like wholeIn, for the workspace.
func wholeAt(root *fstree.Root, name string) (string, error) {
	content, err := root.Open(name)
	if fstree.Gone(err) {
		return "", nil
	}
	return readWhole(content, err)
}

func readWhole(content io.ReadCloser, err error) (string, error) {
	if err != nil {
		return "", err
	}
	defer content.Close()
	var text strings.Builder
	_, err = io.Copy(&text, io.LimitReader(content, gitrepo.MaxIndex))
	return text.String(), err
}

// readRefs returns the references of a git directory. entries has all that lies in its refs.
func readRefs(dir string, entries []fstree.Entry, read func(name string) (string, error)) (gitrepo.Refs, error) {
	const maxRef = 4096
	packed, err := read(dir + "/packed-refs")
	if err != nil {
		return nil, err
	}
	refs, names := gitrepo.ParsePacked(packed), []string{"HEAD", tables}
	first, _ := fstree.Find(entries, dir+"/refs")
	for _, e := range entries[first:] {
		if e.Path != dir+"/refs" && !fstree.Beneath(e.Path, dir+"/refs") {
			break
		}
		if e.Kind == fstree.File && e.Size <= maxRef && !strings.HasSuffix(e.Path, ".lock") {
			names = append(names, strings.TrimPrefix(e.Path, dir+"/"))
		}
	}
	for _, name := range names {
		value, err := read(dir + "/" + name)
		if err != nil {
			return nil, err
		}
		if value = strings.TrimSpace(value); value != "" {
			refs[name] = value
		}
	}
	return refs, nil
}

func refsIn(s *snapshot.Snapshot, dir string) (gitrepo.Refs, error) {
	return readRefs(dir, s.Entries, func(name string) (string, error) { return wholeIn(s, name) })
}

func refsAt(root *fstree.Root, dir string) (gitrepo.Refs, error) {
	entries, err := listAt(root, dir+"/refs")
	if err != nil {
		return nil, err
	}
	return readRefs(dir, entries, func(name string) (string, error) { return wholeAt(root, name) })
}

// listAt returns a directory of the workspace with all in it, and the directories above it.
func listAt(root *fstree.Root, dir string) ([]fstree.Entry, error) {
	listing, err := root.Walk(fstree.Visitor{Visit: func(n *fstree.Node) (fstree.Verdict, error) {
		if n.Path == dir || fstree.Beneath(n.Path, dir) || fstree.Beneath(dir, n.Path) {
			return fstree.Take, nil
		}
		return fstree.Skip, nil
	}})
	return listing.Entries, err
}
