"""A real Mosquitto from a user's own files, and the server that is imported from those."""

import json
import os
import signal
import subprocess

from .peers import PEER_ENV, free_port, is_listening, peer_program
from .server import eventually, weirmq


class OldBroker:
    def __init__(self, folder, spawn, serve):
        self.folder = folder / "mosquitto"
        self.folder.mkdir()
        self.config = self.folder / "mosquitto.conf"
        self.database = self.folder / "mosquitto.db"
        self.ports = {"mqtt": free_port()}
        self._spawn = spawn
        self._serve = serve

    def write(self, name, *lines):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join([*map(str, lines), ""]))
        return path

    def configure(self, *lines, first=""):
        """The lines follow those of its first listener."""
        user = "user root" if os.geteuid() == 0 else ""
        state = ["persistence true", f"persistence_location {self.folder}/"]
        self.write(self.config.name, first, user, *state, f"listener {self.ports['mqtt']} 127.0.0.1", *lines)
        return self

    def passwords(self, *usernames, name="passwords", kind="sha512-pbkdf2"):
        """Each one's password is `secret`."""
        (path := self.folder / name).touch()
        for username in usernames:
            self.run("mosquitto_passwd", "-H", kind, "-b", path, username, "secret")
        return path

    def run(self, program, *args):
        subprocess.run([peer_program(program), *args], env=PEER_ENV, check=True, capture_output=True)

    def start(self):
        self.process = self._spawn(peer_program("mosquitto"), "-c", self.config, env=PEER_ENV)
        self.process.wait_for(" running")
        eventually(lambda: is_listening(self.ports["mqtt"]))
        return self

    def stop(self):
        self.process.popen.send_signal(signal.SIGTERM)
        self.process.finish()
        return self

    def try_import(self, *flags):
        flags = flags or ("--data-dir", "weirmq-data", "--output", "weirmq.toml")
        return weirmq("import", "mosquitto", self.config, *flags, cwd=self.folder.parent)

    def report(self, *flags):
        result = self.try_import(*(flags or ["--dry-run"]), "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def move(self, workers=2):
        """Imports it, and starts the new server. With one worker, a PUBACK comes after each delivery."""
        self.moved = self.report("--data-dir", "weirmq-data", "--output", "weirmq.toml")
        return self.serve_again(workers)

    def serve_again(self, workers=2):
        return self._serve("--config", "weirmq.toml", "--workers", workers)


def login(username):
    return {"username": username, "password": "secret"} if username else {}
