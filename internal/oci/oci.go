// Package oci reads container images: from a registry, an OCI layout, an archive of one, a `docker save`
// archive, or a tar of a root file system. It yields an image's config and its layers, decompressed, and unpacks nothing.
//
//	Locate ──► Source.Prepare ──► Opener ──► Image.WriteLayer
//
// Prepare opens every file that the later steps need, so a process can give up its rights between the two.
package oci

import (
	"context"
	"fmt"
	"io"
	"strings"
	"unicode"

	"github.com/agent-runner/agent-runner/internal/assets"
)

// Progress says how far the reading of an image has come.
type Progress struct {
	// Step is a phrase such as "layer 2 of 5".
	Step string
	// Done and Total count the step's bytes. Total is 0 if it is unknown.
	Done, Total int64
}

// A Description is what is known of an image before its layers are read.
type Description struct {
	// Config is the text of the image's config. It is nil for a bare root file system, which is one layer.
	Config []byte
	// Aliases are the digests of the indexes and the manifest that lead to the image.
	Aliases []assets.Digest
}

// An Image is what every kind of source comes down to.
type Image struct {
	Description
	layers []opener
}

// An opener opens a stream of bytes and says how long it is, or 0.
type opener func() (io.ReadCloser, int64, error)

// LayerStep names the reading of a layer, which is counted from 0.
func LayerStep(i, count int) string { return fmt.Sprintf("layer %d of %d", i+1, count) }

// WriteLayer writes one of the layers as a plain tar. The caller must compare that with its digest in the config.
func (img *Image) WriteLayer(ctx context.Context, i int, w io.Writer, progress func(Progress)) error {
	if i < 0 || i >= len(img.layers) {
		return fmt.Errorf("the image has no layer %d", i+1)
	}
	raw, size, err := img.layers[i]()
	if err != nil {
		return err
	}
	defer raw.Close()
	content, err := newStream(ctx, raw, Progress{Step: LayerStep(i, len(img.layers)), Total: size}, progress)
	if err != nil {
		return err
	}
	defer content.close()
	_, err = io.CopyBuffer(w, content, make([]byte, bufferBytes))
	return err
}

// OneLine makes a message safe to print, whatever an image or a registry has had it say.
func OneLine(message string) string {
	gap := func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) }
	return fmt.Sprintf("%.2000s", strings.Join(strings.FieldsFunc(message, gap), " "))
}
