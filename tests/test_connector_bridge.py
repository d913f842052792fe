"""The server's own bridge, to a real Mosquitto and to another WeirMQ."""

import pytest
from harness.certificates import make_signed_pair
from harness.connectors import Connector, Events, publish_all
from harness.forwarder import Forwarder
from harness.peers import free_port
from harness.raw import PUBACK, PUBLISH, PUBREC, PUBREL, Raw, ack, packet, publish
from harness.server import eventually

PROTOCOLS = ["5", "3.1.1"]
BOTH_WAYS = {"out": [{"filter": "#", "qos": 2}], "in": [{"filter": "#", "qos": 2}]}


@pytest.fixture
def server(serve_config):
    return serve_config("allow_anonymous = true", schemes=["mqtt"])


@pytest.fixture
def far(start_mosquitto):
    return start_mosquitto()


@pytest.fixture
def network(far):
    forwarder = Forwarder(far.ports["mqtt"])
    forwarder.url = f"mqtt://127.0.0.1:{forwarder.port}"
    yield forwarder
    forwarder.close()


def retained(server):
    items = server.api.get("/brokers/default/retained")["items"]
    return {one["topic"]: one["payload"] for one in items}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_each_transport_carries_both_ways_without_an_echo(server, start_mosquitto, paho, scheme, protocol):
    far = start_mosquitto(tls_extra="require_certificate true")
    cert, key = make_signed_pair(far.folder, "bridge", far.authority)
    tls = {"ca": far.ca.read_text(), "certificate": cert.read_text(), "key": key.read_text()}
    Connector(server, type="mqtt", url=far.url(scheme), protocol=protocol, **tls, **BOTH_WAYS).connected()
    here, there = paho(server).subscribe("#", 2), paho(far).subscribe("#", 2)
    # A message that came back over the bridge would arrive before the next one.
    for number, sender in enumerate([here, there] * 3 + [here]):
        text = str(number) * (200_000 if number == 2 else 1)
        sender.publish("t", text, qos=number % 3)
        for receiver in (here, there):
            (message,) = receiver.take(1)
            assert (message.payload.decode(), message.qos) == (text, number % 3)


