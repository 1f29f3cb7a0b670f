package fstree

import (
	"errors"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// SideSuffix ends the name of a sandbox's version of a file, where that cannot have the file's own name.
const SideSuffix = ".from-sandbox"

// MoveToFreeName renames a path to one beneath a root on the same file system, and makes the directories above that.
// The new name is wanted with a suffix, and with a number too if that is taken. MoveToFreeName returns the new path.
func (r *Root) MoveToFreeName(path string, to *Root, wanted, suffix string) (moved string, _ error) {
	const maxName = 240 // It leaves room for the number.
	dir, stem := Split(wanted)
	stem = stem[:min(len(stem), maxName-len(suffix))] + suffix
	err := r.AsOwner(func(from *Root) error {
		return to.AsOwner(func(to *Root) error {
			source, target := placer{root: from, fd: -1}, placer{root: to, room: Unbounded, fd: -1}
			defer source.leave()
			defer target.leave()
			return source.at(path, false, func(fromDir int, name string) error {
				for n, free := 2, stem; ; n, free = n+1, stem+"-"+strconv.Itoa(n) {
					moved = Join(dir, free)
					err := target.at(moved, true, func(toDir int, _ string) error {
						return sys.Renameat2(fromDir, name, toDir, free, unix.RENAME_NOREPLACE)
					})
					if !errors.Is(err, unix.EEXIST) {
						return err
					}
				}
			})
		})
	})
	return moved, failed("rename", path, err)
}
