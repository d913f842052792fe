"""The connector for web services and InfluxDB, and what all connectors have in common."""

import base64
import json
import time

import pytest
from harness.accounts import Browser
from harness.connectors import Connector, Events, publish_all
from harness.far_sides import Influx
from harness.observe import metrics
from harness.peers import free_port
from harness.raw import Raw, field, publish
from harness.server import eventually
from standardwebhooks import Webhook

CONFIG = "allow_anonymous = true\n[accounts]\nsign_up = true"


@pytest.fixture
def server(serve_config):
    return serve_config(CONFIG, schemes=["mqtt"])


def payloads(receiver):
    return [record["payload"] for request in receiver.requests for record in request.json]


def test_json_batches_are_signed_and_describe_each_message(server, receiver):
    secret = "whsec_" + base64.b64encode(b"a secret of twenty-four bytes").decode()
    settings = {"headers": {"Authorization": "Bearer a-token"}, "secret": secret, "batch_size": 3}
    connector = Connector(server, type="http", url=receiver.url, filter="t/#", paused=True, **settings)
    client = Raw(server).connect("pump")
    client.publish_qos1("t/a", b"\xff", retain=True)
    for number in range(4):
        client.publish_qos1("t/b", b"%d" % number)
    assert "5 messages wait" in connector.finding("connector_paused")
    server.command("connector", "resume", "out")
    connector.wait_for(delivered=5, queued=0, secrets=["headers", "secret"], headers=None, secret=None)
    records = [record for request in receiver.requests for record in request.json]
    first = {"topic": "t/a", "client_id": "pump", "qos": 1, "retain": True, "payload_base64": "/w=="}
    assert records[0] == {"id": records[0]["id"], "time": records[0]["time"], **first}
    assert [record["payload"] for record in sorted(records, key=lambda one: one["id"])[1:]] == list("0123")
    assert max(len(request.json) for request in receiver.requests) == 3
    for request in receiver.requests:
        assert request.headers["authorization"] == "Bearer a-token"
        Webhook(secret).verify(request.body, dict(request.headers))


def test_raw_posts_each_payload_with_its_facts_in_headers(server, receiver):
    url = receiver.url.replace("//", "//ada:its%20password@")
    connector = Connector(server, type="http", url=url, filter="#", format="raw")
    Raw(server).connect("é 1").publish_qos1("a b/ü%", b"\0\1", properties=b"\3" + field("image/png"))
    connector.wait_for(delivered=1, url=receiver.url, username="ada")
    (request,) = receiver.requests
    names = ["content-type", "x-weirmq-topic", "x-weirmq-client-id", "authorization"]
    login = "Basic " + base64.b64encode(b"ada:its password").decode()
    assert [request.headers[name] for name in names] == ["image/png", "a%20b/%C3%BC%25", "%C3%A9%201", login]
    assert request.body == b"\0\1"


def test_failures_are_retried_with_the_same_id_and_not_before_retry_after(server, receiver):
    answers = [(503, b"", {"Retry-After": 2}), (401, b"no such token: a-token"), 404, (200, b"x" * 100_000)]
    times = []
    receiver.answer = lambda _: times.append(time.monotonic()) or answers[len(times) - 1]
    connector = Connector(server, type="http", url=receiver.url, filter="t", headers={"X-Token": "a-token"})
    publish_all(server, "t", ["one"])
    connector.wait_for(state="connected", delivered=1, dead_letters=0, findings=[])
    assert [request.json for request in receiver.requests] == [receiver.requests[0].json] * 4
    assert times[1] >= times[0] + 2
    assert "a-token" not in server.err
    assert metrics(server)["weirmq_connector_failures_total",] == 3


def test_a_refused_message_becomes_a_dead_letter_and_holds_up_no_other(server, receiver):
    accepted = []

    def answer(request):
        texts = [record["payload"] for record in request.json]
        if "7" in texts:
            return 422, b"seven is unlucky, says a-token"
        return 413 if len(texts) > 4 else accepted.extend(texts) or 200

    receiver.answer = answer
    letters = Events(server)
    headers = {"X-Token": "a-token"}
    connector = Connector(server, type="http", url=receiver.url, filter="t", headers=headers, paused=True)
    publish_all(server, "t", range(20))
    connector.change(paused=False).wait_for(delivered=19, dead_letters=1, queued=0)
    assert accepted == [str(number) for number in range(20) if number != 7]
    (letter,) = letters.take(1)
    assert (letter["topic"], letter["payload"]) == ("t", "7")
    assert letter["reason"].endswith("seven is unlucky, says (secret)")
    assert server.api.get("/brokers/default/ledger")["dropped"]["refused"] == 1


