// Package layout describes a jail, once, for the host and for the guest agent.
//
// A Plan holds what differs from one jail to the next, and Plan.Table turns it
// into the list of the jail's files and mounts. Build carries out such a list.
package layout

import (
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// The names that a job sees in a full jail.
const (
	WorkspacePath = "/workspace"
	HomePath      = "/home/job"
	TmpPath       = "/tmp"
	UserName      = "job"
	HostName      = "sandbox"
	// JobID is the job's uid and gid.
	JobID = 1000
)

// The attributes of a jail's mounts.
const (
	Writable = unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV
	ReadOnly = Writable | unix.MOUNT_ATTR_RDONLY
	// Device is read-only too: that stops chmod, and not writes to the device.
	Device = unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NOEXEC | unix.MOUNT_ATTR_RDONLY
)

// An Op is what a Step does at its Path.
type Op uint8

// The operations. Those from Attach to Detach need a mount point, and only they can be PerJail.
const (
	Mkdir        Op = iota // an empty directory
	Write                  // a file that holds Text
	CopyHost               // a file that holds what the host's at Path does, if it has one
	Symlink                // a link to Text
	Mirror                 // what the host has at Path, if anything, with Attr
	Toolchain              // the directory Source, with Attr
	Attach                 // Source, with Attr
	Alias                  // the jail's own directory Text, with the attributes that it has
	MountNew               // a new file system of type FSType, with Flags and the options Text
	Mask                   // the jail's own file Text, if there is a file at Path
	Detach                 // undoes an Attach
	Graft                  // room for new names in the directory at Path: see GraftOnto
	Hold                   // a descriptor of the directory at Path, in Into
	MakeReadOnly           // for the mount at Path, and none beneath it
)

// A Step is one row of the table that describes a jail.
type Step struct {
	Op Op
	// Path is absolute, and inside the jail.
	Path   string
	Text   string
	Source Bind
	Attr   uint64
	FSType string
	Flags  uintptr
	Into   *int
	// PerJail marks a mount that no two jails may share. A jail.Base holds the other steps.
	PerJail bool
	// InImage marks a file that the root of a jail ForJob gets too.
	InImage bool
}

// Table returns the steps that build the jail's file system, in order. The first mounts the root.
// The root of an Unfinished jail takes new names, until the guest agent makes it read-only.
func (p *Plan) Table() []Step {
	if p.Image.FD != 0 {
		return p.onImage()
	}
	steps := slices.Concat([]Step{tmpfs("/")}, slices.DeleteFunc(slices.Clone(Skeleton), inEtc), []Step{{Op: Attach, Path: "/etc", Source: p.Etc, Attr: ReadOnly}})
	for _, dir := range SystemDirs {
		steps = append(steps, Step{Op: Mirror, Path: dir, Attr: ReadOnly})
	}
	steps = slices.Concat(steps, dev, p.jobDirs(), p.toolchains(), p.kernelMounts(), p.sysfs())
	if p.Unfinished {
		return steps
	}
	return append(steps, Step{Op: MakeReadOnly, Path: "/"})
}

func inEtc(s Step) bool { return strings.HasPrefix(s.Path, "/etc/") }

func tmpfs(path string) Step {
	return Step{Op: MountNew, Path: path, FSType: "tmpfs", Flags: unix.MS_NODEV, Text: "mode=755,size=1m"}
}

// Skeleton is what a root on the host's programs has of its own. Package etc writes the part that is in /etc.
var Skeleton = []Step{
	{Op: Mkdir, Path: "/etc"},
	{Op: Mkdir, Path: "/var"},
	{Op: Mkdir, Path: "/home"},
	{Op: Mkdir, Path: "/sys"},
	{Op: Mkdir, Path: "/dev", InImage: true},
	{Op: Mkdir, Path: "/proc", InImage: true},
	{Op: Mkdir, Path: "/run", InImage: true},
	{Op: Mkdir, Path: WorkspacePath, InImage: true},
	{Op: Mkdir, Path: HomePath, InImage: true},
	{Op: Mkdir, Path: TmpPath, InImage: true},
	{Op: Symlink, Path: "/etc/mtab", InImage: true, Text: "/proc/self/mounts"},
	{Op: Symlink, Path: "/var/tmp", InImage: true, Text: TmpPath},
	{Op: Write, Path: "/etc/passwd", InImage: true, Text: "root:x:0:0:root:/root:/usr/sbin/nologin\n" +
		UserName + ":x:1000:1000:" + UserName + ":" + HomePath + ":/bin/sh\n" +
		"nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n"},
	{Op: Write, Path: "/etc/group", InImage: true, Text: "root:x:0:\n" + UserName + ":x:1000:\nnogroup:x:65534:\n"},
	{Op: Write, Path: "/etc/hostname", InImage: true, Text: HostName + "\n"},
	{Op: Write, Path: "/etc/hosts", InImage: true, Text: "127.0.0.1 localhost " + HostName + "\n::1 localhost ip6-localhost ip6-loopback\n"},
	{Op: Write, Path: "/etc/resolv.conf", InImage: true, Text: "nameserver 127.0.0.1\n"}, // the agent's, if the job has a network
	{Op: Write, Path: "/etc/nsswitch.conf", Text: "passwd: files\ngroup: files\nhosts: files dns\n"},
}

// dev fills /dev.
var dev = []Step{
	{Op: Mkdir, Path: "/dev/pts"},
	{Op: Mkdir, Path: "/dev/shm"},
	{Op: Symlink, Path: "/dev/fd", Text: "/proc/self/fd"},
	{Op: Symlink, Path: "/dev/stdin", Text: "/proc/self/fd/0"},
	{Op: Symlink, Path: "/dev/stdout", Text: "/proc/self/fd/1"},
	{Op: Symlink, Path: "/dev/stderr", Text: "/proc/self/fd/2"},
	{Op: Symlink, Path: "/dev/ptmx", Text: "pts/ptmx"},
	{Op: Mirror, Path: "/dev/null", Attr: Device},
	{Op: Mirror, Path: "/dev/zero", Attr: Device},
	{Op: Mirror, Path: "/dev/full", Attr: Device},
	{Op: Mirror, Path: "/dev/random", Attr: Device},
	{Op: Mirror, Path: "/dev/urandom", Attr: Device},
	{Op: Mirror, Path: "/dev/tty", Attr: Device},
}

// jobDirs mounts what the job may write. The scratch directory is attached only
// for as long as it takes to bind what it holds.
func (p *Plan) jobDirs() []Step {
	const interim = "/proc"
	dir := func(path, inScratch string, own Bind) Step {
		if own != (Bind{}) {
			return Step{Op: Attach, Path: path, Source: own, Attr: Writable, PerJail: true}
		}
		return Step{Op: Alias, Path: path, Text: interim + inScratch, PerJail: true}
	}
	dirs := []Step{dir(WorkspacePath, ScratchWorkspace, p.Workspace), dir(HomePath, ScratchHome, p.Home), dir(TmpPath, ScratchTmp, p.Tmp)}
	if p.Image.HasUsers() && p.Image.OwnWorkspace {
		dirs = dirs[:1]
	} else if p.Image.HasUsers() {
		dirs = nil
	}
	if p.Scratch == (Bind{}) {
		return dirs
	}
	if p.HasPrivate() { // The agent needs that directory mounted, and the terminals' file system will hide it.
		const hiddenBy = "/dev/pts"
		dirs = append(dirs, Step{Op: Alias, Path: hiddenBy, Text: interim + ScratchPrivate, PerJail: true}, Step{Op: Hold, Path: hiddenBy, Into: &p.PrivateFD})
	}
	return slices.Concat(
		[]Step{{Op: Attach, Path: interim, Source: p.Scratch, Attr: Writable, PerJail: true}},
		dirs,
		[]Step{{Op: Detach, Path: interim, PerJail: true}},
	)
}

// toolchains are sorted by path, so that one inside another is mounted after it.
func (p *Plan) toolchains() (steps []Step) {
	for _, b := range p.Toolchains {
		steps = append(steps, Step{Op: Toolchain, Path: b.Path, Source: b, Attr: ReadOnly})
	}
	slices.SortFunc(steps, func(a, b Step) int { return strings.Compare(a.Path, b.Path) })
	return steps
}

func (p *Plan) kernelMounts() []Step {
	terminals := "newinstance,ptmxmode=666,mode=620,max=256"
	if p.Image.HasUsers() {
		terminals += ",gid=5" // That is the group tty, which sshd and screen expect.
	}
	return []Step{
		{Op: MountNew, Path: "/proc", PerJail: true, FSType: "proc", Flags: unix.MS_NODEV | unix.MS_NOEXEC},
		{Op: MountNew, Path: "/dev/pts", PerJail: true, FSType: "devpts", Flags: unix.MS_NOEXEC, Text: terminals},
		{Op: MountNew, Path: "/dev/shm", PerJail: true, FSType: "tmpfs", Flags: unix.MS_NODEV, Text: "mode=1777,size=" + strconv.FormatInt(p.ShmBytes, 10)},
		// These describe the host whatever the namespace, and any user can read them.
		{Op: Mask, Path: "/proc/keys", Text: "/dev/null", PerJail: true},
		{Op: Mask, Path: "/proc/cmdline", Text: "/dev/null", PerJail: true},
	}
}
