package e2b

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	defaultTag = "default"
	// maxTemplates is how many templates and snapshots a key may have, maxBuilds how many builds each, and maxTags how many tags.
	maxTemplates, maxBuilds, maxTags = 10_000, 200, 200
	// keptBuilds is how many builds that have ended, and have no tag, a template keeps.
	keptBuilds = 3
)

// A template is a name with builds, and with tags that each lead to one of those. A snapshot is a build too.
type template struct {
	ID        string    `json:"id"`
	Name      string    `json:"name"`
	CreatedAt time.Time `json:"created_at"`
	UpdatedAt time.Time `json:"updated_at"`
	// Builds has the oldest first.
	Builds []*build `json:"builds"`
	// Tags lead only to builds that are ready.
	Tags          map[string]tag `json:"tags"`
	Spawns        int64          `json:"spawns,omitzero"`
	LastSpawnedAt *time.Time     `json:"last_spawned_at,omitzero"`
}

type tag struct {
	Build     string    `json:"build"`
	CreatedAt time.Time `json:"created_at"`
}

type buildStatus string

const (
	waiting  buildStatus = "waiting" // for its client to start it
	building buildStatus = "building"
	ready    buildStatus = "ready"
	failed   buildStatus = "error"
)

type build struct {
	ID        string      `json:"id"`
	Status    buildStatus `json:"status"`
	CreatedAt time.Time   `json:"created_at"`
	// Tags are those that it gets once it is ready.
	Tags   []string `json:"tags"`
	Reason *reason  `json:"reason,omitzero"`
	// SnapshotOf is set for a snapshot.
	SnapshotOf rpc.SandboxID `json:"snapshot_of,omitzero"`
	product
}

// A product is what sandboxes are made from: a checkpoint if it has one, or else its backend.
type product struct {
	Backend    rpc.Backend      `json:"backend,omitzero"`
	Checkpoint rpc.CheckpointID `json:"checkpoint,omitzero"`
	HasMemory  bool             `json:"has_memory,omitzero"`
	Limits     rpc.Limits       `json:"limits,omitzero"`
	Habits     habits           `json:"habits,omitzero"`
	// User is the default user of an image that a build has made.
	User string `json:"user,omitzero"`
}

// A reason says why a build has failed. Step is "base", "finalize", or a number from 1.
type reason struct {
	Message string `json:"message"`
	Step    string `json:"step,omitzero"`
}

var (
	aName       = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[a-zA-Z0-9_][a-zA-Z0-9._/-]{0,127}$`) })
	aTemplateID = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^t[0-9a-f]{24}$`) })
)

func checkNames(field string, names ...string) error {
	for _, name := range names {
		if !aName().MatchString(name) {
			return fault.Invalid(field, "%.80q is not 1 to 128 letters, digits and any of . _ / -", name)
		}
	}
	return nil
}

// templateID returns the id for a name or an id. Names that differ only in case are the same.
func templateID(name string) string {
	if aTemplateID().MatchString(name) {
		return name
	}
	sum := sha256.Sum256([]byte(strings.ToLower(name)))
	return "t" + hex.EncodeToString(sum[:12])
}

// splitTag takes apart NAME or NAME:TAG.
func splitTag(reference string) (name, tag string) {
	name, tag, _ = strings.Cut(reference, ":")
	return name, cmp.Or(tag, defaultTag)
}

// noTemplate has the words "does not exist", which clients look for.
func noTemplate(reference, hint string) error {
	return fault.New(rpc.CodeNotFound, hint, "the template %.200q does not exist", reference)
}

func (c client) templatesDir() store.TemplatesDir {
	return c.api.Store.CallerDir(c.call.Caller.Name).Templates()
}

func (c client) template(name string) (*template, error) {
	t, err := store.ReadJSON[template](c.templatesDir().Record(templateID(name)))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, noTemplate(name, "")
	}
	return t, err
}

// templates returns all but those that are damaged, which can still be deleted by name.
func (c client) templates() (all []*template, _ error) {
	ids, err := c.templateIDs()
	for _, id := range ids {
		if t, err := c.template(id); err == nil {
			all = append(all, t)
		}
	}
	return all, err
}

func (c client) templateIDs() (ids []string, _ error) {
	entries, err := os.ReadDir(c.templatesDir().Records())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, e := range entries {
		if id := strings.TrimSuffix(e.Name(), filepath.Ext(e.Name())); aTemplateID().MatchString(id) {
			ids = append(ids, id)
		}
	}
	return ids, err
}

// build returns the build with a tag or an id, or nil.
func (t *template) build(which string) *build {
	id := cmp.Or(t.Tags[which].Build, which)
	if i := slices.IndexFunc(t.Builds, func(b *build) bool { return b.ID == id }); i >= 0 {
		return t.Builds[i]
	}
	return nil
}

