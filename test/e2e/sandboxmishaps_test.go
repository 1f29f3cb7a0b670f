package e2e

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

func TestADamagedCheckpointCostsOnlyItself(t *testing.T) {
	s := serve(t, "")
	b := s.lasting(t, rpc.SandboxParams{})
	b.sh("echo older >f")
	b.checkpoint("older")
	b.sh("echo latest >f")
	latest := b.checkpoint("").Checkpoint
	s.daemon.stop(t)
	user{}.sh(t, s.store, fmt.Sprintf("ln -sf sandbox.json $(find . -name %s)/sandbox.json", latest))
	s.startDaemon(t)
	_, err := s.RestoreSandbox(t.Context(), rpc.SandboxCheckpointRef{ID: b.id})
	explains(t, "a restore to the latest", err, string(latest)+" is damaged", "name a checkpoint")
	equal(t, "the file", b.sh("cat f"), "latest\n")
	b.deleteCheckpoint(latest)
	b.restore("")
	equal(t, "the file after a restore", b.sh("cat f"), "older\n")
}

func TestForksThatNobodyWaitsForLeaveNothing(t *testing.T) {
	s := serveWithDisks(t)
	b := s.box(t, rpc.SandboxSettings{Limits: rpc.Limits{DiskMB: new(int64(16))}})
	began := time.Now()
	b.fork(4)
	took, random := time.Since(began), seeded(0)
	for range 20 {
		ctx, cancel := context.WithTimeout(t.Context(), time.Duration(random.Int64N(int64(took))))
		_, _ = s.ForkSandbox(ctx, rpc.SandboxForkParams{ID: b.id, Count: new(4)}) // Some get through.
		cancel()
	}
	eventually(t, "the helper has no jail", func() bool {
		left, err := s.ListSandboxes(t.Context(), rpc.SandboxListParams{})
		check(t, err)
		for _, info := range left.Sandboxes {
			check(t, s.DeleteSandbox(t.Context(), info.ID))
		}
		return len(remains(s.helperHome+"/state")) == 0
	})
	s.noSandboxIsStored(t)
}

func TestAHostWithoutFUSECopiesWhatItCan(t *testing.T) {
	needPrograms(t, "unshare", "mount")
	s := serveWithDisks(t)
	s.helper.stop(t)
	s.helper = start(t, user{}.command(t, "unshare", "--mount", "sh", "-ec", `mount -o bind,nodev /dev/fuse /dev/fuse; exec "$@"`, "sh",
		s.bin+"/agent-runner-helper", "--config", s.helperConfig), "unixpacket", s.helperHome+"/sock")
	t.Run("local_process", func(t *testing.T) { checkpointHasEveryFile(t, site{Client: s.Client}) })
	t.Run("container", func(t *testing.T) {
		s.importSandboxImage(t)
		b := site{Client: s.Client, backend: rpc.Backend{Kind: rpc.Container}}.box(t, rpc.SandboxSettings{})
		b.sh("echo kept >/f")
		_, err := b.ForkSandbox(t.Context(), rpc.SandboxForkParams{ID: b.id})
		explains(t, "a fork", err, "has no FUSE", "load the module fuse")
		b.stop()
		equal(t, "the file", b.sh("cat /f"), "kept\n")
	})
	s.noSandboxIsStored(t)
}

func TestAForkIsRefusedIfTmpDoesNotFitBesideTheWorkspace(t *testing.T) {
	s := serveWithDisks(t)
	w := newBench(t, s.Client, rpc.WorkspaceSettings{QuotaMB: new(int64(16))})
	b := s.box(t, rpc.SandboxSettings{Workspace: rpc.Workspace{ID: w.id}, Limits: rpc.Limits{DiskMB: new(int64(64))}})
	b.sh("head -c 32M /dev/urandom >/tmp/big")
	_, err := s.ForkSandbox(t.Context(), rpc.SandboxForkParams{ID: b.id})
	explains(t, "a fork", err, "/tmp does not fit", "quota_mb")
	b.sh("truncate -s 1M /tmp/big")
	equal(t, "a fork with less", b.fork(1)[0].sh("cksum /tmp/big"), b.sh("cksum /tmp/big"))
}

func TestAForkGetsOfTmpOnlyWhatIsTheSandboxsOwn(t *testing.T) {
	s := serveWithDisks(t)
	host := user{}.dir(t)
	user{}.sh(t, host, "mkdir dir; echo host | tee dir/f >file")
	w := newBench(t, s.Client, rpc.WorkspaceSettings{QuotaMB: new(int64(32))})
	b := s.box(t, rpc.SandboxSettings{
		Workspace:   rpc.Workspace{ID: w.id, OwnPath: "/tmp/project"},
		Mounts:      []rpc.Mount{{Source: host + "/dir", Target: "/tmp/in/dir"}, {Source: host + "/file", Target: "/tmp/file"}},
		Environment: rpc.Environment{Variables: map[string]string{"TMPDIR": "/nowhere"}},
	})
	equal(t, "the parent", b.sh("head -c 20M /dev/urandom >big; echo own >/tmp/in/own; ls /tmp/project; cat /tmp/in/dir/f /tmp/file"), "big\nhost\nhost\n")
	equal(t, "a fork, in which the workspace fits only once", b.fork(1)[0].sh("ls /tmp/project; cat /tmp/in/own /tmp/in/dir/f /tmp/file"), "big\nown\nhost\nhost\n")

	b.sh("chmod 0 /tmp/in /tmp")
	bare, _ := b.from(rpc.SandboxParams{
		Checkpoint:      string(b.checkpoint("").Checkpoint),
		SandboxSettings: rpc.SandboxSettings{Mounts: []rpc.Mount{{Source: host + "/file", Target: "/mnt/file"}}},
	})
	equal(t, "a sandbox with other mounts", bare.sh("chmod 700 /tmp/in; ls /tmp /tmp/in"), "/tmp:\nin\nproject\n\n/tmp/in:\nown\n")
}
