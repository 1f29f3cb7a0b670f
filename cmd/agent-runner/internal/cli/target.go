package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	socketVariable = "AGENT_RUNNER_SOCKET"
	// localStore is the default store of the commands run, replay and serve.
	localStore    = "agent-runner-runs"
	socketInStore = "agent-runner.sock"
	systemConfig  = "/etc/agent-runner/config.toml"
)

// A target holds the flags that say which runner a command talks to.
type target struct {
	daemon.Options
	socket string
}

func (t *target) addFlags(root *cobra.Command) {
	flags := root.PersistentFlags()
	flags.StringVar(&t.ConfigFile, "config", "", "the configuration `file` (default: the user's, or else "+systemConfig+")")
	flags.StringVar(&t.socket, "socket", "", "the `path` of a daemon's socket (default: $"+socketVariable+")")
	flags.StringVar(&t.StoreDir, "store-dir", "", "the `directory` of the store of runs")
	must(root.MarkPersistentFlagDirname("store-dir"))
}

// addJailFlags adds the flags that configure an embedded runner's sandboxes.
func (t *target) addJailFlags(cmd *cobra.Command) {
	cmd.Flags().StringVar((*string)(&t.Isolation), "isolation", "", "full, or reduced for a host without user namespaces")
	cmd.Flags().StringArrayVar(&t.Toolchains, "toolchain", nil, "bring in a `directory` read-only, with its programs on PATH (repeatable)")
	addHelperConfigFlag(cmd.Flags(), &t.HelperConfig)
	must(cmd.MarkFlagDirname("toolchain"))
	choices(cmd, "isolation", "full", "reduced")
}

func (t *target) shapesSandboxes() bool {
	return t.Isolation != "" || len(t.Toolchains) > 0 || t.HelperConfig != ""
}

