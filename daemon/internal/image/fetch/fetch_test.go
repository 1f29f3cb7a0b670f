package fetch

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	registryname "github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/oci"
)

// probeName is the argv[0] under which the test's program runs probe.
const probeName = "probe"

func TestMain(m *testing.M) {
	switch {
	case Wanted():
		os.Exit(Main())
	case os.Args[0] == probeName:
		probe()
		unix.Exit(0) // os.Exit would write the coverage's files.
	}
	m.Run()
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func unwatched(oci.Progress) {}

// someLayer returns a tar that takes several frames.
func someLayer(t *testing.T) []byte {
	t.Helper()
	const size = 1 << 20
	var layer bytes.Buffer
	w := tar.NewWriter(&layer)
	check(t, w.WriteHeader(&tar.Header{Name: "f", Size: size}))
	_, err := w.Write(bytes.Repeat([]byte("x"), size))
	check(t, errors.Join(err, w.Close()))
	return layer.Bytes()
}

// privateArchive returns a source that only this user can open, and that needs a spool.
func privateArchive(t *testing.T, layer []byte) oci.Source {
	t.Helper()
	var packed bytes.Buffer
	w, path := gzip.NewWriter(&packed), filepath.Join(t.TempDir(), "rootfs.tgz")
	_, err := w.Write(layer)
	check(t, errors.Join(err, w.Close(), os.WriteFile(path, packed.Bytes(), 0o600)))
	return oci.Source{Path: path}
}

// privateImage returns a source in a registry on loopback, which has a host name and wants a login.
func privateImage(t *testing.T, layer []byte) oci.Source {
	t.Helper()
	login, handler := authn.AuthConfig{Username: "me", Password: "sesame"}, registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != login.Password {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			http.Error(w, "who\nare\x1byou", http.StatusUnauthorized)
			return
		}
		handler.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	ref, err := registryname.ParseReference("localhost" + server.URL[strings.LastIndex(server.URL, ":"):] + "/app")
	check(t, err)
	img, err := mutate.AppendLayers(empty.Image, static.NewLayer(layer, types.OCIUncompressedLayer))
	check(t, err)
	check(t, remote.Push(ref, img, remote.WithAuth(authn.FromConfig(login))))
	return oci.Source{Reference: ref.String(), Login: login}
}

// statusOfChildren returns the status of each thread of this process's children, with single spaces.
func statusOfChildren(t *testing.T) (all []string) {
	t.Helper()
	processes, _ := filepath.Glob("/proc/[0-9]*") // The patterns are valid.
	for _, process := range processes {
		status, _ := os.ReadFile(process + "/status") // A process may have ended.
		if !bytes.Contains(status, fmt.Appendf(nil, "\nPPid:\t%d\n", os.Getpid())) {
			continue
		}
		threads, _ := filepath.Glob(process + "/task/*/status")
		for _, thread := range threads {
			status, err := os.ReadFile(thread)
			check(t, err)
			all = append(all, strings.Join(strings.Fields(string(status)), " "))
		}
	}
	return all
}

func wantOneConfinedChild(t *testing.T) {
	t.Helper()
	threads, want := statusOfChildren(t), []string{"NoNewPrivs: 1 ", "Seccomp: 2 ", "CapPrm: 0000000000000000 "}
	if os.Geteuid() == 0 {
		want = append(want, "Uid: 65534 65534 65534 65534 ", "Gid: 65534 65534 65534 65534 ", "Groups: NS")
	}
	for _, part := range want {
		if len(threads) == 0 || slices.ContainsFunc(threads, func(status string) bool { return !strings.Contains(status, part) }) {
			t.Errorf("not each of the fetcher's %d threads has %q", len(threads), part)
		}
	}
}

func TestAConfinedFetcherDeliversAnImage(t *testing.T) {
	layer := someLayer(t)
	for kind, source := range map[string]oci.Source{"archive": privateArchive(t, layer), "registry": privateImage(t, layer)} {
		t.Run(kind, func(t *testing.T) {
			var last oci.Progress
			f, err := Start(t.Context(), source, t.TempDir(), func(p oci.Progress) { last = p })
			check(t, err)
			wantOneConfinedChild(t)
			var got bytes.Buffer
			err = f.WriteLayer(0, &got)
			f.Close()
			if size := int64(len(layer)); err != nil || !bytes.Equal(got.Bytes(), layer) || last != (oci.Progress{Step: "layer 1 of 1", Done: size, Total: size}) {
				t.Errorf("got %d of %d bytes, the progress %+v and the error %v", got.Len(), size, last, err)
			}
			if isDescribed := bytes.Contains(f.Config, []byte(oci.DigestOf(layer))) && len(f.Aliases) == 1; isDescribed != (kind == "registry") {
				t.Errorf("got the config %s and the aliases %s", f.Config, f.Aliases)
			}
			if len(statusOfChildren(t)) > 0 {
				t.Error("the fetcher has outlived Close")
			}
		})
	}
}

// probe prints each thing that it can still do in its directory, or to its parent, once it is confined.
func probe() {
	parent := os.Getppid()
	if err := confine(); err != nil {
		fmt.Println(err)
		return
	}
	_, errRead := os.Open("f")
	_, errCreate := os.Create("new")
	_, errSocket := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	for what, err := range map[string]error{
		"read": errRead, "create": errCreate, "remove": unix.Unlink("f"), "make a Unix socket": errSocket,
		"signal": unix.Kill(parent, 0), "become root": unix.Setfsuid(0), "start a program": unix.Exec("missing", nil, nil),
	} {
		if !errors.Is(err, unix.ENOSYS) {
			fmt.Printf("%s: %v\n", what, err)
		}
	}
	fmt.Print("confined")
}

func TestAConfinedProcessOpensNoFile(t *testing.T) {
	dir := t.TempDir()
	check(t, os.WriteFile(dir+"/f", nil, 0o644))
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe")
	cmd.Args, cmd.Dir = []string{probeName}, dir
	if said, err := cmd.CombinedOutput(); string(said) != "confined" || err != nil {
		t.Errorf("the probe has ended with %v, and said:\n%s", err, said)
	}
}

func TestAnErrorIsOneLineAndLeavesNoProcess(t *testing.T) {
	for want, source := range map[string]oci.Source{
		"401 Unauthorized: who are you": {Reference: privateImage(t, someLayer(t)).Reference},
		"no such file":                  {Path: filepath.Join(t.TempDir(), "missing")},
		"not a tar archive":             privateArchive(t, []byte("text")),
	} {
		if _, err := Start(t.Context(), source, t.TempDir(), unwatched); err == nil || !strings.Contains(err.Error(), want) || len(statusOfChildren(t)) > 0 {
			t.Errorf("got the error %v, want one with %q; %d threads are left", err, want, len(statusOfChildren(t)))
		}
	}
}

func TestCancelEndsTheWaitForASilentPipe(t *testing.T) {
	path := filepath.Join(t.TempDir(), "pipe")
	check(t, unix.Mkfifo(path, 0o600))
	writer, err := os.OpenFile(path, os.O_RDWR, 0)
	check(t, err)
	defer writer.Close()
	ctx, cancel := context.WithCancelCause(t.Context())
	defer cancel(nil)
	cause := errors.New("enough")
	if _, err := Start(ctx, oci.Source{Path: path}, t.TempDir(), func(oci.Progress) { cancel(cause) }); !errors.Is(err, cause) {
		t.Errorf("got the error %v", err)
	}
}
