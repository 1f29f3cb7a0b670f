package e2b

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/oci"
	"github.com/agent-runner/agent-runner/internal/sys/atomicfs"
	"github.com/agent-runner/agent-runner/rpc"
)

// A builder runs one build, in the background.
type builder struct {
	client
	template string
	build    build
	recipe   *recipe
	base     *origin
	file     *dockerfile
	log      *buildLog
}

func (b *builder) run(ctx context.Context) {
	defer b.logs.Delete(b.build.ID)
	step, err := b.makeImage(ctx)
	if err == nil {
		step, err = "finalize", b.tryOut(ctx)
	}
	ctx = context.WithoutCancel(ctx)
	if err == nil {
		b.build.Status = ready
		b.log.add(levelInfo, "the template is ready")
		err = b.save(ctx)
	}
	if err == nil {
		return
	}
	b.free(ctx, b.build.product)
	message := explain(http.Header{}, err).Message
	b.build.Status, b.build.product, b.build.Reason = failed, product{}, &reason{message, step}
	b.log.add(levelError, message)
	if err := b.save(ctx); err != nil {
		b.api.Log.Error("cannot record that a template's build has failed", "caller", b.call.Caller.Name, "cause", err)
	}
}

func (b *builder) save(ctx context.Context) error {
	sweepUploads(b.templatesDir().Uploads())
	if err := store.WriteJSON(b.templatesDir().Log(b.build.ID), b.log.all(), atomicfs.Synced); err != nil {
		return err
	}
	return b.changeTemplate(ctx, "end_build", b.template, false, func(t *template) error {
		own, err := buildIn(t, b.build.ID)
		if err == nil {
			*own = b.build
		}
		if err == nil && own.Status == ready {
			t.assign(own, own.Tags)
		}
		return err
	})
}

