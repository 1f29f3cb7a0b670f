package credential

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"slices"
	"strings"
)

// findings record the kinds of credential that a text contains.
type findings struct {
	key   bool // a private key
	token bool // a token with a well-known prefix
	// setting is the strongest evidence among the passwords in URLs and the values of settings such as "password".
	setting Evidence
	opaque  bool // a variable of any name whose value is long and random
	// generated is set for a randomly generated value where a credential would stand, in a text of any kind.
	generated bool
}

func (f findings) any() bool { return f.key || f.token || f.generated || f.setting != None }

// search looks for credentials in a file's text. It runs on every new file of a snapshot, so it applies regular
// expressions only to what a fast scan has picked out.
func search(text []byte, n *name) findings {
	found := findings{
		key: hasPrivateKey(text) || hasEncodedKey(text), token: hasToken(text) || hasWebhook(text) || isCookieJar(text),
		generated: hasGeneratedSecret(text),
	}
	if n.settings || !n.source {
		found.setting = urlPasswords(text)
	}
	if n.settings {
		found.settings(text, n)
	}
	return found
}

// keyBody matches from the end of "PRIVATE KEY" to the start of the key's data. In between may lie the headers of an
// encrypted key, and whatever a string literal needs to break a line.
var keyBody = compileLater(`^(?: BLOCK)? ?-{4,5}(?:\\+[rn]|&#\w+;|[\s"'+,\\]|[A-Za-z-]+: [^\r\n\\]*)*([A-Za-z0-9+/\\]{20,})`)

func hasPrivateKey(text []byte) bool {
	if bytes.HasPrefix(text, []byte("PuTTY-User-Key-File-")) || bytes.Contains(text[:min(len(text), 256)], []byte("-BEGIN OpenVPN Static key")) {
		return true
	}
	const marker = "PRIVATE KEY"
	for offset := 0; ; {
		at := bytes.Index(text[offset:], []byte(marker))
		if at < 0 {
			return false
		}
		before := text[max(0, offset+at-len("BEGIN SSH2 ENCRYPTED ")) : offset+at]
		offset += at + len(marker)
		if !bytes.Contains(before, []byte("BEGIN ")) {
			continue
		}
		body := keyBody().FindSubmatch(text[offset:min(offset+512, len(text))])
		if body != nil && !placeholder().Match(body[1][:20]) {
			return true
		}
	}
}

// minToken is the length of the shortest token that knownToken matches.
const minToken = 20

// knownToken matches the tokens whose issuers give them a prefix, so that scanners can find them.
var knownToken = compileLater(`^(?:` + strings.Join([]string{
	`gh[pousr]_[A-Za-z0-9]{20}`, `github_pat_\w{20}`, `gl(?:pat|dt|rt|ptt)-[\w-]{20}`, `npm_[A-Za-z0-9]{24}`, `pypi-AgE[\w-]{20}`,
	`rubygems_[0-9a-f]{32}`, `dckr_pat_[\w-]{20}`, `A[KS]IA[A-Z0-9]{16}$`, `ya29\.[\w-]{20}`, `GOCSPX-[\w-]{20}`,
	`xox[abeprs]-\d[\w-]{15}`, `xapp-\d-[\w-]{15}`, `[sr]k_live_[A-Za-z0-9]{16}`, `whsec_[A-Za-z0-9]{24}`,
	`sk-(?:ant|proj|svcacct|admin|or-v1)-[\w-]{20}`, `sk-[A-Za-z0-9]{32}`, `hf_[A-Za-z0-9]{30}`, `gsk_[A-Za-z0-9]{40}`, `xai-[A-Za-z0-9]{40}`,
	`hv[sb]\.[\w-]{24}`, `do[por]_v1_[0-9a-f]{40}`, `dapi[0-9a-f]{32}`, `SG\.[\w-]{20,}\.[\w-]{20}`, `shp(?:at|ss|ca)_[0-9a-f]{32}`,
	`tskey-[a-z]+-[\w-]{16}`, `sntry[su]_\w{30}`, `lin_api_\w{30}`, `pul-[0-9a-f]{40}`, `AGE-SECRET-KEY-1[A-Z0-9]{20}`,
}, "|") + `)`)

var tokenStarts = set(`ghp gho ghu ghs ghr git glp gld glr npm pyp rub dck AKI ASI ya2 GOC xox xap sk_ rk_ whs sk- hf_ gsk xai hvs hvb dop doo dor dap SG. shp tsk snt lin pul AGE`)

var isWordByte = byteSet("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.")

func byteSet(members string) (has [256]bool) {
	for _, c := range []byte(members) {
		has[c] = true
	}
	return has
}

func hasToken(text []byte) bool {
	return longWords(text, &isWordByte, minToken, func(start, end int) bool {
		word := text[start:end]
		return tokenStarts[string(word[:3])] && knownToken().Match(word) && !placeholder().Match(word)
	})
}

