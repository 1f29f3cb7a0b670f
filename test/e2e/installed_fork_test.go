//go:build testhost

//nolint:thelper // the steps are the tests themselves
package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/rpc"
)

// pythonCounter answers each line in the FIFO ask with the next number, random bytes and the time. It also holds 100 MiB.
const pythonCounter = `mkfifo ask answer; python3 -c '
import os, time
count, ballast = 0, os.urandom(1 << 20) * 100
while True:
    open("ask").read()
    count += 1
    with open("answer", "w") as answer:
        print(count, os.urandom(16).hex(), int(time.time()), file=answer)
' &>/dev/null &`

// count asks a pythonCounter, and checks its time.
func (b box) count() (count, random string) {
	b.t.Helper()
	began := time.Now().Unix()
	fields := strings.Fields(b.sh("echo >ask; cat answer"))
	if seconds, _ := strconv.ParseInt(fields[2], 10, 64); seconds < began-1 || seconds > time.Now().Unix() {
		b.t.Errorf("the guest's time is %d, and the host's was %d", seconds, began)
	}
	return fields[0], fields[1]
}

func (b box) counts(what, want string) {
	b.t.Helper()
	count, _ := b.count()
	equal(b.t, "the count "+what, count, want)
}

func (h *installation) forksOfAGuest(t *testing.T) {
	b := h.site(rpc.Firecracker).box(t, rpc.SandboxSettings{})
	b.sh(pythonCounter)
	b.counts("at first", "1")
	b.counts("next", "2")
	began := time.Now()
	children := b.fork(3)
	t.Logf("three forks took %v", time.Since(began))
	randoms, uids := map[string]bool{}, map[string]bool{}
	for _, one := range append(children, b) {
		count, random := one.count()
		t.Log(one.id, count, random)
		equal(t, "the count of "+string(one.id), count, "3")
		randoms[random] = true
	}
	for _, pid := range vmms() {
		uids[procField(t, pid, "Uid")] = true
		t.Log("a VMM:", strings.Fields(asRoot(t, "grep -E '^(Pss|Rss|Anonymous):' /proc/"+pid+"/smaps_rollup")))
	}
	equal(t, "distinct random bytes and uids", fmt.Sprint(len(randoms), len(uids)), "4 4")
	small := 0
	for _, pid := range vmms() {
		if kib, _ := strconv.Atoi(procField(t, pid, "RssAnon")); kib < 100<<10 {
			small++
		}
	}
	equal(t, "how many have less memory of their own than the process holds", small, 3)
	children[0].counts("of one child, again", "4")
	children[0].fork(1)[0].counts("of a grandchild", "5")
	equal(t, "a guest's drive behind a loop device", asRoot(t, "cat /sys/block/loop*/loop/backing_file 2>/dev/null | grep drive$ || :"), "")
}

