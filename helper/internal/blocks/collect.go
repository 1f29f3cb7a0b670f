package blocks

import (
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

// usage has, for each layer, the ranges that some files borrow from it.
type usage map[layerID]extents

// usageOf reads the tables at some paths.
func usageOf(paths []string) (usage, error) {
	used := usage{}
	seen := map[layerID]bool{} // Most copies of one seal are alike.
	for _, path := range paths {
		t, err := readTable(path)
		if err != nil {
			return nil, err
		}
		if seen[t.newest] {
			continue
		}
		seen[t.newest] = len(t.rest) == 0
		for _, e := range t.borrowed().list() {
			if used[e.Layer] == nil {
				used[e.Layer] = extents{}
			}
			used[e.Layer].set(e)
		}
	}
	return used, nil
}

// collect gives the host back the room of all that no file borrows. It frees nothing unless it can read every table.
func (d dir) collect() error {
	lock, err := atomicfs.Lock(d.layers(), atomicfs.Exclusive)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	layers, used, err := d.survey()
	lock.Unlock() // What no file borrows now, none ever will.
	if err != nil {
		return err
	}
	for _, id := range layers {
		err = errors.Join(err, d.trim(id, used[id]))
	}
	return err
}

func (d dir) survey() (layers []layerID, _ usage, _ error) {
	files, errFiles := os.ReadDir(string(d))
	entries, errLayers := os.ReadDir(d.layers())
	if err := errors.Join(errFiles, errLayers); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, nil, err
	}
	var tables []string
	for _, f := range files {
		if strings.HasSuffix(f.Name(), tableSuffix) {
			tables = append(tables, filepath.Join(string(d), f.Name()))
		}
	}
	for _, e := range entries {
		if id, err := strconv.ParseUint(e.Name(), 16, 64); err == nil {
			layers = append(layers, layerID(id))
		}
	}
	used, err := usageOf(tables)
	return layers, used, err
}

// trim keeps of a layer only what is borrowed. It passes over a layer that is locked, as a view's is.
func (d dir) trim(id layerID, borrowed extents) error {
	var st unix.Stat_t
	kept := borrowed.bytes()
	if sys.Lstat(d.layer(id), &st) != nil || kept > 0 && st.Blocks*512 <= kept+kept/64+16*blockSize { // The file system's own maps take some.
		return nil // Another process has collected the layer.
	}
	layer, err := atomicfs.TryLock(d.layer(id), atomicfs.Exclusive|atomicfs.Writable)
	if errors.Is(err, atomicfs.ErrLocked) || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer layer.Unlock()
	if err := sys.Syncfs(int(layer.Fd())); err != nil { // No power cut may bring back a table that borrows what goes now.
		return err
	}
	if kept == 0 {
		return os.Remove(layer.Name())
	}
	for _, e := range borrowed.split(0, st.Size) {
		if e.Layer == 0 {
			_ = sys.Fallocate(int(layer.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, e.Start, e.End-e.Start) // Not every file system can take room back.
		}
	}
	return nil
}

// A collector collects in the background. It rests nine times as long as it works, so a run of removals shares few passes.
type collector struct {
	dir dir
	log *slog.Logger

	mu sync.Mutex
	// next is nil unless a pass is due. It begins no earlier than rested.
	next   *time.Timer
	rested time.Time
	// passing is held during a pass.
	passing sync.Mutex
}

func (c *collector) ask() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.next == nil {
		c.next = time.AfterFunc(time.Until(c.rested), c.finish)
	}
}

// finish makes the pass that is due, if one is, at once. It returns when none is under way.
func (c *collector) finish() {
	c.passing.Lock()
	defer c.passing.Unlock()
	c.mu.Lock()
	due := c.next
	c.next = nil
	c.mu.Unlock()
	if due == nil {
		return
	}
	due.Stop()
	began := time.Now()
	if err := c.dir.collect(); err != nil {
		c.log.Error("cannot free the blocks that no volume has any more", "cause", err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.rested = time.Now().Add(min(9*time.Since(began), 10*time.Second))
}
