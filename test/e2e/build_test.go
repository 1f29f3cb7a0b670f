//nolint:thelper // the cases are the tests themselves
package e2e

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/agent-runner/agent-runner/rpc"
)

// serveForBuilds returns a service whose image "base" has a shell and a few programs. more is added to its [images].
func serveForBuilds(t *testing.T, more string) *service {
	needPrograms(t, strings.Fields(sandboxPrograms)...)
	s, _ := serveWithRegistry(t, more)
	s.importImage(t, smallRoot(t, `programs=$(PATH=/usr/bin:/bin which sh rm mv mkdir ln head sleep perl)
		cp --parents --dereference $programs $(ldd $programs | grep -o '/[^ :]*\.so[^ ]*' | sort -u) .; ln -s bash bin/sh
		mkdir -p etc old/sub; echo old >old/sub/f; echo old >gone
		printf 'root:x:0:0::/root:/bin/sh\ndev:x:1500:1500::/:/bin/sh\n' >etc/passwd; printf 'root:x:0:\ndev:x:1500:\n' >etc/group`), "--name", "base")
	return s
}

func buildOf(dockerfile string) rpc.ImageBuildParams {
	return rpc.ImageBuildParams{Name: "app", Dockerfile: &rpc.File{Content: []byte(dockerfile)}}
}

// build returns the image, and a letter for each step: c if it was cached, r if it ran a job, and otherwise w.
func (s *service) build(t *testing.T, p rpc.ImageBuildParams) (_ *rpc.ImageBuild, steps string) {
	built, err := s.BuildImage(t.Context(), p, rpc.Events{})
	if err != nil {
		t.Fatalf("%v: %s", err, detail(err, "stderr"))
	}
	for _, step := range built.Steps {
		steps += map[[2]bool]string{{true, false}: "c", {false, true}: "r", {}: "w"}[[2]bool{step.Cached, step.JobID != ""}]
	}
	return built, steps
}

func (s *service) inImage(t *testing.T, image, text string) string {
	b := site{Client: s.Client, backend: rpc.Backend{Image: image}}.box(t, rpc.SandboxSettings{})
	defer func() { check(t, s.DeleteSandbox(t.Context(), b.id)) }()
	return b.sh(text)
}

const fullDockerfile = `# syntax=docker/dockerfile:1
ARG BASE=base
ARG WORD=global
FROM ${BASE} AS tools
ARG WORD
RUN mkdir /out && echo $WORD $TARGETOS. >/out/word && ln /out/word /out/same

FROM absent AS unused
RUN --mount=type=cache,target=/x false

FROM base
ARG COLOUR=red SIZE
ENV MODE="a b" TONE=$COLOUR
WORKDIR /srv
WORKDIR app
COPY --from=tools /out/ out/
COPY --chown=dev --chmod=640 one.txt link.txt *.md docs/
COPY src .
ADD bundle.tar.gz one.txt /opt/
COPY <<TEXT <<'RAW' /etc/
"$TONE"
TEXT
$TONE
RAW
RUN <<SCRIPT
mv /old /new
rm /gone
SCRIPT
RUN cat <<A >both && cat <<-B >>both
$COLOUR
A
	$SIZE
	B
RUN <<PERL
#!/usr/bin/env perl
open F, ">perl"; print F "$ENV{MODE}\n";
PERL
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
RUN ! false | true && \
    # a comment within
    mkdir -m 777 /any
USER dev
RUN ["/bin/sh", "-c", "id -u >/any/uid; sleep 1000 &"]
LABEL purpose=test
EXPOSE 80
ENTRYPOINT ["cat"]
CMD ["/any/uid"]
`

const (
	fullContext = `mkdir -p src/deep/skip src/empty pack/in; echo one >one.txt; ln -s /one.txt link.txt; echo a >a.md; echo b >b.md; echo no >not.md
		echo code >src/deep/f; chmod 755 src/deep/f; ln -s deep/f src/way; echo no >src/deep/x.log; echo no >src/deep/skip/f; echo yes >src/deep/skip/keep
		echo packed >pack/in/f; tar --owner=7 -czf bundle.tar.gz -C pack in
		printf '# comment\nnot.md\n**/*.log\nsrc/deep/skip\n!src/deep/skip/keep\n' >.dockerignore`
	fullCheck = `id -un; echo $PWD $MODE $TONE $COLOUR.; echo docs/* deep/* deep/skip/* empty /old* /gone*; stat -c '%U %a %h' docs/link.txt deep/f out/same; stat -c %u /opt/in/f
		cat out/word way /opt/in/f /opt/one.txt /etc/TEXT /etc/RAW /new/sub/f both perl /any/uid`
	fullOutput = "dev\n/srv/app a b blue .\ndocs/a.md docs/b.md docs/link.txt docs/one.txt deep/f deep/skip deep/skip/keep empty /old* /gone*\n" +
		"dev 640 1\nroot 755 1\nroot 644 2\n7\nglobal .\ncode\npacked\none\n\"blue\"\n$TONE\nold\nblue\n\na b\n1500\n"
)

