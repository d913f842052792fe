"""Histories, the ledger, explain, trace, metrics, `$SYS` and the log."""

import http.client
import json
import re

from harness import raw
from harness.api import quote_segment, rules
from harness.observe import metrics
from harness.raw import Raw
from harness.server import BINARY, ROOT, eventually

PUBLISH = "/brokers/default/publish"


def events(server, client_id):
    return [(entry["event"], entry["count"]) for entry in server.api.client(client_id)["history"]]


def wait_until_all_disconnected(server):
    eventually(lambda: server.api.get("/brokers/default")["connections"] == 0)


def start_trace(server, query="", broker="default"):
    """A trace that has started, as an iterator of its events."""
    connection = http.client.HTTPConnection("127.0.0.1", server.ports["http"], 30)
    headers = {"Authorization": f"Bearer {server.api.token}"}
    connection.request("GET", f"/api/v1/brokers/{broker}/trace?{query}", headers=headers)
    lines = map(json.loads, connection.getresponse())
    assert next(lines)["event"] == "started"
    return lines


def read_until(lines, is_last):
    seen = [next(lines)]
    while not is_last(seen[-1]):
        seen.append(next(lines))
    return seen


def test_a_history_outlasts_its_session_and_merges_repeats(server):
    for _ in range(40):
        Raw(server).connect("flapping", keep_alive=30, receive_maximum=7).send(b"\xe0\0").has_ended()
    wait_until_all_disconnected(server)
    assert events(server, "flapping") == [("connected", 40), ("disconnected", 40)]
    client = server.api.client("flapping")
    assert (client["connected"], client["has_session"], client["receive_maximum"]) == (False, False, 7)
    assert re.search("MQTT 5.*keep alive 30 s, Receive Maximum 7", client["history"][0]["message"])
    assert server.api.get("/brokers/default/clients")["items"] == []
    assert "flapping" in server.command("client", "list", "--all")
    assert "no session or history" in server.command("why", "other", status=1)


def test_a_history_is_bounded_and_belongs_to_one_broker(server):
    server.api.broker("other")
    login = server.api.credential("other", acl=[])
    client = Raw(server).connect("nosy", **login)
    assert all(client.try_subscribe(f"topic/{number}", 0) == 0x87 for number in range(500))
    assert Raw(server).try_connect("outsider", username=login["username"], password="wrong") == 0x86
    assert 2 <= len(server.api.client("nosy", "other")["history"]) <= 24
    eventually(lambda: server.api.request("GET", "/api/v1/brokers/other/clients/outsider")[0] == 200)
    for name in ["nosy", "outsider"]:
        server.api.get(f"/brokers/default/clients/{name}", status=404)


def test_a_group_shows_its_backlog_drops_and_shares(server):
    path = f"/brokers/default/groups/{quote_segment('$share/g/jobs')}"
    windows = {"wide": 3, "narrow": 1}
    _members = [
        Raw(server).connect(name, receive_maximum=window).subscribe("$share/g/jobs", 1)
        for name, window in windows.items()
    ]
    for _ in range(10):
        server.api.post(PUBLISH, topic="jobs", qos=1)
    eventually(lambda: server.api.get(path)["queued"] == 6)
    eventually(lambda: server.api.get(path)["oldest_queued"] > 0)
    shares = {one["client_id"]: (one["jobs"], one["share"]) for one in server.api.get(path)["shares"]}
    assert shares == {"wide": (3, 0.75), "narrow": (1, 0.25)}
    assert "narrow" in server.command("group", "show", "$share/g/jobs")
    server.api.post(f"{path}/purge")
    assert (server.api.get(path)["dropped"], server.api.get(path)["oldest_queued"]) == ({"purged": 6}, None)
    assert re.search(r"dropped: purged\s+6", server.command("ledger"))


