package output

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// drain follows next to the end, checks each piece against the stream, and counts the bytes.
func drain(t *testing.T, stream []byte, next func([]byte, int64) (int64, int, error)) (count int64) {
	t.Helper()
	p := make([]byte, 37)
	for offset := int64(0); ; {
		at, n, err := next(p, offset)
		if err != nil || at < offset || !bytes.Equal(p[:n], stream[at:at+int64(n)]) {
			t.Fatalf("Next(%d) = %q at %d, %v", offset, p[:n], at, err)
		}
		if n == 0 {
			if at != int64(len(stream)) {
				t.Fatalf("Next ended at %d of %d", at, len(stream))
			}
			return count
		}
		offset, count = at+int64(n), count+int64(n)
	}
}

func checkStream(t *testing.T, stream []byte, limit, piece, budget int64) {
	t.Helper()
	dir, total := t.TempDir(), int64(len(stream))
	c := must(Create(filepath.Join(dir, "stdout.txt"), "", limit))
	for at := int64(0); at < total; at += piece {
		end := min(at+piece, total)
		if err := c.WriteAfter(0, stream[at:end]); err != nil {
			t.Fatal(err)
		}
		if live := drain(t, stream[:end], c.Next); live < min(end, limit) || c.Total() != end {
			t.Fatalf("%d of %d bytes are readable under a cap of %d", live, end, limit)
		}
	}
	s := must(c.Finish())
	if _, _, err := c.Next(nil, 0); !errors.Is(err, ErrFinished) {
		t.Errorf("Next after Finish: %v", err)
	}
	file, want := must(os.ReadFile(s.Path)), stream
	if total > limit {
		head, tail := stream[:s.Gap.Offset], stream[s.Gap.Offset+s.Gap.Bytes:]
		want = fmt.Appendf(nil, "%s\n[... %d bytes omitted ...]\n%s", head, s.Gap.Bytes, tail)
		if limit < int64(len(marker(total))) {
			want = head
		}
	}
	switch size := int64(len(file)); {
	case !bytes.Equal(file, want), size > limit, size < min(total, limit-10):
		t.Fatalf("under a cap of %d the file is %q, want %q", limit, file, want)
	case utf8.Valid(stream) && !utf8.Valid(file):
		t.Fatalf("a character was split: %q", file)
	case s.SHA256 != sha256.Sum256(file), s.Total != total, s.Summary().Truncated != (total > limit), drain(t, stream, s.Next) != s.Kept():
		t.Fatalf("%+v does not describe %q", s, file)
	case len(must(os.ReadDir(dir))) != 1:
		t.Fatal("a temporary file was left")
	}
	checkText(t, s, string(file), budget)
}

func checkText(t *testing.T, s Stored, file string, budget int64) {
	t.Helper()
	text, used, shortened, err := s.Text(budget)
	size := func(text string) int64 { return int64(len(must(codec.Marshal(text))) - 2) }
	switch {
	case err != nil, !utf8.ValidString(text), used > budget, used != size(text):
		t.Fatalf("Text(%d) = %q, %d, %v", budget, text, used, err)
	case shortened == (text == strings.ToValidUTF8(file, "\uFFFD")), shortened && utf8.ValidString(file) && size(file) <= budget:
		t.Fatalf("Text(%d) of %q = %q, shortened %v", budget, file, text, shortened)
	case utf8.ValidString(file) && strings.Count(text, "\uFFFD") > strings.Count(file, "\uFFFD"):
		t.Fatalf("a character was split: %q", text)
	}
}

func TestAnyStreamKeepsItsHeadAndTailWithinTheCap(t *testing.T) {
	pieces := []string{"a", "b", "c", "\n", "é", "€", "😀", `"`, "\x00", "\xff", "\x80", "\xe2\x82"}
	for seed := range uint64(300) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 0))
			var stream []byte
			for range r.IntN(200) {
				stream = append(stream, pieces[r.IntN(len(pieces)-int(seed%2)*3)]...)
			}
			checkStream(t, stream, r.Int64N(200), 1+r.Int64N(150), r.Int64N(300))
		})
	}
}

func FuzzCapture(f *testing.F) {
	for _, limit := range []uint8{0, 1, 29, 30, 31, 119, 120, 121} {
		f.Add([]byte(strings.Repeat("😀", 30)), limit, uint8(6), limit)
	}
	f.Fuzz(func(t *testing.T, stream []byte, limit, piece, budget uint8) {
		checkStream(t, stream, int64(limit), int64(piece)+1, int64(budget))
	})
}

func TestBytesWithinTheCapSurviveACrash(t *testing.T) {
	path := filepath.Join(t.TempDir(), "stdout.txt")
	if s := must(Found(path)); s.Total != 0 || s.SHA256 != sha256.Sum256(nil) {
		t.Errorf("a missing file is %+v", s)
	}
	c := must(Create(path, "", 5))
	if err := c.WriteAfter(0, []byte("hello, world")); err != nil {
		t.Fatal(err)
	}
	if s := must(Found(path)); s.Total != 5 || s.SHA256 != sha256.Sum256([]byte("hello")) {
		t.Errorf("an unfinished file is %+v", s)
	}
	must(c.Finish())
}
