package jsonrpc

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"testing"
)

func FuzzAnUploadEndsOnlyWithItsLastHeader(f *testing.F) {
	const header = `{"jsonrpc":"2.0","method":"sandbox.data","params":{"bytes":%d}}` + "\n"
	f.Add([]byte("plum"), 3, []byte(nil))
	f.Add(fmt.Appendf(nil, header, 0), 120, fmt.Appendf(nil, header, -1))
	f.Add([]byte("\n"), 0, []byte(`{"method":"sandbox.data"}`+"\n"))
	f.Fuzz(func(t *testing.T, content []byte, cut int, junk []byte) {
		read := func(sent []byte) (*upload, []byte, error) {
			u := &upload{lines: bufio.NewReader(bytes.NewReader(sent)), ask: func() {}}
			got, err := io.ReadAll(u)
			return u, got, err
		}
		var sent []byte
		if len(content) > 0 {
			sent = append(fmt.Appendf(nil, header, len(content)), content...)
		}
		sent = fmt.Appendf(sent, header, 0)
		if _, got, err := read(append(sent, junk...)); err != nil || !bytes.Equal(got, content) {
			t.Errorf("a whole upload gave %q, %v", got, err)
		}
		if u, got, err := read(sent[:uint(cut)%uint(len(sent))]); err == nil || u.whole {
			t.Errorf("a part gave %q, %v", got, err)
		}
		if u, got, err := read(junk); (err == nil) != u.whole || len(got) > len(junk) {
			t.Errorf("junk gave %q, %v", got, err)
		}
	})
}
