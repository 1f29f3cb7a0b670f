package helper

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
)

// A keeper has the live sandboxes that outlast their leases, so that a daemon can restart beneath them.
type keeper struct {
	// timeout is how long a sandbox waits to be claimed.
	timeout time.Duration
	log     *slog.Logger

	mu   sync.Mutex
	byID map[helperproto.KeepID]*kept
}

// A kept is the place of one sandbox. Whoever has taken it owns its fields, until leave or end.
type kept struct {
	keeper *keeper
	id     helperproto.KeepID
	// taken is closed when the place is given up. It is nil while nobody has the place. The keeper's mutex guards it.
	taken  chan struct{}
	expiry *time.Timer

	// sandbox is nil if the place is empty.
	sandbox *helperproto.Instance
	spec    helperproto.Spec
	deposit *os.File
}

// take returns the place of an id, once nobody else has that. The lease of a daemon that has died may still be at work.
func (k *keeper) take(ctx context.Context, id helperproto.KeepID) (*kept, error) {
	if id == "" || len(id) > 64 {
		return nil, errors.New("that is no id of a sandbox")
	}
	for {
		k.mu.Lock()
		place := k.byID[id]
		if place == nil {
			place = &kept{keeper: k, id: id}
			k.byID[id] = place
		}
		taken := place.taken
		if taken == nil {
			place.taken = make(chan struct{})
			k.mu.Unlock()
			return place, nil
		}
		k.mu.Unlock()
		select {
		case <-taken:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// leave gives the place up. Its sandbox, if it has one, runs on until it is claimed or the timeout is over.
func (place *kept) leave() {
	k := place.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	if place.expiry != nil {
		place.expiry.Stop()
	}
	if place.sandbox == nil {
		delete(k.byID, place.id)
	} else {
		place.expiry = time.AfterFunc(k.timeout, place.expire)
	}
	close(place.taken)
	place.taken = nil
}

// expire ends the sandbox, unless somebody has it.
func (place *kept) expire() {
	k := place.keeper
	k.mu.Lock()
	isFree := place.taken == nil && k.byID[place.id] == place
	if isFree {
		place.taken = make(chan struct{})
	}
	k.mu.Unlock()
	if isFree {
		k.log.Warn("no daemon has claimed a sandbox in time")
		place.putAway()
	}
}

// putAway saves the sandbox if that may be done, destroys it, and gives the place up.
func (place *kept) putAway() {
	defer place.leave()
	if place.sandbox != nil && place.spec.MaySave {
		err := place.sandbox.Freeze()
		if err == nil {
			err = place.sandbox.Save("")
		}
		if err != nil {
			place.keeper.log.Error("cannot save a microVM, which keeps only its files", "drive", place.spec.Drive, "cause", err)
		}
	}
	if err := place.empty(); err != nil {
		place.keeper.log.Error("cannot destroy a sandbox", "cause", err)
	}
}

// empty destroys the place's sandbox, if it has one.
func (place *kept) empty() error {
	sandbox := place.sandbox
	place.deposit.Close()
	place.sandbox, place.deposit = nil, nil
	if sandbox == nil {
		return nil
	}
	return sandbox.Destroy()
}

func (k *keeper) ids() (ids []helperproto.KeepID) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for id := range k.byID {
		ids = append(ids, id)
	}
	return ids
}

// close puts every sandbox away, once the leases have ended.
func (k *keeper) close() {
	var all sync.WaitGroup
	slots := make(chan struct{}, 8) // Each mostly waits for a disk.
	for _, id := range k.ids() {
		slots <- struct{}{}
		all.Go(func() {
			if place, err := k.take(context.Background(), id); err == nil { // It fails only with its context.
				place.putAway()
			}
			<-slots
		})
	}
	all.Wait()
}
