package tcpsock

import (
	"errors"
	"net"
	"os"
	"testing"
)

// connect returns both ends of a connection to a new listener.
func connect(t *testing.T, dialer *net.Dialer, address string) (client, server net.Conn) {
	t.Helper()
	listener, err := Listen(t.Context(), address)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	if client, err = dialer.DialContext(t.Context(), "tcp", listener.Addr().String()); err == nil {
		server, err = listener.Accept()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close(); server.Close() })
	return client, server
}

func TestPeerUID(t *testing.T) {
	for _, address := range []string{"127.0.0.1:0", "[::1]:0"} {
		client, server := connect(t, &net.Dialer{}, address)
		if uid, err := PeerUID(server); err != nil || uid != os.Geteuid() {
			t.Errorf("%s: uid %d, %v", address, uid, err)
		}
		client.Close()
		if uid, err := PeerUID(server); err == nil {
			t.Errorf("%s: a closed socket has the uid %d", address, uid)
		}
		_, server = connect(t, &net.Dialer{Control: MarkRelayed}, address)
		if _, err := PeerUID(server); !errors.Is(err, ErrRelayed) {
			t.Errorf("%s: a job's connection: %v", address, err)
		}
	}
}
