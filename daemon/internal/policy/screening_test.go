package policy

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/rpc"
)

// unscreened returns a request for a command string with the screen off, and with more members in its policy.
func unscreened(t *testing.T, c *config.Config, text, more string) *rpc.RunJobRequest {
	t.Helper()
	quoted, err := json.Marshal(text)
	if err != nil {
		t.Fatal(err)
	}
	return parse(t, c, `{"command":{"shell":`+string(quoted)+`},"policy":{"screen":false`+more+`}}`)
}

func TestAListFromAnyoneOrTheOperatorsWishBringsTheScreenBack(t *testing.T) {
	const passed = "command.shell has passed the screen, which is on because of "
	for _, test := range []struct {
		operator      func(*config.Autonomy)
		policy, cause string
	}{
		{func(a *config.Autonomy) { a.Screen = config.ScreenAlways }, ``, "the operator's autonomy.screen"},
		{func(a *config.Autonomy) { a.AllowedCommands = []string{"ls"} }, ``, "the operator's autonomy.allowed_commands"},
		{func(*config.Autonomy) {}, `,"allowed_commands":["@dev"]`, "policy.allowed_commands"},
		{func(*config.Autonomy) {}, `,"executables":{"git":{"deny_args":["push"]}}`, "policy.executables"},
	} {
		c := config.Default()
		test.operator(&c.Autonomy)
		if decision, _ := Decide(c, unscreened(t, c, "ls", test.policy)); decision.Messages[0] != passed+test.cause {
			t.Errorf("%s: the decision says %q", test.cause, decision.Messages)
		}
		for text, want := range map[string]rpc.Code{"ls /etc": rpc.CodePathDenied, "ls '": rpc.CodeInvalid, strings.Repeat(" ", 4097): rpc.CodeTooLarge} {
			_, denial := Decide(c, unscreened(t, c, text, test.policy))
			if denial == nil || denial.Code != want || !strings.HasSuffix(denial.Hint, test.cause) {
				t.Errorf("%s: %.20q gives %+v, want %s", test.cause, text, denial, want)
			}
		}
	}
}

func TestWithoutTheScreenAnyStringPasses(t *testing.T) {
	c := config.Default()
	for _, policy := range []string{``, `,"allowed_commands":["ls","*"],"executables":{}`} {
		for _, text := range []string{"sudo rm -rf /", "cat /etc/passwd", "PATH=. nc", "echo x | sh", "echo '", strings.Repeat("(", request.MaxWordBytes)} {
			if decision, denial := Decide(c, unscreened(t, c, text, policy)); denial != nil || decision.Messages[0] != "command.shell was not screened" {
				t.Errorf("%.20q: %v", text, decision.Messages)
			}
		}
	}
	expect(t, c, unscreened(t, c, strings.Repeat(" ", request.MaxWordBytes+1), ""), rpc.CodeTooLarge)
	c.Autonomy.MaxShellBytes = 4096
	expect(t, c, unscreened(t, c, strings.Repeat(" ", 4096), ""), "")
	expect(t, c, unscreened(t, c, strings.Repeat(" ", 4097), ""), rpc.CodeTooLarge)
	c.Autonomy.Level = config.ReadOnly
	expect(t, c, unscreened(t, c, "true", ""), rpc.CodeReadOnly)
}

func TestWithoutTheScreenOnlyAListNarrowsProgramsAndVariables(t *testing.T) {
	c := config.Default()
	c.Policy.AllowedEnv, c.Policy.DeniedEnv = []string{"CI"}, []string{"LD_*"}
	for _, test := range []struct {
		command, policy string
		want            rpc.Code
	}{
		{`"argv":["./nc"]`, ``, ""},
		{`"argv":["zsh"]`, ``, ""},
		{`"argv":["nc"]`, `,"allowed_commands":["ls"]`, rpc.CodeCommandDenied},
		{`"shell":"ls"`, `,"allowed_commands":[]`, rpc.CodeCommandDenied},
		{`"shell":"ls","env":{"PATH":""}`, ``, ""},
		{`"shell":"ls","env":{"LD_PRELOAD":""}`, ``, rpc.CodeEnvDenied},
		{`"shell":"ls","env":{"A":"","CI":""}`, `,"allowed_env":["A"]`, ""},
		{`"shell":"ls","env":{"B":""}`, `,"allowed_env":["A"]`, rpc.CodeEnvDenied},
		{`"shell":"ls","env":{"A":""}`, `,"allowed_env":[]`, rpc.CodeEnvDenied},
	} {
		expect(t, c, parse(t, c, `{"command":{`+test.command+`},"policy":{"screen":false`+test.policy+`}}`), test.want)
	}
}

