package e2e

import (
	"fmt"
	"strings"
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
	d.inside("! git branch planted 2>/dev/null", "--live", "--read-only")
	d.equal("the branches", d.sh("git branch --list planted"), "")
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

func TestALiveJobLeavesNothingForTheHostsGitByACrookedWay(t *testing.T) {
	d := newDesk(t, alice)
	d.commit("echo old >f; git config include.path ../local.cfg; git config core.hooksPath tools/hooks")
	d.inside(`run="touch `+d.home+`/ran"; echo new >f
		nested() { git init -q $1; git -C $1 commit -qm x --allow-empty; git add $1 2>/dev/null; git -C $1 config core.fsmonitor "$run"; }
		nested locked; nested linked
		mv linked/.git .git/objects/moved; ln -s objects/moved .git/link; echo 'gitdir: ../.git/link' >linked/.git
		mkdir -p tools/hooks tagged; printf '#!/bin/sh\n%s\n' "$run" >tools/hooks/pre-commit; chmod +x tools/hooks/*
		touch tagged/CACHEDIR.TAG tagged/.envrc; chmod 311 locked locked/.git; printf '[core]\nfsmonitor = %s\n' "$run" >local.cfg`, "--live")
	d.equal("what has run, and a tagged directory", d.sh("{ git status; git commit --allow-empty -m x; } >/dev/null 2>&1 || true; ls ..; ls -A tagged"), "project\n.envrc.from-sandbox\nCACHEDIR.TAG\n")
	d.undo()
	d.equal("after an undo", d.sh("cat f"), "old\n")
}

func TestAProjectCannotPassItselfOffAsARepositoryElsewhere(t *testing.T) {
	d := newDesk(t, alice)
	d.sh(`mkdir -p ~/src/{logs,objects,worktrees/p/s}; echo private | tee ~/src/logs/f >~/src/HEAD; cd ~/src/worktrees; ln -s p alias; cd p
		touch HEAD; echo ../.. >commondir; echo $PWD/s/.git >gitdir`)
	d.project = d.home + "/src/worktrees/p"
	for _, name := range []string{"..", "../../alias"} {
		d.sh("echo 'gitdir: " + name + "' >s/.git")
		const look = "grep -rs private . ../.. || true"
		d.equal("a copy and the directory itself, by "+name, d.inside(look)+d.inside(look, "--live"), "")
	}
}

func TestALiveJobUncoversNoCredentialForTheNext(t *testing.T) {
	d := newDesk(t, alice)
	d.commit("echo '*.yml' >.gitignore")
	d.sh("echo 'password: Zx8kq2Lm9PqR4tVw' >strong.yml; echo 'password: hunter2' >weak.yml")
	const look = "cat strong.yml weak.yml 2>/dev/null || true"
	d.equal("the first job", d.inside(look+"; : >.gitignore; git update-index --add --cacheinfo 100644,$(git rev-parse :.gitignore),strong.yml", "--live"), "")
	d.equal("the next ones", d.inside(look, "--live")+d.inside(look), "")
	d.sh("git add weak.yml")
	d.equal("once the user has added one", d.inside(look), "password: hunter2\n")
}

func TestALiveJobCannotUnlockWhatWasNotSearched(t *testing.T) {
	eachDesk(t, func(d *desk) {
		d.commit("printf 'file\\ndir\\nparts/*\\n' >.gitignore")
		d.sh("mkdir dir parts; echo " + aToken + " | tee file dir/f >parts/f; chmod 0 file dir parts")
		d.equal("what it reads", d.inside("exec 2>/dev/null; chmod 700 file dir parts || true; cat file dir/f parts/f || true", "--live"), "")
		d.sh("echo 'many*' >>.gitignore; mkdir -m 0 many{1..100}")
		d.contains("with more than can be listed", d.try("true", "--live").stderr, "100 or more paths in it cannot be read")
	})
}

func TestWhatTheUserSetsUpBesideALiveJobStays(t *testing.T) {
	d := newDesk(t, alice)
	liveProject(d)
	agent := d.mcp("--live")
	agent.sh("echo new >edited; git worktree add -q side")
	d.sh("git config alias.st status; touch .git/hooks/pre-push; echo '[]' >.vscode/settings.json; echo mine >deleted")
	agent.sh("true")
	agent.end()
	undone := finish(t, d.command(binDir+"/agent-runner", "apply", "--undo"))
	d.equal("after an undo", d.sh("git config alias.st; ls .git/hooks/pre-push; cat .vscode/settings.json edited deleted; git -C side branch --show-current"),
		"status\n.git/hooks/pre-push\n[]\nold\nold\nside\n")
	_, back, _ := strings.Cut(undone.stderr, "to bring it all back, run: ")
	d.sh(strings.Split(back, "\n")[0])
	d.equal("after the command that its note names", d.sh("cat edited deleted"), "new\nmine\n")
}
