package workspace

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

// A restore takes the user's later changes out of a workspace too. Their absence must not count as the sandbox's work,
// so the origin then forgets that they were taken in, and they come in again. The origin must be held for all of this.

// keepOrigins has a new checkpoint remember how much of the directory its files have taken in.
func (w *Workspace) keepOrigins(checkpoint string) error {
	state, err := loadSyncState(w.dir.SyncState(""))
	if err != nil {
		return err
	}
	return errors.Join(
		store.WriteJSON(w.dir.SyncState(checkpoint), state, atomicfs.Synced),
		snapshot.CopyName(w.dir.Origin(store.OriginBase), w.dir.Origin(store.OriginBase.At(checkpoint))),
		snapshot.CopyName(w.dir.Origin(store.OriginHost), w.dir.Origin(store.OriginHost.At(checkpoint))),
	)
}

func (w *Workspace) dropOrigins(checkpoint string) (err error) {
	for _, path := range []string{
		w.dir.Origin(store.OriginHost.At(checkpoint)).Path, w.dir.Origin(store.OriginBase.At(checkpoint)).Path, w.dir.SyncState(checkpoint), w.dir.TakenSince(checkpoint),
	} {
		err = errors.Join(err, fstree.Remove(path))
	}
	return err
}

// noteTaken adds paths to each checkpoint's list of those that have been taken in since. The next sync of the file system makes that durable.
func (w *Workspace) noteTaken(entries map[string]*fstree.Entry) error {
	checkpoints, err := finished[string](w.dir.Checkpoints())
	paths := "\x00" + strings.Join(slices.Collect(maps.Keys(entries)), "\x00") // The first NUL ends what a crash has cut off.
	for _, name := range checkpoints {
		list, errOpen := os.OpenFile(w.dir.TakenSince(name), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
		if errOpen != nil {
			return errOpen
		}
		_, errWrite := list.WriteString(paths)
		err = errors.Join(err, errWrite, list.Close())
	}
	return err
}

// rewindOrigins forgets what has been taken in since a checkpoint that is being restored.
// A path that has only been applied since stays in the base, and so shows as undone.
func (w *Workspace) rewindOrigins(checkpoint string) error {
	if missing(w.dir.Origin(store.OriginHost.At(checkpoint)).Manifest()) {
		return nil
	}
	release, err := snapshot.Hold(w.dir.Content())
	if err != nil {
		return err
	}
	defer release()
	taken, err := os.ReadFile(w.dir.TakenSince(checkpoint))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	then, errThen := w.loadOrigin(store.OriginBase.At(checkpoint), nil)
	base, errBase := w.loadOrigin(store.OriginBase, nil)
	state, errState := loadSyncState(w.dir.SyncState(checkpoint))
	if err := errors.Join(errThen, errBase, errState); err != nil {
		return err
	}
	back := map[string]*fstree.Entry{}
	for path := range strings.SplitSeq(string(taken), "\x00") {
		if fstree.ValidPath(path) {
			back[path] = then.Find(path)
		}
	}
	if err := w.moveBase(base, back); err != nil {
		return err
	}
	state.Settled = ""
	return errors.Join(
		snapshot.CopyName(w.dir.Origin(store.OriginHost.At(checkpoint)), w.dir.Origin(store.OriginHost)),
		store.WriteJSON(w.dir.SyncState(""), state, atomicfs.Synced),
		fstree.Remove(w.dir.Origin(store.OriginPending).Path),
	)
}
