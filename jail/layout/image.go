package layout

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/imageproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// An Image is the part of a Plan that is about its image.
type Image struct {
	imageproto.ImageUse
	// FD is a detached mount of the image, or zero. BeforeFD is another, of what that is compared with, or zero.
	FD, BeforeFD int
	// Fresh says that the root has yet to get the files which a jail needs.
	Fresh bool
	// HasSys says that the root has a directory /sys. The guest agent sets it.
	HasSys bool
}

func (i *Image) fields(c *wire.Codec) {
	wire.Numbers(c, &i.Purpose)
	wire.Numbers(c, &i.FD, &i.BeforeFD)
	c.Bools(&i.OwnWorkspace, &i.ReadOnly, &i.Fresh)
}

// KeptDir has the files that the variables of a jail with users name. There they are no part of the image.
const KeptDir = "/dev"

func (p *Plan) onImage() []Step {
	if p.Image.IsForLayers() {
		return slices.Concat([]Step{tmpfs("/"), {Op: Mkdir, Path: "/dev"}, {Op: Mkdir, Path: "/proc"}}, dev, p.kernelMounts(), []Step{{Op: MakeReadOnly, Path: "/"}})
	}
	root, devices := Step{Op: Attach, Path: "/", Source: Bind{FD: p.Image.FD}, Attr: Writable}, tmpfs("/dev")
	closing := []Step{{Op: MakeReadOnly, Path: "/dev"}}
	if p.Image.HasUsers() {
		root.Attr, devices.Text, closing = unix.MOUNT_ATTR_NODEV, "mode=755,size=16m,nr_inodes=4096", protectSettings
	} else if p.Image.ReadOnly {
		root.Attr = ReadOnly
	}
	steps := []Step{root}
	if p.Unfinished && root.Attr == ReadOnly {
		steps = append(steps, Step{Op: Graft, Path: "/"})
	}
	steps = slices.Concat(steps, []Step{devices}, dev, p.jobDirs(), p.kernelMounts(), closing)
	if !p.Image.HasSys {
		return steps
	}
	return slices.Concat(steps, []Step{tmpfs("/sys")}, p.sysfs(), []Step{{Op: MakeReadOnly, Path: "/sys"}})
}

// protectSettings keeps root from the kernel's settings for the jail's namespaces. Those of the
// network are the guest agent's to change, and take a capability that root has not.
var protectSettings = []Step{
	{Op: Alias, Path: "/proc/sys/net", Text: "/proc/sys/net"},
	{Op: Alias, Path: "/proc/sys", Text: "/proc/sys"},
	{Op: MakeReadOnly, Path: "/proc/sys"},
}
