package network

import (
	"os"
	"path/filepath"
	"testing"
)

func TestTheAuthoritiesThatAnImageNamesStayTrusted(t *testing.T) {
	const own, extra = "-----BEGIN CERTIFICATE-----\nb3du\n-----END CERTIFICATE-----", "-----BEGIN CERTIFICATE-----\nZXh0cmE=\n-----END CERTIFICATE-----\n"
	env := map[string]string{"AWS_CA_BUNDLE": "/absent"}
	for key, text := range map[string]string{"SSL_CERT_FILE": own, "PIP_CERT": own, "NODE_EXTRA_CA_CERTS": extra} {
		env[key] = filepath.Join(t.TempDir(), "bundle")
		if err := os.WriteFile(env[key], []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if got := string(trustedSoFar(env)); got != own+"\n"+extra {
		t.Errorf("got %q", got)
	}
}
