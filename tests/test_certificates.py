"""Home-made certificates: their kinds, their files, and their expiry."""

import re
import ssl
import subprocess
from datetime import datetime

import pytest
from harness.certificates import KEYS, der, issue, make_pair, openssl, pem
from harness.observe import wait_for_finding
from harness.server import eventually, weirmq
from harness.tls import DAY, TLS_1_2, TLS_1_3, Clock, Visit, context

CA = "basicConstraints=critical,CA:TRUE"
LEAF = "basicConstraints=CA:FALSE"
RSA = KEYS["PKCS#1"][0]
ANONYMOUS = 'anonymous = "default"\n'
FILES = 'cert = "server.crt"\nkey = "server.key"\n'


def check(folder, listener=FILES):
    (folder / "check.toml").write_text(f'[[listeners]]\nurl = "mqtts://127.0.0.1:0"\n{listener}')
    return weirmq("check", "--config", "check.toml", cwd=folder)


def end_of(cert):
    """When a certificate expires, in seconds since 1970."""
    return ssl.cert_time_to_seconds(openssl("x509 -noout -enddate -in", cert).decode().strip().split("=")[1])


def refusal(port, version, pair):
    """The alert with which a client certificate is refused, or else None."""
    try:
        assert Visit(port, context(version, pair=pair)).code == 0
    except ssl.SSLError as error:
        return error.reason.split("ALERT_")[-1]
    return None


