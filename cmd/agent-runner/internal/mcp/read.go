package mcp

import (
	"bytes"
	"cmp"
	"strings"
	"unicode/utf8"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/agent-runner/agent-runner/internal/escape"
	"github.com/agent-runner/agent-runner/rpc"
)

const (
	defaultReadBytes = 40_000
	// headBytes of a file's start say whether it is an image or UTF-16.
	headBytes = 512
	// maxWholeFile bounds a file that is edited, or shown as an image.
	maxWholeFile = 16 << 20

	utf16Note = "the file is UTF-16, which workspace_edit keeps and workspace_write does not"
	bytesNote = "the file is not all UTF-8: each other byte is shown as \uFFFD and two hexadecimal digits; workspace_edit takes that spelling, and workspace_write does not"
)

type readInput struct {
	Path   string `json:"path"`
	Offset int64  `json:"offset,omitempty" jsonschema:"in bytes: the next_offset of the last part"`
	Length int64  `json:"length,omitempty" jsonschema:"in bytes: by default 40000"`
}

type readResult struct {
	// Content is a part of a text, or the description of an image.
	Content    string `json:"content"`
	SizeBytes  int64  `json:"size_bytes"`
	NextOffset int64  `json:"next_offset,omitempty"`
	noted
	image *mcp.ImageContent
}

func bytesOf(part *rpc.FileContent) []byte {
	if part.Content != nil {
		return []byte(*part.Content)
	}
	return part.Data
}

func (s *session) read(c call, in *readInput) (*readResult, error) {
	files, p := s.files(c, in.Path), rpc.ReadParams{Path: in.Path, Offset: in.Offset, Length: cmp.Or(in.Length, defaultReadBytes)}
	part, err := files.read(p)
	if err != nil {
		return nil, s.explainWithheld(c, in.Path, err)
	}
	s.see(c, in.Path)
	head := part
	if p.Offset > 0 || p.Length < headBytes {
		if head, err = files.read(rpc.ReadParams{Path: p.Path, Length: headBytes}); err != nil {
			return nil, err
		}
	}
	switch { // Data is nil for text.
	case isImage(head.Data):
		return readImage(files, p.Path)
	case utf16Of(head.Data) != nil:
		return readUTF16(files, p, head.Data)
	case part.Content != nil:
		return textPart(part, *part.Content, 0), nil
	case bytes.IndexByte(part.Data, 0) >= 0 || bytes.IndexByte(head.Data, 0) >= 0:
		return nil, notText(p.Path, errBinary, part.SizeBytes)
	}
	data := part.Data
	if whole := escape.WholeLen(data); !part.EOF && whole > 0 {
		data = data[:whole]
	}
	result := textPart(part, rpc.EscapePath(string(data)), len(part.Data)-len(data))
	result.note(bytesNote)
	return result, nil
}

// textPart returns the result for a part whose last bytes, as many as unshown, are left for the next.
func textPart(part *rpc.FileContent, text string, unshown int) *readResult {
	result := &readResult{Content: text, SizeBytes: part.SizeBytes}
	if !part.EOF {
		result.NextOffset = part.NextOffset - int64(unshown)
	}
	return result
}

func notText(path string, why error, size int64) error {
	return refusal(rpc.CodeInvalid, "use a command, such as file or od", "%s %v; it has %d bytes", path, why, size)
}

func readUTF16(files fileAccess, p rpc.ReadParams, head []byte) (*readResult, error) {
	p.Offset, p.Length = p.Offset&^1, max(p.Length, utf8.UTFMax)
	part, err := files.read(p)
	if err != nil {
		return nil, err
	}
	data := bytesOf(part)
	whole := data
	if !part.EOF {
		whole = wholeUTF16(data, head[0] == 0xFE)
	}
	text, err := utf16Of(head).NewDecoder().String(string(whole))
	if err != nil || strings.ContainsRune(text, 0) {
		return nil, notText(p.Path, errBinary, part.SizeBytes)
	}
	if p.Offset == 0 {
		text = strings.TrimPrefix(text, byteOrderMark)
	}
	result := textPart(part, text, len(data)-len(whole))
	result.note(utf16Note)
	return result, nil
}

func readImage(files fileAccess, path string) (*readResult, error) {
	const hint = "convert it to a smaller PNG with a command"
	data, err := readWhole(files, path, hint)
	if err != nil {
		return nil, err
	}
	shown, description, err := showImage(data)
	if err != nil {
		return nil, refusal(rpc.CodeInvalid, hint, "the image %s cannot be shown: %v", path, err)
	}
	return &readResult{Content: description, SizeBytes: int64(len(data)), image: shown}, nil
}

// readWhole returns all of a file. It refuses one that is too large with the hint.
func readWhole(files fileAccess, path, hint string) (data []byte, _ error) {
	for {
		part, err := files.read(rpc.ReadParams{Path: path, Offset: int64(len(data))})
		if err != nil {
			return nil, err
		}
		if max(part.SizeBytes, int64(len(data))) > maxWholeFile { // A command can falsify the size.
			return nil, refusal(rpc.CodeTooLarge, hint, "%s has more than %d MiB", path, maxWholeFile>>20)
		}
		data = append(data, bytesOf(part)...)
		if part.EOF {
			return data, nil
		}
	}
}
