package usersetup

import (
	"cmp"
	"encoding/xml"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/BurntSushi/toml"
)

// downloads are the caches in which package managers keep what they have fetched. Go's and Maven's are found by their settings.
var downloads = []companion{
	{variable: "CARGO_HOME", usual: "~/.cargo", parts: []string{"registry", "git"}},
	{variable: "npm_config_cache", usual: "~/.npm", parts: []string{"_cacache", "_npx"}},
	{variable: "UV_CACHE_DIR", usual: "$XDG_CACHE_HOME/uv"},
	{variable: "GRADLE_USER_HOME", usual: "~/.gradle", parts: []string{"caches/modules-2", "wrapper/dists", "jdks"}},
	{variable: "COREPACK_HOME", usual: "$XDG_CACHE_HOME/node/corepack"},
	{variable: "PLAYWRIGHT_BROWSERS_PATH", usual: "$XDG_CACHE_HOME/ms-playwright"},
	{usual: "$XDG_DATA_HOME/pnpm/store"},
	{usual: "$XDG_CACHE_HOME/yarn"},
	{usual: "~/.yarn/berry/cache"},
}

// findDownloads asks for the caches, and for the settings without which their entries would not be found: the names of mirrors.
func (f *finder) findDownloads() {
	for _, c := range downloads {
		f.addParts(c, true)
	}
	f.findGo()
	f.findMaven()
	f.copySettings("npm_config_userconfig", "~/.npmrc", npmRegistries)
	cargo := f.place("CARGO_HOME", "~/.cargo")
	f.copySettings("", cargo+"/config.toml", tomlTables("source", "registries", "build", "target", "profile", "alias", "patch", "unstable"))
	if f.files[f.resolve(cargo)+"/config.toml"] != "" {
		f.set("CARGO_HOME", cargo)
	}
	if f.variables["UV_CACHE_DIR"] != "" { // It would try hard links into the project, and warn.
		f.variables["UV_LINK_MODE"] = "copy"
	}
	for cache, offline := range map[string]string{"CARGO_HOME": "CARGO_NET_OFFLINE", "npm_config_cache": "npm_config_offline", "UV_CACHE_DIR": "UV_OFFLINE"} {
		if f.Offline && f.variables[cache] != "" {
			f.variables[offline] = "true"
		}
	}
}

var goVariables = strings.Fields(`GOFLAGS GOPROXY GOPRIVATE GONOPROXY GONOSUMDB GOSUMDB GOTOOLCHAIN GOEXPERIMENT CGO_ENABLED`)

func (f *finder) findGo() {
	written := map[string]string{} // by `go env -w`
	for line := range strings.Lines(string(readStart(f.place("GOENV", "$XDG_CONFIG_HOME/go/env"), maxSettings))) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		written[key] = value
	}
	setting := func(key string) string { return cmp.Or(os.Getenv(key), written[key]) }
	for _, key := range goVariables {
		f.set(key, setting(key))
	}
	first, _, _ := strings.Cut(cmp.Or(setting("GOPATH"), "~/go"), ":")
	f.addParts(companion{variable: "GOMODCACHE", usual: cmp.Or(setting("GOMODCACHE"), first+"/pkg/mod")}, true)
}

// npmRegistries keeps the lines of an .npmrc that name a registry.
func npmRegistries(text string) string {
	var kept strings.Builder
	for line := range strings.Lines(text) {
		key, value, _ := strings.Cut(line, "=")
		if key = strings.TrimSpace(key); key == "registry" || strings.HasPrefix(key, "@") && strings.HasSuffix(key, ":registry") {
			kept.WriteString(key + "=" + withoutUser(strings.TrimSpace(value)) + "\n")
		}
	}
	return kept.String()
}

func withoutUser(address string) string {
	parsed, err := url.Parse(address)
	if err != nil || parsed.User == nil {
		return address
	}
	parsed.User = nil
	return parsed.String()
}

// tomlTables returns a function that keeps those tables of a TOML text, without the tokens in them.
func tomlTables(names ...string) func(string) string {
	return func(text string) string {
		var tables map[string]any
		if _, err := toml.Decode(text, &tables); err != nil { // The tool refuses it on the host too.
			return ""
		}
		maps.DeleteFunc(tables, func(name string, _ any) bool { return !slices.Contains(names, name) })
		dropTokens(tables)
		kept, _ := toml.Marshal(tables) // It has just been decoded.
		return string(kept)
	}
}

func dropTokens(table map[string]any) {
	for key, value := range table {
		switch value := value.(type) {
		case map[string]any:
			dropTokens(value)
		case string:
			table[key] = withoutUser(value)
		}
		if strings.Contains(key, "token") || strings.Contains(key, "secret") || strings.Contains(key, "credential") {
			delete(table, key)
		}
	}
}

// mavenSettings are the parts of settings.xml that say where artifacts come from. Maven refuses a cached one from a repository that it does not know.
type mavenSettings struct {
	XMLName         xml.Name          `xml:"settings"`
	LocalRepository string            `xml:"localRepository,omitempty"`
	Offline         bool              `xml:"offline,omitempty"`
	Mirrors         []mavenRepository `xml:"mirrors>mirror"`
	Profiles        []struct {
		ID                 string            `xml:"id,omitempty"`
		ActiveByDefault    bool              `xml:"activation>activeByDefault"`
		Repositories       []mavenRepository `xml:"repositories>repository"`
		PluginRepositories []mavenRepository `xml:"pluginRepositories>pluginRepository"`
	} `xml:"profiles>profile"`
	ActiveProfiles []string `xml:"activeProfiles>activeProfile"`
}

type mavenRepository struct {
	ID       string   `xml:"id"`
	URL      mavenURL `xml:"url"`
	MirrorOf string   `xml:"mirrorOf,omitempty"`
}

type mavenURL string

// MarshalText implements encoding.TextMarshaler.
func (u mavenURL) MarshalText() ([]byte, error) {
	return []byte(withoutUser(strings.TrimSpace(string(u)))), nil
}

func (f *finder) findMaven() {
	if f.home == "" || !isDir(f.home+"/.m2") {
		return
	}
	var settings mavenSettings
	f.copySettings("", "~/.m2/settings.xml", func(text string) string {
		_ = xml.Unmarshal([]byte(text), &settings) // What was read before an error is of use.
		settings.LocalRepository = f.expandHome(cmp.Or(strings.TrimSpace(settings.LocalRepository), "~/.m2/repository"))
		settings.Offline = settings.Offline || f.Offline
		kept, _ := xml.MarshalIndent(&settings, "", "  ") // Plain data always encodes.
		return string(kept) + "\n"
	})
	f.want(f.resolve(settings.LocalRepository), true)
	f.want(f.resolve(filepath.Join(f.home, ".m2/wrapper")), true)
	if !strings.ContainsAny(f.home, " \t") { // Maven splits this variable into words.
		f.variables["MAVEN_OPTS"] = strings.TrimSpace("-Duser.home=" + f.home + " " + f.variables["MAVEN_OPTS"])
	}
}