def test_device_certificates_are_judged_as_openssl_judges_them(serve_config, tmp_path):
    def make(name, issuers=(), extensions=None, **options):
        """`issuers` runs from its own to the root. Its file holds the chain, without the root."""
        cert, key = issue(tmp_path, name, issuers[0] if issuers else None, extensions, **options)
        cert.write_text(cert.read_text() + (issuers[0][0].read_text() if issuers[1:] else ""))
        return cert, key

    root = make("root", (), CA, key=RSA)
    old_root = make("old-root")
    short_root = make("short-root", (), f"{CA},pathlen:0")
    ended_root = make("ended-root", (), CA, days=-1)
    named_root = make("named-root", (), f"{CA} nameConstraints=permitted;DNS:a.example")
    self_signed = make_pair(tmp_path, "self-signed")
    ended_self_signed = make("ended-self-signed", (), CA, days=-1)
    listed_leaf = make("listed-leaf", (), LEAF)
    listed_v1 = make("listed-v1", [root])
    trusted = [
        root,
        old_root,
        short_root,
        ended_root,
        named_root,
        self_signed,
        ended_self_signed,
        listed_leaf,
        listed_v1,
    ]
    (tmp_path / "trusted.pem").write_text("".join(cert.read_text() for cert, _ in trusted))

    def under(name, extensions, top=root, **options):
        """A version 1 certificate under an intermediate with these extensions."""
        return make(name, [make(f"{name}-issuer", [top], extensions, **options), top])

    middle = make("middle", [root], CA)
    v1 = make("v1", [root])
    forged = make("forged", [root])
    content = der(forged[0])
    forged[0].write_text(pem("CERTIFICATE", content.replace(b"forged", b"forger")))
    with_root = make("with-root", [old_root, old_root])
    cases = [
        (v1, None),
        (make("v1-rsa", [old_root], key=RSA), None),
        (make("v1-p384", [root], key=KEYS["PKCS#8 P-384"][0]), None),
        (make("v1-ed25519", [root], key=KEYS["PKCS#8 Ed25519"][0]), None),
        (with_root, None),
        (make("v1-deep", [make("lower", [middle, root], f"{CA},pathlen:0"), middle, root]), None),
        (make("v3-bare", [old_root], "subjectKeyIdentifier=hash"), None),
        (make("ca-leaf", [root], CA), None),
        (self_signed, None),
        (listed_leaf, None),
        (listed_v1, None),
        (forged, "DECRYPT_ERROR"),
        (make("impostor", [make("same-name", (), CA, subject="root", key=RSA)]), "DECRYPT_ERROR"),
        (make("stranger", [make("other", (), CA)]), "UNKNOWN_CA"),
        (make("unlisted"), "UNKNOWN_CA"),
        (make("twin", (), CA, subject="self-signed"), "DECRYPT_ERROR"),
        (make("ended", [root], days=-1), "CERTIFICATE_EXPIRED"),
        (make("ended-v3", [root], LEAF, days=-1), "CERTIFICATE_EXPIRED"),
        (ended_self_signed, "CERTIFICATE_EXPIRED"),
        (make("under-ended-root", [ended_root]), "CERTIFICATE_EXPIRED"),
        (make("v3-under-ended-root", [ended_root], LEAF), "CERTIFICATE_EXPIRED"),
        (make("v3", [root], LEAF), None),
        (under("under-ended", CA, days=-1), "CERTIFICATE_EXPIRED"),
        (make("under-v1", [v1, root]), "UNKNOWN_CA"),
        (make("v3-under-v1", [v1, root], LEAF), "CERTIFICATE_UNKNOWN"),
        (make("under-listed-leaf", [listed_leaf]), "UNKNOWN_CA"),
        (make("v3-under-listed-leaf", [listed_leaf], LEAF), "UNKNOWN_CA"),
        (make("v3-under-listed-v1", [listed_v1], LEAF), "UNKNOWN_CA"),
        (under("under-leaf", LEAF), "UNKNOWN_CA"),
        (under("under-bare", "subjectKeyIdentifier=hash"), "UNKNOWN_CA"),
        (under("too-deep", CA, short_root), "UNKNOWN_CA"),
        (under("under-signer", f"{CA} keyUsage=digitalSignature"), "UNSUPPORTED_CERTIFICATE"),
        (under("under-servers", f"{CA} extendedKeyUsage=serverAuth"), "UNSUPPORTED_CERTIFICATE"),
        (make("server-only", [root], f"{CA} extendedKeyUsage=serverAuth"), "UNSUPPORTED_CERTIFICATE"),
        (make("signs-only", [root], f"{CA} keyUsage=keyCertSign"), "UNSUPPORTED_CERTIFICATE"),
        (make("critical", [root], f"{CA} 1.2.3.4=critical,ASN1:NULL"), "BAD_CERTIFICATE"),
        (make("misnamed", [named_root], f"{CA} subjectAltName=DNS:b.example"), "BAD_CERTIFICATE"),
    ]
    unlimited = '[per_address]\nconnections_per_minute = "unlimited"'
    port = serve_config(unlimited, ANONYMOUS + 'client_ca = "trusted.pem"', ["mqtts"]).ports["mqtts"]
    for pair, alert in cases:
        command = [
            "openssl",
            "verify",
            "-purpose",
            "sslclient",
            "-CAfile",
            "trusted.pem",
            "-untrusted",
            *[pair[0]] * 2,
        ]
        assert (subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0) == (
            alert is None
        ), pair[0].stem
    for version in (TLS_1_2, TLS_1_3):
        found = {pair[0].stem: refusal(port, version, pair) for pair, _ in cases}
        assert found == {pair[0].stem: alert for pair, alert in cases}


@pytest.mark.parametrize("version", [TLS_1_2, TLS_1_3])
def test_a_version_1_certificate_logs_in_only_with_its_key(serve_config, tmp_path, version):
    cert, key = issue(tmp_path, "device", issue(tmp_path, "ca", None, CA))
    server = serve_config("", 'client_ca = "ca.crt"', ["mqtts"])
    port = server.ports["mqtts"]
    assert Visit(port, context(version, pair=(cert, key))).code == 5
    server.command("credential", "create", "--certificate", cert)
    assert refusal(port, version, (cert, key)) is None
    # OpenSSL compares only the public half of a key with the certificate. Bytes 7 to 38 are the private half.
    content = openssl("ec -outform DER -in", key)
    key.write_text(pem("EC PRIVATE KEY", content[:7] + b"\1" * 32 + content[39:]))
    assert refusal(port, version, (cert, key)) == "DECRYPT_ERROR"


