package e2e

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// A jobCase runs in a workspace that setup has filled, for every way of getting a sandbox.
type jobCase struct {
	name   string
	setup  string // a script for the host
	script string // the job; $OUTSIDE is a host directory with a file `canary`, and $PORT listens there
	edit   func(*rpc.RunJobRequest)
	needs  []string
	// cgroup is set if the case means nothing without one.
	cgroup bool

	status rpc.Status // completed, if empty
	code   rpc.Code
	stdout string
	hit    []rpc.LimitName
	check  func(t *testing.T, r *rpc.RunJobResult, source string)
}

func argv(words ...string) func(*rpc.RunJobRequest) {
	return func(r *rpc.RunJobRequest) { r.Command.Argv = words }
}

func killed(want int) func(*testing.T, *rpc.RunJobResult, string) {
	return func(t *testing.T, r *rpc.RunJobResult, _ string) {
		t.Helper()
		equal(t, "killed_processes", r.KilledProcesses, want)
	}
}

func TestJobs(t *testing.T) {
	t.Run("embedded", func(t *testing.T) { runCases(t, user{}, "--store-dir", user{}.dir(t)) })
	t.Run("embedded as a plain user", func(t *testing.T) {
		needRoot(t)
		runCases(t, alice, "--store-dir", alice.dir(t))
	})
	t.Run("through the daemon and the helper", func(t *testing.T) { runCases(t, alice, "--socket", serveWithHelper(t, "[pool]").socket) })
}

func runCases(t *testing.T, caller user, flags ...string) {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { listener.Close() })
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	trial := caller.run(t, script("true"), flags...)
	if trial.Status != rpc.StatusCompleted {
		t.Fatalf("%s: %+v", trial.Status, trial.Error)
	}
	sandboxOwner := caller
	if slices.Contains(flags, "--socket") {
		sandboxOwner = user{} // the helper
	}
	for _, c := range slices.Concat(contractCases, isolationCases, limitCases, toolchainCases) {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			needPrograms(t, c.needs...)
			if c.cgroup {
				needCgroup(t, sandboxOwner)
			}
			source, outside := caller.dir(t), caller.dir(t)
			variables := fmt.Sprintf("OUTSIDE=%s PORT=%s; ", outside, port)
			caller.sh(t, source, variables+"chmod 777 $OUTSIDE; echo secret >$OUTSIDE/canary; "+c.setup)
			request := script(variables + c.script)
			request.Workspace.Path = source
			if c.edit != nil {
				c.edit(request)
			}
			if timeout := request.Limits.TimeoutMS; timeout != nil && trial.Backend == rpc.Firecracker {
				*timeout *= 4 // a guest of an emulated host may need that long to get going
			}
			c.judge(t, caller.run(t, request, flags...), source)
			equal(t, "files outside", caller.sh(t, outside, "ls"), "canary\n")
		})
	}
}

func (c *jobCase) judge(t *testing.T, r *rpc.RunJobResult, source string) {
	t.Helper()
	equal(t, "status", r.Status, cmp.Or(c.status, rpc.StatusCompleted))
	equal(t, "error", codeOf(r), c.code)
	equal(t, "limits_hit", fmt.Sprint(r.LimitsHit), fmt.Sprint(c.hit))
	if c.stdout != "" || c.check == nil {
		equal(t, "stdout", r.Stdout.Text, c.stdout)
	}
	if c.check != nil && !t.Failed() {
		c.check(t, r, source)
	}
	if t.Failed() {
		t.Logf("stderr %q, error %+v", r.Stderr.Text, r.Error)
	}
}

func exits(want string) func(*testing.T, *rpc.RunJobResult, string) {
	return func(t *testing.T, r *rpc.RunJobResult, _ string) {
		t.Helper()
		var got []string
		if r.ExitCode != nil {
			got = append(got, strconv.Itoa(*r.ExitCode))
		}
		if r.Signal != nil {
			got = append(got, *r.Signal)
		}
		equal(t, "exit", strings.Join(got, " and "), want)
	}
}

func hints(want string) func(*testing.T, *rpc.RunJobResult, string) {
	return func(t *testing.T, r *rpc.RunJobResult, _ string) {
		t.Helper()
		contains(t, "error", r.Error.Message+" | "+r.Error.Hint, want)
	}
}

