// Package httpapi is the door for HTTP. It has no keys, so it serves only the
// loopback, and there only the user that the daemon runs as.
package httpapi

import (
	"cmp"
	"encoding/json"

	"io"
	"log/slog"
	"mime"
	"net/http"
	"path/filepath"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/engine"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/methods"
	"github.com/agent-runner/agent-runner/daemon/internal/request"
	"github.com/agent-runner/agent-runner/rpc"
)

// NewServer returns a server for a listener from Listen.
func NewServer(e *engine.Engine) *http.Server {
	d := door{e}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /health", func(w http.ResponseWriter, _ *http.Request) { respond(w, http.StatusOK, []byte(`{"status":"ok"}`)) })
	mux.HandleFunc("POST /v1/jobs", d.submit)
	mux.HandleFunc("GET /v1/jobs/{id}", d.onJob("job.get"))
	mux.HandleFunc("GET /v1/jobs/{id}/artifacts", d.onJob("job.artifacts"))
	return &http.Server{
		Handler: guard(mux), ConnContext: identify,
		ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute,
		ErrorLog: slog.NewLogLogger(e.Log.Handler(), slog.LevelWarn),
	}
}

type door struct{ engine *engine.Engine }

func (d door) submit(w http.ResponseWriter, r *http.Request) {
	// A web page can send other types without asking first.
	if kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); kind != "application/json" {
		refuse(w, http.StatusUnsupportedMediaType, fault.Invalid("Content-Type", "must be application/json"))
		return
	}
	body, err := io.ReadAll(io.LimitReader(r.Body, codec.MaxMessage+1))
	var job *rpc.RunJobRequest
	if err == nil {
		job, err = request.Parse(body)
	}
	if err == nil && job.Workspace.Path != "" {
		job.Workspace.Path, err = filepath.Abs(job.Workspace.Path)
	}
	if err != nil {
		fail(w, fault.From(err, rpc.CodeInvalid, ""))
		return
	}
	invoke(d, w, r, "job.submit", rpc.RequestParams{Request: job}, http.StatusAccepted)
}

func (d door) onJob(method string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		id := rpc.JobID(r.PathValue("id"))
		if request.CheckID(id) != nil {
			fail(w, fault.New(rpc.CodeNotFound, "", "there is no job %.80q", id))
			return
		}
		invoke(d, w, r, method, rpc.JobParams{JobID: id}, http.StatusOK)
	}
}

func invoke[P any](d door, w http.ResponseWriter, r *http.Request, method string, params P, status int) {
	encoded, err := codec.Marshal(params)
	if err != nil {
		fail(w, fault.From(err, rpc.CodeInvalid, ""))
		return
	}
	result, failure := methods.Call{Engine: d.engine}.Invoke(r.Context(), method, encoded)
	if failure != nil {
		fail(w, failure)
		return
	}
	respond(w, status, result)
}

var statuses = map[rpc.Code]int{
	rpc.CodeInvalid:            http.StatusUnprocessableEntity,
	rpc.CodeTooLarge:           http.StatusRequestEntityTooLarge,
	rpc.CodeConflict:           http.StatusConflict,
	rpc.CodeNotFound:           http.StatusNotFound,
	rpc.CodeUnauthorized:       http.StatusForbidden,
	rpc.CodeQueueFull:          http.StatusServiceUnavailable,
	rpc.CodeBackendUnavailable: http.StatusServiceUnavailable,
}

func fail(w http.ResponseWriter, e *rpc.Error) {
	refuse(w, cmp.Or(statuses[e.Code], http.StatusInternalServerError), e)
}

func refuse(w http.ResponseWriter, status int, e *rpc.Error) {
	if status == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", "1")
	}
	body, _ := codec.Marshal(map[string]*rpc.Error{"error": e}) // plain data, which always encodes
	respond(w, status, body)
}

func respond(w http.ResponseWriter, status int, body json.RawMessage) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_, _ = w.Write(append(body, '\n')) // a client that has gone needs no answer
}
