package layout

import (
	"encoding/binary"
	"hash/fnv"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// SystemDirs hold the host's programs and libraries. The last is where the links in openSUSE's /etc/ssl lead. Some may not exist.
var SystemDirs = []string{"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/var/lib/ca-certificates"}

// SystemPath ends the PATH of a job on the host's programs.
const SystemPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// A HostStamp changes when a directory that a jail binds from the host is replaced. A jail that was built before keeps the old one.
type HostStamp uint64

// StampHost looks at the toolchains, and at the directories that hold the SystemDirs.
func StampHost(toolchains []string) HostStamp {
	hash := fnv.New64a()
	for _, dir := range slices.Concat([]string{"/", "/usr"}, toolchains) {
		var st unix.Stat_t
		_ = sys.Stat(dir, &st) // one that is absent has zeros
		_ = binary.Write(hash, binary.LittleEndian, []uint64{st.Dev, st.Ino, uint64(st.Ctim.Nano())})
	}
	return HostStamp(hash.Sum64())
}
