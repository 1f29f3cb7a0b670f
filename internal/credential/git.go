package credential

import (
	"bytes"
	"path"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
)

// IsGitConfig reports whether a file of a work tree configures git, by its name.
func IsGitConfig(file string) bool {
	base := path.Base(file)
	return base == ".lfsconfig" || base == ".gitmodules" || strings.HasPrefix(base, ".gitconfig") || strings.HasSuffix(base, ".gitconfig")
}

// configStart matches a text whose first statement is the header of a section.
var configStart = compileLater(`^(?:\x{feff})?(?:\s|[#;].*)*\[[\w.-]+(?:\]|\s+")`)

// StripGitData returns a file of a git directory without its credentials. An included configuration file can have any
// name, so its content is what tells it from a reflog or FETCH_HEAD.
func StripGitData(file string, content []byte) []byte {
	switch {
	case !MayStrip(file, content):
		return content
	case path.Base(file) == "config", configStart().Match(content):
		return StripGitConfig(content)
	}
	return stripURLs(content)
}

// MayStrip reports whether StripGitData could change a file whose content begins with start.
func MayStrip(file string, start []byte) bool {
	dir, base := fstree.Split(file)
	above, parent := fstree.Split(dir)
	switch {
	case IsBinary(start):
		return false
	case base == "config", base == "config.worktree": // A repository can have the name of one of git's own directories.
		return true
	}
	return !strings.HasSuffix(base, "MSG") && base != "packed-refs" && !usersTextDirs[parent] && path.Base(above) != "rr-cache"
}

// usersTextDirs are the directories in which git keeps the user's own scripts, patches and messages.
var usersTextDirs = set(`hooks rebase-merge rebase-apply`)

// IsGitLog reports whether a file of a git directory only records what git has done.
func IsGitLog(file string) bool {
	return strings.Contains("/"+file, "/logs/") || path.Base(file) == "FETCH_HEAD"
}

// isSecretGitConfig reports whether text is a git configuration with a credential. An included one can have any name.
func isSecretGitConfig(text []byte) bool {
	if start := bytes.TrimSpace(text); len(start) == 0 || !startsConfig[start[0]] {
		return false
	}
	for s := range gitrepo.Settings(string(text)) {
		if gitAccessKeys[s.Section+"."+s.Key] {
			return configStart().Match(text) && !bytes.Equal(StripGitConfig(text), text)
		}
	}
	return false
}

var (
	startsConfig  = byteSet("[#;")
	gitAccessKeys = set(`url.insteadof url.pushinsteadof http.extraheader credential.helper remote.url remote.pushurl`)
)

// ExamineGitData is like Examine, for a file of a git directory that has been stripped. Git's own files are never
// evidence, although a branch's name or a commit message may look like a credential.
func ExamineGitData(file string, content []byte) Evidence {
	switch dir, base := path.Split(file); {
	case path.Base(dir) == "hooks":
		return min(Examine(base+".sh", content), Strong)
	case strings.Contains(dir, "git-crypt/"):
		return Examine(file, content)
	case IsGitLog(file), strings.Contains("/"+dir, "/refs/"), configStart().Match(content), ByName(base) == None:
		return None
	default:
		return Examine(base, content)
	}
}

// StripGitConfig returns a git configuration without its credentials. Everything else stays the same, byte for byte.
func StripGitConfig(config []byte) []byte {
	config = stripURLs(config)
	var kept []byte
	done := 0
	for setting := range gitrepo.Settings(string(config)) {
		if !isSecretSetting(setting) {
			continue
		}
		kept, done = append(kept, bytes.TrimRight(config[done:setting.Start], " \t")...), setting.End
		if len(kept) == 0 || kept[len(kept)-1] == '\n' { // The setting had its line to itself.
			_, rest, _ := bytes.Cut(config[done:], []byte("\n"))
			done = len(config) - len(rest)
		}
	}
	return withoutSecretComments(append(kept, config[done:]...))
}

var (
	// secretGitKey matches the keys whose values are credentials, in git and in the tools that share its configuration.
	secretGitKey = compileLater(`^extraheader$|^(?:smtp)?pass$|(?:passw(?:or)?d|secret|token|api-?key)$`)
	// inlineSecret matches a command that contains a credential, as opposed to one that fetches a credential.
	inlineSecret = compileLater(`(?i)(?:passw(?:or)?d|token|secret)[= ]["']?[^\s"'$-]|(?:bearer|basic) [^\s$]`)
	// comment matches a comment, and what may be a setting in it.
	comment = compileLater(`(?m)(?:^|[ \t])[#;][#; \t]*([^\r\n"]*(?:"[^\r\n"]*"[^\r\n"]*)*)\r?$`)
)

func isSecretSetting(s gitrepo.Setting) bool {
	switch {
	case s.Value == "" || s.Value == "true" || s.Value == "false":
		return false
	case hasToken([]byte(s.Value)):
		return true
	case s.Section == "credential" && s.Key == "helper":
		return strings.HasPrefix(s.Value, "!") || inlineSecret().MatchString(s.Value)
	case s.Section == "credential" && s.Key == "username":
		return len(s.Value) >= minToken && isRandom(s.Value) && !strings.Contains(s.Value, "@")
	case s.Section == "alias", s.Key == "sshcommand", s.Key == "askpass":
		return inlineSecret().MatchString(s.Value)
	}
	return secretGitKey().MatchString(s.Key)
}

// withoutSecretComments removes the comments that are secret settings, or hold a token.
func withoutSecretComments(config []byte) []byte {
	return comment().ReplaceAllFunc(config, func(whole []byte) []byte {
		text := comment().FindSubmatch(whole)[1]
		if hasToken(text) || slices.ContainsFunc(slices.Collect(gitrepo.Settings("[credential]"+string(text))), isSecretSetting) {
			return whole[len(bytes.TrimRight(whole, "\r")):]
		}
		return whole
	})
}

var (
	// urlUser matches a URL up to its host. A proxy's address may lack the scheme.
	urlUser = compileLater(`(?i)([a-z][a-z0-9+.-]*://|proxy\s*=\s*"?)([^/\s"]*)@`)
	// urlParameter matches a token in a URL's query.
	urlParameter = compileLater(`(?i)([?&][\w-]*(?:token|password|secret|key|sig)=)[^&\s"\\#;]+`)
)

// stripURLs removes the user and the password from URLs, because either may be a token. It keeps the user of an ssh
// URL, and a plain name without a password.
func stripURLs(text []byte) []byte {
	if bytes.Contains(text, []byte("://")) && bytes.Contains(text, []byte("?")) {
		text = urlParameter().ReplaceAll(text, []byte("$1"))
	}
	var kept []byte
	for line := range bytes.Lines(text) { // Most lines of a reflog have no URL, and skip the search.
		if bytes.Contains(line, []byte("://")) || bytes.Contains(line, []byte("roxy")) {
			line = urlUser().ReplaceAllFunc(line, withoutUser)
		}
		kept = append(kept, line...)
	}
	return kept
}

func withoutUser(url []byte) []byte {
	match := urlUser().FindSubmatch(url)
	start := match[1]
	user, _, hasPassword := bytes.Cut(match[2], []byte(":"))
	isName := !hasPassword && len(user) < minToken && !isRandom(string(user))
	if !isName && !bytes.Contains(start, []byte("ssh")) {
		return start
	}
	return slices.Concat(start, user, []byte("@"))
}
