// Package output stores a job's output within its cap: the head and the tail,
// around a marker. It keeps none of it in memory.
package output

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"unicode/utf8"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/internal/escape"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// A Capture receives one stream. Up to the cap, bytes go straight into the file,
// so that they survive a crash. Later ones go round a ring in a second file,
// from which Finish takes the tail.
type Capture struct {
	path string
	cap  int64

	mu         sync.Mutex
	file, ring *os.File // file is nil once finished
	total      int64
	// progress, unless empty, is the path of the ring, which then outlasts this process. See Resume.
	progress string
}

// ErrFinished is the error of reading a Capture after Finish. The Stored then has the bytes.
var ErrFinished = errors.New("the capture is finished")

// Create starts a stream's file. progress is empty, or the path of another that lets Resume go on with it.
func Create(path, progress string, capBytes int64) (*Capture, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	return &Capture{path: path, cap: capBytes, file: file, progress: progress}, nil
}

// TailSize is the longest tail that is kept under a cap.
func TailSize(capBytes int64) int64 { return capBytes/2 + 1 }

func (c *Capture) ringSize() int64 { return TailSize(c.cap) }

// WriteAfter counts bytes that were left out, and then writes p. If any were left out, the cap must
// have been reached, and p be at least TailSize long.
func (c *Capture) WriteAfter(skipped int64, p []byte) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.total += skipped
	head := p[:min(int64(len(p)), max(c.cap-c.total, 0))]
	if len(head) > 0 {
		n, err := c.file.Write(head)
		c.total += int64(n)
		if err != nil {
			return err
		}
	}
	return c.overflow(p[len(head):])
}

func (c *Capture) overflow(p []byte) error {
	if len(p) > 0 {
		if err := c.openRing(); err != nil {
			return err
		}
	}
	size := c.ringSize()
	overwritten := max(int64(len(p))-size, 0)
	c.total += overwritten
	for p = p[overwritten:]; len(p) > 0; {
		at := (c.total - c.cap) % size
		n, err := c.ring.WriteAt(p[:min(int64(len(p)), size-at)], markSize+at)
		c.total, p = c.total+int64(n), p[n:]
		if err != nil {
			return err
		}
	}
	return nil
}

// Total returns how many bytes were written.
func (c *Capture) Total() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.total
}

// Next reads the first bytes that are still held at or after offset, and returns
// their own offset. n is 0 if there are none yet.
func (c *Capture) Next(p []byte, offset int64) (at int64, n int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.file == nil {
		return offset, 0, ErrFinished
	}
	if offset >= c.cap {
		offset = max(offset, c.total-c.ringSize())
	}
	n, err = c.readSome(p, offset)
	return offset, n, err
}

// readSome reads from the file or from the ring, as far as one goes.
func (c *Capture) readSome(p []byte, offset int64) (int, error) {
	from, at, left := c.file, offset, min(c.total, c.cap)-offset
	if offset >= c.cap {
		at = (offset - c.cap) % c.ringSize()
		from, at, left = c.ring, markSize+at, min(c.total-offset, c.ringSize()-at)
	}
	if left <= 0 {
		return 0, nil
	}
	return from.ReadAt(p[:min(int64(len(p)), left)], at)
}

// held is the stream as an io.ReaderAt, good for its head and its tail.
type held struct{ *Capture }

func (h held) ReadAt(p []byte, offset int64) (read int, err error) {
	for read < len(p) {
		n, err := h.readSome(p[read:], offset+int64(read))
		read += n
		if err != nil {
			return read, err
		}
		if n == 0 {
			return read, io.EOF
		}
	}
	return read, nil
}

// Finish brings the file into its final form, and closes it.
func (c *Capture) Finish() (Stored, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.close()
	stored := Stored{Path: c.path, Total: c.total}
	var err error
	if c.total <= c.cap {
		stored.SHA256, _, err = fstree.CopyHashed(io.Discard, io.NewSectionReader(c.file, 0, c.total))
		return stored, err
	}
	cut, err := planCut(held{c}, c.total, c.total, c.cap, c.total, c.total)
	if err != nil {
		return stored, err
	}
	if c.progress != "" {
		_ = os.Link(c.path, headOf(c.progress)) // It is needed only if this process dies before the result is stored.
	}
	stored.Gap = rpc.Gap{Offset: cut.head, Bytes: c.total - cut.head - cut.tail}
	err = atomicfs.Stream(filepath.Dir(c.path), func(w io.Writer) (_ string, err error) {
		stored.SHA256, _, err = fstree.CopyHashed(w, cut.reader(held{c}, c.total))
		return c.path, err
	})
	return stored, err
}

func (c cut) reader(source io.ReaderAt, size int64) io.Reader {
	return io.MultiReader(io.NewSectionReader(source, 0, c.head), strings.NewReader(c.marker), io.NewSectionReader(source, size-c.tail, c.tail))
}

// A Stored is the file of a stream that is no longer being captured.
type Stored struct {
	Path   string
	Total  int64
	Gap    rpc.Gap // what the marker stands for
	SHA256 fstree.Hash
	// TailLost is set if the stream may have gone on past Total.
	TailLost bool
}

