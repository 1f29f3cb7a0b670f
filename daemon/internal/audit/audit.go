// Package audit keeps the log of decisions: JSON lines in numbered files.
//
// A file is only ever appended to, and never renamed, so any number of processes
// can share the log. When one is full the next is begun, and the oldest deleted.
package audit

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/daemon/internal/policy/request"
	"github.com/agent-runner/agent-runner/daemon/internal/store"
	"github.com/agent-runner/agent-runner/internal/credential"
	"github.com/agent-runner/agent-runner/internal/escape"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	// maxCommand and maxTrace keep one request from pushing out much of the log.
	maxCommand, maxTrace = 8 << 10, 4 << 10
	// maxMasked is how much of a text is searched for credentials. The rest is not logged.
	maxMasked = 3 * maxCommand
)

// Settings are the operator's choices for the log.
type Settings struct {
	FileBytes int64
	Files     int
	// Sync has each entry wait for the disk.
	Sync bool
}

// A Log is the audit log in Dir. Its first entry makes the directory.
type Log struct {
	Dir      store.AuditDir
	Settings func() Settings

	mu      sync.Mutex
	file    *os.File // The file is nil until it is needed, and after a fault.
	reading sync.Mutex
}

// Append sets the entry's time, and writes it in one piece.
func (l *Log) Append(e rpc.AuditEntry) error {
	bound(&e)
	l.mu.Lock()
	defer l.mu.Unlock()
	e.Time = time.Now().UTC().Truncate(time.Microsecond)
	line, err := codec.Marshal(&e)
	if err == nil {
		err = l.write(append(escape.JSON(line), '\n'), l.Settings())
	}
	if err != nil {
		_ = l.close() // The first error is the one that matters.
		return fmt.Errorf("cannot write the audit log: %w", err)
	}
	return nil
}

// bound masks an entry's credentials, and cuts it to size.
func bound(e *rpc.AuditEntry) {
	e.JobID, e.Workspace = rpc.JobID(fault.Clip(string(e.JobID))), rpc.WorkspaceID(fault.Clip(string(e.Workspace)))
	e.Sandbox = rpc.SandboxID(fault.Clip(string(e.Sandbox)))
	e.Subject, e.Message = fault.Clip(mask(nil, e.Subject)), mask(nil, e.Message)
	if len(e.Trace) > 0 {
		e.Trace = []byte(mask(nil, string(e.Trace)))
		if len(e.Trace) > maxTrace || !json.Valid(e.Trace) || len(escape.JSON(e.Trace)) > maxTrace {
			e.Trace, e.Truncated = nil, true
		}
	}
	whole, room := e.Command, maxCommand
	e.Command = nil
	for _, given := range whole {
		arg := mask(e.Command, given)
		e.Truncated = e.Truncated || len(given) > maxMasked
		for i, r := range arg + " " {
			room -= weight(r)
			if room < 0 {
				e.Command, e.Truncated = append(e.Command, arg[:i]), true
				return
			}
		}
		e.Command, room = append(e.Command, arg), room-len(`""`)
	}
}

// mask hides credentials, in a bounded time. It drops the end of a long text, where the cut may have left half of one.
func mask(earlier []string, text string) string {
	if len(text) <= maxMasked {
		return credential.MaskArgument(earlier, text)
	}
	shown := credential.MaskArgument(earlier, text[:maxMasked])
	return shown[:max(len(shown)-maxCommand, 0)]
}

// weight is the most that a character takes in a line.
func weight(r rune) int {
	if !unicode.IsPrint(r) {
		return len(`\u0000`) * max(utf16.RuneLen(r), 1)
	} else if r == '"' || r == '\\' {
		return 2
	}
	return utf8.RuneLen(r)
}

func (l *Log) write(line []byte, s Settings) error {
	var st unix.Stat_t
	if l.file == nil || sys.Fstat(int(l.file.Fd()), &st) != nil || st.Size >= s.FileBytes || st.Nlink == 0 {
		torn, err := l.open(s)
		if err != nil {
			return err
		}
		if torn { // A crash or a full disk has cut the last line short.
			line = slices.Insert(line, 0, '\n')
		}
	}
	if _, err := l.file.Write(line); err != nil || !s.Sync {
		return err
	}
	return sys.Fdatasync(int(l.file.Fd()))
}

