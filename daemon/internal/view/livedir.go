package view

import (
	"context"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace"
	"github.com/agent-runner/agent-runner/daemon/internal/workspace/gitdirs"
	"github.com/agent-runner/agent-runner/internal/autorun"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/jail/layout"
	"github.com/agent-runner/agent-runner/rpc"
)

// A LiveDir is a directory of the host that a sandbox works in directly, with what the sandbox is kept from there.
type LiveDir struct{ mounts []wanted }

// A survey finds what to cover, from a snapshot of the directory.
type survey struct {
	dir    string
	files  *snapshot.Snapshot
	covers map[string]guestproto.Cover // by path in the snapshot
}

// Survey reads a request's directory with the caller's rights, and has take store a snapshot of it. The LiveDir
// hides what that withholds, and protects what the host would run by itself.
func Survey(ctx context.Context, workspaces *workspace.Service, caller auth.Caller, r *rpc.RunJobRequest, w *rpc.Workspace,
	take func(snapshot.Options) (*snapshot.Snapshot, error),
) (*LiveDir, error) {
	dir := path.Clean(w.Path)
	if r.Backend.Kind == rpc.Firecracker { // Open refuses it, and no snapshot need be taken for that.
		return &LiveDir{[]wanted{{Source: helperproto.Source{Path: dir}, field: "workspace.snapshot_strategy"}}}, nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	source, err := workspaces.OpenProject(ctx, caller, dir)
	if err != nil {
		return nil, err
	}
	defer source.Close()
	o := workspace.OptionsFor(w, source)
	o.Exposed = true
	files, err := take(o)
	if err != nil {
		return nil, err
	}
	return newLiveDir(dir, source, files, r.Policy.WritePolicy != rpc.WriteReadOnly)
}

func newLiveDir(dir string, source *gitdirs.Source, files *snapshot.Snapshot, writable bool) (*LiveDir, error) {
	s := survey{dir, files, map[string]guestproto.Cover{}}
	if err := s.protectAutoRun(); err != nil {
		return nil, err
	}
	if err := s.hideCredentials(source); err != nil {
		return nil, err
	}
	byDir := map[string][]guestproto.Cover{dir: nil}
	for _, g := range source.Grafts { // The snapshot has not looked into what other work trees keep there.
		byDir[g.CommonDir] = []guestproto.Cover{{Path: "modules"}, {Path: "worktrees", Kind: guestproto.CoverReadOnly}}
		if g.GitDir != g.CommonDir {
			byDir[g.GitDir] = []guestproto.Cover{{Path: "modules"}, {Path: "commondir", Kind: guestproto.CoverReadOnly}, {Path: "gitdir", Kind: guestproto.CoverReadOnly}}
		}
		s.covers[g.At] = guestproto.Cover{Kind: guestproto.CoverReadOnly}
	}
	for _, name := range slices.SortedFunc(maps.Keys(s.covers), fstree.Compare) {
		cover := s.covers[name]
		at, inside := source.Locate(name)
		if cover.Kind == guestproto.CoverForbidden {
			at, inside = source.Locate(path.Dir(name) + "/HEAD")
			inside = path.Join(path.Dir(inside), path.Base(name))
		}
		cover.Path = inside
		if at != "" && !slices.ContainsFunc(byDir[at], func(c guestproto.Cover) bool { return c.Path == cover.Path }) {
			byDir[at] = append(byDir[at], cover)
		}
	}
	live := &LiveDir{}
	for _, at := range slices.Sorted(maps.Keys(byDir)) {
		m := guestproto.Mount{Target: at, Guarded: true, Covers: byDir[at]}
		if at == dir {
			m.Target = layout.WorkspacePath
		}
		live.mounts = append(live.mounts, wanted{Source: helperproto.Source{Path: at, Writable: writable}, Mount: m, field: "workspace.path"})
	}
	return live, nil
}

func (s *survey) text(name string) (string, error) {
	e := s.files.Find(name)
	if e == nil || e.Kind != fstree.File {
		return "", nil
	}
	content, err := s.files.Open(e)
	if err != nil {
		return "", err
	}
	defer content.Close()
	text, err := io.ReadAll(content)
	return string(text), err
}

// hideCredentials covers each file that the snapshot lacks, or has only in part. Git must not take a stand-in for the job's work:
// it cannot read that of a tracked file, and ignores the others.
func (s *survey) hideCredentials(source fstree.Source) error {
	questions := slices.Clone(s.files.Absent)
	for _, name := range s.files.Absent { // It may be a directory with tracked files.
		questions = append(questions, name+"/")
	}
	statuses, err := source.GitStatus(questions)
	if err != nil {
		return err
	}
	var ignored strings.Builder
	for i, name := range s.files.Absent {
		s.covers[name] = guestproto.Cover{}
		if statuses[i].Tracked || statuses[len(s.files.Absent)+i].Tracked {
			s.covers[name] = guestproto.Cover{Kind: guestproto.CoverUnreadable}
		} else if !statuses[i].Ignored && !strings.Contains(name, "\n") {
			ignored.WriteString("/" + globSpecials.Replace(name) + "\n")
		}
	}
	for _, name := range s.files.Stripped {
		cover := guestproto.Cover{}
		if cover.Text, err = s.text(name); err != nil {
			return err
		}
		_, isProtected := s.covers[name]
		if !fstree.IsVCS(name) {
			cover.Kind = guestproto.CoverUnreadable
		} else if !isProtected { // Git adds to its logs.
			cover.Kind = guestproto.CoverScratch
		}
		s.covers[name] = cover
	}
	if ignored.Len() > 0 {
		const exclude = ".git/info/exclude"
		own, err := s.text(exclude)
		s.covers[exclude] = guestproto.Cover{Text: own + "\n" + ignored.String()}
		return err
	}
	return nil
}

var globSpecials = strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`, " ", `\ `)

// protectAutoRun makes read-only the settings of agents and editors, and what git runs.
func (s *survey) protectAutoRun() error {
	for i := range s.files.Entries {
		e := &s.files.Entries[i]
		switch dir, name := fstree.Split(e.Path); {
		case name == "HEAD" && (s.has(dir, "objects") || s.has(dir, "commondir")):
			if err := s.protectRepository(dir); err != nil {
				return err
			}
		case name == ".git" && e.Kind != fstree.Dir, autorun.IsLive(e):
			s.protect(e.Path)
		}
	}
	return nil
}

func (s *survey) has(dir, name string) bool { return s.files.Find(fstree.Join(dir, name)) != nil }

func (s *survey) protectRepository(gitDir string) error {
	for _, name := range []string{"hooks", "commondir", "gitdir", "objects/info/alternates"} {
		s.protect(fstree.Join(gitDir, name))
	}
	if !s.has(gitDir, "commondir") { // It would lead git to another configuration at once.
		s.covers[fstree.Join(gitDir, "commondir")] = guestproto.Cover{Kind: guestproto.CoverForbidden}
	}
	workTree, _ := fstree.Split(gitDir)
	configs := []string{fstree.Join(gitDir, "config"), fstree.Join(gitDir, "config.worktree")}
	for i := 0; i < len(configs); i++ {
		s.protect(configs[i])
		text, err := s.text(configs[i])
		if err != nil {
			return err
		}
		for setting := range gitrepo.Settings(text) {
			if setting.Section == "core" && setting.Key == "worktree" {
				workTree = s.resolve(gitDir, setting.Value)
			}
			included, programs := autorun.NamedByGit(setting.Name(), setting.Value)
			if name := s.resolve(path.Dir(configs[i]), included); included != "" && !slices.Contains(configs, name) {
				configs = append(configs, name)
			}
			for _, program := range programs {
				if e := s.files.Find(s.resolve(workTree, program)); e != nil && (e.Kind != fstree.Dir || setting.Key == "hookspath") {
					s.protect(e.Path)
				}
			}
		}
	}
	return nil
}

// resolve returns the path in the snapshot of a name from one of its directories, or "" if that lies outside.
func (s *survey) resolve(from, name string) string {
	inside, found := strings.CutPrefix(gitrepo.Resolve(path.Join(s.dir, from), name), s.dir+"/")
	if !found {
		return ""
	}
	return inside
}

// protect makes a path read-only, with what the symlinks at it, above it and beneath it lead to.
func (s *survey) protect(name string) {
	if _, done := s.covers[name]; done || name == "" {
		return
	}
	first, found := fstree.Find(s.files.Entries, name)
	if !found {
		for dir := range fstree.Parents(name) {
			if e := s.files.Find(dir); e != nil && e.Kind == fstree.Symlink {
				s.protect(dir)
			}
		}
		return
	}
	s.covers[name] = guestproto.Cover{Kind: guestproto.CoverReadOnly}
	for _, e := range s.files.Entries[first:] {
		if e.Path != name && !fstree.Beneath(e.Path, name) {
			break
		}
		if e.Kind == fstree.Symlink {
			s.protect(s.resolve(path.Dir(e.Path), e.Target))
		}
	}
}
