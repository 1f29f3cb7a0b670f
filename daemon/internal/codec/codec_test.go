package codec

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

func TestBadInputNamesItsField(t *testing.T) {
	for input, want := range map[string]string{
		``:                                    "the request is empty",
		`null`:                                "the request: must not be null",
		`[]`:                                  "the request: want an object, not an array",
		`{} {}`:                               "more follows",
		`{"command":`:                         "not JSON at line 1",
		"{\n  'a': 1}":                        "not JSON at line 2, column 3",
		"{\"job_id\":\"\xff\"}":               "not JSON",
		`{"job_id":"a","job_id":"b"}`:         "job_id: given twice",
		`{"comand":{}}`:                       `comand: unknown field; the nearest is "command"`,
		`{"limits":{"timeout":1}}`:            `limits.timeout: unknown field; the nearest is "timeout_ms"`,
		`{"backend":{"kernel":"/k"}}`:         "backend.kernel: unknown field",
		`{"command":{"argv":"ls"}}`:           "command.argv: want an array, not a string",
		`{"command":{"argv":["a",1]}}`:        "command.argv[1]: want a string, not a number",
		`{"command":{"argv":[null]}}`:         "command.argv[0]: must not be null",
		`{"command":{"env":{"A":true}}}`:      "command.env.A: want a string, not true",
		`{"policy":{"allow_shell":"yes"}}`:    "policy.allow_shell: want true or false, not a string",
		`{"limits":{"disk_mb":"1"}}`:          "limits.disk_mb: want a whole number, not a string",
		`{"limits":{"disk_mb":1.5}}`:          "limits.disk_mb: want a whole number, not 1.5",
		`{"limits":{"disk_mb":1e99}}`:         "limits.disk_mb: 1e99 is too large",
		`{"workspace":{"files":{"a":1}}}`:     "workspace.files.a: want text",
		`{"workspace":{"files":{"a":{}}}}`:    "workspace.files.a: want text",
		`{"trace":` + strings.Repeat("[", 99): "levels of nesting",

		`{"workspace":{"files":{"a":{"base64":"!"}}}}`: "workspace.files.a: not base64",
	} {
		_, err := Decode[rpc.RunJobRequest]([]byte(input))
		if e, ok := errors.AsType[*rpc.Error](err); !ok || !strings.Contains(e.Message, want) {
			t.Errorf("%s: got %v, want %s", input, err, want)
		}
	}
}

func TestDecodeIntoIsAsStrictAsDecode(t *testing.T) {
	var c rpc.Command
	if err := DecodeInto([]byte(`{"shell":"ls","cwd":null}`), &c); err != nil || c.Shell != "ls" {
		t.Errorf("got %+v, %v", c, err)
	}
	for input, want := range map[string]string{`{"shel":""}`: `the nearest is "shell"`, `{"argv":[null]}`: "must not be null", `{"shell"`: "not JSON"} {
		if err := DecodeInto([]byte(input), &c); rpc.CodeOf(err) != rpc.CodeInvalid || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", input, err, want)
		}
	}
}

func TestNullMeansAbsentExceptInATrace(t *testing.T) {
	for input, want := range map[string]string{
		`{"trace":null,"command":{"cwd":null},"limits":{"disk_mb":5e3}}`: `{"command":{},"limits":{"disk_mb":5000}}`,
		`{"trace":{"a":[null],"b":null}}`:                                `{"trace":{"a":[null],"b":null},"command":{}}`,
		`{"command":{"env":{"trace":null,"A":null}}}`:                    `{"command":{"env":{}}}`,
		`{"policy":{"executables":{"trace":{"sha256":null}}}}`:           `{"command":{},"policy":{"executables":{"trace":{}}}}`,

		`{"workspace":{"files":{"trace":{"base64":"eA==","executable":null}}}}`: `{"workspace":{"files":{"trace":"x"}},"command":{}}`,
	} {
		params, err := Decode[struct {
			Request rpc.RunJobRequest `json:"request"`
		}]([]byte(`{"request":` + input + `}`))
		if err != nil {
			t.Fatalf("%s: %v", input, err)
		}
		if got, _ := Marshal(params.Request); string(got) != want {
			t.Errorf("%s: got %s, want %s", input, got, want)
		}
	}
}

// The examples are those of RFC 8785, sections 3.2.2 and 3.2.3.
func TestHashIsOverTheCanonicalForm(t *testing.T) {
	for input, canonical := range map[string]string{
		`[333333333.33333329, 1E30, 4.50, 2e-3, 0.000000000000000000000000001]`: `[333333333.3333333,1e+30,4.5,0.002,1e-27]`,
		`"\u20ac$\u000F\u000aA'\u0042\u0022\u005c\\\"\/"`:                       `"€$\u000f\nA'B\"\\\\\"/"`,
		`{"\ufb33":1,"\ud83d\ude00":2,"1":"<&>","\r":4}`:                        "{\"\\r\":4,\"1\":\"<&>\",\"😀\":2,\"\ufb33\":1}",
	} {
		if got, err := Hash(json.RawMessage(input)); err != nil || got != fmt.Sprintf("%x", sha256.Sum256([]byte(canonical))) {
			t.Errorf("%s does not hash as %s: %v", input, canonical, err)
		}
	}
}
