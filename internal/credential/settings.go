package credential

import (
	"bytes"
	"math"
	"strings"
	"unicode"
	"unicode/utf8"
)

var (
	// secretKey matches a setting's name, in lower case, whose value is a credential.
	secretKey = compileLater(`(?:passw(?:or)?d|passphrase|mnemonic|secret|token|credentials?|authorization|extraheader|(?:^|[^a-z])(?:pass|pwd|pat|auth|authident)|` +
		`(?:api|app|secret|access|private|preshared|account|master|auth|admin|client|encryption|signing|license|role|subscription)[_.-]?key(?:[_-]?(?:base|data))?)$`)
	// publicKey matches the names that secretKey matches, but whose values grant nothing.
	publicKey = compileLater(`(?:page|next|continuation|sync|publickey|csrf|cancel|[beu][on][sk]|pad|sep|cls|mask)[_.-]?token$|` +
		`(?:(?:lock|change|request|idempotency|creation|update|action|starting)[_.-]?|client-?)token$|(?:existing|pull|tls)[_.-]?secret$`)
	// keyEndings holds the last three letters of every name that secretKey matches.
	keyEndings = set(`ord swd ase ret ken ial als ion der ass pwd pat uth ent key ata nic`)

	// placeholder matches what people write in place of a value.
	placeholder = compileLater(`(?i)example|sample|placeholder|change[_ -]?(?:me|this|it)|replace|your|dummy|fake|redacted|insecure|x{4}|0{12}|\*{3}|\.{3}`)
	// reference matches a value that names a variable, a file, a version or a secret that is kept elsewhere.
	reference = compileLater(`^(?:[$%@!&*][A-Za-z_({]|[<{\[(|>]|[~.]*/[\w.-]+/|\.+/|[~^=v]*\d+\.[\dx*]|[a-z][a-z+]*:[/$*]|` +
		`(?i:env|arn|vault|file|npm|secrets?|var|process\.env|os\.environ)[:.\[]|ENC\[|[A-Z]+(?:_[A-Z]+\d*)+$)|` +
		`[$#%][{(]|\{\{|\w\(.*\)$|\w\($|\.(?:json|ya?ml|txt|pem|key|crt|[cm]?[jt]s|py|html|md)$`)
	// commonValues are defaults and switches.
	commonValues = set(`password passwd pass pwd secret token key test testing admin root user guest postgres mysql redis minio minioadmin dev development local
		default string todo tbd none null nil undefined true false yes no on off required optional read write inherit include omit same-origin basic bearer oauth oauth2`)
	// phrase matches words and small numbers with separators, as in the name of a resource.
	phrase = compileLater(`^(?:\pL+|v?\d{1,4})(?:[ _./:-]+(?:\pL+|v?\d{1,4}))+$`)

	// oddSetting matches the credentials of the tools that have a syntax of their own.
	oddSetting = compileLater(`(?im)(?:(?:\b|_)password|requirepass|_authToken"?|--?(?:api-key|token)",|^\s*user\s*=\s*"?\w+:)\s*"?([^\s"=:<>][^\s"]*)|` +
		`<auth-user-pass>\s+\S+\s+(\S+)|^BUNDLE_\w+__[A-Z]{2,7}: "?(\w[^\s"]*)`)
)

// IsCommon reports whether a value is a default such as "postgres", which ordinary files are full of.
func IsCommon(value string) bool { return commonValues[strings.ToLower(value)] }

// IsToken reports whether a variable's name and value are strong evidence of a credential.
func IsToken(name, value string) bool {
	text := []byte(value)
	return hasToken(text) || hasWebhook(text) || hasPrivateKey(text) || urlPasswords(text) == Strong || isSecretKey([]byte(name)) && weigh(value) == Strong
}

// weigh returns the evidence of a value that stands where a credential would.
func weigh(value string) Evidence {
	for _, scheme := range []string{"authorization:", "bearer ", "basic ", "token "} {
		if len(value) > len(scheme) && strings.EqualFold(value[:len(scheme)], scheme) {
			value = strings.TrimSpace(value[len(scheme):])
		}
	}
	switch {
	case len(value) < 4, IsCommon(value), placeholder().MatchString(value[:min(len(value), 40)]), reference().MatchString(value):
		return None
	case isRandom(value):
		return Strong
	}
	return Weak
}

// isRandom reports whether a value looks like a token or a password, and not like a word, a name or a number.
func isRandom(value string) bool {
	if strings.ContainsFunc(value, func(r rune) bool { return r <= ' ' || r >= utf8.RuneSelf }) || phrase().MatchString(value) {
		return false
	}
	return strings.ContainsFunc(value, unicode.IsLetter) &&
		(len(value) >= 7 && strings.ContainsFunc(value, unicode.IsDigit) || len(value) >= 24 || len(value) >= 10 && randomness(value) > 0)
}

// isOneValue reports whether a text consists of a single password.
func isOneValue(text []byte) bool {
	value := bytes.TrimSpace(text)
	return len(value) <= 4096 && !bytes.ContainsAny(value, " \n") && weigh(string(value)) == Strong
}

