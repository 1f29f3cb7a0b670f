package e2b

import (
	"cmp"
	"compress/gzip"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/daemon/internal/api/web"
	"github.com/agent-runner/agent-runner/daemon/internal/fault"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	filesPath      = "/files"
	metadataHeader = "X-Metadata-"
)

// signatureOf returns what tells whether a request has been signed with an access token.
func signatureOf(r *http.Request) (isFor func(token string) bool, _ error) {
	query, operation := r.URL.Query(), "read"
	if r.Method == http.MethodPost {
		operation = "write"
	}
	if !query.Has("signature") {
		return nil, unauthenticated("", "the request has neither an access token nor a signature")
	}
	if len(query.Get("path"))+len(query.Get("username")) > unix.PathMax { // A stranger has this hashed once for each sandbox.
		return nil, fault.TooLarge("path", unix.PathMax, "bytes")
	}
	var suffix string
	if query.Has("signature_expiration") {
		expires, err := strconv.ParseInt(query.Get("signature_expiration"), 10, 64)
		if err != nil || expires < time.Now().Unix() {
			return nil, unauthenticated("", "signature is already expired") // Programs compare these words.
		}
		suffix = ":" + strconv.FormatInt(expires, 10)
	}
	return func(token string) bool {
		sum := sha256.Sum256([]byte(strings.Join([]string{query.Get("path"), operation, query.Get("username"), token}, ":") + suffix))
		return same(query.Get("signature"), "v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
	}, nil
}

// fileQuery returns the path and the user of a transfer.
func (x exchange) fileQuery() (given, user string, _ error) {
	query, err := x.query("path", "username", "signature", "signature_expiration")
	if err != nil {
		return "", "", err
	}
	user, err = x.sandbox.userNamed(query.Get("username"))
	return query.Get("path"), user, err
}

func (x exchange) download() error {
	given, user, err := x.fileQuery()
	if err := cmp.Or(err, required("path", given)); err != nil {
		return err
	}
	call, body := x.call, &web.Download{W: x.w, R: x.r, Type: "application/octet-stream", Name: path.Base(given)}
	call.Files.Output = body
	return body.Send(func() (*rpc.Transfer, error) {
		return ask[rpc.Transfer](x.r.Context(), call, "sandbox.download", rpc.SandboxDownloadParams{ID: x.sandbox.ID, Path: x.file(given), User: user})
	})
}

type written struct {
	Name     string            `json:"name"`
	Type     string            `json:"type"`
	Path     string            `json:"path"`
	Metadata map[string]string `json:"metadata,omitzero"`
}

func (x exchange) upload() error {
	body, done := web.StreamBody(x.w, x.r)
	defer done()
	files, err := x.writeAll(body)
	if err != nil {
		_, _ = io.Copy(io.Discard, body) // A client that is still sending would see a broken connection in place of the error.
		return err
	}
	return reply(x, http.StatusOK, files)
}

func (x exchange) writeAll(body io.Reader) (files []written, _ error) {
	given, user, err := x.fileQuery()
	if err != nil {
		return nil, err
	}
	switch encoding := x.r.Header.Get("Content-Encoding"); encoding {
	case "", "identity":
	case "gzip":
		if body, err = gzip.NewReader(body); err != nil {
			return nil, fault.Invalid("the body", "%v", err)
		}
	default:
		return nil, unsupported(fmt.Sprintf("the Content-Encoding %.40q", encoding), "use gzip")
	}
	kind, params, _ := mime.ParseMediaType(x.r.Header.Get("Content-Type"))
	if kind != "multipart/form-data" {
		file, err := x.write(given, user, body)
		return []written{file}, err
	}
	for parts := multipart.NewReader(body, params["boundary"]); ; {
		part, err := parts.NextRawPart()
		switch {
		case err == io.EOF && len(files) > 0: //nolint:errorlint // A body that is cut off gives an error which wraps that.
			return files, nil
		case err != nil:
			return nil, fault.Invalid("the body", `want a form with a part "file" for each file: %v`, err)
		case part.FormName() != "file":
			return nil, unsupported(fmt.Sprintf("the form's field %.80q", part.FormName()), `name each part "file"`)
		case given != "" && len(files) > 0:
			return nil, fault.Invalid("path", "names one file, and the form has more")
		}
		_, disposition, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition")) // FileName would drop the directories.
		file, err := x.write(cmp.Or(given, disposition["filename"]), user, part)
		if err != nil {
			return nil, err
		}
		if refusal := x.held.Take(entryWeight + len(file.Path)); refusal != nil {
			return nil, refusal
		}
		files = append(files, file)
	}
}

func (x exchange) write(given, user string, content io.Reader) (written, error) {
	if err := required("path", given); err != nil {
		return written{}, err
	}
	call, p := x.call, rpc.SandboxUploadParams{ID: x.sandbox.ID, Path: x.file(given), User: user, Attributes: map[string]string{}}
	for name := range x.r.Header {
		if key, isMetadata := strings.CutPrefix(name, metadataHeader); isMetadata {
			p.Attributes[metadataPrefix+strings.ToLower(key)] = x.r.Header.Get(name)
		}
	}
	call.Files.Input = content
	result, err := ask[rpc.Transfer](x.r.Context(), call, "sandbox.upload", p)
	if err != nil {
		return written{}, err
	}
	e := entryOf(result.File)
	return written{e.Name, "file", e.Path, e.Metadata}, nil
}
