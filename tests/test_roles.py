"""Roles, changing a credential in place, and listeners and server names that choose the broker."""

import pytest
from harness.api import rules
from harness.observe import wait_for_finding
from harness.raw import Raw

ROLE = "/brokers/default/roles/device"


def test_a_credential_s_own_rules_come_before_those_of_its_role(server):
    server.api.call("PUT", ROLE, {"acl": rules("allow all d/%u/#")}, status=201)
    login = server.api.credential(username="pump", role="device", acl=rules("deny publish d/+/admin"))
    client = Raw(server).connect(**login)
    assert [client.publish_qos1(topic) for topic in ("d/pump/x", "d/pump/admin", "e")] == [0x10, 0x87, 0x87]
    server.api.call("PUT", ROLE, {"acl": rules("allow all e")}, status=200)
    assert [client.publish_qos1(topic) for topic in ("d/pump/x", "e")] == [0x87, 0x10]


def test_a_role_must_exist_for_as_long_as_something_has_it(server):
    refused = server.api.call("POST", "/brokers/default/credentials", {"role": "device"}, status=400)
    assert refused["field"] == "role"
    server.command("role", "set", "device", "--rule", "allow all #")
    server.command("credential", "create", "-u", "pump", "--role", "device")
    assert "pump" in server.api.delete(ROLE, status=409)["detail"]
    server.api.patch("/brokers/default/credentials/pump", role=None)
    server.command("role", "delete", "device")
    assert "There are no roles" in server.command("role", "list")


def test_a_new_password_disconnects_the_device_and_keeps_its_session(server):
    path = "/brokers/default/credentials/pump"
    old = {"username": "pump", "password": server.api.call("PUT", path, {}, status=201)["password"]}
    client = Raw(server).connect("a", persistent=True, **old)
    assert not server.api.call("PUT", path, {"max_in_flight": 3}, status=200).get("password")
    server.api.patch(path, password="a new password")
    assert client.disconnect_code() == 0x87
    assert Raw(server).try_connect("a", **old) == 0x86
    assert (
        Raw(server).connect("a", persistent=True, username="pump", password="a new password").session_present
    )


@pytest.mark.parametrize("chooser", ["listener", "server name"])
def test_devices_keep_their_usernames_where_the_broker_is_chosen(serve_config, chooser):
    by_listener = chooser == "listener"
    listener = 'broker = "acme"' if by_listener else ""
    server = serve_config('broker_domain = "mqtt.example.com"', listener, ["mqtts"])

    def device():
        return Raw(server, "mqtts", server_name=None if by_listener else "acme.mqtt.example.com")

    outsiders = [server.api.credential(username="pump"), server.api.broker("other")]
    assert device().try_connect(**outsiders[0]) != 0
    server.api.broker("acme")
    login = server.api.credential("acme", username="pump", acl=rules("allow all d/%u"))
    client = device().connect("a", username="pump", password=login["password"])
    assert client.publish_qos1("d/pump") == 0x10
    assert server.api.client("a", "acme")["connected"]
    device().connect("b", **login)
    assert [device().try_connect("c", **outsider) for outsider in outsiders] == [0x86] * 2
    assert device().try_connect("d", username="unknown", password="x") == 0x86
    wait_for_finding(server, "d", "bad_credentials", "unknown", "acme")
