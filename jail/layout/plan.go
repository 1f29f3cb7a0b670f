package layout

import (
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// SocketFD is the guest agent's connection. The descriptors in its Plan follow.
const SocketFD = 3

// TypePlan is the first frame on that connection. The launcher writes it before
// anyone else holds the other end.
const TypePlan wire.Type = 255

// The directories in a Plan's Scratch.
const (
	ScratchWorkspace = "/workspace"
	ScratchHome      = "/home"
	ScratchTmp       = "/tmp"
)

// A Plan is what the launcher tells the guest agent about its jail. See jail.Config for the fields that both have.
type Plan struct {
	Reduced, Relayed, ReadOnly bool
	// Built is set if the launcher has completed the jail, and put the agent under its filter.
	Built bool
	// Image has a detached mount of the root, or an FD of zero.
	Image struct {
		FD  int
		Env []string
	}
	Scratch Bind
	// Workspace, Home and Tmp, unless zero, take the place of their directories in Scratch. With Tmp, there is no Scratch.
	Workspace, Home, Tmp Bind
	// Overlay has read-only descriptors of the two parts of a workspace on a layer, or zeros.
	Overlay    struct{ Upper, Lower int }
	Toolchains []Bind
	ShmBytes   int64
	CgroupFDs  []int
	// Events has the files that count the fields of sys.CgroupEvents. An FD of zero stands for none.
	Events [sys.CgroupEventCount]struct {
		FD  int
		Key string
	}
}

// Fields encodes or decodes the plan.
func (p *Plan) Fields(c *wire.Codec) {
	c.Bools(&p.Reduced, &p.Relayed, &p.ReadOnly, &p.Built)
	wire.Numbers(c, &p.Image.FD, &p.Overlay.Upper, &p.Overlay.Lower)
	wire.Numbers(c, &p.ShmBytes)
	wire.Texts(c, &p.Image.Env)
	p.Scratch.fields(c)
	p.Workspace.fields(c)
	p.Home.fields(c)
	p.Tmp.fields(c)
	for i := range p.Events {
		wire.Numbers(c, &p.Events[i].FD)
		wire.Text(c, &p.Events[i].Key)
	}
	wire.List(c, &p.Toolchains, func(b *Bind) { b.fields(c) })
	wire.List(c, &p.CgroupFDs, func(fd *int) { wire.Numbers(c, fd) })
}

// A Bind is a file or directory of the host that appears in the jail.
type Bind struct {
	Path string
	// FD, unless zero, is a detached mount of Path, made by a launcher that
	// can reach directories which the job's user cannot.
	FD int
}

func (b *Bind) fields(c *wire.Codec) {
	wire.Text(c, &b.Path)
	wire.Numbers(c, &b.FD)
}
