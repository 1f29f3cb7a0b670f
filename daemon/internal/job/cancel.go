package job

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// cancelAttempts outlasts another call that holds a run for a moment, to recover it.
	cancelAttempts = 5
	// revokeTimeout is how long a revocation waits for the key's jobs to end.
	revokeTimeout = 30 * time.Second
)

// Cancel ends a job, and returns its terminal result. The operator may name another caller's job.
func (s *Service) Cancel(ctx context.Context, caller auth.Caller, p *rpc.CancelParams) (*rpc.RunJobResult, error) {
	owner, err := s.actingFor(caller, p.Caller)
	if err != nil {
		return nil, err
	}
	cause := errCancelled
	if owner.Name != caller.Name {
		cause = errByOperator
	}
	for range cancelAttempts {
		if result, err := s.stopRun(ctx, owner, p.JobID, cause); result != nil || err != nil {
			return result, err
		}
		if err := pause(ctx); err != nil {
			return nil, err
		}
	}
	return nil, fault.New(rpc.CodeConflict, "name the daemon's socket with --socket", "job %s is being run by a daemon", p.JobID)
}

// stopRun stops a job in whichever process has it, or ends one that no process has.
// It returns the job's terminal result, or nil if the stop has not reached the job.
func (s *Service) stopRun(ctx context.Context, owner auth.Caller, id rpc.JobID, cause error) (none *rpc.RunJobResult, err error) {
	run := s.Store.Run(owner.Name, id)
	j := s.jobs.find(run) // Unlike find, this does not wait for the job's snapshot.
	if j == nil || owner.Confined() {
		if run, j, err = s.find(ctx, owner, id); err != nil {
			return nil, err
		}
	}
	if j != nil {
		j.stop(cause)
		if _, err := j.await(ctx, retired); err != nil || j.result == nil { // A drain may have parked the job just before the stop.
			return none, err
		}
		return s.resultOf(run, j)
	}
	if fifo, err := os.OpenFile(run.CancelFIFO(), os.O_WRONLY|unix.O_NONBLOCK, 0); err == nil {
		_, _ = fifo.Write([]byte{0}) // The write fails only if the job has just ended.
		fifo.Close()
	} else if err := s.recoverRun(run, cause); err != nil {
		return nil, err
	} else if state, err := run.State(); err != nil || !state.Status.Terminal() {
		return none, err
	}
	return s.Wait(ctx, owner, &rpc.JobParams{JobID: id})
}

// openCancelFIFO lets another process that shares the store cancel an embedded job, whose own
// process has no socket. Where the store's file system has no FIFOs, the job does without.
func (j *job) openCancelFIFO() {
	if sys.Mkfifo(j.run.CancelFIFO(), 0o600) != nil {
		return
	}
	fifo, err := os.OpenFile(j.run.CancelFIFO(), os.O_RDWR, 0)
	if err != nil {
		return
	}
	j.cancelFIFO = fifo
	go func() {
		if n, _ := fifo.Read(make([]byte, 1)); n > 0 {
			j.stop(errCancelled)
		}
	}()
}

func (j *job) closeCancelFIFO() {
	if j.cancelFIFO != nil {
		_ = os.Remove(j.cancelFIFO.Name()) // A FIFO that stays has no reader, and so cancels nothing.
		j.cancelFIFO.Close()
	}
}

// EndRevoked waits until none of an owner's jobs is a revoked key's. A process that has
// such a job stops it by itself, and the jobs that no process has are cancelled here.
func (s *Service) EndRevoked(ctx context.Context, owner store.Caller) error {
	for deadline := time.Now().Add(revokeTimeout); ; {
		underway, err := s.Store.Underway(owner)
		var left rpc.JobID
		for run, state := range underway {
			if s.Keys.Revoked(auth.Caller{Name: owner, Via: state.Via}.KeyID()) {
				left, err = run.ID, errors.Join(err, s.recoverRun(run, errRevoked))
			}
		}
		switch {
		case err != nil || left == "":
			return err
		case time.Now().After(deadline):
			return fault.New(rpc.CodeConflict, "check the daemon that serves this store", "the key is revoked, but its job %s has not ended yet", left)
		}
		if err := pause(ctx); err != nil {
			return err
		}
	}
}
