package oci

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/assets"
)

func TestOneImageFromEverySource(t *testing.T) {
	s := sampleFor(Platform, []string{"PATH=/opt/bin"}, tarOf(file("tool", "1")), nil, tarOf(file(".wh.tool", "")))
	var crane bytes.Buffer
	check(t, tarball.Write(name.MustParseReference("app:1"), libraryImage(t, s), &crane))
	linked, firstLayer := bundle{}.save(s), hashOf(s.layers[0]).Hex+"/layer.tar"
	linked["other/layer.tar"] = linked[firstLayer]
	delete(linked, firstLayer)
	host := startRegistry(t, nil)

	for kind, source := range map[string]string{
		"layout":               layoutOf(s).directory(t),
		"OCI archive":          onDisk(t, layoutOf(s).tar()),
		"gzipped OCI archive":  onDisk(t, gzipped(layoutOf(s).tar())),
		"old save":             onDisk(t, bundle{}.save(s, "app:1").tar()),
		"old save with a link": onDisk(t, linked.tar(symlink("./"+firstLayer, "../other/layer.tar"))),
		"new save":             onDisk(t, layoutOf(s).save(s, "app:1").tar()),
		"new save, no index":   onDisk(t, bundle{}.layout().save(s).tar()),
		"crane's save":         onDisk(t, crane.Bytes()),
		"registry":             push(t, host+"/app:1", libraryImage(t, s)),
		"registry by digest":   host + "/app@" + bundle{}.image(s).Digest.String(),
	} {
		t.Run(kind, func(t *testing.T) { wantImage(t, source, s) })
	}
}

func TestRootfsTarInAnyCompression(t *testing.T) {
	// Neither a name like a magic nor a manifest.json of its own makes it something else.
	plain := tarOf(file("BZh91AY&SY", "x"), file("manifest.json", `[{"name":"app"}]`))
	for kind, source := range map[string]func(*testing.T) string{
		"plain": holding(plain),
		"gzip":  holding(gzipped(plain)),
		"zstd":  holding(zstdOf(plain)),
		"xz":    holding(xzOf(plain)),
		"bzip2": func(t *testing.T) string {
			t.Helper()
			packed, err := exec.CommandContext(t.Context(), "bzip2", "-c", onDisk(t, plain)).Output()
			if errors.Is(err, exec.ErrNotFound) {
				t.Skip("bzip2 is not installed, and Go only reads the format")
			}
			check(t, err)
			return onDisk(t, packed)
		},
		"pipe": func(t *testing.T) string {
			t.Helper()
			r, w, err := os.Pipe()
			check(t, err)
			t.Cleanup(func() { r.Close() })
			_, err = w.Write(plain)
			check(t, errors.Join(err, w.Close()))
			return fmt.Sprint("/proc/self/fd/", r.Fd())
		},
	} {
		t.Run(kind, func(t *testing.T) { wantImage(t, source(t), sample{layers: [][]byte{plain}}) })
	}
}

func holding(data []byte) func(*testing.T) string {
	return func(t *testing.T) string {
		t.Helper()
		return onDisk(t, data)
	}
}

func TestLocate(t *testing.T) {
	t.Chdir(bundle{"python/f": nil, "oci/oci-layout": nil, "saved": nil, "a:b": nil}.directory(t))
	const missing = "no such file or directory"
	for source, want := range map[string]string{
		"python": "python|", "a:b": "a:b|", "a:b:c": "a:b|c", "oci:v1": "oci|v1", "./python:3": `it is a root file system, which has no tag "3"`,
		"saved:localhost:5000/app:1": "saved|localhost:5000/app:1",
		"python:3":                   "python:3", "debian": "debian", "localhost:5000/a/tar:1": "localhost:5000/a/tar:1",
		"no such": "it is neither a file nor a registry reference",
		"":        missing, "./x": missing, "../x/y": missing, "/nonexistent:1": missing, "~/x": missing, "x/": missing,
		"x.tar": missing, "d/x.TGZ": missing, "x.tar.zst:app:1": missing,
	} {
		s, err := Locate(source)
		got := cmp.Or(s.Reference, s.Path+"|"+s.Tag)
		if err != nil {
			got = err.Error()
		}
		if got != want {
			t.Errorf("%q gives %q, want %q", source, got, want)
		}
		if s.IsTree() != (source == "python") {
			t.Errorf("%q is a tree: %t", source, s.IsTree())
		}
	}
}

