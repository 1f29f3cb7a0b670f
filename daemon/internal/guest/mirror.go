package guest

import (
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/guestproto"
	"github.com/agent-runner/agent-runner/internal/mirror"
)

// Lend takes the place of Fill, for a persistent workspace that the sandbox cannot mount.
func (s *Session) Lend(part guestproto.Part, from *fstree.Root) error {
	err := s.conn.Queue(guestproto.TypeLend, []byte{byte(part)})
	if err == nil {
		err = mirror.Send(s.conn, from, nil)
	}
	if err == nil {
		return nil
	}
	if s.conn.Flush() == nil {
		return SnapshotError{err}
	}
	_, err = s.expect() // a guest that stopped reading has said why
	return err
}

// TakeBack applies what the job changed in such a copy. It comes after Scan.
func (s *Session) TakeBack(part guestproto.Part, into *fstree.Root, maxBytes int64) error {
	if err := s.conn.Send(guestproto.TypeTakeBack, []byte{byte(part)}); err != nil {
		return err
	}
	return mirror.Receive(s.conn, into, maxBytes)
}
