"""Explain foretells what a publish then really does."""

import pytest
from harness.api import rules
from harness.raw import Raw
from harness.server import eventually


def explain(server, broker="default", **query):
    answer = server.api.get(f"/brokers/{broker}/explain", **{"topic": "t", "qos": 1, **query})
    return answer["refusal"], {one["name"]: one["outcome"] for one in answer["items"]}


@pytest.mark.parametrize("subscription", ["t", "$share/g/t"])
@pytest.mark.parametrize("limit", ["max_queued_messages = 4", 'max_queued_bytes = "20 kB"'])
def test_it_foretells_the_first_publish_that_a_full_queue_refuses(serve_config, limit, subscription):
    server = serve_config(f"[plans.small]\n{limit}")
    login = server.api.broker("b", "small")
    Raw(server).connect("away", persistent=True, **login).subscribe(subscription, 1).close()
    eventually(lambda: server.api.get("/brokers/b")["connections"] == 0)
    publisher = Raw(server).connect("source", **login)
    name = "away" if subscription == "t" else subscription
    accepted = 0
    while publisher.publish_qos1("t", b"x" * 3000) == 0:
        accepted += 1
        assert accepted < 10
        if accepted == 1:
            assert explain(server, "b") == (None, {name: "queued"})
    refusal, outcomes = explain(server, "b")
    assert (limit.split()[0] in refusal, outcomes) == (True, {name: "publish_refused"})


def test_it_foretells_drops_and_disconnects(serve_config):
    lossy = '[plans.lossy]\nmax_queued_messages = 2\nqueue_full = "drop-oldest"'
    server = serve_config(f"{lossy}\n[plans.tight]\nmax_queued_bytes = 5000")
    for broker, outcome in [("lossy", "replaces_oldest"), ("tight", "queue_full")]:
        login = server.api.broker(broker, broker)
        _stalled = Raw(server).connect("stalled", receive_maximum=1, **login).subscribe("t", 1)
        for expected in ["sent", "queued", "queued"]:
            assert explain(server, broker) == (None, {"stalled": expected})
            server.api.post(f"/brokers/{broker}/publish", topic="t", payload="x" * 2000, qos=1)
            server.api.get(f"/brokers/{broker}/ledger")
        assert explain(server, broker) == (None, {"stalled": outcome})
        server.api.post(f"/brokers/{broker}/publish", topic="t", payload="x" * 2000, qos=1)
        eventually(lambda broker=broker: any(server.api.get(f"/brokers/{broker}/ledger")["dropped"].values()))


def test_it_applies_a_subscribers_packet_limit_to_the_byte(server):
    small = Raw(server).connect("small", properties=b"\x27" + (100).to_bytes(4, "big")).subscribe("t", 1)
    for size, outcome in [(93, "too_large"), (92, "sent")]:
        assert explain(server, size=size) == (None, {"small": outcome})
        server.api.post("/brokers/default/publish", topic="t", payload="x" * size, qos=1)
    assert len(small.message()[1]) == 92


def test_it_uses_the_present_rules_of_a_publisher_that_has_gone_or_never_came(server):
    _subscriber = Raw(server).connect("reader").subscribe("t", 1)
    login = server.api.credential(acl=rules("allow all other"))
    Raw(server).connect("gone", **login).close()
    eventually(lambda: not server.api.client("gone")["has_session"])
    assert "would be refused, and reach no one" in server.command("explain", "t", "--from", "gone")
    path = f"/brokers/default/credentials/{login['username']}"
    server.api.patch(path, acl=None)
    assert explain(server, publisher="gone") == (None, {"reader": "sent"})
    server.api.delete(path)
    assert "revoked" in explain(server, publisher="gone")[0]

    assert "access rules are unknown" in server.command("explain", "t", "--from", "new", status=1)
    server.api.credential(client_id="new", acl=[])
    assert explain(server, publisher="new")[1] == {"reader": "publish_refused"}