func TestChoiceOfImage(t *testing.T) {
	one, two, other := named("one"), named("two"), named("other")
	b := bundle{}
	b.layout(tagged("docker.io/library/app:1", b.image(one)), tagged("app:latest", b.image(two)), tagged("other:1", b.image(other)))
	save := bundle{}.save(one, "docker.io/library/app:1").save(two, "app:latest").save(other, "other:1")
	for _, path := range []string{b.directory(t), onDisk(t, b.tar()), onDisk(t, save.tar())} {
		for tag, want := range map[string]any{
			":app:1": one, ":docker.io/library/app:1": one, ":latest": two, ":app": two, ":other:1": other,
			"":   "several images, so choose with PATH:TAG from app:latest, docker.io/library/app:1, other:1",
			":1": "from docker.io/library/app:1, other:1",
			":3": `no image "3", only app:latest, docker.io/library/app:1, other:1`,
		} {
			wantImage(t, path+tag, want)
		}
	}
	wantImage(t, onDisk(t, bundle{}.save(one, "a:1", "b:2").tar()), one)
	wantImage(t, onDisk(t, tarOf(file("f", "")))+":1", `root file system, which has no tag "1"`)

	untagged := b.layout(on(Platform, b.image(one)), on(Platform, b.image(two))).directory(t)
	wantImage(t, untagged, b.image(two).Digest)
	wantImage(t, untagged+":"+b.image(two).Digest.String(), two)
}

func TestChoiceOfPlatform(t *testing.T) {
	foreignPlatform := "linux/" + otherArchitecture
	ours, b := named("ours"), bundle{}
	native, foreign := b.image(ours), b.image(sampleFor(foreignPlatform, nil))
	attestation := b.image(named("attestation"))
	attestation.Annotations = map[string]string{"vnd.docker.reference.type": "attestation-manifest"}
	signature := b.image(named("signature"))
	signature.Annotations = map[string]string{"io.containerd.manifest.subject": native.Digest.String()}
	absent := bundle{}.image(named("not pulled"))
	all := []v1.Descriptor{
		attestation, signature, on("unknown/unknown", b.image(named("unknown"))), on(foreignPlatform, foreign),
		on(Platform+"/v9", b.image(named("newer processors"))), on(Platform, native),
	}
	deep := native
	for range maxIndexDepth {
		deep = b.index(deep)
	}
	chart := b.blob(types.OCIManifestSchema1, jsonOf(v1.Manifest{Config: b.blob("application/vnd.cncf.helm.config.v1+json", []byte("{}"))}))
	for kind, test := range map[string]struct {
		entries []v1.Descriptor
		want    any
	}{
		"flat":          {all, ours},
		"nested":        {[]v1.Descriptor{b.index(b.index(all...))}, ours},
		"unlabelled":    {[]v1.Descriptor{b.index(foreign, native)}, ours},
		"partly pulled": {[]v1.Descriptor{b.index(absent, native)}, ours},
		"not pulled":    {[]v1.Descriptor{b.index(absent, foreign)}, "file does not exist"},
		"not ours":      {[]v1.Descriptor{b.index(all[2], all[3], on("windows/amd64", native))}, "is for " + foreignPlatform + ", windows/amd64, and this host is " + Platform},
		"mislabelled":   {[]v1.Descriptor{on(Platform, foreign)}, "is for " + foreignPlatform},
		"windows":       {[]v1.Descriptor{b.image(sampleFor("windows/"+runtime.GOARCH, nil))}, "is for windows/"},
		"too deep":      {[]v1.Descriptor{deep}, "nested too deeply"},
		"too many":      {[]v1.Descriptor{b.index(slices.Repeat([]v1.Descriptor{foreign}, maxManifests)...)}, "too many manifests"},
		"an artifact":   {[]v1.Descriptor{chart}, "holds no image"},
		"no manifests":  {nil, "holds no image"},
	} {
		t.Run(kind, func(t *testing.T) { wantImage(t, b.layout(test.entries...).directory(t), test.want) })
	}
	wantImage(t, push(t, startRegistry(t, nil)+"/app", indexOf(t, b.layout(b.index(all...)))), ours)
}

