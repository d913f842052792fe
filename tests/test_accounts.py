"""Accounts, their sign-ins and tokens, and what each may reach. `web/tests` has the same in a browser."""

import http.client
import json
import re
import shutil

import pytest
from harness.accounts import PASSWORD, SIGN_UP, Browser
from harness.api import Api, quote_segment
from harness.raw import Raw
from harness.server import ROOT, eventually, weirmq


@pytest.fixture
def server(serve_config):
    return serve_config(SIGN_UP, schemes=["mqtt"])


def names(page):
    return [one["name"] for one in page["items"]]


def test_sign_up_is_off_until_a_reload_turns_it_on_and_is_limited_by_address(serve_config, tmp_path):
    server = serve_config(schemes=["mqtt"])
    body = {"name": "ada", "password": PASSWORD}
    assert "sign-up is off" in Browser(server).call("POST", "/sign-up", body, status=403)["detail"]
    file = tmp_path / "c.toml"
    file.write_text(SIGN_UP + "[per_address]\nsign_ups_per_hour = 2\n" + file.read_text())
    server.reload()
    for wrong, status, field in [
        ({"name": "a b"}, 400, "name"),
        ({"name": "Operator"}, 409, "name"),
        ({"password": "short"}, 400, "password"),
    ]:
        assert Browser(server).call("POST", "/sign-up", body | wrong, status=status)["field"] == field
    assert Browser(server).post("/sign-up", **body)["broker"] == "ada"
    assert server.api.get("/brokers/ada")["plan"] == "serverless"
    assert Browser(server).post("/sign-up", name="default", password=PASSWORD)["broker"] != "default"
    third = body | {"name": "third"}
    assert "sign_ups_per_hour" in Browser(server).call("POST", "/sign-up", third, status=429)["detail"]
    Browser(server, "127.0.0.2").sign_up("third")


def test_an_account_is_held_to_its_limits_and_denied_operator_routes(server, ada):
    for method, path, body in [
        ("GET", "/accounts", None),
        ("PATCH", "/accounts/ada", {"max_brokers": 9}),
        ("POST", "/accounts/operator/login-link", {}),
        ("GET", "/backup", None),
        ("POST", "/server/bans", {"client_id": "x"}),
        ("PATCH", "/brokers/ada", {"plan": "unlimited"}),
        ("POST", "/brokers", {"name": "big", "plan": "unlimited"}),
        ("POST", "/brokers", {"name": "gift", "owner": "operator"}),
    ]:
        ada.call(method, path, body, status=403)
    assert ada.request("GET", "/metrics")[0] == 403
    for name in ["default", "sandbox", "recovered-1"]:
        ada.call("POST", "/brokers", {"name": name}, status=409)
    server.command("account", "update", "ada", "--max-brokers", 2, "--plan", "unlimited")
    assert ada.post("/brokers", name="big")["plan"] == "unlimited"
    assert "limited to 2" in ada.call("POST", "/brokers", {"name": "third"}, status=403)["detail"]
    server.command("broker", "create", "third", "--owner", "ada")
    assert names(ada.get("/brokers")) == ["ada", "big", "third"]
    server.command("broker", "suspend", "big")
    ada.delete("/brokers/big", status=403)


