package files

import (
	"context"
	"io"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/proto/fileproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// Upload writes a file, or unpacks an archive. It reads input only once the sandbox can take that, and never after it has returned.
func (s Service) Upload(ctx context.Context, caller auth.Caller, p *rpc.SandboxUploadParams, input io.Reader) (t *rpc.Transfer, err error) {
	t = &rpc.Transfer{}
	counted := streams{input: io.TeeReader(input, counter{&t.Bytes})}
	if !p.Tar {
		r := newRequest(fileproto.Write, p.ID, p.User, p.Path)
		r.setMode(p.Mode)
		r.setAttributes(p.Attributes)
		written, err := describe(ask[fileproto.Info](ctx, s, caller, r, counted))
		if err == nil {
			t.File, t.Notice = &written.FileInfo, written.Notice
		}
		return t, err
	}
	r := newRequest(fileproto.Unpack, p.ID, p.User, p.Path)
	if p.Mode != "" {
		r.refuse(fault.Invalid("mode", "does not go with tar, whose entries have their own"))
	}
	if p.Attributes != nil {
		r.refuse(fault.Invalid("attributes", "do not go with tar"))
	}
	_, t.Notice, err = ask[fileproto.Done](ctx, s, caller, r, counted)
	return t, err
}

// Download sends a file, or an archive. Only its result says that output has received the whole.
func (s Service) Download(ctx context.Context, caller auth.Caller, p *rpc.SandboxDownloadParams, output io.Writer) (t *rpc.Transfer, err error) {
	op := fileproto.Download
	if p.Tar {
		op = fileproto.Pack
	}
	t = &rpc.Transfer{}
	_, t.Notice, err = ask[fileproto.Done](ctx, s, caller, newRequest(op, p.ID, p.User, p.Path), streams{output: io.MultiWriter(output, counter{&t.Bytes})})
	return t, err
}

type counter struct{ total *int64 }

func (c counter) Write(p []byte) (int, error) {
	*c.total += int64(len(p))
	return len(p), nil
}

var eventKinds = map[fileproto.EventKind]rpc.FileEventKind{
	fileproto.Watching: rpc.FileWatching, fileproto.Created: rpc.FileCreated, fileproto.Modified: rpc.FileModified,
	fileproto.Attributes: rpc.FileAttributes, fileproto.Removed: rpc.FileRemoved, fileproto.Overflow: rpc.FileOverflow,
}

// Watch sends the changes in a directory, until that has gone or the caller hangs up.
func (s Service) Watch(ctx context.Context, caller auth.Caller, p *rpc.SandboxWatchParams, send func(rpc.FileEvent) error) (*rpc.SandboxDone, error) {
	r := newRequest(fileproto.Watch, p.ID, p.User, p.Path)
	r.Recursive = p.Recursive
	_, notice, err := ask[fileproto.Done](ctx, s, caller, r, streams{event: func(e *fileproto.Event, notice string) error {
		return send(rpc.FileEvent{Kind: eventKinds[e.Kind], Path: rpc.EscapePath(e.Path), Directory: e.Directory, Moved: e.Moved, Notice: notice})
	}})
	return &rpc.SandboxDone{Notice: notice}, err
}
