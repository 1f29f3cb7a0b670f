package client

import (
	"context"
	"os"

	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/writeback"
)

// MakeVolume makes an empty file system of that size, which lasts until RemoveVolume.
func (c *Client) MakeVolume(ctx context.Context, id helperproto.VolumeID, sizeMB int64) error {
	_, err := c.do(ctx, helperproto.Request{Op: helperproto.OpMakeVolume, Spec: helperproto.Spec{Volume: id, Limits: helperproto.Limits{DiskMB: sizeMB}}})
	return err
}

// RemoveVolume deletes a volume or a drive, if it is there.
func (c *Client) RemoveVolume(ctx context.Context, id helperproto.VolumeID) error {
	_, err := c.do(ctx, helperproto.Request{Op: helperproto.OpRemoveVolume, Spec: helperproto.Spec{Volume: id}})
	return err
}

// CopyVolume makes a volume or a drive that has what another has now, and shares its blocks. With memory, the copy of
// a microVM that is saved is saved too. After an error, RemoveVolume clears up.
func (c *Client) CopyVolume(ctx context.Context, from, to helperproto.VolumeID, memory bool) error {
	_, err := c.do(ctx, helperproto.Request{Op: helperproto.OpCopyVolume, Spec: helperproto.Spec{Volume: from}, Into: to, Memory: memory})
	return err
}

// ForgetMemory leaves the drive of a saved microVM with only its files.
func (c *Client) ForgetMemory(ctx context.Context, id helperproto.VolumeID) error {
	_, err := c.do(ctx, helperproto.Request{Op: helperproto.OpForgetMemory, Spec: helperproto.Spec{Volume: id}})
	return err
}

// Borrowed returns the bytes of the host that some copies keep together.
func (c *Client) Borrowed(ctx context.Context, copies []helperproto.VolumeID) (int64, error) {
	answer, err := c.do(ctx, helperproto.Request{Op: helperproto.OpBorrowed, Copies: copies})
	return answer.Bytes, err
}

// A Volume is a persistent workspace's file system, mounted until Close.
type Volume struct {
	helperproto.VolumeState
	// Root is the volume's root directory, open for reading.
	Root *os.File

	mount  *os.File
	client *Client
	lease  *lease
}

// OpenVolume mounts a volume. A volume that has had I/O errors is repaired first, and is then lost to those who had it open.
// private is as in a Spec.
func (c *Client) OpenVolume(ctx context.Context, id helperproto.VolumeID, private bool) (*Volume, error) {
	l, answer, mount, err := c.open(ctx, helperproto.Request{Op: helperproto.OpVolume, Spec: helperproto.Spec{Volume: id, Private: private}}, nil)
	if err != nil {
		return nil, err
	}
	root, err := os.Open(sys.PathOf(int(mount.Fd())))
	if err != nil {
		mount.Close()
		l.conn.Close()
		return nil, err
	}
	return &Volume{answer.Volume, root, mount, c, l}, nil
}

// Sync returns once all that has been written to the volume is on the host's disk.
// It fails if any write since OpenVolume has been lost. It works without the helper.
func (v *Volume) Sync() error {
	if err := sys.Syncfs(int(v.Root.Fd())); err != nil {
		return err
	}
	return v.Halted()
}

// Halted fails if an I/O error has stopped the volume.
func (v *Volume) Halted() error { return writeback.Halted(v.Root) }

// Close gives the volume up.
func (v *Volume) Close() {
	v.Root.Close()
	v.mount.Close()
	_ = v.client.finish(v.lease, helperproto.OpRelease, callTimeout) // the volume is released either way
}
