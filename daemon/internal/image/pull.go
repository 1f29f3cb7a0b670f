package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	dockerconfig "github.com/docker/cli/cli/config"
	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"golang.org/x/sync/semaphore"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/image/fetch"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/oci"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// maxPulls is how many images are pulled at once.
	maxPulls = 4
	// progressPace is how often those who wait are told how far a pull has come.
	progressPace = 200 * time.Millisecond
)

// pulls are those under way.
type pulls struct {
	slots *semaphore.Weighted
	work  sync.WaitGroup

	mu          sync.Mutex
	byReference map[string]*pull
}

func (all *pulls) init() {
	all.slots, all.byReference = semaphore.NewWeighted(maxPulls), map[string]*pull{}
}

// A pull goes on for as long as anyone waits for it.
type pull struct {
	latest  atomic.Pointer[rpc.Progress]
	cancel  context.CancelFunc
	waiting int // The mutex of the pulls guards it.
	// Other goroutines may read made and err once done is closed.
	done chan struct{}
	made record
	err  error
	// payer is the caller who has begun it.
	payer store.Caller
}

// join returns the pull of a reference, which do carries out if there is none yet. The caller must call leave.
func (all *pulls) join(reference string, do func(context.Context, *pull) (record, error)) (_ *pull, leave func()) {
	all.mu.Lock()
	defer all.mu.Unlock()
	p := all.byReference[reference]
	forget := func() {
		if all.byReference[reference] == p {
			delete(all.byReference, reference)
		}
	}
	if p == nil {
		ctx, cancel := context.WithCancel(context.Background())
		p = &pull{cancel: cancel, done: make(chan struct{})}
		all.byReference[reference] = p
		all.work.Go(func() {
			defer close(p.done)
			p.made, p.err = do(ctx, p)
			all.mu.Lock()
			defer all.mu.Unlock()
			forget()
		})
	}
	p.waiting++
	return p, func() {
		all.mu.Lock()
		defer all.mu.Unlock()
		p.waiting--
		if p.waiting == 0 {
			forget()
			p.cancel()
		}
	}
}

// Close waits for the pulls that have been given up. Nobody may be waiting for one.
func (s *Service) Close() { s.pulls.work.Wait() }

// Pull asks the registry for an image, even if one is here under that name. progress may be nil.
func (s *Service) Pull(ctx context.Context, caller auth.Caller, p *rpc.ImagePullParams, progress func(rpc.Progress)) (*rpc.ImageInfo, error) {
	if _, ok := parseReference(p.Image); !ok {
		return nil, fault.Invalid("image", "%.80q is no registry reference, such as \"python:3.13\"", p.Image)
	}
	if err := cmp.Or(request.CheckImage("image", p.Image), policy.MayWrite(s.Config())); err != nil {
		return nil, err
	}
	if !s.mayPull(p.Image) {
		return nil, denial(p.Image, fmt.Sprintf("%q matches", p.Image))
	}
	if err := s.Budget.Spend(caller.Payer(), "pull"); err != nil {
		return nil, err
	}
	made, err := s.pull(ctx, caller.Name, p.Image, true, progress)
	if err != nil {
		return nil, err
	}
	return new(made.describe(rpc.ImagePulled)), nil
}

