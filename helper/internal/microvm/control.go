package microvm

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/vmproto"
	"github.com/agent-runner/agent-runner/internal/sys"
)

const (
	// connectTimeout bounds one attempt to connect, since Firecracker may never answer a connection
	// that came before the guest had its driver.
	connectTimeout = 2 * time.Second
	// measureTimeout is how long a running guest may take to answer.
	measureTimeout = 20 * time.Second
	// haltTimeout is how long a guest gets to write its files. The next boot waits only a little longer for the drive.
	haltTimeout = 15 * time.Second
)

// closeOnCancel interrupts what use does on conn when ctx ends.
func closeOnCancel(ctx context.Context, conn *net.UnixConn, use func() error) error {
	keep := context.AfterFunc(ctx, func() { conn.Close() })
	err := use()
	if keep() {
		return err
	}
	return context.Cause(ctx)
}

// connect reaches a port of the guest, through the VMM's socket.
func (v *vmm) connect(ctx context.Context, port int) (*net.UnixConn, error) {
	// Going by descriptor keeps the path short however long the chroot's is, and follows no link that the VMM has made.
	fd, err := sys.Openat2(int(v.chroot.Fd()), string(vmproto.VsockSocket), &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	if err != nil {
		return nil, fmt.Errorf("%s: %w", vmproto.VsockSocket, err)
	}
	defer unix.Close(fd)
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: sys.PathOf(fd)}) // The dial never blocks, as a full backlog is an error.
	if err != nil {
		return nil, err
	}
	err = closeOnCancel(ctx, conn, func() error {
		if _, err := fmt.Fprintf(conn, "CONNECT %d\n", port); err != nil {
			return err
		}
		return readHandshake(conn)
	})
	if err != nil {
		conn.Close()
		return nil, fmt.Errorf("connect to the guest: %w", err)
	}
	return conn, nil
}

// readHandshake reads "OK PORT\n", and not a byte of what the guest sends after it.
func readHandshake(conn io.Reader) error {
	var line [len("OK 4294967295\n")]byte
	for i := range line {
		if _, err := io.ReadFull(conn, line[i:i+1]); err != nil {
			return err
		}
		if line[i] == '\n' && strings.HasPrefix(string(line[:]), "OK ") {
			return nil
		}
	}
	return fmt.Errorf("the VMM answered %q", line)
}

func (v *vmm) connectControl(ctx context.Context) (err error) {
	attempt, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	v.control, err = v.connect(attempt, vmproto.ControlPort)
	return err
}

func (v *vmm) request(ctx context.Context, request vmproto.Request) (usage vmproto.Usage, err error) {
	err = closeOnCancel(ctx, v.control, func() (err error) {
		if err = vmproto.Send(v.control, request); err == nil {
			usage, err = vmproto.Receive[vmproto.Usage](v.control)
		}
		return err
	})
	if err == nil && min(int64(usage.CPU), usage.PeakMemory, usage.OOMKills, usage.ForksRefused, usage.DiskUsed, usage.DiskFree, usage.InodesFree) < 0 {
		err = errors.New("the guest claims an impossible usage")
	}
	return usage, err
}

// wake gives the guest the time, fresh randomness and its job's limit, and lets its processes run.
func (v *vmm) wake(ctx context.Context, maxProcesses int64) error {
	request := vmproto.Request{Op: vmproto.Wake, UnixNano: time.Now().UnixNano(), MaxProcesses: maxProcesses}
	rand.Read(request.Seed[:])
	_, err := v.request(ctx, request)
	return v.explain(ctx, err)
}

func (v *vmm) connectAgent(ctx context.Context) (*os.File, error) {
	conn, err := v.connect(ctx, vmproto.AgentPort)
	if err != nil {
		return nil, v.explain(ctx, err)
	}
	defer conn.Close()
	return conn.File()
}

// usage returns what the guest claims of its job. After an error it always returns that error.
func (v *vmm) usage() (vmproto.Usage, error) {
	if v.lost != nil {
		return vmproto.Usage{}, v.lost
	}
	ctx, cancel := context.WithTimeoutCause(context.Background(), measureTimeout, errors.New("the guest has stopped answering"))
	defer cancel()
	usage, err := v.request(ctx, vmproto.Request{Op: vmproto.Measure})
	if v.lost = v.explain(ctx, err); v.lost != nil {
		return vmproto.Usage{}, v.lost
	}
	return usage, nil
}

// halt has the guest write its files to its drive. If that fails, the drive is as after a power cut.
func (v *vmm) halt() {
	if v.lost != nil || v.control == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), haltTimeout)
	defer cancel()
	_, _ = v.request(ctx, vmproto.Request{Op: vmproto.Halt})
}
