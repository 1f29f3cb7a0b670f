package usersetup

import (
	"bytes"
	"encoding/pem"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
)

// maxBundle bounds a file of certificates. One with all public authorities has about 220 KiB.
const maxBundle = 2 << 20

// authorities returns, as PEM, the certificates that the user's variables name and that the sandbox would lack.
// It passes on the variables that name the system's own files.
func (f *finder) authorities() string {
	var files []string
	for _, key := range append(slices.Clone(guestproto.BundleVariables), "SSL_CERT_DIR") {
		for _, path := range filepath.SplitList(os.Getenv(key)) {
			switch actual, _ := filepath.EvalSymlinks(path); {
			case actual == "":
			case isSystem(path) && isSystem(actual) && f.OnHostPrograms:
				f.pass(key)
			case isDir(actual):
				hashed, _ := filepath.Glob(actual + "/*.[0-9]") // A name that makes a bad pattern matches nothing.
				files = append(files, hashed...)
			case !slices.Contains(files, actual):
				files = append(files, actual)
			}
		}
	}
	if files == nil {
		return ""
	}
	known := map[string]bool{}
	for _, bundle := range guestproto.SystemBundles {
		certificatesIn(bundle, known)
	}
	var added strings.Builder
	for _, file := range files {
		added.Write(certificatesIn(file, known))
	}
	return added.String()
}

// certificatesIn returns those of a file that are not known, and makes them so. A private key in the file stays behind.
func certificatesIn(file string, known map[string]bool) (text []byte) {
	rest := bytes.TrimPrefix(readStart(file, maxBundle), []byte("\ufeff"))
	for {
		var block *pem.Block
		if block, rest = pem.Decode(rest); block == nil {
			return text
		}
		if block.Type == "CERTIFICATE" && !known[string(block.Bytes)] {
			known[string(block.Bytes)] = true
			text = append(text, pem.EncodeToMemory(&pem.Block{Type: block.Type, Bytes: block.Bytes})...)
		}
	}
}
