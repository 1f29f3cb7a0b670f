package browse

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// A Listing asks for one page of a directory.
type Listing struct {
	Recursive bool
	// Depth, unless zero, is how many levels a recursive listing has.
	Depth int
	// Limit is the most entries in the page, and zero for MaxPage.
	Limit int
	// Cursor is the Next of the page before.
	Cursor string
}

// Check returns a *FieldError for a Listing that List would refuse.
func (l Listing) Check() error {
	if err := checkLimit(l.Limit); err != nil {
		return err
	}
	if l.Depth < 0 || l.Depth > 0 && !l.Recursive {
		return invalid("depth", "leave it out for no bound", "must be positive, and goes with recursive")
	}
	_, _, err := splitCursor(l.Cursor)
	return err
}

// A Page has entries under the caller's names. Next is empty on the last page.
type Page struct {
	Entries []fstree.Entry
	Next    string
}

// List returns a page of a directory's entries, in the order of fstree.Compare. It shows the symlinks
// in the directory, and follows none of them. For anything but a directory, the error is ENOTDIR.
func List(ctx context.Context, at Place, wanted Listing) (*Page, error) {
	if err := wanted.Check(); err != nil {
		return nil, err
	}
	dir, listed, err := openListed(at.Root, at.Path)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	l := lister{at: at, recursive: wanted.Recursive, depth: wanted.Depth, limit: cmp.Or(wanted.Limit, MaxPage)}
	if l.cursor, err = parseCursor(wanted.Cursor, listed); err != nil {
		return nil, err
	}
	visit := func(n *fstree.Node) (fstree.Verdict, error) { return l.visit(ctx, n) }
	_, err = dir.Walk(fstree.Visitor{Choose: l.choose, Visit: visit, Unreadable: l.unreadable})
	if errors.Is(err, fs.SkipAll) {
		maps.DeleteFunc(l.large, func(dir string, _ []string) bool { return !l.standsIn(dir) })
		l.page.Next = l.encode(listed)
	} else if err != nil {
		return nil, err
	}
	return &l.page, nil
}

// openListed makes a directory the root of a walk.
func openListed(root *fstree.Root, actual string) (*fstree.Root, inode, error) {
	fd, err := root.OpenAt(actual, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, inode{}, err
	}
	defer unix.Close(fd)
	var st unix.Stat_t
	if err := sys.Fstat(fd, &st); err != nil {
		return nil, inode{}, err
	}
	dir, err := fstree.OpenRoot(sys.PathOf(fd))
	return dir, inode{st.Dev, st.Ino}, err
}

// A lister fills one page. The paths that it is given start at the listed directory.
type lister struct {
	cursor
	at           Place
	recursive    bool
	depth, limit int
	page         Page
	pathText     int // the bytes of the page's paths and targets
}

// standsIn reports whether the listing has reached a directory, and may not have finished it.
func (l *lister) standsIn(dir string) bool {
	return dir == "" || dir == l.after || fstree.Beneath(l.after, dir)
}

// choose leaves out what earlier pages have had, but for the directories that lead to the cursor.
func (l *lister) choose(dir string, list func() ([]string, error)) (paths []string, err error) {
	paths, known := l.large[dir]
	if !known {
		if paths, err = list(); err != nil {
			return nil, err
		}
	}
	if len(paths) > MaxPage {
		l.large[dir] = paths
	}
	start, found := slices.BinarySearchFunc(paths, l.after, fstree.Compare)
	if !found && start > 0 && fstree.Beneath(l.after, paths[start-1]) {
		start--
	}
	return paths[start:], nil
}

