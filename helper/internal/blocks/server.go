package blocks

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"os/signal"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
)

// ServerName is the argv[0] under which any program that links this package runs as the server.
const ServerName = "agent-runner-blocks"

const (
	// deviceFD is the server's stdin, on which it has /dev/fuse.
	deviceFD = 0
	// These ioctls, which have no argument, call a file's seal and forgive, and an amendment's commit.
	sealRequest, forgiveRequest, commitRequest = 0xb1<<8 | 1, 0xb1<<8 | 2, 0xb1<<8 | 3
	// collectAfter is how many bytes files must have given back for that to be worth a collection.
	collectAfter = 16 << 20
)

func init() {
	if len(os.Args) == 2 && os.Args[0] == ServerName {
		os.Exit(serve(dir(os.Args[1])))
	}
}

// serve returns once nothing has the file system any more. That may be after the helper's death, while its last disks are unmounted.
func serve(d dir) int {
	signal.Ignore(unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGPIPE)
	_ = os.WriteFile("/proc/self/comm", []byte(ServerName), 0) // top would show "exe".
	s := &server{dir: d, collector: collector{dir: d, log: slog.Default()}, byID: map[uint64]*node{}, byKey: map[key]*node{}, lastID: rootID}
	(&connection{device: deviceFD, handle: s.handle}).serve()
	for _, n := range s.byID { // The kernel drops the releases that it has not sent yet.
		if n.content != nil {
			n.content.close()
			n.content, n.opens = nil, 0 // An amendment that is closed later must not close its file again.
		}
	}
	s.collector.finish()
	return 0
}

// A server is a file system with no directory but its root, which cannot be listed.
type server struct {
	dir       dir
	collector collector
	givenBack atomic.Int64

	mu     sync.Mutex
	byID   map[uint64]*node
	byKey  map[key]*node
	lastID uint64
}

// A key has the name of a file or an amendment, or the viewKey of a view.
type key struct {
	name string
	view [sha256.Size]byte
}

// content is a *file, an *amendment or a *view.
type content interface {
	read(data []byte, offset int64) error
	stat() (size, taken int64, _ error)
	close()
}

// writable is a *file or an *amendment.
type writable interface {
	write(data []byte, offset int64) error
	allocate(mode uint32, offset, length int64) error
	sync() error
}

// A node is an inode that the kernel knows.
type node struct {
	id   uint64
	key  key
	open func() (content, error)
	// lookups and size are guarded by the server's mutex.
	lookups, size int64

	// mu guards the other fields. content is nil while nobody has the node open.
	mu      sync.RWMutex
	content content
	opens   int
}

func (s *server) handle(r *request) ([]byte, error) {
	switch r.op {
	case opInit:
		return encode(greeting(r))
	case opLookup:
		return s.lookUp(string(bytes.TrimSuffix(r.body, []byte{0})))
	case opForget:
		s.forget(r.node, r.number(0))
		return nil, nil
	case opBatchForget:
		for i := range int(r.word(0)) {
			s.forget(uint64(r.number(8+16*i)), r.number(16+16*i))
		}
		return nil, nil
	case opStatfs:
		var host unix.Statfs_t
		if err := sys.Statfs(string(s.dir), &host); err != nil {
			return nil, err
		}
		scale := func(blocks uint64) uint64 { return blocks * uint64(host.Bsize) / blockSize }
		return encode(statfsReply{Blocks: scale(host.Blocks), Free: scale(host.Bfree), Available: scale(host.Bavail), BlockSize: blockSize, FragmentSize: blockSize, MaxName: 255})
	default:
		return s.handleOnNode(r)
	}
}

func (s *server) handleOnNode(r *request) ([]byte, error) {
	s.mu.Lock()
	n := s.byID[r.node]
	s.mu.Unlock()
	switch {
	case n == nil && r.op == opGetattr:
		return encode(attributesReply{Attr: attributes{Inode: rootID, Mode: unix.S_IFDIR | 0o700, Links: 2}})
	case n == nil:
		return nil, unix.ENOSYS
	case r.op == opOpen:
		return n.addOpen()
	case r.op == opRelease:
		n.release()
		return nil, nil
	case r.op == opGetattr, r.op == opSetattr:
		return s.attributes(n, r)
	}
	n.mu.RLock()
	defer n.mu.RUnlock()
	return transfer(n.content, r)
}

