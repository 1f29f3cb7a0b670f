package egress

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
)

// echoing returns a world whose server echoes.
func echoing(t *testing.T, allowed, ceiling string) *world {
	t.Helper()
	return (&world{allowed: allowed, ceiling: ceiling, zone: zone, server: listen(t, func(conn net.Conn) { _, _ = io.Copy(conn, conn) })}).start(t)
}

func (w *world) open(to string) *mux.Stream {
	s, err := w.connect(to)
	check(w.t, err)
	w.t.Cleanup(s.Close)
	return s
}

func echo(t *testing.T, s *mux.Stream, text string) {
	t.Helper()
	_, err := io.WriteString(s, text)
	check(t, err)
	_, err = io.ReadFull(s, make([]byte, len(text)))
	check(t, err)
}

func TestNewListsCutOnlyWhatTheyDoNotAllow(t *testing.T) {
	w := echoing(t, "a.test b.a.test db", "* 10.0.0.5")
	kept, withdrawn, private := w.open("a.test:80"), w.open("b.a.test:80"), w.open("db:80")
	w.proxy.SetAccess(access("a.test db mixed.test", "*"))
	for what, s := range map[string]*mux.Stream{"a host that the request has dropped": withdrawn, "an address that the operator has": private} {
		if _, err := io.ReadAll(s); !errors.Is(err, mux.ErrReset) {
			t.Errorf("%s: %v", what, err)
		}
	}
	echo(t, kept, "still there")
	echo(t, w.open("mixed.test:80"), "new")
	equal(t, "the next connection", w.hear("b.a.test:80"), "connection refused")
}

func TestATallyHasOnlyItsOwnTime(t *testing.T) {
	w := echoing(t, "a.test", "*")
	w.ask("before.test", dnsmessage.TypeA)
	old := w.open("a.test:1")
	echo(t, old, "before")
	tally := w.proxy.Tally()
	echo(t, old, "now")
	w.open("a.test:2")
	w.ask("during.test", dnsmessage.TypeA)
	tally.Stop()
	echo(t, old, "after")
	w.open("a.test:3")
	received := func(t *Tally) (text string) { // A write is counted only once it has returned, which the echo can precede.
		report := t.Report()
		for _, c := range append(report.Allowed, report.Denied...) {
			text += fmt.Sprintf("%s:%d %d %d, ", c.Host, c.Port, c.Count, c.Bytes-c.SentBytes)
		}
		return text
	}
	equal(t, "the tally", received(tally), "a.test:1 0 3, a.test:2 1 0, during.test:0 1 0, ")
	equal(t, "the total", received(w.proxy.total), "a.test:1 1 14, a.test:2 1 0, a.test:3 1 0, before.test:0 1 0, during.test:0 1 0, ")
}

func TestAFullTableOfNamesForgetsTheOldest(t *testing.T) {
	table := names{byHost: map[hosts.Host]*name{}, byAddr: map[netip.Addr]*name{}}
	used, unused := table.enter("used.test"), table.enter("unused.test")
	for i := range maxNames - 2 {
		table.enter(hosts.Host(fmt.Sprint(i, ".test")))
	}
	table.behind(used.fakeAddr)
	added := table.enter("new.test")
	equal(t, "the names", fmt.Sprint(table.behind(used.fakeAddr).host, " ", table.behind(added.fakeAddr).host, " ", len(table.byHost)), "used.test new.test 16384")
	equal(t, "what is behind the oldest", fmt.Sprint(table.behind(unused.fakeAddr)), "<nil>")
}

func TestAnAddressThatTheHostGainsIsNoLongerPublic(t *testing.T) {
	w := (&world{allowed: "*", ceiling: "*", zone: zone}).start(t)
	equal(t, "at first", w.hear("a.test:80"), "hello")
	w.proxy.outside.Own = func() ([]netip.Addr, error) { return addrsOf("1.0.0.1"), nil }
	w.proxy.own.readAt = time.Time{}
	equal(t, "then", w.hear("a.test:80"), "connection refused")
}
