package image

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/oci"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// leftoverLife is how long an image without a name stays, or the layers of a build or a pull that has failed.
	leftoverLife = 7 * 24 * time.Hour
	// maxLeftovers bounds how many of those a caller has in a catalog, and maxImages how many with a name.
	maxLeftovers, maxImages = 100, 10_000
	maxOtherNames           = 32
)

// A Draft is an image while it is being built or pulled. One goroutine at a time may use it.
type Draft struct {
	service *Service
	catalog *catalog
	record  record
	layers  layerMaker
}

// CheckNames says why a built image cannot have the names in a field, if it cannot.
func CheckNames(field string, names ...string) error {
	if len(names) > maxOtherNames {
		return fault.TooLarge(field, maxOtherNames, "names")
	}
	for _, name := range names {
		if r, ok := parseReference(name); !ok || r.version[0] == '@' || assets.CheckName(name) != nil {
			return fault.Invalid(field, "%.80q is no name for an image, such as \"app\" or \"team/app:1\", in lower case", name)
		}
	}
	return nil
}

// BeginBuild returns the Draft of one of a caller's own images. It must be closed.
func (s *Service) BeginBuild(ctx context.Context, caller store.Caller, name string) (*Draft, error) {
	return s.begin(ctx, s.builtBy(caller), caller, name)
}

func (s *Service) begin(ctx context.Context, c *catalog, payer store.Caller, name string) (*Draft, error) {
	if err := s.Sandboxes.AdmitDisk(); err != nil {
		return nil, err
	}
	d := &Draft{service: s, catalog: c, record: record{Hold: assets.HoldID(strings.ToLower(rand.Text())), Payer: payer, For: name, CreatedAt: store.Now()}}
	d.layers = layerMaker{sandboxes: s.Sandboxes, hold: d.record.Hold, room: d.room, overQuota: d.overQuota, held: d.note}
	s.drafts.Store(d.record.Hold, nil)
	err := c.change(func(records []record) ([]record, error) {
		own := 0
		for _, r := range records {
			if r.Payer == payer {
				own += max(1, len(r.Names))
			}
		}
		if own >= maxImages {
			return nil, fault.New(rpc.CodeImageQuotaExceeded, "remove some", "you have %d images, counting each name", own)
		}
		return append(records, d.record), nil
	})
	if err != nil {
		d.Close(ctx)
		return nil, err
	}
	return d, nil
}

func (s *Service) quota() int64 { return s.Config().Images.MaxMBPerCaller << 20 }

// usedBy counts each layer of a caller's records once.
func usedBy(caller store.Caller, records []record) (bytes int64) {
	counted := map[assets.Digest]bool{}
	for _, r := range records {
		for _, l := range r.Layers {
			if r.Payer == caller && !counted[l.ID] {
				counted[l.ID], bytes = true, bytes+l.Bytes
			}
		}
	}
	return bytes
}

func (s *Service) isLeftOver(r record) bool {
	_, open := s.drafts.Load(r.Hold)
	return !open && len(r.Names) == 0 && !r.isRemoved()
}

// isRemoved reports whether the record only counts the layers that a sandbox keeps.
func (r record) isRemoved() bool { return r.Digest == "" && r.Top != "" }

// withoutUnused returns one caller's records, less the removed images that none of its sandboxes is on any more.
func (s *Service) withoutUnused(payer store.Caller, records []record) []record {
	inUse := sync.OnceValue(func() map[assets.Digest]bool { return s.InUse(payer) })
	return slices.DeleteFunc(records, func(r record) bool { return r.Payer != payer || r.isRemoved() && !inUse()[r.Top] })
}

// records returns all that count against the quota of the draft's caller. What cannot be read has failed in begin already.
func (d *Draft) records() []record {
	built, _ := d.service.builtBy(d.record.Payer).read()
	pulled, _ := d.service.pulled.read()
	all := d.service.withoutUnused(d.record.Payer, slices.Concat(built, pulled))
	slices.SortStableFunc(all, func(a, b record) int { return a.CreatedAt.Compare(b.CreatedAt) })
	return all
}

