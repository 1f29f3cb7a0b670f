package main

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/agent-runner/agent-runner/rpc"
)

// idleSandboxes looks at the host with a thousand live sandboxes, each of which has run a command.
func (b *bench) idleSandboxes(ctx context.Context, s *service) error {
	const count, window = 1000, time.Minute
	kernelBefore, ownBefore := kernelMemory(), s.total("smaps_rollup", "Pss:")
	var creating errgroup.Group
	creating.SetLimit(clients)
	for range count {
		creating.Go(func() error { return s.useSandbox(ctx) })
	}
	if err := creating.Wait(); err != nil {
		return err
	}
	time.Sleep(35 * time.Second) // for the records to be synced, and for the daemon and the agents to give their memory back
	kernel, own := kernelMemory()-kernelBefore, s.total("smaps_rollup", "Pss:")-ownBefore
	before := s.wakeUps()
	time.Sleep(window)
	b.report.row("One of 1,000 idle sandboxes, PSS and the kernel's memory", "MiB", float64(kernel+own)/1024/count, 2, "the bound", atMost(1))
	b.report.row("Its share of all wake-ups in a minute", "times", float64(s.wakeUps()-before)/count, 1, "the bound", atMost(1))
	return nil
}

func (s *service) useSandbox(ctx context.Context) error {
	info, err := s.CreateSandbox(ctx, rpc.SandboxParams{SandboxSettings: rpc.SandboxSettings{Policy: rpc.Policy{Require: everything}}})
	if err != nil {
		return err
	}
	r, err := s.SandboxExec(ctx, rpc.SandboxExecParams{ID: info.ID, Command: rpc.Command{Shell: "echo ok | tee file"}}, rpc.Events{})
	if err == nil && r.Stdout.Text != "ok\n" {
		err = fmt.Errorf("a command in a sandbox ended as %s: %v", r.Status, r.Error) //nolint:errorlint // It may be nil.
	}
	return err
}

// kernelMemory returns the KiB that the kernel holds and cannot reclaim.
func kernelMemory() (kib int64) {
	for _, key := range []string{"SUnreclaim:", "PageTables:", "VmallocUsed:", "Percpu:"} { // The stacks of threads are in VmallocUsed.
		kib += number("/proc/meminfo", key)
	}
	return kib
}
