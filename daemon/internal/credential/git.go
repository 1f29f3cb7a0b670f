package credential

import (
	"bytes"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/gitrepo"
)

// IsGitConfig reports whether a file of a work tree configures git, by its name.
func IsGitConfig(file string) bool {
	base := path.Base(file)
	return base == ".lfsconfig" || base == ".gitmodules" || strings.HasPrefix(base, ".gitconfig") || strings.HasSuffix(base, ".gitconfig")
}

// configStart matches a text whose first statement is the header of a section.
var configStart = regexp.MustCompile(`^(?:\x{feff})?(?:\s|[#;].*)*\[[\w.-]+(?:\]|\s+")`)

// StripGitData returns a file of a git directory without its credentials. An included
// configuration can have any name, so the content tells it from a reflog or FETCH_HEAD.
func StripGitData(file string, content []byte) []byte {
	switch base := path.Base(file); {
	case IsBinary(content), strings.HasSuffix(base, "MSG"), path.Base(path.Dir(file)) == "hooks":
		return content
	case configStart.Match(content):
		return StripGitConfig(content)
	}
	return stripURLs(content)
}

// StripGitConfig returns a configuration without its credentials. All else stays as it was, byte for byte.
func StripGitConfig(config []byte) []byte {
	config = stripURLs(config)
	var kept []byte
	done := 0
	for setting := range gitrepo.Settings(string(config)) {
		if !isSecretSetting(setting) {
			continue
		}
		kept, done = append(kept, bytes.TrimRight(config[done:setting.Start], " \t")...), setting.End
		if len(kept) == 0 || kept[len(kept)-1] == '\n' { // the setting had its line to itself
			_, rest, _ := bytes.Cut(config[done:], []byte("\n"))
			done = len(config) - len(rest)
		}
	}
	return withoutSecretComments(append(kept, config[done:]...))
}

var (
	// secretGitKey matches the keys whose values are credentials, in git and in the tools that share its configuration.
	secretGitKey = regexp.MustCompile(`^extraheader$|^(?:smtp)?pass$|(?:passw(?:or)?d|secret|token|api-?key)$`)
	// inlineSecret matches a command that has a credential in it, as opposed to one that fetches it.
	inlineSecret = regexp.MustCompile(`(?i)(?:passw(?:or)?d|token|secret)[= ]["']?[^\s"'$-]|(?:bearer|basic) [^\s$]`)
	// comment matches a comment, and what may be a setting in it.
	comment = regexp.MustCompile(`(?m)(?:^|[ \t])[#;][#; \t]*([^\r\n"]*(?:"[^\r\n"]*"[^\r\n"]*)*)\r?$`)
)

func isSecretSetting(s gitrepo.Setting) bool {
	switch {
	case s.Value == "" || s.Value == "true" || s.Value == "false":
		return false
	case hasToken([]byte(s.Value)):
		return true
	case s.Section == "credential" && s.Key == "helper":
		return strings.HasPrefix(s.Value, "!") || inlineSecret.MatchString(s.Value)
	case s.Section == "credential" && s.Key == "username":
		return len(s.Value) >= minToken && isRandom(s.Value) && !strings.Contains(s.Value, "@")
	case s.Section == "alias", s.Key == "sshcommand", s.Key == "askpass":
		return inlineSecret.MatchString(s.Value)
	}
	return secretGitKey.MatchString(s.Key)
}

// withoutSecretComments removes the comments that are secret settings, or hold a token.
func withoutSecretComments(config []byte) []byte {
	return comment.ReplaceAllFunc(config, func(whole []byte) []byte {
		text := comment.FindSubmatch(whole)[1]
		if hasToken(text) || slices.ContainsFunc(slices.Collect(gitrepo.Settings("[credential]"+string(text))), isSecretSetting) {
			return whole[len(bytes.TrimRight(whole, "\r")):]
		}
		return whole
	})
}

var (
	// urlUser matches a URL up to its host. A proxy's address may lack the scheme.
	urlUser = regexp.MustCompile(`(?i)([a-z][a-z0-9+.-]*://|proxy\s*=\s*"?)([^/\s"]*)@`)
	// urlParameter matches a token in a URL's query.
	urlParameter = regexp.MustCompile(`(?i)([?&][\w-]*(?:token|password|secret|key|sig)=)[^&\s"\\#;]+`)
)

// stripURLs takes the user and the password out of URLs, since either may be a token. The user of ssh stays.
func stripURLs(text []byte) []byte {
	if bytes.Contains(text, []byte("://")) && bytes.Contains(text, []byte("?")) {
		text = urlParameter.ReplaceAll(text, []byte("$1"))
	}
	var kept []byte
	for line := range bytes.Lines(text) { // most lines of a reflog have no URL, and are spared the search
		if bytes.Contains(line, []byte("://")) || bytes.Contains(line, []byte("roxy")) {
			line = urlUser.ReplaceAllFunc(line, withoutUser)
		}
		kept = append(kept, line...)
	}
	return kept
}

func withoutUser(url []byte) []byte {
	match := urlUser.FindSubmatch(url)
	start := match[1]
	if !bytes.Contains(start, []byte("ssh")) {
		return start
	}
	user, _, _ := bytes.Cut(match[2], []byte(":"))
	return slices.Concat(start, user, []byte("@"))
}
