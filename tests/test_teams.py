"""A broker's members, invitations and owner."""

import http.client
import re

import pytest
from harness.accounts import PASSWORD, SIGN_UP, Browser
from harness.raw import Raw
from harness.server import eventually

ACME = "/brokers/ada"


@pytest.fixture
def server(serve_config):
    return serve_config(SIGN_UP, schemes=["mqtt"])


@pytest.fixture
def bob(server):
    return Browser(server).sign_up("bob")


def broker_routes(server):
    """The method and URL of each operation on the broker `ada`."""
    paths = server.api.get("/openapi.json")["paths"]
    found = [(method.upper(), path) for path in paths if "{broker}" in path for method in paths[path]]
    assert len(found) > 50
    return [(method, re.sub(r"\{\w+\}", "x", path.replace("{broker}", "ada"))) for method, path in found]


def open_trace(api):
    connection = http.client.HTTPConnection("127.0.0.1", api.port, 30)
    connection.request("GET", f"/api/v1{ACME}/trace", headers={"Authorization": f"Bearer {api.token}"})
    answer = connection.getresponse()
    assert b"started" in answer.readline()
    return answer


def invite(inviter, role):
    return inviter.post(f"{ACME}/invitations", role=role)["url"].split("/join#")[1]


def test_a_viewer_can_use_every_route_that_reads_and_none_that_changes(server, ada, bob):
    login = ada.credential("ada", username="x")
    device = Raw(server).connect("x", persistent=True, **login).subscribe("#").subscribe("$share/g/x")
    assert ada.call("PUT", f"{ACME}/members/bob", {"role": "viewer"}, status=201)["role"] == "viewer"
    before = ada.get("/export"), ada.get(f"{ACME}/audit")["items"][0]

    for caller in [bob, bob.with_token(), bob.with_token(broker="ada")]:
        for method, url in broker_routes(server):
            if url.endswith("/trace"):
                continue
            status, _, answer = caller.request(method, url, None if method == "GET" else {"topic": "x"})
            if method == "GET":
                assert status == ada.request("GET", url)[0] and status not in (401, 403), url
            else:
                assert status == 403 and "viewer" in answer["detail"], (method, url)
        for query in [{}, {"dry_run": "true"}]:
            caller.call(
                "POST", "/apply", {"brokers": {"ada": {"roles": {"x": {"acl": []}}}}}, status=403, **query
            )
    open_trace(bob.with_token())
    assert bob.get(ACME)["access"] == "viewer" and "ada" in bob.get("/export")["brokers"]
    entries = ada.get(f"{ACME}/audit")["items"]
    assert (ada.get("/export"), entries[1]) == before and "created the token" in entries[0]["action"]
    device.ping()


def test_a_removed_member_loses_every_route_and_all_that_it_had_made_for_itself(server, ada, bob):
    ada.put(f"{ACME}/members/bob", role="admin")
    whole, narrow = bob.with_token(), bob.with_token(broker="ada")
    browser_client = Raw(server).connect("tab", **bob.credential("ada", temporary=True, expires_in=3600))
    device = Raw(server).connect("device", **bob.credential("ada"))
    own_invitation = invite(bob, "admin")
    trace = open_trace(whole)

    ada.delete(f"{ACME}/members/bob")
    for caller, status in [(bob, 404), (whole, 404), (narrow, 401)]:
        for method, url in broker_routes(server)[:: 1 if status == 404 else 10]:
            assert caller.request(method, url, None if method == "GET" else {})[0] == status, (method, url)
    for path, member in [("/brokers", "name"), ("/usage", "broker"), ("/audit", "broker")]:
        assert "ada" not in [item[member] for item in whole.get(path)["items"]]
    assert list(whole.get("/export")["brokers"]) == ["bob"]
    whole.call("POST", "/apply", {"brokers": {"ada": {}}}, status=409)
    assert browser_client.disconnect_code() == 0x87
    trace.read()
    bob.call("POST", "/account/memberships", {"invitation": own_invitation}, status=403)
    device.ping()
    # Becoming a member again brings no token back.
    ada.put(f"{ACME}/members/bob", role="admin")
    narrow.get(ACME, status=401)


