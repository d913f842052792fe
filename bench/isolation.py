#!/usr/bin/env python3
"""Measures what each expensive workload of one broker does to a quiet broker on the same worker."""

import argparse
import dataclasses
import multiprocessing
import os
import shlex
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from packets import publish, receive
from servers import CORES, ROOT, Broker, running, table, weirmq_binary
from workloads import EXPENSIVE_RULES, WORKLOADS, Tenant, access_rules

PAUSE_SECONDS = 0.002
SETUP_SECONDS = 120
# The allowed increase of each field of `Figures`, in milliseconds.
TARGETS = (1, 50, 20)


@dataclass(frozen=True)
class Figures:
    """In milliseconds."""

    round_trip_p99: float
    round_trip_max: float
    synced_p99: float


def timed(sock: socket.socket, packet: bytes) -> float:
    began = time.perf_counter()
    sock.sendall(packet)
    receive(sock)
    return (time.perf_counter() - began) * 1000


def p99(values: list[float]) -> float:
    return sorted(values)[len(values) * 99 // 100]


def probe(quiet: Tenant, seconds: float) -> Figures:
    """Times messages echoed to their publisher, and after every fifth a retained QoS 1 publish."""
    sock = quiet.client("probe", ["echo"])
    round_trips: list[float] = []
    synced = []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        round_trips.append(timed(sock, publish("echo", b"x")))
        if len(round_trips) % 5 == 1:
            synced.append(timed(sock, publish("state", b"on", 1, retain=True)))
        time.sleep(PAUSE_SECONDS)
    return Figures(p99(round_trips), max(round_trips), p99(synced))


def generate(workload: Callable[[Tenant], None], tenant: Tenant) -> None:
    # The load generator shares a core with the probe, and must not be what delays it.
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    workload(tenant)


def measure(workload: Callable[[Tenant], None], seconds: float) -> tuple[Figures, Figures]:
    """The quiet broker's figures alone, and while the workload runs."""
    command = f"{shlex.quote(weirmq_binary())} serve --config $config --workers 1"
    with running(Broker("WeirMQ", command, (ROOT / "bench/weirmq.toml").read_text()), len(CORES)) as server:
        port = server.ports["port"]
        rules = EXPENSIVE_RULES if workload is access_rules else []
        quiet = Tenant.create("quiet", server.folder, port)
        noisy = Tenant.create("noisy", server.folder, port, rules)
        alone = probe(quiet, seconds)
        context = multiprocessing.get_context("fork")
        started = context.Event()
        load = context.Process(
            target=generate, args=[workload, dataclasses.replace(noisy, on_start=started.set)]
        )
        load.start()
        try:
            has_started = started.wait(SETUP_SECONDS)
            beside = probe(quiet, seconds)
            if not (has_started and load.is_alive()):
                raise SystemExit(f"The workload {workload.__name__} has failed.")
            return alone, beside
        finally:
            load.kill()
            load.join()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="WEIRMQ names a binary to use in place of a fresh build."
    )
    parser.add_argument("--only", nargs="+", choices=[one.__name__ for one in WORKLOADS], metavar="WORKLOAD")
    parser.add_argument("--seconds", type=float, default=8)
    args = parser.parse_args()
    lines = []
    missed = []
    for workload in [one for one in WORKLOADS if not args.only or one.__name__ in args.only]:
        print(f"Measuring {workload.__name__}", file=sys.stderr)
        alone, beside = map(dataclasses.astuple, measure(workload, args.seconds))
        pairs = list(zip(alone, beside, strict=True))
        lines.append([f"`{workload.__name__}`", *(f"{before:.1f} to {after:.1f}" for before, after in pairs)])
        if any(after - before > target for (before, after), target in zip(pairs, TARGETS, strict=True)):
            missed.append(workload.__name__)
    print(table(["Workload", "Round trip, p99", "Round trip, longest", "Synced PUBACK, p99"], lines))
    if missed:
        raise SystemExit(f"Over a target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
