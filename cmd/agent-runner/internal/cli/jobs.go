package cli

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/internal/escape"
	"github.com/agent-runner/agent-runner/rpc"
)

func jobsCommand(t *target) *cobra.Command {
	var params rpc.ListParams
	cmd := connected(t.openExisting, "jobs", "List your jobs, newest first", func(c plainCall) error {
		params.Caller = callerNamed(params.Caller)
		list, err := listJobs(c.ctx, c.Client, params)
		if err == nil && !wantsJSON(c.cmd) && t.StoreDir == "" && t.socket == "" && isStore(localStore) {
			defer note("the jobs of `run` are listed by: agent-runner jobs --store-dir %s", localStore)
		}
		return show(c.cmd, list, err, func(l *rpc.JobList) [][]string { return describeJobs(l.Jobs, params.All || params.Caller != "") })
	})
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if params.Limit < 1 {
			return fmt.Errorf("--limit must be at least 1, not %d", params.Limit)
		}
		return nil
	}
	cmd.Example = "  agent-runner jobs --status timed_out\n  sudo agent-runner jobs --all --status running"
	cmd.Flags().BoolVarP(&params.All, "all", "a", false, "list everyone's jobs, as the operator")
	cmd.Flags().StringVar(&params.Caller, "caller", "", "list the jobs of a `user`, a uid or a server key's id, as the operator")
	cmd.Flags().StringVar((*string)(&params.Status), "status", "", "only jobs with this status")
	cmd.Flags().IntVarP(&params.Limit, "limit", "n", 50, "how many to list")
	cmd.Flags().StringVar(&params.Cursor, "cursor", "", "go on from a next_cursor that --json printed")
	choices(cmd, "status", "queued", "running", "completed", "policy_denied", "timed_out", "cancelled", "setup_failed", "backend_unavailable", "interrupted")
	return withJSON(cmd)
}

func describeJobs(jobs []rpc.JobSummary, withCallers bool) [][]string {
	rows := [][]string{{"JOB", "CALLER", "STATUS", "EXIT", "CREATED", "TOOK", "COMMAND"}}
	for _, j := range jobs {
		caller := j.Caller
		if j.Key != "" && string(j.Key) != j.Caller {
			caller += " by " + string(j.Key)
		}
		rows = append(rows, []string{
			string(j.JobID), caller, string(j.Status), exitOf(j.ExitCode, j.Signal),
			localTime(j.CreatedAt), took(j.Status, j.DurationMS), shorten(commandLine(j.Command.Argv)),
		})
	}
	if !withCallers {
		for i := range rows {
			rows[i] = slices.Delete(rows[i], 1, 2)
		}
	}
	return rows
}

// listJobs is like Client.List, but params.Limit may exceed a page.
func listJobs(ctx context.Context, client *rpc.Client, params rpc.ListParams) (*rpc.JobList, error) {
	jobs, next, err := collect(ctx, rpc.PageParams{Limit: params.Limit, Cursor: params.Cursor}, func(ctx context.Context, page rpc.PageParams) (*rpc.JobList, error) {
		params.Limit, params.Cursor = page.Limit, page.Cursor
		return client.List(ctx, params)
	}, func(l *rpc.JobList) ([]rpc.JobSummary, string) { return l.Jobs, l.NextCursor })
	return &rpc.JobList{Jobs: jobs, NextCursor: next}, err
}

func exitOf(code *int, signal *string) string {
	if code != nil {
		return strconv.Itoa(*code)
	}
	return *cmp.Or(signal, new("-"))
}

func took(status rpc.Status, ms int64) string {
	if !status.Terminal() {
		return "-"
	}
	return (time.Duration(ms) * time.Millisecond).String()
}

// onJob returns a command that acts on one job. If use has [JOB_ID], the default is the latest job.
func onJob(t *target, use, short string, act func(jobCall) error) *cobra.Command {
	if strings.Contains(use, "[") {
		short += " (by default the latest's)"
	}
	return &cobra.Command{
		Use: use, Short: short, Args: argumentsOf(use),
		RunE: func(cmd *cobra.Command, args []string) error {
			c, id, err := t.openJob(cmd.Context(), args)
			if err != nil {
				return err
			}
			defer c.close()
			return act(jobCall{connection: c, cmd: cmd, ctx: cmd.Context(), id: id})
		},
		ValidArgsFunction: t.completeIDs(cobra.ShellCompDirectiveNoFileComp|cobra.ShellCompDirectiveKeepOrder, jobIDs),
	}
}

// jobIDs returns the ids of the latest jobs, each with its command as the description.
func jobIDs(ctx context.Context, c *rpc.Client) (ids []cobra.Completion) {
	if page, err := c.List(ctx, rpc.ListParams{}); err == nil {
		for _, j := range page.Jobs {
			ids = append(ids, cobra.CompletionWithDesc(string(j.JobID), escape.Text(commandLine(j.Command.Argv))))
		}
	}
	return ids
}

func showCommand(t *target) *cobra.Command {
	return withJSON(onJob(t, "show [JOB_ID]", "Show a job's result", func(c jobCall) error {
		result, err := c.Get(c.ctx, c.id)
		return show(c.cmd, result, err, describe)
	}))
}

