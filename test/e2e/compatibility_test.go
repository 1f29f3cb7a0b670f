package e2e

import (
	"encoding/json"
	"flag"
	"fmt"
	"go/ast"
	"go/parser"
	gotoken "go/token"
	"go/types"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var writeAPI = flag.String("api.write", "", "a file to write today's documented API to, for a release's fixture")

// A release's api.txt has a line for each name that its user docs showed: of the Go API, of the JSON-RPC methods
// with their parameters and fields, and of the commands and flags. Its settings are in the fixture's two TOML files.
func TestWhatAReleaseDocumentedIsStillThere(t *testing.T) {
	t.Parallel()
	today := slices.Concat(exports(t, "rpc"), exports(t, "daemon"), serve(t, "").methods(t), commands(t, "agent-runner"))
	slices.Sort(today)
	today = slices.Compact(today)
	if *writeAPI != "" {
		check(t, os.WriteFile(*writeAPI, []byte(strings.Join(documented(t, today), "\n")+"\n"), 0o644))
	}
	eachRelease(t, func(t *testing.T, fixture string) {
		t.Helper()
		released, err := os.ReadFile(fixture + "/api.txt")
		check(t, err)
		for line := range strings.Lines(string(released)) {
			if _, found := slices.BinarySearch(today, strings.TrimSpace(line)); !found {
				t.Error("gone or changed:", line)
			}
		}
	})
}

// documented returns the lines whose names all stand in code in the README or the user docs.
func documented(t *testing.T, lines []string) (kept []string) {
	t.Helper()
	pages, _ := filepath.Glob("../../docs/*.md")
	word, code := regexp.MustCompile(`[\w-]+`), regexp.MustCompile("(?s)```.*?```|`[^`]+`")
	shown := map[string]bool{"field": true, "RunJobResult": true} // our own prefix, and a type that the examples use without naming it
	for _, page := range append(pages, "../../README.md") {
		if name := filepath.Base(page); name == "architecture.md" || name == "testing.md" { // which are for developers
			continue
		}
		text, err := os.ReadFile(page)
		check(t, err)
		for _, name := range word.FindAllString(strings.Join(code.FindAllString(string(text), -1), " "), -1) {
			shown[name] = true
		}
	}
	for _, line := range lines {
		names, _, _ := strings.Cut(line, ": ")
		if !slices.ContainsFunc(word.FindAllString(names, -1), func(name string) bool { return !shown[name] }) {
			kept = append(kept, line)
		}
	}
	return kept
}

// commands lists a command, its flags and its subcommands, as --help shows them.
func commands(t *testing.T, command ...string) []string {
	t.Helper()
	help := succeed(t, user{}.command(t, filepath.Join(binDir, command[0]), slices.Concat(command[1:], []string{"--help"})...))
	section := func(heading string) string {
		_, rest, _ := strings.Cut(help, "\n"+heading+":\n")
		body, _, _ := strings.Cut(rest, "\n\n")
		return body
	}
	lines := []string{strings.Join(command, " ")}
	for _, names := range regexp.MustCompile(`(?m)^ {2,6}(?:(-\w), )?(--[\w-]+)`).FindAllStringSubmatch(section("Flags"), -1) {
		for _, name := range names[1:] {
			lines = append(lines, strings.TrimSpace(lines[0]+" "+name))
		}
	}
	for line := range strings.Lines(section("Available Commands")) {
		lines = append(lines, commands(t, slices.Concat(command, strings.Fields(line)[:1])...)...)
	}
	return lines
}

// exports lists the exported names of a package, each with its type.
func exports(t *testing.T, pkg string) (lines []string) {
	t.Helper()
	paths, _ := filepath.Glob("../../" + pkg + "/*.go")
	add := func(name, kind string) { lines = append(lines, strings.TrimSpace(pkg+"."+name+": "+kind)) }
	for _, path := range slices.DeleteFunc(paths, func(path string) bool { return strings.HasSuffix(path, "_test.go") }) {
		file, err := parser.ParseFile(gotoken.NewFileSet(), path, nil, parser.SkipObjectResolution)
		check(t, err)
		ast.FileExports(file)
		ast.Inspect(file, func(node ast.Node) bool {
			switch n := node.(type) {
			case *ast.FuncDecl:
				if receiver := strings.TrimPrefix(typesOf(n.Recv), "*"); receiver == "" || gotoken.IsExported(receiver) {
					add(strings.TrimPrefix(receiver+"."+n.Name.Name, "."), "func("+typesOf(n.Type.Params)+") "+typesOf(n.Type.Results))
				}
			case *ast.ValueSpec:
				for _, name := range n.Names {
					add(name.Name, "value")
				}
			case *ast.TypeSpec:
				describeType(n, add)
			default:
				return true
			}
			return false
		})
	}
	return lines
}

func describeType(spec *ast.TypeSpec, add func(name, kind string)) {
	fields, isStruct := spec.Type.(*ast.StructType)
	if !isStruct {
		add(spec.Name.Name, types.ExprString(spec.Type))
		return
	}
	add(spec.Name.Name, "struct")
	for _, field := range fields.Fields.List {
		if len(field.Names) == 0 {
			add(spec.Name.Name+"."+types.ExprString(field.Type), "embedded")
		}
		for _, name := range field.Names {
			add(spec.Name.Name+"."+name.Name, types.ExprString(field.Type))
		}
	}
}

func typesOf(list *ast.FieldList) string {
	if list == nil {
		return ""
	}
	var all []string
	for _, field := range list.List {
		all = append(all, slices.Repeat([]string{types.ExprString(field.Type)}, max(len(field.Names), 1))...)
	}
	return strings.Join(all, ", ")
}

// A schema is the part of a JSON Schema that has names.
type schema struct {
	Properties map[string]schema
	Items      *schema
	AnyOf      []schema // of a value, and then of null
	Ref        string   `json:"$ref"`
}

// fields lists an object's fields, or those of an array's items, after a prefix. Many methods share the
// objects beneath these, so their fields are listed under the object's name alone, as `field stdout.text`.
func (s schema) fields(shared map[string]schema, prefix string) (lines []string) {
	switch {
	case s.Items != nil:
		return s.Items.fields(shared, prefix)
	case s.AnyOf != nil:
		return s.AnyOf[0].fields(shared, prefix)
	case s.Ref != "":
		return shared[strings.TrimPrefix(s.Ref, "#/components/schemas/")].fields(shared, prefix)
	}
	for name, field := range s.Properties {
		lines = append(append(lines, prefix+"."+name), field.fields(shared, "field "+name)...)
	}
	return lines
}

// methods lists the JSON-RPC methods, each with its parameters and the fields of its result.
func (s *service) methods(t *testing.T) (lines []string) {
	t.Helper()
	type described struct {
		Name   string
		Schema schema
	}
	var reply struct {
		Result struct {
			Methods []struct {
				Name   string
				Params []described
				Result described
			}
			Components struct{ Schemas map[string]schema }
		}
	}
	conn := s.dial(t)
	fmt.Fprintln(conn, `{"jsonrpc":"2.0","id":1,"method":"rpc.discover"}`)
	check(t, json.NewDecoder(conn).Decode(&reply))
	for _, m := range reply.Result.Methods {
		for _, d := range append(m.Params, m.Result) {
			lines = append(append(lines, m.Name+" "+d.Name), d.Schema.fields(reply.Result.Components.Schemas, m.Name+" "+d.Name)...)
		}
	}
	return lines
}
