package job

import (
	"cmp"
	"slices"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// account gives a job that had a sandbox to itself its usage, and returns the limits that it has met.
// It prefers the cgroup's figures, since a job cannot hide from them, to the guest's.
func (j *job) account(exit guestproto.Exit, usage helperproto.Usage) guestproto.Hit {
	r := j.result
	r.Usage.CPUMS = cmp.Or(usage.CPU, exit.CPU).Milliseconds()
	r.Usage.MaxMemoryBytes = cmp.Or(usage.PeakMemory, exit.MaxRSS)
	killed, own := usage.OOMKills > 0, usage.MemoryAtLimit > 0
	hit := guestproto.Hit{Memory: killed && own || exit.Hit.Memory, HostMemory: killed && !own, Processes: usage.ForksRefused > 0, Disk: usage.DiskFull}
	j.noteHits(hit, max(usage.CPU, exit.MainCPU))
	return hit
}

// noteHits fills the result's limits_hit. cpu is the time that counts against limits.cpu_time_ms.
func (j *job) noteHits(hit guestproto.Hit, cpu time.Duration) {
	if hit.Memory {
		j.hit(rpc.LimitMemory)
	}
	if hit.Processes {
		j.hit(rpc.LimitProcesses)
	}
	if limit := j.limits.CPUTimeMS; limit != nil && cpu >= milliseconds(*limit) {
		j.hit(rpc.LimitCPUTime)
	}
	if hit.Disk {
		j.hit(rpc.LimitDisk)
	}
}

func (j *job) hit(limit rpc.LimitName) {
	if !slices.Contains(j.result.LimitsHit, limit) {
		j.result.LimitsHit = append(j.result.LimitsHit, limit)
	}
}

// complete gives its status to a job whose command has run to its own end. If the host's lack of memory
// has killed a process and the command has failed, that is no verdict on the command.
func (j *job) complete(exit guestproto.Exit, hit guestproto.Hit) {
	const what = "a process was killed because the host, or all sandboxes together, ran out of memory; the job was within its own limits.memory_mb"
	j.result.Status = rpc.StatusCompleted
	switch {
	case !hit.HostMemory:
	case exit.Code == 0 && exit.Signal == 0:
		j.note(what)
	default:
		problem := fault.New(rpc.CodeInterrupted, "send it again when less is running, or have the operator raise sandboxes.max_memory_mb", what)
		j.fail(interrupted(fault.With(problem, "limit", "sandboxes.max_memory_mb")))
	}
}
