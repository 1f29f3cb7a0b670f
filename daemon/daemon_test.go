package daemon

import (
	"sync"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// The race detector is what finds a call that Close has not waited for.
func TestCloseRefusesTheCallsThatGoOnBesideIt(t *testing.T) {
	for range 10 {
		r, err := Open(Options{StoreDir: t.TempDir()})
		if err != nil {
			t.Fatal(err)
		}
		var callers sync.WaitGroup
		for range 4 {
			callers.Go(func() {
				for r.open.Err() == nil {
					_ = r.Client().Input(t.Context(), rpc.InputParams{JobID: "none", EOF: true}) // refused one way or another
				}
			})
		}
		if err := r.Close(); err != nil {
			t.Error(err)
		}
		callers.Wait()
		if _, err := r.Client().Get(t.Context(), "none"); err == nil || err.Error() != "daemon: the Runner is closed" {
			t.Errorf("a call after Close gave %v", err)
		}
	}
}
