"""Devices that log in with any certificate from their broker's CA."""

import re
import subprocess
from pathlib import Path

import pytest
from harness.api import rules
from harness.certificates import Authority, issue
from harness.observe import wait_for_finding
from harness.raw import Raw
from harness.server import BINARY, ENV, ROOT

FLEET = "/brokers/default/authenticators/fleet"


@pytest.fixture
def server(serve_config):
    return serve_config('broker_domain = "mqtt.example.com"')


@pytest.fixture
def ca(server, tmp_path):
    authority = Authority(tmp_path, "Company")
    server.api.put("/brokers/default/roles/device", acl=rules("allow all devices/%u/#"))
    server.api.put(FLEET, type="x509", ca=authority.pem, role="device")
    return authority


def device(server, pair, scheme="mqtts", **route):
    return Raw(server, scheme, pair=pair, **route)


@pytest.mark.parametrize("scheme", ["mqtts", "wss"])
def test_the_certificate_names_the_device_whatever_username_it_sends(server, ca, scheme):
    pair = ca.issue("pump-1")
    for login in [{}, {"username": "pump-2"}, {"username": "junk", "password": "junk"}]:
        client = device(server, pair, scheme).connect("any", **login)
        assert [client.publish_qos1(f"devices/{name}/x") for name in ("pump-1", "pump-2")] == [0x10, 0x87]
    shown = server.api.client("any")
    assert (shown["username"], shown["authenticator"]) == ("pump-1", "fleet")


def test_a_renewed_certificate_keeps_its_session_across_a_restart(server, ca, serve_config):
    device(server, ca.issue("pump-1")).connect("p", persistent=True).subscribe("devices/pump-1/in", 1).close()
    assert Raw(server).connect(**server.api.credential()).publish_qos1("devices/pump-1/in", b"kept") == 0
    server.kill()
    server = serve_config()
    assert device(server, ca.issue("pump-2")).try_connect("p", persistent=True) == 0x87
    assert device(server, ca.issue("pump-1")).connect("p", persistent=True).message()[1] == b"kept"


def test_a_new_crl_disconnects_and_refuses_only_those_on_it(server, ca, tmp_path):
    stolen, other = ca.issue("pump-1"), ca.issue("pump-2")
    thief, bystander = device(server, stolen).connect("a"), device(server, other).connect("b")
    (tmp_path / "crl.pem").write_text(ca.revoke(stolen))
    server.command("authenticator", "update", "fleet", "--crl", "crl.pem")
    assert "`crl`" in server.command("authenticator", "set", "fleet", "x509", status=1)
    assert thief.disconnect_code() == 0x87
    bystander.ping()
    assert device(server, stolen).try_connect("c", **server.api.credential()) == 0x87
    wait_for_finding(server, "c", "bad_credentials", "has been revoked")
    assert server.api.get(FLEET)["revoked"] == 1
    device(server, ca.issue("pump-1")).connect("a")


def test_an_intermediate_ca_admits_until_it_is_revoked(server, ca, tmp_path):
    factory = Authority(tmp_path, "Factory", ca)
    cert, key = factory.issue("pump-1")
    cert.write_text(cert.read_text() + factory.pem)
    client = device(server, (cert, key)).connect("a")
    server.api.patch(FLEET, crl=ca.revoke(factory.pair))
    assert client.disconnect_code() == 0x87
    assert device(server, (cert, key)).try_connect("a") == 0x87


def test_why_names_what_is_wrong_with_a_certificate(server, ca, tmp_path):
    not_a_ca = ca.issue("pump-1", "basicConstraints=CA:FALSE")
    forged = issue(tmp_path, "forged", not_a_ca, "extendedKeyUsage=clientAuth", subject="pump-2")
    forged[0].write_text(forged[0].read_text() + not_a_ca[0].read_text())
    cases = {
        "foreign": (Authority(tmp_path, "Stranger").issue("pump-1"), "not from this broker's CA"),
        "expired": (ca.issue("pump-1", days=-1), "expired"),
        "server": (ca.issue("pump-1", "extendedKeyUsage=serverAuth"), "is not valid"),
        "forged": (forged, "client certificate is not"),
    }
    for client_id, (pair, words) in cases.items():
        assert device(server, pair).try_connect(client_id) == 0x87
        wait_for_finding(server, client_id, "bad_credentials", words)


def test_an_alternative_name_can_name_the_device(server, ca):
    server.api.patch(FLEET, subject="san")
    client = device(server, ca.issue("ignored", "subjectAltName=DNS:pump-7.example.com")).connect()
    assert client.publish_qos1("devices/pump-7.example.com/x") == 0x10
    assert device(server, ca.issue("pump-1")).try_connect("nameless") == 0x87


def test_rules_with_the_client_id_pin_it_to_the_subject(server, ca):
    server.api.put("/brokers/default/roles/by-id", acl=rules("allow all devices/%c/#"))
    assert server.api.put(FLEET, type="x509", ca=ca.pem, role="by-id")["pinned"]
    pair = ca.issue("pump-1")
    assert device(server, pair).try_connect("pump-2") == 0x87
    assert device(server, pair).connect("").publish_qos1("devices/pump-1/x") == 0x10


def test_removing_the_authenticator_disconnects_its_devices(server, ca):
    pair = ca.issue("pump-1")
    client = device(server, pair).connect("a")
    server.command("authenticator", "delete", "fleet")
    assert client.disconnect_code() == 0x87
    assert device(server, pair).try_connect("a") == 0x87


def test_a_tenant_that_uploads_the_same_ca_gets_no_device_of_another(server, ca):
    for name in ("acme", "thief"):
        server.api.broker(name)
        server.api.put(f"/brokers/{name}/authenticators/fleet", type="x509", ca=ca.pem)
    pair = ca.issue("pump-1")
    clients = [
        device(server, pair, server_name="acme.mqtt.example.com").connect("a", username="x@thief"),
        device(server, pair).connect("b", username="x@acme"),
        device(server, pair).connect("c"),
    ]
    found = {
        name: [one["client_id"] for one in server.api.get(f"/brokers/{name}/clients")["items"]]
        for name in ("acme", "thief", "default")
    }
    assert found == {"acme": ["a", "b"], "thief": [], "default": ["c"]}
    for client in clients:
        client.ping()


def test_a_private_key_is_never_stored_and_a_foreign_crl_is_refused(server, ca, tmp_path):
    server.api.patch(FLEET, ca=ca.pem + ca.pair[1].read_text())
    assert "PRIVATE" not in server.api.get(FLEET)["ca"]
    for text in ("not PEM", ca.pem):
        assert server.api.call("PATCH", FLEET, {"crl": text}, status=400)["field"] == "crl"


def test_the_guide_leads_to_a_first_message(serve, tmp_path):
    server = serve("--listen", "mqtts://127.0.0.1:0")
    steps = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/guide-fleet.md").read_text(), re.S))
    script = steps.replace("8883", str(server.ports["mqtts"]))
    env = {**ENV, "PATH": f"{Path(BINARY).parent}:{ENV['PATH']}"}
    printed = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=env, text=True)
    assert re.search(r"devices/pump-7/state .*running", printed)
