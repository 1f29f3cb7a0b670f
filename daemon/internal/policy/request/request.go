// Package request checks a job request, brings it into normal form and hashes it.
package request

import (
	"bytes"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// MaxWordBytes is the longest argument or variable that Linux passes to a program, and so the longest string for bash -c.
const MaxWordBytes = 128<<10 - 1

// Fixed bounds, each far above what real requests have.
const (
	maxCommandBytes = 2 << 20 // argv and environment together, as Linux allows with its default stack
	maxTraceBytes   = 64 << 10
	maxListLength   = 1000
	maxGlobBytes    = 1024
	maxAlternatives = 256 // of a glob's braces, multiplied out
)

// Parse reads a request from a file's or a body's bytes, which may start with
// the byte-order mark of UTF-8 or UTF-16.
func Parse(data []byte) (*rpc.RunJobRequest, error) {
	if len(data) > codec.MaxMessage {
		return nil, fault.TooLarge("the request", codec.MaxMessage, "bytes")
	}
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, fault.From(err, rpc.CodeInvalid, "")
	}
	return codec.Decode[rpc.RunJobRequest](data)
}

// Normalize checks r and fills in its defaults, in place. It is idempotent.
func Normalize(r *rpc.RunJobRequest, ceilings *rpc.Limits) error {
	if r == nil {
		return fault.Invalid("request", "is required")
	}
	if r.JobID != "" {
		if err := CheckID(r.JobID); err != nil {
			return err
		}
	}
	return first(
		checkTrace(r.Trace),
		normalizeCommand(&r.Command),
		normalizeTerminal(&r.Command),
		NormalizeWorkspace(&r.Workspace),
		normalizeMounts(r),
		normalizeEnvironment(&r.Environment),
		normalizePolicy(&r.Policy),
		normalizeSecrets(r),
		normalizeLimits(&r.Limits, ceilings),
		NormalizeBackend(&r.Backend),
		checkUser(r),
	)
}

// first returns the first error of several checks. All of them have run, so none may rely on another having passed.
func first(errs ...error) error {
	for _, err := range errs {
		if err != nil {
			return err
		}
	}
	return nil
}

// CheckID returns an error if id is not a valid job id.
func CheckID(id rpc.JobID) error { return CheckName("job_id", string(id)) }

// CheckName returns an error for field unless name has the syntax of a job id.
func CheckName(field, name string) error {
	if !isName(name) {
		return fault.Invalid(field, "%.80q is not 1 to 64 letters, digits, _ and -", name)
	}
	return nil
}

func isName(s string) bool {
	const alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-"
	return s != "" && len(s) <= 64 && strings.Trim(s, alphabet) == ""
}

// Hash returns request_sha256 for a normalised request.
func Hash(r rpc.RunJobRequest) (string, error) {
	r.JobID, r.Trace, r.Workspace.Path, r.Workspace.OwnPath, r.Workspace.ID = "", nil, "", "", ""
	if !ScreenIsOff(&r.Policy) {
		r.Policy.Screen = nil // True is the default, and has the same hash.
	}
	// Apply the default ceilings, so that a host's lower ceilings do not change the hash.
	if err := normalizeLimits(&r.Limits, new(DefaultCeilings())); err != nil {
		return "", err
	}
	return codec.Hash(r)
}

func checkTrace(trace []byte) error {
	if len(trace) > maxTraceBytes {
		return fault.TooLarge("trace", maxTraceBytes, "bytes")
	}
	if trace != nil && !bytes.HasPrefix(trace, []byte("{")) {
		return fault.Invalid("trace", "want an object")
	}
	return nil
}

// Enum checks that *value, in lower case and with "_" for "-", is one of choices, and stores that form. The first
// choice is the default.
func Enum[T ~string](field string, value *T, choices ...T) error {
	given := *value
	*value = T(strings.ReplaceAll(strings.ToLower(string(given)), "-", "_"))
	if given == "" {
		*value = choices[0]
	}
	if slices.Contains(choices, *value) {
		return nil
	}
	names := make([]string, len(choices))
	for i, choice := range choices {
		names[i] = string(choice)
	}
	return fault.Invalid(field, "%.80q is not one of %s", given, strings.Join(names, ", "))
}

// normalizeList checks the length of a list, and each element with check. It sets an empty list to nil.
func normalizeList[T ~string](field string, list *[]T, check func(field string, element *T) error) error {
	if len(*list) > maxListLength {
		return fault.TooLarge(field, maxListLength, "elements")
	}
	for i := range *list {
		element, at := &(*list)[i], fmt.Sprintf("%s[%d]", field, i)
		if *element == "" {
			return fault.Invalid(at, "is empty")
		}
		if check != nil {
			if err := check(at, element); err != nil {
				return err
			}
		}
	}
	if len(*list) == 0 {
		*list = nil
	}
	return nil
}

func glob(field string, pattern *string) error {
	given := *pattern
	if *pattern = path.Clean(given); *pattern == "." {
		*pattern = "**"
	}
	switch {
	case len(given) > maxGlobBytes:
		return fault.TooLarge(field, maxGlobBytes, "bytes")
	case alternatives(given) > maxAlternatives:
		return fault.TooLarge(field, maxAlternatives, "alternatives")
	case path.IsAbs(given) || slices.Contains(strings.Split(given, "/"), ".."):
		return fault.Invalid(field, "%q must be relative, and stay inside the workspace", given)
	case !doublestar.ValidatePattern(*pattern):
		return fault.Invalid(field, "%q is not a glob", given)
	}
	return nil
}

// alternatives returns an upper bound on the number of patterns that a glob's braces expand to. The matcher tries each
// of them on every path.
func alternatives(pattern string) int {
	count := 1
	for group := range strings.SplitSeq(pattern, "}") {
		if strings.Contains(pattern, "{") && count <= maxAlternatives {
			count *= strings.Count(group, ",") + 1
		}
	}
	return count
}
