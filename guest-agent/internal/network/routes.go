package network

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

const (
	// ourMark is on the packets of the agent's own sockets. Only a sandbox's root can set one too, and that leads nowhere but to the loopback.
	ourMark = 1
	// outsideTable has one route, which delivers any address to the loopback.
	outsideTable = 100
	// quietTable leads to the loopback by a route that is not local. IPv4 resets nothing that has come that way and finds no socket.
	quietTable = 101
	// The kernel sizes a program's send buffer by its congestion window, in segments, and by their size.
	// These two keep that buffer small, so that a program that has finished its writes has little left to be sent.
	outsideWindow, outsideSegment = 16, 7 << 10
)

// The priorities of the routing rules, which are tried in this order.
const (
	priorityOurs = 1 + iota
	priorityForeignSource
	priorityHostPorts
	priorityLocal
	priorityOutside
)

// onlyTCP is the condition of a rule for TCP.
func onlyTCP() attribute { return attribute{unix.FRA_IP_PROTO, []byte{unix.IPPROTO_TCP}} }

// route has a SYN for the outside go unanswered by the kernel, so that the agent
// can answer it. It reports whether the kernel has policy routing for that family.
func route(family int) (supported bool, _ error) {
	loopback := loopbackOf(family)
	lookUp := func(priority, table uint32, conditions ...attribute) request {
		return rule(family, priority, unix.FR_ACT_TO_TBL, append(conditions, number(unix.FRA_TABLE, table))...)
	}
	first := lookUp(0, unix.RT_TABLE_LOCAL)
	first.kind, first.flags = unix.RTM_DELRULE, 0
	requests := []request{
		lookUp(priorityOurs, unix.RT_TABLE_LOCAL, number(unix.FRA_FWMARK, ourMark)),
		lookUp(priorityLocal, unix.RT_TABLE_LOCAL),
		lookUp(priorityOutside, outsideTable, onlyTCP()),
		first,
		{
			kind: unix.RTM_NEWROUTE, flags: unix.NLM_F_CREATE,
			header: unix.RtMsg{Family: uint8(family), Table: outsideTable, Protocol: unix.RTPROT_STATIC, Scope: unix.RT_SCOPE_HOST, Type: unix.RTN_LOCAL},
			attributes: []attribute{number(unix.RTA_OIF, loopbackIndex), {unix.RTA_PREFSRC, []byte(loopback)}, {
				unix.RTA_METRICS, encode(number(unix.RTAX_LOCK, 1<<unix.RTAX_CWND), number(unix.RTAX_CWND, outsideWindow)),
			}},
		},
	}
	if family == unix.AF_INET6 {
		// Neither a reset nor a listener of the job's may answer for an outside address. IPv4 refuses such a source by itself.
		foreign := rule(family, priorityForeignSource, unix.FR_ACT_BLACKHOLE, attribute{unix.FRA_SRC, []byte(loopback)})
		foreign.header = unix.RtMsg{Family: unix.AF_INET6, Src_len: 128, Type: unix.FR_ACT_BLACKHOLE, Flags: unix.FIB_RULE_INVERT | unix.FIB_RULE_FIND_SADDR}
		requests = append(requests, foreign)
	} else {
		requests = append(requests, request{
			kind: unix.RTM_NEWROUTE, flags: unix.NLM_F_CREATE,
			header:     unix.RtMsg{Family: unix.AF_INET, Dst_len: 8, Table: quietTable, Protocol: unix.RTPROT_STATIC, Scope: unix.RT_SCOPE_LINK, Type: unix.RTN_UNICAST},
			attributes: []attribute{{unix.RTA_DST, []byte{127, 0, 0, 0}}, number(unix.RTA_OIF, loopbackIndex), {unix.RTA_PREFSRC, []byte(loopback)}},
		})
	}
	err := send(requests)
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) {
		return false, nil
	}
	return true, err
}

// reroute does for the host's ports what route does for the outside, unless the job listens there. It leaves alone the ports that stay.
func reroute(family int, old, wanted hostPorts) error {
	action, what, side := uint8(unix.FR_ACT_TO_TBL), number(unix.FRA_TABLE, quietTable), uint16(unix.FRA_DPORT_RANGE)
	if family == unix.AF_INET6 { // The reset is dropped instead. Unlike a socket's packets, it is routed with the name of its interface.
		action, what, side = unix.FR_ACT_BLACKHOLE, attribute{unix.FRA_OIFNAME, []byte("lo\x00")}, unix.FRA_SPORT_RANGE
	}
	var requests []request
	change := func(kind uint16, conditions ...attribute) {
		r := rule(family, priorityHostPorts, action, append(conditions, what, onlyTCP())...)
		if kind == unix.RTM_DELRULE {
			r.kind, r.flags = kind, 0
		}
		requests = append(requests, r)
	}
	changeOthers := func(kind uint16, these, except hostPorts) {
		if these.all && !except.all {
			change(kind)
		}
		for _, port := range these.named {
			if !slices.Contains(except.named, port) {
				change(kind, attribute{side, binary.NativeEndian.AppendUint16(binary.NativeEndian.AppendUint16(nil, uint16(port)), uint16(port))})
			}
		}
	}
	changeOthers(unix.RTM_DELRULE, old, wanted) // These come first: to delete the rule for all ports is to delete any that matches.
	changeOthers(unix.RTM_NEWRULE, wanted, old)
	return send(requests)
}

