//go:build testhost

package host

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// imagePackages are installed on top of Debian's essential ones and apt.
var imagePackages = []string{
	// The host.
	"systemd", "systemd-sysv", "dbus", "udev", "kmod", "linux-image-cloud-amd64", "libpam-systemd", "apparmor",
	// What the package depends on.
	"e2fsprogs", "xz-utils",
	// What jobs run.
	"python3", "git", "gcc", "libc6-dev", "nodejs", "curl", "sudo", "libcap2-bin",
}

// clientPackages are added for a run with Firecracker. They would take any other too long.
var clientPackages = []string{"python3-pip", "npm", "openssh-client"}

const (
	imageUnit = "testdata/test-host.service"
	imageHook = "testdata/customize.sh"
	imageSize = "16G" // sparse
)

// An image is a directory with a Debian system in it. Nothing writes to it once it is built.
type image string

func (i image) disk() string   { return filepath.Join(string(i), "root.ext4") }
func (i image) kernel() string { return filepath.Join(string(i), "vmlinuz") }
func (i image) initrd() string { return filepath.Join(string(i), "initrd.img") }

// programs is a tar of the same system without its kernel, for jobs to run on.
func (i image) programs() string { return filepath.Join(string(i), "programs.tar") }

var notForJobs = []string{
	"--exclude=./boot", "--exclude=./usr/lib/modules", "--exclude=./var/cache", "--exclude=./var/lib/apt",
	"--exclude=./usr/share/doc", "--exclude=./usr/share/man", "--exclude=./usr/share/locale", "--exclude=./usr/include/node",
}

// cachedImage builds the image unless the user's cache has one from the same recipe.
func cachedImage(t *testing.T, withClients bool) image {
	t.Helper()
	packages := imagePackages
	if withClients {
		packages = slices.Concat(packages, clientPackages)
	}
	suite, sources := debianSources(t)
	options := []string{
		"--variant=apt", "--architectures=amd64", "--include=" + strings.Join(packages, ","),
		"--dpkgopt=force-unsafe-io",
		"--customize-hook=copy-in " + imageUnit + " /etc/systemd/system", "--customize-hook=sh " + imageHook + ` "$1"`,
	}
	recipe := fmt.Sprintln(suite, sources, options, notForJobs, imageSize, read(t, imageUnit), read(t, imageHook))
	cache, err := os.UserCacheDir()
	check(t, err)
	cache = filepath.Join(cache, "agent-runner", "test-host")
	cached := image(filepath.Join(cache, fmt.Sprintf("%.8x", sha256.Sum256([]byte(recipe)))))
	if _, err := os.Stat(cached.disk()); err == nil {
		t.Logf("using the image in %s", cached)
		return cached
	}
	if os.Geteuid() != 0 {
		t.Fatal("building the image needs root, to give its files their owners")
	}
	defer timed(t, "building the image in "+string(cached))()

	root := filepath.Join(t.TempDir(), "root")
	// What mmdebstrap mounts in there ends with this namespace, even if it is killed.
	command(t, "unshare", slices.Concat([]string{"--mount", "mmdebstrap"}, options, aptOptions(t), []string{suite, root}, sources)...)

	check(t, os.MkdirAll(cache, 0o755))
	dir, err := os.MkdirTemp(cache, "partial-") //nolint:usetesting // it is renamed into the cache
	check(t, err)
	defer os.RemoveAll(dir)
	built := image(dir)
	command(t, "cp", "--dereference", filepath.Join(root, "vmlinuz"), filepath.Join(root, "initrd.img"), dir)
	command(t, "tar", slices.Concat(notForJobs, []string{"--create", "--numeric-owner", "--file", built.programs(), "--directory", root, "."})...)
	command(t, "mke2fs", "-q", "-t", "ext4", "-d", root, built.disk(), imageSize)
	if err := os.Rename(dir, string(cached)); !os.IsExist(err) { // another run may have been first
		check(t, err)
	}
	return cached
}

// debianSources returns this machine's release, and those of its apt sources that are Debian's own.
func debianSources(t *testing.T) (suite string, sources []string) {
	t.Helper()
	suite = strings.TrimSpace(command(t, "sh", "-c", `. /etc/os-release; echo "$VERSION_CODENAME"`))
	lines := command(t, "apt-get", "indextargets", "--format", "deb $(REPO_URI) $(RELEASE) main",
		"Identifier: Packages", "Origin: Debian", "Component: main")
	if lines == "" {
		t.Fatal("apt knows no source of Debian's: the image is built on a Debian machine, after `apt-get update`")
	}
	return suite, slices.Compact(slices.Sorted(slices.Values(strings.Split(strings.TrimSpace(lines), "\n"))))
}

// aptOptions passes on how this machine's apt reaches those sources.
func aptOptions(t *testing.T) (options []string) {
	t.Helper()
	for line := range strings.Lines(command(t, "apt-config", "dump", "--no-empty",
		"Acquire::http", "Acquire::https", "Acquire::Check-Date", "Acquire::Check-Valid-Until")) {
		options = append(options, "--aptopt="+strings.TrimSpace(line))
	}
	return options
}
