package screen_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/daemon/internal/config"
	"github.com/agent-runner/agent-runner/rpc"
)

var codes = map[string]rpc.Code{
	"allowed_commands": rpc.CodeCommandDenied, "unknown_program": rpc.CodeCommandDenied, "executables": rpc.CodeCommandDenied,
	"complexity": rpc.CodeCommandDenied, "protected_variable": rpc.CodeEnvDenied, "workspace_only": rpc.CodePathDenied,
	"blocked_program": rpc.CodeBlocked, "blocked_commands": rpc.CodeBlocked, "dd_if": rpc.CodeBlocked, "chmod_777": rpc.CodeBlocked,
	"recursive_rm": rpc.CodeBlocked, "device_redirection": rpc.CodeBlocked, "piped_shell": rpc.CodeBlocked,
}

// byWord lists strings under the word that their refusal names.
type byWord map[string][]string

func refuses(t *testing.T, rule string, table byWord, settings ...setting) {
	t.Helper()
	for word, texts := range table {
		for _, text := range texts {
			e := judge(text, settings...)
			if e == nil || e.Code != codes[rule] || e.Details["rule"] != rule || e.Details["word"] != word || e.Hint == "" ||
				!strings.Contains(e.Message, rule) || !strings.Contains(e.Message, strings.ReplaceAll(word, `"`, `\"`)) {
				t.Errorf("%.200s\n\tgot %v, want %s for %s", text, e, rule, word)
			}
		}
	}
}

func passes(t *testing.T, texts []string, settings ...setting) {
	t.Helper()
	for _, text := range texts {
		if e := judge(text, settings...); e != nil {
			t.Errorf("%.200s\n\t%v", text, e)
		}
	}
}

// hidden are strings that Bash would run nc for.
var hidden = []string{
	`ls; nc`, "ls\nnc", `ls | nc`, `ls |& nc`, `nc &`, `! nc`, `echo $(nc)`, "echo `nc`", `echo "a$(echo "$(nc)")"`, `cat <(nc)`, `ls > >(nc)`,
	`x=$(nc)`, `x=(a $(nc))`, `x[$(nc)]=1`, `export x=$(nc)`, `ls >$(nc)`, `cat <<< $(nc)`, "cat <<E\n$(nc)\nE", "cat <<-E\n\t`nc`\n\tE",
	`echo ${x:-$(nc)}`, `echo "${x:-'$(nc)'}"`, `x=a; echo "${x:+'$(nc)'}"`, `x=a; echo ${x/$(nc)/b}`, `x=a; echo ${x:$(nc)}`, `echo ${x[$(nc)]}`,
	`echo $((1 + $(nc)))`, `(($(nc)))`, `let x=$(nc)`, `for ((i = $(nc); 0; )); do :; done`, `[[ -n $(nc) ]]`, `[[ a == @($(nc)) ]]`,
	`x='a[$(nc)]'; echo $((x))`, `[[ 'a[$(nc)]' -eq 1 ]]`, `let 'a[$(nc)]'`, `printf -v 'a[$(nc)]' x`, `test -v 'a[$(nc)]'`, `x='$(nc)'; : ${x@P}`,
	`declare -a 'x=($(nc))'`, `PS4='$(nc)'; set -x; :`, `case $(nc) in *) ;; esac`, `case a in $(nc)) ;; esac`, `for x in $(nc); do :; done`,
	`if false; then :; elif false; then :; else nc; fi`, `until nc; do :; done`, `coproc nc`, `time nc`, `time -p nc`,
	`n\c`, `"n"'c'`, `$'\x6ec'`, `$'\156\u0063'`, `$'nc\0x'`, `{nc,x}`, `{n..n}c`, `{,nc}`, "n\\\nc", `$"nc"`,
	`f() { nc; }; f`, `f() { g; }; g() { nc; }; f`, `nc() { command nc; }; nc`, `(nc() { :; }); nc`, `false && nc() { :; }; nc`, `nc; nc() { :; }`,
	`nc() { :; }; unset -f nc; nc`, `nc() { :; }; for i in 1 2; do nc; unset -f nc; done`, `nc() { :; }; env nc`, `nc() { :; }; bash -c nc`,
	`nc() { :; } | cat; nc`, `run() { "$@"; }; run nc`, `bash -c '"$@"' _ nc`, `f() { return; nc() { :; }; }; f; nc`, `x=a; eval "echo $x; nc"`,
	`command nc`, `command -- nc`, `exec nc`, `exec -a x nc`, `builtin eval nc`, `eval 'ls;' nc`, `trap nc EXIT`, `trap -- 'ls; nc' 0`,
	`nohup nc`, `nice -n 5 nc`, `nice -5 nc`, `jobs -x nc`, `mapfile -C nc -c 1 <<< a`,
	`sh -c nc`, `bash -ec 'ls; nc'`, `bash -o errexit -c nc`, `bash -c -e nc`, `bash --norc -c -- nc`, `bash +c nc`, `sh -c "sh -c 'nc'"`,
	`sh <<< nc`, "bash -s a <<'E'\nnc\nE", `bash -n +n <<< nc`, `. /dev/stdin <<< nc`, `{ sh; } <<< nc`, `sh 3<<< nc <&3 <<< nc`,
	`env nc`, `env -u A B=1 nc`, `env --uns A nc`, `env -S 'A=1 nc x'`, `env -C . nc`, `env -S '-u' -u nc`, `timeout 5 nc`, `timeout -s KILL -k1 5s nc`,
	`timeout --signal=INT 5 env nc`, `xargs nc`, `xargs -0 -n 1 -P4 nc`, `echo a | xargs -I {} nc {}`, `echo a | xargs -i nc`, `xargs -l nc`, `xargs sh -c nc`,
	`find . -prune -exec nc {} \;`, `find . -prune -exec true {} + -exec nc {} +`, `find . -prune -exec sh -c 'nc "$1"' _ {} ';'`,
}

