package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/internal/assets"
	"github.com/agent-runner/agent-runner/rpc"
)

// smallRoot returns a root file system with a few of the host's programs, as setup has then changed it.
func smallRoot(t *testing.T, setup string) string {
	t.Helper()
	dir := user{}.dir(t)
	user{}.sh(t, dir, `programs="/bin/bash /bin/cat /bin/true /usr/bin/env /usr/bin/id /usr/bin/stat"
		cp --parents --dereference $programs $(ldd $programs | grep -o '/[^ :]*\.so[^ ]*' | sort -u) .; `+setup)
	return dir
}

// withEnv wraps a root file system as `docker save` would, with an ENV.
func withEnv(t *testing.T, root string, env ...string) string {
	t.Helper()
	dir := user{}.dir(t)
	user{}.sh(t, dir, fmt.Sprintf(`tar -cf layer.tar -C %s .
		echo '{"os":"linux","architecture":"%s","config":{"Env":["%s"]},"rootfs":{"type":"layers","diff_ids":["sha256:'$(sha256sum <layer.tar | cut -c-64)'"]}}' >config.json
		echo '[{"Config":"config.json","Layers":["layer.tar"]}]' >manifest.json; tar -cf image.tar *.json layer.tar`, root, runtime.GOARCH, strings.Join(env, `","`)))
	return dir + "/image.tar"
}

// image runs a subcommand as the operator.
func (s *service) image(t *testing.T, args ...string) outcome {
	t.Helper()
	return finish(t, user{}.runner(t, append([]string{"image", "--helper-config", s.helperConfig}, args...)...))
}

func (s *service) importImage(t *testing.T, args ...string) rpc.Digest {
	t.Helper()
	o := s.image(t, append([]string{"import", "--json"}, args...)...)
	if o.status != 0 {
		t.Fatalf("the import failed: %s", o.stderr)
	}
	return rpc.Digest(decode[assets.Entry](t, o.stdout).Digest)
}

func on(kind rpc.BackendKind, profile, text string) *rpc.RunJobRequest {
	r := script(text)
	r.Backend = rpc.Backend{Kind: kind, Profile: profile}
	return r
}

func (s *service) run(t *testing.T, r *rpc.RunJobRequest) *rpc.RunJobResult {
	t.Helper()
	result, err := s.Run(t.Context(), r)
	check(t, err)
	return result
}

// fails checks a result's status, and the texts in its error's message, hint and console.
func fails(t *testing.T, r *rpc.RunJobResult, status rpc.Status, texts ...string) {
	t.Helper()
	if r.Status != status || r.Error == nil {
		t.Fatalf("status %s, error %+v; want %s", r.Status, r.Error, status)
	}
	for _, want := range texts {
		contains(t, "the error", r.Error.Message+" | "+r.Error.Hint+" | "+r.Error.Details["console"], want)
	}
}

// ownersSetup and ownersScript show whether an image's owners, modes and links are as they were.
const (
	ownersSetup = `mkdir -p etc var/home/dev; ln -s /var/home home; echo 'dev:x:1000:1000::/home/dev:/bin/sh' >etc/passwd
		for owner in 0 33 1000; do echo of $owner >f$owner; chown $owner:$owner f$owner; chmod 600 f$owner; done
		ln f33 hard; ln -s /f1000 soft; chmod u+s usr/bin/id`
	ownersScript = `stat -c '%u:%g %h' /f0 /f33 /f1000; cat /f0 /hard /soft; id -un; echo >/new || echo written >/f1000; cat /soft; echo x >~/f && cat ~/f`
	ownersOutput = "0:0 1\n33:33 2\n1000:1000 1\nof 1000\njob\nwritten\nx\n"
)

func TestAJobSeesItsImageAsItWasMade(t *testing.T) {
	s := serveWithDisks(t)
	root := smallRoot(t, ownersSetup+"; mkdir -p opt/kit; cp bin/cat opt/kit/show; ln -s /workspace app; mkdir -m 700 root; cp bin/cat root")
	digest := s.importImage(t, withEnv(t, root, "PATH=bin:/workspace/bin:/app/bin:/opt/kit:/usr/bin:/bin", "MODE=a=b c", "HOME=/root", "LANG=C", "OVER=image"))

	r := s.run(t, on(rpc.Container, "", ownersScript))
	equal(t, "owners and links", r.Stdout.Text, ownersOutput)
	equal(t, "image", r.Image, digest)

	request := on(rpc.Container, "", `echo "$MODE|$HOME|$LANG|$OVER"`)
	request.Command.Env, request.Policy.AllowedEnv = map[string]string{"OVER": "request"}, []string{"OVER"}
	equal(t, "the environment", s.run(t, request).Stdout.Text, "a=b c|/home/job|C|request\n")

	request.Command.Argv = []string{"show", "/etc/hostname"}
	request.Workspace.Files = map[string]rpc.File{"bin/show": {Content: []byte("#!/bin/bash\necho impostor"), Executable: true}}
	equal(t, "the image's PATH, but for the workspace", s.run(t, request).Stdout.Text, "sandbox\n")

	request.Command.Argv = []string{"sleep"}
	fails(t, s.run(t, request), rpc.StatusSetupFailed, `"sleep" is not on`, "backend.image")

	request.Command.Argv = []string{"/root/absent"}
	fails(t, s.run(t, request), rpc.StatusSetupFailed, "may not enter a directory")
	request.Command.Argv, request.Policy.Executables = []string{"/root/cat"}, map[string]rpc.Executable{"cat": {SHA256: strings.Repeat("0", 64)}}
	fails(t, s.run(t, request), rpc.StatusPolicyDenied, "permission denied") // and not its hash

	embedded := user{}.run(t, on(rpc.Container, "", ownersScript), "--store-dir", user{}.dir(t), "--helper-config", s.helperConfig)
	equal(t, "root's embedded run", embedded.Replay.ResultSHA256, r.Replay.ResultSHA256)
	fails(t, alice.run(t, on(rpc.Container, "", "true"), "--store-dir", alice.dir(t)), rpc.StatusBackendUnavailable, "need root or its helper", "--socket")
}

