package api

import (
	"context"
	"encoding/json"
	"maps"
	"reflect"
	"slices"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/internal/version"
	"github.com/agent-runner/agent-runner/rpc"
)

// A document describes the table in OpenRPC. The Python package's types are generated from it.
type document struct {
	OpenRPC string `json:"openrpc"`
	Info    struct {
		Title   string `json:"title"`
		Version string `json:"version"`
	} `json:"info"`
	Methods    []description `json:"methods"`
	Components struct {
		Schemas definitions `json:"schemas"`
	} `json:"components"`
}

type description struct {
	Name           string       `json:"name"`
	Summary        string       `json:"summary"`
	ParamStructure string       `json:"paramStructure"`
	Params         []descriptor `json:"params"`
	Result         descriptor   `json:"result"`
	// Notifications is an extension, as OpenRPC has no word for what a server sends before a result.
	Notifications []descriptor `json:"x-notifications,omitzero"`
}

type descriptor struct {
	Name     string             `json:"name"`
	Required bool               `json:"required,omitzero"`
	Schema   *jsonschema.Schema `json:"schema"`
}

// notificationTypes has the type of each notification's parameters.
var notificationTypes = map[string]reflect.Type{
	rpc.NotifyStarted:   reflect.TypeFor[rpc.Started](),
	rpc.NotifyOutput:    reflect.TypeFor[rpc.OutputChunk](),
	rpc.NotifyProgress:  reflect.TypeFor[rpc.Progress](),
	rpc.NotifyReady:     reflect.TypeFor[rpc.Ready](),
	rpc.NotifyData:      reflect.TypeFor[rpc.DataHeader](),
	rpc.NotifyFileEvent: reflect.TypeFor[rpc.FileEvent](),
}

// notifications lists what each method can send before its result.
var notifications = map[string][]string{
	"job.run":          {rpc.NotifyStarted, rpc.NotifyOutput},
	"job.exec":         {rpc.NotifyStarted, rpc.NotifyOutput},
	"job.attach":       {rpc.NotifyOutput},
	"workspace.exec":   {rpc.NotifyStarted, rpc.NotifyOutput},
	"sandbox.create":   {rpc.NotifyProgress},
	"sandbox.exec":     {rpc.NotifyStarted, rpc.NotifyOutput},
	"sandbox.upload":   {rpc.NotifyReady},
	"sandbox.download": {rpc.NotifyData},
	"sandbox.watch":    {rpc.NotifyFileEvent},
	"image.pull":       {rpc.NotifyProgress},
	"image.build":      {rpc.NotifyProgress, rpc.NotifyStarted, rpc.NotifyOutput},
	"image.export":     {rpc.NotifyData},
}

func (s *Server) discover(context.Context, auth.Caller, *none) (json.RawMessage, error) {
	doc := document{OpenRPC: "1.3.2"}
	doc.Info.Title, doc.Info.Version = "agent-runner", version.Number
	doc.Components.Schemas = definitions{}
	for _, name := range slices.Sorted(maps.Keys(s.Methods)) {
		d, err := describe(s.Methods[name], doc.Components.Schemas)
		if err != nil {
			return nil, err
		}
		doc.Methods = append(doc.Methods, d)
	}
	return json.Marshal(doc)
}

func describe(m Method, shared definitions) (description, error) {
	d := description{Name: m.name, Summary: m.summary, ParamStructure: "by-name", Params: []descriptor{}, Result: descriptor{Name: "result"}}
	params, err := shared.define(m.params)
	if err != nil {
		return d, err
	}
	for _, field := range params.PropertyOrder {
		d.Params = append(d.Params, descriptor{field, slices.Contains(params.Required, field), params.Properties[field]})
	}
	for _, name := range notifications[m.name] {
		schema, err := shared.refer(notificationTypes[name])
		if err != nil {
			return d, err
		}
		d.Notifications = append(d.Notifications, descriptor{Name: name, Schema: schema})
	}
	result := m.result
	if result.Kind() == reflect.Pointer {
		result = result.Elem()
	}
	d.Result.Schema, err = shared.refer(result)
	return d, err
}
