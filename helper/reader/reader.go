// Package reader serves a directory of the host to the daemon, from a process that has the caller's rights.
package reader

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// Name is the argv[0] under which the helper's program runs as a reader.
const Name = "agent-runner-reader"

// Start starts a process with a caller's identity that serves one directory
// on the returned socket, until stop. Root itself never looks at the path.
func Start(caller *syscall.Credential, path string, roots []string) (socket *os.File, stop func() error, _ error) {
	if !filepath.IsAbs(path) {
		return nil, nil, fmt.Errorf("%.100q is not an absolute path", path)
	}
	ours, theirs, err := wire.Pair()
	if err != nil {
		return nil, nil, err
	}
	defer theirs.Close()
	reader := exec.Cmd{
		Path: "/proc/self/exe", Args: append([]string{Name, path}, roots...), Dir: "/", ExtraFiles: []*os.File{theirs},
		Env:         []string{"GOGC=400"}, // little of a listing is garbage
		SysProcAttr: &syscall.SysProcAttr{Credential: caller, Setsid: true},
	}
	if err := sys.WithoutNewPrivileges(reader.Start); err != nil {
		ours.Close()
		return nil, nil, fmt.Errorf("start a reader as uid %d: %w", caller.Uid, err)
	}
	return ours, func() error {
		_ = reader.Process.Kill() // The reader may have exited.
		_, err := reader.Process.Wait()
		return err
	}, nil
}

// Main is the reader's program. Its arguments are the directory, then the roots.
func Main(args []string) int {
	socket, err := wire.Inherit(3)
	if err != nil || len(args) == 0 {
		return 2
	}
	// The caller's git configuration says what git ignores.
	if os.Setenv("HOME", fstree.HomeOf(os.Geteuid())) != nil {
		return 2
	}
	path, roots := args[0], args[1:]
	allowed := func(actual string) error {
		if fstree.Within(actual, roots...) {
			return nil
		}
		return fstree.DeniedError(fmt.Sprintf("%s is outside the helper's workspace_roots (%s)", path, strings.Join(roots, ", ")))
	}
	if fstree.Serve(socket, func() (*fstree.Root, error) { return fstree.OpenIf(path, allowed) }) != nil {
		return 1
	}
	return 0
}
