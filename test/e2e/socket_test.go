package e2e

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/creachadair/jrpc2"
	"github.com/creachadair/jrpc2/channel"
	"github.com/google/jsonschema-go/jsonschema"

	"github.com/agent-runner/agent-runner/rpc"
)

func (s *service) dial(t *testing.T) *net.UnixConn {
	t.Helper()
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: s.socket})
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	check(t, conn.SetDeadline(time.Now().Add(waitTimeout)))
	return conn
}

// converse sends text, closes its own half as `echo | socat` does, and returns the replies.
func (s *service) converse(t *testing.T, text string) []string {
	t.Helper()
	conn := s.dial(t)
	go func() {
		_, _ = io.WriteString(conn, text)
		_ = conn.CloseWrite()
	}()
	replies, err := io.ReadAll(conn)
	check(t, err)
	return slices.Collect(strings.Lines(string(replies)))
}

func call(id, method, params string) string {
	return fmt.Sprintf(`{"jsonrpc":"2.0","id":%s,"method":%q,"params":%s}`, id, method, params)
}

type message struct {
	ID     json.RawMessage
	Method string
	Params json.RawMessage
	Result json.RawMessage
	Error  struct {
		Code int
		Data rpc.Error
	}
}

func TestBadMessagesGetOneClearErrorAndTheConnectionGoesOn(t *testing.T) {
	s := serve(t, "")
	for _, c := range []struct {
		name, line, id string
		number         int
		says           string
	}{
		{"not JSON", `{"jsonrpc":`, "null", -32700, "not JSON"},
		{"no call", `7`, "null", -32600, `"jsonrpc": "2.0"`},
		{"another version", `{"jsonrpc":"1.0","id":4,"method":"job.list"}`, "4", -32600, `"2.0"`},
		{"a bad id in what is not JSON", `{"id":true, oops`, "null", -32700, "not JSON"},
		{"an id after a bad member", `{"jsonrpc":2.0,"method":"x","id":7}`, "7", -32600, `"2.0"`},
		{"an id that is not UTF-8", call("\"\xff\"", "job.list", "{}"), "null", -32600, `"id"`},
		{"parameters that are a string", `{"jsonrpc":"2.0","method":"job.list","params":"x"}`, "null", -32600, `"params"`},
		{"no parameters, with a space", call("1", "job.get", "[ ]"), "1", -32602, "job_id"},
		{"two timeouts", call("1", "workspace.exec", `{"id":"w","command":"ls","timeout":1,"limits":{"timeout_ms":5}}`), "1", -32602, "limits.timeout_ms"},
		{"an empty batch", `[]`, "null", -32600, "empty"},
		{"a long batch", "[" + strings.Repeat("1,", 1000) + "1]", "null", -32600, "1000 calls"},
		{"a long line", strings.Repeat("x", 33<<20), "null", -32600, "bytes"},
		{"an unknown method", call(`"a"`, "job.lst", "{}"), `"a"`, -32601, `"job.list"`},
		{"parameters by position", call("1", "job.get", `["x"]`), "1", -32602, "params"},
		{"no request", call("1", "job.run", `{}`), "1", -32602, "request: is required"},
		{"an unknown field", call("1", "job.run", `{"request":{"command":{"args":["ls"]}}}`), "1", -32602, `request.command.args: unknown field; the nearest is "argv"`},
		{"a relative path", call("1", "job.submit", `{"request":{"command":{"argv":["ls"]},"workspace":{"path":"."}}}`), "1", -32602, "workspace.path"},
		{"a kernel of the caller's", call("1", "job.run", `{"request":{"command":{"argv":["ls"]},"backend":{"kernel_path":"/k"}}}`), "1", -32602, "backend.kernel_path"},
		{"an id that is a path", call("1", "job.get", `{"job_id":"../x"}`), "1", -32602, "job_id"},
		{"an unknown job", call("1", "job.wait", `{"job_id":"x"}`), "1", -32000, "there is no job x"},
		{"a wrong cursor", call("1", "job.list", `{"cursor":"!"}`), "1", -32602, "cursor"},
	} {
		t.Run(c.name, func(t *testing.T) {
			replies := s.converse(t, c.line+"\r\n\n"+call(`"next"`, "job.list", "null"))
			equal(t, "replies", len(replies), 2)
			for _, reply := range replies {
				if m := decode[message](t, reply); string(m.ID) == `"next"` {
					equal(t, "jobs that came of it", string(m.Result), `{"jobs":[]}`)
				} else {
					equal(t, "id and number", fmt.Sprint(string(m.ID), " ", m.Error.Code), fmt.Sprint(c.id, " ", c.number))
					contains(t, "message", m.Error.Data.Message, c.says)
				}
			}
		})
	}
}

