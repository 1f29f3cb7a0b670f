// Package vmproto defines what the helper says to a microVM's init, and to the program that
// drives its VMM. Init is to the guest what the helper is to the host: it builds a jail,
// and accounts for the job. The daemon then talks to the guest agent in that jail as to any other.
//
//	helper                                init
//	a Plan, in the initramfs          ->                 mounts, and builds the jail
//	connects to ControlPort
//	Request{Measure}                  ->
//	                                  <-  Usage          a snapshot may be taken now
//	connects again, after a restore
//	Request{Wake}                     ->                 sets the clock, and reseeds
//	                                  <-  an empty Usage
//	connects to AgentPort                                hands that to the guest agent
//	Request{Measure} ...              ->
//	                                  <-  Usage ...
//	hangs up                                             stops the machine
//
// A live guest is saved and resumed so:
//
//	Request{Freeze}                   ->                 freezes the jail's processes, and syncs
//	Request{Rest}, and hangs up       ->                 a snapshot may be taken now
//	connects again, to this guest or a restored one
//	Request{Wake}                     ->                 sets the clock, reseeds, and only then thaws
//
// Root reads what a hostile guest answers, so that is a fixed number of integers.
package vmproto

import (
	"encoding/binary"
	"io"
	"strconv"

	"github.com/agent-runner/agent-runner/internal/proto/imageproto"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// Version changes whenever a Request or a Usage does. A saved guest goes on with the init that it had.
const Version = 1

// InitName is the program that is a microVM's init.
const InitName = "agent-runner-init"

// The files of the initramfs.
const (
	InitPath    = "/" + InitName
	AgentPath   = "/agent-runner-guest"
	PlanPath    = "/plan.json"
	ModulesPath = "/modules"
)

// ScratchDevice is the guest's first drive. Those of the image follow it.
const ScratchDevice = "/dev/vda"

// MaxImageDrives is how many drives an image may take. Firecracker has few interrupts to give out.
const MaxImageDrives = 12

// ImageDevice returns one of the image's drives as the guest has it, from 0 on.
func ImageDevice(drive int) string { return "/dev/vd" + string(rune('b'+drive)) }

// ImageFile returns the file of such a drive.
func ImageFile(drive int) File { return File("image" + strconv.Itoa(drive)) }

// A Layer says where the guest finds one of the image's layers.
type Layer struct {
	Drive int
	// Bytes, unless zero, says that the layer is only that much of the drive, from Offset on.
	Offset, Bytes int64
	// Dir is as in a jail.ImageLayer.
	Dir string
}

// The vsock ports on which init listens.
const (
	ControlPort = 1024
	AgentPort   = 1025
)

// ConsolePrefix begins the line in which init says why it gave up.
const ConsolePrefix = InitName + ": "

// A Plan is all that a guest knows before its snapshot is taken. It has nothing of any job.
type Plan struct {
	Modules    []string // names in ModulesPath, in the order of loading
	Layers     []Layer  // the topmost first
	Image      imageproto.ImageUse
	MemoryMB   int64
	ShmBytes   int64
	CPUCount   int64
	Unfinished bool // as in jail.Config
	// KeepsFiles says that the scratch drive outlasts the guest. It is then another than that of
	// the snapshot, so init mounts it and builds the jail only at Wake.
	KeepsFiles bool
}

// An Op is what a Request asks for.
type Op int64

const (
	// Measure asks for the job's Usage.
	Measure Op = iota + 1
	// Wake prepares a booted or restored guest for its job.
	Wake
	// Halt kills the jail and writes its files to the drive. It is answered with an empty Usage.
	Halt
	// Freeze stops the jail's processes where they are, and writes their files to the drive.
	Freeze
	// Rest has init wait for another connection after this one.
	Rest
)

// A Request is answered with a Usage.
type Request struct {
	Op Op
	// Only Wake uses the other fields.
	UnixNano     int64
	MaxProcesses int64
	Seed         [64]byte
}

// Usage is the guest kernel's account of the job.
type Usage struct {
	sys.CgroupUsage
	DiskUsed, DiskFree, InodesFree int64
	// WritesLost is set once the scratch drive has refused a write.
	WritesLost bool
	// Running is set in the answer to a Freeze that has failed.
	Running bool
}

// Send writes a message.
func Send[T Request | Usage](w io.Writer, message T) error {
	return binary.Write(w, binary.LittleEndian, message)
}

// Receive reads a message, which has a fixed size.
func Receive[T Request | Usage](r io.Reader) (message T, err error) {
	err = binary.Read(r, binary.LittleEndian, &message)
	return message, err
}

// VMCtlName is the program that calls Firecracker's API for the helper. Its
// arguments are VMCommands, or Boot and a Machine in JSON.
const VMCtlName = "agent-runner-vmctl"

// A VMCommand is what the helper asks of that program.
type VMCommand string

const (
	// Boot starts a guest from Kernel, Initramfs, Scratch and the image.
	Boot VMCommand = "boot"
	// Snapshot pauses a guest, and writes its state to NextState, and what has changed of its memory to NextMemory.
	Snapshot VMCommand = "snapshot"
	// Restore resumes a guest from State, Memory, Scratch and the image.
	Restore VMCommand = "restore"
	// Load is like Restore, but leaves the guest paused, and ready for a later Snapshot.
	Load VMCommand = "load"
	// Resume lets a paused guest go on.
	Resume VMCommand = "resume"
)

// A Machine is the hardware of a guest.
type Machine struct {
	MemoryMB, CPUs int64
	CommandLine    string
	ImageDrives    int
	// TrackDirtyPages must be set for a later Snapshot.
	TrackDirtyPages bool
	// SyncScratch makes a flush of the scratch drive reach the host's disk.
	SyncScratch bool
}

// A File is a name in the root directory of the VMM's chroot. A snapshot refers to its drives by these.
type File string

// The files that the helper provides, and the sockets that Firecracker creates.
const (
	Kernel    File = "vmlinux"
	Initramfs File = "initramfs"
	Scratch   File = "scratch"
	State     File = "state"
	Memory    File = "memory"

	NextState  File = "next-state"
	NextMemory File = "next-memory"

	APISocket   File = "api.sock"
	VsockSocket File = "vsock.sock"
)

// Path returns the file's path as the VMM sees it.
func (f File) Path() string { return "/" + string(f) }
