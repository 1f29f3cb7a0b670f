package cli

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/rpc"
	"github.com/spf13/pflag"
)

// execFlags build a request from the command line.
type execFlags struct {
	request  rpc.RunJobRequest
	dir, out string
	empty    bool
	readOnly bool
	env      []string
	require  []string
	// in is the job in whose sandbox to run, or empty.
	in                         rpc.JobID
	shell, interactive, detach bool
}

func (f *execFlags) add(cmd *cobra.Command) {
	r, flags := &f.request, cmd.Flags()
	flags.SetInterspersed(false) // what follows the program is the program's
	flags.BoolVarP(&f.shell, "shell", "c", false, "the one argument is a command string, for bash")
	flags.BoolVarP(&r.Command.TTY, "tty", "t", false, "give the command a terminal")
	flags.BoolVarP(&f.interactive, "interactive", "i", false, "keep stdin open, which without --detach it always is")
	flags.BoolVarP(&f.detach, "detach", "d", false, "leave the job with the daemon, and print its id")
	flags.StringVar((*string)(&f.in), "in", "", "run beside the running job of this `id`, in its sandbox")
	flags.StringVarP(&f.dir, "dir", "C", ".", "the `folder` to copy")
	flags.BoolVar(&f.empty, "no-workspace", false, "start in an empty folder")
	flags.StringArrayVar(&r.Workspace.Include, "include", nil, "copy only what matches a `glob` (repeatable)")
	flags.StringArrayVar(&r.Workspace.Exclude, "exclude", nil, "leave out what matches a `glob` (repeatable)")
	flags.StringArrayVar(&r.Workspace.AllowSecretPaths, "allow-secret", nil, "copy the secret paths that match a `glob` after all (repeatable)")
	flags.StringVar(&r.Command.Cwd, "cwd", "", "the working `folder`, inside the copy")
	flags.StringArrayVarP(&f.env, "env", "e", nil, "set a variable as `KEY=VALUE`, or pass on KEY from here (repeatable)")
	flags.BoolVar(&f.readOnly, "read-only", false, "make the copy read-only")
	flags.StringArrayVar(&r.Policy.ArtifactGlobs, "artifact", nil, "keep the files that match a `glob` in the record (repeatable)")
	flags.StringSliceVar(&f.require, "require", nil, "do not run unless these `keys` of isolation are enforced in full")
	flags.StringVar((*string)(&r.JobID), "job-id", "", "name the job")
	flags.Var(milliseconds{&r.Limits.TimeoutMS}, "timeout", "kill the command after this long, such as 90s or 10m (default 2m)")
	flags.Var(milliseconds{&r.Limits.CPUTimeMS}, "cpu-time", "kill the command after this much CPU time")
	flags.Var(number{&r.Limits.MemoryMB}, "memory-mb", "the memory limit (default 1024)")
	flags.Var(number{&r.Limits.CPUCount}, "cpu-count", "the CPUs' worth of time (default 2)")
	flags.Var(number{&r.Limits.MaxProcesses}, "max-processes", "the most processes and threads (default 1024)")
	flags.Var(number{&r.Limits.MaxOpenFiles}, "max-open-files", "the most open files of a process (default 4096)")
	flags.Var(number{&r.Limits.DiskMB}, "disk-mb", "the disk limit (default 5120)")
	addBackendFlags(cmd, &r.Backend)
	addOutFlag(cmd, &f.out)
	must(cmd.MarkFlagDirname("dir"))
}

func (f *execFlags) build(argv []string) (_ *rpc.RunJobRequest, err error) {
	r := &f.request
	r.Command.Argv, r.Command.Interactive = argv, f.interactive || !f.detach && !stdinIsNull()
	if f.shell {
		if len(argv) != 1 {
			return nil, hinted("quote it: agent-runner exec -c 'make && make test'", "--shell takes one command string, not %d words", len(argv))
		}
		r.Command.Argv, r.Command.Shell = nil, argv[0]
	}
	if r.Command.TTY {
		r.Command.Interactive = true
		r.Command.Rows, r.Command.Cols = terminalSize()
	}
	r.Policy.AllowedCommands, r.Policy.AllowShell = []string{rpc.AnyCommand}, true
	if !f.empty && f.in == "" {
		if info, err := os.Stat(f.dir); err != nil || !info.IsDir() {
			return nil, fmt.Errorf("--dir %s: there is no such folder", f.dir)
		}
		r.Workspace.DefaultExcludes = rpc.ExcludeSecrets
		if r.Workspace.Path, err = filepath.Abs(f.dir); err != nil {
			return nil, err
		}
	}
	if f.readOnly {
		r.Policy.WritePolicy = rpc.WriteReadOnly
	}
	for _, key := range f.require {
		r.Policy.Require = append(r.Policy.Require, rpc.IsolationKey(key))
	}
	texts := append([]string{r.Workspace.Path, r.Command.Cwd}, argv...)
	r.Command.Env = map[string]string{}
	for _, setting := range f.env {
		key, value, given := strings.Cut(setting, "=")
		if !given {
			if value, given = os.LookupEnv(key); !given {
				return nil, fmt.Errorf("--env %s: there is no such variable here", key)
			}
		}
		r.Command.Env[key], r.Policy.AllowedEnv = value, append(r.Policy.AllowedEnv, key)
		texts = append(texts, key, value)
	}
	for _, text := range texts {
		if !utf8.ValidString(text) { // JSON would change it
			return nil, hinted("pass such bytes on stdin or in a file", "%q is not UTF-8", text)
		}
	}
	ensureID(r)
	return r, nil
}

// checkCombination refuses the flags that would have no effect.
func (f *execFlags) checkCombination(cmd *cobra.Command) (err error) {
	ofCommand := []string{"in", "shell", "tty", "interactive", "cwd", "env", "timeout", "out", "socket"}
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		switch {
		case f.in != "" && !slices.Contains(ofCommand, flag.Name):
			err = hinted("the running job has settled that", "--%s does not go with --in", flag.Name)
		case f.detach && flag.Name == "out":
			err = hinted("`agent-runner show` prints the result later", "--out does not go with --detach")
		}
	})
	return err
}

func stdinIsNull() bool {
	stdin, errStdin := os.Stdin.Stat()
	null, errNull := os.Stat(os.DevNull)
	return errStdin != nil || errNull == nil && os.SameFile(stdin, null)
}

// number is a flag for a limit, which stays nil unless given.
type number struct{ limit **int64 }

func (number) Type() string   { return "N" }
func (number) String() string { return "" }

func (n number) Set(text string) error {
	value, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return errors.New("want a whole number")
	}
	*n.limit = &value
	return nil
}

// milliseconds is the same for a duration. As for timeout(1), a bare number is seconds, and d is days.
type milliseconds struct{ limit **int64 }

func (milliseconds) Type() string   { return "duration" }
func (milliseconds) String() string { return "" }

func (m milliseconds) Set(text string) error {
	d, err := time.ParseDuration(text)
	if days, ok := strings.CutSuffix(text, "d"); ok {
		d, err = time.ParseDuration(days + "h")
		d *= 24
	}
	if err != nil {
		if d, err = time.ParseDuration(text + "s"); err != nil {
			return errors.New("want a duration such as 90s or 10m")
		}
	}
	*m.limit = new(d.Milliseconds())
	return nil
}
