package e2b

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"path"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// metadataPrefix begins the attributes that hold a file's metadata.
const metadataPrefix = "e2b."

type pathRequest struct {
	Path string `json:"path"`
}

type entry struct {
	Name          string            `json:"name"`
	Type          string            `json:"type"`
	Path          string            `json:"path"`
	Size          int64             `json:"size,string"`
	Mode          uint32            `json:"mode"`
	Permissions   string            `json:"permissions"`
	Owner         string            `json:"owner"`
	Group         string            `json:"group"`
	ModifiedTime  time.Time         `json:"modifiedTime"`
	IsSymlink     bool              `json:"isSymlink,omitzero"`
	SymlinkTarget string            `json:"symlinkTarget,omitzero"`
	Metadata      map[string]string `json:"metadata,omitzero"`
}

type entryResponse struct {
	Entry *entry `json:"entry"`
}

// entryOf describes a file that has its details. A symlink has the type and the mode of what it leads to.
func entryOf(info *rpc.FileInfo) *entry {
	d, kind, mode := info.Details, info.Kind, info.Mode
	absolute := rpc.UnescapePath(d.AbsolutePath)
	e := &entry{
		Name: path.Base(absolute), Type: "FILE_TYPE_FILE", Path: absolute, Size: d.StatSize, Owner: d.Owner, Group: d.Group, ModifiedTime: info.ModifiedAt,
		IsSymlink: kind == rpc.KindSymlink, SymlinkTarget: rpc.UnescapePath(info.Target), Metadata: metadataOf(d),
	}
	if end := d.LeadsTo; end != nil {
		kind, mode, e.SymlinkTarget = end.Kind, end.Mode, rpc.UnescapePath(end.Path)
	}
	bits, _ := mode.Bits() // A symlink that leads nowhere has none.
	e.Mode = bits & uint32(fs.ModePerm)
	shown := fs.FileMode(e.Mode)
	switch kind { //nolint:exhaustive // E2B calls all others files.
	case rpc.KindDirectory:
		e.Type, shown = "FILE_TYPE_DIRECTORY", shown|fs.ModeDir
	case rpc.KindSymlink:
		e.Type = "FILE_TYPE_SYMLINK"
	}
	if e.IsSymlink {
		shown = fs.ModeSymlink | fs.ModePerm
	}
	e.Permissions = shown.String()
	return e
}

func metadataOf(d *rpc.FileDetails) (metadata map[string]string) {
	for name, value := range d.Attributes {
		if key, isOurs := strings.CutPrefix(name, metadataPrefix); isOurs {
			if metadata == nil {
				metadata = map[string]string{}
			}
			metadata[key] = value
		}
	}
	return metadata
}

// file returns the spelling of a path for the file methods.
func (x exchange) file(given string) string { return rpc.EscapePath(x.sandbox.pathOf(given)) }

func (x exchange) entryAt(ctx context.Context, spelled, user string) (*entry, error) {
	info, err := ask[rpc.SandboxFileInfo](ctx, x.call, "sandbox.stat", rpc.SandboxStatParams{ID: x.sandbox.ID, Path: spelled, NoFollow: true, User: user})
	if err != nil {
		return nil, err
	}
	return entryOf(&info.FileInfo), nil
}

func errnoOf(err error) string {
	if e, ok := errors.AsType[*rpc.Error](err); ok {
		return e.Details["errno"]
	}
	return ""
}

func (x exchange) stat(ctx context.Context, r *pathRequest) (*entryResponse, error) {
	user, err := x.user()
	if err != nil {
		return nil, err
	}
	e, err := x.entryAt(ctx, x.file(r.Path), user)
	if errnoOf(err) == "ENOTDIR" { // Clients ask this way whether a path exists.
		err = web.WithStatus(http.StatusNotFound, err)
	}
	return &entryResponse{e}, err
}

func (x exchange) makeDir(ctx context.Context, r *pathRequest) (*entryResponse, error) {
	user, err := x.user()
	if err != nil {
		return nil, err
	}
	if e, err := x.entryAt(ctx, x.file(r.Path), user); err == nil && e.Type == "FILE_TYPE_DIRECTORY" {
		return nil, connect.NewError(connect.CodeAlreadyExists, fmt.Errorf("the directory %q exists already", e.Path))
	}
	info, err := ask[rpc.SandboxFileInfo](ctx, x.call, "sandbox.mkdir", rpc.SandboxMkdirParams{ID: x.sandbox.ID, Path: x.file(r.Path), User: user})
	if err != nil {
		return nil, err
	}
	return &entryResponse{entryOf(&info.FileInfo)}, nil
}

type moveRequest struct {
	Source      string `json:"source"`
	Destination string `json:"destination"`
}

func (x exchange) move(ctx context.Context, r *moveRequest) (*entryResponse, error) {
	user, err := x.user()
	if err := cmp.Or(err, required("source", r.Source), required("destination", r.Destination)); err != nil {
		return nil, err
	}
	info, err := ask[rpc.SandboxFileInfo](ctx, x.call, "sandbox.move", rpc.SandboxMoveParams{ID: x.sandbox.ID, Path: x.file(r.Source), To: x.file(r.Destination), User: user})
	if err != nil {
		return nil, err
	}
	return &entryResponse{entryOf(&info.FileInfo)}, nil
}

// required refuses an empty path where that would stand for all of a home.
func required(field, given string) error {
	if given == "" {
		return fault.Invalid(field, "is required")
	}
	return nil
}

func (x exchange) remove(ctx context.Context, r *pathRequest) (*empty, error) {
	user, err := x.user()
	if err := cmp.Or(err, required("path", r.Path)); err != nil {
		return nil, err
	}
	err = tell(ctx, x.call, "sandbox.remove", rpc.SandboxRemoveParams{ID: x.sandbox.ID, Path: x.file(r.Path), Recursive: true, User: user})
	if errnoOf(err) == "ENOENT" {
		err = nil
	}
	return &empty{}, err
}

type listRequest struct {
	Path  string `json:"path"`
	Depth int    `json:"depth"`
}

type listResponse struct {
	Entries []*entry `json:"entries"`
}

// entryWeight is about how much memory an entry takes beside its texts, decoded and encoded.
const entryWeight = 512

func (x exchange) listDir(ctx context.Context, r *listRequest) (*listResponse, error) {
	user, err := x.user()
	if err != nil {
		return nil, err
	}
	// The slash makes it an error to list a file.
	p := rpc.SandboxFilesParams{ID: x.sandbox.ID, Path: cmp.Or(x.file(r.Path), ".") + "/", Recursive: true, Depth: max(r.Depth, 1), Details: true, User: user}
	for list := (&listResponse{}); ; {
		page, err := ask[rpc.SandboxFileList](ctx, x.call, "sandbox.files", p)
		if err != nil {
			return nil, err
		}
		for _, info := range page.Entries {
			if info.Details == nil {
				return nil, fault.New(rpc.CodeInternal, "a process in the sandbox may have tampered with its file server", "a list lacks its details")
			}
			e := entryOf(&info)
			if refusal := x.held.Take(e.weight()); refusal != nil {
				return nil, refusal
			}
			list.Entries = append(list.Entries, e)
		}
		if p.Cursor = page.NextCursor; p.Cursor == "" {
			return list, nil
		}
	}
}

func (e *entry) weight() int {
	size := len(e.Path) + len(e.SymlinkTarget) + len(e.Owner) + len(e.Group)
	for key, value := range e.Metadata {
		size += len(key) + len(value) + entryWeight/8
	}
	return entryWeight + 2*size
}
