package fileserver

import (
	"cmp"
	"context"
	"errors"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/fileproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/tarcopy"
)

// openRegular opens a regular file, and nothing else: even to open a pipe would wake whoever waits at its other end.
func openRegular(path string, flags int) (_ *os.File, st unix.Stat_t, _ error) {
	if err := sys.Stat(path, &st); err == nil && fstree.KindOf(&st) != fstree.File && fstree.KindOf(&st) != fstree.Dir {
		return nil, st, tarcopy.ErrSpecial
	}
	fd, err := sys.Open(path, flags|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, newFileMode)
	if err != nil {
		return nil, st, err
	}
	switch err = sys.Fstat(fd, &st); {
	case err != nil:
	case fstree.KindOf(&st) == fstree.Dir:
		err = unix.EISDIR
	case fstree.KindOf(&st) != fstree.File:
		err = tarcopy.ErrSpecial
	default:
		return os.NewFile(uintptr(fd), path), st, nil
	}
	unix.Close(fd)
	return nil, st, err
}

func (s *server) read() (wire.Message, error) {
	file, _, err := openRegular(s.at.path, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	part, err := browse.Read(file, s.Range)
	return (*fileproto.Part)(part), err
}

func (s *server) stat() (wire.Message, error) {
	if s.NoFollow {
		return s.at.describe(unix.O_NOFOLLOW)
	}
	return s.at.describe(0)
}

// describe returns what is at a place. flags are zero or O_NOFOLLOW.
func (at place) describe(flags int) (*fileproto.Info, error) {
	fd, err := sys.Open(at.path, flags|unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	var st unix.Stat_t
	entry, err := fstree.Describe(fd, &st)
	if err != nil {
		return nil, err
	}
	entry.Path = at.name()
	realPath, err := os.Readlink(sys.PathOf(fd))
	return &fileproto.Info{
		Entry: entry, RealPath: realPath, UID: int64(st.Uid), GID: int64(st.Gid), Links: int64(st.Nlink), Details: newDetailer().of(at.path, fd, &st),
	}, err
}

func (s *server) list() (wire.Message, error) {
	info, err := s.at.describe(0)
	if err != nil {
		return nil, err
	}
	if info.Kind != fstree.Dir {
		page := &fileproto.Page{Page: browse.Page{Entries: []fstree.Entry{info.Entry}}}
		if s.Detailed {
			page.Details = []fileproto.Details{info.Details}
		}
		return page, nil
	}
	root, err := fstree.OpenRoot(s.at.path)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	if s.Detailed {
		s.Listing.Limit = min(cmp.Or(s.Listing.Limit, browse.MaxPage), fileproto.MaxDetailed)
	}
	listed, err := browse.List(context.Background(), browse.Place{Root: root, Shown: s.at.shown}, s.Listing)
	if err != nil {
		return nil, err
	}
	page, details := &fileproto.Page{Page: *listed}, newDetailer()
	for i := 0; s.Detailed && i < len(page.Entries); i++ {
		page.Details = append(page.Details, details.at(browse.Join(s.at.path, strings.TrimPrefix(page.Entries[i].Path[len(s.at.shown):], "/"))))
	}
	return page, nil
}

func (s *server) grep() (wire.Message, error) {
	file, _, err := openRegular(s.at.path, unix.O_RDONLY)
	if errors.Is(err, unix.EISDIR) {
		return s.grepDirectory()
	}
	if err != nil {
		return nil, err
	}
	defer file.Close()
	found, err := browse.GrepFile(context.Background(), file, s.at.shown, s.Query)
	return (*fileproto.Found)(found), err
}

func (s *server) grepDirectory() (wire.Message, error) {
	info, err := s.at.describe(0)
	if err != nil {
		return nil, err
	}
	root, err := fstree.OpenRoot(s.at.path)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	isTagged := func(dir string) bool { return sys.Access(dir+"/"+fstree.CacheTag, unix.F_OK) == nil }
	inDerived := fstree.IsVCS(info.RealPath) || fstree.InCache(info.RealPath+"/", isTagged)
	found, err := browse.Grep(context.Background(), browse.Place{Root: root, Shown: s.at.shown, InDerived: inDerived}, s.Query)
	return (*fileproto.Found)(found), err
}

func (s *server) download() (wire.Message, error) {
	file, _, err := openRegular(s.at.path, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	content, err := browse.Content(file)
	if err != nil {
		return nil, err
	}
	return done, tarcopy.CopyWhole(s.output(), content, make([]byte, fileproto.DataChunk))
}

func (s *server) pack() (wire.Message, error) {
	_, top := split(s.at.path)
	if top == ".." {
		top = "."
	}
	err := tarcopy.Pack(s.output(), s.at.path, cmp.Or(top, "."))
	return done, err
}
