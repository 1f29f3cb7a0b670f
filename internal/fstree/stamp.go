package fstree

import (
	"time"

	"golang.org/x/sys/unix"
)

// A Stamp changes whenever its file does. Unlike the modification time, the
// change time cannot be set back.
type Stamp struct {
	Dev, Ino uint64
	CTime    int64 // nanoseconds since 1970
}

func stampOf(st *unix.Stat_t) Stamp { return Stamp{st.Dev, st.Ino, st.Ctim.Nano()} }

func (s Stamp) inode() Stamp { return Stamp{Dev: s.Dev, Ino: s.Ino} }

// Now reads the coarse clock that the kernel stamps files with, which lags behind time.Now.
func Now() time.Time {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now) // It fails only for a clock that does not exist.
	return time.Unix(now.Unix())
}

// Settled reports whether every edit after at, a reading of Now, would change the stamp. That is not so if the file was
// last changed in the same tick of the file system's clock.
func (s Stamp) Settled(at time.Time) bool {
	if s.CTime%int64(time.Second) == 0 { // The file system counts in seconds, or in pairs of them.
		at = at.Add(-2 * time.Second)
	}
	return s.CTime != 0 && s.CTime < at.UnixNano()
}

// A Baseline is the earlier state of a directory, with which the directory is compared later.
type Baseline struct {
	// Entries have the stamps that they had in the directory, or their hashes, or both.
	Entries []Entry
	// At is a reading of Now from before anyone could edit the entries.
	At time.Time
}

// stampsEveryEdit reports whether every write changes a file's stamp. On tmpfs, a write through a mapping does not.
func (r *Root) stampsEveryEdit() bool { return r.fileSystem() != unix.TMPFS_MAGIC }

// SameIn returns the test of whether a file in root is unchanged since the baseline. A file counts as edited if it has
// a new stamp and the baseline has no hash for it, or if it cannot be read.
func (b *Baseline) SameIn(root *Root) SameContent {
	stamped := root.stampsEveryEdit()
	read := map[Stamp]Hash{} // A file may have any number of names.
	return func(was, is *Entry) bool {
		if stamped && was.Stamp == is.Stamp && was.Stamp.Settled(b.At) {
			return true
		}
		if was.Hash == (Hash{}) {
			return false
		}
		hash, known := read[is.Stamp]
		if !known {
			hash, _ = root.HashFile(is.Path) // The hash is zero after an error.
			read[is.Stamp] = hash
		}
		return hash == was.Hash
	}
}
