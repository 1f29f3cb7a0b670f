package cgroup

import (
	"errors"
	"fmt"
	"time"
)

// freezeTimeout is how long a process may stay in a system call that cannot be interrupted, such as a long sync.
const freezeTimeout = time.Minute

// CanFreeze reports whether Freeze would work after CreateFreezable.
func (g *Group) CanFreeze() bool { return g.freezer.dir != "" }

// Freeze returns once no process of the group runs. After an error they all run. The library's own wait has no end.
func (g *Group) Freeze() error {
	if !g.CanFreeze() {
		return errors.New("this host has no cgroup that freezes")
	}
	deadline := time.Now().Add(freezeTimeout)
	for pause := 100 * time.Microsecond; ; pause = min(2*pause, 20*time.Millisecond) {
		frozen, err := g.freezer.driver().freeze()
		if err == nil && !frozen && time.Now().After(deadline) {
			err = fmt.Errorf("a process has not stopped within %v", freezeTimeout)
		}
		if err != nil {
			return errors.Join(err, g.Thaw())
		}
		if frozen {
			return nil
		}
		time.Sleep(pause)
	}
}

// Thaw undoes Freeze.
func (g *Group) Thaw() error {
	if !g.CanFreeze() {
		return nil
	}
	return g.freezer.driver().thaw()
}
