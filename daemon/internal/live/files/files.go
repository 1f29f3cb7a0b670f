// Package files answers the calls on a live sandbox's files. Each starts a file server in the sandbox, which has a
// command's rights and is as little trusted as one. The daemon itself opens none of the sandbox's paths.
package files

import (
	"bytes"
	"context"
	"errors"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/live"
	normal "github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	workspacefiles "github.com/agent-runner/agent-runner/daemon/internal/workspace/files"
	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/fileproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// A Service answers the file methods. Each acts on one of the caller's own sandboxes.
type Service struct{ Live *live.Service }

// A request is a call that is being put together from a method's parameters.
type request struct {
	fileproto.Call
	id   rpc.SandboxID
	user string
	// problem has what is wrong with the parameters, of which the caller is told the first.
	problem error
}

func newRequest(op fileproto.Op, id rpc.SandboxID, user, path string) *request {
	r := &request{Call: fileproto.Call{Op: op}, id: id, user: user}
	r.refuse(normal.CheckUser("user", user))
	needsName := op != fileproto.Stat && op != fileproto.List && op != fileproto.Grep && op != fileproto.Watch
	r.Path = r.path("path", path, needsName)
	return r
}

func (r *request) refuse(problem error) { r.problem = errors.Join(r.problem, problem) }

// path returns a parameter as the file system spells it.
func (r *request) path(field, given string, required bool) string {
	switch {
	case given == "" && required:
		r.refuse(fault.Invalid(field, "is required"))
	case strings.ContainsRune(given, 0):
		r.refuse(fault.Invalid(field, "has a NUL"))
	case len(given) > fstree.MaxPath:
		r.refuse(fault.TooLarge(field, fstree.MaxPath, "bytes"))
	}
	return rpc.UnescapePath(given)
}

func (r *request) setMode(mode rpc.FileMode) {
	bits, ok := mode.Bits()
	if mode != "" && !ok {
		r.refuse(fault.Invalid("mode", `want octal digits up to "7777", such as "0644"`))
	}
	r.Mode, r.HasMode = uint64(bits), ok
}

func (r *request) setAttributes(given map[string]string) {
	r.HasAttributes = given != nil
	for name, value := range given {
		r.Attributes = append(r.Attributes, fileproto.Attribute{Name: name, Value: value})
	}
	if !r.Attributes.Possible() {
		r.refuse(fault.Invalid("attributes", "each needs a name of 1 to %d bytes without a NUL, and there may be %d, of %d bytes together",
			fileproto.MaxAttributeName, browse.MaxPage, fileproto.MaxAttributeBytes))
	}
}

// Read returns a part of a file.
func (s Service) Read(ctx context.Context, caller auth.Caller, p *rpc.SandboxReadParams) (*rpc.SandboxFileContent, error) {
	r := newRequest(fileproto.Read, p.ID, p.User, p.Path)
	r.Range = browse.Range{Offset: p.Offset, Length: p.Length}
	r.refuse(workspacefiles.Refusal(r.Range.Check()))
	part, notice, err := ask[fileproto.Part](ctx, s, caller, r, streams{})
	if err != nil {
		return nil, err
	}
	return &rpc.SandboxFileContent{FileContent: *workspacefiles.ContentOf((*browse.Part)(part)), Notice: notice}, nil
}

// Stat describes a file or a directory.
func (s Service) Stat(ctx context.Context, caller auth.Caller, p *rpc.SandboxStatParams) (*rpc.SandboxFileInfo, error) {
	r := newRequest(fileproto.Stat, p.ID, p.User, p.Path)
	r.NoFollow = p.NoFollow
	return describe(ask[fileproto.Info](ctx, s, caller, r, streams{}))
}

func describe(info *fileproto.Info, notice string, err error) (*rpc.SandboxFileInfo, error) {
	if err != nil {
		return nil, err
	}
	described := workspacefiles.Describe(&info.Entry)
	described.Mode, described.Details = modeOf(&info.Entry), detailsOf(&info.Details)
	return &rpc.SandboxFileInfo{
		FileInfo: described, RealPath: rpc.EscapePath(info.RealPath), UID: uint32(info.UID), GID: uint32(info.GID), Links: info.Links, Notice: notice,
	}, nil
}

func detailsOf(d *fileproto.Details) *rpc.FileDetails {
	details := &rpc.FileDetails{AbsolutePath: rpc.EscapePath(d.AbsolutePath), Owner: rpc.EscapePath(d.Owner), Group: rpc.EscapePath(d.Group), StatSize: d.Size}
	if len(d.Attributes) > 0 {
		details.Attributes = map[string]string{}
	}
	for _, a := range d.Attributes {
		details.Attributes[a.Name] = a.Value
	}
	if d.LeadsTo.Path != "" {
		end := workspacefiles.Describe(&d.LeadsTo)
		details.LeadsTo = &rpc.LinkEnd{Path: end.Path, Kind: end.Kind, Mode: modeOf(&d.LeadsTo)}
	}
	return details
}

func modeOf(e *fstree.Entry) rpc.FileMode {
	if e.Kind == fstree.Symlink {
		return ""
	}
	return rpc.ModeOf(uint32(e.Mode))
}

// List returns a page of a directory's entries, or a file's own entry.
func (s Service) List(ctx context.Context, caller auth.Caller, p *rpc.SandboxFilesParams) (*rpc.SandboxFileList, error) {
	r := newRequest(fileproto.List, p.ID, p.User, p.Path)
	r.Listing, r.Detailed = browse.Listing{Recursive: p.Recursive, Depth: p.Depth, Limit: p.Limit, Cursor: p.Cursor}, p.Details
	r.refuse(workspacefiles.Refusal(r.Listing.Check()))
	page, notice, err := ask[fileproto.Page](ctx, s, caller, r, streams{})
	if err != nil {
		return nil, err
	}
	list := workspacefiles.ListOf(&page.Page)
	for i := range list.Entries {
		list.Entries[i].Mode = modeOf(&page.Entries[i])
	}
	for i := range page.Details {
		list.Entries[i].Details = detailsOf(&page.Details[i])
	}
	return &rpc.SandboxFileList{FileList: *list, Notice: notice}, nil
}

// Grep searches text files.
func (s Service) Grep(ctx context.Context, caller auth.Caller, p *rpc.SandboxGrepParams) (*rpc.SandboxGrepResult, error) {
	r := newRequest(fileproto.Grep, p.ID, p.User, p.Path)
	r.Query = browse.Query{Pattern: p.Pattern, Fixed: p.Fixed, IgnoreCase: p.IgnoreCase, Include: workspacefiles.Unescaped(p.Include), Limit: p.Limit}
	r.refuse(workspacefiles.Refusal(r.Query.Check()))
	found, notice, err := ask[fileproto.Found](ctx, s, caller, r, streams{})
	if err != nil {
		return nil, err
	}
	return &rpc.SandboxGrepResult{GrepResult: *workspacefiles.MatchesOf((*browse.Found)(found)), Notice: notice}, nil
}

// Write replaces a file's content, or adds to it.
func (s Service) Write(ctx context.Context, caller auth.Caller, p *rpc.SandboxWriteParams) (*rpc.SandboxFileInfo, error) {
	r := newRequest(fileproto.Write, p.ID, p.User, p.Path)
	r.Append = p.Append
	r.setMode(p.Mode)
	data, err := workspacefiles.DataOf(p.Content, p.Data)
	r.refuse(err)
	return describe(ask[fileproto.Info](ctx, s, caller, r, streams{input: bytes.NewReader(data)}))
}

// Mkdir makes a directory and those above it, where they are missing.
func (s Service) Mkdir(ctx context.Context, caller auth.Caller, p *rpc.SandboxMkdirParams) (*rpc.SandboxFileInfo, error) {
	r := newRequest(fileproto.Mkdir, p.ID, p.User, p.Path)
	r.setMode(p.Mode)
	return describe(ask[fileproto.Info](ctx, s, caller, r, streams{}))
}

// Move gives a file or a directory a new path.
func (s Service) Move(ctx context.Context, caller auth.Caller, p *rpc.SandboxMoveParams) (*rpc.SandboxFileInfo, error) {
	r := newRequest(fileproto.Move, p.ID, p.User, p.Path)
	r.To = r.path("to", p.To, true)
	return describe(ask[fileproto.Info](ctx, s, caller, r, streams{}))
}

// Remove deletes a file, a directory or a symlink.
func (s Service) Remove(ctx context.Context, caller auth.Caller, p *rpc.SandboxRemoveParams) (*rpc.SandboxDone, error) {
	r := newRequest(fileproto.Remove, p.ID, p.User, p.Path)
	r.Recursive = p.Recursive
	_, notice, err := ask[fileproto.Done](ctx, s, caller, r, streams{})
	return &rpc.SandboxDone{Notice: notice}, err
}