func (t *template) tagsOf(b *build) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(t.Tags)), func(name string) bool { return t.Tags[name].Build != b.ID })
}

func (t *template) assign(b *build, tags []string) {
	for _, name := range tags {
		t.Tags[name] = tag{b.ID, store.Now()}
	}
}

// changeTemplate stores what edit makes of a template, and then frees the builds that have gone from it. One without builds is deleted.
// With create, edit gets an empty template if there is none. The audit log gets the action.
func (c client) changeTemplate(ctx context.Context, action, name string, create bool, edit func(*template) error) (err error) {
	defer func() { c.audit(action, name, err) }()
	if err := policy.MayWrite(c.api.Config()); err != nil {
		return err
	}
	ctx, file := context.WithoutCancel(ctx), c.templatesDir().Record(templateID(name))
	done, _ := c.turns.take(ctx, file) // The context never ends.
	defer done()
	t, err := c.template(name)
	if create && rpc.CodeOf(err) == rpc.CodeNotFound {
		t, err = c.newTemplate(name)
	}
	if err != nil {
		return err
	}
	before := slices.Clone(t.Builds)
	if err := edit(t); err != nil {
		return err
	}
	c.prune(t)
	switch {
	case len(t.Builds) > maxBuilds || len(t.Tags) > maxTags:
		return fault.New(rpc.CodeQuotaExceeded, "remove some tags", "a template may have %d builds and %d tags", maxBuilds, maxTags)
	case len(t.Builds) == 0:
		err = os.Remove(file)
	default:
		t.UpdatedAt = store.Now()
		err = store.WriteJSON(file, t, atomicfs.Durable)
	}
	for _, b := range before {
		if err == nil && !slices.Contains(t.Builds, b) {
			c.free(ctx, b.product)
			_ = os.Remove(c.templatesDir().Log(b.ID)) // Not every build has one.
		}
	}
	return err
}

// audit records a change to the catalog, which no method of the table makes, or its refusal.
func (c client) audit(action, subject string, err error) {
	entry := c.call.Caller.Entry("template."+action, rpc.OutcomeAllow)
	entry.Subject = fault.Clip(subject)
	if err != nil {
		why := fault.From(err, rpc.CodeInternal, "")
		if why.Code == rpc.CodeInvalid || why.Code == rpc.CodeNotFound {
			return
		}
		entry.Outcome, entry.Code, entry.Message = rpc.OutcomeDeny, why.Code, why.Message
	}
	c.api.Audit.Record(entry)
}

func (c client) newTemplate(name string) (*template, error) {
	ids, err := c.templateIDs()
	if len(ids) >= maxTemplates {
		return nil, fault.New(rpc.CodeQuotaExceeded, "delete one", "you have %d templates and snapshots", len(ids))
	}
	return &template{ID: templateID(name), Name: name, CreatedAt: store.Now(), Tags: map[string]tag{}}, err
}

// prune drops the older builds that no tag leads to. It spares those that a client may still be at work on.
func (c client) prune(t *template) {
	untagged := 0
	for i, b := range slices.Backward(t.Builds) {
		if b.Status == waiting && time.Since(b.CreatedAt) < uploadLife || c.isBuilding(b) || len(t.tagsOf(b)) > 0 {
			continue
		}
		untagged++
		if untagged > keptBuilds {
			t.Builds = slices.Delete(t.Builds, i, i+1)
		}
	}
}

// free removes the checkpoint and the image that a build has made. The sandboxes that have come from them keep their files.
func (c client) free(ctx context.Context, p product) {
	var errs []error
	if p.Checkpoint != "" {
		errs = append(errs, tell(ctx, c.call, "sandbox.delete_checkpoint", rpc.SandboxCheckpointRef{Checkpoint: string(p.Checkpoint)}))
	}
	if p.Backend.Image != "" {
		errs = append(errs, tell(ctx, c.call, "image.remove", rpc.ImageRemoveParams{Image: p.Backend.Image}))
	}
	errs = slices.DeleteFunc(errs, func(err error) bool { return rpc.CodeOf(err) == rpc.CodeNotFound }) // A build may not have got so far.
	if err := errors.Join(errs...); err != nil {
		c.api.Log.Error("cannot free what a template no longer needs", "caller", c.call.Caller.Name, "cause", err)
	}
}

// noteSpawn counts a new sandbox, which does not fail if that cannot be done.
func (c client) noteSpawn(ctx context.Context, id string) {
	file := c.templatesDir().Record(templateID(id))
	done, err := c.turns.take(ctx, file)
	if err != nil {
		return
	}
	defer done()
	if t, err := c.template(id); err == nil {
		t.Spawns, t.LastSpawnedAt = t.Spawns+1, new(store.Now())
		_ = store.WriteJSON(file, t, atomicfs.Synced)
	}
}
