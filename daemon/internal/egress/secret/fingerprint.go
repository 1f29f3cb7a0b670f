package secret

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"html"
	"io"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/agent-runner/agent-runner/internal/credential"
)

const (
	// minValueLength is the length of the shortest value that files are searched for. Shorter values occur by chance.
	minValueLength = 6
	// minFolded is the same minimum for a folded value. It is higher, because more texts fold to the same form.
	minFolded = 8
	// maxPrints bounds a Prints, which grows with each job. The oldest fingerprints are dropped first.
	maxPrints = 8192
	// multiplier is the base of the rolling hash, and may be any large odd number.
	multiplier = 0x9e3779b1
)

// ErrFound reports content that holds the value of a secret.
var ErrFound = errors.New("it holds the value of a secret")

// Prints are fingerprints that recognise secrets' values without containing them, so they may be stored. The zero value
// recognises nothing.
type Prints struct {
	Salt   string  `json:"salt"`
	Prints []Print `json:"prints"`
}

// A Print is the fingerprint of one text.
type Print struct {
	Length int `json:"length"`
	// Sum is 16 bits of a rolling hash, which saves computing a SHA-256 at nearly every offset.
	Sum    uint16            `json:"sum"`
	SHA256 [sha256.Size]byte `json:"sha256"`
	// Folded says that the text is looked for in folded content.
	Folded bool `json:"folded,omitzero"`
}

// Add fingerprints a Set's values, both plain and in their usual encodings. It reports whether any fingerprint is new.
func (p *Prints) Add(set Set) (added bool) {
	for _, s := range set {
		texts := spellings(s.Value)
		if len(texts[0]) < minValueLength || credential.IsCommon(texts[0]) {
			continue
		}
		if p.Salt == "" {
			p.Salt = rand.Text()
		}
		plain, folded := encodings(texts[0])
		for _, text := range append(texts, plain...) {
			added = p.add(text, false) || added
		}
		for _, text := range folded {
			added = p.add(text, true) || added
		}
	}
	p.Prints = p.Prints[max(0, len(p.Prints)-maxPrints):]
	return added
}

// encodings returns the encoded forms of a value to search for in plain content, and in folded content.
func encodings(value string) (plain, folded []string) {
	// An encoder either leaves alone what looks like an escape in the value, or escapes it again.
	folded = []string{string(foldAll(nil, []byte(value))), string(withoutLayout(nil, []byte(value)))}
	if len(folded[0]) < minFolded || credential.IsCommon(folded[0]) {
		quoted := strconv.Quote(value)
		plain, folded = []string{quoted[1 : len(quoted)-1], url.QueryEscape(value), url.PathEscape(value)}, nil
	}
	for _, text := range inBase64(value) {
		folded = append(folded, strings.ReplaceAll(text, "+", ""), strings.NewReplacer("+", "-", "/", "_").Replace(text))
	}
	folded = append(folded, hex.EncodeToString([]byte(value)))
	return plain, slices.DeleteFunc(folded, func(text string) bool { return len(text) < minValueLength })
}

func (p *Prints) add(text string, folded bool) (added bool) {
	var sum uint32
	for _, c := range []byte(text) {
		sum = roll(sum, c)
	}
	fingerprint := Print{len(text), uint16(sum >> 16), p.digest([]byte(text)), folded}
	if slices.Contains(p.Prints, fingerprint) {
		return false
	}
	p.Prints = append(p.Prints, fingerprint)
	return true
}

func roll(sum uint32, c byte) uint32 { return (sum + uint32(c)) * multiplier }

func (p *Prints) digest(text []byte) [sha256.Size]byte {
	return sha256.Sum256(append([]byte(p.Salt), text...))
}

// A Finder searches for the values behind a Prints, with the Rabin-Karp algorithm. A nil Finder finds nothing.
type Finder struct {
	prints *Prints
	// lengths holds the sorted lengths of the fingerprinted texts, keyed by Print.Folded.
	lengths map[bool][]int
	sums    [1 << 16]bool
	known   map[Print]bool
}

// Finder returns a Finder for p's values, or nil if there are none.
func (p *Prints) Finder() *Finder {
	if len(p.Prints) == 0 {
		return nil
	}
	f := &Finder{prints: p, lengths: map[bool][]int{}, known: map[Print]bool{}}
	for _, fingerprint := range p.Prints {
		f.sums[fingerprint.Sum], f.known[fingerprint] = true, true
		if i, found := slices.BinarySearch(f.lengths[fingerprint.Folded], fingerprint.Length); !found {
			f.lengths[fingerprint.Folded] = slices.Insert(f.lengths[fingerprint.Folded], i, fingerprint.Length)
		}
	}
	return f
}

// Finder returns a Finder for the set's values, or nil if there are none.
func (set Set) Finder() *Finder {
	var p Prints
	p.Add(set)
	return p.Finder()
}

// find returns a value that lies in data, or nil.
func (f *Finder) find(data []byte, folded bool) []byte {
	if f == nil {
		return nil
	}
	for _, length := range slices.Backward(f.lengths[folded]) {
		sum, weight := uint32(0), uint32(1) // weight is the factor of the byte that leaves the window.
		for i, c := range data {
			if i < length {
				weight *= multiplier
			} else {
				sum -= weight * uint32(data[i-length])
			}
			sum = roll(sum, c)
			if !f.sums[sum>>16] || i+1 < length {
				continue
			}
			if window := data[i+1-length : i+1]; f.known[Print{length, uint16(sum >> 16), f.prints.digest(window), folded}] {
				return window
			}
		}
	}
	return nil
}

