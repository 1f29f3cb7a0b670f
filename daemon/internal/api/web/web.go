// Package web has what the transports on HTTP share: statuses, and bodies that are bounded in time and memory.
package web

import (
	"cmp"
	"context"
	"errors"
	"net/http"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

var statuses = map[rpc.Code]int{
	rpc.CodeInvalid:            http.StatusUnprocessableEntity,
	rpc.CodeSnapshotFailed:     http.StatusUnprocessableEntity,
	rpc.CodeTooLarge:           http.StatusRequestEntityTooLarge,
	rpc.CodeConflict:           http.StatusConflict,
	rpc.CodeNotFound:           http.StatusNotFound,
	rpc.CodeUnauthorized:       http.StatusForbidden,
	rpc.CodeRateLimited:        http.StatusTooManyRequests,
	rpc.CodeQuotaExceeded:      http.StatusInsufficientStorage,
	rpc.CodeImageQuotaExceeded: http.StatusInsufficientStorage,
	rpc.CodeBuildFailed:        http.StatusUnprocessableEntity,
	rpc.CodeUserNotFound:       http.StatusUnprocessableEntity,
	rpc.CodeReplyTooLarge:      http.StatusInsufficientStorage,
	rpc.CodeQueueFull:          http.StatusServiceUnavailable,
	rpc.CodeBackendUnavailable: http.StatusServiceUnavailable,
	rpc.CodeSpawnFailed:        http.StatusServiceUnavailable,
	rpc.CodeInterrupted:        http.StatusServiceUnavailable,
	rpc.CodeCancelled:          http.StatusConflict,
}

type statusError struct {
	status int
	error
}

func (e statusError) Unwrap() error { return e.error }

// WithStatus returns an error whose code does not tell its status.
func WithStatus(status int, err error) error { return statusError{status, err} }

// Explain returns what a client is told of an error, and sets the header that says when it may try again.
func Explain(h http.Header, err error) (status int, _ *rpc.Error) {
	e := fault.From(err, rpc.CodeInternal, "")
	status = statuses[e.Code]
	if own, has := errors.AsType[statusError](err); has {
		status = own.status
	} else if status == 0 && e.Code.IsPolicy() {
		status = http.StatusForbidden
	}
	if status == http.StatusServiceUnavailable || status == http.StatusTooManyRequests {
		h.Set("Retry-After", cmp.Or(e.Details["retry_after_seconds"], "1"))
	}
	return cmp.Or(status, http.StatusInternalServerError), e
}

// Respond answers with JSON.
func Respond(w http.ResponseWriter, status int, body []byte) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = w.Write(append(body, '\n')) // A client that has gone needs no answer.
}

// Revoked reports whether a request's key has been revoked since the request came.
func Revoked(ctx context.Context) bool { return errors.Is(context.Cause(ctx), auth.ErrRevoked) }

// OnRevocation calls interrupt if a request's key is revoked before stop. Once stop has returned, interrupt is not running.
func OnRevocation(ctx context.Context, interrupt func()) (stop func()) {
	done := make(chan struct{})
	prevent := context.AfterFunc(ctx, func() {
		defer close(done)
		if Revoked(ctx) {
			interrupt()
		}
	})
	return func() {
		if !prevent() {
			<-done
		}
	}
}

// Scheme is "https" if the client has used TLS, to this daemon or to a proxy before it, and otherwise "http".
func Scheme(r *http.Request) string {
	if r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https" {
		return "https"
	}
	return "http"
}
