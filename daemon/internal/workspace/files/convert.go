package files

import (
	"errors"
	"time"

	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// The functions in this file stand between the API and package browse, for a sandbox's files too.

// Describe returns an entry as the API shows it.
func Describe(e *fstree.Entry) rpc.FileInfo {
	info := rpc.FileInfo{Path: rpc.EscapePath(e.Path), Kind: rpc.KindSpecial, SizeBytes: e.Size, ModifiedAt: time.Unix(0, e.MTime).UTC(), Target: rpc.EscapePath(e.Target)}
	switch {
	case e.Kind == fstree.Dir:
		info.Kind = rpc.KindDirectory
	case e.Kind == fstree.Symlink:
		info.Kind = rpc.KindSymlink
	case e.Exec():
		info.Kind = rpc.KindExecutable
	case e.Kind == fstree.File:
		info.Kind = rpc.KindFile
	}
	return info
}

// ListOf returns a page as the API shows it.
func ListOf(page *browse.Page) *rpc.FileList {
	list := &rpc.FileList{Entries: make([]rpc.FileInfo, len(page.Entries)), NextCursor: page.Next}
	for i := range page.Entries {
		list.Entries[i] = Describe(&page.Entries[i])
	}
	return list
}

// MatchesOf returns the result of a search as the API shows it.
func MatchesOf(found *browse.Found) *rpc.GrepResult {
	result := &rpc.GrepResult{Matches: make([]rpc.Match, len(found.Matches)), Truncated: found.Truncated}
	for i, m := range found.Matches {
		result.Matches[i] = rpc.Match{Path: rpc.EscapePath(m.Path), Line: m.Line, Text: m.Text}
	}
	return result
}

// ContentOf returns a part of a file as the API shows it.
func ContentOf(part *browse.Part) *rpc.FileContent {
	content := &rpc.FileContent{SizeBytes: part.Size, NextOffset: part.End, EOF: part.End == part.Size}
	if browse.IsText(part.Data) {
		content.Content = new(string(part.Data))
	} else {
		content.Data = part.Data
	}
	return content
}

// Unescaped returns a caller's globs as the file system spells them.
func Unescaped(globs []string) (raw []string) {
	for _, glob := range globs {
		raw = append(raw, rpc.UnescapePath(glob))
	}
	return raw
}

// DataOf returns the bytes that a write gives as text or in base64.
func DataOf(content *string, data []byte) ([]byte, error) {
	switch {
	case (content == nil) == (data == nil):
		return nil, invalid("content", `an empty file has "content": ""`, "give either content or base64")
	case content != nil:
		return []byte(*content), nil
	}
	return data, nil
}

// Refusal returns the caller's error for a *browse.FieldError, and nil for any other.
func Refusal(err error) error {
	if e, ok := errors.AsType[*browse.FieldError](err); ok {
		return invalid(e.Field, e.Hint, "%s", e.Problem)
	}
	return nil
}
