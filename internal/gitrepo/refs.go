package gitrepo

import "strings"

// ReturnedRefs starts the names under which an apply brings a sandbox's commits back.
const ReturnedRefs = "refs/agent-runner/"

// Refs maps the names of references, HEAD too, to what their files hold: an object's id, or "ref: " and another name.
type Refs map[string]string

// ParsePacked returns the references in the text of a packed-refs file.
func ParsePacked(text string) Refs {
	refs := Refs{}
	for line := range strings.Lines(text) {
		if id, name, _ := strings.Cut(strings.TrimSpace(line), " "); strings.HasPrefix(name, "refs/") {
			refs[name] = id
		}
	}
	return refs
}

// KeepPacked returns the text of a packed-refs file with only the references that keep selects.
func KeepPacked(text string, keep func(name string) bool) string {
	var kept strings.Builder
	keeping := true
	for line := range strings.Lines(text) {
		if _, name, _ := strings.Cut(strings.TrimSpace(line), " "); strings.HasPrefix(name, "refs/") { // A tag's next line belongs to it.
			keeping = keep(name)
		}
		if keeping {
			kept.WriteString(line)
		}
	}
	return kept.String()
}

// Commit returns the id that HEAD leads to, or "" on a branch without commits.
func (r Refs) Commit() string {
	if branch, isSymbolic := strings.CutPrefix(r["HEAD"], "ref: "); isSymbolic {
		return r[branch]
	}
	return r["HEAD"]
}
