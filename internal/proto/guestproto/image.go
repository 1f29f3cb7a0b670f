package guestproto

import "github.com/agent-runner/agent-runner/internal/proto/wire"

// An Image has the settings that a sandbox takes from its image's config.
type Image struct {
	// Env has KEY=VALUE.
	Env []string
	// In a sandbox with users, User is who runs a process that names none, and owns what is copied in. Cwd, unless empty, is made if it is missing.
	User, Cwd string
}

// Fields implements wire.Message.
func (i *Image) Fields(c *wire.Codec) {
	wire.Texts(c, &i.Env)
	wire.Text(c, &i.User, &i.Cwd)
}

// A LayerOp is the first argument of the layer server, which works on a sandbox's image as its root.
// When it fails, the server prints why on stderr, and exits with status 1.
type LayerOp = string

const (
	// LayerApply unpacks the layer on stdin, and prints how many names that has. With a further argument, the tar must have its closing blocks.
	LayerApply LayerOp = "apply"
	// LayerCopy unpacks the sources on stdin, as a Dockerfile's COPY does, and prints how many names those have. Its arguments
	// are the destination, the owner, and the mode in octal. The last two may be empty.
	LayerCopy LayerOp = "copy"
	// LayerSend prints the sources that its arguments match, for LayerCopy.
	LayerSend LayerOp = "send"
	// LayerDiff prints the image's topmost layer. With a further argument, it prints what a build step has changed.
	LayerDiff LayerOp = "diff"
)