func TestAReplayUsesTheImageOfItsOriginal(t *testing.T) {
	s := serveWithDisks(t)
	fails(t, s.run(t, on(rpc.Container, "", "true")), rpc.StatusBackendUnavailable, `no image "default"`, "agent-runner image import")
	first := smallRoot(t, "echo first >version")
	digest := s.importImage(t, first)
	original := s.run(t, on(rpc.Container, "", "cat /version"))
	replay := func() *rpc.RunJobResult {
		r, err := s.Replay(t.Context(), original.JobID)
		check(t, err)
		return r
	}

	s.importImage(t, smallRoot(t, "echo second >version"), "--name", "default")
	equal(t, "a new job", s.run(t, on(rpc.Container, "", "cat /version")).Stdout.Text, "second\n")
	again := replay()
	equal(t, "the replay", fmt.Sprint(again.Stdout.Text, again.Image, *again.Replay.Matches), fmt.Sprint("first\n", digest, true))

	equal(t, "removal", s.image(t, "remove", assets.Digest(digest).Short()).stdout, "removed "+string(digest)+"\n")
	lost := replay()
	fails(t, lost, rpc.StatusBackendUnavailable, string(digest))
	lost, err := s.Replay(t.Context(), lost.JobID)
	check(t, err)
	fails(t, lost, rpc.StatusBackendUnavailable, string(digest))
	equal(t, "the digest of the same import", s.importImage(t, first), digest)
	equal(t, "the replay after that", *replay().Replay.Matches, true)
}

func TestTheImageCommands(t *testing.T) {
	s := serveWithDisks(t)
	root := smallRoot(t, "")
	contains(t, "an empty list", s.image(t, "list", "--json").stdout, `"entries": []`)
	imported := s.image(t, "import", root)
	contains(t, "progress", imported.stderr, "layer 1 of 1")
	contains(t, "names", imported.stdout, "default "+filepath.Base(root))
	equal(t, "the list", s.image(t, "list").stdout, imported.stdout)

	for want, args := range map[string][]string{
		"absent.tar: no such file":   {"import", root + "/absent.tar"},
		"holds no files":             {"import", tree(t, "mkdir d; tar -C d -cf empty.tar .") + "/empty.tar"},
		"its content has the digest": {"import", tree(t, "tar -xf "+withEnv(t, root, "A=b")+"; echo more >>layer.tar; tar -cf forged.tar *.json layer.tar") + "/forged.tar"},
		"taken for a digest":         {"import", root, "--name", "0123456789ab"},
		`there is no image "../.."`:  {"remove", "../.."},
		`there is no kernel "other"`: {"remove", "--kernel", "other"},
		"/bin/cat":                   {"kernel", root + "/bin/cat"},
	} {
		o := s.image(t, args...)
		equal(t, fmt.Sprint(args, ": status"), o.status, 1)
		contains(t, fmt.Sprint(args), o.stderr, want)
	}
	contains(t, "a plain user's import", finish(t, alice.runner(t, "image", "import", root)).stderr, "takes root")

	running := s.submit(t, interactive(on(rpc.Container, "", "echo begun; read; cat /etc/hostname")))
	s.awaitOutput(t, "the job has begun", running)
	equal(t, "removal", s.image(t, "remove", "default").status, 0)
	equal(t, "what is left", user{}.sh(t, s.helperHome+"/state/assets", "find . -mindepth 2 ! -name names.json"), "")
	check(t, s.Input(t.Context(), rpc.InputParams{JobID: running, EOF: true}))
	equal(t, "a job that was running on it", s.wait(t, running).Stdout.Text, "begun\nsandbox\n")
}

func interactive(r *rpc.RunJobRequest) *rpc.RunJobRequest {
	r.Command.Interactive = true
	return r
}

