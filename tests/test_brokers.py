"""Isolation, plans, usage and the sandbox."""

import json
import re

import pytest
from harness import raw
from harness.raw import Raw
from harness.server import ROOT, eventually

EVERY_KEY = {
    "max_connections": (1, 1),
    "max_connections_per_address": (2, 2),
    "max_sessions": (3, 3),
    "max_subscriptions": ("unlimited", None),
    "max_qos": (1, 1),
    "retain": (False, False),
    "wildcards": (True, True),
    "shared_subscriptions": (False, False),
    "receive_maximum": (4, 4),
    "receive_maximum_exceeded": ("disconnect", "disconnect"),
    "max_in_flight": (5, 5),
    "topic_alias_maximum": (6, 6),
    "max_packet_size": ("256 KiB", 256 << 10),
    "max_session_expiry": ("30m", 1800),
    "max_queued_messages": (7, 7),
    "max_queued_bytes": ("3 KiB", 3072),
    "queue_full": ("reject", "reject"),
    "max_retained_messages": (8, 8),
    "max_retained_age": ("7d", 7 * 86400),
    "max_storage": ("100MB", 100_000_000),
    "messages_per_second": (9, 9),
    "client_messages_per_second": (10, 10),
    "monthly_traffic": ("10 GiB", 10 << 30),
    "outside_rules": ("accept", "accept"),
    "max_connectors": (2, 2),
}


def test_brokers_share_nothing(server, scheme):
    logins = {"default": {}, "a": server.api.broker("a"), "b": server.api.broker("b")}
    clients = {name: Raw(server, scheme).connect("same-id", **login) for name, login in logins.items()}
    for name, client in clients.items():
        assert client.publish_qos1("state", name.encode(), retain=True) == 0x10
        assert client.subscribe("#").message()[1] == name.encode()
        client.subscribe("$share/g/$jobs")
    for name, client in clients.items():
        assert client.send(raw.publish("t", name.encode())).message()[1] == name.encode()
    for name, client in clients.items():
        client.ping()
        api = server.api
        path = f"/brokers/{name}"
        assert [got["payload"] for got in api.get(f"{path}/retained")["items"]] == [name]
        assert [group["members"] for group in api.get(f"{path}/groups")["items"]] == [1]
        assert [got["username"] for got in api.get(f"{path}/clients")["items"]] == [
            logins[name].get("username")
        ]
        assert (api.get(f"{path}/ledger")["delivered"], api.get(path)["connections"]) == (2, 1)


def test_a_deleted_broker_frees_everything_and_its_name_starts_empty(serve):
    server = serve()
    login = server.api.broker("acme")
    Raw(server).connect("away", persistent=True, **login).subscribe("#", 1).close()
    client = Raw(server).connect("here", will="will", **login)
    for number in range(20):
        client.publish_qos1(f"t/{number}", b"x" * 500_000, retain=True)
    # Reading them brings them into the cache.
    reader = Raw(server).connect("reader", **login).subscribe("t/#")
    assert all(reader.message() for _ in range(20))
    server.api.post("/brokers/acme/bans", client_id="away")
    assert server.api.get("/server")["memory"] > 9_900_000

    server.api.delete("/brokers/acme", status=204)
    assert client.disconnect_code() == 0x98
    server.api.get("/brokers/acme", status=404)
    eventually(lambda: server.api.get("/server")["memory"] == 0)
    eventually(lambda: sum(path.stat().st_size for path in (server.data / "log").iterdir()) < 1_000_000)
    fresh = server.api.broker("acme")
    server.kill()
    server = serve()
    assert Raw(server).try_connect(**login) == 0x86
    assert server.api.get("/brokers/acme/usage")["items"][0]["bytes_in"] == 0
    client = Raw(server).connect("away", persistent=True, **fresh)
    assert not client.session_present
    client.subscribe("#").ping()
    server.api.delete("/brokers/default", status=409)


def test_suspension_outlasts_a_restart_and_can_be_undone(serve):
    server = serve()
    login = server.api.broker("acme")
    client = Raw(server).connect("a", persistent=True, **login).subscribe("t", 1)
    server.api.post("/brokers/acme/publish", topic="t", payload="kept", qos=1)
    client.message()
    assert server.api.patch("/brokers/acme", suspended=True)["connections"] == 0
    assert client.disconnect_code() == 0x98
    server.kill()
    server = serve()
    assert (Raw(server).try_connect(**login), Raw(server).try_connect()) == (0x8A, 0)
    server.api.call("POST", "/brokers/acme/publish", {"topic": "t"}, status=409)
    server.api.patch("/brokers/acme", suspended=False)
    assert Raw(server).connect("a", persistent=True, **login).message()[1] == b"kept"


