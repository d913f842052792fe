"""TLS clients with chosen settings, the C programs in `tests/devices`, and a clock that tests can set."""

import contextlib
import socket
import ssl
import subprocess
import time

from . import raw
from .server import ROOT, TIMEOUT_SECONDS

TLS_1_2 = ssl.TLSVersion.TLSv1_2
TLS_1_3 = ssl.TLSVersion.TLSv1_3
RSA_ONLY = "ECDHE-RSA-AES128-GCM-SHA256"
DAY = 24 * 60 * 60


def compile_c(folder, name, *flags):
    source = ROOT / f"tests/devices/{name}.c"
    subprocess.run(["cc", "-Wall", "-Werror", "-o", folder / name, source, *flags], check=True)
    return folder / name


class Clock:
    """The wall clock of the programs that run in `folder` with the variables in `env`."""

    def __init__(self, folder):
        self._folder = folder
        self.env = {"LD_PRELOAD": str(compile_c(folder, "clock", "-shared", "-fPIC"))}

    def set_ahead(self, seconds):
        (self._folder / "new-offset").write_text(str(int(seconds)))
        (self._folder / "new-offset").replace(self._folder / "clock-offset")

    def set_to_1970(self):
        self.set_ahead(90 - time.time())


def context(version=TLS_1_3, *, trust=None, pair=None, ciphers=None):
    """Without `trust`, it accepts any server. `pair` is a client certificate and its key."""
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version = made.maximum_version = version
    made.check_hostname = False
    if trust:
        made.load_verify_locations(trust)
    else:
        made.verify_mode = ssl.CERT_NONE
    if pair:
        made.load_cert_chain(*pair)
    if ciphers:
        made.set_ciphers(ciphers)
    return made


class Visit:
    """One connection, up to its CONNACK. A refusal in TLS raises `ssl.SSLError`."""

    def __init__(self, port, settings, session=None):
        with socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS) as plain:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with settings.wrap_socket(plain, session=session) as link:
                self.certificate = link.getpeercert(binary_form=True)
                # After a refusal, the alert that says why can still be read.
                with contextlib.suppress(OSError):
                    link.sendall(raw.connect("device", version=4))
                self.code = link.recv(4)[3]
                self.session = link.session
                self.is_resumed = link.session_reused
