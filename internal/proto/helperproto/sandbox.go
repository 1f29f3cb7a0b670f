// Package helperproto defines what the daemon may ask of the root helper, and what it gets back.
package helperproto

import (
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/proto/imageproto"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// A Kind is a sort of sandbox.
type Kind string

// The kinds.
const (
	HostJail  Kind = ""
	ImageJail Kind = "image_jail"
	MicroVM   Kind = "microvm"
)

// DefaultProfile serves a request that names no profile. It exists whether or not it is configured.
const DefaultProfile = "default"

// A LayerID names a layer for as long as it lasts.
type LayerID string

// A VolumeID names a volume or a drive. The daemon draws it, so that it can be recorded before that exists.
type VolumeID string

// A KeepID names a live sandbox from one daemon to the next. The daemon draws it.
type KeepID string

// A Spec is all that the daemon may say about a sandbox.
type Spec struct {
	Kind Kind `json:",omitzero"`
	// Profile names a profile, for the kinds that have an image. If empty, it is DefaultProfile.
	Profile string `json:",omitzero"`
	// Top is the topmost layer of the image, or empty for an image without any.
	Top assets.Digest `json:",omitzero"`
	imageproto.ImageUse
	Limits Limits `json:",omitzero"`
	// Unfinished has the guest agent wait for a guestproto.View, with the power to carry that out.
	Unfinished bool `json:",omitzero"`
	// Mounts, unless empty, names the sources that such a View can mount. The home in Cache or CacheDir, if there is one, follows them.
	Mounts   MountsID `json:",omitzero"`
	Cache    VolumeID `json:",omitzero"`
	CacheDir string   `json:"-"`
	// Layer, unless empty, is what a jail's workspace holds from the start.
	Layer LayerID `json:",omitzero"`
	// Volume or Dir, unless empty, holds a jail's workspace and home, as jail.Persistent
	// has them. Only a builder in the daemon's own process takes Dir or CacheDir: the helper takes no path in a Spec.
	Volume VolumeID `json:",omitzero"`
	Dir    string   `json:"-"`
	// Private says that the Volume or Dir is this jail's alone, and has its /tmp too. The jail then gets no disk.
	Private bool `json:",omitzero"`
	// Drive, unless empty, holds what a sandbox on an image writes, from one start to the next. With NewDrive it is made first, of Limits.DiskMB.
	Drive    VolumeID `json:",omitzero"`
	NewDrive bool     `json:",omitzero"`
	// Live is set for a sandbox that runs many commands.
	Live bool `json:",omitzero"`
	// Keep, unless empty, has a live sandbox outlast its lease, for a daemon to claim. It takes the place of any unclaimed one with that id.
	Keep KeepID `json:",omitzero"`
	// MaySave lets the helper write such a microVM's memory to the disk, where it would otherwise just destroy the microVM.
	MaySave bool `json:",omitzero"`
	// Resume has a microVM go on from where it was saved with its Drive. Without it, any saved memory is dropped.
	Resume bool `json:",omitzero"`
	// TotalMemoryMB, unless zero, bounds the memory of this sandbox and all others together.
	TotalMemoryMB int64 `json:",omitzero"`
}

// Persistent reports whether the sandbox mounts a persistent workspace.
func (s *Spec) Persistent() bool { return s.Volume != "" || s.Dir != "" }

// HasSources reports whether the sandbox gets anything for a View to mount.
func (s *Spec) HasSources() bool { return s.Mounts != "" || s.Cache != "" || s.CacheDir != "" }

// ShmBytes returns the size of /dev/shm. In a live sandbox, a full one leaves the memory for the command that empties it.
func (s *Spec) ShmBytes() int64 {
	if s.Live {
		return s.Limits.MemoryMB << 19
	}
	return s.Limits.MemoryMB << 20
}

// A Problem is an error that crosses the socket with a hint, or with what the daemon should do next.
type Problem struct {
	Message string
	Hint    string `json:",omitzero"`
	// Console is the last output of a microVM's console.
	Console string `json:",omitzero"`
	// CopyInstead is set if a Layer, Volume or Dir cannot be had on this host.
	CopyInstead bool `json:",omitzero"`
	// Reopen is set if a Volume is not open in this helper, which may have replaced another.
	Reopen bool `json:",omitzero"`
	// NoLayer is set if a layer of the image is not there.
	NoLayer bool `json:",omitzero"`
	// NotResumed is set if a microVM cannot be resumed, now or later. Its drive has its files.
	NotResumed bool `json:",omitzero"`
	// HostDisk is set if the cause is the disk that holds the helper's state.
	HostDisk DiskState `json:",omitzero"`
}

// NothingSaved is the Message of such a Problem if the drive has no memory at all.
const NothingSaved = "its memory was not saved"

// A DiskState says what is wrong with the host's disk.
type DiskState string

const (
	// DiskFull means that the disk lacks room, and that nothing has been lost so far.
	DiskFull DiskState = "full"
	// DiskFailed means that writes to the disk have been lost.
	DiskFailed DiskState = "failed"
)

// HostDiskHint is the remedy for every Problem that has HostDisk set.
const HostDiskHint = "the operator can free room on the file system of the helper's state_dir, and check that disk and the helper's log"

// LostAndFound is where a repair leaves the files that have lost their names, in a volume's root.
const LostAndFound = "lost+found"

func (p *Problem) Error() string { return p.Message }

// Limits are the numbers that a sandbox is built to.
type Limits struct {
	MemoryMB     int64 `toml:"memory_mb"`
	CPUCount     int64 `toml:"cpu_count"`
	MaxProcesses int64 `toml:"max_processes"`
	DiskMB       int64 `toml:"disk_mb"`
}

// Check refuses limits that are not between 1 and the ceiling.
func (l Limits) Check(ceiling Limits) error {
	for _, n := range []struct {
		name           string
		value, ceiling int64
	}{
		{"memory_mb", l.MemoryMB, ceiling.MemoryMB},
		{"cpu_count", l.CPUCount, ceiling.CPUCount},
		{"max_processes", l.MaxProcesses, ceiling.MaxProcesses},
		{"disk_mb", l.DiskMB, ceiling.DiskMB},
	} {
		if n.value < 1 || n.value > n.ceiling {
			return fmt.Errorf("limits.%s is %d, outside the helper's 1 to %d", n.name, n.value, n.ceiling)
		}
	}
	return nil
}

// Features say what a sandbox has.
type Features struct {
	Reduced bool
	// MicroVM is set if the cgroups and the disk are a guest kernel's.
	MicroVM bool
	// Unfiltered is set if the microVM's Firecracker runs without a seccomp filter of its own.
	Unfiltered bool
	// Memory, CPU, Pids and CPUAcct give the cgroup version of each controller, or zero where it is missing.
	Memory, CPU, Pids, CPUAcct int
	// CgroupProblem says why a controller is missing.
	CgroupProblem string
	// Disk is set if a job has a file system of its own, of Limits.DiskMB.
	Disk bool
	// DiskProblem says why Disk is not set, where disks were asked for.
	DiskProblem string
	// SharingProblem says why volumes and drives cannot share their blocks, where there are disks.
	SharingProblem string
	// Freezer is set if the host can freeze a live sandbox.
	Freezer bool
	// Warm is set if the sandbox was built ahead of its job.
	Warm bool
}

// Usage is the kernel's account of a job.
type Usage struct {
	sys.CgroupUsage
	// DiskFull is set if the disk is full now. It says nothing of earlier moments.
	DiskFull bool
}

// A Load is what all sandboxes and volumes together take of the host now.
type Load struct {
	// MemoryBytes is zero where there are no cgroups. It leaves out the caches that the kernel can drop.
	MemoryBytes int64
	DiskBytes   int64
	// HostDiskBytes is the size of the file system that has the DiskBytes.
	HostDiskBytes int64
}

// A Socket is a connection whose descriptor can be passed on, or spliced into.
type Socket interface {
	io.ReadWriteCloser
	syscall.Conn
}

// An Instance is a jail or a microVM as the host holds it, with a guest agent running inside.
type Instance struct {
	// Guest is connected to the guest agent, and speaks package guestproto. It is nil in an instance that has been claimed.
	Guest    Socket
	Features Features
	// Usage returns the kernel's account of the instance so far.
	Usage func() (Usage, error)
	// OnLost, unless nil, has lost called if the helper that holds the instance goes before Destroy. Call it at most once.
	OnLost func(lost func(Farewell)) error
	// Freeze and Thaw need Features.Freezer. Freeze returns once no process runs, and a microVM has written its files to its drive.
	Freeze, Thaw func() error
	// Save writes the memory of a frozen microVM to the disk, and so breaks the connection to its agent. With an id it then makes
	// a drive that resumes from this instant, and the microVM goes on, still frozen. With none its own drive does, and it ends.
	Save func(into VolumeID) error
	// Connect returns a new socket to the agent of a microVM, or of a jail that has a KeepID.
	Connect func() (Socket, error)
	// Deposit and Leave are nil without a helper. Leave takes the place of Destroy, and leaves the instance to the next daemon.
	Deposit func(*os.File) error
	Leave   func()
	// Commit ends a jail that is there ToWriteLayer, and keeps what it has written as a layer with that id, in a hold.
	Commit func(id assets.Digest, in assets.HoldID) ([]ImageLayer, error)
	// Teardown removes the instance. Callers use Destroy.
	Teardown func() error
}

// A Farewell says what a helper that stops in good order does with a sandbox. It is empty if the helper has died.
type Farewell string

// The farewells.
const (
	WillStop Farewell = "stop"
	WillSave Farewell = "save"
)

// Destroy kills all that runs in the instance and removes what it had. Call it once.
func (i *Instance) Destroy() error {
	if i.Guest != nil {
		i.Guest.Close()
	}
	return i.Teardown()
}

// A Claim is what has become of a sandbox that an earlier daemon had.
type Claim struct {
	// Instance is nil if the sandbox does not run. Saved then says whether its drive can be resumed.
	Instance *Instance
	Saved    bool
	// Deposit is nil if there is none. The caller must close it.
	Deposit *os.File
}

// A VolumeState is what the helper knows of a volume when it opens it.
type VolumeState struct {
	// HostRoom is how many more bytes the host's disk has room for. It may be negative.
	HostRoom int64
	// LastErrors is when I/O errors were last found on the volume, which has been repaired since. It is zero if none ever were.
	LastErrors time.Time `json:",omitzero"`
}
