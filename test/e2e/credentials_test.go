package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// madeUp is in every credential of these tests, and in nothing else.
const madeUp = "q7Zr8mKd" + "w3Lp5nVb9xTc2hJf6sGy4aEu1oRi0kMz"

// projectTools are the shell functions with which the tests make a project.
const projectTools = `T=` + madeUp + `
put() { mkdir -p "$(dirname "$1")"; printf '%s\n' "$2" >"$1"; }
key() { put "$1" "$(printf -- '-----BEGIN EC PRIVATE %s-----\n%s' KEY "${2:-$T}")"; }
fixture() { key "$1" MHcCAQEEIBkg4LVWM9nuwNSk; }
git() { command git -c user.name=A -c user.email=a@example.invalid -c protocol.file.allow=always "$@"; }
commit() { git init -q; git add -A; git commit -qm base; }
`

// A project is a directory of a user's, with the flags that lead to a runner.
type project struct {
	t          *testing.T
	owner      user
	dir, store string
	flags      []string
}

func newProject(t *testing.T, setup string) project {
	t.Helper()
	needPrograms(t, "git")
	p := project{t: t, dir: user{}.dir(t), store: user{}.dir(t)}
	p.flags = []string{"--store-dir", p.store}
	p.host(setup)
	return p
}

func (p project) host(script string) string {
	p.t.Helper()
	return p.owner.sh(p.t, p.dir, projectTools+script)
}

func (p project) try(args ...string) outcome {
	p.t.Helper()
	cmd := p.owner.runner(p.t, append(p.flags[:len(p.flags):len(p.flags)], args...)...)
	cmd.Dir, cmd.Env = p.dir, append(cmd.Env, "TOKEN="+madeUp)
	return finish(p.t, cmd)
}

func (p project) cli(args ...string) outcome {
	p.t.Helper()
	o := p.try(args...)
	if o.status != 0 {
		p.t.Fatalf("%q: %+v", args, o)
	}
	return o
}

func (p project) exec(script string, flags ...string) outcome {
	p.t.Helper()
	return p.cli(append(append([]string{"exec"}, flags...), "--", "sh", "-ec", script)...)
}

// storeIsClean fails the test if the store has a credential, other than in a workspace's own files.
func (p project) storeIsClean() {
	p.t.Helper()
	const search = "grep -rlF " + madeUp + " . | grep -v '/workspaces/[a-z]*/files/'"
	equal(p.t, "the store's files with a credential", user{}.sh(p.t, p.store, search+" || true"), "")
}

const (
	// findMadeUp searches for madeUp without spelling it out, since a command is stored.
	findMadeUp = "grep -rl q7Zr8mKd . || true"
	listFiles  = "find . -name .git -prune -o ! -type d -print | cut -c3- | LC_ALL=C sort | xargs"
	gitAsA     = "git -c user.name=A -c user.email=a@example.invalid "
)

//nolint:gosec // Its credentials are made up.
const mixedProject = `put .gitignore "$(printf '%s\n' '*.local' state node_modules venv build _version.py)"
	put .env.test A=1; fixture tests/server.pem; put .aws/config '[default]'; put code 1; commit
	put .npmrc "//registry.example.invalid/:_authToken=$T"; put .aws/credentials "$T"; put .ssh/any "$T"; key deploy; put .env "A=$T"
	put db.local "password = open$T sesame"; chmod 600 db.local; put state "$T"; chmod 600 state
	{ echo "gh""p_$T"; head -c 600000 /dev/zero | tr '\0' '\n'; } >large.txt
	git remote add origin "https://me:$T@example.invalid/r.git"
	put mine 1; chmod 600 mine; put _version.py 1; put build/token.o 1; fixture node_modules/ssh/test/key.pem; put node_modules/a/auth.json 1
	put venv/pyvenv.cfg 1; fixture venv/lib/python3.12/site-packages/a/key.pem; put venv/pip.conf "index-url = https://me:$T@example.invalid"
	put py/.env/pyvenv.cfg 1; put py/.env/bin/python 1`

const (
	mixedFiles = ".aws/config .env.test .gitignore _version.py build/token.o code mine node_modules/a/auth.json node_modules/ssh/test/key.pem " +
		"py/.env/bin/python py/.env/pyvenv.cfg tests/server.pem venv/lib/python3.12/site-packages/a/key.pem venv/pyvenv.cfg\n"
	mixedWithheld = "[.aws/credentials .env .git/config .npmrc .ssh db.local deploy large.txt state venv/pip.conf]"
)

