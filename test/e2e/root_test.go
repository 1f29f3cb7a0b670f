//nolint:thelper // the cases are the tests themselves
package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/rpc"
)

// systemRoot returns a small Debian, made of the host's own programs.
func systemRoot(t *testing.T) string {
	needPrograms(t, "apt-get", "dpkg-deb", "useradd", "sudo", "setcap", "perl")
	return smallRoot(t, `programs=$(which sh apt-get dpkg dpkg-deb dpkg-split start-stop-daemon ldconfig tar diff rm mv cp mkdir chown useradd su sudo setcap getcap chmod ln tee perl)
		programs="$programs $(echo /usr/lib/apt/methods/http /usr/lib/apt/methods/store /usr/libexec/sudo/*.so*)"
		programs="$programs $(echo /usr/lib/*/security/pam_permit.so /usr/lib/*/security/pam_rootok.so)"
		cp --parents --dereference --preserve=mode $programs $(ldd $programs 2>/dev/null | grep -o '/[^ :]*\.so[^ :]*' | sort -u) /usr/share/dpkg/*table .
		for dir in bin sbin lib; do mkdir -p $dir; cp -a $dir usr; rm -r $dir; ln -s usr/$dir $dir; done
		mkdir -p etc/pam.d etc/apt/apt.conf.d etc/apt/preferences.d var/lib/dpkg/updates var/lib/dpkg/info var/cache/apt var/log/apt var/lib/apt root home run
		mkdir -m 1777 tmp; touch var/lib/dpkg/status; echo USERGROUPS_ENAB yes >etc/login.defs; cp -r --parents /usr/lib/locale/C.utf8 .
		printf 'root:x:0:0::/root:/bin/bash\n_apt:x:42:65534::/:/bin/false\n' >etc/passwd; printf 'root:x:0:\nsudo:x:27:\n' >etc/group
		for kind in auth account session; do echo $kind required pam_permit.so; done >etc/pam.d/other
		echo '%sudo ALL=(ALL) NOPASSWD: ALL' >etc/sudoers`)
}

