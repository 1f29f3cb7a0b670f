package browse

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"os"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

const (
	// MaxRead is the longest part of a file that Read returns.
	MaxRead = 1 << 20
	// maxGenerated bounds a file that has to be read to learn its size.
	maxGenerated = 16 << 20
	// sniffBytes of a file's start decide whether it is text.
	sniffBytes = 8 << 10
	// margin is how far a character can reach past a position in it.
	margin = utf8.UTFMax - 1
)

// A Range asks for a part of a file. A Length of zero means MaxRead.
type Range struct{ Offset, Length int64 }

// Check returns a *FieldError for a Range that Read would refuse.
func (r Range) Check() error {
	switch {
	case r.Offset < 0:
		return invalid("offset", "count from the file's start", "must not be negative")
	case r.Length < 0 || r.Length > MaxRead:
		return invalid("length", "read on from next_offset for more", "must be from 1 to %d, not %d", MaxRead, r.Length)
	}
	return nil
}

// A Part holds the bytes that come before End, in a file of Size bytes.
type Part struct {
	Data      []byte
	End, Size int64
}

// Content returns the content of a regular file, with its true size. The files of /proc and /sys
// take no blocks and state a size of nothing or of a page, so such a file is read at once.
func Content(file *os.File) (*io.SectionReader, error) {
	var st unix.Stat_t
	if err := sys.Control(file, func(fd int) error { return sys.Fstat(fd, &st) }); err != nil {
		return nil, err
	}
	if st.Blocks > 0 || st.Size > int64(os.Getpagesize()) {
		return io.NewSectionReader(file, 0, st.Size), nil
	}
	data, err := io.ReadAll(io.LimitReader(file, maxGenerated))
	if err == nil && len(data) == maxGenerated {
		err = unix.EFBIG
	}
	return io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data))), err
}

// Read returns a part of a regular file. In a text file both of its ends move back to the
// start of a character, but it is never empty before the end.
func Read(opened *os.File, r Range) (*Part, error) {
	if err := r.Check(); err != nil {
		return nil, err
	}
	file, err := Content(opened)
	if err != nil {
		return nil, err
	}
	size, length := file.Size(), int(cmp.Or(r.Length, MaxRead))
	offset := min(r.Offset, size)
	base := max(offset-margin, 0)
	wanted := min(int64(length+2*margin), size-base)
	window, err := readAt(file, base, wanted)
	if err != nil {
		return nil, err
	}
	if int64(len(window)) < wanted { // The file has just shrunk.
		size = base + int64(len(window))
	}
	head, err := readAt(file, 0, min(sniffBytes+margin, size))
	if err != nil {
		return nil, err
	}
	start := min(int(offset-base), len(window))
	end := min(start+length, len(window))
	// The file decides this and not the part, so that one part starts where the last one ended.
	if IsText(head[:characterStart(head, min(sniffBytes, len(head)))]) {
		start = characterStart(window, start)
		_, first := utf8.DecodeRune(window[start:])
		end = max(characterStart(window, min(start+length, len(window))), start+first)
	}
	return &Part{Data: window[start:end], End: base + int64(end), Size: size}, nil
}

func readAt(file io.ReaderAt, offset, length int64) ([]byte, error) {
	data := make([]byte, length)
	n, err := file.ReadAt(data, offset)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return data[:n], err
}

// IsText reports whether data is UTF-8 without a NUL.
func IsText(data []byte) bool { return bytes.IndexByte(data, 0) < 0 && utf8.Valid(data) }

// characterStart returns i or, if that is inside a character of text, where the character starts.
func characterStart(text []byte, i int) int {
	for start := i - 1; start >= max(i-margin, 0); start-- {
		if _, size := utf8.DecodeRune(text[start:]); start+size > i {
			return start
		}
	}
	return i
}
