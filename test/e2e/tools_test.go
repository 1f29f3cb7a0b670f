package e2e

import (
	"bufio"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

func TestACopyHasItsDirectorysOwnPath(t *testing.T) {
	eachDesk(t, func(d *desk) {
		d.sh("mkdir sub; echo x >f; ln -s project ~/link")
		d.equal("one copy at two paths", d.inside("pwd; echo y >g; cat /workspace/g; ls .. | wc -l"), d.project+"\ny\n1\n")
		d.equal("--cwd", d.inside("pwd", "--cwd", "sub"), d.project+"/sub\n")
		d.equal("the user's name for it", d.inside("cat "+d.home+"/link/f", "-C", d.home+"/link"), "x\n")
		d.equal("a screened command", d.inside("true", "--screen")+succeed(d, d.cli("exec", "--screen", "-c", "cat "+d.project+"/f; cd sub; cat ../f")), "x\nx\n")
		d.equal("a path beside it", fmt.Sprint(finish(d, d.cli("exec", "--screen", "-c", "cat ../other")).status), "126")
		d.equal("a plain request", d.user.run(d.T, in(d.project, "pwd; cat "+d.project+"/f"), d.target...).Stdout.Text, "/workspace\nx\n")
		d.inside("pwd; cat f", "--job-id", "first")
		d.sh("rm f")
		replayed := decode[rpc.RunJobResult](d.T, succeed(d, d.cli("replay", "--run", "first")))
		d.equal("a replay", fmt.Sprint(replayed.Stdout.Text, *replayed.Replay.Matches), d.project+"\nx\ntrue")
		agent := d.mcp()
		agent.call("workspace_write", toolArgs{"path": d.project + "/sub/n", "content": "n\n"})
		d.equal("MCP", agent.sh("pwd; cat /workspace/sub/n"), d.project+"\nn\n")
	})
}

// aToken is put together here, so that no scanner takes this file for a leak.
var aToken = "ghp_" + strings.Repeat("Zx81Qw", 6)

func TestTheCallersToolsComeAndNothingElseOfTheirHome(t *testing.T) {
	eachDesk(t, func(d *desk) {
		d.sh(`cd; program() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\n%s\n' "$2" >"$1"; chmod +x "$1"; }
			program kit/bin/kit 'cat "$(dirname "$0")/../lib/text"'; mkdir kit/lib kit/etc; echo kit >kit/lib/text
			program opt/linked-1.2/linked 'cat "$(dirname "$(readlink -f "$0")")/text"'; echo linked >opt/linked-1.2/text
			program .local/bin/wrapper 'exec "$HOME/opt/wrapped/bin/real"'; program opt/wrapped/bin/real 'echo wrapped'; mkdir opt/wrapped/lib
			ln -s ~/opt/linked-1.2/linked .local/bin/
			program Downloads/lone 'echo lone'; for i in 1 2 3; do echo private >Downloads/letter$i; done
			program papers/paper.sh true; ln -s ~/papers/paper.sh .local/bin/paper; echo private >papers/letter
			git init -q kit; echo private >kit/.git/history; echo "token = ` + aToken + `" >kit/lib/.env
			mkdir -p .local/share .ssh .cargo/registry go/pkg/mod .m2/repository .npm/_cacache
			echo cached | tee .cargo/registry/c go/pkg/mod/c .m2/repository/c >.npm/_cacache/c
			echo private | tee diary .local/share/notes .ssh/id_ed25519 >opt/notes
			echo "token = \"` + aToken + `\"" | tee .cargo/credentials.toml kit/.env kit/etc/pip.conf .local/bin/auth.json >opt/linked-1.2/settings.toml
			printf 'registry=https://u:` + aToken + `@npm.example/\n//npm.example/:_authToken=` + aToken + `\n' >.npmrc
			echo '<settings><servers><server><password>` + aToken + `</password></server></servers></settings>' >.m2/settings.xml
			printf '[registries.own]\nindex = "sparse+https://crates.example/"\ntoken = "` + aToken + `"\n' >.cargo/config.toml`)
		d.onPath(d.home+"/kit/bin", d.home+"/.local/bin", d.home+"/Downloads")
		d.env = append(d.env, "GOPROXY=https://u:"+aToken+"@go.example")
		const use = "kit; linked; lone; cat ~/.cargo/registry/c $GOMODCACHE/c ~/.m2/repository/c ~/.npm/_cacache/c"
		want := "kit\nlinked\nlone\n" + strings.Repeat("cached\n", 4)
		d.equal("exec", d.inside(use), want)
		d.equal("a wrapper", d.inside("wrapper"), "wrapped\n")
		d.equal("MCP", d.mcp().sh(use), want)
		d.equal("what is private", d.inside("grep -rls -e private -e "+aToken+" "+d.home+" ~ || true; env | grep -c "+aToken+" || true"), "0\n")
		d.equal("the names of mirrors", d.inside("cat "+d.home+"/.npmrc; grep -c crates.example $CARGO_HOME/config.toml"), "registry=https://npm.example/\n1\n")

		d.equal("writes", d.inside("echo job | tee $GOMODCACHE/c $GOMODCACHE/new "+d.home+"/kit/lib/text >/dev/null; kit"), "job\n")
		d.equal("the host after them", d.sh("kit; cat ~/go/pkg/mod/*")+d.inside("kit"), "kit\ncached\nkit\n")
		d.equal("--no-tools", d.inside("command -v kit || ls -A "+d.home, "--no-tools"), "project\n")
	})
}

func TestAProjectCannotNameWhatToBringIn(t *testing.T) {
	d := newDesk(t, alice)
	d.sh(`mkdir -p ~/papers/{bin,lib} .venv/bin tools; echo private | tee ~/papers/bin/python3 >~/papers/lib/text; chmod +x ~/papers/bin/python3
		echo "home = $HOME/papers/bin" >.venv/pyvenv.cfg; ln -s ~/papers/bin/python3 .venv/bin/python; ln -s ~/papers/bin/python3 tools/tool`)
	d.onPath(d.project+"/.venv/bin", d.project+"/tools")
	d.equal("the home", d.inside("ls -A "+d.home), "project\n")
}

func TestABuildCacheLastsInItsDirectoryAlone(t *testing.T) {
	eachDesk(t, func(d *desk) {
		needDisks(d.T)
		const count = "echo x >>~/.cache/count; wc -l <~/.cache/count"
		d.sh("mkdir ~/other")
		d.equal("twice here", d.inside(count)+d.inside(count), "1\n2\n")
		d.equal("elsewhere", d.inside(count, "-C", "../other"), "1\n")
		d.env = append(d.env, "TOKEN="+aToken)
		d.equal("with a secret", d.inside("mkdir -p ~/.cache; "+count, "--secret", "TOKEN"), "1\n")
		d.equal("with --no-tools", d.inside("mkdir -p ~/.cache; "+count, "--no-tools"), "1\n")
	})
}

func TestAJailHasTheHostsPublicConfiguration(t *testing.T) {
	eachDesk(t, func(d *desk) {
		d.equal("what says who the host is", d.inside("ls -d /etc/{machine-id,shadow,ssh,apt,fstab,sudoers} 2>/dev/null || true; getent passwd | grep -c daemon || true"), "0\n")
		d.equal("what programs need", d.inside("cat /etc/services /etc/os-release | cksum"), d.sh("cat /etc/services /etc/os-release | cksum"))
		d.env = append(d.env, "TZ=XYZ-3")
		d.equal("the time zone", d.inside("date -d @0 +%H%Z"), "03XYZ\n")
		needPrograms(d.T, "php")
		d.equal("PHP's extensions", d.inside("php -m"), d.sh("php -m"))
	})
}

func TestAnEmbeddedUserAllowsAPortOfTheirLoopbackAndTrustsTheirOwnAuthority(t *testing.T) {
	needPrograms(t, "curl")
	d := newDesk(t, alice)
	hello := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "hello") })
	server, other := httptest.NewTLSServer(hello), httptest.NewServer(hello)
	defer server.Close()
	defer other.Close()
	certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	check(t, os.WriteFile(d.home+"/ca.pem", append(certificate, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: []byte("key")})...), 0o644))
	allow := []string{"--allow-host", server.Listener.Addr().String()}
	equal(t, "curl's status without the authority", d.try("curl -s "+server.URL, allow...).status, 60)
	d.env = append(d.env, "SSL_CERT_FILE="+d.home+"/ca.pem")
	d.equal("with it", d.inside("curl -s "+server.URL+"; grep -c PRIVATE $SSL_CERT_FILE || true", allow...), "hello\n0\n")
	equal(t, "curl's status at another port", d.try("curl -s "+other.URL, allow...).status, 7)
	d.contains("all ports", d.try("true", "--allow-host", "localhost").stderr, "localhost:5432")
	request := script("true")
	request.Policy.AllowedHosts = allow[1:]
	equal(t, "a request from a file", codeOf(alice.run(t, request, d.target...)), rpc.CodeNetworkDenied)
	equal(t, "a daemon's status", d.throughHelper(t).try("true", allow...).status, 126)
}

