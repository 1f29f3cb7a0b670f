// Package image finds the image that a request names, and keeps those that callers pull and build.
//
//	service.go    looking up, listing and removing
//	catalog.go    the records of images, in the store
//	draft.go      an image while it is being made, and its caller's quota
//	layers.go     the making of layers, each in a jail of its own
//	pull.go       one pull for all who ask
//	import.go     the operator's import
//	export.go     an image as an archive
//
// The layers themselves are the helper's. A record has a hold there, which keeps its layers from being collected.
package image

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/auth/budget"
	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/sandbox"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/rpc"
)

// Options are the parts that a Service works with.
type Options struct {
	// Config returns the configuration in force, which must not be changed.
	Config    func() *config.Config
	Store     *store.Store
	Sandboxes *sandbox.Manager
	Budget    *budget.Ledger
	// InUse returns the topmost layers of the images that a caller's sandboxes are on.
	InUse func(store.Caller) map[assets.Digest]bool
	Log   *slog.Logger
}

// A Service answers for the images that each caller may use.
type Service struct {
	Options
	pulled *catalog
	pulls  pulls
	// built has a *catalog for each store.Caller.
	built sync.Map
	// turns has a *semaphore.Weighted for each store.Caller.
	turns sync.Map
	// drafts has the assets.HoldID of each Draft that is open.
	drafts sync.Map
}

// NewService returns a Service, which must be closed.
func NewService(o Options) *Service {
	s := &Service{Options: o, pulled: &catalog{dir: o.Store.PulledImages(), origin: rpc.ImagePulled}}
	s.pulls.init()
	return s
}

func (s *Service) builtBy(caller store.Caller) *catalog {
	stored, _ := s.built.LoadOrStore(caller, &catalog{dir: s.Store.CallerDir(caller).Images(), origin: rpc.ImageBuilt})
	c, _ := stored.(*catalog)
	return c
}

// TakeTurn waits until a caller may have one more jail that copies or exports layers. Those take no slot of the queue.
func (s *Service) TakeTurn(ctx context.Context, caller auth.Caller) (done func(), _ error) {
	const most = 4
	stored, _ := s.turns.LoadOrStore(caller.Name, semaphore.NewWeighted(most))
	turns, _ := stored.(*semaphore.Weighted)
	return func() { turns.Release(1) }, turns.Acquire(ctx, 1)
}

func (s *Service) mayPull(text string) bool {
	r, ok := parseReference(text)
	return ok && slices.ContainsFunc(s.Config().Images.Pull, r.matches)
}

// lookUp returns the image that has one of some spellings, or nil. The operator's patterns hold for images that have been pulled, too.
func (s *Service) lookUp(c *catalog, names []string) (*sandbox.Image, error) {
	records, err := c.read()
	for _, r := range slices.Backward(records) {
		if r.answersTo(names) && (c != s.pulled || s.mayPull(r.For) || slices.ContainsFunc(r.Names, s.mayPull)) {
			return c.image(r)
		}
	}
	return nil, err
}

// find returns the image with a name, or nil. own says whether the caller's own images count.
func (s *Service) find(ctx context.Context, caller store.Caller, name string, own bool) (found *sandbox.Image, err error) {
	names := spellings(name)
	if own {
		if found, err = s.lookUp(s.builtBy(caller), names); found != nil || err != nil {
			return found, err
		}
	}
	if found, err = s.Sandboxes.Imported(ctx, names...); err != nil {
		return nil, s.Sandboxes.Unavailable(rpc.Container, err)
	}
	if found != nil {
		return found, nil
	}
	return s.lookUp(s.pulled, names)
}

// A Wanted is the image of a request. Exactly one of its fields is set.
type Wanted struct {
	*sandbox.Image
	// ToPull is the reference of an image that is not here yet.
	ToPull string
}

