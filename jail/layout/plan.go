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
	// ScratchPrivate is there only if the Plan HasPrivate. It holds the job's writes to Sources, and what covers parts of them.
	ScratchPrivate = "/private"
)

// A Plan is what the launcher tells the guest agent about its jail. See jail.Config for the fields that both have.
type Plan struct {
	Reduced, Unfinished bool
	// RelayFD is the Relay, or zero.
	RelayFD int
	// Built is set if the launcher has completed the jail, and put the agent under its filter.
	Built bool
	Image Image
	// Etc is the /etc of a jail on the host's programs.
	Etc     Bind
	Scratch Bind
	// Workspace, Home and Tmp, unless zero, take the place of their directories in Scratch, which a jail with all three may lack.
	Workspace, Home, Tmp Bind
	// Overlay has read-only descriptors of the two parts of a workspace on a layer, or zeros.
	Overlay    struct{ Upper, Lower int }
	Toolchains []Bind
	Sources    []Source
	// PrivateFD is a descriptor of ScratchPrivate, or zero. Build sets it.
	PrivateFD int
	// Readable are further paths of the host that a job may read under reduced isolation.
	Readable []string
	// Online, unless zero, is the file that lists the job's CPUs. The agent writes it through OnlineFD.
	Online      Bind
	OnlineFD    int
	ShmBytes    int64
	CgroupFDs   []int
	CgroupBinds []CgroupBind
	// Events has the files that count the fields of sys.CgroupEvents. An FD of zero stands for none.
	Events [sys.CgroupEventCount]struct {
		FD  int
		Key string
	}
}

// Fields encodes or decodes the plan.
func (p *Plan) Fields(c *wire.Codec) {
	c.Bools(&p.Reduced, &p.Unfinished, &p.Built)
	p.Image.fields(c)
	wire.Numbers(c, &p.Overlay.Upper, &p.Overlay.Lower, &p.OnlineFD, &p.RelayFD)
	wire.Numbers(c, &p.ShmBytes)
	wire.Texts(c, &p.Readable)
	p.Etc.fields(c)
	p.Online.fields(c)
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
	wire.List(c, &p.Sources, func(s *Source) {
		s.fields(c)
		c.Bools(&s.Writable)
	})
	wire.List(c, &p.CgroupBinds, func(b *CgroupBind) {
		b.fields(c)
		wire.Text(c, &b.Name)
	})
}

// HasPrivate reports whether the jail needs ScratchPrivate.
func (p *Plan) HasPrivate() bool { return len(p.Sources) > 0 && !p.Reduced }

// A Source is something of the caller's that the guest agent will be told where to mount.
type Source struct {
	Bind
	Writable bool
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
