package gitrepo

import (
	"iter"
	"strings"
)

const byteOrderMark = "\ufeff"

// A Setting is one variable of a git configuration file.
type Setting struct {
	// Section and Key are in lower case. Section leaves out any subsection.
	Section, Key string
	// Subsection is the text between its quotes, unchanged.
	Subsection string
	// Value has its quotes and escapes decoded. It is "true" for a key without a value.
	Value string
	// Start is the offset of the key, and End is that of the end of the value's last line.
	Start, End int
}

// Name returns the setting's name as `git config --list` prints it.
func (s Setting) Name() string {
	if s.Subsection == "" {
		return s.Section + "." + s.Key
	}
	return s.Section + "." + s.Subsection + "." + s.Key
}

// String returns the setting as the text of a configuration file, with its section's header.
func (s Setting) String() string {
	header := s.Section
	if s.Subsection != "" {
		header += ` "` + s.Subsection + `"`
	}
	return "[" + header + "]\n" + s.Key + ` = "` + escapes.Replace(s.Value) + "\"\n"
}

var escapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

// Settings yields the variables of a git configuration file in order. It skips the lines that git would refuse.
func Settings(config string) iter.Seq[Setting] {
	return func(yield func(Setting) bool) {
		section, subsection := "", ""
		for rest := strings.TrimPrefix(config, byteOrderMark); rest != ""; {
			rest = strings.TrimLeft(rest, " \t\r\n")
			if header, found := strings.CutPrefix(rest, "["); found {
				section, rest = strings.ToLower(leadingName(header)), afterHeader(header)
				_, subsection, _ = strings.Cut(header[:len(header)-len(rest)], `"`)
				subsection = strings.TrimSuffix(subsection, `"]`)
				continue
			}
			key := leadingName(rest)
			if key == "" { // a comment
				_, rest, _ = strings.Cut(rest, "\n")
				continue
			}
			setting := Setting{Section: section, Subsection: subsection, Key: strings.ToLower(key), Value: "true", Start: len(config) - len(rest)}
			rest = strings.TrimLeft(rest[len(key):], " \t")
			if value, found := strings.CutPrefix(rest, "="); found {
				setting.Value, rest = cutValue(value)
			}
			setting.End = len(config) - len(rest)
			if !yield(setting) {
				return
			}
		}
	}
}

func leadingName(text string) string {
	const nameBytes = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-"
	return text[:len(text)-len(strings.TrimLeft(text, nameBytes))]
}

// afterHeader returns what follows the bracket that closes a section's header.
func afterHeader(text string) string {
	quoted := false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '\n', c == ']' && !quoted:
			return text[i+1:]
		case c == '"':
			quoted = !quoted
		case c == '\\':
			i++
		}
	}
	return ""
}

// cutValue decodes the value at the start of text. rest starts at the end of the value's line.
func cutValue(text string) (value, rest string) {
	var decoded []byte
	kept := 0 // the length of decoded without its trailing unquoted spaces
	quoted, comment := false, false
	for ; text != "" && lineEnd(text) == 0; text = text[1:] {
		switch c := text[0]; {
		case comment, (c == ' ' || c == '\t') && !quoted && len(decoded) == 0:
		case (c == '#' || c == ';') && !quoted:
			comment = true
		case (c == ' ' || c == '\t') && !quoted:
			decoded = append(decoded, c)
		case c == '"':
			quoted, kept = !quoted, len(decoded)
		case c == '\\' && lineEnd(text[1:]) > 0:
			text = text[lineEnd(text[1:]):]
		case c == '\\' && len(text) > 1:
			text = text[1:]
			decoded = append(decoded, unescape(text[0]))
			kept = len(decoded)
		default:
			decoded = append(decoded, c)
			kept = len(decoded)
		}
	}
	return string(decoded[:kept]), text
}

// lineEnd returns the length of the line ending that text starts with, or 0.
func lineEnd(text string) int {
	switch {
	case strings.HasPrefix(text, "\n"):
		return 1
	case strings.HasPrefix(text, "\r\n"):
		return 2
	}
	return 0
}

func unescape(c byte) byte {
	if i := strings.IndexByte("ntb", c); i >= 0 {
		return "\n\t\b"[i]
	}
	return c
}
