package e2e

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// An mcpSession is `agent-runner mcp` with its input held open.
type mcpSession struct {
	t     *testing.T
	cmd   *exec.Cmd
	input io.WriteCloser
	lines *bufio.Reader
}

func startMCP(t *testing.T, flags ...string) *mcpSession {
	t.Helper()
	return connectMCP(t, user{}.command(t, raceDir+"/agent-runner", append([]string{"mcp"}, flags...)...))
}

func connectMCP(t *testing.T, cmd *exec.Cmd) *mcpSession {
	t.Helper()
	input, err := cmd.StdinPipe()
	check(t, err)
	output, err := cmd.StdoutPipe()
	check(t, err)
	check(t, cmd.Start())
	t.Cleanup(func() {
		input.Close()
		output.Close()
		_ = cmd.Wait() // the test may have waited already
	})
	m := &mcpSession{t, cmd, input, bufio.NewReader(output)}
	m.ask(strings.TrimSpace(mcpHandshake))
	return m
}

func (m *mcpSession) send(line string) {
	m.t.Helper()
	_, err := io.WriteString(m.input, line+"\n")
	check(m.t, err)
}

func (m *mcpSession) ask(line string) string {
	m.t.Helper()
	m.send(line)
	answer, err := m.lines.ReadString('\n')
	check(m.t, err)
	return answer
}

// jobStatuses lists the statuses of the jobs at a target, newest first.
func jobStatuses(t *testing.T, flags ...string) string {
	t.Helper()
	var statuses []string
	for _, job := range decode[rpc.JobList](t, succeed(t, user{}.runner(t, append([]string{"jobs", "--json"}, flags...)...))).Jobs {
		statuses = append(statuses, string(job.Status))
	}
	return strings.Join(statuses, " ")
}

const sleepInMCP = `{"command":"python3 -c 'import time; time.sleep(290)'","timeout":300}`

func TestMCPEndsOnASignalAndCancelsItsJobs(t *testing.T) {
	t.Parallel()
	needPrograms(t, "python3")
	for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP} {
		for name, target := range map[string][]string{"embedded": {"--store-dir", user{}.dir(t)}, "daemon": {"--socket", serve(t, "").socket}} {
			t.Run(name+" "+sig.String(), func(t *testing.T) {
				m := startMCP(t, target...)
				m.ask(toolCall("sandbox_run", `{"background":true,"request":{"command":{"argv":["sleep","600"]},"limits":{"timeout_ms":600000}}}`))
				m.send(toolCall("workspace_exec", sleepInMCP))
				eventually(t, "both jobs run", func() bool { return jobStatuses(t, target...) == "running running" })
				check(t, m.cmd.Process.Signal(sig))
				check(t, m.cmd.Wait())
				eventually(t, "both have ended", func() bool { return !strings.Contains(jobStatuses(t, target...), "running") })
				equal(t, "the jobs", jobStatuses(t, target...), "cancelled cancelled")
				equal(t, "the sandboxes", len(decode[rpc.SandboxList](t, succeed(t, user{}.runner(t, append([]string{"sandbox", "list", "--json"}, target...)...))).Sandboxes), 0)
			})
		}
	}
}

func TestMCPEndsOnASignalWhileNobodyReadsIt(t *testing.T) {
	t.Parallel()
	m := startMCP(t, "--store-dir", user{}.dir(t))
	for id := range 50 { // whose answers no pipe holds
		m.send(fmt.Sprintf(`{"jsonrpc":"2.0","id":%d,"method":"tools/list"}`, 10+id))
	}
	eventually(t, "a write is stuck", func() bool {
		tasks := fmt.Sprintf("/proc/%d/task", m.cmd.Process.Pid)
		threads, _ := os.ReadDir(tasks)
		for _, thread := range threads {
			if call, _ := os.ReadFile(tasks + "/" + thread.Name() + "/syscall"); strings.HasPrefix(string(call), fmt.Sprint(syscall.SYS_WRITE, " 0x1 ")) {
				return true
			}
		}
		return false
	})
	check(t, m.cmd.Process.Signal(syscall.SIGTERM))
	check(t, m.cmd.Wait())
}

func TestMCPDoesNotAnswerACancelledCall(t *testing.T) {
	t.Parallel()
	needPrograms(t, "python3")
	store := user{}.dir(t)
	m := startMCP(t, "--store-dir", store)
	m.send(toolCall("workspace_exec", sleepInMCP))
	eventually(t, "the job runs", func() bool { return jobStatuses(t, "--store-dir", store) == "running" })
	m.send(`{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":2}}`)
	m.send(`{"jsonrpc":"2.0","id":3,"method":"ping"}`)
	check(t, m.input.Close())
	rest, err := io.ReadAll(m.lines)
	check(t, err)
	equal(t, "the answers", string(rest), `{"jsonrpc":"2.0","id":3,"result":{}}`+"\n")
	equal(t, "the job", jobStatuses(t, "--store-dir", store), "cancelled")
}

func TestMCPErrorsHaveTheRequestsIDOrNone(t *testing.T) {
	t.Parallel()
	m := startMCP(t, "--store-dir", user{}.dir(t))
	for line, start := range map[string]string{
		`{oops`: `"error":{"code":-32700`, `7`: `"error":{"code":-32600`, `{"id":null}`: `"error":{"code":-32600`, `{"id":{}}`: `"error":{"code":-32600`,
		`[]`: `"error":{"code":-32600`, `[7]`: `"error":{"code":-32600`,
		`{"id":5,"method":"ping"}`: `"id":5,"error":{"code":-32600`, `{"id":"x","method":7}`: `"id":"x","error":{"code":-32600`,
	} {
		contains(t, line, m.ask(line), `{"jsonrpc":"2.0",`+start)
	}
}

func TestMCPToolsSayWhatTheyCanDo(t *testing.T) {
	t.Parallel()
	type tools struct {
		Result struct {
			Tools []struct {
				Name        string
				InputSchema struct{ Properties map[string]any }
				Annotations struct{ DestructiveHint, OpenWorldHint *bool }
			}
		}
	}
	for flag, wantOpen := range map[string]string{"--network=disabled": "workspace_publish", "--allow-host=example.org": "sandbox_run workspace_exec workspace_git workspace_publish"} {
		m := startMCP(t, "--store-dir", user{}.dir(t), "--from", user{}.dir(t), flag)
		var open, destructive []string
		for _, tool := range decode[tools](t, m.ask(`{"jsonrpc":"2.0","id":2,"method":"tools/list"}`)).Result.Tools {
			equal(t, tool.Name+" has properties", tool.InputSchema.Properties != nil, true)
			if hint := tool.Annotations.OpenWorldHint; hint == nil || *hint { // both hints are true by default
				open = append(open, tool.Name)
			}
			if hint := tool.Annotations.DestructiveHint; hint == nil || *hint {
				destructive = append(destructive, tool.Name)
			}
		}
		equal(t, "open to the world with "+flag, strings.Join(open, " "), wantOpen)
		equal(t, "destructive", strings.Join(destructive, " "), "workspace_apply workspace_git workspace_restore")
	}
}