func TestABuildCarriesOutADockerfile(t *testing.T) {
	t.Parallel()
	s := serveForBuilds(t, "")
	p := rpc.ImageBuildParams{Name: "app", Path: tree(t, fullContext), Args: map[string]string{"COLOUR": "blue", "STRAY": ""}}
	check(t, os.WriteFile(p.Path+"/Dockerfile", []byte(fullDockerfile), 0o644))
	first, steps := s.build(t, p)
	equal(t, "the steps", steps+fmt.Sprint(first.Warnings), `wwrwwwwwrrrrr[no ARG has taken the argument "STRAY"]`)
	equal(t, "the image", s.inImage(t, "app", fullCheck), fullOutput)
	record := s.get(t, first.Steps[2].JobID)
	equal(t, "the record of a RUN", fmt.Sprint(record.Status, " ", record.Backend), "completed container")

	for what, saved := range map[string]string{
		"again": fullDockerfile, "with a BOM and CRLF": "\ufeff" + strings.ReplaceAll(fullDockerfile, "\n", "\r\n"),
		"in UTF-16": "\xff\xfe" + strings.Join(strings.Split(fullDockerfile, ""), "\x00") + "\x00",
	} {
		p.Dockerfile = &rpc.File{Content: []byte(saved)}
		again, steps := s.build(t, p)
		equal(t, what, steps+string(again.Digest), "ccccccccccccc"+string(first.Digest))
	}
	for _, c := range [][2]string{
		{"touch one.txt; echo more >>not.md; echo >src/new.log", "ccccccccccccc"}, {"chmod 750 src/deep/f", "cccccwwwrrrrr"}, {"echo >>b.md", "ccccwwwwrrrrr"},
	} {
		user{}.sh(t, p.Path, c[0])
		_, steps = s.build(t, p)
		equal(t, "after "+c[0], steps, c[1])
	}
	for i, want := range []string{"r", "r", "c"} { // Each makes the same image.
		_, steps = s.build(t, buildOf(fmt.Sprint("FROM base\nRUN : ", min(i, 1))))
		equal(t, "a step that changes nothing", steps, want)
	}
	p.Name, p.Target, p.NoCache = "tools:1", "tools", true
	_, steps = s.build(t, p)
	equal(t, "a stage, without the cache", steps+s.inImage(t, "tools:1", "cat /out/word"), "rglobal .\n")

	archive := user{}.dir(t) + "/first.tar"
	equal(t, "an export", s.call(t, user{}, "image", "export", string(first.Digest), "-o", archive).stderr, "")
	exported, err := tarball.ImageFromPath(archive, nil)
	check(t, err)
	config, err := exported.ConfigFile()
	check(t, err)
	equal(t, "its config, as another reader sees it", fmt.Sprint(config.Config.Labels, config.Config.ExposedPorts, config.Config.Entrypoint, config.Config.Cmd), "map[purpose:test] map[80/tcp:{}] [cat] [/any/uid]")
	other := serveWithDisks(t)
	other.importImage(t, archive, "--name", "copy")
	equal(t, "its import elsewhere", other.inImage(t, "copy", fullCheck), fullOutput)
}

