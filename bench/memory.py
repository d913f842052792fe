#!/usr/bin/env python3
"""Measures what offline sessions, retained messages and idle brokers cost."""

import argparse
import socket
import time
from pathlib import Path

from packets import connect, packet, publish, receive, subscribe
from servers import Running, apply, cpu_seconds, one_worker

SESSIONS = 100_000
RETAINED = 1_000_000
BROKERS = 10_000
BATCH = 500


def resident_bytes(server: Running) -> int:
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS:")) * 1024


def open_socket(server: Running, first: bytes, number: int = 0) -> socket.socket:
    """Sources differ, so that neither the limit for one address nor the supply of ports is reached."""
    sock = socket.create_connection(
        ("127.0.0.1", server.ports["port"]), 30, (f"127.0.1.{1 + number % 200}", 0)
    )
    sock.settimeout(None)
    sock.sendall(first)
    return sock


def visit_all(server: Running, visits: list[bytes]) -> None:
    """Each is a CONNECT and one packet that is answered."""
    for start in range(0, len(visits), 100):
        for sock in [
            open_socket(server, visit, n) for n, visit in enumerate(visits[start : start + 100], start)
        ]:
            with sock:
                if code := receive(sock)[1]:
                    raise SystemExit(f"A client was refused with {code:#x}.")
                receive(sock)
                sock.sendall(packet(0xE0))


def offline_sessions(server: Running) -> None:
    before = resident_bytes(server)
    filters = {f"device-{n}": f"devices/{n}/commands" for n in range(SESSIONS)}
    visit_all(
        server, [connect(name, is_persistent=True) + subscribe([one], 1) for name, one in filters.items()]
    )
    print(f"Each of {SESSIONS:,} offline sessions: {(resident_bytes(server) - before) / SESSIONS:,.0f} B")


def retained_messages(server: Running) -> None:
    before = resident_bytes(server)
    with open_socket(server, connect("filler")) as sock:
        receive(sock)
        for start in range(0, RETAINED, BATCH):
            topics = (
                f"site{n // 10_000}/line{n // 100 % 100}/device{n % 100}/state"
                for n in range(start, start + BATCH)
            )
            sock.sendall(b"".join(publish(topic, bytes(1000), retain=True) for topic in topics))
        sock.sendall(publish("zone/end", b"x", 1, retain=True))
        receive(sock)
        each = (resident_bytes(server) - before) / RETAINED
        print(f"Each of {RETAINED:,} retained messages of 1,000 B: {each:,.0f} B")
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        began = time.monotonic()
        # The second replay begins when the first has ended.
        sock.sendall(subscribe(["+/+/+/x", "zone/end"]))
        receive(sock)
        receive(sock)
        print(f"A search for +/+/+/x, which matches none: {(time.monotonic() - began) * 1000:.0f} ms")


def idle_brokers(server: Running) -> None:
    before = resident_bytes(server)
    made = apply(server, "".join(f"[brokers.b{n}.credentials.device]\n" for n in range(BROKERS)))
    print(
        f"Each of {BROKERS:,} brokers with a credential: {(resident_bytes(server) - before) / BROKERS:,.0f} B"
    )
    logins = [connect("a", f"device@{one['broker']}", one["password"]) for one in made if "password" in one]
    visit_all(server, [login + subscribe(["t"]) for login in logins])
    print(f"Once each has had a client: {(resident_bytes(server) - before) / BROKERS:,.0f} B")
    cpu_before = cpu_seconds(server.process)
    time.sleep(10)
    print(f"While all are idle: {(cpu_seconds(server.process) - cpu_before) * 10:.1f}% of a core")


def main() -> None:
    parts = {part.__name__: part for part in (offline_sessions, retained_messages, idle_brokers)}
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="WEIRMQ names a binary to use in place of a fresh build."
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    for name in parser.parse_args().only:
        with one_worker() as server:
            parts[name](server)


if __name__ == "__main__":
    main()
