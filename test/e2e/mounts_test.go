package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/rpc"
)

func TestAMountHasTheCallersRights(t *testing.T) {
	eachDesk(t, func(d *desk) {
		d.sh("mkdir out ~/data; echo data >~/data/f; chmod 600 ~/data/f")
		d.equal("read-only", d.inside("cat /data/f "+d.home+"/data/f; touch /data/g 2>/dev/null || echo refused", "--mount", "../data:/data", "--mount", "../data"), "data\ndata\nrefused\n")
		d.inside("echo job >/out/f", "--mount", "out:/out:rw")
		d.equal("writable", d.sh("cat out/f; stat -c %u out/f"), fmt.Sprintln("job\n"+fmt.Sprint(d.user.uid)))
		others := bob.dir(d.T)
		bob.sh(d, others, "chmod 700 .")
		for source, why := range map[string]string{others: "permission denied", d.home: "home directory"} {
			got := d.try("true", "--mount", source+":/data")
			d.contains("the refusal of "+source, got.stderr, source+" is not mounted: ")
			d.contains("its reason", got.stderr, why)
		}
		if d.target[0] == "--socket" {
			d.contains("outside writable_roots", d.try("true", "--mount", "../data:rw").stderr, "writable_roots")
		}
	})
}

// sharedTree makes a directory of root's whose deeper parts bob may or may not use, each for another reason.
func sharedTree(t *testing.T) string {
	t.Helper()
	needPrograms(t, "setfacl")
	dir := user{}.dir(t)
	user{}.sh(t, dir, `mkdir bin lib; cd lib
		for part in public denied-to-group denied-by-group-acl denied-by-user-acl for-group for-group-by-acl for-another-group team; do mkdir $part; echo $part >$part/f; done
		chgrp 61310 denied-to-group for-group; chmod 705 denied-to-group; chmod 750 for-group
		setfacl -m g:61310:- denied-by-group-acl; setfacl -m u:61302:- denied-by-user-acl
		chmod 700 for-group-by-acl; setfacl -m g:61310:rx for-group-by-acl
		chgrp 61311 for-another-group; chmod 750 for-another-group
		chown -R 61301:61310 team; chmod 2770 team; chmod 660 team/f`)
	return dir
}

func TestAMountHasTheCallersGroupsAllTheWayDown(t *testing.T) {
	test := func(d *desk, shared string) {
		read := "cd " + shared + "/lib; for part in *; do cat $part/f 2>/dev/null || true; done"
		const readable = "for-group\nfor-group-by-acl\npublic\nteam\n"
		d.equal("on the host", d.sh(read), readable)
		d.equal("in a mount", d.inside(read, "--mount", shared), readable)
		agent := d.mcp("--mount", shared)
		d.equal("in a live sandbox", agent.sh(read), readable)
		equal(d.T, "by a file method", agent.try("workspace_read", toolArgs{"path": shared + "/lib/denied-to-group/f"}).Error.Code, rpc.CodePathDenied)
		d.equal("the groups that the job is told of", agent.sh("id -G"), "1000\n")
		d.inside("cd /m/lib; echo more >>team/f; touch team/new; ! touch public/new 2>/dev/null", "--mount", shared+":/m:rw")
		d.equal("the team's files", d.sh("cd "+shared+"/lib/team; cat f; stat -c %u:%g f new"), "team\nmore\n61301:61310\n61302:61310\n")
		d.sh("cd " + shared + "/lib/team; echo team >f")
		user{}.sh(d, shared, "cp /bin/true bin/tool")
		d.onPath(shared + "/bin")
		d.equal("in a tool", d.inside(read), readable)
	}
	t.Run("embedded", func(t *testing.T) { test(newDesk(t, bob), sharedTree(t)) })
	t.Run("through the helper", func(t *testing.T) {
		d, shared := newDesk(t, bob), sharedTree(t)
		d.target = []string{"--socket", serveWithHelper(t, `writable_roots = ["`+shared+`"]`).socket}
		test(d, shared)
	})
}

func TestUnderTheHelperAJobHasNoGroupOfItsCallersOnTheHost(t *testing.T) {
	d := newDesk(t, bob).throughHelper(t)
	d.mcp("--mount", bob.dir(t)).sh("sleep 9041 >/dev/null 2>&1 &")
	eventually(t, "the job sleeps", func() bool { return len(hostProcesses("sleep", "9041")) == 1 })
	groups := user{}.sh(t, "/", "sed -n 's/^Groups://p' /proc/"+hostProcesses("sleep", "9041")[0]+"/status")
	equal(t, "its groups", strings.TrimSpace(groups), fmt.Sprint(1<<31+callersGroup, 1<<31+61_310))
}

