package oci

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"runtime"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/agent-runner/agent-runner/internal/assets"
)

// Platform is the one whose images this host can run.
const Platform = "linux/" + runtime.GOARCH

// A Config is what matters here of an image's configuration.
type Config struct {
	Architecture string    `json:"architecture"`
	OS           string    `json:"os"`
	Run          v1.Config `json:"config"`
	RootFS       struct {
		Type string `json:"type"`
		// DiffIDs are the digests of the layers' plain tars.
		DiffIDs []assets.Digest `json:"diff_ids"`
	} `json:"rootfs"`
}

// A platformError lists the platforms of an image that is not for this host.
type platformError []string

func (e platformError) Error() string {
	return fmt.Sprintf("the image is for %s, and this host is %s", someOf(e), Platform)
}

// ParseConfig reads the config of an image for this host. It leaves out the variables that no process can have.
func ParseConfig(text []byte) (*Config, error) {
	c := &Config{}
	if err := json.Unmarshal(text, c); err != nil {
		return nil, fmt.Errorf("the image's config is corrupt: %w", err)
	}
	// Tools that build an image from nothing can leave these empty.
	if c.OS != "" && c.OS != "linux" || c.Architecture != "" && c.Architecture != runtime.GOARCH {
		return nil, platformError{c.OS + "/" + c.Architecture}
	}
	if count := len(c.RootFS.DiffIDs); count > assets.MaxLayers {
		return nil, fmt.Errorf("the image has %d layers, and may have %d", count, assets.MaxLayers)
	}
	if i := slices.IndexFunc(c.RootFS.DiffIDs, func(d assets.Digest) bool { return !d.Valid() }); i >= 0 {
		return nil, fmt.Errorf("the image's config is corrupt: %.80q is no SHA-256 digest", c.RootFS.DiffIDs[i])
	}
	c.Run.Env = slices.DeleteFunc(c.Run.Env, func(entry string) bool { return strings.Index(entry, "=") < 1 || strings.Contains(entry, "\x00") })
	return c, nil
}

// NewConfig returns the text of a config for this host.
func NewConfig(run v1.Config, diffIDs []assets.Digest) []byte {
	c := Config{Architecture: runtime.GOARCH, OS: "linux", Run: run}
	c.RootFS.Type, c.RootFS.DiffIDs = "layers", append([]assets.Digest{}, diffIDs...)
	text, _ := json.Marshal(c) // It has only texts and numbers.
	return text
}

// BareConfig returns the config of a bare root file system. A change to this text would change the digest of each.
func BareConfig(diffID assets.Digest) []byte {
	const text = `{"architecture":%q,"os":"linux","rootfs":{"type":"layers","diff_ids":[%q]}}`
	return fmt.Appendf(nil, text, runtime.GOARCH, diffID)
}

// DigestOf returns the digest of a text.
func DigestOf(text []byte) assets.Digest {
	sum := sha256.Sum256(text)
	return assets.DigestFrom(sum[:])
}

// newImage reads a config, and checks that it is for this host and these layers.
func newImage(openConfig opener, configDigest *v1.Hash, layers []opener) (*Image, error) {
	text, err := readText("the config", openConfig, configDigest)
	if err != nil {
		return nil, err
	}
	c, err := ParseConfig(text)
	if err != nil {
		return nil, err
	}
	if len(layers) != len(c.RootFS.DiffIDs) {
		return nil, fmt.Errorf("the image has %d layers, and its config lists %d", len(layers), len(c.RootFS.DiffIDs))
	}
	return &Image{Description{Config: text}, layers}, nil
}
