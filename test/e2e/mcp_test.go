package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

const mcpHandshake = `{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"test","version":"1"}}}
{"jsonrpc":"2.0","method":"notifications/initialized"}
`

// pipeToMCP sends one call and ends the input at once.
func pipeToMCP(t *testing.T, dir, call string, flags ...string) string {
	t.Helper()
	cmd := user{}.runner(t, append([]string{"mcp"}, flags...)...)
	cmd.Dir, cmd.Stdin = dir, strings.NewReader(mcpHandshake+call+"\n")
	return succeed(t, cmd)
}

func toolCall(name, arguments string) string {
	return `{"jsonrpc":"2.0","id":2,"method":"tools/call","params":{"name":"` + name + `","arguments":` + arguments + `}}`
}

func TestTheOfficialMCPClientRunsEditsAndCancels(t *testing.T) {
	t.Parallel()
	needPrograms(t, "python3")
	client, err := filepath.Abs("testdata/mcpclient")
	check(t, err)
	node, err := exec.LookPath("node")
	if err != nil || !exists(client+"/node_modules") {
		t.Skip("needs node, and the client that `make test` gets from npm")
	}
	for name, flags := range map[string]func(*testing.T) []string{
		"embedded":           func(t *testing.T) []string { t.Helper(); return []string{"--store-dir", user{}.dir(t)} },
		"through the daemon": func(t *testing.T) []string { t.Helper(); return []string{"--socket", serveWithDisks(t).socket} },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			project := user{}.dir(t)
			user{}.sh(t, project, "echo 41 >answer; echo 'grep -qx 42 answer' >check.sh; echo KEY=1 >.env; mkdir .aws")
			cmd := user{}.command(t, node, append([]string{client + "/session.js", binDir + "/agent-runner", "mcp", "--from", ".", "--root", "."}, flags(t)...)...)
			cmd.Dir = project
			equal(t, "the tools", succeed(t, cmd), "job_cancel job_get sandbox_run workspace_apply workspace_checkpoint workspace_diff workspace_edit "+
				"workspace_exec workspace_git workspace_grep workspace_list workspace_publish workspace_read workspace_restore workspace_write\n")
		})
	}
}

func TestTheMCPExampleCanBePipedIn(t *testing.T) {
	t.Parallel()
	needPrograms(t, "pytest-3")
	example, err := os.ReadFile("../../examples/mcp-sandbox-run.json")
	check(t, err)
	contains(t, "the answers", pipeToMCP(t, "../..", strings.TrimSpace(string(example)), "--store-dir", user{}.dir(t)), " passed in ")
}

func TestMCPFlagsChooseTheWorkspaceAndItsPolicy(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	mcp := func(call string, flags ...string) string {
		return pipeToMCP(t, "/", call, append(flags, "--socket", s.socket)...)
	}
	workspaces := func() int {
		return strings.Count(succeed(t, user{}.runner(t, "--socket", s.socket, "workspace", "list")), "\n") - 1
	}
	contains(t, "a look at a new one", mcp(toolCall("workspace_list", "{}")), `"entries":[]`)
	equal(t, "workspaces after that", workspaces(), 0)
	mcp(toolCall("workspace_write", `{"path":"f","content":"x"}`))
	equal(t, "after a write", workspaces(), 1)

	mcp(toolCall("workspace_write", `{"path":"kept","content":""}`), "--workspace", "named")
	contains(t, "a named one", mcp(toolCall("workspace_exec", `{"command":"ls"}`), "--workspace", "named"), `"stdout":"kept\n"`)
	for _, call := range []string{
		toolCall("workspace_exec", `{"command":"ls"}`), toolCall("sandbox_run", `{"request":{"command":{"argv":["ls"]}}}`),
		toolCall("sandbox_run", `{"request":{"command":{"argv":["ls"]},"policy":{"allowed_commands":["*"]}}}`),
	} {
		contains(t, call, mcp(call, "--workspace", "named", "--allow-command", "cat"), "policy.command_denied")
	}
	contains(t, "that policy, with no flag", mcp(toolCall("sandbox_run", `{"request":{"command":{"argv":["ls"]}}}`), "--workspace", "named"), "policy.command_denied")
	contains(t, "the log of the server's own refusal", succeed(t, user{}.runner(t, "--socket", s.socket, "audit", "--door", "mcp", "--outcome", "deny")), "client:sandbox_run")
	contains(t, "a directory beyond the usual ones", mcp(toolCall("sandbox_run", `{"request":{"command":{"argv":["ls"]},"workspace":{"path":"/usr/include"}}}`)), "policy.path_denied")
	for host, want := range map[string]string{"a.example.org:443": `"exit_code":0`, "example.org": "policy.network_denied"} {
		contains(t, host, mcp(toolCall("sandbox_run", `{"request":{"command":{"argv":["true"]},"policy":{"allowed_hosts":["`+host+`"]}}}`), "--allow-host", "*.example.org"), want)
	}
	mcp(toolCall("workspace_git", `{"operation":"status"}`), "--workspace", "offline")
	contains(t, "a new one's network", succeed(t, user{}.runner(t, "--socket", s.socket, "workspace", "info", "offline")), "disabled")
	garbled := mcp("{oops\n7\n" + toolCall("workspace_list", "{}"))
	for _, want := range []string{"-32700", "-32600", `"entries":[]`} {
		contains(t, "after lines that are no messages", garbled, want)
	}
	contains(t, "with --no-apply", mcp(toolCall("workspace_apply", "{}"), "--from", user{}.dir(t), "--no-apply"), "unknown tool")
}
