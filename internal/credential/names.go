package credential

import (
	"path"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/fstree"
)

// A class is what a file's name says about it.
type class uint8

const (
	ordinary class = iota
	// A lockFile is generated, full of digests, and needed for a build.
	lockFile
	// A suggestive name has a word such as "secrets" or "token" in it.
	suggestive
	// A wellKnown file is a tool's configuration, which may or may not hold a token.
	wellKnown
	// A variables file sets environment variables, whose names need not say that they are secret.
	variables
	// A file of the class always has no other purpose than to hold credentials.
	always
)

// classes maps patterns, in lower case, to classes. A pattern is a base name, a base name with its directory, or "*"
// and an extension.
var classes = table(map[class]string{
	always: `
		id_dsa id_ecdsa id_ecdsa_sk id_ed25519_sk _netrc netrc .authinfo .gitcookies git/credentials .cvspass .erlang.cookie
		.pgpass pgpass.conf .mylogin.cnf .htpasswd htpasswd .htdigest .smbcredentials .passwd-s3fs .davfs2/secrets
		.vault-token .vault_pass .vault_pass.txt .vault-pass .vault_password .vault-password .vault_password.txt vault_pass.txt
		master.key .dev.vars .streamlit/secrets.toml .kamal/secrets .secrets .env.keys
		gem/credentials .gem/credentials .cargo/credentials .cargo/credentials.toml pypoetry/auth.toml
		credentials.tfrc.json *.tfstate rclone.conf .rclone.conf .s3cfg .boto kaggle.json
		application_default_credentials.json gcloud/credentials.db gcloud/access_tokens.db
		.azure/accesstokens.json .azure/msal_token_cache.json .azure/msal_token_cache.bin *.publishsettings
		.claude/.credentials.json .codex/auth.json .gemini/oauth_creds.json huggingface/token .huggingface/token token.pickle
		*.p8 *.pk8 *.p12 *.pfx *.jks *.keystore *.ppk *.kdbx *.kdb *.keytab *.keychain *.keychain-db *.agekey secring.gpg logins.json key4.db
		.bash_history .zsh_history .sh_history .history .histfile fish_history .python_history .node_repl_history .irb_history
		.psql_history .mysql_history .sqlite_history .rediscli_history .dbshell consolehost_history.txt`,
	variables: `*.env .envrc .flaskenv .renviron .secret auth.json env.yaml env.yml env.json local.settings.json`,
	wellKnown: `
		.npmrc .yarnrc .yarnrc.yml bunfig.toml .bunfig.toml pip.conf pip.ini uv.toml .condarc auth.toml .bundle/config
		.cargo/config .cargo/config.toml .m2/settings.xml settings-security.xml gradle.properties local.properties
		key.properties keystore.properties nuget.config .credentials .dockercfg .docker/config.json
		kubeconfig *.kubeconfig helm/repositories.yaml registry/config.json .terraformrc terraform.rc
		gh/hosts.yml glab-cli/config.yml .config/hub .databrickscfg .dbt/profiles.yml .oci/config doctl/config.yaml clouds.yaml
		.my.cnf my.cnf .pg_service.conf .sentryclirc sentry.properties .wakatime.cfg .curlrc .wgetrc .msmtprc .fetchmailrc hgrc .hgrc
		.mcp.json mcp.json claude_desktop_config.json .claude.json .claude/settings.local.json .aider.conf.yml
		redis.conf .htaccess sftp.json sftp-config.json .ftpconfig *.ovpn credentials credentials.json token.json`,
	lockFile: `*.lock *.lockb *.sum package-lock.json npm-shrinkwrap.json pnpm-lock.yaml packages.lock.json .terraform.lock.hcl`,
})

func table[V comparable](patterns map[V]string) map[string]V {
	byPattern := map[string]V{}
	for value, list := range patterns {
		for pattern := range strings.FieldsSeq(list) {
			byPattern[pattern] = value
		}
	}
	return byPattern
}

func set(words string) map[string]bool { return table(map[bool]string{true: words}) }

var (
	sourceExtensions = set(`.go .rs .c .h .cc .cpp .hpp .m .mm .s .java .kt .kts .scala .groovy .gradle .clj .cs .fs .vb .swift .dart .zig
		.py .pyi .rb .php .pl .pm .lua .r .jl .ex .exs .erl .hs .ml .js .mjs .cjs .jsx .ts .mts .tsx .vue .svelte .map
		.sh .bash .zsh .fish .ps1 .bat .cmd .mk .cmake .sql .tf .proto .html .css .md .rst .adoc .ipynb .patch .diff .snap`)
	buildFiles       = set(`makefile gnumakefile justfile rakefile dockerfile containerfile jenkinsfile configure build cmakelists.txt`)
	configExtensions = set(`.json .jsonc .json5 .yaml .yml .toml .ini .cfg .conf .config .cnf .properties .xml .plist .hcl .xcconfig .local .vars .http`)
	// productExtensions mark what a build makes from a source such as token.c, and also logs, media and fonts.
	productExtensions = set(`.o .obj .a .so .lo .la .d .gcno .gcda .dll .exe .pdb .class .jar .pyc .pyo .rlib .rmeta .beam .hi .cmi .cmo .cmx .wasm .node
		.svg .png .gif .jpg .jpeg .webp .ico .woff .woff2 .ttf .otf .avif .mp3 .mp4 .wav .ogg .mo .scss .less .rsc .meta .log`)
	templateWords = set(`example examples sample template tmpl tpl dist schema`)
	// settingsWords name source files that people keep their own settings in.
	settingsWords   = set(`config configuration settings local env environment secret secrets credentials creds keys setenv activate postactivate`)
	suggestiveWords = set(`secret secrets credential credentials creds password passwords passwd pass passphrase token apikey key privatekey privkey tfvars`)
	// stageWords tell apart several files of the same purpose, such as secrets.prod and secrets.dev.
	stageWords = set(`prod production live staging stage dev development test local auto private old new`)
	// storeWords name files in which every value may be a credential, whatever its key.
	storeWords      = set(`secret secrets credentials creds`)
	shellExtensions = set(`.sh .bash .zsh .fish .bat .cmd`)
	testDirs        = set(`test tests testdata test-data test_data testing fixture fixtures __tests__ __fixtures__ spec`)
	translationDirs = set(`locale locales lang langs languages i18n l10n translations messages _locales`)

	manSection = compileLater(`^man\d$`)
	// backupSuffix is what editors, tools and people add to the name of a copy.
	backupSuffix = compileLater(`(~|#|[._-](bak|bkp|backup|old|orig|save|copy|tmp|sw[m-p]|kate-swp|\d[\d_-]*)| copy( \d+)?| ?\(\d+\))$`)
)

