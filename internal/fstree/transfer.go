package fstree

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"strings"
	"unsafe"

	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// Two things cross a connection: lists of entries, and file contents. Send pushes a plan, and then the contents that
// the plan needs. A peer that wants only some contents gets a list first, and uses Fetch. No receiver trusts its
// sender.

const maxReason = 2048

func reasonIn(f wire.Frame) string {
	return strings.ToValidUTF8(string(f.Payload[:min(len(f.Payload), maxReason)]), "")
}

// sendFailure tells the peer why the transfer ends, and returns cause.
func sendFailure(conn *wire.Conn, cause error) error {
	frame := typeFailed
	if _, denied := errors.AsType[DeniedError](cause); denied {
		frame = typeDenied
	}
	_ = conn.Send(frame, []byte(cause.Error())) // The connection may be what has failed.
	return cause
}

// SendEntries queues a list of entries without their stamps, because a guest should not learn the host's inode numbers.
func SendEntries(conn *wire.Conn, entries []Entry) error {
	return sendEntries(conn, len(entries), func(yield func(*Entry) bool) {
		var bare Entry
		for i := range entries {
			bare = entries[i]
			bare.Stamp = Stamp{}
			if !yield(&bare) {
				return
			}
		}
	})
}

func sendEntries(conn *wire.Conn, count int, entries iter.Seq[*Entry]) error {
	if err := conn.Queue(typeCount, binary.BigEndian.AppendUint32(nil, uint32(count))); err != nil {
		return err
	}
	var batch []byte
	for e := range entries {
		batch = e.Append(batch)
		count--
		if len(batch) < wire.Chunk && count > 0 {
			continue
		}
		if err := conn.Queue(typeEntries, batch); err != nil {
			return err
		}
		batch = batch[:0]
	}
	return nil
}

// ReceiveEntries receives a list of up to most entries, whose paths and other texts take up to about textBytes. Each
// entry is valid, but the entries need not form a tree.
func ReceiveEntries(conn *wire.Conn, most, textBytes int) ([]Entry, error) {
	f, err := recv(conn)
	if err != nil {
		return nil, err
	}
	if f.Type != typeCount || len(f.Payload) != 4 {
		return nil, f.Unexpected()
	}
	count := int(binary.BigEndian.Uint32(f.Payload))
	if count > most {
		return nil, ErrTooMany
	}
	const trusted = 1 << 16 // Allocate for more entries only as they arrive.
	entries := slices.Grow([]Entry(nil), min(count, trusted))
	for bytes := 0; len(entries) < count; {
		if f, err = recv(conn); err != nil {
			return nil, err
		}
		if f.Type != typeEntries || len(f.Payload) == 0 {
			return nil, f.Unexpected()
		}
		bytes += len(f.Payload)
		if bytes > textBytes+most*fixedSize {
			return nil, ErrTooMany
		}
		had := len(entries)
		if entries, err = BorrowAll(entries, slices.Clone(f.Payload), count); err != nil {
			return nil, fmt.Errorf("%w: %w", wire.ErrProtocol, err)
		}
		for i := had; i < len(entries); i++ {
			if a := entries[i].Attributes; a != nil { // Attributes take more memory than their encoding.
				bytes += cap(a.Extended) * int(unsafe.Sizeof(Xattr{}))
			}
		}
	}
	return entries, nil
}

// Send queues a plan and its contents for Receive. If it fails, so does Receive.
func Send(conn *wire.Conn, plan *Plan, contents Contents) error {
	if err := send(conn, plan, contents); err != nil {
		return sendFailure(conn, err)
	}
	return nil
}

func send(conn *wire.Conn, plan *Plan, contents Contents) error {
	for _, list := range [][]Entry{plan.Removals, plan.Entries} {
		if err := SendEntries(conn, list); err != nil {
			return err
		}
	}
	actions := make([]byte, len(plan.Actions))
	for i, action := range plan.Actions {
		actions[i] = byte(action)
	}
	if err := conn.Queue(typeActions, actions); err != nil {
		return err
	}
	paths, _ := plan.contentPaths()
	return contents(paths, func(i int, content io.Reader) error {
		readErr, sendErr := SendContent(conn, content)
		if readErr == nil || Gone(readErr) {
			return sendErr
		}
		if _, bare := errors.AsType[*BrokenError](readErr); bare { // A bare errno does not name the file.
			return failed("read", paths[i], readErr)
		}
		return readErr
	})
}

// Receive executes the plan that Send sends, and returns the plan. After any error other than those that Writer.Shared
// describes, the connection cannot be used again.
func (w Writer) Receive(conn *wire.Conn) (*Plan, error) {
	plan, err := receivePlan(conn)
	if err != nil {
		return nil, err
	}
	return plan, w.Apply(plan, received(conn))
}

func receivePlan(conn *wire.Conn) (_ *Plan, err error) {
	var plan Plan
	if plan.Removals, err = ReceiveEntries(conn, MaxEntries, maxPathBytes); err != nil {
		return nil, err
	}
	if plan.Entries, err = ReceiveEntries(conn, MaxEntries, maxPathBytes); err != nil {
		return nil, err
	}
	f, err := recv(conn)
	if err != nil {
		return nil, err
	}
	if f.Type != typeActions || len(f.Payload) != len(plan.Entries) {
		return nil, f.Unexpected()
	}
	plan.Actions = make([]Action, len(f.Payload))
	for i, action := range f.Payload {
		plan.Actions[i] = Action(action)
	}
	return &plan, nil
}

// Fetch returns the Contents of a peer that answers with AnswerFetch. After an error the connection is out of sync, and
// the caller must close it.
func Fetch(conn *wire.Conn) Contents {
	return func(paths []string, use func(int, io.Reader) error) error {
		if len(paths) == 0 {
			return nil
		}
		asked := make(chan error, 1)
		// Ask while reading the answers, or both ends would stall on full buffers.
		go func() { asked <- ask(conn, paths) }()
		if err := received(conn)(paths, use); err != nil {
			return err
		}
		return <-asked
	}
}

func ask(conn *wire.Conn, paths []string) error {
	for _, path := range paths {
		if err := conn.Queue(TypeFetch, []byte(path)); err != nil {
			return err
		}
	}
	return conn.Flush()
}

// AnswerFetch sends the content that a TypeFetch frame asks for.
func AnswerFetch(conn *wire.Conn, request wire.Frame, contents Contents) error {
	err := contents([]string{string(request.Payload)}, func(_ int, content io.Reader) error {
		_, sendErr := SendContent(conn, content) // SendContent reports a failed read to the peer.
		return sendErr
	})
	if err != nil {
		return err
	}
	return conn.FlushIfIdle()
}
