package sources

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/mount"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// isReadOnlyOnHost reports whether the mount of an open file is read-only for others than this process. The helper's
// unit has everything read-only, so there it goes by the mounts of the host's first process.
func isReadOnlyOnHost(fd int, path string) bool {
	var own, root unix.Statfs_t
	if sys.Fstatfs(fd, &own) == nil && own.Flags&unix.ST_RDONLY == 0 {
		return false
	}
	if sys.Statfs("/", &root) != nil || root.Flags&unix.ST_RDONLY == 0 {
		return true
	}
	text, _ := os.ReadFile("/proc/1/mountinfo") // Without it, nothing is known to be writable.
	readOnly, deepest := true, ""
	for _, m := range mount.ParseTable(string(text)) { // A later mount at the same place hides the earlier.
		if layout.Within(path, m.Point) && len(m.Point) >= len(deepest) {
			readOnly, deepest = m.ReadOnly, m.Point
		}
	}
	return readOnly
}