func describe(r *rpc.RunJobResult) [][]string {
	rows := fields{
		{"job", string(r.JobID)},
		{"status", string(r.Status)},
		{"exit", exitOf(r.ExitCode, r.Signal)},
		{"command", commandLine(r.Command.Argv)},
		{"created", localTime(r.CreatedAt)},
		{"took", took(r.Status, r.DurationMS)},
		{"usage", fmt.Sprintf("%d ms of CPU, %s of memory", r.Usage.CPUMS, mebibytes(r.Usage.MaxMemoryBytes))},
		{"output", fmt.Sprintf("%d bytes of stdout, %d of stderr", r.Stdout.TotalBytes, r.Stderr.TotalBytes)},
		{"backend", strings.TrimSpace(string(r.Backend) + " " + string(r.Image))},
		{"isolation", describeIsolation(r.Isolation)},
	}
	rows.add("sandbox", string(r.SandboxID))
	rows.add("notice", r.Notice)
	if r.Error != nil {
		rows.add("error", string(r.Error.Code)+": "+r.Error.Message)
		rows.add("hint", r.Error.Hint)
	}
	for _, limit := range r.LimitsHit {
		rows.add("limit hit", string(limit))
	}
	if r.KilledProcesses > 0 {
		rows.add("killed processes", fmt.Sprint(r.KilledProcesses))
	}
	if r.Replay.Of != "" {
		rows = append(rows, []string{"replay of", string(r.Replay.Of)}, []string{"differences", cmp.Or(strings.Join(r.Replay.Differences, ", "), "none")})
	}
	rows = append(rows, describeNetwork(&r.Network)...)
	rows.add("withheld", r.Withheld...)
	for _, a := range r.Artifacts {
		rows.add("artifact", fmt.Sprintf("%s (%d bytes)", a.Path, a.SizeBytes))
	}
	for _, s := range r.SkippedArtifacts {
		rows.add("skipped", s.Path+": "+s.Reason)
	}
	for _, c := range r.Changes {
		rows.add(string(c.Kind), c.Path)
	}
	if r.ChangesTruncated {
		rows.add("changes", "not all are listed")
	}
	return rows
}

func describeIsolation(i rpc.Isolation) string {
	return fmt.Sprintf("filesystem=%s network=%s syscalls=%s memory=%s cpu=%s processes=%s disk=%s",
		i.Filesystem, i.Network, i.Syscalls, i.Memory, i.CPU, i.Processes, i.Disk)
}

func logsCommand(t *target) *cobra.Command {
	var follow bool
	cmd := onJob(t, "logs [JOB_ID]", "Print a job's stdout and stderr", func(c jobCall) error {
		_, err := c.Attach(c.ctx, rpc.AttachParams{JobID: c.id, NoWait: !follow}, new(outputPrinter).print)
		return err
	})
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on until the job ends")
	return cmd
}

func cancelCommand(t *target) *cobra.Command {
	var caller string
	cmd := onJob(t, "cancel JOB_ID", "End a queued or running job", func(c jobCall) error {
		result, err := c.CancelFor(c.ctx, callerNamed(caller), c.id)
		if caller == "" && rpc.CodeOf(err) == rpc.CodeNotFound {
			switch owners := ownersOf(c); len(owners) {
			case 0:
			case 1:
				note("job %s is one of the caller %s", c.id, owners[0])
				result, err = c.CancelFor(c.ctx, owners[0], c.id)
			default:
				err = hinted("name one with --caller", "these callers each have a job %s: %s", c.id, strings.Join(owners, ", "))
			}
		}
		if err != nil {
			return err
		}
		return printTable([][]string{{string(c.id), string(result.Status)}})
	})
	cmd.Flags().StringVar(&caller, "caller", "", "as the operator, the `user`, uid or server key whose job it is (default: you, or else the only one that has it)")
	return cmd
}

// ownersOf returns the callers that have a queued or running job with the call's id. Only the operator finds any.
func ownersOf(c jobCall) (owners []string) {
	for _, status := range []rpc.Status{rpc.StatusQueued, rpc.StatusRunning} {
		list, err := listJobs(c.ctx, c.Client, rpc.ListParams{All: true, Status: status, Limit: math.MaxInt})
		if err != nil {
			return nil
		}
		for _, j := range list.Jobs {
			if j.JobID == c.id && !slices.Contains(owners, j.Caller) {
				owners = append(owners, j.Caller)
			}
		}
	}
	return owners
}

func describeNetwork(n *rpc.NetworkReport) (rows [][]string) {
	for _, c := range n.Allowed {
		rows = append(rows, []string{"reached", strings.TrimSpace(fmt.Sprintf("%s (%d times, %d bytes) %s", endpointOf(&c), c.Count, c.Bytes, c.Error))})
	}
	for _, c := range n.Denied {
		rows = append(rows, []string{"denied", fmt.Sprintf("%s (%d times): %s", endpointOf(&c), c.Count, c.Hint)})
	}
	if n.Truncated {
		rows = append(rows, []string{"network", "not all are listed"})
	}
	return rows
}

func endpointOf(c *rpc.Connections) string {
	if c.Port == 0 {
		return c.Host
	}
	return net.JoinHostPort(c.Host, strconv.Itoa(c.Port))
}
