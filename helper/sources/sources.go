// Package sources opens the files and directories that a caller wants mounted, with that caller's rights,
// and holds them until a jail is built.
package sources

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/jail"
)

// A Table has the sets of sources that are open. The zero value is empty.
type Table struct{ sets sync.Map }

type set struct {
	// mu is held for reading during a launch, so that no descriptor is closed under one.
	mu     sync.RWMutex
	closed bool
	jail.Sources
}

// A Judge refuses a source by the path at which it really lies.
type Judge func(actual string, writable bool) error

// An attempt is what has come of one wanted source. Its File may be open even if it has been refused.
type attempt struct {
	jail.Source
	refusal error
}

var errTooMany = fmt.Errorf("there are more than %d mounts", helperproto.MaxSources)

// Open opens what it can of the wanted sources, with this process's rights. The set lasts until it is released.
func (t *Table) Open(wanted []helperproto.Source) (*helperproto.Mounts, error) {
	if len(wanted) > helperproto.MaxSources {
		return nil, errTooMany
	}
	return t.hold(jail.Caller{UID: os.Geteuid(), GID: os.Getegid()}, openAll(wanted, func(string, bool) error { return nil })), nil
}

// OpenAs is like Open, with the rights of another user. It also refuses what a job could not have with those rights.
func (t *Table) OpenAs(user *syscall.Credential, wanted []helperproto.Source, judge Judge, probe *jail.Probe) (*helperproto.Mounts, error) {
	if len(wanted) > helperproto.MaxSources {
		return nil, errTooMany
	}
	caller := jail.Caller{UID: int(user.Uid), GID: int(user.Gid)}
	for _, gid := range user.Groups {
		caller.Groups = append(caller.Groups, int(gid))
	}
	var attempts []attempt
	if err := withRightsOf(&caller, func() { attempts = openAll(wanted, judge) }); err != nil {
		return nil, err
	}
	for i, a := range attempts {
		if a.refusal != nil {
			continue
		}
		if err := probe.Check(&caller, a.Source); err != nil {
			attempts[i].refusal = fmt.Errorf("%s: %w", helperproto.WithoutRights, err)
		}
	}
	return t.hold(caller, attempts), nil
}

// hold makes a set of the sources that have not been refused, and closes the others.
func (t *Table) hold(caller jail.Caller, attempts []attempt) *helperproto.Mounts {
	s := &set{Sources: jail.Sources{Caller: caller}}
	opened := helperproto.Opened{ID: helperproto.MountsID(rand.Text()), Refusals: make([]string, len(attempts))}
	for i, a := range attempts {
		if a.refusal == nil {
			s.List = append(s.List, a.Source)
			continue
		}
		opened.Refusals[i] = fmt.Sprintf("%.*s", helperproto.MaxRefusal, a.refusal)
		a.File.Close()
	}
	t.sets.Store(opened.ID, s)
	return &helperproto.Mounts{Opened: opened, Lost: func() bool { return false }, Release: func() {
		t.sets.Delete(opened.ID)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.closed = true
		for _, source := range s.List {
			source.File.Close()
		}
	}}
}

// Use returns a set, which stays open until done.
func (t *Table) Use(id helperproto.MountsID) (_ jail.Sources, done func(), _ error) {
	stored, _ := t.sets.Load(id)
	if s, found := stored.(*set); found {
		s.mu.RLock()
		if !s.closed {
			return s.Sources, s.mu.RUnlock, nil
		}
		s.mu.RUnlock()
	}
	return jail.Sources{}, nil, errors.New("the mounts are no longer open")
}

// withRightsOf calls do on a thread whose access to files is the caller's. Its other ids stay root's, so the caller cannot signal it.
func withRightsOf(caller *jail.Caller, do func()) error {
	return sys.OnOwnThread(func() error {
		// These three change one thread only. The last two report no failure, and so are asked afterwards.
		errGroups := unix.Setgroups(caller.Groups)
		_, _ = unix.Setfsgid(caller.GID), unix.Setfsuid(caller.UID)
		gid, _ := unix.SetfsgidRetGid(-1)
		uid, _ := unix.SetfsuidRetUid(-1)
		if errGroups != nil || gid != caller.GID || uid != caller.UID {
			return errors.Join(fmt.Errorf("cannot take the rights of uid %d", caller.UID), errGroups)
		}
		do()
		return nil
	})
}

func openAll(wanted []helperproto.Source, judge Judge) []attempt {
	attempts := make([]attempt, len(wanted))
	for i, w := range wanted {
		attempts[i].Source, attempts[i].refusal = open(w, judge)
	}
	return attempts
}

func open(wanted helperproto.Source, judge Judge) (jail.Source, error) {
	if !filepath.IsAbs(wanted.Path) {
		return jail.Source{}, errors.New("it is not an absolute path")
	}
	// No magic links: they could lead into another mount namespace.
	fd, err := sys.Openat2(unix.AT_FDCWD, wanted.Path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_MAGICLINKS})
	if err != nil {
		return jail.Source{}, err
	}
	source := jail.Source{File: os.NewFile(uintptr(fd), wanted.Path), Writable: wanted.Writable}
	if source.Path, err = os.Readlink(sys.PathOf(fd)); err == nil {
		err = judge(source.Path, wanted.Writable)
	}
	if err == nil {
		err = check(fd, source.Path)
	}
	if err == nil && wanted.Writable && isReadOnlyOnHost(fd, source.Path) {
		err = unix.EROFS
	}
	return source, err
}

func check(fd int, actual string) error {
	var st unix.Stat_t
	var volume unix.Statfs_t
	if err := errors.Join(sys.Fstat(fd, &st), sys.Fstatfs(fd, &volume)); err != nil {
		return err
	}
	switch kind := fstree.KindOf(&st); {
	case volume.Type == unix.PROC_SUPER_MAGIC, volume.Type == unix.SYSFS_MAGIC, volume.Type == unix.CGROUP_SUPER_MAGIC, volume.Type == unix.CGROUP2_SUPER_MAGIC:
		return errors.New("it is part of the kernel's /proc or /sys")
	case kind == fstree.File:
		return sys.Faccessat(fd, "", unix.R_OK, unix.AT_EACCESS|unix.AT_EMPTY_PATH)
	case kind != fstree.Dir:
		return errors.New("it is neither a directory nor a regular file")
	}
	if err := fstree.CheckNotHome(actual, nil); err != nil {
		return err
	}
	return sys.Faccessat(fd, "", unix.R_OK|unix.X_OK, unix.AT_EACCESS|unix.AT_EMPTY_PATH)
}
