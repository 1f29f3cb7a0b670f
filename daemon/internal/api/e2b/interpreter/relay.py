"""Pass one request to the interpreter, and print its answer, which ends with a NUL."""

import os
import socket
import sys

with socket.socket(socket.AF_UNIX) as server:
    os.chdir(os.environ.get("TMPDIR", "/tmp"))
    if server.connect_ex(".interpreter/socket"):
        sys.exit(os.EX_TEMPFAIL)
    server.sendall(sys.stdin.buffer.read())
    while piece := server.recv(1 << 16):
        sys.stdout.buffer.write(piece.rstrip(b"\0"))
        sys.stdout.buffer.flush()
        if piece.endswith(b"\0"):
            sys.exit()
    sys.exit("its server has ended")
