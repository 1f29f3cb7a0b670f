package snapshot

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/tree"
)

// UnfinishedPrefix starts the name of a checkpoint's folder while it is being taken.
// A sweep removes such a folder unless its taker has a Hold.
const UnfinishedPrefix = ".taking-"

// Hold keeps every sweep from the content store beside runsDir, until release.
func Hold(runsDir string) (release func(), err error) { return contentOf(runsDir).lock(unix.LOCK_SH) }

// LoadCheckpoint is Load for what was taken with Options.RunsDir.
func LoadCheckpoint(runsDir, dir string) (*Snapshot, error) { return load(contentOf(runsDir), dir) }

// Recall gives their hashes to the files that are as the last snapshot of cacheKey
// found them. They must come in the order of tree.Compare.
func Recall(runsDir, cacheKey string, files []*tree.Entry) error {
	content := contentOf(runsDir)
	unlock, err := content.lock(unix.LOCK_SH)
	if err != nil {
		return err
	}
	defer unlock()
	cache := loadStatCache(content, cacheKey, time.Now())
	for _, e := range files {
		cache.recall(e)
	}
	return nil
}

// AddCheckpoints is Add for each checkpoint of the caller's workspaces.
func (c *Census) AddCheckpoints() error {
	dirs, err := c.checkpoints()
	for i := 0; err == nil && i < len(dirs); i++ {
		_, err = c.Add(dirs[i])
	}
	return err
}

func (c *Census) checkpoints() (dirs []string, _ error) {
	top := filepath.Join(c.runsDir, "..", "workspaces")
	workspaces, err := os.ReadDir(top)
	if passing(err) != nil {
		return nil, err
	}
	for _, workspace := range workspaces {
		dir := filepath.Join(top, workspace.Name(), "checkpoints")
		checkpoints, err := os.ReadDir(dir)
		if passing(err) != nil {
			return nil, err
		}
		for _, checkpoint := range checkpoints {
			dirs = append(dirs, filepath.Join(dir, checkpoint.Name()))
		}
	}
	return dirs, nil
}

func (c *Census) unfinishedCheckpoints() []string {
	dirs, _ := c.checkpoints() // what cannot be listed is left alone
	return slices.DeleteFunc(dirs, func(dir string) bool { return !strings.HasPrefix(filepath.Base(dir), UnfinishedPrefix) })
}
