package egress

import (
	"bufio"
	"cmp"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/net/http/httpproxy"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
)

var zone = map[string]string{
	"a.test": "1.0.0.1", "b.a.test": "2606:4700::1 1.0.0.2", "self.test": "1.0.0.9", "db": "10.0.0.5", "db.a.test": "10.0.0.5",
	"mixed.test": "10.0.0.5 1.0.0.3", "loop.test": "::ffff:127.0.0.1", "link.test": "169.254.169.254", "ula.test": "fd00::1", "zero.test": "0.0.0.0",
	"flaky.test": "1.0.0.8 1.0.0.4",
}

func TestOnlyWhatIsAllowedIsResolvedAndOnlyACheckedAddressIsDialled(t *testing.T) {
	const refused, toOperator = "connection refused", "to the operator's [network] allowed_hosts"
	for _, c := range []struct{ allowed, ceiling, to, heard, traffic, hint string }{
		{"a.test", "*", "a.test:22", "hello", "[a.test.] [1.0.0.1:22]", ""},
		{"*.a.test", "*", "b.a.test:443", "hello", "[b.a.test.] [1.0.0.2:443]", ""},
		{"*", "*", "1.0.0.7:80", "hello", "[] [1.0.0.7:80]", ""},
		{"*", "*", "flaky.test:80", "hello", "[flaky.test.] [1.0.0.8:80 1.0.0.4:80]", ""},
		{"*", "*", "mixed.test:80", "hello", "[mixed.test.] [1.0.0.3:80]", ""},
		{"*", "*", "absent.test:80", "RCodeNameError", "[absent.test.] []", ""},

		{"a.test", "*", "b.a.test:443", refused, "[] []", `add "b.a.test:443" to policy.allowed_hosts`},
		{"*.a.test", "*.a.test", "a.test:443", refused, "[] []", toOperator},
		{"a.test:443", "*", "a.test:80", refused, "[a.test.] []", `add "a.test:80"`},
		{"a.test", "*", "1.0.0.1:443", refused, "[] []", `add "1.0.0.1:443"`},
		{"*", "*", "198.18.0.77:80", refused, "[] []", toOperator},

		{"*", "*", "link.test:80", refused, "[link.test.] []", `add "169.254.169.254:80" ` + toOperator},
		{"link.test", "link.test", "link.test:80", refused, "[link.test.] []", toOperator},
		{"*", "*", "loop.test:80", refused, "[loop.test.] []", `add "127.0.0.1:80"`},
		{"*", "*", "ula.test:80", refused, "[ula.test.] []", `add "[fd00::1]:80"`},
		{"*", "*", "zero.test:80", refused, "[zero.test.] []", toOperator},
		{"*", "*", "self.test:80", refused, "[self.test.] []", "the host's own"},
		{"*", "*", "1.0.0.9:80", refused, "[] []", "the host's own"},
		{"*", "* 10.0.0.5 127.0.0.1", "10.0.0.5:80", refused, "[] []", `add "10.0.0.5:80" to policy.allowed_hosts`},
		{"*", "* 127.0.0.1", "localhost:80", refused, "[] []", "nothing in the sandbox listens"},

		{"db", "* 10.0.0.0/24", "db:5432", "hello", "[db] [10.0.0.5:5432]", ""},
		{"db", "* 10.0.0.5:5432", "db:22", refused, "[db] []", `add "10.0.0.5:22"`},
		{"*.a.test", "* 10.0.0.5", "db.a.test:80", refused, "[db.a.test.] []", "no wildcard allows"},
		{"*.a.test 10.0.0.5", "* 10.0.0.5", "db.a.test:80", "hello", "[db.a.test.] [10.0.0.5:80]", ""},
		{"127.0.0.1:80", "127.0.0.1:80", "[::1]:80", "hello", "[] [127.0.0.1:80]", ""},
		{"localhost:80", "[::1]:80", "0.0.0.0:80", "hello", "[] [[::1]:80]", ""},
		{"127.0.0.1:80", "127.0.0.1", "127.0.0.2:80", refused, "[] []", toOperator},
	} {
		t.Run(c.allowed+" under "+c.ceiling+" to "+c.to, func(t *testing.T) {
			w := (&world{allowed: c.allowed, ceiling: c.ceiling, zone: zone, own: "1.0.0.9", down: "1.0.0.8"}).start(t)
			equal(t, "heard", w.hear(c.to), c.heard)
			equal(t, "traffic", w.traffic(), c.traffic)
			denials := w.proxy.Report().Denied
			if (c.hint == "") != (len(denials) == 0) || c.hint != "" && !strings.Contains(denials[0].Hint, c.hint) {
				t.Errorf("denied: %+v, want the hint %q", denials, c.hint)
			}
		})
	}
}

