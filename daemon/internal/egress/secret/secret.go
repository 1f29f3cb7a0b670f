// Package secret holds a job's secrets while the job runs. Their values are only ever in memory.
package secret

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/rpc"
)

// A Set is a job's secrets, with their values.
type Set []rpc.Secret

// Take moves the values out of a request, which may then be stored, hashed and shown.
func Take(r *rpc.RunJobRequest) Set {
	set := Set(r.Secrets)
	r.Secrets = nil
	for _, s := range set {
		r.Secrets = append(r.Secrets, rpc.Secret{Env: s.Env, Hosts: s.Hosts})
	}
	return set
}

// Placeholder returns the value that a job sees of a secret with hosts. It depends only on the variable's name, so it
// reveals nothing, and a replay gets the same one.
func Placeholder(env string) string {
	sum := sha256.Sum256([]byte(env))
	return "agent_runner_placeholder_" + hex.EncodeToString(sum[:8])
}

// Env returns the job's secret variables as KEY=VALUE, with a placeholder for each secret that has hosts.
func (set Set) Env() (env []string) {
	for _, s := range set {
		if len(s.Hosts) > 0 {
			s.Value = Placeholder(s.Env)
		}
		env = append(env, s.Env+"="+s.Value)
	}
	return env
}

// Plain returns the secrets that have no hosts, whose values a sandbox gets.
func (set Set) Plain() Set {
	return slices.DeleteFunc(slices.Clone(set), func(s rpc.Secret) bool { return len(s.Hosts) > 0 })
}

// Mask replaces a secret's value, or several values that overlap.
const Mask = "***"

// A Masker removes a Set's values from one stream, however the stream is cut into pieces. It holds back only what could
// be the start of a value, and takes linear time.
type Masker struct {
	matchers []matcher
	held     []byte // the stream from the offset start on
	start    int
	done     int // the offset up to which the stream has been passed on or masked
	found    []span
	out      []byte
}

type span struct{ from, to int }

// A matcher searches for one text with the Knuth-Morris-Pratt algorithm.
type matcher struct {
	text     string
	fallback []int32 // for each matched length, the longest proper suffix that is also a prefix
	matched  int32
}

func newMatcher(text string) matcher {
	m := matcher{text: text, fallback: make([]int32, len(text)+1)}
	for i := 1; i < len(text); i++ {
		m.step(text[i])
		m.fallback[i+1] = m.matched
	}
	m.matched = 0
	return m
}

func (m *matcher) step(b byte) {
	for m.matched > 0 && m.text[m.matched] != b {
		m.matched = m.fallback[m.matched]
	}
	if m.text[m.matched] == b {
		m.matched++
	}
}

// scan appends to found the matches that end in data, which starts at offset in the stream.
func (m *matcher) scan(found []span, data []byte, offset int) []span {
	first := len(found)
	for i := 0; i < len(data); i++ {
		if m.matched == 0 {
			skip := bytes.IndexByte(data[i:], m.text[0])
			if skip < 0 {
				break
			}
			i += skip
		}
		m.step(data[i])
		if int(m.matched) < len(m.text) {
			continue
		}
		m.matched = m.fallback[m.matched]
		if to, last := offset+i+1, len(found)-1; last >= first && to-len(m.text) < found[last].to {
			found[last].to = to
		} else {
			found = append(found, span{to - len(m.text), to})
		}
	}
	return found
}

// Masker returns a Masker for the set's values. It finds a value without its surrounding white space, which a shell
// drops, with the CRLF line endings of a terminal, and in the base64 that the proxy puts into Basic credentials.
func (set Set) Masker() *Masker {
	var texts []string
	for _, s := range set {
		texts = append(texts, spellings(s.Value)...)
		if len(s.Hosts) > 0 {
			texts = append(texts, inBase64(s.Value)...)
		}
	}
	m := &Masker{}
	for _, text := range slices.Compact(texts) {
		if text != "" {
			m.matchers = append(m.matchers, newMatcher(text))
		}
	}
	return m
}

// spellings returns a value without its surrounding white space, and the same with CRLF line endings.
func spellings(value string) []string {
	text := cmp.Or(strings.TrimSpace(value), value)
	return []string{text, strings.ReplaceAll(text, "\n", "\r\n")}
}

// inBase64 returns the base64 characters that depend on the value alone, for each of its three possible alignments. It
// omits results shorter than eight characters, which would be found in any text.
func inBase64(value string) (texts []string) {
	for before := range 3 {
		encoded := base64.RawStdEncoding.EncodeToString(append(make([]byte, before), value...))
		if from, to := (8*before+5)/6, 8*(before+len(value))/6; to-from >= 8 {
			texts = append(texts, encoded[from:to])
		}
	}
	return texts
}

// Position returns how far the Masker has come in its stream. It needs the stream again from start on, and has dealt with it up to done.
func (m *Masker) Position() (start, done int64) { return int64(m.start), int64(m.done) }

// Held returns how many bytes the Masker has taken since the start of its Position.
func (m *Masker) Held() int64 { return int64(len(m.held)) }

// GoOnFrom has a new Masker go on from another's Position.
func (m *Masker) GoOnFrom(start, done int64) { m.start, m.done = int(start), int(done) }

// Next takes the next piece of the stream, and returns what can be passed on. The result is valid until the next call.
func (m *Masker) Next(data []byte) []byte {
	offset, open := m.start+len(m.held), 0
	for i := range m.matchers {
		m.found = m.matchers[i].scan(m.found, data, offset)
		open = max(open, int(m.matchers[i].matched))
	}
	m.held = append(m.held, data...)
	return m.release(offset + len(data) - open)
}

// End ends the stream, and returns what was held back.
func (m *Masker) End() []byte { return m.release(m.start + len(m.held)) }

// release passes on the stream up to safe, before which no further match can start.
func (m *Masker) release(safe int) []byte {
	m.out = m.out[:0]
	slices.SortFunc(m.found, func(a, b span) int { return cmp.Compare(a.from, b.from) })
	passed := 0
	for ; passed < len(m.found) && m.found[passed].from < safe; passed++ {
		s := m.found[passed]
		if s.from >= m.done {
			m.out = append(append(m.out, m.held[m.done-m.start:s.from-m.start]...), Mask...)
		}
		m.done = max(m.done, s.to)
	}
	if m.done < safe {
		m.out, m.done = append(m.out, m.held[m.done-m.start:safe-m.start]...), safe
	}
	m.found, m.held, m.start = slices.Delete(m.found, 0, passed), slices.Delete(m.held, 0, safe-m.start), safe
	return m.out
}

// Mask masks the values in a complete message that may quote the job. It also finds them in lower case, because host
// names are converted to that.
func (set Set) Mask(text string) string {
	if len(set) == 0 {
		return text
	}
	both := slices.Clone(set)
	for _, s := range set {
		s.Value = strings.ToLower(s.Value)
		both = append(both, s)
	}
	m := both.Masker()
	start := bytes.Clone(m.Next([]byte(text)))
	return string(append(start, m.End()...))
}

// MaskEach returns a masked copy of texts, or texts itself if the set is empty.
func (set Set) MaskEach(texts []string) []string {
	if len(set) == 0 {
		return texts
	}
	return strings.Split(set.Mask(strings.Join(texts, "\x00")), "\x00")
}
