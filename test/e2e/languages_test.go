package e2e

import (
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// A language is a small project in testdata/projects. Its setup.sh sets it up on the host, and publishes a package in $REGISTRY,
// which is served at $URL until then. In the file buggy, the text "a + b" is what its tests check.
type language struct {
	name string
	// install puts the toolchain into the home directory, and on PATH.
	install     func(d *desk)
	buggy, test string
}

// located returns the output of a script that finds a toolchain on the test's own PATH.
func located(d *desk, program, script string) string {
	d.Helper()
	if _, err := exec.LookPath(program); err != nil {
		d.Skip("needs ", program)
	}
	return strings.TrimSpace(succeed(d, exec.CommandContext(d.Context(), "bash", "-ec", script)))
}

func installPython(d *desk) {
	library := located(d, "/usr/bin/python3", `/usr/bin/python3 -c 'import os; print(os.path.dirname(os.__file__))'`)
	d.install("/usr/bin/python3", ".pyenv/versions/3/bin/python3")
	d.install(library, ".pyenv/versions/3/lib/"+filepath.Base(library))
}

var languages = []language{
	{"python", installPython, "src/calc.py", "source .venv/bin/activate && python -m unittest"},
	{"uv", func(d *desk) {
		installPython(d)
		d.install(located(d, "uv", "command -v uv"), ".local/bin/uv")
	}, "calc.py", "uv run python -m unittest && rm -r .venv && uv run --python \"$(cat .interpreter)\" python -m unittest"},
	{"node", func(d *desk) {
		d.install(located(d, "node", "command -v node"), ".nvm/versions/node/v1/bin/node")
		d.install(located(d, "npm", `dirname "$(dirname "$(readlink -f "$(command -v npm)")")"`), ".nvm/versions/node/v1/lib/node_modules/npm")
		d.sh("ln -s ../lib/node_modules/npm/bin/npm-cli.js ~/.nvm/versions/node/v1/bin/npm")
		d.onPath(d.home + "/.nvm/versions/node/v1/bin")
	}, "calc.js", "npm ci --offline && npm test"},
	{"go", func(d *desk) {
		d.install(located(d, "go", "go env GOROOT"), "sdk/go")
		d.onPath(d.home + "/sdk/go/bin")
	}, "calc.go", "go run ."},
	{"rust", func(d *desk) {
		sysroot := located(d, "rustup", "rustc --print sysroot")
		d.install(sysroot+"/bin", ".rustup/toolchains/"+filepath.Base(sysroot)+"/bin")
		d.install(sysroot+"/lib", ".rustup/toolchains/"+filepath.Base(sysroot)+"/lib")
		d.install(located(d, "rustup", "command -v rustup"), ".cargo/bin/rustup")
		d.sh(`cd ~/.cargo/bin; for p in cargo rustc rustdoc; do ln -s rustup $p; done
			printf 'version = "12"\ndefault_toolchain = "%s"\n' $(ls ~/.rustup/toolchains) >~/.rustup/settings.toml`)
		d.onPath(d.home + "/.cargo/bin")
	}, "src/lib.rs", "cargo test --lib"},
	{"java", func(d *desk) {
		d.install(located(d, "javac", `dirname "$(dirname "$(readlink -f "$(command -v javac)")")"`), ".sdkman/candidates/java/17")
		d.sh("ln -s 17 ~/.sdkman/candidates/java/current")
		d.onPath(d.home + "/.sdkman/candidates/java/current/bin")
	}, "Calc.java", "java -cp ~/.m2/repository/answer/answer.jar Calc.java"},
	{"c", func(d *desk) {
		modules := located(d, "cmake", `echo "$(dirname "$(dirname "$(readlink -f "$(command -v cmake)")")")"/share/cmake-[0-9]*`)
		d.install(modules, ".local/share/"+filepath.Base(modules))
		d.install(located(d, "cmake", "command -v cmake"), ".local/bin/cmake")
		d.install(located(d, "ctest", "command -v ctest"), ".local/bin/ctest")
	}, "calc.c", "cmake --build build && ctest --test-dir build --output-on-failure"},
}

func TestAProjectsTestsGiveTheSameVerdictsInsideAsOutside(t *testing.T) {
	for _, l := range languages {
		t.Run(l.name, func(t *testing.T) {
			d := newDesk(t, alice)
			l.install(d)
			registry := alice.dir(t)
			server := httptest.NewServer(http.FileServer(http.Dir(registry)))
			defer server.Close()
			succeed(t, user{}.command(t, "cp", "-r", located(d, "pwd", "pwd")+"/testdata/projects/"+l.name+"/.", d.project))
			succeed(t, user{}.command(t, "chown", "-R", "--reference", d.project, d.project))
			d.sh("REGISTRY=" + registry + " URL=" + server.URL + "; . ./setup.sh")
			server.Close()
			desks := map[string]*desk{"embedded": d, "through the helper": d.throughHelper(t)}
			for _, isBuggy := range []bool{false, true} {
				// The sandboxes go first, so that they find the host's build of the older source.
				for name, d := range desks {
					if got := d.try(l.test); (got.status != 0) != isBuggy || isBuggy && !strings.Contains(got.stdout+got.stderr, "wrong sum") {
						t.Errorf("%s, with a bug: %v: %+v", name, isBuggy, got)
					}
				}
				if got := finish(t, d.command("bash", "-ec", l.test)); (got.status != 0) != isBuggy {
					t.Fatalf("on the host, with a bug: %v: %+v", isBuggy, got)
				}
				d.sh("sed -i 's/a + b/a - b /' " + l.buggy)
			}
		})
	}
}
