package etc

import (
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/jail/layout"
)

func write(t *testing.T, path, text string, mode fs.FileMode) {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(text), mode); err != nil {
		t.Fatal(err)
	}
}

// copied returns the texts of the files that a new look at the source gives a jail, without the jail's own.
func copied(t *testing.T, source, dir string) map[string]string {
	t.Helper()
	c := &Copy{Source: source, Dir: dir}
	texts := map[string]string{}
	err := c.Refresh()
	if err == nil {
		err = fs.WalkDir(os.DirFS(c.Files()), ".", func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Type().IsRegular() {
				text, _ := os.ReadFile(filepath.Join(c.Files(), path))
				texts[path] = string(text)
			}
			return err
		})
	}
	if err != nil {
		t.Fatal(err)
	}
	for _, step := range layout.Skeleton {
		if name := strings.TrimPrefix(step.Path, "/etc/"); texts[name] == step.Text {
			delete(texts, name)
		}
	}
	return texts
}

func TestOnlyPublicConfigurationIsCopied(t *testing.T) {
	const id = "3d1219c7c4c5404aaa1f6d2a48adfda4"
	source, dir := t.TempDir(), t.TempDir()
	for path, text := range map[string]string{
		"unheard-of/program.conf": "colour = blue\n",
		"example.conf":            "size = 1\npassword = hunter\nexport DB_PASSWORD=sunshine\n$dbpass='word';\npassword sunshine\n",
		"npmrc":                   "//npm.example/:_authToken=ghp_" + strings.Repeat("Zx81Qw", 6) + "\n",
		"machine-id":              id + "\n",
		"monitor/node.conf":       "node = " + id + "\n",
		"passwd":                  "somebody:x:1234:1234::/home/somebody:/bin/sh\n",
		"ssh/sshd_config":         "Port 22\n",
		"closed/open.conf":        "colour = red\n",
	} {
		write(t, filepath.Join(source, path), text, 0o644)
	}
	write(t, source+"/group-only.conf", "colour = green\n", 0o640)
	if err := os.Chmod(source+"/closed", 0o750); err != nil {
		t.Fatal(err)
	}
	want := map[string]string{"unheard-of/program.conf": "colour = blue\n", "example.conf": "size = 1\n"}
	if got := copied(t, source, dir); !maps.Equal(got, want) {
		t.Errorf("got %q", got)
	}

	write(t, source+"/example.conf", "size = 2\n", 0o644)
	if err := os.Chmod(source+"/unheard-of/program.conf", 0o600); err != nil {
		t.Fatal(err)
	}
	if got := copied(t, source, dir); !maps.Equal(got, map[string]string{"example.conf": "size = 2\n"}) {
		t.Errorf("after changes, got %q", got)
	}
}

func TestAWatchedSourceIsListedOnlyAfterAChange(t *testing.T) {
	source := t.TempDir()
	c := &Copy{Source: source, Dir: t.TempDir()}
	if err := c.Watch(); err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	const name = "/program/conf.d/a.conf"
	expect := func(after, want string) {
		t.Helper()
		c.checked = c.checked.Add(-freshFor)
		if err := c.Refresh(); err != nil {
			t.Fatal(err)
		}
		if got, _ := os.ReadFile(c.Files() + name); string(got) != want {
			t.Fatalf("after %s, got %q", after, got)
		}
	}
	expect("nothing", "")
	write(t, source+name, "size = 1\n", 0o644)
	expect("a new directory", "size = 1\n")
	write(t, source+name, "size = 2\n", 0o644)
	expect("an edit in it", "size = 2\n")
	elsewhere := filepath.Join(t.TempDir(), "a.conf")
	write(t, elsewhere, "size = 3\n", 0o644)
	for _, step := range []struct {
		name, want string
		do         func() error
	}{
		{"a chmod", "", func() error { return os.Chmod(source+name, 0o600) }},
		{"a rename into place", "size = 3\n", func() error { return os.Rename(elsewhere, source+name) }},
		{"a removal", "", func() error { return os.Remove(source + name) }},
	} {
		if err := step.do(); err != nil {
			t.Fatal(err)
		}
		expect(step.name, step.want)
	}

	looked := time.Now()
	expect("no change", "")
	if c.checked.After(looked) {
		t.Error("an unchanged source was listed again")
	}
}
