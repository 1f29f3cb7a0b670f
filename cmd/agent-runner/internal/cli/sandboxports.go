package cli

import (
	"context"
	"errors"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/agent-runner/agent-runner/rpc"
)

func publishCommand(t *target) *cobra.Command {
	cmd := onPorts(t, "publish ID PORT...", "Make ports of a sandbox appear on this host's loopback, and print their addresses", func(c sandboxCall, p rpc.PortParams) error {
		if err := c.needDaemon("a port that outlasts this command"); err != nil {
			return err
		}
		published, err := c.Publish(c.ctx, p)
		if err != nil {
			return err
		}
		return printLine(published.Address)
	})
	cmd.Long = cmd.Short + ".\nOnly you can connect to them. Write HOSTPORT:PORT to choose the host's port."
	cmd.Example = "  agent-runner sandbox publish dev 5173\n  agent-runner sandbox publish dev 3000:5173"
	return cmd
}

func unpublishCommand(t *target) *cobra.Command {
	return onPorts(t, "unpublish ID PORT...", "Withdraw published ports, and cut their connections", func(c sandboxCall, p rpc.PortParams) error {
		_, err := c.Unpublish(c.ctx, p)
		return err
	})
}

// onPorts returns a command that acts on each port that follows a sandbox's id.
func onPorts(t *target, use, short string, act func(sandboxCall, rpc.PortParams) error) *cobra.Command {
	return onSandbox(t, use, short, func(c sandboxCall) error {
		var ports portFlags
		for _, text := range c.rest {
			if err := ports.Set(text); err != nil {
				return err
			}
		}
		return ports.each(c, act)
	})
}

// portFlags is a flag value that collects ports to publish.
type portFlags []rpc.PortParams

func (f *portFlags) add(flags *pflag.FlagSet) {
	flags.VarP(f, "publish", "p", "make this port of the sandbox appear on the host's loopback, for you alone (repeatable)")
}

func (*portFlags) Type() string   { return "[HOSTPORT:]PORT" }
func (*portFlags) String() string { return "" }

func (f *portFlags) Set(text string) error {
	colon := strings.LastIndex(text, ":")
	port, err := strconv.ParseUint(text[colon+1:], 10, 16)
	if err != nil || port == 0 {
		return hinted("for example: 5173, or 3000:5173", "%.80q is not [HOSTPORT:]PORT, with ports from 1 to 65535", text)
	}
	*f = append(*f, rpc.PortParams{Port: int(port), Listen: text[:max(colon, 0)]})
	return nil
}

func (f *portFlags) each(c sandboxCall, act func(sandboxCall, rpc.PortParams) error) error {
	for _, p := range *f {
		p.ID = c.id
		if err := act(c, p); err != nil {
			return err
		}
	}
	return nil
}

// publish says on stderr where each port is, since stdout has an id or a command's output.
func (f *portFlags) publish(c sandboxCall) error {
	return f.each(c, func(c sandboxCall, p rpc.PortParams) error {
		published, err := c.Publish(c.ctx, p)
		if err == nil {
			note("port %d is at %s", published.Port, published.Address)
		}
		return err
	})
}

// publishOfJob is like publish, for the sandbox of a job.
func (f *portFlags) publishOfJob(ctx context.Context, c *rpc.Client, id rpc.JobID) error {
	for _, p := range *f {
		published, err := c.PublishJobPort(ctx, rpc.JobPortParams{JobID: id, Port: p.Port, Listen: p.Listen})
		if e, ok := errors.AsType[*rpc.Error](err); ok && e.Code == rpc.CodeConflict && e.Details["field"] == "" { // The job has ended already.
			return nil
		}
		if err != nil {
			return err
		}
		note("port %d is at %s", published.Port, published.Address)
	}
	return nil
}

// streamPublishing runs a job, and publishes the ports before it passes on any output. It cancels a job whose port cannot be had.
func (f *portFlags) streamPublishing(ctx context.Context, c *rpc.Client, r *rpc.RunJobRequest, events rpc.Events) (*rpc.RunJobResult, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	started := events.Started
	events.Started = func(id rpc.JobID) {
		if err := f.publishOfJob(ctx, c, id); err != nil {
			cancel(err)
		}
		started(id)
	}
	result, err := c.Stream(ctx, r, events)
	if refusal, ok := errors.AsType[*rpc.Error](context.Cause(ctx)); ok {
		return nil, refusal
	}
	return result, err
}
