"""Every acknowledged message reaches Mosquitto, PostgreSQL and InfluxDB, in order, whatever fails."""

from types import SimpleNamespace

import pytest
from harness.connectors import Connector
from harness.far_sides import Influx
from harness.load import WINDOW, Publisher
from harness.raw import PUBACK, Raw, ack, packet
from harness.server import eventually


class Destinations:
    """Three connectors, which each take the numbers of a publisher at QoS 2."""

    def __init__(self, nodes, mosquitto, postgres, influx):
        self.nodes = nodes
        self.far_sides = self.mosquitto, self.postgres, self.influx = mosquitto, postgres, influx
        Raw(mosquitto).connect("reader", persistent=True).subscribe("q2", 1).send(packet(0xE0)).has_ended()
        node = nodes.live[0]
        self.connectors = [
            Connector(node, "bridge", type="mqtt", url=mosquitto.url(), out=[{"filter": "q2"}]),
            Connector(node, "rows", type="postgres", url=postgres.url, filter="q2"),
            Connector(node, "points", type="http", url=influx.url, filter="q2", format="influx"),
        ]
        self.publisher = Publisher(nodes, 2)
        self.publisher.start()

    def wait_for_more(self):
        goal = self.publisher.sent + 5 * WINDOW
        eventually(lambda: self.publisher.acknowledged >= goal, 90)

    def wait_until_connected(self):
        for connector in self.connectors:
            connector.server = self.nodes.live[0]
            connector.connected()
        self.wait_for_more()

    def check(self):
        self.publisher.stopped.set()
        self.publisher.join()
        for connector in self.connectors:
            connector.wait_for(queued=0, dead_letters=0)
        rows = [int(text) for (text,) in self.postgres.query("SELECT payload FROM mqtt_messages ORDER BY id")]
        numbers = list(range(max(len(rows), self.publisher.acknowledged)))
        assert rows == numbers
        assert [point["value"] for point in self.influx.query("SELECT value FROM mqtt")] == numbers
        reader = Raw(self.mosquitto).connect("reader", persistent=True)
        firsts = {}
        while len(firsts) < len(numbers):
            packet_id, payload = reader.message()
            reader.send(ack(PUBACK, packet_id))
            firsts[int(payload)] = None
        assert list(firsts) == numbers


@pytest.fixture
def start_load(start_mosquitto, postgres, spawn, tmp_path):
    started = []

    def start(nodes):
        started.append(Destinations(nodes, start_mosquitto(), postgres, Influx(spawn, tmp_path)))
        started[0].wait_until_connected()
        return started[0]

    yield start
    for one in started:
        one.publisher.stopped.set()


def test_outages_of_the_far_sides_and_kills_of_the_server_lose_nothing(serve_config, start_load):
    nodes = SimpleNamespace(live=[])

    def start_or_restart():
        for old in nodes.live:
            old.kill()
        nodes.live = [serve_config("allow_anonymous = true", schemes=["mqtt"])]

    start_or_restart()
    load = start_load(nodes)
    for far_side in load.far_sides:
        far_side.stop()
    load.wait_for_more()
    start_or_restart()
    load.wait_for_more()
    for far_side in load.far_sides:
        far_side.start()
    for _ in range(3):
        load.wait_until_connected()
        start_or_restart()
    load.wait_until_connected()
    load.check()


def test_connectors_follow_their_broker_to_another_node(make_cluster, start_load):
    cluster = make_cluster().start("a", "b")
    load = start_load(cluster)
    cluster.owner().kill()
    load.wait_for_more()
    load.wait_until_connected()
    cluster.start(next(name for name, node in cluster.nodes.items() if node not in cluster.live))
    cluster.owner().stop()
    load.wait_for_more()
    load.wait_until_connected()
    load.check()


def test_a_bridge_acknowledges_what_comes_in_only_once_it_is_kept(serve_config, start_mosquitto):
    def start():
        return serve_config("allow_anonymous = true", schemes=["mqtt"])

    server, far = start(), start_mosquitto()
    Raw(server).connect("reader", persistent=True).subscribe("q1", 1).send(packet(0xE0)).has_ended()
    connector = Connector(server, type="mqtt", url=far.url(), **{"in": [{"filter": "q1"}]}).connected()
    publisher = Publisher(SimpleNamespace(live=[far]), 1)
    publisher.start()
    try:
        for _ in range(3):
            eventually(lambda: connector.get()["received"] > 3 * WINDOW)
            connector.server.kill()
            connector.server = start()
    finally:
        publisher.stopped.set()
        publisher.join()
    reader = Raw(connector.server).connect("reader", persistent=True)
    firsts = {}
    while len(firsts) < publisher.acknowledged:
        firsts[int(reader.message()[1])] = None
    assert list(firsts) == list(range(publisher.acknowledged))
