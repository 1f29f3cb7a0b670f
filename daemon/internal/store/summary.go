package store

import (
	"strings"

	"github.com/agent-runner/agent-runner/rpc"
)

// summaryArgvBytes is about how much of a command a listing shows.
const summaryArgvBytes = 300

func summarize(r *rpc.RunJobResult) rpc.JobSummary {
	return rpc.JobSummary{
		JobID: r.JobID, Status: r.Status, Backend: r.Backend, CreatedAt: r.CreatedAt,
		DurationMS: r.DurationMS, ExitCode: r.ExitCode, Signal: r.Signal, Command: shorten(r.Command),
	}
}

func acceptedSummary(r *rpc.RunJobRequest, s *State) rpc.JobSummary {
	return rpc.JobSummary{
		JobID: s.JobID, Status: s.Status, Backend: r.Backend.Kind, CreatedAt: s.CreatedAt,
		Command: shorten(rpc.CommandSummary{Argv: r.Command.Argv, Cwd: r.Command.Cwd}),
	}
}

// summary reads a run's row from its folder.
func (r *Run) summary() (s rpc.JobSummary, readable bool) {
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
	s.JobID = r.ID // the folder may have been renamed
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
