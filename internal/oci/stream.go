package oci

import (
	"archive/tar"
	"bufio"
	"bytes"
	"compress/bzip2"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/rootfs"
)

const (
	tarBlock    = 512
	bufferBytes = 256 << 10
	// reportBytes is how much is read between two reports of progress.
	reportBytes = 1 << 20
	// maxZstdWindow bounds the memory that a stream can ask for.
	maxZstdWindow = 512 << 20
)

var errNoArchive = errors.New("it is not a tar archive, plain or compressed with gzip, zstd, xz or bzip2")

// isTar reports whether a block is a tar's header or its end.
func isTar(block []byte) bool {
	_, err := tar.NewReader(bytes.NewReader(block)).Next()
	return len(block) == tarBlock && !errors.Is(err, tar.ErrHeader)
}

// canBeginLayer reports whether start can be the start of a layer. Some builders write an empty layer as no bytes at all.
func canBeginLayer(start []byte) bool { return len(start) == 0 || isTar(start) }

// A stream is the uncompressed content of a tar, for the length of one step.
type stream struct {
	source  *meter
	content *bufio.Reader
	close   func()
}

// newStream decompresses r. It tells the compression by its magic number, as media types and file names can lie.
func newStream(ctx context.Context, r io.Reader, step Progress, progress func(Progress)) (*stream, error) {
	progress(step)
	s := &stream{source: &meter{r: fstree.Cancellable(ctx, r), at: step, report: progress}, close: func() {}}
	raw := bufio.NewReaderSize(s.source, bufferBytes)
	start, err := raw.Peek(tarBlock)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, s.blame(err)
	}
	var plain io.Reader
	switch magic := func(m string) bool { return bytes.HasPrefix(start, []byte(m)) }; {
	case canBeginLayer(start): // first, since a member's name can begin like a magic
		s.content = raw
		return s, nil
	case magic("\x1f\x8b"):
		plain, err = gzip.NewReader(raw)
	case magic("\x28\xb5\x2f\xfd"), magic("\x50\x2a\x4d\x18"): // a frame, or pzstd's skippable one
		var d *zstd.Decoder
		if d, err = zstd.NewReader(raw, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow)); err == nil {
			plain, s.close = d, d.Close
		}
	case magic("\xfd7zXZ\x00"):
		plain, err = xz.NewReader(raw)
	case magic("BZh"):
		plain, err = bzip2.NewReader(raw), nil
	default:
		return nil, errNoArchive
	}
	if err != nil {
		return nil, s.blame(err)
	}
	s.content = bufio.NewReaderSize(fstree.Cancellable(ctx, plain), bufferBytes) // a few compressed bytes can last for long
	switch start, err = s.content.Peek(tarBlock); {
	case err != nil && !errors.Is(err, io.EOF):
		err = s.blame(err)
	case !canBeginLayer(start):
		err = errNoArchive
	default:
		return s, nil
	}
	s.close()
	return nil, err
}

// Decompress returns the plain content of a tar. If r holds no tar, compressed or not, isArchive is false.
func Decompress(ctx context.Context, r io.Reader) (_ io.ReadCloser, isArchive bool) {
	s, err := newStream(ctx, r, Progress{}, func(Progress) {})
	if err != nil {
		return nil, false
	}
	if start, _ := s.content.Peek(tarBlock); len(start) == 0 || start[0] == 0 { // A file of zeros would pass for a tar's end.
		s.close()
		return nil, false
	}
	return s, true
}

func (s *stream) Close() error {
	s.close()
	return nil
}

func (s *stream) Read(p []byte) (int, error) {
	n, err := s.content.Read(p)
	if err == nil || errors.Is(err, io.EOF) {
		return n, err
	}
	return n, s.blame(err)
}

// blame explains an error of the decompressor. It tells a source that failed from one that delivered nonsense.
func (s *stream) blame(err error) error {
	switch {
	case s.source.failure != nil:
		return rootfs.Explain(s.source.failure)
	case errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, io.EOF):
		return rootfs.ErrTruncated
	}
	return fmt.Errorf("%w: %w", rootfs.ErrCorrupt, err)
}

// A meter reports how much has been read.
type meter struct {
	r        io.Reader
	at       Progress
	reported int64
	report   func(Progress)
	failure  error
}

func (m *meter) Read(p []byte) (int, error) {
	if m.failure != nil {
		return 0, m.failure
	}
	n, err := m.r.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		m.failure = err
	}
	m.at.Done += int64(n)
	if m.at.Total > 0 {
		m.at.Total = max(m.at.Total, m.at.Done) // a manifest can understate it
	}
	if news := m.at.Done - m.reported; news >= reportBytes || news > 0 && (err != nil || m.at.Done == m.at.Total) {
		m.reported = m.at.Done
		m.report(m.at)
	}
	return n, err
}
