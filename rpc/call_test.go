package rpc

import (
	"bufio"
	"context"
	"io"
	"net"
	"testing"
)

func answering(reply string) *Client {
	return NewClientFunc(func(context.Context) (net.Conn, error) {
		ours, theirs := net.Pipe()
		go func() {
			_, _ = bufio.NewReader(theirs).ReadString('\n')
			_, _ = io.WriteString(theirs, reply+"\n")
		}()
		return ours, nil
	})
}

func TestTextThatIsNotUTF8IsRefusedAndNotChanged(t *testing.T) {
	const bad = "a\xffb"
	client := answering(`{"result":{}}`)
	for i, command := range []Command{{Argv: []string{"x", bad}}, {Stdin: new(bad)}, {Env: map[string]string{bad: ""}}, {Env: map[string]string{"K": bad}}} {
		if _, err := client.Run(t.Context(), &RunJobRequest{Command: command}); CodeOf(err) != CodeInvalid {
			t.Errorf("command %d: %v", i, err)
		}
	}
	if _, err := client.Run(t.Context(), &RunJobRequest{Workspace: Workspace{Files: map[string]File{"f": {Content: []byte(bad)}}}}); err != nil {
		t.Errorf("a file's bytes: %v", err)
	}
}

func TestAReplyWithNoResultEndsTheCall(t *testing.T) {
	if _, err := answering(`{"id":1,"result":null}`).Artifacts(t.Context(), "j"); err == nil {
		t.Error("no error")
	}
}
