#!/usr/bin/env python3
"""Measures the bridge against Mosquitto's, the PostgreSQL sink against COPY, and the memory of a backlog."""

import argparse
import json
import os
import re
import shlex
import shutil
import socket
import statistics
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

from packets import field, packet, receive
from servers import CORES, ROOT, Broker, Running, rounded, running, table, weirmq_binary

TOPIC = "sensors/kitchen"
PAYLOAD = b'{"celsius": 21.5, "humidity": 64, "battery": 87, "signal": -71}'
BRIDGED = 200_000
ROWS = 500_000
BACKLOG = 1_000_000


def weirmq() -> Broker:
    command = f"{shlex.quote(weirmq_binary())} serve --config $config --workers 1"
    return Broker("WeirMQ", command, (ROOT / "bench/weirmq.toml").read_text())


def mosquitto(extra: str = "") -> Broker:
    program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        raise SystemExit("Install Mosquitto, such as with `apt install mosquitto`.")
    return Broker(
        "Mosquitto", f"{program} -c $config", f"{(ROOT / 'bench/mosquitto.conf').read_text()}\n{extra}"
    )


def connector(server: Running, verb: str, *flags: str) -> dict[str, Any]:
    command = [weirmq_binary(), "connector", verb, "bench", *flags, "--json"]
    answer: dict[str, Any] = json.loads(subprocess.check_output(command, cwd=server.folder))
    return answer


def client(server: Running) -> socket.socket:
    """It speaks MQTT 3.1.1, which sets no limit on the messages that it has in flight."""
    sock = socket.create_connection(("127.0.0.1", server.ports["port"]), 60)
    sock.sendall(packet(0x10, field("MQTT"), b"\4\2\0\0", field("")))
    receive(sock)
    return sock


def skip(sock: socket.socket, count: int) -> None:
    while count > 0:
        received = sock.recv(min(count, 1 << 20))
        if not received:
            raise SystemExit("A broker has closed the connection.")
        count -= len(received)


