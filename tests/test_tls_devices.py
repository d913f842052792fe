"""TLS as small devices need it: RSA, short records, addresses, unset clocks and resumption."""

import re
import ssl
import subprocess

import pytest
from harness import raw
from harness.certificates import KEYS, der, issue, openssl, pem
from harness.raw import Raw
from harness.server import TIMEOUT_SECONDS, eventually
from harness.tls import DAY, RSA_ONLY, TLS_1_2, TLS_1_3, Clock, Visit, compile_c, context

CA = "basicConstraints=critical,CA:TRUE keyUsage=keyCertSign"
RSA = KEYS["PKCS#1"][0]
PAYLOAD = b"0123456789" * 4000 + b"END"
SUBSCRIBE = raw.connect("device", version=4) + raw.packet(0x82, b"\0\1", raw.field("config"), b"\0")
ANONYMOUS = 'anonymous = "default"\n'
# Resumption by a TLS 1.3 ticket, a TLS 1.2 ticket, and a TLS 1.2 session id.
RESUMPTIONS = [(TLS_1_3, 0), (TLS_1_2, 0), (TLS_1_2, ssl.OP_NO_TICKET)]


def retain_payload(server):
    assert Raw(server).connect().publish_qos1("config", PAYLOAD, retain=True) in (0, 0x10)


def receive_payload(*command):
    done = subprocess.run(map(str, command), input=SUBSCRIBE, capture_output=True, timeout=TIMEOUT_SECONDS)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.endswith(PAYLOAD)


def public_key(certificate):
    return openssl("x509 -inform DER -noout -pubkey", input=certificate)


def test_bearssl_with_rsa_alone_receives_a_message_larger_than_its_buffer(server, tmp_path):
    client = compile_c(tmp_path, "bearssl", "-lbearssl")
    (tmp_path / "ca.der").write_bytes(der(server.ca))
    retain_payload(server)
    for fragment_bytes in (512, 1024, 4096):
        receive_payload(client, server.ports["mqtts"], tmp_path / "ca.der", fragment_bytes)


def test_mbed_tls_verifies_the_own_ca_by_address_and_reads_short_records(serve_config, tmp_path):
    client = compile_c(tmp_path, "mbedtls", "-lmbedtls", "-lmbedx509", "-lmbedcrypto")
    # With these names the handshake is longer than 1024 bytes, and so would be a ticket.
    ca = issue(tmp_path, "ca", None, CA, key=RSA, subject="c" * 60)
    device = issue(tmp_path, "device", ca, key=RSA, subject="d" * 60 + "/O=" + "o" * 60)
    mutual = f'[[listeners]]\nurl = "mqtts://127.0.0.1:0"\nclient_ca = "ca.crt"\n{ANONYMOUS}'
    for text, identity in [("", ()), (mutual, device)]:
        server = serve_config(text, ANONYMOUS, ["mqtt", "mqtts"])
        retain_payload(server)
        for fragment_code in (0, 2, 4):
            receive_payload(client, server.ports["mqtts"], server.ca, fragment_code, *identity)
        server.stop()


@pytest.mark.parametrize("version", ["-tls1_2", "-tls1_3"])
def test_no_record_exceeds_the_maximum_fragment_length(server, tmp_path, version):
    retain_payload(server)
    (tmp_path / "input").write_bytes(SUBSCRIBE)
    words = (
        f"openssl s_client -connect 127.0.0.1:{server.ports['mqtts']} {version} -maxfraglen 512 -quiet -msg"
    )
    with (tmp_path / "input").open() as packets:
        client = subprocess.Popen(
            [*words.split(), "-msgfile", tmp_path / "trace"], stdin=packets, stdout=subprocess.PIPE
        )
    received = b""
    while PAYLOAD not in received:
        assert (more := client.stdout.read1())
        received += more
    server.stop()
    client.communicate(timeout=TIMEOUT_SECONDS)
    headers = re.findall(r"<<<.*RecordHeader.*\n +\w\w 03 03 (\w\w) (\w\w)", (tmp_path / "trace").read_text())
    # AES-GCM adds up to 24 bytes.
    assert len(headers) > len(PAYLOAD) / 512 and max(int(high + low, 16) for high, low in headers) <= 512 + 24


def test_each_client_gets_the_first_certificate_that_it_supports(serve_config, tmp_path):
    ecdsa, _ = issue(tmp_path, "ecdsa", key=KEYS["PKCS#8 P-384"][0])
    rsa, _ = issue(tmp_path, "rsa", key=RSA)
    files = 'cert = ["ecdsa.crt", "rsa.crt"]\nkey = ["ecdsa.key", "rsa.key"]'
    port = serve_config("", ANONYMOUS + files, ["mqtts"]).ports["mqtts"]
    for flags, expected in [
        ("-tls1_3", ecdsa),
        ("-tls1_2", ecdsa),
        ("-tls1_3 -sigalgs rsa_pss_rsae_sha256", rsa),
        ("-tls1_2 -sigalgs RSA+SHA256", rsa),
        (f"-tls1_2 -cipher {RSA_ONLY}", rsa),
        ("-tls1_2 -curves P-256", rsa),
    ]:
        assert expected.read_bytes() in openssl(f"s_client -connect 127.0.0.1:{port} {flags}", input=b""), (
            flags
        )
    renewed, _ = issue(tmp_path, "rsa", key=RSA)
    eventually(lambda: Visit(port, context(TLS_1_2, ciphers=RSA_ONLY)).certificate == der(renewed))


