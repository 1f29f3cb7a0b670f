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

// serve answers the helper, until that hangs up on a machine which is awake. Any other
// connection may break: a snapshot ends it, and so does a helper that tries again.
func (m *machine) serve() error {
	control, errControl := vsock.ListenContextID(unix.VMADDR_CID_ANY, vmproto.ControlPort, nil)
	agent, errAgent := vsock.ListenContextID(unix.VMADDR_CID_ANY, vmproto.AgentPort, nil)
	if err := errors.Join(errControl, errAgent); err != nil {
		return err
	}
	go m.relayEach(agent)
	for {
		conn, err := control.Accept()
		if err != nil {
			return err
		}
		awake, err := m.answer(conn)
		conn.Close()
		if awake || err != nil {
			return err
		}
	}
}

// answer serves one control connection until it ends.
func (m *machine) answer(conn net.Conn) (awake bool, err error) {
	for {
		request, lost := vmproto.Receive[vmproto.Request](conn)
		if lost != nil {
			return awake, nil //nolint:nilerr // a hang-up is how every connection ends
		}
		var usage vmproto.Usage
		switch request.Op {
		case vmproto.Wake:
			awake, err = true, m.wake(&request)
		case vmproto.Halt:
			m.halt()
		case vmproto.Freeze:
			awake = true
			usage, err = m.freeze()
		case vmproto.Rest:
			awake = false
		default:
			usage, err = m.usage()
		}
		if err != nil {
			return awake, err
		}
		_ = vmproto.Send(conn, usage) // the next read sees any hang-up
	}
}

func (m *machine) freeze() (vmproto.Usage, error) {
	if m.group.Freeze() != nil {
		return vmproto.Usage{Running: true}, nil //nolint:nilerr // The helper is told, and the machine goes on.
	}
	unix.Sync()
	return m.usage()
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
	if m.group == nil {
		if err := m.buildJail(); err != nil {
			return err
		}
	}
	return errors.Join(m.group.Limit(cgroup.Limits{Pids: request.MaxProcesses}), m.group.Thaw())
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

// relayEach hands each of the daemon's connections to the guest agent. No process of the jail can open a vsock.
func (m *machine) relayEach(l *vsock.Listener) {
	for {
		conn, err := l.Accept()
		if err != nil {
			return
		}
		_ = wire.SendSocket(m.relay, conn.(*vsock.Conn)) // If the agent has gone, the daemon finds its connection closed.
		conn.Close()
	}
}
