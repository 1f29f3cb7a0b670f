//go:build testhost

// Package host tests what needs a whole machine: the package, its units and
// cgroup v2. It boots Debian under QEMU, with no network, and runs test/e2e's
// TestInstalled in it. `make test-host` builds the deb first.
//
//	image_test.go     builds the Debian image, and caches it
//	payload_test.go   packs the debs and the test programs as a second disk
//	machine_test.go   boots the two, and relays a serial port
//
// To look around in the guest, as root:
//
//	go test -tags testhost -v ./test/host -script 'dpkg -i first.deb; systemctl status'
package host

import (
	"bytes"
	"flag"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"
)

var scriptFlag = flag.String("script", "", "a shell script to run in the guest's /payload, in place of the tests")

func TestHost(t *testing.T) {
	p := payload(t.TempDir())
	p.addPackages(t)
	p.addTests(t, "e2e.test", "../e2e")
	img := cachedImage(t)
	if *scriptFlag != "" {
		boot(t, img, p.disk(t, *scriptFlag))
		return
	}
	output := boot(t, img, p.disk(t, "./e2e.test -test.v -test.timeout 25m -test.run '^TestInstalled$'"))
	if !strings.Contains(output, "--- PASS: TestInstalled ") || strings.Contains(output, "--- SKIP") {
		t.Error("TestInstalled did not run in full")
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	check(t, err)
	return string(text)
}

// command runs a program on this machine, and returns its standard output.
func command(t *testing.T, program string, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return string(out)
}

// timed logs how long something took, once the function that it returns is called.
func timed(t *testing.T, what string) func() {
	t.Helper()
	began := time.Now()
	return func() {
		t.Helper()
		t.Logf("%s took %s", what, time.Since(began).Round(time.Second))
	}
}
