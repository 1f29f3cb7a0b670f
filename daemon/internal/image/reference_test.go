package image

import (
	"slices"
	"strings"
	"testing"
)

var someDigest = "sha256:" + strings.Repeat("ab", 32)

func TestParseReference(t *testing.T) {
	const none = ""
	for text, want := range map[string]string{
		"python":                          "docker.io/library/python:latest",
		"python:3.13":                     "docker.io/library/python:3.13",
		"team/app":                        "docker.io/team/app:latest",
		"docker.io/python":                "docker.io/library/python:latest",
		"index.docker.io/library/python":  "docker.io/library/python:latest",
		"GHCR.io/team/app:V1":             "ghcr.io/team/app:V1",
		"localhost/app":                   "localhost/app:latest",
		"localhost:5000/app":              "localhost:5000/app:latest",
		"[::1]:5000/app:1":                "[::1]:5000/app:1",
		"python@" + someDigest:            "docker.io/library/python@" + someDigest,
		"python:3.13@" + someDigest:       "docker.io/library/python@" + someDigest,
		"":                                none,
		"Python":                          none,
		"no such":                         none,
		"python@sha256:ab":                none,
		someDigest:                        none,
		"abababababab":                    none,
		"https://ghcr.io/team/app":        none,
		"user@ghcr.io/team/app":           none,
		"other.example#.ghcr.io/team/app": none,
		"ghcr.io/team/../other/app":       none,
		"ghcr.io/team/%2e%2e/other":       none,
		"ghcr.io/team/./app":              none,
		"ghcr.io/team//app":               none,
		"ghcr.io/team/app/":               none,
	} {
		if r, ok := parseReference(text); ok != (want != none) || ok && r.String() != want {
			t.Errorf("%q gives %q and %t, want %q", text, r, ok, want)
		}
	}
}

func TestSpellings(t *testing.T) {
	// The names in a row mean the same, and no name in another row does.
	rows := [][]string{
		{"python", "python:latest", "library/python", "docker.io/python", "docker.io/library/python:latest", "index.docker.io/library/python"},
		{"python:3", "library/python:3", "docker.io/python:3", "docker.io/library/python:3"},
		{"team/app", "team/app:latest", "docker.io/team/app"},
		{"ghcr.io/team/app", "ghcr.io/team/app:latest"},
		{"ghcr.io/library/python"},
		{"ghcr.io/python"},
		{"docker.io/ghcr.io/team/app"},
		{"library/team/app"},
		{"No Reference"},
	}
	for _, same := range rows {
		for _, text := range same {
			got := spellings(text)
			if got[0] != text {
				t.Errorf("the spellings of %q begin with %q", text, got[0])
			}
			for _, other := range slices.Concat(rows...) {
				if want := slices.Contains(same, other); slices.Contains(got, other) != want {
					t.Errorf("%q is a spelling of %q: %t", other, text, !want)
				}
			}
		}
	}
	if got := spellings("python:3@" + someDigest); !slices.Contains(got, someDigest) || slices.Contains(got, "python:3") || slices.Contains(got, "python") {
		t.Errorf("a pinned reference has the spellings %q", got)
	}
}

func TestPatterns(t *testing.T) {
	for pattern, test := range map[string]struct{ covered, others string }{
		"*":                      {"python ghcr.io/team/app:1 localhost:5000/app", ""},
		"python":                 {"python python:3 docker.io/library/python python@" + someDigest, "python3 team/python library/python/x ghcr.io/python ghcr.io/library/python"},
		"python:3.*":             {"python:3.13 python:3.13-slim", "python python:313 python:2.7 pypy:3.10 python:3.13@" + someDigest},
		"python@" + someDigest:   {"python:3@" + someDigest, "python pypy@" + someDigest},
		"python:3@" + someDigest: {"python:3@" + someDigest, "python:3"},
		"py*":                    {"python pypy:3", "pyteam/app python.example/app"},
		"team/*":                 {"team/app team/app/sub:1 docker.io/team/app", "team teams/app ghcr.io/team/app"},
		"docker.io/*":            {"python team/app index.docker.io/team/app", "docker.io.example/app ghcr.io/docker.io/app"},
		"index.docker.io/node":   {"node:22", "team/node"},
		"GHCR.io/team/*": {
			"ghcr.io/team/app:1 Ghcr.IO/team/app",
			"ghcr.io/teams/app ghcr.io/other/team/app ghcr.io:444/team/app ghcr-io/team/app ghcrxio:1/team/app docker.io/ghcr.io/team/app other.example/ghcr.io/team/app",
		},
		"ghcr.io/team/app":      {"ghcr.io/team/app:1", "ghcr.io/team/app2 ghcr.io/team/app/sub"},
		"ghcr.io/team/*:stable": {"ghcr.io/team/app:stable", "ghcr.io/team/app ghcr.io/team/app:unstable"},
		"ghcr.io/team/*-public": {"ghcr.io/team/a-public:1", "ghcr.io/team/secret:x-public"},
		"*.corp.example/*":      {"a.corp.example/app a.b.corp.example/team/app", "corp.example/app xcorp.example/app a.corp.example.other/app other.example/a.corp.example/app"},
		"*/team/app":            {"team/app ghcr.io/team/app", "ghcr.io/other/team/app"},
		"localhost/*":           {"localhost/app", "localhost:5000/app docker.io/localhost/app"},
		"localhost:5000/*":      {"localhost:5000/app", "localhost/app localhost:50000/app"},
	} {
		for want, texts := range map[bool]string{true: test.covered, false: test.others} {
			for text := range strings.FieldsSeq(texts) {
				if r, ok := parseReference(text); !ok || r.matches(pattern) != want {
					t.Errorf("%q is a reference: %t, and %q covers it: %t", text, ok, pattern, r.matches(pattern))
				}
			}
		}
	}
}
