"""What keeps the SDKs and the frameworks on this machine. Left to themselves, they would call E2B's cloud."""

import contextlib
import socket
import socketserver
import threading

DOMAIN = "sandboxes.test"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def copy(source, target):
    with contextlib.suppress(OSError):
        while piece := source.recv(1 << 16):
            target.sendall(piece)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


class Tunnel(socketserver.StreamRequestHandler):
    """A proxy that stands in for a wildcard name. It leads each host beneath DOMAIN to the loopback, and no other."""

    def handle(self):
        method, target, _ = self.rfile.readline().decode().split()
        while self.rfile.readline().strip():
            pass
        host, _, port = target.rpartition(":")
        if method != "CONNECT" or not host.endswith("." + DOMAIN):
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
            return
        with socket.create_connection(("127.0.0.1", int(port))) as daemon:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=copy, args=(self.request, daemon), daemon=True).start()
            copy(daemon, self.request)


@contextlib.contextmanager
def serving(server):
    """Yield the port of a server, which answers meanwhile."""
    server.daemon_threads = True
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
