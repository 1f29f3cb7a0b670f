package workspace

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace/checkpoint"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// slack lets a workspace that a command has taken a little past its quota be recorded and restored.
const slack = 64 << 20

func (w *Workspace) checkpointOptions(name string) (checkpoint.Options, error) {
	return checkpoint.Options{
		Dir: w.dir.Checkpoint(name), CacheKey: "checkpoints of " + string(w.ID), MaxBytes: w.quota() + slack,
	}, request.CheckName("checkpoint", name)
}

// checkpoints lists the workspace's checkpoints, oldest first. A damaged one has its name alone.
func (w *Workspace) checkpoints() (all []rpc.Checkpoint, _ error) {
	names, err := finished[string](w.dir.Checkpoints())
	for _, name := range names {
		c, _ := checkpoint.Read(w.dir.Checkpoint(name))
		all = append(all, *cmp.Or(c, &rpc.Checkpoint{Name: name}))
	}
	slices.SortStableFunc(all, func(a, b rpc.Checkpoint) int { return a.CreatedAt.Compare(b.CreatedAt) })
	return all, err
}

// Checkpoint records the workspace's files, unless the workspace has as many checkpoints as most.
func (w *Workspace) Checkpoint(ctx context.Context, name string, most int) (*rpc.Checkpoint, error) {
	o, err := w.checkpointOptions(cmp.Or(name, "cp_"+randomName()[:12]))
	if err != nil {
		return nil, err
	}
	if err := w.Whole(); err != nil {
		return nil, err
	}
	release, err := w.holdCheckpoints(ctx)
	if err != nil {
		return nil, err
	}
	defer release()
	if w.isHalfMerged() {
		return nil, fault.New(rpc.CodeConflict, "", "the workspace %s cannot be recorded: %s", w.ID, halfMerged)
	}
	all, err := w.checkpoints()
	if err != nil {
		return nil, err
	}
	if len(all) >= most {
		return nil, fault.New(rpc.CodeQuotaExceeded, "delete one, or have the operator raise workspaces.max_checkpoints",
			"the workspace %s has %d checkpoints", w.ID, len(all))
	}
	c, err := checkpoint.Take(ctx, w.Root, o)
	if errors.Is(err, fs.ErrExist) {
		return nil, fault.With(fault.New(rpc.CodeConflict, "choose another name, or leave it out", "the workspace %s has a checkpoint %s already", w.ID, name), "field", "checkpoint")
	}
	if err == nil && w.Copied != nil {
		err = w.keepOrigins(c.Name)
	}
	return c, w.Explain(err, "its files, with their holes, are too long to record")
}

// holdCheckpoints lets one call at a time, of any process, add or restore a checkpoint. Nothing is taken in from the directory meanwhile.
func (w *Workspace) holdCheckpoints(ctx context.Context) (release func(), _ error) {
	releaseCheckpoints, err := holdDir(ctx, w.dir.Checkpoints())
	if err != nil || w.Copied == nil {
		return releaseCheckpoints, err
	}
	releaseOrigin, err := w.holdOrigin(ctx)
	if err != nil {
		releaseCheckpoints()
		return nil, err
	}
	return func() {
		releaseOrigin()
		releaseCheckpoints()
	}, nil
}

// find returns the options for a checkpoint that exists. An empty name stands for the latest.
func (w *Workspace) find(name string) (checkpoint.Options, error) {
	all, err := w.checkpoints()
	if name == "" && len(all) > 0 {
		name = all[len(all)-1].Name
	}
	o, errName := w.checkpointOptions(cmp.Or(name, "none"))
	if err = cmp.Or(err, errName); err == nil && !slices.ContainsFunc(all, func(c rpc.Checkpoint) bool { return c.Name == name }) {
		err = fault.New(rpc.CodeNotFound, "workspace.info, or `agent-runner workspace info`, lists them", "%s", strings.TrimSpace("the workspace "+string(w.ID)+" has no checkpoint "+name))
	}
	return o, err
}

// DeleteCheckpoint removes a checkpoint. Its contents stay until the next collection.
func (w *Workspace) DeleteCheckpoint(name string) error {
	if name == "" {
		return fault.Invalid("checkpoint", "is required")
	}
	o, err := w.find(name)
	if err != nil {
		return err
	}
	if err := fstree.Remove(o.Dir.Path); err != nil {
		return err
	}
	return w.dropOrigins(name)
}

// restore makes into equal to a checkpoint of w. into is a new workspace, or w itself while its checkpoints are held.
func (w *Workspace) restore(ctx context.Context, name string, into *Workspace) (*rpc.Checkpoint, error) {
	o, err := w.find(name)
	if err != nil {
		return nil, err
	}
	if o.Room, err = into.room(); err != nil {
		return nil, err
	}
	if into == w {
		// From the first change until the last is on the disk, the workspace is a mixture, and is marked as one.
		o.Starting = func() error { return atomicfs.Replace(w.dir.RestoreMark(), []byte(o.Dir.Name()), atomicfs.Durable) }
	} else {
		o.CacheKey = ""
	}
	c, err := checkpoint.Restore(ctx, into.Root, o)
	if err == nil && into == w {
		err = w.rewindOrigins(o.Dir.Name())
	}
	if err == nil && into == w {
		err = atomicfs.Remove(w.dir.RestoreMark()) // a mark that came back after a power cut would undo later work
	}
	return c, w.Explain(err, "the checkpoint does not fit")
}

// finishRestore waits for a restore that is under way, and finishes one that was cut off.
func (w *Workspace) finishRestore(ctx context.Context) error {
	if missing(w.dir.RestoreMark()) {
		return nil
	}
	release, err := w.holdCheckpoints(ctx)
	if err != nil {
		return err
	}
	defer release()
	name, err := os.ReadFile(w.dir.RestoreMark())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		_, err = w.restore(ctx, string(name), w)
	}
	if err == nil || ctx.Err() != nil {
		return err
	}
	return fault.New(rpc.CodeConflict, "restore it again, from that checkpoint or another",
		"the workspace %s is half restored to the checkpoint %s, and that cannot be finished: %v", w.ID, name, err)
}

// Whole fails if the workspace is a mixture of two states. Only another restore may then change it.
func (w *Workspace) Whole() error { return w.mixture }
