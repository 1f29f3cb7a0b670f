package helper

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestAnIDRestsUnlessNoOtherIsLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p idPool
		once := func(r IDRange) int {
			id, err := p.take(r)
			check(t, err)
			p.release(id)
			return id
		}
		wide, narrow := IDRange{1000, 100}, IDRange{2000, 1}
		first, second := once(wide), once(wide)
		time.Sleep(quarantine)
		if third := once(wide); first == second || third != first {
			t.Errorf("got %d, at once %d, and after a rest %d", first, second, third)
		}
		once(narrow)
		if id, err := p.take(narrow); id != 2000 || err != nil {
			t.Errorf("the only id: %d, %v", id, err)
		}
		if _, err := p.take(narrow); err == nil {
			t.Error("it was given twice")
		}
	})
}
