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

func (all Conflicts) indexMarked() map[string]int {
	marked := map[string]int{}
	for i, c := range all {
		if c.Side == nil {
			marked[string(c.Path)] = i
		}
	}
	return marked
}

func (m *Merge) addMarked(c Conflict) {
	if i, found := m.marked[string(c.Path)]; found {
		m.Conflicts[i] = c
	} else {
		m.marked[string(c.Path)], m.Conflicts = len(m.Conflicts), append(m.Conflicts, c)
	}
}

// markedAs returns the conflict whose markers a file still has, with no edit since, or nil.
func (m *Merge) markedAs(path, text string) *Conflict {
	if i, found := m.marked[path]; found && m.Conflicts[i].Marked == hashOf(text) {
		return &m.Conflicts[i]
	}
	return nil
}

// Unresolved returns the conflicts of which the workspace still has the markers, or the second file.
func (all Conflicts) Unresolved(top *fstree.Root) Conflicts {
	return slices.DeleteFunc(slices.Clone(all), func(c Conflict) bool {
		if c.Side != nil {
			_, err := top.Stat(string(c.Side))
			return fstree.Gone(err)
		}
		text, _, err := textAt(top, string(c.Path))
		return err == nil && !strings.Contains("\n"+text, "\n<<<<<<< "+usersLabel)
	})
}

// NotApplied returns the conflicts that no apply has handed to the user.
func (all Conflicts) NotApplied(top *fstree.Root, base *snapshot.Snapshot) Conflicts {
	return slices.DeleteFunc(slices.Clone(all), func(c Conflict) bool {
		if c.Side != nil {
			return base.Find(string(c.Side)) != nil
		}
		hash, err := top.HashFile(string(c.Path))
		applied := base.Find(string(c.Path))
		return err == nil && applied != nil && applied.Hash == hash
	})
}

// Describe returns the conflicts as callers see them.
func (all Conflicts) Describe() (described []rpc.Conflict) {
	for _, c := range all {
		text := fmt.Sprintf("the user and the sandbox have changed the same lines; the user's follow <<<<<<< %s, and the sandbox's come before >>>>>>> %s", usersLabel, sandboxLabel)
		if c.Side != nil {
			text = fmt.Sprintf("%s; the sandbox's version is %q until that is renamed or removed", c.Why, c.Side)
		}
		described = append(described, rpc.Conflict{Path: rpc.EscapePath(string(c.Path)), Message: text})
	}
	return described
}

// moveAside gives what the sandbox has at a path another name, to make way for a change.
func (m *Merge) moveAside(c *incoming, path, why string) error {
	delete(m.writes.seen, path)
	if c.git.Ignored || c.inCache {
		m.shelved = append(m.shelved, path)
		_, err := m.Top.MoveToFreeName(path, m.Home, shelf+"/"+path, "")
		return err
	}
	side, err := m.Top.MoveToFreeName(path, m.Top, path, fstree.SideSuffix)
	if err == nil {
		m.Conflicts = append(m.Conflicts, Conflict{Path: []byte(path), Side: []byte(side), Why: why})
	}
	return err
}
