package config

import (
	"fmt"
	"path/filepath"
	"strings"
	"unicode"
)

// Images says which images callers may have pulled, and how much room theirs may take.
type Images struct {
	// Pull has patterns of registry references.
	Pull []string `toml:"pull"`
	// AuthFile has the registries' credentials, in the format of Docker's config.json.
	AuthFile       string `toml:"auth_file"`
	MaxMBPerCaller int64  `toml:"max_mb_per_caller"`
}

func (i *Images) check() error {
	for n, pattern := range i.Pull {
		if pattern == "" || strings.ContainsFunc(pattern, unicode.IsSpace) || strings.Contains(pattern, "://") || strings.HasSuffix(pattern, "/") {
			return fmt.Errorf(`images.pull[%d]: %q is no pattern of references, such as "python" or "ghcr.io/team/*"`, n, pattern)
		}
	}
	if i.AuthFile != "" && !filepath.IsAbs(i.AuthFile) {
		return fmt.Errorf("images.auth_file: %q is not an absolute path", i.AuthFile)
	}
	return nil
}
