// Package usersetup finds what a user's project needs of that user's own set-up, so that it behaves in a sandbox
// as it does outside: programs, download caches, git's settings, the time zone and certificate authorities.
//
// It reads files with the user's rights, and runs no program. It takes the project for hostile, since jobs write
// to it: nothing there can bring in more than an installation of Python, or the objects that git borrows.
package usersetup

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/credential"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/jail/layout"
	"github.com/agent-runner/agent-runner/rpc"
)

// Options describe the sandbox.
type Options struct {
	// Project is the absolute path of the directory that the sandbox works on. Named is a path into that
	// by which the user goes, perhaps through symlinks. Either may be empty.
	Project, Named string
	// Mounted are the paths at which the user has asked for mounts.
	Mounted []string
	// OnHostPrograms says that the sandbox has the host's /usr and /etc.
	OnHostPrograms bool
	// Tools asks for the user's programs and caches. It needs OnHostPrograms.
	Tools bool
	// Offline says that the sandbox has no network, so package managers should not wait for one.
	Offline bool
	// BorrowedObjects asks, with Tools, for the objects of other repositories that the project's names. No job may have just written to that.
	BorrowedObjects bool
}

// A Setup is the part of a request that brings all this.
type Setup struct {
	Mounts      []rpc.Mount
	Environment rpc.Environment
	// Remarks name what the sandbox lacks although a command may need it. They are for when one has failed.
	Remarks []string
}

// maxMounts leaves room in a request for those that the user names.
const maxMounts = 80

// A finder collects one Setup. All paths in it are real ones, but for the keys of real.
type finder struct {
	Options
	home, project string
	// wanted has what to mount, the most needed first.
	wanted                  []wanted
	links, files, variables map[string]string
	real                    map[string]string
	seen                    map[string]bool
	// programs has the names of those that PATH finds outside the system's directories.
	programs map[string]bool
	// onPath has PATH's directories, and editables those that the project's virtual environments import from.
	onPath, editables []string
	remarks           []string
}

// A wanted is a directory or a file to mount.
type wanted struct {
	path string
	// published says that it holds only what others have published, and so no credential of the user's.
	published bool
}

// Find returns the set-up of the user whose environment this process has.
func Find(o Options) (Setup, error) {
	f := &finder{
		Options: o, links: map[string]string{}, files: map[string]string{}, variables: map[string]string{},
		real: map[string]string{"/": "/"}, seen: map[string]bool{}, programs: map[string]bool{},
	}
	var s Setup
	var err error
	f.project = f.resolve(o.Project)
	f.resolve(o.Named)
	f.pass("TZ", "GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL", "EMAIL")
	s.Environment.Authorities = f.authorities()
	if o.Tools {
		f.home = f.resolve(os.Getenv("HOME"))
		s.Environment.Path = f.findPrograms()
		f.findWhatProgramsNeed()
		f.findDownloads()
		s.Environment.Cache = f.project
	}
	if s.Environment.Git, err = f.gitSettings(); err != nil {
		return s, err
	}
	s.Mounts = f.mounts()
	s.Remarks = f.remarks
	for _, dir := range f.editables {
		if !f.isWanted(dir) && !slices.ContainsFunc(o.Mounted, func(top string) bool { return layout.Within(dir, top) }) {
			s.Remarks = append(s.Remarks, fmt.Sprintf("a virtual environment imports from %q, which the sandbox lacks; --mount shows it there", dir))
		}
	}
	if len(s.Mounts)+len(f.files) > 0 && f.home != "" && canBeAt(f.home) && !f.inProject(f.home) {
		s.Environment.Home = f.home
	}
	isThere := func(path, _ string) bool {
		return !canBeAt(path) || isSystem(path) || f.inProject(path) || !isText(path) ||
			slices.ContainsFunc(s.Mounts, func(m rpc.Mount) bool { return layout.Within(path, m.Source) })
	}
	maps.DeleteFunc(f.links, isThere)
	maps.DeleteFunc(f.files, isThere)
	s.Environment.Links, s.Environment.Files, s.Environment.Variables = orNil(f.links), orNil(f.files), orNil(f.variables)
	return s, nil
}

func orNil(m map[string]string) map[string]string {
	if len(m) == 0 {
		return nil
	}
	return m
}

// pass hands on each of those variables that is set, unless it holds a credential.
func (f *finder) pass(keys ...string) {
	for _, key := range keys {
		f.set(key, os.Getenv(key))
	}
}