def publish_many(server: Running, count: int, payload: bytes = PAYLOAD) -> None:
    """At QoS 1. It returns once all have been acknowledged."""
    run = b"".join(
        packet(0x32, field(TOPIC), number.to_bytes(2, "big"), payload) for number in range(1, 50_001)
    )
    with client(server) as sock:
        reader = threading.Thread(target=skip, args=[sock, 4 * count])
        reader.start()
        for _ in range(count // 50_000):
            sock.sendall(run)
        reader.join()


def through_bridge(edge: Running, central: Running) -> float:
    """Messages a second, from the first publish at the edge until a subscriber at the centre has the last."""
    with client(central) as subscriber:
        subscriber.sendall(packet(0x82, b"\0\1", field(TOPIC), b"\0"))
        receive(subscriber)
        # For the bridge to connect.
        time.sleep(1)
        began = time.monotonic()
        publisher = threading.Thread(target=publish_many, args=[edge, BRIDGED])
        publisher.start()
        skip(subscriber, BRIDGED * len(packet(0x30, field(TOPIC), PAYLOAD)))
        publisher.join()
        return BRIDGED / (time.monotonic() - began)


def bridge_rates(centre: Broker, protocol: str) -> tuple[float, float]:
    with running(centre, len(CORES)) as central, running(weirmq(), len(CORES)) as edge:
        url = f"mqtt://127.0.0.1:{central.ports['port']}"
        connector(edge, "set", "mqtt", "--url", url, "--out", TOPIC, "--protocol", protocol)
        own = through_bridge(edge, central)
    with running(centre, len(CORES)) as central:
        version = {"5": "mqttv50", "3.1.1": "mqttv311"}[protocol]
        bridge = f"connection bench\naddress 127.0.0.1:{central.ports['port']}\ntopic {TOPIC} out 1\n"
        # On 3.1.1, both then have the same window.
        bridge += f"bridge_protocol_version {version}\nmax_inflight_messages 100\n"
        with running(mosquitto(bridge), len(CORES)) as edge:
            return own, through_bridge(edge, central)


def bridge(args: argparse.Namespace) -> None:
    rows = []
    for centre in (mosquitto(), weirmq()):
        for protocol in ("5", "3.1.1"):
            runs = [bridge_rates(centre, protocol) for _ in range(args.rounds)]
            ratio = statistics.median(own / theirs for own, theirs in runs)
            rates = [rounded([run[side] for run in runs]) for side in (0, 1)]
            rows.append([f"{centre.name}, MQTT {protocol}", *rates, f"{ratio:.2f}"])
    print(table(["Far broker", "WeirMQ's bridge", "Mosquitto's", "Ratio"], rows))


def seconds_to_drain(server: Running) -> float:
    began = time.monotonic()
    connector(server, "resume")
    while (shown := connector(server, "show"))["queued"]:
        if shown["last_error"] or shown["dead_letters"]:
            raise SystemExit(f"The connector has failed: {shown['findings']}")
        time.sleep(0.1)
    return time.monotonic() - began


def fill_queue(server: Running, url: str, count: int, payload: bytes) -> None:
    connector(server, "set", "postgres", "--url", url, "--filter", TOPIC, "--table", "weirmq_bench")
    connector(server, "pause")
    publish_many(server, count, payload)


def psql(url: str, command: str) -> str:
    return subprocess.check_output(["psql", "-qAtX", url, "-c", command], text=True)


def postgres(args: argparse.Namespace) -> None:
    runs = []
    for _ in range(args.rounds):
        psql(args.postgres, "DROP TABLE IF EXISTS weirmq_bench")
        with running(weirmq(), len(CORES)) as server:
            fill_queue(server, args.postgres, ROWS, PAYLOAD)
            own = ROWS / seconds_to_drain(server)
            if int(psql(args.postgres, "SELECT count(*) FROM weirmq_bench")) != ROWS:
                raise SystemExit("Rows are missing.")
            psql(args.postgres, f"\\copy weirmq_bench TO {server.folder}/rows")
            psql(args.postgres, "TRUNCATE weirmq_bench")
            began = time.monotonic()
            psql(args.postgres, f"\\copy weirmq_bench FROM {server.folder}/rows")
            runs.append((own, ROWS / (time.monotonic() - began)))
    psql(args.postgres, "DROP TABLE weirmq_bench")
    ratio = statistics.median(own / copy for own, copy in runs)
    own_rate, copy_rate = (rounded([run[side] for run in runs]) for side in (0, 1))
    print(f"Rows a second: {own_rate} by the sink, {copy_rate} by COPY, a ratio of {ratio:.2f}")


def mebibytes(server: Running, name: str) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(rf"{name}:\s*(\d+)", status)[0]) / 1024


def backlog(args: argparse.Namespace) -> None:
    with running(weirmq(), len(CORES)) as server:
        before = mebibytes(server, "VmRSS")
        fill_queue(server, args.postgres, BACKLOG, PAYLOAD.ljust(256))
        queued = mebibytes(server, "VmRSS") - before
        seconds_to_drain(server)
        peak = mebibytes(server, "VmHWM") - before
    psql(args.postgres, "DROP TABLE weirmq_bench")
    print(f"{BACKLOG:,} messages of 256 B: {queued:.0f} MiB more when queued, and {peak:.0f} MiB at most")


def main() -> None:
    parts = {part.__name__: part for part in (bridge, postgres, backlog)}
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="WEIRMQ names a binary to use in place of a fresh build."
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--postgres", metavar="URL", help="a database, in which it uses the table weirmq_bench"
    )
    args = parser.parse_args()
    if not args.postgres and set(args.only) != {"bridge"}:
        parser.error("give --postgres, or --only bridge")
    for name in args.only:
        parts[name](args)


if __name__ == "__main__":
    main()
