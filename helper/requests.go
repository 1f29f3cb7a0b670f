package helper

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/helper/reader"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys/unixsock"
)

// requests is all that the daemon can ask of root.
var requests = map[helperproto.Op]struct {
	from, to   state
	descriptor bool // whether a descriptor comes with the request
	handle     func(*lease, context.Context, *call) error
}{
	helperproto.OpCreate:       {from: idle, to: holdsSandbox, handle: (*lease).create},
	helperproto.OpClaim:        {from: idle, to: holdsSandbox, handle: (*lease).claim},
	helperproto.OpFreeze:       {from: holdsSandbox, to: holdsSandbox, handle: (*lease).freeze},
	helperproto.OpThaw:         {from: holdsSandbox, to: holdsSandbox, handle: (*lease).thaw},
	helperproto.OpSave:         {from: holdsSandbox, to: holdsSandbox, handle: (*lease).save},
	helperproto.OpConnect:      {from: holdsSandbox, to: holdsSandbox, handle: (*lease).connect},
	helperproto.OpDeposit:      {from: holdsSandbox, to: holdsSandbox, descriptor: true, handle: (*lease).deposit},
	helperproto.OpUsage:        {from: holdsSandbox, to: holdsSandbox, handle: (*lease).usage},
	helperproto.OpCommit:       {from: holdsSandbox, to: holdsSandbox, handle: (*lease).commit},
	helperproto.OpDestroy:      {from: holdsSandbox, to: idle, handle: (*lease).destroy},
	helperproto.OpRead:         {from: idle, to: holdsReader, descriptor: true, handle: (*lease).read},
	helperproto.OpMounts:       {from: idle, to: holdsMounts, descriptor: true, handle: (*lease).openMounts},
	helperproto.OpLayer:        {from: idle, to: holdsLayer, handle: (*lease).makeLayer},
	helperproto.OpVolume:       {from: idle, to: holdsVolume, handle: (*lease).openVolume},
	helperproto.OpRelease:      {from: holdsVolume, to: idle, handle: (*lease).release},
	helperproto.OpMakeVolume:   {from: idle, to: idle, handle: (*lease).makeVolume},
	helperproto.OpRemoveVolume: {from: idle, to: idle, handle: (*lease).removeVolume},
	helperproto.OpCopyVolume:   {from: idle, to: idle, handle: (*lease).copyVolume},
	helperproto.OpForgetMemory: {from: idle, to: idle, handle: (*lease).forgetMemory},
	helperproto.OpBorrowed:     {from: idle, to: idle, handle: (*lease).borrowed},
	helperproto.OpProfiles:     {from: idle, to: idle, handle: (*lease).profiles},
	helperproto.OpImages:       {from: idle, to: idle, handle: (*lease).images},
	helperproto.OpHold:         {from: idle, to: idle, handle: (*lease).hold},
	helperproto.OpEndHold:      {from: idle, to: idle, handle: (*lease).endHold},
	helperproto.OpLoad:         {from: idle, to: idle, handle: (*lease).load},
	helperproto.OpRetire:       {from: idle, to: idle, handle: (*lease).retire},
}

// A call is one request with its descriptor, if any, and the answer that its handler fills in.
type call struct {
	helperproto.Request
	in    *os.File
	reply helperproto.Reply
	out   helperproto.Socket
}

func (l *lease) read(_ context.Context, c *call) error {
	caller, err := callerOf(c.in, l.config.PublicSocket)
	if err != nil {
		return err
	}
	c.out, l.free, err = reader.Start(caller, c.Path, l.config.WorkspaceRoots)
	return err
}

func (l *lease) openMounts(_ context.Context, c *call) error {
	caller, err := callerOf(c.in, l.config.PublicSocket)
	if err != nil {
		return err
	}
	mounts, err := l.sources.OpenAs(caller, c.Sources, l.config.MayMount, l.builder.Probe())
	if err != nil {
		return err
	}
	l.free = func() error {
		mounts.Release()
		return nil
	}
	c.reply.Opened = mounts.Opened
	return nil
}

func (l *lease) makeLayer(_ context.Context, c *call) error {
	layer, dir, err := l.builder.NewLayer(int(l.peer.Uid), int(l.peer.Gid))
	if err != nil {
		return err
	}
	l.free = func() error { return l.builder.ReleaseLayer(layer) }
	c.reply.Layer, c.out = layer.ID, dir
	return nil
}

func (l *lease) openVolume(_ context.Context, c *call) error {
	volume, err := l.volumes.Hold(c.Volume)
	if err != nil {
		return err
	}
	l.free = func() error {
		l.volumes.Release(volume)
		return nil
	}
	if !c.Private {
		volume.ReserveJournal()
	}
	c.reply.Volume = l.volumes.State(volume)
	c.out, err = volume.Mount()
	return err
}

func (l *lease) release(context.Context, *call) error { return l.end() }

func (l *lease) makeVolume(_ context.Context, c *call) error {
	if err := l.builder.NeedDisks("a volume needs a loop device"); err != nil {
		return err
	}
	if size, ceiling := c.Limits.DiskMB, l.config.Limits.DiskMB; size < 1 || size > ceiling {
		return fmt.Errorf("a volume of %d MiB is outside the helper's limits.disk_mb of 1 to %d", size, ceiling)
	}
	return l.volumes.Create(c.Volume, c.Limits.DiskMB, int(l.peer.Uid), int(l.peer.Gid))
}

func (l *lease) removeVolume(_ context.Context, c *call) error { return l.volumes.Remove(c.Volume) }

func (l *lease) copyVolume(_ context.Context, c *call) error {
	return l.volumes.Copy(c.Volume, c.Into, c.Memory)
}

func (l *lease) forgetMemory(_ context.Context, c *call) error {
	return l.volumes.ForgetMemory(c.Volume)
}

func (l *lease) borrowed(_ context.Context, c *call) (err error) {
	c.reply.Bytes, err = l.volumes.Borrowed(c.Copies)
	return err
}

func (l *lease) profiles(_ context.Context, c *call) error {
	c.reply.Profiles = l.config.Profiles.Describe()
	return nil
}

// images answers with a file, since no bound on a message would fit every config.
func (l *lease) images(_ context.Context, c *call) error {
	found, err := l.builder.Images(c.Names)
	if err != nil {
		return err
	}
	fd, err := unix.MemfdCreate("images", unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	list := os.NewFile(uintptr(fd), "images")
	if err := json.NewEncoder(list).Encode(found); err != nil {
		list.Close()
		return err
	}
	c.out = list
	return nil
}

func (l *lease) hold(_ context.Context, c *call) (err error) {
	c.reply.Layers, err = l.builder.Hold(c.Hold, c.Top)
	if problem, ok := errors.AsType[*helperproto.Problem](err); ok && problem.NoLayer { // That is an answer, and no fault of the request's.
		c.reply = helperproto.Refusal(err)
		return nil
	}
	return err
}

func (l *lease) endHold(_ context.Context, c *call) error { return l.builder.EndHold(c.Hold) }

func (l *lease) load(_ context.Context, c *call) (err error) {
	c.reply.Load, err = l.builder.Load()
	return err
}

func (l *lease) retire(context.Context, *call) error {
	if !unixsock.Gone(l.conn) { // Otherwise the request was meant for the helper before this one.
		l.Retire()
	}
	return nil
}