func TestCredentialsStayOutWhicheverWayADirectoryComesIn(t *testing.T) {
	t.Parallel()
	for name, open := range map[string]func(*testing.T) project{
		"embedded": func(t *testing.T) project { t.Helper(); return newProject(t, mixedProject) },
		"through the helper's reader": func(t *testing.T) project {
			t.Helper()
			s := serveWithHelper(t, "")
			p := project{t, alice, alice.dir(t), s.store, []string{"--socket", s.socket}}
			p.host(mixedProject)
			return p
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := open(t)
			for _, id := range []string{"new", "known"} {
				o := p.exec(findMadeUp+"; "+listFiles, "--job-id", id)
				equal(t, "the files", o.stdout, mixedFiles)
				contains(t, "the note", o.stderr, "withheld the credentials in .aws/credentials, .env, .git/config, .npmrc, .ssh and 5 more; --allow-secret")
				equal(t, "its lines", strings.Count(o.stderr, "\n"), 1)
			}
			contains(t, "the record", strings.Join(strings.Fields(p.cli("show", "known").stdout), " "), "withheld .npmrc")
			replayed := decode[rpc.RunJobResult](t, p.cli("replay", "--run", "known").stdout)
			equal(t, "a replay", fmt.Sprint(replayed.Withheld, replayed.Stdout.Text), mixedWithheld+mixedFiles)

			r := script(findMadeUp + "; ls -A . tests | xargs")
			r.Workspace.Path = p.dir
			result := p.owner.run(t, r, p.flags...)
			equal(t, "a copy without .git", result.Stdout.Text, ".: .aws .gitignore _version.py build code mine py tests venv tests: server.pem\n")

			contains(t, "a new workspace's note", p.cli("workspace", "create", "w", "--from", ".").stderr, ".npmrc")
			equal(t, "its files", p.exec(findMadeUp+"; "+listFiles, "-w", "w").stdout, mixedFiles)
			equal(t, "its list", fmt.Sprint(decode[rpc.WorkspaceInfo](t, p.cli("workspace", "info", "w", "--json").stdout).Withheld), mixedWithheld)
			p.storeIsClean()
		})
	}
}

func TestHTTPTakesGlobsAndNamesWhatIsWithheld(t *testing.T) {
	t.Parallel()
	p, s := newProject(t, `put .npmrc "_authToken=$T"; key deploy; fixture allowed.pem; key excluded.pem`), serve(t, "", "--addr", "127.0.0.1:0")
	globs := `"` + p.dir + `","exclude":["excluded.pem"],"allow_secret_paths":["allowed.pem"]`
	const want = `"withheld":[".npmrc","deploy"]`
	contains(t, "a new workspace", fetch(t, s.url(t)+"/workspaces", `{"from":`+globs+`}`).body, want)
	fetch(t, s.url(t)+"/v1/jobs", `{"job_id":"j","command":{"argv":["true"]},"workspace":{"path":`+globs+`}}`)
	s.wait(t, "j")
	contains(t, "a job", fetch(t, s.url(t)+"/v1/jobs/j", "").body, want)
	p.store = s.store
	p.storeIsClean()
}

func TestMCPNamesWhatIsWithheldAndTakesTheUsersGlobs(t *testing.T) {
	t.Parallel()
	p := newProject(t, `put .npmrc "_authToken=$T"; key deploy; put notes 1; put code 1`)
	list, err := json.Marshal(listFiles)
	check(t, err)
	for _, call := range []string{
		toolCall("workspace_exec", `{"command":`+string(list)+`}`),
		toolCall("sandbox_run", `{"request":{"workspace":{"path":"."},"policy":{"allow_shell":true},"command":{"shell":`+string(list)+`}}}`),
	} {
		answer := pipeToMCP(t, p.dir, call, append(p.flags, "--from", ".", "--exclude", "notes", "--allow-secret", "deploy")...)
		contains(t, "the files", answer, `"stdout":"code deploy\n"`)
		contains(t, "the note", answer, "the sandbox lacks the credentials in .npmrc; the user can allow a file by starting this server with --allow-secret")
	}
}

