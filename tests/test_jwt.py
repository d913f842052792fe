"""Devices that log in with a JSON Web Token."""

import json
import time
import urllib.parse
import urllib.request

import jwt
import pytest
from harness.api import rules
from harness.certificates import KEYS, openssl
from harness.observe import wait_for_finding
from harness.peers import free_port
from harness.raw import AUTH, Raw, field, packet, varint
from harness.server import ROOT, eventually

TOKENS = "/brokers/default/authenticators/tokens"
SECRET = "thirty-two bytes or more, as HS256 wants, and then as HS512 wants"
AUDIENCE = "https://mqtt.example.com"


class Provider:
    def __init__(self, spawn, folder):
        self._spawn = spawn
        self._folder = folder
        self._port = free_port()
        self.issuer = f"http://127.0.0.1:{self._port}"
        self.process = None

    def start(self, *keys):
        """Starts it, or starts it again, with these keys. The first one signs."""
        if self.process:
            self.process.kill()
        for key in (self._folder / name for name in keys):
            if not key.exists():
                key.write_bytes(openssl("ecparam -genkey -noout -name prime256v1"))
        self.process = self._spawn("node", ROOT / "tests/oidc/provider.js", self._port, *keys)
        self.process.wait_for("listening")
        return self

    def token(self, name, audience=AUDIENCE):
        form = {"grant_type": "client_credentials", "resource": audience}
        form |= {"client_id": name, "client_secret": f"secret of {name}"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.issuer}/token", urllib.parse.urlencode(form).encode()) as answer:
            return json.load(answer)["access_token"]


@pytest.fixture
def server(serve_config):
    started = serve_config(schemes=["mqtt"])
    started.api.put("/brokers/default/roles/device", acl=rules("allow all devices/%u/#"))
    started.api.put(TOKENS, type="jwt", issuer="fleet", audience=AUDIENCE, secret=SECRET, role="device")
    return started


@pytest.fixture
def provider(server, spawn, tmp_path):
    started = Provider(spawn, tmp_path).start("first")
    settings = {"issuer": started.issuer, "audience": AUDIENCE, "jwks_url": f"{started.issuer}/jwks"}
    server.api.put(TOKENS, type="jwt", role="device", **settings)
    return started


def token(key=SECRET, algorithm="HS256", **claims):
    claims = {"iss": "fleet", "aud": AUDIENCE, "sub": "pump-1", "exp": time.time() + 600, **claims}
    return jwt.encode({name: value for name, value in claims.items() if value is not None}, key, algorithm)


def authentication(data):
    return b"\x15" + field("JWT") + b"\x16" + field(data)


def renew(client, data):
    return client.send(packet(0xF0, b"\x19", varint(len(authentication(data))), authentication(data)))


def test_a_real_provider_s_tokens_work_through_key_rotation_and_an_outage(server, provider):
    old = provider.token("pump-1")
    client = Raw(server).connect("a", persistent=True, username="any", password=old)
    assert [client.publish_qos1(f"devices/{name}/x") for name in ("pump-1", "pump-2")] == [0x10, 0x87]
    assert Raw(server).try_connect("a", persistent=True, password=provider.token("pump-2")) == 0x87
    assert Raw(server).try_connect("b", password=provider.token("pump-1", "https://other.example")) == 0x86
    wait_for_finding(server, "b", "bad_credentials", "wrong audience")

    new = provider.start("second", "first").token("pump-1")
    assert Raw(server).connect("a", persistent=True, password=new).session_present
    Raw(server).connect(password=old)

    newest = provider.start("third").token("pump-1")
    Raw(server).connect(password=newest)
    assert Raw(server).try_connect("c", password=old) == 0x86
    wait_for_finding(server, "c", "bad_credentials", "unknown key")

    provider.process.kill()
    Raw(server).connect(password=newest)


def test_a_provider_that_is_down_gives_server_unavailable(server, provider):
    issued = provider.token("pump-1")
    provider.process.kill()
    assert Raw(server).try_connect("a", password=issued) == 0x88
    assert Raw(server).try_connect("b", username="x", password=issued, version=4) == 3
    wait_for_finding(server, "a", "authenticator_unavailable", "keys cannot be fetched")
    assert "keys cannot be fetched" in server.api.get(TOKENS)["warnings"][0]
    provider.start("first")
    eventually(lambda: Raw(server).try_connect("a", password=issued) == 0)


