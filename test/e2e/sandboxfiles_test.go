//nolint:thelper // the cases are the tests themselves
package e2e

import (
	"archive/tar"
	"bytes"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// fileCases hold on every backend that has what the case needs.
var fileCases = []struct {
	name                       string
	run                        func(*testing.T, *rpc.Client, rpc.Backend)
	cgroups, disks, namespaces bool
}{
	{name: "paths lead where a command's would", run: pathsAreACommands},
	{name: "a file call fails as a command would", run: failuresAreACommands},
	{name: "a write keeps all but the content", run: writeKeepsTheFile},
	{name: "files are listed and searched", run: filesAreListedAndSearched},
	{name: "files have details", run: filesHaveDetails},
	{name: "an upload sets attributes, and a write keeps them", run: attributesAreSetAndKept},
	{name: "privileged_files gives root's rights only where there is root", run: privilegedFiles},
	{name: "files are moved and removed", run: filesAreMovedAndRemoved},
	{name: "a transfer is whole or an error", run: transfersAreWhole},
	{name: "a directory is watched", run: directoryIsWatched},
	{name: "a file call starts a stopped sandbox, and ends with a stop", run: fileCallsAndStops},
	{name: "a file call is killed", run: fileCallIsKilled, namespaces: true},
	{name: "a file call at the process limit", run: fileCallAtTheProcessLimit, cgroups: true},
	{name: "a write to a full disk", run: writeToAFullDisk, disks: true},
}

func (s site) runFileCases(t *testing.T) {
	for _, c := range fileCases {
		if (s.cgroups || !c.cgroups) && (s.disks || !c.disks) && (!s.reduced || !c.namespaces) {
			t.Run(c.name, func(t *testing.T) { c.run(t, s.Client, s.backend) })
		}
	}
}

func newBox(t *testing.T, c *rpc.Client, backend rpc.Backend, settings rpc.SandboxSettings) box {
	return site{Client: c, backend: backend}.box(t, settings)
}

// refusal describes an error by its code, errno and path.
func refusal(err error) string {
	return strings.Join(strings.Fields(fmt.Sprint(rpc.CodeOf(err), " ", detail(err, "errno"), " ", detail(err, "path"), " ", detail(err, "field"))), " ")
}

// read returns a file's content, or the refusal.
func (b box) read(path string) string {
	part, err := b.ReadSandboxFile(b.t.Context(), rpc.SandboxReadParams{ID: b.id, Path: path})
	switch {
	case err != nil:
		return refusal(err)
	case part.Content != nil:
		return *part.Content
	}
	return string(part.Data)
}

// summary returns a file's kind, mode and size, or the refusal.
func summary(info *rpc.SandboxFileInfo, err error) string {
	if err != nil {
		return refusal(err)
	}
	return fmt.Sprint(info.Kind, " ", info.Mode, " ", info.SizeBytes, info.Target)
}

func (b box) write(path, content string) string {
	return b.writeWith(rpc.SandboxWriteParams{Path: path, Content: &content})
}

func (b box) writeWith(p rpc.SandboxWriteParams) string {
	p.ID = b.id
	return summary(b.WriteSandboxFile(b.t.Context(), p))
}

func (b box) list(p rpc.SandboxFilesParams) string {
	var paths []string
	for p.ID = b.id; ; {
		page, err := b.ListSandboxFiles(b.t.Context(), p)
		if err != nil {
			return refusal(err)
		}
		for _, e := range page.Entries {
			paths = append(paths, e.Path)
		}
		if p.Cursor = page.NextCursor; p.Cursor == "" {
			return strings.Join(paths, " ")
		}
	}
}

func (b box) grep(p rpc.SandboxGrepParams) string {
	p.ID = b.id
	found, err := b.GrepSandboxFiles(b.t.Context(), p)
	if err != nil {
		return refusal(err)
	}
	return fmt.Sprint(found.Matches)
}

// archiveOf returns a tar archive of entries without content.
func archiveOf(t *testing.T, headers ...tar.Header) *bytes.Buffer {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, h := range headers {
		check(t, w.WriteHeader(&h))
	}
	check(t, w.Close())
	return &archive
}

func pathsAreACommands(t *testing.T, c *rpc.Client, backend rpc.Backend) {
	b := newBox(t, c, backend, rpc.SandboxSettings{Cwd: "sub", Workspace: rpc.Workspace{Files: map[string]rpc.File{"sub/f": {Content: []byte("plum")}}}})
	tmp := b.sh(`mkdir -p $TMPDIR/a/b; ln -s $TMPDIR/a/b link; echo -n pear >$'caf\xe9'; echo -n $TMPDIR`)
	for _, path := range []string{"~/.ssh/key", tmp + "/new/f", "../.env", "link/../beside"} {
		equal(t, path, b.write(path, "fig\n"), "file 0644 4")
	}
	equal(t, "what a command sees", b.sh("cat ~/.ssh/key $TMPDIR/new/f ../.env $TMPDIR/a/beside | wc -l"), "4\n")
	equal(t, "relative paths", b.read("f")+b.read("../sub/./f")+b.read("caf\uFFFDE9"), "plumplumpear")
	equal(t, "a name that is not UTF-8", b.list(rpc.SandboxFilesParams{}), "caf\uFFFDE9 f link")
	part, err := b.ReadSandboxFile(t.Context(), rpc.SandboxReadParams{ID: b.id, Path: "f", Offset: 1, Length: 2})
	check(t, err)
	equal(t, "a part", fmt.Sprint(*part.Content, part.NextOffset, part.SizeBytes, part.EOF), "lu3 4 false")

	info, err := b.StatSandboxFile(t.Context(), rpc.SandboxStatParams{ID: b.id, Path: "link"})
	equal(t, "through a symlink", summary(info, err), "directory 0755 0")
	equal(t, "its real path and owner", fmt.Sprintln(info.RealPath, info.UID), tmp+"/a/b "+b.sh("id -u"))
	equal(t, "the symlink", summary(b.StatSandboxFile(t.Context(), rpc.SandboxStatParams{ID: b.id, Path: "link", NoFollow: true})), "symlink  0"+tmp+"/a/b")

	status := b.read("/proc/self/status")
	for line := range strings.Lines(b.sh(`while read -r line; do case $line in Cap* | NoNewPrivs* | Seccomp:*) echo "$line"; esac; done </proc/self/status`)) {
		contains(t, "the process that serves a call", status, line)
	}
	contains(t, "a search in /proc", b.grep(rpc.SandboxGrepParams{Path: "/proc/self/", Pattern: "^NoNewPrivs", Limit: 1}), "/proc/self/status")

	b.sh("rm -r $PWD")
	equal(t, "without its cwd", strings.Replace(b.write("f", ""), "/workspace/", "", 1)+", "+b.read("~/.ssh/key"), "not_found ENOENT sub, fig\n")
	log, err := b.ListAudit(t.Context(), rpc.AuditParams{Sandbox: b.id, PageParams: rpc.PageParams{Limit: 1}})
	check(t, err)
	equal(t, "the latest audit entry", log.Entries[0].Action+" "+log.Entries[0].Subject, "sandbox.read ~/.ssh/key")
}

func failuresAreACommands(t *testing.T, c *rpc.Client, backend rpc.Backend) {
	b := newBox(t, c, backend, rpc.SandboxSettings{})
	if b.hasUsers() { // No mode keeps root out.
		b = newBox(t, c, backend, rpc.SandboxSettings{User: "1234"})
	}
	_, err := b.Upload(t.Context(), rpc.SandboxUploadParams{ID: b.id, Path: ".", Tar: true}, archiveOf(t, tar.Header{Name: "pipe", Typeflag: tar.TypeFifo, Mode: 0o644}))
	check(t, err)
	b.sh("mkdir d shut; echo old | tee f locked readonly shut/f; chmod 000 locked shut; chmod 444 readonly; ln -s loop loop; [[ -p pipe ]]")
	for path, want := range map[string]string{
		"locked": "policy.path_denied EACCES locked", "shut/f": "policy.path_denied EACCES shut/f", "d": "request.invalid EISDIR d",
		"f/x": "request.invalid ENOTDIR f/x", "loop": "request.invalid ELOOP loop", "pipe": "request.invalid pipe", "/dev/zero": "request.invalid /dev/zero",
		"": "request.invalid path", "a\x00b": "request.invalid path",
	} {
		equal(t, "reading "+path, b.read(path), want)
		equal(t, "writing "+path, b.write(path, "new"), want)
	}
	equal(t, "a missing file", b.read("none"), "not_found ENOENT none")
	equal(t, "a read-only file", b.write("readonly", "new")+", "+b.read("readonly"), "policy.path_denied EACCES readonly, old\n")
	contains(t, "a system directory", b.write("/usr/planted", ""), "policy.path_denied")
	contains(t, "the agent's environment", b.read("/proc/"+b.sh("echo -n $PPID")+"/environ"), "policy.path_denied EACCES")
	equal(t, "a locked directory", b.list(rpc.SandboxFilesParams{Path: "shut"}), "policy.path_denied EACCES shut")
	equal(t, "a search of a pipe", b.grep(rpc.SandboxGrepParams{Path: "pipe", Pattern: "x"}), "request.invalid pipe")
	equal(t, "a search beside it", b.grep(rpc.SandboxGrepParams{Pattern: "old"}), "[{f 1 old} {readonly 1 old}]")
	equal(t, "bad parameters", strings.Join([]string{
		b.writeWith(rpc.SandboxWriteParams{Path: "f"}), b.writeWith(rpc.SandboxWriteParams{Path: "f", Data: []byte{}, Mode: "rw"}),
		b.list(rpc.SandboxFilesParams{Cursor: "?"}), b.grep(rpc.SandboxGrepParams{Pattern: "("}), b.list(rpc.SandboxFilesParams{Depth: 1}),
	}, ", "), "request.invalid content, request.invalid mode, request.invalid cursor, request.invalid pattern, request.invalid depth")
}

func writeKeepsTheFile(t *testing.T, c *rpc.Client, backend rpc.Backend) {
	b := newBox(t, c, backend, rpc.SandboxSettings{})
	b.sh("mkdir fixed; echo long and old | tee alone first fixed/f; chmod 750 alone; chmod 555 fixed; ln first second; ln -s alone link; ln -s made/by/link dangling")
	equal(t, "through a symlink", b.write("link", "a\n"), "executable 0750 2")
	equal(t, "with a hard link", b.write("first", "b\n"), "file 0644 2")
	equal(t, "in a read-only directory", b.write("fixed/f", "c\n"), "file 0644 2")
	equal(t, "through a symlink to nothing", b.write("dangling", "d\n"), "file 0644 2")
	equal(t, "an append with a mode", b.writeWith(rpc.SandboxWriteParams{Path: "second", Data: []byte{0, '\n'}, Append: true, Mode: "600"}), "file 0600 4")
	equal(t, "a new file with a mode", b.writeWith(rpc.SandboxWriteParams{Path: "tool", Content: new(""), Mode: "0777"}), "executable 0777 0")
	equal(t, "what a command sees", b.sh("[[ -L link && -L dangling ]] && cat alone first fixed/f made/by/link; ls -A | wc -l"), "a\nb\n\x00\nc\nd\n8\n")
	var appends sync.WaitGroup
	for range 8 {
		appends.Go(func() { b.writeWith(rpc.SandboxWriteParams{Path: "log/new", Content: new("line\n"), Append: true}) })
	}
	appends.Wait()
	equal(t, "appends at once", b.read("log/new"), strings.Repeat("line\n", 8))
}

func filesAreListedAndSearched(t *testing.T, c *rpc.Client, backend rpc.Backend) {
	b := newBox(t, c, backend, rpc.SandboxSettings{})
	top := b.sh("mkdir -p a/b node_modules/p/node_modules; echo hit | tee a/.env a/b/c.go node_modules/p/node_modules/q >/dev/null; ln -s a link; echo -n $PWD")
	equal(t, "in pages", b.list(rpc.SandboxFilesParams{Path: "./link/", Recursive: true, Limit: 2}), "link/.env link/b link/b/c.go")
	equal(t, "to a depth", b.list(rpc.SandboxFilesParams{Recursive: true, Depth: 2, Limit: 2}), "a a/.env a/b link node_modules node_modules/p")
	equal(t, "by an absolute path", b.list(rpc.SandboxFilesParams{Path: top + "/a"}), top+"/a/.env "+top+"/a/b")
	equal(t, "a file", b.list(rpc.SandboxFilesParams{Path: "a/.env"}), "a/.env")
	equal(t, "a search", b.grep(rpc.SandboxGrepParams{Pattern: "H.T", IgnoreCase: true}), "[{a/.env 1 hit} {a/b/c.go 1 hit}]")
	equal(t, "with a glob", b.grep(rpc.SandboxGrepParams{Pattern: "hit", Path: top, Include: []string{"a/*/*.go"}}), "[{"+top+"/a/b/c.go 1 hit}]")
	equal(t, "in a cache", b.grep(rpc.SandboxGrepParams{Pattern: "hit", Path: "node_modules"}), "[{node_modules/p/node_modules/q 1 hit}]")
	equal(t, "in a file", b.grep(rpc.SandboxGrepParams{Pattern: "hit", Path: "link/.env"}), "[{link/.env 1 hit}]")
}

func filesAreMovedAndRemoved(t *testing.T, c *rpc.Client, backend rpc.Backend) {
	b := newBox(t, c, backend, rpc.SandboxSettings{})
	mkdir := func(path string, mode rpc.FileMode) string {
		return summary(b.MakeSandboxDirectory(t.Context(), rpc.SandboxMkdirParams{ID: b.id, Path: path, Mode: mode}))
	}
	move := func(path, to string) string {
		return summary(b.MoveSandboxFile(t.Context(), rpc.SandboxMoveParams{ID: b.id, Path: path, To: to}))
	}
	remove := func(path string, recursive bool) string {
		if _, err := b.RemoveSandboxFile(t.Context(), rpc.SandboxRemoveParams{ID: b.id, Path: path, Recursive: recursive}); err != nil {
			return refusal(err)
		}
		return "removed"
	}
	equal(t, "a new directory, and the same again", mkdir("a/b/", "700")+", "+mkdir("a/b", "777"), "directory 0700 0, directory 0700 0")
	tmp := b.sh("echo text >a/f; ln a/f a/b/same; ln -s f a/link; ln -s a way; mkdir -p full/d; echo -n $TMPDIR")
	equal(t, "a directory in a file's place", mkdir("a/f", ""), "request.conflict EEXIST a/f")
	equal(t, "a move", move("a/f", "a/new/g")+", "+move("a/f", "h"), "file 0644 5, not_found ENOENT a/f")
	equal(t, "into itself", move("a", "a/x/y")+", "+b.sh("ls a"), "request.invalid EINVAL a/x/y, b\nlink\nnew\n")
	equal(t, "onto a full directory", move("a", "full"), "request.conflict ENOTEMPTY full")
	equal(t, "to another mount", move("a", tmp+"/moved")+", "+b.list(rpc.SandboxFilesParams{}), "directory 0755 0, full way")
	equal(t, "what has arrived", b.sh("cd $TMPDIR/moved; stat -c '%n %a %h' new/g link; stat -c %a b; cat b/same; cd; ln -s $TMPDIR/moved way"), "new/g 644 2\nlink 777 1\n700\ntext\n")
	b.sh("dd if=/dev/null of=sparse bs=1M seek=8")
	equal(t, "a sparse file", move("sparse", tmp+"/sparse")+", "+b.sh("stat -c %b $TMPDIR/sparse"), "file 0644 8388608, 0\n")
	equal(t, "a symlink", remove("~/way", true)+", "+b.read(tmp+"/moved/new/g"), "removed, text\n")
	equal(t, "a directory", strings.Join([]string{remove("full", false), remove("full/d/..", true), remove("full", true), remove("full", true)}, ", "),
		"request.conflict ENOTEMPTY full, request.invalid EINVAL full/d/.., removed, not_found ENOENT full")
}

func fileCallAtTheProcessLimit(t *testing.T, c *rpc.Client, backend rpc.Backend) {
	b := newBox(t, c, backend, rpc.SandboxSettings{Limits: rpc.Limits{MaxProcesses: new(int64(12))}})
	crowd := b.background("for i in {1..10}; do sleep 9400 & done; echo crowded; read")
	eventually(t, "the sandbox is crowded", func() bool {
		r, err := b.Get(t.Context(), crowd)
		return err == nil && strings.Contains(r.Stdout.Text, "crowded")
	})
	_, err := b.StatSandboxFile(t.Context(), rpc.SandboxStatParams{ID: b.id})
	equal(t, fmt.Sprint(err), refusal(err)+" "+detail(err, "limit"), "run.spawn_failed processes")
	_, err = b.Cancel(t.Context(), crowd)
	check(t, err)
	equal(t, "afterwards", b.write("f", "x"), "file 0644 1")
}

func writeToAFullDisk(t *testing.T, c *rpc.Client, backend rpc.Backend) {
	b := newBox(t, c, backend, rpc.SandboxSettings{Limits: rpc.Limits{DiskMB: new(int64(16))}})
	b.sh("echo old | tee alone linked; ln linked other; head -c 20M /dev/zero >big; true")
	more := strings.Repeat("x", 6<<20)
	for _, path := range []string{"alone", "linked"} {
		equal(t, path, b.write(path, more)+", "+b.read(path), "workspace.quota_exceeded ENOSPC "+path+", old\n")
	}
	_, err := b.RemoveSandboxFile(t.Context(), rpc.SandboxRemoveParams{ID: b.id, Path: "big"})
	check(t, err)
	equal(t, "once there is room", b.write("alone", more), fmt.Sprint("file 0644 ", len(more)))
}
