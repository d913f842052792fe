"""Moving in from a real Mosquitto: its state, its files, and the report."""

import hashlib
import json
import random
import re
import shutil
from base64 import b64encode
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id
from harness.certificates import Authority, make_signed_pair
from harness.connectors import publish_all
from harness.forwarder import Forwarder
from harness.old_broker import login
from harness.peers import free_port
from harness.raw import PUBACK, PUBCOMP, PUBLISH, PUBREC, PUBREL, Raw, ack, field, packet, publish
from harness.server import eventually

ANONYMOUS = "allow_anonymous true"
# The salt counts up from 0, and the password is `example-pass`.
KNOWN_HASHES = {
    "sha512": "$6$AAECAwQFBgcICQoL$"
    + b64encode(hashlib.sha512(b"example-pass" + bytes(range(12))).digest()).decode(),
    "2.1": f"$7$1000${b64encode(bytes(range(64))).decode()}$"
    + b64encode(hashlib.pbkdf2_hmac("sha512", b"example-pass", bytes(range(64)), 1000)).decode(),
}


def leave(client):
    assert client.send(packet(0xE0)).has_ended()


def take_all(client, count):
    payloads = []
    for _ in range(count):
        packet_id, payload = client.message()
        client.send(ack(PUBACK, packet_id) if packet_id else b"")
        payloads.append(payload)
    client.ping()
    return payloads


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def notes(report, kind):
    return {
        (Path(one["file"]).name, one["line"]): one["message"]
        for one in report["notes"]
        if one["kind"] == kind
    }


def test_a_home_carries_on_with_nothing_lost(old, start_mosquitto, paho, tmp_path):
    cloud = start_mosquitto()
    uplink = Forwarder(cloud.ports["mqtt"])
    authority = Authority(tmp_path, "Home")
    old.ca, old.ports["mqtts"] = authority.pair[0], free_port()
    cert, key = make_signed_pair(tmp_path, "home", authority.pair)
    (live := tmp_path / "live.pem").symlink_to(cert)
    rules = ["user hub", "topic #", "", "pattern devices/%u/#", "pattern read state/#"]
    old.write(
        "conf.d/tls.conf", f"listener {old.ports['mqtts']} 127.0.0.1", f"certfile {live}", f"keyfile {key}"
    )
    bridge = [f"address 127.0.0.1:{uplink.port}", 'topic up/# out 1 "" home/', 'topic down/# in 1 "" home/']
    old.write(
        "conf.d/uplink.conf", "connection the cloud", *bridge, "remote_clientid home", "restart_timeout 1"
    )
    old.passwords("hub", "lamp")
    old.configure(
        f"password_file {old.passwords('door', kind='sha512')}",
        f"acl_file {old.write('acl', *rules)}",
        f"include_dir {old.folder}/conf.d",
    )
    there = paho(cloud).subscribe("$SYS/broker/connection/home/state")
    old.start()
    eventually(lambda: there.texts(1) == ["1"])
    hub = Raw(old).connect(**login("hub"))
    for number in range(1000):
        hub.publish_qos1(f"state/{number}", b"%d" % number, retain=True)
    leave(Raw(old, "mqtts").connect("lamp-1", persistent=True, **login("lamp")).subscribe("devices/#", 1))
    leave(Raw(old).connect("door-1", persistent=True, version=4, **login("door")).subscribe("+/+/set", 1, 4))
    leave(Raw(old).connect("hub-1", persistent=True, **login("hub")).subscribe("down/#", 1))
    uplink.close()
    old.process.wait_for("local.home")
    for topic in ["devices/lamp/set", "devices/door/set", "up/t"]:
        publish_all(old, topic, range(50), **login("hub"))
    old.stop()
    publish_all(cloud, "home/down/t", ["from the cloud"])
    there.subscribe("home/up/t")
    before = contents(old.folder)

    server = old.move()
    assert contents(old.folder) == before
    counts = {"listeners": 2, "users": 3, "bridges": 1, "retained_messages": 1000, "sessions": 3}
    assert (counts | {"subscriptions": 3, "queued_messages": 150}).items() <= old.moved["moved"].items()
    assert str(live) in (tmp_path / "weirmq.toml").read_text()
    assert server.ports.items() >= old.ports.items()
    fifty = [b"%d" % number for number in range(50)]
    assert Raw(old).try_connect("lamp-1", persistent=True, **login("door")) == 0x87
    lamp = Raw(old, "mqtts").connect("lamp-1", persistent=True, **login("lamp"))
    assert lamp.session_present and take_all(lamp, 50) == fifty
    assert [lamp.publish_qos1(topic) for topic in ("devices/door/set", "state/1")] == [0x87] * 2
    door = Raw(old).connect("door-1", persistent=True, version=4, **login("door"))
    assert [door.expect(PUBLISH)[len(field("devices/door/set")) + 2 :] for _ in range(20)] == fifty[:20]
    retained = take_all(Raw(old).connect(**login("lamp")).subscribe("state/#", 1), 1000)
    assert sorted(map(int, retained)) == list(range(1000))
    assert (Raw(old).try_connect(), Raw(old).try_connect(username="hub", password="wrong")) == (0x87, 0x86)

    server.api.patch("/brokers/default/connectors/the-cloud", url=cloud.url())
    crossed = []
    while len(crossed) < 50:
        crossed += [one.payload for one in there.take(1) if one.topic == "home/up/t"]
    assert crossed == fifty
    assert Raw(old).connect("hub-1", persistent=True, **login("hub")).message()[1] == b"from the cloud"


