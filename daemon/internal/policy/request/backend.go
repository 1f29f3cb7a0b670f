package request

import (
	"strings"
	"unicode"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// Backends are the values of backend.kind, with the default first.
var Backends = []rpc.BackendKind{rpc.LocalProcess, rpc.Container, rpc.Firecracker}

// NormalizeBackend checks a backend, and fills in the default kind.
func NormalizeBackend(b *rpc.Backend) error {
	if b.Profile != "" && !isName(b.Profile) {
		return fault.Invalid("backend.profile", "%.80q is not the name of a profile", b.Profile)
	}
	if b.Kind == "" && b.Image != "" {
		b.Kind = rpc.Container
	}
	if err := Enum("backend.kind", &b.Kind, Backends...); err != nil {
		return err
	}
	if b.Kind == rpc.LocalProcess && b.Image != "" {
		return fault.Invalid("backend.image", `needs the backend "container" or "firecracker"`)
	}
	return CheckImage("backend.image", b.Image)
}

func isOneWord(text string, most int) bool {
	return len(text) <= most && !strings.ContainsFunc(text, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) })
}

// CheckImage returns an error for field unless a text is empty, or could name an image.
func CheckImage(field, name string) error {
	if !isOneWord(name, 512) {
		return fault.Invalid(field, "%.80q is no name, digest or reference of an image", name)
	}
	return nil
}

// CheckUser returns an error for field unless a text is empty, or could name a user.
func CheckUser(field, user string) error {
	if !isOneWord(user, 256) || strings.Count(user, ":") > 1 {
		return fault.Invalid(field, "%.80q is not a name or a uid, with or without a colon and a group", user)
	}
	return nil
}

// checkUser follows NormalizeBackend.
func checkUser(r *rpc.RunJobRequest) error {
	if r.Command.User != "" && r.Backend.Kind == rpc.LocalProcess {
		return fault.Invalid("command.user", "is only for a sandbox on an image: local_process has no root, and no other user")
	}
	return CheckUser("command.user", r.Command.User)
}

// HasUsers reports whether the sandbox that is made for a request has all of its image's users, and root among them.
func HasUsers(r *rpc.RunJobRequest) bool {
	return r.Command.User != "" && r.Command.User != rpc.JobUser
}
