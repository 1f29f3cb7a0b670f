//go:build testhost

//nolint:thelper // the steps are the tests themselves
package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// e2bTemplate builds a template whose start command chooses a name, and then counts the questions that it gets.
func (h *installation) e2bTemplate(t *testing.T, kind rpc.BackendKind) {
	configure(t, fmt.Sprintf("http.addr = \"127.0.0.1:3000\"\ne2b.backend = %q\n", kind))
	restart(t, daemonUnit)
	defer restart(t, daemonUnit)
	defer configure(t, "")
	key := e2bKey{t, "http://127.0.0.1:3000", asRoot(t, "agent-runner key create --kind e2b")}
	key.build("counter", `{"fromImage": "default", "steps": [{"type": "RUN", "args": ["mkfifo ask answer"]}],
		"startCmd": "read name </proc/sys/kernel/random/uuid; while read <ask; do echo $name $((++count)) >answer; done",
		"readyCmd": "echo >ask; cat answer"}`)
	ask := func(b e2bBox) (name, count string) {
		name, count, _ = strings.Cut(b.sh("echo >ask; cat answer"), " ")
		return name, count
	}
	one, other := key.create(`{"templateID":"counter","timeout":900,"envVars":{"OWN":"one"}}`), key.create(`{"templateID":"counter","timeout":900}`)
	name, count := ask(one)
	othersName, othersCount := ask(other)
	equal(t, "the counts, after the ready command's", count+othersCount, "2\n2\n")
	equal(t, "whether both go on from the process that the build started", name == othersName, kind == rpc.Firecracker)
	equal(t, "a command", one.sh("echo $USER $PWD $OWN $E2B_SANDBOX"), "user /home/user one true\n")
	equal(t, "an upload", one.envd("POST", "/files?path=/etc/own&username=root", "hello").status, 200)
	equal(t, "which of the two has it", one.sh("cat /etc/own")+other.sh("cat /etc/own 2>/dev/null; :"), "hello")
	contains(t, "the metrics", key.expect(200, "GET", one.path()+"/metrics", ""), `"memTotal":`)

	key.expect(204, "POST", one.path()+"/pause", "")
	key.expect(201, "POST", one.path()+"/connect", "")
	laterName, count := ask(one)
	equal(t, "after a pause", laterName+count, name+"3\n")

	for _, path := range []string{one.path(), other.path(), "/templates/counter"} {
		key.expect(204, "DELETE", path, "")
	}
	asRoot(t, "agent-runner key revoke "+key.id())
	await(t, "no drive or memory is left", func() bool { return guestFiles(t) == "" })
}
