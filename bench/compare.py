#!/usr/bin/env python3
"""Compares WeirMQ with Mosquitto and other installed brokers. It draws docs/performance.svg."""

import argparse
import json
import shlex
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import chart
from servers import CORES, ROOT, Broker, Result, Running, bench, rounded, running, table, weirmq_binary

RATE = "msgs_per_cpu_s"
AT_SET_RATE = ("msgs_per_s", "cpu_percent", "latency_mean_us", "latency_p99_us")
RECONNECTS = ("reconnects_per_s", "reconnects_per_cpu_s")
# Only the last rule matches the traffic.
RULES = [f"deny all other{number}/+/%c/#" for number in range(9)] + ["allow all +/+/data"]


@dataclass(frozen=True)
class Row:
    name: str
    scenario: str
    figures: tuple[str, ...] = (RATE,)
    scheme: str = "mqtt"
    threads: int = 1
    has_rules: bool = False
    flags: str = ""


BASIC_SCENARIOS = "pairs-q0 pairs-q1 pairs-q2 fanout fanin-shared wildcards fleet large durable-q1"
ROWS = [
    *(Row(name, name) for name in BASIC_SCENARIOS.split()),
    Row("durable-devices", "durable-q1", flags="--publishers 2000 --window 1"),
    Row("churn", "churn", (RATE, "subscriptions_per_s")),
    Row("tls", "pairs-q1", scheme="mqtts"),
    Row("websocket", "pairs-q1", scheme="ws"),
    Row("two-workers", "pairs-q1", threads=2),
    Row("ten-rules", "pairs-q1", has_rules=True),
    Row("latency", "latency", ("latency_p50_us", "latency_p99_us")),
    Row("idle", "idle", ("rss_bytes_per_connection",)),
    # With more at once, Mosquitto's listen backlog overflows, and the run measures the kernel's retries.
    Row("reconnect", "reconnect", RECONNECTS, "mqtts", flags="--window 64"),
    Row("reconnect-no-resume", "reconnect", RECONNECTS, "mqtts", flags="--window 64 --no-resume"),
    *(Row(name, name, AT_SET_RATE) for name in ["suite-fanout", "suite-pairs", "suite-fanin"]),
]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="WEIRMQ names a binary to use in place of a fresh build."
    )
    parser.add_argument(
        "--peer",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND", "CONFIG"),
        help="another broker, which must stay in the foreground. See bench/flashmq.conf",
    )
    parser.add_argument(
        "--only", nargs="+", choices=[row.name for row in ROWS], metavar="ROW", help="draws no chart"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draws the chart there")
    return parser.parse_args()


def brokers(args: argparse.Namespace) -> list[Broker]:
    mosquitto = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")
    if not mosquitto:
        raise SystemExit("Install Mosquitto, such as with `apt install mosquitto`.")
    listed = [
        ("WeirMQ", f"{shlex.quote(weirmq_binary())} serve --config $config", ROOT / "bench/weirmq.toml"),
        ("Mosquitto", f"{mosquitto} -c $config", ROOT / "bench/mosquitto.conf"),
        *args.peer,
    ]
    return [Broker(name, command, Path(config).read_text()) for name, command, config in listed]


def can_run(broker: Broker, row: Row) -> bool:
    needs = {"$tls_port": row.scheme == "mqtts", "$ws_port": row.scheme == "ws", "$threads": row.threads > 1}
    is_set_up = all(name in broker.config + broker.command for name, is_needed in needs.items() if is_needed)
    return is_set_up and (broker.name == "WeirMQ" or not row.has_rules)


def login(server: Running) -> list[str]:
    rules = [word for rule in RULES for word in ("--rule", rule)]
    created = json.loads(
        subprocess.check_output(
            [weirmq_binary(), "credential", "create", "--json", "--no-pin", *rules], cwd=server.folder
        )
    )
    return ["-u", created["username"], "-P", created["password"]]


def measure(broker: Broker, row: Row, seconds: float) -> Result:
    with running(broker, row.threads) as server:
        port = server.ports[{"mqtt": "port", "mqtts": "tls_port", "ws": "ws_port"}[row.scheme]]
        flags = [
            row.scenario,
            "-L",
            f"{row.scheme}://127.0.0.1:{port}",
            "--pid",
            server.process.pid,
            "--seconds",
            seconds,
            *row.flags.split(),
        ]
        flags += ["--cafile", server.folder / "cert.pem"] if row.scheme == "mqtts" else []
        return bench([*flags, *(login(server) if row.has_rules else [])])


def main() -> None:
    args = parse_args()
    if len(CORES) < 2:
        raise SystemExit("The broker and the load generator need a core each.")
    all_brokers = brokers(args)
    rows = [row for row in ROWS if not args.only or row.name in args.only]
    values: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        print(f"Measuring {row.name}", file=sys.stderr)
        for broker in [broker for broker in all_brokers if can_run(broker, row)] * args.rounds:
            result = measure(broker, row, args.seconds)
            for figure in row.figures:
                if result[figure] is None:
                    raise SystemExit(f"{broker.name} did nothing in {row.name}. Raise --seconds.")
                values[row.name, figure][broker.name].append(result[figure])

    names = [broker.name for broker in all_brokers]
    lines = []
    for (name, figure), found in values.items():
        ours = statistics.median(found["WeirMQ"])
        cells = [rounded(found[one]) if one in found else "" for one in names]
        ratios = [f"{ours / statistics.median(found[one]):.2f}" if one in found else "" for one in names[1:]]
        lines.append([f"`{name}`" + ("" if figure == RATE else f", `{figure}`"), *cells, *ratios])
    print(table(["Row", *names, *(f"Ratio to {one}" for one in names[1:])], lines))

    rates = {
        name: {one: statistics.median(found[one]) for one in found}
        for (name, figure), found in values.items()
        if figure == RATE
    }
    if path := args.chart or (None if args.only else ROOT / "docs/performance.svg"):
        path.write_text(chart.draw(names, {name: found for name, found in rates.items() if len(found) > 1}))


if __name__ == "__main__":
    main()
