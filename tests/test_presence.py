"""The events on `$events/client/`."""

from datetime import UTC, datetime, timedelta

from harness.api import rules
from harness.connectors import Connector, Events
from harness.raw import Raw, packet


def test_events_say_who_came_and_why_it_went(server):
    events = Events(server, "client/#")
    login = server.api.credential()
    first = Raw(server).connect("pump", **login)
    (came,) = events.take(1)
    address = "{}:{}".format(*first.sock.getsockname())
    assert came == {
        "client_id": "pump",
        "username": login["username"],
        "address": address,
        "time": came["time"],
    }
    assert abs(datetime.now(UTC) - datetime.fromisoformat(came["time"])) < timedelta(minutes=5)
    Raw(server).connect("pump", **login).send(packet(0xE0)).has_ended()
    assert [event.get("reason") for event in events.take(3)] == ["taken_over", None, "client"]
    Raw(server).connect('a "quoted" id').close()
    went = events.take(2)[1]
    assert (went["client_id"], went["username"], went["reason"]) == ('a "quoted" id', None, "lost")


def test_only_those_who_may_get_them_and_nobody_can_forge_one(server):
    anonymous = Raw(server).connect().subscribe("#").subscribe("+/client/+")
    narrow = Raw(server).connect(**server.api.credential(acl=rules("allow all #")))
    for client in (anonymous, narrow):
        assert [client.try_subscribe(name, 1) for name in ("$events/#", "$share/g/$events/#")] == [0x87] * 2
    events = Events(server, "client/connected")
    Raw(server).connect(**server.api.broker("other"))
    assert (
        Raw(server).connect("forger", **server.api.credential()).publish_qos1("$events/client/connected")
        == 0x87
    )
    assert [event["client_id"] for event in events.take(1)] == ["forger"]
    events.expect_nothing()
    anonymous.ping()


def test_an_anonymous_client_inherits_no_events_with_a_session(server):
    login = server.api.credential()
    Raw(server).connect("watcher", persistent=True, **login).subscribe("$events/#", 1).close()
    server.api.delete(f"/brokers/default/credentials/{login['username']}")
    heir = Raw(server).connect("watcher", persistent=True)
    assert not heir.session_present
    heir.ping()


def test_a_connector_takes_them_and_causes_none(server, receiver):
    connector = Connector(server, type="http", url=receiver.url, filter="$events/client/#").connected()
    connector.change(batch_size=10).connected()
    Raw(server).connect("pump").close()
    connector.wait_for(delivered=2)
    topics = [record["topic"] for request in receiver.requests for record in request.json]
    assert topics == ["$events/client/connected", "$events/client/disconnected"]
