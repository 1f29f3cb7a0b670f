package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/daemon"
	"github.com/agent-runner/agent-runner/rpc"
)

// maxRequestFile bounds the read of a request. It exceeds the parser's limit, so the parser reports the error.
const maxRequestFile = 64 << 20

func addRequestFlag(cmd *cobra.Command, path *string) {
	cmd.Flags().StringVar(path, "request", "", "the request, a JSON `file`; - is stdin")
	must(cmd.MarkFlagRequired("request"))
	must(cmd.MarkFlagFilename("request", "json"))
}

// readInput reads a file that the user has named, or for "-" stdin.
func readInput(path string) (*rpc.File, error) {
	file := os.Stdin
	if path != "-" {
		var err error
		if file, err = os.Open(path); err != nil {
			return nil, err
		}
		defer file.Close()
	}
	data, err := io.ReadAll(io.LimitReader(file, maxRequestFile))
	return &rpc.File{Content: data}, err
}

func readRequest(path string, backend rpc.Backend) (*rpc.RunJobRequest, error) {
	file, err := readInput(path)
	if err != nil {
		return nil, err
	}
	r, err := daemon.ParseRequest(file.Content)
	if err != nil {
		return nil, err
	}
	r.Backend = rpc.Backend{Kind: cmp.Or(backend.Kind, r.Backend.Kind), Profile: cmp.Or(backend.Profile, r.Backend.Profile), Image: cmp.Or(backend.Image, r.Backend.Image)}
	if r.Workspace.Path != "" {
		r.Workspace.Path, err = filepath.Abs(r.Workspace.Path)
	}
	return r, err
}

func validateCommand(t *target) *cobra.Command {
	var path string
	var backend rpc.Backend
	cmd := &cobra.Command{
		Use: "validate --request FILE", Short: "Check a request, and show it with its defaults and the policy's decision", Args: noArguments,
		Long: "Check a request, and show it with its defaults and the policy's decision.\nThe exit status is 1 if the request is malformed or would be denied.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			r, err := readRequest(path, backend)
			if err != nil {
				return err
			}
			v, err := validate(cmd.Context(), t, r)
			if err == nil {
				err = writeJSON(os.Stdout, v)
			}
			if err == nil && v.Error != nil {
				return v.Error
			}
			return err
		},
	}
	addRequestFlag(cmd, &path)
	addBackendFlags(cmd, &backend)
	addHelperConfigFlag(cmd.Flags(), &t.HelperConfig)
	return cmd
}

func validate(ctx context.Context, t *target, r *rpc.RunJobRequest) (*rpc.Validation, error) {
	socket, err := t.namedSocket()
	switch {
	case err != nil:
		return nil, err
	case socket != "":
		return remote(socket).Validate(ctx, r)
	}
	return daemon.Validate(t.options(""), r)
}

func runCommand(t *target) *cobra.Command {
	var path, out string
	var backend rpc.Backend
	var secrets secretFlags
	cmd := &cobra.Command{
		Use: "run --request FILE", Short: "Run a request, and print its result", Args: noArguments,
		Long: "Run a request, and print its result as JSON. The exit status is 0 whenever there is a\n" +
			"result, a denial or a timeout too. The record goes to ./" + localStore + " by default.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			r, err := readRequest(path, backend)
			if err != nil {
				return err
			}
			if err := checkWritable(out); err != nil {
				return err
			}
			if err := secrets.applyTo(r); err != nil {
				return err
			}
			c, err := t.openLocal(localStore)
			if err != nil {
				return err
			}
			defer c.close()
			ensureID(r)
			ctx, stop := onSignals(cmd.Context(), func(ctx context.Context, _ syscall.Signal) error {
				_, err := c.Cancel(ctx, r.JobID)
				return err
			})
			defer stop()
			result, err := c.Run(ctx, r)
			return printResult(result, err, out)
		},
	}
	addRequestFlag(cmd, &path)
	addBackendFlags(cmd, &backend)
	secrets.addForValues(cmd)
	addOutFlag(cmd, &out)
	t.addJailFlags(cmd)
	return cmd
}

// ensureID gives the request a job id if it has none, so that the job can be cancelled before the runner has replied.
func ensureID(r *rpc.RunJobRequest) {
	if r.JobID == "" {
		var random [16]byte
		rand.Read(random[:])
		r.JobID = rpc.JobID(fmt.Sprintf("job_%x", random))
	}
}

func replayCommand(t *target) *cobra.Command {
	var run, out string
	var flags secretFlags
	var mounts mountFlags
	cmd := &cobra.Command{
		Use: "replay --run DIR/runs/JOB_ID", Short: "Run a recorded job again, and compare the results", Args: noArguments,
		Long: "Run a recorded job again on the input that it had, and print the new result. Its\n" +
			"replay.matches and replay.differences compare it with the first. --run also takes a job's id.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			secrets, err := flags.read()
			if err != nil {
				return err
			}
			if err := checkWritable(out); err != nil {
				return err
			}
			ctx, stop := cancelOnSignals(cmd.Context())
			defer stop()
			result, err := replay(ctx, t, run, mounts, secrets)
			return printResult(result, err, out)
		},
	}
	cmd.Flags().StringVar(&run, "run", "", "the run's `directory`, or the job's id")
	must(cmd.MarkFlagRequired("run"))
	must(cmd.MarkFlagDirname("run"))
	flags.addForValues(cmd)
	cmd.Flags().Var(&mounts, "mount", "let the job of a run's directory have this mount again, beside your tools (repeatable)")
	addOutFlag(cmd, &out)
	t.addJailFlags(cmd)
	return cmd
}

func replay(ctx context.Context, t *target, run string, named mountFlags, secrets []rpc.Secret) (*rpc.RunJobResult, error) {
	if filepath.Base(run) == run && !exists(run) {
		c, id, err := t.openJob(ctx, []string{run})
		if err != nil {
			return nil, err
		}
		defer c.close()
		return c.Replay(ctx, id, secrets...)
	}
	run, err := filepath.Abs(run)
	if err != nil {
		return nil, err
	}
	store := filepath.Join(run, "..", "..")
	if !isStore(store) {
		store = localStore
	}
	c, err := t.openLocal(store)
	if err != nil {
		return nil, err
	}
	defer c.close()
	if c.runner == nil {
		return c.Replay(ctx, rpc.JobID(filepath.Base(run)), secrets...)
	}
	setup, err := (&hostFlags{mounts: named}).setupFor(project{}, rpc.Backend{}, false)
	if err != nil {
		return nil, err
	}
	return c.runner.ReplayWithMounts(ctx, run, setup.Mounts, secrets...)
}

func printResult(result *rpc.RunJobResult, err error, out string) error {
	if err != nil {
		return err
	}
	noteWithheld(result.Withheld, allowByRequest)
	return errors.Join(writeJSON(os.Stdout, result), saveResult(result, out))
}
