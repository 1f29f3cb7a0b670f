package image

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/oci"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/proto/imageproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// A layerMaker adds layers to one hold.
type layerMaker struct {
	sandboxes *sandbox.Manager
	hold      assets.HoldID
	// room returns how many bytes the next layer may have, and overQuota the error for one that has more.
	room      func() int64
	overQuota func() error
	// held is told of the layers that the hold has got.
	held func([]helperproto.ImageLayer) error
}

// reuse adds a layer to the hold, and reports whether it is there.
func (m *layerMaker) reuse(ctx context.Context, top assets.Digest) (found bool, _ error) {
	layers, err := m.sandboxes.Hold(ctx, m.hold, top)
	if problem, ok := errors.AsType[*helperproto.Problem](err); ok && problem.NoLayer {
		return false, nil
	}
	if err != nil {
		return false, m.sandboxes.Unavailable(rpc.Container, err)
	}
	return true, m.held(layers)
}

// write has the layer server carry out a call on top of parent, and returns the topmost layer after that.
// Unless the call has changed nothing, that is a new layer. name gives its id, once feed has written all.
func (m *layerMaker) write(ctx context.Context, parent assets.Digest, call []string, feed func(io.Writer) error, name func() (assets.Digest, error)) (assets.Digest, error) {
	s, err := m.sandboxes.OpenForLayer(ctx, imageproto.ToWriteLayer, parent)
	if err != nil {
		return "", err
	}
	defer m.sandboxes.Destroy(s)
	var written strings.Builder
	if err := s.ServeLayer(ctx, call, func(w io.Writer) error { return feed(&watched{w: w, maker: m, in: s, room: m.room()}) }, &written); err != nil {
		return "", err
	}
	id, err := name()
	if err != nil || written.String() == "0" {
		return parent, err
	}
	layers, err := s.Commit(id, m.hold)
	if err != nil {
		return "", m.sandboxes.Unavailable(rpc.Container, err)
	}
	return id, m.held(layers)
}

// A watched passes on a layer's input while the caller's quota and the host's disk have room for that.
type watched struct {
	w               io.Writer
	maker           *layerMaker
	in              *sandbox.Sandbox
	room, unchecked int64
}

func (w *watched) Write(data []byte) (int, error) {
	const diskCheck = 16 << 20
	w.room, w.unchecked = w.room-int64(len(data)), w.unchecked+int64(len(data))
	if w.room < 0 {
		return 0, w.maker.overQuota()
	}
	if w.unchecked >= diskCheck {
		if _, err := w.in.Usage(); err != nil {
			return 0, w.maker.sandboxes.Unavailable(rpc.Container, err)
		}
		w.unchecked = 0
	}
	return w.w.Write(data)
}

// A layerSource writes one of an image's layers as a plain tar.
type layerSource func(i int, w io.Writer) error

// idsOf returns the id of each layer of an image that has come as tars. It is the same in every image that begins with the same.
func idsOf(diffIDs []assets.Digest) (ids []assets.Digest) {
	var beneath assets.Digest
	for _, diffID := range diffIDs {
		beneath = assets.Derive("unpacked", string(beneath), string(diffID))
		ids = append(ids, beneath)
	}
	return ids
}

// unpack makes those of an image's layers that are not there yet, and returns the topmost. It completes the description of a bare root file system.
func (m *layerMaker) unpack(ctx context.Context, image *oci.Description, source layerSource) (top assets.Digest, _ error) {
	if image.Config == nil {
		return m.unpackBare(ctx, image, source)
	}
	config, err := oci.ParseConfig(image.Config)
	if err != nil {
		return "", err
	}
	diffIDs := config.RootFS.DiffIDs
	ids, next := idsOf(diffIDs), 0
	for i, id := range slices.Backward(ids) {
		if found, err := m.reuse(ctx, id); err != nil {
			return "", err
		} else if found {
			top, next = id, i+1
			break
		}
	}
	for i := next; i < len(ids); i++ {
		hash := sha256.New()
		top, err = m.write(ctx, top, []string{guestproto.LayerApply}, func(w io.Writer) error { return source(i, io.MultiWriter(w, hash)) }, func() (assets.Digest, error) {
			if got := assets.DigestFrom(hash.Sum(nil)); got != diffIDs[i] {
				return "", fmt.Errorf("its content has the digest %s, and the image's config says %s", got, diffIDs[i])
			}
			return ids[i], nil
		})
		if err != nil {
			return "", fmt.Errorf("%s: %w", oci.LayerStep(i, len(ids)), err)
		}
	}
	return top, nil
}

func (m *layerMaker) unpackBare(ctx context.Context, image *oci.Description, source layerSource) (assets.Digest, error) {
	hash := sha256.New()
	top, err := m.write(ctx, "", []string{guestproto.LayerApply, "whole"}, func(w io.Writer) error { return source(0, io.MultiWriter(w, hash)) }, func() (assets.Digest, error) {
		diffID := assets.DigestFrom(hash.Sum(nil))
		image.Config = oci.BareConfig(diffID)
		return idsOf([]assets.Digest{diffID})[0], nil
	})
	if err == nil && top == "" {
		err = errors.New("it holds no files")
	}
	return top, err
}

// Read has the layer server carry out a call that only reads the image with a topmost layer.
func (s *Service) Read(ctx context.Context, top assets.Digest, call []string, output io.Writer) error {
	jail, err := s.Sandboxes.OpenForLayer(ctx, imageproto.ToReadLayer, top)
	if err != nil {
		return err
	}
	defer s.Sandboxes.Destroy(jail)
	return jail.ServeLayer(ctx, call, nil, output)
}
