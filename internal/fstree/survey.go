package fstree

import (
	"errors"
	"io/fs"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"
)

// maxSurveyors bounds the threads that list one tree.
const maxSurveyors = 8

// A finding is an entry, what a Filter made of it, and the findings in it.
type finding struct {
	Entry
	verdict verdict
	inside  []finding
}

// A survey lists a tree's folders in any order, several at a time.
type survey struct {
	root   *Root
	filter Filter
	top    finding

	mu      sync.Mutex
	changed sync.Cond
	workers sync.WaitGroup
	spare   int        // workers that may still be started
	waiting []*finding // folders yet to be judged, which hold no descriptor meanwhile
	busy    int
	taken   int
	err     error
}

func (f *Root) survey(filter Filter) (*survey, error) {
	if _, err := statAt(f.fd, StoreMarker, StoreMarker); err == nil && !filter.Verbatim {
		return nil, errors.New("the folder is a store of runs, as it has " + StoreMarker)
	}
	var fs unix.Statfs_t
	if unix.Fstatfs(f.fd, &fs) == nil && (fs.Type == unix.PROC_SUPER_MAGIC || fs.Type == unix.SYSFS_MAGIC) {
		return nil, errors.New("the folder is part of the kernel's /proc or /sys")
	}
	s := &survey{root: f, filter: filter, top: finding{Entry: Entry{Kind: Dir}}, spare: min(runtime.GOMAXPROCS(0), maxSurveyors) - 1}
	s.changed.L, s.waiting = &s.mu, []*finding{&s.top}
	s.work()
	s.workers.Wait()
	if s.err != nil {
		return nil, s.err
	}
	if s.taken = s.top.settle(); s.taken > MaxEntries {
		return nil, ErrTooMany
	}
	return s, nil
}

// work lists waiting folders until all are done, or one has failed.
func (s *survey) work() {
	var reader nameReader
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.err == nil && len(s.waiting)+s.busy > 0 {
		if len(s.waiting) == 0 {
			s.changed.Wait()
			continue
		}
		dir := s.waiting[len(s.waiting)-1]
		s.waiting, s.busy = s.waiting[:len(s.waiting)-1], s.busy+1
		if len(s.waiting) > 0 && s.spare > 0 {
			s.spare--
			s.workers.Go(s.work)
		}
		s.mu.Unlock()
		err := s.explore(dir, &reader)
		s.mu.Lock()
		s.busy--
		s.record(dir, err)
		s.changed.Broadcast()
	}
}

// record takes note of a folder that has been explored.
func (s *survey) record(dir *finding, err error) {
	if dir.verdict == take {
		s.taken++
	}
	for i := range dir.inside {
		if found := &dir.inside[i]; found.Kind == Dir {
			s.waiting = append(s.waiting, found)
		} else if found.verdict == take {
			s.taken++
		}
	}
	if s.taken > MaxEntries {
		err = ErrTooMany
	}
	if s.err == nil {
		s.err = err
	}
}

// explore judges a folder and, if that lets it in, all but the folders inside it.
func (s *survey) explore(dir *finding, reader *nameReader) error {
	_, name := Split(dir.Path)
	n := Node{Entry: dir.Entry, name: name, from: *s.root, via: dir.Path, reader: reader}
	defer n.close()
	if dir != &s.top {
		if dir.verdict = s.filter.judge(&n); dir.verdict != take && dir.verdict != passThrough {
			return nil
		}
	}
	if err := n.list(); err != nil {
		return unlessVanished(err)
	}
	if len(s.filter.Include) == 0 { // otherwise most may be skipped
		dir.inside = make([]finding, 0, min(len(n.paths), MaxEntries))
	}
	taken := 0
	for _, path := range n.paths {
		child, err := n.child(path)
		if err != nil {
			if err = unlessVanished(err); err != nil {
				return err
			}
			continue
		}
		if child.Kind == Dir {
			dir.inside = append(dir.inside, finding{Entry: child.Entry})
		} else if verdict := s.filter.judge(&child); verdict != skip {
			dir.inside = append(dir.inside, finding{Entry: child.Entry, verdict: verdict})
			if verdict == take {
				taken++
			}
		}
		if taken > MaxEntries {
			return ErrTooMany
		}
	}
	return nil
}

func unlessVanished(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// settle takes the folders that were passed through on the way to something
// taken, and returns how many entries are taken beneath dir.
func (dir *finding) settle() (taken int) {
	for i := range dir.inside {
		found := &dir.inside[i]
		beneath := found.settle()
		if beneath > 0 {
			found.verdict = take
		}
		if found.verdict == take {
			taken += 1 + beneath
		}
	}
	return taken
}

// each passes what is taken to use, in the order of Compare, and returns what
// the default rules left out.
func (s *survey) each(use func(*Entry)) (excluded []string) {
	var visit func(dir *finding)
	visit = func(dir *finding) {
		for i := range dir.inside {
			found := &dir.inside[i]
			if found.verdict == take {
				use(&found.Entry)
			} else if found.verdict == excludeByDefault && len(excluded) < MaxExcluded {
				excluded = append(excluded, found.Path)
			}
			visit(found)
		}
	}
	visit(&s.top)
	return excluded
}
