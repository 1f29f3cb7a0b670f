package cli

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/agent-runner/agent-runner/internal/tarcopy"
	"github.com/agent-runner/agent-runner/rpc"
)

func copyCommand(t *target) *cobra.Command {
	var follow bool
	var user string
	cmd := connected(t.openExisting, "cp SOURCE DESTINATION", "Copy a file or a directory into or out of a sandbox", func(c plainCall) error {
		from, to := parseSide(c.id), parseSide(c.arg(0))
		if from.id != "" {
			return copier{c, from.id, follow, user}.copyOut(from.path, to.path)
		}
		return copier{c, to.id, follow, user}.copyIn(from.path, to.path)
	})
	countArguments := cmd.Args
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if err := countArguments(cmd, make([]string, len(args))); err != nil { // A path need not be UTF-8.
			return err
		}
		from, to := parseSide(args[0]), parseSide(args[1])
		if (from.id == "") == (to.id == "") || from.path == "" || to.path == "" {
			return hinted("write a local path that has a colon as ./NAME", "one side must be ID:PATH, and the other a local path or -")
		}
		return nil
	}
	cmd.Example = "  agent-runner sandbox cp ./data dev:/tmp\n  agent-runner sandbox cp dev:dist/. ./public\n  agent-runner sandbox cp dev:logs - | tar -tv"
	cmd.Flags().BoolVarP(&follow, "follow-link", "L", false, "if SOURCE is a symlink, copy what it leads to")
	addUserFlag(cmd.Flags(), &user)
	return cmd
}

// A side is an argument of cp. Its id is empty for a local path.
type side struct {
	id   rpc.SandboxID
	path string
}

func parseSide(argument string) side {
	id, inSandbox, hasColon := strings.Cut(argument, ":")
	if !hasColon || id == "" || strings.Contains(id, "/") || strings.HasPrefix(id, ".") {
		return side{path: argument}
	}
	if inSandbox == "" {
		inSandbox = "."
	}
	return side{rpc.SandboxID(id), rpc.PathAsText(inSandbox)}
}

// An end is the source or the destination of a copy, and what is there.
type end struct {
	path          string
	exists, isDir bool
}

// placeOf returns the directory that a copy goes into, and its name there. The name is empty if only a directory's entries are copied.
func placeOf(from, to end) (dir, name string, _ error) {
	switch source := path.Base(from.path); {
	case to.isDir && (source == "." || source == ".." || source == "/"):
		return to.path, "", nil
	case to.isDir:
		return to.path, source, nil
	case to.exists && from.isDir:
		return "", "", hinted("name a directory, or a path that is new", "cannot copy the directory %q onto the file %q", from.path, to.path)
	case !from.isDir && strings.HasSuffix(to.path, "/"):
		return "", "", hinted("make it first, or leave out the slash to name the copy", "there is no directory %q", to.path)
	}
	dir, name = path.Split(strings.TrimRight(to.path, "/"))
	return dir + ".", name, nil
}

type copier struct {
	plainCall
	sandbox rpc.SandboxID
	follow  bool
	user    string
}

func (c copier) stat(path string, follow bool) (*rpc.SandboxFileInfo, error) {
	info, err := c.StatSandboxFile(c.ctx, rpc.SandboxStatParams{ID: c.sandbox, User: c.user, Path: path, NoFollow: !follow})
	if err == nil && info.Notice != "" {
		note("%s", info.Notice)
	}
	return info, err
}

func noteTransfer(t *rpc.Transfer, err error) error {
	if err == nil && t.Notice != "" {
		note("%s", t.Notice)
	}
	return err
}

func (c copier) copyIn(source, destination string) error {
	if source == "-" {
		return noteTransfer(c.Upload(c.ctx, rpc.SandboxUploadParams{ID: c.sandbox, User: c.user, Path: destination, Tar: true}, os.Stdin))
	}
	packed, err := source, error(nil)
	if c.follow {
		if packed, err = filepath.EvalSymlinks(source); err != nil {
			return err
		}
	}
	info, err := os.Lstat(packed)
	if err != nil {
		return err
	}
	dir, name, err := c.placeInSandbox(end{rpc.EscapePath(source), true, info.IsDir()}, destination)
	if err != nil {
		return err
	}
	archive, writer := io.Pipe()
	defer archive.Close()
	go func() { writer.CloseWithError(tarcopy.Pack(writer, packed, path.Clean(rpc.UnescapePath(name)))) }()
	return noteTransfer(c.Upload(c.ctx, rpc.SandboxUploadParams{ID: c.sandbox, User: c.user, Path: dir, Tar: true}, archive))
}

func (c copier) placeInSandbox(from end, destination string) (dir, name string, _ error) {
	info, err := c.stat(destination, true)
	if err == nil {
		return placeOf(from, end{info.RealPath, true, info.Kind == rpc.KindDirectory})
	}
	if e, ok := errors.AsType[*rpc.Error](err); !ok || e.Details["errno"] != "ENOENT" {
		return "", "", err
	}
	if dir, name, err = placeOf(from, end{path: destination}); err == nil {
		_, err = c.stat(dir, true) // An upload would make it.
	}
	return dir, name, err
}

func (c copier) copyOut(source, destination string) error {
	info, err := c.stat(source, c.follow)
	if err != nil {
		return err
	}
	params := rpc.SandboxDownloadParams{ID: c.sandbox, User: c.user, Path: source, Tar: true}
	if c.follow && path.Base(source) != "." {
		params.Path = info.RealPath
	}
	if destination == "-" {
		if term.IsTerminal(syscall.Stdout) {
			return hinted("send it to a file, or to tar", "an archive is not for a terminal")
		}
		return noteTransfer(c.Download(c.ctx, params, os.Stdout))
	}
	if strings.TrimRight(source, "/") == "~" { // A directory of that name is a trap for rm.
		source = "home"
	}
	dir, name, err := placeOnHost(end{rpc.UnescapePath(source), true, info.Kind == rpc.KindDirectory}, destination)
	if err != nil {
		return err
	}
	archive, writer := io.Pipe()
	downloaded := make(chan error, 1)
	go func() {
		err := noteTransfer(c.Download(c.ctx, params, writer))
		writer.CloseWithError(err)
		downloaded <- err
	}()
	err = tarcopy.UnpackAs(archive, dir, name)
	archive.Close()
	if cause := <-downloaded; cause != nil && !errors.Is(cause, io.ErrClosedPipe) {
		return cause
	}
	return err
}

// placeOnHost follows no symlink at the destination unasked, since an earlier copy may have put it there.
func placeOnHost(from end, destination string) (dir, name string, _ error) {
	switch info, err := os.Lstat(destination); {
	case errors.Is(err, fs.ErrNotExist):
		return placeOf(from, end{path: destination})
	case err != nil:
		return "", "", err
	case info.Mode()&fs.ModeSymlink != 0:
		return "", "", hinted("add a slash to copy into the directory that it leads to, or remove it", "the destination %q is a symlink", destination)
	case !info.IsDir() && !info.Mode().IsRegular():
		return "", "", hinted("use - for an archive on stdout", "the destination %q is a pipe, a socket or a device", destination)
	default:
		return placeOf(from, end{destination, true, info.IsDir()})
	}
}
