package egress

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// maxEntries bounds each list of a report.
const maxEntries = 100

// connStats passes all that happens to each Tally that is counting. Its mutex guards the tallies too.
type connStats struct {
	mu      sync.Mutex
	tallies map[*Tally]bool
	open    map[*counters]bool
}

// A Tally counts a sandbox's connections for a time, for the first maxEntries allowed endpoints and as many denied ones.
type Tally struct {
	proxy           *Proxy
	allowed, denied table
	// lookups has the names that are not allowed, and that have only been looked up. Its endpoints have no port.
	lookups table
}

// A table has a row for each endpoint.
type table struct {
	rows map[hosts.Endpoint]*row
	more bool
}

type row struct {
	count, sent, received int64
	denial                denial
	failure               string // the latest failure
}

// row returns an endpoint's row, and adds it if necessary. Past maxEntries, the row is not kept.
func (t *table) row(e hosts.Endpoint) *row {
	r := cmp.Or(t.rows[e], &row{})
	switch {
	case t.rows == nil:
		t.rows = map[hosts.Endpoint]*row{e: r}
	case t.rows[e] == nil && len(t.rows) == maxEntries:
		t.more = true
	default:
		t.rows[e] = r
	}
	return r
}

// counters has the bytes of one allowed connection that no tally has yet.
type counters struct {
	stats          *connStats
	endpoint       hosts.Endpoint
	sent, received atomic.Int64
}

func (s *connStats) each(count func(*Tally)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for t := range s.tallies {
		count(t)
	}
}

// allow counts a connection, whose counters must be closed.
func (s *connStats) allow(e hosts.Endpoint) *counters {
	s.each(func(t *Tally) {
		t.allowed.row(e).count++
		delete(t.lookups.rows, hosts.Endpoint{Host: e.Host})
	})
	c := &counters{stats: s, endpoint: e}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.open[c] = true
	return c
}

// allowFailed counts an allowed connection or lookup that came to nothing.
func (s *connStats) allowFailed(e hosts.Endpoint, why string) {
	c := s.allow(e)
	c.fail(why)
	c.close()
}

func (c *counters) fail(why string) {
	c.stats.each(func(t *Tally) { t.allowed.row(c.endpoint).failure = why })
}

func (c *counters) close() {
	c.stats.mu.Lock()
	defer c.stats.mu.Unlock()
	c.flush()
	delete(c.stats.open, c)
}

// flush moves the bytes into the tallies. The mutex of connStats must be held.
func (c *counters) flush() {
	sent, received := c.sent.Swap(0), c.received.Swap(0)
	if sent+received == 0 {
		return
	}
	for t := range c.stats.tallies {
		r := t.allowed.row(c.endpoint)
		r.sent, r.received = r.sent+sent, r.received+received
	}
}

// flush brings the tallies up to date with the open connections. The mutex must be held.
func (s *connStats) flush() {
	for c := range s.open {
		c.flush()
	}
}

func (s *connStats) deny(e hosts.Endpoint, d denial) {
	s.each(func(t *Tally) {
		r := t.denied.row(e)
		r.count, r.denial = r.count+1, d
		delete(t.lookups.rows, hosts.Endpoint{Host: e.Host})
	})
}

// denyLookup counts the lookup of a name that is not allowed, unless a denied connection to it says more.
func (s *connStats) denyLookup(host hosts.Host) {
	s.each(func(t *Tally) {
		for e := range t.denied.rows {
			if e.Host == host {
				return
			}
		}
		t.lookups.row(hosts.Endpoint{Host: host}).count++
	})
}

func (s *connStats) forgetLoopback(port uint16) {
	s.each(func(t *Tally) {
		maps.DeleteFunc(t.denied.rows, func(e hosts.Endpoint, _ *row) bool {
			addr, _ := e.Host.Addr()
			return addr.IsLoopback() && e.Port == port
		})
	})
}

// Tally counts what happens from now on, until it is stopped. Of a connection that is open already, it counts only bytes.
func (p *Proxy) Tally() *Tally {
	t := &Tally{proxy: p}
	p.stats.mu.Lock()
	defer p.stats.mu.Unlock()
	p.stats.flush()
	p.stats.tallies[t] = true
	return t
}

// Stop ends the counting. The report stays as it is then.
func (t *Tally) Stop() {
	s := &t.proxy.stats
	s.mu.Lock()
	defer s.mu.Unlock()
	s.flush()
	delete(s.tallies, t)
}

// Report lists the connections that have been made and refused so far. It lists a denied lookup as a denial without a port.
func (t *Tally) Report() rpc.NetworkReport {
	p := t.proxy
	p.stats.mu.Lock()
	defer p.stats.mu.Unlock()
	p.stats.flush()
	denied := table{maps.Clone(t.denied.rows), t.denied.more || t.lookups.more}
	for _, e := range t.lookups.endpoints() {
		*denied.row(e) = *t.lookups.rows[e]
	}
	noHint := func(hosts.Endpoint, denial) string { return "" }
	return rpc.NetworkReport{Allowed: p.list(&t.allowed, noHint), Denied: p.list(&denied, p.Access().hintFor), Truncated: t.allowed.more || denied.more}
}

func (t *table) endpoints() []hosts.Endpoint {
	return slices.SortedFunc(maps.Keys(t.rows), func(a, b hosts.Endpoint) int { return cmp.Or(cmp.Compare(a.Host, b.Host), cmp.Compare(a.Port, b.Port)) })
}

// list returns a table's rows in order, with the secrets masked.
func (p *Proxy) list(t *table, hint func(hosts.Endpoint, denial) string) (list []rpc.Connections) {
	for _, e := range t.endpoints() {
		r := t.rows[e]
		list = append(list, rpc.Connections{
			Host: p.secrets.Mask(string(e.Host)), Port: int(e.Port), Count: r.count, Bytes: r.sent + r.received, SentBytes: r.sent,
			Error: fault.Clip(p.secrets.Mask(r.failure)), Hint: p.secrets.Mask(hint(e, r.denial)),
		})
	}
	return list
}
