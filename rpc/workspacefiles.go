package rpc

import "time"

// FilesParams are those of workspace.files.
type FilesParams struct {
	ID WorkspaceID `json:"id"`
	// Path is a directory, by default the top.
	Path      string `json:"path,omitzero"`
	Recursive bool   `json:"recursive,omitzero"`
	// Limit is at most 1,000, which is also what zero stands for.
	Limit  int    `json:"limit,omitzero"`
	Cursor string `json:"cursor,omitzero"`
}

// FileList is one page of a workspace's entries.
type FileList struct {
	Entries    []FileInfo `json:"entries"`
	NextCursor string     `json:"next_cursor,omitzero"`
}

// FileInfo describes an entry of a workspace.
type FileInfo struct {
	// Path is from the workspace's top. Here and in every parameter, it is spelled as EscapePath has it.
	Path       string    `json:"path"`
	Kind       FileKind  `json:"kind"`
	SizeBytes  int64     `json:"size_bytes"`
	ModifiedAt time.Time `json:"modified_at"`
	// Target is a symlink's, spelled like Path.
	Target string `json:"target,omitzero"`
}

// ReadParams are those of workspace.read.
type ReadParams struct {
	ID     WorkspaceID `json:"id"`
	Path   string      `json:"path"`
	Offset int64       `json:"offset,omitzero"`
	// Length is at most 1 MiB, which is also what zero stands for.
	Length int64 `json:"length,omitzero"`
}

// FileContent is the result of workspace.read. It has Content if the part is text, and else Data.
type FileContent struct {
	Content *string `json:"content,omitzero"`
	Data    []byte  `json:"base64,omitzero"`
	// SizeBytes is the whole file's.
	SizeBytes int64 `json:"size_bytes"`
	// NextOffset is where the part ends.
	NextOffset int64 `json:"next_offset"`
	EOF        bool  `json:"eof"`
}

// WriteParams are those of workspace.write, with one of Content and Data.
type WriteParams struct {
	ID      WorkspaceID `json:"id"`
	Path    string      `json:"path"`
	Content *string     `json:"content,omitzero"`
	Data    []byte      `json:"base64,omitzero"`
	// Executable, if nil, keeps the mode that the file has.
	Executable *bool `json:"executable,omitzero"`
}

// RemoveParams are those of workspace.remove.
type RemoveParams struct {
	ID   WorkspaceID `json:"id"`
	Path string      `json:"path"`
	// Recursive is needed for a directory that is not empty.
	Recursive bool `json:"recursive,omitzero"`
}

// GrepParams are those of workspace.grep.
type GrepParams struct {
	ID WorkspaceID `json:"id"`
	// Pattern is a regular expression in RE2's syntax or, with Fixed, plain text.
	Pattern    string `json:"pattern"`
	Fixed      bool   `json:"fixed,omitzero"`
	IgnoreCase bool   `json:"ignore_case,omitzero"`
	// Path is a directory or a file, by default the top.
	Path string `json:"path,omitzero"`
	// Include, unless empty, are globs of the files to search. One without a slash matches at any depth.
	Include []string `json:"include,omitzero"`
	// Limit is by default 100, and at most 1,000.
	Limit int `json:"limit,omitzero"`
}

// GrepResult is the result of workspace.grep.
type GrepResult struct {
	Matches []Match `json:"matches"`
	// Truncated is set if a bound kept something from being searched or returned.
	Truncated bool `json:"truncated"`
}

// A Match is a line that a pattern was found in.
type Match struct {
	Path string `json:"path"`
	Line int    `json:"line"`
	Text string `json:"text"`
}
