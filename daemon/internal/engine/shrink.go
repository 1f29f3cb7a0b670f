package engine

import (
	"runtime/debug"
	"time"
)

// shrinkDelay is how long a daemon must have been idle to give its memory back.
const shrinkDelay = 2 * time.Second

// shrinkSoon sees to it that a large job's listings and texts do not stay
// resident. An idle process allocates nothing, so Go would take minutes.
func (e *Engine) shrinkSoon() {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case !e.daemon:
	case e.shrink != nil:
		e.shrink.Reset(shrinkDelay)
	default:
		e.shrink = time.AfterFunc(shrinkDelay, func() {
			if _, running := e.queue.Load(); running == 0 {
				debug.FreeOSMemory()
			}
		})
	}
}
