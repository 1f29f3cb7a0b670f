package egress

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/mux"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
)

// admit judges a connection. If that cannot be made, admit records why in the report, and returns nil.
func (p *Proxy) admit(to netip.AddrPort) *route {
	e, n := p.endpointOf(to)
	r, err := p.routeTo(e, n)
	if d, denied := errors.AsType[*denial](err); denied {
		p.stats.deny(e, *d)
	} else if err != nil {
		p.stats.allowFailed(e, publicMessage(err))
	}
	return r
}

// connect serves one of the job's connections until it ends.
func (p *Proxy) connect(s *mux.Stream, to netip.AddrPort) {
	r := p.admit(to)
	if r == nil {
		refuse(s)
		return
	}
	counters := p.stats.allow(r.Endpoint)
	defer counters.close()
	ctx, done := p.use(r)
	defer done()
	server, err := p.dialFor(ctx, s, r)
	if err != nil {
		counters.fail(publicMessage(cmp.Or(withdrawal(ctx), err)))
		refuse(s)
		return
	}
	dialled := counted{server, counters}
	inTime := context.AfterFunc(ctx, func() {
		dialled.Abort() // The server must not take a truncated stream for a complete one.
		if withdrawal(ctx) != nil {
			s.Close()
		}
	})
	defer func() {
		switch late := !inTime(); {
		case withdrawal(ctx) != nil:
			counters.fail(errWithdrawn.Error())
		case late || s.WasCut():
			counters.fail("the job ended before the server had taken all that it had written")
		}
	}()
	answer(s, guestproto.Reply{})
	if secrets := p.secretsFor(r.Endpoint); len(secrets) > 0 {
		var isTLS bool
		if server, isTLS = sniff(s, server); isTLS {
			(&injector{Proxy: p, route: r, secrets: secrets, counters: counters}).serve(ctx, s, server)
			return
		}
	}
	if tcp, ok := server.(*net.TCPConn); ok {
		s.Bridge(direct{counted{tcp, counters}, tcp})
	} else {
		s.Bridge(counted{server, counters})
	}
}

// dialFor dials a route for a stream, and gives up when the stream or ctx ends.
func (p *Proxy) dialFor(ctx context.Context, s *mux.Stream, r *route) (net.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		select {
		case <-s.Gone():
			cancel()
		case <-ctx.Done():
		}
	}()
	return p.dial(ctx, r)
}

// counted adapts a connection to a server to a mux.Socket, and counts its bytes.
type counted struct {
	net.Conn
	counters *counters
}

func (c counted) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.counters.received.Add(int64(n))
	return n, err
}

func (c counted) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	c.counters.sent.Add(int64(n))
	return n, err
}

func (c counted) CloseWrite() error { return closeWrite(c.Conn) }

func (c counted) Abort() {
	conn := c.Conn
	if early, ok := conn.(*readAhead); ok {
		conn = early.Conn
	}
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0) // It may be closed already.
	}
	c.Close()
}

// direct is a counted connection with no buffer before its socket. It is a mux.Source, which a stream reads directly.
type direct struct {
	counted
	socket syscall.Conn
}

func (d direct) SyscallConn() (syscall.RawConn, error) { return d.socket.SyscallConn() }

func (d direct) Bypassed(count int) { d.counters.received.Add(int64(count)) }

func closeWrite(conn net.Conn) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return conn.Close()
}

// publicMessage returns an error's text without the host's addresses and name servers, which are private.
func publicMessage(err error) string {
	if dns, ok := errors.AsType[*net.DNSError](err); ok {
		if dns.IsNotFound {
			return "there is no such host"
		}
		return "the host could not resolve the name"
	}
	if errors.Is(err, context.Canceled) {
		return "the server had not answered when the job gave up"
	}
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Addr != nil {
		return op.Err.Error()
	}
	return err.Error()
}

// tlsHandshake is the first byte of a ClientHello's record.
const tlsHandshake = 0x16

// sniff waits for either side to send, and reports whether the job began with a TLS handshake. It consumes no data.
func sniff(s *mux.Stream, server net.Conn) (_ net.Conn, isTLS bool) {
	early := &readAhead{Conn: server, done: make(chan struct{}), first: make([]byte, 4<<10)}
	go func() {
		defer close(early.done)
		var n int
		n, early.err = server.Read(early.first)
		early.first = early.first[:n]
	}()
	select {
	case <-early.done:
		return early, false
	case <-s.Readable():
		data, _ := s.Peek() // The next reader gets any error.
		return early, len(data) > 0 && data[0] == tlsHandshake
	}
}

// A readAhead is a connection whose first read has been started in the background.
type readAhead struct {
	net.Conn
	done  chan struct{}
	first []byte
	err   error
}

func (r *readAhead) Read(p []byte) (int, error) {
	<-r.done
	if len(r.first) > 0 {
		n := copy(p, r.first)
		r.first = r.first[n:]
		return n, nil
	}
	if r.err != nil {
		return 0, r.err
	}
	return r.Conn.Read(p)
}

func (r *readAhead) CloseWrite() error { return closeWrite(r.Conn) }

// serveRunner bridges a stream to the API server through a socket pair, for its half-close and deadlines.
func serveRunner(s *mux.Stream, serve func(net.Conn)) {
	ours, theirs, err := socketPair()
	if err != nil {
		refuse(s)
		return
	}
	var serving sync.WaitGroup
	defer serving.Wait()
	serving.Go(func() { serve(theirs) })
	answer(s, guestproto.Reply{})
	go func() { // Unblock a bridge that is waiting to write.
		<-s.Gone()
		ours.Close()
	}()
	s.Bridge(counted{ours, &counters{}})
}

func socketPair() (one, other net.Conn, _ error) {
	a, b, err := wire.Pair()
	if err != nil {
		return nil, nil, err
	}
	defer a.Close()
	defer b.Close()
	if one, err = net.FileConn(a); err != nil {
		return nil, nil, err
	}
	if other, err = net.FileConn(b); err != nil {
		return nil, nil, errors.Join(err, one.Close())
	}
	return one, other, nil
}
