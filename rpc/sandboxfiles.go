package rpc

import (
	"context"
	"fmt"
	"strconv"
)

// The file methods of a sandbox act as a command in it would. Each path is absolute, starts with "~/", or is relative
// to the sandbox's Cwd, and is escaped by [EscapePath]. The [Error] for a failed system call has the details "errno"
// and "path". Each User is as in a [Command], and each Notice as in a [RunJobResult].

// A FileMode holds permissions in octal, as chmod takes them: "0644" or "755".
type FileMode string

// ModeOf returns the FileMode for the low twelve bits of a mode.
func ModeOf(bits uint32) FileMode { return FileMode(fmt.Sprintf("%04o", bits&0o7777)) }

// Bits is the inverse of ModeOf. It reports whether m is a mode.
func (m FileMode) Bits() (bits uint32, ok bool) {
	n, err := strconv.ParseUint(string(m), 8, 12)
	return uint32(n), err == nil
}

// FileDetails are what ls -l and getfattr would add to a [FileInfo].
type FileDetails struct {
	// AbsolutePath is the path from the root, with the symlinks in it as they are.
	AbsolutePath string `json:"absolute_path"`
	// Owner and Group are names, or numbers where the sandbox has none.
	Owner string `json:"owner"`
	Group string `json:"group"`
	// StatSize is the size that stat gives, to a directory or a symlink too.
	StatSize int64 `json:"stat_size"`
	// Attributes are the extended attributes that begin with "user.", without that. It lacks those that are not UTF-8, or past 4 KiB in all.
	Attributes map[string]string `json:"attributes,omitzero"`
	// LeadsTo is set for a symlink that leads somewhere. Its path is absolute, and goes through no symlink.
	LeadsTo *LinkEnd `json:"leads_to,omitzero"`
}

// A LinkEnd is what a symlink leads to.
type LinkEnd struct {
	Path string   `json:"path"`
	Kind FileKind `json:"kind"`
	Mode FileMode `json:"mode"`
}

// SandboxReadParams are the parameters of sandbox.read.
type SandboxReadParams struct {
	ID     SandboxID `json:"id"`
	Path   string    `json:"path"`
	Offset int64     `json:"offset,omitzero"`
	// Length is the most bytes to read. Its default and maximum is 1 MiB.
	Length int64  `json:"length,omitzero"`
	User   string `json:"user,omitzero"`
}

// SandboxFileContent is the result of sandbox.read.
type SandboxFileContent struct {
	FileContent
	Notice string `json:"notice,omitzero"`
}

// SandboxWriteParams are the parameters of sandbox.write. Set either Content or Data.
type SandboxWriteParams struct {
	ID      SandboxID `json:"id"`
	Path    string    `json:"path"`
	Content *string   `json:"content,omitzero"`
	Data    []byte    `json:"base64,omitzero"`
	Append  bool      `json:"append,omitzero"`
	// Mode, if empty, keeps an existing file's mode, and is 0644 for a new file.
	Mode FileMode `json:"mode,omitzero"`
	User string   `json:"user,omitzero"`
}

// SandboxStatParams are the parameters of sandbox.stat.
type SandboxStatParams struct {
	ID   SandboxID `json:"id"`
	Path string    `json:"path,omitzero"`
	// NoFollow describes a symlink itself, and not what it leads to.
	NoFollow bool   `json:"no_follow,omitzero"`
	User     string `json:"user,omitzero"`
}

// SandboxFileInfo is the result of sandbox.stat, and of the methods that make or move a file.
type SandboxFileInfo struct {
	FileInfo
	// RealPath is absolute, and leads through no symlink.
	RealPath string `json:"real_path"`
	UID      uint32 `json:"uid"`
	GID      uint32 `json:"gid"`
	// Links counts the file's hard links.
	Links  int64  `json:"links"`
	Notice string `json:"notice,omitzero"`
}

// SandboxFilesParams are the parameters of sandbox.files.
type SandboxFilesParams struct {
	ID SandboxID `json:"id"`
	// Path is the directory to list. The default is the sandbox's Cwd.
	Path      string `json:"path,omitzero"`
	Recursive bool   `json:"recursive,omitzero"`
	// Depth, unless zero, is how many levels a recursive list has.
	Depth int `json:"depth,omitzero"`
	// Details gives each entry its [FileDetails].
	Details bool `json:"details,omitzero"`
	// Limit is the most entries in a page. Its default and maximum is 1,000, and a page with Details ends at 200.
	Limit  int    `json:"limit,omitzero"`
	Cursor string `json:"cursor,omitzero"`
	User   string `json:"user,omitzero"`
}