// open opens the newest file, or the next if that is full. It reports whether the file ends within a line.
func (l *Log) open(s Settings) (torn bool, _ error) {
	numbers, err := l.numbers()
	if err = errors.Join(err, l.close(), os.MkdirAll(string(l.Dir), 0o700)); err != nil {
		return false, err
	}
	number := slices.Max(append(numbers, 1))
	if info, err := os.Stat(l.Dir.File(number)); err == nil && info.Size() >= s.FileBytes {
		number++
	}
	if l.file, err = os.OpenFile(l.Dir.File(number), os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o600); err != nil {
		return false, err
	}
	for _, old := range numbers {
		if old <= number-s.Files {
			_ = os.Remove(l.Dir.File(old)) // Another process may have removed it first.
		}
	}
	last := []byte{'\n'}
	if info, err := l.file.Stat(); err == nil && info.Size() > 0 {
		_, _ = l.file.ReadAt(last, info.Size()-1) // If the read fails, so will the write.
	}
	return last[0] != '\n', nil
}

// numbers returns the numbers of the log's files, in order.
func (l *Log) numbers() (all []int, _ error) {
	entries, err := os.ReadDir(string(l.Dir))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, e := range entries {
		if number, err := store.AuditFileNumber(e.Name()); err == nil {
			all = append(all, number)
		}
	}
	return all, err
}

// Close releases the file. A later entry opens it again.
func (l *Log) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.close()
}

func (l *Log) close() (err error) {
	if l.file != nil {
		err, l.file = l.file.Close(), nil
	}
	return err
}

// block is how much is read at once, which is several times the longest line.
const block = 512 << 10

// List returns a page of the entries that match, newest first. A damaged line is passed over.
func (l *Log) List(ctx context.Context, p rpc.AuditParams) (*rpc.AuditList, error) {
	size, err := request.PageSize(p.Limit)
	if err = cmp.Or(err, normalize(&p)); err != nil {
		return nil, err
	}
	first, end := math.MaxInt, int64(math.MaxInt64)
	if _, err := fmt.Sscanf(p.Cursor, "%d:%d", &first, &end); p.Cursor != "" && err != nil {
		return nil, fault.Invalid("cursor", "is not a next_cursor")
	}
	l.reading.Lock() // A search can read all of the log, and searches must not take every CPU.
	defer l.reading.Unlock()
	numbers, err := l.numbers()
	page, done := &rpc.AuditList{}, false
	for _, number := range slices.Backward(numbers) {
		if number > first || done || err != nil {
			continue
		}
		if number < first {
			end = math.MaxInt64
		}
		err = backward(l.Dir.File(number), end, func(line []byte, lineEnd int64) bool {
			switch e, err := codec.Unmarshal[rpc.AuditEntry](line); {
			case err != nil:
			case p.Since != nil && e.Time.Before(*p.Since):
				done = true
			case !matches(e, &p):
			case len(page.Entries) == size:
				page.NextCursor, done = fmt.Sprint(number, ":", lineEnd), true
			default:
				page.Entries = append(page.Entries, *e)
			}
			return !done && ctx.Err() == nil
		})
		err = cmp.Or(err, context.Cause(ctx))
	}
	return page, err
}

func normalize(p *rpc.AuditParams) error {
	var errDoor, errOutcome error
	if p.Door != "" {
		errDoor = request.Enum("door", &p.Door, rpc.DoorSocket, rpc.DoorEmbedded, rpc.DoorMCP, rpc.DoorHTTP, rpc.DoorE2B, rpc.DoorSchedule, rpc.DoorAgent)
	}
	if p.Outcome != "" {
		errOutcome = request.Enum("outcome", &p.Outcome, rpc.OutcomeAllow, rpc.OutcomeDeny, rpc.OutcomeEnded)
	}
	return cmp.Or(errDoor, errOutcome)
}

func matches(e *rpc.AuditEntry, p *rpc.AuditParams) bool {
	return is(e.Caller, p.Caller) && is(e.Door, p.Door) && is(e.Outcome, p.Outcome) && is(e.Code, p.Code) && is(e.JobID, p.JobID) && is(e.Workspace, p.Workspace) &&
		is(e.Sandbox, p.Sandbox) && slices.ContainsFunc([]string{e.Action, strings.Join(e.Command, " "), e.Subject, e.Message, string(e.Trace)}, func(text string) bool { return strings.Contains(text, p.Contains) })
}

func is[T ~string](value, wanted T) bool { return wanted == "" || value == wanted }

// backward passes on the lines of a file that lie before end, until use says no.
func backward(path string, end int64, use func(line []byte, end int64) bool) error {
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) { // The file has just been rotated away.
		return nil
	} else if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	buffer := make([]byte, block)
	for end = min(end, info.Size()); end > 0; {
		start := max(end-block, 0)
		text := buffer[:end-start]
		if _, err := f.ReadAt(text, start); err != nil {
			return err
		}
		for len(text) > 0 {
			from := bytes.LastIndexByte(text[:len(text)-1], '\n') + 1
			if from == 0 && start > 0 && len(text) < block { // The line begins in the block before.
				break
			}
			if !use(text[from:], end) {
				return nil
			}
			text, end = text[:from], start+int64(from)
		}
	}
	return nil
}
