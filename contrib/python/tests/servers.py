"""The built daemon and root helper, each in a directory of its own."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[3]
BIN = REPOSITORY / "bin"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
DAEMON_UID = 61_320  # It needs no entry in /etc/passwd.
SYSTEM_PROGRAMS = """
    sh bash env cat ls rm rmdir mkdir mktemp touch chmod chown ln find grep wc printf sleep ps id whoami
    uname tar gzip stat mv cp install timeout sed sort uniq xargs
    perl adduser useradd userdel usermod groupadd gpasswd chfn
""".split()  # noqa: SIM905


def eventually(condition):
    """Return the first true value of condition(). The deadline only keeps a failure from hanging."""
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition has not come true"
        time.sleep(0.01)
    return value


class Server:
    def __init__(self, command, path, kind=socket.SOCK_STREAM, **identity):
        self.command, self.socket, self.kind, self.identity = command, str(path), kind, identity

    def start(self):
        with tempfile.TemporaryFile() as log:
            environment = {"PATH": SYSTEM_PATH, "HOME": "/nonexistent"}
            self.process = subprocess.Popen(
                self.command, env=environment, cwd="/", stdout=log, stderr=log, **self.identity
            )
            eventually(lambda: self.process.poll() is not None or self.listens())
            log.seek(0)
            assert self.process.poll() is None, log.read().decode()

    def listens(self):
        with socket.socket(socket.AF_UNIX, self.kind) as probe:
            return probe.connect_ex(self.socket) == 0

    def stop(self):
        self.process.terminate()
        assert self.process.wait() == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()


@contextlib.contextmanager
def directory():
    """Yield a directory that other users can pass through, and whose path is short enough for a socket."""
    with tempfile.TemporaryDirectory(prefix="python-") as name:
        os.chmod(name, 0o755)
        yield Path(name)


def daemon_in(home, programs=BIN, flags=(), config="", **identity):
    assert (programs / "agent-runner").exists(), "run `make build` first"
    (home / "config.toml").write_text("[queue]\ndrain_seconds = 0\n" + config)
    places = ["--socket", home / "sock", "--store-dir", home / "store", "--config", home / "config.toml"]
    return Server([programs / "agent-runner", "serve", *places, *flags], home / "sock", **identity)


@contextlib.contextmanager
def system_root():
    """Yield a small Debian system, or skip the test if the helper could not run it."""
    if os.geteuid() != 0:
        pytest.skip("needs root, to start the helper")
    missing = [name for name in SYSTEM_PROGRAMS if not shutil.which(name, path=SYSTEM_PATH)]
    if missing or not Path("/etc/debian_version").exists():
        pytest.skip(f"needs Debian with the programs that go into the image; missing: {missing}")
    with directory() as scratch:
        probe = "mkfs.ext4 -q disk 8M; mount -o loop disk .; mkdir a b; mount -t overlay -o lowerdir=a:b overlay a"
        if subprocess.run(["unshare", "--mount", "sh", "-ec", probe], cwd=scratch).returncode:
            pytest.skip("needs ext4 on loop devices, and overlays")
    with directory() as root:
        script = Path(__file__).with_name("system-root.sh")
        subprocess.run(["sh", script, *SYSTEM_PROGRAMS], cwd=root, env={"PATH": SYSTEM_PATH}, check=True)
        yield root


@contextlib.contextmanager
def daemon_with_helper(name, daemon_config=""):
    """Yield a plain user's daemon beside the helper, which has a small Debian system as the image `name`."""
    with system_root() as image, directory() as top:
        home, programs, config = top / "daemon", top / "bin", top / "helper.toml"
        home.mkdir()
        os.chown(home, DAEMON_UID, DAEMON_UID)
        programs.mkdir()  # The daemon's user may not be able to reach the repository.
        for program in BIN.glob("agent-runner*"):
            shutil.copy(program, programs)
        config.write_text(f"""
            daemon_user = "{DAEMON_UID}"
            socket = "{top}/sock"
            public_socket = "{home}/sock"
            state_dir = "{top}/state"
            workspace_roots = ["{tempfile.gettempdir()}"]
            pool = {{size = 0}}
            job_ids = {{first = 1879100000}}  # The Go tests may be running, with the default ones.
        """)
        importing = ["image", "--helper-config", config, "import", "--name", name, image]
        subprocess.run([programs / "agent-runner", *importing], check=True)
        helper = Server([programs / "agent-runner-helper", "--config", config], top / "sock", socket.SOCK_SEQPACKET)
        identity = {"user": DAEMON_UID, "group": DAEMON_UID, "extra_groups": []}
        flags = ["--helper-socket", helper.socket]
        with helper, daemon_in(home, programs, flags, daemon_config, **identity) as daemon:
            yield daemon
