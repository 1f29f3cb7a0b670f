package e2e

import (
	"errors"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/agent-runner/agent-runner/rpc"
)

func TestCommandLine(t *testing.T) {
	if exists(rpc.DefaultSocket) {
		t.Skip("a daemon is installed, and these scripts would give it their jobs")
	}
	testscript.Run(t, testscript.Params{
		Dir: "testdata/script", RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			env.Vars = append(env.Vars, environment()...)
			env.Setenv("PATH", binDir+":"+systemPath)
			env.Setenv("XDG_STATE_HOME", filepath.Join(env.WorkDir, "state"))
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			// exits N PROGRAM ARG... is exec with the status that it must have.
			"exits": func(ts *testscript.TestScript, _ bool, args []string) {
				status := 0
				if err, failed := errors.AsType[*exec.ExitError](ts.Exec(args[1], args[2:]...)); failed {
					status = err.ExitCode()
				}
				if strconv.Itoa(status) != args[0] {
					ts.Fatalf("exit status %d", status)
				}
			},
		},
	})
}