// Found describes a file that no Capture of ours finished, as it is now. It
// creates the file if there is none.
func Found(path string) (Stored, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return Stored{}, err
	}
	defer f.Close()
	hash, size, err := fstree.CopyHashed(io.Discard, f)
	return Stored{Path: path, Total: size, SHA256: hash}, err
}

// Next is like Capture.Next.
func (s Stored) Next(p []byte, offset int64) (at int64, n int, err error) {
	if s.Gap.Bytes > 0 && offset >= s.Gap.Offset {
		offset = max(offset, s.Gap.Offset+s.Gap.Bytes)
	}
	if offset >= s.Total {
		return offset, 0, nil
	}
	f, size, err := s.open()
	if err != nil {
		return offset, 0, err
	}
	defer f.Close()
	position, left := offset, s.Total-offset
	if offset < s.Gap.Offset {
		left = s.Gap.Offset - offset
	} else if s.Gap.Bytes > 0 {
		position = size - left
	}
	n, err = f.ReadAt(p[:min(int64(len(p)), left)], position)
	return offset, n, err
}

func (s Stored) open() (*os.File, int64, error) {
	f, err := os.Open(s.Path)
	if err != nil {
		return nil, 0, err
	}
	info, err := f.Stat()
	if err != nil {
		return nil, 0, errors.Join(err, f.Close())
	}
	if s.Gap.Bytes == 0 {
		return f, min(info.Size(), s.Total), nil // The file may still be growing.
	}
	return f, info.Size(), nil
}

// Summary returns the stream for a result, without its text.
func (s Stored) Summary() rpc.Output {
	return rpc.Output{Truncated: s.Gap.Bytes > 0 || s.TailLost, SHA256: s.SHA256.String(), TotalBytes: s.Total, Gap: s.Gap}
}

// Text returns as much of the stream as takes budget bytes inside a JSON
// string, how many it takes, and whether that is less than the file has.
func (s Stored) Text(budget int64) (text string, used int64, shortened bool, err error) {
	if s.Total == 0 {
		return "", 0, false, nil
	}
	f, size, err := s.open()
	if err != nil {
		return "", 0, false, err
	}
	defer f.Close()
	for limit := min(size, max(budget, 0)); ; {
		raw, err := s.read(f, size, limit)
		if err != nil {
			return "", 0, false, err
		}
		text = strings.ToValidUTF8(raw, "\uFFFD")
		encoded, err := codec.Marshal(text)
		used = int64(len(encoded) - len(`""`))
		switch {
		case err != nil || limit == 0:
			return text, used, limit < size, err
		case used > budget:
			limit = min(limit-1, int64(float64(limit)*float64(budget)/float64(used)*0.99))
		case s.Gap.Bytes > 0 && int64(len(text)) > size: // Replacement characters have taken the text past the cap.
			limit = min(limit-1, int64(float64(limit)*float64(size)/float64(len(text))*0.99))
		default:
			return text, used, limit < size, nil
		}
	}
}

func (s Stored) read(f *os.File, size, limit int64) (string, error) {
	c := cut{head: size}
	if limit < size {
		maxHead, maxTail := size, size
		if s.Gap.Bytes > 0 {
			maxHead, maxTail = s.Gap.Offset, s.Total-s.Gap.Offset-s.Gap.Bytes
		}
		var err error
		if c, err = planCut(f, size, s.Total, limit, maxHead, maxTail); err != nil {
			return "", err
		}
	}
	var text strings.Builder
	text.Grow(int(limit))
	_, err := io.Copy(&text, c.reader(f, size))
	return text.String(), err
}

// Kept returns how many of the stream's bytes the file has.
func (s Stored) Kept() int64 { return s.Total - s.Gap.Bytes }

// A cut keeps the first head and the last tail bytes of a stream.
type cut struct {
	head, tail int64
	marker     string
}

func marker(omitted int64) string { return fmt.Sprintf("\n[... %d bytes omitted ...]\n", omitted) }

// planCut fits a stream of total bytes into limit, between characters. source,
// of the given size, starts with maxHead of its bytes and ends with maxTail.
// Where not even the marker fits, only a head is kept.
func planCut(source io.ReaderAt, size, total, limit, maxHead, maxTail int64) (c cut, err error) {
	room := limit - int64(len(marker(total)))
	if room < 0 {
		c.head, err = endOfHead(source, min(limit, maxHead))
		return c, err
	}
	if c.head, err = endOfHead(source, min(room-room/2, maxHead)); err != nil {
		return c, err
	}
	c.tail = min(room/2, maxTail)
	var start [utf8.UTFMax - 1]byte
	n, err := source.ReadAt(start[:min(int64(len(start)), c.tail)], size-c.tail)
	if err != nil && !errors.Is(err, io.EOF) {
		return c, err
	}
	for i := 0; i < n && !utf8.RuneStart(start[i]); i++ {
		c.tail--
	}
	c.marker = marker(total - c.head - c.tail)
	return c, nil
}

// endOfHead moves end back over the start of a character that it would split.
func endOfHead(source io.ReaderAt, end int64) (int64, error) {
	last := make([]byte, min(utf8.UTFMax-1, end))
	if _, err := source.ReadAt(last, end-int64(len(last))); err != nil && !errors.Is(err, io.EOF) {
		return 0, err
	}
	return end - int64(len(last)-escape.WholeLen(last)), nil
}
