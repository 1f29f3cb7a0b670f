package live

import (
	"cmp"
	"maps"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/credential"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/rpc"
)

// A record is sandbox.json. Its maps and lists are replaced and never changed, so copies may share them.
type record struct {
	// Complete is set once sandbox.create has done all its work. A sandbox without it was never acknowledged.
	Complete  bool       `json:"complete"`
	CreatedAt time.Time  `json:"created_at"`
	ExpiresAt *time.Time `json:"expires_at,omitzero"`
	// Settings have no secret's value and no inline file. Their backend, and the limits of the sandbox as a whole, are filled in.
	Settings rpc.SandboxSettings `json:"settings"`
	// Drive has all that a sandbox on an image writes, but for a workspace that it names. The hold on the image's layers has the same id.
	// A sandbox without a drive that names no workspace has a private one.
	Drive     helperproto.VolumeID `json:"drive,omitzero"`
	Image     *sandbox.Image       `json:"image,omitzero"`
	Withheld  []string             `json:"withheld,omitzero"`
	Isolation rpc.Isolation        `json:"isolation"`
	Ports     []rpc.PublishedPort  `json:"ports,omitzero"`
	// StopCause is empty while the sandbox runs, and stays so if its owner dies.
	StopCause rpc.StopCause `json:"stop_cause,omitzero"`
}

func readRecord(dir store.SandboxDir) (*record, error) { return store.ReadJSON[record](dir.Record()) }

// isOver reports whether a sandbox that nobody is creating should no longer exist.
func (r *record) isOver() bool {
	return !r.Complete || r.ExpiresAt != nil && !time.Now().Before(*r.ExpiresAt)
}

func (r *record) endsBefore(other *record) bool {
	return r.ExpiresAt != nil && (other.ExpiresAt == nil || r.ExpiresAt.Before(*other.ExpiresAt))
}

func (r *record) stopCause() rpc.StopCause { return cmp.Or(r.StopCause, rpc.StopCrash) }

// setLifetime has the sandbox end that long from now, or with zero never.
func (r *record) setLifetime(ms int64) {
	r.Settings.LifetimeMS, r.ExpiresAt = nil, nil
	if ms > 0 {
		r.Settings.LifetimeMS, r.ExpiresAt = &ms, new(store.Now().Add(milliseconds(ms)))
	}
}

func milliseconds(n int64) time.Duration { return time.Duration(n) * time.Millisecond }

// describe returns what callers are shown of a record.
func (r *record) describe(id rpc.SandboxID, running bool) *rpc.SandboxInfo {
	info := &rpc.SandboxInfo{
		ID: id, State: rpc.SandboxRunning, CreatedAt: r.CreatedAt, ExpiresAt: r.ExpiresAt, SandboxSettings: r.Settings,
		Image: r.Image.ID(), Withheld: r.Withheld, Isolation: r.Isolation, Ports: r.Ports,
	}
	if !running {
		info.State, info.StopCause = rpc.SandboxStopped, r.stopCause()
	}
	info.Env = maps.Clone(info.Env)
	for name, value := range info.Env {
		info.Env[name] = credential.MaskVariable(name, value)
	}
	return info
}