@pytest.mark.parametrize("change", ["demotion", "suspension", "deletion", "leaving"])
def test_an_admins_browser_client_and_invitations_end_with_its_rights(server, ada, bob, change):
    ada.put(f"{ACME}/members/bob", role="admin")
    browser_client = Raw(server).connect(**bob.credential("ada", temporary=True, expires_in=3600))
    owners_client = Raw(server).connect(**ada.credential("ada", temporary=True, expires_in=3600))
    invite(bob, "admin")
    {
        "demotion": lambda: ada.call("PUT", f"{ACME}/members/bob", {"role": "viewer"}, status=200),
        "suspension": lambda: server.command("account", "suspend", "bob"),
        "deletion": lambda: server.command("account", "delete", "bob"),
        "leaving": lambda: bob.delete("/account/memberships/ada"),
    }[change]()
    assert browser_client.disconnect_code() == 0x87
    assert ada.get(f"{ACME}/invitations")["items"] == []
    owners_client.ping()
    if change == "deletion":
        Browser(server).sign_up("bob").get(ACME, status=404)


def test_an_admin_manages_the_broker_but_cannot_delete_it_or_give_it_away(server, ada, bob):
    ada.put(f"{ACME}/members/bob", role="admin")
    assert bob.post(f"{ACME}/publish", topic="t", payload="x")
    bob.delete(ACME, status=403)
    bob.call("PATCH", ACME, {"owner": "bob"}, status=403)
    bob.delete(f"{ACME}/members/ada", status=409)
    bob.call("PUT", f"{ACME}/members/ada", {"role": "viewer"}, status=409)
    bob.call("PUT", f"{ACME}/members/nobody", {"role": "viewer"}, status=404)
    assert bob.call("PUT", f"{ACME}/members/bob", {"role": "owner"}, status=400)["field"] == "role"
    bob.with_token(broker="ada").call("POST", f"{ACME}/invitations", {"role": "admin"}, status=403)


def test_an_invitation_works_once_and_can_be_withdrawn(server, ada, bob):
    secret = invite(ada, "viewer")
    preview = Browser(server).post("/invitation-preview", invitation=secret)
    assert (preview["broker"], preview["role"], preview["invited_by"]) == ("ada", "viewer", "ada")
    assert secret.split(".")[1] not in str(ada.get(f"{ACME}/invitations")) + server.err
    # The owner's click does not use it up.
    ada.call("POST", "/account/memberships", {"invitation": secret}, status=409)
    bob.post("/account/memberships", invitation=secret)
    assert "viewer" in server.command("member", "list", "--broker", "ada")
    Browser(server).sign_up("eve").call("POST", "/account/memberships", {"invitation": secret}, status=403)

    link = server.command("member", "invite", "--role", "admin", "--broker", "ada")
    server.command("member", "withdraw", ada.get(f"{ACME}/invitations")["items"][0]["id"], "--broker", "ada")
    for wrong in [link.split("#")[1], "", "ada.", "nothing"]:
        bob.call("POST", "/account/memberships", {"invitation": wrong}, status=403)


def test_without_sign_up_an_invitation_makes_an_account_that_can_have_no_broker(serve_config):
    server = serve_config(schemes=["mqtt"])
    server.api.broker("ada")
    guest = Browser(server)
    body = {"name": "guest", "password": PASSWORD}
    guest.call("POST", "/sign-up", body | {"invitation": "ada.wrong"}, status=403)
    assert guest.post("/sign-up", invitation=invite(server.api, "admin"), **body)["broker"] == "ada"
    assert [(one["name"], one["access"]) for one in guest.get("/brokers")["items"]] == [("ada", "admin")]
    assert guest.get("/plans/unlimited")
    guest.call("POST", "/brokers", {"name": "mine"}, status=403)


