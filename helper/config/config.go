// Package config reads the helper's root-owned configuration and its profiles.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/rootonly"
	"github.com/agent-runner/agent-runner/internal/tomlfile"
	"github.com/agent-runner/agent-runner/jail"
)

// InstalledPath is where the package puts the helper's configuration.
const InstalledPath = "/etc/agent-runner/helper.toml"

// An IDRange is a run of host ids that belong to no user or group. Each live
// sandbox has one of them to itself, as its uid and its gid.
type IDRange struct {
	First int `toml:"first"`
	Count int `toml:"count"`
}

// Contains reports whether id lies in the range.
func (r IDRange) Contains(id int) bool { return id >= r.First && id-r.First < r.Count }

// Overlaps reports whether the ranges have an id in common.
func (r IDRange) Overlaps(other IDRange) bool {
	return r.Contains(other.First) || other.Contains(r.First)
}

func (r IDRange) valid() bool { return r.First >= 1000 && r.Count >= 1 && r.Count <= 1<<31-r.First }

// Config is the helper's configuration. All that the helper does with paths and
// ids comes from here, and nothing from the daemon.
type Config struct {
	// DaemonUser is the name or uid of the one user that may connect.
	DaemonUser string `toml:"daemon_user"`
	Socket     string `toml:"socket"`
	// PublicSocket is the daemon's socket. The helper acts only for callers who are connected to it.
	PublicSocket string `toml:"public_socket"`
	StateDir     string `toml:"state_dir"`
	// AssetsDir holds the images and kernels. By default it lies in StateDir.
	AssetsDir string `toml:"assets_dir"`
	// WorkspaceRoots are the directories beneath which callers' files may be read.
	WorkspaceRoots []string `toml:"workspace_roots"`
	// WritableRoots are those beneath which callers' directories may be mounted writable.
	WritableRoots []string `toml:"writable_roots"`
	JobIDs        IDRange  `toml:"job_ids"`
	// ImageIDs stand for the owners of an image's files.
	ImageIDs struct {
		First int `toml:"first"`
	} `toml:"image_ids"`
	// SandboxIDs are for sandboxes with users. Each has a run of jail.ImageIDs to itself.
	SandboxIDs IDRange `toml:"sandbox_ids"`
	Jail       struct {
		Toolchains []string `toml:"toolchains"`
	} `toml:"jail"`
	// Pool bounds the jails that are built ahead.
	Pool struct {
		Size        int `toml:"size"`
		KeepSeconds int `toml:"keep_seconds"`
	} `toml:"pool"`
	// ClaimSeconds is how long a live sandbox runs without a daemon.
	ClaimSeconds int `toml:"claim_seconds"`
	Firecracker  struct {
		// Binary and Jailer are paths, or names on the helper's PATH.
		Binary       string `toml:"binary"`
		Jailer       string `toml:"jailer"`
		MaxSnapshots int    `toml:"max_snapshots"`
	} `toml:"firecracker"`
	// Limits are the ceilings of every sandbox.
	Limits   helperproto.Limits `toml:"limits"`
	Profiles Profiles           `toml:"profiles"`

	// DaemonUID is the uid of DaemonUser, once FindDaemon has run.
	DaemonUID int `toml:"-"`
}

// Default returns the configuration of an empty file, before Validate.
func Default() Config {
	c := Config{
		DaemonUser:     "agent-runner",
		Socket:         "/run/agent-runner-helper/helper.sock",
		PublicSocket:   "/run/agent-runner/agent-runner.sock",
		StateDir:       "/var/lib/agent-runner-helper",
		WorkspaceRoots: []string{"/home", "/root", "/srv", "/tmp", "/var/tmp", "/opt", "/mnt", "/data", "/work", "/workspace", "/builds", "/nix", "/gnu"},
		WritableRoots:  []string{},
		JobIDs:         IDRange{0x7000_0000, 16_384},
		SandboxIDs:     IDRange{0x7200_0000, 3070 * jail.ImageIDs},
		Limits:         helperproto.Limits{MemoryMB: 1 << 20, CPUCount: 1024, MaxProcesses: 65_536, DiskMB: 1 << 20},
		Profiles:       Profiles{},
	}
	c.Pool.Size, c.Pool.KeepSeconds, c.ClaimSeconds = 4, 60, 300
	c.ImageIDs.First = 0x7080_0000
	c.Firecracker.Binary, c.Firecracker.Jailer, c.Firecracker.MaxSnapshots = "firecracker", "jailer", 16
	return c
}

// Load reads a file that only root can write. With no path it reads
// InstalledPath, or gives the defaults if there is none.
func Load(path string) (*Config, error) {
	var text []byte
	f, err := rootonly.Open(cmp.Or(path, InstalledPath))
	if err == nil {
		defer f.Close()
		text, err = io.ReadAll(f)
	}
	if err != nil && (path != "" || !errors.Is(err, fs.ErrNotExist)) {
		return nil, err
	}
	path = cmp.Or(path, InstalledPath)
	c := Default()
	if err := tomlfile.Decode(path, text, &c); err != nil {
		return nil, err
	}
	if err := c.Validate(); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return &c, nil
}