def test_dead_letters_wait_for_room_in_the_queue_that_keeps_them(serve_config, receiver):
    server = serve_config("[plans.small]\nmax_queued_messages = 5", schemes=["mqtt"])
    login = server.api.broker("home", "small")
    receiver.answer = lambda request: 400 if request.json[0]["topic"] == "t" else 200
    settings = {"broker": "home", "type": "http", "url": receiver.url}
    keeper = Connector(server, "keeper", filter="$events/dead-letter/#", paused=True, **settings)
    connector = Connector(server, filter="t", **settings)
    publish_all(server, "t", range(5), **login)
    connector.wait_for(dead_letters=5, queued=0)
    publish_all(server, "t", range(5), **login)
    connector.finding("connector_failing", "no room")
    keeper.change(paused=False).wait_for(delivered=10)


def test_a_login_is_neither_quoted_nor_dropped_by_accident(server, receiver):
    receiver.answer = lambda request: (401, request.headers["authorization"].encode())
    settings = {"username": "ada", "password": "its password", "paused": True}
    connector = Connector(server, type="http", url=receiver.url, filter="t", **settings)
    assert connector.test()["text"].endswith("Basic (secret)")
    again = ["connector", "set", "out", "http", "--filter", "t", "--url"]
    for url in (receiver.url, receiver.url.replace("//", "//ada@"), receiver.url + "?group=1"):
        assert "`password`" in server.command(*again, url, status=1)
    server.command(*again, receiver.url.replace("//", "//ada:another@"))
    connector.wait_for(state="paused", secrets=["password"])


def test_qos_0_is_forwarded_or_counted_or_else_queued(server, receiver):
    def publish_qos0(text):
        Raw(server).connect().send(publish("t", text)).ping()

    def outcome():
        return server.api.get("/brokers/default/explain", topic="t", qos=0)["items"][0]["outcome"]

    connector = Connector(server, type="http", url=receiver.url, filter="t").connected()
    publish_qos0(b"live")
    connector.wait_for(delivered=1)
    connector.change(url=f"http://127.0.0.1:{free_port()}").finding("connector_failing", "cannot connect")
    eventually(lambda: outcome() == "offline")
    publish_qos0(b"lost")
    connector.wait_for(dropped_qos0=1, queued=0).finding("connector_dropped_qos0")
    connector.change(queue_qos0=True)
    assert outcome() == "queued"
    publish_qos0(b"kept")
    connector.wait_for(queued=1).change(url=receiver.url).wait_for(delivered=2)
    assert payloads(receiver) == ["live", "kept"]
    assert receiver.requests[1].json[0]["qos"] == 0


def test_influxdb_gets_a_point_for_each_message(server, spawn, tmp_path):
    influx = Influx(spawn, tmp_path)
    letters = Events(server)
    connector = Connector(server, type="http", url=influx.url, filter="t/#", format="influx")
    nested = {"air": {"celsius": 21}, "on": True, "note, =": 'a "b" \\\nc', "none": None, "time": 5}
    publish_all(server, "t/a b,c=d", [json.dumps(nested), 21.5, "open", '{"air": {"celsius": "warm"}}', 22])
    connector.wait_for(delivered=4, dead_letters=1)
    fields = [{"air_celsius": 21, "on": True, "note, =": nested["note, ="], "time_": 5}, {"value": 21.5}]
    fields += [{"text": "open"}, {"value": 22}]
    points = influx.query("SELECT * FROM mqtt")
    assert [{**point, "time": 0} for point in points] == [
        {"time": 0, "topic": "t/a b,c=d", **one} for one in fields
    ]
    assert "type conflict" in letters.take(1)[0]["reason"]

    connector.change(measurement="${topic.2}", tags={"by": "${client_id}"}, fields={"c": "${payload/c}"})
    publish_all(server, "t/air", ['{"c": 1, "other": 2}'], client_id="pump")
    connector.wait_for(delivered=5)
    assert [{**point, "time": 0} for point in influx.query("SELECT * FROM air")] == [
        {"time": 0, "by": "pump", "c": 1}
    ]


def test_its_queue_counts_against_the_plan_and_lasts_until_it_is_purged_or_deleted(serve_config, receiver):
    plan = "[plans.small]\nmax_connectors = 1\nmax_queued_messages = 3\nmax_connections = 1"
    server = serve_config(plan, schemes=["mqtt"])
    client = Raw(server).connect(**server.api.broker("acme", "small"))
    settings = {"type": "http", "url": receiver.url, "filter": "t", "paused": True}
    connector = Connector(server, broker="acme", **settings)
    assert "max_connectors" in server.api.call("PUT", connector.path + "2", settings, status=403)["detail"]
    assert [client.publish_qos1("t") for _ in range(4)] == [0, 0, 0, 0x97]
    connector.finding("queue_filling")
    eventually(lambda: metrics(server)["weirmq_connector_messages_queued",] == 3)
    assert metrics(server)["weirmq_connectors", "paused"] == 1
    assert "Dropped 3" in server.command("connector", "purge", "out", "-b", "acme")

    client.publish_qos1("t", b"for the one that is deleted")
    server.api.delete("/brokers/acme/clients/%24connector%2Fout", status=409)
    server.command("connector", "delete", "out", "-b", "acme")
    assert client.publish_qos1("t") == 0x10
    connector = Connector(server, broker="acme", **{**settings, "paused": False})
    client.publish_qos1("t", b"new")
    connector.wait_for(delivered=1, queued=0)
    assert payloads(receiver) == ["new"]


