package sandbox

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/agent-runner/agent-runner/daemon/internal/sandbox/sandboxtest"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/rpc"
)

// A step is something that a guest sends.
type step func(*wire.Conn) error

func frame(t wire.Type, payload string) step {
	return func(c *wire.Conn) error { return c.Queue(t, []byte(payload)) }
}

func message(t wire.Type, m wire.Message) step { return frame(t, string(wire.Encode(m))) }

func changed(kind fstree.Kind, path string, size int64) guestproto.Found {
	return guestproto.Found{Entry: fstree.Entry{Path: path, Kind: kind, Size: size}}
}

func scanOf(changes ...guestproto.Found) step { return (&guestproto.Scan{Changes: changes}).Queue }

func content(text string) step {
	return func(c *wire.Conn) error { return errors.Join(fstree.SendContent(c, strings.NewReader(text))) }
}

var started = message(guestproto.TypeStarted, &guestproto.Started{PID: 2})

func hello(c *wire.Conn) error {
	return c.SendMessage(guestproto.TypeHello, &guestproto.Hello{Version: guestproto.Version})
}

// A script is what a guest sends outside any stream, on a process's stream, and on a fetch's.
type script struct{ boot, process, fetch []step }

func play(conn *wire.Conn, steps []step) {
	for _, send := range steps {
		_ = send(conn) // The sandbox may have hung up.
	}
	_ = conn.Flush()
}

// onPipe returns a sandbox whose guest is a function.
func onPipe(guest func(net.Conn)) *Sandbox {
	ours, theirs := net.Pipe()
	var running sync.WaitGroup
	running.Go(func() { guest(theirs) })
	return New(&helperproto.Instance{Guest: sandboxtest.Socket{Conn: ours}, Teardown: func() error {
		running.Wait()
		return nil
	}})
}

// guest sends the script, and ends each stream after its part. It hangs up after the boot if it has no process to play.
func (sc script) guest(socket net.Conn) {
	defer socket.Close()
	conn := wire.NewConn(socket)
	play(conn, sc.boot)
	if sc.process == nil {
		return
	}
	_ = mux.New(conn, mux.Guest).Run(func(s *mux.Stream, request []byte) error {
		steps := map[wire.Type][]step{guestproto.RequestStart: sc.process, guestproto.RequestFetch: sc.fetch}[guestproto.ParseRequest(request).Type]
		go func() {
			play(wire.NewConn(s), steps)
			_ = s.CloseWrite()
		}()
		return nil
	}, wire.Frame.Unexpected)
}

// converse goes through a whole job, and returns its output and files, or else the error.
func converse(t *testing.T, sc script) string {
	t.Helper()
	var seen strings.Builder
	s := onPipe(sc.guest)
	defer s.Close()
	_, scan, err := runToScan(t.Context(), s, func(stream rpc.Stream, skipped int64, p []byte) {
		seen.WriteString(string(stream) + ":" + strings.Repeat("_", int(skipped)) + string(p) + " ")
	})
	if err == nil {
		var files []*fstree.Entry
		for i := range scan.Changes {
			files = append(files, &scan.Changes[i].Entry)
		}
		err = fstree.Contents(s.Contents).Of(files, func(f *fstree.Entry, content io.Reader) error {
			data, _ := io.ReadAll(content)
			seen.WriteString(f.Path + ":" + string(data) + " ")
			if int64(len(data)) > f.Size {
				t.Errorf("%s gave %d of %d bytes", f.Path, len(data), f.Size)
			}
			return nil
		})
	}
	if err != nil {
		return err.Error()
	}
	return seen.String()
}

func runToScan(ctx context.Context, s *Sandbox, output func(rpc.Stream, int64, []byte)) (exit guestproto.Exit, scan *guestproto.Scan, err error) {
	var p *Process
	if err = s.AwaitBoot(ctx); err == nil {
		err = s.SetUp(ctx, &guestproto.Setup{}, nil)
	}
	if err == nil {
		p, err = s.Start(&guestproto.Start{Stdout: guestproto.Keep{Head: 1, Tail: 2}, Scan: &guestproto.ScanRequest{}})
	}
	if err == nil {
		err = p.Started(ctx)
	}
	if err == nil {
		exit, err = p.Wait(output)
	}
	if err == nil {
		scan, err = s.Scan(ctx, guestproto.ScanRequest{})
	}
	return exit, scan, err
}

