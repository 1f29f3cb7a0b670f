package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// toolArgs are a tool's arguments.
type toolArgs map[string]any

// A toolResult has the fields of every tool's result.
type toolResult struct {
	JobID                   rpc.JobID `json:"job_id"`
	ExitCode                *int      `json:"exit_code"`
	NextOffset              int64     `json:"next_offset"`
	Status                  rpc.Status
	Stdout, Content, Patch  string
	Entries, Matches, Notes []string
	Error                   rpc.Error
}

func (r *toolResult) notes() string { return strings.Join(r.Notes, "\n") }

func (m *mcpSession) try(tool string, arguments toolArgs) *toolResult {
	m.t.Helper()
	encoded, err := json.Marshal(arguments)
	check(m.t, err)
	type answer struct {
		Result struct{ Content []struct{ Text string } }
	}
	return decode[toolResult](m.t, decode[answer](m.t, m.ask(toolCall(tool, string(encoded)))).Result.Content[0].Text)
}

func (m *mcpSession) call(tool string, arguments toolArgs) *toolResult {
	m.t.Helper()
	r := m.try(tool, arguments)
	if r.Error.Code != "" || r.ExitCode != nil && *r.ExitCode != 0 {
		m.t.Fatalf("%s %v: %+v", tool, arguments, *r)
	}
	return r
}

func (m *mcpSession) sh(command string) string {
	m.t.Helper()
	return m.call("workspace_exec", toolArgs{"command": command}).Stdout
}

// sandbox returns the only sandbox of the daemon.
func (s *service) sandbox(t *testing.T) rpc.SandboxInfo {
	t.Helper()
	page, err := s.ListSandboxes(t.Context(), rpc.SandboxListParams{})
	check(t, err)
	if len(page.Sandboxes) != 1 {
		t.Fatalf("the sandboxes are %+v", page.Sandboxes)
	}
	return page.Sandboxes[0]
}

func TestMCPKeepsProcessesBesideGitCheckpointsAndApply(t *testing.T) {
	t.Parallel()
	needPrograms(t, "git")
	for _, isolation := range []string{"full", "reduced"} {
		t.Run(isolation, func(t *testing.T) {
			t.Parallel()
			if isolation == "reduced" {
				needLandlock(t)
			}
			project := user{}.dir(t)
			m := startMCP(t, "--store-dir", user{}.dir(t), "--from", project, "--isolation", isolation)
			top, tmp, _ := strings.Cut(m.sh(`git init -q; mkdir sub
				for name in first second third fourth fifth; do
					until [ -e $TMPDIR/go-$name ]; do sleep 0.05; done
					sleep 0.05; echo late >$name; : >$TMPDIR/$name
				done &>/dev/null &
				echo -n $PWD $TMPDIR`), " ")
			// writeLate has that process write a file once no command is running.
			writeLate := func(name string) {
				m.call("workspace_write", toolArgs{"path": tmp + "/go-" + name, "content": ""})
				eventually(t, name+" is written", func() bool { return m.try("workspace_read", toolArgs{"path": tmp + "/" + name}).Error.Code == "" })
			}

			writeLate("first")
			contains(t, "git", m.call("workspace_git", toolArgs{"operation": "add", "args": []string{"-v", ".."}, "cwd": top + "/sub"}).Stdout, "add 'first'")
			equal(t, "a command after git", m.sh("git status --short"), "A  first\n")
			writeLate("second")
			m.call("workspace_checkpoint", toolArgs{})
			writeLate("third")
			m.call("workspace_restore", toolArgs{})
			equal(t, "after the restore", m.sh("ls"), "first\nsecond\nsub\n")
			writeLate("fourth")
			contains(t, "the diff", m.call("workspace_diff", toolArgs{}).Patch, "+++ b/fourth")
			writeLate("fifth")
			m.call("workspace_apply", toolArgs{})
			equal(t, "the project", user{}.sh(t, project, "cat first second fourth fifth"), strings.Repeat("late\n", 4))
		})
	}
}

