package e2e

import (
	"strconv"
	"strings"
	"testing"
)

func (m *mcpSession) notesOf(command string) string {
	m.t.Helper()
	return m.call("workspace_exec", toolArgs{"command": command}).notes()
}

func TestAWorkspaceFollowsItsDirectory(t *testing.T) {
	eachDesk(t, func(d *desk) {
		d.commit("seq 9 >both; echo old | tee a gone kind >script; mkdir -p dir/sub; touch dir/sub/f")
		agent := d.mcp()
		agent.sh("sed -i 1s/1/agent/ both; echo agent | tee own >dir/sub/own")
		d.sh("sed -i 9s/9/user/ both; echo new >a; rm -r gone dir kind; mkdir kind; echo in >kind/f; chmod +x script; ln -s a link; echo TOKEN=" + aToken + " >.env")
		r := agent.call("workspace_exec", toolArgs{"command": "sed -n '1p;9p' both; cat link kind/f; find * -type f -perm -100; ls -A . dir/sub"})
		d.equal("the files", r.Stdout, "agent\nuser\nnew\nin\nscript\n.:\n.git\na\nboth\ndir\nkind\nlink\nown\nscript\n\ndir/sub:\nown\n")
		d.contains("the note on a new credential", r.notes(), ".env")
		d.equal("the user's lines in the diff", grep(agent.call("workspace_diff", nil).Patch, "+user", "-user", "+new", "-new"), "")
		agent.call("workspace_apply", nil)
		d.equal("after an apply", d.sh("sed -n '1p;9p' both; cat own"), "agent\nuser\nagent\n")
		d.equal("the diff then", agent.call("workspace_diff", nil).Patch, "")
		succeed(d, d.command(binDir+"/agent-runner", "apply", "--undo"))
		d.equal("the work after an undo", agent.sh("sed -n '1p;9p' both; cat own"), "agent\nuser\nagent\n")
	})
}

// grep returns the lines of a text that are one of those.
func grep(text string, wanted ...string) (found string) {
	for line := range strings.Lines(text) {
		for _, w := range wanted {
			if line == w+"\n" {
				found += line
			}
		}
	}
	return found
}

func TestAConflictIsNamedAndLosesNeitherSide(t *testing.T) {
	d := newDesk(t, alice)
	d.commit(`echo old | tee text deleted >removed; printf 'old\0' | tee binary >out.o; echo '*.o' >.gitignore`)
	agent := d.mcp()
	agent.sh(`echo agent | tee text deleted >added; printf 'agent\0' | tee binary >out.o; rm removed`)
	d.sh(`echo user | tee text removed >added; printf 'user\0' | tee binary >out.o; rm deleted`)
	r := agent.call("workspace_exec", toolArgs{"command": "cat text removed added* deleted* binary* out.o ~/from-sandbox/out.o | tr '\\0' '\\n'"})
	d.equal("both sides", r.Stdout, "<<<<<<< yours\nuser\n=======\nagent\n>>>>>>> sandbox\nuser\nuser\nagent\nagent\nuser\nagent\nuser\nagent\n")
	for _, name := range []string{"text", "removed", "added", "deleted", "binary", "out.o"} {
		d.contains("the notes", r.notes(), `"`+name+`"`)
	}
	d.equal("the next result's notes", agent.notesOf("true"), "")
	d.contains("an apply", agent.try("workspace_apply", nil).Error.Message, `"text"`)
	d.equal("the directory", d.sh("cat text; ls"), "user\nadded\nbinary\nout.o\nremoved\ntext\n")

	d.sh("echo again >text")
	d.equal("a further edit", agent.sh("cat text"), "<<<<<<< yours\nagain\n=======\nagent\n>>>>>>> sandbox\n")
	d.sh("git checkout -q text")
	d.equal("an edit that is taken back", agent.sh("cat text"), "agent\n")
	d.sh("echo user >text")
	agent.sh("echo user and agent >text; rm *.from-sandbox")
	agent.call("workspace_apply", nil)
	d.equal("once they are resolved", d.sh("cat text added"), "user and agent\nuser\n")
}

