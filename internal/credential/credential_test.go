package credential

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rsa"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/agent-runner/agent-runner/internal/gitrepo"
)

// Every credential here is made up, and put together at run time so that no scanner takes this file for one.
var (
	value = strings.Repeat("q7Zr", 3) + strings.Repeat("8mKd", 7)
	key   = pem("RSA PRIVATE KEY", value)
	fill  = strings.NewReplacer("‹v›", value, "‹V›", strings.ToUpper(value), "‹key›", key, "‹json key›", quoted(key), "‹p›", "tr0ub"+"4dor").Replace
)

func pem(label, body string) string {
	return "-----BEGIN " + label + "-----\n" + body + "\n-----END " + label + "-----\n"
}

func quoted(text string) string {
	encoded, _ := json.Marshal(text)
	return string(encoded)
}

// credentials are withheld even where git knows nothing of them.
//
//nolint:gosec // They are made up.
var credentials = map[string]string{
	".npmrc":                         "//registry.example.invalid/:_authToken=‹v›\n",
	"web/.npmrc":                     "_auth = \"‹v›==\"\n",
	".yarnrc":                        "\"//registry.example.invalid/:_authToken\" \"‹v›\"\n",
	".yarnrc.yml":                    "npmAuthToken: ‹v›\n",
	"pip.conf":                       "[global]\nindex-url = https://me:‹p›@example.invalid/simple\n",
	".pypirc":                        "",
	".config/pypoetry/auth.toml":     "",
	".gem/credentials":               "",
	".bundle/config":                 "BUNDLE_GEMS__EXAMPLE__INVALID: \"me:‹v›\"\n",
	".cargo/credentials.toml":        "",
	".cargo/config.toml":             "[registry]\ntoken = \"‹v›\"\n",
	"auth.json":                      `{"github-oauth": {"example.invalid": "‹v›"}}`,
	"settings.xml":                   "<server>\n<id>a</id><password>‹p›</password>\n</server>\n",
	"gradle.properties":              "mavenPassword=opensesame\n",
	"NuGet.Config":                   `<add key="ClearTextPassword" value="‹v›" />`,
	".docker/config.json":            `{"auths":{"example.invalid":{"auth":"‹v›"}}}`,
	"cluster.yaml":                   "users:\n- user:\n    client-key-data: ‹v›\n",
	"kubeconfig":                     "users:\n- user:\n    token: ‹v›\n",
	".config/helm/repositories.yaml": "- password: ‹p›\n",
	"terraform.tfstate":              "",
	"terraform.tfstate.1700.backup":  "",
	"prod.auto.tfvars":               "db_password = \"‹p›\"\n",
	".terraformrc":                   "credentials \"example.invalid\" {\n  token = \"‹v›\"\n}\n",
	".vault_pass":                    "",
	"ansible/vault-password.txt":     "‹p›\n",
	".aws/credentials":               "",
	"accessKeys.csv":                 "Access key ID,Secret access key\nAK" + "IA" + strings.ToUpper(value[:16]) + ",‹v›\n",
	"project-1a2b.json":              `{"type": "service_account", "private_key": ‹json key›}`,
	"client_secret_1.json":           `{"installed":{"client_secret":"‹v›"}}`,
	".azure/msal_token_cache.json":   "",
	"local.settings.json":            `{"Storage": "AccountName=a;AccountKey=‹v›==;Suffix=b"}`,
	"appsettings.Development.json":   `{"Default": "Server=db;User Id=sa;Password=‹p›;"}`,
	".config/gh/hosts.yml":           "example.invalid:\n  oauth_token: ‹v›\n",
	".pgpass":                        "",
	".my.cnf":                        "[client]\npassword='open sesame'\n",
	".s3cfg":                         "",
	"rclone.conf":                    "",
	".vault-token":                   "",
	"nginx/.htpasswd":                "",
	"config/master.key":              "",
	"config/credentials/live.key":    "",
	"config/database.yml":            "production:\n  password: ‹p› # ours\n",
	".dev.vars":                      "",
	".dev.vars.staging":              "",
	".wrangler/config/default.toml":  "oauth_token = \"‹v›\"\n",
	".streamlit/secrets.toml":        "",
	"prod.env":                       "STRIPE=‹v›\n",
	".env-local":                     "DB_PASS=opensesame\n",
	".envrc":                         "export API_TOKEN=‹v›\n",
	"a.p12":                          "\x30\x82\x00",
	"a.PFX":                          "",
	"android/release.jks":            "",
	"server.ppk":                     "",
	"Passwords.kdbx":                 "",
	"keys.txt":                       "# created today\nAGE-SECRET" + "-KEY-1‹V›\n",
	"wg0.conf":                       "[Interface]\nPrivateKey = ‹v›=\n",
	"office.ovpn":                    "client\n<auth-user-pass>\nme\n‹p›\n</auth-user-pass>\n",
	"home.ovpn":                      "client\n<key>\n‹key›</key>\n",
	".codex/auth.json":               "",
	".claude/.credentials.json":      "",
	".mcp.json":                      `{"mcpServers":{"a":{"headers":{"Authorization":"Bearer ‹v›"}}}}`,
	".cursor/mcp.json":               `{"args": ["--api-key", "‹v›"]}`,
	".bash_history":                  "",
	".psql_history":                  "",
	".msmtprc":                       "account a\npassword ‹p›\n",
	"team.inc":                       "[url \"https://‹v›@example.invalid/\"]\ninsteadOf = team:\n",
	"local_settings.py":              "SECRET_KEY = '‹v›'\n",
	"setenv.sh":                      "export API_TOKEN=‹v›\n",
	"secrets.yml":                    "stripe: ‹v›\n",
	"k8s/db.yaml":                    "apiVersion: v1\nkind: Secret\ndata:\n  url: ‹v›\n",
	"cypress.env.json":               `{"pw": "‹v›"}`,
	"cookies.txt":                    "# Netscape HTTP Cookie File\nexample.invalid\tTRUE\t/\tTRUE\t0\tid\t‹v›\n",
	".pip/pip.conf":                  "index-url = https://‹v›@example.invalid\n",
	"redis.conf":                     "requirepass ‹v›\n",
	"wallet.json":                    `{"mnemonic": "‹v›"}`,
	"deploy_key":                     "‹key›",
	"certs/server.pem":               pem("CERTIFICATE", value) + "‹key›",
	"encrypted.pem":                  pem("RSA PRIVATE KEY", "Proc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n"+value),
	"backup.asc":                     pem("PGP PRIVATE KEY BLOCK", "\n"+value),
	"tls.yaml":                       "tls.key: |\n" + strings.ReplaceAll("\n"+key, "\n", "\n    "),
	"notes.txt":                      "use gh" + "p_‹v› for now\n",
	"bot.py":                         "client = Client('sk-" + "ant-‹v›')\n",
	"urls.txt":                       "postgres://app:‹p›@db.example.invalid/app\n",
	"secrets/db":                     "‹p›\n",
	"token.txt":                      "‹v›\n",
	"try.py":                         "api_key = \"‹v›\"\n",
	"typed.py":                       "API_KEY: str = '‹v›'\n",
	"default.py":                     "k = os.getenv('API_KEY', '‹v›')\n",
	"index.py":                       "os.environ[\"API_KEY\"] = \"‹v›\"\n",
	"dsn.py":                         "connect('postgres://app:‹v›@db.example.invalid/app')\n",
	"try.js":                         "fetch(u, {headers: {Authorization: `Bearer ‹v›`}})\n",
	"try.go":                         "apiKey := \"‹v›\"\n",
	"set.go":                         "os.Setenv(\"X_TOKEN\", \"‹v›\")\n",
	"dsn.go":                         "sql.Open(\"mysql\", \"app:‹v›@tcp(db)/app\")\n",
	"try.rs":                         "const API_KEY: &str = \"‹v›\";\n",
	"try.c":                          "#define API_KEY \"‹v›\"\n",
	"db.php":                         "<?php define('DB_PASSWORD', '‹v›');\n",
	"try.ipynb":                      `{"cells": [{"source": ["api_key = \"‹v›\"\n"]}]}`,
	"call.sh":                        "curl -u admin:‹v› https://example.invalid\n",
	"try.fish":                       "set -x API_TOKEN ‹v›\n",
	"notify.py":                      "post('https://hooks.slack" + ".com/services/T01/B02/‹v›')\n",
	"tls.txt":                        base64.StdEncoding.EncodeToString([]byte(key)),
	"playwright/.auth/user.json":     `{"cookies": [{"name": "id", "value": "1", "httpOnly": true}], "origins": []}`,
	"state.json":                     `{"cookies": [], "origins": [{"localStorage": [{"name": "id", "value": "1"}]}]}`,
	"letters.yaml":                   "password: xbcEuobelDoCTeMU\n",
	"pasted.ini":                     "password\u00a0=\u00a0‹p›\n",
	".master.key.swp":                "",
	".env~":                          "",
	"#.env#":                         "",
	".pgpass.bak":                    "",
	"id_rsa.old":                     "",
	"config/master.key.2024-01-31":   "",
	".npmrc copy":                    "_password=opensesame\n",
}

