package fileserver

import (
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/fileproto"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// userPrefix begins the extended attributes that a file's owner may set.
const userPrefix = "user."

// A detailer describes files, and looks each user and group up once.
type detailer struct{ users, groups map[uint32]string }

func newDetailer() detailer { return detailer{map[uint32]string{}, map[uint32]string{}} }

// of describes the file at a path, which fd has open with O_PATH.
func (d detailer) of(path string, fd int, st *unix.Stat_t) fileproto.Details {
	details := fileproto.Details{
		AbsolutePath: absolute(path), Size: st.Size,
		Owner: nameOf(d.users, st.Uid, user.LookupId, func(u *user.User) string { return u.Username }),
		Group: nameOf(d.groups, st.Gid, user.LookupGroupId, func(g *user.Group) string { return g.Name }),
	}
	if fstree.KindOf(st) != fstree.Symlink {
		details.Attributes = attributesOf(sys.PathOf(fd))
	} else if end, err := (place{path: path}).describe(0); err == nil {
		details.LeadsTo = end.Entry
		details.LeadsTo.Path = end.RealPath
	}
	return details
}

// at is like of, for a path that is not open. A file that has just gone has only its path.
func (d detailer) at(path string) fileproto.Details {
	var st unix.Stat_t
	fd, err := sys.Open(path, unix.O_NOFOLLOW|unix.O_PATH|unix.O_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(fd)
		err = sys.Fstat(fd, &st)
	}
	if err != nil {
		return fileproto.Details{AbsolutePath: absolute(path)}
	}
	return d.of(path, fd, &st)
}

// absolute returns a path from the root. It resolves only the symlinks before a "..", which does not undo those.
func absolute(path string) string {
	if end := strings.LastIndex("/"+path+"/", "/../") + len(".."); end >= len("..") {
		if dir, err := filepath.EvalSymlinks(path[:end]); err == nil {
			path = dir + path[end:]
		}
	}
	path, _ = filepath.Abs(path) // Only a working directory that has been removed has no path.
	return path
}

func nameOf[T any](known map[uint32]string, id uint32, lookUp func(string) (T, error), name func(T) string) string {
	if known[id] == "" {
		known[id] = strconv.FormatUint(uint64(id), 10)
		if found, err := lookUp(known[id]); err == nil && len(name(found)) <= fileproto.MaxName {
			known[id] = name(found)
		}
	}
	return known[id]
}

// attributeNames returns the names that begin with userPrefix. A file that cannot be read has none.
func attributeNames(path string) []string {
	const mostInLinux = 64 << 10
	if size, _ := sys.Listxattr(path, nil); size <= 0 {
		return nil
	}
	list := make([]byte, mostInLinux)
	size, _ := sys.Listxattr(path, list)
	return slices.DeleteFunc(strings.Split(string(list[:max(size, 0)]), "\x00"), func(name string) bool { return !strings.HasPrefix(name, userPrefix) })
}

func attributesOf(path string) (all fileproto.AttributeList) {
	for _, name := range attributeNames(path) {
		value := make([]byte, fileproto.MaxAttributeBytes)
		size, err := sys.Getxattr(path, name, value)
		if err != nil {
			continue
		}
		all = append(all, fileproto.Attribute{Name: name[len(userPrefix):], Value: string(value[:size])})
		if !all.Possible() {
			all = all[:len(all)-1]
		}
	}
	return all
}

// setAttributes gives a file the call's attributes, if it names any, in place of its own.
func (s *server) setAttributes(fd int) error {
	if !s.HasAttributes {
		return nil
	}
	for _, name := range attributeNames(sys.PathOf(fd)) {
		if err := sys.Removexattr(sys.PathOf(fd), name); err != nil {
			return err
		}
	}
	for _, a := range s.Attributes {
		if err := sys.Fsetxattr(fd, userPrefix+a.Name, []byte(a.Value), 0); err != nil {
			return err
		}
	}
	return nil
}