func (l *lister) visit(ctx context.Context, n *fstree.Node) (fstree.Verdict, error) {
	actual := fstree.Join(l.at.Path, n.Path)
	switch {
	case ctx.Err() != nil:
		return fstree.Skip, ctx.Err()
	case l.at.hides(n.Name()), !fstree.ValidPath(actual):
		return fstree.Skip, nil
	case l.standsIn(n.Path): // An earlier page has had it.
	case len(l.page.Entries) == l.limit, l.pathText > MaxPathText:
		return fstree.Skip, fs.SkipAll
	default:
		entry := n.Entry
		entry.Path = l.at.show(actual)
		l.page.Entries, l.after = append(l.page.Entries, entry), n.Path
		l.pathText += len(entry.Path) + len(entry.Target)
	}
	if l.recursive && (l.depth == 0 || 1+strings.Count(n.Path, "/") < l.depth) {
		return fstree.Pass, nil
	}
	return fstree.Skip, nil
}

func (l *lister) unreadable(path string, cause error) error {
	if path != "" && OutOfReach(cause) {
		return nil
	}
	return cause
}

// The bounds on what is remembered between pages. A listing that has been forgotten reads its directories again.
const (
	maxRemembered      = 256
	maxRememberedBytes = 64 << 20
	rememberFor        = 2 * time.Minute
)

// A cursor is where a listing stands. Its paths start at the listed directory.
type cursor struct {
	// after is the last path given out. It is all that the next page needs, whatever changes meanwhile.
	after string
	// large has the sorted paths in the large directories above after, so that each is read only once.
	large map[string][]string
}

// An inode tells one listed directory from another.
type inode struct{ device, number uint64 }

// A memo holds a cursor's large directories, until its next page is asked for.
type memo struct {
	token  string
	listed inode
	large  map[string][]string
	bytes  int
}

// memos holds the memos of all listings, oldest first.
var memos struct {
	sync.Mutex
	all   []*memo
	bytes int
}

// encode returns the cursor as a next_cursor, and remembers its large directories.
func (c cursor) encode(listed inode) string {
	text := base64.RawURLEncoding.EncodeToString([]byte(c.after))
	m := &memo{token: rand.Text(), listed: listed, large: c.large}
	for _, paths := range c.large {
		const header = 16 // of a string
		for _, path := range paths {
			m.bytes += header + len(path)
		}
	}
	if m.bytes == 0 || m.bytes > maxRememberedBytes {
		return text
	}
	memos.Lock()
	defer memos.Unlock()
	memos.all, memos.bytes = append(memos.all, m), memos.bytes+m.bytes
	for len(memos.all) > maxRemembered || memos.bytes > maxRememberedBytes {
		forget(0)
	}
	token := m.token // The timer must not keep the memo's paths alive.
	time.AfterFunc(rememberFor, func() { takeMemo(token) })
	return text + "." + token
}

// parseCursor is the inverse of encode. The empty text is the start of a listing.
func parseCursor(text string, listed inode) (cursor, error) {
	after, token, err := splitCursor(text)
	if err != nil {
		return cursor{}, err
	}
	if m := takeMemo(token); m != nil && m.listed == listed {
		return cursor{after, m.large}, nil
	}
	return cursor{after, map[string][]string{}}, nil
}

func splitCursor(text string) (after, token string, _ error) {
	encoded, token, _ := strings.Cut(text, ".")
	path, err := base64.RawURLEncoding.DecodeString(encoded)
	if err != nil || text != "" && !fstree.ValidPath(string(path)) {
		return "", "", invalid("cursor", "leave it out to start from the beginning", "is not a next_cursor")
	}
	return string(path), token, nil
}

// takeMemo removes and returns the memo with a token. It returns nil if that has been forgotten.
func takeMemo(token string) *memo {
	memos.Lock()
	defer memos.Unlock()
	i := slices.IndexFunc(memos.all, func(m *memo) bool { return m.token == token })
	if i < 0 {
		return nil
	}
	return forget(i)
}

// forget removes and returns the memo at an index. The lock on memos must be held.
func forget(i int) *memo {
	m := memos.all[i]
	memos.all, memos.bytes = slices.Delete(memos.all, i, i+1), memos.bytes-m.bytes
	return m
}
