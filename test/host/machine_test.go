//go:build testhost

package host

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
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

	// kvmTimeout is several times what a kernel needs to start on hardware.
	kvmTimeout = 5 * time.Second
	// silenceTimeout is how long the payload may print nothing. It is above any one wait of the tests inside.
	silenceTimeout = 5 * time.Minute
)

var (
	withKVM = []string{"-accel", "kvm", "-cpu", "host"}
	// With this model the guest has a /dev/kvm that works. With qemu64 and Intel's it does not.
	// With a thread for each CPU, QEMU 7.2 can lock up a kernel that patches its own code, as a write to cpu.max makes it do.
	emulated = []string{"-accel", "tcg,thread=single", "-cpu", "EPYC,+svm,+npt"}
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
	ctx, cancel := context.WithTimeout(t.Context(), kvmTimeout)
	defer cancel()
	out, err := qemu(ctx, img, withKVM, "-serial", "stdio", "-append", "console=ttyS0 quiet panic=-1").CombinedOutput()
	if bytes.Contains(out, []byte("Unable to mount root fs")) {
		t.Log("using KVM")
		return withKVM
	}
	t.Logf("emulating, since no kernel starts under KVM here (%v)", err)
	return emulated
}

// A machine is what each boot of the test host starts from.
type machine struct {
	image       image
	accelerator []string
	payload     payload
	assets      string // the third disk
	nested      bool   // the payload starts microVMs

	// onLine, unless nil, sees each line of the payload's, and may use QEMU's monitor.
	onLine func(line string, qemu monitor)
}

// run boots a throw-away copy of the image, which runs a script in /payload and powers off.
// It copies the script's output to ours, and returns it. The error may be errFrozen.
func (m *machine) run(t *testing.T, script string) (string, error) {
	t.Helper()
	dir := t.TempDir()
	overlay := filepath.Join(dir, "root.qcow2")
	command(t, "qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b", m.image.disk(), overlay)
	cpus := "2"
	if m.nested && slices.Equal(m.accelerator, emulated) {
		// When QEMU 7.2 emulates two CPUs that both run nested guests, one in ten or
		// twenty of those hangs or triple-faults, or locks up the host.
		cpus = "1"
	}
	args := []string{
		"-smp", cpus, "-initrd", m.image.initrd(),
		"-append", strings.Join(kernelOptions, " "),
		"-drive", "if=virtio,format=qcow2,cache=unsafe,file=" + overlay,
		"-drive", "if=virtio,format=raw,readonly=on,file=" + m.payload.disk(t, answerHeartbeat+script),
		"-drive", "if=virtio,format=raw,snapshot=on,file=" + m.assets,
		"-device", "virtio-rng-pci",
	}
	var output strings.Builder
	for {
		if err := m.boot(t, args, &output); !errors.Is(err, errRebooted) {
			return output.String(), err
		}
	}
}

var (
	errRebooted = errors.New("the test host went down to reboot")
	errSilent   = fmt.Errorf("the payload printed nothing for %s", silenceTimeout)
)

// boot runs QEMU once. It returns nil if the payload exits with 0.
func (m *machine) boot(t *testing.T, args []string, output *strings.Builder) error {
	t.Helper()
	dir, err := os.MkdirTemp("", "test-host-") //nolint:usetesting // t.TempDir may be too long for a socket's address
	check(t, err)
	defer os.RemoveAll(dir)
	console, qemuMonitor := filepath.Join(dir, "console"), monitor(filepath.Join(dir, "monitor"))
	heartbeatPort, qemuEnd := socketPair(t)

	ctx, stop := context.WithCancelCause(t.Context())
	defer stop(nil)
	cmd := qemu(ctx, m.image, m.accelerator, slices.Concat(args, []string{
		"-serial", "file:" + console, "-serial", "stdio", "-chardev", "socket,id=heartbeat,fd=3", "-serial", "chardev:heartbeat",
		"-monitor", "unix:" + string(qemuMonitor) + ",server=on,wait=off",
	})...)
	var stderr bytes.Buffer
	cmd.Stderr, cmd.ExtraFiles = &stderr, []*os.File{qemuEnd}
	serial, err := cmd.StdoutPipe()
	check(t, err)
	defer timed(t, "this boot of the test host")()
	check(t, cmd.Start())

	beating, stopBeating := context.WithCancel(ctx)
	defer stopBeating()
	go func() {
		if heartbeatStops(beating, heartbeatPort) {
			stop(fmt.Errorf("%w. QEMU's monitor said:\n%s", errFrozen, qemuMonitor.ask("info status", "info registers -a", "info lapic")))
		}
	}()
	watchdog := time.AfterFunc(silenceTimeout, func() { stop(errSilent) })
	defer watchdog.Stop()
	status, reboots := "none", false
	lines := bufio.NewScanner(serial)
	for lines.Buffer(nil, 16<<20); lines.Scan(); watchdog.Reset(silenceTimeout) {
		line := strings.ReplaceAll(lines.Text(), framingByte, "")
		if line == rebootLine {
			reboots = true
			stopBeating() // The shutdown closes the terminal that echoes, and may then take long.
		}
		if code, last := strings.CutPrefix(line, exitPrefix); last && !reboots {
			status = code
			break
		}
		// The bar keeps `go test` from taking the guest's verdicts for ours.
		fmt.Fprintln(os.Stdout, "|", line)
		fmt.Fprintln(output, line)
		if m.onLine != nil {
			m.onLine(line, qemuMonitor)
		}
	}
	err = context.Cause(ctx)
	stop(nil)
	_ = cmd.Wait() // we ended QEMU, or the missing status says that it ended early
	switch {
	case err == nil && reboots:
		return errRebooted
	case status == "0":
		return nil
	case err == nil:
		err = fmt.Errorf("the payload's exit status: %s", status)
	}
	return fmt.Errorf("%w\nQEMU said:\n%s\nthe console said:\n%s", err, &stderr, read(t, console))
}
