// Package fileserver answers one call on a sandbox's files, in a process that the guest agent confines as it does a
// command. The agent itself could read more than a command may. Package fileproto describes the call.
package fileserver

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/internal/proto/fileproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/tarcopy"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// Main serves the call on stdin, and returns the exit status. owner is empty, or for a server that is root, a uid and a gid.
func Main(owner []string) int {
	if len(owner) == 2 {
		if err := makeFilesFor(owner[0], owner[1]); err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
	}
	conn := wire.NewConn(struct {
		io.Reader
		io.Writer
	}{os.Stdin, os.Stdout})
	if Serve(conn) != nil {
		return 1
	}
	return 0
}

// Serve answers one call, and may change the working directory. Its error is the connection's.
func Serve(conn *wire.Conn) error {
	f, err := conn.Recv()
	if err != nil {
		return err
	}
	call, err := wire.Parse[fileproto.Call](f)
	operation, known := operations[call.Op]
	if f.Type != fileproto.TypeCall || err != nil || !known {
		return f.Unexpected()
	}
	s := &server{Call: call, conn: conn, at: locate(call.Path)}
	var result wire.Message
	if err = s.enterCwd(); err == nil {
		result, err = operation(s)
	}
	if err != nil {
		return conn.SendMessage(fileproto.TypeFailure, s.at.failure(err))
	}
	return conn.SendMessage(fileproto.TypeResult, result)
}

var operations = map[fileproto.Op]func(*server) (wire.Message, error){
	fileproto.Read: (*server).read, fileproto.Stat: (*server).stat, fileproto.List: (*server).list, fileproto.Grep: (*server).grep,
	fileproto.Write: (*server).write, fileproto.Mkdir: (*server).mkdir, fileproto.Move: (*server).move, fileproto.Remove: (*server).remove,
	fileproto.Download: (*server).download, fileproto.Pack: (*server).pack, fileproto.Unpack: (*server).unpack, fileproto.Watch: (*server).watch,
}

var done = &fileproto.Done{}

type server struct {
	fileproto.Call
	conn *wire.Conn
	at   place
}

// enterCwd enters the sandbox's working directory only if a path needs it, since a command may have removed that.
func (s *server) enterCwd() error {
	if filepath.IsAbs(s.at.path) && (s.Op != fileproto.Move || filepath.IsAbs(locate(s.To).path)) {
		return nil
	}
	if err := os.Chdir(locate(s.Cwd).path); err != nil {
		f := locate(s.Cwd).failure(err)
		f.Cause = fileproto.CauseCwd
		return f
	}
	return nil
}

// input tells the daemon to send the call's data, and returns a reader of that.
func (s *server) input() (io.Reader, error) {
	widen(os.Stdin)
	var input io.Reader = &fileproto.DataReader{Conn: s.conn}
	if s.HasRoom {
		input = &withinQuota{input, s.Room}
	}
	return input, s.conn.Send(fileproto.TypeReady)
}

// withinQuota fails as a file system with a quota would, once more has been read than there is room for.
type withinQuota struct {
	input io.Reader
	room  int64
}

func (q *withinQuota) Read(p []byte) (int, error) {
	n, err := q.input.Read(p)
	q.room -= int64(n)
	if q.room < 0 {
		return 0, unix.EDQUOT
	}
	return n, err
}

func (s *server) output() io.Writer {
	widen(os.Stdout)
	return fileproto.DataWriter{Conn: s.conn}
}

// widen lets a pipe hold a whole frame of data, which spares a transfer most of its waits.
func widen(pipe *os.File) {
	_, _ = unix.FcntlInt(pipe.Fd(), unix.F_SETPIPE_SZ, 2*fileproto.DataChunk) // A narrow pipe works too.
}

// A place is a path as a system call takes it, and as the caller knows it.
type place struct {
	path string
	// shown is empty for the working directory, so that the paths beneath it have no prefix.
	shown string
}

func locate(given string) place {
	at := place{given, given}
	if layout.IsFromHome(given) {
		at.path = os.Getenv("HOME") + given[1:]
	}
	if !slices.Contains(strings.Split(given, "/"), "..") { // After a symlink, that is not the name before it.
		at.shown = filepath.Clean(given)
	}
	if at.shown == "." {
		at = place{path: "."}
	}
	return at
}

// name returns the caller's name for the place itself.
func (at place) name() string {
	if at.shown == "" {
		return "."
	}
	return at.shown
}

// failure describes an error about the place or, if that names one, about a path beneath it.
func (at place) failure(err error) *fileproto.Failure {
	if f, ok := errors.AsType[*fileproto.Failure](err); ok {
		return f
	}
	f := &fileproto.Failure{Path: at.name(), Message: err.Error()}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		f.Message = pathErr.Err.Error()
		if rest, beneath := strings.CutPrefix(pathErr.Path, strings.TrimSuffix(at.path, "/")+"/"); beneath && rest != "" {
			f.Path = browse.Join(at.shown, rest)
		}
	}
	errno, _ := errors.AsType[unix.Errno](err)
	f.Errno = int(errno)
	switch {
	case errors.Is(err, tarcopy.ErrSpecial):
		f.Cause = fileproto.CauseSpecial
	case errors.Is(err, tarcopy.ErrArchive):
		f.Cause = fileproto.CauseArchive
	case errors.Is(err, tarcopy.ErrShrank):
		f.Cause = fileproto.CauseChanged
	}
	return f
}

// split returns the directory that a path is in, and its last name. Unlike filepath.Dir, it keeps a "..".
func split(path string) (dir, name string) {
	dir, name = filepath.Split(strings.TrimRight(path, "/"))
	switch {
	case dir != "":
		return dir, name
	case filepath.IsAbs(path):
		return "/", name
	}
	return ".", name
}