// urlPasswords returns the evidence of the passwords in a text's URLs.
func urlPasswords(text []byte) (found Evidence) {
	for found < Strong {
		var more bool
		if _, text, more = bytes.Cut(text, []byte("://")); !more {
			break
		}
		switch user, password, _ := strings.Cut(string(userinfo(text)), ":"); {
		case password == "" && len(user) >= minToken: // A token may stand in the user's place.
			found = max(found, min(weigh(user), Weak))
		case password != user:
			found = max(found, weigh(password))
		}
	}
	return found
}

var endsAuthority = byteSet("/ \t\r\n\"'`<>\\")

// userinfo returns what comes before the "@" of the authority that text starts with, or nil.
func userinfo(text []byte) []byte {
	end := 0
	for end < len(text) && !endsAuthority[text[end]] {
		end++
	}
	if at := bytes.LastIndexByte(text[:end], '@'); at >= 0 {
		return text[:at]
	}
	return nil
}

// derKeys match, in hexadecimal, what follows the outer header of a private key: PKCS #1, PKCS #8 plain and encrypted, and SEC 1.
var derKeys = compileLater(`^(?:02010002(?:8[12]|41)|02010[01]30..06|30(?:81)?..06092a864886f70d01050d|02010104(?:1c|20|30|42))`)

// isDERKey recognises a private key in binary form by its first bytes.
func isDERKey(content []byte) bool {
	const sequence, longLength = 0x30, 0x80
	if len(content) < 32 || content[0] != sequence || content[1] > longLength+2 {
		return false
	}
	header := 2 + max(0, int(content[1])-longLength)
	return derKeys().Match(hex.AppendEncode(nil, content[header:header+16]))
}

// hasEncodedKey reports whether text contains a PEM key that has been encoded in base64, or is only a key's base64.
func hasEncodedKey(text []byte) bool {
	if bytes.HasPrefix(text, []byte("M")) && isDERKey(decodeStart(text)) {
		return true
	}
	const begin = "LS0tLS1CRUdJTi" // "-----BEGIN"
	for {
		at := bytes.Index(text, []byte(begin))
		if at < 0 {
			return false
		}
		if hasPrivateKey(decodeStart(text[at:])) {
			return true
		}
		text = text[at+len(begin):]
	}
}

// decodeStart decodes the base64 at the start of text, far enough to reach a key that follows a certificate.
func decodeStart(text []byte) []byte {
	var encoded []byte
	for _, c := range text[:min(len(text), 8192)] {
		if isBase64[c] {
			encoded = append(encoded, c)
		} else if c > ' ' {
			break
		}
	}
	decoded, _ := base64.RawStdEncoding.AppendDecode(nil, encoded) // Only the last character can be invalid.
	return decoded
}

var isBase64 = byteSet("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+/")

// webhook matches a URL whose path alone authorises a post. Its groups are the part that may be shown, and the secret.
var webhook = compileLater(`(hooks\.slack\.com/(?:services|workflows|triggers)/|discord(?:app)?\.com/api/(?:v\d+/)?webhooks/)((?:\w+/)+[\w-]{16,})`)

func hasWebhook(text []byte) bool {
	for _, host := range []string{"hooks.slack.com/", "discord.com/api/", "discordapp.com/api/"} {
		if at := bytes.Index(text, []byte(host)); at >= 0 {
			return slices.ContainsFunc(webhook().FindAllSubmatch(text[at:], 64), func(match [][]byte) bool { return !placeholder().Match(match[2]) })
		}
	}
	return false
}

// browserState matches the start of a session that Playwright has saved, or of a list of a browser's cookies.
var browserState = compileLater(`^(?:\{\s*"cookies":\s*\[(?:\s*\],\s*"origins":\s*\[\s*\{|[^\]]*"httpOnly":)|\[\s*\{[^{}]*"httpOnly":)`)

// isCookieJar recognises the non-empty files in which curl, wget and browser drivers keep sessions.
func isCookieJar(text []byte) bool {
	text = bytes.TrimSpace(text)
	if bytes.HasPrefix(text, []byte("# Netscape HTTP Cookie File")) || bytes.HasPrefix(text, []byte("# HTTP Cookie File")) {
		return bytes.IndexByte(text, '\t') >= 0
	}
	start := text[:min(len(text), 8192)]
	return bytes.Contains(start, []byte(`"value"`)) && browserState().Match(start)
}

// swappedText returns the lines in a Vim swap file. Vim ends each line with a NUL, and fills its blocks from the end.
func swappedText(content []byte) []byte {
	lines := bytes.FieldsFunc(content, func(r rune) bool { return r == 0 })
	slices.Reverse(lines)
	return bytes.Join(lines, []byte("\n"))
}
