package mcp

import "strings"

// replace replaces each occurrence of old in text, and counts them. A model seldom writes a CR, so a plain newline in
// old matches either line end, unless old has a CR. A plain newline in replacement takes the file's line end.
func replace(text, old, replacement string) (_ string, count int) {
	if old == "" {
		return text, 0
	}
	exact, searched := strings.Contains(old, "\r"), text
	switch {
	case !exact:
		searched = withLF(text)
	case withLF(old) == withLF(replacement): // The edit is meant to change line ends.
		return strings.ReplaceAll(text, old, replacement), strings.Count(text, old)
	}
	// skip returns the position in text that lies n bytes of searched past from.
	skip := func(from, n int) int {
		for ; n > 0; n-- {
			if !exact && strings.HasPrefix(text[from:], "\r\n") {
				from++
			}
			from++
		}
		return from
	}
	var result strings.Builder
	done, ends := 0, lineEnds{text: text, newline: -1}
	for {
		before, after, found := strings.Cut(searched, old)
		if !found {
			return result.String() + text[done:], count
		}
		start := skip(done, len(before))
		end := skip(start, len(old))
		result.WriteString(text[done:start])
		result.WriteString(withEndsOf(text[start:end], replacement, ends.at(start)))
		searched, done = after, end
		count++
	}
}

func withLF(text string) string { return strings.ReplaceAll(text, "\r\n", "\n") }

// lineEnds finds the line ends of a text, at positions that never decrease.
type lineEnds struct {
	text string
	// newline is where the latest search has ended, and end is what it has found.
	newline int
	end     string
}

// at returns the end of the line that holds a position. For a last line that has none, it returns that of the line before.
func (l *lineEnds) at(position int) string {
	if position <= l.newline {
		return l.end
	}
	rest, _, _ := strings.Cut(l.text[position:], "\n")
	l.newline, l.end = position+len(rest), "\n"
	if last := strings.LastIndexByte(l.text[:min(l.newline+1, len(l.text))], '\n'); last > 0 && l.text[last-1] == '\r' {
		l.end = "\r\n"
	}
	return l.end
}

// cutLineEnd splits a line from its end, which is empty if it has none.
func cutLineEnd(line string) (content, end string) {
	content, ended := strings.CutSuffix(line, "\n")
	if ended {
		content = strings.TrimSuffix(content, "\r")
	}
	return content, line[len(content):]
}

// withEndsOf gives the plain newlines of replacement the line ends of the text that it replaces. A line that both have
// keeps its own. Any other takes that of the replaced line in its place, or of the last one, or else usual.
func withEndsOf(replaced, replacement, usual string) string {
	var inOrder []string
	byContent := map[string][]string{}
	for line := range strings.Lines(replaced) {
		if content, end := cutLineEnd(line); end != "" {
			inOrder, byContent[content] = append(inOrder, end), append(byContent[content], end)
		}
	}
	var result strings.Builder
	for line := range strings.Lines(replacement) {
		if len(inOrder) > 0 {
			usual, inOrder = inOrder[0], inOrder[1:]
		}
		content, end := cutLineEnd(line)
		switch own := byContent[content]; {
		case end != "\n":
		case len(own) > 0:
			end, byContent[content] = own[0], own[1:]
		default:
			end = usual
		}
		result.WriteString(content + end)
	}
	return result.String()
}