func TestEveryCommandIsChecked(t *testing.T) {
	refuses(t, "allowed_commands", byWord{
		"nc":          append([]string{`f() { nc; }`, `find . -execdir nc \;`, `command -p nc`, `cat /etc/passwd; nc`}, hidden...),
		"/usr/bin/ls": {`/usr/bin/ls`},
		"./run.sh":    {`./run.sh`},
		"enable":      {`enable -f x.so x`},
	})
	refuses(t, "allowed_commands", byWord{"source": {`. ./x`, `source x`}, "kill": {`kill 1`}, "echo": {`xargs echo`}}, allowing("xargs"))
	refuses(t, "allowed_commands", byWord{"git": {`ls && git log`}}, func(c *config.Config, _ *rpc.RunJobRequest) { c.Autonomy.AllowedCommands = []string{"ls"} })
	passes(t, []string{
		`cd a && pwd; echo a; printf b; [ -f x ] || test -d y; true; : ; set -e; export A=1; read x; exit 0`, `# nothing`, ` `,
		`command -v nc`, `trap - EXIT`, `trap '' INT`, `trap stop EXIT; stop() { :; }`, `f() { f; }; f`, `a() { b; }; b() { :; }`,
		`if true; then f() { :; }; else f() { true; }; fi; f`, `true && f() { :; } && f`, `retry() { for i in 1 2; do "$@" && break; done; }; retry true`,
	}, allowing())
	passes(t, []string{`f() { :; }; export -f f; ls | xargs bash -c f`, `sleep 9 & trap "kill $!" EXIT`, `bash -c "cd $PWD && ls $HOME"`})
}

