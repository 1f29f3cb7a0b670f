package cli

import (
	"cmp"
	"context"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/internal/apply"
	"github.com/agent-runner/agent-runner/rpc"
)

const incompleteHint = "collect large files with policy.artifact_globs or --artifact, and have the job write others to /tmp"

func noteLeftOut(count int, first []string) {
	if count > len(first) {
		first = append(first, "…")
	}
	if count > 0 {
		note("left out: %d changes in version control data, caches or secret paths: %s", count, strings.Join(first, ", "))
	}
}

func diffCommand(t *target) *cobra.Command {
	return jobCommand(t, "diff [JOB_ID]", "Print a job's changes as a patch for git apply", func(ctx context.Context, c *rpc.Client, id rpc.JobID) error {
		return printDiff(c.Diff(ctx, id))
	})
}

func workspaceDiffCommand(t *target) *cobra.Command {
	return onWorkspace(t, "diff ID", "Print the work that the folder of --from does not have, as a patch", func(c workspaceCall) error {
		return printDiff(c.WorkspaceDiff(c.ctx, c.id))
	})
}

func printDiff(diff *rpc.Diff, err error) error {
	if err != nil {
		return err
	}
	if _, err := io.WriteString(os.Stdout, diff.Patch); err != nil {
		return err
	}
	noteLeftOut(diff.LeftOut, diff.LeftOutPaths)
	if diff.Incomplete != "" {
		return hinted(incompleteHint, "the patch is incomplete: %s", diff.Incomplete)
	}
	return nil
}

func applyCommand(t *target) *cobra.Command {
	var dir string
	cmd := jobCommand(t, "apply JOB_ID", "Write a job's changes into the folder that it was copied from", func(ctx context.Context, c *rpc.Client, id rpc.JobID) error {
		set, err := c.Changes(ctx, id)
		switch {
		case err != nil:
			return err
		case set.Incomplete != "":
			return hinted(incompleteHint+"; `agent-runner diff` prints what was kept", "nothing was applied, as not all changes were kept: %s", set.Incomplete)
		case dir == "" && set.Source == "":
			return hinted("name one with --dir", "job %s was not copied from a folder", id)
		}
		applied, err := apply.Changes(cmp.Or(dir, set.Source), set.Files, func(w io.Writer, sha256 string) error {
			return c.ReadChange(ctx, w, id, sha256)
		})
		if err != nil {
			return err
		}
		noteLeftOut(set.LeftOut, set.LeftOutPaths)
		return printApplied(applied)
	})
	cmd.Long = "Write a job's changes into the folder that it was copied from, with your own rights. If a file\n" +
		"that the job changed has also changed there, nothing is written. Nothing is ever written into\n" +
		"version control data or through a symlink."
	cmd.Flags().StringVarP(&dir, "dir", "C", "", "write into this `folder` instead")
	must(cmd.MarkFlagDirname("dir"))
	return cmd
}

func workspaceApplyCommand(t *target) *cobra.Command {
	var dir string
	var merged bool
	cmd := onWorkspace(t, "apply ID", "Write that work into the folder, as apply does", func(c workspaceCall) error {
		if merged {
			set, err := c.WorkspaceChanges(c.ctx, c.id)
			if err != nil {
				return err
			}
			return c.MarkWorkspaceApplied(c.ctx, rpc.MarkAppliedParams{ID: c.id, Snapshot: set.Snapshot})
		}
		set, applied, err := apply.Workspace(c.ctx, c.Client, c.id, dir)
		if err != nil {
			return err
		}
		noteLeftOut(set.LeftOut, set.LeftOutPaths)
		return printApplied(applied)
	})
	cmd.Flags().BoolVar(&merged, "merged", false, "write nothing: you have merged the work yourself, and the next diff starts from here")
	cmd.Flags().StringVarP(&dir, "dir", "C", "", "write into this `folder` instead")
	must(cmd.MarkFlagDirname("dir"))
	return cmd
}

func printApplied(applied []rpc.Change) error {
	rows := make([][]string, len(applied))
	for i, change := range applied {
		rows[i] = []string{string(change.Kind), change.Path}
	}
	if len(rows) == 0 {
		note("nothing to change")
	}
	return printTable(rows)
}
