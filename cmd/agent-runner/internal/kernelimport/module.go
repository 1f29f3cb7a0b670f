package kernelimport

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
)

// A driver is needed by the guest, as a module or built in.
type driver struct {
	module, option string
	// unlisted is set if modules.builtin may leave it out though it is built in.
	unlisted bool
}

var drivers = [...]driver{
	{module: "virtio_mmio", option: "VIRTIO_MMIO"},
	{module: "virtio_blk", option: "VIRTIO_BLK"},
	{module: "vmw_vsock_virtio_transport", option: "VIRTIO_VSOCKETS"},
	{module: "ext4", option: "EXT4_FS"},
	{module: "overlay", option: "OVERLAY_FS"},
	{module: "unix", option: "UNIX", unlisted: true}, // in newer kernels it cannot be a module
}

// features are the options that the guest needs and that cannot be modules.
var features = [...]string{
	"USER_NS", "PID_NS", "NET_NS", "IPC_NS", "UTS_NS",
	"MEMCG", "CGROUP_PIDS", "CFS_BANDWIDTH", "SECCOMP_FILTER",
	"BLK_DEV_INITRD", "DEVTMPFS", "TMPFS",
}

// A description is what the sources say about how a kernel was built. A map is nil if the sources do not say.
type description struct {
	config  map[string]string // "y" or "m" by option, without CONFIG_
	builtin map[string]bool   // by moduleName
}

// guestModules returns what the guest must load, in order, or says what the kernel lacks.
func (inv *inventory) guestModules(ctx context.Context, release string, bare bool) ([]*module, error) {
	// Even if none of a source's modules is needed, its modules.builtin must be this kernel's.
	for _, f := range inv.samples {
		if _, err := loadModule(ctx, f, release); err != nil {
			return nil, err
		}
	}
	d, err := inv.describe(ctx, release)
	if err != nil {
		return nil, err
	}
	if !bare && d.config == nil && d.builtin == nil && len(inv.modules) == 0 {
		return nil, fmt.Errorf("the kernel %s comes without modules or a config: give its modules package too", release)
	}
	if err := d.check(inv.modules); err != nil {
		return nil, fmt.Errorf("the kernel %s %w", release, err)
	}
	r := resolver{files: inv.modules, builtin: d.builtin, release: release, taken: map[string]bool{}}
	for _, driver := range drivers {
		if inv.modules[driver.module] != nil && !d.builtin[driver.module] {
			if err := r.take(ctx, driver.module); err != nil {
				return nil, err
			}
		}
	}
	return r.order, nil
}

// describe reads the first config and the first modules.builtin that can be this release's.
func (inv *inventory) describe(ctx context.Context, release string) (d description, err error) {
	for _, f := range inv.descriptions {
		isList := path.Base(trimCompression(f.path)) == builtinList
		if of := releaseOf(f.path); of != "" && of != release || isList && d.builtin != nil || !isList && d.config != nil {
			continue
		}
		text, err := f.read(ctx, maxText)
		switch {
		case err != nil:
			return d, fmt.Errorf("%s: %w", f, err)
		case isList:
			d.builtin = parseBuiltin(string(text))
		default:
			d.config = parseConfig(string(text))
		}
	}
	return d, nil
}

func parseBuiltin(text string) map[string]bool {
	builtin := map[string]bool{}
	for name := range strings.FieldsSeq(text) {
		builtin[moduleName(name)] = true
	}
	return builtin
}

// parseConfig reads a kernel's config. It returns nil for a file that only shares the name.
func parseConfig(text string) map[string]string {
	config := map[string]string{}
	for line := range strings.Lines(text) {
		if setting, ok := strings.CutPrefix(strings.TrimSpace(line), "CONFIG_"); ok {
			option, value, _ := strings.Cut(setting, "=")
			config[option] = value
		}
	}
	if len(config) == 0 {
		return nil
	}
	return config
}

// check names all that is missing at once. Its error continues "the kernel RELEASE".
func (d description) check(modules map[string]*file) error {
	var lacking, elsewhere, problems []string
	for _, option := range features {
		if d.config != nil && d.config[option] != "y" {
			lacking = append(lacking, "CONFIG_"+option)
		}
	}
	for _, driver := range drivers {
		switch setting := d.config[driver.option]; {
		case modules[driver.module] != nil || d.builtin[driver.module] || setting == "y":
		case setting == "m":
			elsewhere = append(elsewhere, driver.module)
		case d.config != nil || d.builtin != nil && !driver.unlisted:
			lacking = append(lacking, fmt.Sprintf("%s (CONFIG_%s)", driver.module, driver.option))
		}
	}
	if len(lacking) > 0 {
		problems = append(problems, "lacks "+strings.Join(lacking, ", "))
	}
	if len(elsewhere) > 0 {
		problems = append(problems, "needs the modules "+strings.Join(elsewhere, ", ")+": give its modules package too")
	}
	if len(problems) > 0 {
		return errors.New(strings.Join(problems, ", and "))
	}
	return nil
}

