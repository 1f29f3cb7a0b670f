package usersetup

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/credential"
	"github.com/agent-runner/agent-runner/internal/fstree"
)

// publishedDirs hold what came with a program, which is most of any installation. The keys there are test data.
var publishedDirs = strings.Fields(`
	lib lib64 libexec include share src pkg pkgs api misc man doc docs test tests testdata examples node_modules site-packages
	jmods legal conda-meta compiler_compat sysroot ssl plugins completions shims pyenv.d downloads cache Cellar Library`)

// The search for credentials in one directory ends at these bounds. It goes level by level.
const (
	maxLevels   = 6
	maxSearched = 5000
)

// credentialsIn returns the paths from a tool's directory of the credentials that its user keeps there, and of its sockets.
func credentialsIn(top string) (hidden []string) {
	level, searched := []string{""}, 0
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
				case e.IsDir() && e.Name() == ".git":
					hidden = append(hidden, gitCredentialsIn(top, name)...)
				case e.IsDir() && fstree.IsSecret(e.Name()) && !exists(filepath.Join(path, fstree.VenvMarker)), e.Type()&os.ModeSocket != 0:
					hidden = append(hidden, name)
				case e.IsDir() && !slices.Contains(publishedDirs, e.Name()):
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

// gitCredentialsIn returns the files of a git directory that have a remote's password. Some tools need the rest to tell their version.
func gitCredentialsIn(top, gitDir string) []string {
	config := readStart(filepath.Join(top, gitDir, "config"), maxSettings)
	if bytes.Equal(credential.StripGitConfig(config), config) {
		return nil
	}
	return []string{gitDir + "/config", gitDir + "/FETCH_HEAD", gitDir + "/logs"}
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
