package rpc

import "context"

// A NetworkPolicy is the part of a [Policy] that can change while a sandbox runs. Its two fields are replaced together.
// With neither, the sandbox has its workspace's policy, or no network.
type NetworkPolicy struct {
	Network      Network  `json:"network,omitzero"`
	AllowedHosts []string `json:"allowed_hosts,omitzero"`
}

// PortParams are the parameters of sandbox.publish and sandbox.unpublish.
type PortParams struct {
	ID SandboxID `json:"id"`
	// Port is a TCP port on the sandbox's loopback.
	Port int `json:"port"`
	// Listen is a port of the host, such as "3000", or a loopback address with one, such as "[::1]:3000".
	// The default is any free port of 127.0.0.1.
	Listen string `json:"listen,omitzero"`
}

// JobPortParams are the parameters of job.publish. Port and Listen are as in [PortParams].
type JobPortParams struct {
	JobID  JobID  `json:"job_id"`
	Port   int    `json:"port"`
	Listen string `json:"listen,omitzero"`
}

// PublishJobPort is like Publish, for the sandbox of a job. It waits for the job to start, and the port is withdrawn when the job ends.
func (c *Client) PublishJobPort(ctx context.Context, params JobPortParams) (*PublishedPort, error) {
	return call[PublishedPort](ctx, c, "job.publish", params)
}

// A PublishedPort is a port of a sandbox that its owner can reach on the host's loopback.
type PublishedPort struct {
	Port int `json:"port"`
	// Address is such as "127.0.0.1:40123".
	Address string `json:"address"`
}

// Publish makes a port of a sandbox's loopback appear on the host's, for the caller's uid alone.
// A port that is published already keeps its address.
func (c *Client) Publish(ctx context.Context, params PortParams) (*PublishedPort, error) {
	return call[PublishedPort](ctx, c, "sandbox.publish", params)
}

// Unpublish withdraws a port, cuts its connections, and returns the address that it had.
func (c *Client) Unpublish(ctx context.Context, params PortParams) (*PublishedPort, error) {
	return call[PublishedPort](ctx, c, "sandbox.unpublish", params)
}
