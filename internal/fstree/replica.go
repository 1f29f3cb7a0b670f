package fstree

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// A Replica is one of two copies of a tree that exchange their changes, while other processes use both. An exchange
// pairs one end's Send with the other's Receive, on a connection that buffers and delivers in both directions. Calls on
// one Replica must not overlap, and neither end can be replaced by a new Replica.
//
//	report         ->
//	               <-  report
//	plan, contents ->
//	               <-  report
//
// Both ends have the same baseline, and move it by just those changes that the receiver has applied. The first two
// reports make up for a last one that was lost. So a change is sent until it has been applied, and never after that.
//
// If both ends have changed a path, the change that is applied first wins. The removal of a directory spares what the
// receiver has added to it, and a change of only a mode or a time keeps the receiver's content, or its removal. A new
// hard link counts as a change to the content at all of its file's names, and so does a new mode of a linked file.
//
// The connection stays usable after a *LeftOut, and after an error that satisfies Gone. After any other error the
// caller must close it, which also ends the peer's call. The Replica stays usable after every error.
type Replica struct {
	// SkipMounts keeps Send out of what is mounted beneath the root.
	SkipMounts bool

	root *Root
	// baseline has each file's checksum as its Hash. A stamp has a CTime only if it vouches for that checksum.
	baseline  []Entry
	textBytes int // the length of the baseline's strings
	report    report
	// unconfirmed is the plan of the last Send, until the peer has said how much of it was applied.
	unconfirmed *Plan
	// outdated says that the tree is an earlier copy, which the first Receive replaces.
	outdated bool
}

// A report says how many plans an end has sent, and what became of the last plan that it received.
type report struct {
	sent     uint64
	received uint64 // the number of that plan, from one
	removals uint64 // how many of its removals were applied
	skipped  string // a byte for each of its entries up to the last that was not applied, which is zero if it was
	leftOut  LeftOut
}

// Fields implements wire.Message.
func (r *report) Fields(c *wire.Codec) {
	wire.Numbers(c, &r.sent, &r.received, &r.removals)
	wire.Numbers(c, &r.leftOut.Count)
	wire.Text(c, &r.skipped, &r.leftOut.First)
}

// NewReplica returns a Replica with an empty baseline, so that its first Send has the whole tree. If root is empty and
// the first call is Receive, nobody else may use the tree until that call returns.
func NewReplica(root *Root) *Replica { return &Replica{root: root} }

// NewReplicaOver is like NewReplica, for a root that may have an earlier copy. The first call must be Receive, which makes
// the tree equal to the peer's. In a tree with users, entries keep their owners through that and every later change.
func NewReplicaOver(root *Root) *Replica {
	if root.users != nil {
		root.users.inherits = true
	}
	return &Replica{root: root, outdated: true}
}

// SendBaseline lets a peer that has lost its Replica go on with a new one, which must call ReceiveBaseline.
func (r *Replica) SendBaseline(conn *wire.Conn) error {
	r.report, r.unconfirmed = report{}, nil
	if err := SendEntries(conn, r.baseline); err != nil {
		return err
	}
	return conn.Flush()
}

// ReceiveBaseline takes the peer's word for what both trees last had. A hostile peer gains nothing that a Send of its own would not give it.
func (r *Replica) ReceiveBaseline(conn *wire.Conn) error {
	entries, err := ReceiveEntries(conn, MaxEntries, 2*maxPathBytes)
	if err == nil {
		r.setBaseline(nil, entries)
	}
	return err
}

// Send sends what has changed here since the last exchange, and waits until the peer has applied it. The error is a
// *LeftOut if the peer lacked room. A change that a concurrent one has overtaken, at either end, is no error. The next
// Send repeats whatever was not applied.
//
// Besides the changed files, Send reads those that may have changed: each file once after it has been received or its
// stamp has changed, and on tmpfs every file.
func (r *Replica) Send(conn *wire.Conn) error {
	if err := conn.SendMessage(typeReport, &r.report); err != nil {
		return err
	}
	if err := r.root.AsOwner(func(root *Root) error { return r.sendChanges(conn, root) }); err != nil {
		return err
	}
	peer, err := r.awaitReport(conn)
	if err == nil && peer.leftOut.Count > 0 {
		return &peer.leftOut
	}
	return err
}

