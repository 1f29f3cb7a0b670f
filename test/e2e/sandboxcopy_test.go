package e2e

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// describeTree prints all that a copy keeps of the working directory.
const describeTree = `find . -printf '%p %y %m %n %T@ %l\n' | LC_ALL=C sort; find . -type f | LC_ALL=C sort | xargs -d '\n' sha256sum`

func TestSandboxCopy(t *testing.T) {
	t.Parallel()
	for name, runner := range map[string]func(*testing.T) string{
		"through a daemon": func(t *testing.T) string { t.Helper(); return "--socket " + serve(t, "").socket },
		"embedded":         func(t *testing.T) string { t.Helper(); return "--store-dir " + user{}.dir(t) + "/store" },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir, prelude := user{}.dir(t), fmt.Sprintf(`box() { %s/agent-runner %s sandbox "$@" 2>>errors; }; `, binDir, runner(t))
			sh := func(script string) string { t.Helper(); return user{}.sh(t, dir, prelude+script) }
			want := sh(`box create dev >/dev/null; mkdir -p tree/fixed tree/empty; cd tree; head -c 3M /dev/urandom >big; echo a >fixed/f; ln big same; ln -s /etc/passwd link
				echo b >"$(printf 'caf\351')"; mkfifo pipe; chmod 751 big; touch -d 2001-02-03T04:05:06.789 fixed/f fixed; chmod 555 fixed; ` + describeTree)
			equal(t, "in and out", sh("box cp tree dev:; box cp tree dev:; box cp dev:tree back; cd back; "+describeTree), want)
			equal(t, "by other names", sh(`box cp tree/. dev:named; box cp tree/fixed/f 'dev:~/g'; mkdir into; box cp dev:named/fixed/. into; box cp 'dev:~/g' into
				ln -s into/g via; box cp -L via dev:named/link2; box cp dev:named/link2 into/f; ls into; cat into/*`), "f\ng\na\na\n")
			equal(t, "as archives", sh("tar -c -C tree fixed | box cp - dev:unpacked; box cp dev:unpacked - | tar -t"), "unpacked/\nunpacked/fixed/\nunpacked/fixed/f\n")
			for arguments, want := range map[string]string{
				"tree dev:tree/big": "onto the file", "dev:tree/big none/": "no directory", "tree dev:no/such": "no such file", "dev:none .": "no such file",
				"dev:tree/big via": "is a symlink", "tree back": "one side must be", "- dev:x </dev/null": "bad archive",
			} {
				contains(t, "cp "+arguments, sh("rm errors; box cp "+arguments+" || cat errors"), want)
			}
		})
	}
}

func TestASandboxsFilesOverHTTP(t *testing.T) {
	t.Parallel()
	s := serve(t, "", "--addr", "127.0.0.1:0")
	b := s.box(t, rpc.SandboxSettings{})
	files := s.url(t) + "/sandboxes/" + string(b.id) + "/files"
	open := func(route string) *http.Response {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, files+route, nil)
		check(t, err)
		r, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
		check(t, err)
		return r
	}
	watching := open("/watch?recursive")
	defer watching.Body.Close()
	for _, c := range []struct {
		route, body string
		status      int
		want        string
	}{
		{"/write", `{"path":"d/f","content":"one"}`, 200, `"mode":"0644"`}, {"/mkdir", `{"path":"e"}`, 200, `"directory"`},
		{"/move", `{"path":"d/f","to":"e/f"}`, 200, `"path":"e/f"`}, {"/content?path=e/f&offset=1", "", 200, `"content":"ne"`},
		{"?recursive", "", 200, `"path":"e/f"`}, {"/stat?path=e/f", "", 200, `"links":1`}, {"/grep?pattern=on", "", 200, `"text":"one"`},
		{"/remove", `{"path":"e"}`, 409, `"errno":"ENOTEMPTY"`}, {"/remove", `{"path":"d"}`, 200, `{}`}, {"/download?path=none", "", 404, `"errno":"ENOENT"`},
		{"/watch?path=none", "", 404, `"errno":"ENOENT"`}, {"/write", `{"path":"/usr/f","content":""}`, 403, `"errno"`}, {"/upload?path=f", "{}", 415, "Content-Type"},
	} {
		r := fetch(t, files+c.route, c.body)
		equal(t, c.route+" "+r.body, r.status, c.status)
		contains(t, c.route, r.body, c.want)
	}
	var events []string
	for lines := bufio.NewScanner(watching.Body); len(events) < 2 && lines.Scan(); {
		if data, ok := strings.CutPrefix(lines.Text(), "data: "); ok {
			events = append(events, data)
		}
	}
	equal(t, "the events", strings.Join(events, " "), `{"kind":"watching","path":".","directory":true} {"kind":"created","path":"d","directory":true}`)

	data := string(noise(3 << 20))
	contains(t, "an upload", send(t, http.MethodPost, files+"/upload?path=big", data, "Content-Type", "application/octet-stream").body, fmt.Sprint(len(data)))
	archive := fetch(t, files+"/download?path=big&tar", "")
	equal(t, "an archive", send(t, http.MethodPost, files+"/upload?path=e&tar", archive.body, "Content-Type", archive.header.Get("Content-Type")).status, 200)
	equal(t, "an archive without tar", send(t, http.MethodPost, files+"/upload?path=big", "tar", "Content-Type", "application/x-tar").status, 415)
	old, err := new(net.Dialer).DialContext(t.Context(), "tcp", strings.TrimPrefix(s.url(t), "http://"))
	check(t, err)
	defer old.Close()
	fmt.Fprintf(old, "GET %s/download?path=big HTTP/1.0\r\n\r\n", files)
	status, _ := bufio.NewReader(old).ReadString('\n')
	contains(t, "a download over HTTP/1.0", status, " 505 ")
	equal(t, "a download", fetch(t, files+"/download?path=e/big", "").body == data, true)

	b.sh("truncate -s 100G $TMPDIR/vast")
	vast := open("/download?path=/tmp/vast")
	defer vast.Body.Close()
	b.stop()
	_, err = io.Copy(io.Discard, vast.Body)
	equal(t, "a download that is cut off", fmt.Sprint(vast.StatusCode, err), "200 unexpected EOF")
}

