package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/daemon"
	"github.com/agent-runner/agent-runner/internal/escape"
	"github.com/agent-runner/agent-runner/rpc"
)

func buildCommand(t *target) *cobra.Command {
	var flags buildFlags
	cmd := withJSON(connected(t.open, "build DIRECTORY", "Build an image from a Dockerfile, and print its digest", func(c plainCall) error {
		if err := flags.complete(c.id); err != nil {
			return err
		}
		ctx, stop := cancelOnSignals(c.ctx)
		defer stop()
		meter := newMeter()
		defer meter.finish()
		built, err := c.BuildImage(ctx, flags.params, flags.events(meter))
		if e, ok := errors.AsType[*rpc.Error](err); ok {
			e.Hint = withHostFlag(e.Hint)
			if flags.quiet {
				fmt.Fprint(os.Stderr, e.Details["stderr"])
			}
		}
		if err != nil {
			return err
		}
		for _, warning := range built.Warnings {
			note("%s", withHostFlag(warning))
		}
		if wantsJSON(c.cmd) {
			return writeJSON(os.Stdout, built)
		}
		return printLine(built.Digest)
	}))
	cmd.Long = "Build an image of your own from a Dockerfile. Each RUN is a recorded job, as root in a sandbox, with no network but\n" +
		"the hosts that you allow. By default each may take an hour, 4 GiB of memory and 20 GiB of disk. Steps are cached."
	cmd.Example = "  agent-runner image build -t app --allow-host deb.debian.org .\n  agent-runner image build -t app:test -f ci/Dockerfile --build-arg VERSION=3 ."
	flags.add(cmd)
	return cmd
}

// buildFlags make the parameters of image.build from the command line.
type buildFlags struct {
	params      rpc.ImageBuildParams
	file        string
	args, names []string
	policy      rpc.Policy
	secrets     secretFlags
	quiet       bool
}

func (f *buildFlags) add(cmd *cobra.Command) {
	p, flags := &f.params, cmd.Flags()
	flags.StringArrayVarP(&f.names, "tag", "t", nil, "the image's `name`, such as app or app:1 (required, repeatable)")
	flags.StringVarP(&f.file, "file", "f", "", "the Dockerfile, a `file`; - is stdin (default: DIRECTORY/Dockerfile)")
	flags.StringArrayVar(&f.args, "build-arg", nil, "set an ARG as `KEY=VALUE`, or pass on KEY from here (repeatable)")
	flags.StringVar(&p.Target, "target", "", "build the stage of this `name`, and not the last")
	flags.BoolVar(&p.NoCache, "no-cache", false, "run every step anew")
	flags.BoolVarP(&f.quiet, "quiet", "q", false, "show neither the steps nor their output")
	flags.StringArrayVar(&p.AllowSecretPaths, "allow-secret", nil, "copy the credentials that match a `glob` after all (repeatable)")
	f.secrets.add(cmd)
	addNetworkFlags(cmd, &f.policy)
	addLimitFlags(flags, &p.Limits)
	for _, limit := range flaggedLimits { // A build has defaults of its own.
		flags.Lookup(limit.name).Usage, _, _ = strings.Cut(limit.usage, " (default")
	}
	addProfileFlag(flags, &p.Backend)
	flags.StringVar((*string)(&p.Backend.Kind), "backend", "", "the `kind` of sandbox for RUN: container, or firecracker")
	choices(cmd, "backend", string(rpc.Container), string(rpc.Firecracker))
	must(cmd.MarkFlagRequired("tag"))
	cmd.ValidArgsFunction = cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs)
}

func (f *buildFlags) complete(dir string) (err error) {
	p := &f.params
	p.Name, p.OtherNames = f.names[0], f.names[1:]
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return hinted("name the directory that COPY takes from, such as .", "%s is no directory", dir)
	}
	if p.Path, err = filepath.Abs(dir); err == nil {
		p.Path, err = filepath.EvalSymlinks(p.Path)
	}
	if err := cmp.Or(err, checkText(p.Path), f.readFiles(dir)); err != nil {
		return err
	}
	p.Policy = rpc.NetworkPolicy{Network: f.policy.Network, AllowedHosts: f.policy.AllowedHosts}
	if p.Secrets, err = f.secrets.read(); err != nil {
		return err
	}
	if p.Args, err = parseSettings("--build-arg", f.args); err != nil {
		return err
	}
	for name, value := range p.Args {
		if daemon.IsToken(name, value) {
			return hinted("give it with --secret, which every RUN gets as a variable", "--build-arg %s: the value is a credential, and would be recorded", name)
		}
	}
	return nil
}

// readFiles reads the Dockerfile, and the list of what to ignore: its own, or else the directory's.
func (f *buildFlags) readFiles(dir string) (err error) {
	path, p := cmp.Or(f.file, filepath.Join(dir, "Dockerfile")), &f.params
	if p.Dockerfile, err = readInput(path); errors.Is(err, fs.ErrNotExist) {
		return hinted("--file names another", "there is no %s", path)
	} else if err != nil {
		return err
	}
	for _, ignores := range []string{path + ".dockerignore", filepath.Join(dir, ".dockerignore")} {
		if p.Dockerignore, err = readInput(ignores); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// events show a build on stderr, so that stdout has only its result.
func (f *buildFlags) events(meter *meter) rpc.Events {
	if f.quiet {
		return rpc.Events{}
	}
	return rpc.Events{
		Progress: func(p rpc.Progress) {
			if !strings.HasPrefix(p.Step, "line ") {
				meter.show(p)
				return
			}
			meter.finish()
			fmt.Fprintln(os.Stderr, escape.Text(p.Step))
		},
		Output: func(chunk rpc.OutputChunk) error {
			_, err := os.Stderr.Write(chunk.Data)
			return err
		},
	}
}
