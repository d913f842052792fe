"""After an import, each client may do what it could at a real Mosquitto, and no more."""

import itertools
import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness.certificates import Authority, make_signed_pair
from harness.old_broker import login
from harness.peers import UNPACKED, free_port
from harness.raw import PING, PINGRESP, Raw, packet
from test_import import KNOWN_HASHES, leave, notes

USERS = ["a", "b", "a/b", "+"]
LEVELS = ["a", "b", "c1", "x-a"]
TOPICS = ["/".join(levels) for depth in (1, 2, 3) for levels in itertools.product(LEVELS, repeat=depth)]
TOPICS += ["$x/a", "/a", "a/"]


def random_filter(chance, placeholders=()):
    levels = chance.choices([*LEVELS, "+", "+", *placeholders], k=chance.randrange(3))
    levels += chance.choices([*LEVELS, "+", "#", "#", "#", *placeholders])
    return "$x/#" if chance.random() < 0.05 else "/".join(levels)


def received(client):
    topics = set()
    client.send(PING)
    while (arrived := client.receive())[0] >> 4 != PINGRESP:
        topics.add(arrived[1][2 : 2 + int.from_bytes(arrived[1][:2], "big")].decode())
    return topics


def decisions(broker, usernames, filters=("#", "$x/#")):
    """For each user: the topics on which it may publish, and those that it gets."""
    found = {}
    for username in usernames:
        client = Raw(broker).connect("c1", **login(username))
        writable = {topic for topic in TOPICS if client.publish_qos1(topic) < 0x80}
        for name in filters:
            client.try_subscribe(name, 0)
        admin = Raw(broker).connect(**login("admin"))
        assert all(admin.publish_qos1(topic) < 0x80 for topic in TOPICS)
        found[username] = (writable, received(client))
        leave(client), leave(admin)
    return found


@pytest.mark.parametrize("seed", range(12))
def test_generated_acl_files_give_the_same_decisions(old, seed):
    chance = random.Random(seed)
    placeholders = ["%u", "%c", "%u", *["x-%u"] * (seed % 3 == 0)]
    lines = []
    for _ in range(30):
        access = chance.choice(["read ", "write ", "readwrite ", "", "deny "])
        topic, pattern = (
            f"topic {access}{random_filter(chance)}",
            f"pattern {access}{random_filter(chance, placeholders)}",
        )
        lines += chance.choices([f"user {chance.choice(USERS)}", topic, pattern], [2, 5, 3])
    rules = old.write("acl", *lines, "user admin", "topic #", "topic $x/#")
    old.configure(
        "allow_anonymous true", f"acl_file {rules}", f"password_file {old.passwords('admin', *USERS)}"
    )
    expected = decisions(old.start(), [None, *USERS])
    assert any(0 < len(topics) < len(TOPICS) for both in expected.values() for topics in both)
    assert decisions(old.stop().move(workers=1), [None, *USERS]) == expected


@pytest.mark.parametrize("seed", range(6))
def test_generated_dynamic_security_gives_the_same_decisions(old, seed):
    chance = random.Random(seed)
    kinds = ["publishClientSend", "publishClientReceive", "subscribePattern"]

    def rule(kind, topic, is_allowed, priority=0):
        return {"acltype": kind, "topic": topic, "allow": is_allowed, "priority": priority}

    def some(key, names):
        return [{key: name, "priority": chance.randrange(3)} for name in chance.sample(names, 2)]

    def random_rules():
        filters = {random_filter(chance) for _ in range(12)} - {"$x/#"}
        priorities = chance.sample(range(100), len(filters))
        return [
            rule(chance.choice(kinds), name, chance.random() < 0.6, priorities.pop())
            for name in sorted(filters)
        ]

    def client(name, roles):
        _, _, iterations, salt, digest = (
            old.passwords(name, name="one").read_text().splitlines()[-1].split("$")
        )
        return {
            "username": name,
            "password": digest,
            "salt": salt,
            "iterations": int(iterations),
            "roles": roles,
        }

    names = ["r1", "r2", "r3", "r4"]
    everything = [rule("publishClientSend", topic, True) for topic in ("#", "$x/#")]
    file = {
        "defaultACLAccess": {name: chance.random() < 0.6 for name in [*kinds[:2], "subscribe"]},
        "clients": [client(name, some("rolename", names)) for name in "abc"]
        + [client("admin", [{"rolename": "admin"}])],
        "groups": [
            {"groupname": name, "roles": some("rolename", names), "clients": some("username", list("abc"))}
            for name in "gh"
        ],
        "roles": [{"rolename": name, "acls": random_rules()} for name in names]
        + [{"rolename": "admin", "acls": everything}],
        "anonymousGroup": "g",
    }
    old.configure("allow_anonymous true", *dynamic_security(old, file))
    users, each_topic = [None, *"abc"], [topic for topic in TOPICS if topic != "$x/a"]
    expected = decisions(old.start(), users, each_topic)
    found = decisions(old.stop().move(workers=1), users, each_topic)
    # The default for publishing does not reach topics that begin with `$`.
    assert found == {name: (writable - {"$x/a"}, readable) for name, (writable, readable) in expected.items()}


