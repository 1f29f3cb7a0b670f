package usersetup

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/agent-runner/agent-runner/internal/credential"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
	"github.com/agent-runner/agent-runner/rpc"
)

// These settings decide what git records and shows. The others sign, connect, or start the user's editor and hooks.
var (
	gitSections = strings.Fields(`author committer filter diff merge pull rebase apply status log blame grep format alias advice rerere`)
	gitKeys     = strings.Fields(`
		user.name user.email user.useconfigonly init.defaultbranch push.default push.autosetupremote branch.autosetupmerge branch.autosetuprebase
		core.autocrlf core.eol core.safecrlf core.whitespace core.filemode core.ignorecase core.quotepath core.precomposeunicode core.commentchar core.abbrev
		lfs.fetchinclude lfs.fetchexclude i18n.commitencoding i18n.logoutputencoding safe.directory`)
)

// gitSettings returns the user's settings for all repositories, without those that hold or fetch a credential.
func (f *finder) gitSettings() (rpc.GitSettings, error) {
	tree, err := gitrepo.Open(cmp.Or(f.project, "/"), gitrepo.CurrentUser())
	if err != nil {
		return rpc.GitSettings{}, err
	}
	own, err := tree.Preferences()
	if err != nil {
		return rpc.GitSettings{}, fmt.Errorf("read git's settings: %w", err)
	}
	var config strings.Builder
	for _, s := range own.Settings {
		if !slices.Contains(gitKeys, s.Name()) && (!slices.Contains(gitSections, s.Section) || s.Name() == "diff.external") {
			continue
		}
		if inHome, found := strings.CutPrefix(s.Value, "~/"); found && s.Name() == "safe.directory" { // The job has another home.
			s.Value = f.resolve(os.Getenv("HOME")) + "/" + inHome
		}
		switch {
		case s.Section == "alias" && strings.HasPrefix(s.Value, "!"): // A shell command can hold anything.
			continue
		case !mayHoldCredential(s):
		case s.Section == "filter": // Without it git would commit in the clear what the filter encrypts.
			config.WriteString(gitrepo.Setting{Section: s.Section, Subsection: s.Subsection, Key: "required", Value: "true"}.String())
			s.Value = "false"
		default:
			continue
		}
		config.WriteString(s.String())
		if words := strings.Fields(s.Value); f.Tools && s.Section == "filter" && len(words) > 0 {
			f.addProgram(f.expandHome(words[0]))
		}
	}
	if _, gitDir := tree.Repository(); f.Tools && f.BorrowedObjects && gitDir != "" {
		f.findBorrowedObjects(gitDir + "/objects")
	}
	valid := func(text string) string { return strings.ToValidUTF8(text, "\ufffd") }
	return rpc.GitSettings{Config: valid(config.String()), Ignore: valid(own.Ignore), Attributes: valid(own.Attributes)}, nil
}

// passwordOption matches an option by which a command is given a password.
var passwordOption = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?i)(?:^|\s)(?:-k\s|--?[\w-]*(?:pass|secret|token)[\w-]*[\s=]+(?:pass:|[^\s:]+(?:\s|$)))`)
})

func mayHoldCredential(s gitrepo.Setting) bool {
	text := s.String()
	return string(credential.StripGitConfig([]byte(text))) != text || strings.Contains(s.Value, " -") && passwordOption().MatchString(s.Value)
}

// findBorrowedObjects asks for the directories that a clone with --reference or --shared takes objects from.
func (f *finder) findBorrowedObjects(objects string) {
	for line := range strings.Lines(string(readStart(objects+"/info/alternates", maxSettings))) {
		other := gitrepo.Resolve(objects, line)
		if _, err := os.Stat(other + "/pack"); err == nil && filepath.Base(other) == "objects" && f.isNew(other) && f.want(f.resolve(other), true) {
			f.findBorrowedObjects(other)
		}
	}
}
