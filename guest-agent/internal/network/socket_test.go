package network

import (
	"os"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
)

func TestALoopOutlastsTheKernelsErrorsWithoutSpinning(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		outcomes := append(slices.Repeat([]error{unix.EMFILE, unix.ENOBUFS, unix.ECONNABORTED}, 4), nil, unix.ENOMEM, os.ErrDeadlineExceeded)
		var pauses []time.Duration
		last := time.Now()
		persist(func() error {
			pauses, last = append(pauses, time.Since(last)/time.Millisecond), time.Now()
			return outcomes[len(pauses)-1]
		})
		if want := []time.Duration{0, 1, 2, 4, 8, 16, 32, 64, 128, 250, 250, 250, 250, 0, 1}; !slices.Equal(pauses, want) {
			t.Errorf("it paused for %d ms, want %d", pauses, want)
		}
	})
}
