// Package config reads the helper's root-owned configuration and its profiles.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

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

func (r IDRange) overlaps(other IDRange) bool {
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
	Jail struct {
		Toolchains []string `toml:"toolchains"`
	} `toml:"jail"`
	// Pool bounds the jails that are built ahead.
	Pool struct {
		Size        int `toml:"size"`
		KeepSeconds int `toml:"keep_seconds"`
	} `toml:"pool"`
	Firecracker struct {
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
		Limits:         helperproto.Limits{MemoryMB: 1 << 20, CPUCount: 1024, MaxProcesses: 65_536, DiskMB: 1 << 20},
		Profiles:       Profiles{},
	}
	c.Pool.Size, c.Pool.KeepSeconds = 4, 60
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
	case c.Pool.Size < 0 || c.Pool.Size > 256 || c.Pool.KeepSeconds < 1 || c.Pool.KeepSeconds > 86_400:
		return errors.New("pool.size must be from 0 to 256, and pool.keep_seconds from 1 to 86400")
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
	if !ids.valid() || ids.overlaps(c.imageIDs()) {
		return errors.New("job_ids must have a first and a count, and lie between 1000 and 2147483647, apart from image_ids")
	}
	return nil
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

const (
	// maxProfiles keeps the list of profiles within one message.
	maxProfiles = 128
	// maxBootArgs leaves room for the helper's and Firecracker's own arguments in the kernel's 2,048 bytes.
	maxBootArgs = 1024
)

// A Profile is what the operator offers under a name, to the backends container
// and firecracker. The zero value has every default.
type Profile struct {
	// Image and Kernel are names or digests.
	Image  string `toml:"image"`
	Kernel string `toml:"kernel"`
	// BootArgs are added to the guest kernel's command line.
	BootArgs string `toml:"boot_args"`
	// BootTimeoutSeconds is how long a guest may stay silent, after a boot or a restore.
	BootTimeoutSeconds int64 `toml:"boot_timeout_seconds"`
	// WarmStart restores each guest from a snapshot. Without it, each guest boots.
	WarmStart *bool   `toml:"warm_start"`
	JobIDs    IDRange `toml:"job_ids"`
	// Limits are the profile's ceilings, which must lie within the helper's.
	Limits helperproto.Limits `toml:"limits"`
}

// validate fills in the defaults, and checks the rest.
func (p *Profile) validate(c *Config) error {
	p.Image, p.Kernel = cmp.Or(p.Image, assets.DefaultName), cmp.Or(p.Kernel, assets.DefaultName)
	p.BootTimeoutSeconds, p.WarmStart, p.JobIDs = cmp.Or(p.BootTimeoutSeconds, 30), cmp.Or(p.WarmStart, new(true)), cmp.Or(p.JobIDs, c.JobIDs)
	p.Limits = helperproto.Limits{
		MemoryMB: cmp.Or(p.Limits.MemoryMB, c.Limits.MemoryMB), CPUCount: cmp.Or(p.Limits.CPUCount, c.Limits.CPUCount),
		MaxProcesses: cmp.Or(p.Limits.MaxProcesses, c.Limits.MaxProcesses), DiskMB: cmp.Or(p.Limits.DiskMB, c.Limits.DiskMB),
	}
	switch {
	case p.BootTimeoutSeconds < 1 || p.BootTimeoutSeconds > 180:
		return errors.New("boot_timeout_seconds must be from 1 to 180")
	case len(p.BootArgs) > maxBootArgs || strings.ContainsFunc(p.BootArgs, func(r rune) bool { return r < ' ' || r > '~' }):
		return fmt.Errorf("boot_args must be one line of at most %d ASCII characters", maxBootArgs)
	}
	return cmp.Or(c.checkJobIDs(p.JobIDs), p.Limits.Check(c.Limits))
}

// Profiles are the operator's profiles, by name.
type Profiles map[string]*Profile

func (all Profiles) validate(c *Config) error {
	if all[helperproto.DefaultProfile] == nil {
		all[helperproto.DefaultProfile] = &Profile{}
	}
	if len(all) > maxProfiles {
		return fmt.Errorf("there are more than %d profiles", maxProfiles)
	}
	const alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-"
	for _, name := range slices.Sorted(maps.Keys(all)) {
		if name == "" || len(name) > 64 || strings.Trim(name, alphabet) != "" {
			return fmt.Errorf("profiles.%.80q: a name is 1 to 64 letters, digits, _ and -", name)
		}
		if err := all[name].validate(c); err != nil {
			return fmt.Errorf("profiles.%s: %w", name, err)
		}
	}
	return nil
}

// Find returns the profile of that name, or for an empty name the default profile.
func (all Profiles) Find(name string) (*Profile, error) {
	if p := all[cmp.Or(name, helperproto.DefaultProfile)]; p != nil {
		return p, nil
	}
	return nil, &helperproto.Problem{
		Message: fmt.Sprintf("there is no profile %.80q", name),
		Hint:    "set backend.profile to one of: " + strings.Join(slices.Sorted(maps.Keys(all)), ", "),
	}
}

// Ceilings returns each profile's Limits.
func (all Profiles) Ceilings() map[string]helperproto.Limits {
	ceilings := map[string]helperproto.Limits{}
	for name, p := range all {
		ceilings[name] = p.Limits
	}
	return ceilings
}

// FindAsset looks up an image or a kernel. Its error says how to add one that is missing.
func (c *Config) FindAsset(kind assets.Kind, reference string) (*assets.Asset, error) {
	a, err := assets.In(c.AssetsDir, kind).Find(reference)
	if err == nil {
		return a, nil
	}
	command := map[assets.Kind]string{assets.Image: "agent-runner image import SOURCE", assets.Kernel: "agent-runner image kernel PACKAGE"}[kind]
	problem := &helperproto.Problem{Message: err.Error(), Hint: "the operator can mend that, or remove the " + string(kind) + " and add it again"}
	if _, missing := errors.AsType[*assets.MissingError](err); missing {
		if assets.CheckName(reference) == nil {
			command += " --name " + reference
		}
		problem.Hint = "the operator can add it, as root: " + command
	}
	return nil, problem
}

// VolumesDir returns the directory of the volumes, and of the drives of microVMs that outlast a boot.
func (c *Config) VolumesDir() string { return filepath.Join(c.StateDir, "volumes") }
