package credential

import (
	"regexp"
	"slices"
	"strings"
	"sync"
	"unicode"
)

const (
	// masked replaces a credential in a text.
	masked = "***"
	// maxNested is the longest value in which Mask looks for further names, such as a URL's parameters. It keeps the time linear.
	maxNested = 512
)

// maskRules are compiled at their first use, because most jobs never need them.
var maskRules = sync.OnceValue(func() (r struct{ user, key, jwt, lead, likelyKey, digits, option *regexp.Regexp }) {
	// user stops where a string of JSON ends, or it would reach to the "@" of a later field.
	r.user = regexp.MustCompile(`://(?:[^/\s"]|"[^/\s,:\]}])+"?@`)
	r.key = regexp.MustCompile(`(BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)? ?-{4,5})(?:[\w\s+/=\\:,]|-\w){20,}`)
	r.jwt = regexp.MustCompile(`^eyJ[\w-]{8,}\.[\w-]*\.`)
	// lead matches from a name to its value. Its groups are the separator and the quote.
	r.lead = regexp.MustCompile(`^(?:\\?["'])?( ?=| ?: ?| )(?: ?\\?(["']))?(?i:(?:bearer|basic|token) )?`)
	// likelyKey matches a name whose value is a credential if it is long and random.
	r.likelyKey = regexp.MustCompile(`(?i)(?:key|sig|signature|code|jwt|session|sid|cookie)$`)
	// option matches the password of a program that takes it after a short option. Its groups are what comes before, and the value.
	r.option = regexp.MustCompile(`(\b(?:(?:mysql|mariadb)[^;|&\n]*? ["']?-p|sshpass -p ?|(?:docker|podman) login[^;|&\n]*? -p ?|redis-cli[^;|&\n]*? -a ))` +
		`('[^'\s]+'|"[^"$\s]+"|[^\s;|&'"$][^\s;|&'"]*)`)
	r.digits = regexp.MustCompile(`\d+`)
	return r
})

// Mask returns a command or a message without its obvious credentials: a URL's user and password, a private key, a
// token of a known kind, and the value of a variable, parameter, option or header that is named for a secret. A masked
// value never spans words, so the commands around it stay readable.
func Mask(text string) string {
	if strings.Contains(text, "://") {
		text = maskRules().user.ReplaceAllLiteralString(text, "://"+masked+"@")
	}
	if strings.Contains(text, "PRIVATE KEY") {
		text = maskRules().key.ReplaceAllString(text, "${1}"+masked)
	}
	if strings.Contains(text, "hooks") {
		text = webhook().ReplaceAllString(text, "${1}"+masked)
	}
	if takesPassword(text) {
		text = maskRules().option.ReplaceAllString(text, "${1}"+masked)
	}
	var shown strings.Builder
	copied, judged := 0, 0
	for at := 0; at < len(text); at++ {
		start := at
		for at < len(text) && isWordByte[text[at]] {
			at++
		}
		word := text[start:at]
		secret := isToken(word) || strings.HasSuffix(text[:start], "=") && isOpaque(word)
		if !secret && start >= judged {
			from, to, isSecret := valueAfter(word, text[at:])
			if to > maxNested {
				judged = at + to
			}
			if isSecret {
				start, at, secret = at+from, at+to, true
			}
		}
		if secret {
			shown.WriteString(text[copied:start] + masked)
			copied = at
		}
	}
	return shown.String() + text[copied:]
}

// takesPassword reports whether a text may name a program that takes a password after a short option.
func takesPassword(text string) bool {
	return slices.ContainsFunc([]string{"mysql", "mariadb", "sshpass", " login", "redis-cli"}, func(name string) bool { return strings.Contains(text, name) })
}

