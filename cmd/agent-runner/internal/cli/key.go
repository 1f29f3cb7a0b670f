package cli

import (
	"cmp"
	"os"

	"github.com/spf13/cobra"

	"github.com/agent-runner/agent-runner/rpc"
)

func keyCommand(t *target) *cobra.Command {
	return group("key", "Manage the API keys for HTTP, as the operator",
		"  agent-runner key create ci --root /srv/projects\n  agent-runner key create playground --workspace demo",
		createKeyCommand(t), listKeysCommand(t),
		withoutFiles(connected(t.openExisting, "revoke ID", "Have a key refused from now on, and end its calls and jobs", func(c plainCall) error {
			_, err := c.RevokeKey(c.ctx, rpc.KeyID(c.id))
			return err
		})))
}

func createKeyCommand(t *target) *cobra.Command {
	var p rpc.KeyParams
	cmd := withoutFiles(connected(t.open, "create [NAME]", "Make a key, and print it: this once", func(c plainCall) (err error) {
		if p.Roots, err = absolute(p.Roots); err != nil {
			return err
		}
		p.Name, p.Owner = c.id, callerNamed(p.Owner)
		key, err := c.CreateKey(c.ctx, p)
		switch {
		case err != nil:
			return err
		case wantsJSON(c.cmd):
			return writeJSON(os.Stdout, key)
		case c.runner != nil:
			note("it is for a daemon on the store %s", c.address)
		}
		return printLine(key.Secret)
	}))
	cmd.Flags().StringVar((*string)(&p.Kind), "kind", "", "the key's `kind`: server (the default), public, or e2b for E2B's API")
	cmd.Flags().StringArrayVar(&p.Roots, "root", nil, "let a server key's jobs copy what is in this `directory` (repeatable)")
	cmd.Flags().StringVarP((*string)(&p.Workspace), "workspace", "w", "", "make a public key, for the workspace with this `id` alone")
	cmd.Flags().StringVar(&p.Owner, "owner", "", "the `user` or server key that has that workspace (default: you)")
	return withJSON(cmd)
}

func listKeysCommand(t *target) *cobra.Command {
	return withJSON(withoutFiles(connected(t.openExisting, "list", "List the keys", func(c plainCall) error {
		keys, _, err := collect(c.ctx, everything, c.ListKeys, func(l *rpc.KeyList) ([]rpc.Key, string) { return l.Keys, l.NextCursor })
		return show(c.cmd, &rpc.KeyList{Keys: keys}, err, describeKeys)
	})))
}

func describeKeys(list *rpc.KeyList) [][]string {
	rows := [][]string{{"KEY", "NAME", "CREATED", "STATE", "REACHES"}}
	for _, k := range list.Keys {
		state, reach := "active", commandLine(k.Roots)
		if k.RevokedAt != nil {
			state = "revoked"
		} else if k.Kind == "" {
			state = "damaged"
		}
		if k.Kind == rpc.KeyE2B {
			reach = "E2B's API"
		}
		if k.Workspace != "" {
			reach = "the workspace " + string(k.Workspace) + " of " + k.Owner
		}
		rows = append(rows, []string{string(k.ID), cmp.Or(k.Name, "-"), localTime(k.CreatedAt), state, cmp.Or(reach, "-")})
	}
	return rows
}
