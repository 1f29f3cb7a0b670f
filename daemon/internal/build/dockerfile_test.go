package build

import (
	"testing"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"

	"github.com/agent-runner/agent-runner/rpc"
)

// FuzzADockerfileIsReadOrRefused covers all that the daemon does with a Dockerfile's text before a step runs.
func FuzzADockerfileIsReadOrRefused(f *testing.F) {
	for _, seed := range []string{
		"ARG B=base\nFROM ${B:-x} AS a\nRUN <<E cat\n$A\nE\nFROM a\nCOPY --from=0 --chmod=7 f /\n",
		"# escape=`\r\nFROM --platform=linux x\r\nENV X=${A//a/b} `\r\n Y=${A%%?}\r\nCMD [\"a\"]",
		"\xff\xfeF\x00R\x00O\x00M\x00 \x00x\x00",
		"FROM a AS a\nCOPY --from=a . .\nADD git@x y\nONBUILD RUN x",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		known := variables{"A": "aaaa"}
		file, err := parse(text)
		if err == nil {
			err = file.check(len(file.stages)-1, known)
		}
		if err != nil {
			if rpc.CodeOf(err) == "" {
				t.Fatalf("the refusal has no code: %v", err)
			}
			return
		}
		for _, s := range file.stages {
			for _, command := range s.Commands {
				if c, ok := command.(instructions.SupportsSingleWordExpansion); ok {
					_ = c.Expand(known.expander(file.escape)) // It may refuse, but must end.
				}
			}
		}
	})
}
