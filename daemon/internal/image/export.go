package image

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"slices"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/oci"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// Export writes an image as a tar of an OCI layout. Only its result says that output has received the whole.
func (s *Service) Export(ctx context.Context, caller auth.Caller, p *rpc.ImageParams, output io.Writer) (*rpc.Transfer, error) {
	if err := request.CheckImage("image", p.Image); err != nil {
		return nil, err
	}
	backend := &rpc.RunJobRequest{Backend: rpc.Backend{Kind: rpc.Container}}
	if why := policy.ForbidsRoot(sandbox.UnderProfile(ctx, s.Sandboxes, s.Config(), backend)); why != "" && !caller.Operator() {
		return nil, fault.New(rpc.CodeUserDenied, "the operator can export it", "an export has the files that only root may read, and %s", why)
	}
	image, err := s.find(ctx, caller.Name, p.Image, true)
	if err != nil {
		return nil, err
	}
	if image == nil {
		return nil, notFound(p.Image)
	}
	if err := s.Budget.Spend(caller.Payer(), "export"); err != nil {
		return nil, err
	}
	done, err := s.TakeTurn(ctx, caller)
	if err != nil {
		return nil, err
	}
	defer done()
	layers, err := s.Sandboxes.Hold(ctx, "", image.Top)
	if err != nil {
		return nil, s.Sandboxes.Unavailable(rpc.Container, err)
	}
	t := &rpc.Transfer{}
	buffered := bufio.NewWriterSize(io.MultiWriter(output, counter(func(n int) { t.Bytes += int64(n) })), 256<<10)
	archive := oci.NewWriter(buffered)
	for _, l := range slices.Backward(layers) {
		if err := s.exportLayer(ctx, archive, l.ID); err != nil {
			return nil, fault.From(err, rpc.CodeBackendUnavailable, "")
		}
	}
	var tag string
	if r, ok := parseReference(p.Image); ok && r.version[0] == ':' {
		tag = r.String()
	}
	if err := archive.Finish(image.Config, tag); err != nil {
		return nil, err
	}
	return t, buffered.Flush()
}

// exportLayer reads a layer twice, since an archive names each by its digest. That needs no room for a copy.
func (s *Service) exportLayer(ctx context.Context, archive *oci.Writer, id assets.Digest) error {
	read := func(w io.Writer) (assets.Digest, error) {
		hash := sha256.New()
		err := s.Read(ctx, id, []string{guestproto.LayerDiff}, io.MultiWriter(w, hash))
		return assets.DigestFrom(hash.Sum(nil)), err
	}
	var size int64
	digest, err := read(counter(func(n int) { size += int64(n) }))
	if err != nil {
		return err
	}
	return archive.AddLayer(digest, size, func(w io.Writer) error {
		again, err := read(w)
		if err == nil && again != digest {
			return errors.New("a layer has changed while it was read")
		}
		return err
	})
}
