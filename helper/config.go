package helper

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/agent-runner/agent-runner/internal/tomlfile"
)

// Config is the helper's configuration. All that the helper does with paths and
// ids comes from here, and nothing from the daemon.
type Config struct {
	// DaemonUser is the name or uid of the one user that may connect.
	DaemonUser string `toml:"daemon_user"`
	Socket     string `toml:"socket"`
	// PublicSocket is the daemon's. Only its connections can lend their rights.
	PublicSocket string `toml:"public_socket"`
	StateDir     string `toml:"state_dir"`
	// WorkspaceRoots are the folders beneath which callers' files may be read.
	WorkspaceRoots []string `toml:"workspace_roots"`
	JobIDs         IDRange  `toml:"job_ids"`
	Jail           struct {
		Toolchains []string `toml:"toolchains"`
	} `toml:"jail"`
	// Limits are ceilings.
	Limits Limits `toml:"limits"`

	daemonUID int
}

func defaultConfig() Config {
	return Config{
		DaemonUser:     "agent-runner",
		Socket:         "/run/agent-runner-helper/helper.sock",
		PublicSocket:   "/run/agent-runner/agent-runner.sock",
		StateDir:       "/var/lib/agent-runner-helper",
		WorkspaceRoots: []string{"/home", "/root", "/srv", "/tmp", "/var/tmp", "/opt", "/mnt", "/data", "/work", "/workspace", "/builds"},
		JobIDs:         defaultIDs,
		Limits:         Limits{MemoryMB: 1 << 20, CPUCount: 1024, MaxProcesses: 65_536, DiskMB: 1 << 20},
	}
}

// LoadConfig reads a file that only root can write.
func LoadConfig(path string) (*Config, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if err := checkRootOnly(f); err != nil {
		return nil, err
	}
	text, err := io.ReadAll(f)
	if err != nil {
		return nil, err
	}
	c := defaultConfig()
	if err := tomlfile.Decode(path, text, &c); err != nil {
		return nil, err
	}
	if err := c.check(); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return &c, nil
}

func checkRootOnly(f *os.File) error {
	var st syscall.Stat_t
	if err := syscall.Fstat(int(f.Fd()), &st); err != nil {
		return err
	}
	if st.Uid != 0 || st.Mode&0o022 != 0 {
		return fmt.Errorf("%s must belong to root, and be writable by nobody else", f.Name())
	}
	return nil
}

// checkRootPath verifies that nobody but root can replace what is at path.
func checkRootPath(path string) error {
	path, err := filepath.EvalSymlinks(path)
	for ; err == nil; path = filepath.Dir(path) {
		var st syscall.Stat_t
		if err = syscall.Stat(path, &st); err == nil && (st.Uid != 0 || st.Mode&0o022 != 0 && st.Mode&syscall.S_ISVTX == 0) {
			err = fmt.Errorf("%s must belong to root, and be writable by nobody else", path)
		}
		if path == "/" {
			break
		}
	}
	return err
}

func (c *Config) check() (err error) {
	if c.daemonUID, err = lookupUser(c.DaemonUser); err != nil {
		return fmt.Errorf("daemon_user: %w", err)
	}
	if c.daemonUID == 0 {
		return errors.New("daemon_user must not be root")
	}
	if ids := c.JobIDs; ids.First < 1000 || ids.Count < 1 || ids.Count > 1<<31-ids.First || ids.contains(c.daemonUID) {
		return errors.New("job_ids must lie between 1000 and 2147483647, and not hold the daemon's uid")
	}
	for key, paths := range map[string][]string{
		"socket": {c.Socket}, "public_socket": {c.PublicSocket}, "state_dir": {c.StateDir}, "workspace_roots": c.WorkspaceRoots,
	} {
		for _, path := range paths {
			if !filepath.IsAbs(path) {
				return fmt.Errorf("%s: %q is not an absolute path", key, path)
			}
		}
	}
	for i, dir := range c.Jail.Toolchains {
		c.Jail.Toolchains[i] = filepath.Clean(dir)
	}
	return c.Limits.check(Limits{MemoryMB: 1 << 40, CPUCount: 1 << 20, MaxProcesses: 1 << 22, DiskMB: 1 << 24})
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
