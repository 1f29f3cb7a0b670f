package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

func TestTheKernelSaysWhichCommandsCanStart(t *testing.T) {
	b := site{Client: serve(t, "").Client}.box(t, rpc.SandboxSettings{})
	run := func(argv ...string) *rpc.RunJobResult {
		return b.exec(rpc.SandboxExecParams{Command: rpc.Command{Argv: argv}})
	}
	words := slices.Repeat([]string{strings.Repeat("x", 64<<10)}, 24)
	equal(t, "1.5 MiB of arguments", run(append([]string{"bash", "-c", "echo $#", "bash"}, words...)...).Stdout.Text, "24\n")
	b.sh("echo text >plain; echo text >odd; chmod +x odd")
	for program, want := range map[string]string{"./plain": "run.spawn_failed exec EACCES", "./odd": "run.spawn_failed exec "} {
		r := run(program)
		equal(t, program, fmt.Sprint(codeOf(r), " ", detail(r.Error, "step"), " ", detail(r.Error, "errno")), want)
	}
}
