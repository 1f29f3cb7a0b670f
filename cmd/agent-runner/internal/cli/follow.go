package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/termmodes"
	"github.com/agent-runner/agent-runner/rpc"
)

// A starter runs a job to its end, and passes on its events.
type starter func(context.Context, rpc.Events) (*rpc.RunJobResult, error)

// follow calls run, and connects the job that it starts to this process's streams, terminal and signals. However a job
// on a terminal ends, follow switches off the modes that its output has left on.
func follow(ctx context.Context, client *rpc.Client, r *rpc.RunJobRequest, run starter) (*rpc.RunJobResult, error) {
	return steer(ctx, client, r, func(ctx context.Context, events rpc.Events) (*rpc.RunJobResult, error) {
		var printer outputPrinter
		if r.Command.TTY && term.IsTerminal(syscall.Stdout) {
			printer.modes = &termmodes.Tracker{}
			defer func() { _, _ = os.Stdout.WriteString(printer.modes.Undo()) }() // The terminal may have been hung up.
		}
		events.Output = printer.print
		result, err := run(ctx, events)
		if err == nil && (printer.stdout < result.Stdout.TotalBytes || printer.stderr < result.Stderr.TotalBytes) {
			// The job had to stop before this process had read all its output. Print the rest from the record.
			_, err = client.Attach(ctx, rpc.AttachParams{JobID: r.JobID, StdoutOffset: printer.stdout, StderrOffset: printer.stderr}, printer.print)
		}
		return result, err
	})
}

// steer is like follow, but prints none of the job's output.
func steer(ctx context.Context, client *rpc.Client, r *rpc.RunJobRequest, run starter) (*rpc.RunJobResult, error) {
	// Catching SIGPIPE turns a closed stdout into a write error, so that this process lives to cancel the job.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	started := make(chan struct{})
	ctx, stop := onSignals(ctx, func(ctx context.Context, sig syscall.Signal) error {
		select {
		case <-started:
			_ = client.Signal(ctx, r.JobID, unix.SignalName(sig)) // The job may have just ended.
			return nil
		default:
			return context.Canceled
		}
	})
	defer stop()
	restore := func() {}
	defer func() { restore() }()
	var once sync.Once
	meter := newMeter()
	defer meter.finish()
	events := rpc.Events{Progress: meter.show, Started: func(id rpc.JobID) {
		once.Do(func() {
			meter.finish()
			r.JobID = id
			if r.Command.TTY {
				restore = makeRaw()
				go forwardSize(ctx, client, id)
			}
			close(started)
			if r.Command.Interactive {
				go forwardStdin(ctx, client, id)
			}
		})
	}}
	result, err := run(ctx, events)
	if _, signalled := errors.AsType[exitStatus](err); signalled || errors.Is(err, syscall.EPIPE) {
		// Closing the connection has cancelled the job. Wait for it to end, unless the daemon does not answer.
		waitCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
		defer cancel()
		if _, err := client.Cancel(waitCtx, r.JobID); errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ENOENT) {
			note("there is no daemon, and a command in a live sandbox may go on: end it later with `agent-runner cancel %s`", r.JobID)
		}
	}
	if errors.Is(err, syscall.EPIPE) {
		return nil, exitStatus(statusSignal + int(syscall.SIGPIPE))
	}
	return result, err
}

func forwardStdin(ctx context.Context, client *rpc.Client, id rpc.JobID) {
	signal.Ignore(syscall.SIGTTIN) // A read in the background then fails with EIO, instead of stopping the process.
	buffer := make([]byte, 256<<10)
	for offset := int64(0); ; {
		n, err := os.Stdin.Read(buffer)
		if errors.Is(err, syscall.EIO) && term.IsTerminal(syscall.Stdin) && ctx.Err() == nil {
			time.Sleep(200 * time.Millisecond) // Poll until this process is in the foreground again.
			continue
		}
		errSend := client.Input(ctx, rpc.InputParams{JobID: id, Data: buffer[:n], EOF: err != nil, Offset: &offset})
		if e, ok := errors.AsType[*rpc.Error](errSend); ok && e.Details["field"] == "offset" {
			note("a crash of the runner has lost some of the command's input")
			_, _ = client.Cancel(ctx, id) // The result says what has come of it.
		}
		if errSend != nil || err != nil {
			return // The job or stdin has ended.
		}
		offset += int64(n)
	}
}

// An outputPrinter copies a job's output to this process's stdout and stderr.
type outputPrinter struct {
	stdout, stderr int64              // the offsets reached
	modes          *termmodes.Tracker // nil unless a terminal is to be restored
}

func (p *outputPrinter) print(chunk rpc.OutputChunk) error {
	file, offset := os.Stdout, &p.stdout
	if chunk.Stream == rpc.Stderr {
		file, offset = os.Stderr, &p.stderr
	}
	if omitted := chunk.Offset - *offset; omitted > 0 {
		if _, err := fmt.Fprintf(file, "\n[... %d bytes omitted ...]\n", omitted); err != nil {
			return err
		}
	}
	*offset = chunk.Offset + int64(len(chunk.Data))
	if p.modes != nil {
		p.modes.Observe(chunk.Data)
	}
	_, err := file.Write(chunk.Data)
	return err
}

// terminalSize returns the size of this process's terminal, or zeros if there is no terminal or it has no size.
func terminalSize() (rows, cols int) {
	for _, fd := range []int{syscall.Stdout, syscall.Stdin} {
		if cols, rows, err := term.GetSize(fd); err == nil && rows > 0 && cols > 0 {
			return rows, cols
		}
	}
	return 0, 0
}