func TestAConflictThatTheUserMergesByHandEnds(t *testing.T) {
	d := newDesk(t, alice)
	d.commit("seq 9 >f")
	agent := d.mcp("-w", "w")
	agent.sh("sed -i 's/^[19]/agent/' f")
	d.sh("sed -i 1s/1/user/ f")
	d.contains("the conflict", agent.notesOf("true"), `"f"`)
	d.sh("sed -i 1s/user/both/ f")
	equal(t, "the status while an edit is missing", finish(t, d.cli("workspace apply", "w", "--merged")).status, 1)
	d.sh("sed -i 9s/9/agent/ f")
	succeed(t, d.cli("workspace apply", "w", "--merged"))
	d.equal("the workspace", agent.sh("cat f")+agent.call("workspace_diff", nil).Patch, d.sh("cat f"))
}

func TestGitInAWorkspaceFollowsTheUsers(t *testing.T) {
	d := newDesk(t, alice)
	d.commit("echo a >a")
	d.sh("git branch old; git checkout -qb feature; echo f >f; git add f; git commit -qm feature; git checkout -q main; git pack-refs --all")
	agent := d.mcp()
	const state = "git branch --show-current; git log -1 --format=%s; git status -s; git fsck --no-dangling"
	agent.sh("echo staged >staged; git add staged")
	d.sh("git checkout -q feature; git branch -qD old; git gc -q --prune=now")
	d.equal("a branch switch", agent.sh(state+"; git branch --list old"), "feature\nfeature\nA  staged\n")
	d.sh("echo b >b; git add b; git commit -qm second; echo c >c; git add c")
	d.equal("a commit, and staged work", agent.sh(state), "feature\nsecond\nA  c\nA  staged\n")

	agent.sh("git commit -qm agent")
	d.sh("git commit -qm third")
	r := agent.call("workspace_exec", toolArgs{"command": state + "; git log -1 --format=%s host/feature"})
	d.equal("commits on both sides", r.Stdout, "feature\nagent\nthird\n")
	d.contains("their note", r.notes(), "host/feature")
	agent.call("workspace_apply", nil)
	d.sh("rm staged; git merge -q --no-edit $(git for-each-ref --format='%(refname)' refs/agent-runner); git commit -qm last --allow-empty")
	d.equal("after the user has merged them", agent.sh(state), "feature\nlast\n")
}

func TestAnApplyBringsCommitsBackAndRunsNothingOfTheSandboxs(t *testing.T) {
	d := newDesk(t, alice)
	d.commit("echo a >a")
	agent := d.mcp("-w", "w")
	agent.sh(`git checkout -qb fix/it; echo fix >a; git commit -qam fix; git checkout -q main; git commit -qm more --allow-empty
		git checkout -q --detach; git commit -qm loose --allow-empty
		printf '#!/bin/sh\ntouch ` + d.project + `/../ran\n' | tee .git/hooks/reference-transaction >.git/hook; chmod +x .git/hook*  .git/hooks/*
		for key in core.fsmonitor core.pager core.sshCommand uploadpack.packObjectsHook; do git config $key $PWD/.git/hook; done`)
	d.contains("the list", succeed(t, d.cli("workspace list")), "commits  "+d.project)
	agent.call("workspace_apply", nil)
	const refs = "git for-each-ref --format='%(refname) %(subject)'; git status -sb; git fsck; ls .."
	const want = "refs/agent-runner/w/HEAD loose\nrefs/agent-runner/w/fix/it fix\nrefs/agent-runner/w/main more\nrefs/heads/main base\n## main\nproject\n"
	d.equal("the user's repository", d.sh(refs), want)
	agent.call("workspace_apply", nil)
	d.equal("after a second apply", d.sh(refs), want)
	d.contains("the list then", succeed(t, d.cli("workspace list")), "none")
}

