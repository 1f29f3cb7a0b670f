package mcp

import (
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/apply"
	"github.com/agent-runner/agent-runner/rpc"
)

// follow takes in what the user has changed in the directory. Whatever goes wrong, the call goes on with the files that the workspace has.
func (s *session) follow(c call) {
	if !s.Workspace.Follows() || s.Live {
		return
	}
	s.sandbox.copyOut(c)
	r, err := apply.Sync(c.ctx, s.Client, c.id, s.Workspace.From)
	if c.ctx.Err() != nil {
		return
	}
	var standing []string
	if err != nil {
		standing = []string{"the user's latest changes could not be taken in, so the workspace may be out of date: " + err.Error()}
		r = &rpc.SyncResult{}
	}
	if len(r.Changed) > 0 {
		s.notes.add("the user has changed these files since your last call: " + strings.Join(listed(r.Changed, strconv.Quote), ", "))
	}
	for _, text := range r.Notes {
		s.notes.add(text)
	}
	standing = append(standing, listed(r.Conflicts, func(c rpc.Conflict) string {
		return fmt.Sprintf("conflict in %q, which workspace_apply refuses until it is resolved: %s", c.Path, c.Message)
	})...)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, text := range standing {
		if !slices.Contains(s.told, text) {
			s.notes.add(text)
		}
	}
	s.told = standing
	for _, path := range r.Changed {
		if _, isSeen := s.seen[path]; isSeen {
			s.seen[path] = true
		}
	}
	if err != nil {
		return
	}
	for _, path := range r.Withheld {
		if !slices.Contains(s.withheld, path) {
			s.unmentioned = append(s.unmentioned, path)
		}
	}
	s.withheld = r.Withheld
}

// see records that the model knows a file as it is now. It reports whether the user has changed that since the model last did.
func (s *session) see(c call, name string) (hasChanged bool) {
	name = path.Clean(s.sandbox.relative(c, name))
	s.mu.Lock()
	defer s.mu.Unlock()
	hasChanged, s.seen[name] = s.seen[name], false
	return hasChanged
}
