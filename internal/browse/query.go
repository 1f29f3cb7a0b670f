package browse

import (
	"path"
	"regexp"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/agent-runner/agent-runner/internal/fstree"
)

// A Query says which lines a search is for.
type Query struct {
	// Pattern is in RE2's syntax, or plain text if Fixed is set.
	Pattern           string
	Fixed, IgnoreCase bool
	// Include, unless empty, has globs for the files to search.
	Include []string
	// Limit is the most matches, and zero for the default.
	Limit int
}

// Check returns a *FieldError for a Query that Grep would refuse.
func (q Query) Check() error {
	_, err := newSearch(Place{}, q)
	return err
}

func compile(q Query) (*regexp.Regexp, error) {
	if q.Pattern == "" || len(q.Pattern) > maxPattern {
		return nil, invalid("pattern", "give the text to look for", "must have from 1 to %d bytes", maxPattern)
	}
	expression := q.Pattern
	if q.Fixed {
		expression = regexp.QuoteMeta(expression)
	}
	if q.IgnoreCase {
		expression = "(?i)" + expression
	}
	pattern, err := regexp.Compile(expression)
	if err != nil {
		return nil, invalid("pattern", "the syntax is RE2's; set fixed (--fixed) to look for plain text", "%v", err)
	}
	return pattern, nil
}

func globs(patterns []string) (include fstree.Globs, _ error) {
	const hint = "give globs such as *.go or src/**/*.{ts,tsx}"
	if len(patterns) > maxGlobs {
		return nil, invalid("include", hint, "has more than %d globs", maxGlobs)
	}
	for _, pattern := range patterns {
		// The matcher tries every combination of the braces on every path.
		if len(pattern) > maxPattern || strings.Count(pattern, "{") > 2 || strings.Count(pattern, ",") > 30 {
			return nil, invalid("include", "split it into several", "%q is too long, or has too many alternatives", pattern)
		}
		if pattern == "" || path.IsAbs(pattern) || !doublestar.ValidatePattern(pattern) {
			return nil, invalid("include", hint, "%q is not a relative glob", pattern)
		}
		if !strings.Contains(pattern, "/") {
			pattern = "**/" + pattern
		}
		include = append(include, path.Clean(pattern))
	}
	return include, nil
}
