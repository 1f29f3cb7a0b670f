package client

import (
	"context"
	"encoding/json"
	"io"
	"math"

	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
)

// Images returns the first of the operator's images that has one of the names, if any does. Without names it returns all.
func (c *Client) Images(ctx context.Context, names []string) (found []helperproto.Image, _ error) {
	l, _, list, err := c.open(ctx, helperproto.Request{Op: helperproto.OpImages, Names: names}, nil)
	if err != nil {
		return nil, err
	}
	defer list.Close()
	c.keep(l)
	err = json.NewDecoder(io.NewSectionReader(list, 0, math.MaxInt64)).Decode(&found)
	return found, err
}

// Hold describes a layer and those beneath it. Unless in is empty, it keeps them until EndHold.
func (c *Client) Hold(ctx context.Context, in assets.HoldID, top assets.Digest) ([]helperproto.ImageLayer, error) {
	answer, err := c.do(ctx, helperproto.Request{Op: helperproto.OpHold, Spec: helperproto.Spec{Top: top}, Hold: in})
	return answer.Layers, err
}

// EndHold ends a hold, if there is one, and has the layers deleted that nothing keeps.
func (c *Client) EndHold(ctx context.Context, id assets.HoldID) error {
	_, err := c.do(ctx, helperproto.Request{Op: helperproto.OpEndHold, Hold: id})
	return err
}
