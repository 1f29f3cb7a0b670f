package http

import (
	"cmp"
	"errors"
	"maps"
	"mime"
	"net/http"
	"net/url"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/internal/nearest"
	"github.com/agent-runner/agent-runner/rpc"
)

func (x exchange) workspace() rpc.WorkspaceID { return rpc.WorkspaceID(x.r.PathValue("id")) }

// posted returns a route whose body has a method's parameters. place adds what the path says.
func posted[P any, ID ~string](method string, status int, place func(*P, ID)) func(exchange) error {
	return func(x exchange) error {
		params, err := fromBody[P](x)
		if err != nil {
			return err
		}
		place(params, ID(x.r.PathValue("id")))
		return relay(x, method, params, status)
	}
}

// queried is like posted, for a route whose query has the parameters.
func queried[P any, ID ~string](method string, place func(*P, ID)) func(exchange) error {
	return func(x exchange) error {
		params, err := fromQuery[P](x)
		if err != nil {
			return err
		}
		place(params, ID(x.r.PathValue("id")))
		return relay(x, method, params, http.StatusOK)
	}
}

func (x exchange) body() ([]byte, error) {
	// A web page can send other types without asking first.
	if kind, _, _ := mime.ParseMediaType(x.r.Header.Get("Content-Type")); kind != "application/json" {
		return nil, web.WithStatus(http.StatusUnsupportedMediaType, fault.Invalid("Content-Type", "must be application/json"))
	}
	return web.ReadBody(x.w, x.r, x.held)
}

func fromBody[P any](x exchange) (*P, error) {
	body, err := x.body()
	if err != nil {
		return nil, err
	}
	return codec.Decode[P](body)
}

// fromQuery is as strict as fromBody. A list is given by repeating its name, and so is a map, with KEY=VALUE each time.
func fromQuery[P any](x exchange) (*P, error) {
	query, err := url.ParseQuery(x.r.URL.RawQuery)
	if err != nil {
		return nil, fault.Invalid("the query", "%v", err)
	}
	params, fields := new(P), map[string]reflect.Value{}
	for _, field := range reflect.VisibleFields(reflect.TypeFor[P]()) {
		if !field.Anonymous {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			fields[name] = reflect.ValueOf(params).Elem().FieldByIndex(field.Index)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(query)) {
		field, known := fields[name]
		if !known {
			return nil, fault.Invalid(name, "unknown parameter; the nearest is %s", nearest.Name(name, slices.Sorted(maps.Keys(fields))))
		}
		if name == "path" { // A URL can carry a name's own bytes.
			query[name][0] = rpc.PathAsText(query[name][0])
		}
		if err := set(field, query[name]); err != nil {
			return nil, fault.Invalid(name, "%v", err)
		}
	}
	return params, nil
}

func set(field reflect.Value, texts []string) error {
	switch text := texts[0]; {
	case slices.ContainsFunc(texts, func(text string) bool { return !utf8.ValidString(text) }):
		return errors.New("is not UTF-8")
	case field.Kind() == reflect.Slice:
		field.Set(reflect.ValueOf(texts))
	case field.Kind() == reflect.Map:
		return setPairs(field, texts)
	case len(texts) > 1:
		return errors.New("given twice")
	case field.Kind() == reflect.Bool:
		yes, err := strconv.ParseBool(cmp.Or(text, "true"))
		field.SetBool(yes)
		if err != nil {
			return errors.New("want true or false")
		}
	case field.CanInt():
		number, err := strconv.ParseInt(cmp.Or(text, "0"), 10, 64)
		field.SetInt(number)
		if err != nil {
			return errors.New("want a whole number")
		}
	default:
		field.SetString(text)
	}
	return nil
}

func setPairs(field reflect.Value, texts []string) error {
	pairs := map[string]string{}
	for _, text := range texts {
		key, value, isPair := strings.Cut(text, "=")
		if !isPair {
			return errors.New("want KEY=VALUE")
		}
		if _, twice := pairs[key]; twice {
			return errors.New("has a key twice")
		}
		pairs[key] = value
	}
	field.Set(reflect.ValueOf(pairs))
	return nil
}
