package kernelimport

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/ulikunitz/xz"
)

// This file makes small kernels, modules and packages.

const (
	release    = "6.1.0-9-test"
	modulesDir = "lib/modules/" + release + "/"
	kernelPath = "boot/vmlinuz-" + release
	configPath = "boot/config-" + release
	signature  = "~Module signature appended~\n"
)

var le = binary.LittleEndian

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A packer is a compression format.
type packer func([]byte) []byte

func written(newWriter func(io.Writer) io.WriteCloser, content []byte) []byte {
	var out bytes.Buffer
	w := newWriter(&out)
	must(w.Write(content))
	must(0, w.Close())
	return out.Bytes()
}

func plain(b []byte) []byte { return b }

func gzipped(b []byte) []byte {
	return written(func(w io.Writer) io.WriteCloser { return gzip.NewWriter(w) }, b)
}

func xzed(b []byte) []byte {
	return written(func(w io.Writer) io.WriteCloser { return must(xz.WriterConfig{DictCap: 4096}.NewWriter(w)) }, b)
}

func zstded(b []byte) []byte {
	return written(func(w io.Writer) io.WriteCloser {
		return must(zstd.NewWriter(w, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithWindowSize(1<<16)))
	}, b)
}

func lz4ed(b []byte) []byte {
	return written(func(w io.Writer) io.WriteCloser {
		z := lz4.NewWriter(w)
		return must(z, z.Apply(lz4.LegacyOption(true)))
	}, b)
}

// fakeELF has one section with content, which is also its one segment.
func fakeELF(kind elf.Type, machine elf.Machine, section, content string) []byte {
	const start = 64 + 56
	names := "\x00.shstrtab\x00" + section + "\x00"
	size := uint64(len(content))
	header := elf.Header64{
		Type: uint16(kind), Machine: uint16(machine), Version: 1, Ehsize: 64,
		Phoff: 64, Phentsize: 56, Phnum: 1,
		Shoff: start + size + uint64(len(names)), Shentsize: 64, Shnum: 3, Shstrndx: 1,
	}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	b := must(binary.Append(nil, le, header))
	b = must(binary.Append(b, le, elf.Prog64{Type: uint32(elf.PT_LOAD), Off: start, Filesz: size, Memsz: size}))
	return must(binary.Append(append(b, content+names...), le, []elf.Section64{
		{},
		{Name: 1, Type: uint32(elf.SHT_STRTAB), Off: start + size, Size: uint64(len(names))},
		{Name: 11, Type: uint32(elf.SHT_PROGBITS), Off: start, Size: size},
	}))
}

func banner(release string) string {
	return "Linux version %s (%s)\x00Linux version " + release + " (someone@somewhere) (gcc) #1 SMP\n\x00"
}

func vmlinux(release string) []byte {
	return fakeELF(elf.ET_EXEC, elf.EM_X86_64, ".rodata", banner(release))
}

func image(magic string) []byte {
	return append(make([]byte, 56), magic+"\x00\x00\x00\x00"+banner(release)...)
}

func arm64Image() []byte { return image("ARM\x64") }

func bzImage(kernel []byte, pack packer) []byte {
	payload := pack(kernel)
	if !hasAt(payload, 0, gzipMagic) {
		payload = le.AppendUint32(slices.Clip(payload), uint32(len(kernel)))
	}
	const setupSectors, offset = 2, 100
	b := make([]byte, (1+setupSectors)*512+offset)
	b[0x1f1] = setupSectors
	copy(b[0x202:], "HdrS\x0f\x02")
	le.PutUint32(b[0x248:], offset)
	le.PutUint32(b[0x24c:], uint32(len(payload)))
	return slices.Concat(b, payload, []byte("the decompressor"))
}

func zboot(kernel []byte, pack packer) []byte {
	payload, b := pack(kernel), make([]byte, 128)
	copy(b, "MZ\x00\x00zimg")
	le.PutUint32(b[8:], uint32(len(b)))
	le.PutUint32(b[12:], uint32(len(payload)))
	return slices.Concat(b, payload, []byte("the decompressor"))
}

// ko is a module of the usual release, unless info has another vermagic.
func ko(info ...string) []byte {
	info = slices.Insert(info, 0, "vermagic="+release+" SMP mod_unload ")
	return append(fakeELF(elf.ET_REL, elf.EM_X86_64, ".modinfo", strings.Join(info, "\x00")+"\x00"), signature...)
}

// config has all that the guest needs, but for changes such as "UNIX=m" or "TMPFS=".
func config(changes ...string) []byte {
	settings := map[string]string{}
	for _, s := range append(strings.Fields(`USER_NS=y PID_NS=y NET_NS=y IPC_NS=y UTS_NS=y MEMCG=y CGROUP_PIDS=y
		CFS_BANDWIDTH=y SECCOMP_FILTER=y BLK_DEV_INITRD=y DEVTMPFS=y TMPFS=y UNIX=y OVERLAY_FS=y
		VIRTIO_MMIO=m VIRTIO_BLK=m VIRTIO_VSOCKETS=m EXT4_FS=m`), changes...) {
		option, value, _ := strings.Cut(s, "=")
		settings[option] = value
	}
	var text []byte
	for _, option := range slices.Sorted(maps.Keys(settings)) {
		if settings[option] == "" {
			text = fmt.Appendf(text, "# CONFIG_%s is not set\n", option)
		} else {
			text = fmt.Appendf(text, "CONFIG_%s=%s\n", option, settings[option])
		}
	}
	return text
}

