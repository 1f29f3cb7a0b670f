package mcp

import (
	"cmp"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/rpc"
)

// A fileAccess reaches files for one call. Its methods ignore the ID in their parameters.
type fileAccess interface {
	read(rpc.ReadParams) (*rpc.FileContent, error)
	write(rpc.WriteParams) (*rpc.FileInfo, error)
	list(rpc.FilesParams) (*rpc.FileList, error)
	grep(rpc.GrepParams) (*rpc.GrepResult, error)
}

// files returns the files that a command would see. It returns the workspace's alone if the user or the operator has chosen
// the screen, which keeps commands to the workspace too, if path is too long for a system call, or if there can be no sandbox.
func (s *session) files(c call, path string) fileAccess {
	b := s.sandbox
	if s.Live {
		if err := b.ensure(c); err != nil {
			return refusedFiles{err}
		}
		if b.isScreened() {
			return refusedFiles{refusal(rpc.CodeUnauthorized, "use workspace_exec", "the operator has commands screened, and the file tools then need a workspace, which --live has not")}
		}
		return sandboxFiles{c, b}
	}
	if isStrict(s.policy()) || len(path) >= unix.PathMax {
		b.copyOut(c)
		return workspaceFiles{c, b}
	}
	if c.effect == reads && b.isRefusedAsReadOnly() { // Each attempt would be a denial in the audit log.
		return workspaceFiles{c, b}
	}
	switch err := b.ensure(c); {
	case err == nil && b.isScreened():
		b.copyOut(c)
	case err == nil:
		return sandboxFiles{c, b}
	case rpc.CodeOf(err) != rpc.CodeReadOnly && c.ctx.Err() == nil:
		s.notes.add("only the workspace's files can be reached, as there is no sandbox: " + err.Error())
	}
	return workspaceFiles{c, b}
}

// sandboxFiles are all the files that a command sees.
type sandboxFiles struct {
	call    call
	sandbox *liveSandbox
}

func (f sandboxFiles) read(p rpc.ReadParams) (*rpc.FileContent, error) {
	b := f.sandbox
	part, err := inSandbox(f.call, b, func() (*rpc.SandboxFileContent, error) {
		return b.client.ReadSandboxFile(f.call.ctx, rpc.SandboxReadParams{ID: b.id, Path: p.Path, Offset: p.Offset, Length: p.Length})
	})
	if err != nil {
		return nil, err
	}
	b.notes.add(part.Notice)
	return &part.FileContent, nil
}

func (f sandboxFiles) write(p rpc.WriteParams) (_ *rpc.FileInfo, err error) {
	b := f.sandbox
	params := rpc.SandboxWriteParams{ID: b.id, Path: p.Path, Content: p.Content, Data: p.Data}
	if p.Executable != nil {
		if params.Mode, err = f.modeFor(p.Path, *p.Executable); err != nil {
			return nil, err
		}
	}
	info, err := inSandbox(f.call, b, func() (*rpc.SandboxFileInfo, error) { return b.client.WriteSandboxFile(f.call.ctx, params) })
	if err != nil {
		return nil, err
	}
	b.notes.add(info.Notice)
	return &info.FileInfo, nil
}

// modeFor returns a file's mode, or that of a new file, with the permission to execute it given or taken away.
func (f sandboxFiles) modeFor(path string, executable bool) (rpc.FileMode, error) {
	b := f.sandbox
	info, err := inSandbox(f.call, b, func() (*rpc.SandboxFileInfo, error) {
		return b.client.StatSandboxFile(f.call.ctx, rpc.SandboxStatParams{ID: b.id, Path: path})
	})
	if isAbout(err, rpc.CodeNotFound, "errno", "ENOENT") {
		info, err = &rpc.SandboxFileInfo{}, nil
	}
	if err != nil {
		return "", err
	}
	b.notes.add(info.Notice)
	bits, _ := cmp.Or(info.Mode, "0644").Bits()
	if executable {
		return rpc.ModeOf(bits | 0o100 | bits&0o044>>2), nil // Whoever may read the file may execute it.
	}
	return rpc.ModeOf(bits &^ 0o111), nil
}

func (f sandboxFiles) list(p rpc.FilesParams) (*rpc.FileList, error) {
	b := f.sandbox
	page, err := inSandbox(f.call, b, func() (*rpc.SandboxFileList, error) {
		return b.client.ListSandboxFiles(f.call.ctx, rpc.SandboxFilesParams{ID: b.id, Path: p.Path, Recursive: p.Recursive, Limit: p.Limit, Cursor: p.Cursor})
	})
	if err != nil {
		return nil, err
	}
	b.notes.add(page.Notice)
	return &page.FileList, nil
}

func (f sandboxFiles) grep(p rpc.GrepParams) (*rpc.GrepResult, error) {
	b := f.sandbox
	found, err := inSandbox(f.call, b, func() (*rpc.SandboxGrepResult, error) {
		return b.client.GrepSandboxFiles(f.call.ctx, rpc.SandboxGrepParams{
			ID: b.id, Pattern: p.Pattern, Fixed: p.Fixed, IgnoreCase: p.IgnoreCase, Path: p.Path, Include: p.Include, Limit: p.Limit,
		})
	})
	if err != nil {
		return nil, err
	}
	b.notes.add(found.Notice)
	return &found.GrepResult, nil
}

// workspaceFiles are the workspace's own, without those that its file methods hide. They need no sandbox.
type workspaceFiles sandboxFiles

func (f workspaceFiles) read(p rpc.ReadParams) (*rpc.FileContent, error) {
	p.ID, p.Path = f.call.id, f.sandbox.relative(f.call, p.Path)
	return f.sandbox.client.ReadFile(f.call.ctx, p)
}

func (f workspaceFiles) write(p rpc.WriteParams) (*rpc.FileInfo, error) {
	p.ID, p.Path = f.call.id, f.sandbox.relative(f.call, p.Path)
	return f.sandbox.client.WriteFile(f.call.ctx, p)
}

func (f workspaceFiles) list(p rpc.FilesParams) (*rpc.FileList, error) {
	p.ID, p.Path = f.call.id, f.sandbox.relative(f.call, p.Path)
	return f.sandbox.client.ListFiles(f.call.ctx, p)
}

func (f workspaceFiles) grep(p rpc.GrepParams) (*rpc.GrepResult, error) {
	p.ID, p.Path = f.call.id, f.sandbox.relative(f.call, p.Path)
	return f.sandbox.client.GrepFiles(f.call.ctx, p)
}