def test_an_owner_offers_its_broker_to_an_admin_and_the_operator_gives_it_to_anyone(
    server, serve_config, ada, bob
):
    device = Raw(server).connect("device", **ada.credential("ada"))
    assert "admin" in ada.call("PATCH", ACME, {"owner": "bob"}, status=403)["detail"]
    server.command("member", "set", "bob", "--role", "admin", "--broker", "ada")
    for withdraw in [lambda: ada.patch(ACME, owner="ada"), lambda: ada.delete(f"{ACME}/members/bob")]:
        offered = ada.call("PATCH", ACME, {"owner": "bob"}, status=202)
        assert (offered["owner"], offered["offered_to"]) == ("ada", "bob")
        withdraw()
        ada.put(f"{ACME}/members/bob", role="admin")
        bob.call("PATCH", ACME, {"owner": "bob"}, status=403)
    ada.post(f"{ACME}/publish", topic="t", payload="x")
    ada.call("PATCH", ACME, {"owner": "bob"}, status=202)
    server.api.patch("/accounts/bob", max_brokers=1)
    bob.call("PATCH", ACME, {"owner": "bob"}, status=403)
    server.api.patch("/accounts/bob", max_brokers=2)
    assert (bob.patch(ACME, owner="bob")["owner"], ada.get(ACME)["access"]) == ("bob", "admin")
    assert [one.get("/account")["brokers"] for one in (ada, bob)] == [0, 2]
    ada.post("/brokers", name="next")
    assert ada.get("/brokers/next/usage")["items"][0]["messages_published"] == 1

    token = bob.with_token(broker="ada")
    server.api.post("/accounts", name="cy", max_brokers=0)
    assert server.api.call("PATCH", ACME, {"owner": "nobody"}, status=400)["field"] == "owner"
    server.api.call("PATCH", "/brokers/default", {"owner": "cy"}, status=409)
    server.command("broker", "update", "ada", "--owner", "cy")
    bob.get(ACME, status=404)
    token.get(ACME, status=401)
    assert [one["action"] for one in bob.get("/audit")["items"] if one["account"] == "operator"][:2] == [
        'changed the broker ada: owner from "bob" to "cy"',
        "changed the account bob: max_brokers from 1 to 2",
    ]
    server.command("account", "delete", "bob")
    device.ping()

    server.stop()
    server = serve_config(SIGN_UP, schemes=["mqtt"])
    shown = Browser(server).sign_in("ada").get(ACME)
    assert (shown["owner"], shown["access"]) == ("cy", "admin")


def test_in_a_cluster_members_audit_and_usage_are_the_same_through_every_node(make_cluster):
    cluster = make_cluster().start("a", "b", config=SIGN_UP)
    first, second = cluster.nodes.values()
    ada, bob = Browser(first).sign_up("ada"), Browser(second).sign_up("bob")
    ada.put(f"{ACME}/members/bob", role="viewer")
    assert bob.get(ACME)["access"] == "viewer"
    bob.call("POST", f"{ACME}/publish", {"topic": "t"}, status=403)
    ada.delete(f"{ACME}/members/bob")
    bob.get(f"{ACME}/clients", status=404)

    # One of the two brokers runs on the node that does not take the changes.
    for name, browser in [("ada", ada), ("bob", bob)]:
        device = Raw(first).connect("x", **browser.credential(name))
        assert device.publish_qos1("t") == 0x10
        browser.post(f"/brokers/{name}/clients/x/kick")
        for node in cluster.live:
            assert "kick" in node.api.get(f"/brokers/{name}/audit")["items"][0]["action"]
        browser.delete(f"/brokers/{name}")
    for node in cluster.live:

        def published(node=node):
            return {one["broker"]: one["messages_published"] for one in node.api.get("/usage")["items"]}

        eventually(lambda: published() == {"default": 0, "ada": 1, "bob": 1})
