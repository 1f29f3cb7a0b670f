package blocks

import (
	"encoding/binary"
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// This file has what the server needs of the kernel's FUSE protocol, version 7.31, as linux/fuse.h defines it.

type opcode uint32

const (
	opLookup      opcode = 1
	opForget      opcode = 2
	opGetattr     opcode = 3
	opSetattr     opcode = 4
	opOpen        opcode = 14
	opRead        opcode = 15
	opWrite       opcode = 16
	opStatfs      opcode = 17
	opRelease     opcode = 18
	opFsync       opcode = 20
	opInit        opcode = 26
	opInterrupt   opcode = 36
	opIoctl       opcode = 39
	opBatchForget opcode = 42
	opFallocate   opcode = 43
)

const (
	rootID = 1
	// maxTransfer bounds a read or a write.
	maxTransfer = 1 << 20

	inHeaderSize, outHeaderSize = 40, 16
	// writeHeaderSize is what precedes the data of a write.
	writeHeaderSize = 40

	// The flags of an open file: past the page cache, with the cache of an earlier open, and with writes that overlap in time.
	openDirect, openKeepCache, openParallel = 1 << 0, 1 << 1, 1 << 6
)

var native = binary.NativeEndian

// A request is one message of the kernel's. Its body is valid until it has been answered.
type request struct {
	op   opcode
	node uint64
	uid  uint32
	body []byte
}

func (r *request) number(at int) int64 { return int64(native.Uint64(r.body[at:])) }
func (r *request) word(at int) uint32  { return native.Uint32(r.body[at:]) }

// attributes are a struct fuse_attr.
type attributes struct {
	Inode, Size, Sectors uint64
	_                    [36]byte // the times
	Mode, Links          uint32
	_                    [3]uint32 // the owner, which is root, and a device
	BlockSize            uint32
	_                    uint32
}

// An entry answers a lookup, and an attributesReply a getattr. The kernel may keep neither for any time.
type (
	entry struct {
		Node uint64
		_    [32]byte
		Attr attributes
	}
	attributesReply struct {
		_    [16]byte
		Attr attributes
	}
	openReply struct {
		_     uint64
		Flags uint32
		_     uint32
	}
	statfsReply struct {
		Blocks, Free, Available, Files, FreeFiles uint64
		BlockSize, MaxName, FragmentSize          uint32
		_                                         [7]uint32
	}
	initReply struct {
		Major, Minor, MaxReadahead, Flags uint32
		MaxBackground, Congestion         uint16
		MaxWrite, TimeGranularity         uint32
		MaxPages                          uint16
		_                                 [34]byte
	}
)

func greeting(r *request) initReply {
	const asyncRead, bigWrites, asyncDirect, parallelLookups, maxPages = 1 << 0, 1 << 5, 1 << 15, 1 << 18, 1 << 22
	return initReply{
		Major: 7, Minor: 31, MaxReadahead: r.word(8), Flags: r.word(12) & (asyncRead | bigWrites | asyncDirect | parallelLookups | maxPages),
		MaxBackground: maxWorkers, Congestion: maxWorkers, MaxWrite: maxTransfer, MaxPages: uint16(maxTransfer / unix.Getpagesize()),
	}
}

func encode(reply any) ([]byte, error) { return binary.Append(nil, native, reply) }

const (
	// maxWorkers bounds the requests that are served at once. Most of a burst are syncs, which only wait.
	maxWorkers = 128
	// spareWorkers is how many may wait for a request.
	spareWorkers = 4
)

// A connection serves the kernel's requests, on as many threads as they keep busy.
type connection struct {
	device int
	// handle returns the body of the reply, for which it may use the request's own. It is not called for an interrupt.
	handle func(*request) ([]byte, error)

	workers        sync.WaitGroup
	waiting, total atomic.Int32
	buffers        sync.Pool
}

// serve returns once the file system has been unmounted.
func (c *connection) serve() {
	c.buffers.New = func() any { return new([inHeaderSize + writeHeaderSize + maxTransfer]byte) }
	c.addWorker()
	c.workers.Wait()
}

func (c *connection) addWorker() {
	c.total.Add(1)
	c.waiting.Add(1)
	c.workers.Go(func() {
		defer c.total.Add(-1)
		buffer, _ := c.buffers.Get().(*[inHeaderSize + writeHeaderSize + maxTransfer]byte)
		defer c.buffers.Put(buffer)
		for c.serveOne(buffer[:]) {
			if c.waiting.Add(1) > spareWorkers {
				c.waiting.Add(-1)
				return
			}
		}
	})
}

// serveOne reports whether there may be another request.
func (c *connection) serveOne(buffer []byte) bool {
	n, err := sys.Read(c.device, buffer)
	left := c.waiting.Add(-1)
	if err != nil {
		return errors.Is(err, unix.ENOENT) // That is a request which has been withdrawn.
	}
	if left == 0 && c.total.Load() < maxWorkers {
		c.addWorker()
	}
	r := request{op: opcode(native.Uint32(buffer[4:])), node: native.Uint64(buffer[16:]), uid: native.Uint32(buffer[24:]), body: buffer[inHeaderSize:n]}
	if r.op == opInterrupt { // Every request ends by itself.
		return true
	}
	reply, err := c.handle(&r)
	if r.op == opForget || r.op == opBatchForget {
		return true
	}
	var header [outHeaderSize]byte
	if err != nil {
		errno, ok := errors.AsType[unix.Errno](err)
		if !ok {
			errno = unix.EIO
		}
		native.PutUint32(header[4:], uint32(-int32(errno)))
		reply = nil
	}
	native.PutUint32(header[:], uint32(len(header)+len(reply)))
	copy(header[8:], buffer[8:16])
	_, _ = unix.Writev(c.device, [][]byte{header[:], reply}) // It fails only if nobody waits for the reply any more.
	return true
}
