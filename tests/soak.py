"""Slow, stalled and malformed clients for a long time, in brokers with connectors and authenticators."""

import collections
import contextlib
import gc
import os
import random
import statistics
import threading
import time

import jwt
import pytest
import websocket
from harness.connectors import Connector
from harness.raw import PUBACK, PUBCOMP, PUBLISH, PUBREC, PUBREL, Raw, ack, connect, packet, publish
from harness.server import eventually

SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", 20))
BROKERS = [f"b{number}" for number in range(50)]
CONFIG = """
[per_address]
connections_per_minute = "unlimited"
failed_logins_per_minute = "unlimited"
[plans.soak]
max_queued_messages = 500
queue_full = "drop-oldest"
max_session_expiry = "60s"
max_storage = "8 MiB"
"""
SECRET = "thirty-two bytes or more, as HS256 wants"
FILTERS = ["#", "t/+/1", "t/3/#", "$share/g/t/#"]


class Workload:
    def __init__(self, server, receiver):
        self.server = server
        self.receiver = receiver
        self.connectors = {}
        # Only the latest request is kept. One in fifty fails, be it a login or a batch of messages.
        receiver.requests = collections.deque(maxlen=1)
        receiver.answer = lambda _request: 503 if random.random() < 0.02 else 200
        self.far_side = server.api.broker("far")
        self.done = collections.Counter()
        self.stalled = collections.deque()
        self.logins = {name: self.make_broker(name) for name in BROKERS}

    def make_broker(self, name):
        """Of every ten, one has tokens, one a hook, one an HTTP connector and one a bridge. Gives a login."""
        login = self.server.api.broker(name, "soak")
        authenticator = f"/brokers/{name}/authenticators/devices"
        kind = BROKERS.index(name) % 10
        if kind == 0:
            self.server.api.put(authenticator, type="jwt", secret=SECRET)
            token = jwt.encode({"sub": "device", "exp": time.time() + SECONDS + 600}, SECRET)
            return {"username": f"device@{name}", "password": token}
        if kind == 1:
            self.server.api.put(authenticator, type="http", url=self.receiver.url)
            return {"username": f"device@{name}", "password": "for the hook"}
        if kind == 2:
            self.connectors[name] = Connector(
                self.server, broker=name, type="http", url=self.receiver.url, filter="t/#"
            )
        if kind == 3:
            far = {"url": f"mqtt://127.0.0.1:{self.server.port}", "client_id": name, **self.far_side}
            self.connectors[name] = Connector(
                self.server, broker=name, type="mqtt", out=[{"filter": "t/#"}], **far
            )
        return login

    def join(self, rng, client_id="", **kwargs):
        raw = Raw(self.server, rng.choice(["mqtt", "mqtt", "mqtt", "ws"]))
        if raw.try_connect(client_id, **self.logins[rng.choice(BROKERS)], **kwargs):
            raise ConnectionRefusedError
        raw.sock.settimeout(0.2)
        return raw

    def publishes(self, rng):
        raw = self.join(rng, will="t/will")
        expiring = b"\x02\0\0\0\x05"
        for number in range(1, 201):
            topic = f"t/{rng.randrange(10)}/{rng.randrange(10)}"
            size = rng.choice([10, 100, 100, 3000])
            extras = {"retain": rng.random() < 0.05, "properties": rng.choice([b"", expiring])}
            raw.send(publish(topic, b"x" * size, rng.randrange(3), number, **extras))
        self.acknowledge(raw, 100)
        raw.send(rng.choice([b"", packet(0xE0)])).close()

    def reconnects(self, rng):
        raw = self.join(rng, f"device{rng.randrange(6)}", persistent=rng.random() < 0.9)
        self.subscribe(raw, rng)
        self.acknowledge(raw, rng.randrange(1000))
        raw.close()

    def reads_slowly(self, rng):
        raw = self.join(rng, f"slow{rng.randrange(2)}", persistent=True, receive_maximum=2)
        self.subscribe(raw, rng)
        self.acknowledge(raw, 50, pause=0.05)
        raw.close()

    def stalls(self, rng):
        self.stalled.append(self.subscribe(self.join(rng, keep_alive=rng.choice([0, 10])), rng))
        if len(self.stalled) > 200:
            self.stalled.popleft().close()
        time.sleep(0.2)

    def sends_corrupt_packets(self, rng):
        login = self.logins[rng.choice(BROKERS)]
        valid = connect(f"odd{rng.random()}", will="t/will", **login) + publish("t/1/1", b"x" * 30, 1) * 3
        broken = bytes(rng.randrange(256) if rng.random() < 0.02 else byte for byte in valid)
        raw = Raw(self.server).send(broken[: rng.randrange(len(broken) * 2)])
        time.sleep(0.01)
        raw.close()

    def replaces_a_broker(self, rng):
        time.sleep(10)
        self.server.api.delete(f"/brokers/{(name := rng.choice(BROKERS[:5]))}")
        self.logins[name] = self.make_broker(name)

    def subscribe(self, raw, rng):
        name = rng.choice(FILTERS).encode()
        return raw.send(
            packet(0x82, b"\0\1\0", len(name).to_bytes(2, "big"), name, bytes([rng.randrange(3)]))
        )

    def acknowledge(self, raw, count, pause=0):
        with contextlib.suppress(TimeoutError):
            for _ in range(count):
                first, body = raw.receive()
                at = 2 + int.from_bytes(body[:2], "big") if first >> 4 == PUBLISH else 0
                replies = {PUBLISH: [None, PUBACK, PUBREC][first >> 1 & 3], PUBREC: PUBREL, PUBREL: PUBCOMP}
                kind = replies.get(first >> 4)
                if kind:
                    raw.send(ack(kind, int.from_bytes(body[at : at + 2], "big")))
                    time.sleep(pause)

    def repeat(self, behaviour, seed, until):
        rng = random.Random(seed)
        while time.monotonic() < until:
            # The server may end any connection: for a takeover, a deleted broker or a broken packet.
            with contextlib.suppress(OSError, EOFError, websocket.WebSocketException):
                behaviour(rng)
                self.done[behaviour.__name__] += 1


