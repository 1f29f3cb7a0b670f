package fileproto

import (
	"fmt"
	"slices"
	"unicode/utf8"

	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// An Answer is a message of the server's, which can say whether an honest server could have sent it.
type Answer interface {
	wire.Message
	Possible() bool
}

// Parse is like wire.Parse, and also refuses an answer that is not possible.
func Parse[T any, P interface {
	*T
	Answer
}](f wire.Frame) (*T, error) {
	answer, err := wire.Parse[T, P](f)
	if err == nil && !P(&answer).Possible() {
		err = fmt.Errorf("%w: an impossible answer", wire.ErrProtocol)
	}
	return &answer, err
}

// maxText bounds a path in an answer: the caller's own, and one beneath that.
const maxText = 2*fstree.MaxPath + 1

// boundedList is like wire.List, for at most browse.MaxPage elements. Past those it leaves the frame's bytes unread,
// which is an error. wire.List would allocate a large element for each of them.
func boundedList[E any](c *wire.Codec, list *[]E, each func(*E)) {
	count := len(*list)
	wire.Numbers(c, &count)
	if *list == nil && count > 0 {
		*list = make([]E, min(count, browse.MaxPage))
	}
	for i := range *list {
		each(&(*list)[i])
	}
}

// Done is the Result of an operation that has nothing to say.
type Done struct{}

// Fields implements wire.Message.
func (*Done) Fields(*wire.Codec) {}

// Possible implements Answer.
func (*Done) Possible() bool { return true }

// A Part is the Result of Read.
type Part browse.Part

// Fields implements wire.Message.
func (m *Part) Fields(c *wire.Codec) {
	data := string(m.Data)
	wire.Text(c, &data)
	m.Data = []byte(data)
	wire.Numbers(c, &m.End, &m.Size)
}

// Possible implements Answer. A part that is empty before the end would keep a reader from ever getting there.
func (m *Part) Possible() bool {
	return len(m.Data) <= browse.MaxRead && int64(len(m.Data)) <= m.End && m.End <= m.Size && (len(m.Data) > 0 || m.End == m.Size)
}

func entryFields(c *wire.Codec, e *fstree.Entry) {
	kind, mode := int(e.Kind), int(e.Mode)
	wire.Numbers(c, &kind, &mode)
	e.Kind, e.Mode = fstree.Kind(kind), fstree.Mode(mode)
	wire.Numbers(c, &e.Size, &e.MTime)
	wire.Text(c, &e.Path, &e.Target)
}

func possibleEntry(e *fstree.Entry) bool {
	return e.Size >= 0 && len(e.Path) <= maxText && len(e.Target) <= fstree.MaxShortPath
}

// Info describes one file, under the caller's name for it.
type Info struct {
	fstree.Entry
	RealPath        string
	UID, GID, Links int64
	Details         Details
}

// Fields implements wire.Message.
func (m *Info) Fields(c *wire.Codec) {
	entryFields(c, &m.Entry)
	wire.Text(c, &m.RealPath)
	wire.Numbers(c, &m.UID, &m.GID, &m.Links)
	m.Details.Fields(c)
}

// Possible implements Answer.
func (m *Info) Possible() bool {
	return possibleEntry(&m.Entry) && len(m.RealPath) <= maxText && m.Links >= 0 && m.Details.Possible()
}

// maxListText is the most text that a page, or the result of a search, has when it stops at browse.MaxPathText.
const maxListText = browse.MaxPathText + 1<<20

// A Page is the Result of List.
type Page struct {
	browse.Page
	// Details is empty, or has those of each entry.
	Details []Details
}

// Fields implements wire.Message.
func (m *Page) Fields(c *wire.Codec) {
	wire.Text(c, &m.Next)
	boundedList(c, &m.Entries, func(e *fstree.Entry) { entryFields(c, e) })
	boundedList(c, &m.Details, func(d *Details) { d.Fields(c) })
}

// Possible implements Answer.
func (m *Page) Possible() bool {
	if len(m.Details) > 0 && (len(m.Details) != len(m.Entries) || slices.ContainsFunc(m.Details, func(d Details) bool { return !d.Possible() })) {
		return false
	}
	text := len(m.Next)
	for i := range m.Entries {
		if !possibleEntry(&m.Entries[i]) {
			return false
		}
		text += len(m.Entries[i].Path) + len(m.Entries[i].Target)
	}
	return text <= maxListText && (m.Next == "" || len(m.Entries) > 0 && utf8.ValidString(m.Next) && browse.Listing{Cursor: m.Next}.Check() == nil)
}

// Found is the Result of Grep.
type Found browse.Found

// Fields implements wire.Message.
func (m *Found) Fields(c *wire.Codec) {
	c.Bools(&m.Truncated)
	boundedList(c, &m.Matches, func(match *browse.Match) {
		wire.Text(c, &match.Path, &match.Text)
		wire.Numbers(c, &match.Line)
	})
}

// Possible implements Answer.
func (m *Found) Possible() bool {
	text := 0
	for _, match := range m.Matches {
		text += len(match.Path) + len(match.Text)
	}
	return text <= maxListText+1<<20 && !slices.ContainsFunc(m.Matches, func(match browse.Match) bool { return match.Line < 1 || !utf8.ValidString(match.Text) })
}

// An EventKind says what has happened to a path.
type EventKind int

// The kinds of event.
const (
	Watching EventKind = iota
	Created
	Modified
	Attributes
	Removed
	Overflow
)

// An Event is a change that a Watch has seen, under the caller's name for its path.
type Event struct {
	Kind             EventKind
	Path             string
	Directory, Moved bool
}

// Fields implements wire.Message.
func (m *Event) Fields(c *wire.Codec) {
	wire.Numbers(c, &m.Kind)
	wire.Text(c, &m.Path)
	c.Bools(&m.Directory, &m.Moved)
}

// Possible implements Answer.
func (m *Event) Possible() bool {
	return m.Kind >= Watching && m.Kind <= Overflow && len(m.Path) <= maxText
}

// A Cause says what has failed, where the errno does not.
type Cause int

// The causes.
const (
	// CauseSystem is a system call on the path.
	CauseSystem Cause = iota
	// CauseCwd is entering the Call's Cwd.
	CauseCwd
	// CauseSpecial is a pipe, a socket or a device, where a regular file is needed.
	CauseSpecial
	// CauseArchive is an archive that is malformed or unsafe.
	CauseArchive
	// CauseChanged is a file that shrank while it was being sent.
	CauseChanged
	// CauseWatches is the kernel's bound on inotify.
	CauseWatches
)

// A Failure ends a call that did not succeed.
type Failure struct {
	Cause Cause
	// Errno is zero unless a system call has failed.
	Errno         int
	Path, Message string
}

func (m *Failure) Error() string { return m.Path + ": " + m.Message }

// Fields implements wire.Message.
func (m *Failure) Fields(c *wire.Codec) {
	wire.Numbers(c, &m.Cause)
	wire.Numbers(c, &m.Errno)
	wire.Text(c, &m.Path, &m.Message)
}

// Possible implements Answer.
func (m *Failure) Possible() bool { return len(m.Path) <= maxText && len(m.Message) <= maxText }
