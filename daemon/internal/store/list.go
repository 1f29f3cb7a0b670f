package store

import (
	"cmp"
	"math"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// List returns a page of a caller's jobs, newest first.
func (s *Store) List(caller Caller, status rpc.Status, limit int, cursor string) (*rpc.JobList, error) {
	before, err := parseCursor(cursor)
	if err != nil {
		return nil, err
	}
	index, errIndex := s.openedIndex()
	// pending/ is read before the index, which has a run by the time that the run's entry goes.
	pending, err := s.pendingRuns(caller)
	if err != nil {
		return nil, err
	}
	var jobs []rpc.JobSummary
	if errIndex == nil {
		jobs, errIndex = newest(index, caller, status, limit+1+len(pending), before)
	}
	if errIndex != nil {
		s.log.Warn("listing the runs without the index", "cause", errIndex)
		s.dropIfDamaged(index, errIndex)
		jobs = nil
		for _, run := range s.Runs(caller) {
			pending[run.ID] = cmp.Or(pending[run.ID], run)
		}
	}
	jobs = slices.DeleteFunc(jobs, func(job rpc.JobSummary) bool { return pending[job.JobID] != nil })
	for _, run := range pending {
		if job, readable := run.summary(); readable && (status == "" || job.Status == status) && positionOf(job).compare(before) < 0 {
			jobs = append(jobs, job)
		}
	}
	return firstPage(jobs, limit, false), nil
}

// ListAcross is List over several callers. Each row says whose job it is, and which key started it.
func (s *Store) ListAcross(callers []Caller, status rpc.Status, limit int, cursor string) (*rpc.JobList, error) {
	all, more := &rpc.JobList{}, false
	for _, caller := range callers {
		page, err := s.List(caller, status, limit, cursor)
		if err != nil {
			return nil, err
		}
		for _, job := range page.Jobs {
			job.Caller = caller.String()
			all.Jobs = append(all.Jobs, job)
		}
		more = more || page.NextCursor != ""
	}
	all = firstPage(all.Jobs, limit, more)
	for i, job := range all.Jobs {
		if state, err := s.Run(CallerNamed(job.Caller), job.JobID).State(); err == nil {
			all.Jobs[i].Key = state.Via.Key
		}
	}
	return all, nil
}

// firstPage returns the newest of the jobs. more says that there are older jobs than those given.
func firstPage(jobs []rpc.JobSummary, limit int, more bool) *rpc.JobList {
	slices.SortFunc(jobs, func(a, b rpc.JobSummary) int { return positionOf(b).compare(positionOf(a)) })
	if len(jobs) <= limit && !more {
		return &rpc.JobList{Jobs: jobs}
	}
	return &rpc.JobList{Jobs: jobs[:limit], NextCursor: positionOf(jobs[limit-1]).cursor()}
}

// pendingRuns returns the runs of a caller that the index may not have yet.
func (s *Store) pendingRuns(caller Caller) (map[rpc.JobID]*Run, error) {
	lock, err := atomicfs.Lock(s.pending.dir, atomicfs.Exclusive) // retire renames entries under this lock
	if err != nil {
		return nil, err
	}
	entries, err := s.pending.entries()
	lock.Unlock()
	runs := map[rpc.JobID]*Run{}
	for _, e := range entries {
		if e.caller != caller || e.kind == contentEntry {
			continue
		}
		if own := s.pending.ownRun(e.path); own != nil {
			runs[e.id] = own
		} else if runs[e.id] == nil {
			runs[e.id] = s.Run(caller, e.id)
		}
	}
	return runs, err
}

// A position is a job's place in a listing.
type position struct {
	created int64 // microseconds since 1970
	id      rpc.JobID
}

func positionOf(job rpc.JobSummary) position { return position{job.CreatedAt.UnixMicro(), job.JobID} }

func (p position) compare(q position) int {
	return cmp.Or(cmp.Compare(p.created, q.created), cmp.Compare(p.id, q.id))
}

func (p position) cursor() string { return strconv.FormatInt(p.created, 36) + "." + string(p.id) }

func parseCursor(cursor string) (position, error) {
	if cursor == "" {
		return position{created: math.MaxInt64}, nil
	}
	stamp, id, found := strings.Cut(cursor, ".")
	created, err := strconv.ParseInt(stamp, 36, 64)
	if err != nil || !found {
		return position{}, fault.Invalid("cursor", "is not a next_cursor")
	}
	return position{created, rpc.JobID(id)}, nil
}

// summaryArgvBytes is about how much of a command a listing shows.
const summaryArgvBytes = 300

func summarize(r *rpc.RunJobResult) rpc.JobSummary {
	return rpc.JobSummary{
		JobID: r.JobID, Status: r.Status, Backend: r.Backend, CreatedAt: r.CreatedAt,
		DurationMS: r.DurationMS, ExitCode: r.ExitCode, Signal: r.Signal, Command: shorten(r.Command), SandboxID: r.SandboxID,
	}
}

func acceptedSummary(r *rpc.RunJobRequest, s *State) rpc.JobSummary {
	return rpc.JobSummary{
		JobID: s.JobID, Status: s.Status, Backend: r.Backend.Kind, CreatedAt: s.CreatedAt,
		Command: shorten(rpc.CommandSummary{Argv: request.Argv(&r.Command), Cwd: r.Command.Cwd}), SandboxID: s.SandboxID,
	}
}

// A memo is a run's summary in memory, so that a process need not read back the files that it wrote.
type memo struct {
	summary rpc.JobSummary
	// result is the stamp of result.json, or zero while there is none. It tells
	// whether another process has since ended the run, deleted it or used its id again.
	result stamp
}

type stamp struct {
	inode    uint64
	size     int64
	modified unix.Timespec
}

// stampOf returns what tells one version of a file from another. It is zero if there is no such file.
func stampOf(path string) stamp {
	var st unix.Stat_t
	_ = sys.Lstat(path, &st)
	return stamp{st.Ino, st.Size, st.Mtim}
}

// summary returns a run's row as its directory has it now.
func (r *Run) summary() (s rpc.JobSummary, readable bool) {
	if m := r.memo.Load(); m != nil && m.result == stampOf(r.ResultPath()) {
		return m.summary, true
	}
	state, err := r.State()
	if err != nil {
		return s, false
	}
	if result, err := r.Result(); err == nil {
		s = summarize(result)
	} else if request, err := r.Request(); err == nil {
		s = acceptedSummary(request, state)
	} else {
		return s, false
	}
	s.JobID = r.ID // the directory may have been renamed
	return s, true
}

func shorten(c rpc.CommandSummary) rpc.CommandSummary {
	room := summaryArgvBytes
	for i, arg := range c.Argv {
		if len(arg) > room {
			c.Argv = append(c.Argv[:i:i], strings.ToValidUTF8(arg[:max(room, 0)], "")+"…")
			break
		}
		room -= len(arg) + 1
	}
	return c
}