def dynamic_security(old, file):
    plugin = next(path for root in (UNPACKED, Path("/")) for path in root.glob("usr/lib/*/mosquitto_dyn*.so"))
    return [f"plugin {plugin}", f"plugin_opt_config_file {old.write('dynamic.json', json.dumps(file))}"]


def test_dynamic_security_of_2_1_keeps_placeholders_pins_and_disabled_clients(old):
    client = {"encoded_password": KNOWN_HASHES["2.1"], "roles": [{"rolename": "device"}]}
    clients = [
        {"username": "pump", "clientid": "p", **client},
        {"username": "off", "disabled": True, **client},
    ]
    roles = [
        {"rolename": "device", "acls": [{"acltype": "publishClientSend", "topic": "d/%u/%c", "allow": True}]}
    ]
    server = old.configure(*dynamic_security(old, {"clients": clients, "roles": roles})).move()
    refused = [("other", "pump"), ("p", "off")]
    assert all(
        Raw(server).try_connect(own, username=name, password="example-pass") >= 0x80 for own, name in refused
    )
    pump = Raw(server).connect("p", username="pump", password="example-pass")
    assert [pump.publish_qos1(topic) for topic in ("d/pump/p", "d/%u/%c")] == [0x10, 0x87]


def test_a_subscription_or_will_outside_the_rules_is_accepted_and_has_no_effect(old):
    rules = old.write("acl", "topic own/#", "user admin", "topic #")
    old.configure("allow_anonymous true", f"acl_file {rules}", f"password_file {old.passwords('admin')}")

    def check(broker):
        admin = Raw(broker).connect(**login("admin")).subscribe("wills/#")
        device = Raw(broker).connect("device", will="wills/device").subscribe("other/#")
        admin.publish_qos1("other/t")
        device.ping()
        assert device.send(packet(0xE0, b"\4")).has_ended()
        admin.ping()

    check(old.start())
    check(old.stop().move(workers=1))


def test_a_rule_without_an_equal_allows_less(old):
    rules = ["user a", "topic literal/%c", "pattern deny open/x-%c/#", "pattern open/#", "pattern own-%c"]
    rules += ["user b", *(f"topic many/{number}" for number in range(300))]
    server = old.configure(
        f"acl_file {old.write('acl', *rules)}", f"password_file {old.passwords('a', 'b')}"
    ).move()
    a, b = Raw(server).connect("c1", **login("a")), Raw(server).connect(**login("b"))
    assert [a.publish_qos1(topic) for topic in ("literal/c1", "open/x-c1/t", "own-c2", "open")] == [
        0x87
    ] * 3 + [0x10]
    assert [b.publish_qos1(f"many/{number}") for number in (255, 256)] == [0x10, 0x87]
    assert notes(old.moved, "not_moved").keys() >= {("acl", 2), ("acl", 3), ("acl", 5), ("passwords", 2)}


