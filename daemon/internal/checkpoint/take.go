package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/agent-runner/agent-runner/daemon/internal/durable"
	"github.com/agent-runner/agent-runner/daemon/internal/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/mirror"
	"github.com/agent-runner/agent-runner/rpc"
)

// attempts is how often Take starts over for a job that removes hard links under it.
const attempts = 3

// Take makes the checkpoint o.Dir, whole or not at all, and returns once it is on
// the disk. The error is fs.ErrExist if there is one of that name.
func Take(ctx context.Context, from *fstree.Root, o Options) (*rpc.Checkpoint, error) {
	if _, err := os.Lstat(o.Dir); err == nil {
		return nil, &fs.PathError{Op: "create", Path: o.Dir, Err: fs.ErrExist}
	}
	release, err := snapshot.Hold(o.RunsDir) // to the end: a sweep might miss the folder while it is renamed
	if err != nil {
		return nil, err
	}
	defer release()
	parent := filepath.Dir(o.Dir)
	if err := os.MkdirAll(parent, 0o700); err != nil {
		return nil, err
	}
	temp, err := os.MkdirTemp(parent, snapshot.UnfinishedPrefix)
	if err != nil {
		return nil, err
	}
	r, err := store(ctx, from, &o, temp)
	for try := 1; try < attempts && errors.Is(err, errLinkLost); try++ {
		r, err = store(ctx, from, &o, temp)
	}
	if err == nil {
		err = publish(temp, o.Dir)
	}
	if err != nil {
		return nil, errors.Join(err, fstree.Remove(temp))
	}
	return r.describe(o.Dir), nil
}

func store(ctx context.Context, from *fstree.Root, o *Options, dir string) (*record, error) {
	listed, err := mirror.List(from, nil)
	if err = cmp.Or(err, context.Cause(ctx)); err != nil {
		return nil, err
	}
	files := &source{ctx: ctx, Reader: mirror.NewReader(from), entries: listed}
	s, err := snapshot.Take(ctx, snapshot.Options{Source: files, CacheKey: o.CacheKey, MaxBytes: o.maxBytes(), RunDir: dir, RunsDir: o.RunsDir})
	if _, large := errors.AsType[*snapshot.TooLargeError](err); large {
		err = o.tooLarge()
	}
	if err = cmp.Or(err, files.Close()); err != nil {
		return nil, err
	}
	defer s.Close()
	return writeRecord(dir, listed, s.Entries)
}

// publish names a checkpoint only once a power cut can take none of it.
func publish(temp, dir string) error {
	var all, name durable.Set
	all.AddAll() // objects that were in the store already may be another's, and not synced yet
	if err := all.Sync(temp); err != nil {
		return err
	}
	if err := os.Rename(temp, dir); err != nil {
		return err
	}
	parent := filepath.Dir(dir)
	name.Add(parent)
	if err := name.Sync(parent); err != nil {
		return errors.Join(err, os.Rename(dir, temp))
	}
	return nil
}

// A source shows a listed tree to snapshot.Take.
type source struct {
	*mirror.Reader
	ctx     context.Context
	entries []mirror.Entry
}

func (s *source) List(fstree.Filter) (fstree.Listing, error) {
	flat := make([]fstree.Entry, len(s.entries))
	for i := range flat {
		flat[i] = flatten(&s.entries[i])
	}
	return fstree.Listing{Entries: flat}, nil
}

func (s *source) ReadEach(paths []string, use func(int, io.Reader) error) error {
	for i, path := range paths {
		f, err := s.Open(path)
		if err == nil {
			f.CleanPages()
			err = errors.Join(use(i, cancellable{s.ctx, f}), f.Close())
		} else if mirror.Gone(err) {
			err = use(i, vanished{})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

type vanished struct{}

func (vanished) Read([]byte) (int, error) { return 0, fs.ErrNotExist }

// A cancellable lets a context end the reading of a large file.
type cancellable struct {
	ctx context.Context
	io.Reader
}

func (c cancellable) Read(p []byte) (int, error) {
	if c.ctx.Err() != nil {
		return 0, context.Cause(c.ctx)
	}
	return c.Reader.Read(p)
}