func TestABuildIsRefusedOrFailsAtItsLine(t *testing.T) {
	t.Parallel()
	s := serveForBuilds(t, "")
	dir := tree(t, "echo >f; ln -s /etc/hostname out; mkdir d; echo API_TOKEN=abc >d/.env")
	for instruction, want := range map[string]string{
		"ONBUILD RUN true":                  "request.invalid 3 ONBUILD is not supported",
		"RUN --mount=type=secret,id=a true": "request.invalid 3 RUN --mount is not supported",
		"RUN --network=host true":           "request.invalid 3 RUN --network=host",
		"ADD http://127.0.0.1/f /":          "request.invalid 3 ADD of a URL",
		"COPY --exclude=f . /":              "request.invalid 3 --exclude",
		"COPY --chmod=u+x f /":              "request.invalid 3 no mode in octal",
		"COPY --from=1 f /":                 "request.invalid 3 no stage before",
		"CPY f /":                           "request.invalid 3 did you mean COPY",
		"RUN <<END":                         "request.invalid 3 unterminated heredoc",
		"RUN echo \xe9":                     "request.invalid 3 UTF-8",
		"FROM --platform=linux/s390x base":  "request.invalid 3 linux/s390x",
		"FROM python:3":                     "policy.image_denied 3 [images] pull",
		"COPY absent /":                     string(rpc.CodeBuildFailed) + ` 3 the context has no "absent"`,
		"COPY out /":                        string(rpc.CodeBuildFailed) + ` 3 the context has no "out"`,
		"COPY ../../etc/hostname /":         string(rpc.CodeBuildFailed) + ` 3 the context has no "etc/hostname"`,
		"COPY --chown=nobody f /":           string(rpc.CodeBuildFailed) + ` 3 "nobody"`,
		"COPY d /d":                         `policy.path_denied 3 "d/.env" looks like a credential`,
		"RUN echo why >&2; exit 7":          string(rpc.CodeBuildFailed) + " 3 the status 7",
		"RUN echo $TOKEN >/kept":            string(rpc.CodeBuildFailed) + " 3 the value of a secret",
		"USER nobody\nRUN true":             string(rpc.CodeUserNotFound) + ` 4 "nobody"`,
		"ENV A=${B//?/${B//?/${B//?/$B}}}":  string(rpc.CodeBuildFailed) + " 3 too much text",
		"ENV '$'=$B$B$B X=${$//?/${$}}\nENV X=${$//?/${$}}": string(rpc.CodeBuildFailed) + " 4 too much text",
		"ENV B=$B$B$B\nENV X=${B##${B}b}":                   string(rpc.CodeBuildFailed) + " 4 too much text",
		strings.Repeat("ENV B=$B$B\n", 40):                  " too much text",
	} {
		p := buildOf("FROM base\nENV B=" + strings.Repeat("b", 999) + "\n" + instruction)
		p.Path, p.Secrets = dir, []rpc.Secret{{Env: "TOKEN", Value: "hunter2-hunter2"}}
		_, err := s.BuildImage(t.Context(), p, rpc.Events{})
		where, text, _ := strings.Cut(want, " ")
		if where != "" {
			line, rest, _ := strings.Cut(text, " ")
			equal(t, instruction, fmt.Sprint(rpc.CodeOf(err), " ", detail(err, "line")), where+" "+line)
			text = rest
		}
		contains(t, instruction, fmt.Sprint(err), text)
	}
	list, err := s.ListImages(t.Context())
	check(t, err)
	equal(t, "the images and layers that all that has left", fmt.Sprint(len(list.Images), s.imageLayers(t)), "1 0")
}

func TestARunIsUnderTheNetworksPolicy(t *testing.T) {
	t.Parallel()
	s := serveForBuilds(t, "")
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	address := server.Listener.Addr().String()
	reach := "(: </dev/tcp/" + strings.Replace(address, ":", "/", 1) + ") && echo reached >>/log || echo refused >>/log\n"
	p := buildOf("FROM base\nRUN " + reach + "RUN --network=none " + reach)
	s.build(t, p)
	equal(t, "by default", s.inImage(t, "app", "cat /log"), "refused\nrefused\n")
	p.Policy.AllowedHosts = []string{address}
	s.build(t, p)
	equal(t, "with the host allowed, whatever is cached", s.inImage(t, "app", "cat /log"), "reached\nrefused\n")
	p.Policy.AllowedHosts = append(p.Policy.AllowedHosts, "127.0.0.1:9")
	_, steps := s.build(t, p)
	equal(t, "with one more", steps, "cc")
	contains(t, "a RUN that goes on without a host", s.call(t, user{}, "image", "build", "-qt", "other", "--no-cache", "--allow-host", "127.0.0.1:9",
		tree(t, "echo 'FROM base\nRUN "+reach+"' >Dockerfile")).stderr, "line 2: RUN has succeeded, but it was refused a connection to 127.0.0.1")
	contains(t, "when that is cached", s.call(t, user{}, "image", "build", "-qt", "other", "--allow-host", "127.0.0.1:9",
		tree(t, "echo 'FROM base\nRUN "+reach+"' >Dockerfile")).stderr, "line 2: RUN is cached from a build in which it was refused")
	p.Policy.AllowedHosts, p.NoCache = nil, true
	fresh, _ := s.build(t, p)
	p.NoCache = false
	again, _ := s.build(t, p)
	equal(t, "after a build without the cache", again.Digest, fresh.Digest)
	removal, err := s.RemoveImage(t.Context(), rpc.ImageRemoveParams{Image: "app"})
	check(t, err)
	equal(t, "what goes with a name that others had before", fmt.Sprint(removal.Removed), fmt.Sprint([]rpc.Digest{again.Digest}))
	p.Policy.AllowedHosts = []string{"example.org"}
	_, err = s.BuildImage(t.Context(), p, rpc.Events{})
	equal(t, "beyond the operator's hosts", rpc.CodeOf(err), rpc.CodeNetworkDenied)
}