func TestBadSources(t *testing.T) {
	s := named("good")
	evil := named("evil")
	rootfs := tarOf(file("a", strings.Repeat("x", 1000)), file("b", "x"))
	flipped := func(data []byte, at int) []byte {
		data = bytes.Clone(data)
		data[(at+len(data))%len(data)] ^= 1
		return data
	}
	with := func(b bundle, name string, data []byte) []byte {
		b[name] = data
		if data == nil {
			delete(b, name)
		}
		return b.tar()
	}
	half := func(data []byte) []byte { return data[:len(data)/2] }
	layerBlob := blobName(hashOf(gzipped(s.layers[0])))
	for kind, test := range map[string]struct {
		content []byte
		want    string
	}{
		"no bytes":              {nil, "not a tar archive"},
		"text":                  {bytes.Repeat([]byte("text\n"), 500), "not a tar archive"},
		"gzipped text":          {gzipped([]byte("text")), "not a tar archive"},
		"cut in a file":         {rootfs[:1000], "truncated"},
		"cut gzip":              {half(gzipped(rootfs)), "truncated"},
		"cut zstd":              {half(zstdOf(rootfs)), "truncated"},
		"cut xz":                {half(xzOf(rootfs)), "truncated"},
		"cut save":              {half(bundle{}.save(s).tar()), "truncated"},
		"bad header":            {flipped(rootfs, 1536), "corrupt"},
		"bad gzip checksum":     {flipped(gzipped(rootfs), -6), "corrupt"},
		"text as a layer":       {with(layoutOf(s), layerBlob, []byte("text")), "not a tar archive"},
		"cut layer":             {with(layoutOf(s), layerBlob, half(gzipped(rootfs))), "truncated"},
		"huge index":            {with(layoutOf(s), "index.json", make([]byte, maxTextBytes+1)), "the index: it is larger than 4 MiB"},
		"missing layer":         {with(layoutOf(s), layerBlob, nil), layerBlob + ": file does not exist"},
		"tampered config":       {with(layoutOf(s), blobName(hashOf(s.config)), evil.config), "the config does not match its digest"},
		"tampered saved config": {with(bundle{}.save(s), hashOf(s.config).Hex+".json", evil.config), "the config does not match its digest"},
		"tampered manifest":     {with(layoutOf(s), blobName(bundle{}.image(s).Digest), []byte("{}")), "the manifest does not match its digest"},
		"a path as a digest":    {with(layoutOf(s), "index.json", []byte(`{"manifests":[{"digest":"sha256:../../x"}]}`)), "the index is corrupt"},
		"a layer too many":      {layoutOf(sample{s.config, append(s.layers, rootfs)}).tar(), "has 2 layers, and its config lists 1"},
		"a loop of links":       {tarOf(file("oci-layout", ""), symlink("index.json", "index.json")), "too many levels"},
	} {
		t.Run(kind, func(t *testing.T) { wantImage(t, onDisk(t, test.content), test.want) })
	}
}

func TestPipesInALayoutDoNotHang(t *testing.T) {
	root := bundle{layoutMarker: nil}.directory(t)
	check(t, unix.Mkfifo(root+"/"+layoutIndex, 0o600))
	wantImage(t, root, "not a regular file")
	wantImage(t, root+"/"+layoutIndex, "not a tar archive")
}

func TestPrepareOpensEveryFile(t *testing.T) {
	s := named("app")
	for _, path := range []string{layoutOf(s).directory(t), onDisk(t, gzipped(layoutOf(s).tar()))} {
		spoolDir := t.TempDir()
		open, err := Source{Path: path}.Prepare(spoolDir)
		check(t, errors.Join(err, os.RemoveAll(path), os.Remove(spoolDir)))
		img, err := open(t.Context(), unwatched)
		check(t, err)
		check(t, img.WriteLayer(t.Context(), 0, io.Discard, unwatched))
		wantError(t, img.WriteLayer(t.Context(), 1, io.Discard, unwatched), "has no layer 2")
	}
}

func TestAliasesAreTheDocumentsOnTheWay(t *testing.T) {
	b := bundle{}
	manifest := b.image(named("ours"))
	index := b.index(on("linux/"+otherArchitecture, b.image(named("other"))), on(Platform, manifest))
	pushed, err := indexOf(t, b.layout(index)).ImageIndex(index.Digest)
	check(t, err)
	want := []assets.Digest{assets.Digest(manifest.Digest.String()), assets.Digest(index.Digest.String())}
	for _, source := range []Source{{Path: b.directory(t)}, {Reference: push(t, startRegistry(t, nil)+"/app", pushed)}} {
		open, err := source.Prepare(t.TempDir())
		check(t, err)
		img, err := open(t.Context(), unwatched)
		check(t, err)
		if !slices.Equal(img.Aliases, want) {
			t.Errorf("%+v has the aliases %s, want %s", source, img.Aliases, want)
		}
	}
}
