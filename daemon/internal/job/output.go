package job

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/job/output"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/rpc"
)

// Get returns a job's result so far.
func (s *Service) Get(ctx context.Context, caller auth.Caller, p *rpc.JobParams) (*rpc.RunJobResult, error) {
	return s.Attach(ctx, caller, &rpc.AttachParams{JobID: p.JobID, NoWait: true}, rpc.Events{})
}

// Wait returns a job's terminal result.
func (s *Service) Wait(ctx context.Context, caller auth.Caller, p *rpc.JobParams) (*rpc.RunJobResult, error) {
	return s.Attach(ctx, caller, &rpc.AttachParams{JobID: p.JobID}, rpc.Events{})
}

// Attach sends a job's output from the given offsets, if events takes output, and returns the job's result.
func (s *Service) Attach(ctx context.Context, caller auth.Caller, p *rpc.AttachParams, events rpc.Events) (*rpc.RunJobResult, error) {
	if p.StdoutOffset < 0 || p.StderrOffset < 0 {
		return nil, fault.Invalid("stdout_offset and stderr_offset", "must not be negative")
	}
	f := follower{id: p.JobID, send: events.Output, offsets: map[rpc.Stream]int64{rpc.Stdout: p.StdoutOffset, rpc.Stderr: p.StderrOffset}}
	for {
		run, j, err := s.find(ctx, caller, p.JobID)
		if err != nil {
			return nil, err
		}
		if j != nil && !p.NoWait {
			if err := j.wakeSandbox(ctx); err != nil {
				return nil, err
			}
		}
		if j != nil {
			if err := f.follow(ctx, j, p.NoWait); err != nil {
				return nil, err
			}
		}
		result, err := s.resultOf(run, j)
		if err == nil && (j == nil || result.Status.Terminal()) {
			err = f.sendStored(run, result)
		}
		if err != nil || result.Status.Terminal() || p.NoWait {
			return result, err
		}
		if s.jobs.currentStage() == closing {
			return nil, s.cutOff(result)
		}
		if err := pause(ctx); err != nil { // Another process has the job.
			return nil, err
		}
	}
}

// A follower sends one caller a job's output, and keeps count of what it has sent.
type follower struct {
	id      rpc.JobID
	send    func(rpc.OutputChunk) error
	offsets map[rpc.Stream]int64
	buffer  []byte
}