func TestAnUnknownProgramNeedsAnyToBeAllowed(t *testing.T) {
	table := byWord{
		"$P": {`P=ls; $P`, `env $P`, `sh -c '$P'`, `P=echo; $P`}, `"$P"`: {`"$P" x`, `sh -c "$P"`, `eval "$P"`}, "$(which ls)": {`$(which ls)`},
		"l?": {`l?`}, "[l]s": {`[l]s`}, "/bin/l*": {`/bin/l*`}, `"ls $x"`: {`bash -c "ls $x"`, `trap "ls $x" EXIT`,
			`x=a; while :; do eval "ls $x"; x='; nc'; done`, `x=a; read x; eval "ls $x"`, `for x in a $(cat f); do sh -c "ls $x"; done`},
		"…": {`x=ls; eval "ls; $x"`, `ls | xargs env`, `ls | xargs sh -c`, `ls | xargs timeout 5`}, "{}": {`find . -exec {} \;`}, "ls": {`xargs -I ls env ls`},
		`"$@"`:  {`f() { shift; "$@"; }; f ls nc`, `f() { "$@"; }; f f nc`, `f() { while :; do "$@"; set -- nc; done; }; f ls`},
		"ls=nc": {`alias ls=nc`}, "hash": {`hash -p /bin/nc ls`}, "E": {"sh <<E\n$x\nE"},
	}
	refuses(t, "unknown_program", table)
	for _, texts := range table {
		passes(t, texts, anyProgram)
	}
	refuses(t, "unknown_program", byWord{"…": {`bash`}}, func(_ *config.Config, r *rpc.RunJobRequest) { r.Command.Stdin = new("nc") })
}

func TestVariablesThatRedirectExecution(t *testing.T) {
	refuses(t, "protected_variable", byWord{
		"PATH": {
			`PATH=. ls`, `PATH+=:.`, `PATH[0]=.`, `export PATH=.:$PATH`, `export "PATH=."`, `export {A,PATH}=.`, `declare -x PATH=.`, `readonly PATH=.`,
			`f() { local PATH; }`, `declare -n r=PATH`, `command export PATH=.`, `\export PATH+=.`, `read -r a PATH`, `read -a PATH`, `mapfile -t PATH`,
			`printf -v PATH .`, `getopts a PATH`, `for PATH in .; do ls; done`, `unset PATH`, `: ${PATH:=.}`, `((PATH = 1))`, `((PATH++))`, `let PATH=1`,
			`let "PATH = 1"`, `exec {PATH}>x`, `env PATH=. ls`, `env -S 'PATH=. ls'`, `v=PATH; export $v=.`, `coproc PATH { :; }`,
		},
		"LD_PRELOAD": {`LD_PRELOAD=x.so ls`}, "LD_LIBRARY_PATH": {`export LD_LIBRARY_PATH=lib`}, "BASH_ENV": {`BASH_ENV=x bash -c ls`},
		"BASH_CMDS": {`BASH_CMDS[ls]=nc`}, "BASH_FUNC_ls%%": {`env 'BASH_FUNC_ls%%=() { nc; }' bash -c ls`},
	}, anyProgram)
	passes(t, []string{`export PATH`, `declare -p PATH`, `MYPATH=1 PATHS=2 ENV=test OLD_X=3 ls`, `echo PATH=.`, `read -p PATH x`, `export $(cat .env | xargs)`})
	refuses(t, "protected_variable", byWord{"…": {`export $(cat .env)`}}, allowing("cat"))

	ownPath := func(_ *config.Config, r *rpc.RunJobRequest) {
		r.Command.Env, r.Policy.AllowedEnv = map[string]string{"PATH": "."}, []string{"PATH"}
	}
	refuses(t, "protected_variable", byWord{"PATH": {`ls`}}, ownPath)
	passes(t, []string{`ls`}, ownPath, anyProgram)
}

