package fileproto

import (
	"strings"
	"unicode/utf8"

	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

const (
	// MaxAttributeBytes bounds the Attributes of one file.
	MaxAttributeBytes = 4 << 10
	// MaxAttributeName is what Linux allows after "user.".
	MaxAttributeName = 250
	// MaxDetailed is the most entries in a page with Details.
	MaxDetailed = 200
	// MaxName bounds the name of a user or a group.
	MaxName = 256
)

// An Attribute is an extended attribute in the namespace "user", without that prefix.
type Attribute struct{ Name, Value string }

// An AttributeList has those of one file.
type AttributeList []Attribute

// Fields implements wire.Message.
func (m *AttributeList) Fields(c *wire.Codec) {
	boundedList(c, (*[]Attribute)(m), func(a *Attribute) { wire.Text(c, &a.Name, &a.Value) })
}

// Possible reports whether the attributes are text, and within the bounds.
func (m AttributeList) Possible() bool {
	size := 0
	for _, a := range m {
		size += len(a.Name) + len(a.Value)
		if a.Name == "" || len(a.Name) > MaxAttributeName || strings.Contains(a.Name, "\x00") || !utf8.ValidString(a.Name) || !utf8.ValidString(a.Value) {
			return false
		}
	}
	return size <= MaxAttributeBytes && len(m) <= browse.MaxPage
}

// Details are what an fstree.Entry lacks of a file.
type Details struct {
	AbsolutePath, Owner, Group string
	Size                       int64
	Attributes                 AttributeList
	// LeadsTo has a Path only for a symlink that leads somewhere.
	LeadsTo fstree.Entry
}

// Fields implements wire.Message.
func (m *Details) Fields(c *wire.Codec) {
	wire.Text(c, &m.AbsolutePath, &m.Owner, &m.Group)
	wire.Numbers(c, &m.Size)
	m.Attributes.Fields(c)
	entryFields(c, &m.LeadsTo)
}

// Possible implements Answer.
func (m *Details) Possible() bool {
	return len(m.AbsolutePath) <= maxText+fstree.MaxPath && max(len(m.Owner), len(m.Group)) <= MaxName && m.Size >= 0 && m.Attributes.Possible() && possibleEntry(&m.LeadsTo)
}
