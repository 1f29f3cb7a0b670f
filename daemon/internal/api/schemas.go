package api

import (
	"encoding/json"
	"reflect"
	"strings"
	"time"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/agent-runner/agent-runner/rpc"
)

// definitions are the JSON Schemas of package rpc's structs and enumerations, under their Go names.
type definitions map[string]*jsonschema.Schema

// refer returns the schema for a value of type t. For a struct or an enumeration, that is a reference into d.
func (d definitions) refer(t reflect.Type) (*jsonschema.Schema, error) {
	if t.Kind() == reflect.Pointer {
		schema, err := d.refer(t.Elem())
		return &jsonschema.Schema{AnyOf: []*jsonschema.Schema{schema, {Type: "null"}}}, err
	}
	isStruct := t.Kind() == reflect.Struct && t.PkgPath() == reflect.TypeFor[rpc.Error]().PkgPath()
	if !isStruct && enumerations[t] == nil {
		return d.define(t)
	}
	var err error
	if d[t.Name()] == nil {
		d[t.Name()], err = d.define(t)
	}
	return &jsonschema.Schema{Ref: "#/components/schemas/" + t.Name()}, err
}

// define returns the schema of t itself, in which the types that t is made of are references.
func (d definitions) define(t reflect.Type) (*jsonschema.Schema, error) {
	schema, err := jsonschema.ForType(t, schemaOptions())
	if err != nil {
		return nil, err
	}
	schema.Enum = enumerations[t]
	switch {
	case schema.Items != nil:
		schema.Type, schema.Types = "array", nil // The codec writes a nil list as [].
		schema.Items, err = d.refer(t.Elem())
	case t.Kind() == reflect.Map:
		schema.AdditionalProperties, err = d.refer(t.Elem())
	case schema.Properties != nil:
		for _, field := range reflect.VisibleFields(t) {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			if err == nil && schema.Properties[name] != nil {
				schema.Properties[name], err = d.refer(field.Type)
			}
		}
	}
	return schema, err
}

// schemaOptions describe the types whose JSON is not what their Go type says.
func schemaOptions() *jsonschema.ForOptions {
	return &jsonschema.ForOptions{TypeSchemas: map[reflect.Type]*jsonschema.Schema{
		reflect.TypeFor[json.RawMessage](): {Type: "object"},
		reflect.TypeFor[[]byte]():          {Type: "string", ContentEncoding: "base64"},
		reflect.TypeFor[time.Time]():       {Type: "string", Format: "date-time"},
		reflect.TypeFor[rpc.File](): {OneOf: []*jsonschema.Schema{{Type: "string"}, {
			Type: "object", Required: []string{"base64"},
			Properties: map[string]*jsonschema.Schema{"base64": {Type: "string", ContentEncoding: "base64"}, "executable": {Type: "boolean"}},
		}}},
	}}
}

// enumerations has the values of each type that has only its constants. A test compares it with package rpc's source.
var enumerations = byType(
	rpc.Allow, rpc.Deny,
	rpc.LocalProcess, rpc.Container, rpc.Firecracker,
	rpc.Added, rpc.Modified, rpc.Deleted,
	rpc.CodeInvalid, rpc.CodeTooLarge, rpc.CodeConflict, rpc.CodeShellDenied, rpc.CodeCommandDenied, rpc.CodeEnvDenied, rpc.CodePathDenied,
	rpc.CodeBlocked, rpc.CodeNetworkDenied, rpc.CodeLimitExceeded, rpc.CodeArtifactDenied, rpc.CodeImageDenied, rpc.CodeUserDenied,
	rpc.CodeReadOnly, rpc.CodeRateLimited, rpc.CodeTimedOut, rpc.CodeCancelled, rpc.CodeInterrupted, rpc.CodeCommandNotFound,
	rpc.CodeCwdNotFound, rpc.CodeUserNotFound, rpc.CodeSpawnFailed, rpc.CodeSnapshotFailed, rpc.CodeArtifactCollectionFailed,
	rpc.CodeBuildFailed, rpc.CodeImageQuotaExceeded, rpc.CodeBackendUnavailable, rpc.CodeQueueFull, rpc.CodeQuotaExceeded, rpc.CodeNotFound,
	rpc.CodeUnauthorized, rpc.CodeReplyTooLarge, rpc.CodeStoreFailed, rpc.CodeInternal,
	rpc.ExcludeAll, rpc.ExcludeSecrets,
	rpc.DoorSocket, rpc.DoorEmbedded, rpc.DoorMCP, rpc.DoorHTTP, rpc.DoorE2B, rpc.DoorSchedule, rpc.DoorAgent,
	rpc.ExpiryDelete, rpc.ExpiryPause, rpc.ExpiryStop,
	rpc.FileWatching, rpc.FileCreated, rpc.FileModified, rpc.FileAttributes, rpc.FileRemoved, rpc.FileOverflow,
	rpc.KindFile, rpc.KindExecutable, rpc.KindSymlink, rpc.KindDirectory, rpc.KindSpecial,
	rpc.ImageBuilt, rpc.ImageImported, rpc.ImagePulled,
	rpc.IsolateFilesystem, rpc.IsolateNetwork, rpc.IsolateMemory, rpc.IsolateCPU, rpc.IsolateProcesses, rpc.IsolateDisk, rpc.IsolateSyscalls,
	rpc.KeyServer, rpc.KeyPublic, rpc.KeyE2B,
	rpc.LimitMemory, rpc.LimitProcesses, rpc.LimitCPUTime, rpc.LimitDisk,
	rpc.NetworkDisabled, rpc.NetworkAllowlist, rpc.NetworkEnabled,
	rpc.OutcomeAllow, rpc.OutcomeDeny, rpc.OutcomeEnded,
	rpc.SandboxRunning, rpc.SandboxPaused, rpc.SandboxStopped,
	rpc.ScheduleRunQueued, rpc.ScheduleRunRunning, rpc.ScheduleRunSucceeded, rpc.ScheduleRunFailed, rpc.ScheduleRunDenied,
	rpc.ScheduleRunCancelled, rpc.ScheduleRunInterrupted, rpc.ScheduleRunMissed, rpc.ScheduleRunSkipped,
	rpc.ScheduleActive, rpc.SchedulePaused, rpc.ScheduleDisabled,
	rpc.SnapshotCopy, rpc.SnapshotLive,
	rpc.SourceLocalPath, rpc.SourceInline, rpc.SourceNone, rpc.SourceWorkspace,
	rpc.StatusQueued, rpc.StatusRunning, rpc.StatusCompleted, rpc.StatusPolicyDenied, rpc.StatusTimedOut, rpc.StatusCancelled,
	rpc.StatusSetupFailed, rpc.StatusBackendUnavailable, rpc.StatusInterrupted,
	rpc.StopRequested, rpc.StopExpired, rpc.StopRestored, rpc.StopShutdown, rpc.StopCrash, rpc.StopLost, rpc.StopPolicy, rpc.StopRevoked,
	rpc.Stdout, rpc.Stderr,
	rpc.TimingCron, rpc.TimingEvery, rpc.TimingAt,
	rpc.WriteWorkspaceOnly, rpc.WriteReadOnly,
)

// byType groups constants by their type.
func byType(constants ...any) map[reflect.Type][]any {
	groups := map[reflect.Type][]any{}
	for _, constant := range constants {
		t := reflect.TypeOf(constant)
		groups[t] = append(groups[t], constant)
	}
	return groups
}
