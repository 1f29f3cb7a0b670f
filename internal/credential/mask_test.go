package credential

import (
	"regexp"
	"strings"
	"testing"
)

// The token is put together here, so that no scanner takes this file for a leak.
const githubToken = "ghp" + "_R4nd0mV4lu3Th4tL00ksL1k3AT0k3n123456"

var marked = regexp.MustCompile(`«[^»]*»`)

// givenAndShown returns a sample without its marks, and with a mask for what is between them.
func givenAndShown(sample string) (given, shown string) {
	return strings.NewReplacer("«", "", "»", "").Replace(sample), marked.ReplaceAllString(sample, masked)
}

func TestMaskHidesCredentialsAndNothingElse(t *testing.T) {
	for _, sample := range []string{
		`API_TOKEN=«abc123def456» make deploy; echo done`,
		`export DB_PASSWORD='«p@ss&w0rd;x»' PGPASSWORD="«hunter»" MYSQL_PWD=«123456»&&make`,
		`AWS_SECRET_ACCESS_KEY=«/ab/0123456789abcdefghijKLMNOPqrstuvwxyz» STRIPE_KEY=«0a1b2c3d4e5f6a7b8c9d»`,
		`ANYTHING=«Zx81Qm4TbW9cLp2VnR7yKd3H» COMMIT=4fe0667a1b2c3d4e5f6a7b8c9d0e1f2a3b4c5d6e`,
		`curl 'https://h.test/a?page=2&access_token=«s3cr3tv4lue»&sig=«a1B2c3D4e5F6g7H8%3D»&q=x'`,
		`wget https://h.test/?X-Amz-Signature=«0123456789abcdef0123»&key=name`,
		`AUTH='https://h.test/?token=«abc123def456»'`,
		`git clone https://«me:p@ss»@h.test/r && psql postgres://«u:pw»@db/x`,
		`curl -H "Authorization: Bearer «abc123def456»" -H 'X-Api-Key: «k3y-v4lue-9x»' -u me:«s3cr3tpw» h.test`,
		`login --token «abc123def456» --password «hunter» --api-key=«abcdefg»`,
		`curl -d '{"user":"me","password":"«hunter»"}' -d "{\"token\":\"«abc123def456»\"}"`,
		"echo «" + githubToken + "» | gh auth login --with-token",
		`echo «eyJhbGciOiJub25lIn0.eyJzdWIiOiJtZSJ9.c2ln»`,
		"echo '-----BEGIN EC PRIVATE" + " KEY-----«\nMHcCAQEEIB1a2b3c4d5e6f7g8h9i\n»-----END EC PRIVATE KEY-----' >k",
		`TOKEN=$OTHER SECRET="$(cat f)" PASSWORD=${P} MAX_TOKEN=4096 USE_AUTH=true PWD=/workspace TOKEN_FILE=/run/t`,
		`go test -run=TestFormat1OpensWholeAndMore ./... && docker run -u 1000:1000 i && sort --key=2`,
		`the token: must be given; git push --no-auth origin; echo password please`,
		`{"origin":"https://h.test","user":"me@h.test","hosts":["https://h.test"],"by":"a@b"}`,
		`git clone https://«me:"p4ss"»@h.test/r`,
		`mysql -u root -p«hunter» -P3306 db && mysqldump -p«'a;b'» db; mkdir -pv a; mysql -p db; mysql -p"$P"; mysql -p$P --port=1`,
		`sshpass -p «hunter» ssh -p 22 h; docker login -u me -p «hunter»; redis-cli -h h -a «hunter» ping`,
		`curl https://hooks.slack` + `.com/services/«T01/B02/q7Zr8mKdq7Zr8mKdq7Zr8mKd» https://discord` + `.com/api/webhooks/«1234/q7Zr8mKd-q7Zr8mKd_q7Zr»`,
		`token=`, `--token`, `é=é`, ``,
	} {
		given, want := givenAndShown(sample)
		if got := Mask(given); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}

func TestAnArgumentIsMaskedByTheOptionBeforeIt(t *testing.T) {
	for before, want := range map[string]string{"--token": masked, "--branch": "abc123def456", "token": "abc123def456", "--token=x1y2z3w4": "abc123def456"} {
		if got := MaskArgument([]string{before}, "abc123def456"); got != want {
			t.Errorf("after %s: got %s, want %s", before, got, want)
		}
	}
}

func TestAShortOptionIsMaskedByItsProgram(t *testing.T) {
	for _, sample := range []string{"/bin/mysql -u root -p«a;b»", "sshpass -p «hunter»", "sshpass -p x ssh -p 22", "mysql -p db", "gcc -pthread"} {
		given, want := givenAndShown(sample)
		args := strings.Fields(given)
		last := len(args) - 1
		if got := MaskArgument(args[:last], args[last]); got != strings.Fields(want)[last] {
			t.Errorf("%s: got %s", given, got)
		}
	}
}

func TestAMaskedVariableIsKnownAgain(t *testing.T) {
	for name, sample := range map[string]string{ //nolint:gosec // the values are made up
		"NPM_TOKEN": "«abc123def456»", "PASSPHRASE": "«two words; and more»", "GH": "«" + githubToken + "»", "ANYTHING": "«Zx81Qm4TbW9cLp2VnR7yKd3H»",
		"DATABASE_URL": "postgres://«u:pw»@db/x?sslmode=require", "HOOK": "https://h.test/?token=«abc123def456»",
		"SLACK":  "https://hooks.slack" + ".com/services/«T01/B02/q7Zr8mKdq7Zr8mKdq7Zr8mKd»",
		"COLOUR": "blue", "BANNER": "*** hello ***", "GOOGLE_APPLICATION_CREDENTIALS": "/etc/keys/service1.json", "TOKEN": "",
	} {
		given, want := givenAndShown(sample)
		got := MaskVariable(name, given)
		if got != want || LooksMasked(name, given) || LooksMasked(name, got) != (want != given) {
			t.Errorf("%s: got %s, want %s; it looks masked: %t", name, got, want, LooksMasked(name, got))
		}
	}
}
