package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/rpc"
)

type sandboxCall = call[rpc.SandboxID]

func sandboxCommand(t *target) *cobra.Command {
	cmd := group("sandbox", "Work in sandboxes whose files and processes last from one command to the next",
		"  id=$(agent-runner sandbox create --from .)\n  agent-runner sandbox exec \"$id\" -- make test\n  agent-runner sandbox exec \"$id\" -t",
		createSandboxCommand(t),
		listSandboxesCommand(t),
		sandboxInfoCommand(t),
		sandboxExecCommand(t),
		copyCommand(t),
		updateSandboxCommand(t),
		publishCommand(t),
		unpublishCommand(t),
		onSandboxes(t, "stop ID...", "End the processes of sandboxes, and keep their files", stopSandbox),
		onSandboxes(t, "pause ID...", "Stop the processes of sandboxes where they are, until they are needed", pauseSandbox),
		onSandboxes(t, "resume ID...", "Let the processes of paused sandboxes go on", func(c sandboxCall) error { return noteNoticeOf(c.ResumeSandbox(c.ctx, c.id)) }),
		checkpointSandboxCommand(t),
		listCheckpointsCommand(t),
		restoreSandboxCommand(t),
		deleteCheckpointCommand(t),
		forkSandboxCommand(t),
		onSandboxes(t, "delete ID...", "Remove sandboxes, with their own files", func(c sandboxCall) error { return c.DeleteSandbox(c.ctx, c.id) }),
	)
	addHelperConfigFlag(cmd.PersistentFlags(), &t.HelperConfig)
	return cmd
}

// onSandbox returns a command whose first argument is a sandbox's id.
func onSandbox(t *target, use, short string, act func(sandboxCall) error) *cobra.Command {
	cmd := connected(t.openExisting, use, short, act)
	cmd.ValidArgsFunction = t.completeIDs(cobra.ShellCompDirectiveNoFileComp, sandboxIDs)
	return cmd
}

func sandboxIDs(ctx context.Context, c *rpc.Client) (ids []cobra.Completion) {
	if page, err := c.ListSandboxes(ctx, rpc.SandboxListParams{PageParams: rpc.PageParams{Limit: maxPage}}); err == nil {
		for _, b := range page.Sandboxes {
			ids = append(ids, cobra.CompletionWithDesc(string(b.ID), string(b.State)))
		}
	}
	return ids
}

// onSandboxes returns a command that acts on each of its arguments. It goes on after a failure, and then exits with 1.
func onSandboxes(t *target, use, short string, act func(sandboxCall) error) *cobra.Command {
	cmd := onSandbox(t, use, short, func(c sandboxCall) (status error) {
		for _, id := range append([]string{string(c.id)}, c.rest...) {
			c.id = rpc.SandboxID(id)
			if err := act(c); err != nil {
				report(err)
				status = exitStatus(1)
			}
		}
		return status
	})
	completeFirst := cmd.ValidArgsFunction
	cmd.ValidArgsFunction = func(cmd *cobra.Command, _ []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
		return completeFirst(cmd, nil, prefix)
	}
	return cmd
}

func stopSandbox(c sandboxCall) error {
	_, err := c.StopSandbox(c.ctx, c.id)
	return err
}

func pauseSandbox(c sandboxCall) error {
	if err := c.needDaemon("a pause"); err != nil {
		return err
	}
	return noteNoticeOf(c.PauseSandbox(c.ctx, c.id))
}

// noteNoticeOf prints the notice in the result of a call, and returns its error.
func noteNoticeOf(info *rpc.SandboxInfo, err error) error {
	if err == nil {
		noteSandboxNotice(info)
	}
	return err
}

func noteSandboxNotice(info *rpc.SandboxInfo) {
	if info.Notice != "" {
		note("%s: %s", info.ID, info.Notice)
	}
}

// needDaemon returns an error if the runner is embedded, and so ends with this command. what names the flag that needs more.
func (c *connection) needDaemon(what string) error {
	if c.runner != nil {
		return hinted(daemonHint, "%s needs a daemon", what)
	}
	return nil
}

const daemonHint = "install the package, or start `agent-runner serve` and name its --socket"

// A metadata is a flag value that collects pairs. Its map stays nil unless the flag is given.
type metadata struct{ pairs *map[string]string }

func (metadata) Type() string   { return "KEY=VALUE" }
func (metadata) String() string { return "" }

func (m metadata) Set(text string) error {
	key, value, isPair := strings.Cut(text, "=")
	if !isPair || key == "" {
		return hinted("", "want KEY=VALUE")
	}
	if *m.pairs == nil {
		*m.pairs = map[string]string{}
	}
	(*m.pairs)[key] = value
	return checkText(text)
}
