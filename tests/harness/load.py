"""Lasting clients that keep publishing and receiving through whichever node answers.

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
# A client gives up on a silent node after this many seconds. That may be at any point, and must do no harm.
SILENCE = 2
PAUSE = 0.05


class Client(threading.Thread):
    def __init__(self, cluster, client_id, qos):
        super().__init__(name=client_id, daemon=True)
        self.cluster, self.qos, self.stopped, self.sessions_begun = cluster, qos, threading.Event(), 0

    def run(self):
        for turn in itertools.count(hash(self.name) % 3):
            if self.stopped.wait(PAUSE):
                return
            if not (nodes := self.cluster.live):
                continue
            try:
                raw = Raw(nodes[turn % len(nodes)])
            except OSError:
                continue
            try:
                raw.sock.settimeout(SILENCE)
                present, code = raw.send(connect(self.name, lasting=True)).expect(CONNACK)[:2]
                if code == 0:
                    self.sessions_begun += not present
                    self.converse(raw)
            except (OSError, EOFError):
                pass
            raw.close()

    def packets(self, raw):
        while not self.stopped.is_set():
            first, body = raw.receive()
            if first >> 4 == DISCONNECT:
                return
            yield first >> 4, body


class Writer(Client):
    def __init__(self, cluster, qos):
        super().__init__(cluster, f"writer-{qos}", qos)
        self.sent, self.acknowledged, self.open = 0, 0, {}

    def converse(self, raw):
        raw.send(b"".join(self.open.values()))
        self.fill(raw)
        for kind, body in self.packets(raw):
            packet_id = int.from_bytes(body[:2], "big")
            assert body[2:3] in (b"", b"\0") or kind == PUBCOMP, body
            self.acknowledged += kind != PUBCOMP
            if kind == PUBREC:
                self.open[packet_id] = ack(PUBREL, packet_id)
                raw.send(self.open[packet_id])
            else:
                del self.open[packet_id]
                self.fill(raw)

    def fill(self, raw):
        # It takes a breath, so that the load leaves the servers some of the machine.
        if self.open or self.stopped.wait(PAUSE):
            return
        for number in range(self.sent, self.sent + WINDOW):
            packet_id = number % 65535 + 1
            self.open[packet_id] = publish(f"q{self.qos}", b"%d" % number, self.qos, packet_id)
        self.sent += WINDOW
        raw.send(b"".join(self.open.values()))


class Reader(Client):
    def __init__(self, cluster, qos):
        super().__init__(cluster, f"reader-{qos}", qos)
        self.received, self.open = [], set()
        Raw(cluster.live[0]).hello(self.name, lasting=True).subscribe(f"q{qos}", qos).send(
            packet(0xE0)
        ).close()

    def converse(self, raw):
        for kind, body in self.packets(raw):
            packet_id = int.from_bytes(body[4:6] if kind == PUBLISH else body[:2], "big")
            if kind == PUBREL:
                self.open.discard(packet_id)
                raw.send(ack(PUBCOMP, packet_id))
                continue
            if packet_id not in self.open:
                self.received.append(int(body[7:]))
            if self.qos == 2:
                self.open.add(packet_id)
            raw.send(ack(PUBREC if self.qos == 2 else PUBACK, packet_id))


class Load:
    """Traffic at QoS 1 and 2 on the broker `default`, and a session that stays away from all of it."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.readers, self.writers = ([kind(cluster, qos) for qos in (1, 2)] for kind in (Reader, Writer))
        Raw(cluster.live[0]).hello("away", lasting=True).subscribe("q2", 2).close()

    def __enter__(self):
        for client in self.readers + self.writers:
            client.start()
        return self.flows()

    def flows(self):
        """Waits until more is acknowledged, and all of it has arrived: in order, and QoS 2 once."""
        for writer, reader in zip(self.writers, self.readers, strict=True):
            goal = writer.sent + 3 * WINDOW
            eventually(lambda writer=writer, goal=goal: writer.acknowledged >= goal, 90)
            eventually(lambda reader=reader, goal=goal: len(set(reader.received)) >= goal, 60)
            received = list(reader.received)
            firsts = received if reader.qos == 2 else list(dict.fromkeys(received))
            assert not (wrong := [pair for pair in enumerate(firsts) if pair[0] != pair[1]]), (
                reader.name,
                wrong[:9],
            )
            assert reader.sessions_begun == 0 and writer.sessions_begun <= 1
        return self

    def __exit__(self, failure, *_):
        for client in self.readers + self.writers:
            client.stopped.set()
        if not failure:
            count, away = self.writers[1].acknowledged, Raw(self.cluster.live[0]).hello("away", lasting=True)
            assert [int(away.message()[1]) for _ in range(count)] == list(range(count))
