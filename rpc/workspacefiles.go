package rpc

import (
	"context"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

// FilesParams are the parameters of workspace.files.
type FilesParams struct {
	ID WorkspaceID `json:"id"`
	// Path is the directory to list. The default is the workspace's root.
	Path      string `json:"path,omitzero"`
	Recursive bool   `json:"recursive,omitzero"`
	// Limit is the most entries in a page. Its default and maximum is 1,000.
	Limit  int    `json:"limit,omitzero"`
	Cursor string `json:"cursor,omitzero"`
}

// FileList is one page of a workspace's entries.
type FileList struct {
	Entries    []FileInfo `json:"entries"`
	NextCursor string     `json:"next_cursor,omitzero"`
}

// FileInfo describes an entry of a workspace or a sandbox.
type FileInfo struct {
	// Path is relative to a workspace's root. Like every path of the file methods, it is escaped by [EscapePath].
	Path       string    `json:"path"`
	Kind       FileKind  `json:"kind"`
	SizeBytes  int64     `json:"size_bytes"`
	ModifiedAt time.Time `json:"modified_at"`
	// Mode is set for a sandbox's entries, other than symlinks.
	Mode FileMode `json:"mode,omitzero"`
	// Target is the target of a symlink, escaped by [EscapePath].
	Target string `json:"target,omitzero"`
	// Details is set for a sandbox's files, and in a list of those only on request.
	Details *FileDetails `json:"details,omitzero"`
}

// ReadParams are the parameters of workspace.read.
type ReadParams struct {
	ID     WorkspaceID `json:"id"`
	Path   string      `json:"path"`
	Offset int64       `json:"offset,omitzero"`
	// Length is the most bytes to read. Its default and maximum is 1 MiB.
	Length int64 `json:"length,omitzero"`
}

// FileContent is the result of workspace.read. The bytes are in Content if they are text, and in Data otherwise.
type FileContent struct {
	Content *string `json:"content,omitzero"`
	Data    []byte  `json:"base64,omitzero"`
	// SizeBytes is the size of the whole file.
	SizeBytes int64 `json:"size_bytes"`
	// NextOffset is the offset at which to continue reading.
	NextOffset int64 `json:"next_offset"`
	EOF        bool  `json:"eof"`
}

// WriteParams are the parameters of workspace.write. Set either Content or Data.
type WriteParams struct {
	ID      WorkspaceID `json:"id"`
	Path    string      `json:"path"`
	Content *string     `json:"content,omitzero"`
	Data    []byte      `json:"base64,omitzero"`
	// Executable sets or clears the file's execute permission. If it is nil, an existing file keeps its mode.
	Executable *bool `json:"executable,omitzero"`
}

// RemoveParams are the parameters of workspace.remove.
type RemoveParams struct {
	ID   WorkspaceID `json:"id"`
	Path string      `json:"path"`
	// Recursive must be set to remove a directory that is not empty.
	Recursive bool `json:"recursive,omitzero"`
}

// GrepParams are the parameters of workspace.grep.
type GrepParams struct {
	ID WorkspaceID `json:"id"`
	// Pattern is a regular expression in RE2 syntax, or plain text if Fixed is set.
	Pattern    string `json:"pattern"`
	Fixed      bool   `json:"fixed,omitzero"`
	IgnoreCase bool   `json:"ignore_case,omitzero"`
	// Path is the directory or file to search. The default is the workspace's root.
	Path string `json:"path,omitzero"`
	// Include, if set, limits the search to files that match a glob. A glob without a slash matches at any depth.
	Include []string `json:"include,omitzero"`
	// Limit is the most matches to return: 100 by default, and at most 1,000.
	Limit int `json:"limit,omitzero"`
}

// GrepResult is the result of workspace.grep.
type GrepResult struct {
	Matches []Match `json:"matches"`
	// Truncated is set if the search stopped at a limit, so there may be more matches.
	Truncated bool `json:"truncated"`
}

// A Match is a line in which workspace.grep found its pattern.
type Match struct {
	Path string `json:"path"`
	Line int    `json:"line"`
	Text string `json:"text"`
}

// ListFiles returns a page of the entries in a workspace's directory.
func (c *Client) ListFiles(ctx context.Context, params FilesParams) (*FileList, error) {
	return call[FileList](ctx, c, "workspace.files", params)
}

// ReadFile returns a part of a workspace's file.
func (c *Client) ReadFile(ctx context.Context, params ReadParams) (*FileContent, error) {
	return call[FileContent](ctx, c, "workspace.read", params)
}

// WriteFile creates or replaces a workspace's file atomically, and creates any missing parent directories.
func (c *Client) WriteFile(ctx context.Context, params WriteParams) (*FileInfo, error) {
	return call[FileInfo](ctx, c, "workspace.write", params)
}

// RemoveFile deletes a file or directory of a workspace.
func (c *Client) RemoveFile(ctx context.Context, params RemoveParams) error {
	return callNoResult(ctx, c, "workspace.remove", params)
}

// GrepFiles searches a workspace's text files.
func (c *Client) GrepFiles(ctx context.Context, params GrepParams) (*GrepResult, error) {
	return call[GrepResult](ctx, c, "workspace.grep", params)
}

// escapedByte matches the escape for one byte of a path. The byte is never ASCII, so an escape cannot hide "/" or ".".
var escapedByte = regexp.MustCompile("\uFFFD[89A-F][0-9A-F]")

// EscapePath converts a file system path to the UTF-8 form that the workspace file methods take and return.
//
// A byte that is not UTF-8 becomes U+FFFD and two upper-case hexadecimal digits, so "caf\xe9" is "caf\uFFFDE9". A real
// U+FFFD that precedes two such digits has its three bytes escaped. Everything else is unchanged.
func EscapePath(path string) string {
	if !strings.ContainsRune(path, utf8.RuneError) { // ContainsRune matches invalid bytes too.
		return path
	}
	var text strings.Builder
	for path != "" {
		r, size := utf8.DecodeRuneInString(path)
		if r == utf8.RuneError && (size == 1 || escapedByte.MatchString(path[:min(size+2, len(path))])) {
			for _, b := range []byte(path[:size]) {
				fmt.Fprintf(&text, "\uFFFD%02X", b)
			}
		} else {
			text.WriteString(path[:size])
		}
		path = path[size:]
	}
	return text.String()
}

// UnescapePath is the inverse of EscapePath.
func UnescapePath(text string) string {
	return escapedByte.ReplaceAllStringFunc(text, func(escape string) string {
		b, err := strconv.ParseUint(strings.TrimPrefix(escape, "\uFFFD"), 16, 8)
		if err != nil { // The pattern matched an invalid byte as U+FFFD.
			return escape
		}
		return string([]byte{byte(b)})
	})
}

// PathAsText converts a path that a person typed to the form of EscapePath. The input may be raw bytes, or already
// escaped, as when it is copied from a listing.
func PathAsText(typed string) string {
	if utf8.ValidString(typed) {
		return typed
	}
	return EscapePath(UnescapePath(typed))
}
