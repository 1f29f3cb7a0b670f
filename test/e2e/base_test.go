package e2e

import (
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/rpc"
)

// Jails of one helper share a root's files and, one after the other, a uid and its user namespace.
func TestAJobMarksNothingThatTheNextOneHas(t *testing.T) {
	s := serveWithHelper(t, "job_ids = {first = 61960, count = 1}")
	needDisks(t)
	run := func(text string) *rpc.RunJobResult {
		eventually(t, "the uid is free", func() bool { return len(remains(s.helperHome+"/state")) == 0 })
		for {
			if r := s.run(t, script(text)); r.Error == nil || !strings.Contains(r.Error.Message, "uid is in use") {
				return r
			}
		}
	}
	const view = `cat /proc/self/uid_map /proc/self/projid_map /proc/self/setgroups /proc/net/snmp /proc/sysvipc/shm; hostname
		find / /etc /dev/shm /dev/pts /tmp /home/job /workspace -xdev -maxdepth 2 -printf '%p %m\n'`
	before := run(view)
	marking := run(`for f in projid_map uid_map gid_map; do (echo 7 7 1 >/proc/self/$f) 2>/dev/null && echo wrote $f; done
		(echo deny >/proc/self/setgroups) 2>/dev/null && echo wrote setgroups
		for d in / /etc /dev /run /home /var; do { touch $d/mark || chmod 777 $d; } 2>/dev/null && echo wrote $d; done
		touch /tmp/mark /dev/shm/mark ~/mark mark; chmod 700 /tmp ~ .; ipcmk -M 4096 >/dev/null; (: </dev/tcp/127.0.0.1/9) 2>/dev/null; echo done`)
	equal(t, "what the marking job says", marking.Stdout.Text+marking.Stderr.Text, "done\n")
	after := run(view)
	contains(t, "the view", after.Stdout.Text+after.Stderr.Text, "/etc/passwd 644\n")
	equal(t, "what a later job sees", after.Stdout.Text, before.Stdout.Text)
}

func TestUnderTheHelperTheAgentHasFourCapabilitiesAndNoneOfItsDescriptors(t *testing.T) {
	s := serveWithDisks(t)
	s.submitRunning(t, "sleep 600")
	agent := s.warmAgents(t, 1)[0] // which this job has
	for field, want := range map[string]string{"CapPrm": "0000000000203004", "CapBnd": "0000000000000000", "NoNewPrivs": "1"} {
		equal(t, field, procField(t, agent, field), want)
	}
	equal(t, "its groups", strings.TrimSpace(user{}.sh(t, "/", "sed -n 's/^Groups://p' /proc/"+agent+"/status")), "")
	const usual = `^/dev/null$|^/workspace$|^(pipe|anon_inode):|/(tasks|cgroup.procs|agent-runner-guest)$`
	others := user{}.sh(t, "/proc/"+agent+"/fd", "readlink * | grep -vE '"+usual+"' | cut -d: -f1")
	equal(t, "its other descriptors", others, "socket\n")
}
