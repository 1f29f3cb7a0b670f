package e2e

import (
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	ggcr "github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/agent-runner/agent-runner/rpc"
)

// A testRegistry is a registry on the loopback, over TLS, that wants a password.
type testRegistry struct {
	*httptest.Server
	// dir has ca.pem, and auth.json in the format of Docker's.
	dir string
	// intercept, unless nil, sees each request that has the password, and reports whether it has answered.
	intercept atomic.Pointer[func(http.ResponseWriter, *http.Request) bool]
}

var registryLogin = &authn.Basic{Username: "puller", Password: "open-sesame"}

func newRegistry(t *testing.T) *testRegistry {
	t.Helper()
	r, store := &testRegistry{dir: user{}.dir(t)}, registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	r.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		name, password, _ := request.BasicAuth()
		switch intercept := r.intercept.Load(); {
		case name != registryLogin.Username || password != registryLogin.Password:
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		case intercept == nil || !(*intercept)(w, request):
			store.ServeHTTP(w, request)
		}
	}))
	r.Config.ErrorLog = log.New(io.Discard, "", 0)
	r.StartTLS()
	t.Cleanup(r.Close)
	check(t, os.WriteFile(r.dir+"/ca.pem", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: r.Certificate().Raw}), 0o644))
	check(t, os.WriteFile(r.dir+"/auth.json", fmt.Appendf(nil, `{"auths": {%q: {"username": %q, "password": %q}}}`, r.host(), registryLogin.Username, registryLogin.Password), 0o644))
	return r
}

func (r *testRegistry) host() string { return r.Listener.Addr().String() }

// config lets callers pull from the registry's team/, and reach the loopback.
func (r *testRegistry) config() string {
	return fmt.Sprintf("[network]\nallowed_hosts = [\"127.0.0.1\"]\n[images]\npull = [\"%s/team/*\"]\nauth_file = %q\n", r.host(), r.dir+"/auth.json")
}

// push adds an image to team/, with a layer for each directory, and returns its reference.
func (r *testRegistry) push(t *testing.T, tag string, config v1.Config, dirs ...string) string {
	t.Helper()
	image, err := mutate.Config(empty.Image, config)
	check(t, err)
	for _, dir := range dirs {
		file := user{}.dir(t) + "/layer.tar.gz"
		user{}.sh(t, dir, "tar --sort=name -c . | gzip -1n >"+file)
		layer, err := tarball.LayerFromFile(file)
		check(t, err)
		image, err = mutate.AppendLayers(image, layer)
		check(t, err)
	}
	reference, err := name.ParseReference(r.host() + "/team/" + tag)
	check(t, err)
	check(t, ggcr.Write(reference, image, ggcr.WithAuth(registryLogin), ggcr.WithTransport(r.Client().Transport)))
	return reference.String()
}

// serveWithRegistry is serveWithDisks, with a daemon that may pull from a new registry. more is added to its [images].
func serveWithRegistry(t *testing.T, more string) (*service, *testRegistry) {
	t.Helper()
	s, r := serveWithDisks(t), newRegistry(t)
	s.daemon.stop(t)
	s.env = []string{"SSL_CERT_FILE=" + r.dir + "/ca.pem"}
	check(t, os.WriteFile(filepath.Dir(s.socket)+"/config.toml", []byte("[queue]\ndrain_seconds = 0\n"+r.config()+more), 0o644))
	return s.startDaemon(t), r
}

// call runs the command line as a caller of the daemon.
func (s *service) call(t *testing.T, u user, args ...string) outcome {
	t.Helper()
	return finish(t, u.runner(t, append([]string{"--socket", s.socket}, args...)...))
}

func (s *service) imageLayers(t *testing.T) int {
	t.Helper()
	found, err := filepath.Glob(s.helperHome + "/state/layers/*")
	check(t, err)
	return len(found)
}

func tree(t *testing.T, setup string) string {
	t.Helper()
	dir := user{}.dir(t)
	user{}.sh(t, dir, setup)
	return dir
}

func onImage(image, text string) *rpc.RunJobRequest {
	r := script(text)
	r.Backend.Image = image
	return r
}

