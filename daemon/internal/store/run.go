package store

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/atomicfile"
	"github.com/agent-runner/agent-runner/internal/tree"
	"github.com/agent-runner/agent-runner/rpc"
)

// The errors of Claim and Lock.
var (
	ErrExists = errors.New("the run exists")
	ErrBusy   = errors.New("another process holds the run")
)

// A Run is one job's record in a store. Only who holds its lock may write it.
type Run struct {
	Folder
	Caller Caller
	ID     rpc.JobID

	index *index
	lock  *os.File
}

// Claim makes the folder of a new run, and locks it.
func (r *Run) Claim() error {
	dir := string(r.Folder)
	err := os.Mkdir(dir, 0o700)
	if errors.Is(err, fs.ErrNotExist) {
		if err = os.MkdirAll(filepath.Dir(dir), 0o700); err == nil {
			err = os.Mkdir(dir, 0o700)
		}
	}
	existed := errors.Is(err, fs.ErrExist)
	if err != nil && !existed {
		return err
	}
	if existed && r.exists() {
		return ErrExists
	}
	if err := r.Lock(); err != nil {
		return err
	}
	if r.exists() { // since the look above, or since our mkdir
		r.Unlock()
		return ErrExists
	}
	if existed { // a crash left it before the job was accepted
		leftovers, _ := os.ReadDir(dir)
		for _, e := range leftovers {
			if err := tree.Remove(r.Path(e.Name())); err != nil {
				r.Unlock()
				return err
			}
		}
	}
	return nil
}

func (r *Run) exists() bool {
	_, err := os.Lstat(r.Path(stateName))
	return err == nil
}

// Lock takes the run's lock, if no process has it.
func (r *Run) Lock() (err error) {
	r.lock, err = lock(string(r.Folder), unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return ErrBusy
	}
	var st unix.Stat_t
	if err == nil && unix.Fstat(int(r.lock.Fd()), &st) == nil && st.Nlink == 0 { // its last holder deleted it
		r.Unlock()
		return &fs.PathError{Op: "lock", Path: string(r.Folder), Err: fs.ErrNotExist}
	}
	return err
}

// Unlock gives up the lock, if this Run has it.
func (r *Run) Unlock() {
	if r.lock != nil {
		unlock(r.lock)
		r.lock = nil
	}
}

// Accept records a claimed run's request and first state. The index hears of it
// first, so that recovery, which starts from there, misses no run.
func (r *Run) Accept(request *rpc.RunJobRequest, state *State) error {
	if err := r.index.put(r.Caller, acceptedSummary(request, state)); err != nil {
		return err
	}
	if err := atomicfile.WriteJSON(r.Path(requestName), request); err != nil {
		return err
	}
	return atomicfile.WriteJSON(r.Path(stateName), state)
}

// Update records a state that is not terminal.
func (r *Run) Update(state *State) error {
	if err := atomicfile.WriteJSON(r.Path(stateName), state); err != nil {
		return err
	}
	return r.index.setStatus(r.Caller, r.ID, state.Status)
}

// Finish records the result, which is what ends a job. The state and the index
// follow, and after a crash in between, Finish can be called again.
func (r *Run) Finish(state *State, result *rpc.RunJobResult) error {
	if err := atomicfile.WriteJSON(r.Path(resultName), result); err != nil {
		return err
	}
	state.Status = result.Status
	if err := atomicfile.WriteJSON(r.Path(stateName), state); err != nil {
		return err
	}
	return r.index.put(r.Caller, summarize(result))
}

// Delete removes a locked run, and unlocks it. Without its state it no longer
// exists, and the index leads recovery to whatever a crash leaves of the rest.
func (r *Run) Delete() error {
	defer r.Unlock()
	if err := r.index.setStatus(r.Caller, r.ID, rpc.StatusQueued); err != nil {
		return errors.Join(err, tree.Remove(string(r.Folder))) // a full disk must not stop a deletion
	}
	if err := errors.Join(tree.Remove(r.Path(stateName)), tree.Remove(string(r.Folder))); err != nil {
		return err
	}
	return r.index.remove(r.Caller, r.ID)
}