func TestADirectoryThatHasGoneDeletesNothing(t *testing.T) {
	d := newDesk(t, alice)
	d.commit("echo a >a")
	agent := d.mcp()
	agent.sh("true")
	d.project = d.home
	for _, script := range []string{"mv project moved", "mkdir project"} {
		d.sh(script)
		r := agent.call("workspace_exec", toolArgs{"command": "cat a; git log --format=%s"})
		d.equal("after "+script, r.Stdout, "a\nbase\n")
		d.contains("its note", r.notes(), "could not be taken in")
	}
	d.sh("rmdir project; mv moved project; echo b >project/a")
	d.equal("once it is back", agent.sh("cat a"), "b\n")
}

func TestARestoreDoesNotTakeBackTheUsersEdits(t *testing.T) {
	d := newDesk(t, alice)
	d.commit("echo old >a")
	agent := d.mcp()
	agent.call("workspace_checkpoint", nil)
	d.sh("echo new >a; git commit -qam new")
	agent.sh("echo agent >b")
	agent.call("workspace_restore", nil)
	d.equal("the workspace", agent.sh("cat a; ls; git log --format=%s; git status -s")+agent.call("workspace_diff", nil).Patch, "new\na\nnew\nbase\n")
}

func TestNoBuildTakesAnOldOutputForAFreshOne(t *testing.T) {
	needPrograms(t, "make")
	d := newDesk(t, alice)
	d.commit(`printf 'out: a b\n\t@cat a b >out\n' >Makefile; echo out >.gitignore; echo a >a; echo b >b`)
	agent := d.mcp()
	agent.sh("make -s")
	d.sh("echo user >a; touch -d '1 hour ago' a")
	d.equal("an edit that is older than the sandbox's build", agent.sh("make -s; cat out; echo agent >b; touch -d '1 hour ago' b"), "user\nb\n")
	d.sh("echo stale >out")
	d.equal("a build that is newer than the sandbox's edit", agent.sh("make -s; cat out"), "user\nagent\n")
}

func TestServersResumeTheirWorkAndDoNotShareIt(t *testing.T) {
	eachDesk(t, func(d *desk) {
		d.commit("true")
		first, second := d.mcp("--env", "MODE=first"), d.mcp("--env", "MODE=second")
		first.sh("true")
		second.sh("echo work >f")
		d.equal("the other's files", first.sh("ls"), "")
		first.end()
		check(d, second.cmd.Process.Kill())
		_ = second.cmd.Wait()
		d.contains("the list", succeed(d, d.cli("workspace list")), "1 file   "+d.project)
		d.equal("a restarted server, without the flags of the last", d.mcp().sh("cat f; echo $MODE"), "work\n\n")
		d.equal("one with other files", d.mcp("--exclude", "x").sh("ls"), "")
		d.equal("the sandboxes, without the killed server's", grepCount(succeed(d, d.cli("sandbox list")), "mcp_"), "2")
	})
}

func grepCount(text, part string) string {
	count := 0
	for line := range strings.Lines(text) {
		if strings.HasPrefix(line, part) {
			count++
		}
	}
	return strconv.Itoa(count)
}

func TestOtherWorkspacesFollowOnRequest(t *testing.T) {
	d := newDesk(t, alice)
	d.commit("echo old >a")
	succeed(t, d.cli("workspace create", "still", "--from", "."))
	succeed(t, d.cli("workspace create", "moving", "--from", ".", "--follow"))
	d.sh("echo new >a")
	d.equal("with --follow, and without", succeed(t, d.cli("workspace exec", "moving", "cat a"))+d.inside("cat a; pwd", "-w", "still"), "new\nold\n"+d.project+"\n")
	succeed(t, d.cli("workspace sync", "still"))
	d.equal("after a sync", succeed(t, d.cli("workspace cat", "still", "a")), "new\n")
	d.contains("with no directory", finish(t, d.cli("workspace create", "--follow")).stderr, "goes only with from")
}
