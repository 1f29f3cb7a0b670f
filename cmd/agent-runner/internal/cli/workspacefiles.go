package cli

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/internal/escape"
	"github.com/agent-runner/agent-runner/rpc"
)

// maxWrite is the most data that fits into one message once it is encoded as base64.
const maxWrite = 23 << 20

// onFiles returns a workspace command whose last parameter is a path, the one argument that need not be UTF-8.
func onFiles(t *target, use, short string, act func(workspaceCall) error) *cobra.Command {
	cmd := onFollowing(t, use, short, act)
	checkArguments, last := cmd.Args, len(strings.Fields(use))-2
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if last < len(args) {
			args = slices.Clone(args)
			args[last] = rpc.PathAsText(args[last])
		}
		return checkArguments(cmd, args)
	}
	return cmd
}

// path returns an argument that names a file of the workspace.
func (c call[ID]) path(i int) string { return rpc.PathAsText(c.arg(i)) }

func lsCommand(t *target) *cobra.Command {
	var recursive bool
	cmd := onFiles(t, "ls ID [PATH]", "List a workspace's files", func(c workspaceCall) error {
		all, _, err := collect(c.ctx, everything, func(ctx context.Context, p rpc.PageParams) (*rpc.FileList, error) {
			return c.ListFiles(ctx, rpc.FilesParams{ID: c.id, Path: c.path(0), Recursive: recursive, Limit: p.Limit, Cursor: p.Cursor})
		}, func(l *rpc.FileList) ([]rpc.FileInfo, string) { return l.Entries, l.NextCursor })
		return show(c.cmd, &rpc.FileList{Entries: all}, err, describeFiles)
	})
	cmd.Flags().BoolVarP(&recursive, "recursive", "r", false, "list the directories in it too")
	return withJSON(cmd)
}

func describeFiles(list *rpc.FileList) [][]string {
	rows := [][]string{{"KIND", "BYTES", "MODIFIED", "PATH"}}
	for _, e := range list.Entries {
		if e.Kind == rpc.KindSymlink {
			e.Path += " -> " + e.Target
		}
		rows = append(rows, []string{string(e.Kind), strconv.FormatInt(e.SizeBytes, 10), localTime(e.ModifiedAt), e.Path})
	}
	return rows
}

func catCommand(t *target) *cobra.Command {
	return onFiles(t, "cat ID PATH", "Print a workspace's file", func(c workspaceCall) error {
		for part := (&rpc.FileContent{}); !part.EOF; {
			var err error
			if part, err = c.ReadFile(c.ctx, rpc.ReadParams{ID: c.id, Path: c.path(0), Offset: part.NextOffset}); err != nil {
				return err
			}
			if part.Content != nil {
				part.Data = []byte(*part.Content)
			}
			if _, err := os.Stdout.Write(part.Data); err != nil {
				return err
			}
		}
		return nil
	})
}

func writeCommand(t *target) *cobra.Command {
	var executable bool
	cmd := onFiles(t, "write ID PATH", "Replace a workspace's file with stdin", func(c workspaceCall) error {
		data, err := io.ReadAll(io.LimitReader(os.Stdin, maxWrite+1))
		if err != nil {
			return err
		}
		if len(data) > maxWrite {
			return hinted("for more, use: agent-runner exec --workspace ID -c 'cat >PATH'", "a write holds at most %d MiB", maxWrite>>20)
		}
		params := rpc.WriteParams{ID: c.id, Path: c.path(0), Data: data}
		if c.cmd.Flags().Changed("executable") {
			params.Executable = &executable
		}
		_, err = c.WriteFile(c.ctx, params)
		return err
	})
	cmd.Flags().BoolVarP(&executable, "executable", "x", false, "make it executable (default: as it is)")
	return cmd
}

func rmCommand(t *target) *cobra.Command {
	var recursive bool
	cmd := onFiles(t, "rm ID PATH", "Delete a file or directory of a workspace", func(c workspaceCall) error {
		return c.RemoveFile(c.ctx, rpc.RemoveParams{ID: c.id, Path: c.path(0), Recursive: recursive})
	})
	cmd.Flags().BoolVarP(&recursive, "recursive", "r", false, "also a directory that is not empty")
	return cmd
}

func grepCommand(t *target) *cobra.Command {
	var params rpc.GrepParams
	cmd := onFiles(t, "grep ID PATTERN [PATH]", "Search a workspace's text files; exit 1 if nothing matches, and 2 if that fails", func(c workspaceCall) error {
		params.ID, params.Pattern, params.Path = c.id, c.arg(0), c.path(1)
		found, err := c.GrepFiles(c.ctx, params)
		switch {
		case err != nil:
			report(err)
			return exitStatus(2)
		case wantsJSON(c.cmd):
			return writeJSON(os.Stdout, found)
		case found.Truncated:
			defer note("the search was cut short: narrow it, or raise --limit")
		}
		for _, m := range found.Matches {
			if _, err := fmt.Printf("%s:%d:%s\n", escape.Text(m.Path), m.Line, escape.Text(strings.ReplaceAll(m.Text, "\t", "    "))); err != nil {
				return err
			}
		}
		if len(found.Matches) == 0 {
			return exitStatus(1)
		}
		return nil
	})
	cmd.Flags().BoolVarP(&params.Fixed, "fixed", "F", false, "the pattern is plain text, not a regular expression")
	cmd.Flags().BoolVarP(&params.IgnoreCase, "ignore-case", "i", false, "match either case")
	cmd.Flags().StringArrayVar(&params.Include, "include", nil, "search only the files that match a `glob` (repeatable)")
	cmd.Flags().IntVar(&params.Limit, "limit", 100, "the most matches, up to 1000")
	return withJSON(cmd)
}
