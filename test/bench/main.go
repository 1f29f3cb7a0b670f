// Command bench measures agent-runner and its baselines in turns, in one run, and
// prints medians, p99 and ratios. `make bench` builds and runs it, as root.
// With -against it compares two builds instead. docs/performance.md explains each row.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"syscall"

	"github.com/agent-runner/agent-runner/internal/fstree"
)

// A bench is what a measurement works with: one build's programs, and a directory that all measurements share.
type bench struct {
	bin, dir string
	report   report
}

type measurement struct {
	name string
	run  func(*bench, context.Context, *service) error
}

// take runs the measurement on the programs in bin, with new services.
func (m measurement) take(ctx context.Context, bin, dir string) (report, error) {
	b := &bench{bin: bin, dir: dir}
	err := b.withService(ctx, func(s *service) error { return m.run(b, ctx, s) })
	return b.report, err
}

var measurements = []measurement{
	{"latency", (*bench).latency},
	{"throughput", (*bench).throughput},
	{"tree", (*bench).knownTree},
	{"first", (*bench).firstTree},
	{"files", (*bench).moreFiles},
	{"runs", (*bench).moreRuns},
	{"embedded", (*bench).embedded},
	{"output", (*bench).output},
	{"download", (*bench).download},
	{"compile", (*bench).compile},
	{"idle", (*bench).idle},
	{"sandboxes", (*bench).idleSandboxes},
	{"forks", (*bench).forks},
	{"chain", (*bench).longChain},
	{"images", (*bench).imageSize},
	{"layers", (*bench).sharedBase},
}

func main() {
	bin := flag.String("bin", "bin", "the `directory` of the programs")
	only := flag.String("only", "", "a `regexp` for the measurements to take")
	against := flag.String("against", "", "the `directory` of another build's programs, to compare with")
	rounds := flag.Uint("rounds", 3, "with -against, how often each build takes each measurement")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, *bin, *against, *only, max(*rounds, 1))
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, bin, against, only string, rounds uint) (err error) {
	wanted, err := regexp.Compile(only)
	if err != nil {
		return err
	}
	if os.Geteuid() != 0 {
		return errors.New("it needs root, to start the helper")
	}
	for _, program := range []string{"bwrap", "git", "cc", "go", "curl"} {
		if _, err := exec.LookPath(program); err != nil {
			return fmt.Errorf("it needs %s on PATH", program)
		}
	}
	dir, err := os.MkdirTemp("", "bench-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, fstree.Remove(dir)) }()
	ours, other := filepath.Join(dir, "ours"), filepath.Join(dir, "other")
	if err := errors.Join(os.Chmod(dir, 0o755), copyPrograms(ctx, bin, ours)); err != nil {
		return err
	}
	heading, measure := reportHeading, func(m measurement) error {
		r, err := m.take(ctx, ours, dir)
		r.print()
		return err
	}
	if against != "" {
		if err := copyPrograms(ctx, against, other); err != nil {
			return err
		}
		heading, measure = comparisonHeading, func(m measurement) error { return m.compare(ctx, [2]string{ours, other}, dir, rounds) }
	}
	fmt.Println(heading)
	for _, m := range measurements {
		if wanted.MatchString(m.name) {
			if err := measure(m); err != nil {
				return fmt.Errorf("%s: %w", m.name, err)
			}
		}
	}
	return nil
}

// copyPrograms puts a build where the daemon's user can reach it, which may not be so of the repository.
func copyPrograms(ctx context.Context, from, to string) error {
	programs, _ := filepath.Glob(filepath.Join(from, "agent-runner*"))
	if len(programs) == 0 {
		return fmt.Errorf("%s has none of our programs", from)
	}
	return command(ctx, "", append([]string{"install", "-D", "-t", to}, programs...)...)
}

// command runs a program with its standard streams on /dev/null, which adds nothing to its time.
func command(ctx context.Context, dir string, argv ...string) error {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Dir = dir
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s: %w", cmd, err)
	}
	return nil
}
