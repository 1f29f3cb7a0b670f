package e2b

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"

	"connectrpc.com/connect"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// An errorBody is E2B's form of an error. Code is the status.
type errorBody struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
}

// explain returns an error with the status that E2B's clients expect, and with its hint in its message.
func explain(h http.Header, err error) errorBody {
	status, e := web.Explain(h, err)
	switch {
	case errors.Is(err, auth.ErrRevoked), e.Code == rpc.CodeUserNotFound:
		status = http.StatusUnauthorized
	case status == http.StatusUnprocessableEntity, e.Code == rpc.CodeCwdNotFound, e.Code == rpc.CodeCommandNotFound:
		status = http.StatusBadRequest
	}
	if e.Hint == "" {
		return errorBody{status, e.Message}
	}
	return errorBody{status, e.Message + " (" + e.Hint + ")"}
}

// Fail answers with an error.
func Fail(w http.ResponseWriter, err error) {
	body := explain(w.Header(), err)
	text, _ := codec.Marshal(body) // An error is plain data, which always encodes.
	web.Respond(w, body.Code, text)
}

// unsupported returns the refusal of an option that E2B has and we lack.
func unsupported(option, hint string) error {
	return fault.With(fault.New(rpc.CodeInvalid, hint, "%s is not supported by agent-runner", option), "field", option)
}

// A lacking is an option that E2B has and we lack. It holds whatever a client has sent for it.
type lacking = jsontext.Value

// refuseGiven refuses the first option that has a value. Clients send empty ones for those that they were not given.
func refuseGiven(options map[string]lacking) error {
	for _, name := range slices.Sorted(maps.Keys(options)) {
		if value := string(options[name]); value != "" && value != "{}" && value != "[]" && value != `""` {
			return unsupported(name, "leave it out")
		}
	}
	return nil
}

func sandboxNotFound(id rpc.SandboxID) error {
	return fault.With(fault.New(rpc.CodeNotFound, "", "the sandbox %.80s was not found", id), "id", string(id))
}

// notRunning is what a sandbox's services say in its place. Clients know it by its status, and by the words "was not found".
func notRunning(id rpc.SandboxID, why string) error {
	return web.WithStatus(http.StatusBadGateway, fault.New(rpc.CodeNotFound, "", "the sandbox %s was not found among those that run: %s", id, why))
}

// killed has the words by which programs tell that their sandbox has gone under a call.
const killed = "the sandbox was killed or reached its end of life"

const isPaused = "it is paused, and a connect resumes it"

// unlessGone keeps the loss or the pause of a sandbox from passing for a fault of a file or a process.
func unlessGone(id rpc.SandboxID, err error) error {
	switch e, ok := errors.AsType[*rpc.Error](err); {
	case !ok:
	case e.Code == rpc.CodeNotFound && e.Details["id"] != "", e.Code == rpc.CodeCancelled:
		return notRunning(id, killed)
	case e.Details["setting"] == "manual_resume":
		return notRunning(id, isPaused)
	}
	return err
}

// orEnding returns why we have ended a request, if we have, in place of the error that came of that.
func orEnding(ctx context.Context, err error) error {
	if cause := context.Cause(ctx); errors.Is(cause, auth.ErrRevoked) || rpc.CodeOf(cause) == rpc.CodeNotFound {
		return cause
	}
	return err
}

var connectCodes = map[int]connect.Code{
	http.StatusBadRequest: connect.CodeInvalidArgument, http.StatusRequestEntityTooLarge: connect.CodeInvalidArgument,
	http.StatusUnauthorized: connect.CodeUnauthenticated, http.StatusForbidden: connect.CodePermissionDenied,
	http.StatusNotFound: connect.CodeNotFound, http.StatusTooManyRequests: connect.CodeResourceExhausted,
	http.StatusConflict: connect.CodeFailedPrecondition, http.StatusInsufficientStorage: connect.CodeFailedPrecondition,
	http.StatusBadGateway: connect.CodeUnavailable, http.StatusServiceUnavailable: connect.CodeUnavailable,
}

// connectError returns an error in the form of the Connect protocol.
func connectError(ctx context.Context, id rpc.SandboxID, err error) error {
	if _, isOne := errors.AsType[*connect.Error](err); isOne || err == nil {
		return err
	}
	if ctx.Err() != nil && orEnding(ctx, nil) == nil {
		return ctx.Err()
	}
	body := explain(http.Header{}, unlessGone(id, orEnding(ctx, err)))
	return connect.NewError(cmp.Or(connectCodes[body.Code], connect.CodeInternal), errors.New(body.Message))
}
