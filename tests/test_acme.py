"""Automatic certificates, from a real ACME server."""

import http.client
import json
import socket
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from harness import raw, tls
from harness.certificates import der, make_pair
from harness.observe import metrics
from harness.peers import free_port
from harness.raw import Raw
from harness.server import eventually, weirmq

ANONYMOUS = 'anonymous = "default"'


def wait_for_certificates(server, pebble):
    """The ECDSA and the RSA one, once both verify against Pebble's present root."""

    def both():
        contexts = [
            tls.context(trust=pebble.root),
            tls.context(tls.TLS_1_2, trust=pebble.root, ciphers=tls.RSA_ONLY),
        ]
        try:
            return [tls.Visit(server.ports["mqtts"], context).certificate for context in contexts]
        except ssl.SSLError:
            return None

    return [x509.load_der_x509_certificate(one) for one in eventually(both, 60)]


def get(connection, path):
    connection.request("GET", path)
    answer = connection.getresponse()
    return answer.status, answer.headers, answer.read()


def test_a_domain_and_an_address_give_every_tls_port_both_certificates(serve_config, pebble):
    server = serve_config(pebble.table(), ANONYMOUS)
    first, second = wait_for_certificates(server, pebble)
    assert isinstance(first.public_key(), ec.EllipticCurvePublicKey)
    assert isinstance(second.public_key(), rsa.RSAPublicKey)
    context = ssl.create_default_context(cafile=pebble.root)
    portal, websocket = (
        http.client.HTTPSConnection("localhost", server.ports[one], context=context)
        for one in ("https", "wss")
    )
    assert get(portal, "/healthz")[0] == 200
    websocket.connect()
    site = f"https://localhost:{server.ports['https']}"
    assert f"{site}/login#" in server.out and f"mqtts://localhost:{server.ports['mqtts']}" in server.out
    assert not server.ca.exists()
    shown = server.api.get("/server")
    assert [(one["role"], one["file"], one["warning"]) for one in shown["certificates"]] == [
        ("acme", "ecdsa", None),
        ("acme", "rsa", None),
    ]
    assert "PRIVATE" not in json.dumps(shown) + server.err

    plain = http.client.HTTPConnection("127.0.0.1", pebble.challenge_port)
    assert get(plain, "/api/v1/brokers")[1]["location"] == site
    assert get(plain, "/.well-known/acme-challenge/%3Cscript%3E")[0] == 404

    # They are kept, through a reload and a restart.
    server.reload()
    assert tls.Visit(server.ports["mqtts"], tls.context(trust=pebble.root)).code == 0
    server.stop()
    server = serve_config(pebble.table(), ANONYMOUS)
    assert tls.Visit(server.ports["mqtts"], tls.context(trust=pebble.root)).code == 0
    assert wait_for_certificates(server, pebble) == [first, second] and pebble.issued() == 2


def test_a_failed_renewal_keeps_the_old_ones_alerts_and_is_tried_again(
    serve_config, pebble, mailbox, tmp_path
):
    clock = tls.Clock(tmp_path)
    server = serve_config(pebble.table() + mailbox.start("none").table("none"), ANONYMOUS, env=clock.env)
    old = wait_for_certificates(server, pebble)
    link = tls.context(trust=pebble.root).wrap_socket(
        socket.create_connection(("127.0.0.1", server.ports["mqtts"]))
    )
    link.sendall(raw.connect("staying", version=4))
    assert link.recv(4)[3] == 0

    pebble.process.kill()
    clock.set_ahead(61 * tls.DAY)
    assert pebble.directory in mailbox.take("ops@example.com", "could not be issued")
    eventually(lambda: metrics(server)[("weirmq_acme_failing",)] == 1)
    assert "by ACME" in server.command("status")
    assert wait_for_certificates(server, pebble) == old

    pebble.start(days=900)
    clock.set_ahead(62 * tls.DAY)
    new = wait_for_certificates(server, pebble)
    assert [one.public_key() for one in new] == [one.public_key() for one in old]
    eventually(lambda: metrics(server)[("weirmq_acme_failing",)] == 0)
    link.sendall(b"\xc0\0")
    assert link.recv(2) == b"\xd0\0"


