package e2b

import (
	"cmp"
	"math"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

// An identity is in every description of a sandbox.
type identity struct {
	SandboxID   rpc.SandboxID `json:"sandboxID"`
	TemplateID  string        `json:"templateID"`
	Alias       string        `json:"alias,omitzero"`
	ClientID    rpc.KeyID     `json:"clientID"`
	EnvdVersion string        `json:"envdVersion"`
	CPUCount    *int64        `json:"cpuCount"`
	MemoryMB    *int64        `json:"memoryMB"`
}

// access has what a client needs in order to reach a sandbox.
type access struct {
	Domain       string `json:"domain"`
	AccessToken  string `json:"envdAccessToken"`
	TrafficToken string `json:"trafficAccessToken"`
}

type connection struct {
	identity
	access
}

type summary struct {
	identity
	State      rpc.SandboxState  `json:"state"`
	StartedAt  time.Time         `json:"startedAt"`
	EndAt      time.Time         `json:"endAt"`
	DiskSizeMB *int64            `json:"diskSizeMB"`
	Metadata   map[string]string `json:"metadata"`
	// These are always null, since a paused sandbox is kept until it is killed.
	PausedRetention *int64     `json:"pausedRetentionSeconds"`
	PausedUntil     *time.Time `json:"expiresAt"`
}

type detail struct {
	summary
	access
	Internet *bool `json:"allowInternetAccess"`
	Network  struct {
		AllowPublicTraffic bool     `json:"allowPublicTraffic"`
		AllowOut           []string `json:"allowOut,omitzero"`
		DenyOut            []string `json:"denyOut,omitzero"`
	} `json:"network"`
	Lifecycle struct {
		AutoResume bool   `json:"autoResume"`
		OnTimeout  string `json:"onTimeout"`
	} `json:"lifecycle"`
}

func (c client) identityOf(b *sandbox) identity {
	return identity{b.ID, b.TemplateID, b.Alias, c.call.Caller.Key, envdVersion, b.Limits.CPUCount, b.Limits.MemoryMB}
}

func (x exchange) connectionTo(b *sandbox) connection {
	return connection{x.identityOf(b), access{x.domain(), x.accessToken(b.ID), x.trafficToken(b.ID)}}
}

// domain returns the name beneath which the client reaches each port of a sandbox.
func (x exchange) domain() string {
	c := x.api.Config()
	if c.E2B.Domain != "" {
		return c.E2B.Domain
	}
	if domain, isBeneath := strings.CutPrefix(x.r.Host, "api."); isBeneath {
		return domain
	}
	if _, port, err := net.SplitHostPort(x.r.Host); err == nil {
		return net.JoinHostPort(c.HTTP.SandboxDomain, port)
	}
	return c.HTTP.SandboxDomain
}

func (c client) summaryOf(b *sandbox) summary {
	return summary{
		identity: c.identityOf(b), State: b.state(), StartedAt: b.CreatedAt, EndAt: *cmp.Or(b.ExpiresAt, new(store.Now())),
		DiskSizeMB: b.Limits.DiskMB, Metadata: b.Metadata,
	}
}

func (x exchange) describe() error {
	b, err := x.load(x.r.Context(), x.id())
	if err != nil {
		return err
	}
	d := detail{summary: x.summaryOf(b), access: x.connectionTo(b).access, Internet: b.Reach.Internet}
	d.Network.AllowPublicTraffic, d.Network.AllowOut, d.Network.DenyOut = !b.Private, b.Reach.AllowOut, b.Reach.DenyOut
	d.Lifecycle.AutoResume, d.Lifecycle.OnTimeout = b.AutoResume, "pause"
	if b.OnExpiry == rpc.ExpiryDelete {
		d.Lifecycle.OnTimeout = "kill"
	}
	return reply(x, http.StatusOK, d)
}

// listRunning is the older list, which has no pages.
func (x exchange) listRunning() error {
	query, err := x.query("metadata")
	if err != nil {
		return err
	}
	query.Set("state", string(rpc.SandboxRunning))
	query.Set("limit", strconv.Itoa(math.MaxInt32))
	return x.replyList(query)
}

func (x exchange) list() error {
	query, err := x.query("metadata", "state", "startedAfter", "template", "order", "limit", "nextToken")
	if err != nil {
		return err
	}
	return x.replyList(query)
}

func (x exchange) replyList(query url.Values) error {
	metadata, errMetadata := metadataIn(query.Get("metadata"))
	isWanted, errFilter := filterOf(query)
	if err := cmp.Or(errMetadata, errFilter); err != nil {
		return err
	}
	found := map[position]summary{}
	for p := (rpc.SandboxListParams{Metadata: metadata, PageParams: rpc.PageParams{Limit: 1000}}); ; {
		page, err := ask[rpc.SandboxList](x.r.Context(), x.call, "sandbox.list", p)
		if err != nil {
			return err
		}
		for i := range page.Sandboxes {
			if b := sandboxOf(&page.Sandboxes[i]); b != nil && !b.isBeingKilled() && isWanted(b) {
				found[positionAt(b.CreatedAt, string(b.ID))] = x.summaryOf(b)
			}
		}
		if p.Cursor = page.NextCursor; p.Cursor == "" {
			return replyPage(x, query, found)
		}
	}
}

// metadataIn reads a filter. That is a query of its own, whose keys and values clients have escaped once more.
func metadataIn(text string) (map[string]string, error) {
	pairs, err := url.ParseQuery(text)
	metadata := map[string]string{}
	for escaped := range pairs {
		key, errKey := url.PathUnescape(escaped)
		value, errValue := url.PathUnescape(pairs.Get(escaped))
		metadata[key], err = value, cmp.Or(err, errKey, errValue)
	}
	if err != nil {
		return nil, fault.Invalid("metadata", "%v", err)
	}
	return metadata, nil
}

func filterOf(query url.Values) (isWanted func(*sandbox) bool, err error) {
	var states []rpc.SandboxState
	for name := range strings.FieldsFuncSeq(strings.Join(query["state"], ","), func(r rune) bool { return r == ',' }) {
		state := rpc.SandboxState(name)
		if err := request.Enum("state", &state, rpc.SandboxRunning, rpc.SandboxPaused); err != nil {
			return nil, err
		}
		states = append(states, state)
	}
	var since time.Time
	if query.Has("startedAfter") {
		if since, err = time.Parse(time.RFC3339, query.Get("startedAfter")); err != nil {
			return nil, fault.Invalid("startedAfter", "want a time such as 2030-01-02T15:04:05Z")
		}
	}
	template := query.Get("template")
	return func(b *sandbox) bool {
		return (states == nil || slices.Contains(states, b.state())) && !b.CreatedAt.Before(since) && (template == "" || template == b.TemplateID || template == b.Alias)
	}, nil
}
