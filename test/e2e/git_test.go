package e2e

import "testing"

const commitOne = "echo n >n; git add n; git commit -qm n; git log --format='%an %s'; git status -s"

func TestGitWorksInAWorkTreeAndASubmodule(t *testing.T) {
	eachDesk(t, func(d *desk) {
		d.commit("echo a >a")
		d.sh(`git worktree add -q ../side; git config remote.origin.url https://u:` + aToken + `@git.example/r
			git init -q ~/outer; cd ~/outer; git -c protocol.file.allow=always submodule add -q ../project inner; git commit -qm outer`)
		for _, dir := range []string{"/side", "/outer/inner"} {
			d.project = d.home + dir
			d.equal("exec in "+dir, d.inside(commitOne+"; grep -rl "+aToken+" . || true"), "Dev n\nDev base\n")
			agent := d.mcp()
			d.equal("MCP in "+dir, agent.sh(commitOne), "Dev n\nDev base\n")
			d.equal("the host's", d.sh("git log --all --format=%s; git status -s"), "base\n")
			agent.call("workspace_apply", nil)
			d.equal("after an apply", d.sh("git log --format=%s $(git for-each-ref --format='%(refname)' refs/agent-runner); git status -s"), "n\nbase\n?? n\n")
			d.sh("git for-each-ref --format='delete %(refname)' refs/agent-runner | git update-ref --stdin")
		}
	})
}

func TestGitHasTheCallersSettingsAndNoneOfTheirCredentials(t *testing.T) {
	d := newDesk(t, alice)
	d.sh(`printf '[user]\nemail = work@example.org\n' >~/work; mkdir -p ~/.config/git ~/filters; echo '*.swp' >~/.config/git/ignore
		printf '#!/bin/sh\ntr a-z A-Z\n' >~/filters/up; chmod +x ~/filters/up; echo '*.up filter=up' >~/.config/git/attributes
		set() { git config --global "$@"; }
		set "includeIf.gitdir:$PWD/.path" ~/work; set core.autocrlf input; set filter.up.clean ~/filters/up
		set http.extraHeader 'Authorization: Bearer ` + aToken + `'; set alias.in '!curl -H "token: ` + aToken + `"'
		set url.https://` + aToken + `@git.example/.insteadOf https://git.example/; set credential.helper store
		set alias.up '!curl -u me:hunter2'; set filter.crypt.clean 'openssl enc -k hunter2'; git init -q`)
	const script = `printf 'a\r\n' >crlf; echo b >b.up; touch x.swp; git add -A 2>/dev/null; git commit -qm c
		git log --format=%ae; git ls-files; git show :crlf :b.up; git config --list | grep -c -e ghp_ -e hunter2 -e helper=store || true`
	const want = "work@example.org\nb.up\ncrlf\na\nB\n0\n"
	d.equal("exec", d.inside(script), want)
	d.equal("MCP", d.mcp().sh(script), want)
}

func TestAFileOfGitLFSStaysAPointerAndANewOneComesBack(t *testing.T) {
	needPrograms(t, "git-lfs")
	d := newDesk(t, alice)
	d.commit("git lfs install >/dev/null; git lfs track '*.bin' >/dev/null; echo large >a.bin")
	d.equal("an untouched file", d.inside("git add -A; git status -s; git show :a.bin | cut -c-7 | head -1"), "version\n")
	agent := d.mcp()
	agent.sh("git checkout -qb more; echo larger >b.bin; git add b.bin; git commit -qm more; git checkout -q main")
	agent.call("workspace_apply", nil)
	d.equal("the agent's", d.sh("git checkout -q $(git for-each-ref --format='%(refname)' refs/agent-runner); cat b.bin"), "larger\n")
}

func TestRepoBringsAllOfARepository(t *testing.T) {
	d := newDesk(t, alice)
	d.commit("mkdir -p packages/a ignored; echo top >top; echo a >packages/a/f; echo ignored >.gitignore")
	d.equal("a note at the top, or in an ignored directory", d.try("true").stderr+d.try("true", "-C", "ignored").stderr, "")
	d.project += "/packages/a"
	d.contains("the note", d.try("true").stderr, "--repo")
	const script = "cat f ../../top; git log --format=%s"
	d.equal("exec", d.inside(script, "--repo"), "a\ntop\nbase\n")
	agent := d.mcp("--repo")
	d.equal("MCP", agent.sh(script)+agent.call("workspace_read", toolArgs{"path": "f"}).Content, "a\ntop\nbase\na\n")
	d.contains("outside a repository", d.try("true", "--repo", "-C", alice.dir(t)).stderr, "no git repository")
}

func TestAnUnreadableIgnoredPathDoesNotStopTheCopy(t *testing.T) {
	eachDesk(t, func(d *desk) {
		d.commit("printf 'db/\\ndata/*\\n*.key\\n' >.gitignore")
		user{}.sh(d, d.project, "umask 077; mkdir db data; touch db/f data/f root.key")
		d.equal("the copy", d.inside("find . -name .git -prune -o -type f -print"), "./.gitignore\n")
		d.equal("MCP's", d.mcp().sh("git status -s"), "")
		user{}.sh(d, d.project, "umask 077; mkdir source")
		d.contains("one that is not ignored", d.try("true").stderr, "source")
	})
}