var isSeparator = byteSet(`=:>",`)

// settings looks for the secret settings of a text, in any of the usual syntaxes.
func (f *findings) settings(text []byte, n *name) {
	store := n.store || !n.source && !n.test && !n.template && kubernetesSecret(text)
	for i := 0; i < len(text) && f.setting < Strong; i++ {
		if !isSeparator[text[i]] {
			continue
		}
		key, rest := splitSetting(text, i, n)
		if isSecretKey(key) {
			f.setting = max(f.setting, weighSetting(rest, n))
		} else if store && len(key) > 0 {
			value, _ := valueAt(rest)
			f.opaque = f.opaque || len(value) >= minToken && !strings.ContainsAny(value, ".,:") && weigh(value) == Strong
		}
	}
	if n.class == wellKnown {
		for _, match := range oddSetting().FindAllSubmatch(text, 64) {
			if weigh(string(bytes.Join(match[1:], nil))) == Strong {
				f.setting = Strong
			}
		}
	}
}

func kubernetesSecret(text []byte) bool {
	_, rest, found := bytes.Cut(text, []byte("\nkind: Secret"))
	if !found {
		rest, found = bytes.CutPrefix(text, []byte("kind: Secret"))
	}
	return found && (len(rest) == 0 || !isWordByte[rest[0]])
}

// splitSetting returns the key before the separator at an offset, if it has one, and the text after it.
func splitSetting(text []byte, at int, n *name) (key, rest []byte) {
	before, rest := text[max(0, at-128):at], text[at+1:]
	switch text[at] {
	case '"': // <add key="Password" value="…"/>
		rest, found := bytes.CutPrefix(rest, []byte(" value="))
		if !found {
			return nil, nil
		}
		return lastWord(before), rest
	case '>': // <password>…</password>
		if key = lastWord(before); !bytes.HasSuffix(before[:len(before)-len(key)], []byte("<")) {
			return nil, nil
		}
		return key, rest
	case ',': // define('PASSWORD', '…')
		if !n.source || !bytes.HasSuffix(before, []byte("'")) {
			return nil, nil
		}
	}
	return lastWord(bytes.TrimRight(before, " \t\"'\\]")), rest
}

func lastWord(text []byte) []byte {
	start := len(text)
	for start > 0 && isWordByte[text[start-1]] {
		start--
	}
	return text[start:]
}

// minCoded is the length from which a value in source code is no longer taken for a development default.
const minCoded = 16

func weighSetting(rest []byte, n *name) Evidence {
	value, quoted := valueAt(rest)
	evidence := weigh(value)
	isProse := strings.Contains(value, " ") && n.class < wellKnown
	if evidence == Weak && (isProse || n.source && !quoted) { // In code, a bare word is a variable.
		return None
	}
	if n.source && (len(value) < minCoded || !quoted && !n.shell) {
		return min(evidence, Weak)
	}
	return evidence
}

func isSecretKey(key []byte) bool {
	if len(key) < 3 {
		return false
	}
	const lower = 0x20
	if end := key[len(key)-3:]; !keyEndings[string([]byte{end[0] | lower, end[1] | lower, end[2] | lower})] {
		return false
	}
	key = bytes.ToLower(key)
	return secretKey().Match(key) && !publicKey().Match(key)
}

// valueAt returns the value that follows a separator.
func valueAt(text []byte) (value string, quoted bool) {
	text = bytes.TrimLeft(text[:min(len(text), 256)], " \t=>\\")
	ends := "\r\n"
	if quoted = len(text) > 0 && (text[0] == '"' || text[0] == '\''); quoted {
		ends, text = ends+string(text[:1]), text[1:]
	}
	if end := bytes.IndexAny(text, ends); end >= 0 {
		text = text[:end]
	}
	for _, end := range []string{" #", "</", ";", `"`, ", "} {
		if !quoted {
			text, _, _ = bytes.Cut(text, []byte(end))
		}
	}
	return string(bytes.TrimRight(text, " \t,\\")), quoted
}

// Code and prose are full of words such as "token". In them, a setting counts only if its value was plainly generated.
const (
	minGenerated = 12
	// generatedOdds is the randomness, in bits, from which a value is taken to be generated.
	generatedOdds = 1.5
)

var (
	isValueByte = byteSet("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.+/!@#$%^&*~")
	// fillers may stand between a name and its value: types, the prefixes of literals and the schemes of HTTP.
	fillers = set(`str string b r f u bearer basic`)
	// letterShares are how often each letter occurs in English words and in names, per thousand.
	letterShares = [26]float64{75, 16, 40, 40, 120, 20, 20, 28, 70, 2, 10, 45, 27, 65, 70, 28, 2, 67, 67, 85, 30, 11, 14, 5, 15, 2}
)

