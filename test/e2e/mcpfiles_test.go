package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// eachFileAccess runs a test on the files of the sandbox, and on those of the workspace alone.
func eachFileAccess(t *testing.T, test func(*testing.T, *mcpSession)) {
	t.Helper()
	for _, flag := range []string{"--screen=false", "--screen"} {
		t.Run(flag, func(t *testing.T) {
			t.Parallel()
			test(t, startMCP(t, "--store-dir", user{}.dir(t), "--allow-command", "*", flag))
		})
	}
}

func TestAnEditThroughMCPKeepsAFileAsItWasSaved(t *testing.T) {
	t.Parallel()
	eachFileAccess(t, func(t *testing.T, m *mcpSession) { //nolint:thelper // It is the test.
		for _, c := range []struct{ before, shown, old, replacement, after string }{
			{`\xef\xbb\xbfone\r\ntwo\r\nend`, "\uFEFFone\r\ntwo\r\nend", "one\ntwo", "1\n\n2", `\xef\xbb\xbf1\r\n\r\n2\r\nend`},
			{`\xef\xbb\xbfone`, "\uFEFFone", "\uFEFFone", "1", `\xef\xbb\xbf1`},
			{`a\r\nb\nc\r\n`, "a\r\nb\nc\r\n", "a\nb\nc\n", "a\nb\nC\n", `a\r\nb\nC\r\n`},
			{`caf\xe9\nna\xefve\n`, "caf\uFFFDE9\nna\uFFFDEFve\n", "caf\uFFFDE9", "th\uFFFDE9", `th\xe9\nna\xefve\n`},
			{`\xff\xfea\0\r\0\n\0\x3d\xd8\0\xde`, "a\r\n😀", "a", "é\nb", `\xff\xfe\xe9\0\r\0\n\0b\0\r\0\n\0\x3d\xd8\0\xde`},
			{`\xfe\xff\0a\xd8\x3d\xde\0\0b`, "a😀b", "😀", "€", `\xfe\xff\0a\x20\xac\0b`},
			{`all`, "all", "all", "", ``},
		} {
			m.sh(fmt.Sprintf("printf '%s' >a; printf '%s' >want; chmod 750 a; ln -f a b", c.before, c.after))
			shown := ""
			for offset, more := int64(0), true; more; more = offset > 0 {
				part := m.call("workspace_read", toolArgs{"path": "a", "offset": offset, "length": 6})
				shown, offset = shown+part.Content, part.NextOffset
			}
			equal(t, c.before+", read in parts", shown, c.shown)
			m.call("workspace_edit", toolArgs{"path": "a", "old_text": c.old, "new_text": c.replacement})
			equal(t, c.before+", its mode and links", m.sh("cmp b want && stat -c '%a %h' a"), "750 2\n")
		}
		for script, want := range map[string]rpc.Code{
			"echo x >c; chmod a-w c": rpc.CodePathDenied, `printf 'x\0' >c`: rpc.CodeInvalid, `printf '\xff\xfex\0\0\xd8' >c`: rpc.CodeInvalid, "truncate -s 17M c": rpc.CodeTooLarge,
		} {
			m.sh("rm -f c; " + script)
			equal(t, "an edit after "+script, m.try("workspace_edit", toolArgs{"path": "c", "old_text": "x", "new_text": "y"}).Error.Code, want)
		}
		m.sh("seq 300000 >long")
		m.call("workspace_edit", toolArgs{"path": "long", "old_text": "\n299999\n", "new_text": "\nlate\n"})
		equal(t, "a file of several parts", m.sh("tail -n 2 long; wc -l <long"), "late\n300000\n300000\n")
	})
}

func TestAWriteThroughMCPChangesAModeOnlyIfAsked(t *testing.T) {
	t.Parallel()
	eachFileAccess(t, func(t *testing.T, m *mcpSession) { //nolint:thelper // It is the test.
		m.sh("touch kept private plain; chmod 750 kept plain; chmod 600 private")
		for path, executable := range map[string]any{"kept": nil, "private": true, "plain": false, "new": true} {
			m.call("workspace_write", toolArgs{"path": path, "content": "x", "executable": executable})
		}
		equal(t, "the modes", m.sh("stat -c %a kept private plain new"), "750\n700\n640\n755\n")
		equal(t, "the list", strings.Join(m.call("workspace_list", toolArgs{"path": "./"}).Entries, " "), "kept new plain private")
	})
}

func TestMCPFileToolsReachOutsideTheWorkspace(t *testing.T) {
	t.Parallel()
	m := startMCP(t, "--store-dir", user{}.dir(t))
	m.call("workspace_write", toolArgs{"path": "/tmp/d/f", "content": "pear\n"})
	m.call("workspace_edit", toolArgs{"path": "/tmp/d/f", "old_text": "pear", "new_text": "plum"})
	equal(t, "a command", m.call("workspace_exec", toolArgs{"command": "cat f", "cwd": "/tmp/d"}).Stdout, "plum\n")
	equal(t, "a list", fmt.Sprint(m.call("workspace_list", toolArgs{"path": "/tmp/d", "recursive": true}).Entries), "[/tmp/d/f]")
	equal(t, "a search", fmt.Sprint(m.call("workspace_grep", toolArgs{"path": "/tmp", "pattern": "plum"}).Matches), "[/tmp/d/f:1:plum]")
	m.sh(`printf '\x89PNG\r\n\x1a\n\0cut off' >/tmp/shot.png; printf 'ELF\0' >/tmp/program`)
	contains(t, "a damaged image", m.try("workspace_read", toolArgs{"path": "/tmp/shot.png"}).Error.Message, "cannot be shown")
	contains(t, "a program", m.try("workspace_read", toolArgs{"path": "/tmp/program"}).Error.Message, "is not text")
}