def test_open_exchanges_go_on_where_they_were(old):
    old.configure(ANONYMOUS).start()
    midway = Raw(old).connect("midway", persistent=True).subscribe("t", 2)
    leave(Raw(old).connect("listener", persistent=True).subscribe("held", 1))
    sender = Raw(old).connect("sender", persistent=True)
    packet_ids = []
    for number, qos in enumerate([2, 2, 1], start=1):
        sender.send(publish("t", b"%d" % number, qos, number)).receive()
        if qos == 2:
            sender.send(ack(PUBREL, number)).expect(PUBCOMP)
        packet_ids.append(midway.message()[0])
    midway.send(ack(PUBREC, packet_ids[0])).expect(PUBREL)
    sender.send(publish("held", b"before its release", 2, 9)).expect(PUBREC)
    old.stop().move()

    midway = Raw(old).connect("midway", persistent=True)
    assert midway.expect(PUBREL)[:2] == packet_ids[0].to_bytes(2, "big")
    assert [midway.message(), midway.message()] == [(packet_ids[1], b"2"), (packet_ids[2], b"3")]
    sender = Raw(old).connect("sender", persistent=True)
    sender.send(publish("held", b"before its release", 2, 9)).expect(PUBREC)
    assert sender.send(ack(PUBREL, 9)).expect(PUBCOMP) == b"\0\x09"
    assert take_all(Raw(old).connect("listener", persistent=True), 1) == [b"before its release"]