func (r *Replica) sendChanges(conn *wire.Conn, root *Root) error {
	at := Now()
	now, listErr := root.List(Filter{Verbatim: true, SkipMounts: r.SkipMounts}) // The peer's report is on its way meanwhile.
	if _, err := r.awaitReport(conn); err != nil {
		return err
	}
	if listErr != nil {
		return sendFailure(conn, listErr)
	}
	contents := Contents(root.ReadEach)
	// Stamps can be trusted only after the writeback that ReadEach starts. The first answer to a copy does without
	// both, because it is often the last exchange.
	if r.report.sent == 0 && r.report.received > 0 || !root.stampsEveryEdit() {
		contents, at = root.Contents, time.Unix(0, 0)
	}
	for i := range now.Entries {
		now.Entries[i].Mode &= Copied
	}
	plan := planChanges(r.baseline, now.Entries, sameChecksum(contents, at))
	for i := range plan.Entries {
		plan.Entries[i].Stamp = plan.Entries[i].Stamp.vouching(at)
	}
	r.report.sent++
	r.unconfirmed = plan
	if err := Send(conn, plan, plan.checksummed(contents)); err != nil {
		return err
	}
	return conn.Flush()
}

// vouching returns the stamp if it is settled, and otherwise only its inode.
func (s Stamp) vouching(at time.Time) Stamp {
	if s.Settled(at) {
		return s
	}
	return s.inode()
}

// sameChecksum compares files with a Replica's baseline, whose stamps it renews. at is from before the files were listed.
func sameChecksum(contents Contents, at time.Time) SameContent {
	read := map[Stamp]Hash{} // A file may have any number of names.
	return func(was, is *Entry) bool {
		if was.Stamp == is.Stamp && was.Stamp.CTime != 0 {
			return true
		}
		hash, known := read[is.Stamp]
		if !known {
			hash = contents.checksum(is.Path)
			read[is.Stamp] = hash
		}
		if hash != was.Hash || hash == (Hash{}) {
			return false
		}
		was.Stamp = is.Stamp.vouching(at)
		return true
	}
}

// planChanges is like NewPlan for a receiver whose files may differ from the baseline. The plan links to no file that it
// does not write, and leaves a file's other names alone when one is removed or replaced.
func planChanges(baseline, now []Entry, same SameContent) *Plan {
	linked, stale := map[string]bool{}, map[string]bool{}
	for _, tree := range [][]Entry{baseline, now} {
		for i := range tree {
			if e := &tree[i]; e.Link != "" {
				linked[e.Path], linked[e.Link] = true, true
			}
		}
	}
	for c := range Diff(baseline, now, same) {
		if c.Before != nil && (c.Differs&InContent != 0 || c.Differs&InMode != 0 && linked[c.Before.Path]) {
			stale[c.Before.Path] = true
		}
	}
	if len(stale) > 0 && len(linked) > 0 {
		baseline = slices.Clone(baseline)
		for c := range Diff(baseline, Without(slices.Clone(baseline), func(e *Entry) bool { return stale[e.Path] }), SameHash) {
			c.Before.Link = c.Entry().Link
		}
	}
	fresh := func(was, _ *Entry) bool { return !stale[was.Path] }
	plan, before := NewPlan(baseline, now, fresh), len(stale)
	for i := range now {
		if now[i].Link != "" && plan.Actions[i]&Make != 0 {
			stale[now[i].Link] = true
		}
	}
	if len(stale) > before {
		plan = NewPlan(baseline, now, fresh)
	}
	for i := range now {
		if now[i].Link != "" { // The receiver may have removed the first name.
			first, _ := Find(now, now[i].Link)
			plan.Actions[i] |= plan.Actions[first] & SetTime
		}
	}
	return plan.freeSpaceFirst(baseline)
}

