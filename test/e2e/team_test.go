package e2e

import (
	"strings"
	"testing"
)

// eachTeamDesk runs a test for bob, in a checkout that is alice's and that their group 61310 can write to. script completes it, as root.
func eachTeamDesk(t *testing.T, script string, test func(d *desk)) {
	t.Helper()
	needPrograms(t, "setfacl")
	newTeamDesk := func(t *testing.T) *desk {
		t.Helper()
		d := newDesk(t, user{bob.uid, append([]uint32{61_311}, bob.groups...)})
		user{}.sh(t, d.project, "chmod 2775 .; chown 61301:61310 .; umask 002; "+script+"\nchown -hR 61301 .")
		return d
	}
	t.Run("embedded", func(t *testing.T) { test(newTeamDesk(t)) })
	t.Run("through the helper", func(t *testing.T) { test(newTeamDesk(t).throughHelper(t)) })
}

// rights lists the group, the mode and the ACL of paths.
func (d *desk) rights(paths string) string {
	d.Helper()
	return d.sh("stat -c '%n %g %a' " + paths + "; getfacl -cn " + paths)
}

func TestGitTrustsTheColleaguesCheckoutsThatTheCallerDoes(t *testing.T) {
	eachTeamDesk(t, "git init -q --shared .; touch new", func(d *desk) {
		d.contains("at first", d.try("git status -s", "--live").stderr, "dubious ownership")
		d.sh("git config --global safe.directory '~/project'")
		d.equal("once the caller trusts it", d.inside("git status -s", "--live"), d.sh("git status -s"))
	})
}

func TestWhatAJobWritesOnTheHostHasTheCallersUmask(t *testing.T) {
	eachTeamDesk(t, "true", func(d *desk) {
		runner := "agent-runner exec " + strings.Join(d.target, " ")
		d.sh("umask 002; " + runner + " --live -c 'mkdir dir; touch dir/f'; umask 077; " + runner + " --mount dir:/m:rw -- touch /m/private")
		d.equal("the modes", d.sh("stat -c %a dir dir/f dir/private"), "2775\n664\n600\n")
		d.equal("in a copy", d.sh("umask 077; "+runner+" -c umask"), "0022\n")

		agent := connectMCP(d.T, d.command("/bin/sh", "-c", "umask 007; exec agent-runner mcp --from . --live "+strings.Join(d.target, " ")))
		agent.call("workspace_write", toolArgs{"path": "written/f", "content": "x"})
		d.equal("those of a file method", d.sh("stat -c %a written written/f"), "2770\n660\n")
	})
}

func TestAFileMethodKeepsAFilesGroupAndACL(t *testing.T) {
	eachTeamDesk(t, "true", func(d *desk) {
		d.sh("touch own; chgrp 61302 own; mkdir plain closed; chmod g-s plain; touch plain/denied; setfacl -m g:61312:- plain/denied; setfacl -dm o::- closed; touch closed/host; chmod g-s closed; touch closed/own; setfacl -b closed/own; setfacl -dm u:61301:r closed")
		const paths = "own plain/denied closed/own"
		before, agent := d.rights(paths), d.mcp("--live")
		for path := range strings.FieldsSeq(paths + " closed/job") {
			agent.call("workspace_write", toolArgs{"path": path, "content": "x"})
		}
		d.equal("their rights", d.rights(paths), before)
		d.equal("a new file under a default ACL", d.sh("stat -c %a closed/job"), d.sh("stat -c %a closed/host"))
	})
}

// tryUndo runs an undo that may fail.
func (d *desk) tryUndo() outcome {
	d.Helper()
	return finish(d, d.command(binDir+"/agent-runner", "apply", "--undo"))
}

func TestAnUndoOpensNoFileToMoreUsers(t *testing.T) {
	const script = `mkdir dir remade; echo old | tee few dir/f remade/f denied rewritten >/dev/null
		chgrp 61311 few dir remade rewritten; chmod 660 few rewritten; chmod 2770 dir remade; setfacl -m g:61312:- denied`
	eachTeamDesk(t, script, func(d *desk) {
		const paths = "few dir dir/f remade remade/f denied rewritten"
		before := d.rights(paths)
		d.inside("rm -r few dir remade denied; mkdir -m 770 remade; cat rewritten >t; chmod 600 t; mv t rewritten", "--live")
		d.undo()
		d.equal("the files", d.sh("cat few dir/f remade/f denied rewritten"), strings.Repeat("old\n", 5))
		d.equal("their rights", d.rights(paths), before)
	})
}