func TestAProfileSetsTheImageTheUidsAndTheCeilings(t *testing.T) {
	s := serveWithHelper(t, `[profiles.small]
		image = "other"
		job_ids = {first = 61900, count = 1}
		limits = {memory_mb = 64, disk_mb = 20}`)
	needDisks(t)
	s.importImage(t, smallRoot(t, "echo default >version"))
	s.importImage(t, smallRoot(t, "echo other >version"), "--name", "other")

	r := s.run(t, on(rpc.Container, "small", `cat /version; read -r _ host _ </proc/self/uid_map; echo $host $(($(stat -fc '%b * %S' /dev/shm) >> 20))`))
	equal(t, "the image, the host's uid and the default memory", r.Stdout.Text, "other\n61900 64\n")

	greedy := on(rpc.Container, "small", "true")
	greedy.Limits.MemoryMB = new(int64(65))
	r = s.run(t, greedy)
	fails(t, r, rpc.StatusPolicyDenied, "memory_mb", "64")
	equal(t, "code", codeOf(r), rpc.CodeLimitExceeded)
	validation, err := s.Validate(t.Context(), greedy)
	check(t, err)
	equal(t, "job.validate", validation.PolicyDecision.Action, rpc.Deny)
	offline := user{}.runner(t, "validate", "--helper-config", s.helperConfig, "--request", "-")
	offline.Stdin = strings.NewReader(`{"command":{"argv":["true"]},"backend":{"kind":"container","profile":"small"},"limits":{"disk_mb":21}}`)
	contains(t, "validate", finish(t, offline).stdout, string(rpc.CodeLimitExceeded))
	greedy.Backend.Profile = ""
	equal(t, "the same under another profile", s.run(t, greedy).Status, rpc.StatusCompleted)

	fails(t, s.run(t, on(rpc.Container, "smal", "true")), rpc.StatusBackendUnavailable, `no profile "smal"`, "default, small")
	fails(t, s.run(t, on(rpc.LocalProcess, "small", "true")), rpc.StatusBackendUnavailable, "has no profile")
	_, err = s.CreateWorkspace(t.Context(), rpc.WorkspaceParams{WorkspaceSettings: rpc.WorkspaceSettings{Backend: &rpc.Backend{Kind: rpc.Container, Profile: "smal"}}})
	contains(t, "a workspace with that profile", fmt.Sprint(err), `"smal" is none of default, small`)
	info, err := s.Info(t.Context())
	check(t, err)
	equal(t, "system.info", fmt.Sprint(info.Backends[1].Kind, info.Backends[1].Available, info.Backends[1].Profiles), "containertrue [default small]")
}

func TestAnImageThatOthersCouldChangeIsRefused(t *testing.T) {
	s := serveWithDisks(t)
	dir := s.helperHome + "/state/assets/images/" + strings.TrimPrefix(string(s.importImage(t, smallRoot(t, ""))), "sha256:")
	layers, _ := filepath.Glob(s.helperHome + "/state/assets/layers/*")
	for _, path := range []string{layers[0] + "/root.ext4", layers[0], dir + "/config.json", dir + "/asset.json", dir, filepath.Dir(dir) + "/names.json", s.helperHome + "/state/assets"} {
		info, err := os.Stat(path)
		check(t, err)
		for _, expose := range []func() error{
			func() error { return os.Chmod(path, info.Mode()|0o020) },
			func() error { return os.Chown(path, int(daemonUser.uid), 0) },
		} {
			check(t, expose())
			fails(t, s.run(t, on(rpc.Container, "", "true")), rpc.StatusBackendUnavailable, path+" must belong to root")
			check(t, os.Chown(path, 0, 0))
			check(t, os.Chmod(path, info.Mode()))
		}
	}
	equal(t, "once it is mended", s.run(t, on(rpc.Container, "", "true")).Status, rpc.StatusCompleted)
}

func TestAStringGoesToShOnAnImageWithoutBash(t *testing.T) {
	s := serveWithDisks(t)
	s.importImage(t, smallRoot(t, "mv bin/bash bin/sh"))
	r := on(rpc.Container, "", "")
	r.Command = rpc.Command{Shell: "echo $0"}
	equal(t, "the shell", s.run(t, r).Stdout.Text, "sh\n")
}

func TestAJobGetsItsOwnFilesWhateverAnImageHasThere(t *testing.T) {
	s := serveWithDisks(t)
	s.importImage(t, smallRoot(t, `mkdir -p conf etc/hostname; echo 'app:x:5:5::/:/bin/sh' >conf/users; ln -s /conf/users etc/passwd; mkfifo etc/group
		echo theirs >shared; ln shared etc/resolv.conf; echo >etc/hostname/f; ln -s conf run`))
	equal(t, "the files", s.run(t, on(rpc.Container, "", "cat /conf/users /shared /etc/hostname /etc/resolv.conf; id -un 5; id -gn")).Stdout.Text,
		"app:x:5:5::/:/bin/sh\ntheirs\nsandbox\nnameserver 127.0.0.1\napp\njob\n")
	s.importImage(t, smallRoot(t, "mkdir etc; truncate -s 9M etc/passwd"), "--name", "default")
	fails(t, s.run(t, on(rpc.Container, "", "true")), rpc.StatusBackendUnavailable, "/etc/passwd: it is larger than 1 MiB")
}
