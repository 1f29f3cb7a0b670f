package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/internal/escape"
	"github.com/agent-runner/agent-runner/rpc"
)

func auditCommand(t *target) *cobra.Command {
	var p rpc.AuditParams
	var since string
	var limit int
	var asJSON bool
	cmd := withoutFiles(connected(t.openExisting, "audit", "Show the latest decisions: everyone's to the operator, and else your own", func(c plainCall) (err error) {
		if p.Since, err = parseSince(since); err != nil {
			return err
		}
		if limit < 1 {
			return errors.New("--limit must be at least 1")
		}
		p.Caller = callerNamed(p.Caller)
		entries, next, err := collect(c.ctx, rpc.PageParams{Limit: limit}, func(ctx context.Context, page rpc.PageParams) (*rpc.AuditList, error) {
			p.PageParams = page
			return c.ListAudit(ctx, p)
		}, func(l *rpc.AuditList) ([]rpc.AuditEntry, string) { return l.Entries, l.NextCursor })
		if err != nil {
			return err
		}
		if next != "" {
			note("these are the latest %d; see --limit", limit)
		}
		slices.Reverse(entries)
		if asJSON {
			return printLines(entries)
		}
		return printAudit(entries)
	}))
	cmd.Example = "  agent-runner audit --outcome deny --since 1h\n  agent-runner audit --door mcp --grep 'git push' --json"
	f := cmd.Flags()
	f.StringVar(&p.Caller, "caller", "", "only those of a `user`, a uid or a key's id")
	f.StringVar((*string)(&p.Door), "door", "", "socket, embedded, mcp, http, schedule or agent")
	f.StringVar((*string)(&p.Outcome), "outcome", "", "allow, deny or ended")
	f.StringVar((*string)(&p.Code), "code", "", "only those with this error `code`, such as policy.blocked")
	f.StringVar((*string)(&p.JobID), "job-id", "", "only those of the job with this `id`")
	f.StringVarP((*string)(&p.Workspace), "workspace", "w", "", "only those of the workspace with this `id`")
	f.StringVar((*string)(&p.Sandbox), "sandbox", "", "only those of the sandbox with this `id`")
	f.StringVar(&p.Contains, "grep", "", "only those with this `text` in their action, command, path, message or trace")
	f.StringVar(&since, "since", "", "only those from a `time` on, or of the last 90m or 7d")
	f.IntVarP(&limit, "limit", "n", 50, "how many to show")
	f.BoolVar(&asJSON, "json", false, "print a line of JSON for each")
	choices(cmd, "door", "socket", "embedded", "mcp", "http", "schedule", "agent")
	choices(cmd, "outcome", "allow", "deny", "ended")
	return cmd
}

func parseSince(text string) (since *time.Time, err error) {
	var ms *int64
	if (milliseconds{&ms}).Set(text) == nil {
		since = new(time.Now().Add(-time.Duration(*ms) * time.Millisecond))
	} else if text != "" {
		since = new(time.Time)
		*since, err = parseTime("--since", text, "")
	}
	return since, err
}

func printLines(entries []rpc.AuditEntry) error {
	for _, e := range entries {
		line, err := json.Marshal(e)
		if err == nil {
			_, err = os.Stdout.Write(append(escape.JSON(line), '\n'))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func printAudit(entries []rpc.AuditEntry) error {
	rows := [][]string{{"TIME", "CALLER", "DOOR", "ACTION", "OUTCOME", "WORKSPACE", "SANDBOX", "WHAT"}}
	for _, e := range entries {
		outcome := string(e.Outcome) + " " + cmp.Or(string(e.Code), string(e.Status))
		if e.ExitCode != nil {
			outcome = fmt.Sprint("exit ", *e.ExitCode)
		}
		action := e.Action
		if action == "job" {
			action = string(e.JobID)
		}
		rows = append(rows, []string{
			localTime(e.Time), cmp.Or(e.Caller, e.Address), string(e.Door), action, strings.TrimSpace(outcome),
			cmp.Or(string(e.Workspace), "-"), cmp.Or(string(e.Sandbox), "-"), shorten(cmp.Or(commandLine(e.Command), e.Subject, string(e.JobID), "-")),
		})
	}
	if !slices.ContainsFunc(entries, func(e rpc.AuditEntry) bool { return e.Sandbox != "" }) {
		column := slices.Index(rows[0], "SANDBOX")
		for i := range rows {
			rows[i] = slices.Delete(rows[i], column, column+1)
		}
	}
	return printTable(rows)
}
