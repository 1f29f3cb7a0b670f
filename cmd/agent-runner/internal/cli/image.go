package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

func imageCommand(t *target) *cobra.Command {
	cmd := group("image", "Build, pull and manage the images of the backends container and firecracker",
		"  agent-runner image build -t app --allow-host deb.debian.org .\n  agent-runner sandbox create dev --image app",
		buildCommand(t), commitCommand(t), pullCommand(t), listImagesCommand(t), exportCommand(t), removeImageCommand(t), importCommand(t), kernelCommand(t))
	cmd.Long = "Build, pull and manage the images of the backends container and firecracker. An image that you build is your own.\n" +
		"The operator, as root, imports images and guest kernels for everyone. A request that names none gets those\n" +
		"named \"default\". While none of a kind has that name, the next to be imported gets it."
	addHelperConfigFlag(cmd.PersistentFlags(), &t.HelperConfig)
	return cmd
}

func pullCommand(t *target) *cobra.Command {
	return withJSON(withoutFiles(connected(t.open, "pull REFERENCE", "Pull an image that the operator allows, or what its tag has moved to", func(c plainCall) error {
		ctx, stop := cancelOnSignals(c.ctx)
		defer stop()
		meter := newMeter()
		info, err := c.PullImage(ctx, rpc.ImagePullParams{Image: c.id}, rpc.Events{Progress: meter.show})
		meter.finish()
		return show(c.cmd, info, err, func(info *rpc.ImageInfo) [][]string { return describeAssets([]assets.Entry{entryOf(*info)}) })
	})))
}

func entryOf(i rpc.ImageInfo) assets.Entry {
	e := assets.Entry{Names: i.Names}
	e.Kind, e.Digest, e.SizeBytes, e.ImportedAt, e.Source = assets.Image, assets.Digest(i.Digest), i.SizeBytes, i.CreatedAt, "("+string(i.Origin)+")"
	return e
}

// isOperator reports whether a command works on the imported images and the kernels too.
func isOperator() bool { return os.Geteuid() == 0 }

// askForImages calls the runner that has the caller's images. The operator, who may have built and pulled none, needs no runner.
func (t *target) askForImages(ask func(*connection) error) (asked bool, _ error) {
	runner := *t
	store, _ := userStore()
	isNamed := t.socket != "" || t.StoreDir == "" && os.Getenv(socketVariable) != ""
	hasDaemon := isNamed || t.StoreDir == "" && t.ConfigFile == "" && !t.shapesSandboxes() && exists(rpc.DefaultSocket)
	if isOperator() && !hasDaemon && !isStore(cmp.Or(t.StoreDir, store)) {
		return false, nil
	}
	if isNamed { // That flag then only says where the imported images are.
		runner.HelperConfig = ""
	}
	c, err := runner.open()
	if err == nil {
		defer c.close()
		err = ask(c)
	}
	if code := rpc.CodeOf(err); isOperator() && err != nil && (code == "" || code == rpc.CodeBackendUnavailable) {
		note("the images that you have built or pulled are out of reach: %v", err)
		return false, nil
	}
	return true, err
}

// An imageListing is what `image list` prints. Entries are the operator's images and kernels, for root.
type imageListing struct {
	rpc.ImageList
	Entries []assets.Entry `json:"entries,omitzero"`
}

func listImagesCommand(t *target) *cobra.Command {
	return withJSON(&cobra.Command{
		Use: "list", Short: "List the images that you may use, and for root the kernels", Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) (errDamaged error) {
			listing := imageListing{ImageList: rpc.ImageList{Images: []rpc.ImageInfo{}}}
			if isOperator() {
				c, err := t.operatorAssets()
				if err != nil {
					return err
				}
				images, errImages := assets.In(c.AssetsDir, assets.Image).List()
				kernels, errKernels := assets.In(c.AssetsDir, assets.Kernel).List()
				listing.Entries, errDamaged = append(append([]assets.Entry{}, images...), kernels...), errors.Join(errImages, errKernels)
			}
			_, err := t.askForImages(func(c *connection) error {
				list, err := c.ListImages(cmd.Context())
				if err == nil {
					listing.ImageList = *list
				}
				return err
			})
			return errors.Join(show(cmd, listing, err, describeImages), errDamaged)
		},
	})
}

