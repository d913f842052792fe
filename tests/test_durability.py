"""The real binary on a real disk: kills, damage, and data from earlier versions."""

import json
import random
import shutil
import socket
import threading

import paho.mqtt.client as mqtt
import pytest
from harness.paho import properties
from harness.raw import PUBACK, PUBCOMP, PUBREC, PUBREL, Raw, ack, publish
from harness.server import ROOT, eventually, weirmq
from paho.mqtt.packettypes import PacketTypes

ANONYMOUS_FLAGS = ("--listen", "mqtt://127.0.0.1:0", "--allow-anonymous")


class PersistentClient:
    """A paho client with a persistent session, which reconnects by itself and resends unacknowledged packets.

    It tries only while `server_up` is set. After a failed attempt, paho 2.1 forgets which PUBRELs it has
    sent and publishes those messages again, against MQTT-4.3.3-6. No server can tell them from new ones.
    """

    def __init__(self, port, server_up, client_id, topic=None):
        self.received = []
        self.acknowledged = []
        subscribed = threading.Event()
        self.client = client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, client_id, protocol=mqtt.MQTTv5)
        client.on_message = lambda _client, _data, message: self.received.append(int(message.payload))
        client.on_publish = lambda _client, _data, packet_id, *_: self.acknowledged.append(packet_id)
        client.on_subscribe = lambda *_: subscribed.set()
        client.on_pre_connect = lambda *_: server_up.wait(60)
        client.reconnect_delay_set(0.02, 0.1)
        persistent = properties(PacketTypes.CONNECT, SessionExpiryInterval=3600)
        client.connect("127.0.0.1", port, clean_start=False, properties=persistent)
        client.loop_start()
        if topic:
            client.subscribe(topic, 2)
            eventually(subscribed.is_set)

    def close(self):
        self.client.disconnect()
        self.client.loop_stop()


@pytest.mark.parametrize("durability", ["fsync", "os"])
def test_kill_9_under_load_loses_nothing_and_repeats_no_qos_2(serve, paho, durability):
    count = 3000
    kills = 8
    rng = random.Random(1)
    server = serve(*ANONYMOUS_FLAGS, "--durability", durability)
    port = server.port
    up = threading.Event()
    up.set()
    paho(server, "mqtt", "away", SessionExpiryInterval=3600).subscribe("q2", 2).close()
    readers = {qos: PersistentClient(port, up, f"reader{qos}", f"q{qos}") for qos in (1, 2)}
    writers = {qos: PersistentClient(port, up, f"writer{qos}") for qos in (1, 2)}
    try:
        for kill in range(kills):
            first = kill * count // kills
            end = (kill + 1) * count // kills
            for number in range(first, end):
                for qos, writer in writers.items():
                    writer.client.publish(f"q{qos}", str(number), qos)
            progress = first + rng.randrange(1, 100)
            eventually(lambda progress=progress: len(writers[2].acknowledged) >= progress)
            up.clear()
            server.kill()
            listen = ("--listen", f"mqtt://127.0.0.1:{port}", "--allow-anonymous")
            server = serve(*listen, "--durability", durability, "--workers", 1 + kill % 3)
            up.set()
            eventually(lambda: all(writer.client.is_connected() for writer in writers.values()))
        eventually(lambda: all(len(set(reader.received)) == count for reader in readers.values()), 120)
    finally:
        for client in (*readers.values(), *writers.values()):
            client.close()
    assert sorted(readers[2].received) == list(range(count))
    backlog = paho(server, "mqtt", "away", SessionExpiryInterval=3600).texts(count)
    assert sorted(map(int, backlog)) == list(range(count))


def test_mosquitto_clients_keep_a_backlog_through_a_kill(serve, spawn, tmp_path):
    lines = [f"line {number}" for number in range(5000)]
    (tmp_path / "lines").write_text("".join(f"{line}\n" for line in lines))
    server = serve(*ANONYMOUS_FLAGS)
    subscriber = ("mosquitto_sub", "-h", "127.0.0.1", "-c", "-i", "a", "-q", 1, "-t", "t")
    spawn(*subscriber, "-p", server.port, "-E").finish()
    with (tmp_path / "lines").open() as stdin:
        spawn(
            "mosquitto_pub", "-h", "127.0.0.1", "-p", server.port, "-q", 1, "-t", "t", "-l", stdin=stdin
        ).finish()
    server.kill()
    server = serve(*ANONYMOUS_FLAGS)
    assert "pending=5000" in server.err
    assert spawn(*subscriber, "-p", server.port, "-C", len(lines)).finish() == lines