def test_a_name_that_does_not_lead_here_is_reported_with_the_cas_reason(serve_config, pebble):
    server = serve_config(pebble.table(port=free_port()), ANONYMOUS)
    failure = eventually(lambda: server.api.get("/server")["acme_failure"], 60)
    assert "refused" in failure and "localhost must lead to this server, on port 80" in failure
    assert Raw(server).connect().publish_qos1("t") == 0x10


def test_listeners_may_keep_their_files_or_the_servers_own_ca(serve, pebble, tmp_path):
    cert, key = make_pair(tmp_path, "wildcard")
    ports = [free_port(), free_port()]
    own = [f'cert = "{cert}"\nkey = "{key}"', "acme = false"]
    tables = [
        f'[[listeners]]\nurl = "mqtts://127.0.0.1:{port}"\n{keys}\n'
        for port, keys in zip(ports, own, strict=True)
    ]
    (tmp_path / "c.toml").write_text(pebble.table() + "".join(tables))
    server = serve("--config", "c.toml")
    eventually(
        lambda: [one["role"] for one in server.api.get("/server")["certificates"]].count("acme") == 2, 60
    )
    assert tls.Visit(ports[0], tls.context()).certificate == der(cert)
    assert tls.Visit(ports[1], tls.context(trust=server.ca)).certificate


def test_in_a_cluster_one_node_orders_and_all_answer_and_serve(make_cluster, pebble):
    cluster = make_cluster()
    # The oldest node orders, and the challenges go to the other.
    for name, port in [("a", 0), ("b", None)]:
        cluster.start(name, config=pebble.table(port) + "portal = false\n", schemes=["mqtt", "mqtts"])
    eventually(lambda: cluster.nodes["b"].api.get("/server")["acme_failure"] or pebble.issued(), 60)
    cluster.nodes["a"].reload()
    served = [wait_for_certificates(node, pebble) for node in cluster.live]
    assert served[0] == served[1] and pebble.issued() == 2
    assert "got an" not in cluster.nodes["b"].err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[acme]\ndomain = "*.example.com"\nemail = "a@example.com"', "without *"),
        ('[acme]\ndomain = "example.com"\nemail = "nobody"', "give an e-mail address"),
        ('[acme]\ndomain = "example.com"\nemail = "a@example.com"\ndirectory = "http://ca"', "https://"),
        ('[mail]\nhost = "smtp.example.com:587"\nfrom = "a@example.com"', "give only a host"),
        ('[mail]\nhost = "smtp.example.com"\nfrom = "Example"', "not a sender"),
        ('[mail]\nhost = "a.example"\nfrom = "a@example.com"\nusername = "a"', "and a password"),
        ('[mail]\nhost = "a.example"\nfrom = "a@example.com"\npassword = hunter2', "c.toml:4"),
        (
            '[mail]\nhost="a.example"\nfrom="a@a.example"\nsecurity="none"\nusername="a"\npassword="b"',
            "in the clear",
        ),
        ('[oidc]\nissuer = "http://id.example.com"\nclient_id = "a"', "needs https://"),
        (
            '[oidc]\nissuer = "https://id.example.com"\nclient_id = "a"\nclient_secret_file = "x"',
            "cannot read",
        ),
        ('[audit]\nmax_age = "soon"', "give a time"),
    ],
)
def test_a_mistake_in_the_settings_of_a_service_names_its_fix_and_no_secret(tmp_path, text, words):
    (tmp_path / "c.toml").write_text(text)
    result = weirmq("check", "--config", tmp_path / "c.toml")
    assert result.returncode == 1 and words in result.stderr and "hunter2" not in result.stderr