def test_prefixes_are_mapped_and_properties_cross(server, far, paho):
    route = {"filter": "#", "local_prefix": "home/", "remote_prefix": "sites/7/"}
    settings = {"out": [route], "in": [route], "status_topic": "status/7"}
    connector = Connector(server, type="mqtt", url=far.url(), **settings).connected()
    here, there = paho(server).subscribe("home/in"), paho(far).subscribe("sites/7/out")
    sent = {"UserProperty": [("b", "1"), ("a", "2")], "ContentType": "a/b", "CorrelationData": b"\0"}
    for sender, topic, receiver in [(here, "home/out", there), (there, "sites/7/in", here)]:
        sender.publish(topic, "x", MessageExpiryInterval=600, **sent)
        properties = receiver.take(1)[0].properties
        assert 500 < properties.MessageExpiryInterval <= 600
        assert {name: getattr(properties, name) for name in sent} == sent
        assert not hasattr(properties, "SubscriptionIdentifier")
    assert there.subscribe("status/7").texts(1) == ["1"]
    connector.change(paused=True)
    assert there.texts(1) == ["0"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_retained_messages_cross_once_and_their_deletions_cross_an_outage(
    server, far, network, paho, protocol
):
    here, there = paho(server), paho(far)
    for name in "abc":
        here.publish(f"up/{name}", name, retain=True)
        there.publish(f"down/{name}", name, retain=True)
    routes = {"out": [{"filter": "up/#"}], "in": [{"filter": "down/#"}]}
    here.subscribe("down/#"), there.subscribe("up/#")
    connector = Connector(server, type="mqtt", url=network.url, protocol=protocol, **routes)
    assert (sorted(here.texts(3)), there.texts(3)) == (list("abc"), list("abc"))
    connector.wait_for(queued=0, received=3)
    # Its answer follows the acknowledgements of the first three.
    there.publish("down/sync", "sync")
    assert here.texts(1) == ["sync"]

    network.cut()
    connector.finding("connector_failing")
    Raw(server).connect().send(publish("up/a", b"", retain=True)).ping()
    server.command("retained", "delete", "up/b")
    there.publish("down/a", "", retain=True)
    network.restore()
    connector.connected()
    here.publish("up/last", "last"), there.publish("down/last", "last")
    assert [(got.topic, got.payload) for got in there.take(3)] == [
        ("up/a", b""),
        ("up/b", b""),
        ("up/last", b"last"),
    ]
    topics = iter(lambda: here.take(1)[0].topic, "down/last")
    assert [topic for topic in topics if topic != "down/sync"] == ["down/a"]
    assert retained(server) == {"down/b": "b", "down/c": "c", "up/c": "c"}
    late = paho(far).subscribe("up/#")
    late.publish("up/end", "end")
    assert late.texts(2) == ["c", "end"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_removed_route_is_unsubscribed_at_the_far_broker(server, start_mosquitto, paho, protocol):
    far = start_mosquitto("log_type all")
    routes = [{"filter": "kept"}, {"filter": "removed"}]
    connector = Connector(server, type="mqtt", url=far.url(), protocol=protocol, **{"in": routes}).connected()
    connector.change(paused=True).change(**{"in": routes[:1]}).change(paused=False).connected()
    here, there = paho(server).subscribe("#"), paho(far)
    there.publish("removed", "no"), there.publish("kept", "yes")
    assert here.texts(1) == ["yes"]
    sent = [line for line in far.process.err.splitlines() if "Sending PUBLISH to weirmq" in line]
    assert len(sent) == 1 and "'kept'" in sent[0]


def test_a_fallback_serves_while_the_first_address_is_down(server, far, paho):
    there = paho(far).subscribe("t")
    down = f"mqtt://127.0.0.1:{free_port()}"
    connector = Connector(server, type="mqtt", url=down, out=[{"filter": "t"}])
    publish_all(server, "t", ["waited"])
    assert not connector.test()["ok"]
    connector.change(fallback_urls=[far.url()])
    assert there.texts(1) == ["waited"]


@pytest.mark.parametrize(
    ("protocol", "limit", "words"),
    [
        ("5", "max_packet_size 2000", "the far broker takes 2000"),
        ("5", "message_size_limit 2000", "0x95"),
        ("3.1.1", "max_packet_size 2000", "closes the connection"),
    ],
)
def test_a_message_that_is_too_large_there_becomes_a_dead_letter(
    server, start_mosquitto, paho, protocol, limit, words
):
    far = start_mosquitto(limit)
    letters, there = Events(server), paho(far).subscribe("t")
    connector = Connector(
        server, type="mqtt", url=far.url(), protocol=protocol, out=[{"filter": "t"}], paused=True
    )
    publish_all(server, "t", ["x" * 5000, "small"])
    connector.change(paused=False)
    assert there.texts(1) == ["small"]
    assert words in letters.take(1)[0]["reason"]


def test_a_message_that_only_the_far_broker_allows_holds_up_no_other(server, far, paho):
    letters, here = Events(server), paho(server).subscribe("#", 1)
    routes = [{"filter": "t/#"}, {"filter": "t/+"}]
    connector = Connector(server, type="mqtt", url=far.url(), **{"in": routes}).connected()
    there = paho(far)
    there.publish("t" + "/a" * 130, "too deep", qos=1)
    there.publish("t/a", "wildcard", qos=1, ResponseTopic="a/+")
    there.publish("t/a", "once", qos=1), there.publish("t/a", "last", qos=1)
    assert here.texts(2) == ["once", "last"]
    assert [letter["payload"] for letter in letters.take(2)] == ["too deep", "wildcard"]
    connector.wait_for(state="connected", received=2, last_error=None)


def test_queued_messages_cross_by_the_routes_that_they_had(server, far, paho):
    def routes(name):
        return {way: [{"filter": f"{name}/{way}", "remote_prefix": f"{name}-site/"}] for way in ("in", "out")}

    connector = Connector(server, type="mqtt", url=far.url(), **routes("old")).connected().change(paused=True)
    here, there = paho(server).subscribe("+/in", 1), paho(far).subscribe("+/+/out", 1)
    there.publish("old-site/old/in", "in", qos=1), here.publish("old/out", "out", qos=1)
    connector.change(**routes("new")).change(paused=False)
    assert (here.take(1)[0].topic, there.take(1)[0].topic) == ("old/in", "old-site/old/out")


def test_a_prefix_that_the_far_broker_forbids_loses_nothing(server, start_mosquitto, paho, tmp_path):
    (tmp_path / "rules").write_text("topic right/#\n")
    far = start_mosquitto(f"acl_file {tmp_path / 'rules'}\nmax_queued_messages 1000")
    there = paho(far).subscribe("right/t", 1)
    connector = Connector(
        server, type="mqtt", url=far.url(), out=[{"filter": "t", "remote_prefix": "rihgt/"}]
    )
    publish_all(server, "t", range(3))
    connector.finding("connector_failing", "0x87")
    connector.change(out=[{"filter": "t", "remote_prefix": "right/"}, {"filter": "wrong"}])
    assert there.texts(3) == list("012")
    connector.change(paused=True)
    publish_all(server, "wrong", ["refused"]), publish_all(server, "t", ["accepted"])
    connector.change(paused=False).wait_for(state="connected", queued=0, delivered=4, dead_letters=1)


def test_a_refusal_counts_although_the_far_broker_then_closes(server, start_mosquitto, paho, tmp_path):
    """Mosquitto 2.0.11 does that if `max_queued_messages` is 0."""
    (tmp_path / "rules").write_text("topic right\n")
    far = start_mosquitto(f"acl_file {tmp_path / 'rules'}")
    letters, there = Events(server), paho(far).subscribe("right", 1)
    Connector(server, type="mqtt", url=far.url(), out=[{"filter": "#"}])
    publish_all(server, "wrong", ["refused"]), publish_all(server, "right", ["accepted"])
    assert (there.texts(1), letters.take(1)[0]["payload"]) == (["accepted"], "refused")


def test_a_far_broker_without_acknowledgements_is_reported(server, start_mosquitto):
    far = start_mosquitto(tls_extra="max_qos 0")
    connector = Connector(
        server, type="mqtt", url=far.url("mqtts"), ca=far.ca.read_text(), out=[{"filter": "t"}]
    )
    connector.finding("connector_unacknowledged")


def test_the_limits_and_refusals_of_another_weirmq_are_obeyed(serve_config):
    server = serve_config(
        "allow_anonymous = true\n[plans.strict]\nreceive_maximum = 3\n"
        'receive_maximum_exceeded = "disconnect"\n'
        "max_qos = 1\nretain = false\nmax_queued_messages = 20",
        schemes=["mqtt"],
    )
    reader = server.api.broker("far", "strict")
    Raw(server).connect("reader", persistent=True, **reader).subscribe("t", 1).send(packet(0xE0)).has_ended()
    login = server.api.credential("far", acl=[{"effect": "allow", "action": "publish", "filter": "t"}])
    letters = Events(server)
    connector = Connector(server, type="mqtt", url=server.url(), **login, **BOTH_WAYS).connected()
    connector.finding("subscription_refused", "0x87")
    client = Raw(server).connect()
    client.publish_qos1("forbidden")
    for number in range(50):
        client.send(publish("t", b"%d" % number, 2, retain=True)).expect(PUBREC)
        client.send(ack(PUBREL, 1)).receive()
    assert "0x87" in letters.take(1)[0]["reason"]
    connector.finding("connector_failing", "0x97")
    there = Raw(server).connect("reader", persistent=True, **reader)
    received = []
    while len(received) < 50:
        packet_id, payload = there.message()
        there.send(ack(PUBACK, packet_id))
        received.append(int(payload))
    assert received == list(range(50))
    connector.wait_for(state="connected", delivered=50, dead_letters=1)


def test_what_comes_in_waits_at_the_far_broker_while_this_one_is_full(serve_config, far, paho):
    server = serve_config("[plans.small]\nmax_queued_messages = 5", schemes=["mqtt"])
    reader = server.api.broker("acme", "small")
    Raw(server).connect("reader", persistent=True, **reader).subscribe("t", 1).send(packet(0xE0)).has_ended()
    connector = Connector(
        server, broker="acme", type="mqtt", url=far.url(), **{"in": [{"filter": "t"}]}
    ).connected()
    publish_all(far, "t", range(30))
    connector.finding("connector_failing", "max_queued_messages")
    here = Raw(server).connect("reader", persistent=True, **reader)
    assert [int(here.message()[1]) for _ in range(30)] == list(range(30))
    connector.wait_for(state="connected", received=30)


def test_a_broker_that_has_only_plain_3_1_1_causes_no_echo(server, far, network, paho):
    """The forwarder refuses MQTT 5 and Mosquitto's flag for bridges, as some brokers do."""
    network.refuse = lambda data: b"\x20\2\0\1" if data[0] == 0x10 and b"MQTT\4" not in data else None
    Connector(server, type="mqtt", url=network.url, **BOTH_WAYS).connected()
    here, there = paho(server).subscribe("t"), paho(far).subscribe("t")
    for sender, text in [(here, "same"), (there, "same"), (here, "same"), (there, "last")]:
        sender.publish("t", text)
        assert (here.texts(1), there.texts(1)) == ([text], [text])


def test_a_bridge_to_its_own_broker_makes_no_loop(server):
    route = {"filter": "#", "remote_prefix": "again/"}
    connector = Connector(server, type="mqtt", url=server.url(), out=[route]).connected()
    watcher = Raw(server).connect().subscribe("#")
    publish_all(server, "t", ["x"])
    watcher.expect(PUBLISH), watcher.expect(PUBLISH)
    eventually(lambda: connector.get()["queued"] == 0)
    watcher.ping()
