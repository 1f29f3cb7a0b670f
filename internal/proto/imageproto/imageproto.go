// Package imageproto says what a sandbox has an image for, as the daemon, the helper and the guest all need to know.
package imageproto

// A Purpose says what a jail has an image for.
type Purpose int

// The purposes.
const (
	// ForJob has one user, the job, who has directories of its own in the image's root.
	ForJob Purpose = iota
	// ForUsers has all of the image's users, and root among them has a few capabilities.
	ForUsers
	// ForBuildStep is like ForUsers. The jail also gets the image as it was, to tell what has changed.
	ForBuildStep
	// ToWriteLayer and ToReadLayer have an empty root, and run only the layer server. That gets the image as
	// a descriptor: with an upper directory to fill, or beside the image without its topmost layer.
	ToWriteLayer
	ToReadLayer
)

// An ImageUse says how a jail shows an image.
type ImageUse struct {
	Purpose Purpose `json:",omitzero"`
	// OwnWorkspace keeps the workspace apart from the root in a jail ForUsers, as it always is in one ForJob.
	OwnWorkspace bool `json:",omitzero"`
	// ReadOnly keeps a jail ForJob from changing the root.
	ReadOnly bool `json:",omitzero"`
}

// HasUsers reports whether the jail has ids of its own for all of the image's users.
func (u ImageUse) HasUsers() bool { return u.Purpose != ForJob }

// IsForLayers reports whether the image is not the jail's root.
func (u ImageUse) IsForLayers() bool { return u.Purpose == ToWriteLayer || u.Purpose == ToReadLayer }
