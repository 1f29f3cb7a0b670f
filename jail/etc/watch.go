package etc

import (
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

const changes = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVE | unix.IN_MODIFY | unix.IN_ATTRIB

// A watch tells that directories have not changed. Nothing waits on it, so it wakes nobody.
type watch struct {
	inotify int
	// partial is set when a directory could not be added or listed.
	partial atomic.Bool
}

func newWatch() (*watch, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, err
	}
	return &watch{inotify: fd}, nil
}

// restart forgets the changes so far. The caller then adds each directory again, before it lists that.
func (w *watch) restart() {
	w.partial.Store(false)
	for events := make([]byte, 64<<10); ; {
		if _, err := sys.Read(w.inotify, events); err != nil {
			return
		}
	}
}

func (w *watch) add(dir string) {
	if _, err := unix.InotifyAddWatch(w.inotify, dir, changes|unix.IN_ONLYDIR); err != nil {
		w.partial.Store(true)
	}
}

func (w *watch) isQuiet() bool {
	events, err := sys.Ready(w.inotify, unix.POLLIN)
	return err == nil && events == 0 && !w.partial.Load()
}