func (h *installation) pausedGuest(t *testing.T) {
	secrets := []rpc.Secret{{Env: "TOKEN", Value: "hunter2-hunter2", Hosts: []string{"api.example.test"}}}
	b := h.site(rpc.Firecracker).box(t, rpc.SandboxSettings{Secrets: secrets, Policy: rpc.Policy{AllowedHosts: secrets[0].Hosts}})
	giveSecretsAgain := func() {
		_, err := b.ResumeSandbox(t.Context(), b.id)
		explains(t, "a resume by a daemon that lacks the values", err, "never stored", "sandbox.update")
		_, err = b.UpdateSandbox(t.Context(), rpc.SandboxUpdateParams{ID: b.id, Secrets: secrets})
		check(t, err)
	}
	b.sh(pythonCounter)
	b.counts("at first", "1")
	c := b.checkpoint("")
	b.pause()
	equal(t, "the VMMs of a paused guest", len(vmms()), 0)
	stored := []string{installedStore + "/callers/0/sandboxes", installedStore + "/callers/0/sandbox-checkpoints", longState + "/volumes"}
	equal(t, "whether the secret's value is stored, and its placeholder", fmt.Sprint(holds(t, "hunter2", stored), holds(t, "agent_runner_placeholder_", stored)), "false true")
	restart(t, helperUnit)
	b.counts("after a pause and a restart of the helper", "2")

	running := b.background("read word; echo $word")
	restart(t, daemonUnit+" "+helperUnit)
	equal(t, "a guest whose helper has stopped", fmt.Sprint(b.info().State, len(vmms())), "paused0")
	giveSecretsAgain()
	check(t, b.Input(t.Context(), rpc.InputParams{JobID: running, Data: []byte("woken\n")}))
	equal(t, "its command", b.wait(running).Stdout.Text, "begun\nwoken\n")
	b.counts("after that", "3")

	restart(t, helperUnit)
	await(t, "the guest is paused", func() bool { return b.info().State == rpc.SandboxPaused })
	killAndAwait(t, daemonUnit)
	giveSecretsAgain()
	b.counts("after a restart of the helper alone", "4")
	b.restore("")
	b.counts("after a restore", "2")

	for what, change := range map[string]string{
		"on another CPU": `saved["CPU"].append("absent_feature")`, "cannot restore its memory": `saved["State"] = saved["State"][:400]`,
	} {
		asRoot(t, `python3 -c '
import glob, json, sys
for path in glob.glob(sys.argv[1] + "/volumes/*.saved"):
    saved = json.load(open(path))
    saved["CPU"] = [word for word in saved["CPU"] if word != "absent_feature"]
    `+change+`
    json.dump(saved, open(path, "w"), separators=(",", ":"))
' `+longState)
		contains(t, "the notice of a restore", b.restore("").Notice, what)
		equal(t, "its files, without the process", b.sh("ls; cat /proc/[0-9]*/comm | grep -c python3 || :"), "answer\nask\n0\n")
	}
	b.deleteCheckpoint(c.Checkpoint)
	check(t, b.DeleteSandbox(t.Context(), b.id))
	await(t, "no drive, memory or layer is left", func() bool { return guestFiles(t) == "" })
	h.onlyTheServicesRun(t)
}

// holds reports whether a file beneath the directories has a text. It passes over holes, of which they have gigabytes.
func holds(t *testing.T, text string, dirs []string) bool {
	for path := range strings.Lines(asRoot(t, "find "+strings.Join(dirs, " ")+" -type f")) {
		f, err := os.Open(strings.TrimSpace(path))
		check(t, err)
		defer f.Close()
		for end := int64(0); ; {
			start, err := f.Seek(end, unix.SEEK_DATA)
			if errors.Is(err, unix.ENXIO) {
				break
			}
			end, err = f.Seek(start, unix.SEEK_HOLE)
			check(t, err)
			data := make([]byte, end-start)
			_, err = f.ReadAt(data, start)
			check(t, err)
			if bytes.Contains(data, []byte(text)) {
				return true
			}
		}
	}
	return false
}

func restart(t *testing.T, units string) {
	asRoot(t, "systemctl reset-failed 'agent-runner*'; systemctl restart "+units)
}

func (h *installation) upgradeUnderAServer(t *testing.T) {
	b := h.site(rpc.LocalProcess).box(t, rpc.SandboxSettings{})
	b.serveEcho(4, 8000)
	const sum = "cat big ~/notes /tmp/scratch | cksum"
	before, address := b.sh("head -c 5M /dev/urandom >big; echo home >~/notes; echo tmp >/tmp/scratch; "+sum), b.publish(8000)
	daemon, helper := property(t, daemonUnit, "MainPID"), property(t, helperUnit, "MainPID")
	asRoot(t, "systemctl reset-failed 'agent-runner*'; dpkg --install /payload/next.deb")
	equal(t, "which service is new", fmt.Sprint(property(t, daemonUnit, "MainPID") != daemon, property(t, helperUnit, "MainPID") != helper), "true false")
	r := b.exec(shell(sum))
	equal(t, "the files, with no notice", r.Stdout.Text+r.Notice, before)
	mustEcho(t, address)
	b.stop()
	await(t, "the old helper has made way", func() bool { return property(t, helperUnit, "MainPID") != helper })
	equal(t, "the files under the new helper", b.sh(sum), before)
	check(t, b.DeleteSandbox(t.Context(), b.id))
	h.onlyTheServicesRun(t)
}
