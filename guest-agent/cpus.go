package guestagent

import (
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/spawn"
	"github.com/agent-runner/agent-runner/jail/layout"
)

// pin has a process run on as many CPUs as its limit allows, since runtimes size themselves by that count.
func (t *table) pin(s *spawn.Script, wanted *guestproto.CPUs) {
	all := layout.CPUs()
	if wanted.Count == 0 || wanted.Count >= len(all) {
		return
	}
	var set unix.CPUSet
	var chosen []int
	choose := func(cpu int) {
		if len(chosen) < wanted.Count && !set.IsSet(cpu) {
			set.Set(cpu)
			chosen = append(chosen, cpu)
		}
	}
	for _, rank := range wanted.Ranks {
		choose(all[uint(rank)%uint(len(all))])
	}
	for _, cpu := range all { // The daemon may have fewer CPUs than the sandbox.
		choose(cpu)
	}
	s.Call("choose the CPUs", unix.SYS_SCHED_SETAFFINITY, 0, unsafe.Sizeof(set), spawn.Ref(s, &set))
	if fd := t.jail.Plan.OnlineFD; fd != 0 {
		slices.Sort(chosen)
		list := []byte(layout.CPUList(chosen))
		if _, err := sys.Pwrite(fd, list, 0); err == nil { // On a full disk, the list stays as it was.
			_ = sys.Ftruncate(fd, int64(len(list)))
		}
	}
}
