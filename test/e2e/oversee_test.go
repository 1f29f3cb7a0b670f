package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

func TestOnlyTheOperatorListsAndCancelsOthersJobs(t *testing.T) {
	t.Parallel()
	s, ctx := serveWithHelper(t, ""), t.Context()
	cli := func(u user, args ...string) outcome {
		return finish(t, u.runner(t, append(args, "--socket", s.socket)...))
	}
	background := func(u user, id rpc.JobID) {
		r := script("sleep 600")
		r.JobID = id
		text, err := json.Marshal(r)
		check(t, err)
		cmd := u.runner(t, "run", "--request", "-", "--socket", s.socket)
		cmd.Stdin = strings.NewReader(string(text))
		check(t, cmd.Start())
		t.Cleanup(func() { _ = cmd.Wait() })
		eventually(t, "the job runs", func() bool { return strings.Contains(cli(u, "show", string(id)).stdout, "running") })
	}
	background(alice, "twin")
	background(bob, "twin")
	background(bob, "single")

	var rows []string
	for p := (rpc.ListParams{All: true, Limit: 1}); ; {
		page, err := s.List(ctx, p)
		check(t, err)
		rows = append(rows, fmt.Sprint(page.Jobs[0].JobID, " ", page.Jobs[0].Caller))
		p.Cursor = page.NextCursor
		if p.Cursor == "" {
			break
		}
	}
	equal(t, "everyone's jobs, page by page", strings.Join(rows, ", "), "single 61302, twin 61302, twin 61301")
	equal(t, "the operator's own", strings.Count(cli(user{}, "jobs").stdout, "\n"), 1)
	contains(t, "one caller's", strings.Join(strings.Fields(cli(user{}, "jobs", "--caller", "61301").stdout), " "), "COMMAND twin 61301 running")

	for _, args := range [][]string{{"jobs", "--all"}, {"jobs", "--caller", "61302"}, {"cancel", "single", "--caller", "61302"}} {
		contains(t, fmt.Sprint("another caller's ", args), cli(alice, args...).stderr, "for the operator")
	}
	contains(t, "another caller's cancel", cli(alice, "cancel", "single").stderr, "there is no job single")
	_, err := s.ForMCP().CancelFor(ctx, "61302", "single")
	equal(t, "a cancel by the operator's model", rpc.CodeOf(err), rpc.CodeUnauthorized)
	_, err = s.CancelFor(ctx, "../callers/61302", "single")
	equal(t, "a caller that is a path", rpc.CodeOf(err), rpc.CodeInvalid)

	contains(t, "an id that two callers have", cli(user{}, "cancel", "twin").stderr, "--caller")
	for _, args := range [][]string{{"cancel", "single"}, {"cancel", "twin", "--caller", "61301"}} {
		contains(t, fmt.Sprint(args), cli(user{}, args...).stdout, "cancelled")
	}
	contains(t, "what the owner is told", cli(alice, "show", "twin").stdout, "cancelled by the operator")
	contains(t, "the other job of that id", cli(bob, "show", "twin").stdout, "running")
	cli(bob, "cancel", "twin")

	log := strings.Join(strings.Fields(cli(user{}, "audit", "--limit", "1000", "--json").stdout), "")
	for _, entry := range []string{
		`"caller":"0","door":"socket","action":"job.list","outcome":"allow","subject":"all"`,
		`"caller":"0","door":"socket","action":"job.cancel","outcome":"allow","job_id":"twin","subject":"61301"`,
		`"caller":"61301","door":"socket","action":"job.cancel","outcome":"deny","job_id":"single","subject":"61302"`,
	} {
		contains(t, "the audit log", log, entry)
	}
}

func TestAKeyListsNoOtherCallersJobs(t *testing.T) {
	t.Parallel()
	s := serve(t, "", "--addr", "127.0.0.1:0")
	key, other := s.newKey(t), s.newKey(t)
	key.expect(201, "/workspaces", `{"id":"w"}`)
	public := s.newKey(t, "-w", "w", "--owner", key.id())
	public.expect(200, "/workspaces/w/exec", `{"command":"ls"}`)
	other.expect(403, "/v1/jobs?all", "")
	other.expect(403, "/v1/jobs?caller="+key.id(), "")
	contains(t, "the operator's list", succeed(t, user{}.runner(t, "jobs", "--all", "--socket", s.socket)), key.id()+" by "+public.id())
}
