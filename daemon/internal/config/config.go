// Package config reads the operator's settings, which are a ceiling on every request.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/internal/tomlfile"
	"github.com/agent-runner/agent-runner/rpc"
)

// A Level is an autonomy level, which says how much callers may do.
type Level string

// The autonomy levels.
const (
	ReadOnly   Level = "readonly"
	Supervised Level = "supervised"
	Full       Level = "full"
)

// A Screen says when command strings are screened.
type Screen string

// The operator's choices for the screen.
const (
	ScreenAuto   Screen = "auto" // unless the request switches it off, and nobody has listed programs
	ScreenAlways Screen = "always"
)

// An Isolation is the degree of isolation that the operator requires of a jail.
type Isolation string

// The degrees of isolation.
const (
	IsolationFull    Isolation = "full"
	IsolationReduced Isolation = "reduced"
)

// A Sync is the sync mode, which says when records are flushed to disk.
type Sync string

// The sync modes.
const (
	SyncSoon   Sync = "soon"   // within a second
	SyncAlways Sync = "always" // before each reply
)

// maxScreenedBytes is the longest string that is screened, unless the operator says otherwise.
const maxScreenedBytes = 4096

// Config is the configuration file.
type Config struct {
	Autonomy Autonomy   `toml:"autonomy"`
	Policy   Policy     `toml:"policy"`
	Network  Network    `toml:"network"`
	Limits   rpc.Limits `toml:"limits"`
	Queue    struct {
		Capacity      int `toml:"capacity"`
		MaxConcurrent int `toml:"max_concurrent"`
		DrainSeconds  int `toml:"drain_seconds"`
	} `toml:"queue"`
	// Callers bounds what each caller may hold at once.
	Callers struct {
		MaxConnections int   `toml:"max_connections"`
		MaxHeldMB      int64 `toml:"max_held_mb"`
	} `toml:"callers"`
	Store struct {
		Sync Sync `toml:"sync"`
	} `toml:"store"`
	Workspaces struct {
		MaxPerCaller   int   `toml:"max_per_caller"`
		MaxQuotaMB     int64 `toml:"max_quota_mb"`
		MaxCheckpoints int   `toml:"max_checkpoints"`
	} `toml:"workspaces"`
	Sandboxes Sandboxes `toml:"sandboxes"`
	Images    Images    `toml:"images"`
	Scheduler struct {
		MaxConcurrent int `toml:"max_concurrent"`
		MaxPerCaller  int `toml:"max_per_caller"`
	} `toml:"scheduler"`
	Reliability struct {
		SchedulerRetries  int   `toml:"scheduler_retries"`
		ProviderBackoffMS int64 `toml:"provider_backoff_ms"`
	} `toml:"reliability"`
	Agents map[string]Agent `toml:"agents"`
	HTTP   HTTP             `toml:"http"`
	E2B    E2B              `toml:"e2b"`
	Audit  struct {
		FileMB int64 `toml:"file_mb"`
		Files  int   `toml:"files"`
	} `toml:"audit"`
	Layers struct {
		Max         int `toml:"max"`
		KeepSeconds int `toml:"keep_seconds"`
	} `toml:"layers"`
	// In Retention, zero means no bound.
	Retention struct {
		MaxAgeDays int64 `toml:"max_age_days"`
		MaxTotalMB int64 `toml:"max_total_mb"`
	} `toml:"retention"`
	Jail struct {
		Isolation  Isolation `toml:"isolation"`
		Toolchains []string  `toml:"toolchains"`
	} `toml:"jail"`

	// RootlessProfile is set in the copy for a request whose profile allows no root.
	RootlessProfile bool `toml:"-"`
}

// Autonomy says what callers may run.
type Autonomy struct {
	Level           Level    `toml:"level" json:"level"`
	AllowedCommands []string `toml:"allowed_commands" json:"allowed_commands"`
	// MaxActionsPerHour is each caller's budget. Zero is unlimited.
	MaxActionsPerHour int `toml:"max_actions_per_hour" json:"max_actions_per_hour"`

	// The remaining fields apply only to command strings.
	Screen          Screen   `toml:"screen" json:"screen,omitzero"`
	BlockedCommands []string `toml:"blocked_commands" json:"blocked_commands"`
	WorkspaceOnly   bool     `toml:"workspace_only" json:"workspace_only"`
	// MaxShellBytes is zero if the operator has set no bound. ShellBytes gives the bound that holds.
	MaxShellBytes int `toml:"max_shell_bytes" json:"max_shell_bytes"`
}

// ShellBytes returns the greatest length of a command string that is screened, or of one that is not.
func (a *Autonomy) ShellBytes(screened bool) int {
	if screened {
		return cmp.Or(a.MaxShellBytes, maxScreenedBytes)
	}
	return cmp.Or(a.MaxShellBytes, request.MaxWordBytes)
}

