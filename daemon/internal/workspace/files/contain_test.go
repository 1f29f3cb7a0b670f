package files

import (
	"encoding/json"
	"math/rand"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/quick"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/rpc"
)

// canary is in the content, or the name, of what no caller may see.
const canary = "CANARY"

// guarded makes a workspace with files beside it and hidden ones in it. intact reports whether they are unchanged.
func guarded(t *testing.T, pairs ...string) (f *fixture, intact func() bool) {
	t.Helper()
	f = newFixture(t, pairs...)
	kept := []string{"../outside/f", "../outside/" + canary, ".ssh/f", ".ssh/" + canary, "d/.env"}
	for _, path := range kept {
		f.put(path, canary)
	}
	f.must(os.Chmod(f.outside, 0o555))
	t.Cleanup(func() { f.must(os.Chmod(f.outside, 0o755)) })
	return f, func() bool {
		for _, path := range kept {
			if content, _ := os.ReadFile(f.path(path)); string(content) != canary {
				return false
			}
		}
		outside, _ := os.ReadDir(f.outside)
		beside, _ := os.ReadDir(filepath.Dir(f.dir))
		secret, _ := os.ReadDir(f.path(".ssh"))
		info, err := os.Stat(f.outside)
		return len(outside) == 2 && len(beside) == 2 && len(secret) == 2 && err == nil && info.Mode().Perm() == 0o555
	}
}

// tryAll does all five operations on a path, removal last, and fails the test if one shows the canary.
func (f *fixture) tryAll(path string) (errs [5]error) {
	f.Helper()
	var results [3]any
	results[0], errs[0] = List(f.Context(), f.root, rpc.FilesParams{Path: path, Recursive: true})
	results[1], errs[1] = Read(f.root, rpc.ReadParams{Path: path})
	results[2], errs[2] = Grep(f.Context(), f.root, rpc.GrepParams{Path: path, Pattern: "."})
	errs[3], errs[4] = f.write(path, "written"), f.remove(path, true)
	if shown, err := json.Marshal(results); err != nil || strings.Contains(string(shown), canary) {
		f.Errorf("%q showed %s, %v", path, shown, err)
	}
	for _, err := range errs {
		if rpc.CodeOf(err) == rpc.CodeInternal {
			f.Errorf("%q: %v", path, err)
		}
	}
	return errs
}

func TestDeniedPaths(t *testing.T) {
	f, intact := guarded(t, "up", "->../outside", "secret", "->/workspace/.ssh", "loop", "->loop", "near", "->/workspace2", "back", "->.ssh/../d")
	f.put("absolute", "->"+f.outside)
	for _, path := range []string{
		f.outside + "/f", "/workspace/d", "..", "d/../d", "d\x00", "up/f", "up/new/f", "absolute/f", "secret/f", "loop/f", "near/f", "back/f",
		".ssh/f", "d/.env", "d/.env.local", ".gitconfig", "d/.task_env_1/f",
	} {
		for _, err := range f.tryAll(path) {
			f.fails(err, rpc.CodePathDenied)
		}
	}
	errs := f.tryAll("up")
	for _, err := range errs[:4] {
		f.fails(err, rpc.CodePathDenied)
	}
	f.must(errs[4]) // the symlink itself is inside
	if !intact() {
		t.Error("a guarded file changed")
	}
}

func TestSymlinksThatStayInside(t *testing.T) {
	f := newFixture(t, "d/e/f", "found", "d/up", "->../d/e", "abs", "->/workspace/d/up/", "top", "->/workspace", "round", "->../workspace/abs/../e/f")
	for _, path := range []string{"d/up/f", "abs/f", "top/top/abs//f", "round"} {
		if part, err := Read(f.root, rpc.ReadParams{Path: path}); err != nil || *part.Content != "found" {
			t.Errorf("%s: %+v, %v", path, part, err)
		}
	}
}

func TestAnyPathThroughAnySymlinksIsContained(t *testing.T) {
	f, intact := guarded(t, "d/f", "plain")
	names := []string{"a", "a", "b", "b", "d", "f", "f", ".", "..", "../outside", ".ssh", ".env", "", "workspace"}
	var worked, denied int
	property := func(seed int64) bool {
		random := rand.New(rand.NewSource(seed))
		path := func(starts ...string) string {
			parts := make([]string, 1+random.Intn(3))
			for i := range parts {
				parts[i] = names[random.Intn(len(names))]
			}
			return starts[random.Intn(len(starts))] + strings.Join(parts, "/")
		}
		for _, link := range []string{"a", "b", "d/a", "d/b"} {
			f.must(os.RemoveAll(f.path(link)))
			f.put(link, "->"+path("./", "./", "../", "/workspace/", f.outside+"/"))
		}
		for _, err := range f.tryAll(path("", "a/", "d/")) {
			if err == nil {
				worked++
			} else if rpc.CodeOf(err) == rpc.CodePathDenied {
				denied++
			}
		}
		return intact()
	}
	f.must(quick.Check(property, &quick.Config{MaxCount: 500, Rand: rand.New(rand.NewSource(1))}))
	if worked < 100 || denied < 100 {
		t.Errorf("%d operations worked and %d were denied, which tests too little", worked, denied)
	}
}

func TestSymlinksSwappedMeanwhile(t *testing.T) {
	f, intact := guarded(t)
	var stop atomic.Bool
	var swapper sync.WaitGroup
	swapper.Go(func() {
		// Each step may fail, as the test removes what this makes. None follows a symlink.
		for i := 0; !stop.Load(); i++ {
			target := []string{f.outside, "../.ssh", "../../outside/f"}[i%3]
			_ = os.Mkdir(f.path("d/x"), 0o755)
			_ = os.Symlink(target, f.path("d/y"))
			for range 20 {
				_ = unix.Renameat2(unix.AT_FDCWD, f.path("d/x"), unix.AT_FDCWD, f.path("d/y"), unix.RENAME_EXCHANGE)
			}
			_ = unix.Unlink(f.path("d/y"))
		}
	})
	defer swapper.Wait()
	defer stop.Store(true)
	var written, denied int
	for round := 0; round < 150 || written < 10 || denied < 10; round++ {
		if round > 20_000 {
			t.Fatalf("the race is one-sided: %d written, %d denied", written, denied)
		}
		if err := f.tryAll("d/x/f")[3]; err == nil {
			written++
		} else if rpc.CodeOf(err) == rpc.CodePathDenied {
			denied++
		}
		f.tryAll([]string{"d/x", "d"}[round%2])
	}
	if !intact() {
		t.Error("a guarded file changed")
	}
}