// stepLine matches the start of what a build says of a line.
var stepLine = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^(?:Dockerfile, )?line ([0-9]+)( \(cached\))?: `) })

// makeImage returns, with an error, the step that it belongs to.
func (b *builder) makeImage(ctx context.Context) (step string, _ error) {
	c, call := &b.api.Config().E2B, b.call
	text, stepAt := b.file.text()
	// located takes the line, which the client has never seen, off a text.
	located := func(text string) (step int, cached, rest string, found bool) {
		parts := stepLine().FindStringSubmatch(text)
		if parts == nil {
			return 0, "", text, false
		}
		line, _ := strconv.Atoi(parts[1]) // The pattern has matched digits.
		return stepAt[line], parts[2], text[len(parts[0]):], true
	}
	var announced string
	call.Events.Progress = func(p rpc.Progress) {
		if step, cached, _, found := located(p.Step); found {
			p.Step = b.describe(step) + cached
		}
		if p.Step != announced {
			announced = p.Step
			b.log.add(levelInfo, p.Step)
		}
	}
	call.Events.Output = b.log.output
	call.Files.Context = b.templatesDir().Uploads()
	network, err := reach{}.policy(c)
	if err := cmp.Or(err, os.MkdirAll(call.Files.Context, 0o700)); err != nil {
		return "base", err
	}
	name := b.build.Backend.Image
	image, err := ask[rpc.ImageBuild](ctx, call, "image.build", rpc.ImageBuildParams{
		Name: name, Dockerfile: &rpc.File{Content: text}, Args: b.file.args, NoCache: b.recipe.Force, Stream: true,
		Backend: rpc.Backend{Kind: c.Backend}, Policy: network, AllowSecretPaths: []string{"*"}, // The client has chosen each file that it sent.
	})
	if err != nil {
		e := *fault.From(err, rpc.CodeBuildFailed, "")
		number, _, message, _ := located(e.Message)
		e.Message = b.describe(number) + ": " + message
		if stderr, isOfRun := e.Details["stderr"]; isOfRun { // The hint would name commands and settings that the client does not have.
			e.Hint = strings.TrimSpace(strings.TrimSpace(stderr) + "\n" + causeIn(e.Details, network))
		}
		return cmp.Or(strings.TrimPrefix(strconv.Itoa(number), "0"), "base"), &e
	}
	for _, warning := range image.Warnings {
		number, _, rest, _ := located(warning)
		b.log.add(levelWarn, b.describe(number)+": "+rest)
	}
	p := &b.build.product
	p.Backend, p.User = rpc.Backend{Kind: c.Backend, Image: name}, b.file.user
	p.Habits = habits{Start: b.recipe.StartCmd, Ready: b.recipe.ReadyCmd, InHome: b.file.inHome}
	if p.Habits.timeToStart() == 0 {
		p.Habits.Start, p.Habits.Ready = b.base.Habits.Start, b.base.Habits.Ready
	}
	return "", nil
}

// causeIn returns what may have made a RUN fail, going by its error's details, or "".
func causeIn(details map[string]string, network rpc.NetworkPolicy) string {
	switch {
	case details["limit"] != "":
		return "it has met its limit on " + details["limit"]
	case details["host"] != "":
		return "it was refused a connection to " + details["host"] + ", since a build reaches only the operator's [e2b] allowed_hosts"
	case network.Network == rpc.NetworkDisabled:
		return "if it needs the network, the operator must name its hosts in [e2b] allowed_hosts"
	}
	return ""
}

func (b *builder) describe(number int) string {
	if number == 0 {
		return "FROM " + cmp.Or(b.recipe.FromImage, b.recipe.FromTemplate)
	}
	s := &b.recipe.Steps[number-1]
	return fmt.Sprintf("[%d/%d] %s %s", number, len(b.recipe.Steps), s.Type, oci.OneLine(fmt.Sprintf("%.200s", s.arg(0))))
}

// tryOut starts a sandbox on the image, and waits until that is ready. Of a microVM it keeps the running state.
func (b *builder) tryOut(ctx context.Context) error {
	p := &b.build.product
	network, err := reach{}.policy(&b.api.Config().E2B)
	if err != nil {
		return err
	}
	params := p.params("", network)
	params.LifetimeMS = milliseconds(2 * readyTimeout)
	info, err := ask[rpc.SandboxInfo](ctx, b.call, "sandbox.create", params)
	if err != nil {
		return err
	}
	defer b.discard(ctx, info.ID)
	if p.Habits.timeToStart() == 0 {
		return nil
	}
	b.log.add(levelInfo, "running the start command, and waiting for the ready command")
	shown := map[string]bool{}
	b.readyOutput = func(chunk rpc.OutputChunk) error { // Each try tends to say the same, such as that a program is missing.
		if text := string(chunk.Data); !shown[text] && len(shown) < 100 {
			shown[text] = true
			return b.log.output(chunk)
		}
		return nil
	}
	if err := b.prepare(ctx, &sandbox{info, traits{habits: p.Habits}}); err != nil || p.Backend.Kind != rpc.Firecracker {
		return err
	}
	taken, err := ask[rpc.SandboxCheckpoint](ctx, b.call, "sandbox.checkpoint", rpc.SandboxCheckpointParams{ID: info.ID})
	if err == nil {
		p.Checkpoint, p.HasMemory = taken.Checkpoint, taken.Memory
	}
	return err
}

type logLevel string

const levelInfo, levelWarn, levelError logLevel = "info", "warn", "error"

type logEntry struct {
	Timestamp time.Time `json:"timestamp"`
	Level     logLevel  `json:"level"`
	Message   string    `json:"message"`
}

// maxLogBytes bounds what a log has of its commands' output. Each entry counts as eventWeight beside its text.
const maxLogBytes = 2 << 20

// A buildLog only ever grows, so a client can read on from where it was.
type buildLog struct {
	mu      sync.Mutex
	entries []logEntry

	// bytes counts what output has added.
	bytes int
}

func (l *buildLog) add(level logLevel, message string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries = append(l.entries, logEntry{store.Now(), level, message})
}

func (l *buildLog) all() []logEntry {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clip(l.entries)
}

func (l *buildLog) output(chunk rpc.OutputChunk) error {
	for line := range bytes.Lines(chunk.Data) {
		if l.bytes > maxLogBytes {
			break
		}
		l.bytes += eventWeight + len(line)
		l.add(levelInfo, strings.TrimRight(string(line), "\r\n"))
		if l.bytes > maxLogBytes {
			l.add(levelWarn, "further output is left out of this log; each step's job has its own")
		}
	}
	return nil
}
