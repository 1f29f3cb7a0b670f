package oci

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	ocilayout "github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// startRegistry returns the address of one on loopback. guard can answer in its place.
func startRegistry(t *testing.T, guard func(http.ResponseWriter, *http.Request) (answered bool)) string {
	t.Helper()
	handler := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if guard == nil || !guard(w, r) {
			handler.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

func indexOf(t *testing.T, b bundle) v1.ImageIndex {
	t.Helper()
	index, err := ocilayout.ImageIndexFromPath(b.directory(t))
	check(t, err)
	return index
}

// libraryImage hands a sample to go-containerregistry, whose writers are not ours.
func libraryImage(t *testing.T, s sample) v1.Image {
	t.Helper()
	img, err := indexOf(t, layoutOf(s)).Image(bundle{}.image(s).Digest)
	check(t, err)
	return img
}

func push(t *testing.T, reference string, what remote.Taggable, options ...remote.Option) string {
	t.Helper()
	ref, err := name.ParseReference(reference)
	check(t, err)
	check(t, remote.Push(ref, what, options...))
	return reference
}

func TestRegistryCredentialsAndErrors(t *testing.T) {
	s, login := named("private"), authn.AuthConfig{Username: "me", Password: "sesame"}
	host := startRegistry(t, func(w http.ResponseWriter, r *http.Request) bool {
		_, password, _ := r.BasicAuth()
		switch {
		case password != login.Password:
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			http.Error(w, "who\nare\x1byou", http.StatusUnauthorized)
		case strings.HasSuffix(r.URL.Path, "/ancient"):
			w.Header().Set("Content-Type", string(types.DockerManifestSchema1))
		default:
			return false
		}
		return true
	})
	pull := func(tag string, login authn.AuthConfig) (sample, error) {
		return read(t.Context(), t, Source{Reference: host + "/app" + tag, Login: login}, func(p Progress) {
			if strings.HasPrefix(p.Step, tryingAgain) {
				t.Errorf("a refusal is followed by %q", p.Step)
			}
		})
	}
	push(t, host+"/app", libraryImage(t, s), remote.WithAuth(authn.FromConfig(login)))
	got, err := pull("", login)
	check(t, err)
	got.mustBe(t, s)
	_, err = pull("", authn.AuthConfig{})
	wantError(t, err, "401", "who are you")
	for tag, want := range map[string]string{":missing": "MANIFEST_UNKNOWN", ":ancient": "obsolete schema 1"} {
		_, err = pull(tag, login)
		wantError(t, err, want)
	}
}

const tryingAgain = "trying again: "

// A failure answers in a registry's place, for the nth time. The blob is the image's one layer.
type failure func(w http.ResponseWriter, n int, blob []byte)

func answer(status int) failure {
	return func(w http.ResponseWriter, _ int, _ []byte) { w.WriteHeader(status) }
}

func hangUp(http.ResponseWriter, int, []byte) { panic(http.ErrAbortHandler) }

// breakOff sends some tenths of the blob.
func breakOff(tenths func(n int) int) failure {
	return func(w http.ResponseWriter, n int, blob []byte) {
		w.Header().Set("Content-Length", fmt.Sprint(len(blob)))
		_, _ = w.Write(blob[:len(blob)*tenths(n)/10]) // The client reports what it lacks.
		_ = http.NewResponseController(w).Flush()
		panic(http.ErrAbortHandler)
	}
}

func setFirstPause(t *testing.T, pause time.Duration) {
	t.Helper()
	was := firstPause
	firstPause = pause
	t.Cleanup(func() { firstPause = was })
}

func TestRegistryThatFails(t *testing.T) {
	setFirstPause(t, 0)
	noise := make([]byte, 100_000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise) // It never fails.
	s := sampleFor(Platform, nil, tarOf(file("noise", string(noise))))
	blob := gzipped(s.layers[0])
	const ping, manifest, always = "/v2/", "/manifests/latest", 1000
	config, layer := hashOf(s.config).Hex, hashOf(blob).Hex
	for name, test := range map[string]struct {
		path  string
		times int
		fail  failure
		// retries is how many the pull must report, and want part of its error.
		retries int
		want    string
	}{
		"busy at first":              {ping, 1, answer(http.StatusServiceUnavailable), 1, ""},
		"a rate limit":               {manifest, attempts - 1, answer(http.StatusTooManyRequests), attempts - 1, ""},
		"busy for the config":        {config, 2, answer(http.StatusServiceUnavailable), 2, ""},
		"hangs up before a layer":    {layer, 2, hangUp, 2, ""},
		"breaks off, ever further":   {layer, attempts + 2, breakOff(func(n int) int { return n }), attempts + 2, ""},
		"breaks off, ever earlier":   {layer, 3, breakOff(func(n int) int { return 9 - n }), 3, ""},
		"always busy":                {manifest, always, answer(http.StatusServiceUnavailable), attempts - 1, "503 Service Unavailable (tried 6 times)"},
		"always hangs up":            {layer, always, hangUp, attempts - 1, "the connection to the registry has broken (tried 6 times)"},
		"always breaks off":          {layer, always, breakOff(func(int) int { return 5 }), attempts - 1, "the connection to the registry has broken (tried 6 times)"},
		"has lost a layer":           {layer, always, answer(http.StatusNotFound), 0, "404 Not Found"},
		"sends a layer with no data": {layer, always, answer(http.StatusOK), attempts - 1, "error verifying sha256 checksum"},
	} {
		t.Run(name, func(t *testing.T) {
			var pushed atomic.Bool
			var asked atomic.Int32
			host := startRegistry(t, func(w http.ResponseWriter, r *http.Request) bool {
				w.Header().Set("Connection", "close") // net/http would repeat a request by itself if its connection had served another.
				if !pushed.Load() || !strings.HasSuffix(r.URL.Path, test.path) {
					return false
				}
				n := int(asked.Add(1))
				if n <= test.times {
					test.fail(w, n, blob)
				}
				return n <= test.times
			})
			source, retries := Source{Reference: push(t, host+"/app", libraryImage(t, s))}, 0
			pushed.Store(true)
			got, err := read(t.Context(), t, source, func(p Progress) {
				if strings.HasPrefix(p.Step, tryingAgain) {
					retries++
				}
			})
			if retries != test.retries || int(asked.Load()) != retries+1 {
				t.Errorf("%d requests and %d reports of a retry, want %d retries", asked.Load(), retries, test.retries)
			}
			if test.want != "" {
				wantError(t, err, test.want)
				return
			}
			check(t, err)
			got.mustBe(t, s)
		})
	}
}

func TestCancelEndsAPause(t *testing.T) {
	setFirstPause(t, time.Hour)
	host := startRegistry(t, func(w http.ResponseWriter, _ *http.Request) bool {
		w.WriteHeader(http.StatusServiceUnavailable)
		return true
	})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	if _, err := read(ctx, t, Source{Reference: host + "/app"}, func(Progress) { cancel() }); !errors.Is(err, context.Canceled) {
		t.Errorf("got the error %v", err)
	}
}

// A recorder is a transport that sends nothing.
type recorder struct{ asked bool }

func (r *recorder) RoundTrip(*http.Request) (*http.Response, error) {
	r.asked = true
	return &http.Response{Body: http.NoBody}, nil
}

func TestPlainHTTPIsOnlyForLoopback(t *testing.T) {
	for url, want := range map[string]bool{
		"https://registry.invalid": true, "http://127.0.0.1:5000": true, "http://[::1]:5000": true, "http://localhost:5000": true,
		"http://registry.invalid": false, "http://192.0.2.1:5000": false, "http://localhost.invalid": false,
	} {
		var next recorder
		response, err := tlsOnly{&next}.RoundTrip(httptest.NewRequest(http.MethodGet, url, nil))
		if err == nil {
			response.Body.Close()
		}
		if next.asked != want || (err == nil) != want {
			t.Errorf("%s: passed on: %t, error: %v", url, next.asked, err)
		}
	}
}
