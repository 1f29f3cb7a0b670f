// Package http is the transport for HTTP. Each route calls a method of the table.
//
// Until the store has a key, or the configuration a token, it serves only the
// loopback, and there only the user that the daemon runs as.
package http

import (
	"mime"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/api"
	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/rpc"
)

// An exchange is a request whose caller is known.
type exchange struct {
	api.Call
	server *Server
	w      http.ResponseWriter
	r      *http.Request
	held   *auth.Hold
}

// routes has the handler of each route. A handler answers, or returns an error without having written anything.
var routes = map[string]func(exchange) error{
	"GET /metrics": exchange.metrics,

	"/sandboxes/{id}/ports/{port}/{path...}": exchange.port,
	"POST /sandboxes/{id}/links":             exchange.link,

	"POST /v1/jobs":                          exchange.submit,
	"GET /v1/jobs":                           queried("job.list", func(*rpc.ListParams, rpc.WorkspaceID) {}),
	"GET /v1/jobs/{job}":                     onJob("job.get"),
	"POST /v1/jobs/{job}/cancel":             onJob("job.cancel"),
	"GET /v1/jobs/{job}/output":              exchange.output,
	"GET /v1/jobs/{job}/artifacts":           onJob("job.artifacts"),
	"GET /v1/jobs/{job}/artifacts/{path...}": exchange.artifact,

	"POST /workspaces":                    posted("workspace.create", http.StatusCreated, func(*rpc.WorkspaceParams, rpc.WorkspaceID) {}),
	"GET /workspaces":                     queried("workspace.list", func(*rpc.PageParams, rpc.WorkspaceID) {}),
	"GET /workspaces/{id}":                queried("workspace.info", func(p *rpc.WorkspaceIDParams, id rpc.WorkspaceID) { p.ID = id }),
	"DELETE /workspaces/{id}":             queried("workspace.delete", func(p *rpc.WorkspaceIDParams, id rpc.WorkspaceID) { p.ID = id }),
	"POST /workspaces/{id}/exec":          exchange.exec,
	"POST /workspaces/{id}/git":           exchange.git,
	"GET /workspaces/{id}/files":          queried("workspace.files", func(p *rpc.FilesParams, id rpc.WorkspaceID) { p.ID = id }),
	"GET /workspaces/{id}/files/content":  queried("workspace.read", func(p *rpc.ReadParams, id rpc.WorkspaceID) { p.ID = id }),
	"GET /workspaces/{id}/files/grep":     queried("workspace.grep", func(p *rpc.GrepParams, id rpc.WorkspaceID) { p.ID = id }),
	"GET /workspaces/{id}/files/download": exchange.download,
	"POST /workspaces/{id}/files/write":   posted("workspace.write", http.StatusOK, func(p *rpc.WriteParams, id rpc.WorkspaceID) { p.ID = id }),

	"GET /images":         queried("image.list", func(*struct{}, rpc.SandboxID) {}),
	"GET /images/export":  exchange.exportImage,
	"POST /images/pull":   withProgress("image.pull", http.StatusOK, func(p *rpc.ImagePullParams) bool { return p.Stream }),
	"POST /images/build":  withProgress("image.build", http.StatusCreated, func(p *rpc.ImageBuildParams) bool { return p.Stream }),
	"POST /images/commit": posted("image.commit", http.StatusCreated, func(*rpc.ImageCommitParams, rpc.SandboxID) {}),
	"POST /images/remove": posted("image.remove", http.StatusOK, func(*rpc.ImageRemoveParams, rpc.SandboxID) {}),

	"POST /sandboxes":                 withProgress("sandbox.create", http.StatusCreated, func(p *rpc.SandboxParams) bool { return p.Stream }),
	"GET /sandboxes":                  queried("sandbox.list", func(*rpc.SandboxListParams, rpc.SandboxID) {}),
	"GET /sandboxes/{id}":             onSandbox("sandbox.info"),
	"DELETE /sandboxes/{id}":          onSandbox("sandbox.delete"),
	"POST /sandboxes/{id}/update":     posted("sandbox.update", http.StatusOK, func(p *rpc.SandboxUpdateParams, id rpc.SandboxID) { p.ID = id }),
	"POST /sandboxes/{id}/stop":       onSandbox("sandbox.stop"),
	"POST /sandboxes/{id}/pause":      onSandbox("sandbox.pause"),
	"POST /sandboxes/{id}/resume":     onSandbox("sandbox.resume"),
	"POST /sandboxes/{id}/checkpoint": posted("sandbox.checkpoint", http.StatusCreated, func(p *rpc.SandboxCheckpointParams, id rpc.SandboxID) { p.ID = id }),
	"POST /sandboxes/{id}/restore":    posted("sandbox.restore", http.StatusOK, func(p *rpc.SandboxCheckpointRef, id rpc.SandboxID) { p.ID = id }),
	"POST /sandboxes/{id}/fork":       posted("sandbox.fork", http.StatusCreated, func(p *rpc.SandboxForkParams, id rpc.SandboxID) { p.ID = id }),
	"GET /checkpoints":                queried("sandbox.checkpoints", func(*rpc.SandboxCheckpointsParams, rpc.SandboxID) {}),
	"DELETE /checkpoints/{id}":        queried("sandbox.delete_checkpoint", func(p *rpc.SandboxCheckpointRef, id rpc.SandboxID) { p.Checkpoint = string(id) }),
	"POST /sandboxes/{id}/exec":       exchange.execInSandbox,

	"GET /sandboxes/{id}/files":          queried("sandbox.files", func(p *rpc.SandboxFilesParams, id rpc.SandboxID) { p.ID = id }),
	"GET /sandboxes/{id}/files/content":  queried("sandbox.read", func(p *rpc.SandboxReadParams, id rpc.SandboxID) { p.ID = id }),
	"GET /sandboxes/{id}/files/stat":     queried("sandbox.stat", func(p *rpc.SandboxStatParams, id rpc.SandboxID) { p.ID = id }),
	"GET /sandboxes/{id}/files/grep":     queried("sandbox.grep", func(p *rpc.SandboxGrepParams, id rpc.SandboxID) { p.ID = id }),
	"GET /sandboxes/{id}/files/watch":    exchange.watchSandbox,
	"GET /sandboxes/{id}/files/download": exchange.downloadFromSandbox,
	"POST /sandboxes/{id}/files/upload":  exchange.uploadToSandbox,
	"POST /sandboxes/{id}/files/write":   posted("sandbox.write", http.StatusOK, func(p *rpc.SandboxWriteParams, id rpc.SandboxID) { p.ID = id }),
	"POST /sandboxes/{id}/files/mkdir":   posted("sandbox.mkdir", http.StatusOK, func(p *rpc.SandboxMkdirParams, id rpc.SandboxID) { p.ID = id }),
	"POST /sandboxes/{id}/files/move":    posted("sandbox.move", http.StatusOK, func(p *rpc.SandboxMoveParams, id rpc.SandboxID) { p.ID = id }),
	"POST /sandboxes/{id}/files/remove":  posted("sandbox.remove", http.StatusOK, func(p *rpc.SandboxRemoveParams, id rpc.SandboxID) { p.ID = id }),
}

