"""Logging in, access rules, revocation and secrets, on every transport."""

import json
import select
import ssl
import stat

import pytest
import websocket
from harness import raw
from harness.api import quote_segment, rules
from harness.certificates import make_pair, make_signed_pair
from harness.raw import CONNACK, Raw, connect
from harness.server import eventually


@pytest.mark.parametrize("chosen", [{}, {"username": "alice", "password": "correct horse é"}])
def test_only_the_right_password_is_accepted_after_a_restart(serve, scheme, chosen):
    server = serve()
    server.api.broker("acme")
    login = server.api.credential("acme", **chosen)
    assert login["username"].endswith("@acme")
    server.kill()
    server = serve()
    owner = None
    for _ in range(2):
        wrong = [
            {"password": login["password"][:-1]},
            {"password": ""},
            {"password": None},
            {"username": "alice"},
        ]
        assert [Raw(server, scheme).try_connect("a", **{**login, **change}) for change in wrong] == [0x86] * 4
        owner = owner or Raw(server, scheme).connect("a", **login)
    owner.ping()


def test_packets_sent_behind_a_slowly_checked_connect_are_kept(server):
    login = server.api.credential(password="chosen")
    watcher = Raw(server).connect().subscribe("t")
    Raw(server).send(raw.connect("a", **login) + raw.publish("t", b"one shot") + b"\xe0\0").close()
    assert watcher.message()[1] == b"one shot"


def test_rules_and_revocation_act_on_every_transport(server, scheme):
    api = server.api
    login = api.credential(username="dev", acl=rules("deny all d/%u/secret", "allow all d/%u/#"))
    watcher = Raw(server).connect().subscribe("#")
    client = (
        Raw(server, scheme).connect("a", persistent=True, will="d/dev/will", **login).subscribe("d/+/in", 1)
    )
    assert [client.publish_qos1(topic) for topic in ["d/you/x", "d/dev/secret", "d/dev/x"]] == [0x87, 0x87, 0]
    watcher.message()
    api.patch("/brokers/default/credentials/dev", acl=rules("allow publish d/dev/will"))
    assert client.publish_qos1("d/dev/x") == 0x87
    assert api.get("/brokers/default/clients/a")["subscriptions"] == []
    api.delete("/brokers/default/credentials/dev", status=204)
    assert not api.get("/brokers/default/clients/a")["connected"]
    assert (client.disconnect_code(), Raw(server, scheme).try_connect("a", **login)) == (0x87, 0x86)
    watcher.ping()


def test_a_new_credential_takes_over_a_session_only_after_the_old_is_revoked(server):
    api = server.api
    old = server.api.broker("acme")
    new = api.credential("acme")
    Raw(server).connect("device", persistent=True, **old).subscribe("t", 1).close()
    eventually(lambda: api.get("/brokers/acme")["connections"] == 0)
    api.post("/brokers/acme/publish", topic="t", payload="waiting", qos=1)
    assert Raw(server).try_connect("device", persistent=True, **new) == 0x87
    api.delete(f"/brokers/acme/credentials/{quote_segment(old['username'])}")
    assert Raw(server).connect("device", persistent=True, **new).message()[1] == b"waiting"


def test_a_recreated_username_is_a_new_credential(server):
    first = server.api.credential(username="dev")
    server.api.call("POST", "/brokers/default/credentials", {"username": "dev"}, status=409)
    server.api.delete("/brokers/default/credentials/dev")
    second = server.api.credential(username="dev")
    assert (Raw(server).try_connect(**first), Raw(server).try_connect(**second)) == (0x86, 0)


def test_expiry_disconnects_and_can_be_extended(server):
    login = server.api.credential(username="dev")
    path = "/brokers/default/credentials/dev"
    client = Raw(server).connect(**login)
    server.api.patch(path, expires_in=1)
    assert (client.disconnect_code(), Raw(server).try_connect(**login)) == (0x87, 0x86)
    assert server.api.get(path)["expired"]
    server.api.patch(path, expires_at=None)
    Raw(server).connect(**login)


def test_a_client_id_is_a_suggestion_unless_it_is_pinned(server):
    Raw(server).connect("any", **server.api.credential())
    login = server.api.credential(client_id="pump-7")
    assert Raw(server).try_connect("pump-8", **login) == 0x87
    assert b"pump-7" in Raw(server).send(raw.connect("", **login)).expect(raw.CONNACK)


def test_no_username_reaches_into_another_broker(server):
    server.api.broker("a")
    server.api.broker("b")
    server.api.call("POST", "/brokers/default/credentials", {"username": "x@a"}, status=400)
    assert server.api.credential(username="alice@example.com")["username"] == "alice@example.com"
    assert server.api.credential("b", username="x@a")["username"] == "x@a@b"
    login = server.api.credential("a", username="x@a")
    server.api.delete("/brokers/default/credentials/x@a", status=404)
    server.api.delete("/brokers/b/credentials/x@a")
    server.api.delete("/brokers/b/credentials/x@a", status=404)
    Raw(server).connect("mine", persistent=True, **login)
    assert server.api.get("/brokers/a/clients/mine")["username"] == "x@a"