func TestABuiltImageIsItsCallersAndCountsAgainstAQuota(t *testing.T) {
	t.Parallel()
	s := serveForBuilds(t, "max_mb_per_caller = 60")
	build := func(u user, name, run string) outcome {
		return s.call(t, u, "image", "build", "-t", name, "--build-arg", "WHO="+name, tree(t, "printf 'FROM base\\nARG WHO\\nRUN "+run+"\\n' >Dockerfile"))
	}
	const large = "head -c 25M /dev/urandom >/large; echo $WHO | cat >/who /dev/stdin; echo said"
	hers := build(alice, "hers", large)
	contains(t, "the steps and their output", hers.stderr, "line 3: RUN head")
	contains(t, "the steps and their output", hers.stderr, "\nsaid\n")
	digest := strings.TrimSpace(hers.stdout)
	equal(t, "her job", s.call(t, alice, "exec", "--no-workspace", "--image", digest, "cat", "/who").stdout, "hers\n")
	for _, name := range []string{"hers", digest} {
		for _, args := range [][]string{{"exec", "--no-workspace", "--image", name, "true"}, {"image", "export", name}, {"image", "remove", name}} {
			contains(t, fmt.Sprint("his ", args), s.call(t, bob, args...).stderr, "there is no image")
		}
	}
	equal(t, "his list has it", strings.Contains(s.call(t, bob, "image", "list").stdout, "hers"), false)
	equal(t, "his build of the same step is cached", strings.Contains(build(bob, "hers", large).stderr, "cached"), false)
	equal(t, "his own under an imported name", build(bob, "base", "echo >/his").status, 0)
	equal(t, "what that name is to her", s.call(t, alice, "exec", "--no-workspace", "--image", "base", "cat", "/his").status, 1)

	equal(t, "the same image under a second name", s.call(t, alice, "image", "build", "-qt", "twin", "-t", "third", tree(t, "echo FROM hers >Dockerfile")).stdout, hers.stdout)
	equal(t, "the removal of that", s.call(t, alice, "image", "remove", "twin", "absent", "third").stdout, "untagged twin\nuntagged third\n")
	before := s.imageLayers(t)
	contains(t, "a second that does not fit", build(alice, "second", large).stderr, "images.max_mb_per_caller")
	equal(t, "what it has left", s.imageLayers(t), before)
	equal(t, "a sandbox on the first", s.call(t, alice, "sandbox", "create", "on", "--image", "hers").status, 0)
	equal(t, "her removal", s.call(t, alice, "image", "remove", "hers").stdout, "removed "+digest+"\n")
	contains(t, "the second, while that keeps it", build(alice, "second", large).stderr, "images.max_mb_per_caller")
	s.call(t, alice, "sandbox", "delete", "on")
	equal(t, "the second, after that", fmt.Sprint(build(alice, "second", large).status, s.imageLayers(t)), fmt.Sprint(0, before))
}

func TestABuildThatIsCutOffStartsAgainFromItsLastStep(t *testing.T) {
	t.Parallel()
	s := serveForBuilds(t, "")
	for i, cutOff := range []func(context.CancelFunc){
		func(hangUp context.CancelFunc) { hangUp() },
		func(context.CancelFunc) { s.daemon.kill(t) },
	} {
		ctx, cancel := context.WithCancel(t.Context())
		start := fmt.Sprintf("FROM base\nRUN echo %d >/first\nRUN ", i)
		_, err := s.BuildImage(ctx, buildOf(start+"echo begun; sleep 9419"), rpc.Events{Output: func(rpc.OutputChunk) error {
			cutOff(cancel)
			return nil
		}})
		cancel()
		equal(t, "it has failed", err != nil, true)
		eventually(t, "its command has ended", func() bool { return len(hostProcesses("sleep", "9419")) == 0 })
		if i == 1 {
			s.startDaemon(t)
		}
		_, steps := s.build(t, buildOf(start+"true"))
		equal(t, "the next", steps, "cr")
	}
	for _, p := range []rpc.ImageRemoveParams{{Image: "app"}, {Unused: true}} {
		_, err := s.RemoveImage(t.Context(), p)
		check(t, err)
	}
	equal(t, "the layers that are left", s.imageLayers(t), 0)
}