def test_each_listener_keeps_its_own_users_and_rules(old, tmp_path):
    authority = Authority(tmp_path, "Company")
    cert, key = make_signed_pair(tmp_path, "server", authority.pair)
    pump, boss, stolen = (authority.issue(name) for name in ("pump", "boss", "stolen"))
    tls = [f"certfile {cert}", f"keyfile {key}", f"cafile {authority.pair[0]}", "require_certificate true"]
    rules = old.write("acl", "topic public", "user boss", "topic #", "pattern own/%u")
    crl = old.write("crl.pem", authority.revoke(stolen))
    settings = {
        "staff": [f"password_file {old.passwords('boss', name='staff')}", "use_username_as_clientid true"],
        "guests": [f"password_file {old.passwords('guest')}", f"acl_file {rules}", "allow_anonymous true"],
        "devices": [*tls, "use_identity_as_username true", f"crlfile {crl}", f"acl_file {rules}"],
        "both": [*tls, f"password_file {old.folder}/passwords", f"acl_file {rules}"],
    }
    ports = {name: free_port() for name in settings} | {"open": old.ports["mqtt"]}
    lines = [line for name, own in settings.items() for line in [f"listener {ports[name]} 127.0.0.1", *own]]
    old.configure("allow_anonymous true", *lines, first="per_listener_settings true")

    def connect(name, username=None, pair=None, client_id="c", **more):
        scheme = "mqtts" if name in ("devices", "both") else "mqtt"
        listener = SimpleNamespace(ports={scheme: ports[name]}, ca=authority.pair[0])
        return Raw(listener, scheme, pair=pair).connect(client_id, **login(username), **more)

    def writable(*way):
        try:
            client = connect(*way)
        except (AssertionError, EOFError, OSError):
            return None
        topics = [
            topic
            for topic in ("public", "own/pump", "own/guest", "secret")
            if client.publish_qos1(topic) < 0x80
        ]
        leave(client)
        return topics

    ways = [(name, user) for name in ("open", "staff", "guests") for user in (None, "boss", "guest", "junk")]
    ways += itertools.product(("devices", "both"), (None, "boss", "guest"), (None, pump, boss))
    ways += [("devices", None, stolen)]
    old.start()
    expected = {way: writable(*way) for way in ways}
    assert len({str(topics) for topics in expected.values()}) == 5
    leave(connect("devices", None, pump, "pump-1", persistent=True).subscribe("own/pump", 1))
    leave(connect("staff", "boss", client_id="any", persistent=True).subscribe("own/pump", 1))
    connect("open").publish_qos1("own/pump", b"queued")
    server = old.stop().move()
    assert connect("devices", "junk", pump, "pump-1", persistent=True).message()[1] == b"queued"
    assert connect("staff", "boss", client_id="other", persistent=True).message()[1] == b"queued"
    assert {way: writable(*way) for way in ways} == expected
    with pytest.raises(AssertionError):
        connect("guests", "boss", client_id="outsider")
    assert "not among this listener's `roles`" in " ".join(server.command("why", "outsider").split())


@pytest.mark.parametrize(
    "line", ["mount_point site/", "plugin /usr/lib/go-auth.so", "clientid_prefixes own-"]
)
def test_a_listener_whose_guard_cannot_move_admits_nobody(old, line):
    server = old.configure("allow_anonymous true", f"password_file {old.passwords('a')}", line).move()
    assert Raw(server).try_connect() == 0x87 and Raw(server).try_connect(**login("a")) == 0x86
    assert "admits nobody" in notes(old.moved, "not_moved")["mosquitto.conf", 8]


def test_an_empty_password_stays_refused(old):
    old.run("mosquitto_passwd", "-b", path := old.passwords(), "empty", "")
    old.configure(f"password_file {path}").start()
    assert Raw(old).try_connect(username="empty", password="") == 0x87
    assert Raw(old.stop().move()).try_connect(username="empty", password="") == 0x86


def test_the_http_port_gives_anonymous_clients_the_listeners_role(serve_config):
    server = serve_config(listener='anonymous = "sandbox"\nanonymous_role = "guest"', schemes=["mqtt"])
    server.command("role", "set", "guest", "--rule", "allow publish open", "--broker", "sandbox")
    server.ports["ws"] = server.ports["http"]
    for client in (Raw(server).connect(), Raw(server, "ws").connect()):
        assert [client.publish_qos1(topic) for topic in ("open", "closed")] == [0x10, 0x87]


def test_limits_become_a_plan(old):
    limits = ["max_packet_size 5000", "max_inflight_messages 3", "max_qos 1", "max_connections 9"]
    server = old.configure(*limits, "retain_available false", "persistent_client_expiration 2w").move()
    (plan,) = [one for one in server.api.get("/plans")["items"] if one["name"] == "mosquitto"]
    expected = {
        "max_packet_size": 5000,
        "max_in_flight": 3,
        "max_qos": 1,
        "max_connections": 9,
        "retain": False,
    }
    assert (
        plan.items() >= (expected | {"max_session_expiry": 14 * 86400, "max_queued_messages": None}).items()
    )
    assert server.api.get("/brokers/default")["plan"] == "mosquitto"
