package config

import (
	"cmp"
	"sync"

	"golang.org/x/sys/unix"
)

// Sandboxes bounds what jobs and live sandboxes take of the host. Zero stands for a default from the host's size.
type Sandboxes struct {
	MaxPerCaller int64 `toml:"max_per_caller"`
	MaxMemoryMB  int64 `toml:"max_memory_mb"`
	MaxDiskMB    int64 `toml:"max_disk_mb"`
	// MaxCheckpoints and MaxCheckpointMB are for each caller, and have no default from the host.
	MaxCheckpoints  int64 `toml:"max_checkpoints_per_caller"`
	MaxCheckpointMB int64 `toml:"max_checkpoint_mb_per_caller"`
}

var hostMemoryMB = sync.OnceValue(func() int64 {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // It fails only on a bad address.
	return int64(info.Totalram) * int64(info.Unit) >> 20
})

// PerCaller returns how many live sandboxes a caller may have. By default that is one for each 8 MiB of the host's memory, up to 2,048.
func (s Sandboxes) PerCaller() int64 { return cmp.Or(s.MaxPerCaller, min(hostMemoryMB()/8, 2048)) }

// MemoryMB returns the bound on the memory of all together, by default nine tenths of the host's.
func (s Sandboxes) MemoryMB() int64 { return cmp.Or(s.MaxMemoryMB, hostMemoryMB()*9/10) }

// DiskMB returns the bound on the files of all together, by default nine tenths of the file system that has them.
func (s Sandboxes) DiskMB(hostBytes int64) int64 { return cmp.Or(s.MaxDiskMB, hostBytes>>20*9/10) }
