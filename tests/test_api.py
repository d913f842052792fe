"""The HTTP API: who may call it, what it says of bad requests, and what it does to clients."""

import http.client
import re
import socket
import ssl

import pytest
from harness import raw
from harness.api import Api, quote_segment, rules
from harness.certificates import make_pair, make_signed_pair
from harness.raw import Raw
from harness.server import ROOT, eventually, weirmq
from openapi_spec_validator import validate

CREDENTIALS, PUBLISH, BANS = (f"/brokers/default/{rest}" for rest in ["credentials", "publish", "bans"])
OPEN_ROUTES = r"/api/v1/(sign-in|sign-up|verify-email|invitation-preview|(password-reset|sso)(/finish)?)"


def operations(server):
    document = server.api.request("GET", "/api/v1/openapi.json", headers={})[2]
    return document, [(method.upper(), path) for path, item in document["paths"].items() for method in item]


def test_the_openapi_document_is_valid_and_the_manual_lists_its_routes(server):
    document, found = operations(server)
    validate(document)
    manual = (ROOT / "docs/api.md").read_text()
    assert [
        path for _, path in found if path.split("{broker}")[-1].removeprefix("/api/v1") + "`" not in manual
    ] == []


def test_every_route_but_the_open_ones_needs_the_token(serve_config):
    server = serve_config('[per_address]\nfailed_logins_per_minute = "unlimited"')
    mqtt_password = server.api.credential()["password"]
    wrong = [
        "Bearer",
        "Bearer ",
        f"Bearer {server.api.token[:-1]}",
        server.api.token,
        f"Bearer {mqtt_password}",
    ]
    found = operations(server)[1]
    assert len(found) > 30
    for method, path in [one for one in found if not re.fullmatch(OPEN_ROUTES, one[1])]:
        for headers in [{}, *({"Authorization": value} for value in wrong)]:
            status = server.api.request(method, re.sub(r"\{\w+\}", "default", path), headers=headers)[0]
            assert status == (200 if path in ("/healthz", "/readyz") else 401), (method, path, headers)


def test_no_route_treats_an_empty_or_invalid_broker_name_as_a_wildcard(server):
    Raw(server).connect("x", persistent=True).publish_qos1("x", retain=True)
    server.api.credential(username="x")
    server.api.broker("other")
    bodies = {"/publish": {"topic": "x"}, "/bans": {"client_id": "x"}, "/invitations": {"role": "viewer"}}
    replacements = {
        "authenticators": {"type": "jwt"},
        "roles": {"acl": []},
        "credentials": {},
        "connectors": {},
        "members": {"role": "viewer"},
    }
    for method, path in [operation for operation in operations(server)[1] if "{broker}" in operation[1]]:
        body = replacements[path.split("/")[5]] if method == "PUT" else bodies.get(path.split("}")[-1], {})
        needs_item = path.count("{") > 1 and method != "PUT"
        names = ["", "*", "%23", "all", "0", "Default"] + (["other"] if needs_item else [])
        for name in names:
            url = re.sub(r"\{\w+\}", "x", path.replace("{broker}", name))
            assert server.api.request(method, url, body)[0] == 404, (method, url)
    assert server.api.get("/brokers/other/retained")["items"] == []
    assert server.api.get("/brokers/default")["retained_messages"] == 1


