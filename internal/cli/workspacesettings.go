package cli

import (
	"cmp"
	"maps"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/agent-runner/agent-runner/rpc"
)

// settingsFlags are those of workspace create and update.
type settingsFlags struct {
	set               *pflag.FlagSet
	quotaMB           *int64
	gitName, gitEmail string
	commands          []string
	env, unset        []string
	limits            limitFlags
	backend           rpc.Backend
}

func (f *settingsFlags) add(cmd *cobra.Command) {
	f.set = cmd.Flags()
	f.set.Var(number{&f.quotaMB}, "quota-mb", "the room for its files and $HOME (default 5120)")
	f.set.StringVar(&f.gitName, "git-name", "", "the `name` that commits")
	f.set.StringVar(&f.gitEmail, "git-email", "", "the `address` that commits")
	f.set.StringSliceVar(&f.commands, "allow-command", nil, "the `programs` that may run; * is any (default @dev)")
	f.set.StringArrayVarP(&f.env, "env", "e", nil, "set a variable as `KEY=VALUE`, or pass on KEY from here (repeatable)")
	if cmd.Name() == "update" {
		f.set.StringArrayVar(&f.unset, "unset", nil, "remove the variable `KEY` (repeatable)")
	}
	f.limits.add(f.set)
	addBackendFlags(cmd, &f.backend)
}

// over returns the settings that the flags change, each with what old has beside that.
func (f *settingsFlags) over(old rpc.WorkspaceSettings) (rpc.WorkspaceSettings, error) {
	s := rpc.WorkspaceSettings{QuotaMB: f.quotaMB}
	if f.set.Changed("git-name") {
		s.GitName = &f.gitName
	}
	if f.set.Changed("git-email") {
		s.GitEmail = &f.gitEmail
	}
	if f.set.Changed("allow-command") {
		s.Policy = cmp.Or(old.Policy, &rpc.Policy{})
		s.Policy.AllowedCommands = f.commands
	}
	if limits := cmp.Or(old.Limits, &rpc.Limits{}); f.limits.layOver(limits) {
		s.Limits = limits
	}
	if f.backend != (rpc.Backend{}) {
		s.Backend = &rpc.Backend{Kind: cmp.Or(f.backend.Kind, cmp.Or(old.Backend, &f.backend).Kind), Profile: f.backend.Profile}
	}
	env, err := parseEnv(f.env)
	if len(env)+len(f.unset) > 0 {
		s.Env = map[string]string{}
		maps.Copy(s.Env, old.Env)
		maps.Copy(s.Env, env)
		for _, key := range f.unset {
			delete(s.Env, key)
		}
	}
	return s, cmp.Or(err, checkText(f.gitName, f.gitEmail))
}
