package e2e

import (
	"bufio"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

func TestAWorkspaceIsWorkedInOverHTTP(t *testing.T) {
	t.Parallel()
	url := serve(t, "", "--addr", "127.0.0.1:0").url(t)
	for _, c := range []struct {
		path, body string
		status     int
		says       string
	}{
		{"", `{"id":"w"}`, 201, `"id":"w"`},
		{"/w/files/write", `{"path":"src/a.txt","content":"one\n"}`, 200, `"size_bytes":4`},
		{"/w/exec", `{"command":"cat a.txt; printf '\\377' >b; git init -q; exit 3","cwd":"src"}`, 200, `{"exit_code":3,"stdout":"one\n","stderr":"","duration_ms":`},
		{"/w/exec", `{"command":"head -c 200000 /dev/zero"}`, 200, `"truncated":true,"job_id":"job_`},
		{"/w/exec", `{"command":"kill -9 $$"}`, 200, `"exit_code":137`},
		{"/w/exec", `{"command":"sleep 60","timeout":0.1}`, 200, `{"exit_code":-1,|"timed_out":true}`},
		{"/w/exec", `{"command":"sudo ls"}`, 200, `{"exit_code":-1,|"error":{"code":"policy.blocked"`},
		{"/w/exec", `{"command":"ls","timeout":301}`, 200, `{"exit_code":-1,|"job_id":null,"error":{"code":"policy.limit_exceeded"`},
		{"/w/exec", `{"comand":"ls"}`, 422, "nearest"},
		{"/w/exec", "", 405, `{"error":{`},
		{"/w/exit", "", 404, "there is no route"},
		{"/none/exec", `{"command":"ls"}`, 404, "not_found"},
		{"/w/git", `{"operation":"add","args":["a.txt"],"cwd":"src"}`, 200, `"exit_code":0`},
		{"/w/git", `{"operation":"commit","args":"-m \"#1 costs $HOME; *\"","cwd":"src"}`, 200, "#1 costs $HOME; *"},
		{"/w/git", `{"operation":"commit","args":"-m 'open"}`, 422, "args"},
		{"/w/git", `{"operation":"fetch","args":"--upload-pack=ls"}`, 200, `{"exit_code":-1,|"code":"policy.`},
		{"/w/files?path=src&limit=2", "", 200, `"path":"src/a.txt"|next_cursor`},
		{"/w/files?recursiv=1", "", 422, "the nearest is recursive"},
		{"/w/files?limit=many", "", 422, "limit: want a whole number"},
		{"/w/files/content?path=src/a.txt", "", 200, `"content":"one\n"`},
		{"/w/files/grep?pattern=ONE&ignore_case=true&include=*.md&include=*.txt", "", 200, `[{"path":"src/a.txt","line":1,"text":"one"}]`},
		{"/w/files/download?path=src/b", "", 200, "\xff"},
		{"/w/files/download?path=absent", "", 404, "not_found"},
		{"/w/exec", `{"command":"echo K=1 >.env; echo / | xargs -I{} ln -s {} out"}`, 200, `"exit_code":0`},
		{"/w/files/content?path=.env", "", 403, "policy.path_denied"},
		{"/w/files/download?path=.env", "", 403, "policy.path_denied"},
		{"/w/files/download?path=out/etc/passwd", "", 403, "policy.path_denied"},
		{"/w/files?path=..", "", 403, "policy.path_denied"},
		{"/w/files/write", `{"path":"../x","content":""}`, 403, "policy.path_denied"},
	} {
		r := fetch(t, url+"/workspaces"+c.path, c.body)
		equal(t, c.path+c.body, r.status, c.status)
		for part := range strings.SplitSeq(c.says, "|") {
			contains(t, c.path+c.body, r.body, part)
		}
	}
	part := fetch(t, url+"/workspaces/w/files/download?path=src/a.txt", "", "Range", "bytes=1-2")
	equal(t, "a range", part.body+" "+part.header.Get("Content-Disposition"), "ne attachment; filename=a.txt")
}

func TestAJobIsFollowedCancelledAndDownloadedOverHTTP(t *testing.T) {
	t.Parallel()
	s := serve(t, "", "--addr", "127.0.0.1:0")
	job := script(`mkdir out; echo report >'out/a b'; printf 'h\303'; read line; printf '\251'; sleep 600`)
	job.Command.Interactive, job.Policy.ArtifactGlobs = true, []string{"out/*"}
	id := s.submit(t, job)
	url := s.url(t) + "/v1/jobs/" + string(id)
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url+"/output", nil)
	check(t, err)
	stream, err := http.DefaultClient.Do(request)
	check(t, err)
	defer stream.Body.Close()
	lines := bufio.NewScanner(stream.Body)
	next := func() (event string) {
		for lines.Scan() && !strings.HasPrefix(lines.Text(), "data:") {
			event += lines.Text() + " "
		}
		return event + lines.Text()
	}
	// The job cannot go on until this has come, so it has not been buffered.
	contains(t, "the first event", next(), `event: output id: 2,0 data: {"job_id":"`+string(id)+`","stream":"stdout","offset":0,"base64":"aMM=","text":"h"}`)
	check(t, s.Input(t.Context(), rpc.InputParams{JobID: id, Data: []byte("\n")}))
	contains(t, "the second", next(), `"text":"é"`)
	contains(t, "a cancel", fetch(t, url+"/cancel", "{}").body, `"status":"cancelled"`)
	contains(t, "the last", next(), `event: result data: {"job_id":"`+string(id)+`","status":"cancelled"`)
	resumed := fetch(t, url+"/output", "", "Last-Event-ID", "2,0").body
	equal(t, "resumed", fmt.Sprint(strings.Count(resumed, "event: output"), strings.Contains(resumed, `"offset":2`)), "1 true")
	equal(t, "an artifact", fetch(t, url+"/artifacts/out/a%20b", "").body, "report\n")
	equal(t, "a path out of those", fetch(t, url+"/artifacts/..%2Frequest.json", "").status, http.StatusUnprocessableEntity)
	equal(t, "an unknown job's output", fetch(t, s.url(t)+"/v1/jobs/none/output", "").status, http.StatusNotFound)
}