// aptMirror serves the package greeter, whose service runs as a user of its own and answers on port 79. It returns its address.
func aptMirror(t *testing.T) string {
	dir := tree(t, `mkdir -p p/DEBIAN p/usr/sbin p/var/lib/greeter
		printf 'Package: greeter\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: greets\n' >p/DEBIAN/control
		printf '#!/bin/sh -e\nuseradd --system greeter\nchown greeter /var/lib/greeter\n' >p/DEBIAN/postinst
		cat >p/usr/sbin/greeter <<-'END'
		#!/usr/bin/perl
		socket(S, 2, 1, 0) and bind(S, pack("SnNx8", 2, 79, 0)) and listen(S, 5) or die $!;
		exit if fork;
		$< = $> = getpwnam("greeter");
		syswrite(C, getpwuid($<) . " greets\n"), close(C) while accept(C, S);
		END
		chmod 755 p/DEBIAN/postinst p/usr/sbin/greeter; dpkg-deb -Zgzip --build p greeter.deb
		(cat p/DEBIAN/control; echo Filename: greeter.deb; echo Size: $(wc -c <greeter.deb); echo SHA256: $(sha256sum <greeter.deb | cut -c-64)) >Packages`)
	server := httptest.NewServer(http.FileServer(http.Dir(dir)))
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

// wholeSystem needs a site whose image is a systemRoot.
func wholeSystem(t *testing.T, s site) {
	mirror := aptMirror(t)
	b := s.box(t, rpc.SandboxSettings{Policy: rpc.Policy{AllowedHosts: []string{mirror}}, Limits: rpc.Limits{TimeoutMS: new(int64(900_000))}})
	b.sh(`set -e; echo "deb [trusted=yes] http://` + mirror + ` ./" >/etc/apt/sources.list; apt-get update; apt-get install -y greeter
		useradd -m -G sudo dev; mv /usr/share/dpkg /usr/share/moved; mv /usr/share/moved /usr/share/dpkg
		echo private >/root/note; chown 0:27 /root/note; cp /bin/cat /bin/peek; setcap cap_dac_override+ep /bin/peek`)
	asDev := func(text string) string {
		p := shell(text)
		p.Command.User = "dev"
		r := b.exec(p)
		return r.Stdout.Text + r.Stderr.Text
	}
	_, err := b.WriteSandboxFile(t.Context(), rpc.SandboxWriteParams{ID: b.id, Path: "/root/secret", Data: []byte("kept\n"), Mode: "600"})
	check(t, err)
	_, err = b.WriteSandboxFile(t.Context(), rpc.SandboxWriteParams{ID: b.id, User: "dev", Path: "~/own", Data: []byte{}})
	check(t, err)
	_, err = b.ReadSandboxFile(t.Context(), rpc.SandboxReadParams{ID: b.id, User: "dev", Path: "/root/secret"})
	equal(t, "a user's read of root's file", refusal(err), "policy.path_denied EACCES /root/secret")
	equal(t, "the user", asDev(`id -Gn; stat -c %U ~/own /var/lib/greeter; sudo id -un; sudo su dev -c 'id -un'; peek /root/secret; sudo greeter`),
		"dev sudo\ndev\ngreeter\nroot\ndev\nkept\n")
	const greet = "cat </dev/tcp/127.0.0.1/79"
	equal(t, "the service, from a later command", b.sh(greet), "greeter greets\n")

	const traces = "id dev; [[ -e /usr/sbin/greeter ]] && echo package; " + greet + "; echo end"
	equal(t, "a second sandbox", s.box(t, rpc.SandboxSettings{}).sh(traces), "end\n")
	b.stop()
	equal(t, "after a stop", asDev("sudo greeter; peek /root/secret; "+greet), "kept\ngreeter greets\n")

	w := newBench(t, s.Client, rpc.WorkspaceSettings{})
	b = s.box(t, rpc.SandboxSettings{Workspace: rpc.Workspace{ID: w.id}})
	b.sh(`set -e; mkdir data; echo old | tee data/f data/edited gone; cp /bin/cat peek; ln -s peek link; chown -hR 7:8 data peek link
		chmod 2770 data; chmod 4755 peek; setcap cap_dac_override+ep peek`)
	w.write("data/edited", "new\n")
	const owners = "stat -c '%n %u:%g' data data/* link; stat -c %a data peek; cat data/*; getcap peek"
	const kept = "data 7:8\ndata/edited 7:8\ndata/f 7:8\nlink 7:8\n2770\n4755\nnew\n%s\npeek cap_dac_override=ep\n"
	equal(t, "the owners in a workspace", b.sh(owners), fmt.Sprintf(kept, "old"))
	b.stop()
	w.write("data/f", "new\n")
	w.sh("rm gone; ln peek alias; mkdir data/new; echo >data/new/f")
	equal(t, "what is added in a directory", b.sh("stat -c %u:%g data/new data/new/f; rm -r data/new"), "7:8\n7:8\n")
	equal(t, "after a stop", b.sh(owners+"; [[ ! -e gone ]]"), fmt.Sprintf(kept, "new"))
}

// rootIsConfined needs a site whose image has perl.
func rootIsConfined(t *testing.T, s site) {
	b := s.box(t, rpc.SandboxSettings{Limits: rpc.Limits{DiskMB: new(int64(16))}})
	const dockers = 0xa80425fb // the capabilities of a container of Docker's
	var bound uint64
	_, err := fmt.Sscanf(b.sh(`while read -r key value; do [[ $key == CapBnd: ]] && echo $value; done </proc/self/status; true`), "%x", &bound)
	check(t, err)
	equal(t, "root, and its capabilities beyond Docker's", fmt.Sprint(b.sh("id -u"), bound != 0, bound&^dockers), "0\ntrue 0")

	for what, call := range map[string]string{
		"mount": fmt.Sprint(unix.SYS_MOUNT, `, "x", "/tmp", "tmpfs", 0, 0`), "unshare": fmt.Sprint(unix.SYS_UNSHARE, ", ", unix.CLONE_NEWUSER),
		"a device": fmt.Sprint(unix.SYS_MKNODAT, `, -100, "/null", 0020666, 259`), "a packet socket": fmt.Sprint(unix.SYS_SOCKET, ", 17, 3, 0"),
		"ptrace of the agent": fmt.Sprint(unix.SYS_PTRACE, ", 16, 1, 0, 0"), "the agent's limits": fmt.Sprint(unix.SYS_PRLIMIT64, `, 1, 7, "\0" x 16, 0`),
		"an overlay's attribute": fmt.Sprint(unix.SYS_SETXATTR, `, "/usr", "trusted.overlay.redirect", "/x", 2, 0`),
	} {
		equal(t, what, b.sh(`perl -e '@a = (`+call+`); print syscall($a[0], @a[1..$#a])'`), "-1")
	}
	equal(t, "the agent and the kernel", b.sh(`kill -KILL 1; kill -STOP 1; for f in /proc/1/{environ,mem,fd/3,root/etc/hosts}; do (: <$f) 2>/dev/null && echo $f; done
		for f in /proc/sys/kernel/core_pattern /proc/sys/net/ipv4/ip_forward /proc/sysrq-trigger /sys/new; do (: >>$f) 2>/dev/null && echo $f; done; echo alive`), "alive\n")

	equal(t, "the socket that ping needs", b.sh(`perl -e 'print socket(S, 2, 3, 1)'`), "1")

	full := b.exec(shell("head -c 40M /dev/zero >/usr/large"))
	contains(t, "a write beyond disk_mb", full.Stderr.Text, "No space left on device")
	equal(t, "after its removal", b.sh("rm /usr/large; echo fits >/usr/small; cat /usr/small"), "fits\n")
}

func TestRootHasAWholeSystem(t *testing.T) {
	t.Parallel()
	s, r := serveWithRegistry(t, "")
	wholeSystem(t, site{Client: s.Client, backend: rpc.Backend{Image: r.push(t, "system", v1.Config{}, systemRoot(t))}})
}

func TestRootStaysInItsSandbox(t *testing.T) {
	t.Parallel()
	needPrograms(t, strings.Fields(sandboxPrograms)...)
	s := serveWithDisks(t)
	s.importSandboxImage(t)
	here := site{Client: s.Client, backend: rpc.Backend{Kind: rpc.Container}}
	rootIsConfined(t, here)

	var firsts [2]int
	for i := range firsts {
		var count int
		_, err := fmt.Sscanf(here.box(t, rpc.SandboxSettings{}).sh("read -r _ ids </proc/self/uid_map; echo $ids"), "%d %d", &firsts[i], &count)
		check(t, err)
		equal(t, "how many ids a sandbox has", count, 65_536)
	}
	equal(t, fmt.Sprint("sandboxes from ", firsts, " share an id, or have a user's"), max(firsts[0]-firsts[1], firsts[1]-firsts[0]) < 65_536 || min(firsts[0], firsts[1]) < 1<<30, false)
	contains(t, "a caller's mount", s.call(t, alice, "sandbox", "create", "--backend", "container", "--mount", alice.dir(t)).stderr, "mounts nothing of yours")
}

func TestASandboxTakesItsImagesSettings(t *testing.T) {
	t.Parallel()
	s, r := serveWithRegistry(t, "")
	root := smallRoot(t, `mkdir -p etc home/dev tmp workspace/d; echo >workspace/d/given; echo 'dev:x:1500:1500::/home/dev:/bin/bash' >etc/passwd; printf 'dev:x:1500:\nstaff:x:50:dev\n' >etc/group
		echo in home >home/dev/f; echo in tmp >tmp/f; chown -R 1500 home/dev; chmod 1777 tmp`)
	image := r.push(t, "app", v1.Config{User: "dev", WorkingDir: "/srv/app", Env: []string{"MODE=image"}, Entrypoint: []string{"bash", "-c"}, Cmd: []string{"echo default"}}, root)
	b := site{Client: s.Client, backend: rpc.Backend{Image: image}}.box(t, rpc.SandboxSettings{Workspace: rpc.Workspace{Files: map[string]rpc.File{"d/given": {}}}})
	equal(t, "the defaults", b.sh("id -G; echo $PWD $MODE $USER; cat ~/f /tmp/f; stat -c %U /workspace/d/given"), "1500 50\n/srv/app image dev\nin home\nin tmp\ndev\n")
	equal(t, "the entrypoint", b.exec(rpc.SandboxExecParams{Entrypoint: true}).Stdout.Text, "default\n")
	equal(t, "with arguments", s.call(t, user{}, "sandbox", "exec", string(b.id), "--entrypoint", "-u", "7:staff", "id -u; id -G").stdout, "7\n50\n")
	equal(t, "a user who is not there", codeOf(b.exec(rpc.SandboxExecParams{Command: rpc.Command{Shell: "true", User: "nobody"}})), rpc.CodeUserNotFound)

	job := onImage(image, "id -u; echo $PWD; echo made >out")
	equal(t, "a one-shot job", s.run(t, job).Stdout.Text, "1000\n/workspace\n")
	job = onImage(image, "id -u; echo >/etc/new && echo made >out")
	job.Command.User = "root"
	result := s.run(t, job)
	equal(t, "one with a user", fmt.Sprint(result.Stdout.Text, result.Changes), "0\n[{out added}]")
	replay, err := s.Replay(t.Context(), result.JobID)
	check(t, err)
	equal(t, "its replay", *replay.Replay.Matches, true)
	job.Backend, job.JobID = rpc.Backend{}, ""
	_, err = s.Run(t.Context(), job)
	equal(t, "a user on the host", refusal(err), "request.invalid command.user")
}

func TestAProfileCanForbidRoot(t *testing.T) {
	t.Parallel()
	s := serveWithHelper(t, "[profiles.default]\nroot = false")
	needDisks(t)
	s.importImage(t, smallRoot(t, "chmod u+s usr/bin/id"))
	backend := rpc.Backend{Kind: rpc.Container}
	b := site{Client: s.Client, backend: backend}.box(t, rpc.SandboxSettings{})
	equal(t, "the default user, with a setuid program", b.sh("id -u"), "1000\n")
	equal(t, "a command as root", codeOf(b.exec(rpc.SandboxExecParams{Command: rpc.Command{Shell: "true", User: "root"}})), rpc.CodeUserDenied)
	_, err := b.ReadSandboxFile(t.Context(), rpc.SandboxReadParams{ID: b.id, User: "0", Path: "/etc/hosts"})
	equal(t, "a file call as root", rpc.CodeOf(err), rpc.CodeUserNotFound)
	_, err = s.CreateSandbox(t.Context(), rpc.SandboxParams{SandboxSettings: rpc.SandboxSettings{Backend: backend, User: "root"}})
	equal(t, "a sandbox for root", rpc.CodeOf(err), rpc.CodeUserDenied)
	_, err = s.BuildImage(t.Context(), rpc.ImageBuildParams{Name: "app", Dockerfile: &rpc.File{Content: []byte("FROM default")}}, rpc.Events{})
	contains(t, "a build", fmt.Sprint(err), "root = false")
	contains(t, "an export", s.call(t, alice, "image", "export", "default").stderr, "root = false")
}

func TestRootCannotKeepItsSandboxFromStarting(t *testing.T) {
	t.Parallel()
	needPrograms(t, strings.Fields(sandboxPrograms)...)
	s := serveWithDisks(t)
	s.importSandboxImage(t)
	here := site{Client: s.Client, backend: rpc.Backend{Kind: rpc.Container}}
	for what, c := range map[string]struct{ harm, mend string }{
		"no inode is left":    {"mkdir /many; for ((i = 0; ; i++)); do : >/many/$i || break; done", "rm -r /many"},
		"no block is left":    {"head -c 99M /dev/zero >/large; for i in {1..300}; do head -c 4K /dev/zero >/small$i; done", "rm /large"},
		"/workspace is gone":  {"rm -r /workspace", "[[ -d /workspace ]]"},
		"it is a file":        {"rm -r /workspace; echo >/workspace", "rm /workspace"},
		"its users are large": {"yes ::1 | head -c 9M | tee /etc/passwd >/etc/group", "rm /etc/passwd /etc/group"},
	} {
		b := here.box(t, rpc.SandboxSettings{Limits: rpc.Limits{DiskMB: new(int64(24))}})
		b.exec(shell("echo kept >/note; " + c.harm))
		for range 3 {
			b.stop()
			b.sh("true")
		}
		equal(t, what, b.sh(c.mend+" && echo new >/new && cat /note /new"), "kept\nnew\n")
	}

	w := newBench(t, s.Client, rpc.WorkspaceSettings{})
	b := here.box(t, rpc.SandboxSettings{Workspace: rpc.Workspace{ID: w.id}, Limits: rpc.Limits{DiskMB: new(int64(24))}})
	b.exec(shell(`echo old >grown; perl -e 'chown 7, 8, "grown"; link "grown", "linked"'; head -c 99M /dev/zero >/large`))
	b.stop()
	_, err := s.WriteFile(t.Context(), rpc.WriteParams{ID: w.id, Path: "grown", Data: noise(4 << 20)})
	check(t, err)
	b.sh("rm /large")
	equal(t, "a workspace that did not fit at the start", b.sh("wc -c <grown; stat -c %u grown"), "4194304\n7\n")

	b.sh(`echo root:x:0:0::/: >/etc/passwd; perl -e '$SIG{IO} = "IGNORE"; open F, "+<", "/etc/passwd"; fcntl(F, 1024, 1) or die; open G, ">/leased"; sleep 999' &>/dev/null &
		until [[ -e /leased ]]; do sleep 0.05; done`)
	contains(t, "a lease on its users, which is still held", b.read("/proc/locks"), "BREAKING")

	s.configure(t, "autonomy.allowed_commands = ['id']")
	check(t, s.Reload(t.Context()))
	_, err = b.WriteSandboxFile(t.Context(), rpc.SandboxWriteParams{ID: b.id, Path: "/usr/bin/id", Data: []byte{}})
	equal(t, "a write, once the operator lists programs", rpc.CodeOf(err), rpc.CodeUserDenied)
}

func TestAWorkspaceMayCoverTheImagesWorkdir(t *testing.T) {
	t.Parallel()
	s, r := serveWithRegistry(t, "")
	image := r.push(t, "app", v1.Config{WorkingDir: "/workspace/app"}, smallRoot(t, "mkdir -p workspace/app tmp"))
	job := onImage(image, "echo >/tmp/f && echo $PWD")
	job.Command.User = "7"
	equal(t, "a job", s.run(t, job).Stdout.Text, "/workspace\n")
	here := site{Client: s.Client, backend: rpc.Backend{Image: image}}
	equal(t, "a sandbox", here.box(t, rpc.SandboxSettings{}).sh("pwd"), "/workspace/app\n")
	equal(t, "one in a workspace", here.box(t, rpc.SandboxSettings{Workspace: rpc.Workspace{ID: newBench(t, s.Client, rpc.WorkspaceSettings{}).id}}).sh("pwd"), "/workspace\n")

	program, err := os.ReadFile("/usr/bin/id")
	check(t, err)
	b := here.box(t, rpc.SandboxSettings{User: rpc.JobUser, Policy: rpc.Policy{Executables: map[string]rpc.Executable{"id": {SHA256: digest(string(program))}}}})
	b.background("read")
	equal(t, "a pinned program beside another, without root", b.exec(rpc.SandboxExecParams{Command: rpc.Command{Argv: []string{"id", "-u"}}}).Stdout.Text, "1000\n")
}
