"""Finds the other servers that tests run. scripts/install-peers provides them."""

import contextlib
import os
import shutil
import socket
from pathlib import Path

from .server import ROOT, eventually

UNPACKED = ROOT / "target/peers"
# For a program that was unpacked together with its libraries.
PEER_ENV = {"LD_LIBRARY_PATH": ":".join(map(str, UNPACKED.glob("**/lib/*-linux-gnu*")))}
_FIRST_PORT = 11_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 20)
_PORTS = iter(range(_FIRST_PORT, _FIRST_PORT + 1000))


def peer_program(name):
    patterns = ["usr/sbin", "usr/bin", "usr/lib/postgresql/*/bin"]
    folders = [folder for root in (Path("/"), UNPACKED) for one in patterns for folder in root.glob(one)]
    found = shutil.which(name, path=":".join(map(str, [os.environ["PATH"], *folders])))
    assert found, f"{name} is missing; run scripts/install-peers"
    return found


def free_port():
    """For a program that cannot be given port 0. It is below the ports that the system gives to connections,
    so it is still free when the program restarts, and no other of pytest's workers gets it."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("this worker's ports are used up")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def start_nginx(spawn, folder, site, port):
    """`site` goes into its `http` block, and listens on `port`."""
    folders = "".join(f"{kind}_temp_path .;" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"])
    head = "daemon off; master_process off; pid nginx.pid; events {}"
    (folder / "nginx.conf").write_text(f"{head} http {{ access_log off; {folders}\n{site}\n}}")
    spawn(peer_program("nginx"), "-e", "stderr", "-p", folder, "-c", "nginx.conf", env=PEER_ENV)
    eventually(lambda: is_listening(port))
