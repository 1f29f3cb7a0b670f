package build

import (
	"errors"
	"maps"
	"regexp"
	"slices"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/shell"
)

const (
	// maxExpandedBytes bounds what the words of one instruction can become, and maxVariableBytes all variables of a stage.
	maxExpandedBytes = 4 << 20
	maxVariableBytes = 1 << 20
)

// variables are those that an instruction can use.
type variables map[string]string

var errExpansion = errors.New("its variables expand to too much text")

func (v variables) checkSize() error {
	size := 0
	for key, value := range v {
		size += len(key) + len(value)
	}
	if size > maxVariableBytes {
		return errExpansion
	}
	return nil
}

// A ration gives out values until they are more than it has room for. A few lines could otherwise fill the daemon's memory.
type ration struct {
	variables
	room int
	// growth is the most that the replacements in a word can multiply its length by.
	growth int
}

func (r *ration) Keys() []string { return slices.Collect(maps.Keys(r.variables)) }

func (r *ration) Get(key string) (string, bool) {
	value, found := r.variables[key]
	r.room -= len(value) * r.growth
	if r.room < 0 {
		return "", false
	}
	return value, found
}

var replacesAll = regexp.MustCompile(`\$\{([^${}/]*)//`)

// expander returns the expansion of one instruction's words.
func (v variables) expander(escape rune) instructions.SingleWordExpander {
	return v.expandWith(shell.NewLex(escape))
}

// rawExpander is like expander, for here-documents, which keep their quotes.
func (v variables) rawExpander() instructions.SingleWordExpander {
	lexer := shell.NewLex('\\')
	lexer.SkipProcessQuotes = true
	return v.expandWith(lexer)
}

func (v variables) expandWith(lexer *shell.Lex) instructions.SingleWordExpander {
	r := &ration{variables: v, room: maxExpandedBytes}
	return func(word string) (string, error) {
		r.growth = 1
		for _, match := range replacesAll.FindAllStringSubmatch(word, -1) {
			r.growth = min(r.growth*(len(v[match[1]])+1), maxExpandedBytes)
		}
		r.room -= len(word) * r.growth
		expanded, _, err := lexer.ProcessWord(word, r)
		switch {
		case r.room < 0:
			return "", errExpansion
		case err != nil:
			return "", refuse("", "%v", err)
		}
		return expanded, nil
	}
}

// declare carries out an ARG. Its default may use the variables that are visible, and its value goes into each of those and of into.
func (b *build) declare(c *instructions.ArgCommand, visible, into variables) (err error) {
	expand := visible.expander(b.file.escape)
	for _, arg := range c.Args {
		value, known := b.params.Args[arg.Key]
		delete(b.unused, arg.Key)
		switch {
		case known:
		case arg.Value != nil:
			if value, err = expand(*arg.Value); err != nil {
				return err
			}
		default:
			if value, known = b.globals[arg.Key]; !known {
				continue
			}
		}
		visible[arg.Key], into[arg.Key] = value, value
	}
	return visible.checkSize()
}
