// Command agent-runner-helper is the part of agent-runner that runs as root. It
// builds sandboxes for the daemon's user, and nothing else.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/agent-runner/agent-runner/helper"
	"github.com/agent-runner/agent-runner/helper/config"
	"github.com/agent-runner/agent-runner/helper/reader"
	"github.com/agent-runner/agent-runner/internal/proto/guestproto"
	"github.com/agent-runner/agent-runner/internal/proto/helperproto"
	"github.com/agent-runner/agent-runner/internal/proto/vmproto"
	"github.com/agent-runner/agent-runner/internal/sys/systemd"
	"github.com/agent-runner/agent-runner/internal/version"
)

func main() {
	if os.Args[0] == reader.Name {
		os.Exit(reader.Main(os.Args[1:]))
	}
	configPath := flag.String("config", config.InstalledPath, "the configuration `file`, which only root may write")
	drain := flag.Duration("drain", 0, "how long running jobs may go on after SIGTERM")
	showVersion := flag.Bool("version", false, "print the version")
	showProtocols := flag.Bool("protocols", false, "print the versions of what it and its sandboxes speak; a daemon works with any helper that prints the same")
	flag.Parse()
	switch {
	case *showProtocols:
		fmt.Println(helperproto.Version, guestproto.Version, vmproto.Version)
	case *showVersion:
		fmt.Println("agent-runner-helper", version.Number)
	case flag.NArg() > 0:
		flag.Usage()
		os.Exit(2)
	default:
		if err := serve(*configPath, *drain); err != nil {
			fmt.Fprintln(os.Stderr, "agent-runner-helper:", err)
			os.Exit(1)
		}
	}
}

func serve(configPath string, drain time.Duration) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	retiring := make(chan os.Signal, 1)
	signal.Notify(retiring, syscall.SIGHUP)
	c, err := config.Load(configPath)
	if err != nil {
		return err
	}
	listener, err := systemd.Listener()
	if err != nil {
		return err
	}
	log := systemd.Logger()
	server, err := helper.NewServer(c, log)
	if err != nil {
		return err
	}
	if listener != nil {
		server.OnRetired = stop
	} else if listener, err = server.Listen(); err != nil {
		return err
	}
	log.Info("listening", "socket", listener.Addr().String())
	defer systemd.Ready(server.Alive)()
	context.AfterFunc(ctx, func() { systemd.Stopping(drain) })
	go func() {
		for range retiring {
			server.Retire()
		}
	}()
	server.Serve(ctx, listener, drain)
	return nil
}