// ordinaryFiles come even where git ignores them.
//
//nolint:gosec // They only look like credentials.
var ordinaryFiles = map[string]string{
	".npmrc":              "engine-strict=true\n//registry.example.invalid/:_authToken=${NPM_TOKEN}\nalways-auth=true\n",
	".yarnrc.yml":         "nodeLinker: node-modules\nnpmAuthToken: \"${TOKEN-}\"\n",
	"gradle.properties":   "org.gradle.jvmargs=-Xmx2048m\npassword=\n",
	"local.properties":    "sdk.dir=/home/me/Android/Sdk\n",
	".cargo/config.toml":  "[build]\ntarget = \"x86_64-unknown-linux-gnu\"\n",
	".mcp.json":           `{"mcpServers":{"a":{"env":{"API_KEY":"${API_KEY}","TOKEN":"<your token>"}}}}`,
	".env.example":        "SECRET_KEY=‹p›\n",
	"sample.env":          "PASSWORD=‹p›\n",
	"auth.py":             "def check(password, token):\n    secret = \"‹p›\"\n    return password == token\n",
	"settings.py":         "SECRET_KEY = os.environ['SECRET_KEY']\nPASSWORD = password\nTOKEN = read_token()\n",
	"names.go":            "token = x509SigningToken\nsecret := \"AWSSecretAccessKey\"\nkinds := []string{\"token\", \"‹v›\"}\n",
	"flags.js":            "exports.NO_AUTH = exports.SOCKS5_CUSTOM_AUTH_END\n",
	"calls.md":            "update --lock-token ‹v›\narn:aws:secretsmanager:a:1:secret:‹v›\n",
	"names.yaml":          "a: sha256WithRSAEncryption\ntokenizer: ‹v›\n",
	".env.dist":           "PASSWORD=changeme\n",
	".env.schema":         "PASSWORD=\n",
	"src/.env.d.ts":       "interface Env { API_TOKEN: string }\n",
	"secrets.py":          "import os\n",
	"token.go":            "package token\n",
	"pem.go":              "const header = \"-----BEGIN RSA PRIVATE" + " KEY-----\"\nvar aVeryLongIdentifierThatFollowsIt = 1\n",
	"README.md":           pem("PRIVATE KEY", "...") + "export TOKEN=gh" + "p_" + strings.Repeat("x", 36) + "\nAK" + "IAIOSFODNN7EXAMPLE\n",
	"cacert.pem":          pem("CERTIFICATE", value),
	"deploy.pub":          "ssh-ed25519 ‹v› me@host\n",
	"package.json":        `{"dependencies":{"jsonwebtoken":"^9.0.2","next-auth":"5.0.0-beta.25","a-secret":"workspace:*"},"exports":{"./auth":"./dist/auth2.js"}}`,
	"package-lock.json":   `{"token": "‹v›"}`,
	"Cargo.lock":          "secret = \"‹v›\"\n",
	"locales/de.json":     `{"password": "Passwort1"}`,
	"i18n/en/auth.json":   `{"password": "Password1"}`,
	"en.json":             `{"password": "Enter it again", "token": "Token"}`,
	"compose.yaml":        "POSTGRES_PASSWORD: postgres\nDATABASE_URL: postgres://app:app@db/app\nOTHER: redis://:${PASSWORD}@cache\n",
	"ci.yml":              "permissions:\n  id-token: write\nwith:\n  token: ${{ secrets.TOKEN }}\n  password: !vault |\n",
	"values.yaml":         "existingSecret: db-secret1\npassword: \"\"\napiKey: changeme123\ntoken: {{ .Values.token }}\nsecret: /run/secrets/db1\n",
	"app.config":          `<assemblyIdentity publicKeyToken="b77a5c561934e089" />`,
	"tokenizer.json":      `{"bos_token": "<s>", "max_tokens": 4096, "next_page_token": "‹v›"}`,
	"pom.xml":             "<password>${env.PASSWORD}</password>\n<url>https://example.invalid:8443/a@b</url>",
	"dist/app.js":         `fetch(u,{credentials:"include"});e.password="‹p›"`,
	"build/app":           "\x7fELF\x00‹key›",
	"build/token.o":       "\x7fELF\x00",
	"man/man1/token.1":    "password = opensesame\n",
	"team.inc":            "[url \"https://example.invalid/\"]\ninsteadOf = team:\n",
	"_version.py":         "version = '1'\n",
	"libcrypto.so.3":      "\x7fELF\x00",
	"styles.txt":          "sk-fading-circle-with-a-rather-long-class-name npm_config_registry_with_a_long_name\n",
	"Makefile":            "TOKEN := $(shell cat token)\nauth: build\n",
	"messages.properties": "login.password=Mot de passe\n",

	"data/token_counts.csv":               "the,12\n",
	"data/key_frames.npy":                 "\x93NUMPY\x01\x00",
	"logs/first-pass.log":                 "done\n",
	"target/classes/password-policy.xml":  "<policy/>\n",
	".next/server/app/reset-password.rsc": "0:[]\n",
}

