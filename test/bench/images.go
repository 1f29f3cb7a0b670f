package main

import (
	"context"
	"crypto/rand"
	"errors"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/rpc"
)

// importRoot imports an image of about that size, in files of 50 KB.
func (s *service) importRoot(ctx context.Context, name string, megabytes int) error {
	root := filepath.Join(s.dir, name)
	const fill = `mkdir "$1"; cd "$1"; cp --parents --dereference /bin/true $(ldd /bin/true | grep -o '/[^ ]*\.so[^ ]*') .
		for i in $(seq $(($2 / 10))); do mkdir d$i; head -c 10M /dev/urandom | split -b 50K - d$i/; done`
	defer fstree.Remove(root) //nolint:errcheck // It goes with the service's directory too.
	if err := command(ctx, "", "sh", "-ec", fill, "sh", root, strconv.Itoa(megabytes)); err != nil {
		return err
	}
	return command(ctx, "", filepath.Join(s.bin, "agent-runner"), "image", "import", "--helper-config", s.dir+"/helper.toml", "--name", name, root)
}

// imageSize compares the creation of a sandbox on a large image with that on a small one.
func (b *bench) imageSize(ctx context.Context, s *service) error {
	if err := errors.Join(s.importRoot(ctx, "large", 5000), s.importRoot(ctx, "small", 100)); err != nil {
		return err
	}
	syscall.Sync()
	create := func(image string) trial {
		const id = "measured"
		return trial{
			before: func() error {
				if err := s.DeleteSandbox(ctx, id); rpc.CodeOf(err) != rpc.CodeNotFound {
					return err
				}
				return nil
			},
			timed: func() error {
				_, err := s.CreateSandbox(ctx, rpc.SandboxParams{ID: id, SandboxSettings: rpc.SandboxSettings{Backend: rpc.Backend{Image: image}, Policy: rpc.Policy{Require: everything}}})
				return err
			},
		}
	}
	t, err := inTurns(100, jobPause, create("large"), create("small"))
	if err == nil {
		b.report.row("Create a sandbox on an image of 5 GB, median", "ms", t[0].median(), t[1].median(), "100 MB", atMost(1.1))
	}
	return err
}

// sharedBase compares the room of ten images on one base, each with 1 MB of its own, with that of the first.
func (b *bench) sharedBase(ctx context.Context, s *service) error {
	if err := s.importRoot(ctx, "base", 200); err != nil {
		return err
	}
	var room []float64
	for i := range 10 {
		own := make([]byte, 1e6)
		rand.Read(own)
		files := map[string]rpc.File{"own": {Content: own}, "Dockerfile": {Content: []byte("FROM base\nCOPY own /app/\nRUN [\"/bin/true\"]")}}
		if _, err := s.BuildImage(ctx, rpc.ImageBuildParams{Name: "task" + strconv.Itoa(i), Files: files}, rpc.Events{}); err != nil {
			return err
		}
		kib, err := roomKiB(ctx, s.dir+"/state/assets", s.dir+"/state/layers", s.dir+"/state/holds")
		if err != nil {
			return err
		}
		room = append(room, kib/1024)
	}
	b.report.row("Ten images on one base, on the disk", "MiB", room[9], room[0], "one", atMost(1.1))
	return nil
}