// invoke returns a method's result in JSON.
func invoke[P any](x exchange, method string, params P) ([]byte, error) {
	encoded, err := codec.Marshal(params)
	if err != nil {
		return nil, fault.From(err, rpc.CodeInvalid, "")
	}
	if web.Revoked(x.r.Context()) { // Not every method looks at its context.
		return nil, auth.ErrRevoked
	}
	result, failure := x.Invoke(x.r.Context(), method, encoded)
	if x.Server.Keys.Revoked(x.Caller.KeyID()) { // The call's job is stopped before its context ends.
		return nil, auth.ErrRevoked
	}
	if failure == nil {
		failure = api.HoldReply(x.held, result)
	}
	return result, asError(failure)
}

func asError(e *rpc.Error) error {
	if e == nil {
		return nil
	}
	return e
}

// call is like invoke, and decodes the result.
func call[R, P any](x exchange, method string, params P) (*R, error) {
	result, err := invoke(x, method, params)
	if err != nil {
		return nil, err
	}
	return codec.Unmarshal[R](result)
}

// relay answers with a method's result as it is.
func relay[P any](x exchange, method string, params P, status int) error {
	result, err := invoke(x, method, params)
	if err == nil {
		web.Respond(x.w, status, result)
	}
	return err
}

func (x exchange) metrics() error {
	m, err := call[rpc.Metrics](x, "system.metrics", struct{}{})
	if err == nil {
		x.w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		_, _ = x.w.Write([]byte(m.Text)) // A client that has gone needs no answer.
	}
	return err
}

func fail(w http.ResponseWriter, err error) {
	status, e := web.Explain(w.Header(), err)
	body, _ := codec.Marshal(map[string]*rpc.Error{"error": e}) // An error is plain data, which always encodes.
	web.Respond(w, status, body)
}

func (x exchange) submit() error {
	body, err := x.body()
	if err != nil {
		return err
	}
	job, err := request.Parse(body)
	if err == nil && job.Workspace.Path != "" {
		job.Workspace.Path, err = filepath.Abs(job.Workspace.Path)
	}
	if err != nil {
		return err
	}
	return relay(x, "job.submit", rpc.RequestParams{Request: job}, http.StatusAccepted)
}

func (x exchange) job() (rpc.JobID, error) {
	id := rpc.JobID(x.r.PathValue("job"))
	if request.CheckID(id) != nil {
		return "", fault.New(rpc.CodeNotFound, "", "there is no job %.80q", id)
	}
	return id, nil
}

func onJob(method string) func(exchange) error {
	return func(x exchange) error {
		id, err := x.job()
		if err != nil {
			return err
		}
		return relay(x, method, rpc.JobParams{JobID: id}, http.StatusOK)
	}
}

func (x exchange) artifact() error {
	id, err := x.job()
	if err != nil {
		return err
	}
	return asError(x.OpenArtifact(x.r.Context(), id, x.r.PathValue("path"), x.sendAs(x.r.PathValue("path"))))
}

const slowestDownload = 32 << 10 // bytes a second

// sendAs has a browser save a job's file, and never show or run it.
func (x exchange) sendAs(name string) func(*os.File) {
	return func(f *os.File) {
		x.w.Header().Set("Content-Type", "application/octet-stream")
		x.w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": path.Base(name)}))
		if info, err := f.Stat(); err == nil { // The deadline matters because the file's workspace cannot be deleted meanwhile.
			_ = http.NewResponseController(x.w).SetWriteDeadline(time.Now().Add(web.BodyTimeout + time.Duration(info.Size()/slowestDownload)*time.Second))
		}
		defer web.OnRevocation(x.r.Context(), func() { f.Close() })()
		http.ServeContent(x.w, x.r, "", time.Time{}, f)
	}
}
