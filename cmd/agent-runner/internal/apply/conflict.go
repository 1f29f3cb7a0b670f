package apply

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/agent-runner/agent-runner/internal/diff3"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// notCopied describes a conflict with a file that was excluded from the copy, or that the user created later. Such a
// file never gets conflict markers.
const notCopied = "you have a file there that the copy did not have"

// A conflict is a change that cannot be made without losing something of the user's.
type conflict struct {
	change *rpc.FileChange
	found  node
	why    string
	remedy string // how both sides are kept
	// lines are the spans of a text's old version that both sides have edited.
	lines []diff3.Span
}

// A ConflictError refuses changes that conflict with the user's. Options.KeepBoth overrides it.
type ConflictError struct{ error }

func refusalOf(conflicts []conflict) error {
	var changed, uncopied []Note
	for _, c := range conflicts {
		if c.why == notCopied {
			uncopied = append(uncopied, Note{c.change.Path, c.why})
		} else {
			changed = append(changed, Note{c.change.Path, c.why})
		}
	}
	var causes []string
	if len(changed) > 0 {
		causes = append(causes, "changed here since the copy was taken: "+summary(changed))
	}
	if len(uncopied) > 0 {
		causes = append(causes, "written in the sandbox too: "+summary(uncopied))
	}
	return &ConflictError{nothingApplied(errors.New(strings.Join(causes, "; ")))}
}

// summary names the first few of the notes in one line.
func summary(notes []Note) string {
	const shown = 5
	var parts []string
	for _, n := range notes[:min(len(notes), shown)] {
		parts = append(parts, fmt.Sprintf("%q (%s)", n.Path, n.Text))
	}
	if len(notes) > shown {
		parts = append(parts, fmt.Sprint(len(notes)-shown, " more"))
	}
	return strings.Join(parts, ", ")
}

// merge plans a file that both sides have written.
func (p *plan) merge(c *rpc.FileChange, now node) error {
	path, before := c.ExactPath(), nodeOf(c.Before)
	if !before.isFile() {
		return p.writeBeside(c, now, path, notCopied)
	}
	texts, allText, err := readTexts(version{p.at(path), now}, version{p.read, before}, version{p.read, nodeOf(c.After)})
	if err != nil {
		return err
	}
	if !allText {
		return p.writeBeside(c, now, path, "not text")
	}
	merged, conflicts := diff3.Merge(texts[1], texts[0], texts[2], "yours", "sandbox")
	if len(conflicts) > 0 && p.uncopied[path] {
		return p.writeBeside(c, now, path, notCopied)
	}
	if len(conflicts) > 0 {
		p.conflicts = append(p.conflicts, conflict{c, now, "in the same lines", "both versions are in it, between conflict markers", conflicts})
	}
	sha256 := hashOf(merged)
	p.merged[sha256] = merged
	p.add(path, now, rewritten(now, c, sha256))
	return nil
}

// A version is a node, with the source of its content.
type version struct {
	read source
	node node
}

// readTexts returns the content of each version. It stops, with allText false, at the first version that is not text.
func readTexts(versions ...version) (texts []string, allText bool, _ error) {
	for _, v := range versions {
		text, isText, err := v.read.text(v.node)
		if err != nil || !isText {
			return nil, false, err
		}
		texts = append(texts, text)
	}
	return texts, true, nil
}

// writeBeside plans a change at or beneath an obstacle, and sends it to a new name beside the obstacle.
func (p *plan) writeBeside(c *rpc.FileChange, now node, obstacle, why string) error {
	path, to := c.ExactPath(), newNode(c.After)
	if now.isFile() && to.isFile() { // The new file must not be more accessible than the user's version.
		to.Mode, to.Umask = changedMode(now.Mode, c)&permissions, false
	}
	for n := 1; p.sides[obstacle] == ""; n++ {
		side := withSuffix(obstacle, fstree.SideSuffix)
		if n > 1 {
			side = withSuffix(obstacle, fstree.SideSuffix+"-"+strconv.Itoa(n))
		}
		there, err := p.planned(side)
		if err != nil {
			return err
		}
		isWritten := path == obstacle && !to.isDir() && there.sameContent(to)
		if !p.claimed[side] && (!there.exists() || isWritten) {
			p.sides[obstacle], p.claimed[side] = side, true
		}
	}
	side := p.sides[obstacle] + strings.TrimPrefix(path, obstacle)
	there, err := p.lookup(side)
	if !there.exists() {
		p.add(side, there, to)
	}
	p.conflicts = append(p.conflicts, conflict{c, now, why, fmt.Sprintf("the sandbox's version is %q", side), nil})
	return err
}

// withSuffix appends suffix to path, and shortens the last name if the result would be too long.
func withSuffix(path, suffix string) string {
	const maxName = 255
	dir, name := fstree.Split(path)
	if len(name)+len(suffix) > maxName {
		name = strings.ToValidUTF8(name[:maxName-len(suffix)], "")
	}
	return fstree.Join(dir, name+suffix)
}
