package mcp

import (
	"cmp"
	"fmt"
	"path"
	"strings"

	"github.com/agent-runner/agent-runner/rpc"
)

const defaultEntries, defaultMatches = 200, 50

type writeInput struct {
	Path       string `json:"path"`
	Content    string `json:"content" jsonschema:"the whole of the file"`
	Executable *bool  `json:"executable,omitempty"`
}

type editInput struct {
	Path       string `json:"path"`
	OldText    string `json:"old_text" jsonschema:"exactly as the file has it, with enough around it to occur once"`
	NewText    string `json:"new_text"`
	ReplaceAll bool   `json:"replace_all,omitempty" jsonschema:"replace every occurrence"`
}

type writeResult struct {
	Path      string `json:"path"`
	SizeBytes int64  `json:"size_bytes"`
	noted
}

type listInput struct {
	Path      string `json:"path,omitempty" jsonschema:"a directory; by default the workspace"`
	Recursive bool   `json:"recursive,omitempty"`
	Cursor    string `json:"cursor,omitempty" jsonschema:"the next_cursor of the last page"`
}

type listResult struct {
	Entries    []string `json:"entries"`
	NextCursor string   `json:"next_cursor,omitempty"`
	noted
}

type grepInput struct {
	Pattern    string   `json:"pattern" jsonschema:"a regular expression (RE2)"`
	Path       string   `json:"path,omitempty" jsonschema:"a directory or file; by default the workspace"`
	Include    []string `json:"include,omitempty" jsonschema:"globs of the files to search, such as *.py"`
	Fixed      bool     `json:"fixed,omitempty" jsonschema:"take the pattern for plain text"`
	IgnoreCase bool     `json:"ignore_case,omitempty"`
	Limit      int      `json:"limit,omitempty" jsonschema:"by default 50"`
}

type grepResult struct {
	Matches   []string `json:"matches"`
	Truncated bool     `json:"truncated,omitempty"`
	noted
}

const workspaceWrite = "workspace_write"

func (s *session) addFileTools() {
	addInWorkspace(s, "workspace_read", reads, "Read a text file, or look at a PNG, JPEG, GIF or WebP image. A long text comes in parts, with a next_offset.", s.read)
	addInWorkspace(s, workspaceWrite, writes, "Create or replace a file, as UTF-8, and the directories above it.", s.write)
	addInWorkspace(s, "workspace_edit", writes, "Replace a piece of text in a file. The file keeps its line ends and its encoding.", s.edit)
	addInWorkspace(s, "workspace_list", reads, "List a directory. Directories end in a slash.", s.list)
	addInWorkspace(s, "workspace_grep", reads, "Search text files. Each match is path:line:text.", s.grep)
}

// tidy shortens a path of a result, unless it has "..", which may follow a symlink.
func tidy(name string) string {
	if strings.Contains("/"+name+"/", "/../") {
		return name
	}
	return path.Clean(name)
}

func written(info *rpc.FileInfo, err error) (*writeResult, error) {
	if err != nil {
		return nil, err
	}
	return &writeResult{Path: tidy(info.Path), SizeBytes: info.SizeBytes}, nil
}

func (s *session) write(c call, in *writeInput) (*writeResult, error) {
	if s.see(c, in.Path) { // The workspace has the user's edit by now, so no merge would keep it.
		return nil, refusal(rpc.CodeConflict, "read it again, and keep their edit", "nothing was written: the user has changed %s since you last read or wrote it", in.Path)
	}
	return written(s.files(c, in.Path).write(rpc.WriteParams{Path: in.Path, Content: &in.Content, Executable: in.Executable}))
}

func (s *session) edit(c call, in *editInput) (*writeResult, error) {
	files := s.files(c, in.Path)
	data, err := readWhole(files, in.Path, "change it with a command, such as sed")
	if err != nil {
		return nil, s.explainWithheld(c, in.Path, err)
	}
	d, err := decodeDocument(data)
	if err != nil {
		return nil, notText(in.Path, err, int64(len(data)))
	}
	text, count := replace(d.text, d.piece(in.OldText), d.piece(in.NewText))
	switch {
	case count == 0:
		return nil, refusal(rpc.CodeNotFound, "read the file again, and mind its spaces and line ends", "old_text is not in %s", in.Path)
	case count > 1 && !in.ReplaceAll:
		return nil, refusal(rpc.CodeConflict, "add the lines around it, or set replace_all", "old_text is in %s %d times", in.Path, count)
	}
	d.text = text
	if data, err = d.encode(); err != nil {
		return nil, err
	}
	return written(files.write(rpc.WriteParams{Path: in.Path, Data: append([]byte{}, data...)})) // Nil would mean no content.
}

func (s *session) list(c call, in *listInput) (*listResult, error) {
	page, err := s.files(c, in.Path).list(rpc.FilesParams{Path: in.Path, Recursive: in.Recursive, Limit: defaultEntries, Cursor: in.Cursor})
	if err != nil {
		return nil, err
	}
	result := &listResult{Entries: []string{}, NextCursor: page.NextCursor}
	for _, e := range page.Entries {
		result.Entries = append(result.Entries, tidy(e.Path)+map[rpc.FileKind]string{rpc.KindDirectory: "/", rpc.KindSymlink: " -> " + e.Target}[e.Kind])
	}
	return result, nil
}

func (s *session) grep(c call, in *grepInput) (*grepResult, error) {
	found, err := s.files(c, in.Path).grep(rpc.GrepParams{
		Pattern: in.Pattern, Path: in.Path, Include: in.Include, Fixed: in.Fixed, IgnoreCase: in.IgnoreCase, Limit: cmp.Or(in.Limit, defaultMatches),
	})
	if err != nil {
		return nil, err
	}
	result := &grepResult{Matches: []string{}, Truncated: found.Truncated}
	for _, m := range found.Matches {
		result.Matches = append(result.Matches, fmt.Sprintf("%s:%d:%s", tidy(m.Path), m.Line, m.Text))
	}
	return result, nil
}
