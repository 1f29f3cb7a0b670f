package http

import (
	"net/http"
	"net/http/httputil"

	"github.com/agent-runner/agent-runner/daemon/internal/api"
	"github.com/agent-runner/agent-runner/daemon/internal/api/e2b"
	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/rpc"
)

// serveE2B answers a client of E2B. No such request reaches our own routes, or carries a right that a browser would add by itself.
func (t *Server) serveE2B(w http.ResponseWriter, r *http.Request, s *settings, visit *e2b.Visit) {
	refuse := func(err error) {
		dropBody(w)
		e2b.Fail(w, err)
	}
	if !visit.IsForUsersPort() && s.shareWithOrigin(w.Header(), r) {
		w.WriteHeader(http.StatusNoContent)
		return
	}
	if err := t.e2b.Admit(r, visit); err != nil {
		refuse(t.reject(w, r, rpc.DoorE2B, visit.ClaimedKey(r), err))
		return
	}
	caller := visit.Caller()
	if visit.IsForUsersPort() { // Anyone may send these, so they take none of the key's connections. The sandbox bounds its own.
		t.serveWhileValid(caller, w, r, func(w http.ResponseWriter, r *http.Request) {
			if err := t.forwardE2B(w, r, s, visit); err != nil {
				refuse(err)
			}
		})
		return
	}
	if visit.Sandbox == "" { // What is sent to a sandbox is bounded by how much may be under way at once.
		if err := t.countRequest(w, caller, rpc.KeyE2B); err != nil {
			refuse(err)
			return
		}
	}
	if err := t.serveAs(caller, w, r, visit.Serve); err != nil {
		refuse(err)
	}
}

func (t *Server) forwardE2B(w http.ResponseWriter, r *http.Request, s *settings, visit *e2b.Visit) error {
	if err := visit.OpenPort(r); rpc.CodeOf(err) == rpc.CodeUnauthorized {
		return t.reject(w, r, rpc.DoorE2B, visit.ClaimedKey(r), err)
	} else if err != nil {
		return err
	}
	sandbox, refusal := api.Call{Server: t.api, Caller: visit.Caller()}.ReachPort(r.Context(), visit.Sandbox, visit.Port)
	if refusal != nil {
		return refusal
	}
	if visit.ByHost {
		clear(w.Header()) // The page has the headers that its server gives it.
	}
	return portProxy{
		sandbox: sandbox, port: visit.Port,
		rewrite: func(r *httputil.ProxyRequest) {
			s.dropCredentials(r.Out.Header)
			visit.DropCredentials(r.Out.Header)
			r.Out.Header.Set("X-Forwarded-Proto", web.Scheme(r.In))
		},
		confine: func(response *http.Response) {
			confineToHost(response.Header)
			if !visit.ByHost { // The response comes from the API's origin.
				disown(response.Header)
			}
		},
	}.serve(w, r)
}
