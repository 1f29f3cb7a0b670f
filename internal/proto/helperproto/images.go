package helperproto

import "github.com/agent-runner/agent-runner/internal/assets"

// A Profile is what the daemon needs to know of one of the operator's profiles.
type Profile struct {
	Limits Limits
	// Image names the one for a request that names none.
	Image string
	// Root says that its sandboxes may have users, and root among them.
	Root bool
}

// An Image is one that the operator has imported.
type Image struct {
	assets.Entry
	// Config is the text of its config. A list of all images has none.
	Config []byte `json:",omitzero"`
}

// An ImageLayer is one of an image's layers. A list of them has the topmost first.
type ImageLayer struct {
	ID    assets.Digest `json:"id"`
	Bytes int64         `json:"bytes"`
}

// LayersOf describes a chain.
func LayersOf(chain assets.Chain) (layers []ImageLayer) {
	for _, l := range chain {
		layers = append(layers, ImageLayer{l.ID, l.SizeBytes})
	}
	return layers
}
