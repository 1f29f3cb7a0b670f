package cron

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	robfig "github.com/robfig/cron/v3"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func TestNext(t *testing.T) {
	const newYork, lordHowe = "America/New_York", "Australia/Lord_Howe"
	for _, c := range []struct{ expr, zone, from, want string }{
		{"@Daily", "utc", "2026-12-31T00:00:00Z", "2027-01-01T00:00:00Z 2027-01-02T00:00:00Z"},
		{" 0 9 * *\t7\r\n", "UTC", "2026-01-01T00:00:00Z", "2026-01-04T09:00:00Z 2026-01-11T09:00:00Z"},
		{"0 9 * JAN fri-sun", "UTC", "2026-01-01T00:00:00Z", "2026-01-02T09:00:00Z 2026-01-03T09:00:00Z 2026-01-04T09:00:00Z 2026-01-09T09:00:00Z"},
		{"0 0 13 * friday", "UTC", "2026-01-08T00:00:00Z", "2026-01-09T00:00:00Z 2026-01-13T00:00:00Z"},
		{"0 0 */2 * 5", "UTC", "2026-01-01T00:00:00Z", "2026-01-09T00:00:00Z 2026-01-23T00:00:00Z"},
		{"0 0 29 2 *", newYork, "2096-03-01T00:00:00Z", "2104-02-29T00:00:00-05:00"},
		{"0 12 * * *", newYork, "2040-12-30T00:00:00Z", "2040-12-30T12:00:00-05:00 2040-12-31T12:00:00-05:00 2041-01-01T12:00:00-05:00"},
		{"0 0 1 6 *", newYork, "2040-12-31T12:00:00Z", "2041-06-01T00:00:00-04:00"},

		{"30 2 * * *", newYork, "2026-03-07T12:00:00Z", "2026-03-08T03:00:00-04:00 2026-03-09T02:30:00-04:00"},
		{"0,30 2,3 * * *", newYork, "2026-03-07T12:00:00Z", "2026-03-08T03:00:00-04:00 2026-03-08T03:30:00-04:00"},
		{"30 * * * *", newYork, "2026-03-08T01:00:00-05:00", "2026-03-08T01:30:00-05:00 2026-03-08T03:30:00-04:00"},
		{"30 1 * * *", newYork, "2026-10-31T12:00:00Z", "2026-11-01T01:30:00-04:00 2026-11-02T01:30:00-05:00"},
		{"30 1 * * *", newYork, "2026-11-01T01:10:00-05:00", "2026-11-02T01:30:00-05:00"},
		{"0 2 * * *", newYork, "2026-11-01T01:10:00-04:00", "2026-11-01T02:00:00-05:00"},
		{"@hourly", newYork, "2026-11-01T00:30:00-04:00", "2026-11-01T01:00:00-04:00 2026-11-01T01:00:00-05:00 2026-11-01T02:00:00-05:00"},
		{"15 2 * * *", lordHowe, "2026-10-03T12:00:00+10:30", "2026-10-04T02:30:00+11:00"},
		{"@daily", "America/Santiago", "2026-09-05T12:00:00-04:00", "2026-09-06T01:00:00-03:00 2026-09-07T00:00:00-03:00"},
		{"0 9 * * *", "Pacific/Apia", "2011-12-29T10:00:00-10:00", "2011-12-31T00:00:00+14:00 2011-12-31T09:00:00+14:00"},
	} {
		at := must(time.Parse(time.RFC3339, c.from))
		for want := range strings.FieldsSeq(c.want) {
			if at = must(Parse(c.expr)).Next(at, must(Zone(c.zone))); at.Format(time.RFC3339) != want {
				t.Errorf("%q in %s from %s: got %s, want %s", c.expr, c.zone, c.from, at.Format(time.RFC3339), want)
			}
		}
	}
}

func TestRefusals(t *testing.T) {
	for text, want := range map[string]string{
		"": "has 0", "0 0 0 * * *": "has 6", "@reboot": "shorthands", "60 * * * *": `minute: "60" is not from 0 to 59`, "* 24 * * *": "hour",
		"* * 0 * *": "day of the month", "* * * foo *": "such as feb", "* * * * 8": "day of the week", "*/0 * * * *": "step", "*/90 * * * *": "step",
		"1,,2 * * * *": `"" is not`, "* 22-2 * * *": "backwards", "-1 * * * *": "minute", "* * L * *": `"l" is not`,
		"0 0 30 2 *": "never fires", "0 0 31 apr,jun *": "never fires",
	} {
		if _, err := Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: %v, want %q", text, err, want)
		}
	}
}

// That library has no 7 for Sunday, and other rules for a change of the clock and for */N as a day.
func TestAnotherImplementationAgreesInUTC(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	item := func(least, most int) string {
		from := least + r.IntN(most-least+1)
		to := from + r.IntN(most-from+1)
		return []string{"*", fmt.Sprint(from), fmt.Sprint(from, "-", to), fmt.Sprint(from, "-", to, "/", 1+r.IntN(5)), fmt.Sprint(from, ",", to)}[r.IntN(5)]
	}
	for range 3000 {
		text := strings.Join([]string{item(0, 59), item(0, 23), item(1, 28), item(1, 12), item(0, 6)}, " ")
		from := time.Unix(1_700_000_000+r.Int64N(1e9), r.Int64N(1e9)).UTC()
		if got, want := must(Parse(text)).Next(from, time.UTC), must(robfig.ParseStandard(text)).Next(from); !got.Equal(want) {
			t.Fatalf("%q from %v: got %v, want %v", text, from, got, want)
		}
	}
}

func TestADailyTimeComesOnceOnEveryDayOfAYear(t *testing.T) {
	for _, name := range []string{"Europe/Berlin", "America/Havana", "Australia/Lord_Howe", "Africa/Cairo", "Antarctica/Troll"} {
		zone := must(Zone(name))
		for minute := 0; minute < 4*60; minute += 15 {
			e, at := must(Parse(fmt.Sprint(minute%60, minute/60, " * * *"))), time.Date(2025, 12, 31, 12, 0, 0, 0, zone)
			for day := 1; day <= 365; day++ {
				if at = e.Next(at, zone); at.YearDay() != day {
					t.Fatalf("minute %d in %s: %v is not on day %d", minute, name, at, day)
				}
			}
		}
	}
}
