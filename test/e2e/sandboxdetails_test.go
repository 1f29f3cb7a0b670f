//nolint:thelper // the cases are the tests themselves
package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

func (b box) stat(path string) *rpc.SandboxFileInfo {
	info, err := b.StatSandboxFile(b.t.Context(), rpc.SandboxStatParams{ID: b.id, Path: path})
	check(b.t, err)
	return info
}

func filesHaveDetails(t *testing.T, c *rpc.Client, backend rpc.Backend) {
	b := newBox(t, c, backend, rpc.SandboxSettings{})
	top := b.sh("mkdir -p d/sub many; echo text >d/f; " + setAttribute + " d/f; ln -s f d/link; ln -s none d/lost; ln -s d/sub way; for i in {1..201}; do >many/$i; done; echo -n $PWD")
	list := func(p rpc.SandboxFilesParams) []rpc.FileInfo {
		p.ID = b.id
		page, err := b.ListSandboxFiles(t.Context(), p)
		check(t, err)
		return page.Entries
	}
	var shown []string
	for _, e := range list(rpc.SandboxFilesParams{Path: "d", Details: true}) {
		d := e.Details
		shown = append(shown, strings.ReplaceAll(fmt.Sprintln(d.AbsolutePath, d.StatSize, d.Attributes, d.LeadsTo), top, "TOP"))
	}
	equal(t, "those of a list", strings.Join(shown, ""), "TOP/d/f 5 map[note:kept] <nil>\nTOP/d/link 1 map[] &{TOP/d/f file 0644}\nTOP/d/lost 4 map[] <nil>\n"+
		"TOP/d/sub "+b.sh("stat --printf %s d/sub")+" map[] <nil>\n")
	equal(t, "those of a list that has not asked", list(rpc.SandboxFilesParams{Path: "d"})[0].Details, nil)
	equal(t, "those of a file's own list", list(rpc.SandboxFilesParams{Path: "d/f", Details: true})[0].Details.StatSize, 5)
	equal(t, "the size of a page", len(list(rpc.SandboxFilesParams{Path: "many", Details: true})), 200)

	equal(t, "a path through a symlink", b.stat("way").Details.AbsolutePath, top+"/way")
	equal(t, "a path back from a symlink", b.stat("way/../f").Details.AbsolutePath, top+"/d/f")

	owner := b.sh("stat --printf '%U %G' d/f")
	if b.hasUsers() {
		b.sh(`mkdir -p /etc; echo ann:x:12:12::/:/bin/bash >>/etc/passwd; perl -e 'chown 12, 3456, "d/f"'`)
		owner = "ann 3456"
	}
	d := b.stat("d/f").Details
	if !strings.Contains(owner, "UNKNOWN") { // Under reduced isolation the host has no name for the job.
		equal(t, "the owner", d.Owner+" "+d.Group, owner)
	}
}

func attributesAreSetAndKept(t *testing.T, c *rpc.Client, backend rpc.Backend) {
	b := newBox(t, c, backend, rpc.SandboxSettings{})
	upload := func(attributes map[string]string) string {
		sent, err := b.Upload(t.Context(), rpc.SandboxUploadParams{ID: b.id, Path: "f", Attributes: attributes}, strings.NewReader("text"))
		if err != nil {
			return refusal(err)
		}
		return fmt.Sprint(sent.File.Path, " ", sent.File.SizeBytes, " ", sent.File.Details.Attributes)
	}
	equal(t, "a new file", upload(map[string]string{"note": "sent", "other": ""}), "f 4 map[note:sent other:]")
	equal(t, "what a command sees", b.sh(getAttribute+" f"), "sent\n")
	equal(t, "an upload that names none", upload(nil), "f 4 map[note:sent other:]")
	equal(t, "one that names others", upload(map[string]string{"a": "1"}), "f 4 map[a:1]")
	b.sh("ln f link")
	equal(t, "the same, into a file with a hard link", upload(map[string]string{"b": "2"}), "f 4 map[b:2]")
	for _, bad := range []map[string]string{{"": "x"}, {"a\x00": "x"}, {strings.Repeat("n", 251): ""}, {"a": strings.Repeat("x", 4<<10)}} {
		equal(t, "bad attributes", upload(bad), "request.invalid attributes")
	}
	equal(t, "an empty set", upload(map[string]string{}), "f 4 map[]")
	_, err := b.Upload(t.Context(), rpc.SandboxUploadParams{ID: b.id, Path: ".", Tar: true, Attributes: map[string]string{}}, archiveOf(t))
	equal(t, "with an archive", refusal(err), "request.invalid attributes")
}

func privilegedFiles(t *testing.T, c *rpc.Client, backend rpc.Backend) {
	b := newBox(t, c, backend, rpc.SandboxSettings{PrivilegedFiles: true})
	b.sh("mkdir shut; echo old >shut/f; chmod 600 shut/f; chmod 000 shut")
	if !b.hasUsers() {
		equal(t, "without root", b.read("shut/f"), "policy.path_denied EACCES shut/f")
		return
	}
	for _, path := range []string{"shut/f", "shut/new/g"} {
		equal(t, path, b.writeWith(rpc.SandboxWriteParams{Path: path, Content: new("x"), Mode: "600", User: "12:34"}), "file 0600 1")
	}
	equal(t, "the owners", b.sh("stat -c %u:%g shut/f shut/new shut/new/g"), "0:0\n12:34\n12:34\n")
	r := b.exec(rpc.SandboxExecParams{Command: rpc.Command{Shell: "cat shut/f", User: "12:34"}})
	contains(t, "that user's command", r.Stderr.Text, "Permission denied")
}