func (f *finder) set(key, value string) {
	if value != "" && isText(value) && credential.MaskVariable(key, value) == value && !hasTokenInURL(value) {
		f.variables[key] = value
	}
}

// isText reports whether a request can carry a string.
func isText(s string) bool { return strings.ToValidUTF8(s, "") == s }

// isSystem reports whether the sandbox has the host's file at a path in any case.
func isSystem(path string) bool {
	return layout.Within(path, "/etc") || slices.ContainsFunc(layout.SystemDirs, func(dir string) bool { return layout.Within(path, dir) })
}

func canBeAt(path string) bool {
	return layout.CheckTarget(path) == nil && !layout.Within(path, layout.WorkspacePath)
}

func (f *finder) inProject(path string) bool {
	return f.project != "" && layout.Within(path, f.project)
}

// isOutside reports whether a path exists, and would be missing in the sandbox.
func (f *finder) isOutside(path string) bool {
	return path != "" && !isSystem(path) && !f.inProject(path)
}

// mayComeWhole reports whether a path can be mounted without bringing the user's home, or the project's surroundings.
func (f *finder) mayComeWhole(path string) bool {
	holds := func(other string) bool { return other != "" && layout.Within(other, path) }
	return f.isOutside(path) && canBeAt(path) && isText(path) && !holds(f.home) && !holds(f.project) && !fstree.IsSecret(path) &&
		!slices.Contains([]string{".local", ".local/share", ".config", ".cache"}, strings.TrimPrefix(path, f.home+"/"))
}

// want asks for a real path, and reports whether that can come.
func (f *finder) want(path string, published bool) bool {
	if !f.mayComeWhole(path) {
		return false
	}
	if !f.isWanted(path) {
		f.wanted = append(slices.DeleteFunc(f.wanted, func(w wanted) bool { return layout.Within(w.path, path) }), wanted{path, published})
	}
	return true
}

func (f *finder) isWanted(path string) bool {
	return slices.ContainsFunc(f.wanted, func(w wanted) bool { return layout.Within(path, w.path) })
}

// mounts lists whole directories before single files, in case there are too many.
func (f *finder) mounts() []rpc.Mount {
	var dirs, files []rpc.Mount
	for _, w := range f.wanted {
		m := rpc.Mount{Source: w.path, Optional: true, PrivateWrites: isDir(w.path)}
		switch {
		case m.PrivateWrites:
			m.Hidden = knownCredentialsIn(w.path)
			if !w.published {
				m.Hidden = append(m.Hidden, credentialsIn(w.path)...)
			}
			dirs = append(dirs, m)
		case isCredential(w.path):
			f.noteWithheld(w.path)
		default:
			files = append(files, m)
		}
		for _, name := range m.Hidden {
			f.noteWithheld(filepath.Join(w.path, name))
		}
	}
	all := slices.Concat(dirs, files)
	return all[:min(len(all), maxMounts)]
}

func (f *finder) noteWithheld(path string) {
	if slices.Contains(f.onPath, filepath.Dir(path)) && isProgram(path) {
		f.remarks = append(f.remarks, fmt.Sprintf("the program %q holds a credential, so the sandbox lacks it", path))
	}
}

// resolve returns the real path of an absolute one, or "" if nothing is there. The sandbox gets each symlink on the way.
func (f *finder) resolve(path string) string {
	if !filepath.IsAbs(path) {
		return ""
	}
	path = filepath.Clean(path)
	if known, found := f.real[path]; found {
		return known
	}
	f.real[path] = "" // A loop of links ends here.
	dir := f.resolve(filepath.Dir(path))
	actual := filepath.Join(dir, filepath.Base(path))
	info, err := os.Lstat(actual)
	if dir == "" || err != nil {
		return ""
	}
	if info.Mode()&os.ModeSymlink != 0 {
		link := actual
		target, _ := os.Readlink(link) // One that has just gone leads to its directory.
		if !filepath.IsAbs(target) {
			target = filepath.Join(dir, target)
		}
		if actual = f.resolve(target); actual != "" && isText(actual) {
			f.links[link] = actual
		}
	}
	if actual != "" && dir != filepath.Dir(path) && !canBeAt(filepath.Dir(path)) { // So it is where /home leads to /var/home.
		f.links[path] = actual
	}
	f.real[path] = actual
	return actual
}

func isDir(path string) bool {
	info, err := os.Stat(path) //nolint:gosec // It only looks, with the user's own rights.
	return err == nil && info.IsDir()
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
