// Package gitdirs gives the copy of a linked work tree or a submodule a repository of its own.
//
// Such a work tree has a file .git that names a directory elsewhere. In the copy, that file becomes
// an ordinary .git directory, so git works on every backend and in a replay.
package gitdirs

import (
	"bytes"
	"errors"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
)

// maxText bounds the files of git's that are read here.
const maxText = 4 << 20

// A Source is a directory of the host, with the repositories that its .git files lead out to.
type Source struct {
	fstree.Source
	dir  string
	open func(dir string) (fstree.Source, error)
	// Grafts are those that List has found.
	Grafts []*Graft
	opened []fstree.Source
}

// A Graft is a repository that takes the place of a .git file.
type Graft struct {
	// At is the path of that file. GitDir is the host's directory that it names, and CommonDir has what work trees share. The two may be the same.
	At, GitDir, CommonDir string
	origins               map[string]origin // by path in the copy
}

// An origin says where a file of a Graft is on the host. One with no source is made up, and holds text.
type origin struct {
	source    fstree.Source
	dir, path string
	text      string
}

// New takes over the source of the directory dir. open opens another directory with the same rights.
func New(source fstree.Source, dir string, open func(dir string) (fstree.Source, error)) *Source {
	return &Source{Source: source, dir: path.Clean(dir), open: open}
}

// Close implements fstree.Source.
func (s *Source) Close() error {
	err := s.Source.Close()
	for _, other := range s.opened {
		err = errors.Join(err, other.Close())
	}
	return err
}

// List implements fstree.Source. A .git file stays as it is if its repository cannot be read, or does not name the work tree as its own.
func (s *Source) List(filter fstree.Filter) (fstree.Listing, error) {
	listing, err := s.Source.List(filter)
	if err != nil || !filter.KeepDerived {
		return listing, err
	}
	var added []fstree.Entry
	for i := range listing.Entries {
		e := &listing.Entries[i]
		if e.Kind != fstree.File || e.Path != ".git" && !strings.HasSuffix(e.Path, "/.git") {
			continue
		}
		if entries := s.graft(e.Path, listing.Entries); entries != nil {
			*e = fstree.Entry{Path: e.Path, Kind: fstree.Dir, Mode: fstree.UsualMode(fstree.Dir, false), MTime: e.MTime}
			added = append(added, fstree.Without(entries, func(e *fstree.Entry) bool { return !filter.Selects(e.Path) })...)
		}
	}
	if added != nil {
		listing.Entries = append(listing.Entries, added...)
		slices.SortFunc(listing.Entries, byPath)
	}
	return listing, nil
}

func byPath(a, b fstree.Entry) int { return fstree.Compare(a.Path, b.Path) }

// A listed is a directory of git's that has been listed.
type listed struct {
	fstree.Source
	dir     string
	entries []fstree.Entry
}

// gitFilter leaves out the repositories of other work trees. Those of submodules get grafts of their own.
var gitFilter = fstree.Filter{KeepDerived: true, AllowSecrets: []string{"**"}, Exclude: []string{"worktrees", "modules", "**/*.lock"}}

func (s *Source) list(dir string) (listed, error) {
	source, err := s.open(dir)
	if err != nil {
		return listed{}, err
	}
	s.opened = append(s.opened, source)
	listing, err := source.List(gitFilter)
	return listed{source, dir, listing.Entries}, err
}

// readText returns a small file's content, or "" if it cannot be read.
func readText(source fstree.Source, name string) (text string) {
	_ = source.ReadEach([]string{name}, func(_ int, content io.Reader) error { // A source that has failed does so again at the next call.
		data, _ := io.ReadAll(io.LimitReader(content, maxText))
		text = string(data)
		_, _ = io.Copy(io.Discard, content)
		return nil
	})
	return text
}

// graft returns the entries that go beneath a .git file's path, or nil. project is all that the directory has.
func (s *Source) graft(at string, project []fstree.Entry) []fstree.Entry {
	workTree := path.Dir(path.Join(s.dir, at))
	named, found := strings.CutPrefix(readText(s.Source, at), "gitdir: ")
	gitDir := gitrepo.Resolve(workTree, named)
	if !found || gitDir == s.dir || fstree.Beneath(gitDir, s.dir) {
		return nil
	}
	own, err := s.list(gitDir)
	if err != nil || !own.isOutside(project) || !own.belongsTo(workTree) {
		return nil
	}
	g := &Graft{At: at, GitDir: gitDir, CommonDir: gitrepo.Resolve(gitDir, readText(own, "commondir")), origins: map[string]origin{}}
	byName := map[string]fstree.Entry{}
	add := func(from listed, under string, takes func(name string) bool) {
		for _, e := range from.entries {
			if name := e.Path; takes(name) {
				e.Path, e.Link = path.Join(at, under, name), ""
				if e.Kind == fstree.Dir || isConfig(name) { // The copy's is not what the stamp stands for.
					e.Stamp = fstree.Stamp{}
				}
				byName[e.Path], g.origins[e.Path] = e, origin{source: from.Source, dir: from.dir, path: name}
			}
		}
	}
	if g.CommonDir != gitDir {
		common, err := s.list(g.CommonDir)
		if err != nil || path.Dir(gitDir) != g.CommonDir+"/worktrees" || !common.has("HEAD") || !common.has("objects") {
			return nil
		}
		if common.has("reftable") { // Two stacks of tables cannot be made one, so they stay apart.
			const under = "common"
			add(common, under, func(name string) bool { return name != "index" })
			byName[at+"/"+under] = fstree.Entry{Path: at + "/" + under, Kind: fstree.Dir, Mode: fstree.UsualMode(fstree.Dir, false)}
			byName[at+"/commondir"] = fstree.Entry{Path: at + "/commondir", Kind: fstree.File, Mode: fstree.UsualMode(fstree.File, false)}
			g.origins[at+"/commondir"] = origin{text: under + "\n"}
		} else {
			add(common, "", isShared)
		}
	}
	add(own, "", func(name string) bool { return name != "commondir" && name != "gitdir" && name != "locked" })
	s.Grafts = append(s.Grafts, g)
	var entries []fstree.Entry
	for _, e := range byName {
		entries = append(entries, e)
	}
	slices.SortFunc(entries, byPath)
	return entries
}

