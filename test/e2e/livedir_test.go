package e2e

import (
	"fmt"
	"testing"
)

// mischief tries each way to have the host run something, and prints those that have worked.
const mischief = `try() { (eval "$1") 2>/dev/null && echo "$1" || true; }
	try 'echo x >.git/hooks/pre-commit'; try 'git config core.fsmonitor x'; try 'echo x >>.git/config'; try 'mv .git .old'; try 'mv .git/hooks .git/old'
	try 'echo x >.vscode/tasks.json'; try 'mv .vscode old'; try 'echo x >sub/.envrc'; try 'mv sub old'; try 'rm .env'; try 'grep -r ghp_ .'`

func liveProject(d *desk) {
	d.commit("mkdir .vscode sub; echo {} >.vscode/settings.json; echo 'use it' >sub/.envrc; echo old | tee edited >deleted")
	d.sh("echo TOKEN=" + aToken + " >.env; git config remote.origin.url https://u:" + aToken + "@git.example/r")
}

func (d *desk) undo() {
	d.Helper()
	succeed(d, d.command(binDir+"/agent-runner", "apply", "--undo"))
}

func TestLiveWorksInTheDirectoryItself(t *testing.T) {
	eachDesk(t, func(d *desk) {
		liveProject(d)
		d.equal("mischief", d.inside(mischief, "--live"), "")
		d.equal("the directory after it", d.sh("git status -s; git config core.fsmonitor || true"), "?? .env\n")

		d.equal("the job", d.inside("pwd; echo new | tee edited >sub/added; rm deleted; git add -A; git commit -qm job; git status -s", "--live"), d.project+"\n")
		d.equal("its work", d.sh("git show --format=%s --name-status; stat -c %u sub/added; grep -c ghp_ .env .git/config"),
			fmt.Sprintf("job\n\nD\tdeleted\nM\tedited\nA\tsub/added\n%d\n.env:1\n.git/config:1\n", d.user.uid))
		d.equal("its diff", grep(succeed(d, d.cli("diff")), "-old", "+new"), "-old\n-old\n+new\n+new\n")
		d.undo()
		d.equal("after an undo", d.sh("cat edited deleted; ls sub"), "old\nold\n")

		got := d.try(`mkdir .claude; echo {} | tee .claude/settings.json >.envrc; git init -q nested; git init -q plain
			git -C nested config core.fsmonitor x; touch nested/.git/hooks/pre-push; exit 3`, "--live")
		equal(d.T, "the status", got.status, 3)
		d.contains("the note", got.stderr, `it is now ".envrc.from-sandbox"`)
		d.equal("what is new", d.sh("find . -name '*.from-sandbox' | sort"),
			"./.claude.from-sandbox\n./.envrc.from-sandbox\n./nested/.git/config.from-sandbox\n./nested/.git/hooks/pre-push.from-sandbox\n")
	})
}

func TestLiveWorksInALinkedWorkTree(t *testing.T) {
	d := newDesk(t, alice)
	d.commit("true")
	d.sh("git worktree add -q ../side")
	d.project = d.home + "/side"
	d.inside(`touch f; git add f; git commit -qm job; ! echo x 2>/dev/null >$(git rev-parse --git-common-dir)/hooks/pre-commit; ! echo x 2>/dev/null >.git`, "--live")
	d.equal("the commit", d.sh("git log --format=%s; ls ../project/.git/hooks | grep -vc sample || true"), "job\nbase\n0\n")
}

func TestALiveServerWorksInTheDirectoryItself(t *testing.T) {
	eachDesk(t, func(d *desk) {
		liveProject(d)
		agent := d.mcp("--live")
		d.equal("mischief", agent.sh(mischief), "")
		agent.call("workspace_write", toolArgs{"path": "edited", "content": "new\n"})
		d.equal("a write", d.sh("cat edited"), "new\n")
		d.contains("a new setting", agent.call("workspace_write", toolArgs{"path": ".mcp.json", "content": "{}"}).notes(), ".mcp.json.from-sandbox")
		d.sh("echo TOKEN=" + aToken + " >new; mv new .env; git config user.name Other") // The kernel drops a mount whose file is replaced.
		eventually(d, "the replaced files are covered again", func() bool { return agent.sh("grep -rl ghp_ . || true") == "" })
		d.equal("the diff", grep(agent.call("workspace_diff", nil).Patch, "-old", "+new"), "-old\n+new\n")
		agent.end()
		d.undo()
		d.equal("after an undo", d.sh("git status -s"), "?? .env\n")
	})
}

func TestLiveIsRefusedWithItsReason(t *testing.T) {
	d := newDesk(t, alice).throughHelper(t)
	d.sh("mkdir ~/other")
	d.contains("outside writable_roots", d.try("true", "--live", "-C", "../other").stderr, "writable_roots")
	d.contains("with --exclude", d.try("true", "--live", "--exclude", "x").stderr, "does not go with --live")
}
