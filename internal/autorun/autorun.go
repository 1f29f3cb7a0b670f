// Package autorun tells which files of a project the host acts on unasked, so that no job writes them.
package autorun

import (
	"path"
	"regexp"
	"strings"
	"sync"

	"github.com/agent-runner/agent-runner/internal/fstree"
)

// patterns lists the paths that a program on the host acts on unasked: when it opens or enters the directory, or when
// the user commits. An entry matches at any depth and in any letter case, and covers everything beneath it.
var patterns = strings.Fields(`
	.claude .claude.json .claude-plugin .mcp.json .cursor .codex .gemini .qwen .windsurf .codeium .continue .roo .kilocode .kiro
	.amazonq .augment .factory .junie .trae .clinerules/hooks .opencode opencode.json opencode.jsonc .crush.json crush.json .aider.conf.yml
	.github/hooks .github/copilot

	.vscode *.code-workspace .devcontainer .devcontainer.json .theia .idea .run *.ipr *.iws .fleet .zed .helix .vs
	*.sublime-project .externaltoolbuilders
	.exrc .vimrc _vimrc .gvimrc .nvimrc .nvim.lua .lvimrc .lazy.lua .neoconf.json .vim .nvim .dir-locals.el .dir-locals-2.el .ycm_extra_conf.py

	.envrc .envrc.* .direnv .autoenv .autoenv.zsh .autoenv_leave.zsh .rvmrc .rprofile .gdbinit .lldbinit
	mise.toml mise.*.toml .mise.toml .mise.*.toml .mise mise/config*.toml mise/conf.d .config/mise .config/mise*.toml .rtx.toml .rtx.*.toml

	.husky .huskyrc .huskyrc.* husky.config.* .githooks .git-hooks .git_hooks .hooks githooks git-hooks .overcommit.yml
	.pre-commit-config.y*ml prek.toml lefthook.y*ml lefthook.toml lefthook.json* lefthook-local.* .lefthook .lefthook.* .lefthook-local .lefthook-local.* .config/lefthook*
	.simple-git-hooks.* simple-git-hooks.* .lintstagedrc .lintstagedrc.* lint-staged.config.* hk.pkl
	.gitconfig .jj .sl
`)

// Covers reports whether a path is one of those, or lies beneath one. With partly, the first name of a two-name entry matches too.
func Covers(p string, partly bool) bool {
	for whole := p; p != "."; p = path.Dir(p) {
		if Starts(p, partly && p == whole) {
			return true
		}
	}
	return false
}

// Starts is like Covers, for the path itself and not for the directories above it.
func Starts(p string, partly bool) bool {
	dir, name := path.Split(strings.ToLower(p))
	for _, pattern := range patterns {
		if !mayMatch(pattern, name) {
			continue
		}
		first, second, isPair := strings.Cut(pattern, "/")
		if matches(first, name) && (!isPair || partly) || isPair && matches(second, name) && matches(first, path.Base(dir)) {
			return true
		}
	}
	return false
}

// IsLive reports whether an entry of a directory that jobs work in directly starts such a path. Packages have many, which
// nothing opens. A cache counts only by its name, since a job can tag any directory as one.
func IsLive(e *fstree.Entry) bool {
	return Starts(e.Path, e.Kind == fstree.Symlink) && !fstree.IsVCS(e.Path) && !fstree.InCache(e.Path, func(string) bool { return false })
}

// mayMatch rules out most patterns by their first byte.
func mayMatch(pattern, name string) bool {
	return pattern[0] == name[0] || pattern[0] == '*' || strings.Contains(pattern, "/")
}

func matches(pattern, name string) bool {
	matched, _ := path.Match(pattern, name) // The patterns are valid.
	return matched
}

// commandSetting matches the settings whose commands git runs in the course of ordinary work.
var commandSetting = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(core\.(fsmonitor|sshcommand|pager|editor)|diff\.external|credential\.(.*\.)?helper|` +
		`(filter|diff|merge|hook)\..*\.(clean|smudge|process|textconv|command|driver))$`)
})

// NamedByGit returns the paths by which one of git's settings makes it run something. key is as `git config --list` prints it.
// included starts from the directory of the file that has the setting, and programs start from the work tree's top.
func NamedByGit(key, value string) (included string, programs []string) {
	switch {
	case value == "":
	case key == "include.path", strings.HasPrefix(key, "includeif.") && strings.HasSuffix(key, ".path"):
		included = value
	case key == "core.hookspath":
		programs = []string{value}
	case commandSetting().MatchString(key):
		for word := range strings.FieldsSeq(value) {
			if word = strings.Trim(word, `"'`); strings.ContainsAny(word, "/.") {
				programs = append(programs, word)
			}
		}
	}
	return included, programs
}
