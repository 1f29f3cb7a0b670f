package job

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/egress"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/job/queue"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/daemon/internal/view"
	"github.com/agent-runner/agent-runner/helper/client"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// An ownSandbox is the part of a placement that takes a slot of the queue, and has a new sandbox to itself.
type ownSandbox struct {
	job    *job
	ticket *queue.Ticket[store.Caller]
	// files is the snapshot of the job's input, while that is in memory.
	files *snapshot.Snapshot
	view  *view.View
	// scan is what the guest reports once the command has ended.
	scan guestproto.ScanRequest
	// booted is set once the guest has answered, and endConfirmed once it has said that nothing of the job runs any more.
	booted, endConfirmed bool
	diskWasFull          bool
}

func (o *ownSandbox) reserve(context.Context, auth.Caller) (err error) {
	s := o.job.service
	if err := s.Sandboxes.AdmitMemory(*o.job.limits.MemoryMB); err != nil {
		return err
	}
	if o.ticket, err = s.queue.Reserve(o.job.caller.Account()); err != nil {
		return fault.New(rpc.CodeQueueFull, "call again when a job has ended", "the queue is full: %d jobs wait", s.Config().Queue.Capacity)
	}
	return nil
}

// openView opens the job's mounts while its caller is there. A failure goes into the job's result.
func (o *ownSandbox) openView(ctx context.Context, caller auth.Caller, live *view.LiveDir) {
	j := o.job
	var err error
	if o.view, err = view.Open(ctx, j.service.Workspaces, caller, o.viewed(), live); err != nil {
		j.abort(viewFailure(j, err))
	}
}

// viewed returns the request by which the job sees the host. A replay leaves no trace there, and takes nothing from a cache.
func (o *ownSandbox) viewed() *rpc.RunJobRequest {
	if o.job.replay == nil {
		return o.job.request
	}
	r := *o.job.request
	r.Environment.Cache, r.Mounts = "", slices.Clone(r.Mounts)
	for i, m := range r.Mounts {
		r.Mounts[i].Writable, r.Mounts[i].PrivateWrites = false, m.Writable || m.PrivateWrites
	}
	return &r
}

func viewFailure(j *job, err error) *failure {
	if rpc.CodeOf(err) == rpc.CodePathDenied {
		return denied(fault.From(err, rpc.CodePathDenied, ""))
	}
	return j.unavailable(err)
}

// spec returns the sandbox that the job needs.
func (o *ownSandbox) spec() (spec helperproto.Spec, err error) {
	j := o.job
	if o.view == nil { // The job was accepted before a restart.
		if len(j.request.Mounts) > 0 && j.service.Sandboxes.HasHelper() { // Without its tools it could give a wrong result.
			return spec, fault.New(rpc.CodeBackendUnavailable, "send the job again", "the daemon has restarted while the job was queued, and its mounts can be opened only while you are connected")
		}
		if o.view, err = view.Open(j.ctx, j.service.Workspaces, j.caller, j.request, nil); err != nil {
			return spec, err
		}
	}
	if spec, err = j.service.Sandboxes.SpecFor(j.request, j.image, &j.limits); err == nil {
		err = o.view.Complete(j.ctx, &spec)
	}
	o.scan.Skip = o.view.Mounted()
	return spec, err
}

// ensureTicket gives a place in the queue, whatever its bound, to a job that was accepted before a restart.
func (o *ownSandbox) ensureTicket() {
	if o.ticket == nil {
		o.ticket = o.job.service.queue.Readmit(o.job.caller.Account())
	}
}

// getInLine is the usual enqueue. It also reports whether a slot was free.
func (o *ownSandbox) getInLine() (wait func() error, granted bool) {
	o.ensureTicket()
	granted = o.ticket.Ready()
	o.job.hasSlotAtOnce = granted
	ctx := o.job.queued
	if granted && !o.job.state.Detached { // The job's caller is there, and so is a slot, so a drain lets it run.
		ctx = o.job.ctx
	}
	return func() error { return o.ticket.Wait(ctx) }, granted
}