@pytest.mark.parametrize("kind", ["PKCS#1", "SEC1"])
def test_a_version_1_server_certificate_serves(serve_config, tmp_path, kind):
    ca = issue(tmp_path, "ca")
    issue(tmp_path, "server", ca, key=KEYS[kind][0])
    port = serve_config("", ANONYMOUS + FILES, ["mqtts"]).ports["mqtts"]
    assert [Visit(port, context(version, trust=ca[0])).code for version in (TLS_1_2, TLS_1_3)] == [0, 0]


def test_every_certificate_in_a_file_loads_however_it_is_written(serve_config, tmp_path):
    exported = "pkcs12 -export -passout pass: -name Ger\u00e4t -in"
    forms = {
        "latin-1": lambda cert, key: b"# Ger\xe4t\n" + cert.read_bytes(),
        "bom": lambda cert, key: b"\xef\xbb\xbf" + cert.read_bytes().replace(b"\n", b"\r\n"),
        "indented": lambda cert, key: b"\t" + cert.read_bytes().replace(b"\n", b"\n\t"),
        "unterminated": lambda cert, key: cert.read_bytes().rstrip(),
        "one-line": lambda cert, key: cert.read_bytes().replace(b"\n", b" "),
        "old-label": lambda cert, key: cert.read_bytes().replace(b"CERTIFICATE", b"X509 CERTIFICATE"),
        "trusted": lambda cert, key: openssl("x509 -addtrust clientAuth -in", cert),
        "described": lambda cert, key: openssl("x509 -text -in", cert),
        "bag": lambda cert, key: openssl(
            "pkcs12 -nodes -passin pass:", input=openssl(exported, cert, "-inkey", key)
        ),
    }
    pairs = {name: issue(tmp_path, name) for name in forms}
    (tmp_path / "all.pem").write_bytes(b"".join(forms[name](*pair) for name, pair in pairs.items()))
    cert, key = issue(tmp_path, "server")
    served = der(cert)
    cert.write_bytes(cert.read_bytes().replace(b"\n", b"\n\n"))
    key.write_bytes(b"# Schl\xfcssel\n" + key.read_bytes())
    port = serve_config("", ANONYMOUS + FILES + 'client_ca = "all.pem"', ["mqtts"]).ports["mqtts"]
    for pair in pairs.values():
        assert Visit(port, context(pair=pair)).certificate == served


def test_a_file_that_cannot_load_is_named_with_its_real_cause(tmp_path):
    ca = issue(tmp_path, "ca", None, CA)
    cert, key = issue(tmp_path, "good", ca, key=RSA)
    text, key_text, ca_text = cert.read_bytes(), key.read_bytes(), ca[0].read_bytes()

    def with_key(command):
        return [path.read_bytes() for path in issue(tmp_path, "odd", ca, key=command)]

    for cert_content, key_content, cause in [
        (b"", key_text, "server.crt is empty"),
        (der(cert), key_text, "server.crt is DER, not PEM; convert it with `openssl x509"),
        (
            text,
            openssl("pkey -outform DER -in", key),
            "server.key is DER, not PEM; convert it with `openssl pkey",
        ),
        (openssl("pkcs12 -export -passout pass:x -in", cert, "-inkey", key), key_text, "is PKCS#12"),
        (openssl("crl2pkcs7 -nocrl -certfile", cert), key_text, "PKCS#7"),
        (text.decode().encode("utf-16"), key_text, "is UTF-16"),
        (text + ca_text.decode().encode("utf-16-be"), key_text, "is UTF-16"),
        (text, openssl("rsa -traditional -aes128 -passout pass:secret -in", key), "passphrase"),
        (openssl("req -new -subj /CN=a -key", key), key_text, "signing request"),
        (text, openssl("pkey -pubout -in", key), "but a public key"),
        (key_text, text, "swapped"),
        (ca_text + text, key_text, "wrong order"),
        (text + ca_text[:200], key_text, "cut short"),
        (text + ca_text[20:], key_text, "cut short"),
        (text + pem("CERTIFICATE", der(ca[0])[:-9]).encode(), key_text, "not X.509"),
        (text + openssl("x509 -addreject clientAuth -in", ca[0]), key_text, "marked as rejected"),
        (*with_key("genrsa 1024"), "an RSA key of 1024 bits"),
        (*with_key("ecparam -genkey -name secp256k1"), "secp256k1"),
        (*with_key("ecparam -genkey -name brainpoolP256r1"), "Brainpool"),
        (*with_key("genpkey -algorithm ED448"), "Ed448"),
    ]:
        (tmp_path / "server.crt").write_bytes(cert_content)
        (tmp_path / "server.key").write_bytes(key_content)
        result = check(tmp_path)
        assert result.returncode == 1 and cause in result.stderr, (cause, result.stderr)
    assert "as many files" in check(tmp_path, 'cert = ["a", "b"]\nkey = "a"').stderr
    assert "or a list such as" in check(tmp_path, "cert = []\nkey = []").stderr


