package changes

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/agent-runner/agent-runner/daemon/internal/guest"
	"github.com/agent-runner/agent-runner/daemon/internal/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/guestproto"
	"github.com/agent-runner/agent-runner/internal/wire"
	"github.com/agent-runner/agent-runner/rpc"
)

type file struct {
	kind    rpc.FileKind
	content string
}

type files map[string]file

func (f files) write(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	for name, file := range f {
		path := filepath.Join(dir, name)
		check(os.MkdirAll(filepath.Dir(path), 0o755))
		if file.kind == rpc.KindSymlink {
			check(os.Symlink(file.content, path))
		} else {
			check(os.WriteFile(path, []byte(file.content), map[rpc.FileKind]os.FileMode{rpc.KindFile: 0o644, rpc.KindExecutable: 0o755}[file.kind]))
		}
	}
	return dir
}

func take(t *testing.T, dir string) *snapshot.Snapshot {
	t.Helper()
	folder := must(fstree.OpenRoot(dir))
	defer folder.Close()
	s := must(snapshot.Take(t.Context(), snapshot.Options{Source: folder, Filter: fstree.Filter{Verbatim: true}, MaxBytes: 1 << 30, RunDir: t.TempDir(), SelfContained: true}))
	t.Cleanup(func() { s.Close() })
	return s
}

// keep runs Keep against a guest that answers with the contents, in order. A nil one is unreadable.
func keep(t *testing.T, scan *guest.Scan, before *snapshot.Snapshot, contents ...io.Reader) (*rpc.ChangeSet, string) {
	t.Helper()
	var answers bytes.Buffer
	conn, dir := wire.NewConn(&answers), t.TempDir()
	check(conn.SendMessage(guestproto.TypeHello, &guestproto.Hello{Version: guestproto.Version}))
	for _, content := range contents {
		if content == nil {
			check(conn.SendBroken(os.ErrPermission))
		} else {
			check(errors.Join(conn.SendContent(content)))
		}
	}
	check(conn.Flush())
	check(Keep(must(guest.Open(struct {
		io.Reader
		io.Writer
	}{&answers, io.Discard})), scan, before, dir))
	return must(Load(dir, &rpc.RunJobResult{})), dir
}

func checkPatch(t *testing.T, from, to files) {
	t.Helper()
	work := from.write(t)
	before, after := take(t, work), take(t, to.write(t))
	var scan guest.Scan
	var contents []io.Reader
	all := maps.Clone(from)
	maps.Copy(all, to)
	for _, path := range slices.Sorted(maps.Keys(all)) {
		if now, exists := to[path]; !exists {
			scan.Found = append(scan.Found, guest.Found{Entry: *before.Find(path), Finding: guestproto.Deleted})
		} else if now != from[path] {
			if scan.Found = append(scan.Found, guest.Found{Entry: *after.Find(path), Finding: guestproto.Changed}); now.kind != rpc.KindSymlink {
				contents = append(contents, strings.NewReader(now.content))
			}
		}
	}
	set, dir := keep(t, &scan, before, contents...)
	patch := must(Patch(set, dir, before))
	git := exec.CommandContext(t.Context(), "git", "apply", "--whitespace=nowarn")
	git.Dir, git.Stdin = work, strings.NewReader(patch)
	git.Env = []string{"GIT_CONFIG_NOSYSTEM=1", "GIT_CEILING_DIRECTORIES=" + filepath.Dir(work)}
	if out, err := git.CombinedOutput(); err != nil || !utf8.ValidString(patch) || take(t, work).Hash() != after.Hash() {
		t.Fatalf("git apply: %v: %s\nfrom %q\nto %q\n%s", err, out, from, to, patch)
	}
}