def test_a_bad_request_names_its_field(server):
    for path, body, field in [
        ("/brokers", {}, "name"),
        ("/brokers", {"name": "Acme"}, "name"),
        ("/brokers", {"name": "a" * 64}, "name"),
        ("/brokers", {"name": 7}, "name"),
        ("/brokers", {"name": "a", "plan": "gold"}, "plan"),
        ("/brokers", {"name": "a", "paln": "sandbox"}, "paln"),
        (CREDENTIALS, {"acl": "all"}, "acl"),
        (CREDENTIALS, {"acls": []}, "acls"),
        (CREDENTIALS, {"acl": rules("allow all #", "permit all #")}, "acl[1].effect"),
        (CREDENTIALS, {"acl": [{"effect": "deny", "action": "all"}]}, "acl[0].filter"),
        (CREDENTIALS, {"acl": rules("deny all a/#/b")}, "acl[0].filter"),
        (CREDENTIALS, {"acl": rules("deny all dev-%c")}, "acl[0].filter"),
        (CREDENTIALS, {"acl": rules("deny all $share/g/a")}, "acl[0].filter"),
        (CREDENTIALS, {"acl": rules(*["allow all a"] * 257)}, "acl"),
        (CREDENTIALS, {"username": "a\x1b[2J"}, "username"),
        (CREDENTIALS, {"username": ""}, "username"),
        (CREDENTIALS, {"password": ""}, "password"),
        (CREDENTIALS, {"client_id": "x" * 1025}, "client_id"),
        (CREDENTIALS, {"certificate": "hello"}, "certificate"),
        (CREDENTIALS, {"max_in_flight": 0}, "max_in_flight"),
        (CREDENTIALS, {"expires_at": "tomorrow"}, "expires_at"),
        (CREDENTIALS, {"expires_at": "2001-01-01T00:00:00Z"}, "expires_at"),
        (CREDENTIALS, {"expires_at": "9999-12-31T23:59:59-23:59"}, "expires_at"),
        (CREDENTIALS, {"expires_in": 2**64 - 1}, "expires_in"),
        (BANS, {}, "address"),
        (BANS, {"address": "example.com"}, "address"),
        (PUBLISH, {"topic": "a/#"}, "topic"),
        (PUBLISH, {"topic": "$SYS/x"}, "topic"),
        (PUBLISH, {"topic": "t", "qos": 3}, "qos"),
        (PUBLISH, {"topic": "t", "payload_base64": "!"}, "payload_base64"),
        (PUBLISH, {"topic": "t", "user_properties": [["a", "\0"]]}, "user_properties"),
        ("/brokers?limit=0", None, "limit"),
        ("/brokers?limit=many", None, "limit"),
        ("/brokers?cursor=x", None, "cursor"),
        ("/brokers/default/clients?sort=colour", None, "sort"),
        ("/brokers/default/retained?filter=a%23", None, "filter"),
        ("/brokers", b"[1]", None),
        ("/brokers", b"[" * 100_000, None),
    ]:
        status, headers, problem = server.api.request(
            "GET" if body is None else "POST", "/api/v1" + path, body
        )
        assert (status, problem["status"], problem.get("field")) == (400, 400, field), (path, problem)
        assert headers["content-type"] == "application/problem+json"
    assert server.api.get(CREDENTIALS)["items"] == []
    assert server.api.delete("/brokers/default/retained", status=400)["field"] == "filter"
    assert server.api.call("POST", "/brokers", {"name": "default"}, status=409)["field"] == "name"
    assert [server.api.request(*call)[2]["status"] for call in [("GET", "/no"), ("PUT", "/healthz")]] == [
        404,
        405,
    ]


def test_lists_are_paged_and_can_be_sorted_by_storage(server):
    api = server.api
    names = [f"client {number}/é" for number in range(7)]
    for number, name in enumerate(names):
        api.post("/brokers", name=f"b{number}")
        Raw(server).connect(name, persistent=True).subscribe(name, 1).subscribe(
            f"$share/g/jobs/{number}", 1
        ).close()
    eventually(lambda: api.get("/brokers/default")["connections"] == 0)
    for number, name in enumerate(names):
        for topic in [name, f"jobs/{number}"]:
            api.post(PUBLISH, topic=topic, payload="x" * 1000 * (number + 1), qos=1, retain=True)

    def listed(path, member, **query):
        pages = api.pages(path, limit=3, **query)
        assert all(len(page) == 3 for page in pages[:-1]) and pages[-1]
        return [item[member] for page in pages for item in page]

    assert listed("/brokers", "name") == [f"b{number}" for number in range(7)] + ["default"]
    assert listed("/brokers/default/clients", "client_id") == names
    assert listed("/brokers/default/clients", "client_id", search="t 3") == [names[3]]
    eventually(lambda: listed("/brokers/default/clients", "client_id", sort="storage") == names[::-1])
    groups = [f"$share/g/jobs/{number}" for number in reversed(range(7))]
    eventually(lambda: listed("/brokers/default/groups", "group", sort="storage") == groups)
    assert listed("/brokers/default/retained", "topic", filter="+/é") == names
    assert api.delete("/brokers/default/retained", filter="+/é") == {"deleted": 7}
    assert len(listed("/brokers/default/retained", "topic")) == 7


def test_large_retained_messages_come_a_few_to_a_page(server):
    for number in range(5):
        server.api.post(PUBLISH, topic=str(number), payload="x" * (3 << 20), retain=True)
    assert [len(page) for page in server.api.pages("/brokers/default/retained")] == [2, 2, 1]


