package apply

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"sync"

	"github.com/agent-runner/agent-runner/internal/autorun"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/rpc"
)

// Adopt records as an apply what a job has done in a directory itself, so that Undo can reverse it.
// The Inventory must have been taken before the job. Adopt returns why some of the changes cannot be reversed, or "".
// Its error is ErrNothingToUndo if none of the changes is the job's.
func Adopt(ctx context.Context, c *rpc.Client, id rpc.JobID, runner Runner, before Inventory) (incomplete string, _ error) {
	set, err := c.Changes(ctx, id)
	if err != nil {
		return "", err
	}
	s, err := openSession(ctx, set.Source)
	if err != nil {
		return "", err
	}
	defer s.close()
	if _, err := s.interrupted(Origin{}); err != nil {
		return "", err
	}
	changes, _, err := s.readSet(set, true)
	if err != nil {
		return "", err
	}
	j := &journal{Dir: s.dir, Origin: Origin{Runner: runner, Job: id}, Digest: digestOf(changes), Staging: fstree.StagingPrefix + rand.Text()[:8]}
	j.Snapshot, j.Result = j.Digest, Result{Dir: s.dir, Origin: j.Origin, Live: true}
	j.RunIn, _ = realPath("") // RunIn stays empty if the current directory has been deleted.
	var others []Note
	j.Steps, others, err = s.stepsTaken(changes, before)
	switch {
	case err != nil:
		return "", err
	case len(j.Steps) == 0 && set.Incomplete != "":
		return "", errors.New(set.Incomplete)
	case len(j.Steps) == 0:
		return "", ErrNothingToUndo
	case len(others) > 0:
		incomplete = "the new files of other users stay: " + summary(others)
	}
	if err := s.history.prune(); err != nil {
		return "", err
	}
	read := func(w io.Writer, sha256 string) error { return c.ReadChange(ctx, w, id, sha256) }
	for _, step := range j.Steps {
		if step.From.SHA256 != "" && !step.inPlace() {
			if err := s.history.contents().add(step.From.SHA256, read); err != nil {
				return "", fmt.Errorf("%q: %w", step.Path, err)
			}
		}
	}
	if err := save(s.history, applied, j); err != nil {
		return "", err
	}
	s.history.expireOthers()
	return cmp.Or(set.Incomplete, incomplete), s.history.prune()
}

// stepsTaken returns the steps that would have made changes which the directory has already.
// others are the paths at which another user has made a file.
func (s *session) stepsTaken(changes []rpc.FileChange, before Inventory) (steps []step, others []Note, err error) {
	p := &plan{tree: s.tree, steps: map[string]*step{}}
	makersUID := sync.OnceValue(s.uidOfNewFiles)
	for _, c := range changes {
		path := c.ExactPath()
		if autorun.Covers(path, false) { // The job had it read-only, so the change is the user's.
			continue
		}
		now, err := s.lookup(path)
		if err != nil {
			return nil, nil, err
		}
		from, to := nodeOf(c.Before), nodeOf(c.After)
		isOthers := now.exists() && now.Owner.UID != os.Geteuid()
		if !from.exists() && isOthers && !before.hadFile(s.dir+"/"+path) && now.Owner.UID != makersUID() {
			others = append(others, Note{c.Path, fmt.Sprint("uid ", now.Owner.UID)})
			continue
		}
		if now.sameContent(to) {
			to, from.Owner = now, now.Owner
			to.Inode = inode{}
		}
		p.add(path, before.completed(path, from), to)
	}
	if err := p.addRemadeParents(before); err != nil {
		return nil, nil, err
	}
	steps, err = p.ordered()
	return steps, others, err
}

// uidOfNewFiles returns the owner of what the user makes in the directory. On CIFS or FAT that need not be the user.
func (s *session) uidOfNewFiles() int {
	probe := fstree.StagingPrefix + rand.Text()[:8]
	if s.inParent(probe, func(parent int, name string) error { return sys.Mkdirat(parent, name, 0o700) }) != nil {
		return os.Geteuid()
	}
	defer s.Remove(probe, nil) //nolint:errcheck // Jobs pass over an empty directory of that name, and so does git.
	if made, _ := s.lookup(probe); made.exists() {
		return made.Owner.UID
	}
	return os.Geteuid()
}

// addRemadeParents adds a step for each directory above a change whose group or ACL is not what it was, as after `rm -r dir; mkdir dir`.
// An undo would otherwise put the old files where more users can reach them.
func (p *plan) addRemadeParents(before Inventory) error {
	seen := map[string]bool{}
	for _, path := range slices.Collect(maps.Keys(p.steps)) {
		for dir := range fstree.Parents(path) {
			if seen[dir] || p.steps[dir] != nil {
				continue
			}
			seen[dir] = true
			now, err := p.lookup(dir)
			if err != nil {
				return err
			}
			if was := before.completed(dir, now); now.isDir() && !sameRights(was.Owner, now.Owner) {
				p.steps[dir] = &step{Path: dir, From: was, To: now}
			}
		}
	}
	return nil
}
