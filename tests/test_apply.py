"""`weirmq apply` and `weirmq export`, and read-only API tokens."""

import json

import pytest
from harness.accounts import Browser
from harness.api import Api
from harness.certificates import Authority
from harness.raw import Raw

FLEET = """
[brokers.acme]
plan = "unlimited"

[brokers.acme.roles.device]
acl = ["allow all devices/%u/#"]

[brokers.acme.credentials.backend]
password = { env = "BACKEND_PASSWORD" }

[brokers.acme.credentials."pump.1"]
password = { file = "secrets/pump" }
role = "device"

[brokers.acme.authenticators.fleet]
type = "x509"
ca = { file = "Company/ca.crt" }
role = "device"

[brokers.acme.authenticators.tokens]
type = "jwt"
secret = "a secret that is long enough"
"""
SECRETS = ["from a variable", "from a file", "a secret that is long enough"]


@pytest.fixture
def apply(server, tmp_path):
    Authority(tmp_path, "Company")
    (tmp_path / "secrets").mkdir()
    (tmp_path / "secrets/pump").write_bytes(b"\xef\xbb\xbffrom a file\r\n")

    def run(text, *flags, status=0):
        (tmp_path / "fleet.toml").write_text(text)
        env = {"BACKEND_PASSWORD": "from a variable"}
        printed = server.command("apply", "fleet.toml", *flags, status=status, env=env)
        assert not [secret for secret in SECRETS if secret in printed]
        return printed

    return run


def test_a_dry_run_shows_what_apply_does_and_a_second_apply_changes_nothing(server, apply):
    planned = apply(FLEET, "--dry-run")
    server.api.get("/brokers/acme", status=404)
    done = apply(FLEET)
    assert planned.split("\n\n")[0] == done.split("\n\n")[0]
    assert "6 created, 0 changed, 0 deleted." in done
    pump = Raw(server).connect(username="pump.1@acme", password="from a file")
    Raw(server).connect(username="backend@acme", password="from a variable")
    assert apply(FLEET) == apply("\ufeff" + FLEET.replace("\n", " \r\n"), "--prune") == "Nothing to change.\n"
    pump.ping()

    changed = apply(FLEET.replace("allow all", "allow publish"))
    assert 'acl: ["allow all devices/%u/#"] -> ["allow publish devices/%u/#"]' in changed
    assert pump.try_subscribe("devices/pump.1@acme/#", 0) == 0x87


def test_an_export_has_no_secret_and_applies_without_a_change(server, apply):
    apply(FLEET)
    server.api.credential("acme", client_id="fixed", max_in_flight=3, expires_in=600)
    exported = server.command("export")
    assert not [secret for secret in SECRETS if secret in exported]
    assert apply(exported, "--prune") == "Nothing to change.\n"
    Raw(server).connect(username="backend@acme", password="from a variable")


def test_prune_deletes_only_within_the_brokers_of_the_file(server, apply):
    apply(FLEET)
    kept, extra = server.api.credential(), server.api.credential("acme")
    assert apply(FLEET) == "Nothing to change.\n"
    assert f"- credential {extra['username']} in acme" in apply(FLEET, "--prune")
    assert [Raw(server).try_connect(**login) for login in (kept, extra)] == [0, 0x86]


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ('role = "device"', 'role = "devise"', "devise"),
        ("devices/%u/#", "devices/#/x", "acl[0]"),
        ("allow all", "permit all", "not an effect"),
        ("BACKEND_PASSWORD", "MISSING", "MISSING is not set"),
        ("secrets/pump", "secrets/missing", "cannot read"),
        ('type = "jwt"', 'type = "jwt', "string"),
        ('plan = "unlimited"', 'plan = "golden"', "no such plan"),
        ('secret = "a', 'secrit = "a', "secrit"),
    ],
)
def test_a_file_with_an_error_changes_nothing_and_names_the_line(server, apply, right, wrong, words):
    text = "[brokers.aaa.credentials.first]\n" + FLEET.replace(right, wrong, 1)
    printed = apply(text, status=1)
    line = text[: text.index(wrong)].count("\n") + 1
    assert f"fleet.toml:{line}:" in printed
    assert words in printed
    assert [one["name"] for one in server.api.get("/brokers")["items"]] == ["default"]


def test_an_account_applies_and_exports_only_its_own_brokers(serve_config):
    server = serve_config("[accounts]\nsign_up = true", schemes=["mqtt"])
    server.api.broker("acme")
    ada = Browser(server).sign_up("ada")
    ada.post("/apply", brokers={"ada": {"credentials": {"pump": {}}}})
    assert list(ada.get("/export")["brokers"]) == ["ada"]
    for brokers in [{"acme": {}}, {"default": {}}, {"ada": {"plan": "unlimited"}}]:
        assert ada.request("POST", "/api/v1/apply?prune=true", {"brokers": brokers})[0] in (403, 409)
    assert len(server.api.get("/brokers/acme/credentials")["items"]) == 1


# They ignore a token.
PUBLIC_ROUTES = {
    "sign-in",
    "sign-up",
    "sign-out",
    "sso",
    "sso/finish",
    "invitation-preview",
    "verify-email",
    "password-reset",
    "password-reset/finish",
}


def test_a_read_only_token_reads_metrics_and_can_change_nothing(server):
    created = json.loads(server.command("token", "create", "--read-only", "--json"))
    reader = Api(server.ports["http"], created["token"])
    assert b"weirmq_" in reader.request("GET", "/metrics")[2]
    assert reader.get("/brokers/default/clients")["items"] == []
    reader.get("/backup", status=403)
    for path, methods in reader.get("/openapi.json")["paths"].items():
        filled = path.replace("{broker}", "default").replace("{", "").replace("}", "")
        is_public = path.removeprefix("/api/v1/") in PUBLIC_ROUTES
        for method in set() if is_public else methods.keys() - {"get"}:
            assert reader.request(method.upper(), filled, {})[0] == 403, (method, path)
    server.command("token", "revoke", created["id"])
    reader.get("/brokers", status=401)
