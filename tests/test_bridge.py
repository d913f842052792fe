"""A real Mosquitto broker, bridged to the server with Mosquitto's default settings."""

from types import SimpleNamespace

import pytest
from harness.forwarder import Forwarder
from harness.peers import PEER_ENV, free_port, is_listening, peer_program
from harness.server import eventually

STATE_FILTER = "$SYS/broker/connection/+/state"
NUMBERS = [str(number) for number in range(200)]


@pytest.fixture
def network(server):
    forwarder = Forwarder(server.port)
    yield forwarder
    forwarder.close()


@pytest.fixture
def start_bridge(server, network, spawn, tmp_path):
    def start(extra=""):
        port = free_port()
        (tmp_path / "mosquitto.conf").write_text(
            f"listener {port} 127.0.0.1\nallow_anonymous true\n"
            f"connection edge\naddress 127.0.0.1:{network.port}\n"
            f"topic up/# out 2\ntopic down/# in 2\ntopic both/# both 1\n{extra}\n"
        )
        spawn(peer_program("mosquitto"), "-c", "mosquitto.conf", env=PEER_ENV)
        eventually(lambda: is_listening(port) and (bridge(server) or {}).get("subscription_count") == 2)
        return SimpleNamespace(ports={"mqtt": port})

    return start


def bridge(server):
    clients = server.api.get("/brokers/default/clients")["items"]
    return next((client for client in clients if client["client_id"].endswith(".edge")), None)


def publish_numbers(client, topic):
    for number in NUMBERS:
        client.publish(topic, number, qos=1 + int(number) % 2)


def assert_all_numbers_arrive(client):
    """The order holds within each QoS. QoS 2 is passed on only at PUBREL, so QoS 1 may overtake it."""
    received = client.texts(len(NUMBERS))
    for parity in (0, 1):
        assert [text for text in received if int(text) % 2 == parity] == NUMBERS[parity::2]


@pytest.mark.parametrize("extra", ["", "bridge_protocol_version mqttv50", "bridge_protocol_version mqttv31"])
def test_a_bridge_carries_both_directions_and_its_state_reaches_no_subscriber(
    server, start_bridge, paho, extra
):
    central = paho(server).subscribe("up/#", 2).subscribe("both/#").subscribe(STATE_FILTER)
    edge = paho(start_bridge(extra)).subscribe("down/#", 2).subscribe("both/#")
    edge.publish("up/door", "open", qos=2)
    assert central.texts(1) == ["open"]
    central.publish("down/lamp", "on", qos=2)
    assert edge.texts(1) == ["on"]
    # A message that came back over the bridge would arrive before the next one.
    for sender, text in [(edge, "first"), (central, "second"), (edge, "third")]:
        sender.publish("both/x", text)
        assert (edge.texts(1), central.texts(1)) == ([text], [text])
    assert bridge(server)["findings"] == []


def test_a_bridge_loses_and_repeats_nothing_through_an_outage(server, start_bridge, network, paho):
    central = paho(server).subscribe("up/#", 2).subscribe(STATE_FILTER)
    # Mosquitto 2.0 lets a new message overtake those that wait for a subscriber's window, so none is to wait.
    edge = paho(start_bridge(), ReceiveMaximum=1000).subscribe("down/#", 2)
    network.cut()
    eventually(lambda: not bridge(server)["connected"])
    publish_numbers(edge, "up/n")
    publish_numbers(central, "down/n")
    network.restore()
    eventually(lambda: bridge(server)["connected"], 60)
    assert_all_numbers_arrive(central)
    assert_all_numbers_arrive(edge)
    edge.publish("up/n", "last", qos=2)
    central.publish("down/n", "last", qos=2)
    assert (central.texts(1), edge.texts(1)) == (["last"], ["last"])
