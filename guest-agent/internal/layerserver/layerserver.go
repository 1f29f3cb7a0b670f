// Package layerserver reads or writes one layer of an image, in a process that the guest agent confines as it does root's
// command. So nothing outside a jail ever unpacks an image. guestproto.LayerOp describes its calls.
package layerserver

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/guest-agent/internal/inner"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/rootfs"
)

const pipeBytes = 1 << 20

// Main serves the call in the arguments, and returns the exit status.
func Main(args []string) int {
	for _, pipe := range []*os.File{os.Stdin, os.Stdout} {
		_, _ = unix.FcntlInt(pipe.Fd(), unix.F_SETPIPE_SZ, pipeBytes) // A narrow pipe works too.
	}
	if err := serve(args); err != nil {
		fmt.Fprint(os.Stderr, err)
		return 1
	}
	return 0
}

func serve(args []string) (err error) {
	if len(args) == 0 {
		return errors.New("this program is started by agent-runner, inside a sandbox")
	}
	tree, input := rootfs.At(inner.ImageFD), bufio.NewReaderSize(os.Stdin, pipeBytes)
	switch op, args := args[0], args[1:]; {
	case op == guestproto.LayerSend:
		return tree.Send(os.Stdout, args)
	case op == guestproto.LayerDiff && len(args) == 0:
		return tree.Diff(os.Stdout, inner.BeforeFD, nil)
	case op == guestproto.LayerDiff:
		return tree.Diff(os.Stdout, inner.BeforeFD, inner.OwnPaths)
	case op == guestproto.LayerApply:
		err = tree.Apply(input, len(args) > 0)
	case op == guestproto.LayerCopy && len(args) == 3:
		to := rootfs.Destination{Path: args[0], Owner: args[1]}
		if mode, err := strconv.ParseUint(args[2], 8, 12); err == nil {
			to.Mode = new(uint32(mode))
		}
		err = tree.Copy(input, to)
	default:
		return fmt.Errorf("there is no such call as %q", op)
	}
	if err == nil {
		_, err = fmt.Print(tree.Written())
	}
	return err
}