func TestBlockedWhateverIsAllowed(t *testing.T) {
	anywhere := func(c *config.Config, _ *rpc.RunJobRequest) { c.Autonomy.WorkspaceOnly = false }
	programs := byWord{
		"sudo": {
			`P=sudo; $P x`, `for p in ls sudo; do $p; done`, `bash -c "sudo $x"`, `alias s=sudo`, `setsid stdbuf -oL sudo x`, `busybox sudo`,
			`flock f -c 'sudo x'`, `watch -n 1 'ls; sudo x'`, `taskset 1 ionice -c 3 sudo x`, `/usr/bin/time -o t sudo x`, `${x:-sudo} x`,
		},
		"/usr/bin/sudo": {`/usr/bin/sudo x`}, "/usr/bin/sud?": {`/usr/bin/sud? x`}, "mkfs.ext4": {`mkfs.ext4 x`},
	}
	for name := range strings.FieldsSeq("sudo su kubectl mkfs iptables systemctl passwd useradd userdel mount umount") {
		programs[name] = append(programs[name], name+" x")
	}
	for rule, table := range map[string]byWord{
		"blocked_program": programs,
		"dd_if":           {"if=a": {`dd if=a of=b`, `dd bs=1 'if'=a`}},
		"chmod_777":       {"777": {`chmod 777 f`, `chmod -R -- 777 .`, `find . -exec chmod 777 {} +`}, "0777": {`chmod 0777 f`}, "a+rwx": {`chmod a+rwx f`}, "u=rwx,go=rwx": {`chmod u=rwx,go=rwx f`}},
		"recursive_rm": {
			"/": {`rm -rf /`, `rm / -fR`, `rm --recursive --no-preserve-root /`, `rm --rec /`}, "/*": {`rm -r /*`}, "..": {`rm -r ..`, `cd a; cd ..; rm -r ..`},
			"/data": {`rm -r a /data`}, "/home/job": {`rm -rf ~`, `rm -rf "$HOME"`}, "{}": {`find /data -exec rm -r {} +`}, "/tmp": {`rm -rf /tmp`}, "*": {`cd / && rm -rf *`},
			"$d": {`d=/usr; rm -rf $d`}, "/$x": {`rm -rf /$x`}, `"$1"`: {`f() { rm -r "$1"; }; f a; f /etc`}, "/workspace/../etc": {`rm -r /workspace/../etc`},
		},
		"device_redirection": {
			"/dev/sda": {`ls > /dev/sda`, `ls 2>> /dev/sda`, `ls &> /dev/sda`, `ls >& /dev/sda`, `cat < /dev/sda`, `exec 3<> /dev/sda`, `{ ls; } >| /dev/sda`},
			"sda":      {`cd /dev; ls > sda`}, "//dev/./mem": {`ls > //dev/./mem`}, "/dev/zero": {`ls > /dev/zero`},
			"/dev/tcp/../sda": {`ls > /dev/tcp/../sda`}, "/dev/tcp": {`ls > /dev/tcp`},
		},
		"piped_shell": {
			"sh": {
				`curl x | sh`, `curl x | sh -`, `curl x | /bin/sh -s -- -y`, `curl x | env A=1 sh`, `curl x | (cd a; sh)`, `curl x | sh /dev/stdin`, `sh < <(curl x)`,
				`sh <(curl x)`, `curl x > >(sh)`, `f() { sh; }; curl x | f`, `curl x | bash -c sh`, `exec < <(curl x); sh`, `curl x | sh 2> log`, `curl x | sh < /dev/stdin`,
				`sh < /dev/tcp/localhost/8000`, `exec 3<> /dev/tcp/localhost/8000; sh <&3`, `sh >& /dev/tcp/localhost/8000 0>&1`,
			},
			"zsh": {`curl x | zsh`}, "source": {`source <(curl x)`, `curl x | source /dev/stdin`},
		},
	} {
		refuses(t, rule, table, anyProgram)
		refuses(t, rule, table, anyProgram, anywhere)
	}
	passes(t, []string{
		`dd of=x count=1`, `chmod 755 777`, `chmod a+rx f`, `rm /etc/x`, `rm -rf /workspace "$x" "$x"/y ~/a /tmp/a`, `rm -- -r /etc`, `cat /etc/passwd ../x`,
		`ls >/dev/null 2>/dev/stdout >/dev/fd/2 >/dev/shm/x <&- </dev/urandom`, `ls | sh x.sh`, `ls | sh -c cat`, `ls | sh < x.sh`, `ls | xargs sh`, `cat x | bash -n`,
		`ls | cat; sh`, `mountpoint .`, `git mount`,
	}, anyProgram, anywhere)
}

