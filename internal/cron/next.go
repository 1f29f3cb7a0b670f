package cron

import "time"

const (
	everyHour set = 1<<24 - 1
	// horizon is longer than any date waits for a given day of the week, which for February 29 is 40 years.
	horizon = 41 * 366
)

// Next returns the first time after a given one.
//
// A time of day that the clock skips comes once, at the end of the gap. One that
// the clock repeats comes the first time only. An expression for every hour names no
// time of day, and keeps its pace through both.
func (e *Expression) Next(after time.Time, zone *time.Location) time.Time {
	daily := e.hours != everyHour
	// Each round looks at one stretch with the same offset, in which wall times are in order.
	for within, floor := after.In(zone), after; ; {
		offset := offsetAt(within)
		start, end := within.ZoneBounds()
		if !end.IsZero() && !end.After(within) { // as package time has it on the last day of some leap years
			end = within.Add(24 * time.Hour)
		}
		seen := wall(floor, offset)
		if before := wall(start, offsetAt(start.Add(-time.Second))).Add(-time.Second); daily && !start.IsZero() && before.After(seen) {
			seen = before
		}
		next := e.nextOnWall(seen)
		switch at := next.Add(-offset); {
		case end.IsZero() || at.Before(end):
			return at.In(zone)
		case daily && next.Before(wall(end, offsetAt(end))):
			return end
		}
		within, floor = end, end.Add(-time.Second)
	}
}

func offsetAt(t time.Time) time.Duration {
	_, seconds := t.Zone()
	return time.Duration(seconds) * time.Second
}

// wall returns what a clock with that offset shows, as a time in UTC.
func wall(t time.Time, offset time.Duration) time.Time { return t.UTC().Add(offset) }

// nextOnWall is zero if there is none.
func (e *Expression) nextOnWall(after time.Time) time.Time {
	day := after.Truncate(24 * time.Hour)
	first := int(after.Sub(day)/time.Minute) + 1
	for range horizon {
		for minute := first; minute < 24*60 && e.hasDay(day); minute++ {
			if e.hours.has(minute/60) && e.minutes.has(minute%60) {
				return day.Add(time.Duration(minute) * time.Minute)
			}
		}
		day, first = day.Add(24*time.Hour), 0
	}
	return time.Time{}
}

func (e *Expression) hasDay(t time.Time) bool {
	_, month, day := t.Date()
	byDate, byWeek := e.days.has(day), e.weekdays.has(int(t.Weekday()))
	return e.months.has(int(month)) && (byDate && byWeek || e.eitherDay && (byDate || byWeek))
}

// InZone returns when a zone's clock shows what shown has in UTC, by the rule of Next.
func InZone(shown time.Time, zone *time.Location) time.Time {
	const margin = 24 * time.Hour
	before, after := offsetAt(shown.Add(-margin).In(zone)), offsetAt(shown.Add(margin).In(zone))
	for _, offset := range []time.Duration{before, after} {
		if at := shown.Add(-offset).In(zone); offsetAt(at) == offset {
			return at
		}
	}
	gapEnd, _ := shown.Add(-before).In(zone).ZoneBounds()
	return gapEnd
}
