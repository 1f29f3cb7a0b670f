package gitrepo

import (
	"cmp"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// maxIncludes bounds the files that one configuration file includes.
const maxIncludes = 32

// A User says where to find the git settings that apply to all repositories. The zero value has no such settings.
type User struct {
	Home string
	// ConfigHome is $XDG_CONFIG_HOME, if that is set.
	ConfigHome string
	// System and Global, unless empty, replace the usual configuration files.
	System, Global string
}

// CurrentUser returns the User that the environment names.
func CurrentUser() User {
	u := User{os.Getenv("HOME"), os.Getenv("XDG_CONFIG_HOME"), os.Getenv("GIT_CONFIG_SYSTEM"), os.Getenv("GIT_CONFIG_GLOBAL")}
	if isTrue(os.Getenv("GIT_CONFIG_NOSYSTEM")) {
		u.System = os.DevNull
	}
	return u
}

func isTrue(value string) bool {
	return slices.Contains([]string{"true", "yes", "on", "1"}, strings.ToLower(value))
}

func (u User) ownDir() string { return path.Join(cmp.Or(u.ConfigHome, u.Home+"/.config"), "git") }

// configs returns the user's configuration files, in the order in which git reads them.
func (u User) configs() []string {
	system := cmp.Or(u.System, "/etc/gitconfig")
	switch {
	case u.Global != "":
		return []string{system, u.Global}
	case u.Home == "":
		return nil
	}
	return []string{system, u.ownDir() + "/config", u.Home + "/.gitconfig"}
}

// Preferences are what a User has set for all repositories.
type Preferences struct {
	// Settings has those of included files in their places.
	Settings []Setting
	// Ignore and Attributes are the texts of the user's files with those rules.
	Ignore, Attributes string
}

// Preferences returns those that hold in the Tree's directory.
func (t *Tree) Preferences() (p Preferences, err error) {
	workTree, gitDir := t.top, t.top+"/.git"
	if repo := t.directory(t.top).repo; repo != nil {
		workTree, gitDir = repo.workTree, repo.gitDir
	}
	if p.Settings, err = t.readConfigs(t.user.configs(), gitDir); err != nil {
		return p, err
	}
	if p.Ignore, err = t.files.read(t.namedFile(p.Settings, "excludesfile", "ignore", workTree), 0, maxText); err != nil {
		return p, err
	}
	p.Attributes, err = t.files.read(t.namedFile(p.Settings, "attributesfile", "attributes", workTree), 0, maxText)
	return p, err
}

// Configuration returns the settings that hold in the Tree's directory, the repository's own too, and the files that git looks for them in.
func (t *Tree) Configuration() (files []string, all []Setting, err error) {
	if repo := t.directory(t.top).repo; repo != nil {
		t.configsRead = nil
		all, err = t.readConfigs(t.configsOf(repo.gitDir), repo.gitDir)
	}
	return t.configsRead, all, err
}

func (t *Tree) configsOf(gitDir string) []string {
	return append(t.user.configs(), t.commonDir(gitDir)+"/config", gitDir+"/config.worktree")
}

func coreValue(all []Setting, key string) (value string, found bool) {
	for _, s := range slices.Backward(all) {
		if s.Section == "core" && s.Key == key {
			return s.Value, true
		}
	}
	return "", false
}

// namedFile returns the path that a key of [core] names, or else that of the user's file of the usual name, or "".
func (t *Tree) namedFile(all []Setting, key, usual, workTree string) string {
	if named, found := coreValue(all, key); found {
		return Resolve(workTree, t.expandHome(named))
	}
	if t.user.Home == "" {
		return ""
	}
	return path.Join(t.user.ownDir(), usual)
}

// readConfigs returns the settings of configuration files, and of the files that they include for gitDir.
func (t *Tree) readConfigs(files []string, gitDir string) (all []Setting, err error) {
	for _, file := range files {
		if all, err = t.appendConfig(all, file, gitDir, new(int)); err != nil {
			return nil, err
		}
	}
	return all, nil
}

func (t *Tree) appendConfig(all []Setting, file, gitDir string, includes *int) ([]Setting, error) {
	t.configsRead = append(t.configsRead, file)
	content, err := t.files.read(file, 0, maxText)
	if err != nil {
		return nil, err
	}
	for setting := range Settings(content) {
		switch {
		case setting.Section != "include" && setting.Section != "includeif":
			all = append(all, setting)
		case setting.Key != "path" || *includes >= maxIncludes:
		case setting.Section == "include" || t.conditionMet(setting.Subsection, file, gitDir):
			*includes++
			if all, err = t.appendConfig(all, Resolve(path.Dir(file), t.expandHome(setting.Value)), gitDir, includes); err != nil {
				return nil, err
			}
		}
	}
	return all, nil
}

// conditionMet reports whether the condition of an includeIf in file is met.
func (t *Tree) conditionMet(condition, file, gitDir string) bool {
	if pattern, found := strings.CutPrefix(condition, "hasconfig:remote.*.url:"); found {
		return t.hasRemote(pattern, gitDir)
	}
	kind, pattern, _ := strings.Cut(condition, ":")
	if strings.HasSuffix(pattern, "/") {
		pattern += "**"
	}
	if kind == "onbranch" {
		branch, found := strings.CutPrefix(t.files.line(gitDir+"/HEAD"), "ref: refs/heads/")
		return found && doublestar.MatchUnvalidated(translate(pattern), branch)
	}
	switch pattern = t.expandHome(pattern); {
	case strings.HasPrefix(pattern, "./"):
		pattern = path.Dir(file) + pattern[1:]
	case !path.IsAbs(pattern):
		pattern = "/**/" + pattern
	}
	if kind == "gitdir/i" {
		kind, pattern, gitDir = "gitdir", strings.ToLower(pattern), strings.ToLower(gitDir)
	}
	return kind == "gitdir" && doublestar.MatchUnvalidated(translate(pattern), gitDir)
}

// hasRemote reports whether the repository's own configuration has a remote whose URL matches a pattern.
func (t *Tree) hasRemote(pattern, gitDir string) bool {
	config, _ := t.files.read(t.commonDir(gitDir)+"/config", 0, maxText) // Whoever needs more of it meets the error.
	for s := range Settings(config) {
		if s.Section == "remote" && s.Key == "url" && doublestar.MatchUnvalidated(translate(pattern), s.Value) {
			return true
		}
	}
	return false
}

func (t *Tree) expandHome(file string) string {
	if rest, found := strings.CutPrefix(file, "~/"); found {
		return t.user.Home + "/" + rest
	}
	return file
}