func TestAClientThatHalfClosesGetsItsStreamAndResult(t *testing.T) {
	replies := serve(t, "").converse(t, "\uFEFF"+call(`"r1"`, "job.run",
		`{"stream":true,"request":{"job_id":"j","trace":{"n":null,"big":12345678901234567890},"policy":{"allow_shell":true},"command":{"argv":["sh","-c","sleep 0.2; printf hi"]}}}`))
	if len(replies) != 3 {
		t.Fatal(replies)
	}
	equal(t, "first", replies[0], `{"jsonrpc":"2.0","method":"job.started","params":{"request_id":"r1","job_id":"j"}}`+"\n")
	equal(t, "second", replies[1], `{"jsonrpc":"2.0","method":"job.output","params":{"job_id":"j","stream":"stdout","offset":0,"base64":"aGk="}}`+"\n")
	for _, want := range []string{`"id":"r1"`, `"status":"completed"`, `"trace":{"n":null,"big":12345678901234567890}`, `"artifacts":[]`, `"limits_hit":[]`, `"signal":null`} {
		contains(t, "last", replies[2], want)
	}
}

func TestHangingUpCancelsARunButNotASubmission(t *testing.T) {
	s := serve(t, "")
	for name, halfFirst := range map[string]bool{"at-once": false, "after-half-closing": true} {
		conn := s.dial(t)
		fmt.Fprintln(conn, call("1", "job.run", `{"stream":true,"request":{"job_id":"`+name+`","command":{"argv":["sleep","900"]}}}`))
		if halfFirst {
			check(t, conn.CloseWrite())
		}
		_, err := bufio.NewReader(conn).ReadString('\n')
		check(t, errors.Join(err, conn.Close()))
		equal(t, name, codeOf(s.wait(t, rpc.JobID(name))), rpc.CodeCancelled)
	}
	equal(t, "a submission", s.wait(t, s.submit(t, script("sleep 0.3"))).Status, rpc.StatusCompleted)
}

// The client here is an independent implementation of JSON-RPC.
func TestBatchesAndCallsRunSideBySide(t *testing.T) {
	s := serve(t, "")
	id := s.submitRunning(t, "read -r line; echo $line")
	conn := s.dial(t)
	client := jrpc2.NewClient(channel.Line(conn, conn), nil)
	defer client.Close()
	replies, err := client.Batch(t.Context(), []jrpc2.Spec{
		{Method: "job.wait", Params: rpc.JobParams{JobID: id}}, // which ends only if the later ones are served
		{Method: "job.input", Params: rpc.InputParams{JobID: id, Data: []byte("in ")}, Notify: true},
		{Method: "job.input", Params: rpc.InputParams{JobID: id, Data: []byte("order\n")}},
		{Method: "job.get", Params: rpc.JobParams{JobID: "none"}},
	})
	check(t, err)
	equal(t, "stdout", decode[rpc.RunJobResult](t, replies[0].ResultString()).Stdout.Text, "begun\nin order\n")
	equal(t, "input", replies[1].ResultString(), "{}")
	equal(t, "error", replies[2].Error().Code, -32000)
}

func TestInputSignalsAndAttach(t *testing.T) {
	s, ctx := serve(t, ""), t.Context()
	id := s.submitRunning(t, "trap 'echo caught; exit 3' INT; cat; echo closed; while :; do sleep 0.05; done")
	var seen strings.Builder
	result, err := s.Attach(ctx, rpc.AttachParams{JobID: id, StdoutOffset: 2}, func(chunk rpc.OutputChunk) error {
		equal(t, "offset", chunk.Offset, int64(2+seen.Len()))
		seen.Write(chunk.Data)
		switch seen.String() {
		case "gun\n":
			return s.Input(ctx, rpc.InputParams{JobID: id, Data: []byte("typed\n"), EOF: true})
		case "gun\ntyped\nclosed\n":
			equal(t, "input after its end", rpc.CodeOf(s.Input(ctx, rpc.InputParams{JobID: id, Data: []byte("x")})), rpc.CodeConflict)
			equal(t, "an unknown signal", rpc.CodeOf(s.Signal(ctx, id, "SIGNONE")), rpc.CodeInvalid)
			equal(t, "deleting it now", rpc.CodeOf(s.Delete(ctx, id)), rpc.CodeConflict)
			return s.Signal(ctx, id, "int")
		}
		return nil
	})
	check(t, err)
	equal(t, "output", seen.String(), "gun\ntyped\nclosed\ncaught\n")
	exits("3")(t, result, "")
	equal(t, "a signal after the end", rpc.CodeOf(s.Signal(ctx, id, "TERM")), rpc.CodeConflict)
	check(t, s.Delete(ctx, id))
	_, err = s.Get(ctx, id)
	equal(t, "after deleting", rpc.CodeOf(err), rpc.CodeNotFound)
}

