package mirror

import (
	"cmp"
	"encoding/binary"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/wire"
)

// Send sends a tree to Receive: what differs from an earlier Scan of the same
// folder, or all of it if since is nil. If it fails, so does Receive.
func Send(conn *wire.Conn, from *fstree.Root, since *Listing) error {
	s := sender{conn: conn, reader: NewReader(from)}
	entries, err := List(from, nil)
	if err == nil {
		err = s.send(Diff(cmp.Or(since, &Listing{}).Entries, entries, s.unchanged))
	}
	if err = cmp.Or(err, s.reader.Close()); err != nil {
		reason := err.Error()
		_ = conn.Send(typeFailed, []byte(reason[max(len(reason)-maxReason, 0):])) // the connection may be what failed
		return err
	}
	return conn.Send(typeDone, nil)
}

type sender struct {
	conn    *wire.Conn
	reader  *Reader
	payload []byte
}

// unchanged takes a file with a new stamp for edited, even if only its mode or its
// names are new: the stamp does not say, and Scan has read few files.
func (s *sender) unchanged(was, is *Entry) bool {
	if was.Hash == (fstree.Hash{}) {
		return was.Stamp == is.Stamp && was.MTime == is.MTime
	}
	hash, err := s.reader.fingerprint(is.Path)
	return err == nil && hash == was.Hash
}

func (s *sender) send(plan Plan) error {
	for _, e := range plan.Removals {
		if err := s.conn.Queue(typeRemove, wire.Encode(&header{Entry: e})); err != nil {
			return err
		}
	}
	for i := range plan.Steps {
		if err := s.step(&plan.Steps[i]); err != nil {
			return err
		}
	}
	return nil
}

func (s *sender) step(step *Step) error {
	if !step.hasData() {
		return s.announce(step)
	}
	f, err := s.reader.Open(step.Path)
	for Gone(err) && len(step.Links) > 0 {
		step.Path, step.Links = step.Links[0], step.Links[1:]
		f, err = s.reader.Open(step.Path)
	}
	if Gone(err) {
		return nil
	}
	if err != nil {
		return err
	}
	defer f.Close()
	step.Size = f.size
	if err := s.announce(step); err != nil {
		return err
	}
	err = f.pieces(s.reader.buffer(), func(offset int64, data []byte) error {
		s.payload = append(binary.BigEndian.AppendUint64(s.payload[:0], uint64(offset)), data...)
		return s.conn.Queue(typeData, s.payload)
	})
	if err != nil {
		return failed("send", step.Path, err)
	}
	return s.conn.Queue(typeEnd, nil)
}

func (s *sender) announce(step *Step) error {
	for _, path := range step.Links {
		if err := s.conn.Queue(typeLink, []byte(path)); err != nil {
			return err
		}
	}
	return s.conn.Queue(typeStep, wire.Encode((*header)(step)))
}