// MaskArgument is like Mask for one argument of a command, whose meaning may depend on the earlier arguments.
func MaskArgument(earlier []string, arg string) string {
	if len(earlier) == 0 {
		return Mask(arg)
	}
	before := earlier[len(earlier)-1]
	if strings.HasPrefix(arg, "-p") || before == "-p" || before == "-a" {
		// Test with a plain word instead of the value, which may contain characters that would end it in a shell.
		option := ""
		if strings.HasPrefix(arg, "-p") {
			option = "-p"
		}
		command := strings.Join(earlier, " ") + " " + option
		if arg != option && takesPassword(command) && strings.HasSuffix(maskRules().option.ReplaceAllString(command+"word", "${1}"+masked), masked) {
			return option + masked
		}
	}
	if strings.HasPrefix(before, "-") {
		if shown, ok := strings.CutPrefix(Mask(before+" "+arg), before+" "); ok {
			return shown
		}
	}
	return Mask(arg)
}

// MaskVariable is like Mask for a variable's value, all of which may be a credential.
func MaskVariable(name, value string) string {
	if isOpaque(value) || isSecretValue(name, value, Weak) {
		return masked
	}
	return Mask(value)
}

// LooksMasked reports whether a variable's value could be a result of MaskVariable in which something was masked.
func LooksMasked(name, value string) bool {
	const anySecret = "a1b2c3d4e5f6a7b8"
	isMaskOf := func(secret string) bool {
		return MaskVariable(name, strings.ReplaceAll(value, masked, secret)) == value
	}
	return value == masked || strings.Contains(value, masked) && (isMaskOf(anySecret) || isMaskOf("1/"+anySecret)) // A webhook's secret is a path.
}

func isToken(word string) bool {
	return len(word) >= minToken && (tokenStarts[word[:3]] && knownToken().MatchString(word) || word[:3] == "eyJ" && maskRules().jwt.MatchString(word))
}

// isOpaque reports whether a value looks like a token, whatever its name. A hash, a path or an identifier does not.
func isOpaque(value string) bool {
	return len(value) >= 24 && !strings.ContainsAny(value, "./:,") && isRandom(value) &&
		strings.ContainsFunc(value, unicode.IsUpper) && strings.ContainsFunc(value, unicode.IsLower) && len(maskRules().digits.FindAllString(value, 3)) == 3
}

// valueAfter finds a name's value in the text that follows the name.
func valueAfter(name, text string) (start, end int, secret bool) {
	isUser := name == "-u" || name == "--user"
	if text == "" || !isUser && !isSecretKey([]byte(name)) && (text[0] != '=' || !maskRules().likelyKey.MatchString(name)) {
		return 0, 0, false
	}
	lead := maskRules().lead.FindStringSubmatch(text[:min(len(text), 16)])
	if lead == nil || lead[1] == " " && name[0] != '-' {
		return 0, 0, false
	}
	ends := " \t\r\n\"'`;&|<>(){}"
	if quote := lead[2]; quote != "" {
		ends = " \t\r\n`" + quote
	}
	start = len(lead[0])
	value := text[start:]
	if i := strings.IndexAny(value, ends); i >= 0 {
		value = value[:i]
	}
	value = strings.TrimRight(value, `\,`)
	end = start + len(value)
	switch {
	case strings.Contains(value, "$("):
		return start, end, false
	case isUser:
		_, password, _ := strings.Cut(value, ":")
		return end - len(password), end, weigh(password) == Strong
	case strings.Contains(lead[1], "="), strings.Contains(strings.ToLower(name), "passw") && lead[0] != ": ":
		return start, end, isSecretValue(name, value, Weak)
	}
	return start, end, isSecretValue(name, value, Strong) // After a colon or a space, a word may be prose.
}

// isSecretValue reports whether a named value should be masked. It says yes more readily than the rules for files,
// because a needless mask costs little.
func isSecretValue(name, value string, enough Evidence) bool {
	long := len(value) >= 16 && isRandom(value) && !strings.ContainsAny(value, "$.")
	switch {
	case name == "PWD", len(value) < 6 && !strings.ContainsFunc(value, unicode.IsLetter): // a directory; a count
		return false
	case isSecretKey([]byte(name)):
		return long || weigh(value) >= enough
	}
	return long && maskRules().likelyKey.MatchString(name)
}
