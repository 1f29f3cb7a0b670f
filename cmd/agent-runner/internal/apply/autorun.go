package apply

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/autorun"
	"github.com/agent-runner/agent-runner/internal/fstree"
)

const runsByItself = "a program on your host would run it by itself"

// checkAutoRun holds back the changes to autoRun paths and to git's control paths, also where symlinks lead to those
// paths. It also holds back links that lead out of the project. existing maps the absolute path of each symlink in the
// directory to its target.
func (g *guard) checkAutoRun(changes []pending, control []string, existing map[string]string) {
	for _, dir := range control {
		entries, _ := os.ReadDir(dir) // Most control paths are files, which have no entries.
		for _, entry := range entries {
			if entry.Type() == fs.ModeSymlink {
				control = append(control, dir+"/"+entry.Name())
			}
		}
	}
	for _, p := range changes {
		if autorun.Covers(p.path, p.after.isLink()) || g.controlsBareRepository(p) {
			g.holds.add(p.path, runsByItself)
		}
	}
	// Each link that is held back changes where the others lead.
	for held := -1; held != len(g.holds); {
		held = len(g.holds)
		v := g.viewAfter(changes, existing)
		for _, view := range []*view{{g.dir, existing}, v} {
			g.holdReached(view, changes, control)
		}
		g.holdEscapes(v, changes)
	}
}

// controlsBareRepository reports whether a change creates a bare repository, or alters what an existing one runs. Git
// finds a bare repository from any directory inside it, as when a shell's prompt asks for the branch.
func (g *guard) controlsBareRepository(p pending) bool {
	for _, path := range append(slices.Collect(fstree.Parents(p.path)), p.path) {
		switch dir, name := fstree.Split(path); name {
		case "HEAD":
			if path == p.path && (!p.now.exists() || p.now.isDir()) && p.after.exists() && !p.after.isDir() {
				return true
			}
		case "config", "commondir", "hooks":
			head, err := g.Stat(fstree.Join(dir, "HEAD"))
			if err == nil && head.Kind != fstree.Dir {
				return true
			}
		}
	}
	return false
}

// viewAfter returns the symlinks that there will be once the changes that are not held back have been made.
func (g *guard) viewAfter(changes []pending, existing map[string]string) *view {
	v := &view{g.dir, maps.Clone(existing)}
	for _, p := range changes {
		if g.holds[p.path] != "" {
			continue
		}
		delete(v.links, filepath.Join(g.dir, p.path))
		if !p.after.isLink() {
			continue
		}
		var target strings.Builder
		if err := g.read.verified(&target, p.after.SHA256); err != nil {
			g.holds.add(p.path, "its target cannot be read: "+err.Error())
		}
		v.links[filepath.Join(g.dir, p.path)] = target.String()
	}
	return v
}

// holdReached holds back the changes to every path that a control path or an autoRun symlink resolves to or through.
func (g *guard) holdReached(v *view, changes []pending, control []string) {
	queue := slices.Clone(control)
	for link := range v.links {
		if path, _ := v.relative(link); autorun.Covers(path, true) {
			queue = append(queue, link)
		}
	}
	ends, passed := map[string]bool{}, map[string]bool{}
	for ; len(queue) > 0; queue = queue[1:] {
		end, trail := v.resolve(queue[0])
		for _, place := range trail {
			passed[strings.ToLower(place)] = true
		}
		if ends[strings.ToLower(end)] {
			continue
		}
		ends[strings.ToLower(end)] = true
		for link := range v.links {
			if fstree.Beneath(link, end) && fstree.Beneath(end, g.dir) {
				queue = append(queue, link)
			}
		}
	}
	for _, p := range changes {
		absolute := func(path string) string { return strings.ToLower(filepath.Join(g.dir, path)) }
		dir, _ := fstree.Split(p.path)
		reached := ends[absolute(p.path)] || ends[absolute(dir)] || passed[absolute(p.path)] && (p.after.isLink() || p.now.isLink())
		for dir := range fstree.Parents(p.path) {
			reached = reached || ends[absolute(dir)]
		}
		if reached {
			g.holds.add(p.path, runsByItself)
		}
	}
}

// holdEscapes holds back each new symlink on a path that resolves outside the directory, or into version control data.
// It also holds back the removal of a symlink on such a path, because a ".." after the link's name then leads
// elsewhere.
func (g *guard) holdEscapes(v *view, changes []pending) {
	const escapes = "leads outside the directory, or into version control data"
	isNew, goes := map[string]bool{}, map[string]bool{}
	for _, p := range changes {
		isNew[p.path] = p.after.isLink() && g.holds[p.path] == ""
		goes[p.path] = p.now.isLink() && !p.after.isLink()
	}
	for link := range v.links {
		start, _ := v.relative(link)
		_, trail := v.resolve(link)
		causes := holds{} // the changes that the path has passed through so far
		for _, place := range trail {
			switch path, inside := v.relative(place); {
			case !inside, fstree.IsVCS(path):
				for path, why := range causes {
					g.holds.add(path, why)
				}
			case isNew[path]:
				causes[path] = "it is a link that " + escapes
			case goes[path] && !isNew[start]:
				causes[path] = fmt.Sprintf("without it, the link %q %s", start, escapes)
			}
		}
	}
}

// A view is the host's file system as it would be if one directory had the given symlinks.
type view struct {
	dir   string
	links map[string]string // absolute path to target, for each symlink in dir outside version control data
}

func (v *view) relative(absolute string) (path string, inside bool) {
	path, _ = filepath.Rel(v.dir, absolute) // Both paths are absolute.
	return path, filepath.IsLocal(path)
}

// resolve returns where an absolute path leads, and every path that it passes through. None of them need exist.
func (v *view) resolve(path string) (end string, trail []string) {
	const maxLinks = 40 // as in the kernel
	end, names := "/", strings.Split(path, "/")
	for followed := 0; len(names) > 0 && followed <= maxLinks; {
		next := filepath.Join(end, names[0])
		names, trail = names[1:], append(trail, next)
		target := v.links[next]
		if path, inside := v.relative(next); !inside || fstree.IsVCS(path) {
			target, _ = os.Readlink(next) // target is empty unless next is a symlink.
		}
		if target == "" {
			end = next
			continue
		}
		if filepath.IsAbs(target) {
			end = "/"
		}
		names, followed = append(strings.Split(target, "/"), names...), followed+1
	}
	return end, trail
}
