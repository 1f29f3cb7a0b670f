package helperproto

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// The helper's socket is SOCK_SEQPACKET. A packet is one JSON message, with at
// most one descriptor. A connection is a lease on one thing at a time, which
// ends with it. Only a sandbox with a KeepID waits a while for the next daemon.
const (
	// Version changes whenever a message does.
	Version = 6
	// MaxMessage bounds a packet.
	MaxMessage = 64 << 10
)

// An Op names a request.
type Op string

// The requests, each with what it carries and what its reply does.
const (
	OpCreate       Op = "create"        // a Spec -> Features, and the guest's socket
	OpUsage        Op = "usage"         // -> the sandbox's Usage
	OpFreeze       Op = "freeze"        // stops every process of a live sandbox but its agent, where they are
	OpThaw         Op = "thaw"          // lets them go on
	OpSave         Op = "save"          // the drive to save a frozen microVM Into, or none: see Instance.Save
	OpConnect      Op = "connect"       // -> a new socket to the guest agent, which gives up the last
	OpDeposit      Op = "deposit"       // a file, which the helper holds for the sandbox's next daemon and does not read
	OpClaim        Op = "claim"         // a KeepID and its Drive -> Features and any deposit; or that the sandbox is Absent, and whether it is Saved
	OpDestroy      Op = "destroy"       // ends the lease on a sandbox
	OpRead         Op = "read"          // a Path, and a caller's socket -> the reader's socket
	OpMounts       Op = "mounts"        // Sources, and a caller's socket -> what has been Opened
	OpLayer        Op = "layer"         // -> a LayerID, and the layer's empty directory
	OpVolume       Op = "volume"        // a VolumeID, and Private -> a VolumeState, and the volume's root
	OpRelease      Op = "release"       // ends the lease on a volume
	OpMakeVolume   Op = "make_volume"   // a VolumeID, and Limits.DiskMB
	OpRemoveVolume Op = "remove_volume" // a VolumeID, of a volume or a drive
	OpCopyVolume   Op = "copy_volume"   // a VolumeID, the one to copy it Into, and whether with its Memory
	OpForgetMemory Op = "forget_memory" // a VolumeID, of a drive
	OpBorrowed     Op = "borrowed"      // Copies -> the Bytes that they keep together
	OpProfiles     Op = "profiles"      // -> the Profiles
	OpImages       Op = "images"        // Names -> a file with a list in JSON: of the first Image that has one of those, or without Names of all
	OpCommit       Op = "commit"        // the Top for a new layer, and a Hold -> the image's Layers
	OpHold         Op = "hold"          // a Top, and a Hold to add that to unless it is empty -> the image's Layers
	OpEndHold      Op = "end_hold"      // a Hold
	OpLoad         Op = "load"          // -> a Load
	OpRetire       Op = "retire"        // has a helper that systemd would start again stop, once that ends no sandbox
)

// ReturnsDescriptor reports whether a descriptor comes with the reply to the request.
func (o Op) ReturnsDescriptor() bool {
	return o == OpCreate || o == OpConnect || o == OpRead || o == OpLayer || o == OpVolume || o == OpImages
}

// A Request is a message from the daemon.
type Request struct {
	Version int
	Op      Op
	Spec
	Path    string        `json:",omitzero"`
	Sources []Source      `json:",omitzero"`
	Names   []string      `json:",omitzero"`
	Hold    assets.HoldID `json:",omitzero"`
	Into    VolumeID      `json:",omitzero"`
	Memory  bool          `json:",omitzero"`
	Copies  []VolumeID    `json:",omitzero"`
}

// A Reply is the answer to a Request.
type Reply struct {
	Error string `json:",omitzero"`
	// Problem is set beside Error if the error has a Problem in its chain.
	Problem  *Problem           `json:",omitzero"`
	Profiles map[string]Profile `json:",omitzero"`
	Layers   []ImageLayer       `json:",omitzero"`
	Features Features           `json:",omitzero"`
	Layer    LayerID            `json:",omitzero"`
	Opened   Opened             `json:",omitzero"`
	Volume   VolumeState        `json:",omitzero"`
	Usage    Usage              `json:",omitzero"`
	Load     Load               `json:",omitzero"`
	Bytes    int64              `json:",omitzero"`
	Absent   bool               `json:",omitzero"`
	Saved    bool               `json:",omitzero"`
	// Farewell comes unasked, as the last message on the lease of a kept sandbox.
	Farewell Farewell `json:",omitzero"`
}

// Refusal returns the reply to a request that has failed.
func Refusal(err error) Reply {
	problem, _ := errors.AsType[*Problem](err)
	return Reply{Error: err.Error(), Problem: problem}
}

// Send sends a message, with a descriptor unless attached is nil.
func Send[T Request | Reply](conn *net.UnixConn, message T, attached syscall.Conn) error {
	packet, err := json.Marshal(message)
	if err != nil {
		return err
	}
	if attached == nil {
		_, err = conn.Write(packet)
		return err
	}
	return sys.Control(attached, func(fd int) error {
		_, _, err := conn.WriteMsgUnix(packet, unix.UnixRights(fd), nil)
		return err
	})
}

var packets = sync.Pool{New: func() any { return new([MaxMessage]byte) }}

// Receive returns the next message, and its descriptor if it has one.
func Receive[T Request | Reply](conn *net.UnixConn) (message T, attached *os.File, err error) {
	buffer, _ := packets.Get().(*[MaxMessage]byte)
	defer packets.Put(buffer)
	packet, control := buffer[:], make([]byte, unix.CmsgSpace(4))
	n, controlLen, flags, _, err := conn.ReadMsgUnix(packet, control)
	if err != nil {
		return message, nil, err
	}
	fds := sys.Rights(control[:controlLen])
	switch {
	case flags&(unix.MSG_TRUNC|unix.MSG_CTRUNC) != 0 || len(fds) > 1:
		err = errors.New("the message is too large, or has too many descriptors")
	case n == 0:
		err = io.EOF
	default:
		decoder := json.NewDecoder(bytes.NewReader(packet[:n]))
		decoder.DisallowUnknownFields()
		if err = decoder.Decode(&message); err != nil {
			err = fmt.Errorf("malformed message: %w", err)
		}
	}
	if err != nil || len(fds) == 0 {
		for _, fd := range fds {
			unix.Close(fd)
		}
		return message, nil, err
	}
	return message, os.NewFile(uintptr(fds[0]), "received socket"), nil
}
