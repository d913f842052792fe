"""Runs the real `weirmq` on loopback, on ports that the system picks."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

from .api import Api

ROOT = Path(__file__).parents[2]
BINARY = os.environ.get("TEST_WEIRMQ", str(ROOT / "target/debug/weirmq"))
SCHEMES = ["mqtt", "mqtts", "ws", "wss"]
TIMEOUT_SECONDS = 30
ENV = {name: value for name, value in os.environ.items() if not name.startswith("WEIRMQ_")}


def eventually(condition, seconds=TIMEOUT_SECONDS):
    """Polls until the condition gives a truthy value, and returns that value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def weirmq(*args, env=None, **kwargs):
    """Runs a `weirmq` command to completion."""
    command = [BINARY, *map(str, args)]
    env = {**ENV, **(env or {})}
    return subprocess.run(command, capture_output=True, text=True, timeout=60, env=env, **kwargs)


class Process:
    """A program whose output goes to files, so that it can be read while the program runs."""

    def __init__(self, folder, command, env=None, **kwargs):
        number = len(list(folder.glob("*.out")))
        self._out = folder / f"{number}.out"
        self._err = folder / f"{number}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            command = [str(word) for word in command]
            env = {**ENV, **(env or {})}
            self.popen = subprocess.Popen(command, stdout=out, stderr=err, cwd=folder, env=env, **kwargs)

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def wait_for(self, text, seconds=TIMEOUT_SECONDS):
        def seen():
            has_ended = self.popen.poll() is not None
            found = text in self.out + self.err
            assert found or not has_ended, f"it ended without {text!r}:\n{self.out}{self.err}"
            return found

        eventually(seen, seconds)
        return self

    def finish(self, status=0):
        """Waits for the process to exit, and returns the lines of standard output."""
        assert self.popen.wait(TIMEOUT_SECONDS) == status, self.err
        return self.out.splitlines()

    def kill(self):
        self.popen.kill()
        self.popen.wait()


class Server(Process):
    def __init__(self, folder, args, wrapper=(), **kwargs):
        self.folder = folder
        self.data = folder / (args[args.index("--data-dir") + 1] if "--data-dir" in args else "weirmq-data")
        self.ca = self.data / "tls/ca.pem"
        super().__init__(folder, [*wrapper, BINARY, "serve", *args], **kwargs)

    def ready(self):
        self.wait_for("Ready.", 3 * TIMEOUT_SECONDS)
        found = re.findall(r"(\w+)://\S+:(\d+)", self.out.split("\n\n")[0])
        self.ports = {scheme: int(port) for scheme, port in reversed(found)}
        self.port = self.ports.get("mqtt")
        return self

    @property
    def api(self):
        port = self.ports.get("http") or int((self.data / "local-url").read_text().rsplit(":", 1)[1])
        return Api(port, (self.data / "admin-token").read_text().strip())

    def command(self, *args, status=0, **kwargs):
        """Runs a command that has to find this server by itself, and returns what it printed."""
        result = weirmq(*args, cwd=self.folder, **kwargs)
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    def url(self, scheme="mqtt"):
        return f"{scheme}://127.0.0.1:{self.ports[scheme]}"

    def flags(self, scheme="mqtt"):
        """The flags that point `weirmq pub`, `sub` or `bench` at one listener."""
        return ["-L", self.url(scheme), *(["--cafile", self.ca] if scheme in ("mqtts", "wss") else [])]

    def status(self, field):
        """A number from the process's /proc status; sizes are in KiB."""
        return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{self.popen.pid}/status").read_text())[1])

    def open_files(self):
        return len(os.listdir(f"/proc/{self.popen.pid}/fd"))

    def reload(self):
        """Sends SIGHUP, and returns the log line with the result of the reload."""

        def reload_lines():
            return [line for line in self.err.splitlines() if "reloaded" in line]

        before = len(reload_lines())
        self.popen.send_signal(signal.SIGHUP)
        return eventually(lambda: reload_lines()[before:])[0]

    def stop(self):
        self.popen.terminate()
        self.finish()