def test_explain_says_who_would_get_a_message_and_publishes_nothing(server):
    for name, qos in [("away", 1), ("away-plain", 0)]:
        Raw(server).connect(name, persistent=True).subscribe("a/b", qos).close()
    wait_until_all_disconnected(server)
    subscriptions = [
        ("all", "#", 2),
        ("low", "a/+", 0),
        ("self", "a/b", 4),
        ("typo", "A/b/", 0),
        ("other", "c", 0),
    ]
    clients = [
        Raw(server).connect(name).subscribe(wanted, options) for name, wanted, options in subscriptions
    ]
    clients.append(Raw(server).connect("member").subscribe("$share/g/a/b", 1))
    login = server.api.credential(acl=rules("deny all a/b", "allow all #"))
    clients.append(Raw(server).connect("denied", **login).subscribe("a/#"))
    clients.append(Raw(server).connect("refused", **login))
    assert clients[-1].try_subscribe("a/b", 0) == 0x87
    response = server.api.get("/brokers/default/explain", topic="a/b", qos=2, publisher="self")
    assert {one["name"]: (one["outcome"], one["qos"]) for one in response["items"]} == {
        "all": ("sent", 2),
        "low": ("sent", 0),
        "away": ("queued", 1),
        "$share/g/a/b": ("sent", 1),
        "away-plain": ("offline", None),
        "self": ("no_local", None),
        "typo": ("near_miss", None),
        "denied": ("not_authorized", None),
        "refused": ("subscription_refused", None),
    }
    assert "would be refused" in server.command("explain", "a/b", "--from", "denied")
    assert "would reach 5 subscribers" in server.command("explain", "a/b")
    assert "topic" in server.command("explain", "a/#", status=1)
    for client in clients:
        client.ping()
    assert server.api.get("/brokers/default/ledger")["routed"] == 0


def test_a_trace_follows_a_message_and_holds_no_secret(server):
    login = server.api.credential()
    elsewhere = server.api.broker("other")
    everything, by_topic, by_client = (
        start_trace(server, query) for query in ["", "topic=a/%2B", "client=away"]
    )
    Raw(server).connect("neighbour", **elsewhere).publish_qos1("a/b")
    Raw(server).connect("away", persistent=True).subscribe("a/b").close()
    wait_until_all_disconnected(server)
    reader = Raw(server).connect("reader", **login).subscribe("a/b", 1)
    writer = Raw(server).connect("writer")
    writer.publish_qos1("unwatched")
    writer.publish_qos1("a/b", b"planted-payload")
    reader.send(raw.ack(raw.PUBACK, reader.message()[0])).ping()
    eventually(lambda: server.api.client("away")["dropped"])
    writer.publish_qos1("a/end")

    def is_end(line):
        return line["topic"] == "a/end"

    seen = read_until(by_topic, is_end)
    outcomes = {(line["event"], line["client_id"], line["reason"]) for line in seen}
    assert {line["topic"] for line in seen} == {"a/b", "a/end"}
    assert outcomes >= {
        ("in", "writer", None),
        ("routed", "writer", None),
        ("out", "reader", None),
        ("delivered", "reader", None),
        ("dropped", "away", "offline"),
    }
    assert {line["client_id"] for line in read_until(by_client, lambda line: line["event"] == "dropped")} == {
        "away"
    }
    text = str(read_until(everything, is_end))
    assert all(word in text for word in ["CONNECT", "SUBACK", "PUBACK", "unwatched", login["username"]])
    assert not any(word in text for word in ["planted", login["password"], "neighbour"])


def test_the_trace_command_escapes_what_clients_send(server, spawn):
    trace = spawn(BINARY, "trace").wait_for("Tracing")
    Raw(server).connect("a\u202eb").try_subscribe("red\x1b[31m\nforged", 0)
    trace.wait_for("forged")
    assert not re.search("[\x1b\u202e]|^forged", trace.out, re.MULTILINE)
    server.stop()
    trace.finish(1)


def test_a_trace_that_is_not_read_skips_events_and_delays_nothing(server):
    lines = start_trace(server)
    reader = Raw(server).connect().subscribe("t")
    for _ in range(10):
        Raw(server).connect().send(raw.publish("t", b"x") * 10_000).ping()
        assert all(reader.message() for _ in range(10_000))
    assert read_until(lines, lambda line: line["event"] == "skipped")