func TestAStreamHasAllOfTheOutputAndTheRecordItsEnds(t *testing.T) {
	s, ctx := serve(t, ""), t.Context()
	request := script("seq 300000 | tee numbers")
	request.Limits.MaxStdoutBytes, request.Policy.ArtifactGlobs = new(int64(1000)), []string{"numbers"}
	var streamed, artifact bytes.Buffer
	result, err := s.Stream(ctx, request, rpc.Events{Output: func(c rpc.OutputChunk) error { _, err := streamed.Write(c.Data); return err }})
	check(t, err)
	check(t, s.ReadArtifact(ctx, &artifact, result.JobID, "numbers"))
	if artifact.Len() != 1988895 || !bytes.Equal(streamed.Bytes(), artifact.Bytes()) {
		t.Errorf("streamed %d bytes, and the artifact has %d", streamed.Len(), artifact.Len())
	}
	var kept int64
	_, err = s.Attach(ctx, rpc.AttachParams{JobID: result.JobID}, func(c rpc.OutputChunk) error {
		kept += int64(len(c.Data))
		equal(t, "bytes at their offset", string(c.Data), string(streamed.Bytes()[c.Offset:][:len(c.Data)]))
		return nil
	})
	check(t, err)
	equal(t, "bytes kept", kept, result.Stdout.TotalBytes-result.Stdout.Gap.Bytes)
	equal(t, "a path out of the artifacts", rpc.CodeOf(s.ReadArtifact(ctx, io.Discard, result.JobID, "../request.json")), rpc.CodeInvalid)
}

func TestACallerThatNeverReadsCannotOutstayTheTimeout(t *testing.T) {
	s := serve(t, "")
	conn := s.dial(t)
	fmt.Fprintln(conn, call("1", "job.run", `{"stream":true,"request":{"job_id":"j","limits":{"timeout_ms":300},"command":{"argv":["cat","/dev/zero"]}}}`))
	_, err := conn.Read(make([]byte, 1))
	check(t, err)
	equal(t, "status", s.wait(t, "j").Status, rpc.StatusTimedOut)
}

func TestAnIDNamesOneJob(t *testing.T) {
	s := serve(t, "")
	request := func(text string) *rpc.RunJobRequest { r := script(text); r.JobID = "once"; return r }
	outputs := make(chan string)
	for range 8 {
		go func() {
			result, err := s.Run(t.Context(), request("cat /proc/sys/kernel/random/uuid"))
			if err != nil {
				outputs <- err.Error()
				return
			}
			outputs <- result.Stdout.Text
		}()
	}
	seen := map[string]int{}
	for range 8 {
		seen[<-outputs]++
	}
	equal(t, "callers with the first job's output", seen[s.get(t, "once").Stdout.Text], 8)
	_, err := s.Run(t.Context(), request("true"))
	equal(t, "another request", rpc.CodeOf(err), rpc.CodeConflict)
}

func TestTheQueueIsBoundedAndKeepsOrder(t *testing.T) {
	s, ctx := serve(t, "[queue]\nmax_concurrent = 1", "--queue-capacity", "3"), t.Context()
	first := s.submitRunning(t, "sleep 900")
	queued := []rpc.JobID{s.submit(t, script("true")), s.submit(t, script("true")), s.submit(t, script("true"))}
	_, err := s.Submit(ctx, script("true"))
	equal(t, "one too many", rpc.CodeOf(err), rpc.CodeQueueFull)

	page, err := s.List(ctx, rpc.ListParams{Status: rpc.StatusQueued, Limit: 2})
	check(t, err)
	rest, err := s.List(ctx, rpc.ListParams{Status: rpc.StatusQueued, Cursor: page.NextCursor})
	check(t, err)
	var listed []rpc.JobID
	for _, j := range slices.Backward(append(page.Jobs, rest.Jobs...)) {
		listed = append(listed, j.JobID)
	}
	equal(t, "listed, oldest first", fmt.Sprint(listed, rest.NextCursor), fmt.Sprint(queued, ""))

	for _, id := range []rpc.JobID{queued[1], first} {
		result, err := s.Cancel(ctx, id)
		check(t, err)
		equal(t, "status after a cancel", result.Status, rpc.StatusCancelled)
	}
	a, b := s.wait(t, queued[0]), s.wait(t, queued[2])
	if a.Status != rpc.StatusCompleted || b.Status != rpc.StatusCompleted || b.StartedAt.Before(*a.EndedAt) {
		t.Errorf("first %+v, then %+v", a, b)
	}
}

