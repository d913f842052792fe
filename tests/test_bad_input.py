"""Bad input ends one connection, with its reason, and costs the server little."""

import contextlib
import re
import resource
import socket

import pytest
from harness import raw
from harness.raw import Raw
from harness.server import SCHEMES, eventually


@pytest.mark.parametrize(
    ("packet", "code"), [(b"\x36\0", 0x81), (b"\x30\xff\xff\xff\x7f", 0x95), (raw.connect(), 0x82)]
)
def test_the_code_arrives_although_the_client_keeps_sending(server, scheme, packet, code):
    bystander = Raw(server, scheme).connect()
    client = Raw(server, scheme).connect()
    client.send(packet)
    for _ in range(20):
        client.send(bytes(50_000))
    assert client.expect(raw.DISCONNECT)[0] == code
    assert client.has_ended()
    bystander.ping()


def test_unfinished_packets_cost_little_memory_and_an_unfinished_connect_times_out(server):
    Raw(server, "wss").connect().ping()
    # The API's routes are built while MQTT is already being served, and must not count as growth.
    server.api.get("/server")
    memory = server.status("VmRSS")
    assert Raw(server).send(b"\x10\xff\xff\xff\x7f").has_ended()
    silent = [socket.create_connection(("127.0.0.1", server.ports[scheme]), 30) for scheme in SCHEMES]
    started = [Raw(server).send(b"\x10" + raw.varint(130_000) + b"\0\4MQTT\5") for _ in range(300)]
    admitted = [Raw(server).connect().send(b"\x30" + raw.varint(16_000_000) + b"\0\1t") for _ in range(100)]
    Raw(server).connect().ping()
    assert server.status("VmRSS") - memory < 4096
    assert all(client.has_ended() for client in started) and not any(sock.recv(1) for sock in silent)
    for client in admitted:
        client.close()


def test_a_declared_websocket_length_reserves_nothing(server):
    client = Raw(server, "ws")
    client.sock.sendall(b"\x82\xff" + (1 << 40).to_bytes(8, "big") + bytes(4) + raw.connect("a"))
    assert client.expect(raw.CONNACK)[1] == 0
    assert server.api.get("/server")["memory"] < 100_000


@pytest.mark.parametrize("wrong", ["mqtts", "ws", "wss"])
def test_plain_mqtt_on_another_port_is_closed(server, wrong):
    with socket.create_connection(("127.0.0.1", server.ports[wrong]), 5) as sock:
        sock.sendall(raw.connect())
        assert not b"".join(iter(lambda: sock.recv(4096), b"")).startswith(b"\x20")


@pytest.mark.parametrize(
    ("fields", "code"), [({"client_id": "a\x1b[2J"}, 0x85), ({"username": "a\nb"}, 0x86)]
)
def test_identities_are_checked_on_every_transport(server, scheme, fields, code):
    assert Raw(server, scheme).send(raw.connect(**fields)).expect(raw.CONNACK)[1] == code


def test_an_acknowledgement_followed_by_a_close_is_processed(server, scheme):
    publisher = Raw(server).connect()
    for _ in range(20):
        device = Raw(server, scheme).connect("device", persistent=True).subscribe("t", 1)
        publisher.send(raw.publish("t", b"once", 1)).expect(raw.PUBACK)
        device.send(raw.ack(raw.PUBACK, device.message()[0])).close()
    Raw(server, scheme).connect("device", persistent=True).ping()


def test_running_out_of_descriptors_pauses_accepting(serve):
    server = serve(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)))
    early = Raw(server).connect()
    idle_files = server.open_files()
    crowd = [Raw(server).send(raw.connect()) for _ in range(80)]
    server.wait_for("cannot accept connections")
    early.ping()
    for client in crowd[:60]:
        client.close()
    for client in crowd[60:]:
        client.expect(raw.CONNACK)
        client.close()
    eventually(lambda: server.open_files() == idle_files)


@pytest.mark.timeout(600)
def test_parsing_costs_instructions_in_proportion_to_the_bytes(serve, tmp_path):
    def instructions(count):
        counter = [
            "valgrind",
            "--tool=cachegrind",
            "--cache-sim=no",
            f"--cachegrind-out-file={tmp_path}/counts",
        ]
        server = serve("--listen", "mqtt://127.0.0.1:0", "--allow-anonymous", "--workers", 1, wrapper=counter)
        pairs = b"".join(b"\x26" + raw.field(f"{number:06}") + raw.field("v") for number in range(count))
        with contextlib.closing(Raw(server).connect()) as client:
            client.send(raw.publish("t", b"x", 1, properties=pairs)).expect(raw.PUBACK)
        server.stop()
        return int(re.search(r"I\s+refs:\s+([\d,]+)", server.err)[1].replace(",", ""))

    none, some, twice = (instructions(count) for count in (0, 50_000, 100_000))
    assert 1.8 < (twice - none) / (some - none) < 2.2
