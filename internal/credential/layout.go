package credential

import (
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/fstree"
)

// A Zone is a kind of directory, which decides how the files beneath it are examined.
type Zone uint8

// The zones.
const (
	// Project is the zone of everything that the user writes.
	Project Zone = iota
	// A Cache is written by a tool, so neither a file's permissions nor Weak evidence count there.
	Cache
	// Packages is the zone of other people's published code, whose keys are test data. Only secret paths count there.
	Packages
	// GitData is a git directory, whose files are copied without their credentials.
	GitData
	// GitObjects is the part of a git directory that holds the history, which is copied unchanged.
	GitObjects
)

// packageDirs lists the directories into which package managers install, by name or by parent and name.
var packageDirs = set(`node_modules bower_components jspm_packages site-packages dist-packages __pypackages__ __pycache__ .eggs .pnpm-store
	.yarn/cache .yarn/unplugged .yarn/releases vendor/bundle vendor/cache .terraform/providers .terraform/modules .m2/repository .gradle/caches
	.gradle/wrapper .cargo/registry .nuget/packages .build/checkouts Carthage/Checkouts .pub-cache`)

// packageMarkers lists the files that show a directory with a more common name to be a package manager's.
var packageMarkers = map[string][]string{"vendor": {"modules.txt", "autoload.php"}, "Pods": {"Manifest.lock"}, "mod": {"cache/download"}}

// A Layout assigns a zone to each file of a tree. It is not safe for concurrent use.
type Layout struct {
	entries []fstree.Entry
	top     string // the name of the tree's own directory
	dirs    map[string]place
	// lastDir and lastPlace save a lookup for all but the first file of a directory.
	lastDir   string
	lastPlace place
}

type place struct {
	zone Zone
	// venv is the path, with a trailing slash, of the Python virtual environment that the directory is or lies in.
	venv string
}

// NewLayout returns the Layout of a directory that is named top. Its entries must not change while the Layout is in use.
func NewLayout(top string, entries []fstree.Entry) *Layout {
	l := &Layout{entries: entries, top: top, dirs: map[string]place{}}
	if l.isGitDir("") {
		l.lastPlace.zone = GitData
	}
	l.dirs[""] = l.lastPlace
	return l
}

// Of returns a file's zone, and the name to examine it by. The name is the file's path without the prefix of any
// virtual environment, which people also call .env. A file at the top is prefixed with the tree's name if that makes it
// more suspicious, as in .docker/config.json.
func (l *Layout) Of(path string) (_ Zone, name string) {
	if dir, _ := fstree.Split(path); dir != l.lastDir {
		l.lastDir, l.lastPlace = dir, l.placeOf(dir)
	}
	if l.lastDir == "" && !fstree.IsSecret(l.top) {
		if within := fstree.Join(l.top, path); nameOf(within).class > nameOf(path).class {
			return l.lastPlace.zone, within
		}
	}
	return l.lastPlace.zone, path[len(l.lastPlace.venv):]
}

func (l *Layout) placeOf(dir string) place {
	p, known := l.dirs[dir]
	if known {
		return p
	}
	parent, name := fstree.Split(dir)
	_, parentName := fstree.Split(parent)
	switch p = l.placeOf(parent); {
	case p.zone == GitObjects:
	case p.zone == GitData:
		if name == "objects" && (parentName == "lfs" || parentName == "annex" || l.holds(parent, "HEAD")) {
			p.zone = GitObjects
		}
	case name == ".git":
		p.zone = GitData
	case fstree.IsSecret(name) && !l.holds(dir, fstree.VenvMarker):
		p.zone = Project
	case l.isGitDir(dir): // Bundler and Go keep bare clones among their packages.
		p.zone = GitData
	case p.zone == Packages:
	case packageDirs[name], packageDirs[parentName+"/"+name], l.holds(dir, packageMarkers[name]...),
		parentName == "lib" && strings.HasPrefix(name, "python3."):
		p.zone = Packages
	case l.holds(dir, fstree.VenvMarker):
		p.venv = dir + "/"
	case l.holds(dir, fstree.CacheTag):
		p.zone = Cache
	}
	l.dirs[dir] = p
	return p
}

// isGitDir recognises a bare repository as git does.
func (l *Layout) isGitDir(dir string) bool {
	return l.holds(dir, "HEAD") && l.holds(dir, "objects") && l.holds(dir, "refs")
}

// holds reports whether dir has any of the names.
func (l *Layout) holds(dir string, names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool {
		_, found := fstree.Find(l.entries, fstree.Join(dir, name))
		return found
	})
}