func TestAnUploadsBytesAreNeverTakenForCalls(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	b := s.lasting(t, rpc.SandboxParams{ID: "dev"})
	conn, err := new(net.Dialer).DialContext(t.Context(), "unix", s.socket)
	check(t, err)
	defer conn.Close()
	replies := bufio.NewReader(conn)
	say := func(text, want string) {
		t.Helper()
		_, err := io.WriteString(conn, text)
		check(t, err)
		line, _ := replies.ReadString('\n') // The text shows an error.
		contains(t, text, line, want)
	}
	const upload, data = `{"jsonrpc":"2.0","id":1,"method":"sandbox.upload","params":{"id":"dev","path":"f"}}`, `{"jsonrpc":"2.0","method":"sandbox.data","params":{"bytes":%d}}` + "\n"
	say("["+upload+"]\n", "cannot be in a batch")
	say(strings.Replace(upload, `"f"`, `"/usr/f"`, 1)+"\n", "policy.path_denied")
	say(upload+"\n", "sandbox.ready")
	say(fmt.Sprintf(data+"hello"+data, 5, 0), `"result":{"bytes":5,"file":{"path":"f",`)
	say(upload+"\n", "sandbox.ready")
	say("no header\n"+`{"jsonrpc":"2.0","id":2,"method":"sandbox.delete","params":{"id":"dev"}}`+"\n", `"field":"bytes"`)
	rest, _ := io.ReadAll(replies) // A reset ends it too.
	equal(t, "further replies, and the file", string(rest)+b.read("f"), "hello")
}

func TestFileChangesObeyTheOperator(t *testing.T) {
	t.Parallel()
	s := serve(t, "[autonomy]\nmax_actions_per_hour = 3")
	b := s.lasting(t, rpc.SandboxParams{})
	for range 4 {
		contains(t, "a write that is refused costs nothing", b.write("/usr/f", ""), "policy.path_denied")
	}
	var answers []string
	for range 4 {
		answers = append(answers, b.write("f", "x"))
	}
	equal(t, "the first write and the last", answers[0]+", "+answers[3], "file 0644 1, policy.rate_limited")
	check(t, os.WriteFile(filepath.Join(filepath.Dir(s.socket), "config.toml"), []byte("[autonomy]\nlevel = \"readonly\"\n[queue]\ndrain_seconds = 0"), 0o644))
	check(t, s.Reload(t.Context()))
	_, err := b.Upload(t.Context(), rpc.SandboxUploadParams{ID: b.id, Path: "f"}, bytes.NewReader(nil))
	equal(t, "at the level readonly", string(rpc.CodeOf(err))+" "+b.read("f"), "policy.read_only x")
	_, err = b.UpdateSandbox(t.Context(), rpc.SandboxUpdateParams{ID: b.id, LifetimeMS: new(int64(1))})
	equal(t, "a deletion by way of the lifetime", rpc.CodeOf(err), rpc.CodeReadOnly)
}

func TestAWatchReportsAnOverflowAndGoesOn(t *testing.T) {
	t.Parallel()
	b := serve(t, "").box(t, rpc.SandboxSettings{})
	w := b.watch(".", true)
	// It makes twice as many events as the queue holds, since the watcher may read once more before it stops.
	b.sh(`kill -STOP -1; exec 3>a 4>b; for ((i = $(</proc/sys/fs/inotify/max_queued_events); i >= 0; i--)); do echo >&3; echo >&4; done; mkdir missed; kill -CONT -1`)
	w.until("overflow .")
	b.sh("mkdir missed/seen")
	equal(t, "the events between", w.until("created missed/seen"), "")
}

// A runner with no guest agent beside it uses its own program: as a file if the sandbox's user cannot alter that, and else as a copy in memory.
func TestARunnersOwnProgramServesFiles(t *testing.T) {
	t.Parallel()
	needRoot(t)
	needLandlock(t)
	needUserNamespaces(t, alice)
	for _, mode := range []os.FileMode{0o755, 0o775} {
		alone := user{}.dir(t)
		user{}.sh(t, alone, fmt.Sprintf("install -m %o %s/agent-runner .", mode, binDir))
		for _, config := range []string{"", `jail = {isolation = "reduced"}`} {
			s := newService(t, alice, config)
			s.bin = alone
			b := s.startDaemon(t).box(t, rpc.SandboxSettings{})
			info, err := b.StatSandboxFile(t.Context(), rpc.SandboxStatParams{ID: b.id, Path: "/proc/self/exe"})
			check(t, err)
			equal(t, fmt.Sprint(config, " whether ", info.RealPath, " is a copy"), strings.HasPrefix(info.RealPath, "/memfd:"), mode == 0o775)
			equal(t, config+" a file", b.write("f", "plum")+" "+b.read("f"), "file 0644 4 plum")
		}
	}
}
