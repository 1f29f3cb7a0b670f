package request

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/jail/layout"
	"github.com/agent-runner/agent-runner/rpc"
)

// maxEnvironmentBytes bounds a request's environment, and so do its mounts, as JSON.
const maxEnvironmentBytes = 1 << 20

// cleanAbsolute checks that *given is an absolute path, and cleans it.
func cleanAbsolute(field string, given *string) error {
	if !path.IsAbs(*given) || len(*given) > fstree.MaxShortPath || strings.Contains(*given, "\x00") {
		return fault.Invalid(field, "%.200q is not an absolute path", *given)
	}
	*given = path.Clean(*given)
	return nil
}

// cleanTarget is like cleanAbsolute, for a path at which the sandbox is to get something.
func cleanTarget(field string, given *string) error {
	if err := cleanAbsolute(field, given); err != nil {
		return err
	}
	if err := layout.CheckTarget(*given); err != nil {
		return fault.Invalid(field, "%v", err)
	}
	return nil
}

func normalizeMounts(r *rpc.RunJobRequest) error {
	if len(r.Mounts) > helperproto.MaxSources/2 { // A directory that is worked in directly takes some too.
		return fault.TooLarge("mounts", helperproto.MaxSources/2, "elements")
	}
	var sources, targets []string
	for i := range r.Mounts {
		m, field := &r.Mounts[i], fmt.Sprintf("mounts[%d]", i)
		if err := normalizeMount(field, m); err != nil {
			return err
		}
		if slices.Contains(targets, m.Target) || m.Target == OwnPath(&r.Workspace) {
			return fault.Invalid(field+".target", "%.200q has the workspace or another mount", m.Target)
		}
		sources, targets = append(sources, m.Source), append(targets, m.Target)
	}
	if len(r.Mounts) == 0 {
		r.Mounts = nil
		return nil
	}
	return first(checkSize("the mounts' sources", sources, helperproto.MaxSourceBytes/2), checkSize("mounts", r.Mounts, maxEnvironmentBytes))
}

func checkSize[T any](field string, value T, most int) error {
	if text, _ := codec.Marshal(&value); len(text) > most { // Plain data always encodes.
		return fault.TooLarge(field, int64(most), "bytes")
	}
	return nil
}

func normalizeMount(field string, m *rpc.Mount) error {
	if err := cleanAbsolute(field+".source", &m.Source); err != nil {
		return err
	}
	if inHome, found := strings.CutPrefix(m.Target, "~/"); found {
		m.Target = layout.HomePath + "/" + inHome
	} else if m.Target == "" {
		m.Target = m.Source
	}
	if m.Writable && (m.PrivateWrites || len(m.Hidden) > 0) {
		return fault.Invalid(field+".writable", "goes with neither private_writes nor hidden")
	}
	return first(cleanTarget(field+".target", &m.Target), normalizeList(field+".hidden", &m.Hidden, func(at string, hidden *string) error {
		if *hidden = path.Clean(*hidden); !fstree.ValidShortPath(*hidden) {
			return fault.Invalid(at, "%.200q must be a relative path inside the source", *hidden)
		}
		return nil
	}))
}

func normalizeEnvironment(e *rpc.Environment) error {
	if e.Path == nil && e.Variables == nil && e.Links == nil && e.Files == nil && e.Home+e.Authorities+e.Umask+e.Cache == "" && e.Git == (rpc.GitSettings{}) {
		return nil
	}
	if _, isValid := Umask(e); e.Umask != "" && !isValid {
		return fault.Invalid("environment.umask", "%.80q is not an octal number from 000 to 077", e.Umask)
	}
	if e.Home != "" {
		if err := cleanTarget("environment.home", &e.Home); err != nil {
			return err
		}
	}
	for _, key := range slices.Sorted(maps.Keys(e.Variables)) {
		if key == "" || key == "PATH" || strings.Contains(key, "=") || strings.Contains(key+e.Variables[key], "\x00") || len(key)+1+len(e.Variables[key]) > MaxWordBytes {
			return fault.Invalid("environment.variables", "%.80q is no variable that can be set there", key)
		}
	}
	for field, byPath := range map[string]map[string]string{"environment.links": e.Links, "environment.files": e.Files} {
		for _, given := range slices.Sorted(maps.Keys(byPath)) {
			cleaned := given
			if err := cleanTarget(field, &cleaned); err != nil {
				return err
			}
			if cleaned != given || layout.Within(given, layout.WorkspacePath) {
				return fault.Invalid(field, "%.200q must be a clean path outside the workspace", given)
			}
		}
	}
	return first(checkSize("environment", e, maxEnvironmentBytes), normalizeList("environment.path", &e.Path, func(field string, dir *string) error {
		if strings.Contains(*dir, ":") {
			return fault.Invalid(field, "%.200q holds a colon", *dir)
		}
		return cleanAbsolute(field, dir)
	}))
}

// Umask returns the umask that an environment asks for, and whether it names a valid one. No umask takes the owner's own rights.
func Umask(e *rpc.Environment) (mask int, isValid bool) {
	parsed, err := strconv.ParseUint(e.Umask, 8, 6)
	return int(parsed), err == nil
}

// CheckGit returns an error for settings that are too large.
func CheckGit(field string, git *rpc.GitSettings) error {
	return checkSize(field, git, maxEnvironmentBytes)
}