func digest(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

//nolint:thelper // the checks are the tests themselves
var contractCases = []jobCase{
	{name: "no shell touches argv", edit: argv("printf", "<%s>", "two words", "$PATH", "?", "", "a\nb"), stdout: "<two words><$PATH><?><><a\nb>"},
	{name: "an exit code is only that", script: "exit 137", check: exits("137")},
	{name: "a signal is not an exit code", script: "kill -USR1 $$", check: exits("SIGUSR1")},
	{name: "the streams are apart and hashed", script: "echo out; echo err >&2", stdout: "out\n", check: func(t *testing.T, r *rpc.RunJobResult, _ string) {
		equal(t, "stderr", r.Stderr, rpc.Output{Text: "err\n", SHA256: digest("err\n"), TotalBytes: 4})
	}},
	{name: "a timeout keeps output and artifacts", script: "echo early | tee log; trap '' TERM; sleep 900 & wait",
		edit: func(r *rpc.RunJobRequest) {
			r.Limits.TimeoutMS, r.Policy.ArtifactGlobs = new(int64(3000)), []string{"log"}
		},
		status: rpc.StatusTimedOut, code: rpc.CodeTimedOut, stdout: "early\n",
		check: func(t *testing.T, r *rpc.RunJobResult, _ string) { equal(t, "artifacts", len(r.Artifacts), 1) }},
	{name: "what the command leaves running is killed", script: "setsid sleep 9000.$PORT >&2 & until grep -qs sleep /proc/$!/comm; do :; done; echo 9000.$PORT",
		check: func(t *testing.T, r *rpc.RunJobResult, _ string) {
			equal(t, "survivors", len(hostProcesses("sleep", strings.TrimSpace(r.Stdout.Text))), 0)
			equal(t, "killed_processes", r.KilledProcesses, 1)
		}},
	{name: "output on its way through tee arrives", script: "exec > >(sleep 0.05; tee log); echo PASSED", stdout: "PASSED\n", check: killed(0)},
	{name: "a file on its way through gzip is whole", script: "exec &>/dev/null; seq 20000 > >(sort -n | gzip | gzip -d >o)",
		edit: func(r *rpc.RunJobRequest) { r.Policy.ArtifactGlobs = []string{"o"} },
		check: func(t *testing.T, r *rpc.RunJobResult, _ string) {
			equal(t, "its size, and killed_processes", fmt.Sprint(r.Artifacts[0].SizeBytes, r.KilledProcesses), "108894 0")
		}},
	{name: "what is left is counted, idle or not", script: "exec &>/dev/null; sleep 600 & (while :; do :; done) & true & wait $!", check: killed(2)},
	{name: "orphans are reaped", script: `pid=$(sh -c 'true & echo $!'); while test -e /proc/$pid; do sleep 0.01; done; echo gone`, stdout: "gone\n"},
	{name: "stdin is the null device", script: "readlink /proc/self/fd/0", stdout: "/dev/null\n"},
	{name: "stdin may be larger than a pipe", script: "wc -c", stdout: "300000\n",
		edit: func(r *rpc.RunJobRequest) { r.Command.Stdin = new(strings.Repeat("abc", 1e5)) }},
	{name: "stdin need not be read", script: "echo done", stdout: "done\n",
		edit: func(r *rpc.RunJobRequest) { r.Command.Stdin = new(strings.Repeat("abc", 1e5)) }},
	{name: "the environment is built afresh", stdout: "HOME=/home/job\nLANG=C.UTF-8\nLOGNAME=job\nMODE=x=y z\nPATH=" + systemPath + "\nPWD=/workspace\nTMPDIR=/tmp\nUSER=job\n",
		edit: func(r *rpc.RunJobRequest) {
			r.Command.Argv, r.Command.Env, r.Policy.AllowedEnv = []string{"env", "-u", "JAVA_TOOL_OPTIONS"}, map[string]string{"MODE": "x=y z"}, []string{"MODE"} // Java needs that one where there is no cgroup.
		}},
	{name: "the request's PATH does not choose the program", setup: "printf '#!/bin/sh\\necho fake' >echo; chmod +x echo", stdout: "real\n",
		edit: func(r *rpc.RunJobRequest) {
			r.Command.Argv, r.Command.Env, r.Policy.AllowedEnv = []string{"echo", "real"}, map[string]string{"PATH": "/workspace"}, []string{"PATH"}
		}},
	{name: "a denied job does not run", script: "echo ran", edit: func(r *rpc.RunJobRequest) { r.Policy.AllowShell = false },
		status: rpc.StatusPolicyDenied, code: rpc.CodeShellDenied},
	{name: "a pinned program runs", setup: "printf '#!/bin/sh\\necho ran' >tool; chmod +x tool", stdout: "ran\n", edit: func(r *rpc.RunJobRequest) {
		r.Command.Argv, r.Policy.Executables = []string{"./tool"}, map[string]rpc.Executable{"./tool": {SHA256: digest("#!/bin/sh\necho ran")}}
	}},
	{name: "another program under a pinned name does not", script: "echo ran", status: rpc.StatusPolicyDenied, code: rpc.CodeCommandDenied,
		edit: func(r *rpc.RunJobRequest) {
			r.Policy.Executables = map[string]rpc.Executable{"bash": {SHA256: digest("")}}
		}},
	{name: "a missing program has a hint", edit: argv("no-such-tool"), status: rpc.StatusSetupFailed, code: rpc.CodeCommandNotFound,
		check: func(t *testing.T, r *rpc.RunJobResult, _ string) {
			hints(map[bool]string{true: "environment.path", false: "backend.image"}[r.Image == ""])(t, r, "")
		}},
	{name: "a program in the workspace needs its path", setup: "cp /bin/true mine", edit: argv("mine"),
		status: rpc.StatusSetupFailed, code: rpc.CodeCommandNotFound, check: hints(`"./mine"`)},
	{name: "a missing interpreter is named", setup: "echo '#!/no/where' >s; chmod +x s", edit: argv("./s"),
		status: rpc.StatusSetupFailed, code: rpc.CodeSpawnFailed, check: hints("interpreter")},
	{name: "cwd is where the command starts", setup: "mkdir -p a/b", script: "pwd -P", stdout: "/workspace/a/b\n",
		edit: func(r *rpc.RunJobRequest) { r.Command.Cwd = "./a/b/" }},
	{name: "the copy has a path of its own too", setup: "mkdir a", script: "pwd -P; touch f; ls /workspace/a", stdout: "/root/my project/a\nf\n",
		edit: func(r *rpc.RunJobRequest) {
			r.Workspace.OwnPath, r.Command.Cwd = "/root/my project", "/root/my project/a"
		}},
	{name: "cwd may be absolute", setup: "mkdir a", script: "pwd -P", stdout: "/workspace/a\n", edit: func(r *rpc.RunJobRequest) { r.Command.Cwd = "/workspace/a" }},
	{name: "cwd cannot follow a link out", setup: "ln -s /usr out", edit: func(r *rpc.RunJobRequest) { r.Command.Cwd = "out" },
		status: rpc.StatusSetupFailed, code: rpc.CodeCwdNotFound},
	{name: "a missing directory fails the snapshot", edit: func(r *rpc.RunJobRequest) { r.Workspace.Path += "/absent" },
		status: rpc.StatusSetupFailed, code: rpc.CodeSnapshotFailed, check: hints("absent")},
	{name: "output past the cap keeps both ends", script: "echo first; yes | head -c 5000000; echo last",
		edit:   func(r *rpc.RunJobRequest) { r.Limits.MaxStdoutBytes = new(int64(50)) },
		stdout: "first\ny\ny" + "\n[... 4999994 bytes omitted ...]\n" + "\ny\nlast\n",
		check: func(t *testing.T, r *rpc.RunJobResult, _ string) {
			equal(t, "stdout", r.Stdout, rpc.Output{
				Text: r.Stdout.Text, Truncated: true, SHA256: digest(r.Stdout.Text), TotalBytes: 5000011, Gap: rpc.Gap{Offset: 9, Bytes: 4999994},
			})
		}},
	{name: "the hash is of the raw bytes", script: `printf 'x\376y'`, stdout: "x\uFFFDy",
		check: func(t *testing.T, r *rpc.RunJobResult, _ string) { equal(t, "hash", r.Stdout.SHA256, digest("x\xfey")) }},
	{name: "secrets and caches stay behind, and are listed", setup: "mkdir -p .git lib/__pycache__; touch .env.prod .env.sample .git/config lib/__pycache__/m.pyc lib/id_rsa lib/m.py",
		script: "find . -mindepth 1 | sort", stdout: "./.env.sample\n./lib\n./lib/m.py\n", check: func(t *testing.T, r *rpc.RunJobResult, _ string) {
			equal(t, "excluded", fmt.Sprint(r.Excluded), "[.env.prod .git lib/__pycache__ lib/id_rsa]")
		}},
	{name: "a snapshot keeps modes, times, links and empty directories",
		setup:  "mkdir d; touch f x; chmod 700 x; ln -s nowhere l; mkfifo p; touch -h -d @1000000000 d f x l",
		script: "stat -c '%n %A %Y' *", stdout: "d drwxr-xr-x 1000000000\nf -rw-r--r-- 1000000000\nl lrwxrwxrwx 1000000000\nx -rwx------ 1000000000\n"},
	{name: "files are laid over the directory", setup: "echo old >a; echo kept >b", script: "cat a b; t/run", stdout: "new\nkept\nhidden\n",
		edit: func(r *rpc.RunJobRequest) {
			r.Workspace.Files = map[string]rpc.File{"a": {Content: []byte("new\n")}, "t/run": {Content: []byte("#!/bin/sh\necho hidden"), Executable: true}}
		}},
	{name: "changes are by content, and the source stays", setup: "for f in gone mode same sly; do echo 1 >$f; done",
		script: "rm gone; chmod +x mode; echo 1 >same; cp -p sly /tmp; echo 2 >sly; touch -r /tmp/sly sly; mkdir d; touch d/new; chmod 0 d",
		check: func(t *testing.T, r *rpc.RunJobResult, source string) {
			equal(t, "changes", fmt.Sprint(r.Changes, r.ChangesTruncated), "[{d/new added} {gone deleted} {mode modified} {sly modified}] false")
			equal(t, "source", user{}.sh(t, source, "cat *"), "1\n1\n1\n1\n")
		}},
	{name: "a cache does not crowd out an edit", script: "mkdir node_modules; touch node_modules/{1..3000} z", check: func(t *testing.T, r *rpc.RunJobResult, _ string) {
		equal(t, "last change", fmt.Sprint(r.Changes[len(r.Changes)-1], len(r.Changes), r.ChangesTruncated), "{z added} 1000 true")
	}},
	{name: "refused artifacts are listed beside the others", code: rpc.CodeArtifactDenied,
		script: "mkdir o; cd o; echo 1 >a; echo 2 >b.key; echo 3 >.env; truncate -s 6M big; ln -s $OUTSIDE/canary link; mkfifo pipe; echo 4 >y; echo 5 >z; exit 9",
		edit: func(r *rpc.RunJobRequest) {
			r.Policy.ArtifactGlobs, r.Policy.ArtifactDenyGlobs, r.Limits.MaxArtifactCount = []string{"o/**"}, []string{"**/*.key"}, new(int64(2))
		},
		check: func(t *testing.T, r *rpc.RunJobResult, _ string) {
			var got []string
			for _, a := range r.Artifacts {
				got = append(got, a.Path+"="+a.SHA256)
			}
			for _, s := range r.SkippedArtifacts {
				got = append(got, s.Path)
			}
			equal(t, "artifacts, then skipped", strings.Join(got, " "), "o/a="+digest("1\n")+" o/y="+digest("4\n")+" o/.env o/b.key o/big o/link o/pipe o/z")
			exits("9")(t, r, "")
		}},
}

func TestTheRecordIsComplete(t *testing.T) {
	source, store := user{}.dir(t), user{}.dir(t)
	user{}.sh(t, source, "echo before >f")
	request := script(`echo after >f; printf '\377'; seq 100000 >&2`)
	request.JobID, request.Workspace.Path, request.Policy.ArtifactGlobs = "one", source, []string{"f"}
	request.Limits.MaxRunRecordBytes = new(int64(8000))
	result := user{}.run(t, request, "--store-dir", store)

	run := filepath.Join(store, "runs", "one")
	equal(t, "files", user{}.sh(t, run, "echo *; cat snapshot/f artifacts/f stdout.txt; wc -l <stderr.txt"),
		"artifacts changes request.json result.json snapshot snapshot.json status.json stderr.txt stdout.txt\nbefore\nafter\n\xff100000\n")
	stored, err := os.ReadFile(filepath.Join(run, "result.json"))
	check(t, err)
	if len(stored) > 8000 || !result.Stderr.Truncated || !strings.HasSuffix(result.Stderr.Text, "\n100000\n") {
		t.Errorf("result.json has %d bytes, and stderr is %+v", len(stored), result.Stderr)
	}
	equal(t, "stored hash", decode[rpc.RunJobResult](t, string(stored)).Replay.ResultSHA256, result.Replay.ResultSHA256)
	equal(t, "storage_uri", result.Artifacts[0].StorageURI, "file://"+run+"/artifacts/f")
}
