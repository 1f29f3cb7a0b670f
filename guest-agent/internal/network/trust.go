package network

import (
	"bytes"
	"encoding/binary"
	"encoding/pem"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
)

// systemBundles are where distributions keep the authorities that they trust.
var systemBundles = []string{
	"/etc/ssl/certs/ca-certificates.crt",                // Debian, Alpine and Arch
	"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", // Fedora and RHEL
	"/etc/pki/tls/certs/ca-bundle.crt",                  // older ones of that family
	"/etc/ssl/ca-bundle.pem",                            // openSUSE
	"/etc/ssl/cert.pem",
}

// bundleVariables name such a file to OpenSSL, Go, Ruby and uv, and then to the programs that go their own way.
var bundleVariables = []string{
	"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS", "npm_config_cafile",
	"CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE",
}

// Trust adds to env what leads programs to a list of the system's authorities and one more. It returns, by path, the files that env then names.
func Trust(authority string, env map[string]string) map[string][]byte {
	if authority == "" {
		return map[string][]byte{}
	}
	const bundlePath, storePath, wgetPath = guestproto.NetworkDir + "/ca.pem", guestproto.NetworkDir + "/ca.jks", guestproto.NetworkDir + "/wgetrc"
	bundle := append([]byte(authority), trustedSoFar(env)...)
	for _, key := range bundleVariables {
		env[key] = bundlePath
	}
	env["SYSTEM_WGETRC"] = wgetPath
	env["JAVA_TOOL_OPTIONS"] = strings.TrimSpace(env["JAVA_TOOL_OPTIONS"] + " -Djavax.net.ssl.trustStore=" + storePath)
	return map[string][]byte{bundlePath: bundle, storePath: keyStore(bundle), wgetPath: []byte("ca_certificate = " + bundlePath + "\n")}
}

// trustedSoFar returns the system's bundle, and any that an image names in the variables that Trust replaces.
func trustedSoFar(env map[string]string) []byte {
	var bundles [][]byte
	add := func(path string) bool {
		text, _ := os.ReadFile(path) // what cannot be read is trusted by no program
		if !bytes.Contains(text, []byte("CERTIFICATE-----")) {
			return false
		}
		if !slices.ContainsFunc(bundles, func(known []byte) bool { return bytes.Equal(known, text) }) {
			bundles = append(bundles, text)
		}
		return true
	}
	if !add(env["SSL_CERT_FILE"]) {
		for _, path := range systemBundles {
			if add(path) {
				break
			}
		}
	}
	for _, key := range bundleVariables {
		add(env[key])
	}
	return bytes.Join(bundles, []byte("\n")) // a file may lack its last newline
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
