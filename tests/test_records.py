"""Billing records, the audit log and the alert rules."""

import csv
import io
import json
import re
import shutil
import subprocess
from datetime import datetime

import pytest
from harness import tls
from harness.accounts import PASSWORD, SIGN_UP, Browser
from harness.api import Api
from harness.observe import metrics
from harness.peers import peer_program
from harness.raw import Raw
from harness.server import BINARY, ROOT, eventually


@pytest.fixture
def server(serve_config):
    return serve_config(SIGN_UP, schemes=["mqtt"])


def publish(server, broker, count):
    for _ in range(count):
        server.api.post(f"/brokers/{broker}/publish", topic="t", payload="x")


def records(api, **query):
    items = [item for page in api.pages("/usage", **query) for item in page if item["broker"] != "default"]
    return [(one["broker"], one["owner"], one["plan"], one["messages_published"]) for one in items]


def test_usage_is_split_by_plan_and_owner_and_outlives_both_broker_and_account(server, serve_config):
    ada, bob = Browser(server).sign_up("ada"), Browser(server).sign_up("bob")
    publish(server, "ada", 1)
    server.api.patch("/brokers/ada", plan="unlimited")
    publish(server, "ada", 2)
    server.api.patch("/brokers/ada", owner="bob")
    publish(server, "ada", 4)
    as_ada = [("ada", "ada", "unlimited", 2), ("ada", "ada", "serverless", 1)]
    all_of_it = [("ada", "bob", "unlimited", 4), *as_ada]
    idle = ("bob", "bob", "serverless", 0)
    assert records(server.api) == records(server.api, limit=1) == records(bob) == [*all_of_it, idle]
    assert records(ada) == as_ada
    assert records(bob.with_token(broker="bob")) == [idle]
    total = bob.get("/brokers/ada/usage")["items"][0]
    assert (total["messages_published"], total["plan"], total["owner"]) == (7, "unlimited", "bob")

    # What a deleted broker has used counts against the next one's quota, and is billed once.
    bob.delete("/brokers/ada")
    bob.post("/brokers", name="ada")
    assert bob.get("/brokers/ada/usage")["items"][0]["messages_published"] == 7
    expected = [*all_of_it, idle, ("ada", "bob", "serverless", 0)]
    assert records(server.api) == expected
    assert sum(one[3] for one in records(server.api, period="hour")) == 7

    for name in ["ada", "bob"]:
        server.command("account", "delete", name)
    server.kill()
    server = serve_config(SIGN_UP, schemes=["mqtt"])
    assert records(server.api) == expected
    newcomer = Browser(server).sign_up("bob")
    assert records(newcomer) == [idle]
    assert [one["action"] for one in newcomer.get("/audit")["items"]] == [
        "signed in",
        "got its first broker",
        "signed up",
    ]


def test_the_csv_file_has_every_record_and_its_names_stay_text(server):
    for name in ["-1-2", "007", "1e5", "true", "3m"]:
        server.api.post("/brokers", name=name)
    status, headers, body = server.api.request("GET", "/api/v1/usage?period=month&format=csv&limit=1")
    rows = list(csv.DictReader(io.StringIO(body.decode())))
    assert (status, headers["content-type"]) == (200, "text/csv; charset=utf-8")
    assert [row["broker"] for row in rows] == ["default", "'-1-2", "'007", "'1e5", "'true", "3m"]
    items = server.api.get("/usage")["items"]
    assert set(rows[0]) == set(items[0]) and rows[0]["start"] == items[0]["start"]

    month = items[0]["start"][:7]
    assert server.command("usage", "--all-brokers", "--csv", "--month", month).count("\n") == 7
    assert server.command("usage", "--broker", "3m", "--csv").count("\n") == 2
    assert server.api.get("/usage", period="hour") == server.api.get("/usage", period="hour")
    assert server.api.get("/usage", month="2001-01")["items"] == []
    assert server.api.get("/usage", month="May", status=400)["field"] == "month"
    assert "unlimited" in server.command("usage", "--all-brokers")


