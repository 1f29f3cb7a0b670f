// Command agent-runner-helper is the part of agent-runner that runs as root. It
// builds sandboxes for the daemon's user, and nothing else.
package main

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/agent-runner/agent-runner/helper"
	"github.com/agent-runner/agent-runner/internal/version"
)

func main() {
	if os.Args[0] == helper.ReaderName {
		os.Exit(helper.ReaderMain(os.Args[1:]))
	}
	config := flag.String("config", "/etc/agent-runner/helper.toml", "the configuration `file`, which only root may write")
	showVersion := flag.Bool("version", false, "print the version")
	flag.Parse()
	switch {
	case *showVersion:
		fmt.Println("agent-runner-helper", version.Number)
	case flag.NArg() > 0:
		flag.Usage()
		os.Exit(2)
	default:
		if err := serve(*config); err != nil {
			fmt.Fprintln(os.Stderr, "agent-runner-helper:", err)
			os.Exit(1)
		}
	}
}

func serve(configPath string) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	config, err := helper.LoadConfig(configPath)
	if err != nil {
		return err
	}
	log := slog.New(slog.NewTextHandler(os.Stderr, nil))
	server, err := helper.NewServer(config, log)
	if err != nil {
		return err
	}
	listener, err := server.Listen()
	if err != nil {
		return err
	}
	log.Info("listening", "socket", config.Socket)
	server.Serve(ctx, listener)
	return nil
}
