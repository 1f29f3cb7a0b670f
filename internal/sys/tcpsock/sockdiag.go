package tcpsock

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// These types mirror linux/inet_diag.h.
type (
	diagID struct {
		SourcePort, DestinationPort [2]byte
		Source, Destination         [16]byte
		Interface                   uint32
		Cookie                      [2]uint32
	}
	diagRequest struct {
		Header                        unix.NlMsghdr
		Family, Protocol, Extended, _ uint8
		States                        uint32
		ID                            diagID
	}
	diagReply struct {
		Header                                     unix.NlMsghdr
		Family, State, Timer, Retransmits          uint8
		ID                                         diagID
		Expires, ReadQueue, WriteQueue, UID, Inode uint32
	}
)

// diagTOS is INET_DIAG_TOS, the attribute of a reply that has the socket's IP_TOS.
const diagTOS = 5

// A socket is what the kernel tells of one end of a connection.
type socket struct {
	uid int
	tos byte
}

// findSocket returns the open socket that is connected from one address to another.
func findSocket(from, to netip.AddrPort) (socket, error) {
	const anything = ^uint32(0)
	request := diagRequest{
		Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP, Extended: 1 << (diagTOS - 1), States: anything, ID: diagID{Cookie: [2]uint32{anything, anything}},
	}
	request.Header = unix.NlMsghdr{Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST}
	if from.Addr().Unmap().Is4() {
		request.Family = unix.AF_INET
	}
	copy(request.ID.Source[:], from.Addr().Unmap().AsSlice())
	copy(request.ID.Destination[:], to.Addr().Unmap().AsSlice())
	binary.BigEndian.PutUint16(request.ID.SourcePort[:], from.Port())
	binary.BigEndian.PutUint16(request.ID.DestinationPort[:], to.Port())

	reply, attributes, err := askKernel(&request)
	if err != nil {
		return socket{}, fmt.Errorf("cannot identify the caller: %w", err)
	}
	// A socket that has been closed has no inode, and reads as root's. If there is
	// none at all, the kernel answers with a listener on that port.
	if reply.Inode == 0 || reply.ID.DestinationPort != request.ID.DestinationPort {
		return socket{}, errors.New("the caller has closed its socket")
	}
	tos := attribute(attributes, diagTOS)
	if len(tos) != 1 {
		return socket{}, errors.New("cannot identify the caller: sock_diag does not report IP_TOS")
	}
	return socket{int(reply.UID), tos[0]}, nil
}

// attribute returns the value of a netlink attribute, or nil.
func attribute(all []byte, kind uint16) []byte {
	for len(all) >= unix.SizeofNlAttr {
		size := int(binary.NativeEndian.Uint16(all))
		if size < unix.SizeofNlAttr || size > len(all) {
			break
		}
		if binary.NativeEndian.Uint16(all[2:]) == kind {
			return all[unix.SizeofNlAttr:size]
		}
		all = all[min(len(all), (size+unix.NLA_ALIGNTO-1)&-unix.NLA_ALIGNTO):]
	}
	return nil
}

func askKernel(request *diagRequest) (_ *diagReply, attributes []byte, _ error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return nil, nil, err
	}
	defer unix.Close(fd)
	packet, err := binary.Append(nil, binary.NativeEndian, request)
	if err == nil {
		err = unix.Sendto(fd, packet, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
	}
	if err != nil {
		return nil, nil, err
	}
	packet = make([]byte, 4096)
	n, from, err := unix.Recvfrom(fd, packet, unix.MSG_DONTWAIT) // The kernel has answered during the send.
	if err != nil {
		return nil, nil, err
	}
	var reply diagReply
	sender, _ := from.(*unix.SockaddrNetlink)
	size, err := binary.Decode(packet[:n], binary.NativeEndian, &reply)
	if err != nil || sender == nil || sender.Pid != 0 || reply.Header.Type != unix.SOCK_DIAG_BY_FAMILY {
		return nil, nil, errors.New("sock_diag knows no such socket")
	}
	return &reply, packet[size:n], nil
}