// Find returns the image for a normalised backend that has one, or says that this must be pulled.
// pinned, unless empty, is the digest in a record, and takes the place of any name.
func (s *Service) Find(ctx context.Context, caller store.Caller, backend rpc.Backend, pinned rpc.Digest) (_ Wanted, err error) {
	name := cmp.Or(string(pinned), backend.Image)
	own := name != ""
	if !own { // The operator's name means the same for every caller.
		if name, err = s.Sandboxes.ImageOfProfile(ctx, backend.Profile); err != nil {
			return Wanted{}, s.Sandboxes.Unavailable(backend.Kind, err)
		}
	}
	switch found, err := s.find(ctx, caller, name, own); {
	case found != nil || err != nil:
		return Wanted{Image: found}, err
	case name != assets.DefaultName && s.mayPull(name):
		return Wanted{ToPull: name}, nil
	case name != backend.Image:
		return Wanted{}, sandbox.NotImported(name)
	}
	if _, isReference := parseReference(name); !isReference {
		return Wanted{}, notFound(name)
	}
	return Wanted{}, denial(name, fmt.Sprintf("there is no image %q, and that matches", name))
}

// denial returns the error for a reference that may not be pulled. lead is the start of its sentence.
func denial(name, lead string) error {
	r, _ := parseReference(name)
	hint := fmt.Sprintf("the operator can add %q there, or import it; `agent-runner image list` shows those that you may use, and `image build` makes one", r.host+"/"+r.repository)
	return fault.With(fault.With(fault.New(rpc.CodeImageDenied, hint, "%s nothing in the operator's [images] pull", lead), "image", name), "setting", "images.pull")
}

func notFound(name string) error {
	return fault.With(fault.New(rpc.CodeNotFound, "`agent-runner image list` shows those that you may use", "there is no image %q", name), "image", name)
}

// Obtain is like Find, and pulls the image if need be. progress may be nil.
func (s *Service) Obtain(ctx context.Context, caller store.Caller, backend rpc.Backend, pinned rpc.Digest, progress func(rpc.Progress)) (*sandbox.Image, error) {
	wanted, err := s.Find(ctx, caller, backend, pinned)
	if wanted.ToPull == "" {
		return wanted.Image, err
	}
	r, err := s.pull(ctx, caller, wanted.ToPull, false, progress)
	if err != nil {
		return nil, err
	}
	return s.pulled.image(r)
}

// List returns the images that a caller may use without a pull, in the order in which a name is looked up.
func (s *Service) List(ctx context.Context, caller auth.Caller, _ *struct{}) (*rpc.ImageList, error) {
	imported, err := s.Sandboxes.Images(ctx, nil)
	if err != nil {
		return nil, s.Sandboxes.Unavailable(rpc.Container, err)
	}
	built, errBuilt := s.builtBy(caller.Name).read()
	pulled, errPulled := s.pulled.read()
	if err := cmp.Or(errBuilt, errPulled); err != nil {
		return nil, err
	}
	list := &rpc.ImageList{QuotaBytes: s.quota(), UsedBytes: usedBy(caller.Name, s.withoutUnused(caller.Name, slices.Concat(built, pulled)))}
	for _, r := range slices.Backward(built) {
		if r.Digest != "" {
			list.Images = append(list.Images, r.describe(rpc.ImageBuilt))
		}
	}
	for _, i := range imported {
		list.Images = append(list.Images, DescribeImported(i.Entry))
	}
	for _, r := range slices.Backward(pulled) {
		if r.Digest != "" && (s.mayPull(r.For) || mayRemove(caller, r)) {
			list.Images = append(list.Images, r.describe(rpc.ImagePulled))
		}
	}
	return list, nil
}

// DescribeImported describes one of the operator's images.
func DescribeImported(e assets.Entry) rpc.ImageInfo {
	return rpc.ImageInfo{Digest: rpc.Digest(e.Digest), Names: e.Names, Origin: rpc.ImageImported, SizeBytes: e.SizeBytes, CreatedAt: e.ImportedAt}
}

func mayRemove(caller auth.Caller, r record) bool { return r.Payer == caller.Name || caller.Operator() }