def fill(server, count, size=100):
    Raw(server).connect("a", persistent=True).subscribe("t", 1).close()
    writer = Raw(server).connect()
    bodies = (
        writer.send(publish("t", b"%d " % number + b"x" * size, 1)).expect(PUBACK) for number in range(count)
    )
    return [body[2:3] for body in bodies]


def test_a_second_server_or_a_repair_on_the_same_directory_is_refused(server, tmp_path):
    for command in (("serve", *ANONYMOUS_FLAGS, "--http", "127.0.0.1:0"), ("repair",)):
        second = weirmq(*command, cwd=tmp_path)
        assert second.returncode == 1 and "another server is using" in second.stderr
    Raw(server).connect("a", persistent=True).ping()


def test_damage_prevents_startup_and_repair_says_what_is_lost(serve, tmp_path):
    server = serve(*ANONYMOUS_FLAGS)
    fill(server, 50)
    server.stop()
    assert "Nothing was changed" in weirmq("repair", cwd=tmp_path).stdout
    (segment,) = (server.data / "log").iterdir()
    damaged = segment.read_bytes().replace(b"25 xx", b"25 xy")
    segment.write_bytes(damaged)
    refused = weirmq("serve", *ANONYMOUS_FLAGS, "--http", "127.0.0.1:0", cwd=tmp_path)
    assert refused.returncode == 1 and f"{segment.name} is damaged at offset" in refused.stderr
    report = weirmq("repair", "--data-dir", server.data).stdout
    assert "Messages lost: unknown" in report and "with 49 messages" in report
    assert [path.read_bytes() for path in (server.data / "damaged").iterdir()] == [damaged]
    reader = Raw(serve(*ANONYMOUS_FLAGS)).connect("a", persistent=True)
    assert [int(reader.message()[1].split()[0]) for _ in range(49)] == [n for n in range(50) if n != 25]


def test_a_filling_disk_is_warned_of_and_recovers_by_draining(serve_config):
    plan = '[default_broker]\nplan = "p"\n[plans.p]\nmax_queued_bytes = "unlimited"'
    server = serve_config(f'allow_anonymous = true\nmax_disk = "8 MiB"\n{plan}', schemes=["mqtt"])
    codes = fill(server, 200, 50_000)
    assert codes[-1] == b"\x97"
    server.wait_for("over 80% full").wait_for("is full. New persistent")
    reader = Raw(server).connect("a", persistent=True)
    for _ in range(codes.count(b"")):
        reader.send(ack(PUBACK, reader.message()[0]))
    server.wait_for("the disk has room again")
    assert Raw(server).connect().send(publish("t", b"x" * 50_000, 1)).expect(PUBACK) == b"\0\1"


def test_clients_cannot_take_the_descriptors_that_the_log_needs(serve):
    server = serve(
        *ANONYMOUS_FLAGS, "--workers", 1, "--max-disk", "8 MiB", wrapper=("prlimit", "--nofile=64")
    )
    Raw(server).connect("a", persistent=True).subscribe("t", 1).close()
    writer = Raw(server).connect()
    crowd = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(80)]
    server.wait_for("cannot accept connections")
    for _ in range(40):
        assert writer.send(publish("t", b"x" * 50_000, 1)).expect(PUBACK) == b"\0\1"
    assert len(list((server.data / "log").iterdir())) > 5 and crowd


@pytest.mark.parametrize("source", ["directory", "directory without its index", "backup"])
def test_data_in_format_1_loads_completely(serve, paho, tmp_path, source):
    """`fixtures/README.md` says what it holds."""
    shutil.unpack_archive(ROOT / "tests/fixtures/format-1.tar.gz", tmp_path)
    if source == "backup":
        shutil.rmtree(tmp_path / "weirmq-data")
        assert weirmq("restore", "backup.tar", "--data-dir", "weirmq-data", cwd=tmp_path).returncode == 0
    elif source != "directory":
        (tmp_path / "weirmq-data/index.redb").unlink()
    server = serve(*ANONYMOUS_FLAGS)
    assert ("rebuilding the index" in server.err) or source != "directory without its index"
    check_format_1(server, paho, json.loads((tmp_path / "logins.json").read_text()))
    assert (server.data / "format").read_text() == "WeirMQ data format 2\n"


