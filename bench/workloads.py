"""Expensive workloads that a tenant on the plan `serverless` can produce. Each runs until it is killed."""

import itertools
import json
import select
import socket
import subprocess
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from packets import PING, connect, field, publish, receive, subscribe, unsubscribe
from servers import weirmq_binary

LARGE = bytes((4 << 20) - 100)


@dataclass(frozen=True)
class Tenant:
    port: int
    username: str
    password: str
    # Called once the workload has been set up.
    on_start: Callable[[], None] = lambda: None

    @classmethod
    def create(cls, name: str, folder: Path, port: int, rules: Iterable[str] = ()) -> "Tenant":
        def run(*words: str) -> bytes:
            return subprocess.check_output([weirmq_binary(), *words, "--json"], cwd=folder)

        run("broker", "create", name, "--plan", "serverless")
        created = json.loads(run("credential", "create", "-b", name, *(f"--rule={rule}" for rule in rules)))
        return cls(port, created["username"], created["password"])

    def client(
        self, client_id: str, filters: Iterable[str] = (), qos: int = 0, is_persistent: bool = False
    ) -> socket.socket:
        sock = socket.create_connection(("127.0.0.1", self.port))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.sendall(connect(client_id, self.username, self.password, is_persistent))
        if code := receive(sock)[1]:
            raise SystemExit(f"The client {client_id} was refused with {code:#x}.")
        if filters := list(filters):
            sock.sendall(subscribe(filters, qos))
            receive(sock)
        return sock

    def flood(self, packets: bytes, readers: Iterable[socket.socket] = (), writers: int = 2) -> None:
        """Sends the packets over and over as fast as the server takes them, and discards all input."""
        socks = [self.client(f"writer-{number}") for number in range(writers)]
        threading.Thread(target=discard, args=[[*socks, *readers]], daemon=True).start()
        self.on_start()
        for sock in itertools.cycle(socks):
            sock.sendall(packets)


def discard(socks: list[socket.socket]) -> None:
    buffer = bytearray(1 << 20)
    while socks:
        for sock in select.select(socks, [], [])[0]:
            if not sock.recv_into(buffer):
                socks.remove(sock)


def deep_filters(first: int) -> list[str]:
    """Filters that a match of the topic `a/a/...` must follow to their last level."""
    mixed = (
        ["a" if number >> bit & 1 else "+" for bit in range(14)] for number in range(first, first + 1000)
    )
    return ["/".join(["+", *levels, *["a"] * 112, "z"]) for levels in mixed]


def deep_searches(tenant: Tenant) -> None:
    readers = [tenant.client(f"reader-{number}", deep_filters(number * 1000)) for number in range(8)]
    tenant.flood(b"".join(publish(f"{number}/{'a/' * 126}y", b"x") for number in range(2)), readers)


def fan_out(tenant: Tenant) -> None:
    readers = [tenant.client(f"reader-{number}", ["t"]) for number in range(97)]
    tenant.flood(publish("t", bytes(1000)) * 50, readers)


def offline_fan_out(tenant: Tenant) -> None:
    for number in range(197):
        tenant.client(f"away-{number}", ["t"], 1, is_persistent=True).close()
    tenant.flood(publish("t", b"x", 1) * 50)


def shared_groups(tenant: Tenant) -> None:
    readers = [tenant.client(f"member-{k}", (f"$share/g{k}-{n}/t" for n in range(1000))) for k in range(10)]
    tenant.flood(publish("t", b"x") * 50, readers)


def large_messages(tenant: Tenant) -> None:
    tenant.flood(publish("t", LARGE), [tenant.client(f"reader-{number}", ["t"]) for number in range(4)])


def large_stored_messages(tenant: Tenant) -> None:
    tenant.flood(publish("t", LARGE, 1, retain=True))


def many_properties(tenant: Tenant) -> None:
    properties = (b"\x26" + field("k") + field("v")) * 590_000
    tenant.flood(publish("t", b"x", properties=properties), [tenant.client("reader", ["t"])])


def retained_scans(tenant: Tenant) -> None:
    writers = [tenant.client(f"filler-{number}") for number in range(2)]
    for number, sock in enumerate(writers):
        sock.sendall(b"".join(publish(f"{n}/{number}/c/d", b"x", retain=True) for n in range(4999)))
        sock.sendall(publish("done", b"x", 1))
    for sock in writers:
        receive(sock)
    tenant.flood(subscribe(f"+/+/+/x{number}" for number in range(1000)))


def subscription_churn(tenant: Tenant) -> None:
    tenant.flood(subscribe(deep_filters(0)) + unsubscribe(deep_filters(0)))


def session_churn(tenant: Tenant) -> None:
    filters = deep_filters(0)
    tenant.on_start()
    while True:
        tenant.client("device", filters, 1, is_persistent=True).close()


def access_rules(tenant: Tenant) -> None:
    readers = [tenant.client(f"reader-{number}", ["#"]) for number in range(97)]
    tenant.flood(publish("a/" * 120 + "y", b"x") * 50, readers)


def pings(tenant: Tenant) -> None:
    tenant.flood(PING * 10_000, writers=20)


# The ACL for `access_rules`. Each deny rule fails to match only at its last level.
EXPENSIVE_RULES = [f"deny all {'+/' * 120}x{number}" for number in range(255)] + ["allow all #"]

WORKLOADS: list[Callable[[Tenant], None]] = [
    deep_searches,
    fan_out,
    offline_fan_out,
    shared_groups,
    large_messages,
    large_stored_messages,
    many_properties,
    retained_scans,
    subscription_churn,
    session_churn,
    access_rules,
    pings,
]
