package e2b

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
)

// A recipe is what a client has made of its Dockerfile, or of its calls.
type recipe struct {
	FromImage    string  `json:"fromImage"`
	FromTemplate string  `json:"fromTemplate"`
	Registry     lacking `json:"fromImageRegistry"`
	Force        bool    `json:"force"`
	Steps        []step  `json:"steps"`
	StartCmd     string  `json:"startCmd"`
	ReadyCmd     string  `json:"readyCmd"`
}

type step struct {
	Type      string   `json:"type"`
	Args      []string `json:"args"`
	FilesHash string   `json:"filesHash"`
	// Force has this step, and those after it, run anew.
	Force bool `json:"force"`
	// ForceUpload has had its effect by the time that a build starts.
	ForceUpload bool `json:"forceUpload"`
}

// arg returns "" for an argument that the step lacks.
func (s *step) arg(i int) string {
	if i < len(s.Args) {
		return s.Args[i]
	}
	return ""
}

// maxSteps is more than a build's Dockerfile may have.
const maxSteps = 10_000

// newlineArg stands for a newline, which no line of a Dockerfile can hold.
const newlineArg = "E2B_NEWLINE"

// A dockerfile is the text that stands for a recipe.
type dockerfile struct {
	// uploads has a stage for each archive, and main the last one.
	uploads, main []instruction
	args          map[string]string

	// step is the number of the step that is being written, from 1, or 0 for the base.
	step   int
	user   string
	inHome bool
	// salt, once a step is forced, keeps each RUN from being found in the cache.
	salt string
}

type instruction struct {
	text string
	step int
}

func (d *dockerfile) add(format string, args ...any) {
	d.main = append(d.main, instruction{fmt.Sprintf(format, args...), d.step})
}

// dockerfileOf writes the steps on a base. As in E2B, they start as its user, in that one's home, unless the base is a template.
func dockerfileOf(r *recipe, base *origin, buildID string) (*dockerfile, error) {
	if len(r.Steps) > maxSteps {
		return nil, fault.TooLarge("steps", maxSteps, "steps")
	}
	d := &dockerfile{args: map[string]string{}, user: cmp.Or(base.User, defaultUser), inHome: !base.isBuilt || base.Habits.InHome}
	d.add("FROM %s", base.Backend.Image)
	d.add(`SHELL ["/bin/sh", "-c", "exec \"$(command -v bash || echo /bin/sh)\" -c \"$0\""]`)
	if !base.isBuilt {
		d.run("root", addUser(defaultUser)+"\nmkdir -p /etc/sudoers.d && echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user && chmod 440 /etc/sudoers.d/user")
	}
	for i, s := range r.Steps {
		d.step = i + 1
		if s.Force {
			d.salt = "\n# " + buildID
		}
		if err := d.write(&s); err != nil {
			return nil, fault.Invalid(fmt.Sprintf("steps[%d]", i), "%v", err)
		}
	}
	return d, nil
}

// addUser returns a script that makes a user unless there is one.
func addUser(name string) string {
	return fmt.Sprintf(`id %[1]s >/dev/null 2>&1 || useradd -m -s "$(command -v bash || echo /bin/sh)" %[1]s || adduser -D %[1]s || exit`, name)
}

