package secret

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"io"
	"slices"

	"github.com/agent-runner/agent-runner/daemon/internal/credential"
)

const (
	// minPrinted is the length of the shortest value that is looked for in files. Shorter ones are in them by chance.
	minPrinted = 6
	// maxPrints bounds a set that grows with each job. The oldest go first.
	maxPrints = 4096
	// multiplier is that of the rolling sum, which may be any large odd number.
	multiplier = 0x9e3779b1
)

// ErrFound reports content that holds the value of a secret.
var ErrFound = errors.New("it holds the value of a secret")

// Prints recognise values without holding them, so they may be stored. The zero value recognises none.
type Prints struct {
	Salt   string  `json:"salt"`
	Prints []Print `json:"prints"`
}

// A Print stands for one text.
type Print struct {
	Length int `json:"length"`
	// Sum is 16 bits of a rolling sum, which spare hashing at nearly every offset.
	Sum    uint16            `json:"sum"`
	SHA256 [sha256.Size]byte `json:"sha256"`
}

// Add makes prints of a Set's values, plain and in base64. It reports whether any of them is new.
func (p *Prints) Add(set Set) (added bool) {
	for _, s := range set {
		texts := spellings(s.Value)
		if len(texts[0]) < minPrinted || credential.IsCommon(texts[0]) {
			continue
		}
		if p.Salt == "" {
			p.Salt = rand.Text()
		}
		for _, text := range append(texts, inBase64(texts[0])...) {
			var sum uint32
			for _, c := range []byte(text) {
				sum = roll(sum, c)
			}
			if made := (Print{len(text), uint16(sum >> 16), p.digest([]byte(text))}); !slices.Contains(p.Prints, made) {
				p.Prints, added = append(p.Prints, made), true
			}
		}
	}
	p.Prints = p.Prints[max(0, len(p.Prints)-maxPrints):]
	return added
}

func roll(sum uint32, c byte) uint32 { return (sum + uint32(c)) * multiplier }

func (p *Prints) digest(text []byte) [sha256.Size]byte {
	return sha256.Sum256(append([]byte(p.Salt), text...))
}

// A Finder looks for the values that Prints stand for, after Rabin and Karp. A nil Finder finds none.
type Finder struct {
	prints  *Prints
	lengths []int // in rising order
	sums    [1 << 16]bool
	known   map[Print]bool
}

// Finder returns nil if there is nothing to look for.
func (p *Prints) Finder() *Finder {
	if len(p.Prints) == 0 {
		return nil
	}
	f := &Finder{prints: p, known: map[Print]bool{}}
	for _, made := range p.Prints {
		f.lengths, f.sums[made.Sum], f.known[made] = append(f.lengths, made.Length), true, true
	}
	slices.Sort(f.lengths)
	f.lengths = slices.Compact(f.lengths)
	return f
}

// Finder returns one for the Set's own values.
func (set Set) Finder() *Finder {
	var p Prints
	p.Add(set)
	return p.Finder()
}

// find returns a value that lies in data, or nil.
func (f *Finder) find(data []byte) []byte {
	if f == nil {
		return nil
	}
	for _, length := range slices.Backward(f.lengths) {
		sum, weight := uint32(0), uint32(1) // weight is what the byte that leaves the window has been multiplied by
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
			if window := data[i+1-length : i+1]; f.known[Print{length, uint16(sum >> 16), f.prints.digest(window)}] {
				return window
			}
		}
	}
	return nil
}

// In reports whether content holds a value.
func (f *Finder) In(content []byte) bool { return f.find(content) != nil }

// InName is In for a path, or for the target of a symlink.
func (f *Finder) InName(name string) bool { return f != nil && f.In([]byte(name)) }

// Mask returns a short text, such as a path, without the values.
func (f *Finder) Mask(text string) string {
	for masked := []byte(text); ; {
		value := f.find(masked)
		if value == nil {
			return string(masked)
		}
		masked = bytes.ReplaceAll(masked, value, []byte(Mask))
	}
}

// Guard returns a reader of content that fails with ErrFound before it has passed on the whole
// of a value. By then it has read content to its end, as a connection needs.
func (f *Finder) Guard(content io.Reader) io.Reader {
	if f == nil {
		return content
	}
	return &guard{finder: f, content: content}
}

type guard struct {
	finder  *Finder
	content io.Reader
	recent  []byte // what has been read last, where a value may have begun
}

func (g *guard) Read(p []byte) (int, error) {
	n, err := g.content.Read(p)
	g.recent = append(g.recent, p[:n]...)
	if g.finder.find(g.recent) != nil {
		if _, err := io.Copy(io.Discard, g.content); err != nil {
			return 0, err
		}
		return 0, ErrFound
	}
	longest := g.finder.lengths[len(g.finder.lengths)-1]
	g.recent = slices.Delete(g.recent, 0, max(0, len(g.recent)-longest))
	return n, err
}
