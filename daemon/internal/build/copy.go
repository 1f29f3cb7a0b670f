package build

import (
	"archive/tar"
	"bufio"
	"cmp"
	"context"
	"io"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/rootfs"
)

// A copying is a COPY or an ADD.
type copying struct {
	instructions.SourcesAndDest
	from, owner, mode string
	// unpack says that an archive stands for its content.
	unpack bool
}

// absolute returns a path that may be relative to the working directory.
func (s *stage) absolute(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join("/", s.Config.WorkingDir, name)
}

// destination returns the path for the layer server, which ends in a slash if it must be a directory.
func (s *stage) destination(written string, sources int) string {
	if _, last := path.Split(written); sources > 1 || last == "" || last == "." || last == ".." {
		return strings.TrimSuffix(s.absolute(written), "/") + "/"
	}
	return s.absolute(written)
}

// enter carries out a WORKDIR. What it has to make is the current user's.
func (s *stage) enter(ctx context.Context, c *instructions.WorkdirCommand) error {
	s.Config.WorkingDir = s.absolute(c.Path)
	if err := s.checkSettings(); err != nil {
		return err
	}
	done, err := s.images.TakeTurn(ctx, s.caller)
	if err != nil {
		return err
	}
	defer done()
	return s.write(ctx, c, []string{s.destination(".", 0), s.Config.User, ""}, nil, func(w io.Writer) error { return tar.NewWriter(w).Close() })
}

func (s *stage) copy(ctx context.Context, c instructions.Command, what copying) error {
	if err := checkMode(what.mode); err != nil {
		return err
	}
	if what.from != "" {
		return s.copyFromImage(ctx, c, what)
	}
	done, err := s.images.TakeTurn(ctx, s.caller)
	if err != nil {
		return err
	}
	defer done()
	taken, err := s.context.take(ctx, what.SourcePaths)
	if err != nil {
		return err
	}
	defer taken.close()
	to := s.destination(what.DestPath, max(len(what.SourcePaths), len(taken.sources))+len(what.SourceContents))
	return s.write(ctx, c, []string{to, what.owner, what.mode}, []any{taken.digest(), what.SourceContents, what.unpack}, func(w io.Writer) error {
		buffered := bufio.NewWriterSize(w, 256<<10)
		archive := tar.NewWriter(buffered)
		if err := taken.send(ctx, archive, what.unpack); err != nil {
			return err
		}
		for _, document := range what.SourceContents {
			h := &tar.Header{Name: path.Join(rootfs.FileSource, path.Base(document.Path)), Mode: 0o644, Size: int64(len(document.Data)), ModTime: time.Now()}
			if err := archive.WriteHeader(h); err != nil {
				return err
			}
			if _, err := io.WriteString(archive, document.Data); err != nil {
				return err
			}
		}
		return cmp.Or(archive.Close(), buffered.Flush())
	})
}

func checkMode(mode string) error {
	if _, err := strconv.ParseUint(mode, 8, 12); err != nil && mode != "" {
		return refuse("give one such as 755", "--chmod=%.80s is no mode in octal", mode)
	}
	return nil
}

func (s *stage) copyFromImage(ctx context.Context, c instructions.Command, what copying) error {
	if len(what.SourceContents) > 0 {
		return refuse("give it a COPY of its own", "a here-document does not go with --from")
	}
	place, _ := s.file.sourceOf(s.place, what.from) // That has been checked.
	source, err := s.source(ctx, place, what.from)
	if err != nil {
		return err
	}
	done, err := s.images.TakeTurn(ctx, s.caller)
	if err != nil {
		return err
	}
	defer done()
	to := s.destination(what.DestPath, len(what.SourcePaths))
	return s.write(ctx, c, []string{to, what.owner, what.mode}, []any{source.Top, what.SourcePaths}, func(w io.Writer) error {
		return s.images.Read(ctx, source.Top, append([]string{guestproto.LayerSend}, what.SourcePaths...), w)
	})
}

// write takes a step that is one guestproto.LayerCopy with some arguments. input stands for all that feed would send.
func (s *stage) write(ctx context.Context, c instructions.Command, arguments []string, input []any, feed func(io.Writer) error) error {
	s.nextKey("copy", arguments, input)
	if found, err := s.reuse(ctx, c, s.key); found || err != nil {
		return err
	}
	top, err := s.draft.AddLayer(ctx, s.Top, append([]string{guestproto.LayerCopy}, arguments...), feed)
	if err != nil {
		return err
	}
	s.Top = top
	return s.draft.Remember(s.key, top)
}
