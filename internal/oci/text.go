package oci

import (
	"encoding/hex"
	"fmt"
	"io"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/agent-runner/agent-runner/internal/rootfs"
)

// maxTextBytes bounds what is read whole: an index, a manifest or a config. Registries set the same bound.
const maxTextBytes = 4 << 20

var errTooLarge = fmt.Errorf("it is larger than %d MiB", maxTextBytes>>20)

// readText reads a small file whole. The text must have the digest want, unless that is nil.
func readText(what string, open opener, want *v1.Hash) ([]byte, error) {
	r, _, err := open()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", what, err)
	}
	defer r.Close()
	text, err := io.ReadAll(io.LimitReader(r, maxTextBytes+1))
	switch {
	case len(text) > maxTextBytes:
		return nil, fmt.Errorf("%s: %w", what, errTooLarge)
	case err != nil:
		return nil, fmt.Errorf("%s: %w", what, rootfs.Explain(err))
	case want == nil:
		return text, nil
	}
	hash, err := v1.Hasher(want.Algorithm)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", what, err)
	}
	hash.Write(text)
	if hex.EncodeToString(hash.Sum(nil)) != want.Hex {
		return nil, fmt.Errorf("%s does not match its digest %s", what, want)
	}
	return text, nil
}

// someOf lists words for a message: sorted, each once, and not too many.
func someOf(words []string) string {
	const most = 20
	words = slices.Compact(slices.Sorted(slices.Values(words)))
	if len(words) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(words[:most], ", "), len(words)-most)
	}
	return strings.Join(words, ", ")
}
