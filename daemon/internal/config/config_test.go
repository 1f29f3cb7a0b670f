package config

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/BurntSushi/toml"

	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/rpc"
)

func load(t *testing.T, text string) (*Config, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config.toml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil { //nolint:gosec // only the text comes from a file
		t.Fatal(err)
	}
	return Load(path)
}

func TestAFileIsLaidOverTheDefaults(t *testing.T) {
	want := Default()
	want.Autonomy, want.Jail.Toolchains = Autonomy{ReadOnly, []string{}, 20, ScreenAlways, []string{"git push"}, false, 9000}, []string{"/opt/go"}
	var text strings.Builder
	text.WriteString("[autonomy]\nlevel = 'ReadOnly'\nallowed_commands = []\nmax_actions_per_hour = 20\nblocked_commands = ['git push']\n")
	text.WriteString("screen = 'Always'\nworkspace_only = false\nmax_shell_bytes = 9000\n[jail]\ntoolchains = ['/opt//go/']\n[limits]\n")
	for i, limit := range request.Limits {
		*limit.Of(want.Ceilings()) = int64(5000 + i)
		text.WriteString(limit.Name + " = " + strconv.Itoa(5000+i) + "\n")
	}
	if got, err := load(t, text.String()); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
	if got, err := load(t, ""); err != nil || !reflect.DeepEqual(got, Default()) {
		t.Errorf("an empty file gives %+v, %v", got, err)
	}
}

func TestTheSettingsForE2BAreNormalised(t *testing.T) {
	got, err := load(t, `autonomy.level = "full"
		network.allowed_hosts = ["*", "10.0.0.0/8"]
		e2b = {default_image = "debian:12", backend = "Firecracker", domain = "Sandboxes.test:3000", allowed_hosts = ["*", "10.0.0.1"]}`)
	if err != nil {
		t.Fatal(err)
	}
	if want := (E2B{"debian:12", rpc.Firecracker, "sandboxes.test:3000", []string{"*", "10.0.0.1"}}); !reflect.DeepEqual(got.E2B, want) {
		t.Errorf("got %+v, want %+v", got.E2B, want)
	}
}

func TestThePackagedFileAndTheManualShowTheDefaults(t *testing.T) {
	packaged, errPackaged := os.ReadFile("../../../packaging/config.toml")
	manual, errManual := os.ReadFile("../../../docs/configuration.md")
	if err := errors.Join(errPackaged, errManual); err != nil {
		t.Fatal(err)
	}
	for _, text := range []string{
		regexp.MustCompile(`(?m)^#(\w)`).ReplaceAllString(string(packaged), "$1"),
		strings.TrimPrefix(strings.Split(string(manual), "```")[1], "toml"),
	} {
		got, err := load(t, text)
		if err != nil {
			t.Fatal(err)
		}
		got.Queue.MaxConcurrent = max(got.Queue.MaxConcurrent, 2*runtime.NumCPU())
		gotText, errGot := toml.Marshal(got)
		wantText, errWant := toml.Marshal(Default())
		emptyLists := regexp.MustCompile(`(?m)^.* = \[\]\n`) // of which a nil one is left out
		if errors.Join(errGot, errWant) != nil || emptyLists.ReplaceAllString(string(gotText), "") != string(wantText) {
			t.Errorf("got\n%s\nwant\n%s", gotText, wantText)
		}
		for field := range reflect.TypeFor[Autonomy]().Fields() {
			if key := field.Tag.Get("toml"); !strings.Contains(text, "\n"+key+" = ") {
				t.Errorf("autonomy.%s is not shown", key)
			}
		}
	}
}

func TestABadSettingNamesItsFileAndKey(t *testing.T) {
	for text, want := range map[string]string{
		"[limits]\n\nmemory = 1":                                    ":3: unknown key limits.memory; the nearest is limits.memory_mb",
		"limits.memory_mb = '1G'":                                   "limits.memory_mb",
		"limits.timeout_ms = 0":                                     "limits.timeout_ms: must be from 1",
		"limits.disk_mb = 9999999999999":                            "limits.disk_mb: must be from 1",
		"autonomy.level = 'high'":                                   "autonomy.level",
		"autonomy.allowed_commands = ['@all']":                      "autonomy.allowed_commands[0]",
		"autonomy.max_actions_per_hour = -1":                        "autonomy.max_actions_per_hour: must be from 0",
		"autonomy.max_shell_bytes = 131072":                         "autonomy.max_shell_bytes: must be from 0 to 131071",
		"autonomy.screen = 'never'":                                 `autonomy.screen: "never" is not one of auto, always`,
		"autonomy.blocked_commands = [' ']":                         "autonomy.blocked_commands[0]",
		"jail.isolation = 'none'":                                   "jail.isolation",
		"jail.toolchains = ['go']":                                  "jail.toolchains",
		"scheduler.max_concurrent = 0":                              "scheduler.max_concurrent",
		"agents.a.env = {}":                                         "agents.a.argv: is required",
		"[agents.a]\nargv = ['x']\nallowed_hosts = ['https://x']":   "agents.a: policy.allowed_hosts[0]",
		"[agents.a]\nargv = ['x']\nsecrets = [{env = 'K'}]":         "agents.a.secrets[0].file",
		"[agents.a]\nargv = ['x']\n[[agents.a.secrets]]\nfil = 'K'": "the nearest is agents.a.secrets.file",
		"queue.capacity = 0":                                        "queue.capacity",

		"e2b.backend = 'local_process'":                                               "e2b.backend",
		"e2b.default_image = 'a b'":                                                   "e2b.default_image",
		"e2b.domain = 'https://example.net'":                                          "e2b.domain",
		"e2b.domain = 'example.net:0'":                                                "e2b.domain",
		"e2b.allowed_hosts = ['https://x']":                                           "e2b.allowed_hosts[0]",
		"e2b.allowed_hosts = ['*']":                                                   `needs autonomy.level = "full"`,
		"e2b.allowed_hosts = ['10.0.0.1']":                                            "is not within network.allowed_hosts",
		"network.allowed_hosts = ['a.test']\ne2b.allowed_hosts = ['b.test']":          "is not within network.allowed_hosts",
		"network.allowed_hosts = ['10.0.0.0/8']\ne2b.allowed_hosts = ['10.0.0.0/16']": "is a range",
	} {
		_, err := load(t, text)
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "config.toml") || rpc.CodeOf(err) != "" {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}
