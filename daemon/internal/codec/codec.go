// Package codec is the daemon's JSON: strict for what callers send, and
// canonical for what is hashed.
package codec

import (
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"math"
	"reflect"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/nearest"
	"github.com/agent-runner/agent-runner/rpc"
)

// options allow invalid UTF-8, as in a file's name. Each invalid byte is encoded as U+FFFD.
var options = json.JoinOptions(json.Deterministic(true), jsontext.AllowInvalidUTF8(true))

// Marshal encodes v on one line. A nil list becomes [].
func Marshal[T any](v T) ([]byte, error) { return json.Marshal(v, options) }

// Indent encodes v for a file that people read.
func Indent[T any](v T) ([]byte, error) {
	text, err := json.Marshal(v, options, jsontext.WithIndent("  "))
	return append(text, '\n'), err
}

// Unmarshal decodes JSON that the daemon wrote itself. It ignores unknown fields, which a later version may have added.
func Unmarshal[T any](data []byte) (*T, error) {
	v := new(T)
	return v, json.Unmarshal(data, v)
}

// Hash returns the SHA-256 of v's canonical form (RFC 8785).
func Hash[T any](v T) (string, error) {
	text, err := Marshal(v)
	if err != nil {
		return "", err
	}
	return HashEncoded(text)
}

// HashEncoded is like Hash, for the output of Marshal. It overwrites text.
func HashEncoded(text []byte) (string, error) {
	value := jsontext.Value(text)
	if err := value.Canonicalize(); err != nil {
		return "", err
	}
	sum := sha256.Sum256(value)
	return hex.EncodeToString(sum[:]), nil
}

const (
	// MaxMessage bounds the size of a request on any transport.
	MaxMessage = 32 << 20
	maxDepth   = 64
	// maxValues bounds the values in a request, because an empty object takes far more memory than its text.
	maxValues = 250_000
)

var strict = json.JoinOptions(json.RejectUnknownMembers(true), json.WithUnmarshalers(json.UnmarshalFromFunc(wholeNumber)))

// Decode reads what a caller sent. A member that is null counts as absent. Any
// error is an *rpc.Error that names the field.
func Decode[T any](data []byte) (*T, error) {
	v := new(T)
	if err := DecodeInto(data, v); err != nil {
		return nil, err
	}
	return v, nil
}

// DecodeInto is Decode, for a library that makes the value itself.
func DecodeInto(data []byte, v any) error {
	cleaned, err := dropNulls(data)
	if err == nil {
		err = json.Unmarshal(cleaned, v, strict)
	}
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		return Malformed(data, syntax)
	}
	if semantic, ok := errors.AsType[*json.SemanticError](err); ok {
		return explain(semantic)
	}
	if err != nil {
		return fault.From(err, rpc.CodeInvalid, "")
	}
	return nil
}

// Malformed describes an error in the syntax of data, with its line and column.
func Malformed(data []byte, e *jsontext.SyntacticError) *rpc.Error {
	if errors.Is(e, jsontext.ErrDuplicateName) {
		return fault.Invalid(fieldPath(e.JSONPointer), "given twice")
	}
	before := data[:min(int(e.ByteOffset), len(data))]
	line, column := bytes.Count(before, []byte("\n"))+1, len(before)-bytes.LastIndexByte(before, '\n')
	return fault.New(rpc.CodeInvalid, "JSON has double quotes, and no comments or trailing commas",
		"not JSON at line %d, column %d: %v", line, column, e.Err)
}

// dropNulls copies a JSON document without its null members. It keeps those in a trace, which is the caller's own data.
// It also checks the syntax, the depth and the number of values.
func dropNulls(data []byte) ([]byte, error) {
	var out bytes.Buffer
	out.Grow(len(data))
	in := jsontext.NewDecoder(bytes.NewBuffer(data))
	err := (&copier{in: in, out: jsontext.NewEncoder(&out)}).value(false)
	if errors.Is(err, io.EOF) {
		return nil, errors.New("the request is empty")
	}
	if err == nil && len(bytes.TrimSpace(data[in.InputOffset():])) > 0 {
		err = &jsontext.SyntacticError{ByteOffset: in.InputOffset(), Err: errors.New("more follows the end of the value")}
	}
	return out.Bytes(), err
}