func TestExecPublishesAPortUntilItsJobEnds(t *testing.T) {
	needPrograms(t, "python3", "curl")
	eachDesk(t, func(d *desk) {
		d.sh("echo hello >f")
		cmd := d.cli("exec", "-p", "8000", "-c", "python3 -m http.server 8000 >/dev/null 2>&1 & read -r || true")
		input, err := cmd.StdinPipe()
		check(d, err)
		notes, err := cmd.StderrPipe()
		check(d, err)
		check(d, cmd.Start())
		line, _ := bufio.NewReader(notes).ReadString('\n')
		_, address, _ := strings.Cut(strings.TrimSpace(line), "port 8000 is at ")
		fetch := func(u user) string { return finish(d, u.command(d.T, "curl", "-s", "http://"+address+"/f")).stdout }
		eventually(d, "the server answers", func() bool { return address == "" || fetch(d.user) == "hello\n" })
		d.equal("the owner and a stranger", fetch(d.user)+fetch(bob), "hello\n")
		input.Close()
		_, _ = io.Copy(io.Discard, notes)
		check(d, cmd.Wait())
		d.equal("afterwards", fetch(d.user), "")
	})
}

func TestRuntimesSeeTheLimits(t *testing.T) {
	eachDesk(t, func(d *desk) {
		const cpus = `nproc; python3 -c 'import os; print(os.cpu_count())'; cat /sys/devices/system/cpu/online | grep -c '^[0-9]*$'`
		needPrograms(d.T, "python3", "java")
		d.equal("one CPU", d.inside(cpus, "--cpu-count", "1"), "1\n1\n1\n")
		d.equal("more than the host has", d.inside("nproc", "--cpu-count", fmt.Sprint(runtime.NumCPU()+1)), fmt.Sprintln(runtime.NumCPU()))
		heap := d.inside(`java -XX:+PrintFlagsFinal -version 2>/dev/null | awk '$2 == "MaxHeapSize" { print int($4 / 2^20 / 32 + 0.5) * 32 }'`, "--memory-mb", "1024")
		d.equal("Java's heap, in MiB", heap, "256\n")
	})
}