// pull returns the record of a reference that may be pulled. Without anew, one that has been pulled meanwhile will do.
func (s *Service) pull(ctx context.Context, payer store.Caller, text string, anew bool, progress func(rpc.Progress)) (record, error) {
	parsed, _ := parseReference(text)
	reference := parsed.String()
	p, leave := s.pulls.join(reference, func(ctx context.Context, p *pull) (record, error) {
		p.payer = payer
		records, _ := s.pulled.read() // The download meets the error again.
		if i := slices.IndexFunc(records, func(r record) bool { return slices.Contains(r.Names, reference) }); i >= 0 && !anew {
			return records[i], nil
		}
		return s.download(ctx, payer, reference, func(at oci.Progress) {
			p.latest.Store(&rpc.Progress{Step: "pulling " + text + ": " + at.Step, Done: at.Done, Total: at.Total})
		})
	})
	defer leave()
	pace := time.NewTicker(progressPace)
	defer pace.Stop()
	var told *rpc.Progress
	for ended := false; !ended; {
		select {
		case <-p.done:
			ended = true
		case <-pace.C:
		case <-ctx.Done():
			return record{}, context.Cause(ctx)
		}
		if latest := p.latest.Load(); latest != told && progress != nil {
			told = latest
			progress(*latest)
		}
	}
	if rpc.CodeOf(p.err) == rpc.CodeImageQuotaExceeded && p.payer != payer { // This caller may have the room.
		return s.pull(ctx, payer, text, anew, progress)
	}
	if p.err != nil { // Each who waits gets an error of its own to add to.
		cause := fault.From(p.err, rpc.CodeBackendUnavailable, "call again, which keeps the layers that are whole; the operator can check that the daemon reaches the registry")
		if _, refused := errors.AsType[fetch.RefusedError](p.err); refused {
			cause.Code, cause.Hint = rpc.CodeNotFound, "check the name and the tag; a private registry needs the operator's images.auth_file"
		}
		return record{}, fault.With(fault.New(cause.Code, cause.Hint, "cannot pull %s: %v", text, p.err), "image", text)
	}
	return p.made, nil
}

func (s *Service) download(ctx context.Context, payer store.Caller, reference string, progress func(oci.Progress)) (record, error) {
	progress(oci.Progress{Step: "waiting for other pulls"})
	if err := s.pulls.slots.Acquire(ctx, 1); err != nil {
		return record{}, err
	}
	defer s.pulls.slots.Release(1)
	if _, err := s.Sandboxes.Profiles(ctx); err != nil { // No layer could be made.
		return record{}, s.Sandboxes.Unavailable(rpc.Container, err)
	}
	progress(oci.Progress{Step: "asking the registry"})
	login, err := loginFor(ctx, reference, s.Config().Images.AuthFile)
	if err != nil {
		return record{}, err
	}
	f, err := fetch.Start(ctx, oci.Source{Reference: reference, Login: login}, "", progress)
	if err != nil {
		return record{}, err
	}
	defer f.Close()
	d, err := s.begin(ctx, s.pulled, payer, reference)
	if err != nil {
		return record{}, err
	}
	defer d.Close(ctx)
	top, err := d.layers.unpack(ctx, &f.Description, f.WriteLayer)
	if err != nil {
		return record{}, err
	}
	made, err := d.finish(ctx, top, f.Description)
	if err == nil {
		s.Log.Info("pulled an image", "reference", reference, "digest", made.Digest, "caller", payer)
	}
	return made, err
}

// loginFor returns the credentials for a reference's registry: from a file in the format of Docker's config.json, or without one this user's own.
func loginFor(ctx context.Context, reference, file string) (login authn.AuthConfig, _ error) {
	parsed, err := name.ParseReference(reference)
	if err != nil {
		return login, err
	}
	if file == "" {
		found, err := authn.Resolve(ctx, authn.DefaultKeychain, parsed.Context())
		if err != nil {
			return login, err
		}
		own, err := authn.Authorization(ctx, found)
		return *cmp.Or(own, &login), err
	}
	f, err := os.Open(file)
	if err != nil {
		return login, fmt.Errorf("images.auth_file: %w", err)
	}
	defer f.Close()
	logins, err := dockerconfig.LoadFromReader(f)
	if err != nil {
		return login, fmt.Errorf("images.auth_file: %s is not in the format of Docker's config.json", file) // The error could quote a password.
	}
	key := parsed.Context().RegistryStr()
	if key == name.DefaultRegistry {
		key = authn.DefaultAuthKey
	}
	found, err := logins.GetAuthConfig(key)
	return authn.AuthConfig{Username: found.Username, Password: found.Password, IdentityToken: found.IdentityToken, RegistryToken: found.RegistryToken}, err
}
