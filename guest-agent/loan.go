package guestagent

import (
	"math"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/guestproto"
	"github.com/agent-runner/agent-runner/internal/mirror"
	"github.com/agent-runner/agent-runner/internal/wire"
)

// A loan is a copy of a part of a persistent workspace, and how it was when it came.
type loan struct {
	folder  *fstree.Root
	listing *mirror.Listing
}

func (a *agent) loanOf(f wire.Frame) (*loan, error) {
	if len(f.Payload) != 1 || int(f.Payload[0]) >= len(a.loans) {
		return nil, f.Unexpected()
	}
	return &a.loans[f.Payload[0]], nil
}

func (a *agent) borrow(f wire.Frame) error {
	l, err := a.loanOf(f)
	if err != nil {
		return err
	}
	if l.folder = a.workspace.folder; guestproto.Part(f.Payload[0]) == guestproto.PartHome {
		l.folder, err = fstree.OpenRoot(a.cell.Env["HOME"])
	}
	if err == nil {
		err = mirror.Receive(a.conn, l.folder, math.MaxInt64/2) // the disk is the bound
	}
	if err == nil {
		l.listing, err = mirror.Scan(l.folder)
	}
	return failure(guestproto.CauseFiles, err)
}

func (a *agent) giveBack(f wire.Frame) error {
	l, err := a.loanOf(f)
	if err != nil || l.listing == nil {
		return f.Unexpected()
	}
	return mirror.Send(a.conn, l.folder, l.listing)
}
