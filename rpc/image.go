package rpc

import (
	"context"
	"encoding/json"
	"io"
	"time"
)

// JobUser is the one user of a sandbox without root: uid 1000, with a home and a /tmp of its own.
const JobUser = "job"

// NotifyProgress has a [Progress], which tells how far a pull or a build has come.
const NotifyProgress = "image.progress"

// Progress is a notification of long work on an image. One may be left out when the next follows soon.
type Progress struct {
	// RequestID is the JSON-RPC id of the call.
	RequestID json.RawMessage `json:"request_id,omitzero"`
	// Step is a phrase for a person, such as "pulling python:3: layer 2 of 5".
	Step string `json:"step"`
	// Done and Total count the step's bytes. Total is 0 if it is unknown.
	Done  int64 `json:"done,omitzero"`
	Total int64 `json:"total,omitzero"`
}

// An ImageOrigin says where an image has come from, and so whose it is.
type ImageOrigin string

// The origins, in the order in which a name is looked up.
const (
	ImageBuilt    ImageOrigin = "built"    // by the caller, for itself
	ImageImported ImageOrigin = "imported" // by the operator, for every caller
	ImagePulled   ImageOrigin = "pulled"   // from a registry, for every caller
)

// ImageInfo describes an image.
type ImageInfo struct {
	Digest Digest      `json:"digest"`
	Names  []string    `json:"names"`
	Origin ImageOrigin `json:"origin"`
	// SizeBytes is the room that its layers take, though other images may have them too.
	SizeBytes int64     `json:"size_bytes"`
	CreatedAt time.Time `json:"created_at"`
}

// ImageList is the result of image.list.
type ImageList struct {
	Images []ImageInfo `json:"images"`
	// UsedBytes counts each layer once that the caller has built or pulled, or builds on. It may reach QuotaBytes.
	UsedBytes  int64 `json:"used_bytes"`
	QuotaBytes int64 `json:"quota_bytes"`
}

// ImageParams are the parameters of image.export.
type ImageParams struct {
	// Image is as in a [Backend].
	Image string `json:"image"`
}

// ImagePullParams are the parameters of image.pull.
type ImagePullParams struct {
	// Image is a registry reference.
	Image string `json:"image"`
	// Stream asks for notifications of progress.
	Stream bool `json:"stream,omitzero"`
}

// ImageRemoveParams are the parameters of image.remove. Set either field.
type ImageRemoveParams struct {
	// Image is a name or a digest. An image that has other names too loses only this one, unless it is a digest.
	Image string `json:"image,omitzero"`
	// Unused removes the caller's images that have no name, and the cached steps that no other has.
	Unused bool `json:"unused,omitzero"`
}

// ImageRemoval is the result of image.remove.
type ImageRemoval struct {
	Removed []Digest `json:"removed"`
	// Untagged is set if the image has lost that name, and stays under another.
	Untagged string `json:"untagged,omitzero"`
}

// ImageBuildParams are the parameters of image.build. Only Name is required, with a Dockerfile here or in the context.
type ImageBuildParams struct {
	// Name is the new image's, such as "app:1". An earlier image of the caller's loses it.
	Name string `json:"name"`
	// OtherNames are given to the image in the same way.
	OtherNames []string `json:"other_names,omitzero"`
	// Path and Files are the context that COPY and ADD take from. They and AllowSecretPaths are as in a [Workspace].
	Path             string          `json:"path,omitzero"`
	Files            map[string]File `json:"files,omitzero"`
	AllowSecretPaths []string        `json:"allow_secret_paths,omitzero"`
	// Dockerfile and Dockerignore take the place of the context's Dockerfile and .dockerignore.
	Dockerfile   *File `json:"dockerfile,omitzero"`
	Dockerignore *File `json:"dockerignore,omitzero"`
	// Args has the values for ARG. Like any variable of a job, they are stored with each RUN's record.
	Args map[string]string `json:"args,omitzero"`
	// Target names the stage to build. The default is the last.
	Target string `json:"target,omitzero"`
	// NoCache runs every step anew.
	NoCache bool `json:"no_cache,omitzero"`
	// Backend, Policy, Secrets and Limits are those of each RUN. The default backend is Container.
	Backend Backend       `json:"backend,omitzero"`
	Policy  NetworkPolicy `json:"policy,omitzero"`
	Secrets []Secret      `json:"secrets,omitzero"`
	Limits  Limits        `json:"limits,omitzero"`
	// Stream asks for notifications: of each step, and those of each RUN's job.
	Stream bool `json:"stream,omitzero"`
}

// ImageBuild is the result of image.build.
type ImageBuild struct {
	ImageInfo
	Steps []BuildStep `json:"steps"`
	// Warnings name each RUN that has succeeded though it was refused a host, and the Args that no ARG has taken.
	Warnings []string `json:"warnings,omitzero"`
}

// A BuildStep is an instruction that changes files.
type BuildStep struct {
	Line   int  `json:"line"`
	Cached bool `json:"cached,omitzero"`
	// JobID is set for a RUN that was not cached.
	JobID JobID `json:"job_id,omitzero"`
}

// ListImages returns the images that the caller may use without a pull.
func (c *Client) ListImages(ctx context.Context) (*ImageList, error) {
	return call[ImageList](ctx, c, "image.list", struct{}{})
}

// PullImage pulls an image, or what its tag has moved to. It sets params.Stream if events has Progress.
func (c *Client) PullImage(ctx context.Context, params ImagePullParams, events Events) (*ImageInfo, error) {
	params.Stream = events.Progress != nil
	return callWithEvents[ImageInfo](ctx, c, "image.pull", params, events)
}

// BuildImage runs a Dockerfile. If ctx ends first, the build is cancelled. BuildImage sets params.Stream if events has a callback.
func (c *Client) BuildImage(ctx context.Context, params ImageBuildParams, events Events) (*ImageBuild, error) {
	params.Stream = events.Started != nil || events.Output != nil || events.Progress != nil
	return callWithEvents[ImageBuild](ctx, c, "image.build", params, events)
}

// RemoveImage removes images that the caller has built or pulled. Sandboxes that are on one keep it.
func (c *Client) RemoveImage(ctx context.Context, params ImageRemoveParams) (*ImageRemoval, error) {
	return call[ImageRemoval](ctx, c, "image.remove", params)
}

// ExportImage writes an image to w, as a tar of an OCI layout. After an error, what w has received is incomplete.
func (c *Client) ExportImage(ctx context.Context, image string, w io.Writer) (*Transfer, error) {
	return download(ctx, c, "image.export", ImageParams{image}, w)
}