// Receive applies the peer's Send as a Shared Writer with that much room does, and has the same errors. The peer may be
// hostile. Receive returns ErrTooMany once the peer has sent more than one tree can hold.
func (r *Replica) Receive(conn *wire.Conn, room int64) error {
	peer, err := r.awaitReport(conn)
	if err != nil {
		return err
	}
	if len(r.baseline) > MaxEntries || r.textBytes > 2*maxPathBytes {
		return sendFailure(conn, ErrTooMany)
	}
	if err := conn.SendMessage(typeReport, &r.report); err != nil {
		return err
	}
	plan, err := receivePlan(conn)
	if err != nil {
		return err
	}
	done, applyErr := r.apply(plan, received(conn), room)
	skipped := make([]byte, len(plan.Entries))
	for i := range plan.Entries {
		if !done.placed[plan.Entries[i].Path] {
			skipped[i] = 1
		}
	}
	r.report = report{sent: r.report.sent, received: peer.sent + 1, removals: done.removals, skipped: strings.TrimRight(string(skipped), "\x00")}
	r.moveBaseline(plan, &r.report)
	if leftOut, ok := errors.AsType[*LeftOut](applyErr); ok {
		r.report.leftOut = *leftOut
	} else if applyErr != nil && !Gone(applyErr) {
		return sendFailure(conn, applyErr)
	}
	sendErr := conn.SendMessage(typeReport, &r.report)
	return cmp.Or(sendErr, applyErr)
}

// apply executes the peer's plan, and gives its entries this end's checksums and stamps.
func (r *Replica) apply(plan *Plan, contents Contents, room int64) (*progress, error) {
	w := Writer{Root: r.root, Room: room, Shared: true, progress: &progress{placed: map[string]bool{}}}
	kinds := map[string]Kind{}
	if r.outdated {
		for i := range plan.Entries {
			kinds[plan.Entries[i].Path] = plan.Entries[i].Kind
		}
		err := r.keepOnly(func(e *Entry) bool { return kinds[e.Path] == e.Kind })
		if errors.Is(err, ErrTooMany) {
			err = r.root.Empty()
		}
		if err != nil {
			return w.progress, err
		}
		w.inPlace = true
	} else if r.report.sent == 0 && r.report.received == 0 {
		present, err := r.root.List(Filter{Verbatim: true})
		w.inPlace = err == nil && len(present.Entries) == 0
	}
	stamps := map[string]Stamp{}
	w.Wrote = func(e *Entry, stamp Stamp) { stamps[e.Path] = stamp }
	for i := range plan.Entries {
		plan.Entries[i].Hash = Hash{}
	}
	err := w.Apply(r.withParents(plan), plan.checksummed(contents))
	switch {
	case !r.outdated:
	case err != nil && !Gone(err) && !errors.Is(err, ErrTooLarge): // The next Receive starts again, and finds the owners still there.
		return &progress{}, err
	case len(w.progress.placed) < len(kinds): // What the earlier copy has in those places would be sent as new.
		if err := r.keepOnly(func(e *Entry) bool { return w.progress.placed[e.Path] }); err != nil {
			return w.progress, err
		}
	}
	r.outdated = false
	at := time.Unix(0, 0) // No stamp is settled then. Others may have edited a file as soon as it had its name.
	if w.inPlace && r.root.stampsEveryEdit() {
		at = Now()
		for i := range plan.Entries {
			if link := plan.Entries[i].Link; link != "" { // The link has changed the stamp.
				first, _ := r.root.Stat(link) // The stamp is zero after an error.
				stamps[link] = first.Stamp
			}
		}
	}
	for i := range plan.Entries {
		plan.Entries[i].Stamp = stamps[plan.Entries[i].Path].vouching(at)
	}
	return w.progress, err
}

// keepOnly removes the entries of the tree that are not wanted.
func (r *Replica) keepOnly(wanted func(*Entry) bool) error {
	return r.root.AsOwner(func(root *Root) error {
		present, err := root.List(Filter{Verbatim: true})
		if err != nil {
			return err
		}
		unwanted := slices.DeleteFunc(present.Entries, func(e Entry) bool { return wanted(&e) })
		return Writer{Root: root}.Apply(&Plan{Removals: unwanted}, nil)
	})
}