func randomFile(r *rand.Rand) file {
	if r.IntN(6) == 0 {
		// None points at itself: git cannot replace such a link with a folder.
		return file{rpc.KindSymlink, []string{"t", "../t u", "t\xff", "a\nb"}[r.IntN(4)]}
	}
	lines := []string{"a\n", "b\n", "c\n", "\n", "a\r\n", "\r", "end", "-- a/x\n", "\\ No newline\n", "é \n", "\x00", "\xff"}
	lines = lines[:[]int{3, 10, 10, 12}[r.IntN(4)]]
	var content strings.Builder
	for range r.IntN(4) * r.IntN(20) {
		content.WriteString(lines[r.IntN(len(lines))])
	}
	return file{[]rpc.FileKind{rpc.KindFile, rpc.KindExecutable}[r.IntN(2)], content.String()}
}

func TestGitApplyTurnsAnyTreeIntoTheOther(t *testing.T) {
	if _, err := exec.LookPath("git"); err != nil {
		t.Skip("git, which judges the patches, is not installed")
	}
	names := []string{"a", "b", "x y", "end ", " b", "q\"\\", "new\nline", "t\tab", "é", "\xff", "-r"}
	for seed := range uint64(40) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r, from, to := rand.New(rand.NewPCG(seed, 0)), files{}, files{}
			for _, name := range names {
				paths := []string{name, name, name, name + "/" + names[r.IntN(len(names))], name + "/d/e", ""}
				old, path, next := randomFile(r), paths[r.IntN(6)], randomFile(r)
				if old.kind != rpc.KindSymlink && next.kind != rpc.KindSymlink && r.IntN(2) == 0 { // a small edit, or none
					at := r.IntN(len(old.content) + 1)
					next.content = old.content[:at] + strings.Repeat("new\n", r.IntN(2)) + old.content[at:]
				}
				from[path], to[paths[r.IntN(6)]] = old, next
			}
			delete(from, "")
			delete(to, "")
			checkPatch(t, from, to)
		})
	}
}

func changed(path string, size int64, also guestproto.Finding) guest.Found {
	return guest.Found{Entry: fstree.Entry{Path: path, Kind: fstree.File, Size: size}, Finding: guestproto.Changed | also}
}

func TestWhatIsNotKeptIsAccountedFor(t *testing.T) {
	before := take(t, files{".env.test": {rpc.KindFile, "old"}}.write(t))
	set, dir := keep(t, &guest.Scan{Found: []guest.Found{
		changed(".env", 1, 0), changed(".env.test", 1, 0), changed(".git/config", 1, 0), changed("cache", 1, guestproto.Derived),
		changed("huge", MaxBytes+1, 0), changed("unreadable", 1, 0),
	}}, before, strings.NewReader("x"), nil)
	if len(set.Files) != 1 || set.Files[0].Path != ".env.test" || set.LeftOut != 3 || !strings.Contains(set.Incomplete, "huge") {
		t.Fatalf("got %+v", set)
	}
	check(os.WriteFile(filepath.Join(dir, set.Files[0].After.SHA256), []byte("y"), 0o600))
	if patch, err := Patch(set, dir, before); err == nil {
		t.Errorf("a damaged file gave %s", patch)
	}
	if set := must(Load(t.TempDir(), &rpc.RunJobResult{ChangesTruncated: true})); set.Incomplete == "" {
		t.Error("changes that were never collected pass for none")
	}
}

func TestCachesDoNotCrowdEditsOutOfTheList(t *testing.T) {
	var scan guest.Scan
	for i := range MaxListed {
		scan.Found = append(scan.Found, changed(fmt.Sprintf("cache/%04d", i), 0, guestproto.Derived))
	}
	scan.Found = append(scan.Found, changed("edit", 0, 0))
	if list, truncated := List(&scan, &snapshot.Snapshot{}); !truncated || len(list) != MaxListed || list[MaxListed-1] != (rpc.Change{Path: "edit", Kind: rpc.Added}) {
		t.Errorf("got %d changes that end in %v, truncated %v", len(list), list[len(list)-1], truncated)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
