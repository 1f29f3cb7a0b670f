package e2e

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// A terminal is a pseudo-terminal on which a test runs one program.
type terminal struct {
	t             *testing.T
	master, slave *os.File
	cmd           *exec.Cmd
	modes         unix.Termios // as they were before the program
	seen          string
}

func onTerminal(t *testing.T, cmd *exec.Cmd) *terminal {
	t.Helper()
	master, slave := openTerminal(t)
	modes, err := unix.IoctlGetTermios(int(slave.Fd()), unix.TCGETS)
	check(t, err)
	p := &terminal{t: t, master: master, slave: slave, cmd: cmd, modes: *modes}
	p.resize(30, 90)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = slave, slave, slave, &syscall.SysProcAttr{Setsid: true, Setctty: true}
	check(t, cmd.Start())
	return p
}

func (p *terminal) resize(rows, cols uint16) {
	p.t.Helper()
	check(p.t, unix.IoctlSetWinsize(int(p.master.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Row: rows, Col: cols}))
}

func (p *terminal) press(keys string) {
	p.t.Helper()
	_, err := p.master.WriteString(keys)
	check(p.t, err)
}

// sees reads until the terminal has shown the text.
func (p *terminal) sees(text string) {
	p.t.Helper()
	for buffer := make([]byte, 4096); !strings.Contains(p.seen, text); {
		if ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(p.master.Fd()), Events: unix.POLLIN}}, int(waitTimeout.Milliseconds())); ready == 0 {
			p.t.Fatalf("want %q in %q", text, p.seen)
		} else if ready > 0 {
			n, _ := p.master.Read(buffer)
			p.seen += string(buffer[:n])
		}
	}
}

// ends checks that the program exits with a status and restores the terminal's modes. It returns all that was shown.
func (p *terminal) ends(status int) string {
	p.t.Helper()
	const mark = "[the end]"
	_ = p.cmd.Wait()
	_, err := p.slave.WriteString(mark)
	check(p.t, err)
	p.sees(mark)
	modes, err := unix.IoctlGetTermios(int(p.master.Fd()), unix.TCGETS)
	check(p.t, err)
	equal(p.t, "the status, after "+p.seen, p.cmd.ProcessState.ExitCode(), status)
	equal(p.t, "the terminal's modes", *modes, p.modes)
	return strings.TrimSuffix(p.seen, mark)
}

func TestATerminalIsRestoredHoweverItsCommandEnds(t *testing.T) {
	t.Parallel()
	const (
		// It ends on a line of input. Bash's own read would not do: it holds back the trap of a signal that comes just before it blocks.
		fullScreen = `exec perl -e '$| = 1; $SIG{HUP} = sub { print "ignored" }; print "\e[?1049h\e[?25l\e[?1000;1006;2004h\e[31mdrawn";
			until (select(my $stdin = "\1", undef, undef, 0.1) > 0) {} kill KILL => $$'`
		undone = "\x1b[?1049l\x1b[?1000l\x1b[?1006l\x1b[?2004l\x1b[?25h\x1b[m"
	)
	inSandbox := []string{"sandbox", "exec", "dev"}
	for name, c := range map[string]struct {
		args   []string
		end    func(*service, *terminal)
		status int
	}{
		"a kill":         {inSandbox, func(_ *service, p *terminal) { p.press("\r") }, 137},
		"a timeout":      {[]string{"sandbox", "exec", "dev", "--timeout", "3s"}, func(*service, *terminal) {}, 124},
		"a stop":         {inSandbox, func(s *service, p *terminal) { succeed(p.t, s.sandboxCLI(p.t, "stop", "dev")) }, 125},
		"a dead daemon":  {inSandbox, func(s *service, p *terminal) { s.daemon.kill(p.t); s.startDaemon(p.t) }, 125},
		"a one-shot job": {[]string{"exec", "--no-workspace"}, func(_ *service, p *terminal) { check(p.t, p.cmd.Process.Signal(unix.SIGTERM)) }, 143},
		"a second signal": {inSandbox, func(_ *service, p *terminal) {
			check(p.t, p.cmd.Process.Signal(unix.SIGHUP))
			p.sees("ignored")
			check(p.t, p.cmd.Process.Signal(unix.SIGHUP))
		}, 129},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := serve(t, "")
			succeed(t, s.sandboxCLI(t, "create", "dev"))
			p := onTerminal(t, user{}.runner(t, slices.Concat(c.args, []string{"--socket", s.socket, "-itc", fullScreen})...))
			p.sees("drawn")
			c.end(s, p)
			shown, _, _ := strings.Cut(p.ends(c.status), "agent-runner:") // A message must come on the main screen.
			contains(t, "the output", shown, undone)
		})
	}
}

func TestAShellThatExitsLeavesTheScreenAsItIs(t *testing.T) {
	t.Parallel()
	s := serve(t, "")
	succeed(t, s.sandboxCLI(t, "create", "dev"))
	p := onTerminal(t, s.sandboxCLI(t, "exec", "dev", "-t"))
	p.press(`printf '\e[?1049h\e[31m%s\e[m\e[?1049l' "$(stty size)"; exec sh -c 'echo last$((1+1)); exit 7'` + "\n")
	_, after, _ := strings.Cut(p.ends(7), "30 90")
	equal(t, "the end of the output", after, "\x1b[m\x1b[?1049llast2\r\n")
}