def test_a_backup_has_the_audit_log_and_the_records_of_deleted_brokers(server, serve, tmp_path_factory):
    Browser(server).sign_up("ada")
    publish(server, "ada", 3)
    server.command("account", "delete", "ada")
    entries = server.api.get("/audit")["items"]
    folder = tmp_path_factory.mktemp("restored")
    server.command("backup", str(folder / "all.tar"))
    server.stop()
    subprocess.run([BINARY, "restore", folder / "all.tar", "--data-dir", folder / "data"], check=True)
    server = serve("--listen", "mqtt://127.0.0.1:0", "--data-dir", folder / "data")
    assert records(server.api) == [("ada", "ada", "serverless", 3)]
    assert server.api.get("/audit")["items"][-len(entries) :] == entries


def test_usage_in_format_1_stays_on_the_terms_that_it_was_used_on(serve, tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/format-1.tar.gz", tmp_path)
    server = serve()

    def used():
        return [
            (one["broker"], one["plan"], one["bytes_in"])
            for one in server.api.get("/usage")["items"]
            if one["bytes_in"]
        ]

    before = used()
    name = next(broker for broker, _, _ in before if broker != "default")
    server.api.patch(f"/brokers/{name}", plan="sandbox")
    server.api.delete(f"/brokers/{name}")
    assert used() == before


def test_teams_and_records_in_format_2_load_completely(serve_config, tmp_path):
    """`fixtures/README.md` says what it holds."""
    shutil.unpack_archive(ROOT / "tests/fixtures/format-2-accounts.tar.gz", tmp_path)
    server = serve_config('[audit]\nmax_age = "36500d"', schemes=["mqtt"])
    ada = Browser(server).sign_in("ada")
    assert ada.get("/account")["email"] == "ada@example.com"
    assert ada.get("/brokers/ada")["offered_to"] == "bob"
    members = {one["account"]: one["role"] for one in ada.get("/brokers/ada/members")["items"]}
    assert members == {"bob": "admin", "cy": "viewer"}
    assert [one for one in records(server.api, month="2026-12") if one[3]] == [
        ("bob", "cy", "unlimited", 4),
        ("bob", "bob", "unlimited", 2),
        ("bob", "bob", "serverless", 1),
        ("cy", "cy", "serverless", 8),
    ]
    assert "cy" not in [one["name"] for one in server.api.get("/brokers")["items"]]
    oldest = ada.get("/audit")["items"][-1]
    assert (oldest["action"], oldest["address"], oldest["time"][:7]) == ("signed up", "127.0.0.1", "2026-12")
    token = Api(ada.port, json.loads((tmp_path / "logins.json").read_text())["read_only_token"])
    token.get("/brokers/ada")
    token.call("POST", "/brokers/ada/credentials", {}, status=403)


def test_each_change_is_in_the_audit_log_before_its_answer(server, serve_config):
    ada = Browser(server, "127.0.0.7").sign_up("ada")
    Browser(server).sign_up("bob")
    token = ada.with_token(broker="ada")
    token.credential("ada", username="pump", password="a device's secret")
    token.call("POST", "/brokers/ada/credentials", {"username": "pump"}, status=409)
    server.api.patch("/brokers/ada", plan="unlimited")
    server.kill()

    server = serve_config(SIGN_UP, schemes=["mqtt"])
    ada = Browser(server).sign_in("ada")
    entries = ada.get("/brokers/ada/audit")["items"]
    assert [(one["account"], one["token"], one["address"], one["action"]) for one in entries] == [
        ("operator", None, None, 'changed the broker ada: plan from "serverless" to "unlimited"'),
        ("ada", "a test", "127.0.0.1", 'created the credential "pump@ada" in the broker ada'),
        ("ada", None, "127.0.0.7", 'created the token "a test"'),
        ("ada", None, "127.0.0.7", "got its first broker"),
    ]
    everything = [one for page in server.api.pages("/audit", limit=2) for one in page]
    assert everything == server.api.get("/audit")["items"] and everything[1]["address"] == "127.0.0.1"
    assert [one["time"] for one in everything] == sorted(
        (one["time"] for one in everything), key=datetime.fromisoformat, reverse=True
    )
    assert {one["account"] for one in everything} == {"ada", "bob", "operator"}
    assert {one["account"] for one in ada.get("/audit")["items"]} == {"ada", "operator"}
    assert not re.search(f"{PASSWORD}|device's secret|wmq_", json.dumps(everything))
    assert "127.0.0.7" in server.command("audit", "--broker", "ada")

    # A later broker of the same name starts with an empty log.
    ada.delete("/brokers/ada")
    server.api.post("/brokers", name="ada", owner="bob")
    assert len(Browser(server).sign_in("bob").get("/brokers/ada/audit")["items"]) == 1
    assert ada.get("/audit")["items"][0]["action"] == "deleted the broker ada"


def test_every_kind_of_change_to_a_broker_is_audited_and_a_publish_is_not(server):
    login = server.api.credential()
    Raw(server).connect("x\u202e", persistent=True, **login).subscribe("$share/g/t").close()
    Browser(server).sign_up("bob")
    steps = [
        ("PUT", "/roles/r", {"acl": []}),
        ("PUT", "/credentials/c", {}),
        ("PATCH", "/credentials/c", {"role": "r"}),
        ("DELETE", "/credentials/c", None),
        ("PUT", "/authenticators/a", {"type": "jwt", "secret": "s" * 32}),
        ("DELETE", "/authenticators/a", None),
        ("DELETE", "/roles/r", None),
        ("POST", "/bans", {"client_id": "b"}),
        ("DELETE", "/bans/client:b", None),
        ("PUT", "/members/bob", {"role": "viewer"}),
        ("DELETE", "/members/bob", None),
        ("POST", "/invitations", {"role": "viewer"}),
        ("POST", "/groups/%24share%2Fg%2Ft/purge", None),
        ("POST", "/clients/x%E2%80%AE/purge", None),
        ("DELETE", "/retained?filter=t&", None),
    ]
    for count, (method, path, body) in enumerate(steps, 2):
        assert server.api.request(method, f"/api/v1/brokers/default{path}", body)[0] < 300, path
        publish(server, "default", 1)
        assert len(server.api.get("/brokers/default/audit")["items"]) == count, path
    assert "\u202e" not in server.command("audit")


def test_audit_entries_end_at_their_age(serve_config, tmp_path):
    clock = tls.Clock(tmp_path)
    server = serve_config('[audit]\nmax_age = "30d"', schemes=["mqtt"], env=clock.env)
    server.api.post("/brokers", name="old")
    clock.set_ahead(29 * tls.DAY)
    server.api.post("/brokers", name="new")
    assert len(server.api.get("/audit")["items"]) == 2
    clock.set_ahead(31 * tls.DAY)
    eventually(lambda: [one["broker"] for one in server.api.get("/audit")["items"]] == ["new"])


def test_the_alert_rules_pass_their_tests_and_use_only_metrics_that_exist(make_cluster):
    folder = ROOT / "prometheus"
    for words in [("check", "rules", "alerts.yml"), ("test", "rules", "alerts.test.yml")]:
        subprocess.run([peer_program("promtool"), *words], cwd=folder, check=True)
    rules = (folder / "alerts.yml").read_text()
    assert set(re.findall(r"WeirMQ\w+", rules)) == set(
        re.findall(r"WeirMQ\w+", (folder / "alerts.test.yml").read_text())
    )
    node = make_cluster().start("a", schemes=["mqtt", "mqtts"]).live[0]
    used = set(re.findall(r"weirmq_\w+", rules))
    eventually(lambda: used <= {key[0] for key in metrics(node)})