// makeRaw passes every key on to the job's terminal, Ctrl-C too, until restore is called.
func makeRaw() (restore func()) {
	state, err := term.MakeRaw(syscall.Stdin)
	if err != nil { // stdin is no terminal
		return func() {}
	}
	return func() { _ = term.Restore(syscall.Stdin, state) } // The terminal may have been hung up.
}

// forwardSize keeps the job's terminal the same size as this process's. It begins with a resize, because the size may
// have changed since the request was built.
func forwardSize(ctx context.Context, client *rpc.Client, id rpc.JobID) {
	resized := make(chan os.Signal, 1)
	signal.Notify(resized, syscall.SIGWINCH)
	defer signal.Stop(resized)
	for {
		if rows, cols := terminalSize(); rows > 0 {
			_ = client.Resize(ctx, rpc.ResizeParams{JobID: id, Rows: rows, Cols: cols}) // The job may have just ended.
		}
		select {
		case <-resized:
		case <-ctx.Done():
			return
		}
	}
}

// cancelOnSignals returns a context that the first terminating signal cancels, with that signal's exitStatus as cause.
func cancelOnSignals(parent context.Context) (context.Context, func()) {
	return onSignals(parent, func(context.Context, syscall.Signal) error { return context.Canceled })
}

// onSignals passes each terminating signal to handle. If handle fails, or the same signal arrives twice, the returned
// context is cancelled with that signal's exitStatus as its cause.
func onSignals(parent context.Context, handle func(context.Context, syscall.Signal) error) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(parent)
	signals := make(chan os.Signal, 4)
	for _, sig := range []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT} {
		if !signal.Ignored(sig) { // A signal that nohup or a shell has ignored stays ignored.
			signal.Notify(signals, sig)
		}
	}
	go func() {
		for seen := map[os.Signal]bool{}; ; {
			select {
			case <-ctx.Done():
				return
			case received := <-signals:
				sig, _ := received.(syscall.Signal)
				again := seen[sig]
				seen[sig] = true
				go func() {
					if again || handle(ctx, sig) != nil {
						cancel(exitStatus(statusSignal + int(sig)))
					}
				}()
			}
		}
	}()
	return ctx, func() { signal.Stop(signals); cancel(nil) }
}

// conclude prints notes on what a job's output does not show, such as limits and denials, and returns the exit status.
func conclude(r *rpc.RunJobResult) error {
	flags := map[rpc.LimitName]string{
		rpc.LimitMemory: "--memory-mb", rpc.LimitProcesses: "--max-processes", rpc.LimitCPUTime: "--cpu-time", rpc.LimitDisk: "--disk-mb",
	}
	noteNotice(r)
	limitMet := "the job met its %s limit; see %s"
	if r.SandboxID != "" {
		limitMet = "the command met the sandbox's %s limit; see %s of `sandbox create`"
	}
	for _, limit := range r.LimitsHit {
		if limit != rpc.LimitDisk || r.Error == nil || r.Error.Code != rpc.CodeQuotaExceeded { // A quota error explains the disk limit better.
			note(limitMet, limit, flags[limit])
		}
	}
	noteWithheld(r.Withheld, allowByFlag)
	if r.KilledProcesses > 0 && r.Status == rpc.StatusCompleted && r.SandboxID == "" {
		note("the command left processes running, and they were killed: %d; end it with `wait` if they should finish", r.KilledProcesses)
	}
	noteNetwork(&r.Network)
	if r.Status == rpc.StatusTimedOut {
		r.Error.Hint = "raise --timeout if the command needs longer"
	}
	if r.Error != nil {
		report(r.Error)
	}
	switch {
	case r.Status == rpc.StatusTimedOut:
		return exitStatus(statusTimeout)
	case r.Status == rpc.StatusPolicyDenied, r.Error != nil && r.Error.Code == rpc.CodeSpawnFailed && r.Error.Details["step"] == "exec":
		return exitStatus(statusDenied)
	case r.Error != nil && r.Error.Code == rpc.CodeCommandNotFound:
		return exitStatus(statusNotFound)
	case r.Status != rpc.StatusCompleted:
		return exitStatus(statusOurFailure)
	case r.Signal != nil:
		number, err := strconv.Atoi(strings.TrimPrefix(*r.Signal, "SIG"))
		if err != nil {
			number = int(unix.SignalNum(*r.Signal))
		}
		return exitStatus(statusSignal + number)
	}
	return exitStatus(*r.ExitCode)
}

func noteNotice(r *rpc.RunJobResult) {
	if r.Notice != "" {
		note("%s", r.Notice)
	}
}

// withHostFlag rewords a hint about a request's hosts for the command line.
func withHostFlag(hint string) string {
	return strings.Replace(hint, "policy.allowed_hosts", "--allow-host", 1)
}

// noteNetwork explains denied and failed connections, for which the job's program sees no reason.
func noteNetwork(n *rpc.NetworkReport) {
	const most = 5
	var notes []string
	for _, c := range n.Denied {
		notes = append(notes, endpointOf(&c)+" was denied: "+withHostFlag(c.Hint))
	}
	for _, c := range n.Allowed {
		if c.Error != "" {
			notes = append(notes, endpointOf(&c)+": "+c.Error)
		}
	}
	if len(notes) > most {
		notes = append(notes[:most-1], "`agent-runner show` lists further connections that failed")
	}
	for _, text := range notes {
		note("%s", text)
	}
}
