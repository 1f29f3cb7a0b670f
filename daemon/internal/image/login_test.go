package image

import (
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

func TestALoginIsForItsOwnRegistry(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"HOME", "DOCKER_CONFIG", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"} { // No real credentials are read.
		t.Setenv(name, dir)
	}
	t.Setenv("REGISTRY_AUTH_FILE", "")
	t.Setenv("DOCKER_AUTH_CONFIG", "")
	file, encode := filepath.Join(dir, "config.json"), base64.StdEncoding.EncodeToString
	logins := fmt.Appendf(nil, `{"auths":{"ghcr.io":{"auth":%q},"https://index.docker.io/v1/":{"auth":%q}}}`, encode([]byte("me:sesame")), encode([]byte("me:hub")))
	if err := os.WriteFile(file, logins, 0o600); err != nil {
		t.Fatal(err)
	}
	for _, authFile := range []string{file, ""} {
		for reference, want := range map[string]string{"ghcr.io/team/app": "sesame", "docker.io/library/python": "hub", "other.example/ghcr.io/app": "", "ghcr.io:444/app": ""} {
			if login, err := loginFor(t.Context(), reference, authFile); login.Password != want || err != nil {
				t.Errorf("with the file %q, %s has the password %q, want %q: %v", authFile, reference, login.Password, want, err)
			}
		}
	}
}
