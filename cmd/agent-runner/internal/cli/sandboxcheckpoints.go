package cli

import (
	"cmp"
	"context"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/rpc"
)

// addMemoryFlag returns a function that gives the parameter memory for the flag.
func addMemoryFlag(cmd *cobra.Command) (memory func() *bool) {
	without := cmd.Flags().Bool("no-memory", false, "leave a microVM's memory out, and take only its files")
	return func() *bool {
		if *without {
			return new(false)
		}
		return nil
	}
}

var errEmptyCheckpoint = hinted("give its id or its name", "the checkpoint is an empty string")

func checkpointSandboxCommand(t *target) *cobra.Command {
	var memory func() *bool
	cmd := withJSON(onSandbox(t, "checkpoint ID [NAME]", "Save a sandbox as it is now, and print the checkpoint's id", func(c sandboxCall) error {
		taken, err := c.CheckpointSandbox(c.ctx, rpc.SandboxCheckpointParams{ID: c.id, Name: c.arg(0), Memory: memory()})
		if err == nil && !taken.Memory && memory() == nil && !wantsJSON(c.cmd) {
			note("the checkpoint has the files, and no processes")
		}
		return show(c.cmd, taken, err, func(taken *rpc.SandboxCheckpoint) [][]string { return [][]string{{string(taken.Checkpoint)}} })
	}))
	cmd.Example = "  agent-runner sandbox checkpoint dev installed\n  agent-runner sandbox restore dev installed\n  agent-runner sandbox create --checkpoint installed"
	memory = addMemoryFlag(cmd)
	return cmd
}

func listCheckpointsCommand(t *target) *cobra.Command {
	return withJSON(onSandbox(t, "checkpoints [ID]", "List your checkpoints, or those of one sandbox", func(c sandboxCall) error {
		var last rpc.SandboxCheckpointList
		all, _, err := collect(c.ctx, everything, func(ctx context.Context, page rpc.PageParams) (*rpc.SandboxCheckpointList, error) {
			return c.ListSandboxCheckpoints(ctx, rpc.SandboxCheckpointsParams{ID: c.id, PageParams: page})
		}, func(l *rpc.SandboxCheckpointList) ([]rpc.SandboxCheckpoint, string) {
			last = *l
			return l.Checkpoints, l.NextCursor
		})
		last.Checkpoints = all
		if err := show(c.cmd, &last, err, describeCheckpoints); err != nil || len(all) == 0 || wantsJSON(c.cmd) {
			return err
		}
		note("all of yours together take %s, of the %s that they may", mebibytes(last.UsedBytes), mebibytes(last.QuotaBytes))
		return nil
	}))
}

func describeCheckpoints(list *rpc.SandboxCheckpointList) [][]string {
	rows := [][]string{{"CHECKPOINT", "NAME", "SANDBOX", "CREATED", "BACKEND", "HOLDS", "SIZE"}}
	for _, c := range list.Checkpoints {
		holds := "files"
		if c.Memory {
			holds = "files, memory"
		}
		row := []string{string(c.Checkpoint), cmp.Or(c.Name, "-"), string(c.SandboxID), localTime(c.CreatedAt), string(c.Backend), holds, mebibytes(c.SizeBytes)}
		if c.CreatedAt.IsZero() {
			row = []string{string(c.Checkpoint), "-", "-", "-", "-", "damaged", "-"}
		}
		rows = append(rows, row)
	}
	return rows
}

func restoreSandboxCommand(t *target) *cobra.Command {
	cmd := onSandbox(t, "restore ID [CHECKPOINT]", "End a sandbox's processes, and put it back to a checkpoint, by default its latest", func(c sandboxCall) error {
		if len(c.rest) > 0 && c.arg(0) == "" {
			return errEmptyCheckpoint
		}
		return noteNoticeOf(c.RestoreSandbox(c.ctx, rpc.SandboxCheckpointRef{ID: c.id, Checkpoint: c.arg(0)}))
	})
	t.addJailFlags(cmd)
	return cmd
}

func deleteCheckpointCommand(t *target) *cobra.Command {
	var of rpc.SandboxID
	cmd := withoutFiles(onSandboxes(t, "delete-checkpoint CHECKPOINT...", "Remove checkpoints, each by its id or its name", func(c sandboxCall) error {
		return c.DeleteSandboxCheckpoint(c.ctx, rpc.SandboxCheckpointRef{ID: of, Checkpoint: string(c.id)})
	}))
	cmd.Flags().StringVar((*string)(&of), "sandbox", "", "a name means the checkpoint of the sandbox with this `id`")
	return cmd
}

func forkSandboxCommand(t *target) *cobra.Command {
	var memory func() *bool
	var count int
	cmd := withJSON(onSandbox(t, "fork ID [NEW_ID...]", "Make sandboxes that start from what one has now, and print their ids", func(c sandboxCall) error {
		p := rpc.SandboxForkParams{ID: c.id, Memory: memory()}
		for _, id := range c.rest {
			p.IDs = append(p.IDs, rpc.SandboxID(id))
		}
		if c.cmd.Flags().Changed("count") {
			p.Count = &count
		}
		forks, err := c.ForkSandbox(c.ctx, p)
		return show(c.cmd, forks, err, func(forks *rpc.SandboxForks) (rows [][]string) {
			if !forks.Memory && memory() == nil {
				note("each fork has the files, and no processes")
			}
			for _, b := range forks.Sandboxes {
				noteSandboxNotice(&b)
				rows = append(rows, []string{string(b.ID)})
			}
			return rows
		})
	}))
	cmd.Example = "  for id in $(agent-runner sandbox fork dev -n 3); do agent-runner sandbox exec \"$id\" -- make test; done"
	cmd.Flags().IntVarP(&count, "count", "n", 1, "how many to make, up to 100, if you name none")
	memory = addMemoryFlag(cmd)
	t.addJailFlags(cmd)
	return cmd
}

func commitCommand(t *target) *cobra.Command {
	cmd := withJSON(withoutFiles(connected(t.openExisting, "commit CHECKPOINT NAME...", "Make an image of your own from a sandbox's checkpoint", func(c plainCall) error {
		ctx, stop := cancelOnSignals(c.ctx)
		defer stop()
		info, err := c.CommitImage(ctx, rpc.ImageCommitParams{Checkpoint: c.id, Name: c.rest[0], OtherNames: c.rest[1:]})
		return show(c.cmd, info, err, func(info *rpc.ImageInfo) [][]string { return describeAssets([]assets.Entry{entryOf(*info)}) })
	})))
	cmd.Example = "  agent-runner image commit \"$(agent-runner sandbox checkpoint dev)\" app:ready"
	return cmd
}
