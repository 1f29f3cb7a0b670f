package e2b

import (
	"cmp"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/rpc"
)

type templateInfo struct {
	TemplateID    string      `json:"templateID"`
	Names         []string    `json:"names"`
	Public        bool        `json:"public"`
	IsDefault     bool        `json:"isDefault"`
	CreatedAt     time.Time   `json:"createdAt"`
	UpdatedAt     time.Time   `json:"updatedAt"`
	CreatedBy     *empty      `json:"createdBy"`
	LastSpawnedAt *time.Time  `json:"lastSpawnedAt"`
	SpawnCount    int64       `json:"spawnCount"`
	BuildCount    int         `json:"buildCount"`
	BuildStatus   buildStatus `json:"buildStatus"`

	// The other fields are those of the default build, or else of the latest. A list and a description each want them in their own place.
	buildInfo
	Aliases      []string   `json:"aliases"`
	DefaultBuild *buildInfo `json:"defaultBuild,omitzero"`
}

type buildInfo struct {
	BuildID     string      `json:"buildID"`
	Status      buildStatus `json:"status"`
	CreatedAt   time.Time   `json:"createdAt"`
	UpdatedAt   time.Time   `json:"updatedAt"`
	Tags        []string    `json:"tags"`
	CPUCount    *int64      `json:"cpuCount"`
	MemoryMB    *int64      `json:"memoryMB"`
	DiskSizeMB  *int64      `json:"diskSizeMB"`
	EnvdVersion string      `json:"envdVersion"`
}

func (c client) infoOf(t *template) templateInfo {
	b := cmp.Or(t.build(defaultTag), t.Builds[len(t.Builds)-1])
	limits, status := request.Effective(b.Limits, c.api.Config().Ceilings()), c.statusOf(b)
	info := templateInfo{
		TemplateID: t.ID, Names: []string{t.Name}, Aliases: []string{t.Name}, CreatedAt: t.CreatedAt, UpdatedAt: t.UpdatedAt,
		LastSpawnedAt: t.LastSpawnedAt, SpawnCount: t.Spawns, BuildCount: len(t.Builds), BuildStatus: status,
		buildInfo: buildInfo{b.ID, status, b.CreatedAt, t.UpdatedAt, t.tagsOf(b), limits.CPUCount, limits.MemoryMB, limits.DiskMB, envdVersion},
	}
	if b == t.build(defaultTag) {
		info.DefaultBuild = new(info.buildInfo)
	}
	return info
}

func (x exchange) listTemplates() error {
	query, errQuery := x.query("limit", "nextToken")
	all, err := x.templates()
	if err := cmp.Or(errQuery, err); err != nil {
		return err
	}
	found := map[position]templateInfo{}
	for _, t := range all {
		if slices.ContainsFunc(t.Builds, func(b *build) bool { return b.SnapshotOf == "" }) {
			found[positionAt(t.CreatedAt, t.ID)] = x.infoOf(t)
		}
	}
	return replyPage(x, query, found)
}

func (x exchange) describeTemplate() error {
	t, err := x.template(x.r.PathValue("template"))
	if err != nil {
		return err
	}
	return reply(x, http.StatusOK, x.infoOf(t))
}

// deleteTemplate deletes all builds of NAME. Of NAME:TAG it deletes that one, unless another tag leads to it too.
func (x exchange) deleteTemplate() error {
	reference := x.r.PathValue("template")
	name, which, isTagged := strings.Cut(reference, ":")
	return x.noContent(x.changeTemplate(x.r.Context(), "delete", name, false, func(t *template) error {
		if isTagged {
			b := t.build(which)
			if b == nil {
				return noTemplate(reference, "")
			}
			delete(t.Tags, which)
			if len(t.tagsOf(b)) > 0 || x.isBuilding(b) {
				return nil
			}
			t.Builds = slices.DeleteFunc(t.Builds, func(other *build) bool { return other == b })
			if len(t.Tags) > 0 || slices.ContainsFunc(t.Builds, x.isBuilding) {
				return nil
			}
		}
		if slices.ContainsFunc(t.Builds, x.isBuilding) {
			return fault.New(rpc.CodeConflict, "wait for its end", "a build of the template %q is running", t.Name)
		}
		t.Builds = nil
		return nil
	}))
}

// aliasOrTags serves /templates/aliases/NAME and /templates/NAME/tags, which no two patterns can tell apart.
func (x exchange) aliasOrTags() error {
	switch first, second := x.r.PathValue("template"), x.r.PathValue("what"); {
	case first == "aliases":
		return x.findAlias(second)
	case second == "tags":
		return x.listTags(first)
	}
	return x.refuseRoute()
}

// findAlias says whether a sandbox can be made from a name. Clients build what it does not find.
func (x exchange) findAlias(reference string) error {
	name, which, isTagged := strings.Cut(reference, ":")
	id := reference
	t, err := x.template(name)
	switch {
	case err != nil && rpc.CodeOf(err) != rpc.CodeNotFound:
		return err
	case t != nil && (!isTagged && len(t.Tags) > 0 || t.Tags[which].Build != ""):
		id = t.ID
	case !isBuiltIn(reference):
		if found, err := x.hasImage(x.r.Context(), reference); !found {
			return cmp.Or(err, noTemplate(reference, ""))
		}
	}
	return reply(x, http.StatusOK, struct {
		TemplateID string `json:"templateID"`
		Public     bool   `json:"public"`
	}{TemplateID: id})
}

type tagInfo struct {
	Tag       string    `json:"tag"`
	BuildID   string    `json:"buildID"`
	CreatedAt time.Time `json:"createdAt"`
}

func (x exchange) listTags(name string) error {
	t, err := x.template(name)
	if err != nil {
		return err
	}
	var tags []tagInfo
	for _, name := range slices.Sorted(maps.Keys(t.Tags)) {
		tags = append(tags, tagInfo{name, t.Tags[name].Build, t.Tags[name].CreatedAt})
	}
	return reply(x, http.StatusOK, tags)
}

func (x exchange) assignTags() error {
	p, err := fromBody[struct {
		Target string   `json:"target"`
		Tags   []string `json:"tags"`
	}](x)
	if err != nil {
		return err
	}
	name, which := splitTag(p.Target)
	var b *build
	if err := x.changeTemplate(x.r.Context(), "tag", name, false, func(t *template) error {
		if b = t.build(which); b == nil || b.Status != ready {
			return noTemplate(p.Target, "it has no such tag, or that build is not ready")
		}
		t.assign(b, p.Tags)
		return checkNames("tags", p.Tags...)
	}); err != nil {
		return err
	}
	return reply(x, http.StatusCreated, struct {
		BuildID string   `json:"buildID"`
		Tags    []string `json:"tags"`
	}{b.ID, p.Tags})
}

func (x exchange) removeTags() error {
	p, err := fromBody[struct {
		Name string   `json:"name"`
		Tags []string `json:"tags"`
	}](x)
	if err != nil {
		return err
	}
	return x.noContent(x.changeTemplate(x.r.Context(), "untag", p.Name, false, func(t *template) error {
		maps.DeleteFunc(t.Tags, func(name string, _ tag) bool { return slices.Contains(p.Tags, name) })
		return nil
	}))
}
