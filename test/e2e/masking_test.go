package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

const plainToken = "t0k3nV4lue9"

func TestTheAuditLogHasNoPlainToken(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	fill := strings.NewReplacer("VALUE", plainToken).Replace
	r := script(fill("API_TOKEN=VALUE printenv API_TOKEN; : 'https://me:VALUE@h.test/?access_token=VALUE&page=2'"))
	r.Trace = []byte(fill(`{"callback":"https://h.test/?token=VALUE"}`))
	equal(t, "what the job got", s.run(t, r).Stdout.Text, plainToken+"\n")
	denied := script("")
	denied.Command, denied.Policy.AllowedCommands = rpc.Command{Argv: []string{"login", "--token", plainToken}}, []string{"true"}
	equal(t, "the second job", s.run(t, denied).Status, rpc.StatusPolicyDenied)
	s.run(t, script(": "+strings.Repeat(fill("token=VALUE "), 2000)))

	log := user{}.sh(t, s.store, "cat audit/*")
	equal(t, "the tokens in the log, whole or cut", strings.Count(log, plainToken[:2]), 0)
	for _, want := range []string{"API_TOKEN=*** printenv API_TOKEN", "https://***@h.test/?access_token=***", "page=2", `?token=***"}`, `"--token","***"`, `"truncated":true`} {
		contains(t, "the log", log, want)
	}
}

func TestAWorkspaceShowsNoTokenAndKeepsIt(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	cli := func(args ...string) string {
		return succeed(t, user{}.runner(t, append([]string{"--socket", s.socket, "workspace"}, args...)...))
	}
	shown := cli("create", "w", "--allow-command", "*", "--env", "NPM_TOKEN="+plainToken, "--env", "DB=postgres://me:"+plainToken+"@db/x", "--env", "COLOUR=blue")
	shown += cli("update", "w", "--env", "COLOUR=red") // which sends the others back as it was shown them
	shown += cli("info", "w") + cli("info", "w", "--json") + cli("list", "--json")
	equal(t, "the tokens shown", strings.Count(shown, plainToken), 0)
	info, err := s.WorkspaceInfo(t.Context(), "w")
	check(t, err)
	equal(t, "the variables", fmt.Sprint(info.Env), "map[COLOUR:red DB:postgres://***@db/x NPM_TOKEN:***]")

	_, err = s.CreateWorkspace(t.Context(), rpc.WorkspaceParams{WorkspaceSettings: info.WorkspaceSettings})
	contains(t, "a new workspace with the masks", fmt.Sprint(err), "give its real value")
	info.Env["DB"] = "postgres://***@other/x"
	_, err = s.UpdateWorkspace(t.Context(), rpc.WorkspaceParams{ID: "w", WorkspaceSettings: info.WorkspaceSettings})
	contains(t, "an edit around a mask", fmt.Sprint(err), "DB has ***")

	cli("fork", "w", "fork")
	equal(t, "what a job gets", cli("exec", "fork", "echo $NPM_TOKEN $DB $COLOUR"), fmt.Sprintf("%s postgres://me:%[1]s@db/x red\n", plainToken))
}
