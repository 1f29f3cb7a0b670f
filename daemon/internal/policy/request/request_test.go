package request

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/rpc"
)

func normal(text string, ceilings rpc.Limits) (*rpc.RunJobRequest, error) {
	r, err := Parse([]byte(text))
	if err != nil {
		return nil, err
	}
	return r, Normalize(r, &ceilings)
}

func with(members string) string { return `{"command":{"argv":["ls"]},` + members + `}` }

func TestABadRequestNamesItsField(t *testing.T) {
	for _, c := range [][2]string{
		{"command.argv", `{}`},
		{"command", `{"command":{"argv":["ls"],"shell":"ls"}}`},
		{"command.shell", `{"command":{"shell":"ls\u0000"}}`},
		{"command.argv[0]", `{"command":{"argv":[""]}}`},
		{"command.argv[1]", `{"command":{"argv":["ls","\u0000"]}}`},
		{"command.env", `{"command":{"argv":["ls"],"env":{"A=B":""}}}`},
		{"command.env.A", `{"command":{"argv":["ls"],"env":{"A":"\u0000"}}}`},
		{"command.cwd", `{"command":{"argv":["ls"],"cwd":"a/../.."}}`},
		{"command.cwd", `{"command":{"argv":["ls"],"cwd":"/a\u0000"}}`},
		{"command.cwd", `{"command":{"argv":["ls"],"cwd":"~/a/../.."}}`},
		{"command.login", `{"command":{"argv":["ls"],"login":true}}`},
		{"job_id", with(`"job_id":"a/b"`)},
		{"job_id", with(`"job_id":"` + strings.Repeat("a", 65) + `"`)},
		{"trace", with(`"trace":[]`)},
		{"trace", with(`"trace":{"a":"` + strings.Repeat("a", maxTraceBytes) + `"}`)},
		{"workspace.source", with(`"workspace":{"source":"git"}`)},
		{"workspace.path", with(`"workspace":{"source":"local_path"}`)},
		{"workspace.path", with(`"workspace":{"path":"relative"}`)},
		{"workspace.path", with(`"workspace":{"source":"inline","path":"/a"}`)},
		{"workspace.files", with(`"workspace":{"source":"none","files":{"a":""}}`)},
		{"workspace.files", with(`"workspace":{"files":{"../a":""}}`)},
		{"workspace.files", with(`"workspace":{"files":{"a":"","./a":""}}`)},
		{"workspace.files", with(`"workspace":{"files":{"a":"","a/b/c":""}}`)},
		{"workspace.include[1]", with(`"workspace":{"include":["a","["]}`)},
		{"workspace.exclude[0]", with(`"workspace":{"exclude":["` + strings.Repeat("{a,b}", 9) + `"]}`)},
		{"policy.artifact_globs[0]", with(`"policy":{"artifact_globs":["a/../b"]}`)},
		{"policy.allowed_commands[0]", with(`"policy":{"allowed_commands":["@all"]}`)},
		{"policy.allowed_env[0]", with(`"policy":{"allowed_env":[""]}`)},
		{"policy.require[0]", with(`"policy":{"require":["gpu"]}`)},
		{"policy.executables.ls.sha256", with(`"policy":{"executables":{"ls":{"sha256":"ab"}}}`)},
		{"limits.timeout_ms", with(`"limits":{"timeout_ms":0}`)},
		{"limits.max_stdout_bytes", with(`"limits":{"max_stdout_bytes":-1}`)},
		{"backend.kind", with(`"backend":{"kind":"docker"}`)},
		{"backend.profile", with(`"backend":{"profile":"../x"}`)},
	} {
		_, err := normal(c[1], DefaultCeilings())
		if e, ok := errors.AsType[*rpc.Error](err); !ok || e.Details["field"] != c[0] {
			t.Errorf("%.100s: got %v, want an error for %s", c[1], err, c[0])
		}
	}
}

func TestEachBoundAdmitsItsNumberAndNamesItPastThat(t *testing.T) {
	word := func(n int) string { return `"` + strings.Repeat("a", n) + `"` }
	list := func(n int, format string) string {
		elements := make([]string, n)
		for i := range elements {
			elements[i] = fmt.Sprintf(format, i)
		}
		return strings.Join(elements, ",")
	}
	for _, c := range []struct {
		bound   int
		request func(n int) string
	}{
		{2 << 20, func(n int) string {
			return `{"command":{"argv":[` + strings.Repeat(word(99_999)+",", 20) + word(1) + `],"env":{"A":` + word(n-2_000_005) + `}}}`
		}},
		{128<<10 - 1, func(n int) string { return `{"command":{"argv":["ls",` + word(n) + `]}}` }},
		{128<<10 - 1, func(n int) string { return `{"command":{"argv":["ls"],"env":{"A":` + word(n-2) + `}}}` }},
		{64 << 10, func(n int) string { return with(`"trace":{"a":` + word(n-8) + `}`) }},
		{64, func(n int) string {
			return with(`"trace":` + strings.Repeat(`{"a":`, n-1) + "1" + strings.Repeat("}", n-1))
		}},
		{250_000, func(n int) string { return `{"command":{"argv":[` + strings.Repeat(`"a",`, n-4) + `"a"]}}` }},
		{1000, func(n int) string { return with(`"policy":{"allowed_env":[` + list(n, `"A%d"`) + `]}`) }},
		{1000, func(n int) string { return with(`"policy":{"executables":{` + list(n, `"a%d":{}`) + `}}`) }},
		{1024, func(n int) string { return with(`"policy":{"artifact_globs":[` + word(n) + `]}`) }},
		{256, func(n int) string { return with(`"policy":{"artifact_globs":["{` + list(n, "%x") + `}"]}`) }},
		{64, func(n int) string { return with(`"secrets":[` + list(n, `{"env":"A%d","hosts":["a.test"]}`) + `]`) }},
		{32, func(n int) string { return with(`"secrets":[{"env":"A","hosts":[` + list(n, `"a%d.test"`) + `]}]`) }},
	} {
		if _, err := normal(c.request(c.bound), DefaultCeilings()); err != nil {
			t.Errorf("%.60s, at %d: %v", c.request(c.bound), c.bound, err)
		}
		_, err := normal(c.request(c.bound+1), DefaultCeilings())
		if rpc.CodeOf(err) != rpc.CodeTooLarge || !strings.Contains(err.Error(), fmt.Sprint("more than ", c.bound, " ")) {
			t.Errorf("%.60s, past %d: %v", c.request(c.bound), c.bound, err)
		}
	}
}

