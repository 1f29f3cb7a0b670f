package build

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/oci"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// maxTextBytes bounds a Dockerfile, and its .dockerignore.
	maxTextBytes    = 1 << 20
	maxInstructions = 2000
	maxStages       = 100
)

// A dockerfile is one that has been parsed.
type dockerfile struct {
	globalArgs []instructions.ArgCommand
	stages     []instructions.Stage
	escape     rune
	// checked has the places of the stages that check has seen.
	checked map[int]bool
}

// plainText returns a file as an editor on Linux would have saved it.
func plainText(saved []byte) []byte {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), saved) // Malformed input is replaced.
	return bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))
}

func parse(saved []byte) (*dockerfile, error) {
	text := plainText(saved)
	if before, _, found := bytes.Cut(text, []byte{0}); found {
		return nil, atLine(1+bytes.Count(before, []byte("\n")), refuse("save it as UTF-8", "it has a NUL byte"))
	}
	if trimmed := bytes.TrimSpace(text); bytes.Contains(trimmed, []byte("\r")) && !bytes.Contains(trimmed, []byte("\n")) {
		return nil, atLine(1, refuse("save it with LF or CRLF", "its lines end in CR alone"))
	}
	parsed, err := parser.Parse(bytes.NewReader(text))
	if err != nil {
		return nil, explainParse(err)
	}
	if len(parsed.AST.Children) > maxInstructions {
		return nil, fault.TooLarge("dockerfile", maxInstructions, "instructions")
	}
	for _, n := range parsed.AST.Children { // A comment may be in any encoding. A record could not hold such a command.
		if !utf8.ValidString(n.Original) || slices.ContainsFunc(n.Heredocs, func(h parser.Heredoc) bool { return !utf8.ValidString(h.Content) }) {
			return nil, atLine(n.StartLine, refuse("save it as UTF-8", "it is not valid UTF-8"))
		}
	}
	f := &dockerfile{escape: parsed.EscapeToken, checked: map[int]bool{}}
	if f.stages, f.globalArgs, err = instructions.Parse(parsed.AST, nil); err != nil {
		return nil, explainParse(err)
	}
	if len(f.stages) > maxStages {
		return nil, fault.TooLarge("dockerfile", maxStages, "stages")
	}
	if len(f.stages) == 0 {
		return nil, atLine(parsed.AST.EndLine, refuse("", "there is no FROM"))
	}
	return f, nil
}

func explainParse(err error) error {
	if located, ok := errors.AsType[*parser.LocationError](err); ok && len(located.Locations) > 0 {
		var hint string
		if strings.Contains(located.Error(), "unterminated heredoc") {
			hint = "the line that ends it must have only its word, with no space before or after"
		}
		return atLine(lineOf(located.Locations[0]), refuse(hint, "%v", located))
	}
	return fault.Invalid("dockerfile", "%v", err)
}

// refuse returns the error for an instruction that cannot be carried out as it is written.
func refuse(hint, format string, args ...any) error {
	return fault.With(fault.New(rpc.CodeInvalid, hint, format, args...), "field", "dockerfile")
}

func lineOf(location []parser.Range) int {
	if len(location) == 0 {
		return 1
	}
	return max(location[0].Start.Line, 1)
}

// at gives an error an instruction's line, unless it is nil or has a line.
func at(c instructions.Command, err error) error { return atLine(lineOf(c.Location()), err) }

func atLine(line int, err error) error {
	if err == nil {
		return nil
	}
	e := fault.From(err, rpc.CodeBuildFailed, "")
	if e.Details["line"] != "" {
		return e
	}
	located := fault.New(e.Code, e.Hint, "Dockerfile, line %d: %s", line, e.Message)
	maps.Copy(located.Details, e.Details)
	return fault.With(located, "line", strconv.Itoa(line))
}

// target returns the place of the stage with a name, or for "" that of the last.
func (f *dockerfile) target(name string) (int, error) {
	if name == "" {
		return len(f.stages) - 1, nil
	}
	if i := lastNamed(f.stages, name); i >= 0 {
		return i, nil
	}
	return 0, fault.Invalid("target", "the Dockerfile has no stage %.80q", name)
}

// baseOf returns the place of the stage that a stage begins with, or -1 if that is an image. It follows check.
func (f *dockerfile) baseOf(i int) int {
	return lastNamed(f.stages[:i], f.stages[i].BaseName)
}

