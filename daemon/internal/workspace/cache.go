package workspace

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// A build cache is the home of a workspace that no method can reach. Losing one costs only time.

const (
	// maxCaches is how many a caller keeps, and maxCacheAge is for how long after its last use.
	maxCaches   = 8
	maxCacheAge = 30 * 24 * time.Hour
	// measureEvery is the least time between two walks of a cache that is a directory.
	measureEvery = 10 * time.Minute
)

// OpenCache opens a caller's cache of a name and a size. It makes one that is missing, and replaces one that is nearly full.
func (m *Manager) OpenCache(ctx context.Context, caller store.Caller, name string, sizeMB int64) (*Workspace, error) {
	parent := m.Store.CallerDir(caller)
	release, err := holdDir(ctx, parent.Caches())
	if err != nil {
		return nil, err
	}
	defer release()
	dir := parent.Cache(sha256.Sum256(fmt.Append(nil, sizeMB, " ", name)))
	w, err := m.openCache(ctx, dir)
	if err == nil && !w.isNearlyFull() {
		return w, nil
	}
	if err == nil {
		w.Close()
	}
	if m.discardUnused(ctx, dir) == nil {
		m.trimCaches(ctx, caller, maxCaches-1, maxCacheAge)
		if err := os.Mkdir(string(dir), 0o700); err != nil {
			return nil, err
		}
		if err := m.makeFiles(ctx, &Workspace{Record: Record{CreatedAt: store.Now(), Settings: rpc.WorkspaceSettings{QuotaMB: &sizeMB}}, dir: dir}, ""); err != nil {
			return nil, err
		}
	}
	return m.openCache(ctx, dir)
}

func (m *Manager) openCache(ctx context.Context, dir store.WorkspaceDir) (*Workspace, error) {
	r, err := readRecord(dir)
	if err != nil {
		return nil, err
	}
	w := &Workspace{Record: *r, dir: dir, helper: m.Helper, private: true}
	if w.lock, err = atomicfs.LockContext(ctx, string(dir), atomicfs.Shared); err == nil {
		err = errors.Join(w.openFiles(ctx), os.Chtimes(string(dir), time.Time{}, time.Now()))
	}
	if err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

// isNearlyFull reports whether a build could fail for lack of room in a cache. The time of the record is that of the last walk.
func (w *Workspace) isNearlyFull() bool {
	if w.Volume == "" {
		if info, err := os.Stat(w.dir.Record()); err == nil && time.Since(info.ModTime()) < measureEvery {
			return false
		}
		_ = os.Chtimes(w.dir.Record(), time.Time{}, time.Now()) // Otherwise the next job measures again.
	}
	usage, err := w.Usage()
	return err != nil || usage.Room < w.quota()/4
}

// discardUnused removes a cache, unless a job has it. It succeeds if there is none.
func (m *Manager) discardUnused(ctx context.Context, dir store.WorkspaceDir) error {
	if missing(string(dir)) {
		return nil
	}
	lock, err := atomicfs.TryLock(string(dir), atomicfs.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Unlock()
	return m.discard(ctx, dir)
}

// ExpireCaches removes the build caches that a caller has not used for that long.
func (m *Manager) ExpireCaches(ctx context.Context, caller store.Caller, age time.Duration) {
	if release, err := hold(ctx, m.Store.CallerDir(caller).Caches(), 0); err == nil { // Most callers have none.
		defer release()
		m.trimCaches(ctx, caller, maxCaches, min(age, maxCacheAge))
	}
}

// trimCaches keeps at most that many, the most recently used. The lock on all of them must be held. What cannot be removed stays for the next call.
func (m *Manager) trimCaches(ctx context.Context, caller store.Caller, count int, age time.Duration) {
	parent := m.Store.CallerDir(caller).Caches()
	entries, _ := os.ReadDir(parent)
	var all []os.FileInfo
	for _, e := range entries {
		if info, err := e.Info(); err == nil {
			all = append(all, info)
		}
	}
	slices.SortFunc(all, func(a, b os.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	for i, info := range all {
		if i >= count || time.Since(info.ModTime()) > age {
			_ = m.discardUnused(ctx, store.WorkspaceDir(filepath.Join(parent, info.Name())))
		}
	}
}
