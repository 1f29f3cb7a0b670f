package cli

import (
	"errors"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/cron"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/rpc"
)

var flaggedLimits = []struct {
	name, usage string
	isDuration  bool
	field       func(*rpc.Limits) **int64
}{
	{"timeout", "kill a command after this long, such as 90s or 10m (default 2m)", true, func(l *rpc.Limits) **int64 { return &l.TimeoutMS }},
	{"cpu-time", "kill a command after this much CPU time", true, func(l *rpc.Limits) **int64 { return &l.CPUTimeMS }},
	{"memory-mb", "the memory limit (default 1024)", false, func(l *rpc.Limits) **int64 { return &l.MemoryMB }},
	{"cpu-count", "the CPUs' worth of time (default 2)", false, func(l *rpc.Limits) **int64 { return &l.CPUCount }},
	{"max-processes", "the most processes and threads (default 1024)", false, func(l *rpc.Limits) **int64 { return &l.MaxProcesses }},
	{"max-open-files", "the most open files of a process (default 4096)", false, func(l *rpc.Limits) **int64 { return &l.MaxOpenFiles }},
	{"disk-mb", "the disk limit (default 5120)", false, func(l *rpc.Limits) **int64 { return &l.DiskMB }},
}

// addLimitFlags adds the flags that set fields of limits. The other fields stay nil.
func addLimitFlags(flags *pflag.FlagSet, limits *rpc.Limits) {
	for _, limit := range flaggedLimits {
		var value pflag.Value = number{limit.field(limits)}
		if limit.isDuration {
			value = milliseconds{limit.field(limits)}
		}
		flags.Var(value, limit.name, limit.usage)
	}
}

// A number is a flag value for a limit, which stays nil unless the flag is given.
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

// milliseconds is a flag value for a duration, which stays nil unless the flag is given. As in timeout(1), a bare
// number means seconds, and the suffix d means days.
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

// A toggle is a flag value for a setting that stays nil unless the flag is given.
type toggle struct{ setting **bool }

func (toggle) Type() string   { return "bool" }
func (toggle) String() string { return "" }

func (t toggle) Set(text string) error {
	value, err := strconv.ParseBool(text)
	if err != nil {
		return errors.New("want true or false")
	}
	*t.setting = &value
	return nil
}

func addScreenFlag(flags *pflag.FlagSet, p *rpc.Policy, usage string) {
	flags.VarPF(toggle{&p.Screen}, "screen", "", usage).NoOptDefVal = "true"
}

func addNetworkFlags(cmd *cobra.Command, p *rpc.Policy) {
	cmd.Flags().StringSliceVar(&p.AllowedHosts, "allow-host", nil, "let jobs reach these `hosts`, such as pypi.org, *.example.org or 127.0.0.1:5432")
	cmd.Flags().StringVar((*string)(&p.Network), "network", "", "disabled, allowlist, or enabled for any public host")
	choices(cmd, "network", string(rpc.NetworkDisabled), string(rpc.NetworkAllowlist), string(rpc.NetworkEnabled))
}

// secretFlags hold the names of variables in this process's environment. A secret's value is never on the command line,
// where any user could read it.
type secretFlags []string

func (f *secretFlags) add(cmd *cobra.Command) {
	cmd.Flags().StringArrayVar((*[]string)(f), "secret", nil,
		"give the job our variable `NAME`, unrecorded; with NAME@HOST,... it is only sent to those, in HTTPS headers (repeatable)")
}

// addForValues adds --secret to a command whose request already names its secrets, and lacks only their values.
func (f *secretFlags) addForValues(cmd *cobra.Command) {
	cmd.Flags().StringArrayVar((*[]string)(f), "secret", nil, "take the value of the job's secret `NAME` from our variable of that name (repeatable)")
}

func (f *secretFlags) read() (secrets []rpc.Secret, _ error) {
	for _, text := range *f {
		name, hosts, bound := strings.Cut(text, "@")
		value, err := secretFrom("--secret", name)
		if err != nil {
			return nil, err
		}
		s := rpc.Secret{Env: name, Value: value}
		if bound {
			s.Hosts = strings.Split(hosts, ",")
		}
		secrets = append(secrets, s)
	}
	return secrets, nil
}

// applyTo fills in the values of a request's secrets, and adds the secrets that the request lacks.
func (f *secretFlags) applyTo(r *rpc.RunJobRequest) error {
	secrets, err := f.read()
	for _, s := range secrets {
		if i := slices.IndexFunc(r.Secrets, func(own rpc.Secret) bool { return own.Env == s.Env }); i >= 0 {
			r.Secrets[i].Value = s.Value
		} else {
			r.Secrets = append(r.Secrets, s)
		}
	}
	return err
}

// secretFrom returns the value of the environment variable name. Its errors never quote name, in case the user passed
// the secret itself by mistake.
func secretFrom(flag, name string) (string, error) {
	value := os.Getenv(name)
	switch {
	case value == "":
		return "", hinted("export the variable, and give its name alone", "%s names no variable that has a value here", flag)
	case checkText(value) != nil:
		return "", fmt.Errorf("%s: the value is not UTF-8", flag)
	}
	return value, nil
}

func addProfileFlag(flags *pflag.FlagSet, backend *rpc.Backend) {
	flags.StringVar(&backend.Profile, "profile", "", "the `name` of an operator's profile, for container and firecracker")
}