func TestReplayNeedsNoSourceAndRepeatsInput(t *testing.T) {
	s, ctx := serve(t, ""), t.Context()
	source := user{}.dir(t)
	user{}.sh(t, source, "echo file >f")
	request := script("cat f -")
	request.Workspace.Path, request.Command.Interactive, request.Command.Stdin = source, true, new("given\n")
	id := s.submit(t, request)
	check(t, s.Input(ctx, rpc.InputParams{JobID: id, Data: []byte("typed\n"), EOF: true}))
	s.wait(t, id)
	check(t, os.Remove(source+"/f"))
	for range 2 { // then a replay of the replay
		again, err := s.Replay(ctx, id)
		check(t, err)
		equal(t, "replay", fmt.Sprint(again.Stdout.Text, again.Replay.Of, *again.Replay.Matches, again.Replay.Differences), fmt.Sprint("file\ngiven\ntyped\n", id, true, []string{}))
		id = again.JobID
	}
	random := s.wait(t, s.submit(t, script("cat /proc/sys/kernel/random/uuid")))
	again, err := s.Replay(ctx, random.JobID)
	check(t, err)
	equal(t, "a job that varies", fmt.Sprint(*again.Replay.Matches, again.Replay.Differences), "false [stdout]")
}

func TestTheOperatorsSettingsAreACeiling(t *testing.T) {
	s := serve(t, "[autonomy]\nallowed_commands = [\"bash\"]\n[limits]\nmax_open_files = 100\n")
	equal(t, "the default under a lower ceiling", s.wait(t, s.submit(t, script("ulimit -n"))).Stdout.Text, "100\n")
	over, other := script("true"), script("")
	over.Limits.MaxOpenFiles, other.Command.Argv = new(int64(101)), []string{"true"}
	equal(t, "a limit above it", codeOf(s.wait(t, s.submit(t, over))), rpc.CodeLimitExceeded)
	equal(t, "another program", codeOf(s.wait(t, s.submit(t, other))), rpc.CodeCommandDenied)
}

func TestDiscoverDescribesWhatTheDaemonSaysAndTheDocsListIt(t *testing.T) {
	s := serve(t, "")
	result := func(method, params string) string {
		return string(decode[message](t, s.converse(t, call("1", method, params))[0]).Result)
	}
	document := decode[struct {
		Methods []struct {
			Name   string
			Result struct{ Schema *jsonschema.Schema }
		}
		Components struct{ Schemas map[string]*jsonschema.Schema }
	}](t, strings.ReplaceAll(result("rpc.discover", "{}"), "#/components/schemas/", "#/$defs/"))
	docs, err := os.ReadFile("../../docs/api.md")
	check(t, err)
	request := `{"request":{"job_id":"j","trace":{"a":1},"workspace":{"files":{"a":"text"}},"policy":{"artifact_globs":["*"]},"command":{"argv":["touch","b"]}}}`
	result("job.run", request)
	samples := map[string]string{
		"job.run": request, "job.validate": request, "job.submit": request, "job.list": "{}", "system.info": "{}",
		"job.changes": `{"job_id":"j"}`, "job.diff": `{"job_id":"j"}`, "job.replay": `{"job_id":"j"}`, "job.read_artifact": `{"job_id":"j","path":"a"}`,
	}
	for _, m := range document.Methods {
		equal(t, m.Name+" is in docs/api.md", bytes.Contains(docs, []byte("`"+m.Name+"`")), true)
		if params, ok := samples[m.Name]; ok {
			delete(samples, m.Name)
			m.Result.Schema.Defs = document.Components.Schemas
			schema, err := m.Result.Schema.Resolve(nil)
			check(t, err)
			if err := schema.Validate(*decode[map[string]any](t, result(m.Name, params))); err != nil {
				t.Errorf("%s: %v", m.Name, err)
			}
		}
	}
	equal(t, "methods that are not described", len(samples), 0)
}

func TestABatchsReplyIsBounded(t *testing.T) {
	s := serve(t, "")
	get := call("1", "job.get", `{"job_id":"`+string(s.wait(t, s.submit(t, script("printf %1000000s"))).JobID)+`"}`)
	codes := map[rpc.Code]int{}
	for _, m := range *decode[[]message](t, s.converse(t, "["+strings.Repeat(get+",", 39)+get+"]")[0]) {
		codes[m.Error.Data.Code]++
	}
	equal(t, "replies by error", fmt.Sprint(codes), "map[:33 reply.too_large:7]")
}

func TestInputForOneJobDoesNotWaitForAnothers(t *testing.T) {
	s := serve(t, "")
	deaf, listening := s.submitRunning(t, "sleep 900"), s.submitRunning(t, "cat")
	conn := s.dial(t)
	fmt.Fprintln(conn, call("1", "job.input", fmt.Sprintf(`{"job_id":%q,"base64":%q}`, deaf, strings.Repeat("AAAA", 1<<18))))
	fmt.Fprintln(conn, call("2", "job.input", fmt.Sprintf(`{"job_id":%q,"eof":true}`, listening)))
	equal(t, "status", s.wait(t, listening).Status, rpc.StatusCompleted)
}