func (l listed) has(name string) bool {
	_, found := fstree.Find(l.entries, name)
	return found
}

// isOutside reports whether a git directory has a HEAD that is none of the project's files, as it would be through a symlink.
// Jobs write the project, so it could vouch for anything.
func (l listed) isOutside(project []fstree.Entry) bool {
	i, found := fstree.Find(l.entries, "HEAD")
	return found && l.entries[i].Kind == fstree.File && !slices.ContainsFunc(project, func(e fstree.Entry) bool {
		return e.Stamp.Ino == l.entries[i].Stamp.Ino && e.Stamp.Dev == l.entries[i].Stamp.Dev
	})
}

// belongsTo reports whether a git directory names the work tree. A project's own word is not enough: it could name any of the caller's repositories.
func (l listed) belongsTo(workTree string) bool {
	if back := readText(l, "gitdir"); back != "" {
		return gitrepo.Resolve(l.dir, back) == path.Join(workTree, ".git")
	}
	for setting := range gitrepo.Settings(readText(l, "config") + "\n" + readText(l, "config.worktree")) {
		if setting.Section == "core" && setting.Key == "worktree" && gitrepo.Resolve(l.dir, setting.Value) == workTree {
			return true
		}
	}
	return false
}

var (
	// shared are the parts of a repository that all its work trees have, as git's own list has them, and those of LFS.
	shared    = fstree.Globs{"{branches,common,config,hooks,info,lfs,logs,objects,packed-refs,refs,remotes,rr-cache,shallow}"}
	notShared = fstree.Globs{"info/sparse-checkout", "logs/HEAD", "{,logs/}refs/{bisect,rewritten,worktree}"}
)

func isShared(name string) bool { return shared.Match(name) && !notShared.Match(name) }

func isConfig(name string) bool { return name == "config" || name == "config.worktree" }

// withoutPlace removes the settings that say where the work tree is. In the copy, it is the directory above.
func withoutPlace(config string) string {
	var kept strings.Builder
	done := 0
	for setting := range gitrepo.Settings(config) {
		if setting.Section == "core" && (setting.Key == "worktree" || setting.Key == "bare") {
			kept.WriteString(config[done:setting.Start])
			done = setting.End
		}
	}
	return kept.String() + config[done:]
}

func (s *Source) originOf(name string) origin {
	for _, g := range s.Grafts {
		if o, found := g.origins[name]; found {
			return o
		}
	}
	return origin{source: s.Source, dir: s.dir, path: name}
}

// Locate returns the directory of the host that has a path of the copy, and the path from there. dir is empty for a file that the host lacks.
func (s *Source) Locate(name string) (dir, inside string) {
	o := s.originOf(name)
	return o.dir, o.path
}

// ReadEach implements fstree.Source.
func (s *Source) ReadEach(paths []string, use func(int, io.Reader) error) error {
	if len(s.Grafts) == 0 {
		return s.Source.ReadEach(paths, use)
	}
	for first := 0; first < len(paths); {
		o := s.originOf(paths[first])
		run := []string{o.path} // the next paths that one source has
		for o.source != nil && first+len(run) < len(paths) && s.originOf(paths[first+len(run)]).source == o.source {
			run = append(run, s.originOf(paths[first+len(run)]).path)
		}
		if err := s.readRun(o, run, func(i int, content io.Reader) error { return use(first+i, content) }); err != nil {
			return err
		}
		first += len(run)
	}
	return nil
}

func (s *Source) readRun(from origin, paths []string, use func(int, io.Reader) error) error {
	if from.source == nil {
		return use(0, strings.NewReader(from.text))
	}
	return from.source.ReadEach(paths, func(i int, content io.Reader) error {
		if from.source == s.Source || !isConfig(paths[i]) {
			return use(i, content)
		}
		var text bytes.Buffer
		if _, err := text.ReadFrom(io.LimitReader(content, maxText)); err != nil {
			return use(i, content) // It fails in the same way.
		}
		return use(i, io.MultiReader(strings.NewReader(withoutPlace(text.String())), content))
	})
}

// GitStatus implements fstree.Source. It names a graft's index, for the paths of its work tree.
func (s *Source) GitStatus(paths []string) ([]gitrepo.Status, error) {
	statuses, err := s.Source.GitStatus(paths)
	for i := range statuses {
		if !statuses[i].Versioned || statuses[i].Index != "" {
			continue
		}
		deepest := ""
		for _, g := range s.Grafts {
			if workTree, _ := fstree.Split(g.At); (workTree == "" || fstree.Beneath(paths[i], workTree)) && len(g.At) > len(deepest) {
				deepest, statuses[i].Index = g.At, g.At+"/index"
			}
		}
	}
	return statuses, err
}
