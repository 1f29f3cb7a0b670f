package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// eachRelease runs a test on each directory of testdata/formats, which is what a release left. None may ever change.
func eachRelease(t *testing.T, test func(t *testing.T, fixture string)) {
	t.Helper()
	here, err := os.Getwd()
	check(t, err)
	fixtures, err := os.ReadDir("testdata/formats")
	check(t, err)
	for _, fixture := range fixtures {
		t.Run(fixture.Name(), func(t *testing.T) { test(t, filepath.Join(here, "testdata/formats", fixture.Name())) })
	}
}

func TestWhatAReleaseStoredStillOpens(t *testing.T) {
	t.Parallel()
	eachRelease(t, opensAlone)
	eachRelease(t, opensWithTheHelper)
}

// opensWithTheHelper opens packaged.tar.gz: a store and the helper's state, whose services were killed under a job of alice's.
func opensWithTheHelper(t *testing.T, fixture string) {
	t.Helper()
	s := serveWithDisks(t)
	s.daemon.stop(t)
	s.helper.stop(t)
	user{}.sh(t, "/", fmt.Sprintf("rm -r %[2]s %[3]s/state; tar --numeric-owner -xpzf %[1]s -C $(dirname %[2]s) store; tar --numeric-owner -xpzf %[1]s -C %[3]s state",
		fixture+"/packaged.tar.gz", s.store, s.helperHome))
	s.startHelper(t)
	s.startDaemon(t)
	sh := func(script string) string {
		return strings.Join(strings.Fields(alice.sh(t, "/", "PATH="+binDir+":$PATH; export AGENT_RUNNER_SOCKET="+s.socket+"; "+script)), " ")
	}
	equal(t, "her jobs", sh("agent-runner jobs | awk 'NR > 1 && $1 !~ /^job_/ {print $1, $2}'; agent-runner logs running"), "running interrupted done completed begun")
	contains(t, "a replay", sh("agent-runner replay --run done"), `"matches": true`)
	equal(t, "a workspace on a volume, and its checkpoint",
		sh("agent-runner workspace exec demo 'cat lines; echo more >>lines'; agent-runner workspace restore demo clean >/dev/null; agent-runner workspace exec demo 'cat lines'"), "first second first")
	contains(t, "an image", s.image(t, "list").stdout, "small")
	b := site{Client: s.Client, backend: rpc.Backend{Image: "small"}}.box(t, rpc.SandboxSettings{})
	equal(t, "a sandbox on it, with its digest", b.read("/etc/hostname")+b.write("/etc/new", "text")+string(b.info().Image)[:19], "sandbox\nfile 0644 4sha256:e060c3252274")
	equal(t, "an image that is built on it", sh(`printf 'FROM small\nCOPY <<E /new\nE\n' | agent-runner image build -qt more -f - `+alice.dir(t)+` 2>&1 | cut -c-7`), "sha256:")
}

// opensAlone opens store.tar.gz, with config.toml and key: the store of a daemon that had no helper.
func opensAlone(t *testing.T, fixture string) {
	t.Helper()
	config, err := os.ReadFile(fixture + "/config.toml")
	check(t, err)
	s := newService(t, user{}, string(config), "--addr", "127.0.0.1:0")
	user{}.sh(t, filepath.Dir(s.store), "tar --no-same-owner -xzf "+fixture+"/store.tar.gz")
	s.startDaemon(t)
	sh := func(script string) string {
		return strings.Join(strings.Fields(user{}.sh(t, "/", "PATH="+binDir+":$PATH; export AGENT_RUNNER_SOCKET="+s.socket+"; "+script)), " ")
	}
	s.wait(t, "queued")
	equal(t, "the jobs", sh("agent-runner jobs | awk 'NR > 1 {print $1 ~ /^job_/ ? \"job\" : $1, $2}'"),
		"queued completed running interrupted job completed job completed denied policy_denied alone completed shared completed")
	for _, id := range []string{"shared", "alone"} {
		contains(t, "the replay of "+id, sh("agent-runner replay --run "+id), `"matches": true`)
		contains(t, "its patch", sh("agent-runner diff "+id), "+second +first")
	}
	var artifact strings.Builder
	check(t, s.ReadArtifact(t.Context(), &artifact, "shared", "out/sorted"))
	equal(t, "an artifact, and the job that had been queued", artifact.String()+s.wait(t, "queued").Stdout.Text, "second\nfirst\nresumed\n")

	contains(t, "a workspace's changes", sh("agent-runner workspace diff demo"), "+edited")
	equal(t, "its checkpoint", sh("agent-runner workspace restore demo clean >/dev/null; agent-runner workspace exec demo 'cat lines; echo $COLOUR'"), "first second blue")
	contains(t, "a schedule", sh("agent-runner cron list"), "nightly 0 3 * * * Europe/Berlin paused succeeded demo")
	contains(t, "its next run", sh("agent-runner cron run nightly"), "succeeded")
	contains(t, "the audit log", sh("agent-runner audit --job-id denied"), "deny policy.shell_denied")
	key, err := os.ReadFile(fixture + "/key")
	check(t, err)
	contains(t, "a key", bearer{t, s.url(t), strings.TrimSpace(string(key))}.expect(200, "/workspaces", ""), `"id":"keyed"`)
	equal(t, "the index, once rebuilt", func() string {
		before := sh("agent-runner jobs")
		s.daemon.stop(t)
		user{}.sh(t, s.store, "rm index.db*")
		s.startDaemon(t)
		return fmt.Sprint(sh("agent-runner jobs") == before)
	}(), "true")
}
