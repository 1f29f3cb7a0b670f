package mcp

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

func TestASandboxIsRenewedBeforeItExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		expiries := make(chan time.Time)
		client := rpc.NewClientFunc(func(context.Context) (net.Conn, error) {
			ours, runner := net.Pipe()
			go func() {
				defer runner.Close()
				var request struct{ Params rpc.SandboxUpdateParams }
				if err := json.NewDecoder(runner).Decode(&request); err != nil {
					t.Error(err)
					return
				}
				go io.Copy(io.Discard, runner)               //nolint:errcheck // It takes the request's newline.
				io.WriteString(runner, `{"result":{}}`+"\n") //nolint:errcheck // The client may have read enough.
				expiries <- time.Now().Add(time.Duration(*request.Params.LifetimeMS) * time.Millisecond)
			}()
			return ours, nil
		})
		b := newLiveSandbox(&Options{Client: client}, func(rpc.WorkspaceID) rpc.SandboxSettings { return rpc.SandboxSettings{} }, &pendingNotes{})
		if err := b.ensure(call{ctx: t.Context()}); err != nil {
			t.Fatal(err)
		}
		go b.keepAlive(t.Context())
		expiry := <-expiries
		for range 10 {
			next := <-expiries
			if left := time.Until(expiry); left <= renewEvery {
				t.Fatalf("a renewal came with %v left, which is no time for another", left)
			}
			expiry = next
		}
	})
}