func describeImages(l imageListing) [][]string {
	var entries []assets.Entry
	for _, i := range l.Images {
		if i.Origin != rpc.ImageImported || !slices.ContainsFunc(l.Entries, func(e assets.Entry) bool { return string(e.Digest) == string(i.Digest) }) {
			entries = append(entries, entryOf(i))
		}
	}
	if l.UsedBytes > 0 {
		note("your images take %s of your %s", mebibytes(l.UsedBytes), mebibytes(l.QuotaBytes))
	}
	return describeAssets(append(entries, l.Entries...))
}

func removeImageCommand(t *target) *cobra.Command {
	var kernel, unused bool
	cmd := &cobra.Command{
		Use: "remove [NAME_OR_DIGEST...]", Short: "Remove images or kernels", Args: argumentsOf("remove [NAME...]"),
		Long: "Remove images that you have built or pulled. One that has other names too loses only this one. Root can also remove\n" +
			"imported images, and with --kernel kernels, each with all its names. Sandboxes and running jobs keep their image.\n" +
			"A job that ran on a removed image can be replayed again once the same image is imported or pulled.",
		RunE: func(cmd *cobra.Command, references []string) (status error) {
			if unused == (len(references) > 0) || unused && kernel {
				return hinted("usage: "+cmd.UseLine(), "name what to remove, or give --unused")
			}
			if unused {
				return t.removeImage(cmd.Context(), rpc.ImageRemoveParams{Unused: true})
			}
			for _, reference := range references {
				remove := func() error { return t.removeImage(cmd.Context(), rpc.ImageRemoveParams{Image: reference}) }
				if kernel {
					remove = func() error { return t.removeAsset(assets.Kernel, reference) }
				}
				if err := remove(); err != nil {
					report(err)
					status = exitStatus(1)
				}
			}
			return status
		},
	}
	cmd.Flags().BoolVar(&kernel, "kernel", false, "remove kernels, and not images")
	cmd.Flags().BoolVar(&unused, "unused", false, "remove your images that have lost their names, and the cached steps that no other has")
	return withoutFiles(cmd)
}

func (t *target) removeImage(ctx context.Context, p rpc.ImageRemoveParams) error {
	asked, err := t.askForImages(func(c *connection) error {
		removal, err := c.RemoveImage(ctx, p)
		if err != nil {
			return err
		}
		for _, digest := range removal.Removed {
			fmt.Println("removed", digest)
		}
		if removal.Untagged != "" {
			return printLine("untagged " + removal.Untagged)
		}
		return nil
	})
	if code := rpc.CodeOf(err); !p.Unused && isOperator() && (!asked || code == rpc.CodeNotFound || code == rpc.CodeUnauthorized) {
		return t.removeAsset(assets.Image, p.Image)
	}
	return err
}

func exportCommand(t *target) *cobra.Command {
	var output string
	cmd := withoutFiles(connected(t.open, "export IMAGE", "Write an image as an OCI archive", func(c plainCall) error {
		ctx, stop := cancelOnSignals(c.ctx)
		defer stop()
		write := func(w io.Writer) (string, error) {
			_, err := c.ExportImage(ctx, c.id, w)
			return output, err
		}
		if output != "-" { // The file is whole, or stays as it was.
			return atomicfs.Stream(filepath.Dir(output), write)
		}
		_, err := write(os.Stdout)
		return err
	}))
	cmd.Example = "  agent-runner image export app -o app.tar\n  agent-runner image export app | docker load"
	cmd.Flags().StringVarP(&output, "output", "o", "-", "the `file` to write; - is stdout")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if info, err := os.Lstat(output); output != "-" && err == nil && !info.Mode().IsRegular() {
			return hinted("redirect stdout instead", "--output %s is no regular file", output)
		}
		if output == "-" && term.IsTerminal(unix.Stdout) {
			return hinted("give --output, or redirect stdout", "an archive is not written to a terminal")
		}
		return nil
	}
	return cmd
}