// withParents returns a plan that first mends the directories which the peer's plan needs, and which have been removed
// or replaced here. A Writer would give up at a file that is in the way, and guess the mode of a missing directory.
func (r *Replica) withParents(plan *Plan) *Plan {
	var parents []Entry
	seen := map[string]bool{}
	_ = r.root.AsOwner(func(root *Root) error { // The Writer will meet the same errors.
		for i, e := range plan.Entries {
			if plan.Actions[i]&Make == 0 {
				continue
			}
			_, known := Find(r.baseline, e.Path) // The plan itself removes a known file that is in the way.
			if e.Kind == Dir && !known && errors.Is(root.checkDirectory(e.Path), unix.ENOTDIR) {
				parents = append(parents, e)
			}
			for dir := range Parents(e.Path) {
				old, found := Find(r.baseline, dir)
				if !found || r.baseline[old].Kind != Dir || seen[dir] {
					break
				}
				seen[dir] = true
				if Gone(root.checkDirectory(dir)) {
					parents = append(parents, r.baseline[old])
				}
			}
		}
		return nil
	})
	if len(parents) == 0 {
		return plan
	}
	slices.SortFunc(parents, byPath)
	actions := append(slices.Repeat([]Action{Make}, len(parents)), plan.Actions...)
	return &Plan{Removals: plan.Removals, Entries: append(parents, plan.Entries...), Actions: actions}
}

// checkDirectory returns nil if there is a directory at path, and ENOTDIR if there is something else.
func (r *Root) checkDirectory(path string) error {
	fd, err := r.OpenAt(path, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err == nil {
		unix.Close(fd)
	}
	return err
}

func byPath(a, b Entry) int { return Compare(a.Path, b.Path) }

// awaitReport receives the peer's report, and moves the baseline by what that confirms.
func (r *Replica) awaitReport(conn *wire.Conn) (report, error) {
	f, err := recv(conn)
	if err != nil {
		return report{}, err
	}
	if f.Type != typeReport {
		return report{}, f.Unexpected()
	}
	peer, err := wire.Parse[report](f)
	if err != nil {
		return report{}, err
	}
	if r.unconfirmed != nil && peer.received == r.report.sent {
		r.moveBaseline(r.unconfirmed, &peer)
	}
	r.unconfirmed = nil
	peer.leftOut.First = peer.leftOut.First[:min(len(peer.leftOut.First), maxReason)]
	return peer, nil
}

// moveBaseline changes the baseline as the receiver of a plan has changed its tree.
func (r *Replica) moveBaseline(plan *Plan, outcome *report) {
	if len(plan.Removals)+len(plan.Entries) == 0 {
		return
	}
	gone := map[string]bool{}
	for i := range min(outcome.removals, uint64(len(plan.Removals))) {
		gone[plan.Removals[i].Path] = true
	}
	made := make([]Entry, 0, len(plan.Entries))
	for i, e := range plan.Entries {
		if i < len(outcome.skipped) && outcome.skipped[i] != 0 {
			continue
		}
		old, found := Find(r.baseline, e.Path)
		if plan.Actions[i]&Make != 0 {
			// The strings are cloned because each would keep a whole frame or listing in memory.
			e.Path, e.Target, e.Link = strings.Clone(e.Path), strings.Clone(e.Target), strings.Clone(e.Link)
			e.Mode, e.Attributes = e.Mode&Copied, nil
			made = append(made, e)
			if found {
				gone[e.Path] = true
			}
		}
		if found && plan.Actions[i]&SetMode != 0 {
			r.baseline[old].Mode = e.Mode & Copied
		}
		if found && plan.Actions[i]&SetTime != 0 {
			r.baseline[old].MTime = e.MTime
		}
	}
	r.setBaseline(Without(r.baseline, func(e *Entry) bool { return gone[e.Path] }), made)
}

// setBaseline merges the entries that were made, in any order, with those that were kept.
func (r *Replica) setBaseline(kept, made []Entry) {
	slices.SortFunc(made, byPath)
	made = slices.CompactFunc(made, func(a, b Entry) bool { return a.Path == b.Path })
	r.baseline, r.textBytes = make([]Entry, 0, len(kept)+len(made)), 0
	for c := range Diff(kept, made, SameHash) {
		e := *c.Entry()
		if e.Link != "" {
			if i, found := Find(r.baseline, e.Link); found {
				first := &r.baseline[i]
				e.Size, e.Hash, e.Stamp = first.Size, first.Hash, first.Stamp
			}
		}
		r.baseline = append(r.baseline, e)
		r.textBytes += len(e.Path) + len(e.Target) + len(e.Link)
	}
}
