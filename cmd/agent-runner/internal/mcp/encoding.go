package mcp

import (
	"bytes"
	"errors"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"

	"github.com/agent-runner/agent-runner/rpc"
)

const byteOrderMark = "\uFEFF"

// utf16Of returns the encoding of a file that starts with the mark of UTF-16, and nil for any other. The encoding
// treats the mark as a character.
func utf16Of(head []byte) encoding.Encoding {
	switch {
	case bytes.HasPrefix(head, []byte{0xFF, 0xFE}):
		return unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	case bytes.HasPrefix(head, []byte{0xFE, 0xFF}):
		return unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	}
	return nil
}

// wholeUTF16 returns data without a character that is cut off at its end.
func wholeUTF16(data []byte, bigEndian bool) []byte {
	data = data[:len(data)&^1]
	if len(data) < 2 {
		return data
	}
	high := data[len(data)-1]
	if bigEndian {
		high = data[len(data)-2]
	}
	const firstTrailing = 0xDC00
	if unit := rune(high) << 8; utf16.IsSurrogate(unit) && unit < firstTrailing {
		return data[:len(data)-2]
	}
	return data
}

var (
	errBinary   = errors.New("is not text")
	errBadUTF16 = errors.New("is not valid UTF-16, though it has the mark")
)

// A document is a text file that is being edited.
type document struct {
	// text lacks the byte-order mark. Unless the file is UTF-16, it has the file's own bytes, which need not be UTF-8.
	text     string
	mark     string
	encoding encoding.Encoding
}

// decodeDocument returns an error unless encoding the document again would give the same bytes.
func decodeDocument(data []byte) (*document, error) {
	d := &document{encoding: utf16Of(data)}
	if d.encoding == nil {
		d.encoding = encoding.Nop
	}
	text, err := d.encoding.NewDecoder().String(string(data))
	if err != nil {
		return nil, err
	}
	if strings.ContainsRune(text, 0) {
		return nil, errBinary
	}
	d.text = strings.TrimPrefix(text, byteOrderMark)
	d.mark = text[:len(text)-len(d.text)]
	if again, err := d.encode(); err != nil || !bytes.Equal(again, data) {
		return nil, errBadUTF16
	}
	return d, nil
}

func (d *document) encode() ([]byte, error) {
	return d.encoding.NewEncoder().Bytes([]byte(d.mark + d.text))
}

// piece converts a piece of text from the form in which workspace_read shows it to that of d.text.
func (d *document) piece(shown string) string {
	shown = strings.TrimPrefix(shown, d.mark)
	if utf8.ValidString(d.text) {
		return shown
	}
	return rpc.UnescapePath(shown)
}
