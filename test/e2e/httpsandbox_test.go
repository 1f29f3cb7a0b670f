package e2e

import (
	"bufio"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

func TestASandboxIsWorkedInOverHTTP(t *testing.T) {
	t.Parallel()
	s := serve(t, "", "--addr", "127.0.0.1:0")
	key, stranger := s.newKey(t), s.newKey(t)
	bare := func(b bearer, method, path string) response {
		return send(t, method, b.url+path, "", "Authorization", "Bearer "+b.key)
	}
	listed := func(query string) string {
		var ids []rpc.SandboxID
		list := decode[rpc.SandboxList](t, key.expect(200, "/sandboxes?"+query, ""))
		for _, b := range list.Sandboxes {
			ids = append(ids, b.ID)
		}
		return fmt.Sprint(ids, list.NextCursor)
	}
	key.expect(201, "/sandboxes", `{"id":"a","metadata":{"task":"x=1","team":"red"}}`)
	key.expect(201, "/sandboxes", `{"id":"b","metadata":{"team":"blue"}}`)
	key.expect(409, "/sandboxes", `{"id":"a"}`)
	contains(t, "an update", key.expect(200, "/sandboxes/b/update", `{"metadata":{"team":"red"}}`), `"team":"red"`)

	job := decode[rpc.RunJobResult](t, key.expect(202, "/sandboxes/a/exec", `{"command":{"shell":"echo kept >f; mv f file; sleep 600"},"background":true}`))
	equal(t, "a background job", job.Status, rpc.StatusRunning)
	read := `{"command":{"shell":"until [ -e file ]; do sleep 0.01; done; cat file"}}`
	equal(t, "a command beside it", decode[rpc.RunJobResult](t, key.expect(200, "/sandboxes/a/exec", read)).Stdout.Text, "kept\n")
	contains(t, "a stop", bare(key, http.MethodPost, "/sandboxes/a/stop").body, `"stop_cause":"requested"`)
	for query, want := range map[string]string{
		"": "[a b]", "state=running": "[b]", "metadata=team=red": "[a b]", "metadata=team=red&metadata=task=x=1": "[a]", "limit=1": "[a]a", "cursor=a": "[b]",
	} {
		equal(t, "the list of "+query, listed(query), want)
	}
	contains(t, "the next command", key.expect(200, "/sandboxes/a/exec", read), `"notice":"the sandbox was stopped on request`)

	for _, c := range []struct{ path, body, field string }{
		{"?metadata=team", "", "metadata"},
		{"?metadata=a=1&metadata=a=2", "", "metadata"},
		{"?state=asleep", "", "state"},
		{"", `{"idle_ms":-1}`, "idle_ms"},
		{"/a/exec", `{"command":{"argv":["true"],"login":true},"stream":true}`, "command.login"},
	} {
		contains(t, "a refusal", key.expect(422, "/sandboxes"+c.path, c.body), `"field":"`+c.field+`"`)
	}
	for path, body := range map[string]string{"": "", "/update": "{}", "/stop": "{}", "/exec": `{"command":{"argv":["true"]},"stream":true}`} {
		stranger.expect(404, "/sandboxes/a"+path, body)
	}
	equal(t, "a stranger's deletion", bare(stranger, http.MethodDelete, "/sandboxes/a").status, 404)
	key.expect(200, "/sandboxes/a", "")
	equal(t, "the owner's", bare(key, http.MethodDelete, "/sandboxes/a").status, 200)
	key.expect(404, "/sandboxes/a", "")
}

func TestASandboxsCommandIsStreamedOverHTTP(t *testing.T) {
	t.Parallel()
	s := serve(t, "", "--addr", "127.0.0.1:0")
	url := s.url(t) + "/sandboxes"
	fetch(t, url, `{"id":"a"}`)
	r := fetch(t, url+"/a/exec", `{"command":{"shell":"head -c 300000 /dev/zero; exit 3"},"limits":{"max_stdout_bytes":100},"stream":true}`)
	equal(t, "the type", r.header.Get("Content-Type"), "text/event-stream")
	events, bytes := "", 0
	for _, event := range regexp.MustCompile(`event: (\w+)\n(?:id: .*\n)?data: (.*)\n\n`).FindAllStringSubmatch(r.body, -1) {
		if event[1] == "output" {
			bytes += len(decode[rpc.OutputChunk](t, event[2]).Data)
		} else {
			events += fmt.Sprint(event[1], " at ", bytes, ". ")
		}
	}
	equal(t, "the events", events, "started at 0. result at 300000. ")
	contains(t, "the result", r.body[strings.LastIndex(r.body, "event: "):], `"exit_code":3`)

	endless := `{"job_id":"j","command":{"shell":"echo up; sleep 600"},"stream":true}`
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url+"/a/exec", strings.NewReader(endless))
	check(t, err)
	request.Header.Set("Content-Type", "application/json")
	stream, err := new(http.Transport).RoundTrip(request)
	check(t, err)
	for lines := bufio.NewScanner(stream.Body); !strings.Contains(lines.Text(), `"text":"up\n"`); {
		if !lines.Scan() {
			t.Fatal("the stream has ended without the output")
		}
	}
	stream.Body.Close()
	equal(t, "a job whose reader has hung up", s.wait(t, "j").Status, rpc.StatusCancelled)
	contains(t, "a stream of the background", fetch(t, url+"/a/exec", `{"command":{"shell":"exit 4"},"stream":true,"background":true}`).body, `"exit_code":4`)
}