func addBackendFlags(cmd *cobra.Command, backend *rpc.Backend) {
	addProfileFlag(cmd.Flags(), backend)
	cmd.Flags().StringVar(&backend.Image, "image", "", "run on this `image`: a name, a digest or a registry's reference (the default backend is then container)")
	cmd.Flags().StringVar((*string)(&backend.Kind), "backend", "", "the `kind` of sandbox: local_process, container or firecracker")
	choices(cmd, "backend", string(rpc.LocalProcess), string(rpc.Container), string(rpc.Firecracker))
}

// addCopyFlags adds the flags that choose what is copied from a directory.
func addCopyFlags(flags *pflag.FlagSet, w *rpc.Workspace) {
	flags.StringArrayVar(&w.Include, "include", nil, "copy only what matches a `glob` (repeatable)")
	flags.StringArrayVar(&w.Exclude, "exclude", nil, "leave out what matches a `glob` (repeatable)")
	flags.StringArrayVar(&w.AllowSecretPaths, "allow-secret", nil, "copy the credentials that match a `glob` after all (repeatable)")
}

// checkNotHome refuses to copy a home directory. The runner checks too, but a daemon does not know this $HOME.
func checkNotHome(dir string, include []string) error {
	if fstree.CheckNotHome(dir, include) != nil {
		return hinted("change to a project's directory, or name what to copy with --include", "%s is not copied, as it is a home directory or holds one", dir)
	}
	return nil
}

func addEnvFlag(flags *pflag.FlagSet, settings *[]string) {
	flags.StringArrayVarP(settings, "env", "e", nil, "set a variable as `KEY=VALUE`, or pass on KEY from here (repeatable)")
}

// parseEnv reads the values of --env.
func parseEnv(settings []string) (map[string]string, error) { return parseSettings("--env", settings) }

// parseSettings reads the values of a flag that takes KEY=VALUE, or a KEY from this process's environment.
func parseSettings(flag string, settings []string) (map[string]string, error) {
	env := map[string]string{}
	for _, setting := range settings {
		key, value, given := strings.Cut(setting, "=")
		if !given {
			if value, given = os.LookupEnv(key); !given {
				return nil, fmt.Errorf("%s %s: there is no such variable here", flag, key)
			}
		}
		if err := checkText(key, value); err != nil {
			return nil, err
		}
		env[key] = value
	}
	return env, nil
}

// checkText returns an error for a text that is not UTF-8, which JSON would alter.
func checkText(texts ...string) error {
	for _, text := range texts {
		if !utf8.ValidString(text) {
			return hinted("pass such bytes on stdin or in a file", "%q is not UTF-8", text)
		}
	}
	return nil
}

func choices(cmd *cobra.Command, flag string, values ...string) {
	must(cmd.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(values, cobra.ShellCompDirectiveNoFileComp)))
}

// absolute returns the absolute form of each path, or an error if one is not an existing directory.
func absolute(paths []string) (all []string, _ error) {
	for _, path := range paths {
		if info, err := os.Stat(path); err != nil {
			return nil, err
		} else if !info.IsDir() {
			return nil, hinted("", "%s is not a directory", path)
		}
		path, err := filepath.Abs(path)
		if err != nil {
			return nil, err
		}
		all = append(all, path)
	}
	return all, nil
}

// callerNamed turns a user's name into the uid by which the runner knows it.
func callerNamed(name string) string {
	if u, err := user.Lookup(name); err == nil {
		return u.Uid
	}
	return name
}

// parseTime parses the value of a flag as a date or time. A value without an offset is in the time zone tz.
func parseTime(flag, text, tz string) (time.Time, error) {
	zone, err := cron.Zone(tz)
	if err != nil {
		return time.Time{}, err
	}
	tidy := strings.Replace(strings.ToUpper(strings.TrimSpace(text)), " ", "T", 1)
	for _, layout := range []string{"2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if t, err := time.Parse(layout+"Z07:00", tidy); err == nil {
			return t, nil
		}
		if t, err := time.Parse(layout, tidy); err == nil {
			return cron.InZone(t, zone), nil
		}
	}
	return time.Time{}, hinted("write it as 2030-01-31T09:00:00Z, or as '2030-01-31 09:00'", "%s: %.80q is not a time", flag, text)
}

func must(err error) {
	if err != nil {
		panic(err) // A flag's name is misspelt in this package.
	}
}

func addOutFlag(cmd *cobra.Command, path *string) {
	cmd.Flags().StringVar(path, "out", "", "write the result to this `file` too")
}

// checkWritable detects a bad --out before the job runs, without creating a file that the snapshot could take.
func checkWritable(path string) error {
	if path == "" {
		return nil
	}
	err := sys.Access(path, unix.W_OK)
	if info, statErr := os.Stat(path); statErr == nil && info.IsDir() {
		err = unix.EISDIR
	} else if errors.Is(err, unix.ENOENT) {
		err = sys.Access(filepath.Dir(path), unix.W_OK)
	}
	if err != nil {
		return fmt.Errorf("--out %s: %w", path, err)
	}
	return nil
}

func saveResult(result *rpc.RunJobResult, path string) error {
	if path == "" {
		return nil
	}
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(writeJSON(f, result), f.Close())
}
