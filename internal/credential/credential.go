// Package credential recognises the files that a copy of a project must not contain, and removes credentials from git's
// own files. It opens no file itself.
package credential

import (
	"bytes"
	"regexp"
	"strings"
	"sync"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/agent-runner/agent-runner/internal/gitrepo"
)

// Rules is the version of this package's rules. Change it whenever they change, because evidence is cached under it.
const Rules = "4"

// Evidence says how surely a file is a credential. Wherever one level is withheld, every higher level is too.
type Evidence uint8

// The levels of evidence.
const (
	None Evidence = iota
	// Weak evidence counts for a file that git ignores.
	Weak
	// Fixture is a credential in source code or among tests. It counts for an untracked file in a repository. Outside a
	// repository, nothing tells such a file from the project's own.
	Fixture
	// Strong evidence counts for any file that git does not track.
	Strong
	// SecretPath is a place where credentials are kept. It counts unless git tracks the file and the file is unedited.
	SecretPath
)

// Withholds reports whether a file with this evidence stays out of a copy. edited means that it differs from the index.
func (e Evidence) Withholds(git gitrepo.Status, edited bool) bool {
	switch {
	case git.Tracked:
		return edited && e.MustMatchIndex(git)
	case git.Ignored:
		return e >= Weak
	case git.Versioned:
		return e >= Fixture
	}
	return e >= Strong
}

// MustMatchIndex reports whether a tracked file may be copied only if it is unedited. That includes a file whose edits
// are hidden from git, because people do that to keep a credential in it.
func (e Evidence) MustMatchIndex(git gitrepo.Status) bool {
	return git.Tracked && (e == SecretPath || git.EditsHidden && e >= Fixture)
}

// OfPrivateFile returns the evidence, raised as it is for a file that only its owner may read.
func (e Evidence) OfPrivateFile() Evidence {
	if e == Weak {
		return Strong
	}
	return max(e, Weak)
}

// Examine returns the evidence of a file's path and content. For a long file, the start of the content is enough.
func Examine(path string, content []byte) Evidence {
	n := nameOf(path)
	switch {
	case n.class == always, bytes.HasPrefix(content, []byte("\x00GITCRYPTKEY")):
		return SecretPath
	case n.class == lockFile:
		return None
	}
	text := asText(content)
	found := search(text, &n)
	found.key = found.key || isDERKey(content)
	lone := n.class == suggestive && !n.source && isOneValue(text)
	switch {
	case n.class >= wellKnown && found.any(), lone && !n.test:
		return SecretPath
	case found.token && !n.test, found.generated && !n.test && !n.template:
		return Strong
	case found.token, lone, found.key && (n.source || n.test), found.setting == Strong && n.test:
		return Fixture
	case found.key, found.opaque, !n.source && isSecretGitConfig(text), found.setting == Strong && !n.template:
		return Strong
	case found.generated:
		return Fixture
	case found.setting != None && !n.template:
		return Weak
	}
	return n.evidence()
}

// ByName returns the evidence of a path alone, whatever the file holds.
func ByName(path string) Evidence {
	n := nameOf(path)
	return n.evidence()
}

// MayBeKeptIn reports whether people keep credentials in files of such a name. Source code, prose and what a build makes are not such files.
func MayBeKeptIn(path string) bool {
	n := nameOf(path)
	return n.settings || n.class > lockFile || strings.HasSuffix(path, ".pem") || strings.HasSuffix(path, ".key")
}

// IsBinary reports whether content is something other than 8-bit text.
func IsBinary(content []byte) bool {
	return bytes.IndexByte(content[:min(len(content), 1024)], 0) >= 0
}

// asText returns content as UTF-8, or nil if it is not text.
func asText(content []byte) []byte {
	for _, mark := range []string{"\xef\xbb\xbf", "\xff\xfe", "\xfe\xff"} {
		if bytes.HasPrefix(content, []byte(mark)) {
			content, _, _ = transform.Bytes(unicode.BOMOverride(transform.Nop), content) // Malformed input is replaced.
			break
		}
	}
	if bytes.HasPrefix(content, []byte("b0VIM ")) {
		content = swappedText(content)
	}
	if IsBinary(content) {
		return nil
	}
	if noBreakSpace := []byte("\u00a0"); bytes.Contains(content, noBreakSpace) { // as pasted from a web page
		return bytes.ReplaceAll(content, noBreakSpace, []byte(" "))
	}
	return content
}

// compileLater compiles a pattern at its first use. Most processes that link this package examine nothing.
func compileLater(pattern string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) })
}
