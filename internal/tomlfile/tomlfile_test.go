package tomlfile

import (
	"strings"
	"testing"
)

type settings struct {
	Name  string `toml:"name"`
	Queue struct {
		Size int `toml:"size"`
	} `toml:"queue"`
}

func TestAnErrorIsOneLineThatGivesThePlace(t *testing.T) {
	for text, want := range map[string]string{
		"\nnam = 'x'":                        "f:2: unknown key nam; the nearest is name",
		"# size\n[queue]\n\nsise = 1":        "f:4: unknown key queue.sise; the nearest is queue.size",
		"\uFEFF[queue]\r\n\r\nsise = 1\r\n":  "f:3: unknown key queue.sise",
		"\n\n[queu]\nsize = 1":               "f:3: unknown key queu; the nearest is queue",
		"\n\nqueu.size = 1":                  "f:3: unknown key queu.size; the nearest is queue",
		"\nqueue = { sise = 1 }":             "f:2: unknown key queue.sise",
		"\n[[queues]]\nsize = 1":             "f:2: unknown key queues",
		"name = 'a'\nname = 'b'":             "f:2: ",
		"\nname = bare":                      "f:2: name: ",
		"[queue]\nsize = 'big'":              "f:2: queue.size: ",
		"\nqueue = 1":                        "f:2: queue: ",
		"queue.size = 999999999999999999999": "f:1: queue.size: ",
	} {
		err := Decode("f", []byte(text), &settings{})
		if err == nil || !strings.HasPrefix(err.Error(), want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}

func TestAFileFromWindowsKeepsWhatItDoesNotSet(t *testing.T) {
	s := settings{Name: "default"}
	if err := Decode("f", []byte("\uFEFF[queue]\r\nsize = 3\r\n"), &s); err != nil || s.Name != "default" || s.Queue.Size != 3 {
		t.Errorf("got %+v, %v", s, err)
	}
}
