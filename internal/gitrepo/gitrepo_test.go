package gitrepo

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// A place is a directory in which real git is the oracle.
type place struct {
	testing.TB
	dir, home string
}

func newPlace(t testing.TB) place {
	t.Helper()
	if _, err := exec.LookPath("git"); err != nil {
		t.Skip("there is no git")
	}
	p := place{t, t.TempDir(), t.TempDir()}
	p.sh(`git config --global user.name Test; git config --global user.email test@example.invalid
		git config --global protocol.file.allow always; git config --global init.defaultBranch main`)
	return p
}

func (p place) in(dir string) place { return place{p.TB, filepath.Join(p.dir, dir), p.home} }

func (p place) sh(script string) string {
	p.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir, cmd.Env = p.dir, []string{"PATH=" + os.Getenv("PATH"), "HOME=" + p.home}
	out, err := cmd.CombinedOutput()
	if err != nil {
		p.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

func (p place) write(name, content string) {
	p.Helper()
	file := filepath.Join(p.dir, name)
	if err := errors.Join(os.MkdirAll(filepath.Dir(file), 0o755), os.WriteFile(file, []byte(content), 0o644)); err != nil {
		p.Fatal(err)
	}
}

func (p place) read(name string) (string, error) {
	content, err := os.ReadFile(filepath.Join(p.dir, name))
	return string(content), err
}

func (p place) open() *Tree {
	p.Helper()
	tree, err := Open(p.dir, User{Home: p.home})
	if err != nil {
		p.Fatal(err)
	}
	return tree
}

func (p place) confined() *Tree {
	p.Helper()
	dir, err := os.Open(p.dir)
	if err != nil {
		p.Fatal(err)
	}
	p.Cleanup(func() { dir.Close() })
	return Confined(int(dir.Fd()))
}

// agrees checks the Tree's answer for every file against git's.
func (p place) agrees(tree *Tree) {
	p.Helper()
	blobs := map[string]ObjectID{}
	for line := range strings.SplitSeq(p.sh("git ls-files -sz"), "\x00") {
		if fields, name, found := strings.Cut(line, "\t"); found {
			blobs[name] = ObjectID(strings.Fields(fields)[1])
		}
	}
	const find = `find . -name .git -prune -o -type f -printf '%P\0'`
	ignored := strings.Split(p.sh(find+" | git check-ignore -z --stdin || test $? = 1"), "\x00")
	for name := range strings.SplitSeq(strings.TrimSuffix(p.sh(find), "\x00"), "\x00") {
		got, err := tree.Status(name, false)
		want := Status{true, blobs[name] != "", blobs[name], got.EditsHidden, slices.Contains(ignored, name), got.Index, false}
		if got != want || err != nil {
			p.Fatalf("%q is %+v, %v; git says %+v\n%s", name, got, err, want, p.sh("git check-ignore -nv '"+name+"' || true"))
		}
	}
}

var formats = map[string]string{
	"version 2":      "git init -q",
	"version 4":      "git init -q; git config index.version 4",
	"SHA-256":        "git init -q --object-format=sha256",
	"split":          "git init -q; git config core.splitIndex true; git config splitIndex.maxPercentChange 100",
	"all at once":    "git init -q --object-format=sha256; git config index.version 4; git config core.splitIndex true; git config splitIndex.maxPercentChange 100",
	"with its cache": "git init -q; git config core.untrackedCache true; git config index.threads 4",
}

// fill commits some hundred files, then replaces, deletes and adds entries.
func (p place) fill() {
	p.Helper()
	for i := range 300 {
		p.write(fmt.Sprintf("d%d/%s%d", i%3, strings.Repeat("n", i%150), i), fmt.Sprint(i))
	}
	p.write("tést file", "")
	p.sh(`git add -A; git commit -qm one; for f in d1/*; do echo more >>$f; done; git rm -q --cached d2/*5
		echo new >new; git add d1 new; git commit -qm two; echo later >later; git add -N later; touch untracked; git status -s`)
}

func TestEveryFormatOfIndexReadsAsGitReadsIt(t *testing.T) {
	for name, create := range formats {
		t.Run(name, func(t *testing.T) {
			p := newPlace(t)
			p.sh(create)
			p.fill()
			p.agrees(p.open())
			p.agrees(p.confined())
			p.in("d1").agrees(p.in("d1").open())
			status, _ := p.open().Status("new", false)
			if !status.Blob.Matches([]byte("new\n")) || !status.Blob.Matches([]byte("new\r\n")) || status.Blob.Matches([]byte("new")) {
				t.Errorf("%s matches the wrong content", status.Blob)
			}
		})
	}
}

func TestGitSeesNoDeletionOfASkippedFile(t *testing.T) {
	for name, create := range formats {
		t.Run(name, func(t *testing.T) {
			p := newPlace(t)
			p.sh(create)
			p.fill()
			const look = "git ls-files -s; git status -s"
			before := p.sh(look)
			content, _ := p.read(".git/index")
			index, err := ParseIndex(content, p.in(".git").read)
			if err != nil || !index.SkipWorktree(func(path string) bool { return path == "new" || strings.HasPrefix(path, "d0/") }) {
				t.Fatalf("nothing was skipped: %v", err)
			}
			p.write(".git/index", string(index.Encode()))
			if after := p.sh("rm -r new d0; git fsck --no-dangling;" + look); after != before {
				t.Errorf("git saw\n%s\nand now sees\n%s", before, after)
			}
			if deleted := p.sh("git add -A; git stash -q; git stash pop -q; git commit -qam three; git show --diff-filter=D --name-only --format="); deleted != "" {
				t.Errorf("git deleted %s", deleted)
			}
		})
	}
}

func TestIgnoreRulesMatchAsGitsDo(t *testing.T) {
	names := []string{"a", "b", "ab", "a.o", "B.O", "c1", "{a,b}", "#a", "!a", "a ", "[a]", "é"}
	globs := append([]string{"*", "*", "**", "**", "***", "?", "a*", "*.o", "*b", "**b", "[ab]", "[!a]*", "[a-c][[:digit:]]", `\#a`, `\!a`, `a\ `, `\[a]`, "[a", `a\`}, names...)
	for seed := range uint64(25) {
		random := rand.New(rand.NewPCG(seed, 0))
		pick := func(from ...string) string { return from[random.IntN(len(from))] }
		rules := func() (text string) {
			for range 1 + random.IntN(5) {
				text += pick("", "", "!") + pick("", "", "/") + pick("", "", pick(globs...)+"/") + pick("", "", pick(globs...)+"/") +
					pick(globs...) + pick("", "", "/") + pick("\n", "\r\n", "  \n")
			}
			return pick("", byteOrderMark) + strings.ReplaceAll(text, "?", "c?") // git's ? is a byte, and ours a character
		}
		p := newPlace(t)
		p.sh("git init -q; git config core.ignoreCase " + pick("false", "false", "true"))
		dirs := []string{"", "a/", "b/", "a/b/", "a/b/ab/", "b/a.o/"}
		for _, dir := range dirs {
			for _, name := range names {
				if !slices.Contains(dirs, dir+name+"/") {
					p.write(dir+name, "")
				}
			}
		}
		for _, file := range []string{".gitignore", "a/.gitignore", "a/b/.gitignore", ".git/info/exclude"} {
			p.write(file, rules())
		}
		place{t, p.home, p.home}.write(".config/git/ignore", rules())
		p.sh("git add -f a/b/c1")
		p.agrees(p.open())
		p.in("a").agrees(p.in("a").open())
	}
}

func TestTheUsersIgnoreFileIsFoundThroughIncludes(t *testing.T) {
	p := newPlace(t)
	p.sh(`git init -q; touch a.key b; echo '*.key' >"$HOME/my ignores"; git config --global include.path more
		printf '[include]\n path = more2\n' >~/more; printf '[Core] excludesFile = "~/my "ignores # why\n' >~/more2`)
	p.agrees(p.open())
	if status, _ := p.open().Status("a.key", false); !status.Ignored {
		t.Error("the rule was not found")
	}
}

func TestAConditionalIncludeCountsAsInGit(t *testing.T) {
	p := newPlace(t)
	p.sh(`git init -q -b topic/a; touch a.key; echo '*.key' >~/ignores; printf '[core]\nexcludesFile = ~/ignores\n' >~/more`)
	for condition, want := range map[string]bool{
		"gitdir:" + p.dir + "/": true, "gitdir:" + filepath.Base(p.dir) + "/.git": true, "gitdir/i:" + strings.ToUpper(p.dir) + "/": true,
		"gitdir:/elsewhere/": false, "onbranch:topic/": true, "onbranch:main": false,
	} {
		p.sh(`printf '[includeIf "%s"]\npath = more\n' '` + condition + `' >~/.gitconfig`)
		p.agrees(p.open())
		if status, _ := p.open().Status("a.key", false); status.Ignored != want {
			t.Errorf("under %s, ignored is %t", condition, status.Ignored)
		}
	}
}

func TestTheInnermostRepositoryAnswers(t *testing.T) {
	p := newPlace(t)
	p.sh(`git init -q lib; (cd lib; echo '*.tmp' >.gitignore; touch code; git add -A; git commit -qm one)
		git init -q top; cd top; printf '*.log\nthird/\n' >.gitignore; mkdir dir; touch dir/f; git submodule -q add ../lib sub; git add -A; git commit -qm one
		git clone -q ../lib third/nested; git worktree add -q ../linked; echo mine >>.git/info/exclude; touch ../linked/mine`)
	for _, tree := range []*Tree{p.in("top").open(), p.in("top").confined()} {
		for name, want := range map[string]Status{
			"sub/code":          {Tracked: true, Index: ".git/modules/sub/index"},
			"sub/a.tmp":         {Ignored: true, Index: ".git/modules/sub/index"},
			"sub/a.log":         {Index: ".git/modules/sub/index"},
			"third/nested/code": {Tracked: true, Index: "third/nested/.git/index"},
			"third/nested/new":  {Ignored: true, Index: "third/nested/.git/index"},
			"sub/":              {Tracked: true, Index: ".git/index"},
			"dir/":              {Tracked: true, Index: ".git/index"},
			"di/":               {Index: ".git/index"},
			"third/":            {Ignored: true, Index: ".git/index"},
		} {
			got, err := tree.Status(strings.CutSuffix(name, "/"))
			want.Versioned, want.Blob = true, got.Blob
			if got != want || err != nil {
				t.Errorf("%s is %+v, %v", name, got, err)
			}
		}
	}
	p.in("linked").agrees(p.in("linked").open())
	for _, dir := range []string{"linked", "top/dir"} {
		if status, err := p.in(dir).confined().Status("f", false); status != (Status{}) || err != nil {
			t.Errorf("a confined tree has looked outside %s: %+v, %v", dir, status, err)
		}
	}
}

func TestSparseIndexesAndConflicts(t *testing.T) {
	p := newPlace(t)
	p.sh("git init -q")
	p.fill()
	p.sh("git add -A; git commit -qm three; git sparse-checkout set --sparse-index d1; git ls-files --sparse | grep -qx d0/")
	p.agrees(p.open())
	p.sh("git checkout -qb side; echo a >new; git commit -qam a; git checkout -q main; echo b >new; git commit -qam b; ! git merge side")
	if status, err := p.open().Status("new", false); !status.Tracked || status.Blob != "" || err != nil {
		t.Errorf("a conflict is %+v, %v", status, err)
	}
}

func TestAStrangersRepositoryAboveHasNoSay(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can give a directory away")
	}
	p := newPlace(t)
	p.sh("git init -q; mkdir mine; touch mine/key; git add -A; chown -R 12345 .git")
	if status, err := p.in("mine").open().Status("key", false); status != (Status{}) || err != nil {
		t.Errorf("the key is %+v, %v", status, err)
	}
}

func TestHostileFilesNeitherHangNorLeadOutside(t *testing.T) {
	for script, want := range map[string]error{
		"rm .git/index; mkfifo .git/index .gitignore .git/commondir": nil,
		"rm -r .git; mkfifo .git":                                    nil,
		"ln -sf ../../other/.git/index .git/index":                   nil,
		"rm -r .git; ln -s $PWD/../other/.git .git":                  nil,
		"rm -r .git; echo gitdir: ../other/.git >.git":               nil,
		"git config core.excludesFile $PWD/../other/.gitignore":      nil,
		"printf '[include]\npath=config\npath=config' >.git/config":  nil,
		"truncate -s 1G .git/index":                                  errTooLarge,
		"truncate -s 1G .gitignore":                                  errTooLarge,
		"truncate -s 50 .git/index":                                  errDamaged,
	} {
		p := newPlace(t)
		p.sh("git init -q other; cd other; touch f; git add f; echo f >.gitignore; git init -q ../own; cd ../own; touch g; git add g;" + script)
		if status, err := p.in("own").confined().Status("f", false); status.Tracked || status.Ignored || !errors.Is(err, want) {
			t.Errorf("after %s, f is %+v, %v", script, status, err)
		}
	}
	if _, err := Confined(unix.Stdin).Status("../f", false); err == nil {
		t.Error("a path that leads outside was answered")
	}
}

func TestSettingsReadAsGitReadsThem(t *testing.T) {
	const config = byteOrderMark + "; a comment\n[A \"x]\\\"\"] Key = one two  # three\r\n\tflag\n[b]\n k = \" q;\\t\" \\\n  more\\\\\n empty =\n"
	p := newPlace(t)
	p.write("config", config)
	var got strings.Builder
	for s := range Settings(config) {
		fmt.Fprintf(&got, "%s.%s=%s\n", s.Section, s.Key, s.Value)
	}
	want := strings.NewReplacer(`.x]"`, "", "flag", "flag=true").Replace(p.sh("git config -f config -l"))
	if got.String() != want {
		t.Errorf("got %q, and git %q", got.String(), want)
	}
}

func FuzzIndex(f *testing.F) {
	for _, create := range formats {
		p := newPlace(f)
		p.sh(create + "; mkdir d; touch a d/b d/c; git add -A; git commit -qm one; echo >a; git add a; cat .git/sharedindex.* >shared || true")
		index, _ := p.read(".git/index")
		shared, _ := p.read("shared")
		f.Add(index, shared)
	}
	f.Fuzz(func(t *testing.T, content, shared string) {
		index, err := ParseIndex(content, func(string) (string, error) { return shared, nil })
		if err != nil {
			return
		}
		index.find("d", true)
		index.SkipWorktree(func(path string) bool { return len(path)%2 == 0 })
		if again, err := parseIndex(string(index.Encode()), index.hashSize); err != nil || len(again.entries) != len(index.entries) {
			t.Errorf("what was written does not read back: %v", err)
		}
	})
}

func FuzzText(f *testing.F) {
	f.Add("[core \"a\"]\n\tk = \"v\" \\\n w ; c\n", "a/b")
	f.Add("!/a/**/[[:digit:]]{b}\\ \n", "a/b/1{b} ")
	f.Fuzz(func(t *testing.T, text, name string) {
		lastMatch(parseRules(text), name, true, true)
		end := 0
		for s := range Settings(text) {
			if s.Start < end || s.End <= s.Start || s.End > len(text) {
				t.Fatalf("%+v follows offset %d", s, end)
			}
			end = s.End
		}
	})
}

func TestASettingIsReadBackByGit(t *testing.T) {
	p := newPlace(t)
	p.sh(`git init -q; git remote add origin https://work.example/team/r; printf '[user]\nemail = work\n' >~/work
		git config --global 'includeIf.hasconfig:remote.*.url:https://work.example/**.path' work
		git config --global 'filter.a "b\\c.clean' "$(printf ' x "y" \\ # ;\n\tz')"`)
	own, err := p.open().Preferences()
	if err != nil {
		t.Fatal(err)
	}
	var flat strings.Builder
	for _, s := range own.Settings {
		flat.WriteString(s.String())
	}
	p.write("flat", flat.String())
	const ask = ` --get-regexp '^(user|filter\.a)'`
	if got, want := p.sh("git config -f flat"+ask), p.sh("git config"+ask); got != want || !strings.Contains(got, "user.email work") {
		t.Errorf("got %q, want %q", got, want)
	}
}