func TestAKnownFileIsJudgedAgainWhenGitOrTheFlagsChange(t *testing.T) {
	t.Parallel()
	p := newProject(t, `fixture key.pem; put app.ini 'password = opensesame'; put .npmrc "_authToken=$T"; git init -q; git add key.pem; sleep 0.1`)
	files := func(flags ...string) string { return p.exec(listFiles, flags...).stdout }
	equal(t, "when allowed", files("--allow-secret", ".npmrc"), ".npmrc app.ini key.pem\n")
	equal(t, "afterwards", files(), "app.ini key.pem\n")
	p.host("git rm -q --cached key.pem; echo app.ini >.git/info/exclude")
	equal(t, "untracked and ignored", files(), "\n")
	p.host("git add -f .")
	equal(t, "tracked", files(), ".npmrc app.ini key.pem\n")
}

func TestBytecodeStaysOutWithItsSource(t *testing.T) {
	t.Parallel()
	p := newProject(t, `put .gitignore __pycache__; put app/local.py A=1; commit; put app/local_settings.py "SECRET_KEY = '$T'"
		put app/__pycache__/local.cpython-312.pyc 1; put app/__pycache__/local_settings.cpython-312.pyc "$T"; sleep 0.1`)
	for _, tree := range []string{"a new tree", "a known tree"} {
		equal(t, tree, p.exec(listFiles).stdout, ".gitignore app/__pycache__/local.cpython-312.pyc app/local.py\n")
	}
	p.storeIsClean()
	contains(t, "when allowed", p.exec(listFiles, "--allow-secret", "app/local_settings.py").stdout, "local_settings.cpython-312.pyc")
}

func TestADirectorysOwnNameCountsForItsFiles(t *testing.T) {
	t.Parallel()
	p := newProject(t, `put secrets/db "$T"; put secrets/README 'One file for each password.'`)
	equal(t, "a job's files", p.exec(listFiles, "-C", "secrets").stdout, "README\n")
	p.cli("workspace", "create", "w", "--from", "secrets")
	equal(t, "a workspace's files", p.exec(listFiles, "-w", "w").stdout, "README\n")
}

func TestAPrivateUmaskMakesNoFileACredential(t *testing.T) {
	t.Parallel()
	p := newProject(t, `umask 077; put .gitignore built; commit; put built 1; key deploy`)
	equal(t, "the files", p.exec(listFiles).stdout, ".gitignore built\n")
}

func TestGitNeverSeesAWithheldOrExcludedFileAsDeleted(t *testing.T) {
	t.Parallel()
	p := newProject(t, `put lib/.env A=1; put lib/x 1; (cd lib; commit); git init -q; git submodule -q add ./lib sub; rm -rf lib
		put .env.test A=1; put .npmrc a=1; put docs/big 1; put gone 1; put code 1; commit; git update-index --split-index
		put .env.test "A=$T"; put .npmrc "_authToken=$T"; put sub/.env "A=$T"; rm gone`)
	const work = findMadeUp + "; git status -s; git -C sub status -s; echo 2 >code; git add -A; " + gitAsA + "commit -qam edit; git show --name-status --format="
	const want = " D gone\nM\tcode\nD\tgone\n"
	equal(t, "in a job", p.exec(work, "--exclude", "docs").stdout, want)
	p.cli("workspace", "create", "w", "--from", ".", "--exclude", "docs")
	equal(t, "in a workspace", p.exec(work, "-w", "w").stdout, want)
	p.storeIsClean()
}

func TestATokenInAnEditThatIsHiddenFromGitIsWithheld(t *testing.T) {
	t.Parallel()
	p := newProject(t, `put skipped.py A=1; put assumed.yaml 'a: 1'; put harmless 1; fixture same.pem; commit
		git update-index --skip-worktree skipped.py harmless same.pem; git update-index --assume-unchanged assumed.yaml
		put skipped.py "api_key = '$T'"; put assumed.yaml "token: $T"; put harmless 2; put src/.env.d.ts 'export {}'; git add src; put .env.dist A=; sleep 0.1`)
	for _, tree := range []string{"a new tree", "a known tree"} {
		equal(t, tree, p.exec(listFiles+"; git ls-files -d").stdout, ".env.dist harmless same.pem src/.env.d.ts\n")
	}
	p.storeIsClean()
}

func TestMCPSaysWhyAWithheldFileCannotBeRead(t *testing.T) {
	t.Parallel()
	p := newProject(t, `put .env "A=$T"; key deploy`)
	for path, want := range map[string]bool{".env": true, "./deploy": true, "absent": false} {
		answer := pipeToMCP(t, p.dir, toolCall("workspace_read", `{"path":"`+path+`"}`), append(p.flags, "--from", ".")...)
		equal(t, "a note on "+path, strings.Contains(answer, "--allow-secret"), want)
	}
}

