package mount

import (
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// IsPoint reports whether something is mounted at path, which starts from dir and may be empty. It follows no symlink at the end.
func IsPoint(dir int, path string) bool {
	var st unix.Statx_t
	return sys.Statx(dir, path, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW, 0, &st) == nil && st.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}

// An Entry is a line of /proc/PID/mountinfo.
type Entry struct {
	// Root is the directory of the file system that appears at Point.
	Root, Point string
	ReadOnly    bool
	// Type and Options are the file system's.
	Type    string
	Options []string
}

// ParseTable returns the entries in the text of such a file.
func ParseTable(text string) (entries []Entry) {
	for line := range strings.Lines(text) {
		before, after, _ := strings.Cut(line, " - ")
		if own, super := strings.Fields(before), strings.Fields(after); len(own) >= 6 && len(super) >= 3 {
			entries = append(entries, Entry{unescape(own[3]), unescape(own[4]), strings.HasPrefix(own[5], "ro"), super[0], strings.Split(super[2], ",")})
		}
	}
	return entries
}

// unescape undoes mountinfo's octal escapes.
func unescape(field string) string {
	if plain, err := strconv.Unquote(`"` + field + `"`); err == nil {
		return plain
	}
	return field
}
