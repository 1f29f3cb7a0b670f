package http

import (
	"context"
	"errors"
	"io"
	"mime"
	"net/http"
	"path"
	"time"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	bytesType = "application/octet-stream"
	tarType   = "application/x-tar"
	// noticeTrailer has a download's notice, since its body has the file.
	noticeTrailer = "Sandbox-Notice"
)

func (x exchange) uploadToSandbox() error {
	p, err := fromQuery[rpc.SandboxUploadParams](x)
	if err != nil {
		return err
	}
	// A web page can send other types without asking first.
	if kind, _, _ := mime.ParseMediaType(x.r.Header.Get("Content-Type")); kind != bytesType && (kind != tarType || !p.Tar) {
		return withStatus{http.StatusUnsupportedMediaType, fault.Invalid("Content-Type", "must be %s, or with the parameter tar, which unpacks the body, %s", bytesType, tarType)}
	}
	control := http.NewResponseController(x.w)
	defer onRevocation(x.r.Context(), func() { _ = control.SetReadDeadline(time.Now()) })()
	p.ID, x.Files.Input = x.sandbox(), requestBody{x.r, control}
	return relay(x, "sandbox.upload", p, http.StatusOK)
}

// A requestBody may take any time, as long as it keeps coming.
type requestBody struct {
	r       *http.Request
	control *http.ResponseController
}

func (b requestBody) Read(p []byte) (int, error) {
	_ = b.control.SetReadDeadline(time.Now().Add(bodyTimeout)) // Both versions of HTTP support a deadline.
	if err := context.Cause(b.r.Context()); err != nil {
		return 0, err
	}
	n, err := b.r.Body.Read(p)
	if errors.Is(err, io.EOF) {
		_ = b.control.SetReadDeadline(time.Time{})
	}
	return n, err
}

func (x exchange) downloadFromSandbox() error {
	p, err := fromQuery[rpc.SandboxDownloadParams](x)
	if err != nil {
		return err
	}
	body := &responseBody{w: x.w, r: x.r, kind: bytesType, name: path.Base(p.Path)}
	if p.Tar {
		body.kind, body.name = tarType, body.name+".tar"
	}
	p.ID = x.sandbox()
	return sendBytes(x, "sandbox.download", p, body)
}

func (x exchange) exportImage() error {
	p, err := fromQuery[rpc.ImageParams](x)
	if err != nil {
		return err
	}
	return sendBytes(x, "image.export", p, &responseBody{w: x.w, r: x.r, kind: tarType, name: "image.tar"})
}

// sendBytes answers with the raw bytes that a method sends before its result.
func sendBytes[P any](x exchange, method string, params P, body *responseBody) error {
	if !x.r.ProtoAtLeast(1, 1) {
		return withStatus{http.StatusHTTPVersionNotSupported, fault.New(rpc.CodeInvalid, "use HTTP/1.1, from any proxy in front too",
			"over HTTP/1.0, a download that is cut off would look whole")}
	}
	x.Files.Output = body
	transfer, err := call[rpc.Transfer](x, method, params)
	switch {
	case err != nil && body.begun:
		panic(http.ErrAbortHandler) // This leaves out the body's last chunk, so the client sees an error.
	case err != nil:
		return err
	}
	body.begin()
	if transfer.Notice != "" {
		x.w.Header().Set(noticeTrailer, transfer.Notice)
	}
	return nil
}

// A responseBody has a browser save a sandbox's file, and never show or run it. It sends the status with its first bytes.
type responseBody struct {
	w          http.ResponseWriter
	r          *http.Request
	kind, name string
	begun      bool
}

func (b *responseBody) begin() {
	if b.begun {
		return
	}
	b.begun = true
	b.w.Header().Set("Content-Type", b.kind)
	b.w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": b.name}))
	b.w.Header().Set("Trailer", noticeTrailer)
	b.w.WriteHeader(http.StatusOK)
}

func (b *responseBody) Write(p []byte) (int, error) {
	b.begin()
	control := http.NewResponseController(b.w)
	_ = control.SetWriteDeadline(time.Now().Add(bodyTimeout)) // Both versions of HTTP support a deadline.
	if err := context.Cause(b.r.Context()); err != nil {
		return 0, err
	}
	return b.w.Write(p)
}

func (x exchange) watchSandbox() error {
	p, err := fromQuery[rpc.SandboxWatchParams](x)
	if err != nil {
		return err
	}
	s := newEventStream(x, 0, 0)
	defer s.close()
	p.ID = x.sandbox()
	x.Files.Event = func(event rpc.FileEvent) error {
		data, _ := codec.Marshal(event) // An event is plain data, which always encodes.
		s.open()
		return s.send("event: file\ndata: %s\n\n", data)
	}
	result, err := invoke(x, "sandbox.watch", p)
	if err != nil && !s.isOpen() {
		return err
	}
	s.end(result, err)
	return nil
}