func TestAnEditToATrackedSecretPathIsApplied(t *testing.T) {
	t.Parallel()
	p := newProject(t, "put .env.test A=1; commit")
	p.cli("workspace", "create", "w", "--from", ".")
	p.exec("echo B=2 >>.env.test", "-w", "w")
	p.cli("workspace", "apply", "w")
	equal(t, "the file", p.host("cat .env.test"), "A=1\nB=2\n")
}

func TestEveryGitConfigurationLosesItsCredentials(t *testing.T) {
	t.Parallel()
	p := newProject(t, `put lib/x 1; (cd lib; commit); git init -q; git submodule -q add ./lib sub; put .gitignore '*'
		U="https://me:$T@example.invalid/r.git"; git config -f .gitmodules submodule.sub.url "$U"; commit
		git init -q --bare bare; git worktree add -q -b fix-token tree; git config extensions.worktreeConfig true
		for d in . sub lib bare; do git -C $d config remote.backup.url "$U"; git -C $d config "url.$U.insteadOf" short:; done
		git -C tree config --worktree http.extraheader "Authorization: Bearer $T"
		for f in .git/mine team.inc; do git config -f $f "url.https://$T@example.invalid/.insteadOf" team:; git config --add include.path "$PWD/$f"; done
		put .git/FETCH_HEAD "$(git rev-parse HEAD)		branch 'main' of $U"; put .git/credentials "$U"
		line=$(tail -1 .git/logs/HEAD); yes "$line" | head -5000 >>.git/logs/HEAD; echo "$line $U" >>.git/logs/HEAD`)
	for range 2 {
		got := p.exec(findMadeUp + "; git status -s; git branch --list fix-token; for d in . sub lib bare; do git -C $d config remote.backup.url; done").stdout
		equal(t, "the job's output", got, "+ fix-token\n"+strings.Repeat("https://example.invalid/r.git\n", 4))
	}
	p.storeIsClean()
	equal(t, "when allowed", p.exec(findMadeUp, "--allow-secret", ".git/config").stdout, "./.git/config\n")
}

func TestARepositoryLosesItsCredentialsWhereverItLies(t *testing.T) {
	t.Parallel()
	const repositories = "tools/rebase-helper hooks vendor/bundle/cache/gem testdata/tracked.git"
	p := newProject(t, `git init -q tools/rebase-helper; for d in hooks vendor/bundle/cache/gem testdata/tracked.git; do git init -q --bare $d; done
		for d in `+repositories+`; do git -C $d config remote.origin.url "https://me:$T@example.invalid/r.git"; done
		put .gitignore '*'; git init -q; git add -f testdata; commit`)
	got := p.exec(findMadeUp + "; git status -s; for d in " + repositories + "; do git -C $d config remote.origin.url; done").stdout
	equal(t, "the job's output", got, strings.Repeat("https://example.invalid/r.git\n", 4))
}

func TestAHomeDirectoryIsCopiedOnlyInPart(t *testing.T) {
	t.Parallel()
	p := newProject(t, `put home/.tool/state "$T"; put home/src/code 1; ln -s home link`)
	inHome := func(stdin string, args ...string) outcome {
		cmd := user{}.runner(t, append(p.flags, args...)...)
		cmd.Dir, cmd.Env, cmd.Stdin = p.dir+"/home", append(cmd.Env, "HOME="+p.dir+"/home"), strings.NewReader(stdin)
		return finish(t, cmd)
	}
	for _, args := range []string{"exec true", "exec -C .. true", "exec -C ../link true", "exec --include ** true", "workspace create --from .", "mcp --from ."} {
		if o := inHome("", strings.Fields(args)...); o.status == 0 || !strings.Contains(o.stderr, "home directory") {
			t.Errorf("%s: %+v", args, o)
		}
	}
	result := decode[rpc.RunJobResult](t, inHome(`{"workspace":{"path":"."},"command":{"argv":["true"]}}`, "run", "--request", "-").stdout)
	equal(t, "a request's error", codeOf(result), rpc.CodePathDenied)
	equal(t, "a part of it", inHome("", "exec", "--include", "src", "--", "sh", "-c", listFiles).stdout, "src/code\n")
	p.storeIsClean()
}