// saved returns a text as people's editors save it.
func saved(text string) []string {
	wide, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	big, _ := unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().String(text)
	return []string{text, strings.ReplaceAll(text, "\n", "\r\n"), "\ufeff" + text, wide, big, strings.TrimSuffix(text, "\n"), "\n" + text + " \n"}
}

func TestCommonCredentialFilesAreWithheld(t *testing.T) {
	for path, text := range credentials {
		for _, content := range saved(fill(text)) {
			if evidence := Examine(path, []byte(content)); !evidence.Withholds(gitrepo.Status{}, false) {
				t.Errorf("%s has evidence %d: %.80q", path, evidence, content)
				break
			}
		}
	}
}

func TestOrdinaryFilesCome(t *testing.T) {
	for path, text := range ordinaryFiles {
		for _, content := range saved(fill(text)) {
			if evidence := Examine(path, []byte(content)); evidence != None {
				t.Errorf("%s has evidence %d: %.80q", path, evidence, content)
				break
			}
		}
	}
}

func TestGitSettlesWhatIsInDoubt(t *testing.T) {
	for _, c := range []struct {
		path, text string
		want       Evidence
	}{
		{"local_settings.py", "SECRET_KEY = '‹p›'\n", Weak},
		{"wp-config.php", "<?php define('DB_PASSWORD', '‹p›');\n", Weak},
		{"test.env", "DEBUG=1\n", Weak},
		{"secrets.yaml", "a: b\n", Weak},
		{"secrets-eu.yaml", "a: b\n", Weak},
		{"api_key.prod.json", "{}", Weak},
		{"signing.key", "\x00", Weak},
		{"token_for_ci.txt", "‹v›\n", SecretPath},
		{"app.ini", "password = opensesame\n", Weak},
		{"android/debug.keystore", "\x00", Weak},
		{"tests/client.p12", "\x00", Weak},
		{"tls_test.go", "const key = `‹key›`\n", Fixture},
		{"tls.c", "char *key = \"" + strings.ReplaceAll(key, "\n", "\\n\"\n\t\"") + "\";\n", Fixture},
		{"testdata/server.pem", "‹key›", Fixture},
		{"scan.test.js", "scan('gh" + "p_‹v›')\n", Fixture},
		{"api_test.go", "token := \"‹v›\"\n", Fixture},
		{".env.dist", "API_TOKEN=‹v›\n", Fixture},
		{".npmrc.swp", "b0VIM 9.0\x00\x00a=1\x00_authToken=‹v›\x00", SecretPath},
		{".deploy.swp", "b0VIM 9.0\x00\x00‹v›\x00-----BEGIN EC PRIVATE" + " KEY-----\x00", Strong},
		{"server.pem", "‹key›", Strong},
		{".env.example", "KEY=gh" + "p_‹v›\n", Strong},
		{".npmrc", "_authToken=‹v›\n", SecretPath},
		{"tests/.env", "", SecretPath},
		{"exported", "\x00GITCRYPTKEY\x00", SecretPath},
	} {
		if got := Examine(c.path, []byte(fill(c.text))); got != c.want || ByName(c.path) > got {
			t.Errorf("%s has evidence %d, and %d by its name; want %d", c.path, got, ByName(c.path), c.want)
		}
	}
}

