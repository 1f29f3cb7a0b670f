// Package screen judges a command string by its Bash syntax tree, without running any of it. The screen is a guard
// rail, not a boundary: it sees neither files nor what programs print.
//
// The entry points are [Check], and [CheckBlocked] for a string that is otherwise not screened.
package screen

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// Rules say what a command string may do.
type Rules struct {
	// Unlisted returns the refusal of a program that the allowlists lack, or nil.
	Unlisted func(program string) *rpc.Error
	// Executables is the request's policy.executables.
	Executables map[string]rpc.Executable
	// Blocked extends the fixed list of blocked programs. An entry is a program's name, optionally followed by
	// arguments that the command must have, in that order, to be blocked. A word may end in *.
	Blocked       []string
	WorkspaceOnly bool
	// OwnPath, unless empty, is a second path of the workspace.
	OwnPath string
}

// A rule is the name that a refusal carries in details.rule.
type rule string

const (
	ruleAllowlist  rule = "allowed_commands"
	ruleUnknown    rule = "unknown_program"
	ruleExecutable rule = "executables"
	ruleVariable   rule = "protected_variable"
	ruleProgram    rule = "blocked_program"
	ruleOperator   rule = "blocked_commands"
	ruleDD         rule = "dd_if"
	ruleChmod      rule = "chmod_777"
	ruleRemove     rule = "recursive_rm"
	ruleDevice     rule = "device_redirection"
	rulePipedShell rule = "piped_shell"
	rulePath       rule = "workspace_only"
	ruleSyntax     rule = "syntax"
	ruleComplexity rule = "complexity"
)

// Bounds on the work for one string, each far above what real ones need.
const (
	maxDepth = 64
	maxSteps = 200_000
)

// A walker traverses the syntax tree of one command string, and those of the scripts inside it.
type walker struct {
	Rules
	// onlyBlocked switches off every rule but Blocked, and those that refuse what would hide a program from it.
	onlyBlocked bool
	// pathDenial is the first refusal by a path rule. denied is the first by any other rule, and takes precedence.
	pathDenial, denied *rpc.Error
	depth, steps       int
	// postponed is code that runs at a time that the string does not show.
	postponed []postponed
	called    map[*syntax.Stmt]bool // function bodies: true while one is being walked
	returns   int
	// tainted holds the variables that may get a value other than a plain word. No splice may use them.
	tainted set
	spliced []splice
}

// Check returns why c.Shell may not run, or nil. The code is request.invalid if it is not Bash.
func Check(c *rpc.Command, rules Rules) *rpc.Error { return (&walker{Rules: rules}).check(c) }

// CheckBlocked is like Check, with blocked as Rules.Blocked and no other rule. It refuses a string whose programs it
// cannot name, since one of them might be blocked.
func CheckBlocked(c *rpc.Command, blocked []string) *rpc.Error {
	w := &walker{Rules: Rules{Blocked: blocked, Unlisted: func(string) *rpc.Error { return nil }}, onlyBlocked: true}
	denial := w.check(c)
	if denial != nil && denial.Details["rule"] != string(ruleOperator) {
		denial.Hint += "; the operator's autonomy.blocked_commands cannot be applied otherwise"
	}
	return denial
}

func (w *walker) check(c *rpc.Command) *rpc.Error {
	w.called, w.tainted = map[*syntax.Stmt]bool{}, setOf(setByBash)
	file, err := parse(c.Shell)
	if err != nil {
		return syntaxError(err, "")
	}
	for _, key := range slices.Sorted(maps.Keys(c.Env)) {
		// The request's PATH does not choose the program of command.argv either.
		if controlsLookup(key) && !w.allows(rpc.AnyCommand) {
			w.deny(fault.With(refusal(rpc.CodeEnvDenied, ruleVariable, key, `leave it out, or allow any program with "*"`,
				"in command.env would change what the names in command.shell run"), "key", key))
		}
	}
	w.checkLogin(c)
	w.checkCwd(c)
	s := newScope(c)
	w.stmts(file.Stmts, s)
	w.walkPostponed(s)
	w.checkSplices()
	return cmp.Or(w.denied, w.pathDenial)
}

// checkLogin counts a login shell as source: it runs a profile in $HOME, which an earlier command may have written.
func (w *walker) checkLogin(c *rpc.Command) {
	if c.Login && !w.allows("source") {
		w.deny(refusal(rpc.CodeCommandDenied, ruleAllowlist, "command.login", `leave it out, or allow "source"`,
			"would run the profiles, whose programs cannot be known beforehand"))
	}
}

func (w *walker) allows(program string) bool { return w.Unlisted(program) == nil }

func (w *walker) deny(e *rpc.Error) { w.denied = cmp.Or(w.denied, e) }

// spend counts work against the bounds, and reports whether the walk should go on.
func (w *walker) spend(steps int) bool {
	w.steps += steps
	if w.denied == nil && (w.steps > maxSteps || w.depth > maxDepth) {
		w.deny(tooComplex())
	}
	return w.denied == nil
}

func tooComplex() *rpc.Error {
	return refusal(rpc.CodeCommandDenied, ruleComplexity, "command.shell", "split it up, or put it into a script file",
		"is nested too deeply, or expands too far, to be screened")
}

// refusal makes an error whose message starts with the word and ends with the rule.
func refusal(code rpc.Code, r rule, word, hint, why string) *rpc.Error {
	word = visible(word)
	return withRule(fault.New(code, hint, "%.200q %s", word, why), r, word)
}

func withRule(e *rpc.Error, r rule, word string) *rpc.Error {
	e.Message = fault.Clip(e.Message + " (rule " + string(r) + ")")
	return fault.With(fault.With(e, "rule", string(r)), "word", word)
}

type set map[string]bool

func setOf(names string) set {
	s := set{}
	for name := range strings.FieldsSeq(names) {
		s[name] = true
	}
	return s
}
