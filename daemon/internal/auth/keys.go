package auth

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// E2BPrefix begins each key for E2B's API. Its clients want nothing but hexadecimal digits after that.
const E2BPrefix = "e2b_"

var (
	prefixes = map[rpc.KeyKind]string{rpc.KeyServer: "ak_srv_", rpc.KeyPublic: "ak_pub_"}
	anID     = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^(ak_(srv|pub)_[a-z2-7]{12}|e2b_[0-9a-f]{12})`) })
)

// Keys is the service for API keys. A key is its id and 160 random bits. With so many, its file
// need hold only a plain hash, which is also the secret of its Signer. Each call reads the disk, so another process may make and revoke keys too.
type Keys struct {
	Dir store.KeysDir

	mu      sync.Mutex
	watches []*watch // oldest first
	// nextPoll is when the timer fires. It is zero while there is no watch.
	nextPoll time.Time
	timer    *time.Timer
}

type storedKey struct {
	rpc.Key
	SHA256 string `json:"sha256"`
}

func hash(key string) string {
	sum := sha256.Sum256([]byte(key))
	return hex.EncodeToString(sum[:])
}

func random(length int) string {
	return strings.ToLower(rand.Text()[:length/2] + rand.Text()[:length/2])
}

// newKey returns a key, and the id that it starts with.
func newKey(kind rpc.KeyKind) (rpc.KeyID, string) {
	key := prefixes[kind] + random(12) + "_" + random(32)
	if kind == rpc.KeyE2B {
		key = E2BPrefix + hash(key)[:12+40]
	}
	return KeyIDOf(key), key
}

// KeyIDOf returns the id that a key starts with, or "" for a text that is no key. It may be shown.
func KeyIDOf(key string) rpc.KeyID { return rpc.KeyID(anID().FindString(key)) }

// IsE2B reports whether a caller is a key for E2B's API.
func IsE2B(caller store.Caller) bool { return strings.HasPrefix(string(caller), E2BPrefix) }

// normalizeKey checks the parameters of a new key, but for its owner.
func normalizeKey(p *rpc.KeyParams) error {
	if p.Kind == "" && p.Workspace != "" {
		p.Kind = rpc.KeyPublic
	}
	switch err := request.Enum("kind", &p.Kind, rpc.KeyServer, rpc.KeyPublic, rpc.KeyE2B); {
	case err != nil:
		return err
	case len(p.Name) > 200:
		return fault.TooLarge("name", 200, "bytes")
	case (p.Kind == rpc.KeyPublic) != (p.Workspace != ""):
		return fault.Invalid("workspace", "goes with a public key, which needs one")
	case p.Kind != rpc.KeyPublic && p.Owner != "":
		return fault.Invalid("owner", "is for a public key")
	case p.Kind != rpc.KeyServer && len(p.Roots) > 0:
		return fault.Invalid("roots", "are for a server key")
	}
	for i, root := range p.Roots {
		if !filepath.IsAbs(root) || strings.Contains(root, "\x00") {
			return fault.Invalid("roots", "%.200q is not an absolute path", root)
		}
		p.Roots[i] = filepath.Clean(root)
	}
	return nil
}

// Create makes a key. For a public key, hold must keep the workspace from being deleted
// until release, or a deletion could miss the new key.
func (s *Keys) Create(p *rpc.KeyParams, caller Caller, hold func(owner store.Caller) (release func(), _ error)) (*rpc.NewKey, error) {
	if err := normalizeKey(p); err != nil {
		return nil, err
	}
	if p.Kind == rpc.KeyPublic {
		owner, known := s.OwnerNamed(cmp.Or(p.Owner, caller.Name.String()))
		if !known || s.Revoked(KeyIDOf(string(owner))) {
			return nil, fault.Invalid("owner", "must be a uid, or the id of a server key that is not revoked")
		}
		release, err := hold(owner)
		if err != nil {
			return nil, err
		}
		defer release()
		p.Owner = owner.String()
	}
	id, secret := newKey(p.Kind)
	k := rpc.Key{ID: id, KeyParams: *p, CreatedAt: store.Now()}
	return &rpc.NewKey{Key: k, Secret: secret}, s.save(&storedKey{k, hash(secret)})
}

// OwnerNamed returns the owner of jobs and workspaces that a uid, or the id of a key that is not public, names.
func (s *Keys) OwnerNamed(name string) (_ store.Caller, known bool) {
	if uid, err := strconv.ParseUint(name, 10, 32); err == nil {
		return store.CallerForUID(int(uid)), true
	}
	key, err := s.Find(rpc.KeyID(name))
	if err != nil || key.Kind != rpc.KeyServer && key.Kind != rpc.KeyE2B {
		return "", false
	}
	return store.Caller(key.ID), true
}

// save stores a key. It waits for the disk, so that no power cut undoes a revocation.
func (s *Keys) save(k *storedKey) error {
	if err := store.WriteJSON(s.Dir.Key(k.ID), k, atomicfs.Durable); err != nil {
		return err
	}
	return atomicfs.Sync(filepath.Dir(string(s.Dir)))
}

// load reads a key's file. Its errors never quote more than an id, as text may be a whole key.
func (s *Keys) load(text string) (*storedKey, error) {
	id := KeyIDOf(text)
	if id == "" {
		return nil, fault.New(rpc.CodeNotFound, "key.list, or `agent-runner key list`, names them", "that is not the id of a key")
	}
	k, err := store.ReadJSON[storedKey](s.Dir.Key(id))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fault.New(rpc.CodeNotFound, "key.list, or `agent-runner key list`, names them", "there is no key %s", id)
	}
	return k, err
}

// Find returns the key with an id.
func (s *Keys) Find(id rpc.KeyID) (*rpc.Key, error) {
	k, err := s.load(string(id))
	if err != nil {
		return nil, err
	}
	return &k.Key, nil
}

// Check returns the key that a request has shown, or nil if that is wrong or revoked.
func (s *Keys) Check(shown string) (key *rpc.Key, _ error) {
	k, err := s.load(shown)
	if err == nil && subtle.ConstantTimeCompare([]byte(hash(shown)), []byte(k.SHA256)) == 1 && !s.revoked(k) {
		key = &k.Key
	}
	if rpc.CodeOf(err) == rpc.CodeNotFound {
		err = nil
	}
	return key, err
}

// A Signer makes tokens that stand for a part of one key's rights. It gives the same for the same parts, in any process.
type Signer func(parts ...string) string

// SignerOf returns the Signer of a key, or nil if there is no such key, or it is damaged or revoked.
func (s *Keys) SignerOf(id rpc.KeyID) Signer {
	k, err := s.load(string(id))
	if err != nil || s.revoked(k) || k.SHA256 == "" { // Anyone could sign for a file that has lost its hash.
		return nil
	}
	return func(parts ...string) string {
		mac := hmac.New(sha256.New, []byte(k.SHA256))
		fmt.Fprintf(mac, "%q", parts)
		return hex.EncodeToString(mac.Sum(nil))
	}
}

// Revoked reports whether a key, or the server key that owns its workspace, is revoked or removed.
// It is false for an empty id, and for a file that cannot be read.
func (s *Keys) Revoked(id rpc.KeyID) bool {
	if id == "" {
		return false
	}
	k, err := s.load(string(id))
	return rpc.CodeOf(err) == rpc.CodeNotFound || err == nil && s.revoked(k)
}

func (s *Keys) revoked(k *storedKey) bool {
	return k.RevokedAt != nil || k.Kind == rpc.KeyPublic && s.Revoked(KeyIDOf(k.Owner))
}

// Revoke revokes the key with an id, which may also be given whole. The key's record stays.
func (s *Keys) Revoke(id rpc.KeyID) (*rpc.Key, error) {
	k, err := s.load(string(id))
	if err != nil {
		return nil, err
	}
	k.RevokedAt = cmp.Or(k.RevokedAt, new(store.Now()))
	return &k.Key, s.save(k)
}

// InUse reports whether any key has ever been made. In doubt it is true.
func (s *Keys) InUse() bool {
	_, err := os.Stat(string(s.Dir))
	return !errors.Is(err, fs.ErrNotExist)
}

// All returns the keys, sorted by id. A key whose file is damaged has its id alone.
func (s *Keys) All() (all []rpc.Key, _ error) {
	entries, err := os.ReadDir(string(s.Dir))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, e := range entries {
		if id := KeyIDOf(e.Name()); id != "" {
			k, _ := s.Find(id)
			all = append(all, *cmp.Or(k, &rpc.Key{ID: id}))
		}
	}
	return all, err
}

// List returns a page of the keys.
func (s *Keys) List(_ context.Context, _ Caller, p *rpc.PageParams) (*rpc.KeyList, error) {
	size, errSize := request.PageSize(p.Limit)
	all, err := s.All()
	if err = cmp.Or(errSize, err); err != nil {
		return nil, err
	}
	page := &rpc.KeyList{Keys: slices.DeleteFunc(all, func(k rpc.Key) bool { return string(k.ID) <= p.Cursor })}
	if len(page.Keys) > size {
		page.Keys, page.NextCursor = page.Keys[:size], string(page.Keys[size-1].ID)
	}
	return page, nil
}

// RevokePublic revokes the public keys to a workspace or, with no id, those to all of the owner's.
// It then stops the work of every key that is revoked.
func (s *Keys) RevokePublic(owner store.Caller, id rpc.WorkspaceID) error {
	defer s.stopRevoked()
	all, err := s.All()
	for _, key := range all {
		if key.Kind == rpc.KeyPublic && key.RevokedAt == nil && (id == "" || key.Workspace == id) && store.CallerNamed(key.Owner) == owner {
			_, errRevoke := s.Revoke(key.ID)
			err = errors.Join(err, errRevoke)
		}
	}
	return err
}