// Remove removes an image that the caller has built or pulled, or those that it has no name for. The operator may remove any that was pulled.
func (s *Service) Remove(ctx context.Context, caller auth.Caller, p *rpc.ImageRemoveParams) (*rpc.ImageRemoval, error) {
	if p.Unused == (p.Image != "") {
		return nil, fault.Invalid("image", "give that or unused, and not both")
	}
	if err := cmp.Or(request.CheckImage("image", p.Image), policy.MayWrite(s.Config())); err != nil {
		return nil, err
	}
	removal, names := &rpc.ImageRemoval{}, spellings(p.Image)
	for _, c := range []*catalog{s.builtBy(caller.Name), s.pulled} {
		if untagged, err := c.untag(caller, names); untagged != "" || err != nil {
			return &rpc.ImageRemoval{Untagged: untagged}, err
		}
		gone, err := s.drop(ctx, c, func(r record) bool {
			isLeftOver := len(r.Names) == 0 && !r.isRemoved() && (p.Unused || r.Digest == "" && slices.Contains(names, r.For))
			return mayRemove(caller, r) && (isLeftOver || r.answersTo(names))
		})
		for _, r := range gone {
			if r.Digest != "" {
				removal.Removed = append(removal.Removed, rpc.Digest(r.Digest))
			}
		}
		if err != nil || len(gone) > 0 && !p.Unused {
			return removal, err
		}
	}
	if p.Unused {
		return removal, nil
	}
	if found, _ := s.find(ctx, caller.Name, p.Image, false); found != nil {
		return nil, fault.New(rpc.CodeUnauthorized, "the operator can, as root and with any --helper-config of theirs: agent-runner image remove "+p.Image, "the image %q is not yours to remove", p.Image)
	}
	return nil, notFound(p.Image)
}

// untag takes one of some spellings from an image that has another name too, and returns it. Two builds can make the same image.
func (c *catalog) untag(caller auth.Caller, names []string) (untagged string, _ error) {
	isIt := func(name string) bool { return slices.Contains(names, name) }
	hasMore := func(r record) bool {
		return mayRemove(caller, r) && len(r.Names) > 1 && slices.ContainsFunc(r.Names, isIt)
	}
	if records, err := c.read(); !slices.ContainsFunc(records, hasMore) {
		return "", err
	}
	err := c.change(func(records []record) ([]record, error) {
		if i := slices.IndexFunc(records, hasMore); i >= 0 {
			untagged, records[i].Names = names[0], slices.DeleteFunc(slices.Clone(records[i].Names), isIt)
		}
		return records, nil
	})
	return untagged, err
}

// drop removes the records that match and are no open Draft's, and returns them as they were.
// Each stops being an image before its hold ends, so that after a crash it is only a leftover.
func (s *Service) drop(ctx context.Context, c *catalog, unwanted func(record) bool) (gone []record, _ error) {
	matches := func(r record) bool {
		_, open := s.drafts.Load(r.Hold)
		return !open && unwanted(r)
	}
	if records, err := c.read(); !slices.ContainsFunc(records, matches) {
		return nil, err
	}
	if err := c.change(func(records []record) ([]record, error) {
		for i, r := range records {
			if matches(r) {
				gone, records[i] = append(gone, r), record{Hold: r.Hold, Payer: r.Payer, For: r.For}
			}
		}
		return records, nil
	}); err != nil {
		return nil, err
	}
	ended := map[assets.HoldID]bool{}
	for _, r := range gone {
		if err := s.Sandboxes.EndHold(context.WithoutCancel(ctx), r.Hold); err != nil {
			return gone, s.Sandboxes.Unavailable(rpc.Container, err)
		}
		ended[r.Hold] = true
	}
	return gone, c.change(func(records []record) ([]record, error) {
		records = slices.DeleteFunc(records, func(r record) bool { return ended[r.Hold] })
		for _, r := range gone {
			if r.Top != "" {
				records = append(records, record{Hold: r.Hold, Payer: r.Payer, Layers: r.Layers, Top: r.Top})
			}
		}
		inUse := map[store.Caller]map[assets.Digest]bool{}
		return slices.DeleteFunc(records, func(r record) bool {
			if r.isRemoved() && inUse[r.Payer] == nil {
				inUse[r.Payer] = s.InUse(r.Payer)
			}
			return r.isRemoved() && !inUse[r.Payer][r.Top]
		}), nil
	})
}
