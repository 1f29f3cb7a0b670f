package jail

import (
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"
)

// inMountNamespace calls do in a private copy of this process's mount namespace,
// on a thread that ends with it.
func inMountNamespace(do func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() { // the main thread cannot end, and /proc/self is its view
			defer runtime.UnlockOSThread()
			done <- inMountNamespace(do)
			return
		}
		err := unix.Unshare(unix.CLONE_NEWNS)
		if err == nil {
			err = makePrivate(nil)
		}
		if err != nil {
			done <- fmt.Errorf("make a mount namespace: %w", err)
			return
		}
		unix.Umask(0o022) // which is the thread's own too, by now
		done <- do()
	}()
	return <-done
}
