// Package termmodes finds out which modes a program's output has left switched on in a terminal, so that they can be
// switched off if the program cannot do that itself. A blanket reset would not do: leaving an alternate screen that
// was never entered moves the cursor, and a full reset wipes the screen.
package termmodes

import (
	"maps"
	"slices"
	"strings"
)

const (
	bell, shiftOut, shiftIn, cancel, substitute, escape = 0x07, 0x0e, 0x0f, 0x18, 0x1a, 0x1b

	// maxSequence bounds what is kept of a control sequence. No longer one sets a mode.
	maxSequence = 256
	// maxKeyboardDepth bounds the count of keyboard modes that are pushed, as terminals bound their stacks.
	maxKeyboardDepth = 64
)

// privateModes has the DEC private modes that would disturb a shell, and whether each is normally set.
var privateModes = map[string]bool{
	"1": false, "66": false, // application cursor keys and keypad
	"5": false, "6": false, "7": true, "25": true, // reverse video, origin, wrapping and the visible cursor
	"9": false, "1000": false, "1001": false, "1002": false, "1003": false, // mouse reports
	"1005": false, "1006": false, "1015": false, "1016": false, // their encodings
	"1004": false, "2031": false, "2048": false, // reports of the focus, the theme and the size
	"2004": false, "2026": false, // bracketed paste and synchronised output
}

type state int

const (
	inText state = iota
	inEscape
	inControlSequence
	inString // an OSC, DCS, APC, PM or SOS
)

// A Tracker reads a program's output, in pieces of any size. Its zero value has seen none.
type Tracker struct {
	state    state
	sequence []byte
	// changed holds the sequence that undoes each change that is in force.
	changed map[string]bool
	// alternate is the private mode by which the alternate screen was entered, or empty on the main screen.
	alternate string
	// keyboards counts the kitty keyboard modes that are pushed. Each screen has its own stack.
	keyboards struct{ main, alternate int }
}

// Observe takes note of the next piece of output.
func (t *Tracker) Observe(output []byte) {
	for _, b := range output {
		switch {
		case b == escape:
			t.state, t.sequence = inEscape, t.sequence[:0]
		case b == cancel, b == substitute, b == bell && t.state == inString:
			t.state = inText
		case t.state == inString:
		case b == shiftOut, b == shiftIn:
			t.note("\x0f", b == shiftOut)
		case t.state == inText, b < ' ':
		case t.state == inEscape && b >= '0':
			t.endEscape(string(append(t.sequence, b)))
		case t.state == inControlSequence && b >= '@':
			t.state = inText
			t.endControlSequence(string(t.sequence), b)
		case len(t.sequence) < maxSequence:
			t.sequence = append(t.sequence, b)
		}
	}
}

// note records whether the change that undo reverses is in force.
func (t *Tracker) note(undo string, inForce bool) {
	if t.changed == nil {
		t.changed = map[string]bool{}
	}
	if inForce {
		t.changed[undo] = true
	} else {
		delete(t.changed, undo)
	}
}

func (t *Tracker) endEscape(sequence string) {
	t.state = inText
	switch sequence {
	case "[":
		t.state = inControlSequence
	case "]", "P", "_", "^", "X":
		t.state = inString
	case "=", ">":
		t.note("\x1b>", sequence == "=")
	case "(0", "(B":
		t.note("\x1b(B", sequence == "(0")
	case "c":
		*t = Tracker{}
	}
}

func (t *Tracker) endControlSequence(parameters string, final byte) {
	prefix := ""
	if strings.IndexAny(parameters, "<=>?") == 0 {
		prefix, parameters = parameters[:1], parameters[1:]
	}
	switch prefix + string(final) {
	case "?h", "?l":
		for mode := range strings.SplitSeq(parameters, ";") {
			t.setPrivateMode(mode, final == 'h')
		}
	case "h", "l":
		if parameters == "4" { // insertion
			t.note("\x1b[4l", final == 'h')
		}
	case "m": // colours and other attributes
		t.note("\x1b[m", strings.Trim(parameters, "0;") != "")
	case "r": // Resetting the scrolling region moves the cursor, so that is saved around it.
		t.note("\x1b7\x1b[r\x1b8", parameters != "")
	case "q":
		if shape, isShape := strings.CutSuffix(parameters, " "); isShape {
			t.note("\x1b[0 q", shape != "" && shape != "0")
		}
	case ">m": // xterm's modifyOtherKeys
		if resource, level, _ := strings.Cut(parameters, ";"); resource == "4" {
			t.note("\x1b[>4m", level != "" && level != "0")
		}
	case ">u":
		*t.keyboard() = min(*t.keyboard()+1, maxKeyboardDepth)
	case "<u":
		*t.keyboard() = max(*t.keyboard()-1, 0)
	}
}

func (t *Tracker) keyboard() *int {
	if t.alternate != "" {
		return &t.keyboards.alternate
	}
	return &t.keyboards.main
}

func (t *Tracker) setPrivateMode(mode string, set bool) {
	switch normallySet, known := privateModes[mode]; {
	case known && normallySet:
		t.note("\x1b[?"+mode+"h", !set)
	case known:
		t.note("\x1b[?"+mode+"l", set)
	case mode != "47" && mode != "1047" && mode != "1049":
	case set:
		t.alternate = mode
	default:
		t.alternate = ""
	}
}

// Undo returns the output that reverses the changes that are in force. It is empty if the program has tidied up.
func (t *Tracker) Undo() string {
	const popKeyboard = "\x1b[<u"
	var undo strings.Builder
	if t.state != inText { // The terminal would take what follows for the rest of a sequence.
		undo.WriteByte(cancel)
	}
	if t.alternate != "" {
		undo.WriteString(strings.Repeat(popKeyboard, t.keyboards.alternate) + "\x1b[?" + t.alternate + "l")
	}
	undo.WriteString(strings.Repeat(popKeyboard, t.keyboards.main))
	undo.WriteString(strings.Join(slices.Sorted(maps.Keys(t.changed)), ""))
	return undo.String()
}
