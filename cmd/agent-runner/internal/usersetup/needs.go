package usersetup

import (
	"cmp"
	"encoding/json"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/agent-runner/agent-runner/internal/credential"
	"github.com/agent-runner/agent-runner/internal/fstree"
)

// Most programs need only their installation. This file has what some keep elsewhere.

var (
	// installationVariables name one.
	installationVariables = strings.Fields(`JAVA_HOME GOROOT VIRTUAL_ENV CONDA_PREFIX MAVEN_HOME M2_HOME GRADLE_HOME PYENV_ROOT`)
	// choiceVariables choose among what is installed, or say how to build.
	choiceVariables = strings.Fields(`
		PYENV_VERSION RBENV_VERSION RUSTUP_TOOLCHAIN CONDA_DEFAULT_ENV UV_PYTHON UV_PROJECT_ENVIRONMENT PYTHONPATH NODE_PATH NODE_OPTIONS
		CC CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CPATH LIBRARY_PATH LD_LIBRARY_PATH PKG_CONFIG_PATH CMAKE_PREFIX_PATH RUSTFLAGS MAVEN_OPTS`)
)

// A companion is a directory that a program needs, and that lies outside its installation.
type companion struct {
	program string
	// variable, unless empty, names the directory. usual is where it is otherwise.
	variable, usual string
	// parts are what is needed of it. None means all.
	parts []string
}

var companions = []companion{
	{"rustup", "RUSTUP_HOME", "~/.rustup", nil},
	{"uv", "UV_PYTHON_INSTALL_DIR", "$XDG_DATA_HOME/uv/python", nil},
	{"uv", "UV_TOOL_DIR", "$XDG_DATA_HOME/uv/tools", nil},
	{"pipx", "PIPX_HOME", "$XDG_DATA_HOME/pipx", []string{"venvs", "shared"}},
	{"pipx", "", "~/.local/pipx", []string{"venvs", "shared"}},
	{"poetry", "POETRY_VIRTUALENVS_PATH", "$XDG_CACHE_HOME/pypoetry/virtualenvs", nil},
	{"pyenv", "PYENV_ROOT", "~/.pyenv", nil},
	{"asdf", "ASDF_DATA_DIR", "~/.asdf", nil},
	{"mise", "MISE_DATA_DIR", "$XDG_DATA_HOME/mise", nil},
	{"mise", "MISE_STATE_DIR", "$XDG_STATE_HOME/mise", []string{"trusted-configs"}},
}

var xdgDefaults = map[string]string{"$XDG_DATA_HOME": "~/.local/share", "$XDG_CACHE_HOME": "~/.cache", "$XDG_STATE_HOME": "~/.local/state", "$XDG_CONFIG_HOME": "~/.config"}

// place returns the path that a variable names, or else the usual one, which may start with ~ or an XDG variable.
func (f *finder) place(variable, usual string) string {
	if first, rest, _ := strings.Cut(usual, "/"); xdgDefaults[first] != "" {
		usual = filepath.Join(cmp.Or(os.Getenv(first[1:]), xdgDefaults[first]), rest)
	}
	return f.expandHome(cmp.Or(os.Getenv(variable), usual))
}

// addParts asks for the parts of a directory that exist. If any does, the variable leads the sandbox's programs there.
func (f *finder) addParts(c companion, published bool) {
	dir := f.place(c.variable, c.usual)
	parts := c.parts
	if parts == nil {
		parts = []string{""}
	}
	for _, part := range parts {
		actual := f.resolve(filepath.Join(dir, part))
		if actual != "" && (isSystem(actual) && !published || f.inProject(actual) || f.want(actual, published)) && c.variable != "" {
			f.set(c.variable, dir)
		}
	}
}

