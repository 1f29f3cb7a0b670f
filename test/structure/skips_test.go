package structure

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestASkipThatIsNotListedFailsCI(t *testing.T) {
	list := filepath.Join(t.TempDir(), "skips")
	if err := os.WriteFile(list, []byte("# TestC is a comment\nTestA/b  a reason\nTestWithoutAReason\n"), 0o644); err != nil {
		t.Fatal(err)
	}
	for line, unlisted := range map[string]string{
		"--- PASS: TestB (0.00s)":              "",
		"    --- SKIP: TestA/b (0.00s)":        "",
		"--- SKIP: TestA (0.00s)":              "TestA",
		"SKIPPED [1] a.py:3: why":              "SKIPPED [1] a.py:3: why",
		"    --- SKIP: TestA/bc (0.00s)":       "TestA/bc",
		"--- SKIP: TestC (0.00s)":              "TestC",
		"--- SKIP: TestWithoutAReason (0.00s)": "TestWithoutAReason",
		"|     --- SKIP: TestA/b (0.00s)":      "test-host:TestA/b",
	} {
		cmd := exec.CommandContext(t.Context(), "../../.ci/check-skips", list)
		cmd.Stdin = strings.NewReader(line + "\nok\n")
		out, err := cmd.Output()
		_, named, _ := strings.Cut(string(out), "for them:")
		if (err != nil) != (unlisted != "") || strings.TrimSpace(named) != unlisted {
			t.Errorf("for %q, the error is %v and the output %q", line, err, out)
		}
	}
}
