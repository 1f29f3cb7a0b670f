package rpc

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"time"
)

// The notifications of a sandbox's file methods.
const (
	// NotifyReady, with a [Ready], asks for the bytes of a sandbox.upload.
	NotifyReady = "sandbox.ready"
	// NotifyData, with a [DataHeader], announces bytes of a transfer. Either side sends it.
	NotifyData = "sandbox.data"
	// NotifyFileEvent has a [FileEvent] of a sandbox.watch.
	NotifyFileEvent = "sandbox.event"
)

// Ready is the notification after which a client sends nothing but the bytes of its upload, until those have ended.
type Ready struct {
	// RequestID is the JSON-RPC id of the call.
	RequestID json.RawMessage `json:"request_id"`
}

// A DataHeader says how many raw bytes follow its line on the connection. A count of zero ends an upload.
type DataHeader struct {
	// RequestID is the JSON-RPC id of a sandbox.download or an image.export.
	RequestID json.RawMessage `json:"request_id,omitzero"`
	Bytes     int64           `json:"bytes"`
}

// SandboxUploadParams are the parameters of sandbox.upload.
type SandboxUploadParams struct {
	ID SandboxID `json:"id"`
	// Path is the file to write or, with Tar, the directory to unpack into. Missing directories are made.
	Path string `json:"path"`
	Tar  bool   `json:"tar,omitzero"`
	// Mode is as in [SandboxWriteParams]. It does not go with Tar.
	Mode FileMode `json:"mode,omitzero"`
	// Attributes, unless nil, replace those of the file's [FileDetails]. They do not go with Tar.
	Attributes map[string]string `json:"attributes,omitzero"`
	User       string            `json:"user,omitzero"`
}

// SandboxDownloadParams are the parameters of sandbox.download.
type SandboxDownloadParams struct {
	ID   SandboxID `json:"id"`
	Path string    `json:"path"`
	// Tar asks for an archive of a file, a symlink or a directory. Its first entry has the path's last name, and holds all the others.
	Tar  bool   `json:"tar,omitzero"`
	User string `json:"user,omitzero"`
}

// A Transfer is the result of sandbox.upload, sandbox.download and image.export. It says that the bytes were whole.
type Transfer struct {
	Bytes int64 `json:"bytes"`
	// File is set by the upload of one file.
	File   *FileInfo `json:"file,omitzero"`
	Notice string    `json:"notice,omitzero"`
}

// SandboxWatchParams are the parameters of sandbox.watch.
type SandboxWatchParams struct {
	ID SandboxID `json:"id"`
	// Path is the directory to watch. The default is the sandbox's Cwd.
	Path string `json:"path,omitzero"`
	// Recursive also watches the directories beneath it, and those that appear later.
	Recursive bool   `json:"recursive,omitzero"`
	User      string `json:"user,omitzero"`
}

// A FileEventKind says what has happened to a path.
type FileEventKind string

// The kinds of event. A move is a FileRemoved and a FileCreated.
const (
	// FileWatching comes first, for the directory itself. No later change is missed without a FileOverflow.
	FileWatching FileEventKind = "watching"
	FileCreated  FileEventKind = "created"
	FileModified FileEventKind = "modified"
	// FileAttributes is a change of mode, owner or times.
	FileAttributes FileEventKind = "attributes"
	FileRemoved    FileEventKind = "removed"
	// FileOverflow says that events were lost, so the caller should list the directory again. The watch goes on.
	FileOverflow FileEventKind = "overflow"
)

// A FileEvent is a notification of sandbox.watch.
type FileEvent struct {
	// RequestID is the JSON-RPC id of the call.
	RequestID json.RawMessage `json:"request_id,omitzero"`
	Kind      FileEventKind   `json:"kind"`
	// Path starts with the one that is watched.
	Path      string `json:"path"`
	Directory bool   `json:"directory,omitzero"`
	// Moved tells the two halves of a move from a removal and a creation.
	Moved bool `json:"moved,omitzero"`
	// Notice can be set with FileWatching.
	Notice string `json:"notice,omitzero"`
}

// WatchSandboxFiles passes the changes in a sandbox's directory to each, until ctx ends or each returns an error.
// It returns nil once the directory has been removed or moved away.
func (c *Client) WatchSandboxFiles(ctx context.Context, params SandboxWatchParams, each func(FileEvent) error) error {
	_, err := callWith[struct{}](ctx, c, "sandbox.watch", params, on(NotifyFileEvent, func(event FileEvent, _ link) error {
		event.RequestID = nil
		return each(event)
	}))
	return err
}

// Download copies a file or an archive from a sandbox to w. After an error, what w has received is incomplete.
func (c *Client) Download(ctx context.Context, params SandboxDownloadParams, w io.Writer) (*Transfer, error) {
	return download(ctx, c, "sandbox.download", params, w)
}

func download[P any](ctx context.Context, c *Client, method string, params P, w io.Writer) (*Transfer, error) {
	buffer := make([]byte, transferChunk)
	return callWith[Transfer](ctx, c, method, params, on(NotifyData, func(header DataHeader, l link) error {
		for left := header.Bytes; left > 0; {
			n, err := io.ReadFull(l.in, buffer[:min(left, transferChunk)])
			if err != nil {
				return fmt.Errorf("the runner hung up during %s: %w", method, io.ErrUnexpectedEOF)
			}
			if _, err := w.Write(buffer[:n]); err != nil {
				return err
			}
			left -= int64(n)
		}
		return nil
	}))
}

// Upload copies a file or an archive from r into a sandbox. If the transfer is cut off, no file is left with a part of its content.
func (c *Client) Upload(ctx context.Context, params SandboxUploadParams, r io.Reader) (*Transfer, error) {
	return callWith[Transfer](ctx, c, "sandbox.upload", params, on(NotifyReady, func(_ Ready, l link) error { return l.send(r) }))
}

// transferChunk is the most that a client reads or writes at once.
const transferChunk = 256 << 10

// A link is the connection of one call.
type link struct {
	conn net.Conn
	in   *bufio.Reader
}

// send sends all that r has. It stops early, and without an error, if the runner has answered or hung up.
func (l link) send(r io.Reader) (err error) {
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		_, _ = l.in.Peek(1)                     // The next read meets an error again.
		_ = l.conn.SetWriteDeadline(time.Now()) // It fails only on a closed connection.
	}()
	defer func() {
		if err != nil {
			l.conn.Close()
		}
		<-answered
	}()
	write := func(data []byte) (sent bool) {
		_, err := fmt.Fprintf(l.conn, `{"jsonrpc":"2.0","method":%q,"params":{"bytes":%d}}`+"\n", NotifyData, len(data))
		if err == nil && len(data) > 0 {
			_, err = l.conn.Write(data)
		}
		return err == nil
	}
	for buffer := make([]byte, transferChunk); ; {
		n, err := r.Read(buffer)
		switch {
		case n > 0 && !write(buffer[:n]):
			return nil
		case errors.Is(err, io.EOF):
			write(nil)
			return nil
		case err != nil:
			return err
		}
	}
}

// on returns a receiver for the notifications of one name.
func on[P any](name string, receive func(P, link) error) receiver {
	return func(method string, raw json.RawMessage, l link) error {
		if method != name {
			return nil
		}
		var params P
		if err := json.Unmarshal(raw, &params); err != nil {
			return err
		}
		return receive(params, l)
	}
}