def test_metrics_count_by_broker_and_for_the_server_with_fixed_labels(server):
    before = set(metrics(server))
    login = server.api.broker("other")
    reader = Raw(server).connect("planted", **login).subscribe("planted").subscribe("own", 4)
    reader.send(raw.publish("planted", b"x") + raw.publish("own", b"x")).message()
    assert Raw(server).try_connect("planted", username="planted@other", password="x") == 0x86
    expected = {
        ("weirmq_connections_accepted_total",): 1,
        ("weirmq_messages_published_total",): 2,
        ("weirmq_messages_routed_total",): 2,
        ("weirmq_messages_delivered_total",): 1,
        ("weirmq_messages_dropped_total", "no_local"): 1,
        ("weirmq_connections_refused_total", "0x86"): 1,
    }
    live = {**expected, ("weirmq_connections",): 1, ("weirmq_subscriptions",): 2}
    for path in ["/metrics", "/api/v1/brokers/other/metrics"]:
        eventually(lambda path=path: metrics(server, path).items() >= live.items())
    assert not any(metrics(server, "/api/v1/brokers/default/metrics").get(key) for key in live)
    assert set(metrics(server)) == before
    server.api.delete("/brokers/other")
    eventually(lambda: metrics(server).items() >= {**expected, ("weirmq_connections",): 0}.items())


def test_the_manual_and_the_dashboard_name_the_metrics_that_exist(server, make_cluster):
    named = set(re.findall(r"`(weirmq_\w+)", (ROOT / "docs/monitoring.md").read_text()))
    single = {name for name in named if not name.startswith("weirmq_cluster_")}
    for one, expected in (
        (server, single),
        (make_cluster().start("a", schemes=["mqtt", "mqtts"]).nodes["a"], named),
    ):
        eventually(lambda one=one, expected=expected: {key[0] for key in metrics(one)} == expected)
    panels = json.loads((ROOT / "grafana/weirmq.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert queries and set(re.findall(r"weirmq_\w+", " ".join(queries))) <= named


def test_sys_topics_describe_the_clients_own_broker(server, paho):
    _stranger = Raw(server).connect(**server.api.broker("other")).subscribe("a")
    everything = paho(server).subscribe("#")
    everything.publish("kept", "x", retain=True)
    watcher = paho(server).subscribe("$SYS/#")
    first = {one.topic.removeprefix("$SYS/broker/"): one.payload.decode() for one in watcher.take(20)}
    loads = [f"load/messages/{way}/{minutes}min" for way in ["received", "sent"] for minutes in [1, 5, 15]]
    counted = [
        f"{what}/{way}" for what in ["messages", "bytes", "publish/messages"] for way in ["received", "sent"]
    ]
    exact = {
        "clients/connected": "2",
        "clients/total": "2",
        "clients/maximum": "2",
        "subscriptions/count": "2",
        "retained messages/count": "1",
        "publish/messages/dropped": "0",
    }
    assert set(first) == {"version", "uptime", *loads, *counted, *exact}
    assert all(float(first[name]) >= 0 for name in loads + counted)
    everything.publish("later", "x")
    again = {one.topic.removeprefix("$SYS/broker/"): one.payload.decode() for one in watcher.take(20)}
    assert again.items() >= {**exact, "publish/messages/received": "2"}.items()
    assert [one.topic for one in everything.take(2)] == ["kept", "later"] and everything.messages.empty()


def test_a_json_log_is_all_json_and_is_rate_limited(serve_config):
    server = serve_config(
        'log_format = "json"\nlog_level = "debug"\nallow_anonymous = true', schemes=["mqtt"]
    )
    for _ in range(1500):
        Raw(server).connect('say "hi"').close()
    server.wait_for("left out")
    server.api.broker("audited")
    server.stop()
    lines = [json.loads(line) for line in server.err.splitlines()]
    assert all(line.keys() >= {"timestamp", "level", "message"} for line in lines)
    assert len(lines) < 2500 and any("created the broker audited" in line["message"] for line in lines)