func TestMCPSaysWhenItsSandboxWasStoppedOrHasGone(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	cmd := user{}.runner(t, "mcp", "--socket", s.socket, "--workspace", "w", "--secret", "TOKEN")
	cmd.Env = append(cmd.Env, "TOKEN=made-up-value")
	m := connectMCP(t, cmd)
	m.sh("echo kept >f")
	info := s.sandbox(t)
	equal(t, "its owner", info.Metadata["owner"]+" "+info.Metadata["pid"], fmt.Sprint("agent-runner mcp ", cmd.Process.Pid))
	equal(t, "it expires, and is never idle", info.ExpiresAt != nil && *info.IdleMS == 0, true)

	for tool, arguments := range map[string]toolArgs{
		"workspace_exec": {"command": "true", "background": true}, "workspace_read": {"path": "f"}, "workspace_list": {}, "workspace_grep": {"pattern": "x"},
		"workspace_write": {"path": "g", "content": "", "executable": true}, "workspace_edit": {"path": "f", "old_text": "absent", "new_text": ""},
	} {
		_, err := s.StopSandbox(t.Context(), info.ID)
		check(t, err)
		contains(t, tool, m.try(tool, arguments).notes(), "its processes were lost")
		equal(t, "the notes after "+tool, m.call("workspace_list", toolArgs{}).notes(), "")
	}

	check(t, s.DeleteSandbox(t.Context(), info.ID))
	read := m.call("workspace_read", toolArgs{"path": "f"})
	equal(t, "the file", read.Content, "kept\n")
	contains(t, "after a deletion", read.notes(), "this is a new one")

	for tool, arguments := range map[string]toolArgs{"workspace_exec": {"command": "true"}, "workspace_list": {}} {
		s.daemon.stop(t)
		s.startDaemon(t)
		contains(t, tool+" after a restart", m.call(tool, arguments).notes(), "its processes were lost")
		equal(t, "the secret's length", m.sh("echo ${#TOKEN}"), "13\n")
	}

	check(t, m.input.Close())
	check(t, cmd.Wait())
	check(t, s.DeleteWorkspace(t.Context(), "w"))
}

func TestTheSandboxOfAKilledMCPServerGoesWithItsWorkspace(t *testing.T) {
	t.Parallel()
	store := user{}.dir(t)
	m := startMCP(t, "--store-dir", store, "--workspace", "w")
	m.sh("true")
	check(t, m.cmd.Process.Signal(os.Kill))
	_ = m.cmd.Wait() // It reports the signal.
	succeed(t, user{}.runner(t, "--store-dir", store, "workspace", "delete", "w"))
	equal(t, "the sandboxes", strings.Contains(finish(t, user{}.runner(t, "--store-dir", store, "sandbox", "list")).stdout, "mcp_"), false)
	eventually(t, "a later job has cleared away the server's cgroups", func() bool {
		user{}.run(t, script("true"), "--store-dir", store)
		return len(remains(store)) == 0
	})
}

func TestMCPReadsAWorkspaceAtTheLevelReadonly(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	b := newBench(t, s.Client, rpc.WorkspaceSettings{})
	b.write("f", "plum\n")
	flags := []string{"--socket", s.socket, "--workspace", string(b.id)}
	early := startMCP(t, flags...)
	early.sh("true")
	s.configure(t, "autonomy.level = 'readonly'")
	check(t, s.Reload(t.Context()))
	for _, m := range []*mcpSession{early, startMCP(t, flags...)} {
		equal(t, "a read", m.call("workspace_read", toolArgs{"path": "/workspace/f"}).Content, "plum\n")
		equal(t, "a list", fmt.Sprint(m.call("workspace_list", toolArgs{}).Entries), "[f]")
		equal(t, "a search", fmt.Sprint(m.call("workspace_grep", toolArgs{"pattern": "pl"}).Matches), "[f:1:plum]")
		equal(t, "a write", m.try("workspace_write", toolArgs{"path": "f", "content": ""}).Error.Code, rpc.CodeReadOnly)
		equal(t, "a command", m.try("workspace_exec", toolArgs{"command": "true"}).Error.Code, rpc.CodeReadOnly)
		check(t, m.input.Close())
		check(t, m.cmd.Wait())
	}
	equal(t, "the sandbox that cannot be deleted", s.sandbox(t).State, rpc.SandboxStopped)
}