// randomness returns the log odds, in bits, that a value's characters were drawn at random and do not spell words. Rare
// letters, capitals and digits among letters raise the odds.
func randomness(value string) (bits float64) {
	mixed := strings.ContainsFunc(value, unicode.IsUpper) && strings.ContainsFunc(value, unicode.IsLower)
	previous := ' '
	for _, c := range value {
		isLetter := c|0x20 >= 'a' && c|0x20 <= 'z'
		if isLetter {
			bits += math.Log2(1000.0 / 26 / letterShares[c|0x20-'a'])
		}
		switch {
		case unicode.IsDigit(c) && unicode.IsLetter(previous), isLetter && unicode.IsDigit(previous):
			bits += 2
		case !mixed || !isLetter || !unicode.IsLetter(previous):
		case unicode.IsUpper(c):
			bits += 1.7
		default:
			bits -= 0.8
		}
		previous = c
	}
	return bits
}

// isGenerated reports whether a value looks randomly generated. It is stricter than weigh, which takes any word with a
// digit for a password.
func isGenerated(value string) bool {
	lower := strings.ToLower(value)
	return len(value) >= minGenerated && randomness(value) >= generatedOdds && weigh(value) == Strong &&
		!strings.Contains(lower, "example") && !strings.Contains(lower, "abcdef") && !strings.Contains(lower, "123456")
}

// longWords calls found with the bounds of each run of least or more bytes of isPart, until found returns true. It
// tests each candidate from its end, and so skips most bytes.
func longWords(text []byte, isPart *[256]bool, least int, found func(start, end int) bool) bool {
	for start := 0; start+least <= len(text); {
		end := start + least
		i := end
		for i > start && isPart[text[i-1]] {
			i--
		}
		if i > start {
			start = i
			continue
		}
		for end < len(text) && isPart[text[end]] {
			end++
		}
		if found(start, end) {
			return true
		}
		start = end
	}
	return false
}

// hasGeneratedSecret reports whether a text, in any language, has a generated value in the place of a credential.
func hasGeneratedSecret(text []byte) bool {
	return longWords(text, &isValueByte, minGenerated, func(start, end int) bool {
		if end < len(text) && text[end] == '(' && !bytes.Contains(text[start:end], []byte("@")) { // a call
			return false
		}
		before, value := text[max(0, start-128):start], text[start:end]
		if user, found := bytes.CutSuffix(before, []byte(":")); found {
			if password, found := passwordOf(user, value); found {
				return isGenerated(string(password))
			}
		}
		return !isMember(before, value) && namesSecret(before) && isGenerated(string(value))
	})
}

// isMember recognises an expression such as config.token, but not a JSON web token, which has dots too.
func isMember(before, value []byte) bool {
	return bytes.HasSuffix(before, []byte(" ")) && bytes.Contains(value, []byte(".")) && !bytes.HasPrefix(value, []byte("eyJ"))
}

// passwordOf returns the password in a value that follows "user:" in a URL, in a MySQL DSN, or after curl's -u.
func passwordOf(upToUser, value []byte) (password []byte, found bool) {
	for len(upToUser) > 0 && isValueByte[upToUser[len(upToUser)-1]] && !bytes.HasSuffix(upToUser, []byte("://")) {
		upToUser = upToUser[:len(upToUser)-1]
	}
	if at := bytes.LastIndexByte(value, '@'); at >= 0 {
		if host := string(value[at+1:]); host == "tcp" || host == "unix" || bytes.HasSuffix(upToUser, []byte("://")) {
			return value[:at], true
		}
	}
	option := string(lastWord(bytes.TrimRight(upToUser, " =\"'\\,")))
	return value, option == "-u" || option == "--user" || option == "--proxy-user"
}

var isJoint = byteSet(" \t\"'`\\[]=:>,&")

// namesSecret reports whether text ends in the name of a secret, followed by what joins a name to its value.
func namesSecret(text []byte) bool {
	end := len(text)
	for range 3 {
		for end > 0 && isJoint[text[end-1]] {
			end--
		}
		word := lastWord(text[:end])
		if isSecretKey(word) {
			return assigns(text[:end-len(word)], word, text[end:])
		}
		if len(word) > len("string") || !fillers[string(bytes.ToLower(word))] {
			break
		}
		end -= len(word)
	}
	return false
}

// assigns reports whether key and joint begin a setting, as opposed to two words that merely follow each other.
func assigns(before, key, joint []byte) bool {
	switch {
	case bytes.HasSuffix(joint, []byte("[")), bytes.HasSuffix(before, []byte(":")) && bytes.Contains(joint, []byte(":")): // a pattern; a part of an ARN
		return false
	case key[0] == '-', bytes.ContainsAny(joint, "=:"):
		return true
	case bytes.Contains(joint, []byte(",")): // Setenv("TOKEN", "…")
		return bytes.HasSuffix(bytes.TrimRight(before, " \"'\\"), []byte("(")) && bytes.ContainsAny(joint, `"'`)
	case bytes.HasPrefix(joint, []byte(">")): // <password>…
		return bytes.HasSuffix(before, []byte("<"))
	}
	return !bytes.ContainsFunc(key, unicode.IsLower) // set -x TOKEN …
}

// LooksRandom reports whether a word is long, and more likely drawn at random than chosen as a name.
func LooksRandom(word string) bool { return len(word) >= 16 && isRandom(word) && randomness(word) > 0 }