// transfer serves a request on an open file.
func transfer(c content, r *request) ([]byte, error) {
	w, isWritable := c.(writable)
	f, isFile := c.(*file)
	a, isAmendment := c.(*amendment)
	switch {
	case r.op == opRead && c != nil:
		size, _, _ := c.stat()
		offset := min(r.number(8), size)
		data := r.body[:min(int64(r.word(16)), size-offset)]
		return data, c.read(data, offset)
	case r.op == opWrite && isWritable:
		return native.AppendUint64(nil, uint64(r.word(16))), w.write(r.body[writeHeaderSize:], r.number(8))
	case r.op == opFallocate && isWritable:
		return nil, w.allocate(r.word(24)|unix.FALLOC_FL_KEEP_SIZE, r.number(8), r.number(16))
	case r.op == opFsync && isWritable:
		return nil, w.sync()
	case r.op == opIoctl && isFile && r.word(12) == sealRequest && r.uid == 0:
		return make([]byte, 16), f.seal()
	case r.op == opIoctl && isFile && r.word(12) == forgiveRequest && r.uid == 0:
		f.forgive()
		return make([]byte, 16), nil
	case r.op == opIoctl && isAmendment && r.word(12) == commitRequest && r.uid == 0:
		return make([]byte, 16), a.commit()
	case r.op == opIoctl:
		return nil, unix.ENOTTY
	case r.op == opRead, r.op == opWrite, r.op == opFallocate, r.op == opFsync: // ENOSYS would hold for every file from then on.
		return nil, unix.EROFS
	}
	return nil, unix.ENOSYS
}

func (s *server) lookUp(name string) ([]byte, error) {
	name, isView := strings.CutSuffix(name, viewSuffix)
	name, writer, isAmendment := strings.Cut(name, amendmentMark)
	head, err := os.Lstat(s.dir.head(name))
	if err != nil {
		return nil, err
	}
	k, open := key{name: name}, func() (content, error) { return openFile(s.dir, name, s.gaveBack) }
	if isAmendment {
		k, open = key{name: name + amendmentMark + writer}, func() (content, error) { return s.amend(name) }
	}
	if isView {
		t, err := readTable(s.dir.table(name))
		if err != nil {
			return nil, err
		}
		k, open = key{view: viewKey(&t)}, func() (content, error) { return openView(s.dir, &t, head.Size(), s.collector.ask) }
	}
	s.mu.Lock()
	n := s.byKey[k]
	s.mu.Unlock()
	var replaced *node
	if n != nil && n.isReplaced() {
		replaced = n
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if n = s.byKey[k]; n == nil || n == replaced {
		s.lastID++
		n = &node{id: s.lastID, key: k, open: open}
		s.byID[n.id], s.byKey[k] = n, n
	}
	n.lookups, n.size = n.lookups+1, head.Size()
	return encode(entry{Node: n.id, Attr: n.describe(n.size, 0)})
}

// amend returns an amendment of a file that is open, and keeps that open.
func (s *server) amend(name string) (content, error) {
	s.mu.Lock()
	n := s.byKey[key{name: name}]
	s.mu.Unlock()
	if n == nil {
		return nil, unix.EBADF
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	f, isOpen := n.content.(*file)
	if !isOpen {
		return nil, unix.EBADF
	}
	n.opens++
	return &amendment{file: f, release: n.release}, nil
}

// isReplaced reports whether the node has a file open that has lost its name.
func (n *node) isReplaced() bool {
	n.mu.RLock()
	defer n.mu.RUnlock()
	f, isFile := n.content.(*file)
	return isFile && !f.isCurrent()
}

func (s *server) forget(id uint64, lookups int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.byID[id]
	if n == nil {
		return
	}
	n.lookups -= lookups
	if n.lookups == 0 {
		delete(s.byID, id)
	}
	if n.lookups == 0 && s.byKey[n.key] == n {
		delete(s.byKey, n.key)
	}
}

func (s *server) gaveBack(bytes int64) {
	if s.givenBack.Add(bytes) >= collectAfter {
		s.givenBack.Store(0)
		s.collector.ask()
	}
}

// describe gives every file to everyone. Only root can reach the file system, and it binds single files into a VMM's chroot.
func (n *node) describe(size, taken int64) attributes {
	return attributes{Inode: n.id, Size: uint64(size), Sectors: uint64(taken / 512), Mode: unix.S_IFREG | 0o666, Links: 1, BlockSize: blockSize}
}

// attributes answers a getattr, and a setattr that leaves the size alone. The other attributes mean nothing here.
func (s *server) attributes(n *node, r *request) (_ []byte, err error) {
	const setsSize = 1 << 3
	s.mu.Lock()
	size, taken := n.size, int64(0)
	s.mu.Unlock()
	n.mu.RLock()
	defer n.mu.RUnlock()
	if n.content != nil {
		if size, taken, err = n.content.stat(); err != nil {
			return nil, err
		}
	}
	if r.op == opSetattr && r.word(0)&setsSize != 0 && r.number(16) != size {
		return nil, unix.EPERM
	}
	return encode(attributesReply{Attr: n.describe(size, taken)})
}

func (n *node) addOpen() ([]byte, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.content == nil {
		opened, err := n.open()
		if _, isErrno := errors.AsType[unix.Errno](err); err != nil && (!isErrno || errors.Is(err, fs.ErrPermission)) {
			fmt.Fprintln(os.Stderr, ServerName+":", err) // The kernel passes on only a number.
		}
		if err != nil {
			return nil, err
		}
		n.content = opened
	}
	n.opens++
	if _, isWritable := n.content.(writable); !isWritable {
		return encode(openReply{Flags: openKeepCache})
	}
	return encode(openReply{Flags: openDirect | openParallel})
}

func (n *node) release() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.opens--
	if n.opens == 0 {
		n.content.close()
		n.content = nil
	}
}
