package secret

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"pgregory.net/rapid"
)

func TestStoredPrintsFindAValueHoweverItIsCut(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		value := rapid.StringMatching(`[ab]{6,12}`).Draw(t, "value")
		text := rapid.StringMatching(`[ab]{0,30}`).Draw(t, "before") + rapid.SampledFrom([]string{"", value}).Draw(t, "middle") + "ab"
		var made, loaded Prints
		made.Add(Set{{Value: value + "\n"}})
		stored, _ := json.Marshal(made)
		if err := json.Unmarshal(stored, &loaded); err != nil || loaded.Add(Set{{Value: value}}) {
			t.Fatalf("the prints have not survived: %v", err)
		}
		finder, rest := loaded.Finder(), strings.NewReader(text)
		passed, err := io.ReadAll(finder.Guard(iotest.OneByteReader(rest)))
		holds := strings.Contains(text, value)
		if errors.Is(err, ErrFound) != holds || finder.InName(text) != holds || !holds && string(passed) != text || rest.Len() > 0 {
			t.Fatalf("%q passed, then %v", passed, err)
		}
		if strings.Contains(string(passed)+" "+finder.Mask(text), value) {
			t.Fatalf("the value is in %q or %q", passed, finder.Mask(text))
		}
	})
}

func TestPrintsFindBase64AndPassOverCommonWords(t *testing.T) {
	value := strings.Repeat("q7Zr", 4)
	finder := Set{{Value: value}, {Value: "postgres"}, {Value: "1"}}.Finder()
	if !finder.InName(base64.StdEncoding.EncodeToString([]byte("me:"+value))) || finder.InName("image: postgres:16") {
		t.Error("the wrong texts were found")
	}
}