def test_an_expiry_shows_in_the_log_check_metrics_and_api(serve_config, tmp_path):
    ca = issue(tmp_path, "ca", None, CA, days=-1)
    cert, _ = issue(tmp_path, "server", days=120)
    listener = FILES + 'client_ca = "ca.crt"'
    checked = check(tmp_path, listener)
    assert checked.returncode == 0 and checked.stdout.count("Warning") == 1
    assert 'client CA "CN=ca" in ca.crt expired on' in checked.stdout
    clock = Clock(tmp_path)
    server = serve_config("", listener, ["mqtts", "wss"], env=clock.env)

    def metrics():
        text = server.api.request("GET", "/metrics")[2].decode()
        found = re.findall(
            r'weirmq_certificate_expiry_timestamp_seconds\{role="(\w+)",file="(.*)"\} (\d+)', text
        )
        return {(role, file): int(seconds) for role, file, seconds in found}

    def states():
        listed = server.api.get("/server")["certificates"]
        return [(one["role"], one["expired"], one["warning"] is not None) for one in listed]

    assert metrics() == {("server", "server.crt"): end_of(cert), ("client_ca", "ca.crt"): end_of(ca[0])}
    assert states() == [("server", False, False), ("client_ca", True, True)]
    assert server.err.count("ca.crt expired on") == 1 and "server.crt" not in server.err
    server.reload()
    assert server.err.count("ca.crt expired on") == 2
    clock.set_ahead(DAY + 60)
    eventually(lambda: server.err.count("ca.crt expired on") == 3)
    clock.set_ahead(91 * DAY)
    server.wait_for('server certificate "CN=server" in server.crt expires on')
    assert states()[0] == ("server", False, True)
    clock.set_ahead(121 * DAY)
    server.wait_for("server.crt expired on")
    issue(tmp_path, "server", days=900)
    eventually(lambda: states()[0] == ("server", False, False))
    assert metrics()["server", "server.crt"] == end_of(cert)


def test_a_short_lived_certificate_is_expiring_only_in_its_last_third(tmp_path):
    issue(tmp_path, "server", days=6)
    assert check(tmp_path).stdout == "check.toml is valid.\n"
    clock = Clock(tmp_path)
    clock.set_ahead(4.5 * DAY)
    assert "expires on" in weirmq("check", "--config", "check.toml", cwd=tmp_path, env=clock.env).stdout


def test_a_credential_shows_its_certificates_expiry_and_takes_no_expired_one(serve, tmp_path):
    server = serve()
    ended, _ = issue(tmp_path, "ended", None, LEAF, days=-1)
    assert "expired on" in server.command("credential", "create", "--certificate", ended, status=1)
    cert, _ = issue(tmp_path, "device")
    server.api.credential(username="device", certificate=cert.read_text())
    server.stop()
    (shown,) = serve().api.get("/brokers/default/credentials")["items"]
    assert datetime.fromisoformat(shown["certificate_expires_at"]).timestamp() == end_of(cert)


