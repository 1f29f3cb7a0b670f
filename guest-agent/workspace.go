package guestagent

import (
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/guest-agent/internal/inner"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// A workspace is the sandbox's directory, and what was copied into it.
type workspace struct {
	jail *inner.Jail
	root *fstree.Root
	// baseline has the hash of each file of the snapshot, and the stamp of each that was written here. It does not change after the set-up.
	baseline fstree.Baseline

	parts map[guestproto.Part]*fstree.Replica
	// copying is held during an exchange of a part. One that the daemon has given up may still be ending when the next begins.
	copying sync.Mutex
}

func openWorkspace(jail *inner.Jail) (*workspace, error) {
	root, err := fstree.OpenRoot(jail.Workspace)
	return &workspace{jail: jail, root: root, parts: map[guestproto.Part]*fstree.Replica{}}, err
}

// copyIn receives a snapshot. On a failure the stream stays open, so that the daemon hears the cause first.
func (w *workspace) copyIn(s *mux.Stream) error {
	remember := func(e *fstree.Entry, stamp fstree.Stamp) { e.Stamp = stamp }
	plan, err := fstree.Writer{Root: w.root, Room: fstree.Unbounded, Wrote: remember}.Receive(wire.NewConn(s))
	if err != nil {
		return failure(guestproto.CauseFiles, err)
	}
	w.baseline = fstree.Baseline{Entries: plan.Entries, At: fstree.Now()}
	s.Close()
	return nil
}

// copyInFirst is copyInPart before the set-up. It replaces the copy that a drive has from an earlier start.
func (w *workspace) copyInFirst(s *mux.Stream, part guestproto.Part) error {
	if w.parts[part] == nil {
		root, err := w.rootOf(part)
		if err == nil && w.jail.Plan.Image.Fresh { // What the image has there passes nothing on.
			err = root.Empty()
		}
		if err != nil {
			return failure(guestproto.CauseFiles, err)
		}
		w.parts[part] = fstree.NewReplicaOver(root)
	}
	return w.copyInPart(s, part)
}

func (w *workspace) rootOf(part guestproto.Part) (*fstree.Root, error) {
	if part == guestproto.PartHome {
		return fstree.OpenRoot(w.jail.Env["HOME"])
	}
	return w.root, nil
}

// copyInPart starts to receive the changes of a part of a persistent workspace.
func (w *workspace) copyInPart(s *mux.Stream, part guestproto.Part) error {
	return w.exchange(s, part, func(r *fstree.Replica, conn *wire.Conn) error { return r.Receive(conn, fstree.Unbounded) })
}

// copyOut starts to send how a part has changed since its last exchange.
func (w *workspace) copyOut(s *mux.Stream, part guestproto.Part) error {
	if part == guestproto.PartTmp {
		go w.sendTmp(s)
		return nil
	}
	return w.exchange(s, part, (*fstree.Replica).Send)
}

// sendTmp leaves the daemon to notice a stream that ends early.
func (w *workspace) sendTmp(s *mux.Stream) {
	defer s.Close()
	fd, err := sys.Open(w.jail.Tmp, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0) // This works whatever mode a command has given it.
	if err != nil {
		return
	}
	root := fstree.RootAt(fd)
	defer root.Close()
	tmp := fstree.NewReplica(root)
	tmp.SkipMounts = true // They have the host's files, or the workspace's again.
	_ = tmp.Send(wire.NewConn(s))
}

func (w *workspace) sendBaseline(s *mux.Stream, part guestproto.Part) error {
	return w.exchange(s, part, (*fstree.Replica).SendBaseline)
}

func (w *workspace) exchange(s *mux.Stream, part guestproto.Part, direction func(*fstree.Replica, *wire.Conn) error) error {
	replica := w.parts[part]
	if replica == nil {
		return fmt.Errorf("%w: the part %d was not copied in before the set-up", wire.ErrProtocol, part)
	}
	go func() {
		defer s.Close()
		w.copying.Lock()
		defer w.copying.Unlock()
		_ = direction(replica, wire.NewConn(s)) // It tells the daemon of its failure.
	}()
	return nil
}

// answerFetches sends the files that the daemon asks for, until that closes the stream.
func (w *workspace) answerFetches(s *mux.Stream) {
	defer s.Close()
	for conn := wire.NewConn(s); ; {
		f, err := conn.Recv()
		if err != nil || f.Type != fstree.TypeFetch || fstree.AnswerFetch(conn, f, w.root.Contents) != nil {
			return
		}
	}
}