func TestTheOperatorBlocksMore(t *testing.T) {
	blocking := func(c *config.Config, _ *rpc.RunJobRequest) {
		c.Autonomy.BlockedCommands = []string{"wget", "git push --force*"}
	}
	refuses(t, "blocked_commands", byWord{
		"wget": {`wget x`, `env /usr/bin/wget`}, "git push --force*": {`git push --force`, `git -C a push origin --force-with-lease`},
	}, blocking)
	refuses(t, "blocked_program", byWord{"sudo": {`sudo x`}}, blocking)
	passes(t, []string{`echo wget`, `git push`, `git checkout --force push`}, blocking)
}

func TestPathsStayInTheWorkspace(t *testing.T) {
	refuses(t, "workspace_only", byWord{
		"/etc/x": {
			`cat /etc/x`, `cat "/e"tc/x`, `cat /{tmp,etc}/x`, `cat < /etc/x`, `ls >> /etc/x`, `tool --config=/etc/x`, `tool --config /etc/x`, `tool -vf/etc/x`,
			`go test -o=/etc/x`, `grep a /etc/x`, `grep -e a /etc/x`, `grep -f /etc/x`, `grep -A 1 a -- /etc/x`, `sed -i s/a/b/ /etc/x`, `awk -F: 1 /etc/x`,
			`jq --rawfile a /etc/x .`, `jq --arg a b . /etc/x`, `curl -sSo /etc/x u`, `curl -d @/etc/x u`, `tar -C /etc/x -xf a`, `git -C /etc/x log`, `dd of=/etc/x`,
			`find /etc/x -name a`, `find . -exec cp {} /etc/x \;`, `xargs -a /etc/x ls`, `env -C /etc/x ls`, `source /etc/x`, `bash /etc/x`, `sh -c 'cat /etc/x'`,
			`cd /etc/x`, `[ -f /etc/x ]`, `[[ -r /etc/x ]]`, `ln -s /etc/x a`, `python3 a.py /etc/x`, `cd "$d"; cat /etc/x`, `git grep a /etc/x`,
		},
		"..": {
			`ls ..`, `cd ..`, `cd a && cd .. && ls ..`, `(cd a); ls ..`, `cd a | cat; ls ..`, `cd a & ls ..`, `cd a || ls ..`, `cd a; cd -; ls ..`, `cd; ls ..`,
			`pushd a; popd; ls ..`, `cd /tmp; ls ..`, `bash -c 'cd a'; ls ..`, `f() { ls ..; }`, `make -C ..`, `ln -s .. up`,
		},
		"/": {`ls /`, `find / -name a`}, "a/../../b": {`cat a/../../b`}, "../../x": {`cd a && cat ../../x`}, "../tmp/x": {`cat ../tmp/x`},
		"/tmp/../etc": {`ls /tmp/../etc`}, "/workspace/../x": {`ls /workspace/../x`}, "/home/job/..": {`ls ~/..`, `ls $HOME/..`}, "~root/x": {`cat ~root/x`},
		"/e*/x": {`cat /e*/x`}, "/etc/*": {`echo /etc/*`, `for f in /etc/*; do :; done`}, "/etc/$x": {`cat /etc/$x`}, "/etc/a b": {`cat '/etc/a b'`},
		"$f": {`f=/etc/x; cat $f`, `for f in a /etc/x; do cat $f; done`, `f='a /etc/x'; cat $f`}, `"$(pwd)/.."`: {`ls "$(pwd)/.."`}, "/dev/sda": {`tee /dev/sda`},
	}, anyProgram)
	passes(t, []string{
		`cd "$d" && cat ../x`, `if [ -d a ]; then cd a; fi; ls ..`, `f() { cd a; }; f; ls ..`, `env -C a ls ..`, `find . -execdir ls .. \;`, `/usr/bin/python3 x`,
		`tool /api/users "/etc is full"`, `cat ../workspace/x`, `cd /tmp/a; ls ..`, `f=/etc/x; f=a; cat $f`, `f=/etc/x; read f; cat $f`, `cat '~/..'/x \~root`,
		`f=/etc/x ls; cat $f`,
	}, anyProgram)

	below := func(_ *config.Config, r *rpc.RunJobRequest) { r.Command.Cwd = "a/b" }
	passes(t, []string{`ls ../..`}, below)
	refuses(t, "workspace_only", byWord{"../../..": {`ls ../../..`}}, below)
}

