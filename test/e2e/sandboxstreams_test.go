//nolint:thelper // the cases are the tests themselves
package e2e

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/agent-runner/agent-runner/rpc"
)

// noise returns bytes that are the same each time.
func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // It cannot fail.
	return data
}

// A writerFunc is a function as an io.Writer.
type writerFunc func([]byte) (int, error)

func (w writerFunc) Write(p []byte) (int, error) { return w(p) }

func transfersAreWhole(t *testing.T, c *rpc.Client, backend rpc.Backend) {
	b := newBox(t, c, backend, rpc.SandboxSettings{})
	data, file := noise(12<<20+1), rpc.SandboxUploadParams{ID: b.id, Path: "d/big"}
	sent, err := b.Upload(t.Context(), file, bytes.NewReader(data))
	check(t, err)
	broken := errors.New("the source broke")
	_, err = b.Upload(t.Context(), file, io.MultiReader(bytes.NewReader(data[:1<<20]), iotest.ErrReader(broken)))
	equal(t, "an upload that is cut off", errors.Is(err, broken), true)
	eventually(t, "its draft has gone", func() bool { return b.list(rpc.SandboxFilesParams{Path: "d"}) == "d/big" })

	b.sh("echo half >d/.agent-runner-draft-of-another-upload")
	var archive, back bytes.Buffer
	_, err = b.Download(t.Context(), rpc.SandboxDownloadParams{ID: b.id, Path: "d", Tar: true}, &archive)
	check(t, err)
	unpack := func(dir string, archive io.Reader) error {
		_, err := b.Upload(t.Context(), rpc.SandboxUploadParams{ID: b.id, Path: dir, Tar: true}, archive)
		return err
	}
	equal(t, "half an archive", refusal(unpack("half", bytes.NewReader(archive.Bytes()[:1<<20]))), "request.invalid half/d/big")
	equal(t, "what it leaves", b.list(rpc.SandboxFilesParams{Path: "half", Recursive: true}), "half/d")
	log, err := b.ListAudit(t.Context(), rpc.AuditParams{Sandbox: b.id, Contains: "half/d/big"})
	check(t, err)
	equal(t, "its audit entries", len(log.Entries), 1)
	endless := io.MultiReader(archiveOf(t, tar.Header{Name: "../out", Typeflag: tar.TypeReg}), rand.NewChaCha8([32]byte{}))
	equal(t, "an upload that is refused while it is being sent", refusal(unpack("bad", endless)), "request.invalid bad")
	check(t, unpack("copy", &archive))
	received, err := b.Download(t.Context(), rpc.SandboxDownloadParams{ID: b.id, Path: "copy/d/big"}, &back)
	check(t, err)
	equal(t, "what comes back", fmt.Sprint(bytes.Equal(back.Bytes(), data), sent.Bytes, received.Bytes), fmt.Sprint(true, len(data), len(data)))

	shrunk := false
	_, err = b.Download(t.Context(), rpc.SandboxDownloadParams{ID: b.id, Path: "d/big"}, writerFunc(func(p []byte) (int, error) {
		if !shrunk {
			shrunk = b.sh(">d/big") == ""
		}
		return len(p), nil
	}))
	equal(t, "a file that shrinks on its way", refusal(err), "request.conflict d/big")
}

// A watch is a sandbox.watch that has said that it is watching.
type watch struct {
	t      *testing.T
	events chan string
	err    error // set once events is closed
}

func (b box) watch(path string, recursive bool) *watch {
	w := &watch{t: b.t, events: make(chan string)}
	go func() {
		defer close(w.events)
		w.err = b.WatchSandboxFiles(b.t.Context(), rpc.SandboxWatchParams{ID: b.id, Path: path, Recursive: recursive}, func(e rpc.FileEvent) error {
			select {
			case w.events <- fmt.Sprint(e.Kind, " ", e.Path, map[bool]string{true: " by a move"}[e.Moved]):
			case <-b.t.Context().Done():
			}
			return nil
		})
	}()
	equal(b.t, "the first event", <-w.events, "watching "+path)
	return w
}

// until returns the events before one.
func (w *watch) until(last string) string {
	w.t.Helper()
	var before []string
	for event := range w.events {
		if event == last {
			return strings.Join(before, ", ")
		}
		before = append(before, event)
	}
	w.t.Fatalf("the watch has ended with %v, after %.500q and before %q", w.err, strings.Join(before, ", "), last)
	return ""
}

// end returns the result of the call.
func (w *watch) end() error {
	for range w.events { //nolint:revive // only the end matters
	}
	return w.err
}

func directoryIsWatched(t *testing.T, c *rpc.Client, backend rpc.Backend) {
	b := newBox(t, c, backend, rpc.SandboxSettings{})
	b.sh("mkdir -p d/old")
	flat, deep := b.watch("d", false), b.watch("d", true)
	b.sh(">d/old/f")
	equal(t, "before a new file", deep.until("created d/old/f"), "")
	b.sh("chmod 600 d/old/f")
	equal(t, "after it, as it is empty", deep.until("attributes d/old/f"), "")
	b.sh("echo >>d/old/f; ln d/old/f d/link; mv d/old d/moved")
	equal(t, "without recursive", flat.until("created d/moved by a move"), "created d/link, modified d/link, removed d/old by a move")
	equal(t, "with it", deep.until("modified d/old/f")+deep.until("modified d/moved/f"),
		"created d/link, modified d/link, removed d/old by a move, created d/moved by a move, created d/moved/f")
	b.sh("rm d/link")
	equal(t, "a removal", deep.until("removed d/link"), "")
	b.write("d/moved/f", "replaced")
	equal(t, "a write", deep.until("modified d/moved/f"), "")
	b.sh("mkdir -p d/a/b/c; echo >d/a/b/c/f")
	deep.until("created d/a/b/c/f")
	b.sh("(cd d; sleep 9400 &); mv d/a away; echo >away/b/unseen; rm -r d") // The kernel keeps a directory that a process is in.
	equal(t, "whether a directory that has left is still watched", strings.Contains(deep.until("removed d"), "unseen"), false)
	check(t, errors.Join(deep.end(), flat.end()))
	err := b.WatchSandboxFiles(t.Context(), rpc.SandboxWatchParams{ID: b.id, Path: "away/b/unseen"}, nil)
	equal(t, "a file", refusal(err), "request.invalid ENOTDIR away/b/unseen")
}

func fileCallsAndStops(t *testing.T, c *rpc.Client, backend rpc.Backend) {
	b := newBox(t, c, backend, rpc.SandboxSettings{})
	b.write("f", "kept")
	w := b.watch(".", false)
	b.stop()
	equal(t, "a call under a stop", refusal(w.end()), "run.cancelled")
	equal(t, "a call that fails", b.read("none"), "not_found ENOENT none")
	part, err := b.ReadSandboxFile(t.Context(), rpc.SandboxReadParams{ID: b.id, Path: "f"})
	check(t, err)
	equal(t, "the file", *part.Content, "kept")
	contains(t, "the notice", part.Notice, "processes were lost")
}

func fileCallIsKilled(t *testing.T, c *rpc.Client, backend rpc.Backend) {
	b := newBox(t, c, backend, rpc.SandboxSettings{})
	w := b.watch(".", false)
	b.sh("kill -KILL -1")
	equal(t, "the code", refusal(w.end()), "run.interrupted")
	contains(t, "the message", fmt.Sprint(w.err), "was killed by SIGKILL")
	equal(t, "afterwards", b.write("f", "x"), "file 0644 1")
}