def test_properties_deadlines_options_and_order_move(old, paho):
    old.configure(ANONYMOUS, "queue_qos0_messages true").start()
    sender = paho(old)
    sent = {"UserProperty": [("b", "1"), ("a", "2")], "ContentType": "a/b", "CorrelationData": b"\0"}
    sender.publish("kept", "old", retain=True, MessageExpiryInterval=5000, **sent)
    with_identifier = packet(0x82, b"\0\1\2\x0b\7", field("t/#"), b"\x05")
    late = Raw(old).connect("late", persistent=True, receive_maximum=1).send(with_identifier)
    late.receive()
    sender.publish("t/1", "new", MessageExpiryInterval=5000, **sent)
    late.message()
    # The older retained message is queued behind the newer one.
    leave(late.subscribe("kept", 1))
    leave(Raw(old).connect("casual", persistent=True).subscribe("zero", 0))
    sender.publish("zero", "at most once")
    sender.close()
    server = old.stop().move()

    late = paho(server, "mqtt", "late", SessionExpiryInterval=3600)
    new, kept = late.take(2)
    assert [(one.payload, one.retain) for one in (new, kept)] == [(b"new", False), (b"old", True)]
    assert new.properties.SubscriptionIdentifier == [7]
    for message in (new, kept, paho(server).subscribe("kept").take(1)[0]):
        assert {name: getattr(message.properties, name) for name in sent} == sent
        assert 4000 < message.properties.MessageExpiryInterval <= 5000
    late.publish("t/own", "not local"), paho(server).publish("t/other", "other")
    assert late.texts(1) == ["other"]
    assert 3000 < server.api.client("casual")["expires_in"] <= 3600
    casual = Raw(server).connect("casual", persistent=True)
    assert casual.message() == (0, b"at most once")
    leave(casual)
    server.stop()
    Raw(old.serve_again()).connect("casual", persistent=True).ping()


def test_anonymous_sessions_that_follow_a_users_stay_anonymous(old):
    """Mosquitto 2.0.11 stores each of them with the username of the session before it."""
    old.configure(ANONYMOUS, f"password_file {old.passwords('bob', 'ada')}").start()
    owners = ["bob", None, None, "bob", None, "ada", "ada"]
    for number, username in enumerate(owners):
        leave(Raw(old).connect(f"c{number}", persistent=True, **login(username)).subscribe("t", 1))
    publish_all(old, "t", ["queued"])
    old.stop().move()
    assert [Raw(old).try_connect(f"c{number}", persistent=True) for number in (0, 5, 6)] == [0x87] * 3
    for number, username in enumerate(owners):
        assert Raw(old).connect(f"c{number}", persistent=True, **login(username)).message()[1] == b"queued"


def test_an_import_beside_a_running_mosquitto_says_so(old):
    old.configure(ANONYMOUS).start().stop().start()
    report = old.report("--data-dir", "new", "--output", "new.toml")
    assert "still runs" in notes(report, "danger")["mosquitto.conf", 5]


def test_hashes_work_and_weak_ones_are_replaced_at_a_login(old, tmp_path):
    argon2 = Argon2id(salt=bytes(range(64)), length=64, iterations=1, lanes=1, memory_cost=47104)
    strong = argon2.derive_phc_encoded(b"example-pass")
    names = ["ada@home", "Ada Lovelace", "é/+/#", "x" * 2000]
    hashes = KNOWN_HASHES | {"argon2": strong} | dict.fromkeys(names, KNOWN_HASHES["sha512"])
    path = old.write("passwords", "# users", *(f" {name} : {text} :more" for name, text in hashes.items()))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    path.chmod(0o444)
    server = old.configure(f"password_file {path}").move()
    server.api.broker("home")

    def stored():
        server.command("backup", "backup.tar")
        return set(
            re.findall(r"mosquitto\W+?\$(\w+)\$", (tmp_path / "backup.tar").read_text(errors="replace"))
        )

    assert stored() == {"6", "7", "argon2id"}
    clients = [Raw(server).connect(username=name, password="example-pass") for name in hashes]
    eventually(lambda: stored() == {"argon2id"})
    for client in clients:
        client.ping()
    server.kill()
    server = old.serve_again()
    for name in hashes:
        codes = [Raw(server).try_connect(username=name, password=text) for text in ("wrong", "example-pass")]
        assert codes == [0x86, 0], name


