package http

import (
	"fmt"
	"maps"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestTheWindowHoldsAtItsEdge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var all windows[string]
		began := time.Now()
		expect := func(at time.Duration, key, want string) {
			t.Helper()
			time.Sleep(time.Until(began.Add(at)))
			s := all.take(key, 3)
			if got := fmt.Sprint(s.refused, s.remaining, s.reset.Sub(began)); got != want {
				t.Errorf("at %v: got %s, want %s", at, got, want)
			}
		}
		expect(0, "a", "false 2 1m0s")
		expect(59*time.Second, "a", "false 1 1m0s")
		expect(59*time.Second, "a", "false 0 1m0s")
		expect(time.Minute-1, "a", "true 0 1m0s")
		expect(time.Minute-1, "b", "false 2 1m59.999999999s")
		expect(time.Minute, "a", "false 0 1m59s") // where a fixed window would give three more
		expect(time.Minute, "a", "true 0 1m59s")
		expect(119*time.Second, "a", "false 1 2m0s") // refusals have not counted

		time.Sleep(time.Hour + time.Second/2)
		h, s := http.Header{}, all.take("a", 1)
		s.announce(h)
		if got, want := fmt.Sprint(map[string][]string(h)["X-RateLimit-Reset"], s.refusal("").Details, len(all.by)), fmt.Sprintf("[%d] map[retry_after_seconds:60] 1", time.Now().Unix()+61); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	})
}

func TestTheManualHasEachRoute(t *testing.T) {
	manual, err := os.ReadFile("../../../../docs/http.md")
	if err != nil {
		t.Fatal(err)
	}
	var documented []string
	for _, row := range regexp.MustCompile("(?m)^\\| `((?:[A-Z]+ )?/.*?)` ").FindAllStringSubmatch(string(manual), -1) {
		documented = append(documented, strings.NewReplacer("jobs/{id}", "jobs/{job}", "{path}", "{path...}").Replace(row[1]))
	}
	served := append(slices.Collect(maps.Keys(routes)), "GET /health")
	slices.Sort(served)
	slices.Sort(documented)
	if !slices.Equal(documented, served) {
		t.Errorf("the manual has\n%q\nand the routes\n%q", documented, served)
	}
}
