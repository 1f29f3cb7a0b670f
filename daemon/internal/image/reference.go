package image

import (
	"regexp"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"

	"github.com/agent-runner/agent-runner/internal/assets"
)

const (
	dockerHub = "docker.io"
	official  = "library/"
	latest    = ":latest"
)

// A reference is a registry's name for an image, written out.
type reference struct {
	host, repository string
	// version is a colon and a tag, or "@" and a digest.
	version string
}

// parseReference reports whether a text is a registry reference. A digest alone is none.
func parseReference(text string) (reference, bool) {
	parsed, err := name.ParseReference(text)
	if err != nil || assets.IsDigestStart(text) {
		return reference{}, false
	}
	r := reference{strings.ToLower(parsed.Context().RegistryStr()), parsed.Context().RepositoryStr(), ":" + parsed.Identifier()}
	if _, pinned := parsed.(name.Digest); pinned {
		r.version = "@" + parsed.Identifier()
	}
	if r.host == name.DefaultRegistry {
		r.host = dockerHub
	}
	// A server would take such a path for another, which the operator's patterns may not allow.
	return r, !slices.ContainsFunc(strings.Split(r.repository, "/"), func(part string) bool { return strings.Trim(part, ".") == "" })
}

func (r reference) String() string { return r.host + "/" + r.repository + r.version }

// spellings returns the names that mean the same as a text, with that first.
func spellings(text string) []string {
	all := []string{text}
	r, ok := parseReference(text)
	if !ok {
		return all
	}
	paths := []string{r.host + "/" + r.repository}
	if r.host == dockerHub {
		short := strings.TrimPrefix(r.repository, official)
		paths = append(paths, name.DefaultRegistry+"/"+r.repository, dockerHub+"/"+short, r.repository, short)
	}
	for _, path := range paths {
		if same, _ := parseReference(path + r.version); same != r { // The start of a repository could pass for a host.
			continue
		}
		all = append(all, path+r.version)
		if r.version == latest {
			all = append(all, path)
		}
	}
	if digest, pinned := strings.CutPrefix(r.version, "@"); pinned {
		all = append(all, digest)
	}
	return all
}

// matches reports whether one of the operator's patterns covers the reference. A pattern is
// written as a reference is, and its * stands for any text. The host, the repository and the version are matched apart.
func (r reference) matches(pattern string) bool {
	host, path, hasHost := strings.Cut(pattern, "/")
	switch {
	case pattern == "*":
		return true
	case !hasHost || host != "*" && host != "localhost" && !strings.ContainsAny(host, ".:"):
		host, path = dockerHub, pattern
	case host == name.DefaultRegistry:
		host = dockerHub
	}
	if host == dockerHub && path != "*" && !strings.Contains(path, "/") {
		path = official + path
	}
	version := "*"
	if i := strings.IndexAny(path, ":@"); i >= 0 {
		path, version = path[:i], path[max(i, strings.Index(path, "@")):] // Beside a digest, a tag means nothing.
	}
	return covers(strings.ToLower(host), r.host) && covers(path, r.repository) && covers(version, r.version)
}

func covers(pattern, text string) bool {
	matches, _ := regexp.MatchString("^"+strings.ReplaceAll(regexp.QuoteMeta(pattern), `\*`, ".*")+"$", text) // What is quoted compiles.
	return matches
}