def test_purges_and_deletions_are_durable_once_answered(serve):
    server = serve()
    for name, wanted in [("purged", "t"), ("deleted", "t"), ("one", "$share/one/t"), ("two", "$share/two/t")]:
        Raw(server).connect(name, persistent=True).subscribe(wanted, 1).close()
    eventually(lambda: server.api.get("/brokers/default")["connections"] == 0)
    writer = Raw(server).connect().send(raw.publish("t", b"x", 1) * 40_000)
    assert all(writer.expect(raw.PUBACK) for _ in range(40_000))
    api = server.api
    groups = [f"/brokers/default/groups/{quote_segment(f'$share/{name}/t')}" for name in ["one", "two"]]
    assert (
        api.post("/brokers/default/clients/purged/purge")
        == api.post(f"{groups[0]}/purge")
        == {"purged": 40_000}
    )
    api.delete("/brokers/default/clients/deleted")
    api.delete(groups[1])
    assert api.get("/brokers/default/ledger")["dropped"]["purged"] == 80_000
    server.kill()
    api = serve().api
    clients = [
        (one["client_id"], one["subscription_count"]) for one in api.get("/brokers/default/clients")["items"]
    ]
    assert clients == [("one", 1), ("purged", 1), ("two", 0)]
    assert api.get("/brokers/default/ledger")["pending"] == 0


def test_a_published_message_has_its_properties_and_obeys_the_plan(server, paho):
    watcher = paho(server).subscribe("t")
    properties = {"content_type": "a/b", "response_topic": "r", "correlation_data_base64": "AAE="}
    pairs = [["k", "1"], ["k", "2"]]
    response = server.api.post(
        PUBLISH, topic="t", payload_base64="/w==", qos=1, user_properties=pairs, **properties
    )
    got = watcher.take(1)[0]
    assert (response, got.payload, got.qos) == ({"recipients": 1}, b"\xff", 1)
    seen = got.properties
    assert (seen.ContentType, seen.ResponseTopic, seen.CorrelationData) == ("a/b", "r", b"\0\1")
    assert seen.UserProperty == [("k", "1"), ("k", "2")]
    server.api.broker("small", "sandbox")
    problem = server.api.call(
        "POST", "/brokers/small/publish", {"topic": "t", "payload": "x" * 300_000}, status=400
    )
    assert "max_packet_size" in problem["detail"]


def test_actions_are_logged_at_any_level_with_the_address_that_a_trusted_proxy_gives(serve_config):
    server = serve_config('log_level = "error"\n[http]\ntrusted_proxies = ["127.0.0.2"]')
    headers = {"Authorization": f"Bearer {server.api.token}", "X-Forwarded-For": "192.0.2.1, 192.0.2.2"}
    for name, source in [("direct", "127.0.0.1"), ("proxied", "127.0.0.2")]:
        server.api.request("POST", "/api/v1/brokers", {"name": name}, headers, source)
    server.api.call("POST", "/brokers/default/clients/a%0Aforged/kick", status=404)
    lines = server.err.splitlines()
    assert len(lines) == 3 and "a\\nforged" in lines[2]
    assert "at 127.0.0.1 created the broker direct" in lines[0]
    assert "at 192.0.2.2 created the broker proxied" in lines[1]


@pytest.mark.parametrize(("token", "afterwards"), [("short", 429), ("long" * 8, 200)])
def test_wrong_tokens_are_limited_and_a_short_one_cannot_be_guessed(serve_config, token, afterwards):
    server = serve_config("[per_address]\nfailed_logins_per_minute = 2", env={"WEIRMQ_ADMIN_TOKEN": token})
    tried = ["guess", "guess", "guess", token]
    statuses = [Api(server.ports["http"], one).request("GET", "/api/v1/server")[0] for one in tried]
    assert statuses == [401, 401, 429, afterwards]
    assert not (server.data / "admin-token").exists()


def test_https_serves_the_api_and_commands_still_find_it(serve_config, tmp_path):
    cert, _ = make_pair(tmp_path, "web")
    signed = make_signed_pair(tmp_path, "site", (cert, tmp_path / "web.key"))
    server = serve_config(f'[http]\ncert = "{signed[0].name}"\nkey = "{signed[1].name}"')
    context = ssl.create_default_context(cafile=cert)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    connection = http.client.HTTPSConnection("127.0.0.1", server.ports["https"], context=context)
    connection.request("GET", "/healthz")
    assert connection.getresponse().status == 200
    assert "default" in server.command("broker", "list")
    remote = ["broker", "list", "--server", server.url("https"), "--data-dir", server.data]
    assert "default" in weirmq(*remote, "--cafile", cert).stdout
    assert "certificate" in weirmq(*remote, "--cafile", server.ca).stderr


def test_idle_connections_from_one_address_do_not_shut_out_another(serve):
    server = serve(wrapper=("prlimit", "--nofile=1024"))
    crowd = [
        socket.create_connection(("127.0.0.1", server.ports["http"]), 30, ("127.0.0.2", 0)) for _ in range(50)
    ]
    assert crowd[-1].recv(1) == b""
    assert server.api.get("/brokers/default")["name"] == "default"
