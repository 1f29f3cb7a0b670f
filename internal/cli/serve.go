package cli

import (
	"cmp"
	"errors"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/daemon"
)

func serveCommand(t *target) *cobra.Command {
	var doors daemon.Doors
	cmd := &cobra.Command{
		Use: "serve", Short: "Be the daemon", Args: cobra.NoArgs,
		Long: "Serve JSON-RPC on --socket and HTTP on --addr, until SIGTERM or Ctrl-C. With neither, the\n" +
			"socket is agent-runner.sock in the store, which is ./" + localStore + " by default.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("queue-capacity") && t.QueueCapacity < 1 {
				return errors.New("--queue-capacity must be at least 1")
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM)
			defer stop()
			o := t.options(localStore)
			o.Log = slog.New(slog.NewTextHandler(os.Stderr, nil))
			if doors.Socket = cmp.Or(t.socket, os.Getenv(socketVariable)); doors.Socket == "" && doors.Addr == "" {
				doors.Socket = filepath.Join(o.StoreDir, "agent-runner.sock")
			}
			runner, err := daemon.Open(o)
			if err != nil {
				return err
			}
			return errors.Join(runner.Serve(ctx, doors), runner.Close())
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&doors.Addr, "addr", "", "serve HTTP on this loopback `HOST:PORT`, to this user only")
	flags.StringVar(&doors.SocketGroup, "socket-group", "", "let this `group` connect to the socket too")
	flags.DurationVar(&doors.Drain, "drain", 5*time.Second, "how long running jobs may go on after SIGTERM")
	flags.StringVar(&t.HelperSocket, "helper-socket", "", "have the root helper at this `path` build the sandboxes")
	flags.IntVar(&t.QueueCapacity, "queue-capacity", 0, "how many jobs may wait (default 256)")
	t.addJailFlags(cmd)
	return cmd
}
