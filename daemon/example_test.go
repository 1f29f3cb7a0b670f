package daemon_test

import (
	"context"
	"fmt"
	"os"
	"testing"

	"go.uber.org/goleak"

	"github.com/agent-runner/agent-runner/daemon"
	"github.com/agent-runner/agent-runner/rpc"
)

// A closed Runner leaves no goroutine behind.
func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func Example() {
	store, err := os.MkdirTemp("", "runs")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(store)
	runner, err := daemon.Open(daemon.Options{StoreDir: store})
	if err != nil {
		panic(err)
	}
	defer runner.Close()

	result, err := runner.Client().Run(context.Background(), &rpc.RunJobRequest{
		Workspace: rpc.Workspace{Files: map[string]rpc.File{"names": {Content: []byte("b\na\n")}}},
		Command:   rpc.Command{Argv: []string{"sort", "-o", "sorted", "names"}},
	})
	if err != nil {
		panic(err)
	}
	fmt.Println(result.Status, *result.ExitCode, result.Changes)
	// Output: completed 0 [{sorted added}]
}