def test_the_servers_own_keys_outlast_a_restart_and_need_no_disk_space(serve):
    def keys(server):
        clients = [context(TLS_1_2, trust=server.ca, ciphers=ciphers) for ciphers in (None, RSA_ONLY)]
        return [public_key(Visit(server.ports["mqtts"], client).certificate) for client in clients]

    first = serve()
    pinned = keys(first)
    first.stop()
    server = serve()
    assert keys(server) == pinned and pinned[0] != pinned[1]
    server.stop()
    key_file = server.data / "tls/server-rsa-key.pem"
    key_file.unlink()
    # A folder in the place of its temporary file makes the write fail, as a full disk would.
    key_file.with_suffix(".pem.partial").mkdir()
    server = serve().wait_for("TLS key will change")
    assert [key == old for key, old in zip(keys(server), pinned, strict=True)] == [True, False]


@pytest.mark.parametrize("is_servers_clock_set", [False, True])
def test_the_own_ca_works_whether_or_not_the_clocks_are_set(serve, tmp_path, is_servers_clock_set):
    clock = Clock(tmp_path)
    clock.set_to_1970()
    server = serve(env={} if is_servers_clock_set else clock.env)
    certificate = Visit(server.ports["mqtts"], context(trust=server.ca)).certificate
    openssl("verify -attime 5 -CAfile", server.ca, input=pem("CERTIFICATE", certificate).encode())
    ca = server.ca.read_text()
    server.stop()
    Raw(serve(), "mqtts").connect().ping()
    assert server.ca.read_text() == ca


@pytest.mark.parametrize("name", ["WeirMQ local CA 0badc0de", "Workshop"])
def test_an_expired_own_ca_is_signed_again_unless_it_is_the_operators(serve, tmp_path, name):
    folder = tmp_path / "weirmq-data/tls"
    folder.mkdir(parents=True)
    cert, key = issue(tmp_path, "old", None, CA, days=-1, subject="name")
    cert.write_bytes(openssl("x509 -days -1 -in", cert, "-key", key, "-subj", f"/CN={name}"))
    (folder / "ca.pem").write_text(cert.read_text())
    (folder / "ca-key.pem").write_bytes(openssl("pkey -in", key))
    server = serve()
    if name == "Workshop":
        assert 'own CA "CN=Workshop"' in server.err and server.ca.read_text() == cert.read_text()
        return
    assert "signed again" in server.err
    Raw(server, "mqtts").connect().ping()
    identity = "x509 -noout -subject -pubkey -in"
    assert openssl(identity, server.ca) == openssl(identity, cert)


def resuming(version, options, **settings):
    made = context(version, **settings)
    made.options |= options
    return made


@pytest.mark.parametrize(("version", "options"), RESUMPTIONS)
def test_hundreds_of_sessions_resume(serve_config, version, options):
    server = serve_config('[per_address]\nconnections_per_minute = "unlimited"', ANONYMOUS, ["mqtts"])
    client = resuming(version, options)
    sessions = [Visit(server.ports["mqtts"], client).session for _ in range(300)]
    assert all(Visit(server.ports["mqtts"], client, session).is_resumed for session in sessions)


@pytest.mark.parametrize(("version", "options"), RESUMPTIONS)
def test_resumption_never_skips_the_check_of_a_certificate(serve_config, tmp_path, version, options):
    ca = issue(tmp_path, "ca", None, CA)
    device = issue(tmp_path, "device", ca, days=1)
    clock = Clock(tmp_path)
    # Tickets last for hours, so the certificate must end sooner than they do.
    clock.set_ahead(DAY - 600)
    mutual = '[[listeners]]\nurl = "mqtts://127.0.0.1:0"\nclient_ca = "ca.crt"'
    server = serve_config(mutual, ANONYMOUS, ["mqtts"], env=clock.env)
    port, open_port = map(int, re.findall(r"mqtts://\S+:(\d+)", server.out))
    server.api.credential(certificate=device[0].read_text())

    stranger = resuming(version, options)
    with pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"):
        Visit(port, stranger, Visit(open_port, stranger).session)

    client = resuming(version, options, pair=device)
    resumed = Visit(port, client, Visit(port, client).session)
    assert (resumed.is_resumed, resumed.code) == (True, 0)
    clock.set_ahead(DAY + 600)
    with pytest.raises(ssl.SSLError, match="CERTIFICATE_EXPIRED"):
        Visit(port, client, resumed.session)

    clock.set_ahead(0)
    session = Visit(port, client).session
    issue(tmp_path, "ca", None, CA, subject="another")
    server.reload()
    with pytest.raises(ssl.SSLError, match="UNKNOWN_CA"):
        Visit(port, client, session)


@pytest.mark.parametrize("version", ["-tls1_2", "-tls1_3"])
@pytest.mark.parametrize(
    ("groups", "chosen"),
    [("X25519:P-256:P-384", "X25519"), ("P-256:P-384", "prime256v1"), ("P-384:P-256", "secp384r1")],
)
def test_the_key_exchange_is_on_the_curve_that_the_device_lists_first(server, version, groups, chosen):
    shown = openssl(
        f"s_client -connect 127.0.0.1:{server.ports['mqtts']} {version} -groups {groups}", input=b""
    )
    assert re.search(f"Temp Key: .*{chosen}", shown.decode())
