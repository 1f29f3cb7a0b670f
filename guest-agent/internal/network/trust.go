package network

import (
	"encoding/binary"
	"encoding/pem"
	"errors"
	"os"
	"strconv"
	"strings"

	"github.com/agent-runner/agent-runner/internal/guestproto"
)

// systemBundles are where distributions keep the authorities that they trust.
var systemBundles = []string{"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}

// bundleVariables name such a file to OpenSSL, Go, Ruby and uv, and then to the programs that go their own way.
var bundleVariables = []string{
	"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS", "npm_config_cafile",
	"CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE",
}

// trust leads programs to a list of the system's authorities and one more.
func trust(authority string, env map[string]string) error {
	if authority == "" {
		return nil
	}
	const bundlePath, storePath, wgetPath = guestproto.NetworkFolder + "/ca.pem", guestproto.NetworkFolder + "/ca.jks", guestproto.NetworkFolder + "/wgetrc"
	bundle := []byte(authority)
	for _, path := range append([]string{env["SSL_CERT_FILE"]}, systemBundles...) { // an image may name its own
		if system, err := os.ReadFile(path); err == nil {
			bundle = append(bundle, system...)
			break
		}
	}
	for _, key := range bundleVariables {
		env[key] = bundlePath
	}
	env["SYSTEM_WGETRC"] = wgetPath
	env["JAVA_TOOL_OPTIONS"] = strings.TrimSpace(env["JAVA_TOOL_OPTIONS"] + " -Djavax.net.ssl.trustStore=" + storePath)
	//nolint:gosec // the paths are constants
	return errors.Join(os.MkdirAll(guestproto.NetworkFolder, 0o755), os.WriteFile(bundlePath, bundle, 0o444),
		os.WriteFile(storePath, keyStore(bundle), 0o444), os.WriteFile(wgetPath, []byte("ca_certificate = "+bundlePath+"\n"), 0o444))
}

// keyStore puts certificates into Java's JKS format. Given no password, Java does not check the digest at its end.
func keyStore(bundle []byte) []byte {
	const magic, version, trustedCertificate, digestSize = 0xfeedfeed, 2, 2, 20
	be := binary.BigEndian
	text := func(b []byte, s string) []byte { return append(be.AppendUint16(b, uint16(len(s))), s...) }
	var entries []byte
	count := 0
	for block, rest := pem.Decode(bundle); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			entries = text(be.AppendUint32(entries, trustedCertificate), strconv.Itoa(count)) // the alias
			entries = text(be.AppendUint64(entries, 0), "X.509")                              // after the date
			entries, count = append(be.AppendUint32(entries, uint32(len(block.Bytes))), block.Bytes...), count+1
		}
	}
	header := be.AppendUint32(be.AppendUint32(be.AppendUint32(nil, magic), version), uint32(count))
	return append(append(header, entries...), make([]byte, digestSize)...)
}
