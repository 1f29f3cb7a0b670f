package apply

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// A plan works out the steps that bring changes into a tree. Planning writes nothing to the tree.
type plan struct {
	tree
	read source
	// previous holds the node that an earlier apply of the same changes left at each path.
	previous map[string]node
	// uncopied holds the user's files that the sandbox never got, but where its baseline now has a file of its own.
	uncopied map[string]bool

	steps  map[string]*step
	merged map[string]string // the results of merges, by hash
	// conflicts say how both sides of each conflict are kept. The steps already do so.
	conflicts []conflict
	sides     map[string]string // the new name beside each obstacle
	claimed   map[string]bool   // the paths that the changes name
}

// listChanges checks a set's paths, and returns one change for each, in the order of fstree.Compare.
func listChanges(lists ...[]rpc.FileChange) ([]rpc.FileChange, error) {
	all := slices.Concat(lists...)
	slices.SortStableFunc(all, func(a, b rpc.FileChange) int { return fstree.Compare(a.ExactPath(), b.ExactPath()) })
	var joined []rpc.FileChange
	for _, c := range all {
		path := c.ExactPath()
		if !fstree.ValidPath(path) || fstree.IsVCS(path) {
			return nil, fmt.Errorf("%q is outside the directory, or is version control data", path)
		}
		if len(joined) == 0 || joined[len(joined)-1].ExactPath() != path {
			joined = append(joined, c)
			continue
		}
		last := &joined[len(joined)-1] // A file and a directory trade places.
		last.Before, last.After = cmp.Or(last.Before, c.Before), cmp.Or(last.After, c.After)
	}
	return joined, nil
}

// make returns the steps for the changes, in the order of fstree.Compare.
func (p *plan) make(changes []rpc.FileChange) ([]step, error) {
	p.steps, p.merged, p.sides, p.claimed = map[string]*step{}, map[string]string{}, map[string]string{}, map[string]bool{}
	for _, c := range slices.Backward(changes) { // Removals come first, to make room.
		p.claimed[c.ExactPath()] = true
		if c.After == nil {
			if err := p.consider(&c, p.planRemoval); err != nil {
				return nil, err
			}
		}
	}
	for _, c := range changes {
		if c.After != nil {
			if err := p.consider(&c, p.planWrite); err != nil {
				return nil, err
			}
		}
	}
	if err := p.addParents(); err != nil {
		return nil, err
	}
	if err := p.addHardLinks(); err != nil {
		return nil, err
	}
	return p.ordered()
}

func (p *plan) consider(c *rpc.FileChange, decide func(c *rpc.FileChange, now node) error) error {
	now, err := p.lookup(c.ExactPath())
	if left, found := p.previous[c.ExactPath()]; err == nil && (!found || !now.is(left)) {
		err = decide(c, now)
	}
	if err != nil {
		return fmt.Errorf("%q: %w", c.Path, errnoOf(err))
	}
	return nil
}

func (p *plan) add(path string, from, to node) {
	if !from.same(to) {
		p.steps[path] = &step{Path: path, From: from, To: to}
	}
}

func (p *plan) planRemoval(c *rpc.FileChange, now node) error {
	path, before := c.ExactPath(), nodeOf(c.Before)
	switch {
	case !now.exists(), now.isDir() != before.isDir():
	case now.isDir():
		names, err := p.names(path)
		if err != nil {
			return err
		}
		mount, err := p.mountOf(path + "/.")
		if mount != path && !slices.ContainsFunc(names, func(name string) bool { return !p.removes(path + "/" + name) }) {
			p.add(path, now, node{})
		}
		return err
	case now.sameContent(before) && (now.Mode^before.Mode)&0o100 == 0:
		p.add(path, now, node{})
	default:
		p.conflicts = append(p.conflicts, conflict{c, now, "changed here, and deleted in the sandbox", "yours stays", nil})
	}
	return nil
}

func (p *plan) removes(path string) bool {
	s := p.steps[path]
	return s != nil && !s.To.exists()
}

func (p *plan) planWrite(c *rpc.FileChange, now node) error {
	path, before, after := c.ExactPath(), nodeOf(c.Before), nodeOf(c.After)
	onlyMode := before.sameContent(after)
	switch {
	case now.sameContent(after), onlyMode && now.Kind == after.Kind:
		if !now.isLink() {
			to := now
			to.Mode = changedMode(now.Mode, c)
			p.add(path, now, to)
		}
		return nil
	case onlyMode: // The user has removed the path.
		return nil
	case now.isFile() && after.isFile() && now.sameContent(before):
		p.add(path, now, rewritten(now, c, after.SHA256))
		return nil
	case now.isFile() && after.isFile():
		return p.merge(c, now)
	}
	obstacle, why, err := p.obstacleAbove(path)
	if err != nil {
		return err
	}
	if obstacle != "" {
		return p.writeBeside(c, now, obstacle, why)
	}
	isFree := now.sameContent(before) || !now.exists() && (before.isDir() || after.isDir())
	if now.isDir() && (before.isDir() || !before.exists()) {
		if isFree, err = p.vacate(path); err != nil {
			return err
		}
	}
	switch {
	case isFree:
		p.add(path, now, newNode(c.After))
		return nil
	case now.isFile() && !before.exists():
		return p.writeBeside(c, now, path, notCopied)
	case now.exists():
		return p.writeBeside(c, now, path, "changed here")
	}
	return p.writeBeside(c, now, path, "deleted here, and changed in the sandbox")
}