def test_a_token_is_scoped_to_its_brokers_and_cannot_manage_the_account(server, ada):
    ada.post("/brokers", name="second")
    whole = ada.with_token()
    narrow = ada.with_token(broker="second")
    assert (names(whole.get("/brokers")), names(narrow.get("/brokers"))) == (["ada", "second"], ["second"])
    Raw(server).connect(**narrow.credential("second"))
    narrow.get("/brokers/ada/clients", status=404)
    narrow.delete("/brokers/second", status=403)
    ada.call("POST", "/account/tokens", {"name": "theirs", "broker": "default"}, status=404)
    for method, path, body in [
        ("POST", "/account/tokens", {"name": "more"}),
        ("POST", "/account/password", {"current_password": PASSWORD, "password": "something else"}),
        ("DELETE", "/account", {"current_password": PASSWORD}),
    ]:
        whole.call(method, path, body, status=403)
    listed = ada.get("/account/tokens")["items"]
    assert whole.token not in json.dumps(listed)
    ada.delete(f"/account/tokens/{next(one['id'] for one in listed if not one['broker'])}")
    whole.get("/brokers", status=401)

    # A new broker with the same name is outside the old token's scope.
    ada.delete("/brokers/second")
    ada.post("/brokers", name="second")
    narrow.get("/brokers/second", status=401)
    brief = ada.with_token(expires_in=1)
    eventually(lambda: brief.request("GET", "/api/v1/brokers")[0] == 401)


def test_a_cookie_is_accepted_only_with_the_portals_header_and_origin(server, ada):
    cookie = {"Cookie": ada.cookie}
    path = "/api/v1/brokers/ada/credentials"
    portal = cookie | {"X-WeirMQ-Portal": "1"}
    for headers, status in [
        (cookie, 403),
        (portal | {"Origin": "http://127.0.0.1:1"}, 403),
        (portal | {"Sec-Fetch-Site": "same-site"}, 403),
        ({"Authorization": f"Bearer {ada.cookie.split('=')[1]}"}, 401),
        (portal | {"Origin": f"http://127.0.0.1:{ada.port}"}, 201),
    ]:
        assert ada.request("POST", path, {}, headers)[0] == status, headers
    copy = Browser(server, cookie=ada.cookie)
    ada.delete("/sign-in")
    copy.get("/account", status=401)


def test_guessing_is_slowed_without_locking_the_owner_out(server, ada):
    guesser = Browser(server, "127.0.0.2")
    body = {"name": "ada", "password": "a wrong guess"}
    guesser.sign_in("nobody", status=401)
    statuses = [guesser.request("POST", "/api/v1/sign-in", body)[0] for _ in range(20)]
    assert statuses[:10] == [401] * 10 and 429 in statuses
    Browser(server).sign_in("ADA ")


def test_a_new_password_ends_other_sign_ins_and_a_reset_ends_tokens_too(server, ada):
    other = Browser(server).sign_in("ada")
    token = ada.with_token()
    ada.call("POST", "/account/password", {"password": "the second one"}, status=400)
    ada.post("/account/password", current_password=PASSWORD, password="the second one")
    assert [one.request("GET", "/api/v1/account")[0] for one in (ada, other, token)] == [200, 401, 200]
    link = server.command("account", "login-link", "ada", "--reset-password")
    assert [one.request("GET", "/api/v1/account")[0] for one in (ada, token)] == [401, 401]
    other.sign_in("ada", "the second one", 401).follow(link).post("/account/password", password=PASSWORD)
    ada.follow(link, 401).sign_in("ada")


def test_suspending_ends_connections_sign_ins_tokens_and_traces_and_keeps_data(server, ada):
    login = ada.credential("ada")
    token = ada.with_token()
    device = Raw(server).connect("pump", persistent=True, **login)
    watcher = http.client.HTTPConnection("127.0.0.1", token.port, 30)
    watcher.request("GET", "/api/v1/brokers/ada/trace", headers={"Authorization": f"Bearer {token.token}"})
    trace = watcher.getresponse()
    assert trace.status == 200
    server.command("account", "suspend", "ada")
    assert (device.disconnect_code(), Raw(server).try_connect(**login)) == (0x98, 0x8A)
    trace.read()
    ada.sign_in("ada", status=403)
    server.command("account", "resume", "ada")
    assert [one.request("GET", "/api/v1/account")[0] for one in (ada, token)] == [401, 401]
    assert Raw(server).connect("pump", persistent=True, **login).session_present
    ada.sign_in("ada")
    assert "cannot be" in server.command("account", "suspend", "operator", status=1)


