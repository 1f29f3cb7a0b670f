package network

import (
	"bytes"
	"encoding/binary"
	"encoding/pem"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/sys"
)

// Trust adds to env what leads programs to a list of the system's authorities, the proxy's and the caller's.
// It returns, by path, the files that env then names. Java goes by no variable on the host, so it gets the list only for the proxy's sake.
// The files lie beneath keptDir. hasRoot says that the sandbox can install packages.
func Trust(proxy, caller, keptDir string, env map[string]string, hasRoot bool) map[string][]byte {
	if proxy+caller == "" {
		return map[string][]byte{}
	}
	dir := filepath.Join(keptDir, filepath.Base(guestproto.NetworkDir))
	bundlePath, storePath, wgetPath := dir+"/ca.pem", dir+"/ca.jks", dir+"/wgetrc"
	bundle := append([]byte(proxy+caller), trustedSoFar(env)...)
	for _, key := range guestproto.BundleVariables {
		env[key] = bundlePath
	}
	env["SYSTEM_WGETRC"] = wgetPath
	files := map[string][]byte{bundlePath: bundle, wgetPath: []byte("ca_certificate = " + bundlePath + "\n")}
	if hasRoot && env["APT_CONFIG"] == "" {
		aptPath := dir + "/apt.conf"
		env["APT_CONFIG"], files[aptPath] = aptPath, []byte(`Acquire::https::CaInfo "`+bundlePath+"\";\n")
	}
	if proxy != "" {
		env["JAVA_TOOL_OPTIONS"] = strings.TrimSpace(env["JAVA_TOOL_OPTIONS"] + " -Djavax.net.ssl.trustStore=" + storePath)
		files[storePath] = keyStore(bundle)
	}
	return files
}

// trustedSoFar returns the system's bundle, and any that an image names in the variables that Trust replaces.
func trustedSoFar(env map[string]string) []byte {
	var bundles [][]byte
	add := func(path string) bool {
		text := readBundle(path)
		if !bytes.Contains(text, []byte("CERTIFICATE-----")) {
			return false
		}
		if !slices.ContainsFunc(bundles, func(known []byte) bool { return bytes.Equal(known, text) }) {
			bundles = append(bundles, text)
		}
		return true
	}
	if !add(env["SSL_CERT_FILE"]) {
		for _, path := range guestproto.SystemBundles {
			if add(path) {
				break
			}
		}
	}
	for _, key := range guestproto.BundleVariables {
		add(env[key])
	}
	return bytes.Join(bundles, []byte("\n")) // a file may lack its last newline
}

// readBundle returns the start of a regular file, or nothing. Root may have put anything at the path.
func readBundle(path string) []byte {
	const most = 8 << 20
	fd, err := sys.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{Flags: unix.O_RDONLY | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_MAGICLINKS})
	if err != nil {
		return nil
	}
	f := os.NewFile(uintptr(fd), path)
	defer f.Close()
	info, err := f.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return nil
	}
	text, _ := io.ReadAll(io.LimitReader(f, min(info.Size(), most))) // What cannot be read is trusted by no program.
	return text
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
