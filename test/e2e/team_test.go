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
		d.sh("touch own; chgrp 61302 own; mkdir plain closed; chmod g-s plain; touch plain/denied; setfacl -m g:61312:- plain/denied; setfacl -dm o::- closed; touch closed/host")
		const paths = "own plain/denied"
		before, agent := d.rights(paths), d.mcp("--live")
		for path := range strings.FieldsSeq(paths + " closed/job") {
			agent.call("workspace_write", toolArgs{"path": path, "content": "x"})
		}
		d.equal("their rights", d.rights(paths), before)
		d.equal("a new file under a default ACL", d.sh("stat -c %a closed/job"), d.sh("stat -c %a closed/host"))
	})
}

func TestAnUndoOpensNoFileToMoreUsers(t *testing.T) {
	const script = `mkdir dir; echo old | tee few dir/f denied foreign >/dev/null
		chgrp 61311 few dir; chmod 660 few; chmod 2770 dir; setfacl -m g:61312:- denied
		chgrp 61312 foreign; chmod 660 foreign; setfacl -m u:61302:rw foreign`
	eachTeamDesk(t, script, func(d *desk) {
		const paths = "few dir dir/f denied foreign"
		before := d.rights(paths)
		d.inside("rm -r few dir denied; echo job >>foreign", "--live")
		d.contains("the note", finish(d, d.command(binDir+"/agent-runner", "apply", "--undo")).stderr, "you lack the rights to put it back")
		d.equal("the files", d.sh("cat few dir/f denied foreign"), "old\nold\nold\nold\njob\n")
		d.equal("their rights", d.rights(paths), before)
	})
}

func TestAnApplyOpensNoFileToAnotherGroup(t *testing.T) {
	eachTeamDesk(t, "echo old | tee public >foreign; chgrp 61312 public foreign; chmod 644 public; chmod 660 foreign; setfacl -m u:61302:rw foreign", func(d *desk) {
		d.inside("echo job >public; echo job >foreign", "--job-id", "both")
		d.contains("the refusal", finish(d, d.cli("apply", "both")).stderr, "nothing was applied: write foreign: you are not in its group")
		d.inside("echo job >public", "--job-id", "one")
		succeed(d, d.cli("apply", "one"))
		d.equal("the files", d.sh("cat public foreign; stat -c %g foreign"), "job\nold\n61312\n")
	})
}

func TestAnUndoEndsThoughSomeFilesCannotBeReplaced(t *testing.T) {
	for closed, want := range map[string]string{"closed": "old\nold\njob\nold\n", ".": "old\njob\nold\njob\nold\njob\n"} {
		t.Run("in "+closed, func(t *testing.T) {
			eachTeamDesk(t, "mkdir closed; echo old | tee a closed/f >z; chmod g-w "+closed, func(d *desk) {
				d.inside("echo job | tee -a a closed/f z", "--live")
				got := finish(d, d.command(binDir+"/agent-runner", "apply", "--undo"))
				d.contains("the note", got.stderr, "you lack the rights to put it back as it was; what it held before the apply is in")
				d.equal("the files", d.sh("cat a closed/f z; ls -A"), want+"a\nclosed\nz\n")
				d.contains("a second undo", finish(d, d.command(binDir+"/agent-runner", "apply", "--undo")).stderr, "nothing to undo")
			})
		})
	}
}

func TestAnUndoLeavesAColleaguesNewFiles(t *testing.T) {
	eachTeamDesk(t, "true", func(d *desk) {
		agent := d.mcp("--live")
		agent.sh("touch own")
		user{}.sh(d, d.project, "mkdir theirs; touch theirs/f; chown -R 61301 theirs; chmod g+w theirs")
		agent.end()
		d.undo()
		d.equal("what is left", d.sh("find . -mindepth 1"), "./theirs\n./theirs/f\n")
	})
}
