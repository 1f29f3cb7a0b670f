package build

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/store/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/rootfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// A buildContext has the caller's files. It lists them for the first step that takes any, and reads only those that are taken.
type buildContext struct {
	*build
	workspace rpc.Workspace
	// reader has the rights with which the directory is read.
	reader auth.Caller

	isListed bool
	input    snapshot.Options
	// listed are the entries of the directory, and visible those with the request's own files, less what is ignored.
	listed, visible []fstree.Entry
	// lacking are the paths that the listing has had to leave out, and that are not ignored.
	lacking []string
}

func (b *build) newContext(sent string) (*buildContext, error) {
	p := b.params
	c := &buildContext{build: b, reader: b.caller, workspace: rpc.Workspace{Path: p.Path, Files: p.Files, AllowSecretPaths: p.AllowSecretPaths}}
	if sent != "" {
		c.reader, c.workspace.Path = auth.Caller{}, sent
	}
	if c.workspace.Path != "" {
		c.workspace.DefaultExcludes = rpc.ExcludeSecrets
	}
	return c, request.NormalizeWorkspace(&c.workspace)
}

func (c *buildContext) close() {
	if c.input.Source != nil {
		c.input.Source.Close()
	}
}

func (c *buildContext) dockerfile(ctx context.Context) ([]byte, error) {
	text, found, err := c.text(ctx, "dockerfile", c.params.Dockerfile, "Dockerfile")
	if err == nil && !found {
		return nil, fault.Invalid("dockerfile", "is required, as the context has no file named Dockerfile")
	}
	return text, err
}

// text returns the content of a field if that is given, and otherwise that of a file at the top of the context.
func (c *buildContext) text(ctx context.Context, field string, given *rpc.File, name string) (text []byte, found bool, err error) {
	switch inline, isInline := c.params.Files[name]; {
	case given != nil:
		text, found = given.Content, true
	case isInline:
		text, found = inline.Content, true
	case c.workspace.Path != "":
		if text, found, err = c.read(ctx, name); err != nil {
			return nil, false, explainContext(err)
		}
	}
	if len(text) > maxTextBytes {
		return nil, false, fault.TooLarge(field, maxTextBytes, "bytes")
	}
	return text, found, nil
}

func (c *buildContext) read(ctx context.Context, name string) (text []byte, found bool, _ error) {
	source, err := c.workspaces.OpenProject(ctx, c.reader, c.workspace.Path)
	if err != nil {
		return nil, false, err
	}
	defer source.Close()
	listing, err := source.List(fstree.Filter{Include: fstree.Globs{name}})
	i, found := fstree.Find(listing.Entries, name)
	switch {
	case err != nil || !found:
		return nil, false, err
	case listing.Entries[i].Kind != fstree.File || listing.Entries[i].Size > maxTextBytes:
		return nil, false, fmt.Errorf("%s is no regular file of at most %d MiB", name, maxTextBytes>>20)
	}
	err = source.ReadEach([]string{name}, func(_ int, content io.Reader) (err error) {
		if found = content != nil; found {
			text, err = io.ReadAll(io.LimitReader(content, maxTextBytes+1))
		}
		return err
	})
	return text, found, err
}

func explainContext(err error) error {
	explained := auth.ExplainRead(err, "check the path of the context, and that you can read it; .dockerignore leaves files out")
	if explained.Code == rpc.CodeSnapshotFailed {
		explained.Message = "cannot read the context: " + explained.Message
	}
	return explained
}

func (c *buildContext) list(ctx context.Context) error {
	text, _, err := c.text(ctx, "dockerignore", c.params.Dockerignore, ".dockerignore")
	if err != nil {
		return err
	}
	patterns, err := ignorefile.ReadAll(bytes.NewReader(plainText(text)))
	if err != nil {
		return fault.Invalid("dockerignore", "%v", err)
	}
	if c.input, err = c.workspaces.InputOf(ctx, c.reader, &c.workspace); err != nil {
		return explainContext(err)
	}
	matcher, err := patternmatcher.New(patterns)
	if err != nil {
		return fault.Invalid("dockerignore", "%v", err)
	}
	if c.input.Source != nil {
		c.input.Filter.Exclude, c.input.Filter.SkipUnreadable = certainlyIgnored(patterns), true
		listing, err := c.input.Source.List(c.input.Filter)
		if err == nil && len(listing.Excluded) >= fstree.MaxExcluded { // The list ends there.
			err = fmt.Errorf("%d or more paths in it cannot be read, such as %q", fstree.MaxExcluded, listing.Excluded[0])
		}
		if err != nil {
			return explainContext(err)
		}
		c.listed = listing.Entries
		c.lacking = slices.DeleteFunc(listing.Excluded, func(name string) bool {
			ignored, _ := matcher.MatchesOrParentMatches(name) // withoutIgnored reports a bad pattern.
			return ignored
		})
	}
	all, err := snapshot.Overlay(c.listed, c.input.Overlay, time.Now())
	if err != nil {
		return explainContext(err)
	}
	if c.visible, err = withoutIgnored(ctx, all, matcher); err != nil {
		return fault.Invalid("dockerignore", "%v", err)
	}
	c.isListed = true
	return nil
}

