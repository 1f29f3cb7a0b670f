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
	maxVariables     = 1000
)

// variables are those that an instruction can use.
type variables map[string]string

var errExpansion = errors.New("its variables expand to too much text")

func (v variables) checkSize() error {
	size := 0
	for key, value := range v {
		size += len(key) + len(value)
	}
	if size > maxVariableBytes || len(v) > maxVariables {
		return refuse("", "the stage has over %d variables, or too much text in them: over %d MiB", maxVariables, maxVariableBytes>>20)
	}
	return nil
}

// A ration gives out values until they are more than it has room for. A few lines could otherwise fill the daemon's memory.
type ration struct {
	variables
	room int
	// growth is the most that the patterns in a word can multiply its cost by.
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

var (
	// withPattern finds each expansion that matches a variable against a pattern, and literalPattern one whose pattern is plain text.
	withPattern    = regexp.MustCompile(`\$\{(.[^${}#%/:]*)[#%/]`)
	literalPattern = regexp.MustCompile(`^(\\[^${}]|[^${}'"\\\x60])*\}`)
)

// cost returns what the patterns in a word take, in bytes of output or steps of matching: some outright, and a factor for all the rest.
func (v variables) cost(word string) (outright, growth int) {
	growth = 1
	for _, at := range withPattern.FindAllStringSubmatchIndex(word, -1) {
		places := len(v[word[at[2]:at[3]]]) + 1
		if pattern := literalPattern.FindString(word[at[1]:]); pattern != "" {
			outright += places * len(pattern)
		} else {
			growth = min(growth*places, maxExpandedBytes)
		}
	}
	return outright, growth
}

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
		var outright int
		outright, r.growth = v.cost(word)
		r.room -= (len(word) + outright) * r.growth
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