// Validate fills in what follows from other settings, and checks them all.
func (c *Config) Validate() error {
	c.AssetsDir = cmp.Or(c.AssetsDir, filepath.Join(c.StateDir, "assets"))
	paths := map[string][]string{
		"socket": {c.Socket}, "public_socket": {c.PublicSocket}, "state_dir": {c.StateDir}, "workspace_roots": c.WorkspaceRoots, "writable_roots": c.WritableRoots,
	}
	if filepath.IsAbs(c.StateDir) {
		paths["assets_dir"] = []string{c.AssetsDir}
	}
	for key, paths := range paths {
		for _, path := range paths {
			if !filepath.IsAbs(path) {
				return fmt.Errorf("%s: %q is not an absolute path", key, path)
			}
		}
	}
	for i, dir := range c.Jail.Toolchains {
		c.Jail.Toolchains[i] = filepath.Clean(dir)
	}
	switch {
	case !c.imageIDs().valid():
		return fmt.Errorf("image_ids: the %d ids from first on must lie between 1000 and 2147483647", jail.ImageIDs)
	case !c.SandboxIDs.valid() || c.SandboxIDs.Count < jail.ImageIDs:
		return fmt.Errorf("sandbox_ids must have a first and a count of at least %d, and lie between 1000 and 2147483647", jail.ImageIDs)
	case c.Pool.Size < 0 || c.Pool.Size > 256 || c.Pool.KeepSeconds < 1 || c.Pool.KeepSeconds > 86_400:
		return errors.New("pool.size must be from 0 to 256, and pool.keep_seconds from 1 to 86400")
	case c.ClaimSeconds < 0 || c.ClaimSeconds > 86_400:
		return errors.New("claim_seconds must be from 0 to 86400")
	case c.Firecracker.MaxSnapshots < 1:
		return errors.New("firecracker.max_snapshots must be at least 1; a profile can do without, by warm_start = false")
	}
	if err := c.checkJobIDs(c.JobIDs); err != nil {
		return err
	}
	if err := c.Limits.Check(helperproto.Limits{MemoryMB: 1 << 40, CPUCount: 1 << 20, MaxProcesses: 1 << 22, DiskMB: 1 << 24}); err != nil {
		return err
	}
	return c.Profiles.validate(c)
}

func (c *Config) imageIDs() IDRange { return IDRange{c.ImageIDs.First, jail.ImageIDs} }

func (c *Config) checkJobIDs(ids IDRange) error {
	if !ids.valid() || ids.Overlaps(c.imageIDs()) {
		return errors.New("job_ids must have a first and a count, and lie between 1000 and 2147483647, apart from image_ids")
	}
	return nil
}

// IsTaken reports whether any of some ids is the daemon's, a job's, or stands for an image's owner.
func (c *Config) IsTaken(ids IDRange) bool {
	taken := ids.Contains(c.DaemonUID) || ids.Overlaps(c.JobIDs) || ids.Overlaps(c.imageIDs())
	for _, p := range c.Profiles {
		taken = taken || ids.Overlaps(p.JobIDs)
	}
	return taken
}

// MayMount refuses a caller's file or directory, by the path at which it really lies.
func (c *Config) MayMount(actual string, writable bool) error {
	switch {
	case fstree.Within(actual, c.StateDir) || fstree.Within(c.StateDir, actual):
		return errors.New("it overlaps the helper's state_dir")
	case writable && !fstree.Within(actual, c.WritableRoots...):
		return errors.New("it is outside the helper's writable_roots")
	case !writable && !fstree.Within(actual, c.WorkspaceRoots...):
		return errors.New("it is outside the helper's workspace_roots")
	}
	return nil
}

// FindDaemon looks up the user that the helper serves.
func (c *Config) FindDaemon() (err error) {
	if c.DaemonUID, err = lookupUser(c.DaemonUser); err != nil {
		return fmt.Errorf("daemon_user: %w", err)
	}
	if c.DaemonUID == 0 {
		return errors.New("daemon_user must not be root")
	}
	taken := c.JobIDs.Contains(c.DaemonUID) || c.imageIDs().Contains(c.DaemonUID)
	for _, p := range c.Profiles {
		taken = taken || p.JobIDs.Contains(c.DaemonUID)
	}
	if taken {
		return errors.New("job_ids and image_ids must not hold the daemon's uid")
	}
	return nil
}

// PrepareState makes StateDir, checks that only root can change it, and resolves its symlinks.
func (c *Config) PrepareState() error {
	err := os.MkdirAll(c.StateDir, 0o700)
	if err == nil {
		err = sys.Access(c.StateDir, unix.W_OK)
	}
	if errors.Is(err, unix.EROFS) {
		return fmt.Errorf("state_dir: %s is read-only; under systemd, add it to the unit's ReadWritePaths=", c.StateDir)
	}
	if err != nil {
		return err
	}
	if c.StateDir, err = rootonly.Path(c.StateDir); err != nil {
		return fmt.Errorf("state_dir: %w", err)
	}
	return nil
}

func lookupUser(name string) (int, error) {
	if uid, err := strconv.ParseUint(name, 10, 32); err == nil {
		return int(uid), nil
	}
	u, err := user.Lookup(name)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(u.Uid)
}

// FindKernel looks up a guest kernel. Its error says how to add one that is missing.
func (c *Config) FindKernel(reference string) (*assets.Asset, error) {
	a, err := assets.In(c.AssetsDir, assets.Kernel).Find(reference)
	if err == nil {
		return a, nil
	}
	problem := &helperproto.Problem{Message: err.Error(), Hint: "the operator can mend that, or remove the kernel and add it again"}
	if _, missing := errors.AsType[*assets.MissingError](err); missing {
		problem.Hint = "the operator can add it, as root: agent-runner image kernel PACKAGE"
		if assets.CheckName(reference) == nil {
			problem.Hint += " --name " + reference
		}
	}
	return nil, problem
}

// Layers returns the store of the images' layers.
func (c *Config) Layers() assets.Layers {
	return assets.Layers{AssetsDir: c.AssetsDir, StateDir: c.StateDir}
}

// VolumesDir returns the directory of the volumes, and of the drives that outlast a sandbox's processes.
func (c *Config) VolumesDir() string { return filepath.Join(c.StateDir, "volumes") }
