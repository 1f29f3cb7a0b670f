package screen

import (
	"maps"
	"path"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// call walks a simple command.
func (w *walker) call(cmd *syntax.CallExpr, s *scope) {
	argv := w.fields(cmd.Args, s)
	outer := map[string]word{}
	for _, a := range cmd.Assigns {
		outer[a.Name.Value] = s.value(a.Name.Value)
		w.assignWord(a.Name.Value, w.assigned(a, s), s)
	}
	if len(argv) == 0 {
		return
	}
	if f, ok := s.funcs[argv[0].text]; ok && argv[0].exact {
		w.invoke(f.body, argv[1:], s)
	} else {
		w.run(argv, s)
	}
	maps.Copy(s.vars, outer) // The assignments applied to that command only.
}

// run judges a builtin or a program.
func (w *walker) run(argv []word, s *scope) {
	w.depth++
	defer func() { w.depth-- }()
	if len(argv) == 0 || !w.spend(1+len(argv)/4) {
		return
	}
	if !builtins[argv[0].text] {
		w.exec(argv, s)
		return
	}
	w.block(argv, s)
	if !argv[0].exact {
		w.unknownProgram(argv[0])
	}
	w.executable(argv)
	w.builtin(argv, s)
}

// transparent lists the programs that only run another program, and so need no allowlist entry.
var transparent = setOf("nohup nice time")

// exec judges a command that runs as a program, bypassing any function or builtin of the same name.
func (w *walker) exec(argv []word, s *scope) {
	w.depth++
	defer func() { w.depth-- }()
	if len(argv) == 0 || !w.spend(1+len(argv)/4) {
		return
	}
	w.block(argv, s)
	if program := argv[0]; !program.exact {
		w.unknownProgram(program)
	} else if !transparent[program.text] {
		w.listed(program.text)
	}
	w.executable(argv)
	switch name := path.Base(argv[0].text); {
	case IsShell(name):
		w.shell(argv, w.fork(s))
	case name == "find":
		w.find(argv[1:], s)
	case wrappers[name] != nil:
		w.unwrap(name, argv[1:], w.fork(s))
	default:
		w.arguments(name, argv[1:], s)
	}
}

func (w *walker) listed(program string) {
	if e := w.Unlisted(program); e != nil {
		w.deny(withRule(e, ruleAllowlist, program))
	}
}

// unknownProgram judges a program's name that is not exact. For Rules.Blocked alone, a likely last name is enough, as in
// "$VENV/bin/python".
func (w *walker) unknownProgram(program word) {
	if !w.onlyBlocked || strings.ContainsAny(path.Base(program.text), hole+"*?[") {
		w.unknown(program, "is a program that cannot be known beforehand")
	}
}

// unknown judges a word that could run any program. It passes only the whole screen, and only if every program is
// allowed, without argument rules.
func (w *walker) unknown(what word, why string) {
	switch {
	case w.onlyBlocked:
		w.deny(fault.With(refusal(rpc.CodeCommandDenied, ruleUnknown, what.String(), "write it out", why), "argv0", what.String()))
	case !w.allows(rpc.AnyCommand):
		w.deny(fault.With(refusal(rpc.CodeCommandDenied, ruleUnknown, what.String(),
			`write it out (a script in single quotes), or allow any program with "*"`, why), "argv0", what.String()))
	case len(w.Executables) > 0:
		w.deny(refusal(rpc.CodeCommandDenied, ruleExecutable, what.String(), "write it out", why+", so policy.executables cannot be applied"))
	}
}

// RulesFor returns a program's rules. The rules for a bare name also apply to any path with that last name.
func RulesFor(executables map[string]rpc.Executable, program string) rpc.Executable {
	if rules, ok := executables[program]; ok {
		return rules
	}
	return executables[path.Base(program)]
}

// Violation says how an argument breaks its program's rules, or returns "".
func Violation(rules rpc.Executable, arg string) string { return violation(rules, literal(arg)) }

func violation(rules rpc.Executable, arg word) string {
	sure := arg.text
	if !arg.exact {
		sure = sure[:min(arg.sure, len(sure))]
	}
	starts := func(prefix string) bool { return strings.HasPrefix(sure, prefix) }
	mayStart := func(prefix string) bool { return !arg.exact && strings.HasPrefix(prefix, sure) }
	unlisted := rules.AllowArgs != nil && !slices.ContainsFunc(rules.AllowArgs, starts)
	switch {
	case slices.ContainsFunc(rules.DenyArgs, starts):
		return "starts with one of deny_args"
	case slices.ContainsFunc(rules.DenyArgs, mayStart) || unlisted && !arg.exact:
		return "cannot be known beforehand, and policy.executables has rules for it"
	case unlisted:
		return "starts with none of allow_args"
	}
	return ""
}

func (w *walker) executable(argv []word) {
	program := argv[0].text
	rules := RulesFor(w.Executables, program)
	if rules.SHA256 != "" {
		w.deny(fault.With(refusal(rpc.CodeCommandDenied, ruleExecutable, program, "run it as command.argv, or take its sha256 out of policy.executables",
			"is pinned by sha256, which cannot be enforced inside a string"), "argv0", program))
	}
	for _, arg := range argv[1:] {
		if why := violation(rules, arg); why != "" {
			e := refusal(rpc.CodeCommandDenied, ruleExecutable, arg.String(), "leave it out, or change policy.executables", "is an argument of "+program+" that "+why)
			w.deny(fault.With(fault.With(e, "argv0", program), "argument", e.Details["word"]))
			return
		}
	}
}

var blockedPrograms = setOf("sudo su kubectl mkfs iptables ip6tables systemctl passwd useradd userdel mount umount")

var anyOptions = grammar{}.compile()

// block applies the rules that refuse a command whatever the allowlists say.
func (w *walker) block(argv []word, s *scope) {
	name, args := path.Base(argv[0].text), argv[1:]
	refuse := func(r rule, word, hint, why string) {
		w.deny(fault.With(refusal(rpc.CodeBlocked, r, word, hint, why), "argv0", argv[0].String()))
	}
	if !w.onlyBlocked && isBlocked(name, argv[0].glob) {
		refuse(ruleProgram, argv[0].text, "do without it: a job has no privileges, and no host to manage", "is blocked, whatever is allowed")
	}
	for _, entry := range w.Blocked {
		if matchesEntry(strings.Fields(entry), name, args) {
			refuse(ruleOperator, entry, "do without it, or have the operator change autonomy.blocked_commands", "is blocked by the operator")
		}
	}
	if w.onlyBlocked {
		return
	}
	switch name {
	case "dd":
		if i := slices.IndexFunc(args, func(arg word) bool { return strings.HasPrefix(arg.text, "if=") }); i >= 0 {
			refuse(ruleDD, args[i].String(), "copy with cp or head -c", "is blocked as an argument of dd")
		}
	case "chmod":
		if operands := anyOptions.parse(args).operands; len(operands) > 0 && opensToAll(operands[0].text) {
			refuse(ruleChmod, operands[0].text, "use a narrower mode, such as 755 or +x", "is blocked as a mode for chmod")
		}
	case "rm":
		if target, found := w.removedOutside(anyOptions.parse(args), s.dirs); found {
			refuse(ruleRemove, target.String(), "name the workspace, or something inside it or inside /tmp, /dev/shm or $HOME",
				"is blocked as the target of a recursive rm: it is not in the workspace, nor below /tmp, /dev/shm or $HOME")
		}
	}
}

func isBlocked(name string, glob bool) bool {
	if glob && strings.Trim(name, "*?") != "" {
		for program := range blockedPrograms {
			if matches, _ := path.Match(name, program); matches { // A bad pattern matches nothing.
				return true
			}
		}
	}
	return blockedPrograms[name] || strings.HasPrefix(name, "mkfs.") || strings.HasPrefix(name, "iptables-")
}

// MatchWildcard reports whether text equals pattern or, if pattern ends in *, starts with the rest of pattern.
func MatchWildcard(pattern, text string) bool {
	prefix, open := strings.CutSuffix(pattern, "*")
	return text == pattern || open && strings.HasPrefix(text, prefix)
}

// matchesEntry reports whether a command matches the words of an entry in Rules.Blocked.
func matchesEntry(entry []string, name string, args []word) bool {
	if len(entry) == 0 || !MatchWildcard(path.Base(entry[0]), name) {
		return false
	}
	wanted := entry[1:]
	for _, arg := range args {
		if len(wanted) > 0 && MatchWildcard(wanted[0], arg.text) {
			wanted = wanted[1:]
		}
	}
	return len(wanted) == 0
}

// opensToAll reports whether a mode is 777, in digits or in letters.
func opensToAll(mode string) bool {
	if digits := strings.TrimLeft(mode, "=+"); strings.Trim(digits, "01234567") == "" {
		return strings.HasSuffix(digits, "777")
	}
	granted := 0
	for clause := range strings.SplitSeq(mode, ",") {
		i := strings.IndexAny(clause, "+=")
		if i < 0 || strings.Contains(clause, "-") {
			return false
		}
		granted |= modeBits(clause[:i]) & modeBits(clause[i:])
	}
	return granted == 0o777
}

var modeLetters = map[rune]int{'u': 0o700, 'g': 0o070, 'o': 0o007, 'a': 0o777, 'r': 0o444, 'w': 0o222, 'x': 0o111}

func modeBits(letters string) (bits int) {
	for _, letter := range letters {
		bits |= modeLetters[letter]
	}
	return bits
}

func (w *walker) removedOutside(p parsed, dirs []string) (target word, found bool) {
	recursive := slices.ContainsFunc(p.options, func(o option) bool {
		return o.flag == "-r" || o.flag == "-R" || strings.HasPrefix(o.flag, "--r") // rm accepts abbreviations.
	})
	for _, target := range p.operands {
		if recursive && w.always(target, dirs, func(_, to string) bool { return rootOf(to) == "" || to != workspace && rootOf(to) == to }) {
			return target, true
		}
	}
	return word{}, false
}

func (w *walker) blockDevice(target word, reads bool, s *scope) {
	if !w.onlyBlocked && w.always(target, s.dirs, func(_, to string) bool {
		return within(to, "/dev") && rootOf(to) == "" && !isStream(to) && (!reads || !sources[to])
	}) {
		w.deny(refusal(rpc.CodeBlocked, ruleDevice, target.String(), "redirect to a file, /dev/null or a standard stream",
			"is blocked in a redirection: it is a device"))
	}
}
