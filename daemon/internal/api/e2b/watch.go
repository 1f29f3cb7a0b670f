package e2b

import (
	"context"
	"crypto/rand"
	"path"
	"strings"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

type watchRequest struct {
	Path         string `json:"path"`
	Recursive    bool   `json:"recursive"`
	IncludeEntry bool   `json:"includeEntry"`
	// AllowNetworkMounts has nothing to allow, since a sandbox has none.
	AllowNetworkMounts bool `json:"allowNetworkMounts"`
}

type fileEvent struct {
	// Name is relative to the directory that is watched.
	Name  string `json:"name"`
	Type  string `json:"type"`
	Entry *entry `json:"entry,omitzero"`

	// spelled is the path for sandbox.stat, or "" if the event is to have no entry.
	spelled string
}

// A watchMessage has one of its fields.
type watchMessage struct {
	Start      *empty     `json:"start,omitzero"`
	Filesystem *fileEvent `json:"filesystem,omitzero"`
	KeepAlive  *empty     `json:"keepalive,omitzero"`
}

var eventTypes = map[rpc.FileEventKind]string{
	rpc.FileCreated: "EVENT_TYPE_CREATE", rpc.FileModified: "EVENT_TYPE_WRITE", rpc.FileAttributes: "EVENT_TYPE_CHMOD", rpc.FileRemoved: "EVENT_TYPE_REMOVE",
}

var errOverflow = fault.New(rpc.CodeConflict, "list the directory, and watch it again", "changes have come faster than they were read, and some were lost")

// watch calls began once no change can be missed, and then each for every change.
func (x exchange) watch(ctx context.Context, r *watchRequest, user string, began func() error, each func(*fileEvent) error) error {
	call, top := x.call, ""
	call.Files.Event = func(e rpc.FileEvent) error {
		switch e.Kind { //nolint:exhaustive // The others are changes.
		case rpc.FileWatching:
			top = strings.TrimSuffix(e.Path, "/") + "/"
			return began()
		case rpc.FileOverflow:
			return errOverflow
		}
		event := &fileEvent{Name: path.Clean(rpc.UnescapePath(strings.TrimPrefix(e.Path+"/", top))), Type: eventTypes[e.Kind]}
		switch {
		case e.Kind == rpc.FileRemoved && e.Moved:
			event.Type = "EVENT_TYPE_RENAME"
		case e.Kind != rpc.FileRemoved && r.IncludeEntry:
			event.spelled = e.Path
		}
		return each(event)
	}
	return tell(ctx, call, "sandbox.watch", rpc.SandboxWatchParams{ID: x.sandbox.ID, Path: x.file(r.Path), Recursive: r.Recursive, User: user})
}

func (x exchange) addEntry(ctx context.Context, event *fileEvent, user string) {
	if event.spelled == "" {
		return
	}
	if _, err := x.running(ctx, x.sandbox.ID, false); err == nil { // A file call would wake a sandbox that has been paused since.
		event.Entry, _ = x.entryAt(ctx, event.spelled, user) // The file may have gone.
	}
}

func (x exchange) watchDir(ctx context.Context, r *watchRequest, out *stream[watchMessage]) error {
	user, err := x.user()
	if err != nil {
		return err
	}
	began := func() error {
		defer out.keepAlive(&watchMessage{KeepAlive: &empty{}})
		return out.send(&watchMessage{Start: &empty{}})
	}
	return x.watch(ctx, r, user, began, func(event *fileEvent) error {
		x.addEntry(ctx, event, user)
		return out.send(&watchMessage{Filesystem: event})
	})
}

const (
	// maxWaitingBytes bounds the events that a watcher keeps for its client. Each counts as eventWeight beside its name.
	maxWaitingBytes, eventWeight = 4 << 20, 128
	// endedWatcherLife is how long a watcher keeps its last events, once its directory or its sandbox has gone.
	endedWatcherLife = 10 * time.Minute
)

// A watcher keeps the events of a watch until a client asks for them.
type watcher struct {
	user   string
	cancel func()

	mu      sync.Mutex
	waiting []*fileEvent
	bytes   int
	held    *auth.Hold
	// failure is why the watch has ended, unless that was for the loss of its directory.
	failure error
}

type watcherKey struct {
	sandbox rpc.SandboxID
	id      string
}

type watcherRef struct {
	WatcherID string `json:"watcherId"`
}

func (w *watcher) keep(event *fileEvent) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	size := eventWeight + len(event.Name) + len(event.spelled)
	if w.bytes+size > maxWaitingBytes || w.held.Take(size) != nil {
		return errOverflow
	}
	w.waiting, w.bytes = append(w.waiting, event), w.bytes+size
	return nil
}

// take returns the events that wait or, once there are none, any failure.
func (w *watcher) take() (events []*fileEvent, _ error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.held.Release()
	events, w.waiting, w.bytes = w.waiting, nil, 0
	if len(events) > 0 {
		return events, nil
	}
	return nil, w.failure
}

func (x exchange) createWatcher(ctx context.Context, r *watchRequest) (*watcherRef, error) {
	user, err := x.user()
	if err != nil {
		return nil, err
	}
	key, w := watcherKey{x.sandbox.ID, rand.Text()}, &watcher{user: user, held: x.api.Allowances.Messages.Hold(x.call.Caller)}
	began, ended := make(chan struct{}), make(chan struct{})
	announce := sync.OnceValue(func() error { close(began); return nil })
	if w.cancel, err = x.inBackground(func(ctx context.Context) {
		defer close(ended)
		err := x.watch(ctx, r, user, announce, w.keep)
		w.mu.Lock()
		defer w.mu.Unlock()
		w.failure = err
		time.AfterFunc(endedWatcherLife, func() { x.forgetWatcher(key, w) })
	}); err != nil {
		return nil, err
	}
	select {
	case <-began:
	case <-ended:
		if w.failure != nil {
			return nil, w.failure
		}
	case <-ctx.Done():
		w.cancel()
		return nil, context.Cause(ctx)
	}
	x.watchers.Store(key, w)
	return &watcherRef{key.id}, nil
}

func (s *Service) forgetWatcher(key watcherKey, w *watcher) {
	s.watchers.Delete(key)
	w.cancel()
	_, _ = w.take() // That frees its events.
}

func (x exchange) findWatcher(ref *watcherRef) (*watcher, error) {
	stored, _ := x.watchers.Load(watcherKey{x.sandbox.ID, ref.WatcherID})
	if w, found := stored.(*watcher); found {
		return w, nil
	}
	return nil, fault.New(rpc.CodeNotFound, "watch the directory again", "the watcher %.80q was not found", ref.WatcherID)
}

type eventList struct {
	Events []*fileEvent `json:"events"`
}

func (x exchange) watcherEvents(ctx context.Context, ref *watcherRef) (*eventList, error) {
	w, err := x.findWatcher(ref)
	if err != nil {
		return nil, err
	}
	events, err := w.take()
	for _, event := range events {
		x.addEntry(ctx, event, w.user)
	}
	return &eventList{events}, err
}

func (x exchange) removeWatcher(_ context.Context, ref *watcherRef) (*empty, error) {
	w, err := x.findWatcher(ref)
	if err == nil {
		x.forgetWatcher(watcherKey{x.sandbox.ID, ref.WatcherID}, w)
	}
	return &empty{}, err
}