// SandboxFileList is the result of sandbox.files. Each entry's path starts with the one that was listed.
type SandboxFileList struct {
	FileList
	Notice string `json:"notice,omitzero"`
}

// SandboxMkdirParams are the parameters of sandbox.mkdir.
type SandboxMkdirParams struct {
	ID   SandboxID `json:"id"`
	Path string    `json:"path"`
	// Mode is for the directory itself, if that is new. The default is 0755.
	Mode FileMode `json:"mode,omitzero"`
	User string   `json:"user,omitzero"`
}

// SandboxMoveParams are the parameters of sandbox.move.
type SandboxMoveParams struct {
	ID   SandboxID `json:"id"`
	Path string    `json:"path"`
	// To is the new path, and not a directory to move into. A file or an empty directory there is replaced.
	To   string `json:"to"`
	User string `json:"user,omitzero"`
}

// SandboxRemoveParams are the parameters of sandbox.remove.
type SandboxRemoveParams struct {
	ID   SandboxID `json:"id"`
	Path string    `json:"path"`
	// Recursive must be set to remove a directory that is not empty.
	Recursive bool   `json:"recursive,omitzero"`
	User      string `json:"user,omitzero"`
}

// SandboxDone is the result of a file method that has nothing else to say.
type SandboxDone struct {
	Notice string `json:"notice,omitzero"`
}

// SandboxGrepParams are the parameters of sandbox.grep. They are as in [GrepParams].
type SandboxGrepParams struct {
	ID         SandboxID `json:"id"`
	Pattern    string    `json:"pattern"`
	Fixed      bool      `json:"fixed,omitzero"`
	IgnoreCase bool      `json:"ignore_case,omitzero"`
	// Path is the directory or file to search. The default is the sandbox's Cwd.
	Path    string   `json:"path,omitzero"`
	Include []string `json:"include,omitzero"`
	Limit   int      `json:"limit,omitzero"`
	User    string   `json:"user,omitzero"`
}

// SandboxGrepResult is the result of sandbox.grep.
type SandboxGrepResult struct {
	GrepResult
	Notice string `json:"notice,omitzero"`
}

// ReadSandboxFile returns a part of a sandbox's file.
func (c *Client) ReadSandboxFile(ctx context.Context, params SandboxReadParams) (*SandboxFileContent, error) {
	return call[SandboxFileContent](ctx, c, "sandbox.read", params)
}

// WriteSandboxFile writes a sandbox's file, and creates any missing parent directories. It returns once the data is synced.
func (c *Client) WriteSandboxFile(ctx context.Context, params SandboxWriteParams) (*SandboxFileInfo, error) {
	return call[SandboxFileInfo](ctx, c, "sandbox.write", params)
}

// StatSandboxFile describes a file or directory of a sandbox.
func (c *Client) StatSandboxFile(ctx context.Context, params SandboxStatParams) (*SandboxFileInfo, error) {
	return call[SandboxFileInfo](ctx, c, "sandbox.stat", params)
}

// ListSandboxFiles returns a page of the entries in a sandbox's directory.
func (c *Client) ListSandboxFiles(ctx context.Context, params SandboxFilesParams) (*SandboxFileList, error) {
	return call[SandboxFileList](ctx, c, "sandbox.files", params)
}

// MakeSandboxDirectory makes a directory and those above it, where they are missing.
func (c *Client) MakeSandboxDirectory(ctx context.Context, params SandboxMkdirParams) (*SandboxFileInfo, error) {
	return call[SandboxFileInfo](ctx, c, "sandbox.mkdir", params)
}

// MoveSandboxFile gives a file or directory a new path, on any of the sandbox's file systems.
func (c *Client) MoveSandboxFile(ctx context.Context, params SandboxMoveParams) (*SandboxFileInfo, error) {
	return call[SandboxFileInfo](ctx, c, "sandbox.move", params)
}

// RemoveSandboxFile deletes a file, a directory, or a symlink and not what that leads to.
func (c *Client) RemoveSandboxFile(ctx context.Context, params SandboxRemoveParams) (*SandboxDone, error) {
	return call[SandboxDone](ctx, c, "sandbox.remove", params)
}

// GrepSandboxFiles searches a sandbox's text files.
func (c *Client) GrepSandboxFiles(ctx context.Context, params SandboxGrepParams) (*SandboxGrepResult, error) {
	return call[SandboxGrepResult](ctx, c, "sandbox.grep", params)
}
