package disk

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func TestAVolumeIsNotOpenedThroughASymlink(t *testing.T) {
	const id = "0123456789abcdef"
	volumes := NewVolumes(t.TempDir(), slog.New(slog.DiscardHandler))
	defer volumes.Close()
	target := filepath.Join(t.TempDir(), "target")
	if err := errors.Join(os.WriteFile(target, nil, 0o600), os.Symlink(target, filepath.Join(volumes.dir, volumeName(id)))); err != nil {
		t.Fatal(err)
	}
	if _, err := volumes.Hold(id); !errors.Is(err, unix.ELOOP) {
		t.Errorf("Hold returned %v, want ELOOP", err)
	}
}