// addSecondAddress has the C library count a family as configured, as AI_ADDRCONFIG asks. It ignores 127.0.0.1 and ::1.
func addSecondAddress(family int) error {
	address := []byte{127, 0, 0, 2}
	if family == unix.AF_INET6 {
		address = []byte{0: 0xfe, 1: 0x80, 15: 1}
	}
	return send([]request{{
		kind: unix.RTM_NEWADDR, flags: unix.NLM_F_CREATE,
		header:     unix.IfAddrmsg{Family: uint8(family), Prefixlen: uint8(8 * len(address)), Scope: unix.RT_SCOPE_HOST, Index: loopbackIndex},
		attributes: []attribute{{unix.IFA_LOCAL, address}},
	}})
}

// tune sets the options of the sandbox's TCP that the routes need.
func tune() error {
	for name, value := range map[string]string{
		// A socket of ours in TIME_WAIT would keep the job from binding the server's port, and from using its own port again.
		"tcp_max_tw_buckets": "0",
		// A closed socket then lasts as long as its peer, and resets that if it writes.
		"tcp_fin_timeout": "86400",
	} {
		if err := os.WriteFile("/proc/sys/net/ipv4/"+name, []byte(value), 0); err != nil {
			return err
		}
	}
	return nil
}

// reserve keeps the host's ports from being source ports. A program that got one would connect to itself.
func reserve(ports []int) error {
	reserved := make([]string, len(ports))
	for i, port := range ports {
		reserved[i] = strconv.Itoa(port)
	}
	return os.WriteFile("/proc/sys/net/ipv4/ip_local_reserved_ports", []byte(strings.Join(reserved, ",")+"\n"), 0)
}

// reflectMarks puts our mark on the reset that refuses a connection of the agent's own.
// Without it that reset would be reported as a refusal of the job's, or for a port of the host's be dropped.
func reflectMarks(family int) error {
	version := map[int]string{unix.AF_INET: "ipv4", unix.AF_INET6: "ipv6"}[family]
	return os.WriteFile("/proc/sys/net/"+version+"/fwmark_reflect", []byte("1"), 0)
}

// loopbackIndex is the number of the interface lo in every network namespace.
const loopbackIndex = 1

// A request is a message of rtnetlink about an address, a route or a rule. The last two have the same header.
type request struct {
	kind, flags uint16
	header      any // of a fixed size
	attributes  []attribute
}

type attribute struct {
	kind  uint16
	value []byte
}

func number(kind uint16, values ...uint32) attribute {
	a := attribute{kind: kind}
	for _, value := range values {
		a.value = binary.NativeEndian.AppendUint32(a.value, value)
	}
	return a
}

func rule(family int, priority uint32, action uint8, attributes ...attribute) request {
	return request{
		kind: unix.RTM_NEWRULE, flags: unix.NLM_F_CREATE,
		header:     unix.RtMsg{Family: uint8(family), Type: action},
		attributes: append(attributes, number(unix.FRA_PRIORITY, priority)),
	}
}

func encode(attributes ...attribute) (encoded []byte) {
	for _, a := range attributes {
		header, _ := binary.Append(nil, binary.NativeEndian, unix.RtAttr{Len: uint16(unix.SizeofRtAttr + len(a.value)), Type: a.kind}) // A value of fixed size always encodes.
		encoded = slices.Concat(encoded, header, a.value, make([]byte, -len(a.value)&(unix.RTA_ALIGNTO-1)))
	}
	return encoded
}

func (r *request) encode() []byte {
	native := binary.NativeEndian
	body, _ := binary.Append(nil, native, r.header) // A value of fixed size always encodes.
	body = append(body, encode(r.attributes...)...)
	header, _ := binary.Append(nil, native, unix.NlMsghdr{
		Len: uint32(unix.SizeofNlMsghdr + len(body)), Type: r.kind, Flags: r.flags | unix.NLM_F_REQUEST | unix.NLM_F_ACK,
	})
	return append(header, body...)
}

// send makes the requests in order, until the kernel refuses one.
func send(requests []request) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	for i, r := range requests {
		var ack [unix.SizeofNlMsghdr + unix.SizeofNlMsgerr]byte
		if err := sys.Retry(func() error { return unix.Send(fd, r.encode(), 0) }); err != nil {
			return err
		}
		if _, err := sys.Read(fd, ack[:]); err != nil {
			return err
		}
		if errno := -int32(binary.NativeEndian.Uint32(ack[unix.SizeofNlMsghdr:])); errno != 0 {
			return fmt.Errorf("routing request %d: %w", i, unix.Errno(errno))
		}
	}
	return nil
}