// room returns how many bytes the caller's quota has left, once its leftovers have given way.
func (d *Draft) room() int64 {
	return d.service.quota() - usedBy(d.record.Payer, slices.DeleteFunc(d.records(), d.service.isLeftOver))
}

func (d *Draft) overQuota() error {
	return fault.With(fault.New(rpc.CodeImageQuotaExceeded, "a base counts too: remove an image with `agent-runner image remove`, and delete the sandboxes on it, or have the operator raise images.max_mb_per_caller",
		"your images would take more than %d MiB (images.max_mb_per_caller)", d.service.quota()>>20), "limit", "images.max_mb_per_caller")
}

func (d *Draft) save() error {
	return d.catalog.change(func(records []record) ([]record, error) {
		i, err := d.placeIn(records)
		if err == nil {
			records[i] = d.record
		}
		return records, err
	})
}

func (d *Draft) placeIn(records []record) (int, error) {
	i := slices.IndexFunc(records, func(r record) bool { return r.Hold == d.record.Hold })
	if i < 0 {
		return 0, fault.New(rpc.CodeConflict, "call again", "another process has removed the image while it was being made")
	}
	return i, nil
}

// note records the layers that the draft's hold has got.
func (d *Draft) note(layers []helperproto.ImageLayer) error {
	before := len(d.record.Layers)
	for _, l := range layers {
		if !slices.Contains(d.record.Layers, l) {
			d.record.Layers = append(slices.Clip(d.record.Layers), l)
		}
	}
	if len(d.record.Layers) == before {
		return nil
	}
	if err := d.save(); err != nil || d.room() >= 0 {
		return err
	}
	return d.overQuota()
}

// Use keeps a layer, with those beneath it, for the draft to build on.
func (d *Draft) Use(ctx context.Context, top assets.Digest) error {
	if found, err := d.layers.reuse(ctx, top); found || err != nil {
		return err
	}
	return fault.New(rpc.CodeConflict, "call again", "an image that is needed has just been removed")
}

// Cached returns the topmost layer after the latest step with one of the keys that a build of the caller's has taken. The draft then has the step too.
func (d *Draft) Cached(ctx context.Context, keys ...assets.Digest) (top assets.Digest, found bool, _ error) {
	records, err := d.catalog.read()
	for _, r := range slices.Backward(records) {
		for _, key := range keys {
			if top, found = r.Steps[key]; !found {
				continue
			}
			if found, err = d.layers.reuse(ctx, top); found {
				d.remember(key, top)
			}
			return top, found, err
		}
	}
	return "", false, err
}

func (d *Draft) remember(key, top assets.Digest) {
	d.record.Steps = merged(d.record.Steps, map[assets.Digest]assets.Digest{key: top})
}

// Has reports whether the draft has a step under a key.
func (d *Draft) Has(key assets.Digest) bool { return d.record.Steps[key] != "" }

// merged returns a new map of steps. The older ones go if they are too many.
func merged(older, newer map[assets.Digest]assets.Digest) map[assets.Digest]assets.Digest {
	const most = 4000
	steps := map[assets.Digest]assets.Digest{}
	if len(older) < most {
		maps.Copy(steps, older)
	}
	maps.Copy(steps, newer)
	return steps
}

// Remember has later builds find the topmost layer after a step by a key.
func (d *Draft) Remember(key, top assets.Digest) error {
	d.remember(key, top)
	return d.save()
}

// AddLayer has the layer server carry out a call on top of a layer, and returns the topmost layer after that. feed writes the call's input.
func (d *Draft) AddLayer(ctx context.Context, parent assets.Digest, call []string, feed func(io.Writer) error) (assets.Digest, error) {
	return d.layers.write(ctx, parent, call, feed, func() (assets.Digest, error) { return assets.Derive("built", rand.Text()), nil })
}

// AddChanges is AddLayer, for what has changed in a sandbox that is there ForBuildStep. The error is secret.ErrFound if that holds a secret.
func (d *Draft) AddChanges(ctx context.Context, parent assets.Digest, in *sandbox.Sandbox, secrets *secret.Finder) (assets.Digest, error) {
	return d.AddLayer(ctx, parent, []string{guestproto.LayerApply}, func(w io.Writer) error {
		changes, sent := io.Pipe()
		defer changes.Close()
		go func() { sent.CloseWithError(in.ServeLayer(ctx, []string{guestproto.LayerDiff, "step"}, nil, sent)) }()
		_, err := fstree.Copy(w, secrets.Guard(changes))
		return err
	})
}

