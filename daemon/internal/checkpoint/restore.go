package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/mirror"
	"github.com/agent-runner/agent-runner/rpc"
)

// Restore makes a folder equal to the checkpoint o.Dir, and syncs its file system.
// It touches only what differs, and nothing until it has checked each object that
// it needs, and that all will fit. From then on it goes to the end whatever ctx says. The error is
// fs.ErrNotExist only if there is no such checkpoint.
func Restore(ctx context.Context, into *fstree.Root, o Options) (*rpc.Checkpoint, error) {
	release, err := snapshot.Hold(o.RunsDir) // the checkpoint may be deleted meanwhile
	if err != nil {
		return nil, err
	}
	defer release()
	r, err := readRecord(o.Dir)
	if err != nil {
		return nil, err
	}
	if r.SizeBytes > o.maxBytes() {
		return nil, o.tooLarge()
	}
	files, err := snapshot.LoadCheckpoint(o.RunsDir, o.Dir)
	var wanted []mirror.Entry
	if err == nil {
		defer files.Close()
		wanted, err = r.entries(o.Dir, files.Entries)
	}
	if err != nil {
		return nil, fmt.Errorf("the checkpoint is damaged: %s", err.Error()) // and so not ErrNotExist
	}
	restore := restoration{into: into, files: files, buffer: make([]byte, 256<<10)}
	if err := restore.plan(ctx, &o, wanted); err != nil {
		return nil, err
	}
	written, err := restore.verify(ctx)
	if err == nil {
		err = o.Room.check(restore.found, wanted, &restore.Plan, written)
	}
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(restore.apply(), os.NewSyscallError("syncfs", unix.Syncfs(into.FD()))); err != nil {
		return nil, err
	}
	return r.describe(o.Dir), nil
}

type restoration struct {
	mirror.Plan
	into   *fstree.Root
	files  *snapshot.Snapshot
	found  []mirror.Entry
	buffer []byte
}

func (r *restoration) plan(ctx context.Context, o *Options, wanted []mirror.Entry) error {
	// A folder that must go is not looked into: it may be too deep, or too full, to list.
	found, err := mirror.List(r.into, func(path string) bool {
		e := r.files.Find(path)
		return e != nil && e.Kind == fstree.Dir
	})
	if err != nil {
		return err
	}
	var files []*fstree.Entry
	for i := range found {
		if found[i].Kind == fstree.File {
			files = append(files, &found[i].Entry)
		}
	}
	if err := snapshot.Recall(o.RunsDir, o.CacheKey, files); err != nil {
		return err
	}
	reader := mirror.NewReader(r.into)
	r.found = found
	r.Plan = mirror.Diff(found, wanted, func(was, is *mirror.Entry) bool {
		if was.Hash != (fstree.Hash{}) {
			return was.Hash == is.Hash
		}
		f, err := reader.Open(was.Path)
		if err != nil {
			return false
		}
		defer f.Close()
		hash, _, err := fstree.CopyHashed(io.Discard, cancellable{ctx, f})
		return err == nil && hash == is.Hash
	})
	return cmp.Or(reader.Close(), context.Cause(ctx))
}

func rewrites(s *mirror.Step) bool { return s.Kind == fstree.File && !s.SameContent }

// verify returns the space of the files that are to be written.
func (r *restoration) verify(ctx context.Context) (written int64, _ error) {
	sound := map[fstree.Hash]int64{}
	for i := range r.Steps {
		s := &r.Steps[i]
		if !rewrites(s) {
			continue
		}
		space, known := sound[s.Hash]
		if !known {
			if err := r.read(&s.Entry.Entry, func(_ int64, data []byte) error {
				space += (int64(len(data)) + fstree.BlockSize - 1) &^ (fstree.BlockSize - 1)
				return context.Cause(ctx)
			}); err != nil {
				return 0, err
			}
		}
		sound[s.Hash], written = space, written+space
	}
	return written, context.Cause(ctx)
}

// read passes on a stored file, and fails at the end if that is not what was stored.
func (r *restoration) read(e *fstree.Entry, write func(offset int64, data []byte) error) error {
	content, err := r.files.Open(e)
	if err != nil {
		return err
	}
	defer content.Close()
	for offset := int64(0); ; {
		n, readErr := io.ReadFull(content, r.buffer)
		ended := errors.Is(readErr, io.EOF) || errors.Is(readErr, io.ErrUnexpectedEOF)
		if readErr != nil && !ended {
			return readErr
		}
		if err := fstree.Pieces(offset, r.buffer[:n], write); err != nil || ended {
			return err
		}
		offset += int64(n)
	}
}

func (r *restoration) apply() error {
	w := mirror.NewWriter(r.into, math.MaxInt64)
	if err := r.clear(w); err != nil {
		return errors.Join(err, w.Close())
	}
	var conflict error
	for i := range r.Steps {
		s := &r.Steps[i]
		err := w.Apply(s, func(write func(int64, []byte) error) error { return r.read(&s.Entry.Entry, write) })
		if mirror.Gone(err) {
			conflict = cmp.Or(conflict, fmt.Errorf("a job changed the workspace while it was being restored: %s", err.Error()))
		} else if err != nil {
			return errors.Join(err, w.Close())
		}
	}
	return cmp.Or(w.Close(), conflict)
}

// cleared has the files that will be written anew too, so that a full file system has room for them.
func cleared(plan *mirror.Plan) (paths []string) {
	for i := range plan.Removals {
		paths = append(paths, plan.Removals[i].Path)
	}
	for i := range plan.Steps {
		s := &plan.Steps[i]
		if paths = append(paths, s.Links...); rewrites(s) {
			paths = append(paths, s.Path)
		}
	}
	return paths
}

func (r *restoration) clear(w *mirror.Writer) error {
	for _, path := range cleared(&r.Plan) {
		if err := w.RemoveAll(path); err != nil {
			return err
		}
	}
	return nil
}
