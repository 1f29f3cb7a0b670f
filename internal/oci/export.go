package oci

import (
	"archive/tar"
	"encoding/json"
	"io"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/agent-runner/agent-runner/internal/assets"
)

// A Writer writes one image as a tar of an OCI layout, which has the table of `docker save` too.
type Writer struct {
	archive *tar.Writer
	written map[assets.Digest]bool
	layers  []v1.Descriptor
	diffIDs []assets.Digest
}

// NewWriter returns a Writer that takes the layers from the lowest up, and must then be finished.
func NewWriter(w io.Writer) *Writer {
	return &Writer{archive: tar.NewWriter(w), written: map[assets.Digest]bool{}}
}

func blobPath(d assets.Digest) string { return "blobs/" + strings.Replace(string(d), ":", "/", 1) }

func (w *Writer) file(name string, size int64, fill func(io.Writer) error) error {
	if err := w.archive.WriteHeader(&tar.Header{Name: name, Size: size, Mode: 0o644}); err != nil {
		return err
	}
	return fill(w.archive)
}

func filler(text []byte) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := w.Write(text)
		return err
	}
}

func (w *Writer) blob(kind types.MediaType, digest assets.Digest, size int64, fill func(io.Writer) error) (v1.Descriptor, error) {
	hash, err := v1.NewHash(string(digest))
	if err == nil && !w.written[digest] {
		w.written[digest] = true
		err = w.file(blobPath(digest), size, fill)
	}
	return v1.Descriptor{MediaType: kind, Digest: hash, Size: size}, err
}

func (w *Writer) text(kind types.MediaType, text []byte) (v1.Descriptor, error) {
	return w.blob(kind, DigestOf(text), int64(len(text)), filler(text))
}

// AddLayer has fill write a plain tar of a known digest and size.
func (w *Writer) AddLayer(digest assets.Digest, size int64, fill func(io.Writer) error) error {
	d, err := w.blob(types.OCIUncompressedLayer, digest, size, fill)
	w.layers, w.diffIDs = append(w.layers, d), append(w.diffIDs, digest)
	return err
}

// Finish writes the image's config and its tables. tag is empty, or a reference such as app:latest.
func (w *Writer) Finish(run v1.Config, tag string) error {
	config, err := w.text(types.OCIConfigJSON, NewConfig(run, w.diffIDs))
	if err != nil {
		return err
	}
	text, _ := json.Marshal(v1.Manifest{SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Config: config, Layers: append([]v1.Descriptor{}, w.layers...)}) // It has only texts and numbers.
	manifest, err := w.text(types.OCIManifestSchema1, text)
	if err != nil {
		return err
	}
	digest := assets.Digest(config.Digest.String())
	docker := saved{Config: blobPath(digest), Layers: []string{}}
	for _, d := range w.diffIDs {
		docker.Layers = append(docker.Layers, blobPath(d))
	}
	if tag != "" {
		docker.RepoTags = []string{tag}
		manifest.Annotations = map[string]string{"io.containerd.image.name": tag, "org.opencontainers.image.ref.name": tag[strings.LastIndex(tag, ":")+1:]}
	}
	for _, table := range []struct {
		name    string
		content any
	}{
		{layoutMarker, map[string]string{"imageLayoutVersion": "1.0.0"}},
		{layoutIndex, v1.IndexManifest{SchemaVersion: 2, MediaType: types.OCIImageIndex, Manifests: []v1.Descriptor{manifest}}},
		{saveManifest, []saved{docker}},
	} {
		text, _ := json.Marshal(table.content) // It has only texts and numbers.
		if err := w.file(table.name, int64(len(text)), filler(text)); err != nil {
			return err
		}
	}
	return w.archive.Close()
}
