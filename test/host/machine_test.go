//go:build testhost

package host

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

const (
	// marker on the kernel's command line tells the tests inside that this machine is theirs to change.
	marker = "agent_runner_test_host"
	// exitPrefix begins the last line that test-host.service writes.
	exitPrefix = "test-host: exit "
	// rebootLine, from the payload, says that the machine is to be started again when it goes down.
	rebootLine = "test-host: reboot"

	// kvmPatience is several times what a kernel needs to start on hardware.
	kvmPatience = 5 * time.Second
	// silence is how long the guest may say nothing. It is above any one wait of the tests inside.
	silence = 5 * time.Minute
)

var (
	withKVM = []string{"-accel", "kvm", "-cpu", "host"}
	// With this model the guest has a /dev/kvm that works. With qemu64 and Intel's it does not.
	emulated = []string{"-accel", "tcg", "-cpu", "EPYC,+svm,+npt"}
)

var kernelOptions = []string{
	marker, "root=/dev/vda", "rw", "console=ttyS0", "quiet", "panic=-1",
	// The rest is for speed under emulation.
	"fsck.mode=skip", "mitigations=off", "init_on_alloc=0",
	"tsc=reliable", // every other clock is a device, and slow to read
	"norandmaps",   // QEMU translates a library afresh for each address that it is loaded at
}

func qemu(ctx context.Context, img image, accelerator []string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "qemu-system-x86_64", slices.Concat(accelerator, []string{
		"-m", "4096", "-nic", "none", "-nodefaults", "-display", "none", "-no-reboot", "-kernel", img.kernel(),
	}, args)...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// accelerator chooses KVM if the image's kernel gets as far as looking for its
// root under it. Some nested hosts have a /dev/kvm that opens, and boots nothing.
func accelerator(t *testing.T, img image) []string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), kvmPatience)
	defer cancel()
	out, err := qemu(ctx, img, withKVM, "-serial", "stdio", "-append", "console=ttyS0 quiet panic=-1").CombinedOutput()
	if bytes.Contains(out, []byte("Unable to mount root fs")) {
		t.Log("using KVM")
		return withKVM
	}
	t.Logf("emulating, since no kernel starts under KVM here (%v)", err)
	return emulated
}

// boot starts a throw-away copy of the image, which runs the payload and powers
// off. It copies the payload's output to ours, and returns it. nested says that it
// will start microVMs.
func boot(t *testing.T, img image, payload, assets string, nested bool) string {
	t.Helper()
	dir := t.TempDir()
	overlay, console := filepath.Join(dir, "root.qcow2"), filepath.Join(dir, "console")
	command(t, "qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b", img.disk(), overlay)

	machine, cpus := accelerator(t, img), "2"
	// When QEMU 7.2 emulates two CPUs that both run nested guests, one in ten or
	// twenty of those hangs or triple-faults, or locks up the host.
	if nested && slices.Equal(machine, emulated) {
		cpus = "1"
	}
	args := []string{
		"-smp", cpus, "-initrd", img.initrd(),
		"-append", strings.Join(kernelOptions, " "),
		"-drive", "if=virtio,format=qcow2,cache=unsafe,file=" + overlay,
		"-drive", "if=virtio,format=raw,readonly=on,file=" + payload,
		"-drive", "if=virtio,format=raw,snapshot=on,file=" + assets,
		"-device", "virtio-rng-pci", "-serial", "file:" + console, "-serial", "stdio",
	}
	var output strings.Builder
	for again := true; again; {
		again = live(t, img, machine, args, console, &output)
	}
	return output.String()
}

// live follows the machine from its start to its end, and reports whether that was a reboot.
func live(t *testing.T, img image, machine, args []string, console string, output io.Writer) (reboots bool) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	cmd := qemu(ctx, img, machine, args...)
	var complaints bytes.Buffer
	cmd.Stderr = &complaints
	serial, err := cmd.StdoutPipe()
	check(t, err)
	defer timed(t, "the test host's life")()
	check(t, cmd.Start())

	watchdog := time.AfterFunc(silence, cancel)
	defer watchdog.Stop()
	status := "none"
	lines := bufio.NewScanner(serial)
	for lines.Buffer(nil, 16<<20); lines.Scan(); watchdog.Reset(silence) {
		reboots = reboots || lines.Text() == rebootLine
		if code, last := strings.CutPrefix(lines.Text(), exitPrefix); last && !reboots {
			status = code
			break
		}
		// The bar keeps `go test` from taking the guest's verdicts for ours.
		fmt.Fprintln(os.Stdout, "|", lines.Text())
		fmt.Fprintln(output, lines.Text())
	}
	cancel()
	_ = cmd.Wait() // we ended it, or the missing status says that it ended early
	if status != "0" && !reboots {
		t.Fatalf("the payload's exit status: %s\nQEMU said:\n%s\nthe console said:\n%s", status, &complaints, read(t, console))
	}
	return reboots
}
