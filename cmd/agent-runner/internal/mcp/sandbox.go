package mcp

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// lifetime is how long a sandbox outlasts the latest renewal, and so a server that is killed.
	lifetime   = 30 * time.Minute
	renewEvery = lifetime / 3
	// deleteTimeout bounds how long the shutdown waits for the sandbox's latest files to reach the workspace.
	deleteTimeout = 30 * time.Second
	// workspaceTop is the workspace's path in a sandbox, except under reduced isolation.
	workspaceTop = "/workspace"
)

// A liveSandbox is the sandbox that the workspace tools share. It is made at its first use, and again if it has gone.
type liveSandbox struct {
	client  *rpc.Client
	id      rpc.SandboxID
	secrets []rpc.Secret
	ports   []rpc.PortParams
	// ownPath, unless empty, is the workspace's second path, and start the directory there that relative paths start from.
	ownPath, start string
	settings       func(rpc.WorkspaceID) rpc.SandboxSettings
	notes          *pendingNotes

	mu sync.Mutex
	// made is set while the sandbox is known to exist. mayExist is also set after a creation that got no answer.
	made, mayExist bool
	// hasGone is set from when a call finds the sandbox gone until it has been replaced.
	hasGone bool
	// readOnly is set if the autonomy level has refused the latest creation.
	readOnly bool
	// isCopy is set if the sandbox works on a copy of the workspace.
	isCopy bool
	// screened is set if the operator had every command screened when the sandbox was made.
	screened bool
}

func newLiveSandbox(o *Options, settings func(rpc.WorkspaceID) rpc.SandboxSettings, notes *pendingNotes) *liveSandbox {
	return &liveSandbox{
		client: o.Client, id: rpc.SandboxID("mcp_" + strings.ToLower(rand.Text()[:12])), secrets: o.Secrets, ports: o.Ports,
		ownPath: o.Workspace.From, start: o.Start, settings: settings, notes: notes,
	}
}

// Labels returns the metadata by which the sandboxes of servers on a workspace can be listed.
func Labels(id rpc.WorkspaceID) map[string]string {
	return map[string]string{"owner": "agent-runner mcp", "workspace": string(id)}
}

// ensure makes the sandbox unless it exists.
func (b *liveSandbox) ensure(c call) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.made {
		return nil
	}
	settings := b.settings(c.id)
	settings.Secrets, settings.Metadata = b.secrets, Labels(c.id)
	settings.Metadata["pid"] = strconv.Itoa(os.Getpid())
	// The user may come back to a dev server after hours, so the sandbox is never stopped for being idle.
	settings.IdleMS, settings.LifetimeMS = new(int64(0)), new(lifetime.Milliseconds())
	info, err := b.client.CreateSandbox(c.ctx, rpc.SandboxParams{ID: b.id, SandboxSettings: settings})
	if isAbout(err, rpc.CodeConflict, "field", "id") { // Another call has made it.
		info, err = b.client.SandboxInfo(c.ctx, b.id)
		b.hasGone = false
	}
	b.readOnly = rpc.CodeOf(err) == rpc.CodeReadOnly
	if err != nil {
		b.mayExist = b.mayExist || rpc.CodeOf(err) == ""
		return err
	}
	b.made, b.mayExist, b.screened = true, true, info.AlwaysScreened
	b.isCopy = info.Backend.Kind == rpc.Firecracker || info.Isolation.Filesystem == "landlock" || info.User != "" && info.User != rpc.JobUser
	for _, port := range b.ports {
		port.ID = b.id
		if published, err := b.client.Publish(c.ctx, port); err != nil {
			b.notes.add(fmt.Sprintf("port %d, which the user has asked for, is not published: %v", port.Port, err))
		} else {
			b.notes.add(fmt.Sprintf("the user reaches port %d at http://%s/", port.Port, published.Address))
		}
	}
	if b.hasGone {
		b.hasGone = false
		b.notes.add("the sandbox had gone, and this is a new one: the workspace and $HOME are kept, but its processes, /tmp and published ports were lost")
	}
	return nil
}

// isAbout reports whether err is the runner's, with that code and that detail.
func isAbout(err error, code rpc.Code, key, value string) bool {
	e, ok := errors.AsType[*rpc.Error](err)
	return ok && e.Code == code && e.Details[key] == value
}

