package screen

import (
	"strings"

	"mvdan.cc/sh/v3/syntax"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

var lookupVariables = setOf("PATH BASH_ENV BASH_CMDS BASH_ALIASES")

// controlsLookup reports whether a variable changes what a command's name runs.
func controlsLookup(name string) bool {
	return lookupVariables[name] || strings.HasPrefix(name, "BASH_FUNC_")
}

// protects reports whether the string may not change a variable. PATH and LD_* change which file a name runs, but hide
// no name from Rules.Blocked.
func (w *walker) protects(name string) bool {
	if name == "PATH" || strings.HasPrefix(name, "LD_") {
		return !w.onlyBlocked
	}
	return controlsLookup(name)
}

// assign judges and records any way of setting or unsetting a variable. name may have a subscript.
func (w *walker) assign(name, value string, s *scope) {
	w.subscripts(name, s)
	name, _, indexed := strings.Cut(name, "[")
	w.tainted[name] = true
	switch {
	case w.protects(name):
		w.deny(fault.With(refusal(rpc.CodeEnvDenied, ruleVariable, name,
			"name the program by its path, or set the variable in command.env, with policy.allowed_env",
			"may not be changed, since it redirects what is run"), "key", name))
	case strings.Contains(name, hole):
		// A computed name, as in export $(cat .env), can do no more than source .env.
		if !w.allows("source") {
			w.deny(refusal(rpc.CodeEnvDenied, ruleVariable, name, `write the name out, or allow "source"`,
				"is a variable whose name cannot be known beforehand"))
		}
	case indexed:
		s.set(name, hole)
	case name == "PS4": // Bash expands PS4 before each command under set -x.
		w.reread(value, w.fork(s))
	default:
		s.set(name, value)
	}
}

// assigned expands the right side of an assignment.
func (w *walker) assigned(a *syntax.Assign, s *scope) word {
	w.arithmetic(a.Index, s)
	value := w.text(a.Value, s)
	if a.Array != nil {
		for _, element := range a.Array.Elems {
			w.arithmetic(element.Index, s)
			w.text(element.Value, s)
		}
	}
	if a.Array != nil || a.Index != nil || a.Append {
		return word{text: hole}
	}
	return value
}

func (w *walker) declClause(cmd *syntax.DeclClause, s *scope) {
	argv := []word{literal(cmd.Variant.Value)}
	for _, a := range cmd.Args {
		switch {
		case a.Name == nil:
			argv = append(argv, w.fields([]*syntax.Word{a.Value}, s)...)
		case a.Naked:
			w.arithmetic(a.Index, s)
			argv = append(argv, literal(a.Name.Value))
		default:
			argv = append(argv, word{text: a.Name.Value + "=" + w.assigned(a, s).text, sure: len(a.Name.Value) + 1})
		}
	}
	w.run(argv, s)
}

// declare judges the builtins export, declare, typeset, local and readonly.
func (w *walker) declare(argv []word, s *scope) {
	marksOnly, flags := argv[0].text == "export" || argv[0].text == "readonly", ""
	for _, arg := range argv[1:] {
		name, value, assigns := strings.Cut(arg.text, "=")
		switch {
		case strings.HasPrefix(name, "-") || strings.HasPrefix(name, "+"):
			flags += name
		case strings.ContainsAny(flags, "fF"):
			if f, ok := s.funcs[name]; ok {
				s.funcs[name] = function{body: f.body, exported: true}
			}
		case strings.Contains(flags, "n") && !marksOnly: // A nameref lets its target be set.
			if !assigns {
				value = hole
			}
			w.assign(value, hole, s)
			w.assign(name, hole, s)
		case assigns:
			if strings.Contains(flags, "i") {
				w.subscripts(value, s)
			} else if strings.ContainsAny(flags, "aA") && strings.HasPrefix(value, "(") {
				w.reread(value, s)
			}
			w.assign(strings.TrimSuffix(name, "+"), value, s)
		case strings.Contains(name, hole) || !marksOnly && !strings.Contains(flags, "p"):
			w.assign(name, hole, s)
		}
	}
}

var arithmeticAssignments = setOf("= += -= *= /= %= &= |= ^= <<= >>= ++ --")

// arithmetic walks a node that holds arithmetic, for its substitutions and assignments.
func (w *walker) arithmetic(node syntax.Node, s *scope) {
	if node == nil {
		return
	}
	assigns := func(op string, x syntax.ArithmExpr) {
		if target, ok := x.(*syntax.Word); ok && arithmeticAssignments[op] && len(target.Parts) == 1 {
			if element, ok := target.Parts[0].(*syntax.ParamExp); ok && element.Index != nil && element.Param != nil {
				w.assign(element.Param.Value, hole, s)
			} else if name := target.Lit(); name != "" {
				w.assign(name, hole, s)
			}
		}
	}
	syntax.Walk(node, func(node syntax.Node) bool {
		switch node := node.(type) {
		case *syntax.BinaryArithm:
			assigns(node.Op.String(), node.X)
		case *syntax.UnaryArithm:
			assigns(node.Op.String(), node.X)
		case *syntax.Word:
			text := w.text(node, s).text
			w.reread(text, s) // Single quotes do not stop expansion in arithmetic.
			w.subscripts(s.value(text).text, s)
			if name, rest, ok := strings.Cut(text, "="); ok && !strings.HasPrefix(rest, "=") && syntax.ValidName(strings.TrimSpace(name)) {
				w.assign(strings.TrimSpace(name), hole, s) // let "x = 1"
			}
			return false
		}
		return w.spend(1)
	})
}

// subscripts walks the subscript in a variable's name, because Bash runs the substitution in a[$(...)].
func (w *walker) subscripts(text string, s *scope) {
	if _, subscript, ok := strings.Cut(text, "["); ok {
		w.reread(subscript, s)
	}
}

// reread walks text that Bash expands once more.
func (w *walker) reread(text string, s *scope) {
	if !strings.ContainsAny(text, "$`") || !w.spend(len(text)/8) {
		return
	}
	if node, err := syntax.NewParser().Document(newSource(text)); err == nil {
		w.join(node, inDocument, s)
	}
}

// A splice is a variable that is expanded into a script, as in trap "rm -r $dir" EXIT. The variable cannot inject a
// command if every value that the string gives it is a plain word.
type splice struct {
	variable, runner string
	script           word
}

const setByBash = "_ REPLY OPTARG MAPFILE PWD OLDPWD BASH_REMATCH BASH_COMMAND BASH_ARGV0"

const maxPlainWordBytes = 256

// isPlainWord reports whether a shell would read text as a single word, with no quoting, substitution or operator.
func isPlainWord(text string) bool {
	return text != "" && len(text) <= maxPlainWordBytes && strings.Trim(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-+.,:/@%*") == ""
}

// assignWord is like assign, but does not taint the variable if the value is a plain word that is written out.
func (w *walker) assignWord(name string, value word, s *scope) {
	before := w.tainted[name]
	w.assign(name, value.text, s)
	if names, plain := variablesIn(value.node); isPlainWord(value.text) && (value.exact || plain && len(names) == 0) {
		w.tainted[name] = before
	}
}

// variablesIn returns the variables in a word, and whether it has no other expansion.
func variablesIn(node *syntax.Word) (names []string, plain bool) {
	if node == nil {
		return nil, false
	}
	for part := range syntax.Preorder(node) {
		switch part := part.(type) {
		case *syntax.Word, *syntax.Lit, *syntax.SglQuoted, *syntax.DblQuoted:
		case *syntax.ParamExp:
			if !isPlain(part) || part.Exp != nil {
				return nil, false
			}
			names = append(names, part.Param.Value)
		default:
			return nil, false
		}
	}
	return names, true
}

// splices reports whether a script is written out, except for variables whose values have been plain words so far. It
// records those variables for checkSplices.
func (w *walker) splices(runner string, script word, s *scope) bool {
	names, plain := variablesIn(script.node)
	if !plain || script.glob || w.text(script.node, s).text != script.text {
		return false
	}
	blank := w.fork(s)
	for _, name := range names {
		if value := s.value(name); !value.exact {
			if !isPlainWord(value.text) || !syntax.ValidName(name) {
				return false
			}
			blank.set(name, hole)
			w.spliced = append(w.spliced, splice{name, runner, script})
		}
	}
	// Walk the script once without the values, so that none of them can name a program.
	w.script(runner, word{text: w.text(script.node, blank).text, filled: true}, blank)
	return true
}

func (w *walker) checkSplices() {
	for _, s := range w.spliced {
		if w.tainted[s.variable] {
			w.unknownScript(s.runner, s.script)
		}
	}
}