// prepare waits for the sandbox to boot, has fill copy the files in, and sets the sandbox up. settings may be nil.
func (o *ownSandbox) prepare(ctx context.Context, command *guestproto.Start, settings *rpc.WorkspaceSettings, fill func() error) error {
	j := o.job
	if err := j.sandbox.AwaitBoot(ctx); err != nil {
		return err
	}
	o.booted = true
	if err := j.sandbox.Require(j.request.Policy.Require); err != nil {
		return err
	}
	if err := j.sandbox.UseImage(ctx, j.image, j.request.Command.User); err != nil {
		return err
	}
	if err := fill(); err != nil {
		return err
	}
	command.Leftovers, command.Scan = guestproto.EndSandbox, &o.scan
	addWorkspaceEnv(command, j.request.Workspace.ID)
	for _, note := range o.view.Notes {
		j.note(note)
	}
	configured := o.view.Settings(settings)
	configured.Network = j.network()
	return j.sandbox.Configure(ctx, configured)
}

// network returns what the job may reach, or nil if it has no network.
func (j *job) network() *sandbox.Network {
	if j.request.Policy.Network == rpc.NetworkDisabled && j.agent == nil {
		return nil
	}
	s := j.service
	n := &sandbox.Network{Rules: egress.Rules{
		Access:  egress.Access{Allowed: policy.AllowedHosts(&j.request.Policy), Ceiling: policy.HostCeiling(j.agent.under(s.Config()), &j.request.Policy)},
		Secrets: j.secrets,
	}}
	if j.ssh != nil {
		n.SSHKey, n.KnownHosts = j.ssh.Key, j.ssh.KnownHosts
	}
	if j.agent != nil {
		caller := auth.Caller{Name: j.run.Caller, Via: store.Via{Door: rpc.DoorAgent}, Workspace: j.agent.Workspace}
		n.Runner = func(conn net.Conn) { s.ServeAgent(conn, caller) }
	}
	return n
}

func (o *ownSandbox) startFailure(err error, sent bool) *failure {
	j := o.job
	if _, lost := errors.AsType[sandbox.SnapshotError](err); lost {
		return setupFailed(fault.From(err, rpc.CodeSnapshotFailed, ""))
	}
	failed, refused := errors.AsType[*guestproto.Failure](err)
	if refused && failed.Cause == guestproto.CauseView {
		return setupFailed(fault.New(rpc.CodeSnapshotFailed, "check the targets of the mounts", "cannot give the job its directories: %v", err))
	}
	mayHaveBegun := sent && !refused || o.booted && errors.Is(err, sandbox.ErrStopped)
	if rpc.CodeOf(err) == "" && j.sandbox.Features().MicroVM && j.ctx.Err() == nil {
		_, lost := j.sandbox.Usage() // The helper knows why a microVM has gone.
		err = cmp.Or(lost, err)
	}
	if mayHaveBegun { // The job must not pass for one that never ran.
		return interrupted(cmp.Or(sandbox.Explained(err, rpc.CodeInterrupted, interruptedHint),
			fault.New(rpc.CodeInterrupted, interruptedHint, "the sandbox ended as the job was starting: %v", err)))
	}
	return j.unavailable(err)
}

func (o *ownSandbox) monitor(running context.Context, beside *monitors) {
	j := o.job
	if j.limits.CPUTimeMS != nil && j.sandbox.Features().CPUAcct != 0 {
		beside.Go(func() { j.watchCPU(running) })
	}
	if j.sandbox.Features().Disk {
		beside.after(diskCheck, func() { o.diskWasFull = j.watchDisk(running) })
	}
}

func (o *ownSandbox) abandon() { o.job.sandbox.Disconnect() }

// conclude gives the job its status and its usage. It reports whether the guest saw the command's end, and can be asked for files.
func (o *ownSandbox) conclude(exit guestproto.Exit, err error) bool {
	j := o.job
	usage, usageErr := j.sandbox.Usage()
	usage.DiskFull = usage.DiskFull || o.diskWasFull
	hit := j.account(exit, usage)
	cause := context.Cause(j.ctx)
	if err == nil && cause == nil && usageErr != nil && (exit.Signal == int(unix.SIGKILL) || errors.Is(usageErr, client.ErrLost)) {
		// A new helper kills what the last one left, process by process, so the command may have seen only a child die.
		err = usageErr
	}
	lost := sandbox.Explained(usageErr, rpc.CodeInterrupted, interruptedHint)
	switch {
	case lost != nil && !errors.Is(cause, errCancelled) && !errors.Is(cause, errTimedOut) && (err != nil || cause != nil):
		j.fail(interrupted(lost))
	case err != nil && (cause == nil || errors.Is(cause, errOverLimit)): // A helper that is lost takes its guests along.
		j.fail(j.stopped(fmt.Errorf("the sandbox ended under the job: %w", cmp.Or(usageErr, err))))
	case err != nil, exit.Killed && !errors.Is(cause, errOverLimit), rpc.CodeOf(cause) == rpc.CodeStoreFailed:
		j.fail(j.stopped(cmp.Or(cause, errTimedOut))) // The guest's timer may be ahead of ours.
	default:
		j.complete(exit, hit)
	}
	if usageErr != nil && j.result.Error == nil {
		j.result.Error = fault.New(rpc.CodeInternal, "", "the result may be incomplete: %v", usageErr)
	}
	if err == nil {
		j.setExit(exit)
	}
	o.endConfirmed, j.result.ChangesTruncated = err == nil, err != nil
	return o.endConfirmed
}

