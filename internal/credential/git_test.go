package credential

import (
	"os/exec"
	"strings"
	"testing"
)

// In gitConfig, ⟦ and ⟧ enclose what must go.
const gitConfig = `# Cloned from https://⟦me:‹v›@⟧example.invalid/r.git
[core]
	sshCommand = ssh -i ~/.ssh/work ; a comment
[user]
	email = me@example.invalid
	signingKey = 0123456789ABCDEF0123456789ABCDEF01234567
[remote "origin"]
	url = https://⟦me:p@‹v›@⟧example.invalid/r.git
	pushurl = "https://⟦‹v›@⟧example.invalid/@scope/r.git?private_token=⟦‹v›⟧"
	url = https://me@example.invalid/r.git
	url = git@example.invalid:r.git
	url = ssh://git@example.invalid/r.git
	url = ssh://git⟦:‹p›⟧@example.invalid/r.git
[url "https://⟦oauth2:‹v›@⟧example.invalid/"]
	insteadOf = https://example.invalid/
[http "https://example.invalid/"]
⟦	extraHeader = "AUTHORIZATION: basic \
		‹v›"
⟧	proxy = ⟦me:‹p›@⟧proxy.invalid:3128
⟦	# extraheader = Authorization: Bearer ‹v›⟧
	sslCertPasswordProtected = true
[credential]⟦ helper = "!f() { echo password=‹p›; }; f"⟧
	helper = cache --timeout 60
	helper =
	username = me
[sendemail]
⟦	smtpPass = ‹p›
⟧[github]
⟦	oauth-token = ‹v› # mine
⟧[branch "token"]
	merge = refs/heads/token
[alias]
	secret = log --grep secret
`

func TestGitConfigurationLosesItsCredentialsAndNothingElse(t *testing.T) {
	var want strings.Builder
	for piece := range strings.SplitSeq("⟧"+gitConfig, "⟦") {
		_, kept, _ := strings.Cut(piece, "⟧")
		want.WriteString(kept)
	}
	given := fill(strings.NewReplacer("⟦", "", "⟧", "").Replace(gitConfig))
	for _, newline := range []string{"\n", "\r\n"} {
		got := string(StripGitData(".git/any name", []byte(strings.ReplaceAll(given, "\n", newline))))
		if got != strings.ReplaceAll(want.String(), "\n", newline) {
			t.Errorf("got\n%s", got)
		}
		if _, err := exec.LookPath("git"); err == nil {
			list := exec.Command("git", "config", "--file", "-", "--list")
			list.Stdin = strings.NewReader(got)
			if out, err := list.CombinedOutput(); err != nil {
				t.Errorf("git says %s", out)
			}
		}
	}
}

func TestReflogsLoseTheirURLsCredentials(t *testing.T) {
	const line = "0000 1111 Me <me@example.invalid> 1 +0000\tpull https://%example.invalid/r.git: Fast-forward\n"
	got := StripGitData(".git/logs/HEAD", []byte(strings.Replace(line, "%", "me:"+value+"@", 1)))
	if string(got) != strings.Replace(line, "%", "", 1) {
		t.Errorf("got %q", got)
	}
}

func FuzzStripGitConfig(f *testing.F) {
	f.Add([]byte(fill(gitConfig)))
	f.Fuzz(func(t *testing.T, config []byte) {
		if stripped := StripGitConfig(config); len(stripped) > len(config) {
			t.Errorf("%q has grown to %q", config, stripped)
		}
	})
}