// A module is a loadable object and what its .modinfo section says. All names are canonical.
type module struct {
	name    string
	object  []byte // uncompressed, with its signature
	release string
	depends []string // modules whose symbols it uses
	wants   []string // names or aliases that should be loaded before it
	aliases []string
}

func loadModule(ctx context.Context, f *file, release string) (*module, error) {
	m := &module{name: moduleName(f.path)}
	var err error
	if m.object, err = f.read(ctx, maxModule); err == nil {
		err = m.readInfo()
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", f, err)
	}
	if m.release != release {
		return nil, fmt.Errorf("%s is for the release %.64q, and the kernel is %s", f, m.release, release)
	}
	return m, nil
}

func (m *module) readInfo() error {
	f, err := parseELF(m.object)
	if err != nil {
		return err
	}
	info, err := f.section(".modinfo")
	if err != nil {
		return err
	}
	if len(info) > maxText {
		return fmt.Errorf("the .modinfo section is larger than %d MiB", maxText/mib)
	}
	for entry := range strings.SplitSeq(string(info), "\x00") {
		switch key, value, _ := strings.Cut(entry, "="); key {
		case "vermagic":
			m.release, _, _ = strings.Cut(value, " ")
		case "depends":
			m.depends = append(m.depends, strings.FieldsFunc(canonical(value), func(r rune) bool { return r == ',' })...)
		case "alias":
			m.aliases = append(m.aliases, canonical(value))
		case "softdep": // "pre: NAME... post: NAME...", in either order
			pre := false
			for word := range strings.FieldsSeq(value) {
				if word == "pre:" || word == "post:" {
					pre = word == "pre:"
				} else if pre {
					m.wants = append(m.wants, canonical(word))
				}
			}
		}
	}
	return nil
}

// A resolver does depmod's and modprobe's work, since a deb comes without modules.dep.
type resolver struct {
	files   map[string]*file
	builtin map[string]bool
	release string

	order []*module
	taken map[string]bool // the names in order
	chain []string        // the modules that wait for the one being taken
	size  int
}

var errCycle = errors.New("the modules depend on each other")

// take adds a module to the order, after all that it needs.
func (r *resolver) take(ctx context.Context, name string) error {
	if r.taken[name] || r.builtin[name] {
		return nil
	}
	if slices.Contains(r.chain, name) {
		return fmt.Errorf("%w: %s, %s", errCycle, strings.Join(r.chain, ", "), name)
	}
	if r.files[name] == nil {
		return fmt.Errorf("the module %s needs %.64q, which is missing: give all of the kernel's modules packages", r.chain[len(r.chain)-1], name)
	}
	m, err := loadModule(ctx, r.files[name], r.release)
	if err != nil {
		return err
	}
	r.size += len(m.object)
	if r.size > maxAllModules {
		return fmt.Errorf("the guest's modules are larger than %d MiB", maxAllModules/mib)
	}
	r.chain = append(r.chain, name)
	defer func() { r.chain = r.chain[:len(r.chain)-1] }()
	for _, wanted := range m.wants {
		if err := r.takeSoft(ctx, wanted); err != nil {
			return err
		}
	}
	for _, needed := range m.depends {
		if err := r.take(ctx, needed); err != nil {
			return err
		}
	}
	r.order, r.taken[name] = append(r.order, m), true
	return nil
}

// takeSoft is take for a soft dependency. It passes over one that it cannot find, which is usually built in, or cannot put first.
func (r *resolver) takeSoft(ctx context.Context, wanted string) error {
	name, err := r.provider(ctx, wanted)
	if err != nil || name == "" {
		return err
	}
	err = r.take(ctx, name)
	if errors.Is(err, errCycle) {
		return nil
	}
	return err
}

// provider returns the module with a name or alias, or "".
//
// Modules for particular hardware are passed over: they fail to load on other
// processors, and each has a generic twin. Of the rest, only those with a like
// name and the ciphers are opened, as decompressing thousands takes minutes.
func (r *resolver) provider(ctx context.Context, wanted string) (string, error) {
	if r.files[wanted] != nil || r.builtin[wanted] {
		return wanted, nil
	}
	stem := strings.TrimPrefix(wanted, "crypto_")
	if r.builtin[stem+"_generic"] || r.builtin[stem] {
		return "", nil
	}
	var generic, alike, ciphers []string
	for name, f := range r.files {
		switch {
		case under(f.path, "arch") || under(f.path, "drivers/crypto"):
		case name == stem+"_generic":
			generic = append(generic, name)
		case strings.Contains(name, stem):
			alike = append(alike, name)
		case under(f.path, "crypto"):
			ciphers = append(ciphers, name)
		}
	}
	slices.Sort(alike)
	slices.Sort(ciphers)
	for _, name := range slices.Concat(generic, alike, ciphers) {
		m, err := loadModule(ctx, r.files[name], r.release)
		if err != nil {
			return "", err
		}
		if slices.Contains(m.aliases, wanted) {
			return name, nil
		}
	}
	return "", nil
}
