"""Three nodes and three NATS servers on loopback, as `weirmq cluster init` sets them up."""

import json
import os
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from servers import ROOT, scratch, weirmq_binary

PORT_OFFSET = 20_000
NUMBERS = range(3)


def weirmq(*args: object, stdin: str = "") -> subprocess.CompletedProcess[str]:
    command = [weirmq_binary(), *map(str, args)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=600)


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"Gave up waiting until {what}.")
        time.sleep(0.05)


def resident_bytes(process: subprocess.Popen[bytes]) -> int:
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class LocalCluster:
    """Servers and nodes are numbered from 0."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.nats: dict[int, subprocess.Popen[bytes]] = {}
        self.nodes: dict[int, subprocess.Popen[bytes]] = {}
        self._nats_binary = subprocess.check_output([ROOT / "scripts/install-nats"], text=True).strip()
        hosts = ["127.0.0.1"] * len(NUMBERS)
        weirmq("cluster", "init", *hosts, "--output", folder, "--port-offset", PORT_OFFSET).check_returncode()

    def file(self, number: int, name: str) -> Path:
        return self.folder / f"node-{number + 1}" / name

    def url(self, number: int) -> str:
        return f"mqtt://127.0.0.1:{1883 + PORT_OFFSET + number}"

    def start_nats(self, number: int) -> None:
        command = [self._nats_binary, "--config", str(self.file(number, "nats.conf"))]
        with self.file(number, "nats.log").open("a") as log:
            self.nats[number] = subprocess.Popen(command, stdout=log, stderr=log)

    def start_node(self, number: int) -> None:
        config = str(self.file(number, "weirmq.toml"))
        command = [weirmq_binary(), "serve", "--config", config, "--allow-anonymous"]
        with self.file(number, "node.log").open("a") as log:
            self.nodes[number] = subprocess.Popen(command, stdout=log, stderr=log)

    def ask_node(self, number: int, *words: str) -> Any:
        """What a command prints, or None if it fails."""
        done = weirmq(*words, "--json", "--config", self.file(number, "weirmq.toml"))
        return None if done.returncode else json.loads(done.stdout)

    def owner(self) -> int:
        """The node that runs the broker `default`."""
        return int(self.ask_node(0, "broker", "show")["node"].removeprefix("node-")) - 1

    def stream_groups(self, number: int) -> dict[str, Any]:
        """Each stream's Raft group, as one NATS server sees it."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://127.0.0.1:{8222 + PORT_OFFSET + number}/jsz?streams=1"
        with suppress(OSError), opener.open(url, timeout=5) as response:
            accounts = json.load(response).get("account_details", [])
            return {one["name"]: one["cluster"] for own in accounts for one in own.get("stream_detail", [])}
        return {}

    def leader_of(self, stream: str) -> int:
        return int(self.stream_groups(0)[stream]["leader"].removeprefix("nats-")) - 1

    def is_healthy(self) -> bool:
        """Whether the partitions are spread and served, and each stream has three current replicas."""
        status = self.ask_node(0, "cluster", "status")
        if not status or any(one["state"] != "serving" for one in status["partitions"]):
            return False
        led = [
            group
            for number in NUMBERS
            for group in self.stream_groups(number).values()
            if group.get("leader") == f"nats-{number + 1}"
            and [one["current"] for one in group.get("replicas", [])] == [True, True]
        ]
        shares = sorted(one["partitions"] for one in status["nodes"] if one["state"] == "up")
        return shares == [5, 5, 6] and len(led) == len(self.stream_groups(0))


@contextmanager
def running_cluster() -> Iterator[LocalCluster]:
    with scratch() as folder:
        cluster = LocalCluster(folder)
        try:
            for number in NUMBERS:
                cluster.start_nats(number)
                cluster.start_node(number)
            wait_until(cluster.is_healthy, "the cluster has formed")
            yield cluster
        finally:
            for process in [*cluster.nodes.values(), *cluster.nats.values()]:
                process.kill()
                process.wait()