func TestABuildReadsItsContextAsDockerDoes(t *testing.T) {
	t.Parallel()
	s := serveForBuilds(t, "")
	dir := tree(t, `mkdir -p app in; mkdir -m 700 data1 app/shut; echo >app/f; chmod 4755 app/f; echo >README.md; echo >in/f; tar -cJf in.tar.xz in; printf 'data*\n!README.md\n' >.dockerignore`)
	build := func(dockerfile string) outcome {
		cmd := alice.runner(t, "--socket", s.socket, "image", "build", "-qt", "app", "-f", "-", dir)
		cmd.Stdin = strings.NewReader(dockerfile)
		return finish(t, cmd)
	}
	contains(t, "a source with a part that she cannot read", build("FROM base\nCOPY app /app").stderr, `"app/shut" of the context cannot be read`)
	long := strings.Repeat("a.", 200)
	equal(t, "others beside that", build(`FROM base AS one
		RUN echo old >/f
		FROM one AS one
		RUN echo new >/f
		FROM base
		ARG A=`+long+`
		ENV X="${A//./_}:${A//./-}"
		COPY --from=one /f /
		COPY *.md app/f /c/
		ADD --chmod=600 in.tar.xz README.md /c/`).stderr, "")
	equal(t, "the image", s.call(t, alice, "exec", "--no-workspace", "--image", "app", "-u", "root", "-c", "echo ${#X}; cat /f; stat -c %a /c/in /c/in/f /c/README.md /c/f").stdout, "801\nnew\n755\n644\n600\n4755\n")
	user{}.sh(t, dir, "echo app/shut >>.dockerignore")
	equal(t, "all of it, once that is ignored", build("FROM base\nCOPY . /all").stderr, "")
}

func TestImagesOverHTTP(t *testing.T) {
	t.Parallel()
	s := serveForBuilds(t, "")
	s.daemon.stop(t)
	s.flags = append(s.flags, "--addr", "127.0.0.1:0")
	s.startDaemon(t)
	key, err := s.CreateKey(t.Context(), rpc.KeyParams{Name: "harness"})
	check(t, err)
	web := bearer{t, s.url(t), key.Secret}
	events := web.expect(200, "/images/build", `{"name": "app", "stream": true, "files": {"Dockerfile": "FROM base\nRUN echo one\nRUN echo two >/f; cat /f"}}`)
	equal(t, "the events", strings.Join(regexp.MustCompile(`(?m)^event: .*`).FindAllString(events, -1), ""),
		"event: "+strings.Join(strings.Fields("progress progress started output progress started output result"), "event: "))
	contains(t, "the list", web.expect(200, "/images", ""), `"names":["app"]`)
	contains(t, "the export", web.expect(200, "/images/export?image=app", ""), "oci-layout")
	contains(t, "a build that fails", web.expect(422, "/images/build", `{"name": "app", "dockerfile": "FROM base\nRUN exit 1"}`), `"line":"2"`)
	web.expect(403, "/images/build", `{"name": "app", "path": "/tmp"}`)
	web.expect(200, "/images/remove", `{"image": "app"}`)
	web.expect(404, "/images/export?image=app", "")
}

// manyLayers builds more layers than a microVM has drives, with a RUN on the site's backend on top of them.
func manyLayers(t *testing.T, s site, base string) {
	p := buildOf("FROM " + base + "\nSHELL [\"/bin/bash\", \"-c\"]\n")
	for i := range 20 {
		p.Dockerfile.Content = fmt.Appendf(p.Dockerfile.Content, "COPY <<END /many/%c\n%d\nEND\n", 'a'+i%10, i)
	}
	p.Dockerfile.Content, p.Backend = append(p.Dockerfile.Content, "RUN echo $(cat /many/*) >/all\n"...), s.backend
	(&service{Client: s.Client}).build(t, p)
	s.backend.Image = p.Name
	equal(t, "the files", s.box(t, rpc.SandboxSettings{}).sh("cat /all /many/j"), "10 11 12 13 14 15 16 17 18 19\n19\n")
	_, err := s.RemoveImage(t.Context(), rpc.ImageRemoveParams{Image: p.Name})
	check(t, err)
}

func TestAnImageOfManyLayers(t *testing.T) {
	t.Parallel()
	manyLayers(t, site{Client: serveForBuilds(t, "").Client, backend: rpc.Backend{Kind: rpc.Container}}, "base")
}