// release destroys the sandbox now unless its guest has vouched for the job's end. A reply then never precedes that end.
func (o *ownSandbox) release() {
	if j := o.job; j.sandbox != nil {
		if !o.endConfirmed {
			j.service.Sandboxes.Destroy(j.sandbox)
		}
		j.result.Network = j.sandbox.CloseNetwork()
	}
	if !o.endConfirmed {
		o.view.Close()
	}
	if o.files != nil {
		o.files.Close()
	}
	if o.ticket != nil && !o.endConfirmed {
		o.ticket.Release()
	}
}

func (o *ownSandbox) close() {
	defer o.view.Close()
	if o.endConfirmed {
		o.job.service.Sandboxes.Destroy(o.job.sandbox)
		o.ticket.Release()
	}
}

const (
	// minCPUCheck is the shortest time between two looks at a job's CPU time.
	minCPUCheck = 10 * time.Millisecond
	// diskCheck is the time between two looks at a job's disk.
	diskCheck = 250 * time.Millisecond
	// diskChecksToStop is how many looks in a row must find the disk full for the job to be stopped.
	diskChecksToStop = 8
)

// monitors are the goroutines beside a running command. Most start only when they have
// something to do, which for a short job is never.
type monitors struct {
	sync.WaitGroup
	cancels []func() bool
}

func (m *monitors) after(delay time.Duration, watch func()) {
	m.cancels = append(m.cancels, time.AfterFunc(delay, m.counted(watch)).Stop)
}

func (m *monitors) whenDone(ctx context.Context, watch func()) {
	m.cancels = append(m.cancels, context.AfterFunc(ctx, m.counted(watch)))
}

func (m *monitors) counted(watch func()) func() {
	m.Add(1)
	return func() {
		defer m.Done()
		watch()
	}
}

// end calls off the monitors that have not started, and waits for the others.
func (m *monitors) end() {
	for _, cancel := range m.cancels {
		if cancel() {
			m.Done()
		}
	}
	m.Wait()
}

// watchCPU limits the CPU time of the job as a whole. It sleeps for as long as
// the job's CPUs would need to use up what is left.
func (j *job) watchCPU(running context.Context) {
	limit, cpus := milliseconds(*j.limits.CPUTimeMS), *j.limits.CPUCount
	if j.sandbox.Features().CPU == 0 { // No cgroup holds the job to its count.
		cpus = max(cpus, int64(runtime.NumCPU()))
	}
	for used := time.Duration(0); used < limit; {
		if sleep(running, max((limit-used)/time.Duration(cpus), minCPUCheck)) != nil {
			return
		}
		usage, err := j.sandbox.Usage()
		if err != nil {
			j.stop(fmt.Errorf("cannot follow the job's CPU time: %w", err))
			return
		}
		used = usage.CPU
	}
	j.stop(errOverLimit)
}

// watchDisk stops a job whose disk stays full, and reports whether it ever saw the disk full.
// The kernel keeps no count of refused writes, and a job may well delete what it could not finish.
func (j *job) watchDisk(running context.Context) (wasFull bool) {
	for inARow := 0; ; {
		switch usage, err := j.sandbox.Usage(); {
		case err != nil:
			j.stop(fmt.Errorf("the job was stopped: %w", err))
			return wasFull
		case usage.DiskFull:
			inARow, wasFull = inARow+1, true
		default:
			inARow = 0
		}
		if inARow == diskChecksToStop {
			j.stop(errOverLimit)
			return true
		}
		if sleep(running, diskCheck) != nil {
			return wasFull
		}
	}
}
