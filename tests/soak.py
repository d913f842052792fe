"""Awkward clients across many brokers for a long time. See docs/testing.md."""

import collections
import contextlib
import gc
import os
import random
import statistics
import threading
import time

import pytest
import websocket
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
FILTERS = ["#", "t/+/1", "t/3/#", "$share/g/t/#"]


class Crowd:
    def __init__(self, server):
        self.server, self.done, self.stalled = server, collections.Counter(), collections.deque()
        self.logins = {name: server.api.broker(name, "soak") for name in BROKERS}

    def join(self, choose, client_id="", **more):
        raw = Raw(self.server, choose.choice(["mqtt", "mqtt", "mqtt", "ws"]))
        if raw.attempt(client_id, **self.logins[choose.choice(BROKERS)], **more):
            raise ConnectionRefusedError
        raw.sock.settimeout(0.2)
        return raw

    def publishes(self, choose):
        raw = self.join(choose, will="t/will")
        expiring = b"\x02\0\0\0\x05"
        for number in range(1, 201):
            topic, size = (
                f"t/{choose.randrange(10)}/{choose.randrange(10)}",
                choose.choice([10, 100, 100, 3000]),
            )
            extras = {"retain": choose.random() < 0.05, "properties": choose.choice([b"", expiring])}
            raw.send(publish(topic, b"x" * size, choose.randrange(3), number, **extras))
        self.answer(raw, 100)
        raw.send(choose.choice([b"", packet(0xE0)])).close()

    def reconnects(self, choose):
        raw = self.join(choose, f"device{choose.randrange(6)}", lasting=choose.random() < 0.9)
        self.subscribe(raw, choose)
        self.answer(raw, choose.randrange(1000))
        raw.close()

    def dawdles(self, choose):
        raw = self.join(choose, f"slow{choose.randrange(2)}", lasting=True, receive_maximum=2)
        self.subscribe(raw, choose)
        self.answer(raw, 50, pause=0.05)
        raw.close()

    def stalls(self, choose):
        self.stalled.append(self.subscribe(self.join(choose, keep_alive=choose.choice([0, 10])), choose))
        if len(self.stalled) > 200:
            self.stalled.popleft().close()
        time.sleep(0.2)

    def garbles(self, choose):
        login = self.logins[choose.choice(BROKERS)]
        valid = connect(f"odd{choose.random()}", will="t/will", **login) + publish("t/1/1", b"x" * 30, 1) * 3
        broken = bytes(choose.randrange(256) if choose.random() < 0.02 else byte for byte in valid)
        raw = Raw(self.server).send(broken[: choose.randrange(len(broken) * 2)])
        time.sleep(0.01)
        raw.close()

    def replaces_a_broker(self, choose):
        time.sleep(10)
        self.server.api.delete(f"/brokers/{(name := choose.choice(BROKERS[:5]))}")
        self.logins[name] = self.server.api.broker(name, "soak")

    def subscribe(self, raw, choose):
        name = choose.choice(FILTERS).encode()
        return raw.send(
            packet(0x82, b"\0\1\0", len(name).to_bytes(2, "big"), name, bytes([choose.randrange(3)]))
        )

    def answer(self, raw, count, pause=0):
        with contextlib.suppress(TimeoutError):
            for _ in range(count):
                first, body = raw.receive()
                at = 2 + int.from_bytes(body[:2], "big") if first >> 4 == PUBLISH else 0
                kind = {PUBLISH: [None, PUBACK, PUBREC][first >> 1 & 3], PUBREC: PUBREL, PUBREL: PUBCOMP}.get(
                    first >> 4
                )
                if kind:
                    raw.send(ack(kind, int.from_bytes(body[at : at + 2], "big")))
                    time.sleep(pause)

    def keep_on(self, habit, seed, until):
        choose = random.Random(seed)
        while time.monotonic() < until:
            # The server may end any connection: for a takeover, a deleted broker or a broken packet.
            with contextlib.suppress(OSError, EOFError, websocket.WebSocketException):
                habit(choose)
                self.done[habit.__name__] += 1


def folder_bytes(folder):
    sizes = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            sizes += path.stat().st_size
    return sizes


@pytest.mark.timeout(SECONDS + 300)
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_memory_and_disk_level_off_and_the_ledger_balances(configured):
    server = configured(CONFIG, schemes=["mqtt", "ws"])
    crowd, until, samples, files = Crowd(server), time.monotonic() + SECONDS, [], server.open_files()
    habits = [crowd.publishes] * 2 + [crowd.reconnects] * 6 + [crowd.dawdles] * 6
    habits += [crowd.stalls, crowd.garbles, crowd.replaces_a_broker]
    threads = [
        threading.Thread(target=crowd.keep_on, args=(habit, seed, until)) for seed, habit in enumerate(habits)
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
    print(dict(crowd.done))

    def balances(name):
        ledger = server.api.get(f"/brokers/{name}/ledger")
        return ledger["routed"] == ledger["delivered"] + ledger["pending"] + sum(ledger["dropped"].values())

    for raw in crowd.stalled:
        raw.close()
    # A WebSocket client that an error has cut short closes only when it is collected.
    gc.collect()
    eventually(lambda: all(map(balances, BROKERS)))
    eventually(lambda: server.open_files() < files + 10)
    assert all(crowd.done[habit.__name__] for habit in habits)
    assert memory[3] <= 1.1 * memory[2] and disk[3] <= 1.2 * disk[2]