def test_the_report_names_each_place_and_a_dry_run_writes_nothing(old, tmp_path):
    rules = old.write("acl", "user ada", "topic #", "pattern admin/#", "pattern read dev-%c/#")
    passwords = old.write("passwords", f"ada:{KNOWN_HASHES['2.1']}", "bob:in clear")
    lines = [f"acl_file {rules}", f"password_file {passwords}", "max_queued_messages 5", "\x1b[2J yes"]
    old.configure(
        *lines, "listener 0 /run/mosquitto.sock", "connection c", "address h", "topic $SYS/# out 1", "topic t"
    )
    report = old.report("--dry-run", "--data-dir", "new", "--output", "new.toml")
    assert report["dry_run"] and sorted(path.name for path in tmp_path.iterdir()) == ["mosquitto"]
    assert "under `user ada`" in notes(report, "danger")["acl", 3]
    assert "oldest" in notes(report, "differs")["mosquitto.conf", 8]
    places = {
        ("acl", 4),
        ("passwords", 2),
        ("mosquitto.db", None),
        *(("mosquitto.conf", n) for n in (9, 10, 13)),
    }
    assert notes(report, "not_moved").keys() == places
    text = old.try_import("--dry-run").stdout
    assert f"{rules}:3: this pattern" in text and "1 users" in text
    assert "\x1b" not in text and "in clear" not in text + json.dumps(report)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (
            "passwords",
            f"ada:{KNOWN_HASHES['2.1'][:-9]}".encode(),
            "passwords:1: this password hash is damaged",
        ),
        ("passwords", "ada:x".encode("utf-16"), "UTF-16"),
        ("acl", b"# caf\xe9\nuser caf\xe9", "acl:2: this is not UTF-8"),
        ("acl", b"topic read a # why", "acl:1: + and #"),
        ("acl", b"topic raed a", "acl:1: the word before"),
        ("acl", None, "mosquitto.conf:7: cannot read"),
        ("mosquitto.db", b"SQLite format 3\0", "not a Mosquitto database"),
        ("mosquitto.db", b"\0\xb5\0mosquitto db\0\0\0\0\0\0\0\4", "format 4"),
        ("key.pem", b"no key", "key.pem"),
    ],
)
def test_a_bad_file_gives_its_cause_and_leaves_nothing(old, tmp_path, name, content, words):
    cert, key = make_signed_pair(old.folder, "own", Authority(old.folder, "CA").pair)
    files = [f"certfile {cert}", f"keyfile {shutil.copy(key, old.folder / 'key.pem')}"]
    old.configure(f"password_file {old.write('passwords')}", f"acl_file {old.write('acl')}", *files)
    (old.folder / name).unlink(missing_ok=True)
    if content:
        (old.folder / name).write_bytes(content)
    result = old.try_import("--data-dir", "a/b", "--output", "weirmq.toml")
    assert result.returncode == 1 and words in result.stderr, result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["mosquitto"]


def test_a_shortened_database_is_refused_and_a_damaged_one_never_panics(old):
    old.configure(ANONYMOUS).start()
    leave(Raw(old).connect("away", persistent=True).subscribe("t", 1))
    sender = Raw(old).connect()
    sender.publish_qos1("t"), sender.publish_qos1("kept", retain=True)
    whole = old.stop().database.read_bytes()
    for length in [0, 10, 23, *range(len(whole) - 16, 47, -13)]:
        old.database.write_bytes(whole[:length])
        result = old.try_import("--dry-run")
        assert result.returncode == 1 and "cut short" in result.stderr, (length, result)
    chance = random.Random(1)
    for _ in range(40):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.choice([0, 1, 0x7F, 0xFF])
        old.database.write_bytes(damaged)
        assert old.try_import("--dry-run").returncode in (0, 1)


def test_nothing_that_exists_is_overwritten(old, tmp_path):
    server = old.configure(ANONYMOUS).move()
    configuration = (tmp_path / "weirmq.toml").read_text()
    assert "not empty" in old.try_import("--data-dir", "weirmq-data", "--output", "other.toml").stderr
    assert "exists" in old.try_import("--data-dir", "other", "--output", "weirmq.toml").stderr
    assert "cannot write" in old.try_import("--data-dir", "other", "--output", "no/such.toml").stderr
    assert (tmp_path / "weirmq.toml").read_text() == configuration and not list(tmp_path.glob("other*"))
    Raw(server).connect().ping()
