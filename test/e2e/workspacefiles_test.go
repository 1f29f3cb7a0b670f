package e2e

import (
	"fmt"
	"net/url"
	"strings"
	"sync"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// tool calls one of the MCP server's on this workspace, and returns all that the server has printed.
func (b bench) tool(s *service, name, arguments string) string {
	b.t.Helper()
	return pipeToMCP(b.t, b.t.TempDir(), toolCall(name, arguments), "--socket", s.socket, "--workspace", string(b.id))
}

func TestAnyNameThatAJobMakesIsReachedOnEveryTransport(t *testing.T) {
	t.Parallel()
	needPrograms(t, "python3")
	s := serve(t, "", "--addr", "127.0.0.1:0")
	b := newBench(t, s.Client, rpc.WorkspaceSettings{Policy: anyProgram})
	b.write("make.py", `import os
for _ in range(300):
    os.mkdir('sixteen-letters-')
    os.chdir('sixteen-letters-')
open(b'caf\xe9', 'w').write('made')
open(b'caf\xe8', 'w').write('other')
`)
	b.sh("python3 make.py")
	dir := strings.Repeat("sixteen-letters-/", 300)
	raw, spelled := dir+"caf\xe9", dir+"caf\uFFFDE9"

	page, err := b.ListFiles(t.Context(), rpc.FilesParams{ID: b.id, Path: dir})
	check(t, err)
	equal(t, "the listed path", page.Entries[1].Path, spelled)
	equal(t, "its content", b.read(spelled), "made")

	files := s.url(t) + "/workspaces/" + string(b.id) + "/files"
	equal(t, "a write over HTTP", fetch(t, files+"/write", `{"path":"`+spelled+`","content":"by HTTP"}`).status, 200)
	for _, path := range []string{raw, spelled} {
		equal(t, "a download", fetch(t, files+"/download?path="+url.QueryEscape(path), "").body, "by HTTP")
	}

	contains(t, "MCP's listing", b.tool(s, "workspace_list", `{"path":"`+dir+`"}`), spelled)
	b.tool(s, "workspace_edit", `{"path":"`+spelled+`","old_text":"HTTP","new_text":"MCP"}`)

	cli := func(verb, path string) string {
		return succeed(t, user{}.runner(t, "workspace", verb, string(b.id), path, "--socket", s.socket))
	}
	contains(t, "ls", cli("ls", raw), spelled)
	equal(t, "cat", cli("cat", raw)+", "+cli("cat", spelled), "by MCP, by MCP")
	cli("rm", raw)
	equal(t, "what is left", b.sh(`find . -name 'caf*' -execdir cat {} +`), "other")
	check(t, b.RemoveFile(t.Context(), rpc.RemoveParams{ID: b.id, Path: "sixteen-letters-", Recursive: true}))
	equal(t, "the top", b.sh("ls"), "make.py\n")
}

func TestEditsKeepLinksAndModesAndSpareReadOnlyFiles(t *testing.T) {
	eachKindOfDaemon(t, func(t *testing.T, s *service) {
		t.Helper()
		b := newBench(t, s.Client, rpc.WorkspaceSettings{Policy: anyProgram, QuotaMB: new(int64(8))})
		b.sh("echo old >a; chmod 640 a; mkdir d; ln a d/b; chmod 555 d; echo old >frozen; chmod 444 frozen")
		const describe = "stat -c '%a %h' a d/b; cat a d/b"
		_, err := b.WriteFile(t.Context(), rpc.WriteParams{ID: b.id, Path: "a", Data: make([]byte, 9<<20)})
		equal(t, "a write past the quota", rpc.CodeOf(err), rpc.CodeQuotaExceeded)
		b.write("a", b.read("d/b")+"new\n")
		equal(t, "the file", b.sh(describe), "640 2\n640 2\nold\nnew\nold\nnew\n")

		b.sh("chmod 755 d")
		var writers sync.WaitGroup
		for i := range 8 {
			writers.Go(func() {
				if _, err := b.WriteFile(t.Context(), rpc.WriteParams{ID: b.id, Path: []string{"a", "d/b"}[i%2], Content: new(fmt.Sprint(i))}); err != nil {
					t.Error(err)
				}
			})
		}
		writers.Wait()
		b.sh("[ a -ef d/b ]")

		_, err = b.WriteFile(t.Context(), rpc.WriteParams{ID: b.id, Path: "frozen", Content: new("new")})
		equal(t, "a write to a read-only file", rpc.CodeOf(err), rpc.CodePathDenied)
		equal(t, "that file", b.read("frozen"), "old\n")
	})
}
