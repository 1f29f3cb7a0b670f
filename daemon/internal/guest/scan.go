package guest

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/guestproto"
	"github.com/agent-runner/agent-runner/internal/wire"
)

// Found is a file that a scan reported.
type Found struct {
	fstree.Entry
	guestproto.Finding
}

// A Scan is what a guest claims of its workspace after the job.
type Scan struct {
	Found []Found // by path, in byte order, each path once
	guestproto.Scanned
}

// Scan hears what changed, and what the globs of the Start match.
func (s *Session) Scan() (*Scan, error) {
	var scan Scan
	for {
		f, err := s.expect(guestproto.TypeFound, guestproto.TypeScanned)
		if err != nil {
			return nil, err
		}
		if f.Type == guestproto.TypeScanned {
			if scan.Scanned, err = wire.Parse[guestproto.Scanned](f); err != nil {
				return nil, err
			}
			return &scan, scan.sort()
		}
		if len(f.Payload) == 0 || len(scan.Found) == guestproto.MaxChanges+guestproto.MaxDerivedChanges+guestproto.MaxMatches {
			return nil, f.Unexpected()
		}
		entry, _, err := fstree.DecodeEntry(f.Payload[1:])
		if err != nil {
			return nil, err
		}
		scan.Found = append(scan.Found, Found{entry, guestproto.Finding(f.Payload[0])})
	}
}

// sort also joins the two findings of a file that became a pipe which a glob matches.
func (s *Scan) sort() error {
	slices.SortStableFunc(s.Found, func(a, b Found) int { return strings.Compare(a.Path, b.Path) })
	var joined []Found
	for _, f := range s.Found {
		if len(joined) == 0 || joined[len(joined)-1].Path != f.Path {
			joined = append(joined, f)
		} else if last := &joined[len(joined)-1]; last.Kind == fstree.Special && f.Finding&guestproto.Deleted != 0 {
			last.Finding |= f.Finding
		} else {
			return fmt.Errorf("%w: %q was reported twice", wire.ErrProtocol, f.Path)
		}
	}
	s.Found = joined
	return nil
}

// Fetch calls use with the content of each file, which may be no longer than
// the scan said. A file that the guest cannot read gives a *wire.BrokenError.
// After an error from Fetch the session is spent.
func (s *Session) Fetch(files []*Found, use func(f *Found, content io.Reader) error) error {
	paths := make([]string, len(files))
	for i, f := range files {
		paths[i] = f.Path
	}
	return fstree.Fetch(s.conn, paths, func(i int, content io.Reader) error {
		return use(files[i], io.LimitReader(content, files[i].Size))
	})
}
