//nolint:thelper // the functions in the table are parts of its test
package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// A site is somewhere to make live sandboxes: a runner, and one of its backends.
type site struct {
	*rpc.Client
	backend rpc.Backend
	// cgroups and disks say whether the machine, and not the product, lets this runner have those.
	cgroups, disks bool
	reduced        bool
}

// A box is a live sandbox that its test deletes.
type box struct {
	*rpc.Client
	t  *testing.T
	id rpc.SandboxID
}

func (s site) box(t *testing.T, settings rpc.SandboxSettings) box {
	t.Helper()
	settings.Backend = s.backend
	info, err := s.CreateSandbox(t.Context(), rpc.SandboxParams{SandboxSettings: settings})
	check(t, err)
	t.Cleanup(func() {
		if err := s.DeleteSandbox(context.Background(), info.ID); err != nil && rpc.CodeOf(err) != rpc.CodeNotFound {
			t.Error(err)
		}
	})
	return box{s.Client, t, info.ID}
}

func (b box) exec(p rpc.SandboxExecParams) *rpc.RunJobResult {
	b.t.Helper()
	p.ID = b.id
	r, err := b.SandboxExec(b.t.Context(), p, rpc.Events{})
	check(b.t, err)
	return r
}

func shell(text string) rpc.SandboxExecParams {
	return rpc.SandboxExecParams{Command: rpc.Command{Shell: text}}
}

// sh returns the stdout of a script, which must succeed.
func (b box) sh(text string) string {
	b.t.Helper()
	r := b.exec(shell(text))
	if r.Status != rpc.StatusCompleted || r.ExitCode == nil || *r.ExitCode != 0 {
		b.t.Fatalf("%s: %s, %v, stderr %q", text, r.Status, r.Error, r.Stderr.Text)
	}
	return r.Stdout.Text
}

// background returns a command that has printed a line, and then runs a script.
func (b box) background(text string) rpc.JobID {
	b.t.Helper()
	p := shell("echo begun; " + text)
	p.Background, p.Command.Interactive = true, true
	id := b.exec(p).JobID
	(&service{Client: b.Client}).awaitOutput(b.t, "the command has begun", id)
	return id
}

func (b box) wait(id rpc.JobID) *rpc.RunJobResult {
	b.t.Helper()
	return (&service{Client: b.Client}).wait(b.t, id)
}

func (b box) info() *rpc.SandboxInfo {
	b.t.Helper()
	info, err := b.SandboxInfo(b.t.Context(), b.id)
	check(b.t, err)
	return info
}

// hasUsers reports whether the sandbox has all of its image's users, and a root.
func (b box) hasUsers() bool {
	b.t.Helper()
	user := b.info().User
	return user != "" && user != rpc.JobUser
}

func (b box) stop() {
	b.t.Helper()
	_, err := b.StopSandbox(b.t.Context(), b.id)
	check(b.t, err)
}

// alive prints, for each file of a pid, whether that process runs.
func (b box) alive(files string) string {
	b.t.Helper()
	return b.sh(`for f in ` + files + `; do if [[ -e /proc/$(<$f) ]]; then echo -n y; else echo -n n; fi; done`)
}

func detail(err error, key string) string {
	if e, ok := errors.AsType[*rpc.Error](err); ok {
		return e.Details[key]
	}
	return fmt.Sprint("not a refusal: ", err)
}

// sandboxPrograms are all that the cases of a live sandbox run.
const sandboxPrograms = "bash cat true env id stat sleep setsid nohup head tee rm ls wc mkdir mv dd yes chmod ln stty perl"

// importSandboxImage gives the default profile an image with the sandboxPrograms.
func (s *service) importSandboxImage(t *testing.T) {
	t.Helper()
	s.importImage(t, smallRoot(t, `programs=$(for p in `+sandboxPrograms+`; do PATH=/usr/bin:/bin which $p; done)
		cp --parents --dereference $programs $(ldd $programs | grep -o '/[^ :]*\.so[^ ]*' | sort -u) .`))
}

// TestLiveSandboxes runs one table wherever this machine can have a sandbox. The test host runs it on microVMs too.
func TestLiveSandboxes(t *testing.T) {
	needPrograms(t, strings.Fields(sandboxPrograms)...)
	for name, open := range map[string]func(*testing.T) site{
		"a daemon alone": func(t *testing.T) site {
			needCgroup(t, user{})
			return site{Client: serve(t, "").Client, cgroups: true}
		},
		"a plain user's daemon": func(t *testing.T) site {
			needRoot(t)
			needUserNamespaces(t, alice)
			return site{Client: newService(t, alice, "").startDaemon(t).Client}
		},
		"reduced isolation": func(t *testing.T) site {
			needLandlock(t)
			return site{Client: serve(t, "jail = {isolation = \"reduced\"}").Client, reduced: true}
		},
		"the helper": func(t *testing.T) site {
			needCgroup(t, user{})
			return site{Client: serveWithDisks(t).Client, cgroups: true, disks: true}
		},
		"container": func(t *testing.T) site {
			needCgroup(t, user{})
			s := serveWithDisks(t)
			s.importSandboxImage(t)
			return site{Client: s.Client, backend: rpc.Backend{Kind: rpc.Container}, cgroups: true, disks: true}
		},
		"container without root": func(t *testing.T) site {
			needCgroup(t, user{})
			s := serveWithHelper(t, "[profiles.default]\nroot = false")
			needDisks(t)
			s.importSandboxImage(t)
			return site{Client: s.Client, backend: rpc.Backend{Kind: rpc.Container}, cgroups: true, disks: true}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			open(t).runCases(t)
		})
	}
}

func (s site) runCases(t *testing.T) {
	t.Helper()
	for _, c := range slices.Concat(sandboxCases, portCases, checkpointCases) {
		if (s.cgroups || !c.cgroups) && (s.disks || !c.disks) && (!s.reduced || !c.namespaces) {
			t.Run(c.name, func(t *testing.T) { c.run(t, s) })
		}
	}
	t.Run("files", s.runFileCases)
}