func TestANameThatChangesItsAddressIsCheckedAgain(t *testing.T) {
	w := (&world{allowed: "a.test", ceiling: "*", zone: map[string]string{"a.test": "1.0.0.1"}}).start(t)
	equal(t, "at first", w.hear("a.test:80"), "hello")
	w.zone["a.test"] = "127.0.0.1"
	equal(t, "while it is remembered", w.hear("a.test:80"), "hello")
	w.proxy.names.byHost["a.test"].resolvedAt = time.Time{}
	equal(t, "then", w.hear("a.test:80"), "connection refused")
	equal(t, "traffic", w.traffic(), "[a.test. a.test.] [1.0.0.1:80 1.0.0.1:80]")
}

func TestAServerThatIsDown(t *testing.T) {
	for _, address := range []string{"1.0.0.8", "10.0.0.8"} {
		w := (&world{allowed: address, ceiling: address, down: address}).start(t)
		equal(t, "a connect", w.hear(address+":80"), "connection refused")
		equal(t, "the report", fmt.Sprint(w.proxy.Report().Allowed), "[{"+address+" 80 1 0 0 connection refused }]")
	}
}

func TestNoOtherQueryLeaves(t *testing.T) {
	w := (&world{allowed: "*", ceiling: "*", zone: zone}).start(t)
	for _, kind := range []dnsmessage.Type{dnsmessage.TypeAAAA, dnsmessage.TypeTXT, dnsmessage.TypeSRV, dnsmessage.TypeALL} {
		response := w.ask("a.test", kind)
		equal(t, kind.String(), fmt.Sprint(response.RCode, response.Answers), "RCodeSuccess []")
	}
	for _, name := range []string{"no.invalid", "a b.test", "2130706433"} {
		equal(t, name, w.ask(name, dnsmessage.TypeA).RCode.String(), "RCodeNameError")
	}
	for _, call := range []guestproto.Call{
		{Purpose: guestproto.PurposeLookup, Query: "junk"}, {Purpose: guestproto.PurposeSSHAgent}, {Purpose: 99},
		{Purpose: guestproto.PurposeConnect, Address: "\x01\x00\x00", Port: 80}, {Purpose: guestproto.PurposeConnect, Address: "\x01\x00\x00\x01", Port: 65536 + 80},
	} {
		if s, reply := w.call(&call); reply.Response != "" || !reply.Refused && call.Query == "" {
			t.Errorf("%+v got %+v", call, reply)
		} else {
			s.Close()
		}
	}
	equal(t, "traffic", w.traffic(), "[] []")
}

func TestTheReportIsBounded(t *testing.T) {
	w := (&world{allowed: "a.test", ceiling: "*", zone: zone}).start(t)
	for i := range maxEntries + 10 {
		w.hear(fmt.Sprint("a.test:", 1+i))
		w.hear(fmt.Sprint("n", i, ".test:80"))
		w.ask(fmt.Sprint("m", i, ".test"), dnsmessage.TypeA)
	}
	w.hear("a.test:1")
	report := w.proxy.Report()
	equal(t, "the report", fmt.Sprint(len(report.Allowed), len(report.Denied), report.Truncated, report.Allowed[0]), "100 100 true {a.test 1 2 10 0  }")
}

func TestAnUpstreamProxy(t *testing.T) {
	upstream := listen(t, func(conn net.Conn) {
		if r, err := http.ReadRequest(bufio.NewReader(conn)); err == nil {
			status := cmp.Or(map[string]string{"closed.test:443": "403 Forbidden"}[r.Host], "200 OK")
			fmt.Fprintf(conn, "HTTP/1.1 %s\r\n\r\n%s %s %s", status, r.Method, r.Host, r.Header.Get("Proxy-Authorization"))
		}
	})
	w := (&world{
		allowed: "*", ceiling: "*", zone: zone, server: upstream, upstream: httpproxy.Config{HTTPSProxy: "me:pw@proxy.test:3128", NoProxy: "b.a.test"},
	}).start(t)
	equal(t, "a host, with what it says first", w.hear("a.test:22"), "CONNECT a.test:22 Basic bWU6cHc=")
	equal(t, "one that only the proxy can resolve", w.hear("far.test:443"), "CONNECT far.test:443 Basic bWU6cHc=")
	equal(t, "one with a private address among others", w.hear("mixed.test:443"), "connection refused")
	equal(t, "one that the proxy refuses", w.hear("closed.test:443"), "connection refused")
	equal(t, "why", w.proxy.Report().Allowed[1].Error, "the upstream proxy: it answered 403 Forbidden")
	s, err := w.connect("b.a.test:443")
	check(t, err)
	s.Close()
	equal(t, "traffic", w.traffic(), "[a.test. far.test. mixed.test. closed.test. b.a.test.] [proxy.test:3128 proxy.test:3128 proxy.test:3128 1.0.0.2:443]")
}
