#!/usr/bin/env python3
"""Measures three nodes and three NATS servers on this machine."""

import argparse
import os
import signal
import statistics
import subprocess
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from local_cluster import (
    NUMBERS,
    LocalCluster,
    resident_bytes,
    running_cluster,
    wait_until,
    weirmq,
)
from servers import bench, cpu_seconds, rounded, table, weirmq_binary

ROUNDS = 3
FLEET = 15_000
BACKLOG = 1_000_000
NATS_FAILURES = 30
FIGURES = {
    "durable-q1": "msgs_per_s",
    "pairs-q1": "msgs_per_s",
    "fleet": "msgs_per_s",
    "large": "msgs_per_s",
    "latency": "latency_p50_us",
}


def throughput(cluster: LocalCluster) -> str:
    owner = cluster.owner()
    processes = [*cluster.nodes.values(), *cluster.nats.values()]
    values: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for scenario, figure in FIGURES.items():
        for node in [owner, (owner + 1) % 3] * ROUNDS:
            before = sum(map(cpu_seconds, processes))
            result = bench(
                [scenario, "-L", cluster.url(node), "--seconds", 3, "--warmup", 0], is_pinned=False
            )
            used = sum(map(cpu_seconds, processes)) - before
            values[f"`{scenario}`, `{figure}`"][node].append(result[figure])
            if scenario != "latency":
                values[f"`{scenario}`, for each CPU-second"][node].append(result["delivered"] / used)
    rows = [[title, *map(rounded, found.values())] for title, found in values.items()]
    return table(["Row", "At the owner", "Relayed"], rows)


def fleet(cluster: LocalCluster) -> str:
    number = cluster.owner()
    owner, entry = cluster.nodes[number], cluster.nodes[(number + 1) % 3]
    before = [resident_bytes(owner), resident_bytes(entry)]
    flags = ["idle", "--subscribers", FLEET, "--seconds", 10, "-L", cluster.url((number + 1) % 3)]
    with ThreadPoolExecutor() as pool:
        load = pool.submit(bench, flags, False)
        wait_until(
            lambda: load.done() or cluster.ask_node(number, "status")["connections"] >= FLEET, "all connect"
        )
        time.sleep(3)
        descriptors = len(os.listdir(f"/proc/{owner.pid}/fd"))
        on_owner, on_entry = resident_bytes(owner) - before[0], resident_bytes(entry) - before[1]
        load.result()
    return (
        f"With {FLEET:,} relayed clients the owner has {descriptors} descriptors in all. Each client takes "
        f"{on_owner // FLEET:,} B there, and {on_entry // FLEET:,} B on the node that it connects to."
    )


def nats_failures(cluster: LocalCluster) -> str:
    """Kills and freezes a server by turns, two times in three the one that leads the leases, until every
    stream has a leader and each node has acknowledged a persistent publish."""

    def subscribe(node: int) -> subprocess.Popen[str]:
        session = ["-t", "probe", "-q", "1", "-i", f"watcher-{node}", "-c"]
        command = [weirmq_binary(), "sub", "-L", cluster.url(node), *session]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, text=True)

    def probe(node: int) -> bool:
        return not weirmq("pub", "-L", cluster.url(node), "-t", "probe", "-m", "x", "-q", 1).returncode

    watchers = [subscribe(node) for node in NUMBERS]
    stalls = []
    try:
        wait_until(
            lambda: sum(cluster.ask_node(node, "status")["connections"] for node in NUMBERS) == 3,
            "all connect",
        )
        for turn in range(NATS_FAILURES):
            victim = (cluster.leader_of("WEIRMQ_LEASES") + (turn % 3 == 2)) % 3
            survivor, is_freeze = (victim + 1) % 3, turn % 2 == 1
            cluster.nats[victim].send_signal(signal.SIGSTOP if is_freeze else signal.SIGKILL)
            began = time.monotonic()

            def has_recovered(gone: str = f"nats-{victim + 1}", survivor: int = survivor) -> bool:
                leaders = [group.get("leader", gone) for group in cluster.stream_groups(survivor).values()]
                return gone not in leaders and all(map(probe, NUMBERS))

            wait_until(has_recovered, "NATS has new leaders")
            stalls.append(time.monotonic() - began)
            if is_freeze:
                cluster.nats[victim].send_signal(signal.SIGCONT)
            else:
                cluster.nats[victim].wait()
                cluster.start_nats(victim)
            wait_until(cluster.is_healthy, "the server has caught up")
        # `weirmq sub` exits when it is disconnected.
        dropped = sum(watcher.poll() is not None for watcher in watchers)
    finally:
        for watcher in watchers:
            watcher.kill()
    logs = "".join(cluster.file(number, "node.log").read_text() for number in NUMBERS)
    return (
        f"{NATS_FAILURES} kills and freezes of one NATS server have disconnected {dropped} clients, "
        f"paused a node {logs.count('lease is overdue')} times, and stopped "
        f"{logs.count('has stopped here')} partitions. All streams worked again after "
        f"{statistics.median(stalls):.1f} s in the median, and {max(stalls):.1f} s at most."
    )


def failover(cluster: LocalCluster) -> str:
    owner = cluster.owner()
    owner_url, other_url = cluster.url(owner), cluster.url((owner + 1) % 3)
    session = ("sub", "-t", "backlog", "-q", 1, "-i", "away", "-c")
    weirmq(*session, "-L", owner_url, "-W", 1)
    lines = "".join(f"{number:0256}\n" for number in range(BACKLOG))
    weirmq("pub", "-L", owner_url, "-t", "backlog", "-q", 1, "-l", stdin=lines).check_returncode()
    cluster.nodes[owner].kill()
    killed = time.monotonic()
    probe = ("pub", "-L", other_url, "-t", "probe", "-m", "x", "-q", 1, "-r")
    wait_until(lambda: not weirmq(*probe).returncode, "a node has taken over")
    seconds = time.monotonic() - killed
    if weirmq(*session, "-L", other_url, "-C", BACKLOG, "-W", 300).stdout != lines:
        raise SystemExit("The backlog did not arrive whole and in order.")
    return f"Fail-over with {BACKLOG:,} messages of 256 B queued: a persistent publish after {seconds:.1f} s."


def main() -> None:
    parts = {part.__name__: part for part in (throughput, fleet, failover, nats_failures)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; by default all")
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    for name in names:
        with running_cluster() as cluster:
            print(parts[name](cluster), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