@pytest.mark.parametrize(
    ("extensions", "options", "error"),
    [
        (None, {}, None),
        (LEAF, {}, None),
        (f"{CA} subjectAltName=DNS:localhost", {"subject": "other"}, None),
        (None, {"subject": "other"}, "another host name"),
        (f"{CA} subjectAltName=DNS:other", {}, "another host name"),
        (None, {"days": -1}, "expired"),
        ("extendedKeyUsage=clientAuth", {}, "does not allow this use"),
    ],
)
def test_pub_accepts_a_home_made_server_certificate_for_its_name(
    serve_config, tmp_path, extensions, options, error
):
    ca = issue(tmp_path, "ca", None, CA)
    issue(tmp_path, "server", ca, extensions, **{"subject": "localhost", **options})
    device = issue(tmp_path, "device", ca)
    server = serve_config(listener=f'{ANONYMOUS}{FILES}client_ca = "ca.crt"', schemes=["mqtts"])
    url = f"mqtts://localhost:{server.ports['mqtts']}"
    command = ["pub", "-L", url, "-t", "t", "-m", "x", "-q", "1", "--cert", device[0], "--key", device[1]]
    result = weirmq(*command, "--cafile", ca[0])
    assert (result.returncode == 0) == (error is None), result.stderr
    assert (error or "") in result.stderr
    for stranger in [issue(tmp_path, "namesake", None, CA, subject="ca"), issue(tmp_path, "other", None, CA)]:
        assert "certificate" in weirmq(*command, "--cafile", stranger[0]).stderr


def test_status_warns_of_an_expired_certificate(serve_config, tmp_path):
    issue(tmp_path, "server", None, LEAF, days=-1)
    server = serve_config(listener=FILES, schemes=["mqtts"])
    assert re.search("Certificate .*server.crt.*expired", server.command("status"))


@pytest.mark.parametrize("extensions", [None, LEAF])
@pytest.mark.parametrize(
    ("ca_key", "options", "words"),
    [
        (RSA, {"signing": "-sha1"}, '"CN=device" is signed with SHA-1'),
        (
            RSA,
            {"signing": "-sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:max"},
            "rsa_pss_saltlen:digest",
        ),
        (RSA, {"key": "genrsa 1024"}, '"CN=device" has an RSA key of 1024 bits'),
        ("genrsa 1024", {}, '"CN=ca" has an RSA key of 1024 bits'),
    ],
)
def test_an_algorithm_that_is_refused_is_named(serve_config, tmp_path, extensions, ca_key, options, words):
    cert, key = issue(tmp_path, "device", issue(tmp_path, "ca", None, CA, key=ca_key), extensions, **options)
    server = serve_config(listener=ANONYMOUS + 'client_ca = "ca.crt"', schemes=["mqtts"])
    command = (
        f"openssl s_client -tls1_2 -cipher DEFAULT@SECLEVEL=0 -connect 127.0.0.1:{server.ports['mqtts']}"
    )
    subprocess.run([*command.split(), "-cert", cert, "-key", key], input=b"", capture_output=True)
    wait_for_finding(server, "127.0.0.1", "handshake_failed", words)
    if options:
        refusal = server.command("credential", "create", "--certificate", cert, status=1)
        assert words.removeprefix('"CN=device"') in refusal
    else:
        assert "1024 bits" in server.err


def test_check_warns_of_a_server_certificate_that_is_signed_with_sha_1(tmp_path):
    issue(tmp_path, "server", issue(tmp_path, "ca", None, CA), signing="-sha1")
    result = check(tmp_path)
    assert "SHA-1" in result.stdout + result.stderr


def test_a_credential_refuses_a_chain_that_starts_with_its_ca(server, tmp_path):
    ca = issue(tmp_path, "ca", None, CA)
    (tmp_path / "chain.pem").write_text(ca[0].read_text() + issue(tmp_path, "device", ca)[0].read_text())
    assert "wrong order" in server.command("credential", "create", "--certificate", "chain.pem", status=1)
