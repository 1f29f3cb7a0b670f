package screen

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"mvdan.cc/sh/v3/syntax"

	"github.com/agent-runner/agent-runner/rpc"
)

const (
	maxDirs       = 8
	maxValueBytes = 4096
)

// A scope is what is known of one shell at one point of the string.
type scope struct {
	// dirs lists the shell's possible directories, or is nil for any. previous lists those of $OLDPWD.
	dirs, previous []string
	pushed         [][]string
	vars           map[string]word
	// funcs holds the functions that are defined on every branch that leads here.
	funcs map[string]function
	// args holds $1, $2 and so on, or is nil if they are not known.
	args  []word
	stdin input
}

type function struct {
	body     *syntax.Stmt
	exported bool
}

// An input is where stdin comes from. The zero value is a file.
type input struct {
	pipe bool
	text *word
}

func newScope(c *rpc.Command) *scope {
	s := &scope{vars: map[string]word{"HOME": literal(home), "TMPDIR": literal(tmp)}, funcs: map[string]function{}}
	for key, value := range c.Env {
		s.set(key, value)
	}
	if c.HasStdin() {
		s.stdin.text = &word{text: hole}
	}
	s.enter([]string{cwdOf(c)})
	s.previous = nil
	return s
}

// set notes a variable's likely value.
func (s *scope) set(name, value string) {
	if len(value) > maxValueBytes {
		value = hole
	}
	s.vars[name] = word{text: value}
}

func (s *scope) value(name string) word {
	if value, ok := s.vars[name]; ok && name != "_" {
		return value
	}
	if n, err := strconv.Atoi(name); err == nil && n >= 1 && n <= len(s.args) {
		return word{text: s.args[n-1].text}
	}
	if len(name) == 1 && strings.ContainsAny(name, "!$?#") { // These are always numbers, as in trap "kill $!".
		return literal("0")
	}
	return word{text: hole}
}

func (s *scope) enter(dirs []string) {
	s.previous, s.dirs = s.dirs, dirs
	s.set("PWD", hole)
	if len(dirs) == 1 {
		s.vars["PWD"] = literal(dirs[0])
	}
}

// fork returns the scope of a subshell, or of a branch.
func (w *walker) fork(s *scope) *scope {
	w.spend((len(s.vars) + len(s.funcs)) / 16)
	c := *s
	c.vars, c.funcs, c.pushed = maps.Clone(s.vars), maps.Clone(s.funcs), slices.Clip(s.pushed)
	return &c
}

// merge joins two branches: it leaves in s what holds whether the shell took the branch of s or that of other.
func (s *scope) merge(other *scope) {
	s.dirs, s.previous = unionDirs(s.dirs, other.dirs), unionDirs(s.previous, other.previous)
	if len(other.pushed) > len(s.pushed) {
		s.pushed = other.pushed
	}
	for name, value := range s.vars {
		if other.vars[name] != value {
			s.set(name, hole)
		}
	}
	for name := range other.vars {
		if _, both := s.vars[name]; !both {
			s.set(name, hole)
		}
	}
	maps.DeleteFunc(s.funcs, func(name string, _ function) bool { return other.funcs[name].body == nil })
	if !slices.Equal(s.args, other.args) {
		s.args = nil
	}
	s.stdin.pipe = s.stdin.pipe || other.stdin.pipe
}

// unionDirs returns the directories that are in a or b, or nil if those are unknown or too many.
func unionDirs(a, b []string) []string {
	both := slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
	if a == nil || b == nil || len(both) > maxDirs {
		return nil
	}
	return both
}