func TestNothingThatAGuestSaysIsTakenOnTrust(t *testing.T) {
	exit := func(e guestproto.Exit) step { return message(guestproto.TypeExit, &e) }
	out := func(text string) step { return frame(guestproto.TypeStdout, text) }
	skip := func(n int64) step { return message(guestproto.TypeStdoutSkipped, &guestproto.Skipped{Bytes: n}) }
	starting := func(steps ...step) script { return script{boot: []step{hello}, process: steps} }
	running := func(then ...step) script {
		return starting(append([]step{started}, then...)...)
	}
	ended := func(then ...step) script { return running(append([]step{exit(guestproto.Exit{})}, then...)...) }
	fetched := func(sc script, steps ...step) script { return script{sc.boot, sc.process, steps} }
	unasked := func(then step) script { return script{boot: []step{hello, then}, process: []step{}} }
	scanned, a := scanOf(), changed(fstree.File, "a", 1)
	for i, c := range []struct {
		want   string
		script script
	}{
		{"stdout:o stderr:e a:1 b:2 ", fetched(running(frame(guestproto.TypeStdout, "o"), frame(guestproto.TypeStderr, "e"), exit(guestproto.Exit{}),
			scanOf(a, changed(fstree.File, "b", 1))), content("1"), content("2"))},
		{"stdout:h stdout:___tl ", running(out("h"), skip(3), out("tl"), exit(guestproto.Exit{}), scanned)},
		{"unexpected frame", running(skip(3))},
		{"unexpected frame", running(out("h"), skip(3), out("t"))},
		{"unexpected frame", running(out("h"), skip(3), skip(3))},
		{"unexpected frame", running(out("h"), skip(-1))},
		{"unexpected frame", running(out("h"), skip(maxTotal))},
		{"unexpected frame", running(message(guestproto.TypeStderrSkipped, &guestproto.Skipped{Bytes: 1}))},
		{"unexpected frame", unasked(hello)},
		{"without a network", unasked(frame(1, "\x00\x00\x00\x02"))},
		{"no space", unasked(message(guestproto.TypeFailure, &guestproto.Failure{Message: "no space"}))},
		{"stopped", script{}},
		{"install them together", script{boot: []step{message(guestproto.TypeHello, &guestproto.Hello{Version: -1})}}},
		{"protocol error", script{boot: []step{frame(guestproto.TypeHello, "\x80")}}},
		{"no such program", starting(message(guestproto.TypeFailure, &guestproto.Failure{Message: "no such program"}))},
		{"unexpected frame", starting(exit(guestproto.Exit{}))},
		{"stopped", running()},
		{"unexpected frame", running(hello)},
		{"unexpected frame", running(started)},
		{"malformed", starting(frame(guestproto.TypeStarted, ""))},
		{"impossible exit", running(exit(guestproto.Exit{Code: 256}))},
		{"impossible exit", running(exit(guestproto.Exit{Signal: 65}))},
		{"impossible exit", running(exit(guestproto.Exit{CPU: -1}))},
		{"malformed", ended(frame(guestproto.TypeScanned, ""))},
		{"more than", ended(scanOf(slices.Repeat([]guestproto.Found{a}, 2*guestproto.MaxChanges+guestproto.MaxDerivedChanges+1)...))},
		{"more than", ended((&guestproto.Scan{Matches: slices.Repeat([]fstree.Entry{a.Entry}, guestproto.MaxMatches+1)}).Queue)},
		{"more than", ended(scanOf(slices.Repeat([]guestproto.Found{changed(fstree.File, strings.Repeat(strings.Repeat("n", 255)+"/", 250)+"a", 1)}, 400)...))},
		{"malformed", ended(scanOf(changed(fstree.File, "../a", 1)))},
		{"malformed", ended(scanOf(changed(fstree.File, "/a", 1)))},
		{"malformed", ended(scanOf(changed(fstree.File, "a", -1)))},
		{"malformed", ended(scanOf(changed(fstree.Symlink, "a", 0)))},
		{"reported twice", ended(scanOf(a, a))},
		{"did not end where it should", fetched(ended(scanOf(a)), content("too long"))},
		{"unexpected frame", fetched(ended(scanOf(a)), scanned)},
		{"unexpected EOF", ended(scanOf(a))},
	} {
		if got := converse(t, c.script); !strings.Contains(got, c.want) {
			t.Errorf("script %d: got %q, want %q", i, got, c.want)
		}
	}
}