var (
	aUser      = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[\w${}.-]*(:[\w${}.-]+)?$`) })
	aUsersName = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[a-zA-Z_][\w.-]*$`) })
	aVariable  = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[\w.-]+$`) })
)

func checkUser(name string) error {
	if !aUser().MatchString(name) {
		return fmt.Errorf("%.80q is no user", name)
	}
	return nil
}

func (d *dockerfile) write(s *step) error {
	if s.arg(0) == "" {
		return fmt.Errorf("%.40s has no arguments", s.Type)
	}
	switch strings.ToUpper(s.Type) {
	case "RUN":
		script := s.arg(0)
		if d.inHome {
			script = "cd ~ 2>/dev/null\n" + script
		}
		d.run(cmp.Or(s.arg(1), d.user), script)
		return checkUser(s.arg(1))
	case "USER":
		d.user = s.arg(0)
		if d.user != "root" && d.user != defaultUser && aUsersName().MatchString(d.user) {
			d.run("root", addUser(d.user))
		}
		d.add("USER %s", d.user)
		return checkUser(d.user)
	case "WORKDIR":
		d.inHome = false
		d.add("WORKDIR %s", d.quote(s.arg(0)))
		return nil
	case "ENV":
		return d.env(s.Args)
	case "COPY":
		return d.copy(s)
	}
	return fmt.Errorf("a step of the type %.40q is not supported by agent-runner", s.Type)
}

func (d *dockerfile) run(user, script string) {
	end := fmt.Sprintf("END%x", sha256.Sum256([]byte(script))) // No script contains its own hash.
	d.add("USER %s", user)
	d.add("RUN <<'%s'\n%s%s\n%s", end, script, d.salt, end)
	d.add("USER %s", d.user)
}

// quote returns one word in which only variables are expanded, unless a backslash comes before them.
func (d *dockerfile) quote(text string) string {
	if _, isDeclared := d.args[newlineArg]; strings.Contains(text, "\n") && !isDeclared {
		d.args[newlineArg] = "\n"
		d.add("ARG %s", newlineArg)
	}
	return `"` + strings.NewReplacer(`\$`, `\$`, `\`, `\\`, `"`, `\"`, "\n", "${"+newlineArg+"}").Replace(text) + `"`
}

func (d *dockerfile) env(pairs []string) error {
	if len(pairs)%2 != 0 {
		return errors.New("ENV has a name without a value")
	}
	words := []string{"ENV"}
	for pair := range slices.Chunk(pairs, 2) {
		if !aVariable().MatchString(pair[0]) {
			return fmt.Errorf("%.80q is no name for a variable", pair[0])
		}
		words = append(words, pair[0]+"="+d.quote(pair[1]))
	}
	d.add("%s", strings.Join(words, " "))
	return nil
}

// copy takes from an archive that has the files which the source matches, at their paths in the client's context.
func (d *dockerfile) copy(s *step) error {
	source, to, owner, mode := path.Clean("/"+s.arg(0)), s.arg(1), cmp.Or(s.arg(2), d.user), s.arg(3)
	if _, err := strconv.ParseUint(cmp.Or(mode, "0"), 8, 12); err != nil {
		return fmt.Errorf("%.40q is no mode in octal", mode)
	}
	if err := cmp.Or(checkHash(s.FilesHash), checkUser(owner)); err != nil {
		return err
	}
	if strings.Contains(source, "**") || strings.Contains(source, "{") { // A Dockerfile has no such pattern. All that it has matched lies beneath its fixed part.
		source, to = path.Dir(source[:strings.IndexAny(source, "*?[{")+1]), cmp.Or(to, ".")+"/"
	}
	if d.inHome && !path.IsAbs(to) {
		to = homeOf(d.user) + "/" + strings.TrimPrefix(to, "~/")
	}
	stage, flags := fmt.Sprintf("upload-for-step-%d", d.step), "--chown="+owner
	if mode != "" {
		flags += " --chmod=" + mode
	}
	d.uploads = append(d.uploads, instruction{"FROM scratch AS " + stage, d.step}, instruction{"ADD " + s.FilesHash + " /", d.step})
	paths, _ := codec.Marshal([]string{d.quote(strings.ReplaceAll(source, "$", `\$`)), d.quote(cmp.Or(to, "."))}) // Texts always encode.
	d.add("COPY --from=%s %s %s", stage, flags, paths)
	return nil
}

// homeOf returns where a user's home is by convention.
func homeOf(user string) string {
	name, _, _ := strings.Cut(user, ":")
	if name == "root" || name == "0" {
		return "/root"
	}
	return "/home/" + name
}

// text returns the file, and the step that each of its lines is for. The first line is 1.
func (d *dockerfile) text() (text []byte, stepAt map[int]int) {
	stepAt = map[int]int{}
	for _, each := range slices.Concat(d.uploads, d.main) {
		for line := range strings.Lines(each.text + "\n") {
			text = append(text, line...)
			stepAt[len(stepAt)+1] = each.step
		}
	}
	return text, stepAt
}
