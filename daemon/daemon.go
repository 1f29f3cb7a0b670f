// Package daemon runs jobs inside a Go program, with the same code that
// `agent-runner serve` runs. It needs no root, helper or configuration.
//
// The way in is [Open], then [Runner.Client]:
//
//	runner, err := daemon.Open(daemon.Options{StoreDir: "runs"})
//	if err != nil { ... }
//	defer runner.Close()
//	result, err := runner.Client().Run(ctx, &rpc.RunJobRequest{
//		Command: rpc.Command{Argv: []string{"echo", "hello"}},
//	})
//
// A sandbox's first process is agent-runner-guest, if that lies beside the
// program. Otherwise it is the program itself, started again under that name:
// this package then takes over from its init function, and main never runs.
package daemon

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"path/filepath"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/agent-runner/agent-runner/daemon/internal/api/http"
	"github.com/agent-runner/agent-runner/daemon/internal/api/jsonrpc"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/job"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/schedule"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/helper/client"
	"github.com/agent-runner/agent-runner/internal/credential"
	"github.com/agent-runner/agent-runner/jail"
	"github.com/agent-runner/agent-runner/rpc"
)

// An Isolation is how much of a jail a Runner insists on.
type Isolation string

// These are the levels of isolation. The reduced one is for a host without user namespaces.
const (
	IsolationFull    = Isolation(config.IsolationFull)
	IsolationReduced = Isolation(config.IsolationReduced)
)

// Options configure a Runner. Only StoreDir is required.
type Options struct {
	// StoreDir holds the records. It is made if need be, and may be shared.
	StoreDir string
	// ConfigFile is the operator's TOML file. Isolation, Toolchains and QueueCapacity override it.
	ConfigFile string
	Isolation  Isolation
	// Toolchains are further directories that jobs may read and run.
	Toolchains    []string
	QueueCapacity int
	// HelperSocket is the socket of a root helper, which then builds the sandboxes.
	HelperSocket string
	// HelperConfig is for root without a helper: the file with the profiles of
	// the backends container and firecracker. By default it is the installed one.
	HelperConfig string
	// SelfContained keeps a copy of the input in each run's directory, in place of a
	// manifest into the store's shared contents.
	SelfContained bool
	// OwnLoopback lets a request allow a port of the loopback, unless the configuration has a list of hosts.
	// It is for requests that the process's own user writes.
	OwnLoopback bool
	// Log receives the runner's own messages. If it is nil, they are dropped.
	Log *slog.Logger
}

// A Runner runs jobs, and keeps their records in a store.
type Runner struct {
	services  services
	reloading sync.Mutex
	local     *localSandboxes // nil with a helper
	http      atomic.Pointer[http.Server]

	// open ends when the services have stopped, and with it every connection.
	open        context.Context
	hangUp      context.CancelFunc
	connections sync.WaitGroup
	// dialing keeps a connection from being added once Close waits for them.
	dialing sync.Mutex
	pipes   sync.Map // Its keys are the pipes that are being served.
}

// A pipe is a Client's end of a connection.
type pipe struct {
	net.Conn
	hungUp atomic.Bool
	served chan struct{} // closed once its calls have ended
}

func (p *pipe) Close() error {
	p.hungUp.Store(true)
	return p.Conn.Close()
}

var embedder = auth.Caller{Via: store.Via{Door: rpc.DoorEmbedded}}

// Open returns a Runner, which must be closed.
func Open(o Options) (*Runner, error) {
	if o.StoreDir == "" {
		return nil, errors.New("daemon: Options.StoreDir is required")
	}
	c, err := o.config()
	if err != nil {
		return nil, err
	}
	o.Log = cmp.Or(o.Log, slog.New(slog.DiscardHandler))
	s, err := store.Open(o.StoreDir, o.Log)
	if err != nil {
		return nil, err
	}
	r := &Runner{}
	var provider sandbox.Provider = &client.Client{Socket: o.HelperSocket}
	if o.HelperSocket == "" {
		r.local = &localSandboxes{current: r.services.config.Load, store: s, helperConfig: o.HelperConfig, log: o.Log}
		provider = r.local
	}
	if err := r.assemble(&o, c, s, provider, schedule.HostClock{}); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	r.open, r.hangUp = context.WithCancel(context.Background())
	return r, nil
}

func (o *Options) config() (*config.Config, error) {
	c, err := config.Load(o.ConfigFile)
	if err != nil {
		return nil, err
	}
	c.Jail.Isolation = cmp.Or(config.Isolation(o.Isolation), c.Jail.Isolation)
	c.Queue.Capacity = cmp.Or(o.QueueCapacity, c.Queue.Capacity)
	c.Network.OwnLoopback = o.OwnLoopback && slices.Equal(c.Network.AllowedHosts, []string{"*"})
	for _, dir := range o.Toolchains {
		if dir, err = filepath.Abs(dir); err != nil {
			return nil, err
		}
		c.Jail.Toolchains = append(c.Jail.Toolchains, dir)
	}
	if err := c.Check(); err != nil {
		return nil, err
	}
	if o.HelperSocket != "" && (c.Jail.Isolation != config.IsolationFull || len(c.Jail.Toolchains) > 0) {
		return nil, errors.New("with a helper, isolation is full, and toolchains are set in the helper's own configuration")
	}
	for _, dir := range c.Jail.Toolchains {
		if err := jail.CheckToolchain(dir); err != nil {
			return nil, err
		}
	}
	return c, nil
}

