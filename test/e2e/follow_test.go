package e2e

import (
	"fmt"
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

func TestChangesThatDoNotFitOrAreCutOffNeverPassForTheSandboxs(t *testing.T) {
	d := newDesk(t, alice)
	d.commit("echo main | tee a >only; echo '*.o' >.gitignore; echo old >z.o")
	agent := d.mcp("--quota-mb", "2")
	agent.sh("true")
	d.sh("git checkout -qb other; git rm -q only; echo other >a; git commit -qam other; seq 400000 >large")
	d.contains("too much", agent.notesOf("cat only"), "quota of 2 MiB")
	d.sh("git checkout -q main; rm large")
	agent.sh("touch ~/from-sandbox; echo agent >z.o") // The merge fails where it has to put that file away.
	d.sh("git checkout -q other; echo user >z.o")
	d.contains("a merge that fails half way", agent.notesOf("test ! -e only"), "could not be taken in")
	d.sh("git checkout -q main")
	d.contains("an apply meanwhile", agent.try("workspace_apply", nil).Error.Message, "must finish")
	agent.sh("rm ~/from-sandbox")
	d.equal("once it can be finished", agent.sh("cat a only; git status -sb")+agent.call("workspace_diff", nil).Patch, "main\nmain\n## main\n")
}

func TestEditsOfBothSidesSurviveCallsSideBySide(t *testing.T) {
	const rounds = 15
	d := newDesk(t, alice)
	d.commit("seq 100 199 >f")
	agent := d.mcp()
	agent.sh("true")
	for i := range rounds {
		d.sh(fmt.Sprintf("sed -i s/^%d$/user/ f", 100+2*i))
		agent.send(strings.Replace(toolCall("workspace_list", "{}"), `"id":`, `"id":100`, 1))
		agent.ask(toolCall("workspace_edit", fmt.Sprintf(`{"path":"f","old_text":"%d","new_text":"agent"}`, 150+2*i)))
		_, err := agent.lines.ReadString('\n')
		check(t, err)
	}
	d.sh("sed -i s/^199$/user/ f")
	agent.call("workspace_write", toolArgs{"path": "f", "content": strings.Replace(d.sh("sed 's/^\\(1[5-7][02468]\\)$/agent/; $s/.*/199/' f"), "190", "agent", 1)})
	d.equal("the edits, with one that a write has not seen", agent.sh("grep -c user f; grep -c agent f"), fmt.Sprintf("%d\n%[1]d\n", rounds+1))
}

func TestTheSandboxsBranchesSurviveTheUsers(t *testing.T) {
	d := newDesk(t, alice)
	d.commit("echo a >a")
	d.sh("git branch shared; git checkout -qb pruned; touch p; git add p; git commit -qm p; git checkout -q main")
	agent := d.mcp("-w", "w")
	agent.sh(`for b in one/a two; do git checkout -qb $b main; git commit -qm $b --allow-empty; done; git checkout -q shared
		git branch -qD pruned; git reflog expire --expire=now --all; git gc -q --prune=now`)
	d.sh("git branch one; git branch two/a; git branch -qD shared; git branch again pruned")
	d.equal("the branches", agent.sh("git for-each-ref --format='%(refname:short) %(subject)'; git status -sb; git fsck"),
		"again p\nmain base\none/a one/a\nshared base\ntwo two\nhost/one base\nhost/two/a base\n## shared\n")
	d.sh(`printf '#!/bin/sh\ntouch ~/ran\n' >.git/hooks/reference-transaction; chmod +x .git/hooks/*`)
	agent.call("workspace_apply", nil)
	agent.sh("git branch -m two two/b")
	agent.sh("git checkout -q two/b; git commit -qm more --allow-empty")
	agent.call("workspace_apply", nil)
	d.equal("a renamed branch, and the user's hook", d.sh("git log --format=%s refs/agent-runner/w/two/b; ls .."), "more\ntwo\nbase\nproject\n")
}

func TestDiscardingTheUsersCommitsInTheSandboxIsHeldBack(t *testing.T) {
	d := newDesk(t, alice)
	d.commit("seq 9 >f; echo a >a")
	agent := d.mcp()
	agent.sh("git checkout -qb fix; echo fix >a; git commit -qam fix")
	d.sh("sed -i 9s/9/user/ f; echo new >new")
	agent.sh("true")
	d.sh("git add -A; git commit -qm user")
	agent.sh("git stash -uq")
	agent.call("workspace_apply", nil)
	d.equal("the directory", d.sh("git status -s"), " M a\n")
}

func TestRestoresAndUndosKeepBothSidesWork(t *testing.T) {
	d := newDesk(t, alice)
	d.commit("seq 9 | tee f >g; echo old >c")
	agent := d.mcp()
	agent.call("workspace_checkpoint", nil)
	d.sh("sed -i 9s/9/user/ f; git commit -qam user")
	agent.sh("sed -i 1s/1/agent/ f g")
	agent.call("workspace_apply", nil)
	agent.call("workspace_restore", nil)
	d.equal("after an apply and a restore", agent.sh("tail -1 f; head -1 g"), "user\n1\n")

	agent.sh("echo work >new; echo agent >c")
	d.sh("echo user >c")
	agent.call("workspace_apply", toolArgs{"keep_both": true})
	agent.call("workspace_checkpoint", nil)
	d.undo()
	agent.sh("echo resolved >c")
	agent.call("workspace_restore", nil)
	d.equal("after an undo and a restore", agent.sh("cat new"), "work\n")
	d.contains("the conflict is open again", agent.try("workspace_apply", nil).Error.Message, `"c"`)

	succeed(t, d.cli("workspace create", "w", "--from", "."))
	d.inside("sed -i 3s/3/agent/ g", "-w", "w")
	d.sh("sed -i 7s/7/user/ g")
	succeed(t, d.cli("workspace apply", "w"))
	succeed(t, d.cli("workspace sync", "w"))
	d.undo()
	succeed(t, d.cli("workspace sync", "w"))
	d.equal("after the undo of a merge that has been taken in", d.inside("sed -n '3p;7p' g", "-w", "w"), "agent\nuser\n")
}

func TestTheSandboxsCommitsSurviveABranchSwitchAndTheReturn(t *testing.T) {
	d := newDesk(t, alice)
	d.commit("echo a >a")
	d.sh("git branch taken; git checkout -qb feature; echo f >f; git add f; git commit -qm feature; git checkout -q main")
	agent := d.mcp()
	const state = "git branch --show-current; git log -1 --format=%s; git status -s"
	agent.sh("git checkout -q taken; git commit -qm aside --allow-empty; git checkout -q main; echo fix >a; git commit -qam fix")
	d.sh("git checkout -q feature")
	r := agent.call("workspace_exec", toolArgs{"command": state})
	d.equal("on the other branch", r.Stdout, "feature\nfeature\n M a\n")
	d.contains("its note", r.notes(), "its commits stay on main")
	d.sh("git checkout -q main")
	d.equal("back again", agent.sh(state), "main\nfix\n")
	d.sh("git checkout -q taken")
	r = agent.call("workspace_exec", toolArgs{"command": state})
	d.equal("with no index for a branch", r.Stdout, "main\nfix\n")
	d.contains("its note", r.notes(), "the sandbox stays on main")
}

func TestAModelDoesNotOverwriteAnEditThatCameAfterItsRead(t *testing.T) {
	d := newDesk(t, alice)
	d.commit("echo old >f")
	agent, write := d.mcp(), toolArgs{"path": d.project + "/f", "content": "model\n"}
	agent.call("workspace_read", toolArgs{"path": "f"})
	d.sh("echo user >>f")
	agent.sh("true")
	d.contains("the refusal", agent.try("workspace_write", write).Error.Message, "the user has changed")
	d.equal("the file", agent.call("workspace_read", toolArgs{"path": "f"}).Content, "old\nuser\n")
	agent.call("workspace_write", write)
}

func TestPythonRunsTheSandboxsSourceAndNotTheUsersBytecode(t *testing.T) {
	needPrograms(t, "python3")
	d := newDesk(t, alice)
	d.commit("echo 'print(1)' >m.py; echo __pycache__ >.gitignore")
	agent := d.mcp()
	agent.sh("echo 'print(2)' >m.py")
	d.sh("python3 -m compileall --invalidation-mode unchecked-hash m.py") // It passes for fresh, as it would by chance within one second.
	d.equal("the output", agent.sh("python3 -c 'import m'"), "2\n")
}
