package store

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"iter"
	"math"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// indexVersion is the schema's. An index with another is rebuilt.
const indexVersion = 1

const schema = `
DROP TABLE IF EXISTS jobs;
CREATE TABLE jobs (
	caller  TEXT    NOT NULL,
	id      TEXT    NOT NULL,
	created INTEGER NOT NULL, -- microseconds since 1970
	status  TEXT    NOT NULL,
	summary TEXT    NOT NULL, -- an rpc.JobSummary
	PRIMARY KEY (caller, id)
);
CREATE INDEX by_age ON jobs (caller, created, id);
CREATE INDEX by_status ON jobs (status, caller, created, id);
`

const insertRow = `INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?)`

// The index is local and quick, and a write to it is not abandoned halfway.
var background = context.Background()

type index struct{ db *sql.DB }

func openIndex(path string, runs iter.Seq[*Run]) (*index, error) {
	x, err := tryIndex(path, runs)
	if e, ok := errors.AsType[*sqlite.Error](err); ok && (e.Code()&0xff == sqlite3.SQLITE_CORRUPT || e.Code() == sqlite3.SQLITE_NOTADB) {
		for _, suffix := range []string{"", "-wal", "-shm"} {
			_ = os.Remove(path + suffix) // the next try reports what is still wrong
		}
		x, err = tryIndex(path, runs)
	}
	return x, err
}

func tryIndex(path string, runs iter.Seq[*Run]) (*index, error) {
	// Made here for its mode, which SQLite passes on to its other files.
	if f, err := os.OpenFile(path, os.O_CREATE|os.O_EXCL, 0o600); err == nil {
		f.Close()
	}
	source := url.URL{Scheme: "file", Path: path, RawQuery: url.Values{
		"_pragma": {"busy_timeout(30000)", "journal_mode(WAL)", "synchronous(OFF)"}, "_txlock": {"immediate"},
	}.Encode()}
	db, err := sql.Open("sqlite", source.String())
	if err != nil {
		return nil, err
	}
	db.SetMaxOpenConns(1)
	x := &index{db}
	var version int
	if err = db.QueryRowContext(background, "PRAGMA user_version").Scan(&version); err == nil && version != indexVersion {
		err = x.rebuild(runs)
	}
	if err == nil {
		_, err = x.unfinished() // damage past the header must not stop recovery, and so every start
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("index: %w", err), db.Close())
	}
	return x, nil
}

func (x *index) close() error { return x.db.Close() }

func (x *index) rebuild(runs iter.Seq[*Run]) error {
	tx, err := x.db.BeginTx(background, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }() // which does nothing after the commit
	if _, err := tx.ExecContext(background, schema+"PRAGMA user_version = "+strconv.Itoa(indexVersion)); err != nil {
		return err
	}
	for run := range runs {
		if summary, readable := run.summary(); readable {
			if _, err := tx.ExecContext(background, insertRow, row(run.Caller, summary)...); err != nil {
				return err
			}
		}
	}
	return tx.Commit()
}

func row(caller Caller, s rpc.JobSummary) []any {
	summary, _ := codec.Marshal(s) // plain data, which always encodes
	return []any{string(caller), string(s.JobID), s.CreatedAt.UnixMicro(), string(s.Status), string(summary)}
}

func (x *index) exec(query string, args ...any) error {
	if _, err := x.db.ExecContext(background, query, args...); err != nil {
		return fmt.Errorf("index: %w", err)
	}
	return nil
}

func (x *index) put(caller Caller, s rpc.JobSummary) error {
	return x.exec(insertRow, row(caller, s)...)
}

func (x *index) setStatus(caller Caller, id rpc.JobID, status rpc.Status) error {
	return x.exec(`UPDATE jobs SET status = ? WHERE caller = ? AND id = ?`, string(status), string(caller), string(id))
}

func (x *index) remove(caller Caller, id rpc.JobID) error {
	return x.exec(`DELETE FROM jobs WHERE caller = ? AND id = ?`, string(caller), string(id))
}

type key struct {
	caller Caller
	id     rpc.JobID
}

func (x *index) unfinished() (keys []key, err error) {
	rows, err := x.db.QueryContext(background, `SELECT caller, id FROM jobs WHERE status IN ('queued', 'running') ORDER BY created`)
	if err != nil {
		return nil, fmt.Errorf("index: %w", err)
	}
	defer rows.Close()
	for rows.Next() {
		var k key
		if err := rows.Scan(&k.caller, &k.id); err != nil {
			return nil, err
		}
		keys = append(keys, k)
	}
	return keys, rows.Err()
}

func (x *index) list(caller Caller, status rpc.Status, limit int, cursor string) (*rpc.JobList, error) {
	before, beforeID, err := parseCursor(cursor)
	if err != nil {
		return nil, err
	}
	query, args := `SELECT status, summary FROM jobs WHERE caller = ? AND (created, id) < (?, ?)`, []any{string(caller), before, beforeID}
	if status != "" {
		query, args = query+` AND status = ?`, append(args, string(status))
	}
	rows, err := x.db.QueryContext(background, query+` ORDER BY created DESC, id DESC LIMIT ?`, append(args, limit+1)...)
	if err != nil {
		return nil, fmt.Errorf("index: %w", err)
	}
	defer rows.Close()
	page := &rpc.JobList{}
	for rows.Next() {
		if len(page.Jobs) == limit {
			last := page.Jobs[limit-1]
			page.NextCursor = formatCursor(last.CreatedAt, last.JobID)
			break
		}
		var text []byte
		if err := rows.Scan(&status, &text); err != nil {
			return nil, err
		}
		summary, err := codec.Unmarshal[rpc.JobSummary](text)
		if err != nil {
			return nil, fmt.Errorf("index: %w", err)
		}
		summary.Status = status
		page.Jobs = append(page.Jobs, *summary)
	}
	return page, rows.Err()
}

func formatCursor(created time.Time, id rpc.JobID) string {
	return strconv.FormatInt(created.UnixMicro(), 36) + "." + string(id)
}

func parseCursor(cursor string) (created int64, id string, err error) {
	if cursor == "" {
		return math.MaxInt64, "", nil
	}
	stamp, id, found := strings.Cut(cursor, ".")
	if created, err = strconv.ParseInt(stamp, 36, 64); err != nil || !found {
		return 0, "", fault.Invalid("cursor", "is not a next_cursor")
	}
	return created, id, nil
}
