"""Logins that a web service decides."""

import time

import pytest
from harness.accounts import Browser
from harness.api import rules
from harness.observe import wait_for_finding
from harness.raw import CONNACK, Raw, connect
from harness.server import eventually

HOOK = "/brokers/default/authenticators/hook"
LOGIN = {"username": "pump-1", "password": "its password"}


@pytest.fixture
def server(serve_config, receiver):
    started = serve_config("[accounts]\nsign_up = true", schemes=["mqtt"])
    started.api.put(HOOK, type="http", url=receiver.url, headers={"Authorization": "Bearer hook-secret"})
    return started


def test_it_is_called_once_for_each_connection_and_may_give_rules_and_an_expiry(server, receiver):
    acl = [{"permission": "allow", "action": "publish", "topic": "t/${clientid}"}]
    receiver.answer = lambda _: (200, {"result": "allow", "acl": acl, "expire_at": int(time.time()) + 4})
    client = Raw(server).connect("a", **LOGIN)
    assert [client.publish_qos1(topic) for topic in ("t/a", "t/b")] == [0x10, 0x87]
    (request,) = receiver.requests
    assert request.json == {**LOGIN, "clientid": "a", "peerhost": "127.0.0.1"}
    assert request.headers["authorization"] == "Bearer hook-secret"
    assert client.disconnect_code() == 0x87
    shown = server.api.get(HOOK)
    assert (shown["headers"], shown["header_names"]) == (None, ["Authorization"])


def test_each_answer_has_its_reason_code(server, receiver):
    cases = [
        (204, 0),
        ((200, b"OK"), 0),
        ((200, {"result": "deny"}), 0x86),
        ((200, {"result": "ignore"}), 0x86),
        (401, 0x86),
        (403, 0x86),
        (404, 0x88),
        (500, 0x88),
        ((302, b"", {"Location": "/elsewhere"}), 0x88),
        ((200, b'{"result": '), 0x88),
        ((200, {"acl": "everything"}), 0x88),
        ((200, b" " * 100_000), 0x88),
    ]
    for number, (answer, code) in enumerate(cases):
        receiver.answer = lambda _, answer=answer: answer
        assert Raw(server).try_connect(f"c{number}", username=f"u{number}", password="p") == code, answer
    assert [request.path for request in receiver.requests] == ["/hook"] * len(cases)
    wait_for_finding(server, "c4", "bad_credentials", "401")
    wait_for_finding(server, "c7", "authenticator_unavailable", "500")


def test_a_refusal_is_remembered_and_a_credential_s_password_is_never_sent(server, receiver):
    receiver.answer = lambda request: 200 if request.json["password"] == "right" else 403
    assert [Raw(server).try_connect("a", **LOGIN) for _ in range(2)] == [0x86] * 2
    Raw(server).connect("a", username="pump-1", password="right")
    own = server.api.credential()
    Raw(server).connect(**own)
    assert Raw(server).try_connect(username=own["username"], password="right") == 0x86
    assert [request.json["password"] for request in receiver.requests] == ["its password", "right"]


def test_a_hook_that_hangs_gets_a_limited_number_of_calls_and_delays_no_other_broker(server, receiver):
    receiver.answer = lambda request: 200 if request.path == "/other" else receiver.released.wait() and 200
    server.api.broker("other")
    server.api.put(
        "/brokers/other/authenticators/hook", type="http", url=receiver.url.replace("hook", "other")
    )
    waiting = [Raw(server).send(connect(f"c{number}", **LOGIN)) for number in range(80)]
    eventually(lambda: len(receiver.requests) >= 64)
    Raw(server).connect(username="pump@other", password="p")
    assert receiver.requests[-1].json["username"] == "pump"
    assert {client.expect(CONNACK)[1] for client in waiting} == {0x88}
    wait_for_finding(server, "c0", "authenticator_unavailable")
    assert len(receiver.requests) == 64 + 1


def test_an_account_s_hook_reaches_loopback_only_if_the_operator_allows_it(server, receiver, tmp_path):
    ada = Browser(server).sign_up("ada")
    ada.put("/brokers/ada/roles/device", acl=rules("allow all #"))
    path = "/brokers/ada/authenticators/hook"
    refused = ada.call("PUT", path, {"type": "http", "url": receiver.url}, status=400)
    assert "egress.allow" in refused["detail"]
    ada.put(path, type="http", url=f"http://localhost:{receiver.port}/", role="device")
    assert Raw(server).try_connect("a", username="pump@ada", password="p") == 0x88
    wait_for_finding(server, "a", "authenticator_unavailable", "egress.allow", "ada")
    assert not receiver.requests

    config = tmp_path / "c.toml"
    config.write_text(config.read_text() + '[egress]\nallow = ["127.0.0.1/32"]\n')
    server.reload()
    Raw(server).connect("a", username="pump@ada", password="p")


def test_headers_do_not_follow_a_changed_url(server, receiver):
    assert server.api.call("PATCH", HOOK, {"url": receiver.url + "2"}, status=400)["field"] == "headers"
