package mcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/apply"
	"github.com/agent-runner/agent-runner/internal/escape"
	"github.com/agent-runner/agent-runner/rpc"
)

const maxPatch = 40_000

type checkpointInput struct {
	Checkpoint string `json:"checkpoint,omitempty" jsonschema:"a name of letters, digits, - and _"`
}

type checkpointResult struct {
	Checkpoint string `json:"checkpoint"`
	noted
}

func nameOf(c *rpc.Checkpoint, err error) (*checkpointResult, error) {
	return &checkpointResult{Checkpoint: cmp.Or(c, &rpc.Checkpoint{}).Name}, err
}

func (s *session) addCheckpointTools() {
	addInWorkspace(s, "workspace_checkpoint", writes, "Save the workspace and $HOME as they are now, before a step that you may want to undo. It gets a name if you give none.",
		func(c call, in *checkpointInput) (*checkpointResult, error) {
			s.sandbox.copyOut(c)
			return nameOf(s.Client.CreateCheckpoint(c.ctx, rpc.CheckpointParams{ID: c.id, Checkpoint: in.Checkpoint}))
		})
	addInWorkspace(s, "workspace_restore", destroys, "Put the workspace and $HOME back as a checkpoint has them, by default the latest. "+
		"Later changes to them are lost. Processes and /tmp stay as they are.",
		func(c call, in *checkpointInput) (*checkpointResult, error) {
			s.sandbox.copyOut(c) // Otherwise files that are newer than the checkpoint would come out afterwards.
			return nameOf(s.Client.RestoreCheckpoint(c.ctx, rpc.CheckpointParams{ID: c.id, Checkpoint: in.Checkpoint}))
		})
}

type diffInput struct {
	Offset int `json:"offset,omitempty" jsonschema:"the next_offset of the last part"`
}

type diffResult struct {
	Patch      string   `json:"patch"`
	NextOffset int      `json:"next_offset,omitempty" jsonschema:"present if there is more"`
	LeftOut    []string `json:"left_out,omitempty" jsonschema:"changed files that git ignores, that are in caches or that have credentials, which never reach the directory"`
	Moved      []string `json:"moved,omitempty" jsonschema:"deleted files that seem to have been moved to such a path, and so stay in the directory"`
	Incomplete string   `json:"incomplete,omitempty" jsonschema:"why the patch lacks some changes"`
	noted
}

type applyInput struct {
	KeepBoth bool `json:"keep_both,omitempty" jsonschema:"after a conflict, and if the user agrees: apply all, and write both sides of each conflict for the user to resolve"`
}

type applyResult struct {
	Dir       string   `json:"folder"`
	Applied   []string `json:"applied"`
	Merged    []string `json:"merged,omitempty" jsonschema:"applied files that have edits of the user's too, which the workspace lacks"`
	Conflicts []string `json:"conflicts,omitempty" jsonschema:"files that the user has to resolve"`
	Held      []string `json:"held,omitempty" jsonschema:"changes that were not applied, each with the reason; they stay in workspace_diff"`
	LeftOut   []string `json:"left_out,omitempty"`
	Commits   []string `json:"commits,omitempty" jsonschema:"the references in the user's repositories that now have your commits; none of their branches has moved"`
	noted
}

func leftOut(count int, first []string) []string {
	if count > len(first) {
		return append(first, fmt.Sprint("and ", count-len(first), " more"))
	}
	return first
}

