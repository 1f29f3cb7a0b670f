package jail

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// midExec is in an agent's state before its exec has ended, until its input closes.
const midExec = `import ctypes, os, sys
libc = ctypes.CDLL(None)
PR_SET_DUMPABLE, CLONE_NEWUSER = 4, 0x10000000
if libc.prctl(PR_SET_DUMPABLE, 0) or libc.unshare(CLONE_NEWUSER): sys.exit()
print(flush=True)
sys.stdin.read()
os.execvp("sleep", ["sleep", "60"])`

func TestUserNamespaceOfWaitsForTheExec(t *testing.T) {
	child := exec.CommandContext(t.Context(), "python3", "-c", midExec)
	input, errIn := child.StdinPipe()
	output, errOut := child.StdoutPipe()
	if err := errors.Join(errIn, errOut, child.Start()); err != nil {
		t.Skipf("needs python3: %v", err)
	}
	t.Cleanup(func() { _ = child.Wait() }) // it is killed by then
	if _, err := output.Read(make([]byte, 1)); err != nil {
		t.Skip("needs user namespaces")
	}

	runtime.LockOSThread() // for good, so the thread ends with the test
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	errGet := unix.Capget(&header, &sets[0])
	sets[0].Effective &^= 1 << unix.CAP_SYS_PTRACE
	if err := errors.Join(errGet, unix.Capset(&header, &sets[0])); err != nil {
		t.Fatal(err)
	}
	if _, err := os.Stat(fmt.Sprintf("/proc/%d/ns/user", child.Process.Pid)); !errors.Is(err, unix.EACCES) {
		t.Fatalf("before the exec, got %v, want EACCES", err)
	}

	time.AfterFunc(20*time.Millisecond, func() { input.Close() })
	namespace, err := userNamespaceOf(child.Process.Pid)
	if err != nil {
		t.Fatal(err)
	}
	namespace.Close()
}
