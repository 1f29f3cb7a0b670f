package screen

import (
	"path"
	"slices"
	"strings"
)

// A program is what is known of one's arguments: which of them are not paths.
// An operand is a path unless this says otherwise, as is a value attached to an unlisted flag.
type program struct {
	*grammar
	// texts is how many operands come before the paths, unless one of the flags in instead is given.
	texts   int
	instead []string
	// files says that an operand with blanks is still a path, and not prose or code.
	files bool
}

// allText is program.texts for one that takes no path as an operand.
const allText = 1 << 30

// Flags that take a message, a pattern or a URL's path in most programs that have them.
const textFlags = ` --message --title --body --description --grep --regexp --regex --pattern --match --filter --include --exclude
	--ignore --ignore-pattern --omit --glob --format --pretty --query --eval --separator --delimiter --url --base --base-url
	--base-href --public-path --output-public-path
	--public-url --root-path --route --testNamePattern --testPathPattern --testPathPatterns
	--testPathIgnorePatterns --skip`

var programs = func() map[string]program {
	all := map[string]program{}
	add := func(names string, p program, g grammar) {
		g.text += textFlags
		p.grammar = g.compile()
		for name := range strings.SplitSeq(names, " ") {
			all[name] = p
		}
	}
	files := program{files: true}
	after := func(instead string) program { return program{texts: 1, instead: strings.Fields(instead), files: true} }

	add("", program{}, grammar{})
	add("echo printf tr basename dirname which whereis kill pkill pgrep ps sleep seq expr yes id printenv", program{texts: allText}, grammar{attached: "-s"})
	add("cat head tail wc tee touch mkdir rmdir rm cp mv ln chmod file df realpath readlink gzip gunzip bzip2 patch", files, grammar{})
	add("ls tree du", files, grammar{text: "-I -P --hide"})
	add("stat", files, grammar{text: "-c --printf"})
	add("date", program{texts: allText}, grammar{text: "-d --date", path: "-f --file -r --reference"})
	add("cut paste", files, grammar{text: "-d --output-delimiter --delimiters"})
	add("sort join", files, grammar{text: "-t --field-separator"})
	add("column", files, grammar{text: "-s -o"})
	add("diff", files, grammar{text: "-I -x -F -L --label --ignore-matching-lines"})
	add("grep egrep fgrep zgrep", after("-e --regexp -f --file"), grammar{
		text: "-e -A -B -C -m -d -D --after-context --before-context --context --max-count --exclude-dir --label", path: "-f --file --exclude-from",
	})
	add("rg", after("-e --regexp -f --file --files"), grammar{
		text: `-e -A -B -C -m -M -j -d -E -g -t -T -r --after-context --before-context --context --max-count --max-columns --max-depth
			--max-filesize --threads --encoding --iglob --type --type-not --type-add --replace --color --colors --sort --sortr --path-separator`,
		path: "-f --file --ignore-file",
	})
	add("sed", after("-e --expression -f --file"), grammar{text: "-e --expression -l", path: "-f --file", attached: "-i --in-place"})
	add("awk gawk mawk", after("-f --file -e --source"), grammar{text: "-F -v -e --field-separator --assign --source", path: "-f --file"})
	add("jq yq", after("-f --from-file"), grammar{text: "--indent", path: "-L", nameText: "--arg --argjson", namePath: "--slurpfile --rawfile"})
	add("tar", files, grammar{text: "--transform --xform", path: "-f --file -T -X", dir: "-C --directory"})
	add("zip unzip", files, grammar{text: "-x -P"})
	add("curl", program{texts: allText}, grammar{
		text: "-H --header -X --request -w --write-out -u --user -A --user-agent -e --referer --data-raw --request-target " + strings.Join(curlData, " "),
		path: "-o --output --output-dir -T --upload-file -K --config -c --cookie-jar -D --dump-header --cacert --cert --key --unix-socket --trace",
	})
	add("wget", program{texts: allText}, grammar{
		text: "--header --post-data -I -X -A -R", path: "-O --output-document -o --output-file -a -i --input-file -P --directory-prefix --post-file",
	})
	add("git", program{}, grammar{text: "-m -S -G -L --author --committer", path: "-F"})
	add("git-grep", after("-e -f"), grammar{text: "-e -A -B -C -m", path: "-f"})
	add("git-config", program{texts: allText}, grammar{path: "-f --file"})
	add("git-sparse-checkout", program{texts: allText}, grammar{})
	add("python", program{}, grammar{text: "-c -m -k -W -X"})
	add("pytest", program{}, grammar{text: "-k -m -W"})
	add("uv", program{}, grammar{text: "-c -k -m -p --python", dir: "--directory"})
	add("node", program{}, grammar{text: "-e -p --print --test-name-pattern"})
	add("ruby perl", program{}, grammar{text: "-e -E", attached: "-F -i"})
	add("npm npx pnpm yarn jest vitest", program{}, grammar{text: "-t -g -m", dir: "--prefix --cwd --dir -C"})
	add("go", program{}, grammar{words: true, text: "-run -bench -skip -list -fuzz -ldflags -gcflags -tags", dir: "-C"})
	add("make", program{}, grammar{dir: "-C --directory"})
	add("cmake mvn gradle java javac", program{}, grammar{words: true, text: "-D -P"})
	// A compiler searches the system's headers and libraries anyway.
	add("gcc g++ cc c++ clang clang++", program{}, grammar{words: true, text: "-D -I -L -isystem", path: "-o", attached: "-W"})
	return all
}()

