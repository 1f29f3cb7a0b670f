package rpc

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"
)

// escapedByte matches what stands for one byte of a path. That is never ASCII, so no slash or dot can hide in it.
var escapedByte = regexp.MustCompile("\uFFFD[89A-F][0-9A-F]")

// EscapePath spells a path of the file system as the methods for a workspace's files take and give it.
// A byte that is not UTF-8 becomes U+FFFD and two upper-case hexadecimal digits, so "caf\xe9" is "caf\uFFFDE9".
// All else stays, except a real U+FFFD before two such digits: its three bytes are escaped.
func EscapePath(path string) string {
	if !strings.ContainsRune(path, utf8.RuneError) { // That finds invalid bytes too.
		return path
	}
	var text strings.Builder
	for path != "" {
		r, size := utf8.DecodeRuneInString(path)
		if r == utf8.RuneError && (size == 1 || escapedByte.MatchString(path[:min(size+2, len(path))])) {
			for _, b := range []byte(path[:size]) {
				fmt.Fprintf(&text, "\uFFFD%02X", b)
			}
		} else {
			text.WriteString(path[:size])
		}
		path = path[size:]
	}
	return text.String()
}

// UnescapePath is the inverse of EscapePath.
func UnescapePath(text string) string {
	return escapedByte.ReplaceAllStringFunc(text, func(escape string) string {
		b, err := strconv.ParseUint(strings.TrimPrefix(escape, "\uFFFD"), 16, 8)
		if err != nil { // The pattern has taken an invalid byte for U+FFFD.
			return escape
		}
		return string([]byte{byte(b)})
	})
}

// PathAsText is for a path that a person has typed, who may have given a listing's spelling or the bytes themselves.
func PathAsText(typed string) string {
	if utf8.ValidString(typed) {
		return typed
	}
	return EscapePath(UnescapePath(typed))
}
