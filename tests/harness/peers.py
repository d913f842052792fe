"""Finds the other servers that tests run. scripts/install-peers provides them."""

import os
import shutil
import socket

from .server import ROOT

UNPACKED = ROOT / "target/peers"
# For a program that was unpacked together with its libraries.
PEER_ENV = {"LD_LIBRARY_PATH": ":".join(map(str, UNPACKED.glob("**/lib/*-linux-gnu*")))}


def peer_program(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:{UNPACKED}/usr/sbin")
    assert found, f"{name} is missing; run scripts/install-peers"
    return found


def free_port():
    """For a program that cannot be given port 0."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
