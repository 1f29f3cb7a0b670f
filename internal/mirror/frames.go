package mirror

import (
	"strings"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/wire"
)

// A stream goes one way, and has no reply:
//
//	remove*  (link* step [data* end])*  done
//
// Data follows the step of a file that is not SameContent. A sender that cannot
// go on ends the stream with failed, at any point.
const (
	typeRemove wire.Type = 96 + iota // a header
	typeLink                         // a further name of the next step's file
	typeStep                         // a header
	typeData                         // eight bytes of offset, at the start of a block, then the bytes
	typeEnd
	typeDone
	typeFailed // why, for people
)

const (
	offsetSize = 8
	// maxPathBytes bounds the paths of a stream, some of which its receiver keeps to the end.
	maxPathBytes = 256 << 20
	maxReason    = 512
)

// A header is a step without its links.
type header Step

func (h *header) Fields(c *wire.Codec) {
	kind, mode := uint64(h.Kind), uint64(h.Mode&Copied)
	wire.Numbers(c, &kind, &mode)
	h.Kind, h.Mode = fstree.Kind(min(kind, uint64(fstree.Special))), Mode(mode)&Copied
	wire.Numbers(c, &h.Size, &h.MTime)
	wire.Text(c, &h.Path, &h.Target)
	c.Bools(&h.SameContent, &h.SameMode, &h.SameTime)
}

func (h *header) valid() bool {
	return h.Kind >= fstree.Dir && h.Kind < fstree.Special && fstree.ValidPath(h.Path) && h.Size >= 0 &&
		(h.Kind == fstree.Symlink) == (h.Target != "") && len(h.Target) <= fstree.MaxPath && strings.IndexByte(h.Target, 0) < 0
}

func (s *Step) hasData() bool { return s.Kind == fstree.File && !s.SameContent }
