package oci

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"

	"github.com/agent-runner/agent-runner/internal/rootfs/tartest"
)

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(OneLine(err.Error()), part) {
			t.Fatalf("got the error %v, want one with %q", err, part)
		}
	}
}

type entry = tartest.Entry

var file, symlink, tarOf = tartest.File, tartest.Symlink, tartest.Of

func compressed(data []byte, with func(io.Writer) io.WriteCloser) []byte {
	var b bytes.Buffer
	w := with(&b)
	_, _ = w.Write(data) // a buffer takes everything
	w.Close()
	return b.Bytes()
}

func gzipped(data []byte) []byte {
	return compressed(data, func(w io.Writer) io.WriteCloser { return gzip.NewWriter(w) })
}

func zstdOf(data []byte) []byte {
	return compressed(data, func(w io.Writer) io.WriteCloser { z, _ := zstd.NewWriter(w); return z })
}

func xzOf(data []byte) []byte {
	return compressed(data, func(w io.Writer) io.WriteCloser { z, _ := xz.NewWriter(w); return z })
}

func jsonOf(value any) []byte {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return text
}

func hashOf(data []byte) v1.Hash {
	hash, _, _ := v1.SHA256(bytes.NewReader(data))
	return hash
}

func onDisk(t *testing.T, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "archive")
	check(t, os.WriteFile(path, data, 0o600))
	return path
}

// A sample is an image to import.
type sample struct {
	config []byte
	layers [][]byte
}

func sampleFor(platform string, env []string, layers ...[]byte) sample {
	system, architecture, _ := strings.Cut(platform, "/")
	c := v1.ConfigFile{OS: system, Architecture: architecture, Config: v1.Config{Env: env}, RootFS: v1.RootFS{Type: "layers"}}
	for _, l := range layers {
		c.RootFS.DiffIDs = append(c.RootFS.DiffIDs, hashOf(l))
	}
	return sample{jsonOf(c), layers}
}

// named is a small image that differs from those with another name.
func named(name string) sample { return sampleFor(Platform, nil, tarOf(file("name", name))) }

// otherArchitecture is one that is not the host's.
var otherArchitecture = map[string]string{"amd64": "arm64", "arm64": "amd64"}[runtime.GOARCH]

// A bundle is the files of a layout or an archive.
type bundle map[string][]byte

func blobName(hash v1.Hash) string { return "blobs/sha256/" + hash.Hex }

func (b bundle) blob(kind types.MediaType, data []byte) v1.Descriptor {
	b[blobName(hashOf(data))] = data
	return v1.Descriptor{MediaType: kind, Digest: hashOf(data), Size: int64(len(data))}
}

func (b bundle) image(s sample) v1.Descriptor {
	m := v1.Manifest{SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Config: b.blob(types.OCIConfigJSON, s.config)}
	for _, l := range s.layers {
		m.Layers = append(m.Layers, b.blob(types.OCILayer, gzipped(l)))
	}
	return b.blob(m.MediaType, jsonOf(m))
}

func (b bundle) index(entries ...v1.Descriptor) v1.Descriptor {
	return b.blob(types.OCIImageIndex, jsonOf(v1.IndexManifest{SchemaVersion: 2, MediaType: types.OCIImageIndex, Manifests: entries}))
}

func (b bundle) layout(entries ...v1.Descriptor) bundle {
	b["oci-layout"] = []byte(`{"imageLayoutVersion":"1.0.0"}`)
	b["index.json"] = jsonOf(v1.IndexManifest{SchemaVersion: 2, Manifests: entries})
	return b
}

func layoutOf(s sample) bundle {
	b := bundle{}
	return b.layout(b.image(s))
}

// save adds an image as `docker save` did before it wrote layouts.
func (b bundle) save(s sample, tags ...string) bundle {
	var all []saved
	_ = json.Unmarshal(b["manifest.json"], &all) // the first finds none
	img := saved{Config: hashOf(s.config).Hex + ".json", RepoTags: tags}
	b[img.Config] = s.config
	for _, l := range s.layers {
		img.Layers = append(img.Layers, hashOf(l).Hex+"/layer.tar")
		b[hashOf(l).Hex+"/layer.tar"] = l
	}
	b["manifest.json"] = jsonOf(append(all, img))
	return b
}

func (b bundle) tar(more ...entry) []byte {
	for _, name := range slices.Sorted(maps.Keys(b)) {
		more = append(more, file(name, string(b[name])))
	}
	return tarOf(more...)
}

func (b bundle) directory(t *testing.T) string {
	t.Helper()
	root := t.TempDir()
	for name, data := range b {
		check(t, os.MkdirAll(filepath.Join(root, path.Dir(name)), 0o755))
		check(t, os.WriteFile(filepath.Join(root, name), data, 0o600))
	}
	return root
}

func on(platform string, d v1.Descriptor) v1.Descriptor {
	d.Platform, _ = v1.ParsePlatform(platform)
	return d
}

func tagged(tag string, d v1.Descriptor) v1.Descriptor {
	d.Annotations = map[string]string{"org.opencontainers.image.ref.name": tag}
	return d
}

// read returns all that a source has, and checks that this leaves no file behind.
func read(ctx context.Context, t *testing.T, source Source, progress func(Progress)) (got sample, _ error) {
	t.Helper()
	spoolDir := t.TempDir()
	open, err := source.Prepare(spoolDir)
	if err != nil {
		return got, err
	}
	if left, _ := os.ReadDir(spoolDir); len(left) > 0 {
		t.Errorf("the spool has the name %s", left[0].Name())
	}
	img, err := open(ctx, progress)
	if err != nil {
		return got, err
	}
	got.config = img.Config
	for i := range img.layers {
		var layer bytes.Buffer
		if err := img.WriteLayer(ctx, i, &layer, progress); err != nil {
			return got, err
		}
		got.layers = append(got.layers, layer.Bytes())
	}
	return got, nil
}

func unwatched(Progress) {}

func (s sample) mustBe(t *testing.T, want sample) {
	t.Helper()
	if !bytes.Equal(s.config, want.config) || !slices.EqualFunc(s.layers, want.layers, bytes.Equal) {
		t.Errorf("got %d layers and the config %s, want %d and %s; or their content differs", len(s.layers), s.config, len(want.layers), want.config)
	}
}

// wantImage takes either the sample that a source must lead to, or part of an error.
func wantImage(t *testing.T, given string, want any) {
	t.Helper()
	var got sample
	source, err := Locate(given)
	if err == nil {
		got, err = read(t.Context(), t, source, unwatched)
	}
	if s, ok := want.(sample); ok {
		check(t, err)
		got.mustBe(t, s)
	} else {
		wantError(t, err, fmt.Sprint(want))
	}
}
