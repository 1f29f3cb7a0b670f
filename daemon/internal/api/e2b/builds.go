package e2b

import (
	"cmp"
	"context"
	"net/http"
	"strings"

	"github.com/google/uuid"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

// baseImage is what clients build on unless they name an image.
const baseImage = "e2bdev/base"

// maxCommands bounds a template's commands, which are kept in each sandbox's metadata.
const maxCommands = 8 << 10

type buildRequest struct {
	Name          string   `json:"name"`
	Alias         string   `json:"alias"`
	Tags          []string `json:"tags"`
	CPUCount      *int64   `json:"cpuCount"`
	MemoryMB      *int64   `json:"memoryMB"`
	MinFreeDiskMB int64    `json:"minFreeDiskMb"`
	TeamID        lacking  `json:"teamID"`
	MaxCPUCount   lacking  `json:"maxCpuCount"`
	MaxMemoryMB   lacking  `json:"maxMemoryMB"`
}

// requestBuild adds a build that waits for its files and its steps. The tags stay where they are until it is ready.
func (x exchange) requestBuild() error {
	p, err := fromBody[buildRequest](x)
	if err != nil {
		return err
	}
	if !x.canUseImages() {
		return fault.New(rpc.CodeInvalid, needsImages, "this daemon cannot build a template")
	}
	name, which, isTagged := strings.Cut(cmp.Or(p.Name, p.Alias), ":")
	if isTagged {
		p.Tags = append(p.Tags, which)
	} else if len(p.Tags) == 0 {
		p.Tags = []string{defaultTag}
	}
	if err := cmp.Or(checkNames("name", name), checkNames("tags", p.Tags...),
		refuseGiven(map[string]lacking{"teamID": p.TeamID, "maxCpuCount": p.MaxCPUCount, "maxMemoryMB": p.MaxMemoryMB})); err != nil {
		return err
	}
	b := &build{ID: uuid.NewString(), Status: waiting, CreatedAt: store.Now(), Tags: p.Tags}
	b.Limits = rpc.Limits{CPUCount: p.CPUCount, MemoryMB: p.MemoryMB}
	if p.MinFreeDiskMB > *request.Effective(b.Limits, x.api.Config().Ceilings()).DiskMB { // A sandbox's image takes none of its disk.
		b.Limits.DiskMB = &p.MinFreeDiskMB
	}
	if err := x.changeTemplate(x.r.Context(), "request_build", name, true, func(t *template) error {
		t.Builds = append(t.Builds, b)
		return nil
	}); err != nil {
		return err
	}
	return reply(x, http.StatusAccepted, struct {
		TemplateID string   `json:"templateID"`
		BuildID    string   `json:"buildID"`
		Public     bool     `json:"public"`
		Names      []string `json:"names"`
		Aliases    []string `json:"aliases"`
		Tags       []string `json:"tags"`
	}{templateID(name), b.ID, false, []string{name}, []string{name}, p.Tags})
}

func buildIn(t *template, id string) (*build, error) {
	if b := t.build(id); b != nil {
		return b, nil
	}
	return nil, fault.New(rpc.CodeNotFound, "", "the build %.80q was not found", id)
}

func (x exchange) startBuild() error {
	r, err := fromBody[recipe](x)
	if err != nil {
		return err
	}
	if len(r.Registry) > 0 {
		return unsupported("fromImageRegistry", "the operator keeps registries' credentials, in [images] auth_file")
	}
	if text, _ := codec.Marshal([]string{r.StartCmd, r.ReadyCmd}); len(text) > maxCommands { // Texts always encode.
		return fault.New(rpc.CodeInvalid, "copy a script into the template, and run that", "startCmd and readyCmd have more than %d bytes together", maxCommands)
	}
	base, err := x.baseOf(x.r.Context(), r)
	if err != nil {
		return err
	}
	work := &builder{client: x.client, recipe: r, base: base, log: &buildLog{}}
	if work.file, err = dockerfileOf(r, base, x.r.PathValue("build")); err != nil {
		return err
	}
	if err := x.changeTemplate(x.r.Context(), "start_build", x.r.PathValue("template"), false, func(t *template) error {
		b, err := buildIn(t, x.r.PathValue("build"))
		if err != nil {
			return err
		}
		if b.Status != waiting {
			return fault.New(rpc.CodeConflict, "request another", "the build %s has been started already", b.ID)
		}
		b.Backend.Image = "e2b/" + t.ID + ":" + b.ID // With this in the record, the image of a build that is cut off is freed too.
		b.Status, work.template, work.build = building, t.ID, *b
		x.logs.Store(b.ID, work.log)
		return nil
	}); err != nil {
		x.logs.Delete(work.build.ID)
		return err
	}
	if _, err := x.inBackground(work.run); err != nil {
		x.logs.Delete(work.build.ID)
		return err
	}
	x.w.WriteHeader(http.StatusAccepted)
	return nil
}

// baseOf returns what a recipe builds on, which has an image.
func (c client) baseOf(ctx context.Context, r *recipe) (*origin, error) {
	switch name, _ := splitTag(r.FromImage); {
	case (r.FromImage == "") == (r.FromTemplate == ""):
		return nil, fault.Invalid("fromImage", "give that or fromTemplate, and not both")
	case name != baseImage && r.FromImage != "":
		if err := request.CheckImage("fromImage", r.FromImage); err != nil {
			return nil, err
		}
		return &origin{product: product{Backend: rpc.Backend{Image: r.FromImage}}}, nil
	}
	base, err := c.originOf(ctx, cmp.Or(r.FromTemplate, baseTemplate))
	switch {
	case err != nil:
		return nil, err
	case base.isBuilt && base.Backend.Image == "":
		return nil, unsupported("a snapshot as fromTemplate", "build on the template that its sandbox came from")
	case base.Backend.Image == "" && r.FromImage != "": // The operator may allow E2B's own.
		base.Backend.Image = r.FromImage
	case base.Backend.Image == "":
		return nil, fault.New(rpc.CodeConflict, "name an image, or see docs/e2b.md for how to make one", "the template %q has no image to build on", r.FromTemplate)
	}
	return base, request.CheckImage("fromTemplate", base.Backend.Image)
}

func (s *Service) isBuilding(b *build) bool {
	_, isRunning := s.logs.Load(b.ID)
	return isRunning && b.Status == building
}

// statusOf takes a build that no process is running for one that has failed.
func (s *Service) statusOf(b *build) buildStatus {
	if b.Status == building && !s.isBuilding(b) {
		return failed
	}
	return b.Status
}

func (x exchange) buildStatus() error {
	query, err := x.query("logsOffset", "limit")
	if err != nil {
		return err
	}
	offset, errOffset := number(query, "logsOffset", 0)
	limit, errLimit := number(query, "limit", 100)
	stored, _ := x.logs.Load(x.r.PathValue("build")) // The record, which is read later, is stored before the log is dropped.
	t, err := x.template(x.r.PathValue("template"))
	if err := cmp.Or(errOffset, errLimit, err); err != nil {
		return err
	}
	b, err := buildIn(t, x.r.PathValue("build"))
	if err != nil {
		return err
	}
	var entries []logEntry
	if log, isRunning := stored.(*buildLog); isRunning {
		entries = log.all()
	} else if saved, err := store.ReadJSON[[]logEntry](x.templatesDir().Log(b.ID)); err == nil {
		entries = *saved
	} else if x.statusOf(b) != b.Status {
		b.Status, b.Reason = failed, &reason{Message: "the runner stopped during the build; another starts after its last whole step"}
	}
	entries = entries[min(offset, int64(len(entries))):min(offset+limit, int64(len(entries)))]
	return reply(x, http.StatusOK, struct {
		TemplateID string      `json:"templateID"`
		BuildID    string      `json:"buildID"`
		Status     buildStatus `json:"status"`
		Reason     *reason     `json:"reason,omitzero"`
		Logs       []string    `json:"logs"`
		LogEntries []logEntry  `json:"logEntries"`
	}{t.ID, b.ID, b.Status, b.Reason, nil, entries})
}