func TestJobsThatRunTogetherGetDifferentCPUs(t *testing.T) {
	if runtime.NumCPU() < 2 {
		t.Skip("needs two CPUs")
	}
	s := serve(t, "")
	var lists []string
	for range 2 {
		r := script("grep Cpus_allowed_list /proc/self/status; exec sleep 600")
		r.Limits.CPUCount = new(int64(1))
		id := s.submit(t, r)
		eventually(t, "the job has printed", func() bool { return s.get(t, id).Stdout.Text != "" })
		lists = append(lists, s.get(t, id).Stdout.Text)
	}
	equal(t, fmt.Sprintf("%q differ", lists), lists[0] != lists[1], true)
}

func TestALiveSandboxSeesToolsThatChangeOnTheHost(t *testing.T) {
	eachDesk(t, func(d *desk) {
		d.sh(`mkdir -p ~/kit/{bin,lib}; echo old | tee ~/kit/lib/gone >~/kit/lib/text`)
		d.onPath(d.home + "/kit/bin")
		agent, look := d.mcp(), "cd "+d.home+"/kit/lib; cat text gone new own 2>/dev/null || true"
		d.equal("at first", agent.sh("echo own >"+d.home+"/kit/lib/own; "+look), "old\nold\nown\n")
		d.sh("cd ~/kit/lib; echo added >new; echo replaced >next; mv next text; rm gone")
		d.equal("after an upgrade", agent.sh(look), "replaced\nadded\nown\n")
	})
}

func TestDataAndTokensAmongToolsStayOutAndAFailureSaysWhatIsMissing(t *testing.T) {
	d := newDesk(t, alice)
	d.sh(`cd; git init -q work; mkdir -p work/{bin,lib,data} env/{bin,conda-meta} go/pkg/mod/cache/vcs/{own,public} modules sibling
		echo 'cat "$(dirname "$0")/../lib/text"' >work/bin/report; echo code | tee work/lib/text >modules/m.py; echo private >work/data/customers
		printf '#!/bin/sh\nTOKEN=` + aToken + `\n' >work/bin/deploy; chmod +x work/bin/*
		echo '{"env_vars": {"API_TOKEN": "` + aToken + `"}}' >env/conda-meta/state
		echo 'url = https://u:` + aToken + `@git.example/r' >go/pkg/mod/cache/vcs/own/config; echo 'url = https://git.example/r' >go/pkg/mod/cache/vcs/public/config
		record=project/.venv/lib/python3/site-packages/s.dist-info; mkdir -p $record; touch project/.venv/pyvenv.cfg
		echo '{"url": "file://'$HOME'/sibling", "dir_info": {"editable": true}}' >$record/direct_url.json`)
	d.onPath(d.home+"/work/bin", d.home+"/env/bin")
	d.env = append(d.env, "PYTHONPATH="+d.home+"/modules")
	d.equal("what comes", d.inside("report; cat $PYTHONPATH/m.py $GOMODCACHE/cache/vcs/*/config; grep -rls -e private -e "+aToken+" "+d.home+" || true"),
		"code\ncode\nurl = https://git.example/r\n")
	for who, notes := range map[string]string{"the user": d.try("false").stderr, "the model": d.mcp().try("workspace_exec", toolArgs{"command": "false"}).notes()} {
		d.contains("a program, to "+who, notes, `work/bin/deploy" holds a credential`)
		d.contains("an editable install, to "+who, notes, `sibling", which the sandbox lacks`)
	}
	d.equal("after a success, and with the mount", grep(d.try("true").stderr+d.try("false", "--mount", "../sibling").stderr, "agent-runner: a virtual"), "")
}
