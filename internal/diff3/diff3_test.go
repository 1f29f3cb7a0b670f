package diff3

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// edited replaces, inserts and deletes a few lines. Each new line is unique, so that any diff finds the same edits.
func edited(r *rand.Rand, lines []string, who, newline string) []string {
	lines = slices.Clone(lines)
	for i := range 1 + r.IntN(3) {
		at := r.IntN(len(lines))
		added := []string{fmt.Sprint(who, i, newline)}
		lines = slices.Replace(lines, at, at+r.IntN(2), added[:r.IntN(2)]...)
	}
	return lines
}

func TestMergeAgreesWithGit(t *testing.T) {
	if _, err := exec.LookPath("git"); err != nil {
		t.Skip("git, which judges the merges, is not installed")
	}
	dir, clean := t.TempDir(), 0
	const seeds = 150
	for seed := range uint64(seeds) {
		r, newline := rand.New(rand.NewPCG(seed, 0)), []string{"\n", "\r\n"}[seed%2]
		var lines []string
		for i := range 15 {
			lines = append(lines, fmt.Sprint("line", i, newline))
		}
		shared := lines
		if seed%5 == 0 { // both sides have made some of the same edits
			shared = edited(r, lines, "both", newline)
		}
		texts := map[string]string{}
		for i, version := range [][]string{lines, edited(r, shared, "ours", newline), edited(r, shared, "theirs", newline)} {
			name, text := []string{"base", "ours", "theirs"}[i], strings.Join(version, "")
			if seed%3 == 0 {
				text = "\uFEFF" + strings.TrimSuffix(text, newline)
			}
			texts[name] = text
			if err := os.WriteFile(dir+"/"+name, []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		git := exec.CommandContext(t.Context(), "git", "merge-file", "-p", "ours", "base", "theirs")
		git.Dir, git.Env = dir, []string{"GIT_CONFIG_NOSYSTEM=1"}
		want, err := git.Output()
		_, gitConflicts := errors.AsType[*exec.ExitError](err)
		got, conflicts := Merge(texts["base"], texts["ours"], texts["theirs"], "ours", "theirs")
		if len(conflicts) > 0 != gitConflicts || len(conflicts) == 0 && got != string(want) {
			t.Errorf("seed %d: got %q, but git %q", seed, got, want)
		}
		if len(conflicts) == 0 {
			clean++
		}
		for word := range strings.FieldsSeq(strings.ReplaceAll(texts["ours"]+"\n"+texts["theirs"], "\uFEFF", "")) {
			if !strings.HasPrefix(word, "line") && !strings.HasPrefix(word, "both") && !strings.Contains(got, word) {
				t.Errorf("seed %d: %q is lost from %q", seed, word, got)
			}
		}
	}
	if clean < seeds/5 || clean > seeds*4/5 {
		t.Errorf("%d of %d merges were clean, so one outcome is hardly tested", clean, seeds)
	}
}

func TestHunksTurnAnyTextIntoAnyOther(t *testing.T) {
	for seed := range uint64(500) {
		r := rand.New(rand.NewPCG(seed, 0))
		text := func() (lines []string) {
			for range r.IntN(1 + int(seed)) {
				lines = append(lines, fmt.Sprintln(r.IntN(2+int(seed%40))))
			}
			return lines
		}
		a, b := text(), text()
		if got := patched(a, 0, len(a), hunks(a, b)); !slices.Equal(got, b) {
			t.Fatalf("seed %d: from %q to %q, got %q", seed, a, b, got)
		}
	}
}

func TestHundredsOfEditsAreMerged(t *testing.T) {
	var base, ours, theirs, want strings.Builder
	for i := range 500 {
		const block = "%[2]s%[1]d\n}\n\n%[3]s%[1]d\n}\nend%[1]d\n"
		fmt.Fprintf(&base, block, i, "a", "b")
		fmt.Fprintf(&ours, block, i, "ours", "b")
		fmt.Fprintf(&theirs, block, i, "a", "theirs")
		fmt.Fprintf(&want, block, i, "ours", "theirs")
	}
	if got, conflicts := Merge(base.String(), ours.String(), theirs.String(), "", ""); got != want.String() {
		t.Errorf("%d conflicts", len(conflicts))
	}
}

func TestAReversalIsToldFromFurtherWork(t *testing.T) {
	const committed = "start\nlimit = 1\nobsolete()\nmiddle\nend\n"
	const users = "start\nlimit = 250\nmiddle\ncheck(input)\nend\n"
	for after, want := range map[string]bool{
		committed:                                                 true,
		committed + "fix\n":                                       true,
		users + "fix\n":                                           false,
		"fix\n" + users[6:]:                                       false,
		strings.Replace(users, "250", "1", 1):                     true,
		strings.Replace(users, "250", "251", 1):                   false,
		strings.Replace(users, "check(input)\n", "", 1):           true,
		strings.Replace(users, "(input)", "(input, strict)", 1):   false,
		strings.Replace(users, "middle", "obsolete()\nmiddle", 1): true,
		strings.ReplaceAll(users, "\n", "\r\n"):                   false,
	} {
		if got := Reverses(Versions{Committed: committed, Current: users, Copied: users, Before: users, After: after}); got != want {
			t.Errorf("%q: got %v", after, got)
		}
	}
	if Reverses(Versions{Committed: committed, Current: users, Copied: committed, Before: users, After: committed}) {
		t.Error("the other party cannot take back its own edits")
	}
}
