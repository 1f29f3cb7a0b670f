// Package fetch reads an image in a process of its own, which speaks to the registry, parses what that says, and
// decompresses the layers. That process is never root, and can open no file and start no program once it has begun.
//
//	parent                          fetcher
//	a request with the source   ->  opens its files, and gives up its rights
//	                            <-  the image's description
//	a layer's number            ->
//	                            <-  the layer, as a plain tar
//
// Each answer is any number of frames of progress and of data, and then its end.
package fetch

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"

	"github.com/agent-runner/agent-runner/internal/oci"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// name is the argv[0] under which this program runs as a fetcher.
const name = "agent-runner-fetch"

const (
	typeRequest wire.Type = wire.FirstFree + iota
	typeLayer
	typeDecompress // in place of a request
	typeProgress
	typeData
	typeEnd     // empty, or why the answer has failed
	typeRefused // in place of the end, with what the registry has said
)

// A RefusedError is a registry's own word that it will not give an image.
type RefusedError string

func (e RefusedError) Error() string { return string(e) }

type request struct {
	oci.Source
	SpoolDir string
}

// A Fetcher is the parent's end. One goroutine at a time may use it.
type Fetcher struct {
	oci.Description
	conn     *wire.Conn
	progress func(oci.Progress)
	// Close ends the process.
	Close func()
}

// Start returns a Fetcher that has read the description of a source's image, and is ended with ctx. It may need room in spoolDir.
func Start(ctx context.Context, source oci.Source, spoolDir string, progress func(oci.Progress)) (*Fetcher, error) {
	var stdin io.Reader
	if source.Path != "" { // The path may be /dev/stdin.
		stdin = os.Stdin
	}
	f, err := launch(ctx, stdin, progress)
	if err != nil {
		return nil, err
	}
	const most = 8 << 20
	var text bytes.Buffer
	if err = ask(f, typeRequest, request{source, spoolDir}, &text, most); err == nil {
		err = json.Unmarshal(text.Bytes(), &f.Description)
	}
	if err != nil {
		f.Close()
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	return f, nil
}

func launch(ctx context.Context, stdin io.Reader, progress func(oci.Progress)) (*Fetcher, error) {
	ours, theirs, err := wire.Pair()
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, "/proc/self/exe")
	cmd.Args, cmd.Stdin, cmd.ExtraFiles, cmd.SysProcAttr = []string{name}, stdin, []*os.File{theirs}, &syscall.SysProcAttr{Setsid: true}
	if err := errors.Join(cmd.Start(), theirs.Close()); err != nil {
		ours.Close()
		return nil, fmt.Errorf("start a fetcher: %w", err)
	}
	return &Fetcher{conn: wire.NewConn(ours), progress: progress, Close: func() {
		ours.Close()
		_ = errors.Join(cmd.Process.Kill(), cmd.Wait()) // It has said all that matters.
	}}, nil
}

// Decompress has a fetcher write a tar, which may be compressed, as a plain one. For any other content it writes nothing.
func Decompress(ctx context.Context, content io.Reader, w io.Writer) error {
	f, err := launch(ctx, content, func(oci.Progress) {})
	if err != nil {
		return err
	}
	defer f.Close()
	return ask(f, typeDecompress, struct{}{}, w, 1<<62)
}

// WriteLayer writes one of the layers as a plain tar. After an error the Fetcher can only be closed.
func (f *Fetcher) WriteLayer(i int, w io.Writer) error { return ask(f, typeLayer, i, w, 1<<62) }

func ask[T any](f *Fetcher, t wire.Type, question T, answer io.Writer, room int64) error {
	_ = wire.SendJSON(f.conn, t, question) // If the fetcher is gone, the next read says so.
	for {
		frame, err := f.conn.Recv()
		room -= int64(len(frame.Payload))
		switch {
		case err != nil:
			return fmt.Errorf("the fetcher has stopped: %w", err)
		case frame.Type == typeData && room >= 0:
			_, err = answer.Write(frame.Payload)
		case frame.Type == typeProgress:
			var p oci.Progress
			if p, err = wire.Decode[oci.Progress](frame); err == nil {
				p.Step = oci.OneLine(p.Step)
				f.progress(p)
			}
		case frame.Type == typeRefused:
			return RefusedError(oci.OneLine(string(frame.Payload)))
		case frame.Type != typeEnd:
			return frame.Unexpected()
		case len(frame.Payload) > 0:
			return errors.New(oci.OneLine(string(frame.Payload)))
		default:
			return nil
		}
		if err != nil {
			return err
		}
	}
}
