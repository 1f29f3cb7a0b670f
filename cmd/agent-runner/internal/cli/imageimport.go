package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/cmd/agent-runner/internal/kernelimport"
	"github.com/agent-runner/agent-runner/daemon"
	helperconfig "github.com/agent-runner/agent-runner/helper/config"
	"github.com/agent-runner/agent-runner/internal/assets"
)

func addHelperConfigFlag(flags *pflag.FlagSet, path *string) {
	flags.StringVar(path, "helper-config", "", "for root: the `file` with the profiles and assets_dir (default "+helperconfig.InstalledPath+")")
}

func (t *target) operatorConfig() (*helperconfig.Config, error) {
	if os.Geteuid() != 0 {
		return nil, hinted("use sudo; anyone can build an image, or pull one that the operator allows", "imported images and kernels are the operator's, and this takes root")
	}
	return helperconfig.Load(t.HelperConfig)
}

func addNameFlag(cmd *cobra.Command, names *[]string) {
	cmd.Flags().StringArrayVar(names, "name", nil, "a `name` for requests and profiles to use, which its last bearer loses (repeatable)")
}

// importAsset has add put an asset into the asset store, and prints it. A Ctrl-C leaves nothing behind.
func (t *target) importAsset(cmd *cobra.Command, kind assets.Kind, names []string, add func(context.Context, assets.Store) (*assets.Entry, error)) error {
	c, err := t.operatorConfig()
	if err != nil {
		return err
	}
	ctx, stop := cancelOnSignals(cmd.Context())
	defer stop()
	entry, err := add(ctx, assets.In(c.AssetsDir, kind))
	switch {
	case err != nil:
		return cmp.Or(context.Cause(ctx), err)
	case wantsJSON(cmd):
		return writeJSON(os.Stdout, entry)
	}
	if slices.Contains(entry.Names, assets.DefaultName) && !slices.Contains(names, assets.DefaultName) {
		note("this %s is named %s too, so a request that names none gets it", kind, assets.DefaultName)
	}
	if kind == assets.Kernel && !slices.ContainsFunc(entry.Names, func(name string) bool { return usesKernel(c, name) }) {
		note("no profile uses this kernel yet: name it in one, or add it with --name %s", assets.DefaultName)
	}
	return printTable(describeAssets([]assets.Entry{*entry}))
}

func usesKernel(c *helperconfig.Config, reference string) bool {
	for _, p := range c.Profiles {
		if p.Kernel == reference {
			return true
		}
	}
	return false
}

func importCommand(t *target) *cobra.Command {
	var names []string
	cmd := &cobra.Command{
		Use: "import SOURCE", Short: "Import an image", Args: argumentsOf("import SOURCE"),
		Long: "Import an image from a registry reference, an OCI layout, a `docker save` archive, a tar of a root\n" +
			"file system, or a directory. - is stdin. PATH:TAG picks one of several in a layout or archive. Unless --name says\n" +
			"otherwise, it is named after SOURCE.",
		Example: "  agent-runner image import python:3.13\n  agent-runner image import ./rootfs.tar.gz --name build",
		RunE: func(cmd *cobra.Command, args []string) error {
			source, name := args[0], args[0]
			if source == "-" {
				source = "/dev/stdin"
			}
			if exists(source) {
				source, _ = filepath.Abs(source) // On failure source is "", which the import refuses.
				name = filepath.Base(source)
			}
			if len(names) == 0 && assets.CheckName(name) == nil {
				names = []string{name}
			}
			return t.importAsset(cmd, assets.Image, names, func(ctx context.Context, store assets.Store) (*assets.Entry, error) {
				meter := newMeter()
				defer meter.finish()
				info, err := daemon.ImportImage(ctx, t.HelperConfig, source, names, meter.show)
				if err != nil {
					return nil, fmt.Errorf("import %s: %w", args[0], err)
				}
				added, err := store.Find(string(info.Digest))
				if err != nil {
					return nil, err
				}
				entry, err := store.Entry(added)
				return &entry, err
			})
		},
	}
	addNameFlag(cmd, &names)
	return withJSON(cmd)
}

func kernelCommand(t *target) *cobra.Command {
	var names []string
	cmd := &cobra.Command{
		Use: "kernel [SOURCE...]", Short: "Import a guest kernel, with the modules that a microVM needs",
		Long: "Import a guest kernel, with the modules that a microVM needs, from a distribution's packages, a\n" +
			"vmlinux or vmlinuz, or a directory of modules beside that. With no SOURCE it takes this host's own.",
		Example: "  agent-runner image kernel linux-image-*-cloud-amd64_*.deb\n  agent-runner image kernel ./vmlinux --name small",
		RunE: func(cmd *cobra.Command, sources []string) error {
			if len(sources) == 0 {
				var host unix.Utsname
				if err := unix.Uname(&host); err != nil {
					return err
				}
				if sources = []string{"/boot/vmlinuz-" + unix.ByteSliceToString(host.Release[:])}; !exists(sources[0]) {
					return hinted("name a kernel package, or a vmlinux", "this host's kernel is not at %s", sources[0])
				}
			}
			return t.importAsset(cmd, assets.Kernel, names, func(ctx context.Context, store assets.Store) (*assets.Entry, error) {
				return store.Add(strings.Join(sources, " "), names, func(dir string) (assets.Info, error) { return kernelimport.Build(ctx, sources, dir) })
			})
		},
	}
	addNameFlag(cmd, &names)
	return withJSON(cmd)
}

func describeAssets(entries []assets.Entry) [][]string {
	rows := [][]string{{"KIND", "DIGEST", "NAMES", "SIZE", "IMPORTED", "SOURCE"}}
	for _, e := range entries {
		rows = append(rows, []string{
			string(e.Kind), e.Digest.Short(), cmp.Or(strings.Join(e.Names, " "), "-"), mebibytes(e.SizeBytes),
			localTime(e.ImportedAt), e.Source,
		})
	}
	return rows
}

// operatorAssets returns the operator's configuration, once the images in its asset store have today's format.
func (t *target) operatorAssets() (*helperconfig.Config, error) {
	c, err := t.operatorConfig()
	if err == nil {
		if err := c.Layers().Migrate(); err != nil {
			report(err)
		}
	}
	return c, err
}

func (t *target) removeAsset(kind assets.Kind, reference string) error {
	c, err := t.operatorAssets()
	if err != nil {
		return err
	}
	store := assets.In(c.AssetsDir, kind)
	_, errDefault := store.Find(assets.DefaultName)
	digest, err := store.Remove(reference)
	if _, missing := errors.AsType[*assets.MissingError](err); missing {
		return hinted("see `agent-runner image list`; a kernel takes --kernel", "%v", err)
	} else if err != nil {
		return err
	}
	fmt.Println("removed", digest)
	if _, err := store.Find(assets.DefaultName); err != nil && errDefault == nil {
		note("no %s is named %s now: the next one that is imported will be", kind, assets.DefaultName)
	}
	return c.Layers().Collect()
}
