package e2b

import (
	"cmp"
	"context"
	"crypto/rand"
	"net/http"
	"strings"

	"github.com/google/uuid"

	"github.com/agent-runner/agent-runner/rpc"
)

type snapshotInfo struct {
	SnapshotID string   `json:"snapshotID"`
	Names      []string `json:"names"`
}

// snapshot takes a checkpoint, and keeps it as a template's build.
func (x exchange) snapshot() error {
	p, err := fromBody[struct {
		Name   string `json:"name"`
		Memory *bool  `json:"memory"`
	}](x)
	if err != nil {
		return err
	}
	ctx := x.r.Context()
	name, which := splitTag(cmp.Or(p.Name, "snapshot-"+strings.ToLower(rand.Text())))
	from, err := x.load(ctx, x.id())
	if err := cmp.Or(checkNames("name", name, which), err); err != nil {
		return err
	}
	if p.Memory != nil && *p.Memory && from.Backend.Kind != rpc.Firecracker {
		return unsupported("a snapshot of a jail's memory", `use the mode "filesystem"`)
	}
	taken, err := ask[rpc.SandboxCheckpoint](ctx, x.call, "sandbox.checkpoint", rpc.SandboxCheckpointParams{ID: from.ID, Memory: p.Memory})
	if err != nil {
		return err
	}
	b := &build{
		ID: uuid.NewString(), Status: ready, CreatedAt: taken.CreatedAt, SnapshotOf: from.ID,
		product: product{Backend: rpc.Backend{Kind: from.Backend.Kind}, Checkpoint: taken.Checkpoint, HasMemory: taken.Memory, Habits: from.habits},
	}
	if err := x.changeTemplate(ctx, "snapshot", name, true, func(t *template) error {
		t.Builds = append(t.Builds, b)
		t.assign(b, []string{which})
		return nil
	}); err != nil {
		x.free(context.WithoutCancel(ctx), b.product)
		return err
	}
	return reply(x, http.StatusCreated, snapshotInfo{name + ":" + which, []string{name + ":" + which}})
}

func (x exchange) listSnapshots() error {
	query, errQuery := x.query("sandboxID", "name", "limit", "nextToken")
	all, err := x.templates()
	if err := cmp.Or(errQuery, err); err != nil {
		return err
	}
	of := rpc.SandboxID(query.Get("sandboxID"))
	name, which, _ := strings.Cut(query.Get("name"), ":")
	found := map[position]snapshotInfo{}
	for _, t := range all {
		for tagged := range t.Tags {
			b, id := t.build(tagged), t.Name+":"+tagged
			if b.SnapshotOf != "" && cmp.Or(of, b.SnapshotOf) == b.SnapshotOf && (name == "" || templateID(name) == t.ID) && cmp.Or(which, tagged) == tagged {
				found[positionAt(b.CreatedAt, id)] = snapshotInfo{id, []string{id}}
			}
		}
	}
	return replyPage(x, query, found)
}
