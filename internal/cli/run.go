package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon"
	"github.com/agent-runner/agent-runner/rpc"
)

// maxRequestFile is past what the parser takes, so that it is the one to refuse.
const maxRequestFile = 64 << 20

func addRequestFlag(cmd *cobra.Command, path *string) {
	cmd.Flags().StringVar(path, "request", "", "the request, a JSON `file`; - is stdin")
	must(cmd.MarkFlagRequired("request"))
	must(cmd.MarkFlagFilename("request", "json"))
}

func addBackendFlags(cmd *cobra.Command, backend *rpc.Backend) {
	cmd.Flags().StringVar(&backend.Profile, "profile", "", "the `name` of an operator's profile, for container and firecracker")
	cmd.Flags().StringVar((*string)(&backend.Kind), "backend", "", "the `kind` of sandbox: local_process, container or firecracker")
	choices(cmd, "backend", string(rpc.LocalProcess), string(rpc.Container), string(rpc.Firecracker))
}

func addOutFlag(cmd *cobra.Command, path *string) {
	cmd.Flags().StringVar(path, "out", "", "write the result to this `file` too")
}

func readRequest(path string) (*rpc.RunJobRequest, error) {
	file := os.Stdin
	if path != "-" {
		var err error
		if file, err = os.Open(path); err != nil {
			return nil, err
		}
		defer file.Close()
	}
	data, err := io.ReadAll(io.LimitReader(file, maxRequestFile))
	if err != nil {
		return nil, err
	}
	r, err := daemon.ParseRequest(data)
	if err == nil && r.Workspace.Path != "" {
		r.Workspace.Path, err = filepath.Abs(r.Workspace.Path)
	}
	return r, err
}

func validateCommand(t *target) *cobra.Command {
	var path string
	cmd := &cobra.Command{
		Use: "validate --request FILE", Short: "Check a request, and show it with its defaults and the policy's decision", Args: cobra.NoArgs,
		Long: "Check a request, and show it with its defaults and the policy's decision.\nThe exit status is 1 if the request is malformed or would be denied.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			r, err := readRequest(path)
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
	addHelperConfigFlag(cmd.Flags().StringVar, &t.HelperConfig)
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
		Use: "run --request FILE", Short: "Run a request, and print its result", Args: cobra.NoArgs,
		Long: "Run a request, and print its result as JSON. The exit status is 0 whenever there is a\n" +
			"result, a denial or a timeout too. The record goes to ./" + localStore + " by default.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			r, err := readRequest(path)
			if err != nil {
				return err
			}
			if err := cmp.Or(checkWritable(out), secrets.layOver(r)); err != nil {
				return err
			}
			r.Backend = rpc.Backend{Kind: cmp.Or(backend.Kind, r.Backend.Kind), Profile: cmp.Or(backend.Profile, r.Backend.Profile)}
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

// ensureID names the job here, so that a signal can be passed on before it has started.
func ensureID(r *rpc.RunJobRequest) {
	if r.JobID == "" {
		var random [16]byte
		rand.Read(random[:])
		r.JobID = rpc.JobID(fmt.Sprintf("job_%x", random))
	}
}

// onSignals passes the signals that would end us to handle. If that fails, or
// Ctrl-C is pressed again, the context ends with the exit status of that signal.
func onSignals(parent context.Context, handle func(context.Context, syscall.Signal) error) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(parent)
	signals := make(chan os.Signal, 4)
	for _, sig := range []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT} {
		if !signal.Ignored(sig) { // as under nohup
			signal.Notify(signals, sig)
		}
	}
	go func() {
		for seen := map[os.Signal]bool{}; ; {
			select {
			case <-ctx.Done():
				return
			case received := <-signals:
				sig, _ := received.(syscall.Signal)
				again := seen[sig]
				seen[sig] = true
				go func() {
					if again || handle(ctx, sig) != nil {
						cancel(exitStatus(statusSignal + int(sig)))
					}
				}()
			}
		}
	}()
	return ctx, func() { signal.Stop(signals); cancel(nil) }
}

func replayCommand(t *target) *cobra.Command {
	var run, out string
	var flags secretFlags
	cmd := &cobra.Command{
		Use: "replay --run DIR/runs/JOB_ID", Short: "Run a recorded job again, and compare the results", Args: cobra.NoArgs,
		Long: "Run a recorded job again on the input that it had, and print the new result. Its\n" +
			"replay.matches and replay.differences compare it with the first. --run also takes a job's id.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			secrets, err := flags.read()
			if err = cmp.Or(err, checkWritable(out)); err != nil {
				return err
			}
			ctx, stop := onSignals(cmd.Context(), func(context.Context, syscall.Signal) error { return context.Canceled })
			defer stop()
			result, err := replay(ctx, t, run, secrets)
			return printResult(result, err, out)
		},
	}
	cmd.Flags().StringVar(&run, "run", "", "the run's `folder`, or the job's id")
	must(cmd.MarkFlagRequired("run"))
	must(cmd.MarkFlagDirname("run"))
	flags.addForValues(cmd)
	addOutFlag(cmd, &out)
	t.addJailFlags(cmd)
	return cmd
}

func replay(ctx context.Context, t *target, run string, secrets []rpc.Secret) (*rpc.RunJobResult, error) {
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
	return c.runner.ReplayFolder(ctx, run, secrets...)
}

func printResult(result *rpc.RunJobResult, err error, out string) error {
	if err != nil {
		return err
	}
	return errors.Join(writeJSON(os.Stdout, result), saveResult(result, out))
}

// checkWritable finds a wrong --out before the job runs, and makes no file that its snapshot would take.
func checkWritable(path string) error {
	if path == "" {
		return nil
	}
	err := unix.Access(path, unix.W_OK)
	if info, statErr := os.Stat(path); statErr == nil && info.IsDir() {
		err = unix.EISDIR
	} else if errors.Is(err, unix.ENOENT) {
		err = unix.Access(filepath.Dir(path), unix.W_OK)
	}
	if err != nil {
		return fmt.Errorf("--out %s: %w", path, err)
	}
	return nil
}

func saveResult(result *rpc.RunJobResult, path string) error {
	if path == "" {
		return nil
	}
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(writeJSON(f, result), f.Close())
}
