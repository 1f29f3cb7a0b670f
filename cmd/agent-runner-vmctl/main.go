// Command agent-runner-vmctl calls the API of one Firecracker, so that root
// neither links the SDK nor parses a VMM's answers. It is not run by hand.
//
// The helper starts it in the VMM's chroot and under the VMM's uid, and kills it
// when it takes too long. On failure it prints one line, and exits with status 1.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"
	openapi "github.com/go-openapi/runtime/client"
	"github.com/go-openapi/strfmt"

	"github.com/agent-runner/agent-runner/internal/proto/vmproto"
	"github.com/agent-runner/agent-runner/internal/sys"
)

func main() {
	go exitWithParent()
	if err := run(vmproto.APISocket.Path(), os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, strings.ReplaceAll(err.Error(), "\n", " "))
		os.Exit(1)
	}
}

// exitWithParent ends this process once its stderr, a pipe to the helper, has no reader.
// A parent-death signal would miss a helper that died just before it was set.
func exitWithParent() {
	if sys.AwaitHangUp(syscall.Stderr) == nil {
		os.Exit(1)
	}
}

func run(socket string, args []string) error {
	calls, err := parse(newClient(socket), args)
	if err != nil {
		return err
	}
	for _, send := range calls {
		if err := send(); err != nil {
			return err
		}
	}
	return nil
}

func parse(api *operations.Client, args []string) (calls []call, _ error) {
	if len(args) == 2 && args[0] == string(vmproto.Boot) {
		var machine vmproto.Machine
		err := json.Unmarshal([]byte(args[1]), &machine)
		return boot(api, machine), err
	}
	for _, command := range args {
		switch vmproto.VMCommand(command) {
		case vmproto.Snapshot:
			calls = append(calls, setState(api, "pause the guest", models.VMStatePaused), snapshot(api))
		case vmproto.Restore:
			calls = append(calls, load(api, models.SnapshotLoadParams{ResumeVM: true}))
		case vmproto.Load:
			calls = append(calls, load(api, models.SnapshotLoadParams{EnableDiffSnapshots: true}))
		case vmproto.Resume:
			calls = append(calls, setState(api, "resume the guest", models.VMStateResumed))
		default:
			return nil, errUsage
		}
	}
	if len(calls) == 0 {
		return nil, errUsage
	}
	return calls, nil
}

var errUsage = errors.New(vmproto.VMCtlName + ": this program is started by agent-runner, beside a VMM")

const (
	// guestCID is the lowest that a guest may have. No two VMMs share a vsock.
	guestCID = 3
	// maxAnswers bounds the bytes that a VMM can make this process read, and so its memory.
	maxAnswers = 64 << 10
)

// noTimeout is the context of every call. The SDK would otherwise give up after 30 seconds.
var noTimeout = context.Background()

// A call sends one request to the API.
type call func() error

// newCall binds a method of the SDK to its parameters. what describes the request in an error.
func newCall[Params, Answer any](what string, method func(Params) (Answer, error), params Params) call {
	return func() error {
		if _, err := method(params); err != nil {
			return fmt.Errorf("%s: %w", what, err)
		}
		return nil
	}
}

func boot(api *operations.Client, m vmproto.Machine) []call {
	calls := []call{
		newCall("size the machine", api.PutMachineConfiguration, operations.NewPutMachineConfigurationParamsWithContext(noTimeout).WithBody(
			&models.MachineConfiguration{MemSizeMib: &m.MemoryMB, VcpuCount: &m.CPUs, Smt: new(false), TrackDirtyPages: m.TrackDirtyPages})),
		newCall("give it the kernel", api.PutGuestBootSource, operations.NewPutGuestBootSourceParamsWithContext(noTimeout).WithBody(
			&models.BootSource{KernelImagePath: new(vmproto.Kernel.Path()), InitrdPath: vmproto.Initramfs.Path(), BootArgs: m.CommandLine})),
		addDrive(api, vmproto.Scratch, false, m.SyncScratch),
	}
	for drive := range m.ImageDrives { // The guest names its drives in this order.
		calls = append(calls, addDrive(api, vmproto.ImageFile(drive), true, false))
	}
	return append(calls,
		newCall("add the vsock", api.PutGuestVsock, operations.NewPutGuestVsockParamsWithContext(noTimeout).WithBody(
			&models.Vsock{GuestCid: new(int64(guestCID)), UdsPath: new(vmproto.VsockSocket.Path())})),
		newCall("start the guest", api.CreateSyncAction, operations.NewCreateSyncActionParamsWithContext(noTimeout).WithInfo(
			&models.InstanceActionInfo{ActionType: new(models.InstanceActionInfoActionTypeInstanceStart)})),
	)
}

func addDrive(api *operations.Client, file vmproto.File, readOnly, sync bool) call {
	id, cache := string(file), models.DriveCacheTypeUnsafe
	if sync {
		cache = models.DriveCacheTypeWriteback
	}
	return newCall("add the "+id+" drive", api.PutGuestDriveByID, operations.NewPutGuestDriveByIDParamsWithContext(noTimeout).WithDriveID(id).WithBody(
		&models.Drive{DriveID: &id, PathOnHost: new(file.Path()), IsReadOnly: &readOnly, IsRootDevice: new(false), CacheType: &cache}))
}

func setState(api *operations.Client, what, state string) call {
	return newCall(what, api.PatchVM, operations.NewPatchVMParamsWithContext(noTimeout).WithBody(&models.VM{State: &state}))
}

// snapshot takes a diff. The first of a booted guest is a whole snapshot, in a sparse file that has only the pages in use.
func snapshot(api *operations.Client) call {
	return newCall("take the snapshot", api.CreateSnapshot, operations.NewCreateSnapshotParamsWithContext(noTimeout).WithBody(&models.SnapshotCreateParams{
		SnapshotType: models.SnapshotCreateParamsSnapshotTypeDiff, SnapshotPath: new(vmproto.NextState.Path()), MemFilePath: new(vmproto.NextMemory.Path()),
	}))
}

func load(api *operations.Client, how models.SnapshotLoadParams) call {
	how.SnapshotPath, how.MemFilePath = new(vmproto.State.Path()), new(vmproto.Memory.Path())
	return newCall("load the snapshot", api.LoadSnapshot, operations.NewLoadSnapshotParamsWithContext(noTimeout).WithBody(&how))
}

// newClient returns the SDK's generated client. The SDK's Machine would start the
// jailer its own way, and give up on a request after half a second.
func newClient(socket string) *operations.Client {
	transport := openapi.New("localhost", "/", []string{"http"})
	transport.Transport = &http.Transport{DisableCompression: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
		// This process starts alongside the VMM, which has no way to tell that it listens.
		for pause := time.Millisecond; ; pause = min(pause+pause/4, 20*time.Millisecond) {
			if conn, err := net.Dial("unix", socket); err == nil {
				return limitedConn{conn, io.LimitReader(conn, maxAnswers)}, nil
			}
			time.Sleep(pause)
		}
	}}
	return operations.New(transport, strfmt.Default)
}

// A limitedConn is a connection that is read through a limit.
type limitedConn struct {
	net.Conn
	limited io.Reader
}

func (c limitedConn) Read(p []byte) (int, error) { return c.limited.Read(p) }
