"""Pebble, the ACME test server of Let's Encrypt. It checks the name `localhost` on a port of the test's."""

import json
import ssl
import urllib.request

from .certificates import issue
from .peers import PEER_ENV, free_port, is_listening, peer_program
from .server import eventually
from .tls import DAY

NO_DELAYS = {"PEBBLE_VA_NOSLEEP": "1", "PEBBLE_WFE_NONCEREJECT": "0", "PEBBLE_AUTHZREUSE": "0"}


class Pebble:
    def __init__(self, spawn, folder):
        self._spawn = spawn
        self._folder = folder
        self._port, self._management_port, self.challenge_port = free_port(), free_port(), free_port()
        self._ca = issue(folder, "pebble-ca", None, "basicConstraints=critical,CA:TRUE", days=400)
        self._pair = issue(folder, "pebble", self._ca, "subjectAltName=IP:127.0.0.1", days=400)
        self.directory = f"https://127.0.0.1:{self._port}/dir"
        self.process = None

    def start(self, days=90):
        """Each start has a new root, and knows no account."""
        settings = {
            "listenAddress": f"127.0.0.1:{self._port}",
            "managementListenAddress": f"127.0.0.1:{self._management_port}",
            "certificate": str(self._pair[0]),
            "privateKey": str(self._pair[1]),
            "httpPort": self.challenge_port,
            "certificateValidityPeriod": days * DAY,
        }
        (self._folder / "pebble.json").write_text(json.dumps({"pebble": settings}))
        self.process = self._spawn(peer_program("pebble"), "-config", "pebble.json", env=PEER_ENV | NO_DELAYS)
        eventually(lambda: is_listening(self._port) and is_listening(self._management_port))
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self._ca[0]))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)
        self.root = self._folder / "pebble-root.pem"
        self.root.write_bytes(opener.open(f"https://127.0.0.1:{self._management_port}/roots/0").read())
        return self

    def keys(self, port=None):
        """The keys of `[acme]` that point a server at it. `port` is where that server takes challenges."""
        listen = f"127.0.0.1:{self.challenge_port if port is None else port}"
        return f'directory = "{self.directory}"\nca = "{self._ca[0]}"\nlisten = "{listen}"\n'

    def table(self, port=None):
        return f'[acme]\ndomain = "localhost"\nemail = "ops@example.com"\n{self.keys(port)}'

    def issued(self):
        return self.process.out.count("Issued certificate serial")
