package blocks

import (
	"bytes"
	"sync"

	"golang.org/x/sys/unix"
)

// amendmentMark, between the name of a file and a random text, names an amendment. No writer thus gets what an earlier one has abandoned.
const amendmentMark = "@amended"

// An amendment is a file whose writes wait in memory until a commit, so its writer never meets a full host. Closing it drops them.
type amendment struct {
	file    *file
	release func()

	mu sync.Mutex
	// steps are the writes and syncs, in order.
	steps []step
}

// A step is a write, or a sync if it has no data.
type step struct {
	offset int64
	data   []byte
}

func (a *amendment) read(data []byte, offset int64) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := a.file.read(data, offset); err != nil {
		return err
	}
	for _, s := range a.steps {
		if start := max(offset, s.offset); start < min(offset+int64(len(data)), s.offset+int64(len(s.data))) {
			copy(data[start-offset:], s.data[start-s.offset:])
		}
	}
	return nil
}

func (a *amendment) write(data []byte, offset int64) error {
	if offset < 0 || int64(len(data)) > a.file.size-offset {
		return unix.EFBIG
	}
	return a.add(step{offset, bytes.Clone(data)})
}

func (a *amendment) sync() error { return a.add(step{}) }

func (a *amendment) add(s step) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.steps = append(a.steps, s)
	return nil
}

// allocate has a program write its zeros itself.
func (a *amendment) allocate(uint32, int64, int64) error { return unix.EOPNOTSUPP }

func (a *amendment) stat() (size, taken int64, _ error) { return a.file.stat() }

func (a *amendment) close() { a.release() }

// commit makes the writes, or none of them if the host lacks the room. Only a host that never overwrites in place, such as Btrfs, can still run out halfway.
func (a *amendment) commit() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := a.takeRoom(); err != nil {
		return err
	}
	for _, s := range a.steps {
		var err error
		if s.data == nil {
			err = a.file.sync()
		} else {
			err = a.file.write(s.data, s.offset)
		}
		if err != nil {
			return err
		}
	}
	a.steps = nil
	return a.file.sync()
}

// takeRoom writes to each range what it has already. The head then has the range, and the table says so.
func (a *amendment) takeRoom() error {
	for _, s := range a.steps {
		old := make([]byte, len(s.data))
		if err := a.file.read(old, s.offset); err != nil {
			return err
		}
		if err := a.file.write(old, s.offset); err != nil {
			return err
		}
	}
	return a.file.sync()
}
