//go:build testhost

//nolint:thelper // the steps are the tests themselves
package e2e

import (
	"testing"
	"time"

	"github.com/agent-runner/agent-runner/rpc"
)

// network configures the installed daemon as the manual says, and puts it back. With
// Firecracker, the test host has the slower clients too.
func (h *installation) network(t *testing.T, kind rpc.BackendKind) {
	const (
		dropIn  = "/etc/systemd/system/" + daemonUnit + ".d"
		restart = "systemctl daemon-reload; systemctl reset-failed 'agent-runner*'; systemctl restart " + daemonUnit
	)
	o := online{Client: h.Client, remotes: startRemotes(t), kind: kind}
	before := readText(t, installedConfig)
	configure(t, o.config())
	asRoot(t, "printf '"+hostsLine+"' >>/etc/hosts; cp "+o.certificate+" /etc/remotes.pem; mkdir "+dropIn+
		"; printf '[Service]\\nEnvironment=SSL_CERT_FILE=/etc/remotes.pem\\n' >"+dropIn+"/ca.conf; "+restart)
	defer func() {
		configure(t, before+"\n")
		asRoot(t, "rm -r "+dropIn+"; "+restart)
	}()
	h.step(t, "an allowed host is reached, and another is listed", o.reachAndRefuse)
	h.step(t, "a large download arrives whole", o.download)
	h.step(t, "only a secret's own host gets it", o.keepTheSecret)
	if kind != rpc.LocalProcess {
		asRoot := o
		asRoot.user = "root"
		h.step(t, "from root too", asRoot.keepTheSecret)
	}
	if hasFirecracker() && kind != rpc.Container {
		for _, client := range []string{"curl", "git", "pip", "npm"} {
			h.step(t, client, func(t *testing.T) { o.fetchWith(t, client) })
		}
		h.step(t, "no signal makes a connection fail", func(t *testing.T) { o.connectUnderSignals(t, 20*time.Millisecond, 10) })
		h.step(t, "a workspace clones and pushes", func(t *testing.T) {
			b := o.cloneAndPush(t)
			t.Log("over HTTPS")
			o.pushOverSSH(t, b)
			lacksSecrets(t, o.remotes, installedStore, helperState+"/volumes", longState+"/volumes")
			check(t, b.DeleteWorkspace(t.Context(), b.id))
		})
	}
	journal := t.TempDir() + "/journal"
	asRoot(t, "journalctl --output=export >"+journal+"; grep -q 'job started' "+journal)
	lacksSecrets(t, o.remotes, installedStore, journal)
}
