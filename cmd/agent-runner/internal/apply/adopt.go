package apply

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os"

	"github.com/agent-runner/agent-runner/internal/autorun"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// Adopt records as an apply what a job has done in a directory itself, so that Undo can reverse it.
// before is from before the job. Adopt returns why some of the changes cannot be reversed, or "".
func Adopt(ctx context.Context, c *rpc.Client, id rpc.JobID, runner Runner, before Owners) (incomplete string, _ error) {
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
	if incomplete = set.Incomplete; incomplete == "" && len(others) > 0 {
		incomplete = "the new files of other users stay: " + summary(others)
	}
	if err != nil || len(j.Steps) == 0 {
		return incomplete, err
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
	return incomplete, s.history.prune()
}

// stepsTaken returns the steps that would have made changes which the directory has already.
// others are the new paths that belong to another user, which no job has made.
func (s *session) stepsTaken(changes []rpc.FileChange, before Owners) (steps []step, others []Note, err error) {
	p := &plan{tree: s.tree, steps: map[string]*step{}}
	for _, c := range changes {
		if autorun.Covers(c.ExactPath(), false) { // The job had it read-only, so the change is the user's.
			continue
		}
		now, err := s.lookup(c.ExactPath())
		if err != nil {
			return nil, nil, err
		}
		from, to := nodeOf(c.Before), nodeOf(c.After)
		if !from.exists() && now.exists() && now.Owner.UID != os.Geteuid() {
			others = append(others, Note{c.Path, fmt.Sprint("uid ", now.Owner.UID)})
			continue
		}
		if now.sameContent(to) {
			to, from.Owner = now, now.Owner
			to.Inode = inode{}
		}
		if was := before[c.ExactPath()]; was != nil && from.exists() {
			from.Owner = &was.owner
			from.Mode |= was.special
		}
		p.add(c.ExactPath(), from, to)
	}
	steps, err = p.ordered()
	return steps, others, err
}