func TestEverySpellingOfARequestHasTheSameKnownHash(t *testing.T) {
	const canonical = `{"backend":{"kind":"local_process"},"command":{"argv":["ls"],"cwd":"."},` +
		`"limits":{"disk_mb":5120,"max_artifact_bytes":10485760,"max_artifact_count":128,"max_artifact_file_bytes":5242880,` +
		`"max_open_files":4096,"max_processes":1024,"max_run_record_bytes":2097152,"max_stderr_bytes":1048576,` +
		`"max_stdout_bytes":1048576,"memory_mb":1024,"timeout_ms":120000},` +
		`"policy":{"allowed_commands":["@dev"],"network":"disabled","write_policy":"workspace_only"},` +
		`"workspace":{"default_excludes":"all","snapshot_strategy":"copy","source":"local_path"}}`
	plain := with(`"workspace":{"path":"/a"}`)
	little, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(plain)
	big, _ := unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().String(plain)
	low := DefaultCeilings()
	low.MemoryMB = new(int64(64))
	for _, text := range []string{
		plain, little, big, "\uFEFF" + plain, strings.ReplaceAll(plain, ",", ",\r\n") + "\r\n",
		with(`"workspace":{"path":"/b","source":"Local_Path","include":[]},"backend":{"kind":"LOCAL-PROCESS"}`),
		with(`"workspace":{"path":"/a","files":{}},"job_id":"x","trace":{"a":null},"policy":null,"limits":{"timeout_ms":1.2e5}`),
	} {
		for _, ceilings := range []rpc.Limits{DefaultCeilings(), low} {
			r, err := normal(text, ceilings)
			if err != nil {
				t.Fatalf("%q: %v", text, err)
			}
			if got, err := Hash(*r); err != nil || got != fmt.Sprintf("%x", sha256.Sum256([]byte(canonical))) {
				t.Errorf("%q hashes as %s, %v", text, got, err)
			}
		}
	}
}

func TestDefaultsGiveWayToCeilingsButAskedValuesDoNot(t *testing.T) {
	ceilings := DefaultCeilings()
	ceilings.MemoryMB, ceilings.CPUTimeMS, ceilings.DiskMB = new(int64(64)), new(int64(7)), new(int64(1))
	l := Effective(rpc.Limits{DiskMB: new(int64(9))}, &ceilings)
	if *l.MemoryMB != 64 || *l.CPUTimeMS != 7 || *l.DiskMB != 9 || l.AddressSpaceMB != nil || *l.CPUCount != int64(min(2, runtime.NumCPU())) {
		text, _ := codec.Marshal(l)
		t.Errorf("got %s", text)
	}
}

func FuzzTheNormalFormSurvivesStorage(f *testing.F) {
	f.Add(`{"command":{"argv":["a"],"cwd":"./b/","env":{},"stdin":""}}`)
	f.Add(`{"command":{"argv":["a"],"stdin_base64":""}}`)
	f.Add(`{"command":`)
	f.Add(with(`"policy":{"screen":false}`))
	f.Add(with(`"policy":{"screen":false,"allowed_env":[],"allowed_commands":[]}`))
	f.Add(with(`"policy":{"allowed_commands":[],"allowed_hosts":["*"],"require":["CPU"],"executables":{"a":{"allow_args":[]}}}`))
	f.Add(with(`"workspace":{"include":["./","a//b/"],"files":{"./a":{"base64":"/w=="},"b":{"base64":"","executable":true}}}`))
	f.Fuzz(func(t *testing.T, text string) {
		r, err := normal(text, DefaultCeilings())
		if err != nil {
			if code := rpc.CodeOf(err); code != rpc.CodeInvalid && code != rpc.CodeTooLarge {
				t.Fatalf("%v has the code %q", err, code)
			}
			return
		}
		once, _ := codec.Marshal(r)
		r, err = normal(string(once), DefaultCeilings())
		if twice, _ := codec.Marshal(r); err != nil || string(once) != string(twice) {
			t.Fatalf("%s became %s, %v", once, twice, err)
		}
	})
}
