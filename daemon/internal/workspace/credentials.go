package workspace

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/crypto/ssh"

	"github.com/agent-runner/agent-runner/daemon/internal/egress/secret"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
)

const maxKeyBytes, maxKnownHostsBytes = 32 << 10, 256 << 10

// SSH is the key and the known hosts with which workspace.git reaches a remote.
type SSH struct {
	Key        ssh.Signer
	KnownHosts string
}

// checkSSH checks a key and known hosts, either of which may be nil or empty. No error quotes the key.
func checkSSH(key, knownHosts *string) error {
	text := *cmp.Or(key, new(""))
	if len(text) > maxKeyBytes {
		return fault.TooLarge("ssh_key", maxKeyBytes, "bytes")
	}
	if text != "" {
		if _, err := parseKey([]byte(text)); err != nil {
			return err
		}
	}
	rest := []byte(*cmp.Or(knownHosts, new("")))
	if len(rest) > maxKnownHostsBytes {
		return fault.TooLarge("ssh_known_hosts", maxKnownHostsBytes, "bytes")
	}
	for err := error(nil); !errors.Is(err, io.EOF); {
		if _, _, _, _, rest, err = ssh.ParseKnownHosts(rest); err != nil && !errors.Is(err, io.EOF) {
			return fault.Invalid("ssh_known_hosts", "want lines of a host, a key's type and the key, as ssh-keyscan prints them")
		}
	}
	return nil
}

func parseKey(text []byte) (ssh.Signer, error) {
	key, err := ssh.ParsePrivateKey([]byte(strings.TrimSpace(strings.TrimPrefix(string(text), "\ufeff"))))
	if _, locked := errors.AsType[*ssh.PassphraseMissingError](err); locked {
		return nil, fault.Invalid("ssh_key", "has a passphrase; `ssh-keygen -p` removes it from a copy")
	}
	if err != nil {
		return nil, fault.Invalid("ssh_key", "want the text of a private key, as ssh-keygen writes it")
	}
	return key, nil
}

// setKey replaces the workspace's private key, or with "" removes it. With nil it does nothing.
func (w *Workspace) setKey(key *string) error {
	switch {
	case key == nil:
		return nil
	case *key != "":
		return atomicfs.Replace(w.dir.SSHKey(), []byte(*key), atomicfs.Durable)
	}
	return atomicfs.Remove(w.dir.SSHKey())
}

// keyText returns the workspace's private key, or "" if it has none.
func (w *Workspace) keyText() (string, error) {
	text, err := os.ReadFile(w.dir.SSHKey())
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return string(text), err
}

// SSH returns the workspace's key and known hosts, or nil if it has no key.
func (w *Workspace) SSH() (*SSH, error) {
	text, err := w.keyText()
	if err != nil || text == "" {
		return nil, err
	}
	key, err := parseKey([]byte(text))
	if err != nil {
		return nil, err
	}
	return &SSH{key, *cmp.Or(w.Settings.SSHKnownHosts, new("")) + "\n"}, nil
}

// prints returns the fingerprints of the secrets that the workspace's jobs have had. A file in which a job has
// written down a secret outlasts the job, and later snapshots and changes leave that file out by these.
func (w *Workspace) prints() (*secret.Prints, error) {
	prints, err := store.ReadJSON[secret.Prints](w.dir.SecretPrints())
	if errors.Is(err, fs.ErrNotExist) {
		return &secret.Prints{}, nil
	}
	return prints, err
}

func (w *Workspace) writePrints(prints *secret.Prints) error {
	return store.WriteJSON(w.dir.SecretPrints(), prints, atomicfs.Synced)
}

// Secrets returns a Finder of the secret values that the workspace's jobs have been given.
func (w *Workspace) Secrets() (*secret.Finder, error) {
	prints, err := w.prints()
	if err != nil {
		return nil, err
	}
	return prints.Finder(), nil
}

// NoteSecrets records the secrets of a job that is about to start. It passes over
// a secret that has hosts, since a job never sees the value of that.
func (w *Workspace) NoteSecrets(ctx context.Context, set secret.Set) error {
	set = set.Plain()
	if len(set) == 0 {
		return nil
	}
	release, err := holdDir(ctx, filepath.Dir(w.dir.SecretPrints()))
	if err != nil {
		return err
	}
	defer release()
	prints, err := w.prints()
	if err != nil || !prints.Add(set) {
		return err
	}
	return w.writePrints(prints)
}

// copyCredentialsTo gives a new fork the workspace's private key, and the fingerprints of the secrets that its files may hold.
func (w *Workspace) copyCredentialsTo(fork *Workspace) error {
	key, err := w.keyText()
	if err == nil && key != "" {
		err = fork.setKey(&key)
	}
	if err != nil {
		return err
	}
	prints, err := w.prints()
	if err != nil || len(prints.Prints) == 0 {
		return err
	}
	return fork.writePrints(prints)
}
