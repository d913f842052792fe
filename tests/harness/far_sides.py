"""Real servers for connectors to reach. Each can be stopped, and started again with its port and data."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import urllib.parse
from pathlib import Path

import psycopg

from .api import Api
from .certificates import make_pair, make_signed_pair
from .peers import PEER_ENV, free_port, is_listening, peer_program
from .server import ENV, SCHEMES, eventually


class Mosquitto:
    """With a listener for each transport. `ca` has signed its certificate."""

    def __init__(self, spawn, folder, extra="", tls_extra=""):
        self._spawn = spawn
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.ports = {scheme: free_port() for scheme in SCHEMES}
        self.authority = make_pair(self.folder, "ca")
        self.ca = self.authority[0]
        cert, key = make_signed_pair(self.folder, "mosquitto", self.authority)
        lines = ["user root" if os.geteuid() == 0 else "", "allow_anonymous true", "max_queued_messages 0"]
        lines += ["persistence true", f"persistence_location {self.folder}/", extra]
        for scheme, port in self.ports.items():
            lines += [f"listener {port} 127.0.0.1"]
            lines += ["protocol websockets", "socket_domain ipv4"] if scheme.startswith("ws") else []
            if scheme in ("mqtts", "wss"):
                lines += [f"certfile {cert}", f"keyfile {key}", f"cafile {self.ca}", tls_extra]
        (self.folder / "mosquitto.conf").write_text("\n".join([*lines, ""]))
        self.start()

    def url(self, scheme="mqtt"):
        return f"{scheme}://127.0.0.1:{self.ports[scheme]}"

    def start(self):
        self.process = self._spawn(
            peer_program("mosquitto"), "-c", self.folder / "mosquitto.conf", env=PEER_ENV
        )
        self.process.wait_for(" running")

    def stop(self):
        self.process.popen.terminate()
        self.process.finish()


class Postgres:
    PASSWORD = "p@ss/word of postgres"

    def __init__(self):
        # It refuses to run as root, and another user cannot enter pytest's folders.
        self._user = {"user": "nobody"} if os.geteuid() == 0 else {}
        self.folder = Path(tempfile.mkdtemp(prefix="weirmq-postgres-"))
        self.port = free_port()
        self.authority = make_pair(self.folder, "ca")
        make_signed_pair(self.folder, "server", self.authority)[1].chmod(0o600)
        (self.folder / "password").write_text(self.PASSWORD)
        for path in [self.folder, *self.folder.iterdir()] if self._user else []:
            shutil.chown(path, "nobody")
        words = "-D data -U postgres -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync"
        assert self._run("initdb", *words.split()).wait() == 0, (self.folder / "log").read_text()
        self._process = None
        self.start()

    def _run(self, program, *args):
        with (self.folder / "log").open("a") as log:
            command, env = [peer_program(program), *args], {**ENV, **PEER_ENV}
            return subprocess.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log, **self._user)

    @property
    def url(self):
        password = urllib.parse.quote(self.PASSWORD, safe="")
        return f"postgres://postgres:{password}@127.0.0.1:{self.port}/postgres"

    def start(self):
        def is_ready():
            with contextlib.suppress(psycopg.OperationalError):
                return self.query("SELECT 1")

        settings = f"listen_addresses=127.0.0.1 port={self.port} unix_socket_directories= fsync=off ssl=on"
        settings += " ssl_cert_file=../server.crt ssl_key_file=../server.key"
        if not self._process:
            self._process = self._run("postgres", "-D", "data", *(f"--{one}" for one in settings.split()))
            eventually(is_ready)

    def stop(self):
        """It ends its connections at once, and rolls back what they have not committed."""
        if self._process:
            self._process.send_signal(signal.SIGINT)
            self._process.wait()
            self._process = None

    def connect(self):
        return psycopg.connect(self.url, autocommit=True, sslmode="disable")

    def query(self, sql):
        with self.connect() as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)


class Influx:
    def __init__(self, spawn, folder):
        self._spawn = spawn
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/write?db=home"
        (folder / "influxdb.conf").write_text(
            "reporting-enabled = false\nreporting-disabled = true\n"
            f'bind-address = "127.0.0.1:{free_port()}"\n'
            '[meta]\ndir = "influx/meta"\n[data]\ndir = "influx/data"\nwal-dir = "influx/wal"\n'
            f'[monitor]\nstore-enabled = false\n[http]\nbind-address = "127.0.0.1:{self.port}"\n'
        )
        self.start()
        self.query("CREATE DATABASE home")

    def start(self):
        self.process = self._spawn(peer_program("influxd"), "-config", "influxdb.conf", env=PEER_ENV)
        eventually(lambda: is_listening(self.port))

    def stop(self):
        self.process.kill()

    def query(self, text):
        """The points, oldest first, each without its missing values."""
        path = "/query?" + urllib.parse.urlencode({"db": "home", "q": text, "epoch": "ns"})
        (result,) = Api(self.port, None).request("POST", path, headers={})[2]["results"]
        assert "error" not in result, json.dumps(result)
        return [
            {name: value for name, value in zip(series["columns"], row, strict=True) if value is not None}
            for series in result.get("series", [])
            for row in series["values"]
        ]