def test_every_key_of_a_plan_is_read(serve_config):
    keys = "\n".join(f"{key} = {json.dumps(written)}" for key, (written, _) in EVERY_KEY.items())
    api = serve_config(f'[plans.all]\n{keys}\n[plans.bare]\n[plans.more]\nbase = "sandbox"\nmax_qos = 0').api
    assert api.get("/plans/all") == {"name": "all", **{key: meant for key, (_, meant) in EVERY_KEY.items()}}
    assert api.get("/plans/bare") == {**api.get("/plans/unlimited"), "name": "bare"}
    assert api.get("/plans/more") == {**api.get("/plans/sandbox"), "name": "more", "max_qos": 0}


def test_the_manual_gives_the_built_in_plans_as_they_are(server, serve_config):
    built_in = {plan["name"]: plan for plan in server.api.get("/plans")["items"]}
    server.stop()
    rows = re.findall(
        r"^\| `(\w+)` \| (.+?) \| (.+?) \| (.+?) \|", (ROOT / "docs/plans.md").read_text(), re.M
    )
    rows = [row for row in rows if row[0] in EVERY_KEY]
    assert [row[0] for row in rows] == list(EVERY_KEY)

    def toml(cell):
        return cell.replace(",", "") if re.fullmatch(r"[\d,]+|true|false", cell) else json.dumps(cell)

    names = ["unlimited", "serverless", "sandbox"]
    tables = [
        f"[plans.doc-{name}]\n"
        + "".join(f"{row[0]} = {toml(row[column])}\n" for row in rows if row[column] != "half")
        for column, name in enumerate(names, 1)
    ]
    api = serve_config("".join(tables)).api
    assert [{**api.get(f"/plans/doc-{name}"), "name": name} for name in names] == [
        built_in[name] for name in names
    ]


def test_a_plan_is_enforced_on_every_transport(serve_config, scheme):
    server = serve_config(
        '[default_broker]\nplan = "small"\n[plans.small]\nmax_connections = 1\nmax_packet_size = 200',
        'anonymous = "default"',
    )
    first = Raw(server, scheme).connect()
    refusal = Raw(server, scheme).send(raw.connect()).expect(raw.CONNACK)
    assert refusal[1] == 0x97 and b"max_connections" in refusal
    assert first.send(raw.publish("t", b"x" * 200)).disconnect_code() == 0x95
    assert server.api.call("PATCH", "/brokers/default", {"plan": "sandbox"}, status=409)["field"] == "plan"


def test_plans_reload_atomically_and_one_in_use_cannot_be_removed(serve_config, tmp_path):
    server = serve_config("[plans.small]\nmax_subscriptions = 1\n", schemes=["mqtt"])
    config = tmp_path / "c.toml"
    good = config.read_text()
    login = server.api.broker("acme", "small")
    client = Raw(server).connect(**login).subscribe("a")

    def second_subscription():
        return client.send(raw.packet(0x82, b"\0\1\0", raw.field("b"), b"\0")).expect(raw.SUBACK)[-1]

    larger = good.replace("= 1\n", "= 2\n")
    for text, expected_error in [
        (larger + 'anonymous = "sandbox"\n[plans.other]\nmax_qos = 7\n', "from 0 to 2"),
        (larger.replace("small", "renamed") + 'anonymous = "sandbox"\n', "acme is on the plan small"),
        (larger + 'anonymous = "sandbox"\n[http]\ncert = "no.pem"\nkey = "no.pem"\n', "needs a restart"),
    ]:
        config.write_text(text)
        assert expected_error in server.reload()
        assert (second_subscription(), Raw(server).try_connect()) == (0x97, 0x87)
        server.api.get("/brokers/sandbox", status=404)
    config.write_text(larger)
    assert "reloaded the configuration" in server.reload()
    assert second_subscription() == 0

    server.stop()
    config.write_text(good.replace("small", "renamed"))
    assert "Keep [plans.small]" in server.command("serve", "-c", config, "--http", "127.0.0.1:0", status=1)


def test_a_broker_changes_plan_while_it_runs(server):
    login = server.api.broker("acme", "sandbox")
    client = Raw(server).connect(**login)
    server.api.patch("/brokers/acme", plan="serverless")
    assert client.publish_qos1("t", b"x" * 300_000) == 0x10
    server.api.patch("/brokers/acme", plan="sandbox")
    assert client.disconnect_code() == 0x98


