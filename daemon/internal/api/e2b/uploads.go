package e2b

import (
	"cmp"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// A client sends the files of each COPY as an archive, under a hash of its own making. Only a jail ever unpacks one.

const (
	uploadPath = "/e2b/uploads"
	// uploadLife is how long an archive is kept after a client last asked for it, and how long its address is valid.
	uploadLife = 24 * time.Hour
	// leastUpload is what the smallest archive counts as, which bounds their number.
	leastUpload = 1 << 20
)

var aHash = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[0-9a-zA-Z]{1,128}$`) })

func checkHash(hash string) error {
	if !aHash().MatchString(hash) {
		return fault.Invalid("filesHash", "%.80q is no hash", hash)
	}
	return nil
}

func (c client) hasSignedUpload(r *http.Request) bool {
	query := r.URL.Query()
	expires, _ := strconv.ParseInt(query.Get("expires"), 10, 64) // Anything but a number has expired.
	return time.Now().Unix() < expires && same(query.Get("signature"), c.sign("upload", query.Get("hash"), query.Get("expires")))
}

func (x exchange) offerUpload() error {
	hash, expires := x.r.PathValue("hash"), strconv.FormatInt(time.Now().Add(uploadLife).Unix(), 10)
	if err := checkHash(hash); err != nil {
		return err
	}
	query := url.Values{"key": {string(x.call.Caller.Key)}, "hash": {hash}, "expires": {expires}, "signature": {x.sign("upload", hash, expires)}}
	address := url.URL{Scheme: web.Scheme(x.r), Host: x.r.Host, Path: uploadPath, RawQuery: query.Encode()}
	isThere := os.Chtimes(filepath.Join(x.templatesDir().Uploads(), hash), time.Now(), time.Now()) == nil
	return reply(x, http.StatusCreated, struct {
		Present bool   `json:"present"`
		URL     string `json:"url"`
	}{isThere, address.String()})
}

// takeUpload stores an archive, whole or not at all.
func (x exchange) takeUpload() (err error) {
	hash, dir := x.r.URL.Query().Get("hash"), x.templatesDir().Uploads() // The signature covers a hash that has been checked.
	defer func() { x.audit("upload", hash, err) }()
	body, done := web.StreamBody(x.w, x.r)
	defer done()
	if x.r.ContentLength < 0 {
		return web.WithStatus(http.StatusLengthRequired, fault.Invalid("Content-Length", "is required"))
	}
	if err := cmp.Or(policy.MayWrite(x.api.Config()), x.api.Sandboxes.AdmitDisk(), os.MkdirAll(dir, 0o700)); err != nil {
		return err
	}
	release, err := x.incoming.reserve(dir, x.r.ContentLength, x.api.Config().Images.MaxMBPerCaller<<20)
	if err != nil {
		return err
	}
	defer release()
	draft, err := atomicfs.NewDraft(unix.AT_FDCWD, filepath.Join(dir, store.HiddenPrefix))
	if err != nil {
		return fault.Store(err)
	}
	defer draft.Close()
	if _, err := io.Copy(draft, body); err != nil {
		return err
	}
	if err := sys.Fsync(draft.FD()); err != nil {
		return fault.Store(err)
	}
	return draft.Commit(filepath.Join(dir, hash))
}

// incoming has the sizes of the uploads that are under way. The zero value is ready.
type incoming struct {
	mu sync.Mutex
	// bytes has their sum for each directory.
	bytes map[string]int64
}

// reserve makes room for an archive. A key's archives together may take as much as its images.
func (in *incoming) reserve(dir string, size, quota int64) (release func(), _ error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	size = max(size, leastUpload)
	if size > quota-in.bytes[dir]-sweepUploads(dir) {
		return nil, fault.New(rpc.CodeImageQuotaExceeded, "those of more than a day ago do not count", "the files that you have sent for builds would exceed images.max_mb_per_caller")
	}
	if in.bytes == nil {
		in.bytes = map[string]int64{}
	}
	in.bytes[dir] += size
	return func() {
		in.mu.Lock()
		defer in.mu.Unlock()
		in.bytes[dir] -= size
	}, nil
}

// sweepUploads removes the archives that are too old, and returns the size of the others.
func sweepUploads(dir string) (bytes int64) {
	entries, _ := os.ReadDir(dir) // The directory may not exist.
	for _, e := range entries {
		info, err := e.Info()
		if err == nil && (time.Since(info.ModTime()) < uploadLife || os.Remove(filepath.Join(dir, e.Name())) != nil) {
			bytes += max(info.Size(), leastUpload)
		}
	}
	return bytes
}
