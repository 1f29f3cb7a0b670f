//go:build testhost

//nolint:thelper // the steps are the tests themselves
package e2e

import (
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

func (h *installation) site(kind rpc.BackendKind) site {
	return site{Client: rpc.NewClient(rpc.DefaultSocket), backend: rpc.Backend{Kind: kind}, cgroups: true, disks: true}
}

func (h *installation) sandboxOutlives(t *testing.T, kind rpc.BackendKind) {
	b := h.site(kind).box(t, rpc.SandboxSettings{})
	if kind != rpc.Firecracker { // A microVM is paused instead.
		b.outlives("a restart of the helper", rpc.StopShutdown, func() { restart(t, helperUnit) })
	}
	b.outlives("a killed helper", rpc.StopLost, func() { killAndAwait(t, helperUnit) })
	if kind == rpc.Firecracker {
		b.outlives("a killed VMM", rpc.StopLost, func() { asRoot(t, "kill -KILL "+vmms()[0]) })
		equal(t, "a guest's drive behind a loop device", asRoot(t, "cat /sys/block/loop*/loop/backing_file 2>/dev/null | grep drive$ || :"), "")
	}
	check(t, b.DeleteSandbox(t.Context(), b.id))
	equal(t, "the drives that are left", asRoot(t, "find "+helperState+" -name '*.drive'"), "")
	h.onlyTheServicesRun(t)
}

func (h *installation) processesOutliveTheDaemon(t *testing.T, kind rpc.BackendKind) {
	runsThrough(t, h.site(kind), func() { restart(t, daemonUnit) })
	runsThrough(t, h.site(kind), func() { killAndAwait(t, daemonUnit) })
	h.onlyTheServicesRun(t)
}