func TestPrivateKeysInDERAreWithheld(t *testing.T) {
	rsaKey, err1 := rsa.GenerateKey(nil, 2048)
	ecKey, err2 := ecdsa.GenerateKey(elliptic.P256(), nil)
	sec1, err3 := x509.MarshalECPrivateKey(ecKey)
	pkcs8, err4 := x509.MarshalPKCS8PrivateKey(rsaKey)
	public, err5 := x509.MarshalPKIXPublicKey(&rsaKey.PublicKey)
	if err := errors.Join(err1, err2, err3, err4, err5); err != nil {
		t.Fatal(err)
	}
	for der, want := range map[string]Evidence{string(x509.MarshalPKCS1PrivateKey(rsaKey)): Strong, string(sec1): Strong, string(pkcs8): Strong, string(public): None} {
		if Examine("a.der", []byte(der)) != want || Examine("a.txt", base64.StdEncoding.AppendEncode(nil, []byte(der))) != want {
			t.Errorf("%.16x lacks the evidence %d", der, want)
		}
	}
}

func TestHardlyAnyRandomPasswordIsMissed(t *testing.T) {
	const alphabet, tries = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789", 2000
	random := rand.New(rand.NewPCG(1, 1))
	for _, c := range []struct {
		path         string
		length, most int
	}{{"a.yaml", 12, 20}, {"a.yaml", 16, 10}, {"a.py", 12, 30}, {"a.py", 16, 10}, {"a.py", 32, 4}} {
		missed := 0
		for range tries {
			password := make([]byte, c.length)
			for i := range password {
				password[i] = alphabet[random.IntN(len(alphabet))]
			}
			if Examine(c.path, fmt.Appendf(nil, "password: %q\n", password)) < Strong {
				missed++
			}
		}
		t.Log(c, missed)
		if missed > c.most {
			t.Errorf("in %s, %d of %d passwords of %d characters are missed", c.path, missed, tries, c.length)
		}
	}
}

func FuzzExamine(f *testing.F) {
	for path, text := range credentials {
		f.Add(path, []byte(fill(text)))
	}
	f.Fuzz(func(t *testing.T, path string, content []byte) {
		if Examine(path, content) < ByName(path) {
			t.Error("the content has lowered the evidence of the name")
		}
	})
}
