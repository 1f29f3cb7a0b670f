package guest

import (
	"github.com/agent-runner/agent-runner/daemon/internal/snapshot"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/guestproto"
	"github.com/agent-runner/agent-runner/internal/wire"
)

// A SnapshotError reports that the store could not supply a file.
type SnapshotError struct{ error }

// Fill sends the workspace: what the delta says that its layer lacks, or with the zero Delta all.
func (s *Session) Fill(files *snapshot.Snapshot, delta *snapshot.Delta) error {
	readErr, sendErr := s.fill(files, delta)
	if readErr != nil {
		return SnapshotError{readErr}
	}
	if sendErr != nil {
		_, sendErr = s.expect() // a guest that stopped reading has said why
	}
	return sendErr
}

func (s *Session) fill(files *snapshot.Snapshot, delta *snapshot.Delta) (readErr, sendErr error) {
	if err := s.conn.Queue(guestproto.TypeExpect, wire.Encode(&guestproto.Expect{Entries: len(files.Entries)})); err != nil {
		return nil, err
	}
	for _, path := range delta.Remove {
		if err := s.conn.Queue(guestproto.TypeRemove, []byte(path)); err != nil {
			return nil, err
		}
	}
	var encoded []byte
	for i := 0; i < len(files.Entries) && readErr == nil && sendErr == nil; i++ {
		e := &files.Entries[i]
		encoded = e.Append(encoded)
		switch {
		case !delta.Keeps(i):
			if sendErr = s.conn.Queue(guestproto.TypeEntry, encoded); sendErr == nil && e.Kind == fstree.File {
				readErr, sendErr = s.sendContent(files, e)
			}
		case delta.Keeps(i+1) && len(encoded) < wire.Chunk:
			continue
		default:
			sendErr = s.conn.Queue(guestproto.TypeKept, encoded)
		}
		encoded = encoded[:0]
	}
	return readErr, sendErr
}

func (s *Session) sendContent(files *snapshot.Snapshot, e *fstree.Entry) (readErr, sendErr error) {
	content, err := files.Open(e)
	if err != nil {
		return err, nil
	}
	defer content.Close()
	return s.conn.SendContent(content)
}
