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
	keeper keeper
}

func (v *verified) Read(p []byte) (int, error) {
	n, err := v.ReadCloser.Read(p)
	v.digest.Write(p[:n])
	if errors.Is(err, io.EOF) && tree.Hash(v.digest.Sum(nil)) != v.entry.Hash {
		v.keeper.discard(v.entry)
		err = fmt.Errorf("the stored copy of %q is damaged", v.entry.Path)
	}
	return n, err
}