// FuzzAGuestsFrames takes each piece of an input for a type and a payload. The frames
// of the first input come outside any stream, and those of the second on a process's.
func FuzzAGuestsFrames(f *testing.F) {
	const between = "\xfe\xfe"
	piece := func(t wire.Type, payload []byte) string { return string(append([]byte{byte(t)}, payload...)) + between }
	conn := wire.NewConn(new(bytes.Buffer))
	play(conn, []step{scanOf(changed(fstree.File, "a/b", 1))})
	pieces := []string{piece(guestproto.TypeExit, wire.Encode(&guestproto.Exit{}))}
	for frame, err := conn.Recv(); err == nil; frame, err = conn.Recv() {
		pieces = append(pieces, piece(frame.Type, frame.Payload))
	}
	ending := strings.Join(pieces, "")
	f.Add("", piece(guestproto.TypeStdout, []byte("h"))+piece(guestproto.TypeStdoutSkipped, wire.Encode(&guestproto.Skipped{Bytes: 3}))+piece(guestproto.TypeStdout, []byte("tl"))+ending)
	f.Add(piece(3, []byte{0, 0, 0, 2, 'x'})+piece(1, []byte{0, 0, 0, 2}), ending)
	f.Add(piece(guestproto.TypeFailure, wire.Encode(&guestproto.Failure{Message: "m"})), "")
	after := func(first step, frames string) []step {
		steps := []step{first}
		for piece := range strings.SplitSeq(frames, between) {
			if piece != "" {
				steps = append(steps, frame(wire.Type(piece[0]), piece[1:]))
			}
		}
		return steps
	}
	f.Fuzz(func(t *testing.T, outside, inside string) {
		s := onPipe(script{boot: after(hello, outside), process: after(started, inside)}.guest)
		defer s.Close()
		exit, scan, err := runToScan(t.Context(), s, func(_ rpc.Stream, skipped int64, _ []byte) {
			if skipped < 0 || skipped > maxTotal {
				t.Errorf("%d bytes were skipped", skipped)
			}
		})
		if err == nil && (exit.Code < 0 || exit.Code > 255 || slices.ContainsFunc(scan.Changes, func(f guestproto.Found) bool { return !filepath.IsLocal(f.Path) || f.Size < 0 })) {
			t.Errorf("it was believed: %+v, %+v", exit, scan)
		}
	})
}

func TestAContextInterruptsACallToAGuestThatReadsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := onPipe(func(socket net.Conn) { _ = hello(wire.NewConn(socket)) })
		defer s.Close()
		if err := s.AwaitBoot(t.Context()); err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		copied := background(func() error {
			return s.CopyIn(ctx, &fstree.Plan{Removals: slices.Repeat([]fstree.Entry{{Path: "a"}}, 10_000)}, noContents)
		})
		cancel()
		if err := <-copied; !errors.Is(err, context.Canceled) || s.State() != Lost {
			t.Errorf("got %v, and the state %s", err, s.State())
		}
	})
}

func TestGivingUpOnAProcessHangsUpOnAGuestThatReadsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := onPipe(func(socket net.Conn) {
			_ = hello(wire.NewConn(socket))
			_, _ = socket.Read(make([]byte, 4096)) // the set-up and the start, which share a write
		})
		defer s.Close()
		errBoot := s.AwaitBoot(t.Context())
		errSetUp := s.SetUp(t.Context(), &guestproto.Setup{}, nil)
		p, err := s.Start(&guestproto.Start{})
		if err := errors.Join(errBoot, errSetUp, err); err != nil {
			t.Fatal(err)
		}
		p.Close()
		if s.State() != Lost {
			t.Errorf("the state is %s", s.State())
		}
	})
}