func TestWithoutTheScreenBlockedCommandsHoldAndNoOtherRule(t *testing.T) {
	c := config.Default()
	c.Autonomy.BlockedCommands = []string{"git push"}
	for rule, texts := range map[string][]string{
		"": {
			"sudo cat /etc/passwd", "dd if=/dev/zero >/dev/full; chmod 777 f; rm -r /usr", `export PATH="$HOME/bin:$PATH" LD_PRELOAD=x; git log`,
			"P=true; $P", `"$VENV/bin/python" x`, `bash -c "cd $DIR && make"`, `git commit -m "$(cat message)"`, ". ./env; export $(cat .env)",
			"cat <<'E'\n" + strings.Repeat("git push\n", 10_000) + "E",
		},
		"blocked_commands": {
			"git push", "sudo true; cat /etc/passwd; /usr/bin/git -C x push", "P=git; $P push", `"$BIN/git" push`, "PATH=. timeout 5 git push",
			`sh -c "cd $DIR; git push"`, "f() { git \"$@\"; }; f push", "bash <<<'git push'", "LD_X=git; $LD_X push",
		},
		"unknown_program": {
			"$(echo git) push", "$P push", "gi? push", `eval "$(cat script)"`, `sh -c "$X '"`, "alias g=git", "hash -p /usr/bin/git g", "fish -c true",
		},
		"protected_variable": {"BASH_CMDS[g]=/usr/bin/git; g push"},
		"piped_shell":        {"echo git push | sh"},
		"syntax":             {"git push\n'"},
		"complexity":         {strings.Repeat("{ ", 100) + "git push" + strings.Repeat("; }", 100)},
	} {
		for _, text := range texts {
			decision, denial := Decide(c, unscreened(t, c, text, ""))
			if denial == nil && (rule != "" || decision.Messages[0] != "command.shell was not screened, except for autonomy.blocked_commands") ||
				denial != nil && (denial.Details["rule"] != rule || !strings.Contains(denial.Hint, "autonomy.blocked_commands")) {
				t.Errorf("%.60q: got %q, want the rule %q", text, decision.Messages, rule)
			}
		}
	}
}

func TestAScreenedStringStartsInsideTheWorkspace(t *testing.T) {
	for _, test := range []struct {
		cwd, text string
		want      rpc.Code
	}{
		{"/workspace", "cat f", ""},
		{"/workspace", "cat ../f", rpc.CodePathDenied},
		{"/workspace/a", "cat ../f", ""},
		{"/workspace/a", "cat ../../f", rpc.CodePathDenied},
		{"/workspace2", "true", rpc.CodePathDenied},
		{"/workspace/../etc", "true", rpc.CodePathDenied},
		{"/tmp", "true", rpc.CodePathDenied},
		{"/", "rm -r usr", rpc.CodeBlocked},
	} {
		c := config.Default()
		r := unscreened(t, c, test.text, "")
		r.Command.Cwd = test.cwd
		expect(t, c, r, "")
		r.Policy.Screen = nil
		expect(t, c, r, test.want)
		if test.want == rpc.CodePathDenied {
			c.Autonomy.WorkspaceOnly = false
			expect(t, c, r, "")
		}
	}
}

func TestTheDefaultScreenKeepsItsVersionAndHash(t *testing.T) {
	const version = "sha256:be666f6313ed73449e522f5cb52f851a031f431774c40081b7d761bc9a7c854b"
	const hash = "3cd39766cd0b940e74ef3642cd82cce1ff22e6a2718d639631288a0452e063f8"
	c := config.Default()
	for policy, same := range map[string]bool{``: true, `,"screen":true`: true, `,"screen":false`: false} {
		got, err := request.Hash(*parse(t, c, `{"command":{"shell":"ls"},"policy":{"allow_shell":true`+policy+`}}`))
		if err != nil || (got == hash) != same {
			t.Errorf("with %q the hash is %s, %v", policy, got, err)
		}
	}
	r := parse(t, c, `{"command":{"shell":"ls"},"policy":{"allow_shell":true}}`)
	if got := expect(t, c, r, ""); got != version {
		t.Errorf("the version is %s", got)
	}
	c.Autonomy.Screen = config.ScreenAlways
	if expect(t, c, r, "") == version {
		t.Error("autonomy.screen does not change the version")
	}
}
