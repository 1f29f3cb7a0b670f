package e2e

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

func TestTheExamplesOfIntegrationsPrintWhatTheySay(t *testing.T) {
	t.Parallel()
	needPrograms(t, "socat", "python3")
	page, err := os.ReadFile("../../docs/integrations.md")
	check(t, err)
	s, examples := serve(t, ""), regexp.MustCompile("(?s)```(sh|python|go)\n(.*?)```\n\n```text\n(.*?)```").FindAllStringSubmatch(string(page), -1)
	equal(t, "the blocks that are examples", 4*len(examples), strings.Count(string(page), "```"))
	code, prints := map[string]string{}, map[string]string{}
	for _, e := range examples { // one in the same language goes on from the last
		code[e[1]], prints[e[1]] = code[e[1]]+e[2], prints[e[1]]+e[3]
	}
	for language, argv := range map[string][]string{"sh": {"sh"}, "python": {"python3"}, "go": {"go", "run", "-trimpath"}} {
		file := t.TempDir() + "/example." + language
		check(t, os.WriteFile(file, []byte(code[language]), 0o600))
		cmd := exec.CommandContext(t.Context(), argv[0], append(argv[1:], file)...)
		cmd.Env = append(os.Environ(), "AGENT_RUNNER_SOCKET="+s.socket, "CGO_ENABLED=0")
		equal(t, language, succeed(t, cmd), prints[language])
	}
}
