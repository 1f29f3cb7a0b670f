package network

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/agent-runner/agent-runner/internal/guestproto"
)

const (
	dnsPort  = 53
	maxQuery = 1232
	// maxLookups are under way at once. Further queries wait in the socket.
	maxLookups = 32
)

func (n *Network) listenForNames() (err error) {
	if n.dns, err = bind(unix.AF_INET, unix.SOCK_DGRAM, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: dnsPort}); err != nil {
		return fmt.Errorf("listen for DNS: %w", err)
	}
	return nil
}

// answerNames passes DNS queries to the daemon, unread.
func (n *Network) answerNames() {
	buffer, slots := make([]byte, maxQuery), make(chan struct{}, maxLookups)
	for {
		var size int
		var from unix.Sockaddr
		if await(n.dns.File, func(fd int) (err error) {
			size, from, err = unix.Recvfrom(fd, buffer, 0)
			return err
		}) != nil {
			return
		}
		query := &guestproto.Call{Purpose: guestproto.PurposeLookup, Query: string(buffer[:size])}
		slots <- struct{}{}
		go func() {
			defer func() { <-slots }()
			if reply, err := n.ask(query); err == nil && reply.Response != "" { // or else the program asks again
				_ = control(n.dns.File, func(fd int) error { return unix.Sendto(fd, []byte(reply.Response), 0, from) })
			}
		}()
	}
}

func (n *Network) listenForSSH(knownHosts string) (err error) {
	if knownHosts == "" {
		return nil
	}
	if err := errors.Join(os.MkdirAll(guestproto.NetworkFolder, 0o755), os.WriteFile(guestproto.KnownHostsPath, []byte(knownHosts), 0o444)); err != nil {
		return err
	}
	if n.ssh, err = bind(unix.AF_UNIX, unix.SOCK_STREAM, &unix.SockaddrUnix{Name: guestproto.SSHAgentPath}); err != nil {
		return fmt.Errorf("listen for ssh: %w", err)
	}
	return nil
}

// answerSSH bridges the clients of the SSH agent to the daemon, which has the key.
func (n *Network) answerSSH() {
	for {
		client, err := n.ssh.accept()
		if err != nil {
			return
		}
		if stream, _, err := n.call(&guestproto.Call{Purpose: guestproto.PurposeSSHAgent}); err == nil {
			stream.StartBridge(client)
		} else {
			client.Close()
		}
	}
}
