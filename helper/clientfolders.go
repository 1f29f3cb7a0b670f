package helper

import (
	"context"
	"errors"
	"net"
	"os"

	"github.com/agent-runner/agent-runner/internal/unixsock"
)

// A Layer is a folder of the helper's for the daemon to fill, and then name in
// Specs. It lasts until Close, and for as long as a sandbox has it.
type Layer struct {
	ID LayerID
	// Folder is an O_PATH descriptor.
	Folder *os.File
	lease  *net.UnixConn
}

// NewLayer returns an empty one.
func (c *Client) NewLayer(ctx context.Context) (*Layer, error) {
	l, answer, folder, err := c.open(ctx, request{Op: opLayer}, nil)
	if err != nil {
		return nil, err
	}
	return &Layer{answer.Layer, folder, l.conn}, nil
}

// Lost reports whether the helper has stopped, and the layer is gone with it.
func (l *Layer) Lost() bool { return unixsock.Gone(l.lease) }

// Close gives the layer up.
func (l *Layer) Close() error { return errors.Join(l.Folder.Close(), l.lease.Close()) }

// MakeVolume makes an empty file system of that size, which lasts until RemoveVolume.
func (c *Client) MakeVolume(ctx context.Context, id VolumeID, sizeMB int64) error {
	return c.do(ctx, request{Op: opMakeVolume, Spec: Spec{Volume: id, Limits: Limits{DiskMB: sizeMB}}})
}

// RemoveVolume deletes one, if it is there.
func (c *Client) RemoveVolume(ctx context.Context, id VolumeID) error {
	return c.do(ctx, request{Op: opRemoveVolume, Spec: Spec{Volume: id}})
}

func (c *Client) do(ctx context.Context, r request) error {
	l, _, _, err := c.open(ctx, r, nil)
	if err == nil {
		c.keep(l)
	}
	return err
}

// OpenVolume returns an O_PATH descriptor of a volume's root, which release closes.
func (c *Client) OpenVolume(ctx context.Context, id VolumeID) (root *os.File, release func(), _ error) {
	l, _, root, err := c.open(ctx, request{Op: opVolume, Spec: Spec{Volume: id}}, nil)
	if err != nil {
		return nil, nil, err
	}
	return root, func() {
		root.Close()
		if _, _, err := l.call(request{Op: opRelease}, nil, callTimeout); err != nil {
			l.conn.Close() // which releases it too
		} else {
			c.keep(l)
		}
	}, nil
}