func TestAnImageIsPulledOnceForAllWhoAsk(t *testing.T) {
	s, r := serveWithRegistry(t, "")
	base := smallRoot(t, "mkdir -p d/sub; echo old >d/sub/f; echo old >gone")
	first := r.push(t, "app:1", v1.Config{}, base, tree(t, "mkdir d; touch d/.wh..wh..opq .wh.gone; echo first >d/version"))
	second := r.push(t, "app:2", v1.Config{}, base, tree(t, "mkdir d; echo second >d/version"))

	var manifests, blobs atomic.Int32
	asking := make(chan struct{})
	r.intercept.Store(new(func(w http.ResponseWriter, request *http.Request) bool {
		switch {
		case strings.Contains(request.URL.Path, "/manifests/"):
			manifests.Add(1)
			<-asking
		case strings.Contains(request.URL.Path, "/blobs/") && blobs.Add(1) == 2:
			w.WriteHeader(http.StatusServiceUnavailable)
			return true
		}
		return false
	}))
	var jobs []rpc.JobID
	for range 6 {
		jobs = append(jobs, s.submit(t, onImage(first, "cat /d/version; echo /d/* /go*")))
	}
	equal(t, "a job on the host meanwhile", s.run(t, script("true")).Status, rpc.StatusCompleted)
	close(asking)
	for _, id := range jobs {
		equal(t, "a job's files", s.wait(t, id).Stdout.Text, "first\n/d/version /go*\n")
	}
	equal(t, "manifests, and blobs with one retry", fmt.Sprint(manifests.Load(), blobs.Load()), "1 4")

	created := s.call(t, alice, "sandbox", "create", "kept", "--image", second)
	contains(t, "the progress", created.stderr, "pulling "+second)
	equal(t, "blobs and layers, with the base once", fmt.Sprint(blobs.Load(), s.imageLayers(t)), "6 3")
	contains(t, "another's removal", s.call(t, bob, "image", "remove", second).stderr, "not yours to remove")
	equal(t, "her own", s.call(t, alice, "image", "remove", second).status, 0)
	_, err := s.RemoveImage(t.Context(), rpc.ImageRemoveParams{Image: first})
	check(t, err)
	s.call(t, alice, "sandbox", "stop", "kept")
	equal(t, "a sandbox on a removed image", s.call(t, alice, "sandbox", "exec", "kept", "cat", "/d/version", "/gone").stdout, "second\nold\n")
	equal(t, "the layers that it keeps", s.imageLayers(t), 2)
	s.call(t, alice, "sandbox", "delete", "kept")
	equal(t, "the layers after it", s.imageLayers(t), 0)
}

func TestAPullThatMayNotOrCannotBeSaysWhy(t *testing.T) {
	s, r := serveWithRegistry(t, "max_mb_per_caller = 30")
	for _, image := range []string{"python:3", r.host() + "/other/app"} {
		fails(t, s.run(t, onImage(image, "true")), rpc.StatusPolicyDenied, "[images] pull")
	}
	fails(t, s.run(t, onImage(r.host()+"/team/../other/app", "true")), rpc.StatusBackendUnavailable, "there is no image")
	absent := s.run(t, onImage(r.host()+"/team/absent", "true"))
	fails(t, absent, rpc.StatusBackendUnavailable, "cannot pull", "check the name")
	equal(t, "its code", codeOf(absent), rpc.CodeNotFound)

	large := r.push(t, "large", v1.Config{}, smallRoot(t, "head -c 40M /dev/zero >zeros"))
	_, err := s.PullImage(t.Context(), rpc.ImagePullParams{Image: large}, rpc.Events{})
	equal(t, "an image beyond the quota", fmt.Sprintf("%s %d", rpc.CodeOf(err), s.imageLayers(t)), string(rpc.CodeImageQuotaExceeded)+" 0")

	moving := r.push(t, "moving", v1.Config{}, smallRoot(t, "echo old >version"))
	equal(t, "a tag", s.run(t, onImage(moving, "cat /version")).Stdout.Text, "old\n")
	r.push(t, "moving", v1.Config{}, smallRoot(t, "echo new >version"))
	equal(t, "once it has moved", s.run(t, onImage(moving, "cat /version")).Stdout.Text, "old\n")
	equal(t, "a pull", s.call(t, alice, "image", "pull", moving).status, 0)
	equal(t, "after that", s.run(t, onImage(moving, "cat /version")).Stdout.Text, "new\n")

	check(t, os.WriteFile(r.dir+"/auth.json", []byte("{}"), 0o644))
	contains(t, "a pull without the password", s.call(t, alice, "image", "pull", large).stderr, "images.auth_file")
	equal(t, "the password is in the log", strings.Contains(s.daemon.logged(t), registryLogin.Password), false)
}

func TestNoCallerSpoilsAnothersPull(t *testing.T) {
	s, r := serveWithRegistry(t, "max_mb_per_caller = 40")
	own, shared := r.push(t, "own", v1.Config{}, tree(t, "head -c 30M /dev/zero | tr '\\0' a >f")), r.push(t, "shared", v1.Config{}, smallRoot(t, "head -c 15M /dev/zero | tr '\\0' b >f"))
	equal(t, "her first image", s.call(t, alice, "image", "pull", own).status, 0)
	asked, joined := make(chan struct{}), make(chan struct{})
	first := sync.OnceFunc(func() { close(asked) })
	r.intercept.Store(new(func(http.ResponseWriter, *http.Request) bool {
		first()
		<-joined
		return false
	}))
	hers := make(chan outcome)
	go func() { hers <- s.call(t, alice, "image", "pull", shared) }()
	<-asked
	join := sync.OnceFunc(func() { close(joined) })
	result, err := s.Stream(t.Context(), onImage(shared, "true"), rpc.Events{Progress: func(rpc.Progress) { join() }})
	check(t, err)
	contains(t, "her pull", (<-hers).stderr, "images.max_mb_per_caller")
	equal(t, "a job that has joined it", result.Status, rpc.StatusCompleted)

	s.configure(t, "[queue]\nmax_concurrent = 1\ndrain_seconds = 0\n"+r.config())
	check(t, s.Reload(t.Context()))
	running, queued := s.submitRunning(t, "read"), s.submit(t, onImage(shared, "true"))
	_, err = s.RemoveImage(t.Context(), rpc.ImageRemoveParams{Image: shared})
	check(t, err)
	check(t, s.Input(t.Context(), rpc.InputParams{JobID: running, EOF: true}))
	equal(t, "a job whose image was removed while it waited", s.wait(t, queued).Status, rpc.StatusCompleted)
}
