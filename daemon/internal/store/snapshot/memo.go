package snapshot

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

// A withheldMemo is the path of a file that lists what has been withheld of a directory which jobs have written to.
// Each path there ends in a NUL.
type withheldMemo string

func (m withheldMemo) load() (map[string]bool, error) {
	text, err := os.ReadFile(string(m))
	paths := map[string]bool{}
	for path := range strings.FieldsFuncSeq(string(text), func(r rune) bool { return r == 0 }) {
		paths[path] = true
	}
	if errors.Is(err, fs.ErrNotExist) {
		return paths, nil
	}
	return paths, err
}

// add stores the known paths and those of the entries, if any of these is new.
func (m withheldMemo) add(known map[string]bool, withheld []fstree.Entry) error {
	all := maps.Clone(known)
	for i := range withheld {
		all[withheld[i].Path] = true
	}
	if len(all) == len(known) {
		return nil
	}
	return atomicfs.Write(string(m), []byte(strings.Join(slices.Sorted(maps.Keys(all)), "\x00")+"\x00"), atomicfs.Synced)
}
