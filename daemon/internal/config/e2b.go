package config

import (
	"cmp"
	"fmt"
	"net"
	"strconv"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/rpc"
)

// E2B says what the clients of E2B's API get.
type E2B struct {
	// DefaultImage is the image of the template "base".
	DefaultImage string `toml:"default_image"`
	// Backend runs the sandboxes that have an image, and the steps of builds.
	Backend rpc.BackendKind `toml:"backend"`
	// Domain, with or without a port, is the name beneath which each port of each sandbox has a host of its own.
	Domain string `toml:"domain"`
	// AllowedHosts are what a client gets that asks for the internet.
	AllowedHosts []string `toml:"allowed_hosts"`
}

func (c *Config) checkE2B() error {
	e := &c.E2B
	if err := cmp.Or(
		request.Enum("e2b.backend", &e.Backend, rpc.Container, rpc.Firecracker), request.CheckImage("e2b.default_image", e.DefaultImage),
		request.NormalizeHosts("e2b.allowed_hosts", e.AllowedHosts),
	); err != nil {
		return err
	}
	e.Domain = strings.ToLower(e.Domain)
	if e.Domain != "" && !isDomain(e.Domain) {
		return fmt.Errorf(`e2b.domain: %q is not a host name, such as "sandboxes.example.net" or "localhost:3000"`, e.Domain)
	}
	ceiling := hosts.ParseList(c.Network.AllowedHosts)
	for _, p := range hosts.ParseList(e.AllowedHosts) {
		switch {
		case p.IsRange():
			return fmt.Errorf("e2b.allowed_hosts: %q is a range; name each host or address", p)
		case p.Host == hosts.AnyPublic && c.Autonomy.Level == Supervised:
			return fmt.Errorf(`e2b.allowed_hosts: %q needs autonomy.level = "full"`, p)
		case !ceiling.Covers(p):
			return fmt.Errorf("e2b.allowed_hosts: %q is not within network.allowed_hosts", p)
		}
	}
	return nil
}

func isDomain(text string) bool {
	name, port, err := net.SplitHostPort(text)
	if err != nil {
		name, port = text, "443"
	}
	_, isName := hosts.Name(name)
	number, errPort := strconv.ParseUint(port, 10, 16)
	return isName && errPort == nil && number > 0
}
