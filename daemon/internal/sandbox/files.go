package sandbox

import (
	"context"
	"io"
	"slices"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// A SnapshotError reports that a copy-in has failed at the daemon's end: the store could not supply a file.
type SnapshotError struct{ error }

// CopyIn sends the plan that makes the workspace equal to a snapshot, which has the contents.
func (s *Sandbox) CopyIn(ctx context.Context, plan *fstree.Plan, contents fstree.Contents) error {
	l, err := s.linkIn("copy files in", Ready)
	if err != nil {
		return err
	}
	return s.prepare(ctx, l, guestproto.EncodeRequest(guestproto.RequestCopyIn, nil), func(stream *mux.Stream) error {
		conn := wire.NewConn(stream)
		sendErr := fstree.Send(conn, plan, contents)
		if err := conn.Flush(); err != nil || sendErr == nil { // Flush repeats the error of any write.
			return err
		}
		return SnapshotError{sendErr}
	})
}

// CopyInPart sends what has changed in a part of a persistent workspace that the sandbox cannot mount.
func (s *Sandbox) CopyInPart(ctx context.Context, part guestproto.Part, from *fstree.Replica) error {
	l, err := s.linkIn("copy files in", Ready, Running, Frozen)
	if err != nil {
		return err
	}
	stream, err := l.mux.Open(guestproto.EncodeRequest(guestproto.RequestCopyInPart, &part))
	if err != nil {
		return s.explain(ctx, err)
	}
	err = s.exchange(ctx, stream, func() error { return from.Send(wire.NewConn(stream)) })
	if err != nil && ctx.Err() == nil && s.State() == Ready {
		return fillError{&guestproto.Failure{Cause: guestproto.CauseFiles, Message: err.Error()}, err}
	}
	return err
}

// A fillError is the failure of a first copy, which still tells its cause.
type fillError struct {
	*guestproto.Failure
	cause error
}

func (e fillError) Unwrap() []error { return []error{e.Failure, e.cause} }

// prepare makes a request that has no answer, and leaves its last frames queued for the next
// write. A sandbox that is half prepared is of no use, so any error leaves it Lost.
func (s *Sandbox) prepare(ctx context.Context, l *link, request []byte, send func(*mux.Stream) error) error {
	defer context.AfterFunc(ctx, s.Disconnect)()
	stream, err := l.mux.Open(request)
	if err == nil {
		stream.Cork()
		err = send(stream)
		stream.Close()
	}
	if err == nil {
		err = ctx.Err()
	}
	if err = s.explain(ctx, err); err != nil {
		s.Disconnect()
	}
	return err
}

// CopyOutPart applies what has changed in a part since it was last copied. It writes at most room bytes.
func (s *Sandbox) CopyOutPart(ctx context.Context, part guestproto.Part, into *fstree.Replica, room int64) error {
	stream, err := s.open(ctx, "copy files out", guestproto.RequestCopyOut, &part)
	if err != nil {
		return err
	}
	return s.exchange(ctx, stream, func() error {
		if err := stream.Mux().Flush(); err != nil {
			return err
		}
		return into.Receive(wire.NewConn(stream), room)
	})
}

// AdoptPart has a new Replica go on from where the guest's last exchange of a part has ended.
func (s *Sandbox) AdoptPart(ctx context.Context, part guestproto.Part, r *fstree.Replica) error {
	stream, err := s.open(ctx, "take the copy over", guestproto.RequestBaseline, &part)
	if err != nil {
		return err
	}
	return s.exchange(ctx, stream, func() error {
		if err := stream.Mux().Flush(); err != nil {
			return err
		}
		return r.ReceiveBaseline(wire.NewConn(stream))
	})
}

// Scan returns what has changed in the workspace since CopyIn, and what the globs match. If the
// process that ended last had the same request as its Start.Scan, Scan reads the answer to that.
func (s *Sandbox) Scan(ctx context.Context, request guestproto.ScanRequest) (scan *guestproto.Scan, err error) {
	stream, conn := s.takeScanned(&request)
	if stream == nil {
		if stream, err = s.open(ctx, "scan", guestproto.RequestScan, &request); err != nil {
			return nil, err
		}
		conn = wire.NewConn(stream)
	}
	err = s.exchange(ctx, stream, func() error {
		if err := stream.Mux().Flush(); err != nil {
			return err
		}
		f, err := conn.Recv()
		if err != nil {
			return err
		}
		if f.Type != guestproto.TypeScanned {
			return f.Unexpected()
		}
		scan, err = guestproto.ReceiveScan(conn, f)
		return err
	})
	return scan, err
}

// takeScanned returns the stream of a process on which the guest answers that request, or nil.
func (s *Sandbox) takeScanned(request *guestproto.ScanRequest) (*mux.Stream, *wire.Conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.scanned
	if s.state != Running || p == nil || p.scan.GlobsOnly != request.GlobsOnly || !slices.Equal(p.scan.Globs, request.Globs) || !slices.Equal(p.scan.Skip, request.Skip) {
		return nil, nil
	}
	s.scanned = nil
	return p.stream, p.conn
}

// Contents is the fstree.Contents of the workspace. The guest may send any amount, so use
// must bound what it reads. Disconnect interrupts it.
func (s *Sandbox) Contents(paths []string, use func(i int, content io.Reader) error) error {
	if len(paths) == 0 {
		return nil
	}
	ctx := context.Background()
	stream, err := s.open(ctx, "read files", guestproto.RequestFetch, nil)
	if err != nil {
		return err
	}
	return s.exchange(ctx, stream, func() error { return fstree.Fetch(wire.NewConn(stream))(paths, use) })
}

// exchange runs talk, which uses the stream, until ctx ends. It then closes the stream.
func (s *Sandbox) exchange(ctx context.Context, stream *mux.Stream, talk func() error) error {
	defer context.AfterFunc(ctx, func() { s.abandon(stream) })()
	if err := talk(); err != nil {
		s.abandon(stream)
		return s.explain(ctx, err)
	}
	stream.Cork() // The guest has said all, so it need not be woken for the close.
	stream.Close()
	return nil
}
