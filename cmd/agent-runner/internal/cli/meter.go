package cli

import (
	"fmt"
	"os"
	"time"

	"github.com/agent-runner/agent-runner/internal/escape"
	"github.com/agent-runner/agent-runner/rpc"
)

// A meter shows the progress of a pull or an import on stderr. On a terminal it redraws one line. Elsewhere it prints a line for
// each step, and another every few seconds.
type meter struct {
	terminal bool
	step     string
	shown    time.Time
}

func newMeter() *meter { return &meter{terminal: stderrIsTerminal()} }

// clearLine returns to the start of a terminal's line, and empties it.
const clearLine = "\r\x1b[K"

func (m *meter) show(p rpc.Progress) {
	pace, before, after := 5*time.Second, "", "\n"
	if m.terminal {
		pace, before, after = 100*time.Millisecond, clearLine, ""
	}
	if p.Step == m.step && time.Since(m.shown) < pace {
		return
	}
	m.step, m.shown = p.Step, time.Now()
	line := escape.Text(p.Step)
	switch {
	case p.Total > 0 && p.Done == 0:
		line += ": " + mebibytes(p.Total)
	case p.Total > 0:
		line += fmt.Sprintf(": %s of %s", mebibytes(p.Done), mebibytes(p.Total))
	case p.Done > 0:
		line += ": " + mebibytes(p.Done)
	}
	fmt.Fprint(os.Stderr, before, line, after)
}

// finish clears the line that is being redrawn, if there is one.
func (m *meter) finish() {
	if m.terminal && m.step != "" {
		fmt.Fprint(os.Stderr, clearLine)
	}
	m.step = ""
}