func (f *finder) findWhatProgramsNeed() {
	for _, key := range installationVariables {
		if dir := f.resolve(os.Getenv(key)); dir != "" && (!f.isOutside(dir) || f.addInstallation(dir)) {
			f.pass(key)
		}
	}
	f.pass(choiceVariables...)
	for _, dir := range filepath.SplitList(os.Getenv("LD_LIBRARY_PATH")) {
		if strings.HasPrefix(filepath.Base(dir), "lib") {
			f.want(f.resolve(dir), false)
		}
	}
	for _, dir := range filepath.SplitList(f.variables["PYTHONPATH"] + ":" + f.variables["NODE_PATH"]) {
		f.want(f.resolve(dir), false)
	}
	for _, c := range companions {
		if f.programs[c.program] {
			f.addParts(c, false)
		}
	}
	f.findLocalPrefix()
	f.findProjectsPython()
	if f.programs["mise"] {
		f.copySettings("MISE_GLOBAL_CONFIG_FILE", "$XDG_CONFIG_HOME/mise/config.toml", tomlTables("tools", "settings", "alias", "plugins"))
	}
	if f.programs["mise"] || f.programs["asdf"] {
		f.copySettings("", "~/.tool-versions", func(text string) string { return text })
	}
}

// findLocalPrefix asks for what was installed into ~/.local. Its share and state have the user's data too, and stay out.
func (f *finder) findLocalPrefix() {
	patterns := []string{"lib/python*"} // Any Python looks there.
	if f.isWanted(f.resolve(f.home + "/.local/bin")) {
		patterns = []string{"lib", "lib64", "libexec", "include", "share/cmake-*"}
	}
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(filepath.Join(f.home, ".local", pattern)) // A name that makes a bad pattern matches nothing.
		for _, match := range matches {
			f.want(f.resolve(match), true)
		}
	}
}

// findProjectsPython asks for the Pythons of the virtual environments near the top of the project, as of tox and of a monorepo's packages.
func (f *finder) findProjectsPython() {
	const depth, mostDirs = 3, 200
	level, count := []string{f.project}, 0
	for i := 0; i <= depth && f.project != ""; i++ {
		var next []string
		for _, dir := range level {
			if exists(filepath.Join(dir, fstree.VenvMarker)) {
				f.addBasePython(dir)
				f.findEditables(dir)
				continue
			}
			count++
			if i == depth || count > mostDirs {
				continue
			}
			entries, _ := os.ReadDir(dir) // The copy names what it cannot read.
			for _, e := range entries {
				if e.IsDir() && e.Name() != ".git" && e.Name() != "node_modules" {
					next = append(next, filepath.Join(dir, e.Name()))
				}
			}
		}
		level = next
	}
}

// findEditables looks for what a virtual environment has installed from outside the project. That cannot come unasked, since a job can name any path here.
func (f *finder) findEditables(venv string) {
	records, _ := fs.Glob(os.DirFS(venv), "lib/python*/site-packages/*.dist-info/direct_url.json") // The pattern is valid.
	for _, name := range records {
		var record struct {
			URL     string `json:"url"`
			DirInfo struct {
				Editable bool `json:"editable"`
			} `json:"dir_info"`
		}
		if json.Unmarshal(readStart(filepath.Join(venv, name), maxSettings), &record) != nil || !record.DirInfo.Editable {
			continue
		}
		if source, err := url.Parse(record.URL); err == nil {
			if dir, _ := filepath.EvalSymlinks(source.Path); filepath.IsAbs(dir) && f.isOutside(dir) {
				f.editables = append(f.editables, dir)
			}
		}
	}
}

// maxSettings bounds a file of settings.
const maxSettings = 64 << 10

// copySettings gives the sandbox what keep leaves of a tool's settings, unless that still holds a credential.
// The variable, unless empty, names the file to the tool.
func (f *finder) copySettings(variable, usual string, keep func(text string) string) {
	path := f.place(variable, usual)
	text := keep(strings.TrimPrefix(string(readStart(path, maxSettings)), "\ufeff"))
	dir := f.resolve(filepath.Dir(path))
	if text == "" || dir == "" || !isText(text) || credential.Mask(text) != text || hasTokenInURL(text) {
		return
	}
	f.files[filepath.Join(dir, filepath.Base(path))] = text
	if variable != "" {
		f.set(variable, path)
	}
}
