"""Write the generated files, from what a daemon says of itself."""

import argparse
import json
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from . import generate


def discover(program: str) -> Any:
    """Start a daemon, and return its rpc.discover. The package is not used, as its files may be the broken ones."""
    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as connection:
        path, config = f"{directory}/sock", Path(directory, "config.toml")
        config.touch()
        command = [program, "serve", "--socket", path, "--store-dir", f"{directory}/store", "--config", str(config)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
            try:
                while connection.connect_ex(path):
                    if daemon.poll() is not None:
                        raise SystemExit(f"{program} has exited: {daemon.communicate()[1]}")
                    time.sleep(0.01)
                connection.sendall(b'{"jsonrpc":"2.0","id":1,"method":"rpc.discover"}\n')
                with connection.makefile("rb") as replies:
                    return json.loads(replies.readline())["result"]
            finally:
                daemon.terminate()
                daemon.communicate()


parser = argparse.ArgumentParser(prog="python -m generate", description=__doc__)
parser.add_argument("program", help="the path of a built agent-runner")
for file, text in generate(discover(parser.parse_args().program)).items():
    file.write_text(text)
