package screen

import (
	"errors"
	"maps"
	"path"
	"runtime"
	"strconv"
	"strings"

	"mvdan.cc/sh/v3/syntax"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

var (
	bourneShells = setOf("sh bash rbash dash ash hush zsh ksh ksh93 mksh lksh oksh yash posh bash-static zsh-static")
	otherShells  = setOf("csh tcsh fish nu elvish xonsh pwsh powershell")
)

// IsShell reports whether a program's name is that of a shell.
func IsShell(name string) bool { return bourneShells[name] || otherShells[name] }

// script walks text that runner, such as eval or sh -c, executes as commands.
func (w *walker) script(runner string, text word, s *scope) {
	// For Rules.Blocked alone, a script's likely text is enough, if the walk finds each program in it named.
	if !text.exact && !text.filled && !w.onlyBlocked && !w.splices(runner, text, s) {
		w.unknownScript(runner, text)
	}
	if !w.spend(1 + len(text.text)/8) {
		return
	}
	file, err := parse(text.text)
	switch {
	case err == nil:
		w.stmts(file.Stmts, s)
	case text.exact || text.filled:
		w.deny(syntaxError(err, runner))
	case w.onlyBlocked:
		w.unknownScript(runner, text)
	}
}

func (w *walker) unknownScript(runner string, text word) {
	w.unknown(text, "is a script for "+runner+" that cannot be known beforehand")
}

func (w *walker) postpone(runner string, text word, s *scope) {
	w.postponed = append(w.postponed, postponed{at: w.fork(s), runner: runner, script: text})
}

// joined joins arguments into one script, as eval does.
func joined(args []word) word {
	script, texts := literal(""), make([]string, len(args))
	for i, arg := range args {
		texts[i] = arg.text
		if !arg.exact && script.exact {
			script.exact, script.node = false, arg.node
		}
	}
	script.text = strings.Join(texts, " ")
	return script
}

// shellFlags returns the letters of a shell's options, and the operands that follow the options.
func (w *walker) shellFlags(args []word, s *scope) (letters string, operands []word) {
	for len(args) > 0 {
		option, values := args[0].text, 0
		switch {
		case option == "--" || option == "-":
			return letters, args[1:]
		case option == "--version" || option == "--help":
			letters += "n"
		case option == "--rcfile" || option == "--init-file":
			values = 1
			if len(args) > 1 {
				w.scriptFile(option, args[1], s)
			}
		case strings.HasPrefix(option, "--"):
		case strings.HasPrefix(option, "-"):
			letters, values = letters+option, strings.Count(strings.ToLower(option), "o")
		case strings.HasPrefix(option, "+"): // + switches an option off, except for c.
			letters, values = strings.ReplaceAll(letters+option, "n", ""), strings.Count(strings.ToLower(option), "o")
		default:
			return letters, args
		}
		args = args[min(1+values, len(args)):]
	}
	return letters, nil
}

// shell walks what a child shell would run. s is the child's own scope.
func (w *walker) shell(argv []word, s *scope) {
	name := path.Base(argv[0].text)
	letters, operands := w.shellFlags(argv[1:], s)
	maps.DeleteFunc(s.funcs, func(_ string, f function) bool { return !f.exported || name != "bash" })
	s.args = nil
	switch {
	case strings.Contains(letters, "c") && len(operands) > 0:
		if otherShells[name] {
			w.unknown(operands[0], "is a script for "+name+", which is not read as Bash")
			return
		}
		if len(operands) > 2 {
			s.args = operands[2:]
		}
		w.script(name, operands[0], s)
	case len(operands) > 0 && !strings.Contains(letters, "s"):
		w.scriptFile(name, operands[0], s)
		w.arguments("", operands[1:], s)
	case !strings.Contains(letters, "n") || strings.Contains(letters, "i"): // -n only checks the syntax
		w.scriptOnStdin(name, s)
	}
}

func (w *walker) scriptFile(runner string, file word, s *scope) {
	switch {
	case isStdin(file.text):
		w.scriptOnStdin(runner, s)
	case isDescriptor(file.text):
		w.blockPipedShell(runner)
	default:
		w.path(file, s.dirs)
	}
}

func (w *walker) scriptOnStdin(runner string, s *scope) {
	switch in := s.stdin; {
	case in.pipe:
		w.blockPipedShell(runner)
	case in.text != nil && otherShells[runner]:
		w.unknown(*in.text, "is a script for "+runner+", which is not read as Bash")
	case in.text != nil:
		s.stdin = input{}
		w.script(runner, *in.text, s)
	}
}

func (w *walker) blockPipedShell(runner string) {
	w.deny(refusal(rpc.CodeBlocked, rulePipedShell, runner, "write the commands into the string itself, or save the script to a file first",
		"is blocked: it would read its script from a pipe"))
}

const maxFrames = 20_000

var errTooDeep = errors.New("nested too deeply")

// A source is the parser's input, and fails once the parser has recursed too deeply. The parser has no limit of its
// own, and a long run of brackets would overflow the stack, which is fatal.
type source struct{ text *strings.Reader }

func newSource(text string) source {
	return source{strings.NewReader(strings.ReplaceAll(text, hole, unknownVariable))}
}

func (s source) Read(p []byte) (int, error) {
	if runtime.Callers(maxFrames, make([]uintptr, 1)) > 0 {
		return 0, errTooDeep
	}
	return s.text.Read(p[:min(len(p), 1024)])
}

// unknownVariable is the expansion that stands for a hole in the parser's input.
const unknownVariable = "${_}"

func parse(text string) (*syntax.File, error) { return syntax.NewParser().Parse(newSource(text), "") }

// syntaxError describes a parse error in the command string or, if runner is not empty, in a script given to runner.
func syntaxError(err error, runner string) *rpc.Error {
	if errors.Is(err, errTooDeep) {
		return tooComplex()
	}
	var at syntax.Pos
	if e, ok := errors.AsType[syntax.ParseError](err); ok {
		at = e.Pos
	} else if e, ok := errors.AsType[syntax.LangError](err); ok {
		at = e.Pos
	}
	if runner != "" {
		runner = " of the script for " + runner
	}
	e := fault.Invalid("command.shell", "syntax error at line %d, column %d%s: %s",
		at.Line(), at.Col(), runner, strings.TrimPrefix(err.Error(), at.String()+": "))
	e.Hint = "the string is read as Bash: check its quotes and brackets"
	e.Details["rule"] = string(ruleSyntax)
	return fault.With(fault.With(e, "line", strconv.Itoa(int(at.Line()))), "column", strconv.Itoa(int(at.Col())))
}
