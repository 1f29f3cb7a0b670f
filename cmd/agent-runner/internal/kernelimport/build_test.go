package kernelimport

import (
	"bytes"
	"context"
	"debug/elf"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"go.uber.org/goleak"

	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// directory writes the files into a new directory.
func (f files) directory(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	for name, content := range f {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, content, 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

// saved returns the paths of files whose names tell nothing.
func saved(t *testing.T, contents ...[]byte) (paths []string) {
	t.Helper()
	for _, content := range contents {
		paths = append(paths, filepath.Join(files{"source": content}.directory(t), "source"))
	}
	return paths
}

// imported builds from the sources, and returns all that is then in the directory.
func imported(t *testing.T, h host, sources ...string) (assets.Info, files) {
	t.Helper()
	dir, out := t.TempDir(), files{}
	info, err := h.build(t.Context(), sources, dir)
	if err != nil {
		t.Fatal(err)
	}
	must(0, fs.WalkDir(os.DirFS(dir), ".", func(name string, e fs.DirEntry, err error) error {
		if err == nil && !e.IsDir() {
			out[name], err = os.ReadFile(filepath.Join(dir, name))
		}
		return err
	}))
	return info, out
}

// Hosts with no modules installed.
var (
	amd64 = host{"amd64", os.DevNull}
	arm64 = host{"arm64", os.DevNull}
)

func wantModules(t *testing.T, info assets.Info, want string) {
	t.Helper()
	if got := strings.Join(info.Modules, " "); got != want {
		t.Errorf("the modules are\n%s, want\n%s", got, want)
	}
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("the error is %v, want one with %q", err, want)
	}
}

func TestOutput(t *testing.T) {
	info, out := imported(t, amd64, saved(t, distribution().deb(".xz", xzed))...)
	if info.Release != release || !info.Digest.Valid() {
		t.Errorf("got %+v", info)
	}
	wantModules(t, info, loadOrder)
	if len(out) != 1+len(info.Modules) {
		t.Errorf("the directory holds %v", slices.Sorted(maps.Keys(out)))
	}
	for name, want := range (files{
		"vmlinux":                vmlinux(release),
		"modules/virtio.ko":      ko("depends="),
		"modules/virtio_ring.ko": ko("depends=virtio"),
		"modules/virtio_mmio.ko": ko("depends=virtio_ring,virtio"),
		"modules/virtio_blk.ko":  ko("depends=virtio-ring"),
	}) {
		if !bytes.Equal(out[name], want) {
			t.Errorf("%s is %q, want %q", name, out[name], want)
		}
	}
}

func TestEveryPackagingGivesTheSameAsset(t *testing.T) {
	d, kernel := distribution(), vmlinux(release)
	unpacked := d.directory(t)
	installed := filepath.Join(unpacked, modulesDir)
	beside := d.without("boot/").with(modulesDir+"vmlinuz", d[kernelPath]).with(modulesDir+"config", config())
	arch := files{".PKGINFO": []byte("pkgname = linux\n")}
	for name, content := range beside {
		arch["usr/"+name] = content
	}
	littered := d.with(modulesDir+"vmlinuz", vmlinux("6.2.0")).with(modulesDir+"extra/ext4.ko", ko()).
		with(modulesDir+"build/virtio.ko", nil).directory(t)
	want, wantOut := imported(t, amd64, unpacked)
	wantModules(t, want, loadOrder)

	for name, sources := range map[string][]string{
		"deb":                   saved(t, d.deb("", plain)),
		"deb gzip":              saved(t, d.deb(".gz", gzipped)),
		"deb xz":                saved(t, d.deb(".xz", xzed)),
		"deb zstd":              saved(t, d.deb(".zst", zstded)),
		"two debs":              saved(t, d.without(kernelPath).deb("", plain), files{kernelPath: d[kernelPath]}.deb("", plain)),
		"rpm gzip":              saved(t, beside.rpm(gzipped)),
		"rpm xz":                saved(t, beside.rpm(xzed)),
		"rpm zstd":              saved(t, beside.rpm(zstded)),
		"three rpms":            saved(t, beside.without(".ko").rpm(zstded), d.without("boot/", "/fs/").rpm(zstded), d.without("boot/", "/net/").rpm(zstded)),
		"Arch":                  saved(t, zstded(arch.tar())),
		"tar with a copy":       saved(t, d.with(modulesDir+"vmlinuz", d[kernelPath]).tar()),
		"tar with a vmlinux":    saved(t, d.with("boot/vmlinux-"+release+".gz", gzipped(kernel)).tar()),
		"tar with other config": saved(t, d.with("boot/config-5.0", config("TMPFS=")).with("a/config", []byte("x")).tar()),
		"vmlinux":               append(saved(t, kernel), installed),
		"littered directory":    append(saved(t, kernel), filepath.Join(littered, modulesDir)),
		"bzImage gzip":          append(saved(t, bzImage(kernel, gzipped)), installed),
		"bzImage xz":            append(saved(t, bzImage(kernel, xzed)), installed),
		"bzImage lz4":           append(saved(t, bzImage(kernel, lz4ed)), installed),
		"bzImage zstd":          append(saved(t, bzImage(kernel, zstded)), installed),
	} {
		t.Run(name, func(t *testing.T) {
			info, out := imported(t, amd64, sources...)
			if info.Digest != want.Digest || !maps.EqualFunc(out, wantOut, bytes.Equal) {
				t.Errorf("got %+v, want %+v", info, want)
			}
		})
	}
}

func TestARM64(t *testing.T) {
	want := arm64Image()
	for name, source := range (files{
		"plain": want, "gzip": gzipped(want), "zboot gzip": zboot(want, gzipped), "zboot zstd": zboot(want, zstded),
		"deb": distribution().with(kernelPath, gzipped(want)).deb("", plain),
	}) {
		t.Run(name, func(t *testing.T) {
			if info, out := imported(t, arm64, saved(t, source)...); info.Release != release || !bytes.Equal(out["vmlinux"], want) {
				t.Errorf("got %+v and %q", info, out["vmlinux"])
			}
		})
	}
}

func TestBuildIsForThisArchitecture(t *testing.T) {
	for arch, kernel := range (files{"amd64": vmlinux(release), "arm64": arm64Image()}) {
		if _, err := Build(t.Context(), saved(t, kernel), t.TempDir()); (err == nil) != (arch == runtime.GOARCH) {
			t.Errorf("a kernel for %s: %v", arch, err)
		}
	}
}

func TestBareKernelGetsInstalledModules(t *testing.T) {
	h := host{"amd64", filepath.Join(distribution().directory(t), "lib/modules")}
	info, _ := imported(t, h, saved(t, vmlinux(release))...)
	wantModules(t, info, loadOrder)

	info, _ = imported(t, h, saved(t, vmlinux("5.15.0"))...)
	wantModules(t, info, "")

	info, _ = imported(t, h, append(saved(t, vmlinux(release)), files{"ext4.ko": ko()}.directory(t))...)
	wantModules(t, info, "ext4.ko")

	_, err := h.build(t.Context(), saved(t, distribution().without("lib/").tar()), t.TempDir())
	wantError(t, err, "give its modules package too")
}

func TestModuleChoice(t *testing.T) {
	const k = modulesDir + "kernel/"
	base := files{kernelPath: vmlinux(release), k + "fs/ext4.ko": ko("softdep=post: late pre: crypto-sum"), k + "late.ko": ko()}
	sum := ko("alias=crypto-sum")
	builtin := func(more string) []byte {
		return []byte("virtio_mmio.ko virtio_blk.ko vmw_vsock_virtio_transport.ko overlay.ko " + more)
	}
	for name, c := range map[string]struct {
		files
		want string
	}{
		"no provider":        {base, "ext4.ko"},
		"by name":            {base.with(k+"crypto-sum.ko", ko()), "crypto_sum.ko ext4.ko"},
		"by a like name":     {base.with(k+"lib/libsum.ko", ko()).with(k+"lib/sum2.ko", sum), "sum2.ko ext4.ko"},
		"among ciphers":      {base.with(k+"crypto/other.ko", sum), "other.ko ext4.ko"},
		"generic first":      {base.with(k+"crypto/a_sum.ko", sum).with(k+"crypto/sum_generic.ko", sum), "sum_generic.ko ext4.ko"},
		"never for hardware": {base.with(k+"arch/x86/crypto/sum-avx.ko", sum).with(k+"drivers/crypto/sum-card.ko", sum), "ext4.ko"},
		"generic built in":   {base.with(k+"crypto/a_sum.ko", sum).with(modulesDir+builtinList, builtin("sum_generic.ko")), "ext4.ko"},
		"soft cycle":         {base.with(k+"crypto-sum.ko", ko("depends=ext4")), "ext4.ko"},
		"overlay":            {base.with(k+"fs/overlay.ko", ko()), "ext4.ko overlay.ko"},
		"unix":               {base.with(k+"net/unix.ko", ko()), "ext4.ko unix.ko"},
		"all in the list":    {base.without(".ko").with(modulesDir+builtinList, builtin("ext4.ko")), ""},
		"all in the config":  {base.without(".ko").with(configPath, config("VIRTIO_MMIO=y", "VIRTIO_BLK=y", "VIRTIO_VSOCKETS=y", "EXT4_FS=y")), ""},
	} {
		t.Run(name, func(t *testing.T) {
			info, _ := imported(t, amd64, saved(t, c.tar())...)
			wantModules(t, info, c.want)
		})
	}
}

func TestDigestCoversEverything(t *testing.T) {
	a, b := &module{name: "a", object: []byte("1")}, &module{name: "b", object: []byte("2")}
	seen := map[assets.Digest]int{}
	for i, c := range []struct {
		image   string
		modules []*module
	}{
		{"k", nil},
		{"l", nil},
		{"k", []*module{a}},
		{"k", []*module{a, b}},
		{"k", []*module{b, a}},
		{"k", []*module{{name: "a", object: b.object}}},
		{"k", []*module{{name: "b", object: a.object}}},
		{"k1", []*module{{name: "a"}}},
		{"kmodules/a.ko1", nil},
		{"kmodules/a.ko 1\n1", nil},
	} {
		digest := must(store(t.TempDir(), &kernel{image: []byte(c.image)}, c.modules)).Digest
		if j, ok := seen[digest]; ok {
			t.Errorf("cases %d and %d have one digest", j, i)
		}
		seen[digest] = i
	}
}

func TestRefusals(t *testing.T) {
	const ext4 = modulesDir + "kernel/fs/ext4.ko"
	d, kernel := distribution(), vmlinux(release)
	patched := func(b []byte, offset int, patch string) []byte {
		b = slices.Clone(b)
		copy(b[offset:], patch)
		return b
	}
	foreign := ko("vermagic=6.2.0 SMP")
	pipe := filepath.Join(t.TempDir(), "pipe")
	must(0, syscall.Mkfifo(pipe, 0o600))
	type refusal struct {
		host    host
		sources []string
		want    string
	}
	refusals := []refusal{
		{amd64, nil, "there is no kernel"},
		{amd64, []string{pipe}, "neither a file nor a directory"},
		{amd64, []string{pipe + "2"}, "no such file"},
		{amd64, []string{t.TempDir()}, "the directory holds no modules"},
		{amd64, saved(t, nil), "not a deb, an rpm, a tar archive or a kernel"},
		{amd64, saved(t, gzipped([]byte("text"))), "not a deb, an rpm, a tar archive or a kernel"},
		{amd64, saved(t, d.without(kernelPath).tar()), "there is no kernel"},
		{amd64, saved(t, d.with(kernelPath, []byte("text")).tar()), "not a vmlinux, a bzImage or an arm64 Image"},
		{amd64, saved(t, deb("Depends: kmod,\n linux-image-6.1-cloud (= 6.1)\n", "", files{}.tar())), "depends on linux-image-6.1-cloud: import that"},
		{amd64, saved(t, files{}.rpm(gzipped, "bash", "kernel-core-uname-r", "kernel-modules")), "depends on kernel-core and kernel-modules: import that"},
		{amd64, saved(t, d.with("boot/vmlinuz-6.2", vmlinux("6.2")).tar()), `several kernels: "` + kernelPath + `" in `},
		{amd64, saved(t, d.tar(), files{"Image": arm64Image()}.tar()), `source, "Image" in `},
		{amd64, saved(t, deb("", ".bz2", []byte("BZh"))), "not packed with gzip, xz or zstd"},
		{amd64, saved(t, patched(d.deb("", plain), 8+48, "-1")), "the deb is corrupt"},
		{amd64, saved(t, patched(d.rpm(plain), 96+8, "\xff")), "the rpm is corrupt"},
		{amd64, saved(t, d.rpm(func(b []byte) []byte { return patched(b, 94, "f") })), "the rpm is corrupt"},
		{amd64, saved(t, d.rpm(func(b []byte) []byte { return patched(b, 0, "BZh") })), "not a plain cpio archive"},
		{amd64, saved(t, d.with(strings.Repeat("long/", 1000)+"x", nil).tar()), "longer than 4096 bytes"},
		{amd64, saved(t, d.with(configPath, zstded(make([]byte, maxText+1))).tar()), "larger than 4 MiB"},

		{amd64, saved(t, arm64Image()), "the kernel is for arm64, and this host is amd64"},
		{amd64, saved(t, image("RSC\x05")), "the kernel is for riscv"},
		{amd64, saved(t, fakeELF(elf.ET_DYN, elf.EM_PPC64, "", "")), "the kernel is for ppc64"},
		{amd64, saved(t, patched(kernel, elf.EI_CLASS, "\x01")), "32-bit"},
		{arm64, saved(t, bzImage(kernel, gzipped)), "the kernel is for amd64, and this host is arm64"},
		{arm64, saved(t, fakeELF(elf.ET_DYN, elf.EM_AARCH64, "", banner(release))), "boots from an Image"},
		{amd64, saved(t, ko()), "the ELF file is not a kernel"},
		{amd64, saved(t, fakeELF(elf.ET_EXEC, elf.EM_X86_64, "", "")), `no "Linux version" banner`},
		{amd64, saved(t, vmlinux("6.1/../..")), `no "Linux version" banner`},
		{amd64, saved(t, vmlinux("5.14.21")), "the kernel 5.14.21 is older than 5.15"},
		{amd64, saved(t, vmlinux("4.19.0")), "older than 5.15"},
		{amd64, saved(t, patched(d[kernelPath], 0x206, "\x07")), "older than 5.15"},
		{amd64, saved(t, bzImage(kernel, plain)), "not packed with gzip, xz, lz4 or zstd"},
		{amd64, saved(t, bzImage(kernel, func(b []byte) []byte { return lz4ed(b[1:]) })), "bytes instead of"},
		{amd64, saved(t, patched(kernel, 64+32, "\xff\xff")), "unexpected EOF"}, // the segment's size

		{amd64, saved(t, d.with(ext4, foreign).tar()), `is for the release "6.2.0", and the kernel is ` + release},
		{amd64, append(saved(t, kernel), files{"unneeded.ko": foreign}.directory(t)), `is for the release "6.2.0"`},
		{amd64, saved(t, d.with(ext4, []byte("text")).tar()), "not an ELF file"},
		{amd64, saved(t, d.with(ext4, kernel).tar()), "no .modinfo section"},
		{amd64, saved(t, d.without("jbd2").tar()), `the module ext4 needs "jbd2", which is missing`},
		{amd64, saved(t, d.with(ext4, ko("depends=../../x")).tar()), "which is missing"},
		{amd64, saved(t, d.with(modulesDir+"kernel/fs/jbd2.ko", ko("depends=ext4")).tar()), "depend on each other: ext4, jbd2, ext4"},
		{amd64, saved(t, files{kernelPath: kernel}.deb("", plain)), "without modules or a config: give its modules package too"},
		{amd64, saved(t, d.without("lib/").tar()), "needs the modules virtio_mmio, virtio_blk, vmw_vsock_virtio_transport, ext4: give its modules package too"},
		{amd64, saved(t, d.without(configPath, "ext4").tar()), "lacks ext4 (CONFIG_EXT4_FS)"},
		{amd64, saved(t, d.without(builtinList).with(configPath, config("UNIX=")).tar()), "lacks unix (CONFIG_UNIX)"},
		{
			amd64, saved(t, d.without("mmio", "ext4").with(configPath, config("VIRTIO_MMIO=", "MEMCG=")).tar()),
			"lacks CONFIG_MEMCG, virtio_mmio (CONFIG_VIRTIO_MMIO), and needs the modules ext4:",
		},
		{amd64, saved(t, d.without(configPath).with(modulesDir+"config", config("TMPFS=")).rpm(plain)), "lacks CONFIG_TMPFS"},
	}
	for option := range strings.FieldsSeq("USER_NS PID_NS NET_NS IPC_NS UTS_NS MEMCG CGROUP_PIDS CFS_BANDWIDTH SECCOMP_FILTER BLK_DEV_INITRD DEVTMPFS TMPFS") {
		refusals = append(refusals, refusal{amd64, saved(t, d.with(configPath, config(option+"=")).tar()), "lacks CONFIG_" + option})
	}
	for _, r := range refusals {
		t.Run(r.want, func(t *testing.T) {
			_, err := r.host.build(t.Context(), r.sources, t.TempDir())
			wantError(t, err, r.want)
		})
	}
}

func TestArchivePathsAreNeverWritten(t *testing.T) {
	outer := t.TempDir()
	dir := filepath.Join(outer, "asset")
	must(0, os.Mkdir(dir, 0o755))
	d := distribution().without("ext4").with("../ext4.ko", ko()).with("../../stray.ko", ko())
	if _, err := amd64.build(t.Context(), saved(t, d.tar()), dir); err != nil {
		t.Fatal(err)
	}
	for pattern, want := range map[string]int{"../*.ko": 0, "*": 1, "asset/*": 2, "asset/modules/ext4.ko": 1} {
		if found := must(filepath.Glob(filepath.Join(outer, pattern))); len(found) != want {
			t.Errorf("%s matches %v", pattern, found)
		}
	}
}

func TestInventoryIsBounded(t *testing.T) {
	inv := &inventory{spool: must(atomicfs.Unnamed(t.TempDir()))}
	defer inv.spool.Close()
	inv.spooled = maxPackage - 1 // the spool is sparse
	wantError(t, inv.addMember("source", "a.ko", strings.NewReader("12")), "larger than 4096 MiB")
	inv.files = maxFiles
	wantError(t, inv.addMember("source", "a", nil), "more than 200000 files")
}

func TestCancel(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for _, source := range append(saved(t, distribution().deb(".xz", xzed), vmlinux(release)), distribution().directory(t)) {
		if _, err := amd64.build(ctx, []string{source}, t.TempDir()); !errors.Is(err, context.Canceled) {
			t.Errorf("%s: %v", source, err)
		}
	}
}
