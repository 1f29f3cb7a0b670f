package usersetup

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/credential"
	"github.com/agent-runner/agent-runner/internal/fstree"
)

var (
	// publishedDirs hold what came with a program, which is most of any installation. The keys there are test data.
	publishedDirs = strings.Fields(`
		node_modules site-packages jmods legal conda-meta compiler_compat sysroot ssl plugins completions shims pyenv.d downloads cache Cellar Library`)
	// So do sourceDirs, except at the top of a git checkout, which may be a project of the user's.
	sourceDirs = strings.Fields(`lib lib64 libexec include share src pkg pkgs api misc man doc docs test tests testdata examples`)
)

// The search for credentials in one directory ends at these bounds. It goes level by level.
const (
	maxLevels   = 6
	maxSearched = 5000
)

// credentialsIn returns the paths from a tool's directory of the credentials that its user keeps there, its history and its sockets.
func credentialsIn(top string) (hidden []string) {
	level, searched, isCheckout := []string{""}, 0, exists(filepath.Join(top, ".git"))
	for range maxLevels {
		var next []string
		for _, dir := range level {
			entries, _ := os.ReadDir(filepath.Join(top, dir)) // The job cannot read it either.
			// Nobody edits the hundreds of programs in an installation's bin. A user's own scripts may hold anything.
			skipsPrograms := isBinDir(dir) && (strings.Contains(dir, "/") || len(entries) > 50)
			for _, e := range entries {
				name := fstree.Join(dir, e.Name())
				path := filepath.Join(top, name)
				switch {
				case e.Type()&os.ModeSymlink != 0, !isText(name), !fstree.ValidShortPath(name):
				case e.IsDir() && fstree.IsVCS(e.Name()), e.IsDir() && fstree.IsSecret(e.Name()) && !exists(filepath.Join(path, fstree.VenvMarker)), e.Type()&os.ModeSocket != 0:
					hidden = append(hidden, name)
				case e.IsDir() && !slices.Contains(publishedDirs, e.Name()) && (dir == "" && isCheckout || !slices.Contains(sourceDirs, e.Name())):
					next = append(next, name)
				case e.Type().IsRegular() && (!skipsPrograms || !isProgram(path)) && isCredential(path):
					hidden = append(hidden, name)
				}
			}
			searched += len(entries)
			if searched > maxSearched {
				return hidden
			}
		}
		level = next
	}
	return hidden
}

// keptCredentials are where package managers keep a token of the user's among what others have published: by an environment's variables,
// npm's own settings, and the URLs that Go and cargo have cloned.
var keptCredentials = strings.Fields(`
	conda-meta/state envs/*/conda-meta/state lib/node_modules/npm/npmrc lib/node_modules/npm/.npmrc
	cache/vcs/*.info cache/vcs/*/config cache/vcs/*/FETCH_HEAD db/*/config db/*/FETCH_HEAD`)

// knownCredentialsIn returns those of keptCredentials in a directory that hold one.
func knownCredentialsIn(top string) (hidden []string) {
	for _, pattern := range keptCredentials {
		names, _ := fs.Glob(os.DirFS(top), pattern) // The patterns are valid.
		for _, name := range names {
			if text := string(readStart(filepath.Join(top, name), maxSettings)); isText(name) && (credential.Mask(text) != text || hasTokenInURL(text)) {
				hidden = append(hidden, name)
			}
		}
	}
	return hidden
}

// isCredential reports whether a file beside a tool stays out. It goes by the rule for a file in no repository.
func isCredential(path string) bool {
	name := filepath.Join(filepath.Base(filepath.Dir(path)), filepath.Base(path))
	info, err := os.Stat(path)
	if err != nil || info.Mode()&0o111 == 0 && !credential.MayBeKeptIn(name) {
		return false
	}
	const examined = 16 << 10
	evidence := credential.Examine(name, readStart(path, examined))
	if info.Mode()&0o177 == 0 && evidence != credential.None {
		evidence = evidence.OfPrivateFile()
	}
	return evidence >= credential.Strong
}

// hasTokenInURL reports whether a text has a URL with a random part in its path, which is how some registries take their token.
func hasTokenInURL(text string) bool {
	for _, after := range strings.Split(text, "://")[1:] {
		address := after[:strings.IndexAny(after+" ", " \t\r\n\"'<,|")]
		if slices.ContainsFunc(strings.Split(address, "/")[1:], credential.LooksRandom) {
			return true
		}
	}
	return false
}
