package budget

import (
	"database/sql"
	"errors"
	"net/url"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
	_ "modernc.org/sqlite" // the driver

	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

const schema = `
CREATE TABLE IF NOT EXISTS actions (
	caller TEXT    NOT NULL,
	at     INTEGER NOT NULL, -- microseconds since 1970
	name   TEXT    NOT NULL
);
CREATE INDEX IF NOT EXISTS by_caller ON actions (caller, at);
CREATE INDEX IF NOT EXISTS by_age ON actions (at);
`

// transact runs do while no other goroutine or process writes. A damaged file is
// not replaced, as that would hand out a new budget.
func (l *Ledger) transact(do func(*sql.Tx) error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.tryTransact(do); err != nil {
		return fault.New(rpc.CodeInternal, "the operator can check the store's disk, or stop the runner and delete that file, which resets every budget",
			"cannot keep the hourly budget in %s: %v", l.path, err)
	}
	return nil
}

func (l *Ledger) tryTransact(do func(*sql.Tx) error) (err error) {
	if l.db == nil {
		if l.db, err = open(l.path); err != nil {
			return err
		}
	}
	tx, err := l.db.Begin()
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }() // which does nothing after the commit
	if err := do(tx); err != nil {
		return err
	}
	return tx.Commit()
}

func open(path string) (*sql.DB, error) {
	// Processes take turns, since SQLite does not wait for one that is switching to WAL.
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(dir.Fd()), unix.LOCK_EX)
	}
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Flock(int(dir.Fd()), unix.LOCK_UN) }() // a forked child may hold a copy past Close

	// Made here for its mode, which SQLite passes on to its other files.
	if f, err := os.OpenFile(path, os.O_CREATE|os.O_EXCL, 0o600); err == nil {
		f.Close()
	}
	// With NORMAL a commit does not wait for the disk. A power cut may forget the last ones.
	source := url.URL{Scheme: "file", Path: path, RawQuery: url.Values{
		"_pragma": {"busy_timeout(30000)", "journal_mode(WAL)", "synchronous(NORMAL)"}, "_txlock": {"immediate"},
	}.Encode()}
	db, err := sql.Open("sqlite", source.String())
	if err != nil {
		return nil, err
	}
	if _, err := db.Exec(schema); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return db, nil
}

// Close releases the file.
func (l *Ledger) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.db == nil {
		return nil
	}
	return l.db.Close()
}
