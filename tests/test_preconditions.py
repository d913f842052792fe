"""`ETag` and `If-Match`: a change applies only to the version that its caller has seen."""

import pytest
from harness.accounts import PASSWORD, Browser
from harness.api import rules

RESOURCES = {
    "/brokers/acme": {"plan": "serverless"},
    "/brokers/acme/credentials/pump@acme": {"acl": rules("allow all a")},
    "/accounts/ada": {"max_brokers": 7},
}


def send(server, method, path, tag, body=None):
    headers = {"Authorization": f"Bearer {server.api.token}", "If-Match": tag}
    return server.api.request(method, f"/api/v1{path}", body, headers)


@pytest.mark.parametrize(("path", "change"), RESOURCES.items())
def test_an_old_tag_changes_and_deletes_nothing(server, path, change):
    server.api.broker("acme")
    server.api.credential("acme", username="pump")
    server.api.post("/accounts", name="ada")
    _, headers, first = server.api.request("GET", f"/api/v1{path}")
    assert headers["etag"] == first["etag"]
    server.api.post("/brokers/acme/publish", topic="figures/are/not/settings", payload="x", retain=True)
    status, headers, second = send(server, "PATCH", path, f'"other", W/{first["etag"]}', change)
    assert (status, headers["etag"]) == (200, second["etag"])
    assert send(server, "PATCH", path, first["etag"], change)[0] == 412
    assert send(server, "DELETE", path, first["etag"])[0] == 412
    assert send(server, "PATCH", path, "*", change)[0] == 200
    assert send(server, "DELETE", path, second["etag"])[0] == 204


def test_retained_messages_are_deleted_only_as_counted(server):
    def keep(topic, payload):
        server.api.post("/brokers/default/publish", topic=topic, payload=payload, retain=True)

    def count():
        return server.api.get("/brokers/default/retained/count", filter="a/#")

    path = "/brokers/default/retained?filter=a/%23"
    keep("a/1", "x")
    keep("b", "x")
    before = count()
    keep("a/1", "")
    keep("a/2", "x")
    assert (before["count"], send(server, "DELETE", path, before["etag"])[0]) == (1, 412)
    assert server.command("retained", "count").strip() == "2"
    counted = count()
    keep("a/2", "another payload")
    assert send(server, "DELETE", path, counted["etag"])[2] == {"deleted": 1}


def test_a_password_that_is_given_is_checked_even_after_a_login_link(serve_config):
    server = serve_config("[accounts]\nsign_up = true")
    Browser(server).sign_up("ada")
    ada = Browser(server).follow(server.api.post("/accounts/ada/login-link")["url"])
    ada.call("DELETE", "/account", {"current_password": "that of another account"}, status=403)
    ada.call("DELETE", "/account", {"current_password": PASSWORD}, status=204)


def test_a_number_is_refused_in_plain_words(server):
    problem = server.api.call("POST", "/accounts", {"name": "ada", "max_brokers": 1.5}, status=400)
    assert problem["detail"] == "max_brokers: give a whole number from 0 to 4294967295"
    assert (
        server.api.get("/brokers", limit="ten", status=400)["detail"]
        == "limit: give a whole number, 0 or more"
    )