// certainlyIgnored returns the patterns that mean the same as globs, and that no later one makes an exception to. No walk need enter those.
func certainlyIgnored(patterns []string) (globs fstree.Globs) {
	for _, pattern := range patterns {
		if strings.HasPrefix(pattern, "!") {
			globs = nil
		} else if !strings.ContainsAny(strings.TrimPrefix(pattern, "**/"), `*?[]{}\`) && pattern != "." {
			globs = append(globs, pattern)
		}
	}
	return globs
}

func withoutIgnored(ctx context.Context, entries []fstree.Entry, matcher *patternmatcher.PatternMatcher) ([]fstree.Entry, error) {
	wanted := map[string]bool{}
	for _, e := range entries {
		ignored, err := matcher.MatchesOrParentMatches(e.Path)
		if err = cmp.Or(err, context.Cause(ctx)); err != nil {
			return nil, err
		}
		if !ignored {
			want(wanted, e.Path)
		}
	}
	return only(entries, wanted), nil
}

// want adds a path to a set, with the directories above it.
func want(wanted map[string]bool, name string) {
	for ; name != "" && !wanted[name]; name, _ = fstree.Split(name) {
		wanted[name] = true
	}
}

func only(entries []fstree.Entry, wanted map[string]bool) []fstree.Entry {
	return fstree.Without(slices.Clone(entries), func(e *fstree.Entry) bool { return !wanted[e.Path] })
}

// beneath returns the entries in a directory, at any depth. The top is "".
func beneath(entries []fstree.Entry, dir string) []fstree.Entry {
	if dir == "" {
		return entries
	}
	first, _ := fstree.Find(entries, dir)
	end := first + 1
	for end < len(entries) && fstree.Beneath(entries[end].Path, dir) {
		end++
	}
	return entries[min(first+1, len(entries)):min(end, len(entries))]
}

// resolve returns the path that a name leads to, with the context as the root for its symlinks. The top is "".
func (c *buildContext) resolve(name string) (resolved string, found bool) {
	resolved, found = rootfs.Resolve(name, func(name string) (target string, found bool) {
		if i, found := fstree.Find(c.visible, name[1:]); found {
			return c.visible[i].Target, true
		}
		return "", name == "/"
	})
	return strings.TrimPrefix(resolved, "/"), found
}

func (c *buildContext) namesIn(dir string) (names []string) {
	dir, found := c.resolve(dir)
	for _, e := range beneath(c.visible, dir) {
		if parent, name := fstree.Split(e.Path); found && parent == dir {
			names = append(names, name)
		}
	}
	return names
}

// sourcesOf returns what the sources of a COPY stand for.
func (c *buildContext) sourcesOf(ctx context.Context, patterns []string) (sources []source, _ error) {
	if !c.isListed && len(patterns) > 0 {
		if err := c.list(ctx); err != nil {
			return nil, err
		}
	}
	for _, pattern := range patterns {
		names, err := rootfs.Glob(pattern, c.namesIn)
		if err != nil {
			return nil, refuse("", "%v", err)
		}
		for _, name := range names {
			resolved, found := c.resolve(name)
			if !found {
				return nil, fault.New(rpc.CodeBuildFailed, "check its name, that you can read it, and .dockerignore; a path or a symlink must stay within the context", "the context has no %.200q", name[1:])
			}
			sources = append(sources, source{name: path.Base(name), path: resolved})
		}
	}
	return sources, nil
}

// checkReadable refuses sources that would arrive only in part.
func (c *buildContext) checkReadable(sources []source) error {
	for _, name := range c.lacking {
		if slices.ContainsFunc(sources, func(s source) bool { return s.path == "" || fstree.Beneath(name, s.path) }) {
			return fault.New(rpc.CodeSnapshotFailed, "add it to .dockerignore", "%.200q of the context cannot be read, or is a store of runs", name)
		}
	}
	return nil
}
