package e2b

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/daemon/internal/egress/hosts"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// everywhere is how a client says all traffic.
const everywhere = "0.0.0.0/0"

// A reach is what a client asks that its sandbox may connect to.
type reach struct {
	Internet *bool    `json:"allow_internet_access,omitzero"`
	AllowOut []string `json:"allowOut,omitzero"`
	DenyOut  []string `json:"denyOut,omitzero"`
}

// egressOptions are the ways out that we lack.
type egressOptions struct {
	Rules       lacking `json:"rules"`
	EgressProxy lacking `json:"egressProxy"`
	DNSServers  lacking `json:"dnsServers"`
}

func (o *egressOptions) check() error {
	return refuseGiven(map[string]lacking{"network.rules": o.Rules, "network.egressProxy": o.EgressProxy, "network.dnsServers": o.DNSServers})
}

type newNetwork struct {
	AllowOut             []string `json:"allowOut"`
	DenyOut              []string `json:"denyOut"`
	AllowPublicTraffic   *bool    `json:"allowPublicTraffic"`
	ExposeLocalhostPorts *bool    `json:"exposeLocalhostPorts"`
	MaskRequestHost      lacking  `json:"maskRequestHost"`
	HTTPSPorts           lacking  `json:"httpsPorts"`
	egressOptions
}

func (n *newNetwork) check() error {
	if isFalse(n.ExposeLocalhostPorts) {
		return unsupported("network.exposeLocalhostPorts = false", "a sandbox has only its loopback; set allowPublicTraffic to false")
	}
	return cmp.Or(n.egressOptions.check(), refuseGiven(map[string]lacking{"network.maskRequestHost": n.MaskRequestHost, "network.httpsPorts": n.HTTPSPorts}))
}

// policy returns the network for a reach. The internet means the operator's list, and no host outside that can be named.
func (r reach) policy(c *config.E2B) (rpc.NetworkPolicy, error) {
	isBeside := func(entry string) bool { return entry == "::/0" && slices.Contains(r.DenyOut, everywhere) } // An allowlist cannot leave out IPv6 alone.
	if i := slices.IndexFunc(r.DenyOut, func(entry string) bool { return entry != everywhere && !isBeside(entry) }); i >= 0 {
		return rpc.NetworkPolicy{}, unsupported(fmt.Sprintf("%.80q in network.denyOut", r.DenyOut[i]), "deny "+everywhere+", and name the hosts to allow")
	}
	offered, hasInternet := hosts.ParseList(c.AllowedHosts), !isFalse(r.Internet) && !slices.Contains(r.DenyOut, everywhere)
	var allowed []string
	for _, entry := range r.AllowOut {
		if entry == everywhere {
			hasInternet = true
			continue
		}
		switch p, err := hosts.Parse(strings.TrimSuffix(entry, "/32")); {
		case err != nil:
			return rpc.NetworkPolicy{}, fault.Invalid("network.allowOut", "%.80q %v", entry, err)
		case p.IsRange():
			return rpc.NetworkPolicy{}, unsupported(fmt.Sprintf("the range %q in network.allowOut", p), "name each host or address")
		case !offered.Overlaps(p):
			return rpc.NetworkPolicy{}, fault.New(rpc.CodeNetworkDenied, "the operator can add it there", "%q is not within the operator's [e2b] allowed_hosts", p)
		default:
			allowed = append(allowed, common(offered, p)...)
		}
	}
	if hasInternet {
		allowed = append(allowed, c.AllowedHosts...)
	}
	if len(allowed) == 0 {
		return rpc.NetworkPolicy{Network: rpc.NetworkDisabled}, nil
	}
	slices.Sort(allowed)
	return rpc.NetworkPolicy{Network: rpc.NetworkAllowlist, AllowedHosts: slices.Compact(allowed)}, nil
}

// common returns the entries that both a list and a pattern allow. A client cannot name a port, and the operator may have.
func common(offered hosts.List, asked hosts.Pattern) (entries []string) {
	for _, offer := range offered {
		onItsPort := hosts.Pattern{Host: asked.Host, Port: cmp.Or(asked.Port, offer.Port)}
		if (hosts.List{offer}).Covers(onItsPort) {
			entries = append(entries, onItsPort.String())
		} else if (hosts.List{asked}).Covers(offer) {
			entries = append(entries, offer.String())
		}
	}
	return entries
}

func (x exchange) updateNetwork() error {
	p, err := fromBody[struct {
		reach
		egressOptions
	}](x)
	if err != nil {
		return err
	}
	network, err := p.policy(&x.api.Config().E2B)
	if err := cmp.Or(p.check(), err); err != nil {
		return err
	}
	return x.noContent(x.change(x.r.Context(), x.id(), func(b *sandbox) error {
		b.Reach = p.reach
		return tell(x.r.Context(), x.call, "sandbox.update", rpc.SandboxUpdateParams{ID: b.ID, Policy: &network, Metadata: b.with(b.Metadata)})
	}))
}
