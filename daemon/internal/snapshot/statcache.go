package snapshot

import (
	"crypto/sha256"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/atomicfile"
	"github.com/agent-runner/agent-runner/internal/tree"
)

// settleTime is how old a file must be for its stamp to be trusted. An edit in
// the same tick of the file system's clock as the last would not change it.
const settleTime = 50 * time.Millisecond

// A statCache remembers the hashes of a source's files by their stamps. Losing
// it costs only time. The zero value remembers nothing.
type statCache struct {
	content *content
	path    string
	known   []tree.Entry
}

func loadStatCache(c *content, key string) statCache {
	if key == "" {
		return statCache{}
	}
	cache := statCache{content: c, path: filepath.Join(c.dir, "stat", tree.Hash(sha256.Sum256([]byte(key))).String())}
	if data, err := os.ReadFile(cache.path); err == nil {
		cache.known, _ = tree.DecodeEntries(nil, data)
	}
	return cache
}

// recall sets a file's hash, if the store has its content from last time.
func (c *statCache) recall(e *tree.Entry) bool {
	i, found := tree.Find(c.known, e.Path)
	if !found {
		return false
	}
	known := &c.known[i]
	if known.Stamp != e.Stamp || known.Size != e.Size || known.MTime != e.MTime || !c.content.has(known.Hash, known.Size) {
		return false
	}
	e.Hash = known.Hash
	return true
}

func (c *statCache) save(entries []tree.Entry, listed time.Time) {
	if c.path == "" {
		return
	}
	var settled []tree.Entry
	for _, e := range entries {
		margin := settleTime
		if e.Stamp.CTime%int64(time.Second) == 0 {
			margin += 2 * time.Second // a file system that counts in seconds
		}
		if e.Kind == tree.File && e.Stamp != (tree.Stamp{}) && e.Stamp.CTime < listed.Add(-margin).UnixNano() {
			settled = append(settled, e)
		}
	}
	if slices.Equal(settled, c.known) {
		return
	}
	var data []byte
	for i := range settled {
		data = settled[i].Append(data)
	}
	_ = atomicfile.Write(c.path, data) // see statCache
}