// Policy says which variables a request may set. A name may end in *.
type Policy struct {
	AllowedEnv []string `toml:"allowed_env" json:"allowed_env"`
	DeniedEnv  []string `toml:"denied_env" json:"denied_env"`
}

// Network says what requests may ask to reach.
type Network struct {
	AllowedHosts []string `toml:"allowed_hosts" json:"allowed_hosts"`
	// GitHosts are the hosts that workspace.clone and workspace.git may reach.
	GitHosts []string `toml:"git_hosts" json:"git_hosts"`
	// OwnLoopback lets a request name ports of the loopback too. It is for a user who is their own operator, and has set no list.
	OwnLoopback bool `toml:"-" json:"-"`
}

// Ceilings returns the highest limits that a request may ask for. No field is nil.
func (c *Config) Ceilings() *rpc.Limits { return &c.Limits }

// Default returns the configuration of an empty file.
func Default() *Config {
	c := &Config{
		Autonomy: Autonomy{Level: Supervised, AllowedCommands: []string{rpc.AnyCommand}, Screen: ScreenAuto, WorkspaceOnly: true},
		HTTP:     HTTP{SandboxDomain: string(hosts.Localhost)},
		E2B:      E2B{Backend: rpc.Container},
		Network:  Network{AllowedHosts: []string{"*"}, GitHosts: []string{"github.com", "gitlab.com", "bitbucket.org"}},
		Limits:   request.DefaultCeilings(),
	}
	c.Queue.Capacity, c.Queue.MaxConcurrent = 256, max(8, 2*runtime.NumCPU())
	c.Queue.DrainSeconds, c.Retention.MaxAgeDays, c.Retention.MaxTotalMB = 30, 30, 10_240
	c.Workspaces.MaxPerCaller, c.Workspaces.MaxQuotaMB, c.Workspaces.MaxCheckpoints = 256, 65_536, 100
	c.Scheduler.MaxConcurrent, c.Scheduler.MaxPerCaller = 5, 100
	c.Reliability.SchedulerRetries, c.Reliability.ProviderBackoffMS = 3, 1000
	c.Callers.MaxConnections, c.Callers.MaxHeldMB = 2048, 256
	c.Audit.FileMB, c.Audit.Files = 64, 16
	c.Layers.Max, c.Layers.KeepSeconds = 16, 1800
	c.Images.MaxMBPerCaller = 102_400
	c.Sandboxes.MaxCheckpoints, c.Sandboxes.MaxCheckpointMB = 1000, 102_400
	c.Store.Sync, c.Jail.Isolation = SyncSoon, IsolationFull
	return c
}