// rewritten returns the node now with new content. Like any write, that clears the setuid and setgid bits.
func rewritten(now node, c *rpc.FileChange, sha256 string) node {
	to := now
	to.SHA256, to.Mode = sha256, changedMode(now.Mode, c)
	if sha256 != now.SHA256 {
		to.Mode &= permissions
	}
	return to
}

// planned returns the node that will be at path after the steps planned so far.
func (p *plan) planned(path string) (node, error) {
	if s := p.steps[path]; s != nil {
		return s.To, nil
	}
	return p.lookup(path)
}

// obstacleAbove returns the ancestor of path that will exist but not be a directory, or "".
func (p *plan) obstacleAbove(path string) (obstacle, why string, _ error) {
	for dir := range fstree.Parents(path) {
		n, err := p.planned(dir)
		switch {
		case err != nil, n.isDir():
			return "", "", err
		case n.isLink():
			return dir, "behind a symlink", nil
		case n.exists():
			return dir, "beneath a file", nil
		}
	}
	return "", "", nil
}

// vacate plans to remove the empty directories in dir, and reports whether nothing else will be left there.
func (p *plan) vacate(dir string) (bool, error) {
	var empty []step
	for queue := []string{dir}; len(queue) > 0; queue = queue[1:] {
		names, err := p.names(queue[0])
		if err != nil {
			return false, err
		}
		for _, name := range names {
			path := queue[0] + "/" + name
			n, err := p.planned(path)
			switch {
			case err != nil, n.exists() && !n.isDir():
				return false, err
			case n.isDir():
				queue, empty = append(queue, path), append(empty, step{Path: path, From: n})
			}
		}
	}
	for _, s := range empty {
		p.add(s.Path, s.From, s.To)
	}
	return true, nil
}

// addParents adds steps for missing parents of written paths, and for read-only directories with a change inside.
func (p *plan) addParents() error {
	seen := map[string]bool{}
	for _, s := range slices.Collect(maps.Values(p.steps)) {
		if s.inPlace() {
			continue
		}
		for dir := range fstree.Parents(s.Path) {
			// A record of the store's format 1 does not say that a directory takes a deleted file's place.
			isMissing := s.To.exists() && p.removes(dir)
			if !isMissing && (seen[dir] || p.steps[dir] != nil) {
				break
			}
			seen[dir] = true
			now, err := p.lookup(dir)
			if err != nil {
				return err
			}
			if isMissing || !now.exists() {
				p.add(dir, now, newNode(&rpc.FileState{Kind: rpc.KindDirectory}))
				continue
			}
			if now.Mode&0o200 == 0 && now.Owner.UID == os.Geteuid() {
				p.steps[dir] = &step{Path: dir, From: now, To: now}
			}
			break
		}
	}
	return nil
}

// addHardLinks adds steps for the other names of each hard-linked file that changes, so that an undo can link to them.
func (p *plan) addHardLinks() error {
	linked := map[inode]node{}
	for _, s := range p.steps {
		if s.From.Inode != (inode{}) {
			linked[s.From.Inode] = s.From
		}
	}
	if len(linked) == 0 {
		return nil
	}
	return p.walk("", func(found *fstree.Node) bool {
		n, isLinked := linked[inode{found.Stamp.Dev, found.Stamp.Ino}]
		if isLinked && p.steps[found.Path] == nil {
			p.steps[found.Path] = &step{Path: found.Path, From: n, To: n}
		}
		return !fstree.IsVCS(found.Name())
	})
}

func (p *plan) ordered() ([]step, error) {
	steps, mounts := make([]step, 0, len(p.steps)), map[string]string{}
	for _, s := range inPathOrder(p.steps) {
		dir, _ := fstree.Split(s.Path)
		if _, known := mounts[dir]; !known && s.changes() {
			mount, err := p.mountOf(s.Path)
			if err != nil {
				return nil, err
			}
			mounts[dir] = mount
		}
		s.Mount = mounts[dir]
		steps = append(steps, *s)
	}
	return steps, nil
}

// saveContents adds to c the contents that the steps need, in either direction.
func (p *plan) saveContents(c contents, steps []step) error {
	for _, s := range steps {
		if s.inPlace() {
			continue
		}
		if s.From.SHA256 != "" {
			err := c.add(s.From.SHA256, p.at(s.Path))
			if errors.Is(err, errDamaged) {
				err = errors.New("it changed here while it was read")
			}
			if err != nil {
				return fmt.Errorf("%q: %w", s.Path, err)
			}
		}
		read := p.read
		if text, isMerged := p.merged[s.To.SHA256]; isMerged {
			read = reading(strings.NewReader(text))
		}
		if s.To.SHA256 != "" {
			if err := c.add(s.To.SHA256, read); err != nil {
				return fmt.Errorf("%q: %w", s.Path, err)
			}
		}
	}
	return nil
}
