// Package cli is the agent-runner command. Every subcommand is a client of the API, whether the runner is a daemon or
// is embedded in this process.
package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/internal/version"
	"github.com/agent-runner/agent-runner/rpc"
)

// An exitStatus is an error that ends the program with that status, and prints no message.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

// Main runs the command line, and returns the exit status.
func Main() int {
	cmd, err := Root().ExecuteContextC(context.Background())
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	if err == nil {
		return 0
	}
	report(err)
	if maps.Equal(cmd.Annotations, runsAJob) { // The status 1 could be mistaken for the job's own.
		if rpc.CodeOf(err).IsPolicy() {
			return statusDenied
		}
		return statusOurFailure
	}
	return 1
}

// Root returns the tree of commands.
func Root() *cobra.Command {
	t := &target{}
	root := group("agent-runner", "Run a command in a sandbox, and get a bounded, hashed, replayable result",
		"  agent-runner exec -- make test\n  agent-runner run --request request.json")
	root.Version, root.SilenceUsage, root.SilenceErrors = version.Number, true, true
	root.SetVersionTemplate("agent-runner {{.Version}}\n")
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return &rpc.Error{Message: err.Error(), Hint: "see " + cmd.CommandPath() + " --help"}
	})
	t.addFlags(root)
	root.AddCommand(
		execCommand(t), runCommand(t), replayCommand(t), validateCommand(t), serveCommand(t),
		jobsCommand(t), showCommand(t), logsCommand(t), cancelCommand(t), diffCommand(t), applyCommand(t),
		sandboxCommand(t), workspaceCommand(t), cronCommand(t), mcpCommand(t), keyCommand(t), auditCommand(t), metricsCommand(t),
		gcCommand(t), doctorCommand(t), reloadCommand(t), imageCommand(t),
	)
	addAliases(root)
	return root
}

// noSuchCommand rejects any argument of a command group as an unknown subcommand, and suggests similar names.
func noSuchCommand(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	hint := "see " + cmd.CommandPath() + " --help"
	cmd.SuggestionsMinimumDistance = 2
	if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
		hint = "did you mean " + strings.Join(near, " or ") + "?"
	}
	return hinted(hint, "unknown command %q for %q", args[0], cmd.CommandPath())
}

// group returns a command that only holds subcommands.
func group(use, short, example string, subcommands ...*cobra.Command) *cobra.Command {
	help := func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	cmd := &cobra.Command{Use: use, Short: short, Example: example, Args: noSuchCommand, RunE: help}
	cmd.AddCommand(subcommands...)
	return cmd
}

// argumentsOf returns a check of the arguments against a usage line, such as "cmd NEEDED [OPTIONAL] MANY...".
func argumentsOf(use string) cobra.PositionalArgs {
	most := strings.Count(use, " ")
	least := most - strings.Count(use, "[")
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < least || len(args) > most && !strings.Contains(use, "...") {
			return hinted("usage: "+cmd.UseLine(), "wrong number of arguments")
		}
		return checkText(args...)
	}
}

var noArguments = argumentsOf("")

// addAliases adds ls for list, and makes remove and delete synonyms, unless the group has a command of that name.
func addAliases(group *cobra.Command) {
	alike := map[string][]string{"list": {"ls"}, "remove": {"rm", "delete"}, "delete": {"remove"}}
	for _, cmd := range group.Commands() {
		for _, alias := range alike[cmd.Name()] {
			if !slices.ContainsFunc(group.Commands(), func(other *cobra.Command) bool { return other.Name() == alias }) {
				cmd.Aliases = append(cmd.Aliases, alias)
			}
		}
		addAliases(cmd)
	}
}

// An opener connects to a runner. It is one of target's open methods.
type opener func() (*connection, error)

// A call is one invocation of a command on a runner. The command's first argument, if any, is an id of the type ID.
type call[ID ~string] struct {
	*connection
	cmd  *cobra.Command
	ctx  context.Context //nolint:containedctx // it lasts as long as the call
	id   ID
	rest []string
}

type (
	plainCall     = call[string]
	jobCall       = call[rpc.JobID]
	scheduleCall  = call[rpc.ScheduleID]
	workspaceCall = call[rpc.WorkspaceID]
)

// arg returns an argument after the id, or "" for one that was left out.
func (c call[ID]) arg(i int) string {
	if i < len(c.rest) {
		return c.rest[i]
	}
	return ""
}

// connected returns a command that runs act on a connection, and closes the connection afterwards.
func connected[ID ~string](open opener, use, short string, act func(call[ID]) error) *cobra.Command {
	return &cobra.Command{
		Use: use, Short: short, Args: argumentsOf(use),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			c := call[ID]{cmd: cmd, ctx: cmd.Context()}
			if len(args) > 0 {
				c.id, c.rest = ID(args[0]), args[1:]
			}
			if c.connection, err = open(); err != nil {
				return err
			}
			defer c.close()
			return act(c)
		},
	}
}

// withoutFiles keeps a shell from completing cmd's arguments with the names of files, and returns cmd.
func withoutFiles(cmd *cobra.Command) *cobra.Command {
	cmd.ValidArgsFunction = cobra.NoFileCompletions
	return cmd
}

// completeIDs returns a function that completes a command's first argument with the ids that list gets from the runner.
func (t *target) completeIDs(directive cobra.ShellCompDirective, list func(context.Context, *rpc.Client) []cobra.Completion) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, _ string) (ids []cobra.Completion, _ cobra.ShellCompDirective) {
		if c, err := t.openExisting(); err == nil {
			defer c.close()
			if len(args) == 0 {
				ids = list(cmd.Context(), c.Client)
			}
		}
		return ids, directive
	}
}

// maxPage is the most items that the runner returns in one page of a list.
const maxPage = 1000

// everything selects a whole list in collect.
var everything = rpc.PageParams{Limit: math.MaxInt}

// collect calls list page by page, from want.Cursor on, until it has want.Limit items or the list ends. split returns a
// page's items and its next cursor. collect returns the items, never as nil, and the cursor of those that remain.
func collect[P, T any](ctx context.Context, want rpc.PageParams, list func(context.Context, rpc.PageParams) (*P, error), split func(*P) ([]T, string)) ([]T, string, error) {
	for all, cursor := []T{}, want.Cursor; ; {
		page, err := list(ctx, rpc.PageParams{Limit: min(want.Limit-len(all), maxPage), Cursor: cursor})
		if err != nil {
			return nil, "", err
		}
		items, next := split(page)
		all, cursor = append(all, items...), next
		if next == "" || len(all) >= want.Limit {
			return all, next, nil
		}
	}
}
