package etc

import (
	"bytes"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/agent-runner/agent-runner/internal/credential"
	"github.com/agent-runner/agent-runner/internal/fstree"
)

// The rule: a jail gets what every user of the host can read, unless that holds a credential or describes this machine.

// aboutTheMachine are the parts of /etc that say who the host is, and not how a program works. A * stands for any ending.
var aboutTheMachine = strings.Fields(`
	machine-id machine-info hostid hostname HOSTNAME mailname motd* issue* update-motd.d ssl/certs/ssl-cert-snakeoil.pem pki/tls/certs/localhost.crt

	passwd* group* shadow* gshadow* subuid* subgid* sudo* doas.conf pam.* security polkit-1 sssd krb5* ldap* openldap nslcd.conf aliases*

	fstab crypttab mtab exports* auto.* lvm mdadm* zfs iscsi nvme samba default/grub* grub* kernel initramfs-tools dracut* udev

	hosts* resolv* nsswitch.conf network* NetworkManager netplan sysconfig dhcp* wpa_supplicant wireguard openvpn ipsec* ppp
	iptables nftables* ufw firewalld ssh letsencrypt postfix exim* cups

	systemd init.d rc0.d rc1.d rc2.d rc3.d rc4.d rc5.d rc6.d rcS.d rc.* cron* anacrontab logrotate* rsyslog* audit apparmor* selinux profile* bash.bashrc environment* ld.so.preload

	apt dnf yum* zypp pacman* cloud waagent* salt puppet* chef ansible rhsm pki/consumer pki/entitlement ubuntu-advantage landscape
	docker containerd containers kubernetes rancher agent-runner .git .etckeeper
`)

func describesTheMachine(path string) bool {
	for _, pattern := range aboutTheMachine {
		if pattern[0] != path[0] {
			continue
		}
		if start, open := strings.CutSuffix(pattern, "*"); path == pattern || open && strings.HasPrefix(path, start) {
			return true
		}
	}
	return false
}

// maxFile is the size of the largest file that comes. The loader's cache and a bundle of certificates are far smaller.
const maxFile = 4 << 20

// isPublic judges an entry by its name and its mode.
func isPublic(e *fstree.Entry) bool {
	if describesTheMachine(e.Path) {
		return false
	}
	switch e.Kind {
	case fstree.Dir:
		return e.Mode&0o005 == 0o005
	case fstree.File:
		return e.Mode&0o004 != 0 && e.Size <= maxFile
	default:
		return e.Kind == fstree.Symlink
	}
}

// An identity has the texts by which a file gives this machine away.
type identity [][]byte

func identityOf(source string) (own identity) {
	id, _ := os.ReadFile(source + "/machine-id") // A container may have none.
	if id = bytes.TrimSpace(id); len(id) == 32 {
		own = append(own, id)
	}
	// A name such as "ubuntu" is in many files by chance, and tells nothing.
	if name, _ := os.Hostname(); len(name) >= 8 && strings.ContainsAny(name, "0123456789-.") {
		own = append(own, []byte(name))
	}
	return own
}

// passwordLine matches a line that sets a password, whatever that is. In a project an ordinary word there counts for nothing.
var passwordLine = sync.OnceValue(func() *regexp.Regexp {
	const name, word = `(?:passw(?:or)?d|pass|pwd|secret|token|api_?key)`, `(?:[\w.-]*[._-])?`
	return regexp.MustCompile(`(?im)^[ \t]*(?:export[ \t]+|define\()?[$"']?(?:[\w.-]*` + name + `["']?[ \t]*[=:,]|` + word + name + `[ \t])[ \t]*[^\s=:]`)
})

func setsPassword(text []byte) bool {
	lower := bytes.ToLower(text) // The search costs far less than the pattern.
	mayHave := slices.ContainsFunc([]string{"pass", "pwd", "secret", "token", "key"}, func(part string) bool { return bytes.Contains(lower, []byte(part)) })
	return mayHave && !credential.IsBinary(text) && passwordLine().Match(text)
}

// publicPart returns what may be shown of a file, if anything. Programs' own files have words such as "secret" as
// examples of passwords, and no example can be told from a weak password. So such a file loses only those lines.
func (own identity) publicPart(path string, content []byte) (_ []byte, comes bool) {
	if slices.ContainsFunc(own, func(text []byte) bool { return bytes.Contains(content, text) }) {
		return nil, false
	}
	evidence := credential.Examine(path, content)
	if evidence > credential.Weak || evidence == credential.None && !setsPassword(content) {
		return content, evidence == credential.None
	}
	var kept []byte
	for line := range bytes.Lines(content) {
		if !setsPassword(line) && (!bytes.ContainsAny(line, "=:>") || credential.Examine(path, line) == credential.None) {
			kept = append(kept, line...)
		}
	}
	return kept, credential.Examine(path, kept) == credential.None
}
