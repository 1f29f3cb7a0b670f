// Command agent-runner-guest is PID 1 of every sandbox. It is not run by hand.
package main

import (
	"os"

	guestagent "github.com/agent-runner/agent-runner/guest-agent"
)

func main() { os.Exit(guestagent.Main()) }