def test_no_client_can_take_a_connector_s_session(server, receiver):
    Connector(server, type="http", url=receiver.url, filter="t", paused=True)
    for client_id in ("$connector/out", "$connector/later"):
        assert Raw(server).try_connect(client_id, **server.api.credential()) == 0x85


def test_an_account_s_connector_reaches_no_private_address_and_no_secret_follows_a_new_host(server, receiver):
    ada = Browser(server).sign_up("ada")
    path = "/brokers/ada/connectors/out"
    for settings in [
        {"type": "http", "url": receiver.url, "filter": "#"},
        {"type": "postgres", "url": f"postgres://u@[::1]:{receiver.port}/d", "filter": "#"},
        {
            "type": "mqtt",
            "url": "mqtt://localhost:1",
            "fallback_urls": [server.url()],
            "out": [{"filter": "#"}],
        },
    ]:
        assert "egress.allow" in ada.call("PUT", path, settings, status=400)["detail"]
    ada.put(path, type="http", url=f"http://localhost:{receiver.port}", filter="#", password="its password")
    assert "egress.allow" in ada.post(f"{path}/test")["text"]
    assert not receiver.requests
    assert ada.call("PATCH", path, {"url": "http://localhost:1"}, status=400)["field"] == "password"
    assert ada.patch(path, url=f"http://localhost:{receiver.port}/other")["secrets"] == ["password"]


@pytest.mark.parametrize(
    ("field", "settings"),
    [
        ("url", {"type": "postgres", "url": "host=db user=me"}),
        ("url", {"type": "postgres", "url": "postgres://u@127.0.0.1:1/d?sslmode=sometimes"}),
        ("url", {"url": "http://127.0.0.1:1/write?precision=s", "format": "influx"}),
        ("filter", {"filter": "a/#/b"}),
        ("filter", {"filter": "$share/g/a"}),
        ("table", {"table": "readings"}),
        ("tags.a", {"format": "influx", "tags": {"a": "${topik}"}}),
        ("certificate", {"key": "a key alone"}),
        (
            "out[0].qos",
            {"type": "mqtt", "url": "mqtt://127.0.0.1:1", "filter": None, "out": [{"filter": "a", "qos": 3}]},
        ),
        (
            "in[0].filter",
            {"type": "mqtt", "url": "mqtt://127.0.0.1:1", "filter": None, "in": [{"filter": "$SYS/#"}]},
        ),
    ],
)
def test_a_bad_setting_is_named(server, field, settings):
    body = {"type": "http", "url": "http://127.0.0.1:1", "filter": "t", **settings}
    assert server.api.call("PUT", "/brokers/default/connectors/out", body, status=400)["field"] == field


def test_apply_keeps_secrets_and_a_pause(server, receiver, tmp_path):
    (tmp_path / "c1.toml").write_text(
        f'[brokers.default.connectors.out]\ntype = "http"\nurl = "{receiver.url}"\nfilter = "t"\n'
        'headers = { Authorization = { env = "TOKEN" } }\n'
        '[brokers.default.connectors.up]\ntype = "mqtt"\nurl = "mqtt://u:its-password@127.0.0.1:1"\n'
        'out = [{ filter = "a/#", remote_prefix = "site/" }]\n'
    )
    apply = ["apply", "c1.toml"]
    assert "2 created" in server.command(*apply, env={"TOKEN": "a-token"})
    publish_all(server, "t", ["one"])
    server.command("connector", "pause", "up")
    assert "Nothing to change" in server.command(*apply, env={"TOKEN": "a-token"})
    (tmp_path / "c1.toml").write_text(exported := server.command("export"))
    assert "a-token" not in exported and "its-password" not in exported
    assert "Nothing to change" in server.command(*apply, "--prune")
    assert eventually(lambda: receiver.requests)[0].headers["authorization"] == "a-token"
    assert '"payload":"one"' in server.command("connector", "preview", "out")
    assert "site/a/b" in server.command("connector", "preview", "up", "-t", "a/b", "-m", "x")
    assert 'a/# 1 "" site/' in server.command("connector", "show", "up")