func TestAnApplyOpensNoFileToAnotherGroup(t *testing.T) {
	const script = `mkdir dir; echo old | tee public writable closed acl dir/f >gone; chown -R :61312 *
		chmod 644 public; chmod 660 closed acl gone; setfacl -m u:61302:rw acl; chmod g-s dir`
	eachTeamDesk(t, script, func(d *desk) {
		user{}.sh(d, d.project, "chown -R 61302 closed gone dir")
		for _, path := range []string{"closed", "acl"} {
			d.inside("echo job >public; echo job >"+path, "--job-id", path)
			d.contains("the refusal", finish(d, d.cli("apply", path)).stderr, "nothing was applied: write "+path+": you are not in its group 61312")
		}
		d.inside("echo job | tee public >writable; rm -r gone dir", "--job-id", "rest")
		d.contains("the note", finish(d, d.cli("apply", "rest")).stderr, "the mode 0644 in place of 0664")
		d.equal("after the apply", d.sh("cat public writable closed acl; stat -c %a public writable"), "job\njob\nold\nold\n644\n644\n")
		d.contains("the undo's note", d.tryUndo().stderr, "the mode 0600 in place of 0660")
		d.equal("after an undo", d.sh("cat writable gone dir/f; stat -c %a writable gone dir"), "old\nold\nold\n644\n600\n755\n")
	})
}

func TestAnUndoRestoresAFileThatHasLostItsGroupAlready(t *testing.T) {
	for _, job := range []string{"rm f; ln -s g f", "rm f; mkdir f; touch f/x", "rm f; echo job >f; chmod 644 f"} {
		for way, run := range map[string]func(d *desk){
			"applied": func(d *desk) { d.inside(job, "--job-id", "j"); succeed(d, d.cli("apply", "j")) },
			"live":    func(d *desk) { d.inside(job, "--live") },
		} {
			t.Run(way+" "+job, func(t *testing.T) {
				d := newDesk(t, alice)
				user{}.sh(t, d.project, "echo old >f; chown 61301:61312 f; chmod 640 f")
				run(d)
				d.undo()
				d.equal("the file", d.sh("cat f; stat -c %a f"), "old\n600\n")
			})
		}
	}
}

func TestAnUndoLeavesTheRightsThatTheUserHasSetSince(t *testing.T) {
	eachTeamDesk(t, "mkdir closed denied gone locked; touch closed/f denied/f gone/f locked/f; chgrp 61311 closed denied; chmod g-w locked", func(d *desk) {
		d.inside("rm -r closed denied gone; mkdir -m 775 closed denied; echo job >locked/f", "--live")
		d.sh("chmod 700 closed; setfacl -m u:61305:- denied")
		before := d.rights("closed denied")
		equal(d.T, "the first undo's status", d.tryUndo().status, 1)
		d.equal("after it", d.rights("closed denied"), before)
		d.sh("chmod 700 gone")
		d.tryUndo()
		d.equal("after a second", d.sh("stat -c %a gone"), "2700\n")
	})
}

func TestAnUndoMakesNoProgramSetuidToTheUser(t *testing.T) {
	eachTeamDesk(t, "cp /bin/true program", func(d *desk) {
		user{}.sh(d, d.project, "chmod 6755 program")
		d.inside("rm program", "--job-id", "j")
		succeed(d, d.cli("apply", "j"))
		d.undo()
		d.equal("its mode", d.sh("stat -c %a program"), "755\n")
	})
}

func TestAnUndoThatLacksRightsBlocksNothingAndCanBeRepeated(t *testing.T) {
	for closed, want := range map[string]string{"closed": "old\nold\njob\nold\n", ".": "old\njob\nold\njob\nold\njob\n"} {
		t.Run("in "+closed, func(t *testing.T) {
			eachTeamDesk(t, "mkdir closed; echo old | tee a closed/f >z; chmod g-w "+closed, func(d *desk) {
				d.inside("echo job | tee -a a closed/f z", "--live")
				got := d.tryUndo()
				equal(d.T, "the status", got.status, 1)
				d.contains("the note", got.stderr, "permission denied; what it held before the apply is in")
				d.equal("the files", d.sh("cat a closed/f z; ls -A"), want+"a\nclosed\nz\n")
				user{}.sh(d, d.project, "chmod g+w "+closed)
				d.undo()
				d.equal("after a second undo", d.sh("cat a closed/f z"), "old\nold\nold\n")
			})
		})
	}
}

func TestAnUndoLeavesAColleaguesNewFiles(t *testing.T) {
	eachTeamDesk(t, "touch moved", func(d *desk) {
		agent := d.mcp("--live")
		agent.sh("touch own; mv moved renamed")
		user{}.sh(d, d.project, "mkdir theirs; touch theirs/f; chown -R 61301 theirs; chmod g+w theirs")
		agent.end()
		d.undo()
		d.equal("what is left", d.sh("find . -mindepth 1 | sort"), "./moved\n./theirs\n./theirs/f\n")
	})
}

func TestGitDeletesNothingInADirectoryThatTheCallerCannotRead(t *testing.T) {
	eachDesk(t, func(d *desk) {
		d.commit("printf 'db/*\\n!db/.gitkeep\\n' >.gitignore; mkdir db; touch db/.gitkeep")
		user{}.sh(d, d.project, "chown -R 999 db; chmod 700 db")
		const commit = "git commit -qam job --allow-empty 2>/dev/null; git ls-tree -r --name-only HEAD"
		d.equal("in a copy", d.inside(commit), ".gitignore\ndb/.gitkeep\n")
		d.equal("under --live", d.inside(commit, "--live"), ".gitignore\ndb/.gitkeep\n")
	})
}
