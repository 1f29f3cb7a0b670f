package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// writeItDown puts $TOKEN into a file of the user's, a small and a large new one, a name and a link, beside one clean edit.
const writeItDown = `echo "token=$TOKEN" >>settings; printf 'me:%s' "$TOKEN" | base64 >encoded; { seq 100000; echo "$TOKEN"; } >large
	echo 2 >code; ln -s "$TOKEN" link`

func TestASecretThatAJobWritesDownIsNeitherKeptNorApplied(t *testing.T) {
	t.Parallel()
	p := newProject(t, "put settings a=1; put code 1; seq 50 >template")
	p.exec(writeItDown+`; touch "page?token=$TOKEN"`, "--job-id", "j", "--secret", "TOKEN", "--artifact", "*[edg]", "--artifact", "settings")
	result := decode[rpc.RunJobResult](t, p.cli("show", "j", "--json").stdout)
	equal(t, "the refused artifacts", fmt.Sprint(result.SkippedArtifacts),
		"[{encoded holds the value of a secret} {large holds the value of a secret} {settings holds the value of a secret}]")
	diff := p.cli("diff", "j")
	equal(t, "the files in the patch", strings.Count(diff.stdout, "diff --git"), 1)
	contains(t, "the note", diff.stderr, "page?token=***")
	p.cli("apply", "j")
	equal(t, "the directory", p.host("ls; cat code settings"), "code\nsettings\ntemplate\n2\na=1\n")

	p.exec(`mv template filled; echo "$TOKEN" >>filled`, "--job-id", "moves", "--secret", "TOKEN")
	p.try("apply", "moves")
	equal(t, "a file that was moved and given the secret", p.host("ls; wc -l <template"), "code\nsettings\ntemplate\n50\n")
	p.storeIsClean()
}

func TestASecretIsFoundWrappedOrEscaped(t *testing.T) {
	t.Parallel()
	p := newProject(t, "put code 1")
	const script = `printf %s "$TOKEN" | base64 -w 12 >wrapped; printf %s "$TOKEN" | od -An -v -tx1 | tr -d '\n' | tr ' ' % >quoted; echo 2 >code`
	p.exec(script, "--job-id", "j", "--secret", "TOKEN", "--artifact", "*ed")
	equal(t, "the refused artifacts", len(decode[rpc.RunJobResult](t, p.cli("show", "j", "--json").stdout).SkippedArtifacts), 2)
	equal(t, "the files in the job's patch", strings.Count(p.cli("diff", "j").stdout, "diff --git"), 1)
	p.cli("workspace", "create", "w", "--from", ".")
	p.exec(script, "-w", "w", "--secret", "TOKEN")
	equal(t, "the files in the workspace's patch", strings.Count(p.cli("workspace", "diff", "w").stdout, "diff --git"), 1)
}

func TestASecretInAWorkspacesFileStaysThere(t *testing.T) {
	t.Parallel()
	p := newProject(t, "put settings a=1; put code 1")
	p.cli("workspace", "create", "w", "--from", ".")
	p.exec(strings.TrimSuffix(writeItDown, `; ln -s "$TOKEN" link`), "-w", "w", "--secret", "TOKEN")
	p.cli("workspace", "fork", "w", "twin")
	for _, id := range []string{"w", "twin"} {
		equal(t, "what a later job sees", p.exec("grep -c token settings; cp settings copy", "-w", id, "--job-id", id).stdout, "1\n")
		equal(t, "its changes", fmt.Sprint(decode[rpc.RunJobResult](t, p.cli("show", id, "--json").stdout).Changes), "[{copy added}]")
	}
	diff := p.cli("workspace", "diff", "w")
	equal(t, "the files in the patch", strings.Count(diff.stdout, "diff --git"), 1)
	contains(t, "the note", diff.stderr, "copy, encoded, large, settings")
	p.cli("workspace", "apply", "w")
	equal(t, "the directory", p.host("ls; cat code settings"), "code\nsettings\n2\na=1\n")
	p.storeIsClean()

	p.exec("echo a=2 >settings", "-w", "w")
	p.cli("workspace", "apply", "w")
	equal(t, "the file, once the secret has gone", p.host("cat settings"), "a=2\n")
}

func TestATokenThatEnvPassesOnIsASecret(t *testing.T) {
	t.Parallel()
	p := newProject(t, "")
	p.cli("workspace", "create", "w", "-e", "TOKEN=other")
	for _, flags := range [][]string{{"--no-workspace"}, {"-w", "w"}} {
		got := p.exec(`echo "$TOKEN ${#TOKEN} $HOST_CANARY"`, append(flags, "-e", "TOKEN", "-e", "HOST_CANARY")...).stdout
		equal(t, "the output", got, fmt.Sprintf("*** %d leaked\n", len(madeUp)))
	}
	p.storeIsClean()
}

func TestApplyLeavesAWithheldFileAlone(t *testing.T) {
	t.Parallel()
	p := newProject(t, `put .npmrc "_authToken=$T"; key certs/key.pem; put certs/notes renew-yearly; put code 1`)
	const work = "echo a=1 >.npmrc; rm -r certs; echo 2 >code"
	const look, want = "grep -rl $T . | sort; cat code", "./.npmrc\n./certs/key.pem\n2\n"
	p.cli("workspace", "create", "w", "--from", ".")
	p.exec(work, "--job-id", "j")
	contains(t, "the note", p.cli("apply", "j").stderr, ".npmrc")
	equal(t, "after a job's apply", p.host(look), want)
	p.host("put certs/notes renew-yearly; put code 1")
	p.exec(work, "-w", "w")
	contains(t, "the note", p.cli("workspace", "apply", "w").stderr, ".npmrc")
	equal(t, "after a workspace's apply", p.host(look), want)
}
