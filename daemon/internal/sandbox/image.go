package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/oci"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/proto/imageproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/rpc"
)

// An Image is all that a sandbox needs to know of its image. Nobody changes one.
type Image struct {
	// Digest is empty for an image that is still being built.
	Digest rpc.Digest `json:"digest"`
	// Top is its topmost layer, or empty if it has none.
	Top    assets.Digest `json:"top_layer,omitzero"`
	Config v1.Config     `json:"config"`
}

// NewImage reads an image's config.
func NewImage(digest, top assets.Digest, config []byte) (*Image, error) {
	c, err := oci.ParseConfig(config)
	if err != nil {
		return nil, err
	}
	return &Image{rpc.Digest(digest), top, c.Run}, nil
}

// ID returns the image's digest, or "" for a nil Image.
func (i *Image) ID() rpc.Digest {
	if i == nil {
		return ""
	}
	return i.Digest
}

// Imported returns the first of the operator's images that has one of the names, or nil.
func (m *Manager) Imported(ctx context.Context, names ...string) (*Image, error) {
	found, err := m.Images(ctx, names)
	if err != nil || len(found) == 0 {
		return nil, err
	}
	return NewImage(found[0].Digest, found[0].Top, found[0].Config)
}

// ImageOfProfile returns the name of the image for a request that names none.
func (m *Manager) ImageOfProfile(ctx context.Context, name string) (string, error) {
	profiles, err := m.Profiles(ctx)
	if err != nil {
		return "", err
	}
	p, known := profiles[cmp.Or(name, helperproto.DefaultProfile)]
	if !known {
		return "", fault.New(rpc.CodeBackendUnavailable, "set backend.profile to one of: "+namesOf(profiles), "there is no profile %.80q", name)
	}
	return p.Image, nil
}

// NotImported returns the error for an image that a profile or a record names, and that is not there.
func NotImported(name string) error {
	hint := "the operator can add it, as root: agent-runner image import SOURCE"
	if assets.CheckName(name) == nil {
		hint += " --name " + name
	}
	return fault.New(rpc.CodeBackendUnavailable, hint, "there is no image %q", name)
}

// UseImage gives a sandbox that is Ready its image's settings, before any files. user is who owns those, in a sandbox with users.
// It does nothing for a nil image.
func (s *Sandbox) UseImage(ctx context.Context, image *Image, user string) error {
	if image == nil {
		return nil
	}
	l, err := s.linkIn("use an image", Ready)
	if err != nil {
		return err
	}
	request := guestproto.EncodeRequest(guestproto.RequestImage, &guestproto.Image{Env: image.Config.Env, User: user, Cwd: image.Config.WorkingDir})
	return s.prepare(ctx, l, request, func(*mux.Stream) error { return nil })
}

// OpenForLayer returns a jail that is Running, and only there for ServeLayer.
func (m *Manager) OpenForLayer(ctx context.Context, purpose imageproto.Purpose, top assets.Digest) (*Sandbox, error) {
	s, err := m.OpenRunning(ctx, helperproto.Spec{Kind: helperproto.ImageJail, Top: top, ImageUse: imageproto.ImageUse{Purpose: purpose}})
	if err != nil {
		return nil, m.Unavailable(rpc.Container, err)
	}
	return s, nil
}

// OpenRunning returns a sandbox that is Running, without files or a network.
func (m *Manager) OpenRunning(ctx context.Context, spec helperproto.Spec) (*Sandbox, error) {
	s, err := m.Open(ctx, spec)
	if err != nil {
		return nil, err
	}
	if err = s.AwaitBoot(ctx); err == nil {
		err = s.SetUp(ctx, &guestproto.Setup{}, nil)
	}
	if err != nil {
		m.Destroy(s)
		return nil, err
	}
	return s, nil
}

// Commit ends a jail that has written a layer, and keeps that under an id, in a hold.
func (s *Sandbox) Commit(id assets.Digest, in assets.HoldID) ([]helperproto.ImageLayer, error) {
	s.Disconnect()
	instance, err := s.instanceFor("commit a layer")
	if err != nil {
		return nil, err
	}
	return instance.Commit(id, in)
}

// A LayerError is the layer server's own account of what it could not do.
type LayerError string

func (e LayerError) Error() string { return string(e) }

// ServeLayer makes one call of the layer server, which starts with a guestproto.LayerOp. feed, unless nil, writes the server's input.
func (s *Sandbox) ServeLayer(ctx context.Context, call []string, feed func(io.Writer) error, output io.Writer) error {
	p, err := s.Start(&guestproto.Start{Layers: true, Argv: call, Cwd: "/", Stdin: feed != nil})
	if err != nil {
		return err
	}
	if err := p.Started(ctx); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, p.Close)()
	ended := make(chan error, 1)
	go func() { ended <- p.awaitLayerServer(output) }()
	var errFeed error
	if feed != nil {
		input := &layerInput{process: p}
		if errFeed = feed(input); errFeed == nil {
			_ = p.Input(ctx, nil, true, nil) // The server may have ended at the end of its tar.
		} else if input.refused { // The server says why.
			errFeed = nil
		} else {
			p.Close()
		}
	}
	err = <-ended
	return cmp.Or(context.Cause(ctx), errFeed, err)
}

func (p *Process) awaitLayerServer(output io.Writer) (errOutput error) {
	const mostSaid = 1000
	var said []byte
	exit, err := p.Wait(func(stream rpc.Stream, _ int64, data []byte) {
		if stream == rpc.Stderr {
			said = append(said, data[:min(len(data), mostSaid-len(said))]...)
		} else if errOutput == nil {
			if _, errOutput = output.Write(data); errOutput != nil {
				p.Kill()
			}
		}
	})
	switch {
	case errOutput != nil || err != nil:
		return cmp.Or(errOutput, err)
	case exit.Code == 1:
		return LayerError(oci.OneLine(string(said)))
	case exit.Code != 0 || exit.Signal != 0:
		return errors.New(oci.OneLine(fmt.Sprintf("the layer server has ended with the status %d and the signal %d: %s", exit.Code, exit.Signal, said)))
	}
	return nil
}

type layerInput struct {
	process *Process
	refused bool
}

func (in *layerInput) Write(data []byte) (int, error) {
	if err := in.process.Input(context.Background(), data, false, func([]byte) {}); err != nil { // The process's end interrupts it.
		in.refused = true
		return 0, err
	}
	return len(data), nil
}

// UserHint goes with a guestproto.CauseUser.
const UserHint = `give a uid, or a name from the sandbox's /etc/passwd; a sandbox that was made for the user "job" has no other`