def test_deleting_a_broker_does_not_reset_the_months_usage(serve_config):
    server = serve_config(
        SIGN_UP + 'plans = ["tiny"]\n[plans.tiny]\nmonthly_traffic = "10 KiB"', schemes=["mqtt"]
    )
    ada = Browser(server).sign_up("ada")
    login = ada.credential("ada")
    Raw(server).connect(**login).publish_qos1("t", b"x" * 20_000)
    eventually(lambda: Raw(server).try_connect(**login) == 0x97)
    ada.delete("/brokers/ada")
    ada.post("/brokers", name="fresh")
    assert Raw(server).try_connect(**ada.credential("fresh")) == 0x97
    Raw(server).connect(**Browser(server).sign_up("bob").credential("bob"))


def test_the_commands_make_and_delete_an_account(server):
    link = server.command("account", "create", "Bob@example.com", "--max-brokers", 1)
    bob = Browser(server).follow(link)
    assert bob.get("/account")["may_reset_password"]
    bob.post("/brokers", name="bobs")
    device = Raw(server).connect(**bob.credential("bobs"))
    assert re.search(r"bob@example.com +no +1 +1 +serverless", server.command("account", "list"))
    server.command("account", "delete", "bob@example.com")
    assert device.disconnect_code() == 0x98
    bob.get("/account", status=401)
    server.api.get(f"/accounts/{quote_segment('bob@example.com')}", status=404)
    assert names(server.api.get("/brokers")) == ["default"]


@pytest.mark.parametrize("way", ["restart", "backup"])
def test_accounts_persist_and_their_secrets_are_not_stored(server, ada, serve, tmp_path, way):
    token = ada.with_token(broker="ada")
    operator = Browser(server).follow(server.out)
    operator.post("/account/password", password=PASSWORD)
    server.command("backup", "all.tar")
    server.kill()
    stored = (tmp_path / "all.tar").read_bytes() + (server.data / "directory.redb").read_bytes()
    for secret in [PASSWORD, token.token, ada.cookie.split("=")[1]]:
        assert secret.encode() not in stored and secret not in server.out + server.err
    if way == "backup":
        assert weirmq("restore", "all.tar", "--data-dir", "other", cwd=tmp_path).returncode == 0
    server = serve("--config", "c.toml", "--data-dir", "other" if way == "backup" else "weirmq-data")
    assert "/login#" not in server.out
    assert names(Browser(server, cookie=ada.cookie).get("/brokers")) == ["ada"]
    assert Api(server.ports["http"], token.token).get("/brokers/ada")["owner"] == "ada"
    assert Browser(server).sign_in("operator").get("/account")["operator"]


def test_a_temporary_credential_is_deleted_when_it_expires(server, ada):
    kept = ada.credential("ada", expires_in=1)
    ada.credential("ada", expires_in=1, temporary=True)
    path = "/brokers/ada/credentials"
    eventually(lambda: [one["username"] for one in ada.get(path)["items"]] == [kept["username"]])


def test_accounts_in_format_1_load_completely(serve, tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/format-1-accounts.tar.gz", tmp_path)
    logins = json.loads((tmp_path / "logins.json").read_text())
    server = serve()
    operator = Browser(server).sign_in("operator", logins["password"])
    fields = ["name", "suspended", "has_password", "max_brokers", "brokers"]
    assert [[one[field] for field in fields] for one in operator.get("/accounts")["items"]] == [
        ["ada", False, True, 3, 1],
        ["bob", True, True, 7, 1],
        ["cy", False, False, 3, 0],
        ["operator", False, True, None, 0],
    ]
    assert operator.get("/brokers/bob")["suspended"]
    Browser(server).sign_in("ada", logins["password"])
    token = Api(operator.port, logins["token"])
    assert names(token.get("/brokers")) == ["ada"]
    eventually(lambda: token.get("/brokers/ada/credentials")["items"] == [])