// inSandbox calls a method of the sandbox. It repeats a call that was refused because the sandbox has gone, or because
// a runner that has restarted lacks the secrets.
func inSandbox[R any](c call, b *liveSandbox, method func() (*R, error)) (*R, error) {
	if err := b.ensure(c); err != nil {
		return nil, err
	}
	result, err := method()
	switch {
	case isAbout(err, rpc.CodeNotFound, "id", string(b.id)):
		b.mu.Lock()
		b.made, b.hasGone = false, true
		b.mu.Unlock()
		if err := b.ensure(c); err != nil {
			return nil, err
		}
	case isAbout(err, rpc.CodeConflict, "field", "secrets"):
		// A conflict means that another call has given them, and has started the sandbox.
		_, err := b.client.UpdateSandbox(c.ctx, rpc.SandboxUpdateParams{ID: b.id, Secrets: b.secrets})
		if err != nil && rpc.CodeOf(err) != rpc.CodeConflict {
			return nil, err
		}
	default:
		return result, err
	}
	return method()
}

func (b *liveSandbox) exists() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.made
}

func (b *liveSandbox) isScreened() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.screened
}

func (b *liveSandbox) isRefusedAsReadOnly() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.readOnly
}

// copyOut brings into the workspace what background processes have written to a copy of it.
func (b *liveSandbox) copyOut(c call) {
	b.mu.Lock()
	needed := b.made && b.isCopy
	b.mu.Unlock()
	if !needed {
		return
	}
	// The runner copies out after any call that may change files, and this one changes none.
	info, err := inSandbox(c, b, func() (*rpc.SandboxFileInfo, error) {
		return b.client.MakeSandboxDirectory(c.ctx, rpc.SandboxMkdirParams{ID: b.id, Path: "."})
	})
	if err != nil {
		b.notes.add("the workspace may lack what background processes have written since the last command: " + err.Error())
		return
	}
	b.notes.add(info.Notice)
}

// relative converts a path in the workspace to one from its top. It returns any other path as it is.
func (b *liveSandbox) relative(c call, path string) string {
	if b.start != b.ownPath && !strings.HasPrefix(path, "/") && !strings.HasPrefix(path, "~") {
		path = filepath.Join(b.start, path)
	}
	top := workspaceTop
	if b.ownPath != "" && strings.HasPrefix(path+"/", b.ownPath+"/") {
		top = b.ownPath
	}
	if strings.HasPrefix(path, "/") && !strings.HasPrefix(path, top) && b.exists() {
		if info, err := b.client.StatSandboxFile(c.ctx, rpc.SandboxStatParams{ID: b.id, Path: "."}); err == nil {
			top = strings.TrimSuffix(info.RealPath, strings.TrimPrefix(b.start, b.ownPath))
			b.notes.add(info.Notice)
		}
	}
	if path == top {
		return ""
	}
	return strings.TrimPrefix(path, top+"/")
}

// keepAlive renews the sandbox's lifetime until ctx ends.
func (b *liveSandbox) keepAlive(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(renewEvery):
		}
		if b.exists() {
			// The lifetime outlasts one renewal that fails, and a sandbox that has gone is replaced at its next use.
			_, _ = b.client.UpdateSandbox(ctx, rpc.SandboxUpdateParams{ID: b.id, LifetimeMS: new(lifetime.Milliseconds())})
		}
	}
}

// delete ends the sandbox's processes, and removes it. At the level readonly it can only stop the sandbox.
func (b *liveSandbox) delete(ctx context.Context) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.mayExist {
		return nil
	}
	ctx, stop := context.WithTimeout(ctx, deleteTimeout)
	defer stop()
	err := b.client.DeleteSandbox(ctx, b.id)
	if rpc.CodeOf(err) == rpc.CodeReadOnly {
		_, err = b.client.StopSandbox(ctx, b.id)
	}
	if err != nil && rpc.CodeOf(err) != rpc.CodeNotFound {
		return fmt.Errorf("delete the sandbox %s, which expires within %v minutes: %w", b.id, lifetime.Minutes(), err)
	}
	return nil
}
