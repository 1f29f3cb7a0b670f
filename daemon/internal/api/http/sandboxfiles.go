package http

import (
	"mime"
	"net/http"
	"path"

	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	bytesType = "application/octet-stream"
	tarType   = "application/x-tar"
)

func (x exchange) uploadToSandbox() error {
	p, err := fromQuery[rpc.SandboxUploadParams](x)
	if err != nil {
		return err
	}
	// A web page can send other types without asking first.
	if kind, _, _ := mime.ParseMediaType(x.r.Header.Get("Content-Type")); kind != bytesType && (kind != tarType || !p.Tar) {
		return web.WithStatus(http.StatusUnsupportedMediaType, fault.Invalid("Content-Type", "must be %s, or with the parameter tar, which unpacks the body, %s", bytesType, tarType))
	}
	body, done := web.StreamBody(x.w, x.r)
	defer done()
	p.ID, x.Files.Input = x.sandbox(), body
	return relay(x, "sandbox.upload", p, http.StatusOK)
}

func (x exchange) downloadFromSandbox() error {
	p, err := fromQuery[rpc.SandboxDownloadParams](x)
	if err != nil {
		return err
	}
	body := &web.Download{W: x.w, R: x.r, Type: bytesType, Name: path.Base(p.Path)}
	if p.Tar {
		body.Type, body.Name = tarType, body.Name+".tar"
	}
	p.ID = x.sandbox()
	return sendBytes(x, "sandbox.download", p, body)
}

func (x exchange) exportImage() error {
	p, err := fromQuery[rpc.ImageParams](x)
	if err != nil {
		return err
	}
	return sendBytes(x, "image.export", p, &web.Download{W: x.w, R: x.r, Type: tarType, Name: "image.tar"})
}

// sendBytes answers with the raw bytes that a method sends before its result.
func sendBytes[P any](x exchange, method string, params P, body *web.Download) error {
	x.Files.Output = body
	return body.Send(func() (*rpc.Transfer, error) { return call[rpc.Transfer](x, method, params) })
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
