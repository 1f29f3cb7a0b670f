//go:build testhost

package host

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

var requireFirecrackerFlag = flag.Bool("require-firecracker", false, "fail, and not skip, if firecracker and jailer are not on PATH")

// addFirecracker adds this machine's Firecracker and jailer, and reports whether it has them.
func (p payload) addFirecracker(t *testing.T) bool {
	t.Helper()
	firecracker, errFirecracker := exec.LookPath("firecracker")
	jailer, errJailer := exec.LookPath("jailer")
	if errFirecracker != nil || errJailer != nil {
		if *requireFirecrackerFlag {
			t.Fatal("Firecracker is required, and firecracker and jailer are not both on PATH")
		}
		return false
	}
	command(t, "cp", "--dereference", firecracker, p.path("firecracker"))
	command(t, "cp", "--dereference", jailer, p.path("jailer"))
	return true
}

// assetsDisk returns a file system that holds an assets_dir, into which the
// package's own program has imported the test host's programs as an image.
// Under emulation that import would take minutes.
func assetsDisk(t *testing.T, img image, runner string) string {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Fatal("importing an image needs root")
	}
	defer timed(t, "importing the jobs' image")()
	dir := t.TempDir()
	assets, config, disk := filepath.Join(dir, "assets"), filepath.Join(dir, "helper.toml"), filepath.Join(dir, "assets.ext4")
	check(t, os.WriteFile(config, fmt.Appendf(nil, "assets_dir = %q\nstate_dir = %q\n", assets, filepath.Join(dir, "state")), 0o644))
	command(t, runner, "image", "import", "--helper-config", config, img.programs())
	command(t, "mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", assets, disk, "4G")
	check(t, os.RemoveAll(assets))
	return disk
}
