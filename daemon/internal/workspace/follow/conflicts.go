package follow

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// These labels are those that an apply uses, since it may bring the file into the user's directory.
const usersLabel, sandboxLabel = "yours", "sandbox"

// shelf is the directory of $HOME for the sandbox's versions of ignored files. Beside those files, they would pass for its work.
const shelf = "from-sandbox"

// A Conflict is a path that both sides have changed. Its texts are bytes, as they need not be UTF-8.
type Conflict struct {
	Path []byte `json:"path"`
	// Side is where the sandbox's version has gone, and Why is the reason. Both are empty if the file has markers.
	Side []byte `json:"side,omitzero"`
	Why  string `json:"why,omitzero"`
	// Marked is the hash of the text with the markers. Base and Own are what that was merged from.
	Marked string `json:"marked,omitzero"`
	Base   []byte `json:"base,omitzero"`
	Own    []byte `json:"own,omitzero"`
}

// Conflicts has at most one with markers for each path.
type Conflicts []Conflict

func hashOf(text string) string { return fstree.Hash(sha256.Sum256([]byte(text))).String() }

func (all *Conflicts) add(c Conflict) {
	*all = append(slices.DeleteFunc(*all, func(old Conflict) bool {
		return string(old.Path) == string(c.Path) && string(old.Side) == string(c.Side)
	}), c)
}

// markedAs returns the conflict whose markers a file still has, with no edit since, or nil.
func (all Conflicts) markedAs(path, text string) *Conflict {
	if i := slices.IndexFunc(all, func(c Conflict) bool { return string(c.Path) == path && c.Marked == hashOf(text) }); i >= 0 {
		return &all[i]
	}
	return nil
}

// Open returns the conflicts that the sandbox has not resolved, and that no apply has handed to the user.
func (all Conflicts) Open(top *fstree.Root, base *snapshot.Snapshot) Conflicts {
	return slices.DeleteFunc(slices.Clone(all), func(c Conflict) bool {
		if c.Side != nil {
			_, err := top.Stat(string(c.Side))
			return fstree.Gone(err) || base.Find(string(c.Side)) != nil
		}
		text, _, err := textAt(top, string(c.Path))
		applied := base.Find(string(c.Path))
		return err == nil && !strings.Contains("\n"+text, "\n<<<<<<< "+usersLabel) || applied != nil && applied.Hash.String() == hashOf(text)
	})
}

// Describe returns the conflicts as callers see them.
func (all Conflicts) Describe() (described []rpc.Conflict) {
	for _, c := range all {
		text := fmt.Sprintf("the user and the sandbox have changed the same lines; the user's follow <<<<<<< %s, and the sandbox's come before >>>>>>> %s", usersLabel, sandboxLabel)
		if c.Side != nil {
			text = fmt.Sprintf("%s; the sandbox's version is %q until that is renamed or removed", c.Why, c.Side)
		}
		described = append(described, rpc.Conflict{Path: strings.ToValidUTF8(string(c.Path), "\ufffd"), Message: text})
	}
	return described
}

// moveAside gives what the sandbox has at a path another name, to make way for a change.
func (m *Merge) moveAside(c *incoming, path, why string) error {
	if c.git.Ignored || c.inCache {
		m.shelved = append(m.shelved, path)
		_, err := m.Top.MoveToFreeName(path, m.Home, shelf+"/"+path, "")
		return err
	}
	side, err := m.Top.MoveToFreeName(path, m.Top, path, fstree.SideSuffix)
	if err == nil {
		m.Conflicts.add(Conflict{Path: []byte(path), Side: []byte(side), Why: why})
	}
	return err
}
