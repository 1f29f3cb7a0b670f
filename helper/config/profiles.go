package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
)

const (
	// maxProfiles keeps the list of profiles within one message.
	maxProfiles = 128
	// maxBootArgs leaves room for the helper's and Firecracker's own arguments in the kernel's 2,048 bytes.
	maxBootArgs = 1024
)

// A Profile is what the operator offers under a name, to the backends container
// and firecracker. The zero value has every default.
type Profile struct {
	// Image and Kernel are names or digests.
	Image  string `toml:"image"`
	Kernel string `toml:"kernel"`
	// BootArgs are added to the guest kernel's command line.
	BootArgs string `toml:"boot_args"`
	// BootTimeoutSeconds is how long a guest may stay silent, after a boot or a restore.
	BootTimeoutSeconds int64 `toml:"boot_timeout_seconds"`
	// WarmStart restores each guest from a snapshot. Without it, each guest boots.
	WarmStart *bool `toml:"warm_start"`
	// Root lets a sandbox have the image's users, and root among them.
	Root   *bool   `toml:"root"`
	JobIDs IDRange `toml:"job_ids"`
	// Limits are the profile's ceilings, which must lie within the helper's.
	Limits helperproto.Limits `toml:"limits"`
}

// validate fills in the defaults, and checks the rest.
func (p *Profile) validate(c *Config) error {
	p.Image, p.Kernel = cmp.Or(p.Image, assets.DefaultName), cmp.Or(p.Kernel, assets.DefaultName)
	p.BootTimeoutSeconds, p.WarmStart, p.JobIDs = cmp.Or(p.BootTimeoutSeconds, 30), cmp.Or(p.WarmStart, new(true)), cmp.Or(p.JobIDs, c.JobIDs)
	p.Root = cmp.Or(p.Root, new(true))
	p.Limits = helperproto.Limits{
		MemoryMB: cmp.Or(p.Limits.MemoryMB, c.Limits.MemoryMB), CPUCount: cmp.Or(p.Limits.CPUCount, c.Limits.CPUCount),
		MaxProcesses: cmp.Or(p.Limits.MaxProcesses, c.Limits.MaxProcesses), DiskMB: cmp.Or(p.Limits.DiskMB, c.Limits.DiskMB),
	}
	switch {
	case p.BootTimeoutSeconds < 1 || p.BootTimeoutSeconds > 180:
		return errors.New("boot_timeout_seconds must be from 1 to 180")
	case len(p.BootArgs) > maxBootArgs || strings.ContainsFunc(p.BootArgs, func(r rune) bool { return r < ' ' || r > '~' }):
		return fmt.Errorf("boot_args must be one line of at most %d ASCII characters", maxBootArgs)
	}
	return cmp.Or(c.checkJobIDs(p.JobIDs), p.Limits.Check(c.Limits))
}

// Profiles are the operator's profiles, by name.
type Profiles map[string]*Profile

func (all Profiles) validate(c *Config) error {
	if all[helperproto.DefaultProfile] == nil {
		all[helperproto.DefaultProfile] = &Profile{}
	}
	if len(all) > maxProfiles {
		return fmt.Errorf("there are more than %d profiles", maxProfiles)
	}
	const alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-"
	for _, name := range slices.Sorted(maps.Keys(all)) {
		if name == "" || len(name) > 64 || strings.Trim(name, alphabet) != "" {
			return fmt.Errorf("profiles.%.80q: a name is 1 to 64 letters, digits, _ and -", name)
		}
		if err := all[name].validate(c); err != nil {
			return fmt.Errorf("profiles.%s: %w", name, err)
		}
	}
	return nil
}

// Find returns the profile of that name, or for an empty name the default profile.
func (all Profiles) Find(name string) (*Profile, error) {
	if p := all[cmp.Or(name, helperproto.DefaultProfile)]; p != nil {
		return p, nil
	}
	return nil, &helperproto.Problem{
		Message: fmt.Sprintf("there is no profile %.80q", name),
		Hint:    "set backend.profile to one of: " + strings.Join(slices.Sorted(maps.Keys(all)), ", "),
	}
}

// Describe returns what the daemon needs to know of each profile.
func (all Profiles) Describe() map[string]helperproto.Profile {
	described := map[string]helperproto.Profile{}
	for name, p := range all {
		described[name] = helperproto.Profile{Limits: p.Limits, Image: p.Image, Root: *p.Root}
	}
	return described
}
