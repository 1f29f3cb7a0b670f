package guestagent

import (
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/guest-agent/internal/inner"
	"github.com/agent-runner/agent-runner/guest-agent/internal/network"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/rootfs"
)

// adopt adds the caller's environment to the sandbox's. It returns the files that the variables then name.
func adopt(jail *inner.Jail, setup *guestproto.Setup) keptFiles {
	env, e := jail.Env, &setup.Environment
	if e.HasUmask {
		jail.Umask = e.Umask
	}
	for _, setting := range e.Variables {
		key, value, _ := strings.Cut(setting, "=")
		env[key] = value
	}
	if len(e.Path) > 0 {
		var path []string
		for _, dir := range slices.Concat(jail.ToolchainPath, e.Path, filepath.SplitList(env["PATH"])) {
			if !slices.Contains(path, dir) {
				path = append(path, dir)
			}
		}
		env["PATH"] = strings.Join(path, ":")
	}
	kept := keptFiles(network.Trust(setup.Network.Authority, e.Authorities, jail.KeptDir(), env, jail.Plan.Image.HasUsers()))
	keep := func(name, text string) (path string) {
		path = filepath.Join(jail.KeptDir(), ".agent-runner-"+name)
		kept[path] = []byte(text)
		return path
	}
	config := e.GitConfig
	if e.GitIgnore != "" {
		config += "[core]\nexcludesFile = \"" + keep("gitignore", e.GitIgnore) + "\"\n"
	}
	if e.GitAttributes != "" {
		config += "[core]\nattributesFile = \"" + keep("gitattributes", e.GitAttributes) + "\"\n"
	}
	if config != "" {
		env["GIT_CONFIG_SYSTEM"] = keep("gitconfig", config)
		delete(env, "GIT_CONFIG_NOSYSTEM")
	}
	return kept
}

// environment returns the variables of one process as KEY=VALUE. user is nil in a sandbox without users.
func environment(jail *inner.Jail, start *guestproto.Start, user *rootfs.User) (env []string) {
	if start.Layers { // An image's variables could change how Go runs it.
		return nil
	}
	merged := variables(jail, start, user)
	for _, key := range slices.Sorted(maps.Keys(merged)) {
		env = append(env, key+"="+merged[key])
	}
	return env
}

func variables(jail *inner.Jail, start *guestproto.Start, user *rootfs.User) map[string]string {
	merged := map[string]string{}
	if user != nil {
		merged["HOME"] = user.Home
	}
	if user != nil && user.Name != "" {
		merged["USER"], merged["LOGNAME"] = user.Name, user.Name
	}
	maps.Copy(merged, jail.Env)
	home := merged["HOME"]
	merged["PWD"], _ = jail.Locate(start.Cwd)
	if start.Terminal != (guestproto.Size{}) {
		merged["TERM"] = "xterm-256color"
	}
	for _, setting := range start.InHome {
		key, path, _ := strings.Cut(setting, "=")
		merged[key] = filepath.Join(home, path)
	}
	for _, setting := range start.Env {
		key, value, _ := strings.Cut(setting, "=")
		merged[key] = value
	}
	if start.WatchedMemory > 0 {
		merged["JAVA_TOOL_OPTIONS"] = strings.TrimSpace(javaHeapFor(start.WatchedMemory) + " " + merged["JAVA_TOOL_OPTIONS"])
	}
	return merged
}

// javaHeapFor returns the option with which Java takes the heap that it would in a cgroup of that size: a quarter.
func javaHeapFor(limit int64) string {
	var host unix.Sysinfo_t
	_ = unix.Sysinfo(&host) // It fails only on a bad address.
	share := min(float64(limit)/float64(host.Totalram*uint64(host.Unit)), 1)
	return "-XX:MaxRAMPercentage=" + strconv.FormatFloat(25*share, 'f', 4, 64)
}
