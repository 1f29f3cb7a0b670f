package api

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"reflect"
	"slices"
	"testing"
)

// typedConstants returns a line, such as `Status "queued"`, for each constant of package rpc that is declared with a type.
func typedConstants(t *testing.T) (lines []string) {
	t.Helper()
	paths, err := filepath.Glob("../../../rpc/*.go")
	if err != nil {
		t.Fatal(err)
	}
	for _, path := range paths {
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		for node := range ast.Preorder(file) {
			spec, ok := node.(*ast.ValueSpec)
			if !ok || spec.Type == nil || len(spec.Values) != 1 {
				continue
			}
			if value, ok := spec.Values[0].(*ast.BasicLit); ok && value.Kind == token.STRING {
				lines = append(lines, fmt.Sprint(spec.Type, " ", value.Value))
			}
		}
	}
	return lines
}

func TestTheEnumerationsHaveEachConstant(t *testing.T) {
	listed := []string{`Mechanism "none"`} // Most mechanisms have no constant, so that type is any string.
	for kind, values := range enumerations {
		for _, value := range values {
			listed = append(listed, fmt.Sprintf("%s %q", kind.Name(), value))
		}
	}
	declared := typedConstants(t)
	for _, line := range declared {
		if !slices.Contains(listed, line) {
			t.Errorf("enumerations lacks %s", line)
		}
	}
	if len(listed) != len(declared) {
		t.Errorf("%d constants are listed, and %d declared", len(listed), len(declared))
	}
}

func TestEachMethodThatStreamsHasItsNotifications(t *testing.T) {
	table := rows()
	for name, m := range table {
		if field, ok := m.params.FieldByName("Stream"); ok && field.Type.Kind() == reflect.Bool && notifications[name] == nil {
			t.Errorf("%s takes stream, and has no notifications", name)
		}
	}
	for name := range notifications {
		if _, ok := table[name]; !ok {
			t.Errorf("%s has notifications, and is no method", name)
		}
	}
}