func TestMCPAllowsAnythingUnlessTheUserChoosesTheScreen(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	run := func(command, policy toolArgs) toolArgs {
		return toolArgs{"request": toolArgs{"command": command, "policy": policy}}
	}
	for _, flag := range []string{"--network=disabled", "--allow-command=@dev", "--screen"} {
		m := startMCP(t, "--socket", s.socket, flag)
		m.sh("echo A=1 >.env; echo x >f")
		m.call("workspace_read", toolArgs{"path": "/workspace/f"})
		m.call("workspace_exec", toolArgs{"command": "cat f", "cwd": "/workspace", "timeout": 1200})
		m.call("sandbox_run", run(toolArgs{"shell": "ls"}, toolArgs{"allow_shell": true}))
		for _, c := range []struct {
			tool      string
			arguments toolArgs
			strict    rpc.Code
		}{
			{"workspace_exec", toolArgs{"command": "uname"}, rpc.CodeCommandDenied},
			{"workspace_exec", toolArgs{"command": "ls /etc"}, rpc.CodePathDenied},
			{"workspace_read", toolArgs{"path": ".env"}, rpc.CodePathDenied},
			{"workspace_list", toolArgs{"path": "/etc"}, rpc.CodePathDenied},
			{"sandbox_run", run(toolArgs{"argv": []string{"uname"}}, nil), rpc.CodeCommandDenied},
			{"sandbox_run", run(toolArgs{"shell": "ls /etc"}, toolArgs{"screen": false}), rpc.CodeCommandDenied},
			{"sandbox_run", run(toolArgs{"argv": []string{"uname"}}, toolArgs{"allowed_commands": []string{"*"}}), rpc.CodeCommandDenied},
			{"sandbox_run", run(toolArgs{"argv": []string{"bash", "-c", "ls /etc"}}, toolArgs{"allow_shell": true}), rpc.CodeShellDenied},
		} {
			want := c.strict
			if flag == "--network=disabled" {
				want = ""
			}
			equal(t, fmt.Sprint(flag, " ", c.tool, " ", c.arguments), m.try(c.tool, c.arguments).Error.Code, want)
		}
	}
}

func TestMCPsFileToolsKeepToTheOperatorsScreen(t *testing.T) {
	t.Parallel()
	m := startMCP(t, "--socket", serve(t, "[autonomy]\nallowed_commands = [\"git\"]").socket)
	m.call("workspace_write", toolArgs{"path": "f", "content": "x"})
	equal(t, "a write outside", m.try("workspace_write", toolArgs{"path": "/home/job/.gitconfig", "content": "x"}).Error.Code, rpc.CodePathDenied)
}

func TestMCPNamesABadArgumentAndCarriesOn(t *testing.T) {
	t.Parallel()
	m := startMCP(t, "--store-dir", user{}.dir(t))
	job := m.call("workspace_exec", toolArgs{"command": "sleep 600", "background": true}).JobID
	for _, c := range []struct {
		tool, field string
		arguments   toolArgs
	}{
		{"workspace_exec", "command", toolArgs{"command": ""}},
		{"workspace_exec", "timeout", toolArgs{"command": "true", "timeout": -1}},
		{"workspace_exec", "timeout", toolArgs{"command": "true", "timeout": 1e300}},
		{"workspace_exec", "/absent", toolArgs{"command": "true", "cwd": "/absent"}},
		{"workspace_publish", "port", toolArgs{"port": 0}},
		{"workspace_publish", "port", toolArgs{"port": 70000}},
		{"workspace_read", "path", toolArgs{"path": ""}},
		{"workspace_read", "offset", toolArgs{"path": "f", "offset": -1}},
		{"workspace_grep", "pattern", toolArgs{"pattern": "("}},
		{"job_get", "timeout", toolArgs{"job_id": job, "timeout": -1}},
	} {
		contains(t, fmt.Sprint(c.tool, c.arguments), m.try(c.tool, c.arguments).Error.Message, c.field)
	}
	equal(t, "the job after a short wait", m.call("job_get", toolArgs{"job_id": job, "wait": true, "timeout": 0.01}).Status, rpc.StatusRunning)
}