type copier struct {
	in     *jsontext.Decoder
	out    *jsontext.Encoder
	values int
}

func (c *copier) value(keepNulls bool) error {
	token, err := c.in.ReadToken()
	if err != nil {
		return err
	}
	kind := token.Kind()
	if kind == 'n' && !keepNulls {
		return fault.Invalid(fieldPath(c.in.StackPointer()), "must not be null")
	}
	if c.in.StackDepth() > maxDepth {
		return fault.TooLarge("the request", maxDepth, "levels of nesting")
	}
	if kind != '}' && kind != ']' {
		c.values++
		if c.values > maxValues {
			return fault.TooLarge("the request", maxValues, "values")
		}
	}
	if err := c.out.WriteToken(token); err != nil || kind != '{' && kind != '[' {
		return err
	}
	for c.in.PeekKind() != '}' && c.in.PeekKind() != ']' {
		if kind == '{' {
			err = c.member(keepNulls)
		} else {
			err = c.value(keepNulls)
		}
		if err != nil {
			return err
		}
	}
	return c.value(keepNulls) // the closing bracket
}

func (c *copier) member(keepNulls bool) error {
	token, err := c.in.ReadToken()
	if err != nil {
		return err
	}
	name := token.String()
	if c.in.PeekKind() == 'n' && !keepNulls {
		return c.in.SkipValue()
	}
	if err := c.out.WriteToken(jsontext.String(name)); err != nil {
		return err
	}
	return c.value(keepNulls || name == "trace")
}

// wholeNumber decodes an integer. It also accepts 5000.0 and 5e3, which is how other languages encode computed numbers.
func wholeNumber(in *jsontext.Decoder, n *int64) error {
	if in.PeekKind() != '0' {
		return errors.ErrUnsupported
	}
	text, err := in.ReadValue()
	if err != nil {
		return err
	}
	f, err := strconv.ParseFloat(string(text), 64)
	if err != nil || math.Abs(f) >= 1<<53 {
		return fmt.Errorf("%s is too large", text)
	}
	if f != math.Trunc(f) {
		return fmt.Errorf("want a whole number, not %s", text)
	}
	*n = int64(f)
	return nil
}

func explain(e *json.SemanticError) *rpc.Error {
	field := fieldPath(e.JSONPointer)
	if _, bad := errors.AsType[base64.CorruptInputError](e.Err); bad {
		return fault.Invalid(field, "not base64")
	}
	switch {
	case errors.Is(e.Err, json.ErrUnknownName):
		_, names := nearest.Fields(e.GoType, "json")
		if len(names) == 0 {
			return fault.Invalid(field, "unknown field")
		}
		near := nearest.Name(e.JSONPointer.LastToken(), names)
		unknown := fault.With(fault.Invalid(field, "unknown field; the nearest is %q", near), "nearest", near)
		unknown.Hint = "the fields here are " + strings.Join(names, ", ")
		return unknown
	case e.Err != nil && !errors.Is(e.Err, strconv.ErrSyntax):
		return fault.Invalid(field, "%v", e.Err)
	}
	return fault.Invalid(field, "want %s, not %s", describeType(e.GoType), describeKind(e.JSONKind))
}

func fieldPath(pointer jsontext.Pointer) string {
	var path strings.Builder
	for token := range pointer.Tokens() {
		if _, err := strconv.ParseUint(token, 10, 32); err == nil {
			path.WriteString("[" + token + "]")
		} else {
			path.WriteString("." + token)
		}
	}
	if path.Len() == 0 {
		return "the request"
	}
	return strings.TrimPrefix(path.String(), ".")
}

func describeType(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Pointer:
		return describeType(t.Elem())
	case reflect.Bool:
		return "true or false"
	case reflect.String:
		return "a string"
	case reflect.Int, reflect.Int64:
		return "a whole number"
	case reflect.Slice:
		if t.Elem().Kind() == reflect.Uint8 {
			return "a base64 string"
		}
		return "an array"
	default:
		return "an object"
	}
}

func describeKind(k jsontext.Kind) string {
	return map[jsontext.Kind]string{
		'"': "a string", '0': "a number", 't': "true", 'f': "false", '{': "an object", '[': "an array",
	}[k]
}
