package vminit

import (
	"errors"
	"fmt"
	"net"
	"unsafe"

	"github.com/mdlayher/vsock"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/cgroup"
	"github.com/agent-runner/agent-runner/internal/proto/vmproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// serve answers the helper. A connection may break at any time until the one
// that wakes the machine: a snapshot ends it, and so does a helper that tries again.
func (m *machine) serve() error {
	control, errControl := vsock.ListenContextID(unix.VMADDR_CID_ANY, vmproto.ControlPort, nil)
	agent, errAgent := vsock.ListenContextID(unix.VMADDR_CID_ANY, vmproto.AgentPort, nil)
	if err := errors.Join(errControl, errAgent); err != nil {
		return err
	}
	for {
		conn, err := control.Accept()
		if err != nil {
			return err
		}
		woken, err := m.answer(conn, agent)
		conn.Close()
		if woken || err != nil {
			return err
		}
	}
}

// answer serves one control connection until it ends.
func (m *machine) answer(conn net.Conn, agent *vsock.Listener) (woken bool, err error) {
	for {
		request, lost := vmproto.Receive[vmproto.Request](conn)
		if lost != nil {
			return woken, nil //nolint:nilerr // a hang-up is how every connection ends
		}
		var usage vmproto.Usage
		switch request.Op {
		case vmproto.Wake:
			woken, err = true, m.wake(&request)
		case vmproto.Halt:
			m.halt()
		default:
			usage, err = m.usage()
		}
		if err != nil {
			return woken, err
		}
		_ = vmproto.Send(conn, usage) // the next read sees any hang-up
		if request.Op == vmproto.Wake {
			if err := m.relay(agent); err != nil {
				return woken, err
			}
		}
	}
}

// wake makes this machine unlike every other that was restored from its snapshot.
func (m *machine) wake(request *vmproto.Request) error {
	now := unix.NsecToTimespec(request.UnixNano)
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, &now); err != nil {
		return fmt.Errorf("set the clock: %w", err)
	}
	if err := reseed(request.Seed); err != nil {
		return fmt.Errorf("reseed the kernel's randomness: %w", err)
	}
	if m.plan.KeepsFiles {
		if err := m.buildJail(); err != nil {
			return err
		}
	}
	return m.group.Limit(cgroup.Limits{Pids: request.MaxProcesses})
}

// reseed needs two steps: the pool alone would reach readers up to a minute later.
func reseed(seed [64]byte) error {
	random, err := sys.Open("/dev/urandom", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(random)
	info := struct { // rand_pool_info
		bits, size int32
		bytes      [len(seed)]byte
	}{8 * int32(len(seed)), int32(len(seed)), seed}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(random), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&info))); errno != 0 {
		return errno
	}
	return unix.IoctlSetInt(random, unix.RNDRESEEDCRNG, 0)
}

// relay hands the daemon's connection to the guest agent.
func (m *machine) relay(l *vsock.Listener) error {
	conn, err := l.Accept()
	if err != nil {
		return err
	}
	defer conn.Close()
	return wire.SendSocket(m.agent, conn.(*vsock.Conn))
}
