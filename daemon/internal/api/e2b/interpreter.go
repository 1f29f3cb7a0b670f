package e2b

import (
	"cmp"
	_ "embed"
	"net/http"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// The interpreter is a server in the sandbox that keeps a Jupyter kernel for each context. It is started on its first use, so it
// needs nothing of a template but ipykernel. Each request reaches it through a job, and so is budgeted, audited and recorded.
// The code is that job's input, which no rule for commands sees.
var (
	//go:embed interpreter/server.py
	serverProgram string
	//go:embed interpreter/relay.py
	relayProgram string
)

// noServer is the relay's exit status if the server is not running.
const noServer = 75

var interpreterRoutes = map[string]route{
	"GET " + healthPath:                func(x exchange) error { return x.noContent(nil) },
	"POST /execute":                    interpreted[execution]("execute"),
	"GET /contexts":                    interpreted[empty]("list"),
	"POST /contexts":                   interpreted[newContext]("create"),
	"DELETE /contexts/{context}":       interpreted[empty]("remove"),
	"POST /contexts/{context}/restart": interpreted[empty]("restart"),
}

type execution struct {
	Code      string            `json:"code"`
	ContextID string            `json:"context_id,omitzero"`
	Language  string            `json:"language,omitzero"`
	EnvVars   map[string]string `json:"env_vars,omitzero"`
}

type newContext struct {
	Language string `json:"language,omitzero"`
	Cwd      string `json:"cwd,omitzero"`
}

func interpreted[Body any](action string) route {
	return func(x exchange) error {
		body, err := fromBody[Body](x)
		if err != nil {
			return err
		}
		line, _ := codec.Marshal(struct { // What has been decoded encodes.
			Action  string `json:"action"`
			Context string `json:"context,omitzero"`
			Body    *Body  `json:"body"`
		}{action, x.r.PathValue("context"), body})
		return x.interpret(string(line) + "\n")
	}
}

// interpret answers with what the server does. A client that hangs up ends the relay, and the server then interrupts the code.
func (x exchange) interpret(request string) error {
	answer := &relayed{w: x.w}
	relay := rpc.Command{Argv: []string{"python3", "-ISc", relayProgram}, Stdin: &request, Cwd: "/"}
	result, err := x.runAsRoot(relay, answer.take)
	if err == nil && result.ExitCode != nil && *result.ExitCode == noServer {
		if err := x.startInterpreter(); err != nil {
			return err
		}
		result, err = x.runAsRoot(relay, answer.take)
	}
	if err = interpreterFailure(result, err); err != nil && answer.begun {
		// The client will ask whether the sandbox still runs. This call waits for any deletion that is under way.
		_ = tell(x.r.Context(), x.call, "sandbox.measure", rpc.SandboxIDParams{ID: x.sandbox.ID})
		panic(http.ErrAbortHandler) // This leaves out the body's last chunk, so the client sees an error.
	}
	return err
}

// startInterpreter has kernels start where the default user's commands do. The server itself must import none of the files there.
func (x exchange) startInterpreter() error {
	dir, err := x.entryAt(x.r.Context(), x.file(""), "")
	if err != nil {
		return err
	}
	return interpreterFailure(x.runAsRoot(rpc.Command{Argv: []string{"python3", "-", dir.Path}, Stdin: new(serverProgram), Cwd: "/"}, nil))
}

// runAsRoot runs a command as root if the sandbox has that user. Programs expect it of E2B's kernels, and install packages from them.
func (x exchange) runAsRoot(command rpc.Command, output func(rpc.OutputChunk) error) (*rpc.RunJobResult, error) {
	if x.sandbox.hasUsers() {
		command.User = "root"
	}
	call := x.call
	call.Events.Output = output
	return ask[rpc.RunJobResult](x.r.Context(), call, "sandbox.exec", rpc.SandboxExecParams{ID: x.sandbox.ID, Command: command, Stream: true, TimeoutMS: new(int64)})
}

func interpreterFailure(r *rpc.RunJobResult, err error) error {
	const hint = "the sandbox needs python3 with ipykernel; docs/e2b.md has a template with them"
	switch {
	case err != nil:
		return err
	case r.Error != nil && r.Error.Code == rpc.CodeCommandNotFound:
		return fault.New(r.Error.Code, hint, "the code interpreter cannot start: %s", r.Error.Message)
	case r.Error != nil:
		return r.Error
	case r.ExitCode == nil || *r.ExitCode != 0:
		lines := strings.Split(strings.TrimSpace(r.Stderr.Text), "\n")
		return fault.New(rpc.CodeConflict, hint, "the code interpreter has failed: %s", cmp.Or(lines[len(lines)-1], statusOf(r)))
	}
	return nil
}

// A relayed is the server's answer, whose first byte says which status it has.
type relayed struct {
	w     http.ResponseWriter
	begun bool
}

var relayedStatuses = map[byte]int{'+': http.StatusOK, '!': http.StatusBadRequest, '?': http.StatusNotFound}

func (a *relayed) take(chunk rpc.OutputChunk) error {
	if chunk.Stream != rpc.Stdout || len(chunk.Data) == 0 {
		return nil
	}
	if !a.begun {
		a.w.Header().Set("Content-Type", "application/json")
		a.w.WriteHeader(cmp.Or(relayedStatuses[chunk.Data[0]], http.StatusInternalServerError))
		a.begun, chunk.Data = true, chunk.Data[1:]
	}
	if _, err := a.w.Write(chunk.Data); err != nil {
		return err
	}
	return http.NewResponseController(a.w).Flush()
}
