package web

import (
	"bytes"
	"context"
	"errors"
	"io"
	"mime"
	"net/http"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/auth"
	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

// BodyTimeout is how long a client may take to send a request's body, or to make progress with a stream.
const BodyTimeout = 2 * time.Minute

// ReadBody returns a whole body without a byte-order mark, and charges it to held.
func ReadBody(w http.ResponseWriter, r *http.Request, held *auth.Hold) ([]byte, error) {
	control := http.NewResponseController(w)
	_ = control.SetReadDeadline(time.Now().Add(BodyTimeout)) // Both versions of HTTP support a deadline.
	stop := OnRevocation(r.Context(), func() { _ = control.SetReadDeadline(time.Now()) })
	body, err := io.ReadAll(Charged(io.LimitReader(r.Body, codec.MaxMessage+1), held))
	stop()
	switch {
	case err != nil:
		return nil, fault.From(err, rpc.CodeInvalid, "send the whole body, within two minutes")
	case len(body) > codec.MaxMessage:
		return nil, fault.TooLarge("the body", codec.MaxMessage, "bytes")
	}
	_ = control.SetReadDeadline(time.Time{})
	return bytes.TrimPrefix(body, []byte("\uFEFF")), nil
}

// Charged returns a reader that takes what it reads from a caller's allowance.
func Charged(r io.Reader, held *auth.Hold) io.Reader { return io.TeeReader(r, counter{held}) }

type counter struct{ held *auth.Hold }

func (c counter) Write(p []byte) (int, error) {
	if refusal := c.held.Take(len(p)); refusal != nil {
		return 0, refusal
	}
	return len(p), nil
}

// StreamBody returns a body that may take any time, as long as it keeps coming. done must follow its last read.
func StreamBody(w http.ResponseWriter, r *http.Request) (_ io.Reader, done func()) {
	control := http.NewResponseController(w)
	return requestBody{r, r.Body, control}, OnRevocation(r.Context(), func() { _ = control.SetReadDeadline(time.Now()) })
}

type requestBody struct {
	r       *http.Request
	body    io.Reader
	control *http.ResponseController
}

func (b requestBody) Read(p []byte) (int, error) {
	_ = b.control.SetReadDeadline(time.Now().Add(BodyTimeout)) // Both versions of HTTP support a deadline.
	if err := context.Cause(b.r.Context()); err != nil {
		return 0, err
	}
	n, err := b.body.Read(p)
	if errors.Is(err, io.EOF) {
		_ = b.control.SetReadDeadline(time.Time{})
	}
	return n, err
}

// noticeTrailer has a download's notice, since its body has the file.
const noticeTrailer = "Sandbox-Notice"

// A Download has a browser save a sandbox's file, and never show or run it. It sends the status with its first bytes.
type Download struct {
	W          http.ResponseWriter
	R          *http.Request
	Type, Name string
	begun      bool
}

// Send answers with what transfer writes to the Download, or returns an error without having written anything.
func (d *Download) Send(transfer func() (*rpc.Transfer, error)) error {
	if !d.R.ProtoAtLeast(1, 1) {
		return WithStatus(http.StatusHTTPVersionNotSupported, fault.New(rpc.CodeInvalid, "use HTTP/1.1, from any proxy in front too",
			"over HTTP/1.0, a download that is cut off would look whole"))
	}
	result, err := transfer()
	switch {
	case err != nil && d.begun:
		panic(http.ErrAbortHandler) // This leaves out the body's last chunk, so the client sees an error.
	case err != nil:
		return err
	}
	d.begin()
	if result.Notice != "" {
		d.W.Header().Set(noticeTrailer, result.Notice)
	}
	return nil
}

func (d *Download) begin() {
	if d.begun {
		return
	}
	d.begun = true
	d.W.Header().Set("Content-Type", d.Type)
	d.W.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": d.Name}))
	d.W.Header().Set("Trailer", noticeTrailer)
	d.W.WriteHeader(http.StatusOK)
}

func (d *Download) Write(p []byte) (int, error) {
	d.begin()
	_ = http.NewResponseController(d.W).SetWriteDeadline(time.Now().Add(BodyTimeout)) // Both versions of HTTP support a deadline.
	if err := context.Cause(d.R.Context()); err != nil {
		return 0, err
	}
	return d.W.Write(p)
}