def folder_bytes(folder):
    sizes = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            sizes += path.stat().st_size
    return sizes


@pytest.mark.timeout(SECONDS + 300)
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_memory_and_disk_level_off_and_the_ledger_balances(serve_config, receiver):
    server = serve_config(CONFIG, schemes=["mqtt", "ws"])
    workload = Workload(server, receiver)
    until = time.monotonic() + SECONDS
    samples = []
    files = server.open_files()
    behaviours = [workload.publishes] * 2 + [workload.reconnects] * 6 + [workload.reads_slowly] * 6
    behaviours += [workload.stalls, workload.sends_corrupt_packets, workload.replaces_a_broker]
    threads = [
        threading.Thread(target=workload.repeat, args=(behaviour, seed, until))
        for seed, behaviour in enumerate(behaviours)
    ]
    for thread in threads:
        thread.start()
    while time.monotonic() < until:
        time.sleep(1)
        samples.append((server.status("VmRSS") / 1024, folder_bytes(server.data) / 2**20))
    for thread in threads:
        thread.join()
    quarters = [samples[len(samples) * part // 4 : len(samples) * (part + 1) // 4] for part in range(4)]
    memory, disk = (
        [round(statistics.mean(one[kind] for one in part)) for part in quarters] for kind in (0, 1)
    )
    ledgers = [server.api.get(f"/brokers/{name}/ledger") for name in BROKERS]
    print(f"\nMiB by quarter: memory {memory}, disk {disk}")
    print(f"Copies routed: {sum(one['routed'] for one in ledgers):,}")
    print(dict(workload.done))
    sent = {name: connector.get()["delivered"] for name, connector in workload.connectors.items()}
    print(f"Delivered by connectors: {sum(sent.values()):,}")
    assert all(count > 0 for name, count in sent.items() if name not in BROKERS[:5])
    assert all(one["routed"] > 0 for one in ledgers[5:])

    def balances(name):
        ledger = server.api.get(f"/brokers/{name}/ledger")
        return ledger["routed"] == ledger["delivered"] + ledger["pending"] + sum(ledger["dropped"].values())

    for raw in workload.stalled:
        raw.close()
    # A WebSocket client that failed with an error closes its socket only when it is garbage-collected.
    gc.collect()
    eventually(lambda: all(map(balances, BROKERS)))
    eventually(lambda: server.open_files() < files + 10 + 4 * len(sent))
    assert all(workload.done[behaviour.__name__] for behaviour in behaviours)
    assert memory[3] <= 1.1 * memory[2] and disk[3] <= 1.2 * disk[2]