// A name is what a path tells about a file.
type name struct {
	class class
	// source marks code and prose, and test a file among a project's tests.
	source, test bool
	// incidental marks a suggestive name whose word only qualifies another, as in token_counts.csv. Only the content of
	// such a file counts.
	incidental bool
	// template marks a file that shows how to write the real one.
	template bool
	// settings says that the file's lines of the form KEY=VALUE configure something.
	settings bool
	// store says that a long, random value counts under any key.
	store bool
	// shell marks source code in which a value needs no quotes.
	shell bool
}

func (n *name) evidence() Evidence {
	switch {
	case n.class == always:
		return SecretPath
	case n.class == variables, n.class == suggestive && !n.source && !n.incidental:
		return Weak
	}
	return None
}

// swapFile matches the name of an editor's swap file. Vim adds a dot in front, unless the name has one.
var swapFile = compileLater(`^\.(.+)\.(?:sw[m-p]|kate-swp)$`)

func nameOf(file string) name {
	n := ownName(file)
	if dir, base := fstree.Split(file); strings.HasPrefix(base, ".") {
		if match := swapFile().FindStringSubmatch(base); match != nil {
			if original := ownName(fstree.Join(dir, match[1])); original.class > n.class {
				return original
			}
		}
	}
	return n
}

func ownName(file string) name {
	dir, base := fstree.Split(strings.ToLower(file))
	_, parent := fstree.Split(dir)
	if !sourceExtensions[path.Ext(base)] {
		base = withoutBackupSuffix(base)
	}
	extension := path.Ext(base)
	words := strings.FieldsFunc(base, func(r rune) bool { return strings.ContainsRune("._- ", r) })
	dirs := strings.Split(dir, "/")
	translation := hasAny(dirs, translationDirs)
	n := name{
		class: max(classes[base], classes["*"+extension], classes[parent+"/"+base]), source: sourceExtensions[extension] || buildFiles[base] || manSection().MatchString(parent),
		test: hasAny(dirs, testDirs), template: hasAny(words, templateWords),
	}
	n.test = n.test || (n.source || n.template) && (slices.Contains(words, "test") || slices.Contains(words, "spec"))
	switch {
	case fstree.IsSecret(file), fstree.IsSecret(base), strings.Contains(dir, "git-crypt/keys") && extension != ".gpg":
		n.class = always
	case n.template, translation && n.class != always:
		n.class = ordinary
	case n.class == always && (n.test || base == "debug.keystore" || strings.Contains(base, "truststore")):
		n.class = suggestive
	case parent == "credentials" && extension == ".key", strings.HasPrefix(base, ".dev.vars."):
		n.class = always
	case strings.HasPrefix(base, ".env") && !n.source, slices.Contains(words, "env") && configExtensions[extension]:
		n.class = variables
	case n.class != ordinary, productExtensions[extension]:
	case parent == "secrets", parent == ".secrets", parent == ".auth":
		n.class = suggestive
	case hasAny(words, suggestiveWords):
		n.class, n.incidental = suggestive, !hasAny(words, storeWords) && !endsSuggestively(words, extension)
	}
	n.store = n.class == variables || n.class >= suggestive && !n.source && !n.test && hasAny(words, storeWords)
	n.shell = shellExtensions[extension]
	if n.source {
		n.settings = hasAny(words, settingsWords)
	} else {
		n.settings = n.class >= wellKnown || !translation &&
			(n.class == suggestive || configExtensions[extension] || extension == "" || extension == base || hasAny(words, settingsWords))
	}
	return n
}

// endsSuggestively reports whether a name ends in a suggestive word, apart from stageWords and the extension.
func endsSuggestively(words []string, extension string) bool {
	for _, word := range slices.Backward(words) {
		if suggestiveWords[word] {
			return true
		}
		if !stageWords[word] && "."+word != extension {
			break
		}
	}
	return false
}

func hasAny(words []string, among map[string]bool) bool {
	return slices.ContainsFunc(words, func(word string) bool { return among[word] })
}

// withoutBackupSuffix returns the name of the file that base may be a copy of.
func withoutBackupSuffix(base string) string {
	base = strings.TrimPrefix(base, "#")
	for {
		shorter := backupSuffix().ReplaceAllString(base, "")
		if shorter == base || shorter == "" {
			return base
		}
		base = shorter
	}
}