def test_serverless_fits_a_large_zigbee_home(server):
    login = server.api.broker("home", "serverless")
    bridge = Raw(server).connect("zigbee2mqtt", **login)
    assert bridge.publish_qos1("zigbee2mqtt/bridge/devices", b"x" * 1_500_000, retain=True) == 0x10
    assistant = Raw(server).connect("assistant", persistent=True, **login)
    filters = [raw.field(f"zigbee2mqtt/device {number}/availability") + b"\1" for number in range(600)]
    assert assistant.send(raw.packet(0x82, b"\0\1\0", *filters)).expect(raw.SUBACK)[3:] == b"\1" * 600
    assert len(assistant.subscribe("zigbee2mqtt/bridge/#").message()[1]) == 1_500_000


def test_usage_survives_a_stop_and_a_kill_and_the_quota_is_still_enforced(serve_config):
    plan = '[plans.small]\nmonthly_traffic = "10 kB"'
    server = serve_config(plan)
    login = server.api.broker("acme", "small")
    client = Raw(server).connect(**login).subscribe("t")
    client.send(raw.publish("t", b"x" * 3000, retain=True)).message()
    server.stop()

    def total(field, period):
        return sum(row[field] for row in server.api.get("/brokers/acme/usage", period=period)["items"])

    server = serve_config(plan)
    for period in ["hour", "month"]:
        counted = ["connections", "messages_published", "messages_delivered"]
        assert [total(field, period) for field in counted] == [1, 1, 1]
        assert all(total(field, period) > 3000 for field in ["bytes_in", "bytes_out", "peak_storage"])
    client = Raw(server).connect(**login)
    assert client.publish_qos1("t", b"x" * 5000) == 0x97
    directory = server.data / "directory.redb"
    eventually(lambda: re.search(rb'"bytes_in":8\d\d\d', directory.read_bytes()))
    # The usage write has begun. This request returns only after it has finished.
    server.api.get("/brokers/acme")
    server.kill()
    assert Raw(serve_config(plan)).try_connect(**login) == 0x97


def test_one_setting_opens_a_sandbox_beside_private_brokers(serve_config):
    server = serve_config(listener='anonymous = "sandbox"')
    private = Raw(server).connect(**server.api.credential()).subscribe("#")
    connack = (guest := Raw(server)).send(raw.connect("guest", persistent=True)).expect(raw.CONNACK)
    assert b"\x11" + (1800).to_bytes(4, "big") in connack
    assert guest.publish_qos1("t") == 0x10
    private.ping()
    assert server.api.get("/brokers/sandbox")["plan"] == "sandbox"
    assert Raw(server).try_connect(username="nobody") == 0x86


def test_anonymous_clients_are_refused_while_their_broker_is_not_there(serve_config):
    server = serve_config(listener='anonymous = "guests"')
    assert Raw(server).try_connect() == 0x87 and "weirmq broker create guests" in server.err
    assert server.api.post("/brokers", name="guests")["plan"] == "sandbox"
    guest = Raw(server).connect()
    assert server.api.get("/brokers/guests")["connections"] == 1
    server.api.delete("/brokers/guests")
    assert (guest.disconnect_code(), Raw(server).try_connect()) == (0x98, 0x87)


def test_a_lost_metadata_store_loses_no_message_and_grants_no_access(serve):
    server = serve()
    login = server.api.broker("acme")
    Raw(server).connect(**login).publish_qos1("t", b"kept", retain=True)
    server.stop()
    (server.data / "directory.redb").unlink()
    server = serve()
    assert "recovered-2" in server.err and server.api.get("/brokers/recovered-2")["suspended"]
    assert server.api.get("/brokers/recovered-2/retained")["items"][0]["payload"] == "kept"
    assert Raw(server).try_connect(**login) == 0x86
    Raw(server).connect(**server.api.broker("new")).subscribe("#").ping()


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_a_damaged_metadata_store_prevents_startup(serve, how):
    server = serve()
    server.api.post("/brokers", name="acme")
    getattr(server, how)()
    directory = server.data / "directory.redb"
    directory.write_bytes(directory.read_bytes().replace(b'"name":"acme"', b'"name":"acne"'))
    output = server.command("serve", "--listen", "mqtt://127.0.0.1:0", "--http", "127.0.0.1:0", status=1)
    assert "directory.redb" in output and "backup" in output
    assert "directory.redb" in server.command("repair", status=1)
