"""Clients with persistent sessions that keep publishing and receiving through any live node.

They are not paho clients, because paho can send a new message ahead of those that it has to resend.
"""

import itertools
import threading

from .raw import (
    CONNACK,
    DISCONNECT,
    PUBACK,
    PUBCOMP,
    PUBLISH,
    PUBREC,
    PUBREL,
    Raw,
    ack,
    connect,
    packet,
    publish,
)
from .server import eventually

WINDOW = 20
# A client then reconnects to another node. That can happen mid-exchange, and must lose nothing.
READ_TIMEOUT_SECONDS = 2
PAUSE_SECONDS = 0.05


class Client(threading.Thread):
    def __init__(self, cluster, client_id, qos):
        super().__init__(name=client_id, daemon=True)
        self.cluster = cluster
        self.qos = qos
        self.stopped = threading.Event()
        self.new_sessions = 0

    def run(self):
        for turn in itertools.count(hash(self.name) % 3):
            if self.stopped.wait(PAUSE_SECONDS):
                return
            if not (nodes := self.cluster.live):
                continue
            try:
                raw = Raw(nodes[turn % len(nodes)])
            except OSError:
                continue
            try:
                raw.sock.settimeout(READ_TIMEOUT_SECONDS)
                present, code = raw.send(connect(self.name, persistent=True)).expect(CONNACK)[:2]
                if code == 0:
                    self.new_sessions += not present
                    self.exchange_packets(raw)
            except (OSError, EOFError):
                pass
            raw.close()

    def packets(self, raw):
        while not self.stopped.is_set():
            first, body = raw.receive()
            if first >> 4 == DISCONNECT:
                return
            yield first >> 4, body


class Publisher(Client):
    def __init__(self, cluster, qos):
        super().__init__(cluster, f"writer-{qos}", qos)
        self.sent = 0
        self.acknowledged = 0
        self.in_flight = {}

    def exchange_packets(self, raw):
        raw.send(b"".join(self.in_flight.values()))
        self.fill(raw)
        for kind, body in self.packets(raw):
            packet_id = int.from_bytes(body[:2], "big")
            assert body[2:3] in (b"", b"\0") or kind == PUBCOMP, body
            self.acknowledged += kind != PUBCOMP
            if kind == PUBREC:
                self.in_flight[packet_id] = ack(PUBREL, packet_id)
                raw.send(self.in_flight[packet_id])
            else:
                del self.in_flight[packet_id]
                self.fill(raw)

    def fill(self, raw):
        # Pause between batches, so that the load leaves the servers some CPU time.
        if self.in_flight or self.stopped.wait(PAUSE_SECONDS):
            return
        for number in range(self.sent, self.sent + WINDOW):
            packet_id = number % 65535 + 1
            self.in_flight[packet_id] = publish(f"q{self.qos}", b"%d" % number, self.qos, packet_id)
        self.sent += WINDOW
        raw.send(b"".join(self.in_flight.values()))


class Subscriber(Client):
    def __init__(self, cluster, qos):
        super().__init__(cluster, f"reader-{qos}", qos)
        self.received = []
        self.in_flight = set()
        Raw(cluster.live[0]).connect(self.name, persistent=True).subscribe(f"q{qos}", qos).send(
            packet(0xE0)
        ).close()

    def exchange_packets(self, raw):
        for kind, body in self.packets(raw):
            packet_id = int.from_bytes(body[4:6] if kind == PUBLISH else body[:2], "big")
            if kind == PUBREL:
                self.in_flight.discard(packet_id)
                raw.send(ack(PUBCOMP, packet_id))
                continue
            if packet_id not in self.in_flight:
                self.received.append(int(body[7:]))
            if self.qos == 2:
                self.in_flight.add(packet_id)
            raw.send(ack(PUBREC if self.qos == 2 else PUBACK, packet_id))


class Load:
    """Traffic at QoS 1 and 2 on the broker `default`, and a session that stays offline throughout."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.subscribers = [Subscriber(cluster, qos) for qos in (1, 2)]
        self.publishers = [Publisher(cluster, qos) for qos in (1, 2)]
        Raw(cluster.live[0]).connect("away", persistent=True).subscribe("q2", 2).close()

    def __enter__(self):
        for client in self.subscribers + self.publishers:
            client.start()
        return self.wait_for_progress()

    def wait_for_progress(self):
        """Waits until more is acknowledged, and all of it has arrived: in order, and QoS 2 once."""
        for publisher, subscriber in zip(self.publishers, self.subscribers, strict=True):
            goal = publisher.sent + 3 * WINDOW
            eventually(lambda publisher=publisher, goal=goal: publisher.acknowledged >= goal, 90)
            eventually(lambda subscriber=subscriber, goal=goal: len(set(subscriber.received)) >= goal, 60)
            received = list(subscriber.received)
            firsts = received if subscriber.qos == 2 else list(dict.fromkeys(received))
            wrong = [pair for pair in enumerate(firsts) if pair[0] != pair[1]]
            assert not wrong, (subscriber.name, wrong[:9])
            assert subscriber.new_sessions == 0 and publisher.new_sessions <= 1
        return self

    def __exit__(self, failure, *_):
        for client in self.subscribers + self.publishers:
            client.stopped.set()
        if not failure:
            count = self.publishers[1].acknowledged
            offline = Raw(self.cluster.live[0]).connect("away", persistent=True)
            assert [int(offline.message()[1]) for _ in range(count)] == list(range(count))
