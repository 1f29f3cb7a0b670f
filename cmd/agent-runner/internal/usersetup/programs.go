package usersetup

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// findPrograms asks for what PATH finds, and returns the directories for the sandbox's PATH.
func (f *finder) findPrograms() (path []string) {
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		actual := f.resolve(dir)
		if actual == "" || !isText(dir) || slices.Contains(path, filepath.Clean(dir)) || cannotRunInAJail(actual) {
			continue
		}
		path = append(path, filepath.Clean(dir))
		if !f.inProject(actual) && f.isNew(actual) {
			f.onPath = append(f.onPath, actual)
			f.addPathDir(actual)
		}
	}
	return path
}

func (f *finder) isNew(path string) bool {
	was := f.seen[path]
	f.seen[path] = true
	return !was
}

// cannotRunInAJail reports whether a directory has snaps, flatpaks or, under WSL, programs of Windows.
func cannotRunInAJail(dir string) bool {
	var volume unix.Statfs_t
	return fstree.Within(dir, "/snap", "/var/lib/snapd") || strings.Contains(dir, "/flatpak/exports/") ||
		sys.Statfs(dir, &volume) == nil && volume.Type == unix.V9FS_MAGIC && strings.HasPrefix(dir, "/mnt/")
}

func (f *finder) addPathDir(dir string) {
	entries, _ := os.ReadDir(dir) // A shell finds nothing either in what it cannot read.
	installed := f.addInstallationOf(dir)
	var programs []string
	for _, e := range entries {
		path := filepath.Join(dir, e.Name())
		f.programs[e.Name()] = true
		switch isLink := e.Type()&os.ModeSymlink != 0; {
		case isLink && !staysInSystem(path):
			f.addProgram(path)
			programs = append(programs, path)
		case isLink || installed || isSystem(dir) && !layout.Within(dir, "/usr/local"): // These need nothing from elsewhere.
		case isProgram(path):
			programs = append(programs, path)
		}
	}
	if installed {
		return
	}
	// A directory of other files may be on PATH for the sake of one program. Then only that comes.
	if isBinDir(dir) || 2*len(programs) >= len(entries) {
		f.want(dir, false)
	}
	for _, path := range programs {
		f.addProgram(path)
	}
}

// staysInSystem reports whether a link is one of the many relative ones among the distribution's programs.
func staysInSystem(link string) bool {
	if !isSystem(link) || layout.Within(link, "/usr/local") {
		return false
	}
	target, _ := os.Readlink(link) // It leads nowhere if it has just gone.
	return !filepath.IsAbs(target) && !strings.HasPrefix(target, "../../")
}

func isProgram(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0
}

func isBinDir(dir string) bool {
	return slices.Contains([]string{"bin", ".bin", "sbin", "shims", "condabin"}, filepath.Base(dir))
}

// addProgram asks for a program, with the installation that it is part of, and with the programs that it starts.
func (f *finder) addProgram(path string) {
	actual := f.resolve(path)
	if actual == "" || f.inProject(actual) || isSystem(actual) && !layout.Within(actual, "/usr/local") || !f.isNew(actual) || !isProgram(actual) {
		return
	}
	if !f.isWanted(actual) && !isSystem(actual) && !f.addInstallationOf(filepath.Dir(actual)) && !f.want(f.packageOf(actual, filepath.Base(path)), false) {
		f.want(actual, false)
	}
	for _, next := range f.startedBy(actual) {
		f.addProgram(next)
	}
}

