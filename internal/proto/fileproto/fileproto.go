// Package fileproto is what the daemon and a sandbox's file server say to each other, in frames on the server's stdin and stdout.
//
// The daemon sends one Call. For Write and Unpack the server then says Ready, and the daemon sends Data and End.
// The server sends Data for Download and Pack, and Events for Watch. Its last frame is a Result or a Failure.
//
// The server runs with a command's rights, so a command can make it say anything.
package fileproto

import (
	"io"

	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// The types of frame.
const (
	TypeCall wire.Type = wire.FirstFree + iota
	TypeReady
	TypeData
	// TypeEnd tells data that is whole from data that was cut off.
	TypeEnd
	TypeEvent
	TypeResult
	TypeFailure
)

// An Op is what a Call asks for.
type Op int

// The operations, each with the message in its Result.
const (
	Read     Op = iota // Part
	Write              // Info
	Stat               // Info
	List               // Page
	Mkdir              // Info
	Move               // Info
	Remove             // Done
	Grep               // Found
	Watch              // Done
	Download           // Done
	Pack               // Done
	Unpack             // Done
)

// A Call is the one request that a file server answers. Its paths are as the file system spells them.
type Call struct {
	Op Op
	// Cwd is where relative paths start. It is absolute, or relative to the server's own directory.
	Cwd      string
	Path, To string
	// Mode counts only if HasMode is set.
	Mode                                 uint64
	HasMode, Append, Recursive, NoFollow bool
	// Detailed asks a List for each entry's Details.
	Detailed bool
	// Attributes, if HasAttributes is set, replace those of the file that is written.
	Attributes    AttributeList
	HasAttributes bool
	// Room, if HasRoom is set, is how many bytes the input may add under a quota that the kernel does not know of.
	Room    int64
	HasRoom bool
	Range   browse.Range
	Listing browse.Listing
	Query   browse.Query
}

// Fields implements wire.Message.
func (m *Call) Fields(c *wire.Codec) {
	wire.Numbers(c, &m.Op)
	wire.Text(c, &m.Cwd, &m.Path, &m.To, &m.Listing.Cursor, &m.Query.Pattern)
	wire.Texts(c, &m.Query.Include)
	wire.Numbers(c, &m.Mode)
	wire.Numbers(c, &m.Range.Offset, &m.Range.Length, &m.Room)
	wire.Numbers(c, &m.Listing.Limit, &m.Listing.Depth, &m.Query.Limit)
	m.Attributes.Fields(c)
	c.Bools(&m.Detailed, &m.HasAttributes)
	c.Bools(&m.HasMode, &m.HasRoom, &m.Append, &m.Recursive, &m.NoFollow, &m.Listing.Recursive, &m.Query.Fixed, &m.Query.IgnoreCase)
}

// DataChunk is the most that a sender puts into one Data frame.
const DataChunk = 256 << 10

// A DataWriter sends what is written to it as Data frames.
type DataWriter struct{ Conn *wire.Conn }

func (w DataWriter) Write(p []byte) (written int, _ error) {
	for written < len(p) {
		chunk := p[written:min(written+DataChunk, len(p))]
		if err := w.Conn.Send(TypeData, chunk); err != nil {
			return written, err
		}
		written += len(chunk)
	}
	return written, nil
}

// A DataReader reads Data frames. Only an End frame gives io.EOF.
type DataReader struct {
	Conn *wire.Conn
	left []byte
	err  error
}

func (r *DataReader) Read(p []byte) (int, error) {
	for len(r.left) == 0 && r.err == nil {
		switch f, err := r.Conn.Recv(); {
		case err != nil:
			r.err = io.ErrUnexpectedEOF
		case f.Type == TypeData:
			r.left = f.Payload
		case f.Type == TypeEnd:
			r.err = io.EOF
		default:
			r.err = f.Unexpected()
		}
	}
	n := copy(p, r.left)
	r.left = r.left[n:]
	return n, r.err
}
