package browse

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"regexp"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
)

// The bounds of a search.
const (
	defaultMatches = 100
	maxPattern     = 1024 // bytes, also of a glob
	maxGlobs       = 100
	maxShown       = 500     // bytes of a line that are returned
	maxLine        = 1 << 20 // bytes of a line that are searched
	maxSearched    = 512 << 20
	maxSearchTime  = 10 * time.Second
	// shortLine is matched in one go: no pattern takes long over it.
	shortLine = 512
)

// A Match is a line of a file, under the caller's name for that. Text is UTF-8, and only a part of a long line.
type Match struct {
	Path string
	Line int
	Text string
}

// Found is the result of a search. Truncated is set if that stopped at a bound.
type Found struct {
	Matches   []Match
	Truncated bool
}

// Grep returns the lines that match, in the order of List. It follows no symlink
// beneath the place, and passes over binary files and what it cannot read.
func Grep(ctx context.Context, at Place, q Query) (*Found, error) {
	s, err := newSearch(at, q)
	if err != nil {
		return nil, err
	}
	return s.run(ctx, s.walk)
}

// GrepFile is like Grep, for one file that is open.
func GrepFile(ctx context.Context, content io.Reader, shown string, q Query) (*Found, error) {
	s, err := newSearch(Place{}, q)
	if err != nil {
		return nil, err
	}
	return s.run(ctx, func(ctx context.Context) error { return s.content(ctx, content, shown) })
}

func newSearch(at Place, q Query) (s *search, err error) {
	s = &search{at: at, inDerived: at.InDerived, budget: maxSearched, timeout: maxSearchTime, limit: cmp.Or(q.Limit, defaultMatches)}
	if err := checkLimit(q.Limit); err != nil {
		return nil, err
	}
	if s.pattern, err = compile(q); err != nil {
		return nil, err
	}
	s.include, err = globs(q.Include)
	return s, err
}

// run calls look within the search's time, and returns what that has found.
func (s *search) run(ctx context.Context, look func(context.Context) error) (*Found, error) {
	s.lines = bufio.NewReaderSize(nil, maxLine)
	bounded, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	switch err := look(bounded); {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case errors.Is(err, fs.SkipAll), errors.Is(err, context.DeadlineExceeded):
		s.result.Truncated = true
	case err != nil:
		return nil, err
	}
	return &s.result, nil
}

// walk starts at the root, to learn whether the path leads into a cache.
func (s *search) walk(ctx context.Context) error {
	visit := func(n *fstree.Node) (fstree.Verdict, error) { return s.visit(ctx, n) }
	_, err := s.at.Root.Walk(fstree.Visitor{Visit: visit, Unreadable: s.unreadable})
	return err
}

type search struct {
	at        Place
	pattern   *regexp.Regexp
	include   fstree.Globs
	limit     int
	budget    int64 // bytes that may still be read
	timeout   time.Duration
	pathText  int  // the bytes of the matches' paths
	inDerived bool // at is in version control data or a cache
	lines     *bufio.Reader
	result    Found
}

// onTheWay reports whether a path is the one to search, or a directory above it.
func (s *search) onTheWay(actual string) bool {
	return actual == "" || actual == s.at.Path || fstree.Beneath(s.at.Path, actual)
}

func (s *search) visit(ctx context.Context, n *fstree.Node) (fstree.Verdict, error) {
	switch {
	case ctx.Err() != nil:
		return fstree.Skip, ctx.Err()
	case s.onTheWay(n.Path):
		s.inDerived = s.inDerived || n.Derived()
	case s.at.Path != "" && !fstree.Beneath(n.Path, s.at.Path), s.at.hides(n.Name()), !s.inDerived && n.Derived():
		return fstree.Skip, nil
	}
	if n.Kind != fstree.File || len(n.Path) < len(s.at.Path) { // a directory above it may have become a file
		return fstree.Pass, nil
	}
	if shown := s.at.show(n.Path); len(s.include) == 0 || s.include.Match(shown) || s.include.Match(n.Path) {
		err := s.file(ctx, n.Path, shown)
		if _, refused := errors.AsType[*fs.PathError](err); refused && n.Size == 0 && !s.onTheWay(n.Path) {
			return fstree.Skip, nil // The files of /proc refuse a reader in many ways.
		}
		if err != nil {
			return fstree.Skip, s.unreadable(n.Path, err)
		}
	}
	return fstree.Skip, nil
}

func (s *search) unreadable(actual string, cause error) error {
	if OutOfReach(cause) && !s.onTheWay(actual) {
		return nil
	}
	return cause
}

func (s *search) file(ctx context.Context, actual, shown string) error {
	// Root.Open would trust a file's size, which in /proc is zero.
	fd, err := s.at.Root.OpenAt(actual, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return err
	}
	content := os.NewFile(uintptr(fd), actual)
	defer content.Close()
	if info, err := content.Stat(); err != nil || !info.Mode().IsRegular() { // A pipe may have taken its place.
		return err
	}
	if deadline, ok := ctx.Deadline(); ok {
		_ = content.SetDeadline(deadline) // Only a file that can keep a reader waiting takes one.
	}
	return s.content(ctx, content, shown)
}

func (s *search) content(ctx context.Context, content io.Reader, shown string) error {
	head := make([]byte, sniffBytes)
	n, err := io.ReadFull(content, head)
	if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
		return err
	}
	if bytes.IndexByte(head[:n], 0) >= 0 {
		return nil
	}
	s.lines.Reset(io.MultiReader(bytes.NewReader(bytes.TrimPrefix(head[:n], []byte("\uFEFF"))), content))
	for number, fresh := 1, true; ; {
		line, more, err := s.lines.ReadLine()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		s.budget -= int64(len(line)) + 1
		if s.budget < 0 {
			return fs.SkipAll
		}
		if fresh {
			err = s.line(ctx, line, Match{Path: shown, Line: number})
		}
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
		fresh = !more
		if fresh {
			number++
		} else {
			s.result.Truncated = true
		}
	}
}

func (s *search) line(ctx context.Context, line []byte, match Match) error {
	var found []int
	if _, literal := s.pattern.LiteralPrefix(); literal || len(line) <= shortLine {
		found = s.pattern.FindIndex(line)
	} else {
		found = s.pattern.FindReaderIndex(interruptible{bytes.NewReader(line), ctx.Err})
	}
	if found == nil || ctx.Err() != nil { // an interruption looks like the line's end
		return ctx.Err()
	}
	if len(s.result.Matches) == s.limit || s.pathText > MaxPathText {
		return fs.SkipAll
	}
	s.pathText += len(match.Path)
	match.Text = excerpt(line, found[0])
	s.result.Matches = append(s.result.Matches, match)
	return nil
}

// interruptible ends a line early, which is the only way to stop a match.
type interruptible struct {
	line        *bytes.Reader
	interrupted func() error
}

func (i interruptible) ReadRune() (r rune, size int, err error) {
	if err := i.interrupted(); err != nil {
		return 0, 0, err
	}
	return i.line.ReadRune()
}

// excerpt returns a line or, of a long one, the part around a position.
func excerpt(line []byte, at int) string {
	start := characterStart(line, max(min(at-maxShown/5, len(line)-maxShown), 0))
	end := len(line)
	if end-start > maxShown+margin {
		end = characterStart(line, start+maxShown)
	}
	text := strings.ToValidUTF8(string(line[start:end]), "\uFFFD")
	if start > 0 {
		text = "…" + text
	}
	if end < len(line) {
		text += "…"
	}
	return text
}