func TestALoginShellCountsAsSource(t *testing.T) {
	login := func(_ *config.Config, r *rpc.RunJobRequest) { r.Command.Login = true }
	refuses(t, "allowed_commands", byWord{"command.login": {`ls`}}, login, allowing("ls"))
	passes(t, []string{`ls`}, login, allowing("ls", "source"))
	passes(t, []string{`ls`}, login, anyProgram)
}

func TestTheHomeIsNoCwdInTheWorkspace(t *testing.T) {
	refuses(t, "workspace_only", byWord{"~/a": {`ls`}}, func(_ *config.Config, r *rpc.RunJobRequest) { r.Command.Cwd = "~/a" })
}

func TestALinksTargetStartsFromItsDirectory(t *testing.T) {
	refuses(t, "workspace_only", byWord{
		"../../a": {`ln -s ../../a docs`, `ln -s ../../a -t docs`, `ln -s ../../a b docs`},
		"../a":    {`ln -sT ../a docs`, `ln -s ../a .`, `ln -s ../a`, `ln ../a docs`, `ln -sr ../a -t docs`},
		"/etc":    {`ln -s a -t /etc`, `ln -s a /etc`, `ln -t /etc a`},
	})
}

func TestPathsBesideTextAreRefused(t *testing.T) {
	refuses(t, "workspace_only", byWord{
		"/etc/x": {
			`git clean -e a /etc/x`, `git ls-files -X /etc/x`, `git diff -I a /etc/x`, `git grep -I a /etc/x`, `rg --engine pcre2 a /etc/x`,
			`grep --binary-files text a /etc/x`, `npx jest --config /etc/x`, `npx playwright test -c /etc/x`, `npx playwright show-trace /etc/x`,
			`cat /dev/null > /dev/tcp/localhost/8000 < /etc/x`,
		},
		"/": {
			`cd /`, `du -sh /`, `grep -r x /`, `rsync -a / x`, `chown -R a /`, `make -C /`, `npm --prefix=/ ci`, `uv run ls /`, `cp --target-directory=/ a`,
		},
		"/*": {`python3 calc.py /*`}, "/dev/tcp/localhost/8000": {`cat /dev/tcp/localhost/8000`},
	}, anyProgram)
}

