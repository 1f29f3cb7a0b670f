package mcp

import (
	"context"
	"sync"

	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/apply"
	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/inplace"
	"github.com/agent-runner/agent-runner/rpc"
)

// A liveDir is the user's directory, when the sandbox works there and not in a workspace.
// Jobs that do nothing take its snapshots: one at the start, and one for each comparison with that.
type liveDir struct {
	mu sync.Mutex
	// watch is nil until the first call.
	watch  *inplace.Watch
	first  rpc.JobID
	before apply.Inventory
}

func (s *session) liveWorkspace(since rpc.JobID) rpc.Workspace {
	return rpc.Workspace{Path: s.Workspace.From, SnapshotStrategy: rpc.SnapshotLive, AllowSecretPaths: s.Workspace.AllowSecretPaths, Since: since}
}

// snapshotLive runs a job whose changes are those since an earlier one, if that is named.
func (s *session) snapshotLive(ctx context.Context, since rpc.JobID) (*rpc.RunJobResult, error) {
	r := &rpc.RunJobRequest{Workspace: s.liveWorkspace(since), Command: rpc.Command{Argv: []string{"true"}}, Policy: rpc.Policy{AllowedCommands: []string{"true"}}}
	if s.Workspace.Backend != nil {
		r.Backend = *s.Workspace.Backend
	}
	if s.Workspace.Limits != nil {
		r.Limits.DiskMB = s.Workspace.Limits.DiskMB
	}
	result, err := s.Client.Run(ctx, r)
	if err == nil && result.Error != nil {
		err = result.Error
	}
	return result, err
}

// enterLive readies the directory for a call. leave must follow unless it fails.
func (s *session) enterLive(c call) (leave func(), err error) {
	s.live.mu.Lock()
	defer s.live.mu.Unlock()
	if s.live.watch == nil {
		err = s.startLive(c.ctx)
	}
	return func() {
		s.live.mu.Lock()
		defer s.live.mu.Unlock()
		for _, text := range s.setAside() {
			s.notes.add(text)
		}
	}, err
}

func (s *session) startLive(ctx context.Context) error {
	result, err := s.snapshotLive(ctx, "")
	if err != nil {
		return err
	}
	watch, err := inplace.NewWatch(s.Workspace.From)
	if err != nil {
		return err
	}
	if s.live.before, err = apply.TakeInventory(s.Workspace.From); err != nil {
		return err
	}
	s.live.first, s.live.watch = result.JobID, watch
	s.mu.Lock()
	defer s.mu.Unlock()
	s.withheld, s.unmentioned = result.Withheld, result.Withheld
	return nil
}

func (s *session) setAside() []string {
	notes, err := s.live.watch.SetAside()
	if err != nil {
		notes = append(notes, err.Error())
	}
	return notes
}

// liveDiff returns what has changed in the directory since the first call, whoever has changed it.
func (s *session) liveDiff(ctx context.Context) (*rpc.Diff, error) {
	result, err := s.snapshotLive(ctx, s.live.first)
	if err != nil {
		return nil, err
	}
	return s.Client.Diff(ctx, result.JobID)
}

// finishLive looks at the directory once the sandbox has gone.
func (s *session) finishLive(ctx context.Context) (e Ending, _ error) {
	if s.live.watch == nil {
		return e, nil
	}
	e.Notes = s.setAside()
	result, err := s.snapshotLive(ctx, s.live.first)
	if err == nil {
		e.Job, e.Before = result.JobID, s.live.before
	}
	return e, err
}

// refusedFiles are the files of a sandbox that the file tools cannot reach.
type refusedFiles struct{ why error }

func (f refusedFiles) read(rpc.ReadParams) (*rpc.FileContent, error) { return nil, f.why }
func (f refusedFiles) write(rpc.WriteParams) (*rpc.FileInfo, error)  { return nil, f.why }
func (f refusedFiles) list(rpc.FilesParams) (*rpc.FileList, error)   { return nil, f.why }
func (f refusedFiles) grep(rpc.GrepParams) (*rpc.GrepResult, error)  { return nil, f.why }