// Finish makes the draft an image, under its name and any others.
func (d *Draft) Finish(ctx context.Context, top assets.Digest, config []byte, otherNames []string) (rpc.ImageInfo, error) {
	r, err := d.finish(ctx, top, oci.Description{Config: config}, otherNames...)
	return r.describe(d.catalog.origin), err
}

// finish returns the image's record. That is an earlier one, if the catalog has the same image already.
func (d *Draft) finish(ctx context.Context, top assets.Digest, image oci.Description, otherNames ...string) (made record, _ error) {
	chain, err := d.service.Sandboxes.Hold(ctx, d.record.Hold, top)
	if err != nil {
		return made, d.service.Sandboxes.Unavailable(rpc.Container, err)
	}
	made = d.record
	made.Digest, made.Top = oci.DigestOf(image.Config), top
	for _, l := range chain {
		made.SizeBytes += l.Bytes
	}
	var given, names []string
	for _, name := range append([]string{made.For}, otherNames...) {
		if !slices.Contains(names, name) {
			given, names = append(given, name), append(names, spellings(name)...)
		}
	}
	err = d.catalog.change(func(records []record) ([]record, error) {
		place, err := d.placeIn(records)
		if err != nil {
			return nil, err
		}
		for i, r := range records {
			records[i].Names = slices.DeleteFunc(slices.Clone(r.Names), func(name string) bool { return slices.Contains(names, name) })
			if len(r.Names) > 0 && len(records[i].Names) == 0 {
				records[i].UnnamedAt = store.Now()
			}
			if r.Digest == made.Digest && r.Top == top {
				place, made = i, records[i]
			}
		}
		made.Names, made.Steps = append(made.Names, given...), merged(made.Steps, d.record.Steps)
		made.Aliases = slices.Compact(slices.Sorted(slices.Values(slices.Concat(made.Aliases, image.Aliases))))
		records[place] = made
		return records, atomicfs.Replace(d.catalog.dir.Config(string(made.Digest)), image.Config, atomicfs.Synced)
	})
	if err == nil && made.Hold != d.record.Hold {
		d.record.Layers = nil // It has nothing that is worth keeping.
	}
	return made, err
}

// Abandon has Close keep none of the draft's layers.
func (d *Draft) Abandon() { d.record.Layers = nil }

// Close ends the draft. The layers of one that has not been finished stay for a while, for the next attempt to start from.
func (d *Draft) Close(ctx context.Context) {
	s, own := d.service, d.record
	isOverQuota := d.room() < 0
	s.drafts.Delete(own.Hold)
	unwanted := map[assets.HoldID]bool{own.Hold: len(own.Layers) == 0 || isOverQuota}
	kept, leftovers := d.records(), 0
	for _, r := range slices.Backward(kept) {
		if s.isLeftOver(r) {
			leftovers++
			unwanted[r.Hold] = unwanted[r.Hold] || leftovers > maxLeftovers || time.Since(cmp.Or(r.UnnamedAt, r.CreatedAt)) > leftoverLife
		}
	}
	isUnwanted := func(r record) bool { return unwanted[r.Hold] && s.isLeftOver(r) }
	for kept = slices.DeleteFunc(kept, isUnwanted); usedBy(own.Payer, kept) > s.quota(); kept = slices.DeleteFunc(kept, isUnwanted) {
		oldest := slices.IndexFunc(kept, s.isLeftOver)
		if oldest < 0 {
			break
		}
		unwanted[kept[oldest].Hold] = true
	}
	_, errBuilt := s.drop(ctx, s.builtBy(own.Payer), isUnwanted)
	_, errPulled := s.drop(ctx, s.pulled, isUnwanted)
	if err := errors.Join(errBuilt, errPulled); err != nil {
		s.Log.Error("cannot remove the leftovers of images", "caller", own.Payer, "cause", err)
	}
}
