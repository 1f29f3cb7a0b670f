package oci

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"reflect"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/agent-runner/agent-runner/internal/assets"
)

var exportedSettings = v1.Config{Env: []string{"A=1"}, User: "app", WorkingDir: "/app", Cmd: []string{"serve"}}

// export returns an archive, and the image that must be in it.
func export(t *testing.T, tag string, layers ...[]byte) ([]byte, sample) {
	t.Helper()
	var archive bytes.Buffer
	var diffIDs []assets.Digest
	w := NewWriter(&archive)
	for _, layer := range layers {
		check(t, w.AddLayer(DigestOf(layer), int64(len(layer)), filler(layer)))
		diffIDs = append(diffIDs, DigestOf(layer))
	}
	check(t, w.Finish(exportedSettings, tag))
	return archive.Bytes(), sample{NewConfig(exportedSettings, diffIDs), layers}
}

func bundleOf(t *testing.T, archive []byte) bundle {
	t.Helper()
	b := bundle{}
	for r := tar.NewReader(bytes.NewReader(archive)); ; {
		h, err := r.Next()
		if errors.Is(err, io.EOF) {
			return b
		}
		check(t, err)
		if b[h.Name] != nil {
			t.Errorf("the archive has %s twice", h.Name)
		}
		b[h.Name], err = io.ReadAll(r)
		check(t, err)
	}
}

func TestAnExportCanBeImported(t *testing.T) {
	a, b := tarOf(file("a", "1")), tarOf(file("b", "2"))
	for _, layers := range [][][]byte{nil, {a, b, a}} {
		untagged, want := export(t, "", layers...)
		wantImage(t, onDisk(t, untagged), want)
		archive, _ := export(t, "localhost:5000/app:1", layers...)
		onlyDockers := bundleOf(t, archive)
		delete(onlyDockers, layoutMarker)
		for _, path := range []string{onDisk(t, archive), onDisk(t, onlyDockers.tar())} {
			wantImage(t, path+":localhost:5000/app:1", want)
		}
	}
}

func TestTheLibraryReadsAnExport(t *testing.T) {
	a, b := tarOf(file("a", "1")), tarOf(file("b", "2"))
	tag, err := name.NewTag("localhost:5000/app:1")
	check(t, err)
	archive, want := export(t, tag.String(), a, b, a)
	asSave, err := tarball.ImageFromPath(onDisk(t, archive), &tag)
	check(t, err)

	index := indexOf(t, bundleOf(t, archive))
	table, err := index.IndexManifest()
	check(t, err)
	if got := table.Manifests[0].Annotations["org.opencontainers.image.ref.name"]; got != "1" {
		t.Errorf("the layout has the tag %q", got)
	}
	asLayout, err := index.Image(table.Manifests[0].Digest)
	check(t, err)
	for _, img := range []v1.Image{asSave, asLayout} {
		config, err := img.ConfigFile()
		check(t, err)
		if !reflect.DeepEqual(config.Config, exportedSettings) || config.Platform().String() != Platform {
			t.Errorf("got the config %+v", config)
		}
		layers, err := img.Layers()
		check(t, err)
		var got sample
		got.config, err = img.RawConfigFile()
		check(t, err)
		for _, layer := range layers {
			r, err := layer.Uncompressed()
			check(t, err)
			content, err := io.ReadAll(r)
			check(t, errors.Join(err, r.Close()))
			got.layers = append(got.layers, content)
		}
		got.mustBe(t, want)
	}
}

func TestAnExportRefusesALayerOfAnotherSize(t *testing.T) {
	layer := tarOf(file("a", "1"))
	for want, size := range map[string]int{"write too long": len(layer) - 1, "missed writing": len(layer) + 1} {
		w := NewWriter(io.Discard)
		wantError(t, errors.Join(w.AddLayer(DigestOf(layer), int64(size), filler(layer)), w.Finish(v1.Config{}, "")), want)
	}
}