@pytest.mark.parametrize("secure", ["mqtts", "wss"])
def test_a_client_certificate_is_one_credential(serve_config, tmp_path, secure):
    ca = make_pair(tmp_path, "devices")
    other_ca = make_pair(tmp_path, "strangers")
    mapped, unmapped = (make_signed_pair(tmp_path, name, ca) for name in ["mapped", "unmapped"])
    foreign = make_signed_pair(tmp_path, "foreign", other_ca)
    server = serve_config(listener='client_ca = "devices.crt"', schemes=[secure])
    api = server.api
    password = server.api.broker("acme")
    pem = "\ufeff" + mapped[0].read_text().replace("\n", " \r\n")
    login = api.credential("acme", certificate=pem, acl=rules("allow publish t"))
    api.credential("acme", certificate=foreign[0].read_text())
    assert login["password"] is None
    api.call("POST", "/brokers/default/credentials", {"certificate": pem}, status=409)

    client = Raw(server, secure, pair=mapped).connect("a")
    assert (client.publish_qos1("t"), client.publish_qos1("u"), api.get("/brokers/acme")["connections"]) == (
        0x10,
        0x87,
        1,
    )
    assert Raw(server, secure, pair=mapped).try_connect(**password) == 0x86
    assert Raw(server, secure, pair=unmapped).try_connect() == 0x87
    assert Raw(server, secure, pair=unmapped).try_connect(username=login["username"], password="") == 0x86
    assert Raw(server, secure, pair=unmapped).try_connect(**password) == 0
    for pair in [None, foreign]:
        with pytest.raises((ssl.SSLError, ConnectionError, EOFError, websocket.WebSocketException)):
            Raw(server, secure, pair=pair).try_connect(**password)

    api.delete(f"/brokers/acme/credentials/{login['username']}")
    assert (client.disconnect_code(), Raw(server, secure, pair=mapped).try_connect()) == (0x87, 0x87)
    ca[0].write_text("not a certificate")
    assert "holds no certificate" in server.reload()
    assert Raw(server, secure, pair=unmapped).try_connect(**password) == 0
    ca[0].write_bytes(other_ca[0].read_bytes())
    server.reload()
    assert Raw(server, secure, pair=foreign).try_connect() == 0


def test_secrets_are_in_no_log_response_or_world_readable_file(serve_config, tmp_path):
    server = serve_config('log_level = "debug"')
    api = server.api
    generated = api.credential()
    chosen = api.credential(username="dev", password="planted-secret")
    for login in [generated, chosen, {**chosen, "password": "planted-mistake"}]:
        Raw(server).try_connect(**login)
    responses = [
        api.get(f"/brokers/default/{rest}") for rest in ["credentials", "credentials/dev", "clients"]
    ]
    for body in [{"password": 7654321}, {"password": "planted\nline"}, b'{"password": "planted']:
        responses.append(api.call("POST", "/brokers/default/credentials", body, status=400))
    responses.append(
        api.request("GET", "/api/v1/server", headers={"Authorization": "Bearer planted-token"})[2]
    )
    server.command("backup", "b.tar")
    server.stop()

    files = [path for path in server.data.rglob("*") if path.is_file()]
    stored = b"".join(path.read_bytes() for path in files if path.name not in ("admin-token", "reserve"))
    seen = (server.out + server.err + repr(responses)).encode()
    for secret in [generated["password"], "planted", "7654321", api.token]:
        assert secret.encode() not in seen + stored
    assert b"argon2" not in seen and b"$argon2id$" in stored
    readable = [
        path.name for path in [*files, tmp_path / "b.tar"] if stat.S_IMODE(path.stat().st_mode) & 0o077
    ]
    assert readable == ["ca.pem"]


def test_a_new_credential_whose_rules_use_the_client_id_is_pinned_unless_that_is_declined(server):
    own = rules("allow all devices/%c/#")
    bodies = [{"acl": own}, {"acl": own, "pinned": False}, {"acl": rules("allow all devices/%u/#")}]
    logins = [server.api.credential(**body) for body in bodies]
    assert [Raw(server).try_connect(f"other-{n}", **login) for n, login in enumerate(logins)] == [0x87, 0, 0]
    create = ["credential", "create", "--json", "--rule", "allow all devices/%c/#"]
    assert [json.loads(server.command(*create, *more))["pinned"] for more in ([], ["--no-pin"])] == [
        True,
        False,
    ]


def test_one_brokers_password_checks_do_not_delay_another_brokers_login(serve):
    server = serve()
    for broker, count in [("fleet", 60), ("other", 1)]:
        server.api.post("/brokers", name=broker, plan="unlimited")
        for number in range(count):
            server.api.credential(broker, username=f"u{number}", password="chosen")
    fleet = [Raw(server) for _ in range(60)]
    for number, device in enumerate(fleet):
        device.send(connect(f"d{number}", username=f"u{number}@fleet", password="chosen"))
    Raw(server).connect("c", username="u0@other", password="chosen")
    assert len(select.select([device.sock for device in fleet], [], [], 0)[0]) < 50


def test_an_unknown_username_waits_in_the_same_queue_as_a_wrong_password(server):
    names = [f"u{number}" for number in range(30)]
    for name in names:
        server.api.credential(username=name, password="chosen")
    known = [Raw(server) for _ in names]
    unknown = Raw(server)
    for client, name in zip(known, names, strict=True):
        client.send(connect(name, username=name, password="wrong"))
    known[0].expect(CONNACK)
    assert unknown.try_connect("x", username="nobody", password="wrong") == 0x86
    assert len(select.select([client.sock for client in known[1:]], [], [], 0)[0]) > 20