// Load reads a configuration file. With no path it returns the defaults.
func Load(path string) (*Config, error) {
	c := Default()
	if path == "" {
		return c, nil
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if err := tomlfile.Decode(path, text, c); err != nil {
		return nil, err
	}
	if err := c.Check(); err != nil {
		// The error is not wrapped, because its *rpc.Error would blame a request.
		return nil, errors.New(path + ": " + err.Error())
	}
	return c, nil
}

// Check verifies the values, and brings them into normal form.
func (c *Config) Check() error {
	for _, err := range []error{
		request.Enum("autonomy.level", &c.Autonomy.Level, Supervised, ReadOnly, Full),
		request.Enum("autonomy.screen", &c.Autonomy.Screen, ScreenAuto, ScreenAlways),
		request.Enum("jail.isolation", &c.Jail.Isolation, IsolationFull, IsolationReduced),
		request.Enum("store.sync", &c.Store.Sync, SyncSoon, SyncAlways),
		request.CheckCommands("autonomy.allowed_commands", c.Autonomy.AllowedCommands),
		request.NormalizeHosts("network.allowed_hosts", c.Network.AllowedHosts),
		request.NormalizeHosts("network.git_hosts", c.Network.GitHosts),
		c.checkAgents(), c.HTTP.check(), c.Images.check(), c.checkE2B(),
	} {
		if err != nil {
			return err
		}
	}
	for _, limit := range request.Limits {
		if ceiling := *limit.Of(c.Ceilings()); ceiling < limit.Min || ceiling > request.MaxLimit {
			return fmt.Errorf("limits.%s: must be from %d to %d, not %d", limit.Name, limit.Min, int64(request.MaxLimit), ceiling)
		}
	}
	if i := slices.IndexFunc(c.Autonomy.BlockedCommands, func(entry string) bool { return strings.TrimSpace(entry) == "" }); i >= 0 {
		return fmt.Errorf("autonomy.blocked_commands[%d]: is empty", i)
	}
	if c.Queue.Capacity < 1 || c.Queue.MaxConcurrent < 1 || c.Scheduler.MaxConcurrent < 1 {
		return errors.New("queue.capacity, queue.max_concurrent and scheduler.max_concurrent must be at least 1")
	}
	// With less, the operator could not reload, or nobody could send a message of the largest size.
	if c.Callers.MaxConnections < 8 || c.Callers.MaxHeldMB < 64 {
		return errors.New("callers.max_connections must be at least 8, and callers.max_held_mb at least 64")
	}
	if c.Audit.FileMB < 1 || c.Audit.Files < 2 {
		return errors.New("audit.file_mb must be at least 1, and audit.files at least 2")
	}
	for key, n := range map[string]struct{ value, most int64 }{
		"autonomy.max_actions_per_hour":          {int64(c.Autonomy.MaxActionsPerHour), 1_000_000},
		"autonomy.max_shell_bytes":               {int64(c.Autonomy.MaxShellBytes), request.MaxWordBytes},
		"queue.drain_seconds":                    {int64(c.Queue.DrainSeconds), 86_400},
		"workspaces.max_per_caller":              {int64(c.Workspaces.MaxPerCaller), 1_000_000},
		"workspaces.max_quota_mb":                {c.Workspaces.MaxQuotaMB, 1 << 24},
		"workspaces.max_checkpoints":             {int64(c.Workspaces.MaxCheckpoints), 100_000},
		"sandboxes.max_per_caller":               {c.Sandboxes.MaxPerCaller, 1_000_000},
		"sandboxes.max_memory_mb":                {c.Sandboxes.MaxMemoryMB, 1 << 30},
		"sandboxes.max_disk_mb":                  {c.Sandboxes.MaxDiskMB, request.MaxLimit},
		"sandboxes.max_checkpoints_per_caller":   {c.Sandboxes.MaxCheckpoints, 1000}, // The helper is asked about all of them in one message.
		"sandboxes.max_checkpoint_mb_per_caller": {c.Sandboxes.MaxCheckpointMB, 1 << 30},
		"images.max_mb_per_caller":               {c.Images.MaxMBPerCaller, 1 << 30},
		"scheduler.max_per_caller":               {int64(c.Scheduler.MaxPerCaller), 100_000},
		"reliability.scheduler_retries":          {int64(c.Reliability.SchedulerRetries), 100},
		"reliability.provider_backoff_ms":        {c.Reliability.ProviderBackoffMS, 3_600_000},
		"callers.max_held_mb":                    {c.Callers.MaxHeldMB, 1 << 20},
		"audit.file_mb":                          {c.Audit.FileMB, 1 << 20},
		"layers.max":                             {int64(c.Layers.Max), 1024},
		"layers.keep_seconds":                    {int64(c.Layers.KeepSeconds), 7 * 86_400},
		"retention.max_age_days":                 {c.Retention.MaxAgeDays, 36_500},
		"retention.max_total_mb":                 {c.Retention.MaxTotalMB, request.MaxLimit},
	} {
		if n.value < 0 || n.value > n.most {
			return fmt.Errorf("%s: must be from 0 to %d, not %d", key, n.most, n.value)
		}
	}
	for i, dir := range c.Jail.Toolchains {
		if !filepath.IsAbs(dir) {
			return fmt.Errorf("jail.toolchains: %q is not an absolute path", dir)
		}
		c.Jail.Toolchains[i] = filepath.Clean(dir)
	}
	return nil
}

// HTTP configures the HTTP transport. Only a daemon reads the files that it names.
type HTTP struct {
	Addr              string   `toml:"addr"`
	TLSCert           string   `toml:"tls_cert"`
	TLSKey            string   `toml:"tls_key"`
	InternalTokenFile string   `toml:"internal_token_file"`
	AllowedOrigins    []string `toml:"allowed_origins"`
	// SandboxDomain is the name beneath which each link to a sandbox's port has a host of its own.
	SandboxDomain string `toml:"sandbox_domain"`
}

var defaultPorts = map[string]string{"http": ":80", "https": ":443"}

// check validates h, and normalises its origins to the form in which browsers send them.
func (h *HTTP) check() error {
	if (h.TLSCert == "") != (h.TLSKey == "") {
		return errors.New("http.tls_cert and http.tls_key go together")
	}
	domain, ok := hosts.Name(h.SandboxDomain)
	if !ok {
		return fmt.Errorf("http.sandbox_domain: %q is not a host name, such as \"sandboxes.example.net\"", h.SandboxDomain)
	}
	h.SandboxDomain = string(domain)
	for i, text := range h.AllowedOrigins {
		u, err := url.Parse(strings.ToLower(strings.TrimSpace(text)))
		if err != nil || u.Scheme == "" || u.Host == "" || strings.Contains(u.Host, "*") || u.User != nil || strings.Trim(u.Path, "/")+u.RawQuery != "" {
			return fmt.Errorf("http.allowed_origins[%d]: %q is not one origin, such as \"https://app.example.org\"", i, text)
		}
		h.AllowedOrigins[i] = u.Scheme + "://" + strings.TrimSuffix(u.Host, defaultPorts[u.Scheme])
	}
	return nil
}