def test_why_gives_the_real_cause_and_never_the_token(server):
    cases = {
        "has expired": token(exp=time.time() - 5),
        "not valid yet": token(nbf=time.time() + 300),
        "wrong audience": token(aud="other"),
        "has no aud": token(aud=None),
        "wrong issuer": token(iss="other"),
        "signature is wrong": token(SECRET.upper()),
        "has no exp": token(exp=None),
        "sub must be a name": token(sub=None),
        "acl cannot be read": token(acl="everything"),
        "16 KiB": token(padding="x" * 13_000),
    }
    shown = ""
    for number, (words, text) in enumerate(cases.items()):
        assert Raw(server).try_connect(f"c{number}", username="u", password=text) == 0x86, words
        wait_for_finding(server, f"c{number}", "bad_credentials", words)
        shown += server.command("why", f"c{number}") + json.dumps(server.api.client(f"c{number}"))
    assert Raw(server).try_connect(username="u", password=token(None, "none")) == 0x86
    assert Raw(server).try_connect("swapped", username=cases["has expired"], password="u") == 0x86
    shown += server.command("why", "swapped") + server.err + json.dumps(server.api.get(TOKENS))
    secrets = [SECRET, *(part[:40] for text in cases.values() for part in text.split(".")[1:])]
    assert not [secret for secret in secrets if secret in shown]


@pytest.mark.parametrize(
    ("kind", "algorithm"),
    [("PKCS#1", "RS256"), ("PKCS#8 RSA", "PS384"), ("PKCS#8 P-384", "ES384"), ("PKCS#8 Ed25519", "EdDSA")],
)
def test_a_public_key_admits_its_own_algorithms_and_no_hmac(server, tmp_path, kind, algorithm):
    private = openssl(KEYS[kind][0])
    (tmp_path / "key.pem").write_bytes(openssl("pkey -pubout", input=private))
    flags = ["--public-key", "key.pem", "--audience", AUDIENCE, "--role", "device"]
    server.command("authenticator", "set", "tokens", "jwt", *flags)
    Raw(server).connect(password=token(private, algorithm))
    assert Raw(server).try_connect("a", password=token()) == 0x86
    wait_for_finding(server, "a", "bad_credentials", "algorithm")


@pytest.mark.parametrize("version", [4, 5])
def test_a_token_of_16_kib_fits(server, version):
    large = token(padding="x" * 12_100)
    assert 16_200 < len(large) <= 16_384
    Raw(server).connect("a", username="u", password=large, version=version)


def test_expiry_disconnects_unless_auth_has_renewed_the_token(server):
    brief = token(exp=time.time() + 4)
    renewed = Raw(server).connect("renewed", properties=authentication(brief))
    lapsed = Raw(server).connect("lapsed", password=brief)
    assert renew(renewed, token(acl=rules("allow publish new"))).expect(AUTH)[0] == 0
    assert lapsed.disconnect_code() == 0x87
    wait_for_finding(server, "lapsed", "login_expired")
    assert [renewed.publish_qos1(topic) for topic in ("new", "devices/pump-1/x")] == [0x10, 0x87]
    assert renew(renewed, token(sub="pump-2")).disconnect_code() == 0x87


@pytest.mark.parametrize(
    "acl",
    [
        rules("deny publish t/pump-1/admin", "allow publish t/%u/#"),
        [
            {"permission": "deny", "action": "all", "topic": "t/+/admin"},
            {"permission": "allow", "action": "publish", "topic": "t/${username}/#", "qos": [0, 1]},
        ],
        {"pub": ["t/${username}/x"], "sub": [], "all": []},
    ],
)
def test_an_acl_claim_replaces_the_role(server, acl):
    client = Raw(server).connect(password=token(acl=acl))
    topics = ["t/pump-1/x", "t/pump-1/admin", "t/pump-2/x", "devices/pump-1/x"]
    assert [client.publish_qos1(topic) for topic in topics] == [0x10, 0x87, 0x87, 0x87]


def test_a_changed_role_reaches_a_connected_device_and_a_changed_secret_disconnects_it(server):
    client = Raw(server).connect("a", persistent=True, password=token())
    server.command("role", "set", "device", "--rule", "allow publish other/%u")
    assert [client.publish_qos1(topic) for topic in ("other/pump-1", "devices/pump-1/x")] == [0x10, 0x87]
    server.api.patch(TOKENS, secret=SECRET.upper(), subject_claim="device")
    assert client.disconnect_code() == 0x98
    renewed = token(SECRET.upper(), sub="other", device="pump-1")
    assert Raw(server).connect("a", persistent=True, password=renewed).session_present


def test_a_session_follows_its_subject_to_another_node(make_cluster):
    cluster = make_cluster().start("a", "b")
    owner, (other,) = cluster.owner(), cluster.others()
    owner.api.put(TOKENS, type="jwt", issuer="fleet", audience=AUDIENCE, secret=SECRET)
    eventually(lambda: other.api.get("/brokers/default/authenticators")["items"])
    relayed = Raw(other).connect("p", persistent=True, properties=authentication(token())).subscribe("t", 1)
    assert renew(relayed, token(jti="2")).expect(AUTH)[0] == 0
    relayed.close()
    assert Raw(owner).connect().publish_qos1("t", b"kept") == 0
    owner.stop()
    cluster.wait_until_balanced()
    assert Raw(other).try_connect("p", persistent=True, password=token(sub="pump-2")) == 0x87
    assert Raw(other).connect("p", persistent=True, password=token(jti="3")).message()[1] == b"kept"
