package fetch

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/agent-runner/agent-runner/internal/oci"
	"github.com/agent-runner/agent-runner/internal/proto/wire"
	"github.com/agent-runner/agent-runner/internal/sys"
	"github.com/agent-runner/agent-runner/jail/seccomp"
)

// Wanted reports whether this process was started to be a fetcher.
func Wanted() bool { return len(os.Args) == 1 && os.Args[0] == name }

// Main answers the parent until that hangs up, and returns the exit status.
func Main() int {
	const parent = 3
	socket, err := wire.Inherit(parent)
	if err != nil {
		fmt.Fprintln(os.Stderr, name+": this program is started by agent-runner")
		return 2
	}
	go func() { // A download, or a silent pipe, would outlive the parent.
		if sys.AwaitHangUp(parent) == nil {
			os.Exit(0)
		}
	}()
	s := server{conn: wire.NewConn(socket)}
	for {
		frame, err := s.conn.Recv()
		if err != nil {
			return 0
		}
		end, why := typeEnd, ""
		if err := s.answer(frame); oci.IsRefusal(err) {
			end, why = typeRefused, err.Error()
		} else if err != nil {
			why = err.Error()
		}
		_ = s.conn.Send(end, []byte(why)) // If the parent is gone, the next read says so.
	}
}

type server struct {
	conn  *wire.Conn
	image *oci.Image // nil until the request has been answered
}

func (s *server) Write(data []byte) (int, error) {
	for piece := range slices.Chunk(data, wire.MaxPayload) {
		if err := s.conn.Send(typeData, piece); err != nil {
			return 0, err
		}
	}
	return len(data), nil
}

func (s *server) progress(p oci.Progress) { _ = wire.SendJSON(s.conn, typeProgress, p) } // Write meets the error again.

func (s *server) answer(frame wire.Frame) error {
	ctx := context.Background()
	if frame.Type == typeDecompress {
		return s.decompress(ctx)
	}
	if s.image != nil {
		i, err := wire.Decode[int](frame)
		if err != nil {
			return err
		}
		return s.image.WriteLayer(ctx, i, s, s.progress)
	}
	r, err := wire.Decode[request](frame)
	if err != nil {
		return err
	}
	open, err := r.Prepare(r.SpoolDir)
	if err != nil {
		return err
	}
	if r.Reference != "" {
		loadNetworkSettings(ctx)
	}
	if err := confine(); err != nil {
		return fmt.Errorf("confine the fetcher: %w", err)
	}
	if s.image, err = open(ctx, s.progress); err != nil {
		return err
	}
	return json.NewEncoder(s).Encode(s.image.Description)
}

func (s *server) decompress(ctx context.Context) error {
	if err := confine(); err != nil {
		return fmt.Errorf("confine the fetcher: %w", err)
	}
	archive, isArchive := oci.Decompress(ctx, os.Stdin)
	if !isArchive {
		return nil
	}
	defer archive.Close()
	_, err := io.Copy(s, archive)
	return err
}

// loadNetworkSettings has Go read the files with the authorities, the name servers and the hosts. It keeps each until that changes.
func loadNetworkSettings(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	net.DefaultResolver.PreferGo = true
	_, _ = x509.SystemCertPool() // What is missing shows in the request that needs it.
	_, _ = net.DefaultResolver.LookupHost(ctx, "localhost")
}

func confine() error {
	const nobody = 65_534
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte("1000"), 0) // A stream says how much memory it takes, so this process should go first.
	if os.Geteuid() == 0 {
		if err := errors.Join(syscall.Setgroups(nil), syscall.Setgid(nobody), syscall.Setuid(nobody)); err != nil {
			return err
		}
	}
	return seccomp.ConfineFetcher()
}