// In reports whether content holds a value.
func (f *Finder) In(content []byte) bool {
	return f != nil && (f.find(content, false) != nil || f.find(foldAll(make([]byte, 0, len(content)), content), true) != nil)
}

// InName reports whether a path, or the target of a symlink, holds a value.
func (f *Finder) InName(name string) bool { return f != nil && f.In([]byte(name)) }

// Mask masks the values in a short text, such as a path. If the text holds an encoded value, all of the text is masked.
func (f *Finder) Mask(text string) string {
	masked := []byte(text)
	for value := f.find(masked, false); value != nil; value = f.find(masked, false) {
		masked = bytes.ReplaceAll(masked, value, []byte(Mask))
	}
	if f.In(masked) {
		return Mask
	}
	return string(masked)
}

// Guard returns a reader of content that fails with ErrFound before it has passed on a whole value. Before it fails, it
// reads content to the end, so that a connection stays in sync.
func (f *Finder) Guard(content io.Reader) io.Reader {
	if f == nil {
		return content
	}
	return &guard{finder: f, content: content}
}

type guard struct {
	finder  *Finder
	content io.Reader
	recent  []byte // the end of what has been read, in which a value may have begun
	// folded is the same end after folding. unfolded holds the last bytes, in which an escape may have begun.
	folded, unfolded []byte
}

func (g *guard) Read(p []byte) (int, error) {
	n, err := g.content.Read(p)
	g.recent = append(g.recent, p[:n]...)
	g.unfolded = append(g.unfolded, p[:n]...)
	var rest []byte
	g.folded, rest = fold(g.folded, g.unfolded, len(g.unfolded)-maxEscape)
	g.unfolded = append(g.unfolded[:0], rest...)
	if g.finder.find(g.recent, false) != nil || g.finder.find(foldAll(g.folded, g.unfolded), true) != nil {
		if _, err := io.Copy(io.Discard, g.content); err != nil {
			return 0, err
		}
		return 0, ErrFound
	}
	g.recent, g.folded = tail(g.recent, g.finder.lengths[false]), tail(g.folded, g.finder.lengths[true])
	return n, err
}

// tail keeps as much of the end of data as the last of the lengths.
func tail(data []byte, lengths []int) []byte {
	if len(lengths) == 0 {
		return data[:0]
	}
	return slices.Delete(data, 0, max(0, len(data)-lengths[len(lengths)-1]))
}

// Folding gives a text the same form however it has been escaped, quoted, wrapped or indented. A file can then be
// searched for a whole value, and never for a part of it that a public key or a URL may share.

// maxEscape is the length of the longest escape, a pair of UTF-16 units.
const maxEscape = len(`\ud83d\ude00`)

var (
	// isLayout holds the bytes that quoting and wrapping add or change. Form encoding writes a space as a plus.
	isLayout     = [256]bool{' ': true, '\t': true, '\r': true, '\n': true, '"': true, '\'': true, '\\': true, '+': true}
	startsEscape = [256]bool{'\\': true, '%': true, '&': true}
)

// fold appends text to folded, with its escapes decoded and without layout. It stops at the first character or escape
// that starts at or after limit, and returns the rest of text.
func fold(folded, text []byte, limit int) (_, rest []byte) {
	at := 0
	for at < limit {
		c := text[at]
		if startsEscape[c] {
			if decoded, length := unescape(text[at:min(at+maxEscape, len(text))]); length > 0 {
				folded, at = withoutLayout(folded, decoded), at+length
				continue
			}
		}
		if !isLayout[c] {
			folded = append(folded, c)
		}
		at++
	}
	return folded, text[at:]
}

func foldAll(folded, text []byte) []byte {
	folded, _ = fold(folded, text, len(text))
	return folded
}

func withoutLayout(folded, text []byte) []byte {
	for _, c := range text {
		if !isLayout[c] {
			folded = append(folded, c)
		}
	}
	return folded
}

// unescape decodes the URL, XML or string-literal escape at the start of text. length is 0 if there is none.
func unescape(text []byte) (decoded []byte, length int) {
	switch {
	case len(text) < 2:
	case text[0] == '%':
		return hexAfter(text, "%", 1)
	case text[0] == '&':
		entity := string(text[:bytes.IndexByte(text, ';')+1])
		if plain := html.UnescapeString(entity); utf8.RuneCountInString(plain) == 1 {
			return []byte(plain), len(entity)
		}
	case text[1] == 'n', text[1] == 'r', text[1] == 't':
		return nil, 2
	case text[1] == 'x':
		return hexAfter(text, `\x`, 1)
	default:
		return unescapeUTF16(text)
	}
	return nil, 0
}

func unescapeUTF16(text []byte) (decoded []byte, length int) {
	var units []uint16
	for len(units) == 0 || len(units) == 1 && utf16.IsSurrogate(rune(units[0])) {
		unit, n := hexAfter(text[length:], `\u`, 2)
		if n == 0 {
			break
		}
		units, length = append(units, uint16(unit[0])<<8|uint16(unit[1])), length+n
	}
	return []byte(string(utf16.Decode(units))), length
}

// hexAfter decodes size bytes of hexadecimal that follow prefix at the start of text.
func hexAfter(text []byte, prefix string, size int) (decoded []byte, length int) {
	length = len(prefix) + 2*size
	if len(text) < length || string(text[:len(prefix)]) != prefix {
		return nil, 0
	}
	decoded, err := hex.AppendDecode(nil, text[len(prefix):length])
	if err != nil {
		return nil, 0
	}
	return decoded, length
}
