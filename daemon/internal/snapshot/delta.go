package snapshot

import "github.com/agent-runner/agent-runner/internal/fstree"

// A Delta turns one tree into another: remove some paths, then write the entries
// that are not kept. The zero value starts from nothing.
type Delta struct {
	// Remove has no path beneath another.
	Remove []string
	// Cost is that of the removing and the writing.
	Cost Cost
	kept []bool
}

// A Cost is the work of making a tree, counted in empty files.
type Cost int64

// bytesPerFile take about as long to write as a file takes to create.
const bytesPerFile = 64 << 10

func costOf(e *fstree.Entry) Cost { return Cost(1 + e.Size/bytesPerFile) }

// Cost is that of writing the whole snapshot.
func (s *Snapshot) Cost() (total Cost) {
	for i := range s.Entries {
		total += costOf(&s.Entries[i])
	}
	return total
}

// Keeps reports whether the new tree's entry of that index is there already. A
// folder that is not kept may be there too, and then needs only its time.
func (d *Delta) Keeps(index int) bool { return index < len(d.kept) && d.kept[index] }

// Since returns the Delta from a tree to the snapshot, or nil if that costs more than limit.
func (s *Snapshot) Since(old []fstree.Entry, limit Cost) *Delta {
	d := &Delta{kept: make([]bool, len(s.Entries))}
	for i := 0; i < len(s.Entries) || len(old) > 0; {
		var now, before *fstree.Entry
		if i < len(s.Entries) {
			now = &s.Entries[i]
		}
		if len(old) > 0 && (now == nil || old[0].Path == now.Path || fstree.Compare(old[0].Path, now.Path) < 0) {
			before, old = &old[0], old[1:]
		}
		switch {
		case before == nil:
			d.write(s, now)
			i++
		case now == nil || before.Path != now.Path || !alike(before, now):
			d.remove(s, before.Path)
		default:
			if d.kept[i] = before.MTime == now.MTime; !d.kept[i] {
				d.Cost++
			}
			i++
		}
		if d.Cost > limit {
			return nil
		}
	}
	return d
}

// alike leaves a folder's time and contents aside.
func alike(a, b *fstree.Entry) bool {
	return a.Kind == b.Kind && (a.Kind == fstree.Dir || a.MTime == b.MTime && a.Exec == b.Exec && a.Hash == b.Hash && a.Target == b.Target)
}

func (d *Delta) write(s *Snapshot, e *fstree.Entry) {
	d.Cost += costOf(e)
	d.touchFolder(s, e.Path)
}

func (d *Delta) remove(s *Snapshot, path string) {
	if d.Cost++; len(d.Remove) == 0 || !fstree.Beneath(path, d.Remove[len(d.Remove)-1]) {
		d.Remove = append(d.Remove, path)
		d.touchFolder(s, path)
	}
}

// touchFolder notes that the time of path's folder will have to be set back.
func (d *Delta) touchFolder(s *Snapshot, path string) {
	dir, _ := fstree.Split(path)
	if i, found := fstree.Find(s.Entries, dir); found {
		d.kept[i] = false
	}
}
