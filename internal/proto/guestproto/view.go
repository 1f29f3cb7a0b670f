package guestproto

import "github.com/agent-runner/agent-runner/internal/proto/wire"

// A View completes the file system of a jail that was left unfinished. All paths are absolute and clean, unless they say otherwise.
type View struct {
	// ReadOnly makes the workspace read-only.
	ReadOnly bool
	// KeepPrograms says that the operator lists programs. Nothing may then be put among the sandbox's own, or their libraries and settings.
	KeepPrograms bool
	// OwnPath, unless empty, is the host's path of the directory that the workspace stands for. The workspace appears there too, if it can.
	OwnPath string
	// Home, unless empty, is the host's path of the caller's home. It is a writable directory in the sandbox,
	// and the Mounts in it appear in the job's own home too.
	Home   string
	Mounts []Mount
	// Links have their targets as their Text. They and the Files give way to whatever is there already.
	Links, Files []NamedText
}

// Fields implements wire.Message.
func (v *View) Fields(c *wire.Codec) {
	c.Bools(&v.ReadOnly, &v.KeepPrograms)
	wire.Text(c, &v.OwnPath, &v.Home)
	wire.List(c, &v.Mounts, func(m *Mount) { m.fields(c) })
	for _, list := range []*[]NamedText{&v.Links, &v.Files} {
		wire.List(c, list, func(t *NamedText) { wire.Text(c, &t.Path, &t.Text) })
	}
}

// A NamedText is a file or a symlink.
type NamedText struct{ Path, Text string }

// A Mount attaches one of the sources that the jail was launched with.
type Mount struct {
	// Source is the index of that source.
	Source int
	// Target may be the workspace itself.
	Target string
	// PrivateWrites lays a writable layer of the sandbox's own over the source.
	PrivateWrites bool
	Covers        []Cover
	// Guarded says that the Covers lie on the host's own files. The job then cannot move them,
	// and they come back after the host has replaced a file.
	Guarded bool
	// Optional lets the sandbox do without the mount if nothing may be put at its Target.
	Optional bool
}

func (m *Mount) fields(c *wire.Codec) {
	wire.Numbers(c, &m.Source)
	wire.Text(c, &m.Target)
	c.Bools(&m.PrivateWrites, &m.Guarded, &m.Optional)
	wire.List(c, &m.Covers, func(cover *Cover) {
		wire.Text(c, &cover.Path, &cover.Text)
		wire.Numbers(c, &cover.Kind)
	})
}

// A Cover keeps a job from a path of a Mount. It has no effect while nothing is there.
type Cover struct {
	// Path is relative to the mount, and leads through no symlink.
	Path string
	Kind CoverKind
	Text string
}

// A CoverKind says what the job finds at the path of a Cover.
type CoverKind int

// The kinds. In place of a directory, the first three have an empty one.
const (
	CoverStandIn    CoverKind = iota // a read-only file that holds Text
	CoverScratch                     // such a file that is writable, and the sandbox's own
	CoverUnreadable                  // one that cannot be opened
	CoverReadOnly                    // what the host has, read-only
	// CoverForbidden is for a Guarded path that must not come to exist. If it does, it is removed, and the sandbox ends.
	CoverForbidden
)

// An Environment is what a sandbox's processes get of the caller's. It needs no unfinished jail.
type Environment struct {
	// Path goes before the sandbox's own PATH.
	Path []string
	// Variables are KEY=VALUE, laid over the sandbox's own.
	Variables []string
	// Authorities are further certificate authorities to trust, as PEM.
	Authorities string
	// GitConfig is the text of git's system configuration. GitIgnore and GitAttributes are those of the files that a user has for all repositories.
	GitConfig, GitIgnore, GitAttributes string
	// Umask replaces 022 if HasUmask is set.
	Umask    int
	HasUmask bool
}

// Fields implements wire.Message.
func (e *Environment) Fields(c *wire.Codec) {
	wire.Texts(c, &e.Path)
	wire.Texts(c, &e.Variables)
	wire.Text(c, &e.Authorities, &e.GitConfig, &e.GitIgnore, &e.GitAttributes)
	wire.Numbers(c, &e.Umask)
	c.Bools(&e.HasUmask)
}

// BundleVariables name a file of certificate authorities to OpenSSL, Go, Ruby and uv, and then to the programs that go their own way.
var BundleVariables = []string{
	"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS", "npm_config_cafile",
	"CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE",
}

// SystemBundles are where distributions keep the authorities that they trust.
var SystemBundles = []string{
	"/etc/ssl/certs/ca-certificates.crt",                // Debian, Alpine and Arch
	"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", // Fedora and RHEL
	"/etc/pki/tls/certs/ca-bundle.crt",                  // older ones of that family
	"/etc/ssl/ca-bundle.pem",                            // openSUSE
	"/etc/ssl/cert.pem",
}