// execLine matches the program that a wrapper script hands over to.
var execLine = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?m)^(?:\s*|''')exec'?[ \t]+(?:"((?:/|\$HOME/)[^"\n]+)"|((?:/|\$HOME/|~/)\S+))`)
})

// startedBy returns a script's interpreter, and what it hands over to.
func (f *finder) startedBy(script string) (programs []string) {
	const wrapperSize = 4096
	text, isScript := bytes.CutPrefix(readStart(script, wrapperSize), []byte("#!"))
	if !isScript {
		return nil
	}
	first, _, _ := strings.Cut(string(text), "\n")
	if words := strings.Fields(first); len(words) > 0 {
		programs = append(programs, words[0])
	}
	if bytes.Contains(text, []byte("exec")) {
		for _, match := range execLine().FindAllStringSubmatch(string(text), -1) {
			programs = append(programs, f.expandHome(match[1]+match[2]))
		}
	}
	return programs
}

func (f *finder) expandHome(path string) string {
	for _, home := range []string{"~/", "$HOME/", "${HOME}/", "${user.home}/"} {
		if rest, found := strings.CutPrefix(path, home); found && f.home != "" {
			return filepath.Join(f.home, rest)
		}
	}
	return path
}

// readStart returns up to that many bytes of a regular file, or nothing if it cannot be read.
func readStart(path string, most int64) []byte {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0) //nolint:gosec // It reads with the user's own rights.
	if err != nil {
		return nil
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil
	}
	start, _ := io.ReadAll(io.LimitReader(file, most)) // What has come before an error still counts.
	return start
}

// installationParts are what tells a prefix that programs were installed into, or the root of a version manager,
// from any other directory with a bin in it.
var installationParts = strings.Fields(`lib lib64 libexec share pkg/tool conda-meta pyvenv.cfg versions installs tools/image`)

// addInstallationOf asks for the installation that a directory of programs belongs to, and reports whether there is one.
func (f *finder) addInstallationOf(dir string) bool {
	for _, store := range []string{"/nix/store", "/gnu/store"} { // Each package there needs others.
		if layout.Within(dir, store) {
			return f.want(store, true)
		}
	}
	prefix := filepath.Dir(dir)
	return isBinDir(dir) && f.addInstallation(prefix)
}

func (f *finder) addInstallation(prefix string) bool {
	if !f.mayComeWhole(prefix) || !slices.ContainsFunc(installationParts, func(part string) bool { return exists(filepath.Join(prefix, part)) }) {
		return false
	}
	if isUsersProject(prefix) {
		for _, part := range codeParts {
			f.want(f.resolve(filepath.Join(prefix, part)), false)
		}
	} else {
		f.want(prefix, false)
	}
	f.addBasePython(prefix)
	return true
}

// codeParts are what the programs of a project may need of it. The rest may be the user's data.
var codeParts = strings.Fields(`bin sbin lib lib64 libexec share src vendor node_modules .venv package.json`)

// isUsersProject reports whether an installation is a git checkout, but not that of a version manager or of the one tool that it is named after.
func isUsersProject(prefix string) bool {
	has := func(name string) bool { return exists(filepath.Join(prefix, name)) }
	return has(".git") && !slices.ContainsFunc([]string{"versions", "installs", "libexec", "Cellar", "bin/" + strings.TrimPrefix(filepath.Base(prefix), ".")}, has)
}

// packageOf returns the directory that a program in no installation was unpacked with, or "". name is what PATH calls the program.
func (f *finder) packageOf(program, name string) string {
	if before, _, found := strings.Cut(program, "/node_modules/"); found {
		return before + "/node_modules"
	}
	dir := filepath.Dir(program)
	if isBinDir(dir) {
		dir = filepath.Dir(dir)
	}
	// ~/.tool and ~/.local/share/tool are where a tool keeps its user's data.
	isData := strings.HasPrefix(filepath.Base(dir), ".") || filepath.Dir(dir) == f.home+"/.local/share"
	// The name may be followed by a version or a platform. At the top of the home, a name alone is no sign.
	rest, isNamedSo := strings.CutPrefix(strings.ToLower(filepath.Base(dir)), strings.ToLower(strings.TrimSuffix(name, filepath.Ext(name))))
	isNamedSo = isNamedSo && (rest == "" || strings.ContainsAny(rest[:1], "-_.0123456789")) && filepath.Dir(dir) != f.home
	if !isData && (isNamedSo || isDir(dir+"/lib") || exists(dir+"/package.json")) {
		return dir
	}
	return ""
}

// addBasePython asks for the Python that a virtual environment was made from, if dir is one.
func (f *finder) addBasePython(dir string) {
	const mostText = 1 << 16
	for line := range strings.Lines(string(readStart(filepath.Join(dir, fstree.VenvMarker), mostText))) {
		key, bin, _ := strings.Cut(line, "=")
		if strings.TrimSpace(key) != "home" {
			continue
		}
		interpreters, _ := filepath.Glob(filepath.Join(dir, "bin", "python*")) // A name that makes a bad pattern matches nothing.
		for _, interpreter := range append(interpreters, filepath.Join(strings.TrimSpace(bin), "python3")) {
			f.addPython(interpreter)
		}
	}
}

// addPython asks for the installation of an interpreter. A project can name any path here, so nothing else will do.
func (f *finder) addPython(interpreter string) {
	actual, err := filepath.EvalSymlinks(interpreter)
	prefix := filepath.Dir(filepath.Dir(actual))
	if err != nil || !f.isOutside(actual) {
		return
	}
	if landmarks, _ := filepath.Glob(prefix + "/lib/p*[0-9]*/os.py"); len(landmarks) > 0 {
		f.resolve(interpreter)
		f.want(prefix, false)
	}
}
