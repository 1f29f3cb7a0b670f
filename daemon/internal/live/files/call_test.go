package files

import (
	"bytes"
	"io"
	"strings"
	"testing"

	"github.com/agent-runner/agent-runner/daemon/internal/codec"
	workspacefiles "github.com/agent-runner/agent-runner/daemon/internal/workspace/files"
	"github.com/agent-runner/agent-runner/internal/browse"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/proto/fileproto"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/rpc"
)

func frame(t wire.Type, m wire.Message) []byte {
	var b bytes.Buffer
	_ = wire.WriteMessage(&b, t, m) // A buffer takes everything.
	return b.Bytes()
}

// hear returns what a caller would get from a server that says these bytes, in JSON.
func hear[T any, P interface {
	*T
	fileproto.Answer
}, R any](t *testing.T, said []byte, with streams, show func(*T) R) ([]byte, error) {
	t.Helper()
	var result *T
	c := &call{request: &request{}, streams: with, parse: func(f wire.Frame) (err error) {
		result, err = fileproto.Parse[T, P](f)
		return err
	}}
	err := c.converse(wire.NewConn(struct {
		io.Reader
		io.Writer
	}{bytes.NewReader(said), io.Discard}))
	if err != nil {
		err = explain(t.Context(), "box", err)
		if text, encodeErr := codec.Marshal(err); encodeErr != nil || rpc.CodeOf(err) == "" || len(text) > 16<<10 {
			t.Fatalf("the error %.200q has %d bytes: %v", text, len(text), encodeErr)
		}
		return nil, err
	}
	text, err := codec.Marshal(show(result))
	if err != nil || len(text) > codec.MaxMessage {
		t.Fatalf("a result of %d bytes: %v", len(text), err)
	}
	return text, nil
}

func showPart(p *fileproto.Part) *rpc.FileContent { return workspacefiles.ContentOf((*browse.Part)(p)) }
func showPage(p *fileproto.Page) *rpc.FileList    { return workspacefiles.ListOf(&p.Page) }

func showInfo(info *fileproto.Info) *rpc.SandboxFileInfo {
	shown, _ := describe(info, "", nil) // It only passes an error on.
	return shown
}

func TestAnImpossibleAnswerIsRefused(t *testing.T) {
	page := func(p fileproto.Page) error {
		_, err := hear(t, frame(fileproto.TypeResult, &p), streams{}, showPage)
		return err
	}
	part := func(kind wire.Type, p fileproto.Part) error {
		_, err := hear(t, frame(kind, &p), streams{}, showPart)
		return err
	}
	_, unread := hear(t, frame(fileproto.TypeResult, &fileproto.Info{}), streams{input: strings.NewReader("x")}, showInfo)
	for name, err := range map[string]error{
		"too many entries":             page(fileproto.Page{Page: browse.Page{Entries: make([]fstree.Entry, browse.MaxPage+1)}}),
		"a cursor with no entries":     page(fileproto.Page{Page: browse.Page{Next: "YQ"}}),
		"details of no entry":          page(fileproto.Page{Details: make([]fileproto.Details, 1)}),
		"an attribute without a name":  page(fileproto.Page{Page: browse.Page{Entries: make([]fstree.Entry, 1)}, Details: []fileproto.Details{{Attributes: make(fileproto.AttributeList, 1)}}}),
		"a part that makes no headway": part(fileproto.TypeResult, fileproto.Part{Size: 1}),
		"too long a part":              part(fileproto.TypeResult, fileproto.Part{Data: make([]byte, browse.MaxRead+1), End: 1 << 30, Size: 1 << 30}),
		"data in answer to a read":     part(fileproto.TypeData, fileproto.Part{}),
		"a write that took no data":    unread,
	} {
		if rpc.CodeOf(err) != rpc.CodeInternal {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestAnOwnerThatIsNotUTF8IsEscaped(t *testing.T) {
	text, err := hear(t, frame(fileproto.TypeResult, &fileproto.Info{Details: fileproto.Details{Owner: "jos\xe9", Group: "\xff"}}), streams{}, showInfo)
	if err != nil || !bytes.Contains(text, []byte("\"owner\":\"jos\uFFFDE9\",\"group\":\"\uFFFDFF\"")) {
		t.Errorf("got %s, %v", text, err)
	}
}

func FuzzWhateverAFileServerSaysIsAResultOrAnError(f *testing.F) {
	entry := fstree.Entry{Path: "a\xff", Kind: fstree.Symlink, Target: "b", MTime: -1 << 63}
	f.Add(frame(fileproto.TypeResult, &fileproto.Part{Data: []byte("a"), End: 1, Size: 2}))
	f.Add(frame(fileproto.TypeResult, &fileproto.Page{Page: browse.Page{Entries: []fstree.Entry{entry}, Next: "YQ"}}))
	f.Add(frame(fileproto.TypeResult, &fileproto.Found{Matches: []browse.Match{{Path: "a", Line: 1, Text: "b"}}}))
	f.Add(append(frame(fileproto.TypeReady, &fileproto.Done{}), frame(fileproto.TypeResult, &fileproto.Info{Entry: entry})...))
	f.Add(frame(fileproto.TypeFailure, &fileproto.Failure{Errno: -1, Path: "\xff", Message: strings.Repeat("\xfe", 2000)}))
	f.Fuzz(func(t *testing.T, said []byte) {
		_, _ = hear(t, said, streams{}, showPart)
		_, _ = hear(t, said, streams{output: io.Discard}, showPage)
		_, _ = hear(t, said, streams{input: strings.NewReader("x")}, showInfo)
		_, _ = hear(t, said, streams{}, func(found *fileproto.Found) *rpc.GrepResult { return workspacefiles.MatchesOf((*browse.Found)(found)) })
	})
}