// curlData are the flags whose value is text, or after an @ a file.
var curlData = strings.Fields("-d --data --data-binary --data-urlencode --json -F --form")

var gitOptions = grammar{text: "-c", path: "--git-dir --work-tree", dir: "-C", leading: true}.compile()

// arguments applies workspace_only to the arguments of the program with that name.
func (w *walker) arguments(name string, args []word, s *scope) {
	dirs := s.dirs
	if name == "git" {
		p := gitOptions.parse(args)
		if dirs, args = w.optionPaths(p, dirs), p.operands; len(args) > 0 && programs["git-"+args[0].text].grammar != nil {
			name, args = "git-"+args[0].text, args[1:]
		}
	}
	known, ok := programs[name]
	if !ok {
		if known, ok = programs[strings.TrimRight(name, "0123456789.-")]; !ok { // python3.12
			known = programs[""]
		}
	}
	p := known.parse(args)
	dirs = either(dirs, w.optionPaths(p, dirs))
	operands := p.operands
	if !p.has(known.instead...) {
		operands = operands[min(known.texts, len(operands)):]
	}
	switch name {
	case "test", "[":
		w.testArguments(args, s)
		return
	case "curl":
		for _, data := range p.values(curlData...) {
			if before, _, ok := strings.Cut(data.text, "@"); ok && (before == "" || strings.HasSuffix(before, "=")) {
				w.path(data.from(len(before)+1), dirs)
			}
		}
	case "dd":
		if i := slices.IndexFunc(operands, func(arg word) bool { return strings.HasPrefix(arg.text, "of=") }); i >= 0 {
			w.path(operands[i].from(len("of=")), dirs)
		}
	case "ln":
		if p.has("-s", "--symbolic") && !p.has("-r", "--relative") && len(operands) > 1 { // a target starts from its link's folder
			link := operands[len(operands)-1]
			w.path(link, dirs)
			if operands = operands[:len(operands)-1]; len(operands) == 1 && !strings.Contains(link.text, hole) {
				link.text = path.Dir(link.text)
			}
			dirs = w.descend(link, dirs)
		}
	}
	for _, operand := range operands {
		if known.files || !strings.ContainsAny(operand.text, " \n") {
			w.path(operand, dirs)
		}
	}
}