def test_data_in_format_2_loads_completely(serve_config, receiver, tmp_path):
    """`fixtures/README.md` says what it holds."""
    shutil.unpack_archive(ROOT / "tests/fixtures/format-2.tar.gz", tmp_path)
    logins = json.loads((tmp_path / "logins.json").read_text())
    server = serve_config("allow_anonymous = true", schemes=["mqtt"])
    Raw(server).connect(username="imported", password="example-pass")
    assert Raw(server).try_connect("subject", persistent=True) == 0x87
    assert server.api.get("/brokers/default/roles/reader")["acl"][0]["filter"] == "t"
    for client_id, login, payload in [
        ("subject", {"username": "any", "password": logins["token"]}, b"queued"),
        ("anonymous", {}, b"queued"),
        ("unqualified", {"username": "short@acme", "password": logins["short"]}, b"private"),
    ]:
        assert Raw(server).connect(client_id, persistent=True, **login).message()[1] == payload
    connectors = "/brokers/default/connectors"
    assert server.api.get(f"{connectors}/hook")["secrets"] == ["headers"]
    server.api.patch(f"{connectors}/hook", url=receiver.url, headers=None, paused=False)
    (record,) = eventually(lambda: receiver.requests)[0].json
    assert (record["client_id"], record["payload"], record["time"][:4]) == ("sensor", "queued", "2026")
    far_side = Raw(server).connect().subscribe("old/t")
    server.api.patch(f"{connectors}/bridge", url=server.url(), paused=False)
    assert far_side.message()[1] == b"queued"


def check_format_1(server, paho, logins):
    check_hosting_in_format_1(server, logins)
    forever = {"SessionExpiryInterval": 0xFFFFFFFF}

    device = paho(server, "mqtt", "device", **forever)
    queued = device.take(3)
    assert [(got.payload, got.qos) for got in queued] == [(b"one", 1), (b"two", 1), (b"three", 2)]
    assert queued[0].properties.UserProperty == [("b", "1"), ("a", "2")]
    assert queued[0].properties.SubscriptionIdentifier == [7]
    assert paho(server, "mqtt", "worker", **forever).texts(2) == ["job 1", "job 2"]
    watcher = paho(server).subscribe("state/#")
    assert watcher.texts(2) == ["on", "gone"]

    midway = Raw(server).connect("midway", persistent=True)
    assert midway.expect(PUBREL) == b"\0\1"
    assert midway.message() == (2, b"unanswered")
    midway.send(publish("state/repeat", b"repeat", 2, 9)).expect(PUBREC)
    assert midway.send(ack(PUBREL, 9)).expect(PUBCOMP) == b"\0\x09"
    watcher.publish("state/last", "last")
    assert watcher.texts(1) == ["last"]


def check_hosting_in_format_1(server, logins):
    api = server.api
    (generated, chosen) = logins
    brokers = [(one["name"], one["plan"], one["suspended"]) for one in api.get("/brokers")["items"]]
    assert brokers == [
        ("acme", "unlimited", False),
        ("default", "unlimited", False),
        ("idle", "sandbox", True),
    ]
    assert api.get("/brokers/acme/usage")["items"][-1]["messages_published"] == 1
    assert Raw(server).try_connect("tenant", **chosen) == 0x87
    assert Raw(server).connect("tenant", persistent=True, **generated).message()[1] == b"private"
    pinned = Raw(server).connect("pump", **chosen)
    assert (pinned.publish_qos1("own/pump"), pinned.publish_qos1("other")) == (0x10, 0x87)
    assert api.get("/brokers/acme/clients/pump")["window"] == 3
    assert (
        Raw(server).try_connect("noisy", **generated),
        Raw(server, source="127.0.0.77").try_connect(),
    ) == (
        0x8A,
        0x8A,
    )
