package snapshot

import (
	"errors"
	"fmt"
	"hash"
	"io"

	"github.com/agent-runner/agent-runner/internal/tree"
)

type verified struct {
	io.ReadCloser
	entry  *tree.Entry
	digest hash.Hash
}

func (v *verified) Read(p []byte) (int, error) {
	n, err := v.ReadCloser.Read(p)
	v.digest.Write(p[:n])
	if errors.Is(err, io.EOF) && tree.Hash(v.digest.Sum(nil)) != v.entry.Hash {
		err = fmt.Errorf("the stored copy of %q is damaged", v.entry.Path)
	}
	return n, err
}
