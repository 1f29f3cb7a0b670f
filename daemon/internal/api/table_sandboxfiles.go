package api

import (
	"context"
	"io"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/live/files"
	"github.com/agent-runner/agent-runner/rpc"
)

// FileStreams carry what a sandbox's file methods have beside their parameters and results.
type FileStreams struct {
	// Input has the bytes of an upload. It returns io.EOF only if those were whole. It is nil where a transport cannot carry any.
	Input io.Reader
	// Output takes the bytes of a download.
	Output io.Writer
	// Event takes the events of a watch.
	Event func(rpc.FileEvent) error
	// Context, unless empty, is a directory of the store in which a transport has put the files that the caller has sent for a build.
	Context string
}

// TakesInput reports whether the method reads FileStreams.Input.
func (m Method) TakesInput() bool { return m.name == "sandbox.upload" }

func (s *Server) sandboxFileMethods() []Method {
	f := files.Service{Live: s.Live}
	in := func(id rpc.SandboxID, path string) target { return target{sandbox: id, subject: path} }
	upload := func(ctx context.Context, c Call, p *rpc.SandboxUploadParams) (*rpc.Transfer, error) {
		if c.Files.Input == nil {
			return nil, fault.Invalid("method", "sandbox.upload needs an id, and cannot be in a batch")
		}
		return f.Upload(ctx, c.Caller, p, c.Files.Input)
	}
	download := func(ctx context.Context, c Call, p *rpc.SandboxDownloadParams) (*rpc.Transfer, error) {
		return f.Download(ctx, c.Caller, p, c.Files.Output)
	}
	watch := func(ctx context.Context, c Call, p *rpc.SandboxWatchParams) (*rpc.SandboxDone, error) {
		return f.Watch(ctx, c.Caller, p, c.Files.Event)
	}
	return []Method{
		{"sandbox.read", "Read a part of a sandbox's file.",
			owners, logCalls, returns(f.Read, func(p *rpc.SandboxReadParams) target { return in(p.ID, p.Path) })},
		{"sandbox.stat", "Describe a file or directory of a sandbox.",
			owners, logCalls, returns(f.Stat, func(p *rpc.SandboxStatParams) target { return in(p.ID, p.Path) })},
		{"sandbox.files", "List a sandbox's files.",
			owners, logCalls, returns(f.List, func(p *rpc.SandboxFilesParams) target { return in(p.ID, p.Path) })},
		{"sandbox.grep", "Search a sandbox's text files.",
			owners, logCalls, returns(f.Grep, func(p *rpc.SandboxGrepParams) target { return in(p.ID, p.Path) })},
		{"sandbox.write", "Replace a sandbox's file or add to it, making the directories above it.",
			owners, logCalls, returns(f.Write, func(p *rpc.SandboxWriteParams) target { return in(p.ID, p.Path) })},
		{"sandbox.mkdir", "Make a directory in a sandbox, and those above it.",
			owners, logCalls, returns(f.Mkdir, func(p *rpc.SandboxMkdirParams) target { return in(p.ID, p.Path) })},
		{"sandbox.move", "Give a sandbox's file or directory a new path.",
			owners, logCalls, returns(f.Move, func(p *rpc.SandboxMoveParams) target { return in(p.ID, p.Path+" -> "+p.To) })},
		{"sandbox.remove", "Delete a file or directory of a sandbox.",
			owners, logCalls, returns(f.Remove, func(p *rpc.SandboxRemoveParams) target { return in(p.ID, p.Path) })},
		{"sandbox.watch", "Send the changes in a sandbox's directory as notifications, until the caller hangs up.",
			owners, logCalls, handles(watch, func(p *rpc.SandboxWatchParams) target { return in(p.ID, p.Path) })},
		{"sandbox.upload", "Write a file, or unpack a tar archive, from raw bytes that follow the call.",
			owners, logAttempts, handles(upload, func(p *rpc.SandboxUploadParams) target { return in(p.ID, p.Path) })},
		{"sandbox.download", "Send a file, or a tar archive of a path, as raw bytes before the result.",
			owners, logCalls, handles(download, func(p *rpc.SandboxDownloadParams) target { return in(p.ID, p.Path) })},
	}
}