// files are contents by path.
type files map[string][]byte

// distribution is a kernel with every driver as a module.
func distribution() files {
	const k = modulesDir + "kernel/"
	return files{
		kernelPath:                     bzImage(vmlinux(release), gzipped),
		configPath:                     config(),
		modulesDir + "modules.builtin": []byte("kernel/lib/crc16.ko\nkernel/net/unix/unix.ko\nkernel/fs/overlayfs/overlay.ko\n"),

		k + "drivers/virtio.ko":                 ko("depends="),
		k + "drivers/virtio-ring.ko.gz":         gzipped(ko("depends=virtio")),
		k + "drivers/virtio_mmio.ko.xz":         xzed(ko("depends=virtio_ring,virtio")),
		k + "drivers/virtio_blk.ko.zst":         zstded(ko("depends=virtio-ring")),
		k + "net/vsock.ko":                      ko(),
		k + "net/vmw_vsock_virtio_transport.ko": ko("depends=vsock,virtio"),
		k + "fs/ext4.ko":                        ko("softdep=pre: crypto-crc32c post: sound", "depends=jbd2,crc16"),
		k + "fs/jbd2.ko":                        ko("softdep=pre: crc32c"),
		k + "arch/x86/crypto/crc32c-intel.ko":   ko("alias=crypto-crc32c", "alias=crc32c"),
		k + "crypto/crc32c_generic.ko":          ko("alias=crypto-crc32c", "alias=crc32c", "name=crc32c_generic"),
		k + "lib/libcrc32c.ko":                  ko(),
		k + "sound/sound.ko":                    ko(),
		"usr/share/doc/linux/copyright":         []byte("odd"),
	}
}

// loadOrder is what the guest needs of distribution.
const loadOrder = "virtio.ko virtio_ring.ko virtio_mmio.ko virtio_blk.ko vsock.ko vmw_vsock_virtio_transport.ko crc32c_generic.ko jbd2.ko ext4.ko"

func (f files) with(name string, content []byte) files {
	f = maps.Clone(f)
	f[name] = content
	return f
}

// without leaves out the paths that contain any of parts.
func (f files) without(parts ...string) files {
	f = maps.Clone(f)
	for _, part := range parts {
		maps.DeleteFunc(f, func(name string, _ []byte) bool { return strings.Contains(name, part) })
	}
	return f
}

func (f files) tar() []byte {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	must(0, w.WriteHeader(&tar.Header{Name: "./vmlinuz", Typeflag: tar.TypeSymlink, Linkname: kernelPath}))
	for _, name := range slices.Sorted(maps.Keys(f)) {
		must(0, w.WriteHeader(&tar.Header{Name: "./" + name, Size: int64(len(f[name]))}))
		must(w.Write(f[name]))
	}
	must(0, w.Close())
	return out.Bytes()
}

func (f files) deb(extension string, pack packer) []byte {
	return deb("Package: linux\n", extension, pack(f.tar()))
}

func deb(control, extension string, data []byte) []byte {
	b := []byte("!<arch>\n")
	add := func(name string, content []byte) {
		b = append(b, "\n"[:len(b)%2]...)
		b = fmt.Appendf(b, "%-16s%-12d%-6d%-6d%-8d%-10d`\n%s", name, 0, 0, 0, 100644, len(content), content)
	}
	add("debian-binary", []byte("2.0\n"))
	add("_odd", []byte("1"))
	add("control.tar.gz", gzipped(files{"control": []byte(control)}.tar()))
	add("data.tar"+extension, data)
	return b
}

func (f files) rpm(pack packer, requires ...string) []byte {
	var cpio []byte
	add := func(name string, mode int, content []byte) {
		cpio = fmt.Appendf(cpio, "070701%08x%08x%032x%08x%032x%08x%08x%s\x00", 0, mode, 0, len(content), 0, len(name)+1, 0, name)
		cpio = append(cpio, make([]byte, -len(cpio)&3)...)
		cpio = append(append(cpio, content...), make([]byte, -len(content)&3)...)
	}
	add("./vmlinuz", 0o120777, []byte(kernelPath))
	for _, name := range slices.Sorted(maps.Keys(f)) {
		add("./"+name, 0o100644, f[name])
	}
	add("TRAILER!!!", 0, nil)

	header := func(tag uint32, list ...string) []byte {
		data := strings.Join(list, "\x00") + "\x00"
		numbers := []uint32{0x8eade801, 0, 1, uint32(len(data)), tag, 8, 0, uint32(len(list))}
		return append(must(binary.Append(nil, binary.BigEndian, numbers)), data...)
	}
	b := slices.Concat([]byte("\xed\xab\xee\xdb"), make([]byte, 92), header(269, "a digest"))
	return slices.Concat(b, make([]byte, -len(b)&7), header(1049, requires...), pack(cpio))
}
