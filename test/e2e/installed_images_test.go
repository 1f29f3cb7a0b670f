//go:build testhost

//nolint:thelper // the steps are the tests themselves
package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	helperconfig "github.com/agent-runner/agent-runner/helper/config"
	"github.com/agent-runner/agent-runner/rpc"
)

// assetsMount is the test host's third disk, on which the harness has imported the host's own programs.
const assetsMount = "/srv/assets"

// longState is too long for a socket's address.
var longState = helperState + "/" + strings.Repeat("long-", 30)

var imagesConfig = briefPool + fmt.Sprintf(`state_dir = %q
assets_dir = %q
[profiles]
default = {boot_timeout_seconds = 150}
small = {boot_timeout_seconds = 150, image = "small", job_ids = {first = 61900, count = 4}}
cold = {boot_timeout_seconds = 150, warm_start = false}
panicky = {boot_timeout_seconds = 150, warm_start = false, boot_args = "sysctl.vm.panic_on_oom=2"}
unseeded = {boot_timeout_seconds = 150, boot_args = "random.trust_cpu=0 random.trust_bootloader=0"}
unbootable = {boot_timeout_seconds = 150, boot_args = "rdinit=/absent"}
silent = {boot_timeout_seconds = 20, boot_args = "rdinit=/absent root=/dev/absent rootwait loglevel=7"}
`, longState, assetsMount)

func configureHelper(t testing.TB, text string) {
	check(t, os.WriteFile(helperconfig.InstalledPath, []byte(text), 0o644))
	asRoot(t, "systemctl reset-failed 'agent-runner*'; systemctl restart agent-runner")
}

func mountAssets(t testing.TB) {
	asRoot(t, "mkdir "+assetsMount+"; mount /dev/vdc "+assetsMount)
	configureHelper(t, imagesConfig)
}

func (h *installation) addImages(t *testing.T) {
	mountAssets(t)
	h.before = append(h.before, "mount "+assetsMount)
	succeed(t, user{}.runner(t, "image", "import", smallRoot(t, ownersSetup), "--name", "small"))
	contains(t, "a member's import", finish(t, h.member.runner(t, "image", "import", "/tmp")).stderr, "takes root")
}

func (h *installation) removeImages(t *testing.T) {
	configureHelper(t, "")
	check(t, os.RemoveAll(longState))
	asRoot(t, "umount "+assetsMount) // which anything left of an image would forbid
}

// onImage runs the steps that hold for both backends that run on an image.
func (h *installation) onImage(t *testing.T, kind rpc.BackendKind) {
	h.step(t, "jobs", func(t *testing.T) { runCases(t, h.member, "--socket", rpc.DefaultSocket, "--backend", string(kind)) })
	h.step(t, "a terminal and exec processes", func(t *testing.T) { interactiveJob(t, rpc.NewClient(rpc.DefaultSocket), kind) })
	h.step(t, "a project is worked on across a restart", func(t *testing.T) {
		workOnAProject(t, rpc.NewClient(rpc.DefaultSocket), kind, func() { asRoot(t, "systemctl reset-failed 'agent-runner*'; systemctl restart "+daemonUnit) })
	})
	if !testing.Short() || kind != rpc.Container { // `make test` has these cases on a container too, without systemd.
		h.step(t, "live sandboxes", h.site(kind).runCases)
		h.step(t, "a template of E2B's", func(t *testing.T) { h.e2bTemplate(t, kind) })
	}
	h.step(t, "a large workspace", func(t *testing.T) { h.largeWorkspace(t, kind) })
	h.step(t, "an image's owners and links", func(t *testing.T) {
		equal(t, "stdout", h.run(t, on(kind, "small", ownersScript)).Stdout.Text, ownersOutput)
	})
	h.step(t, "root installs a package on a pulled image", func(t *testing.T) { h.wholeSystem(t, kind) })
	h.step(t, "root stays in its sandbox", func(t *testing.T) { rootIsConfined(t, h.site(kind)) })
	h.step(t, "a build of many layers", func(t *testing.T) { manyLayers(t, h.site(kind), "small") })
	h.step(t, "a deterministic job has the result that it has on the host", func(t *testing.T) {
		request := func(kind rpc.BackendKind) *rpc.RunJobRequest {
			r := on(kind, "", "mkdir out; sort in | tee out/sorted; id; env | sort; uname -n; umask; ulimit -n; ls absent")
			r.Workspace.Files, r.Policy.ArtifactGlobs = map[string]rpc.File{"in": {Content: []byte("b\na\n")}}, []string{"out/*"}
			return r
		}
		want, got := h.run(t, request(rpc.LocalProcess)), h.run(t, request(kind))
		equal(t, "the job on the host", fmt.Sprint(len(want.Artifacts), want.Changes, want.Stdout.Text[:4]), "1 [{out/sorted added}]a\nb\n")
		equal(t, "stdout", got.Stdout.Text, want.Stdout.Text)
		equal(t, "result_sha256", got.Replay.ResultSHA256, want.Replay.ResultSHA256)
		t.Logf("%s and %s: result_sha256 %s", want.Backend, got.Backend, got.Replay.ResultSHA256)

		replay, err := h.Replay(t.Context(), got.JobID)
		check(t, err)
		equal(t, "its replay", fmt.Sprint(*replay.Replay.Matches, replay.Image != ""), "true true")
	})
	h.step(t, "the disk has its size", func(t *testing.T) {
		r := on(kind, "", "head -c 7M /dev/zero >/tmp/fits && echo fits; head -c 20M /dev/zero >big")
		r.Limits.DiskMB, r.Policy.Require = new(int64(8)), []rpc.IsolationKey{rpc.IsolateDisk}
		result := h.run(t, r)
		equal(t, "limits_hit", fmt.Sprint(result.LimitsHit, result.Stdout.Text), "[disk]fits\n")
		contains(t, "stderr", result.Stderr.Text, "No space left on device")
	})
}

func (h *installation) wholeSystem(t *testing.T, kind rpc.BackendKind) {
	const dropIn = "/run/systemd/system/" + daemonUnit + ".d"
	const restart = "systemctl daemon-reload; systemctl reset-failed 'agent-runner*'; systemctl restart " + daemonUnit
	r := newRegistry(t)
	asRoot(t, fmt.Sprintf(`mkdir %[1]s; install -m 644 %[2]s/* %[1]s; printf '[Service]\nEnvironment=SSL_CERT_FILE=%[1]s/ca.pem\n' >%[1]s/trust.conf`, dropIn, r.dir))
	configure(t, strings.ReplaceAll(r.config(), r.dir, dropIn))
	defer func() {
		configure(t, "")
		asRoot(t, "rm -r "+dropIn+"; "+restart)
	}()
	asRoot(t, restart)
	s := h.site(kind)
	s.backend.Image = r.push(t, "system:1", v1.Config{}, systemRoot(t))
	wholeSystem(t, s)
	_, err := s.RemoveImage(t.Context(), rpc.ImageRemoveParams{Image: s.backend.Image})
	check(t, err)
}