// follow returns when the job has retired or, with once, when the output that it has now is sent.
func (f *follower) follow(ctx context.Context, j *job, once bool) error {
	for {
		var grew <-chan struct{}
		if f.send != nil {
			grew = j.output.next()
		}
		for _, stream := range streams {
			if capture := j.output.capture(stream); capture != nil {
				if err := f.sendUpTo(stream, capture.Total(), capture.Next); err != nil && !errors.Is(err, output.ErrFinished) {
					return err
				}
			}
		}
		if once {
			return nil
		}
		select {
		case <-grew:
		case <-j.passed[retired]:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (f *follower) sendStored(run *store.Run, result *rpc.RunJobResult) error {
	for i, o := range [...]*rpc.Output{&result.Stdout, &result.Stderr} {
		stored := output.Stored{Path: run.OutputPath(streams[i]), Total: o.TotalBytes, Gap: o.Gap}
		if err := f.sendUpTo(streams[i], stored.Total, stored.Next); err != nil {
			return err
		}
	}
	return nil
}

func (f *follower) sendUpTo(stream rpc.Stream, end int64, next func([]byte, int64) (int64, int, error)) error {
	for f.send != nil && f.offsets[stream] < end {
		if f.buffer == nil {
			f.buffer = make([]byte, wire.Chunk)
		}
		at, n, err := next(f.buffer, f.offsets[stream])
		if err != nil || n == 0 {
			return err
		}
		f.offsets[stream] = at + int64(n)
		if err := f.send(rpc.OutputChunk{JobID: f.id, Stream: stream, Offset: at, Data: f.buffer[:n]}); err != nil {
			return err
		}
	}
	return nil
}

// maxGuestTail bounds what a guest agent holds of a stream.
const maxGuestTail = 4 << 20

// backgroundRate is how many bytes a second a command in the background may print past its caps. No timeout or limit counts our time for those.
const backgroundRate = 32 << 20

var streams = [...]rpc.Stream{rpc.Stdout, rpc.Stderr}

// outputs are a job's stdout and stderr, on their way into the store and to those who follow them.
type outputs struct {
	// watch, unless nil, takes every piece of output for the caller that streams the job, until unwatched ends.
	watch     chan rpc.OutputChunk
	unwatched context.Context
	unwatch   context.CancelFunc
	// backlog has the output from then on, which that caller gets once the job has retired.
	backlog      []rpc.OutputChunk
	backlogBytes int
	// abandoned ends if that caller has left a command which goes on.
	abandoned context.Context
	abandon   context.CancelFunc
	maskers   map[rpc.Stream]*secret.Masker
	// resumed is how far an earlier daemon had come with each stream.
	resumed [len(streams)]output.Mark

	mu       sync.Mutex
	captures map[rpc.Stream]*output.Capture
	// grew is closed at the next output, and exists only while someone waits for that.
	grew chan struct{}
}

// open starts the captures. With resumable, another daemon can go on with them.
func (o *outputs) open(run *store.Run, limits *rpc.Limits, resumable bool) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.captures = map[rpc.Stream]*output.Capture{}
	for i, limit := range [...]int64{*limits.MaxStdoutBytes, *limits.MaxStderrBytes} {
		var progress string
		if resumable {
			progress = run.ProgressPath(streams[i])
		}
		capture, err := output.Create(run.OutputPath(streams[i]), progress, limit)
		if err != nil {
			return err
		}
		o.captures[streams[i]] = capture
	}
	return nil
}

// capture returns nil until the command has been sent.
func (o *outputs) capture(stream rpc.Stream) *output.Capture {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.captures[stream]
}

// next returns a channel that is closed at the next output.
func (o *outputs) next() <-chan struct{} {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.grew == nil {
		o.grew = make(chan struct{})
	}
	return o.grew
}

func (o *outputs) wake() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.grew != nil {
		close(o.grew)
		o.grew = nil
	}
}

// keep says what the guest must send of a stream with that cap. A job with secrets needs every byte, as a cut
// could split one. So does a command in a live sandbox: no limit counts what the agent would hold for hundreds of those.
func (j *job) keep(capBytes int64) guestproto.Keep {
	if tail := output.TailSize(capBytes); j.output.watch == nil && len(j.secrets) == 0 && j.live == nil && tail <= maxGuestTail {
		return guestproto.Keep{Head: capBytes, Tail: max(tail, wire.Chunk)}
	}
	return guestproto.Keep{}
}

// takeOutput masks the job's secrets in a piece of the command's output, and passes it on.
func (j *job) takeOutput(stream rpc.Stream, skipped int64, data []byte) {
	var err error
	capture := j.output.capture(stream)
	if len(j.request.Secrets) == 0 {
		j.passOutput(stream, skipped, data)
		err = capture.MarkPlain()
	} else {
		masker := j.masker(stream)
		if data = masker.Next(data); len(data) > 0 {
			j.passOutput(stream, skipped, data)
		}
		err = capture.MarkMasked(masker.Position())
	}
	if err != nil {
		j.stop(fault.Store(err))
	}
}

func (j *job) masker(stream rpc.Stream) *secret.Masker {
	o := &j.output
	if o.maskers == nil {
		if j.secrets == nil { // The job has been rejoined, and its sandbox has not been woken without the values.
			j.secrets = j.live.Sandbox.Secrets()
		}
		o.maskers = map[rpc.Stream]*secret.Masker{}
		for i, stream := range streams {
			o.maskers[stream] = j.secrets.Masker()
			o.maskers[stream].GoOnFrom(o.resumed[i].Start, o.resumed[i].Done)
		}
	}
	return o.maskers[stream]
}

// endOutput passes on what was held back because it looked like the start of a secret.
func (j *job) endOutput() {
	for stream, masker := range j.output.maskers {
		if data := masker.End(); len(data) > 0 {
			j.passOutput(stream, 0, data)
		}
	}
}

// passOutput stores a piece of output. The caller that streams the job gets every byte, and so holds
// the command up as a pipe would. Those who attach read from the capture, and hold up nothing.
func (j *job) passOutput(stream rpc.Stream, skipped int64, data []byte) {
	o := &j.output
	capture := o.capture(stream)
	offset := capture.Total()
	if err := capture.WriteAfter(skipped, data); err != nil {
		j.stop(fault.Store(err))
	}
	o.wake()
	if j.live != nil && j.live.Background && offset > max(*j.limits.MaxStdoutBytes, *j.limits.MaxStderrBytes) {
		time.Sleep(time.Duration(len(data)) * time.Second / backgroundRate)
	}
	if o.watch != nil && o.abandoned.Err() == nil {
		o.passToWatcher(rpc.OutputChunk{JobID: j.run.ID, Stream: stream, Offset: offset, Data: bytes.Clone(data)})
	}
}

// maxBacklog is more than a stopped command can have left in its pipes and on its way.
const maxBacklog = 8 << 20

func (o *outputs) passToWatcher(chunk rpc.OutputChunk) {
	if o.unwatched.Err() == nil {
		select {
		case o.watch <- chunk:
			return
		case <-o.unwatched.Done():
		}
	}
	const overhead = 128 // Otherwise a guest could send its bytes one by one.
	o.backlogBytes += len(chunk.Data) + overhead
	if o.backlogBytes <= maxBacklog {
		o.backlog = append(o.backlog, chunk)
	}
}