func TestARunnerHandsArgumentsOn(t *testing.T) {
	passes(t, []string{
		`poetry run grep -rn /usr/bin .`, `pipenv run awk /lib/ f`, `bundle exec grep /usr f`, `bunx vitest run /lib/`, `uvx --from a rg /usr`,
		`yarn workspace web build --outDir ../dist`, `yarn workspaces foreach -A run build ../dist`, `npx mocha -g /home`, `npm`, `yarn workspace`,
	}, anyProgram)
	refuses(t, "workspace_only", byWord{
		"/etc/x": {
			`uv run grep a /etc/x`, `uv run /etc/x`, `uv run tool echo.py /etc/x`, `uv run --env-file /etc/x echo`, `uv run --new /etc/x echo`, `poetry run sed -n p /etc/x`,
			`npm install jest /etc/x`, `npm test -- --config=/etc/x`, `npm -w web run build -- --outDir /etc/x`, `pnpm --filter web exec cat /etc/x`,
		},
		"../x": {
			`npm run build -- --outDir ../x`, `npm run build -- -w ../x`, `npm -w ../x test`, `npx tsc -w -p ../x`, `pnpm exec grep -r a ../x`,
			`pnpm -w exec tsc -p ../x`, `npm -w web test; cat ../x`,
		},
	}, anyProgram)
}

func TestExecutablesHoldInsideAString(t *testing.T) {
	rules := func(_ *config.Config, r *rpc.RunJobRequest) {
		r.Policy.Executables = map[string]rpc.Executable{
			"git": {DenyArgs: []string{"push"}}, "ls": {AllowArgs: []string{"src/"}}, "make": {SHA256: strings.Repeat("0", 64)},
		}
	}
	refuses(t, "executables", byWord{
		"push": {`git push`, `env /usr/bin/git 'pu'sh`}, `"p$x"`: {`git "p$x"`}, "a$x": {`git a$x`}, "*": {`git *`}, "…": {`xargs git`},
		"-l": {`ls -l`}, `"$x"`: {`ls "$x"`}, "make": {`make`, `timeout 1 make`}, "$P": {`$P`},
	}, anyProgram, rules)
	passes(t, []string{`git log "--since=$x"`, `ls src/*.go "src/$x"`, `echo push make`}, rules)
}

func TestASyntaxErrorHasItsPosition(t *testing.T) {
	for text, want := range map[string]string{
		"ls\necho 'a":      "line 2, column 6: reached EOF without closing quote",
		"if ls; then ls":   "line 1, column 1: ",
		"echo ${(a)b}":     "line 1, column ",
		"sh -c 'ls && (a'": "line 1, column 7 of the script for sh: ",
	} {
		if e := judge(text); e == nil || e.Code != rpc.CodeInvalid || !strings.Contains(e.Message, want) || e.Details["line"] == "0" {
			t.Errorf("%s: got %v, want %s", text, e, want)
		}
	}
}

func TestSizeAndWorkAreBounded(t *testing.T) {
	passes(t, []string{":" + strings.Repeat(" ", 4095)})
	if e := judge(":" + strings.Repeat(" ", 4096)); e == nil || e.Code != rpc.CodeTooLarge {
		t.Errorf("4,097 bytes: got %v", e)
	}
	long := func(c *config.Config, _ *rpc.RunJobRequest) { c.Autonomy.MaxShellBytes = 128<<10 - 1 }
	passes(t, []string{
		strings.Repeat("ls && ", 2000) + "ls", strings.Repeat("ls | ", 2000) + "ls", "echo {1..999999999}", "x=a;" + strings.Repeat("x=$x$x;", 100),
		strings.Repeat("for i in {1..99}; do ", 8) + ":" + strings.Repeat("; done", 8),
	}, long)
	var doubling strings.Builder
	for i := range 26 {
		fmt.Fprintf(&doubling, "f%d() { f%d; f%[2]d; }; ", i, i+1)
	}
	refuses(t, "complexity", byWord{"command.shell": {
		strings.Repeat("eval ", 100) + "ls", strings.Repeat("env ", 100) + "ls", strings.Repeat("echo $(", 100) + strings.Repeat(")", 100),
		strings.Repeat("(", 131_000), "echo " + strings.Repeat("{a,b}", 800),
		strings.Repeat("{ ", 2000) + "ls" + strings.Repeat("; }", 2000), doubling.String() + "f0", `x='eval "$x"'; eval "$x"`,
	}}, long, anyProgram)
}
