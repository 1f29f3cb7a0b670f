package oci

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

const (
	// attempts is how often a request is made, or a download begun, without any gain.
	attempts = 6
	// stallTimeout is how long a registry may stay silent.
	stallTimeout = time.Minute
)

// firstPause comes after the first failed attempt. Each later pause is twice as long. Tests change it.
var firstPause = 500 * time.Millisecond

// A repository is what a registry reference leads to, for the length of one pull.
type repository struct {
	ctx      context.Context //nolint:containedctx // It is the pull's.
	name     name.Repository
	options  []remote.Option
	progress func(Progress)
	puller   *remote.Puller // nil after a failure, which a Puller would remember
}

func openRegistry(ctx context.Context, s Source, progress func(Progress)) (*Image, error) {
	ref, err := name.ParseReference(s.Reference)
	if err != nil {
		return nil, err
	}
	connections := &http.Transport{Proxy: http.ProxyFromEnvironment, DialContext: dial, ForceAttemptHTTP2: true}
	r := &repository{ctx: ctx, name: ref.Context(), progress: progress, options: []remote.Option{
		remote.WithAuth(authn.FromConfig(s.Login)), remote.WithTransport(tlsOnly{connections}),
		remote.WithRetryStatusCodes(), remote.WithRetryPredicate(func(error) bool { return false }), // The library's attempts would multiply ours.
	}}
	text, err := readText("the manifest", r.get(ref), nil)
	if err != nil {
		return nil, err
	}
	return (&search{manifest: r.manifest, blob: r.blob}).findIn(text, 0)
}

// isPassing reports whether another attempt could end otherwise.
func isPassing(err error) bool {
	if refusal, ok := errors.AsType[*transport.Error](err); ok {
		return refusal.StatusCode >= http.StatusInternalServerError || slices.Contains([]int{http.StatusRequestTimeout, http.StatusTooManyRequests}, refusal.StatusCode)
	}
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	lookup, _ := errors.AsType[*net.DNSError](err)
	return !untrusted && (lookup == nil || !lookup.IsNotFound)
}

// IsRefusal reports whether a registry has said that it lacks an image, or will not give it. It may say either for the other.
func IsRefusal(err error) bool {
	_, answered := errors.AsType[*transport.Error](err)
	return answered && !isPassing(err)
}

// errBroken stands for a connection's early end, which a reader would take for the end of a layer, or for a truncated archive.
var errBroken = errors.New("the connection to the registry has broken")

// retry calls try until that succeeds, fails for good, or has had its attempts.
func (r *repository) retry(try func(*remote.Puller) error) (err error) {
	for attempt := 1; ; attempt++ {
		if r.puller == nil {
			if r.puller, err = remote.NewPuller(r.options...); err != nil {
				return err
			}
		}
		if err = try(r.puller); err == nil || !isPassing(err) || r.ctx.Err() != nil {
			return err
		}
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			err = errBroken
		}
		if attempt == attempts {
			return fmt.Errorf("%w (tried %d times)", err, attempts)
		}
		r.puller = nil
		r.progress(Progress{Step: OneLine(fmt.Sprint("trying again: ", err))})
		select {
		case <-time.After(firstPause << (attempt - 1)):
		case <-r.ctx.Done():
		}
	}
}

func (r *repository) manifest(d descriptor) opener { return r.get(r.name.Digest(d.Digest.String())) }

func (r *repository) get(ref name.Reference) opener {
	return func() (io.ReadCloser, int64, error) {
		var got *remote.Descriptor
		if err := r.retry(func(p *remote.Puller) (err error) {
			got, err = p.Get(r.ctx, ref)
			return err
		}); err != nil {
			return nil, 0, err
		}
		if got.MediaType.IsSchema1() {
			return nil, 0, errors.New("it has Docker's obsolete schema 1")
		}
		return io.NopCloser(bytes.NewReader(got.Manifest)), got.Size, nil
	}
}

// blob opens a blob of the registry. It never asks the URLs that a descriptor may list.
func (r *repository) blob(d descriptor) opener {
	return func() (io.ReadCloser, int64, error) {
		return &download{from: r, digest: r.name.Digest(d.Digest.String())}, max(d.Size, 0), nil
	}
}

// A download reads a blob. After a broken connection it asks again, and passes over what it has had.
type download struct {
	from   *repository
	digest name.Digest
	body   io.ReadCloser // nil between attempts
	had    int64
}

func (d *download) Read(p []byte) (n int, _ error) {
	var end error
	if err := d.from.retry(func(puller *remote.Puller) (err error) {
		if d.body == nil {
			if err := d.resume(puller); err != nil {
				d.Close()
				return err
			}
		}
		switch n, err = d.body.Read(p); {
		case errors.Is(err, io.EOF):
			end = io.EOF
			return nil
		case err != nil:
			d.Close()
			n = 0
		}
		return err
	}); err != nil {
		return 0, err
	}
	d.had += int64(n)
	return n, end
}

func (d *download) resume(puller *remote.Puller) error {
	blob, err := puller.Layer(d.from.ctx, d.digest)
	if err != nil {
		return err
	}
	if d.body, err = blob.Compressed(); err != nil {
		return err
	}
	_, err = io.CopyN(io.Discard, d.body, d.had)
	return err
}

func (d *download) Close() error {
	if d.body != nil {
		d.body.Close()
		d.body = nil
	}
	return nil
}

func dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := (&net.Dialer{Timeout: stallTimeout}).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return impatientConn{conn}, nil
}

// An impatientConn fails a read that has had nothing for stallTimeout.
type impatientConn struct{ net.Conn }

func (c impatientConn) Read(p []byte) (int, error) {
	if err := c.SetReadDeadline(time.Now().Add(stallTimeout)); err != nil {
		return 0, err
	}
	return c.Conn.Read(p)
}

// tlsOnly refuses plain HTTP beyond loopback. The library would fall back to it
// for any private address, and send credentials that way.
type tlsOnly struct{ next http.RoundTripper }

func (t tlsOnly) RoundTrip(req *http.Request) (*http.Response, error) {
	host := req.URL.Hostname()
	address, _ := netip.ParseAddr(host) // A name gives the zero address, which is not loopback.
	if req.URL.Scheme != "https" && !address.IsLoopback() && !strings.HasSuffix("."+host, ".localhost") {
		return nil, fmt.Errorf("plain http is only for loopback, not for %s", host)
	}
	return t.next.RoundTrip(req)
}
