package oci

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/assets"
)

func TestProgress(t *testing.T) {
	s := sampleFor(Platform, nil, tarOf(file("a", strings.Repeat("x", 3*reportBytes))), tarOf(file("b", "x")))
	var steps []string
	last, reports := map[string]Progress{}, map[string]int{}
	_, err := read(t.Context(), t, Source{Path: onDisk(t, gzipped(bundle{}.save(s).tar()))}, func(p Progress) {
		if p.Done < last[p.Step].Done || p.Done > p.Total {
			t.Errorf("%+v follows %+v", p, last[p.Step])
		}
		steps, last[p.Step] = append(steps, p.Step), p
		reports[p.Step]++
	})
	check(t, err)
	want := []string{"decompressing the archive", "layer 1 of 2", "layer 2 of 2"}
	if steps = slices.Compact(steps); !slices.Equal(steps, want) {
		t.Errorf("got the steps %q, want %q", steps, want)
	}
	for _, p := range last {
		if p.Done == 0 || p.Done != p.Total {
			t.Errorf("a step ends with %+v", p)
		}
	}
	if n := reports["layer 1 of 2"]; n < 4 {
		t.Errorf("a large layer has %d reports", n)
	}
}

func TestCancel(t *testing.T) {
	source := Source{Path: onDisk(t, gzipped(tarOf(file("f", "x"))))}
	for _, step := range []string{"decompressing the archive", "layer 1 of 1"} {
		ctx, cancel := context.WithCancel(t.Context())
		_, err := read(ctx, t, source, func(p Progress) {
			if p.Step == step {
				cancel()
			}
		})
		cancel()
		if !errors.Is(err, context.Canceled) {
			t.Errorf("cancelled in %q: got the error %v", step, err)
		}
	}
}

func TestFullDisk(t *testing.T) {
	spoolDir := t.TempDir()
	if err := unix.Mount("tmpfs", spoolDir, "tmpfs", 0, "size=64k"); err != nil {
		t.Skipf("cannot mount a tmpfs: %v", err)
	}
	t.Cleanup(func() { check(t, unix.Unmount(spoolDir, unix.MNT_DETACH)) })
	open, err := Source{Path: onDisk(t, gzipped(tarOf(file("f", strings.Repeat("x", 1<<20)))))}.Prepare(spoolDir)
	check(t, err)
	_, err = open(t.Context(), unwatched)
	wantError(t, err, "write the decompressed archive: no space left on device")
}

func TestDecompressTakesOnlyTars(t *testing.T) {
	plain := tarOf(file("f", "x"))
	for kind, test := range map[string]struct{ content, want []byte }{
		"plain": {plain, plain}, "gzip": {gzipped(plain), plain}, "zstd": {zstdOf(plain), plain},
		"no bytes": {}, "text": {content: []byte("text")}, "gzipped text": {content: gzipped([]byte("text"))},
		"gzipped nothing": {content: gzipped(nil)}, "zeros": {content: make([]byte, 4*tarBlock)},
	} {
		var got []byte
		r, isArchive := Decompress(t.Context(), bytes.NewReader(test.content))
		if isArchive {
			var err error
			got, err = io.ReadAll(r)
			check(t, errors.Join(err, r.Close()))
		}
		if isArchive != (test.want != nil) || !bytes.Equal(got, test.want) {
			t.Errorf("%s: is an archive: %t, of %d bytes", kind, isArchive, len(got))
		}
	}
}

func TestParseConfig(t *testing.T) {
	layers := slices.Repeat([]assets.Digest{DigestOf(nil)}, assets.MaxLayers)
	c, err := ParseConfig(NewConfig(v1.Config{User: "app", Env: []string{"PATH=/opt/bin", "BARE", "NUL=\x00", "=x", "EMPTY="}}, layers))
	check(t, err)
	if c.Run.User != "app" || !slices.Equal(c.Run.Env, []string{"PATH=/opt/bin", "EMPTY="}) || !slices.Equal(c.RootFS.DiffIDs, layers) {
		t.Errorf("got %+v", c)
	}
	_, err = ParseConfig([]byte("{}"))
	check(t, err)
	for want, text := range map[string][]byte{
		"config is corrupt":                  []byte("{"),
		"has 251 layers, and may have 250":   NewConfig(v1.Config{}, append(layers, layers[0])),
		`"sha256:../x" is no SHA-256 digest`: BareConfig("sha256:../x"),
	} {
		_, err := ParseConfig(text)
		wantError(t, err, want)
	}
}

func TestARootfsKeepsItsDigest(t *testing.T) {
	layer := tarOf(file("f", "x"))
	want := fmt.Sprintf(`{"architecture":"%s","os":"linux","rootfs":{"type":"layers","diff_ids":["%s"]}}`, runtime.GOARCH, hashOf(layer))
	if got := string(BareConfig(DigestOf(layer))); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestOneLine(t *testing.T) {
	for message, want := range map[string]string{"a \r\n\tb\x1b[0m\u202e": "a b [0m", strings.Repeat("é", 3000): strings.Repeat("é", 2000)} {
		if got := OneLine(message); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
