#!/usr/bin/env python3
"""Measures three nodes and three NATS servers on this machine: replication, the relay, and a fail-over."""

import json
import os
import re
import signal
import subprocess
import time
from collections import defaultdict
from pathlib import Path

from servers import ROOT, bench, rounded, scratch, table, weirmq_binary

ROUNDS = 3
BACKLOG = 100_000
PORT_SHIFT = 20_000
FIGURES = {
    "durable-q1": "msgs_per_s",
    "pairs-q1": "msgs_per_s",
    "large": "msgs_per_s",
    "latency": "latency_p50_us",
}


def weirmq(*args: object, stdin: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [weirmq_binary(), *map(str, args)], input=stdin, capture_output=True, text=True, timeout=300
    )


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()
    user_ticks, system_ticks = map(int, fields[11:13])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")


def fail_over(owner_url: str, owner_pid: int, other_url: str) -> str:
    session = ("sub", "-t", "backlog", "-q", 1, "-i", "away", "-c")
    weirmq(*session, "-L", owner_url, "-W", 1)
    lines = "".join(f"{number:0256}\n" for number in range(BACKLOG))
    weirmq("pub", "-L", owner_url, "-t", "backlog", "-q", 1, "-l", stdin=lines).check_returncode()
    os.kill(owner_pid, signal.SIGKILL)
    killed = time.monotonic()
    while weirmq("pub", "-L", other_url, "-t", "probe", "-m", "x", "-q", 1, "-r").returncode:
        if time.monotonic() > killed + 120:
            raise SystemExit("No node has taken over.")
        time.sleep(0.05)
    seconds = time.monotonic() - killed
    if weirmq(*session, "-L", other_url, "-C", BACKLOG, "-W", 120).stdout != lines:
        raise SystemExit("The backlog did not arrive whole and in order.")
    return f"Fail-over with {BACKLOG:,} messages of 256 B queued: a persistent publish after {seconds:.1f} s."


def measure(folder: Path, nodes: dict[str, tuple[str, int]]) -> None:
    owner = json.loads(weirmq("broker", "show", "--json", "--data-dir", folder / "node-1").stdout)["node"]
    other = next(name for name in nodes if name != owner)
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for scenario, figure in FIGURES.items():
        for name in [owner, other] * ROUNDS:
            before = sum(cpu_seconds(pid) for _, pid in nodes.values())
            result = bench([scenario, "-L", nodes[name][0], "--seconds", 3], is_pinned=False)
            used = sum(cpu_seconds(pid) for _, pid in nodes.values()) - before
            values[f"`{scenario}`, `{figure}`"][name].append(result[figure])
            if scenario in ("pairs-q1", "large"):
                values[f"`{scenario}`, for each CPU-second of the nodes"][name].append(
                    result["delivered"] / used
                )
    print(
        table(
            ["Row", "At the owner", "Relayed"],
            [[title, *map(rounded, found.values())] for title, found in values.items()],
        )
    )
    print(f"\n{fail_over(*nodes[owner], nodes[other][0])}")


def main() -> None:
    env = {**os.environ, "WEIRMQ": weirmq_binary(), "PORT_SHIFT": str(PORT_SHIFT)}
    with (
        scratch() as folder,
        subprocess.Popen(
            [ROOT / "scripts/try-cluster", folder], env=env, stdout=subprocess.PIPE, text=True
        ) as script,
    ):
        try:
            nodes = {}
            for line in script.stdout or []:
                if found := re.match(r"(node-\d) +(\S+) .*? process (\d+)", line):
                    nodes[found[1]] = (found[2], int(found[3]))
                elif line.startswith("Ready."):
                    return measure(folder, nodes)
            raise SystemExit("The cluster did not start.")
        finally:
            script.terminate()


if __name__ == "__main__":
    main()