// reload applies the configuration file as it is now. If the file is wrong, the old configuration stays.
func (r *Runner) reload(o *Options) error {
	r.reloading.Lock()
	defer r.reloading.Unlock()
	c, err := r.reread(o)
	if err != nil {
		r.services.Log.Error("kept the old configuration", "cause", err)
		return fault.New(rpc.CodeInvalid, "mend the file, and reload again", "the old configuration stays in force: %v", err)
	}
	r.services.reconfigure(c)
	r.services.Log.Info("reloaded the configuration")
	return nil
}

// reread returns the new configuration, once the HTTP server has taken it.
func (r *Runner) reread(o *Options) (*config.Config, error) {
	if o.ConfigFile == "" {
		return nil, errors.New("the runner was started without a configuration file, so using one takes a restart")
	}
	c, err := o.config()
	switch old, server := r.services.Config(), r.http.Load(); {
	case err != nil:
	case !reflect.DeepEqual(c.Jail, old.Jail):
		err = errors.New("a change to [jail] takes a restart")
	case server != nil:
		err = server.Reconfigure(c)
	case c.HTTP.Addr != old.HTTP.Addr:
		err = errors.New("a change to http.addr takes a restart")
	}
	return c, err
}

// Client returns a client whose calls stay in this process, as its user's.
func (r *Runner) Client() *rpc.Client {
	return rpc.NewClientFunc(func(context.Context) (net.Conn, error) {
		r.dialing.Lock()
		defer r.dialing.Unlock()
		if r.open.Err() != nil {
			return nil, errors.New("daemon: the Runner is closed")
		}
		ours, theirs := net.Pipe()
		p := &pipe{Conn: theirs, served: make(chan struct{})}
		r.pipes.Store(p, nil)
		r.connections.Go(func() {
			jsonrpc.Serve(r.open, ours, r.services.Server, embedder)
			r.pipes.Delete(p)
			close(p.served)
		})
		return p, nil
	})
}

// ReplayFolder runs the job that a run's directory records, which need not be in
// this Runner's store, and compares the results. It is ReplayWithMounts with no mounts.
func (r *Runner) ReplayFolder(ctx context.Context, dir string, secrets ...rpc.Secret) (*rpc.RunJobResult, error) {
	return r.ReplayWithMounts(ctx, dir, nil, secrets...)
}

// ReplayWithMounts is like ReplayFolder. The record may be anyone's, so of its mounts the job gets only those whose
// sources are offered. It does without an optional one that is not, and is refused for any other.
func (r *Runner) ReplayWithMounts(ctx context.Context, dir string, offered []rpc.Mount, secrets ...rpc.Secret) (*rpc.RunJobResult, error) {
	return r.services.Jobs.ReplayDir(ctx, embedder, store.Dir(dir), secrets, func(recorded []rpc.Mount) (given []rpc.Mount, _ error) {
		for _, m := range recorded {
			if i := slices.IndexFunc(offered, func(o rpc.Mount) bool { return o.Source == m.Source }); i >= 0 {
				m.Hidden = offered[i].Hidden
				given = append(given, m)
			} else if !m.Optional {
				return nil, fault.New(rpc.CodePathDenied, "if the job may read that, give replay --mount with it", "the job had the directory %.200q of the host", m.Source)
			}
		}
		return given, nil
	})
}

// NamesLoopback reports whether an entry of policy.allowed_hosts is one that Options.OwnLoopback concerns.
func NamesLoopback(entry string) bool {
	p, err := hosts.Parse(entry)
	return err == nil && slices.Contains(hosts.Loopback, p.Host)
}

// Close interrupts the jobs that have not ended, and waits until their sandboxes
// are gone and their records are on the disk.
func (r *Runner) Close() error {
	now, cancel := context.WithCancel(context.Background())
	cancel()
	r.services.store.Hurry() // The disk works while the sandboxes are destroyed.
	r.awaitHangUps()
	r.services.shutdown(now)
	r.dialing.Lock()
	r.hangUp()
	r.dialing.Unlock()
	r.connections.Wait()
	return errors.Join(r.local.close(), r.services.close())
}

// awaitHangUps lets the job of a call that was given up end as cancelled, before a shutdown interrupts it.
func (r *Runner) awaitHangUps() {
	for key := range r.pipes.Range {
		if p, _ := key.(*pipe); p.hungUp.Load() {
			<-p.served
		}
	}
}

// ParseRequest reads a request as the daemon would: strictly, with an
// *rpc.Error that names the field. It does not fill in defaults.
func ParseRequest(data []byte) (*rpc.RunJobRequest, error) { return request.Parse(data) }

// IsToken reports whether a variable's value is plainly a credential, and so belongs among a request's secrets.
func IsToken(name, value string) bool { return credential.IsToken(name, value) }

// Validate does what Client.Validate does, under o's configuration and with no store.
func Validate(o Options, r *rpc.RunJobRequest) (*rpc.Validation, error) {
	c, err := o.config()
	if err != nil {
		return nil, err
	}
	return job.Validate(sandbox.UnderProfile(context.Background(), &localSandboxes{helperConfig: o.HelperConfig}, c, r), r)
}
