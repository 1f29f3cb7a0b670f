package live

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/egress"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/credential"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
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
	// ClonedFrom is set in a copy of a sandbox that named that workspace. The copy has a private one in its place, even beside a drive.
	ClonedFrom rpc.WorkspaceID `json:"cloned_from,omitzero"`
	// AuthorityKey signs the certificates that the sandbox's processes trust. It is set once there have been secrets with hosts.
	AuthorityKey []byte `json:"authority_key,omitzero"`
	// Prints recognise the values of the plain secrets that the files may hold.
	Prints secret.Prints `json:"secret_prints,omitzero"`
	// Machine describes the latest machine, for as long as its processes may still be anywhere.
	Machine machineRecord `json:"machine,omitzero"`
	// StopCause is empty while the sandbox runs, and stays so if its owner dies.
	StopCause rpc.StopCause `json:"stop_cause,omitzero"`
	// Checkpoint is set in the record of one.
	Checkpoint *rpc.SandboxCheckpoint `json:"checkpoint,omitzero"`
}

// A machineRecord has what another process needs in order to take a machine over.
type machineRecord struct {
	machineLayout
	Features helperproto.Features `json:"features"`
	Paused   bool                 `json:"paused,omitzero"`
	// Saved says that a paused microVM is on the disk, and IsCopy that it has come there from another sandbox or a checkpoint.
	Saved  bool `json:"saved,omitzero"`
	IsCopy bool `json:"is_copy,omitzero"`
	// Unexchanged says that a saved microVM may have changes which its workspace lacks.
	Unexchanged bool `json:"unexchanged,omitzero"`
	// Left says that a daemon has left the machine to the next in good order.
	Left bool `json:"left,omitzero"`
}

// A machineLayout is fixed when a machine boots.
type machineLayout struct {
	ReadOnly bool `json:"read_only,omitzero"`
	// Copied says that the machine has a copy of its workspace.
	Copied bool `json:"copied,omitzero"`
	// OwnPath, unless empty, is the second path of its workspace.
	OwnPath string `json:"own_path,omitzero"`
}

func (r *record) write(dir store.SandboxDir) error {
	return store.WriteJSON(dir.Record(), r, atomicfs.Synced)
}

func (r *record) hasPrivateWorkspace() bool {
	return r.Settings.Workspace.ID == "" && (r.Drive == "" || r.ClonedFrom != "")
}

// noteSecrets prepares the record for a sandbox that is given these.
func (r *record) noteSecrets(set secret.Set) (err error) {
	plain := set.Plain()
	r.Prints.Prints = slices.Clip(r.Prints.Prints)
	r.Prints.Add(plain)
	if len(plain) < len(set) && r.AuthorityKey == nil {
		r.AuthorityKey, err = egress.NewAuthorityKey()
	}
	return err
}

// plainSecret returns the name of a secret whose value the sandbox's processes get, or "".
func (r *record) plainSecret() string {
	if plain := secret.Set(r.Settings.Secrets).Plain(); len(plain) > 0 {
		return plain[0].Env
	}
	return ""
}

func readRecord(dir store.SandboxDir) (*record, error) { return store.ReadJSON[record](dir.Record()) }

// isOver reports whether a sandbox that nobody is creating should no longer exist.
func (r *record) isOver() bool {
	return !r.Complete || r.hasExpired() && r.expiryAction() == rpc.ExpiryDelete
}

func (r *record) hasExpired() bool { return r.ExpiresAt != nil && !time.Now().Before(*r.ExpiresAt) }

func (r *record) expiryAction() rpc.ExpiryAction {
	return cmp.Or(r.Settings.OnExpiry, rpc.ExpiryDelete)
}

func (r *record) endsBefore(other *record) bool {
	return r.ExpiresAt != nil && (other.ExpiresAt == nil || r.ExpiresAt.Before(*other.ExpiresAt))
}

func (r *record) stopCause() rpc.StopCause {
	if r.Machine.Left {
		return cmp.Or(r.StopCause, rpc.StopShutdown)
	}
	return cmp.Or(r.StopCause, rpc.StopCrash)
}

// setLifetime has the sandbox end that long from now, or with zero never.
func (r *record) setLifetime(ms int64) {
	r.Settings.LifetimeMS, r.ExpiresAt = nil, nil
	if ms > 0 {
		r.Settings.LifetimeMS, r.ExpiresAt = &ms, new(store.Now().Add(milliseconds(ms)))
	}
}

func milliseconds(n int64) time.Duration { return time.Duration(n) * time.Millisecond }

// describe returns what callers are shown of a record.
func (r *record) describe(id rpc.SandboxID, hasMachine bool) *rpc.SandboxInfo {
	info := &rpc.SandboxInfo{
		ID: id, State: rpc.SandboxRunning, CreatedAt: r.CreatedAt, ExpiresAt: r.ExpiresAt, SandboxSettings: r.Settings,
		Image: r.Image.ID(), Withheld: r.Withheld, Isolation: r.Isolation, Ports: r.Ports,
	}
	switch {
	case r.Machine.Saved, hasMachine && r.Machine.Paused:
		info.State = rpc.SandboxPaused
	case !hasMachine:
		info.State, info.StopCause = rpc.SandboxStopped, r.stopCause()
	}
	info.Env = maps.Clone(info.Env)
	for name, value := range info.Env {
		info.Env[name] = credential.MaskVariable(name, value)
	}
	return info
}