// options returns the options of an embedded runner. It uses the given store unless --store-dir names another.
func (t *target) options(store string) daemon.Options {
	o := t.Options
	o.StoreDir = cmp.Or(o.StoreDir, store)
	candidates := []string{systemConfig}
	if dir, err := os.UserConfigDir(); err == nil {
		candidates = []string{filepath.Join(dir, "agent-runner", "config.toml"), systemConfig}
	}
	if i := slices.IndexFunc(candidates, exists); i >= 0 {
		o.ConfigFile = cmp.Or(o.ConfigFile, candidates[i])
	}
	return o
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func isStore(dir string) bool { return exists(filepath.Join(dir, fstree.StoreMarker)) }

// namedSocket returns the socket that the user asked for, or "".
func (t *target) namedSocket() (string, error) {
	socket := t.socket
	if socket == "" && t.StoreDir == "" {
		socket = os.Getenv(socketVariable)
	}
	switch {
	case socket == "":
	case t.StoreDir != "":
		return "", errors.New("--socket and --store-dir do not go together: a daemon has its own store")
	case t.shapesSandboxes():
		return "", hinted("give --store-dir to run embedded", "--isolation, --toolchain and --helper-config do not apply to the daemon at %s, whose operator sets them", socket)
	case t.ConfigFile != "":
		note("the daemon at %s goes by its own configuration, not by %s", socket, t.ConfigFile)
	}
	return socket, nil
}

// A connection is a client of a daemon, or of an embedded runner that the connection owns.
type connection struct {
	*rpc.Client
	runner  *daemon.Runner
	address string // the embedded runner's store, or else the daemon's socket
	where   string // names the runner in messages
}

func (c *connection) close() {
	if c.runner != nil {
		if err := c.runner.Close(); err != nil {
			report(err)
		}
	}
}

func remote(socket string) *connection {
	return &connection{address: socket, where: "the daemon at " + socket, Client: rpc.NewClientFunc(func(ctx context.Context) (net.Conn, error) {
		var dialer net.Dialer
		conn, err := dialer.DialContext(ctx, "unix", socket)
		if errno, ok := errors.AsType[syscall.Errno](err); ok {
			return nil, unreachable{hinted(dialHint(socket, errno), "cannot reach the daemon at %s: %v", socket, errno), errno}
		}
		return conn, err
	})}
}

// An unreachable error keeps its errno, by which a client tells a daemon that is restarting.
type unreachable struct {
	error
	errno syscall.Errno
}

func (e unreachable) Unwrap() []error { return []error{e.error, e.errno} }

func dialHint(socket string, err error) string {
	if errors.Is(err, fs.ErrPermission) {
		var st unix.Stat_t
		if sys.Stat(socket, &st) == nil {
			if group, err := user.LookupGroupId(strconv.Itoa(int(st.Gid))); err == nil {
				return fmt.Sprintf("ask to be added to the group %s (sudo usermod -aG %[1]s $USER), then log in again", group.Name)
			}
		}
		return "ask to be added to the group that owns " + socket + ", then log in again"
	}
	return "start it with `agent-runner serve`, or name its socket with --socket; most commands run without one, given --store-dir"
}

func embedded(o daemon.Options) (*connection, error) {
	runner, err := daemon.Open(o)
	if err != nil {
		return nil, err
	}
	return &connection{runner.Client(), runner, o.StoreDir, "this process, with the store " + o.StoreDir}, nil
}

// openLocal connects for the commands run and replay, which embed a runner on a local store unless a socket is named.
func (t *target) openLocal(store string) (*connection, error) {
	if socket, err := t.namedSocket(); err != nil || socket != "" {
		return remote(socket), err
	}
	o := t.options(store)
	o.SelfContained = true
	return embedded(o)
}

// open connects to the runner that the flags name. Without flags it prefers the installed daemon, and falls back on an
// embedded runner with the user's store.
func (t *target) open() (*connection, error) {
	if socket, err := t.namedSocket(); err != nil || socket != "" {
		return remote(socket), err
	}
	t.OwnLoopback = true // The requests of these commands are the user's own, unlike a file for run.
	if t.StoreDir != "" {
		return embedded(t.options(""))
	}
	if t.ConfigFile == "" && !t.shapesSandboxes() && exists(rpc.DefaultSocket) {
		return remote(rpc.DefaultSocket), nil
	}
	store, err := userStore()
	if err != nil {
		return nil, err
	}
	return embedded(t.options(store))
}

// openDaemon connects to a daemon, and never embeds a runner.
func (t *target) openDaemon() (*connection, error) {
	socket, err := t.namedSocket()
	if t.StoreDir != "" {
		socket = filepath.Join(t.StoreDir, socketInStore)
	}
	return remote(cmp.Or(socket, rpc.DefaultSocket)), err
}

// openExisting is like open, but refuses a --store-dir that is not a store yet, instead of creating one.
func (t *target) openExisting() (*connection, error) {
	if t.StoreDir != "" && t.socket == "" && !isStore(t.StoreDir) {
		return nil, hinted("--store-dir names the directory that holds runs/", "%s is not a store of runs", t.StoreDir)
	}
	return t.open()
}

func userStore() (string, error) {
	state := os.Getenv("XDG_STATE_HOME")
	if !filepath.IsAbs(state) {
		home, err := os.UserHomeDir()
		if err != nil {
			return "", hinted("set $XDG_STATE_HOME, or give --store-dir", "there is no place for the store: %v", err)
		}
		state = filepath.Join(home, ".local", "state")
	}
	return filepath.Join(state, "agent-runner"), nil
}

// openJob connects to the runner that has the job named in args, or that has the latest job if args is empty. It also
// looks for a named job in the local store and in the user's store.
func (t *target) openJob(ctx context.Context, args []string) (*connection, rpc.JobID, error) {
	if len(args) == 0 {
		return t.openLatest(ctx)
	}
	id := rpc.JobID(args[0])
	var others []string
	store, _ := userStore()
	if t.StoreDir == "" {
		others = []string{localStore, store}
	}
	c, err := t.openExisting()
	for _, store := range others {
		if !isStore(store) || !exists(filepath.Join(store, "runs", filepath.Base(args[0]))) {
			continue
		}
		if err == nil {
			if _, err := c.Get(ctx, id); err == nil {
				break
			}
			c.close()
		}
		c, err = embedded(t.options(store))
	}
	return c, id, err
}

func (t *target) openLatest(ctx context.Context) (*connection, rpc.JobID, error) {
	c, err := t.openExisting()
	if err != nil {
		return nil, "", err
	}
	page, err := c.List(ctx, rpc.ListParams{Limit: 1})
	if err == nil && len(page.Jobs) == 0 {
		err = hinted("name a job", "there are no jobs in %s", c.where)
	}
	if err != nil {
		c.close()
		return nil, "", err
	}
	return c, page.Jobs[0].JobID, nil
}
