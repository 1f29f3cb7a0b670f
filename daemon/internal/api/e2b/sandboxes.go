package e2b

import (
	"cmp"
	"context"
	"crypto/rand"
	"maps"
	"net/http"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// envdVersion is the version of E2B's guest whose features we have. Clients switch theirs on by it.
const envdVersion = "0.6.4"

// traitsKey is the key of a sandbox's metadata that has its traits. A sandbox without it is not shown to clients.
const traitsKey = "agent-runner.e2b"

// traits are what E2B knows of a sandbox, and the method table does not.
type traits struct {
	TemplateID string `json:"template_id"`
	Alias      string `json:"alias,omitzero"`
	habits
	AutoResume bool `json:"auto_resume,omitzero"`
	// Private says that its ports need its traffic token.
	Private bool `json:"private,omitzero"`
	// Reach is what the client has asked for.
	Reach reach `json:"reach,omitzero"`
	// TimeoutMS is the timeout that it was made with.
	TimeoutMS int64 `json:"timeout_ms,omitzero"`
	// Request is the digest of the request that made it, if that had an idempotency key.
	Request string `json:"request,omitzero"`
}

// habits pass from a template to its sandboxes, and from those to their snapshots.
type habits struct {
	Start string `json:"start,omitzero"`
	Ready string `json:"ready,omitzero"`
	// InHome says that commands start in their user's home, whatever the image's WORKDIR is.
	InHome bool `json:"in_home,omitzero"`
	// Home is set where the workspace stands in for the home of E2B's user.
	Home string `json:"home,omitzero"`
}

// A sandbox is a live one that a client has made. Its Metadata is the client's own.
type sandbox struct {
	*rpc.SandboxInfo
	traits
}

// sandboxOf returns nil for one without traits.
func sandboxOf(info *rpc.SandboxInfo) *sandbox {
	t, err := codec.Unmarshal[traits]([]byte(info.Metadata[traitsKey]))
	if err != nil {
		return nil
	}
	delete(info.Metadata, traitsKey)
	return &sandbox{info, *t}
}

// with returns a client's metadata with the traits among them.
func (t *traits) with(metadata map[string]string) map[string]string {
	text, _ := codec.Marshal(t) // They are plain data, which always encodes.
	all := map[string]string{}
	maps.Copy(all, metadata)
	all[traitsKey] = string(text)
	return all
}

// isRunning is false of a sandbox that its client or its timeout has paused. One that a restart has put to rest runs on when it is used.
func (b *sandbox) isRunning() bool { return b.ExpiresAt != nil && time.Until(*b.ExpiresAt) > 0 }

func (b *sandbox) isBeingKilled() bool {
	return b.ExpiresAt != nil && !b.isRunning() && b.OnExpiry == rpc.ExpiryDelete
}

// isAwake is true of a sandbox that can be used as it is.
func (b *sandbox) isAwake() bool { return b.isRunning() && b.State == rpc.SandboxRunning }

func (b *sandbox) state() rpc.SandboxState {
	if b.isRunning() {
		return rpc.SandboxRunning
	}
	return rpc.SandboxPaused
}

func (c client) load(ctx context.Context, id rpc.SandboxID) (*sandbox, error) {
	if !anID().MatchString(string(id)) {
		return nil, sandboxNotFound(id)
	}
	info, err := ask[rpc.SandboxInfo](ctx, c.call, "sandbox.info", rpc.SandboxIDParams{ID: id})
	if err != nil && rpc.CodeOf(err) != rpc.CodeNotFound {
		return nil, err
	}
	if err == nil {
		if b := sandboxOf(info); b != nil && !b.isBeingKilled() {
			return b, nil
		}
	}
	return nil, sandboxNotFound(id)
}

func (x exchange) id() rpc.SandboxID { return rpc.SandboxID(x.r.PathValue("id")) }

type newSandbox struct {
	TemplateID      string `json:"templateID"`
	Timeout         *int64 `json:"timeout"`
	CPUCount        *int64 `json:"cpuCount"`
	MemoryMB        *int64 `json:"memoryMB"`
	AutoPause       bool   `json:"autoPause"`
	AutoPauseMemory *bool  `json:"autoPauseMemory"`
	AutoResume      struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume"`
	// Secure has no effect: every sandbox has an access token, and clients send the one that they get.
	Secure   bool              `json:"secure"`
	Internet *bool             `json:"allow_internet_access"`
	Network  newNetwork        `json:"network"`
	Metadata map[string]string `json:"metadata"`
	EnvVars  map[string]string `json:"envVars"`

	MCP             lacking `json:"mcp"`
	IAM             lacking `json:"iam"`
	VolumeMounts    lacking `json:"volumeMounts"`
	PausedRetention lacking `json:"pausedRetentionSeconds"`
}

func (n *newSandbox) check() error {
	if _, has := n.Metadata[traitsKey]; has {
		return fault.Invalid("metadata", "the key %q is the runner's own", traitsKey)
	}
	return cmp.Or(n.Network.check(), refuseGiven(map[string]lacking{
		"mcp": n.MCP, "iam": n.IAM, "volumeMounts": n.VolumeMounts, "pausedRetentionSeconds": n.PausedRetention,
	}))
}

func (n *newSandbox) onExpiry() rpc.ExpiryAction {
	switch {
	case !n.AutoPause:
		return rpc.ExpiryDelete
	case isFalse(n.AutoPauseMemory):
		return rpc.ExpiryStop
	}
	return rpc.ExpiryPause
}

func isFalse(option *bool) bool { return option != nil && !*option }

func (x exchange) create() error {
	n, err := fromBody[newSandbox](x)
	if err != nil {
		return err
	}
	ctx := x.r.Context()
	timeout, err := timeoutOf("timeout", n.Timeout)
	if err := cmp.Or(err, n.check()); err != nil {
		return err
	}
	key, digest := x.r.Header.Get("Idempotency-Key"), ""
	if key != "" {
		text, _ := codec.Marshal(n) // What has been decoded encodes.
		digest = x.sign("request", string(text))[:16]
	}
	id := x.newID(cmp.Or(key, rand.Text()))
	done, err := x.turns.take(ctx, string(id))
	if err != nil {
		return err
	}
	defer done()
	b, err := x.load(ctx, id)
	if rpc.CodeOf(err) == rpc.CodeNotFound {
		b, err = x.launch(ctx, id, n, traits{TimeoutMS: timeout.Milliseconds(), Request: digest})
	}
	if err != nil {
		return err
	}
	if b.Request != digest {
		return fault.New(rpc.CodeConflict, "use another", "the idempotency key has made the sandbox %s, with other settings", b.ID)
	}
	return reply(x, http.StatusCreated, x.connectionTo(b))
}

// launch returns a new sandbox once it is ready, or leaves none. It fills in the other traits.
func (c client) launch(ctx context.Context, id rpc.SandboxID, n *newSandbox, t traits) (*sandbox, error) {
	timeout := time.Duration(t.TimeoutMS) * time.Millisecond
	asked := reach{Internet: n.Internet, AllowOut: n.Network.AllowOut, DenyOut: n.Network.DenyOut}
	network, err := asked.policy(&c.api.Config().E2B)
	if err != nil {
		return nil, err
	}
	from, err := c.originOf(ctx, cmp.Or(n.TemplateID, baseTemplate))
	if err != nil {
		return nil, err
	}
	t.TemplateID, t.Alias, t.habits = from.templateID, from.alias, from.Habits
	t.AutoResume, t.Private, t.Reach = n.AutoResume.Enabled, isFalse(n.Network.AllowPublicTraffic), asked
	p := from.params(id, network)
	maps.Copy(p.Env, n.EnvVars)
	p.Metadata, p.LifetimeMS, p.OnExpiry = t.with(n.Metadata), milliseconds(timeout+t.timeToStart()), n.onExpiry()
	p.Limits.CPUCount, p.Limits.MemoryMB = cmp.Or(n.CPUCount, p.Limits.CPUCount), cmp.Or(n.MemoryMB, p.Limits.MemoryMB)
	info, err := ask[rpc.SandboxInfo](ctx, c.call, "sandbox.create", p)
	if err != nil {
		return nil, from.explain(err)
	}
	if from.isBuilt {
		c.noteSpawn(ctx, from.templateID)
	}
	b := sandboxOf(info)
	start := c.prepare
	if from.Checkpoint != "" {
		start = c.startAgain
	}
	if !from.HasMemory || info.Notice != "" {
		err = start(ctx, b)
	}
	if err == nil && t.timeToStart() > 0 {
		err = c.setLifetime(ctx, id, milliseconds(timeout))
	}
	if err != nil {
		c.discard(ctx, id)
		return nil, err
	}
	return b, nil
}

// discard deletes a sandbox that no client knows of. If that fails, its lifetime ends it.
func (c client) discard(ctx context.Context, id rpc.SandboxID) {
	_ = tell(context.WithoutCancel(ctx), c.call, "sandbox.delete", rpc.SandboxIDParams{ID: id})
}

func (x exchange) kill() error {
	if !anID().MatchString(string(x.id())) {
		return sandboxNotFound(x.id())
	}
	return x.noContent(tell(x.r.Context(), x.call, "sandbox.delete", rpc.SandboxIDParams{ID: x.id()}))
}
