package e2b

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
)

// An exchange is a request that has been admitted.
type exchange struct {
	client
	w    http.ResponseWriter
	r    *http.Request
	held *auth.Hold
	// sandbox is set, and is running, if the request is for one's services.
	sandbox *sandbox
}

type exchangeKey struct{}

func exchangeIn(ctx context.Context) exchange {
	x, _ := ctx.Value(exchangeKey{}).(exchange)
	return x
}

// A route answers, or returns an error without having written anything.
type route func(exchange) error

// controlRoutes has both generations of routes. Those with /v2 differ only in what a client may leave out.
var controlRoutes = map[string]route{
	"POST /sandboxes":                 exchange.create,
	"POST /v2/sandboxes":              exchange.create,
	"GET /sandboxes":                  exchange.listRunning,
	"GET /v2/sandboxes":               exchange.list,
	"GET /sandboxes/metrics":          exchange.refuseRoute,
	"GET /sandboxes/{id}":             exchange.describe,
	"DELETE /sandboxes/{id}":          exchange.kill,
	"POST /sandboxes/{id}/timeout":    exchange.setTimeout,
	"POST /sandboxes/{id}/refreshes":  exchange.refresh,
	"POST /sandboxes/{id}/pause":      exchange.pause,
	"POST /sandboxes/{id}/resume":     exchange.connect,
	"POST /sandboxes/{id}/connect":    exchange.connect,
	"POST /v2/sandboxes/{id}/connect": exchange.connect,
	"POST /sandboxes/{id}/fork":       exchange.fork,
	"PUT /sandboxes/{id}/network":     exchange.updateNetwork,
	"GET /sandboxes/{id}/metrics":     exchange.metrics,
	"POST /sandboxes/{id}/snapshots":  exchange.snapshot,
	"GET /snapshots":                  exchange.listSnapshots,

	"POST /v3/templates":                              exchange.requestBuild,
	"GET /templates/{template}/files/{hash}":          exchange.offerUpload,
	"PUT " + uploadPath:                               exchange.takeUpload,
	"POST /v2/templates/{template}/builds/{build}":    exchange.startBuild,
	"GET /templates/{template}/builds/{build}/status": exchange.buildStatus,
	"GET /v2/templates":                               exchange.listTemplates,
	"GET /v2/templates/{template}":                    exchange.describeTemplate,
	"DELETE /templates/{template}":                    exchange.deleteTemplate,
	"GET /templates/{template}/{what}":                exchange.aliasOrTags,
	"POST /templates/tags":                            exchange.assignTags,
	"DELETE /templates/tags":                          exchange.removeTags,
}

func muxOf(routes map[string]route) *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("/", route(exchange.refuseRoute))
	for pattern, handle := range routes {
		mux.Handle(pattern, handle)
	}
	return mux
}

func (handle route) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	x := exchangeIn(r.Context())
	x.r = r
	switch err := handle(x); {
	case err == nil:
	case x.sandbox != nil:
		Fail(w, unlessGone(x.sandbox.ID, orEnding(r.Context(), err)))
	default:
		Fail(w, orEnding(r.Context(), err))
	}
}

// refuseRoute does not say 404, which clients take for a sandbox or a template that has gone.
func (x exchange) refuseRoute() error {
	return web.WithStatus(http.StatusNotImplemented, unsupported(fmt.Sprintf("%.20s %.200q", x.r.Method, x.r.URL.Path), "docs/e2b.md says what is"))
}

// decode is as strict as the method table. No text at all stands for an empty object.
func decode[T any](text []byte) (*T, error) {
	if len(bytes.TrimSpace(text)) == 0 {
		return new(T), nil
	}
	return codec.Decode[T](text)
}

func fromBody[T any](x exchange) (*T, error) {
	text, err := web.ReadBody(x.w, x.r, x.held)
	if err != nil {
		return nil, err
	}
	return decode[T](text)
}

// query returns the request's query, which may have only some parameters.
func (x exchange) query(known ...string) (url.Values, error) {
	query, err := url.ParseQuery(x.r.URL.RawQuery)
	if err != nil {
		return nil, fault.Invalid("the query", "%v", err)
	}
	for _, name := range slices.Sorted(maps.Keys(query)) {
		if !slices.Contains(known, name) {
			return nil, unsupported(fmt.Sprintf("the parameter %.80q", name), "leave it out")
		}
	}
	return query, nil
}

func number(query url.Values, name string, byDefault int64) (int64, error) {
	if !query.Has(name) {
		return byDefault, nil
	}
	n, err := strconv.ParseUint(query.Get(name), 10, 53)
	if err != nil {
		return 0, fault.Invalid(name, "want a whole number that is not negative")
	}
	return int64(n), nil
}

func reply[T any](x exchange, status int, body T) error {
	text, err := codec.Marshal(body)
	if err == nil {
		web.Respond(x.w, status, text)
	}
	return err
}

// noContent answers with 204, unless it is given an error.
func (x exchange) noContent(err error) error {
	if err == nil {
		x.w.WriteHeader(http.StatusNoContent)
	}
	return err
}

// A position is where an item stands in a list. It is also the token for the page that follows that item.
type position string

func positionAt(made time.Time, id string) position {
	return position(fmt.Sprintf("%020d-%x", made.UnixMicro(), id))
}

// replyPage answers with the page of some items that the query asks for. The newest comes first, unless the query has an order.
func replyPage[T any](x exchange, query url.Values, items map[position]T) error {
	limit, err := number(query, "limit", 100)
	order := query.Get("order")
	if err := cmp.Or(err, request.Enum("order", &order, "desc", "asc")); err != nil {
		return err
	}
	positions, after := slices.Sorted(maps.Keys(items)), position(query.Get("nextToken"))
	if order == "desc" {
		slices.Reverse(positions)
	}
	positions = slices.DeleteFunc(positions, func(p position) bool { return after != "" && (p == after || (p < after) == (order == "asc")) })
	if limit = max(limit, 1); int64(len(positions)) > limit {
		positions = positions[:limit]
		x.w.Header().Set("X-Next-Token", string(positions[limit-1]))
	}
	var page []T
	for _, p := range positions {
		page = append(page, items[p])
	}
	return reply(x, http.StatusOK, page)
}