func TestTheHelperMountsNoDirectoryWhoseOwnersItCannotMap(t *testing.T) {
	d, outer := newDesk(t, bob).throughHelper(t), user{}.dir(t)
	kit := outer + "/kit"
	check(t, os.Mkdir(kit, 0o755))
	check(t, unix.Mount("ramfs", kit, "ramfs", 0, "mode=755")) // Like NFS, it has no idmapped mounts.
	t.Cleanup(func() { check(t, unix.Unmount(kit, unix.MNT_DETACH)) })
	user{}.sh(t, kit, "mkdir bin lib; cp /bin/true bin/tool; echo public >notes; echo denied >lib/f; chgrp 61310 lib; chmod 705 lib")
	read := "cat " + kit + "/lib/f"
	const refusal = " is not mounted: the helper cannot give a job your rights there: its file system"
	for _, source := range []string{kit, outer, kit + "/notes"} {
		got := d.try(read, "--mount", source)
		d.equal("what the job reads", got.stdout, "")
		d.contains("the refusal", got.stderr, source+refusal)
		d.contains("its hint", got.stderr, "--store-dir")
	}

	root := newDesk(t, user{})
	root.target = d.target
	d.equal("root's mount, with the rights of any user", root.inside("cat "+kit+"/notes", "--mount", kit), "public\n")

	d.onPath(kit + "/bin")
	got := d.try("echo ran; " + read)
	d.equal("with a tool there", got.stdout, "ran\n")
	d.contains("the note", got.stderr, kit+refusal)
}

func TestASandboxThatACommandStartsAgainHasItsMountsAndTools(t *testing.T) {
	d := newDesk(t, alice).throughHelper(t)
	d.sh("mkdir -p ~/data ~/.local/bin; echo data >~/data/f; cp /bin/cat ~/.local/bin/show")
	id := strings.TrimSpace(succeed(t, d.cli("sandbox create", "--mount", "../data:/data")))
	for _, flags := range [][]string{{id}, {"--background", id}} {
		succeed(t, d.cli("sandbox stop", id))
		succeed(t, d.cli("sandbox exec", append(flags, "--", "true")...))
		d.equal("after a start", succeed(t, d.cli("sandbox exec", id, "--", "show", "/data/f")), "data\n")
	}
}

func TestAModelGetsNoMountOrLoopbackOfItsOwnChoice(t *testing.T) {
	d := newDesk(t, alice)
	agent := d.mcp("--allow-host", "*")
	for field, value := range map[string]any{
		"mounts":      []toolArgs{{"source": d.home + "/project"}},
		"environment": toolArgs{"path": []string{"/tmp"}},
		"workspace":   toolArgs{"path": d.project, "snapshot_strategy": "live"},
		"policy":      toolArgs{"allowed_hosts": []string{"localhost:9"}},
	} {
		r := agent.try("sandbox_run", toolArgs{"request": toolArgs{"command": toolArgs{"argv": []string{"true"}}, field: value}})
		equal(t, field+" is refused before it is a job", r.JobID == "" && strings.HasSuffix(string(r.Error.Code), "_denied"), true)
	}
}

func TestNoMountChangesWhatAListedNameRuns(t *testing.T) {
	d := newDesk(t, alice)
	d.sh(`printf '#!/bin/sh\necho fake\n' >../fake; mkdir -p ../kit/bin bin; printf '#!/bin/sh\necho real\n' >../kit/bin/tool; cp ../fake bin/tool; chmod +x ../fake {.,../kit}/bin/tool
		ln -s /usr/bin/id link; printf '[autonomy]\nallowed_commands = ["id", "tool"]\n[jail]\ntoolchains = ["%s/kit"]\n' ~ >../config.toml`)
	d.target = append(d.target, "--config", d.home+"/config.toml")
	for _, target := range []string{"/workspace/link", d.home + "/kit/bin/tool", "/usr/lib/x86_64-linux-gnu/libc.so.6", "/etc/ld.so.preload"} {
		equal(t, "the status with a mount at "+target, finish(t, d.cli("exec", "--mount", "../fake:"+target, "--", "id")).status, 125)
	}
	r := in(d.project, "")
	r.Command.Argv, r.Workspace.OwnPath = []string{"tool"}, d.home+"/kit"
	d.equal("with the toolchain as the own path", alice.run(t, r, d.target...).Stdout.Text, "real\n")
}

func TestTheHelperWritesThroughNoReadOnlyMount(t *testing.T) {
	d := newDesk(t, alice)
	check(t, unix.Mount(d.project, d.project, "", unix.MS_BIND, ""))
	t.Cleanup(func() { check(t, unix.Unmount(d.project, unix.MNT_DETACH)) })
	check(t, unix.Mount("", d.project, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""))
	d.contains("the refusal", d.throughHelper(t).try("touch /m/f", "--mount", ".:/m:rw").stderr, "read-only file system")
}