func lastNamed(stages []instructions.Stage, name string) int {
	for i, s := range slices.Backward(stages) {
		if strings.EqualFold(s.Name, name) {
			return i
		}
	}
	return -1
}

// sourceOf is like baseOf, for a COPY --from in a stage.
func (f *dockerfile) sourceOf(i int, from string) (int, error) {
	source := lastNamed(f.stages[:i], from)
	isStage := lastNamed(f.stages, from) >= 0
	if number, err := strconv.Atoi(from); err == nil {
		source, isStage = number, true
	}
	if isStage && (source < 0 || source >= i) {
		return 0, refuse("", "--from=%s names no stage before this one", from)
	}
	return source, nil
}

// check refuses what we lack in a stage and in those that it needs, before any step runs. It expands their FROM.
func (f *dockerfile) check(i int, globals variables) error {
	if i < 0 || f.checked[i] {
		return nil
	}
	f.checked[i] = true
	s := &f.stages[i]
	if err := f.expandFrom(s, globals); err != nil {
		return atLine(lineOf(s.Location), err)
	}
	if err := f.check(f.baseOf(i), globals); err != nil {
		return err
	}
	for _, c := range s.Commands {
		err := lacked(c)
		if copying, ok := c.(*instructions.CopyCommand); ok && err == nil && copying.From != "" {
			var source int
			if source, err = f.sourceOf(i, copying.From); err == nil {
				err = f.check(source, globals)
			}
		}
		if err != nil {
			return at(c, err)
		}
	}
	return nil
}

func (f *dockerfile) expandFrom(s *instructions.Stage, globals variables) error {
	expand := globals.expander(f.escape)
	base, errBase := expand(s.BaseName)
	platform, errPlatform := expand(s.Platform)
	switch err := cmp.Or(errBase, errPlatform); {
	case err != nil:
		return err
	case base == "":
		return refuse("give its ARG a value", "FROM %s names no image", s.BaseName)
	case platform != "" && platform != "linux" && !strings.HasPrefix(platform+"/", oci.Platform+"/") && platform != machines[runtime.GOARCH]:
		return refuse("", "FROM asks for the platform %s, and this host is %s", platform, oci.Platform)
	}
	s.BaseName = base
	return nil
}

// machines has the other name of each platform.
var machines = map[string]string{"amd64": "linux/x86_64", "arm64": "linux/aarch64"}

// lacked returns the refusal of an instruction that uses what we lack, or nil.
func lacked(command instructions.Command) error {
	lacks := func(what, hint string) error { return refuse(hint, "%s is not supported", what) }
	switch c := command.(type) {
	case *instructions.OnbuildCommand:
		return lacks("ONBUILD", "put the instruction into the Dockerfiles that use this image")
	case *instructions.RunCommand:
		switch i := slices.IndexFunc(c.FlagsUsed, func(flag string) bool { return flag != "network" }); {
		case i >= 0:
			return lacks("RUN --"+c.FlagsUsed[i], "leave it out: COPY brings files, and a build's secrets are variables")
		case instructions.GetNetwork(c) == instructions.NetworkHost:
			return lacks("RUN --network=host", "leave it out, and allow the hosts that it needs")
		}
	case *instructions.CopyCommand:
		if c.Parents || len(c.ExcludePatterns) > 0 {
			return lacks("COPY with --parents or --exclude", "name each source, or use .dockerignore")
		}
		if !strings.ContainsAny(c.Chmod, `$"'`) { // Any other is checked once it is expanded.
			return checkMode(c.Chmod)
		}
	case *instructions.AddCommand:
		if len(c.ExcludePatterns) > 0 {
			return lacks("ADD --exclude", "use .dockerignore")
		}
		if i := slices.IndexFunc(c.SourcePaths, isRemote); i >= 0 || c.Checksum != "" {
			return lacks("ADD of a URL or a repository", "download it with RUN, under the network's policy")
		}
	}
	return nil
}

func isRemote(source string) bool {
	return strings.Contains(source, "://") || strings.HasPrefix(source, "git@")
}

// describe returns the start of an instruction as it is written.
func describe(c instructions.Command) string { return oci.OneLine(fmt.Sprintf("%.200s", c)) }
