//go:build testhost

// Package host tests what needs a whole machine: the package, its units,
// cgroup v2 and microVMs. It boots Debian under QEMU, with no network, and runs test/e2e's
// TestInstalled in it, then TestFirecracker in another. `make test-host` builds the deb first.
//
//	image_test.go     builds the Debian image, and caches it
//	payload_test.go   packs the debs and the test programs as a second disk
//	assets_test.go    adds Firecracker, and makes a third disk with an image for jobs
//	machine_test.go   boots the three, and relays a serial port
//	freeze_test.go    tells a frozen emulator from a test that hangs, and resumes after the former
//
// To run one test or step, give a pattern of `go test -run`:
//
//	make test-host ONLY='TestFirecracker/confined'
//
// To look around in the guest, as root:
//
//	go test -tags testhost -v ./test/host -run TestHost -script 'dpkg -i first.deb; systemctl status'
package host

import (
	"bytes"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"
)

var (
	onlyFlag   = flag.String("only", "", "run only the tests or steps in the guest that match this pattern of `go test -run`")
	scriptFlag = flag.String("script", "", "a shell script to run in the guest's /payload, in place of the tests")
	withFlag   = flag.String("with", "", "a file or directory to add to /payload, for -script")
	benchFlag  = flag.Bool("microvm-bench", false, "measure warm and cold microVMs, in place of the tests")
)

func TestHost(t *testing.T) {
	p := payload(t.TempDir())
	hasFirecracker := p.addFirecracker(t)
	runner := p.addPackages(t)
	p.addTests(t, "e2e.test", "../e2e")
	if *withFlag != "" {
		command(t, "cp", "--recursive", *withFlag, string(p))
	}
	img := cachedImage(t, hasFirecracker)
	jails := machine{image: img, accelerator: accelerator(t, img), payload: p, assets: assetsDisk(t, img, runner)}
	microVMs := jails
	microVMs.nested = true

	only, _, _ := strings.Cut(*onlyFlag, "/")
	switch {
	case *scriptFlag != "":
		m := jails
		m.nested = hasFirecracker
		_, err := m.run(t, *scriptFlag)
		check(t, err)
	case *benchFlag:
		output, err := microVMs.run(t, "./e2e.test -test.v -test.run '^$' -test.bench MicroVM -test.benchtime 11x")
		check(t, err)
		if !strings.Contains(output, "warm/cold") {
			t.Error("the benchmark did not run")
		}
	case strings.Contains(only, "Firecracker"):
		microVMs.runResuming(t, *onlyFlag)
	case strings.Contains(only, "Reboot"):
		jails.runInFull(t, acrossAReboot("^TestBeforeAReboot$"))
	case *onlyFlag != "":
		jails.runInFull(t, e2e(*onlyFlag))
	default:
		t.Run("package", func(t *testing.T) {
			jails.runInFull(t, acrossAReboot("^TestInstalled$|^TestBeforeAReboot$"), "TestInstalled", "TestAfterAReboot")
		})
		t.Run("firecracker", func(t *testing.T) {
			if !hasFirecracker {
				t.Skip("firecracker and jailer are not both on PATH")
			}
			microVMs.runResuming(t, "^TestFirecracker$")
		})
	}
}

// framingByte begins the lines that a test binary writes itself under -test.v=test2json.
const framingByte = "\x16"

// e2e returns the command that runs the tests of test/e2e that match a pattern, in the order of their files.
// With test2json, a step's verdict is printed as the step ends, and not with that of its test.
func e2e(pattern string) string {
	return fmt.Sprintf("./e2e.test -test.v=test2json -test.timeout 70m -test.short=%t -test.run %s", testing.Short(), shellQuote(pattern))
}

func shellQuote(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }

// acrossAReboot returns a script that runs the tests that match a pattern, reboots, and runs TestAfterAReboot.
func acrossAReboot(pattern string) string {
	return "if [ -e /rebooted ]; then " + e2e("^TestAfterAReboot$") + "; else " + e2e(pattern) +
		"; touch /rebooted; sync; echo '" + rebootLine + "'; sleep 1; systemctl reboot; sleep 600; fi"
}

// runInFull runs a script of tests. The named ones must be among those that pass.
func (m *machine) runInFull(t *testing.T, script string, names ...string) {
	t.Helper()
	output, err := m.run(t, script)
	check(t, err)
	check(t, ranInFull(output, names...))
}

// ranInFull allows no skip, since the test host is built to have all that its tests need.
func ranInFull(output string, names ...string) error {
	for _, sign := range []string{"--- FAIL: ", "--- SKIP: ", "no tests to run"} {
		if strings.Contains(output, sign) {
			return fmt.Errorf("the tests in the guest printed %q", sign)
		}
	}
	for _, name := range names {
		if !strings.Contains(output, "--- PASS: "+name+" ") {
			return fmt.Errorf("%s did not run", name)
		}
	}
	return nil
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