func (s *session) addDirTools() {
	description := "The workspace is a copy of the user's directory. Show, as a patch, the work that the directory does not have yet. "
	if s.Live {
		description = "Show, as a patch, what has changed in the user's directory since your first call. "
	}
	addInWorkspace(s, "workspace_diff", reads, description+"Commits, git-ignored files, caches and secret files are not part of it.",
		func(c call, in *diffInput) (*diffResult, error) {
			diff, err := s.diff(c)
			if err != nil {
				return nil, err
			}
			from := min(max(in.Offset, 0), len(diff.Patch))
			result := &diffResult{Patch: diff.Patch[from:], LeftOut: leftOut(diff.LeftOut, diff.LeftOutPaths), Incomplete: diff.Incomplete}
			result.Moved = listed(diff.Moved, func(m rpc.Move) string { return m.Path + " to " + m.To })
			if len(result.Patch) > maxPatch {
				size := escape.WholeLen([]byte(result.Patch[:maxPatch]))
				result.Patch, result.NextOffset = result.Patch[:size], from+size
			}
			return result, nil
		})
	if !s.MayApply || s.Live {
		return
	}
	addInWorkspace(s, "workspace_apply", destroys, "Write what workspace_diff shows into the user's real directory, outside the sandbox. Use it when the work is done. "+
		"Your commits come too, under references of their own. "+
		"The user's own edits are merged with it; if both have changed the same lines, nothing is written. It holds back, and names, what would destroy the user's "+
		"uncommitted work, and what their host would run by itself, such as editors' settings and hooks.", s.apply)
}

func (s *session) diff(c call) (*rpc.Diff, error) {
	if s.Live {
		return s.liveDiff(c.ctx)
	}
	s.sandbox.copyOut(c)
	return apply.WorkspaceDiff(c.ctx, s.Client, c.id)
}

func (s *session) apply(c call, in *applyInput) (*applyResult, error) {
	s.sandbox.copyOut(c)
	// A cancelled call must not leave the user's directory partly written.
	r, err := apply.Workspace(context.WithoutCancel(c.ctx), s.Client, c.id, apply.Options{Dir: s.Workspace.From, Runner: s.Runner, KeepBoth: in.KeepBoth})
	err = explainRefusal(err)
	r = cmp.Or(r, &apply.Result{})
	changed := append([]string{}, listed(r.Changed, describeChange)...)
	entry := rpc.ReportParams{Action: "workspace_apply", Workspace: c.id, Subject: s.Workspace.From, Message: strings.Join(changed, ", ")}
	if err == nil || len(changed) > 0 {
		s.report(c.ctx, entry, nil)
	}
	if rpc.CodeOf(err) == rpc.CodeConflict {
		s.report(c.ctx, entry, err)
	}
	if err != nil && len(changed) > 0 {
		p := explain(err)
		return nil, refusal(p.Code, p.Hint, "an interrupted apply was finished first (%s); of the newer work, %s", entry.Message, p.Message)
	}
	if err != nil {
		return nil, err
	}
	describe := func(n apply.Note) string { return n.Path + ": " + n.Text }
	result := &applyResult{
		Dir: s.Workspace.From, Applied: changed, Merged: listed(r.Merged, func(path string) string { return path }),
		Conflicts: listed(r.Conflicts, describe), Held: listed(slices.Concat(r.Spared, r.Held), describe), LeftOut: leftOut(r.LeftOut, r.LeftOutPaths),
	}
	result.Commits = listed(r.Commits, apply.Note.AsCommit)
	result.note(listed(r.Unreturned, func(n apply.Note) string { return "the commits stay in the workspace alone, in " + describe(n) })...)
	result.note(listed(r.Narrowed, describe)...)
	if r.Resumed {
		result.note("this has finished an apply that was interrupted")
	}
	if len(r.Held) > 0 {
		result.note("tell the user what was held back; only they can apply it, with: " + r.Origin.Command("agent-runner", "--force"))
	}
	return result, nil
}

// explainRefusal gives the errors of an apply the hints that a model can act on.
func explainRefusal(err error) error {
	if _, ok := errors.AsType[*apply.ConflictError](err); ok {
		return refusal(rpc.CodeConflict, "resolve the conflicts in the workspace, or ask the user; with keep_both, the rest is applied and both sides of each conflict are written for them to resolve", "%s", err)
	}
	if e, ok := errors.AsType[*apply.UnfinishedError](err); ok {
		return refusal(rpc.CodeConflict, "tell the user to "+e.Remedy("agent-runner"), "%s", err)
	}
	return err
}
