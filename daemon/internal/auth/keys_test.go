package auth

import (
	"os"
	"regexp"
	"testing"

	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/rpc"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newE2BKey(t *testing.T, keys *Keys) *rpc.NewKey {
	t.Helper()
	key, err := keys.Create(&rpc.KeyParams{Kind: rpc.KeyE2B}, Caller{}, nil)
	check(t, err)
	return key
}

func TestAKeyForE2BIsHexadecimalAndBeginsWithItsID(t *testing.T) {
	keys := &Keys{Dir: store.KeysDir(t.TempDir())}
	key := newE2BKey(t, keys)
	if !regexp.MustCompile(`^e2b_[0-9a-f]{52}$`).MatchString(key.Secret) || string(key.ID) != key.Secret[:16] {
		t.Fatalf("the key %q has the id %q", key.Secret, key.ID)
	}
	for shown, want := range map[string]bool{key.Secret: true, string(key.ID): false, key.Secret + "0": false} {
		if found, err := keys.Check(shown); err != nil || (found != nil) != want {
			t.Errorf("%q gives %v, %v", shown, found, err)
		}
	}
	if owner, known := keys.OwnerNamed(string(key.ID)); !known || !IsE2B(owner) {
		t.Errorf("its id names the owner %q, %v", owner, known)
	}
	for _, p := range []rpc.KeyParams{{Roots: []string{"/srv"}}, {Workspace: "w"}, {Owner: "0"}} {
		p.Kind = rpc.KeyE2B
		if _, err := keys.Create(&p, Caller{}, nil); rpc.CodeOf(err) != rpc.CodeInvalid {
			t.Errorf("%+v: %v", p, err)
		}
	}
}

func TestATokenStandsForOneKeyAndItsParts(t *testing.T) {
	keys := &Keys{Dir: store.KeysDir(t.TempDir())}
	one, other := newE2BKey(t, keys).ID, newE2BKey(t, keys).ID
	sign := keys.SignerOf(one)
	token := sign("a", "b")
	if again := (&Keys{Dir: keys.Dir}).SignerOf(one)("a", "b"); again != token {
		t.Errorf("another process gives %s, and not %s", again, token)
	}
	for i, different := range []string{keys.SignerOf(other)("a", "b"), sign("ab"), sign("a b"), sign("a", "b", ""), sign("b", "a")} {
		if different == token {
			t.Errorf("token %d is the same", i)
		}
	}

	_, err := keys.Revoke(one)
	check(t, err)
	check(t, os.WriteFile(keys.Dir.Key(other), []byte("{}"), 0o600))
	for what, id := range map[string]rpc.KeyID{"revoked": one, "damaged": other, "unknown": "e2b_000000000000", "malformed": "../x"} {
		if keys.SignerOf(id) != nil {
			t.Errorf("a key that is %s can sign", what)
		}
	}
}
