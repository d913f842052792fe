"""The .deb, the tarball, and the configurations that ship in them."""

import json
import os
import re
import shutil
import ssl
import subprocess
import tarfile
import urllib.request

import pytest
import websocket
from harness import raw, tls
from harness.accounts import PASSWORD
from harness.certificates import issue, make_pair, make_signed_pair, openssl
from harness.cluster import unique_loopback_address
from harness.peers import free_port, start_nginx
from harness.raw import Raw
from harness.server import BINARY, ROOT, eventually, weirmq


def run(*command, **env):
    env = {
        **os.environ,
        "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin",
        **{key: str(env[key]) for key in env},
    }
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def fetch(url, context=None, body=None):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    with urllib.request.build_opener(*handlers).open(url, body, 30) as response:
        return response.headers, response.read().decode()


@pytest.mark.skipif(
    not shutil.which("dpkg-shlibdeps"), reason="packages are built on Debian and its derivatives"
)
def test_the_package_installs_runs_and_keeps_its_configuration_through_an_upgrade(tmp_path, spawn):
    tarball, deb = run(ROOT / "scripts/package", tmp_path / "out", WEIRMQ=BINARY).split()
    root = tmp_path / "root"
    for name in "updates", "info":
        (root / "var/lib/dpkg" / name).mkdir(parents=True)
    forced = "--force-depends,not-root,script-chrootless"
    dpkg = ("dpkg", f"--root={root}", f"--log={tmp_path}/dpkg.log", forced)
    run(*dpkg, "--install", deb)
    config = root / "etc/weirmq/weirmq.toml"
    unit = (root / "usr/lib/systemd/system/weirmq.service").read_text()
    assert (root / "etc/systemd/system/multi-user.target.wants/weirmq.service").is_symlink()
    for name in "man/man1/weirmq-serve.1.gz", "bash-completion/completions/weirmq":
        assert (root / "usr/share" / name).stat().st_size > 500
    with tarfile.open(tarball) as archive:
        assert any(name.endswith("/bin/weirmq") for name in archive.getnames())

    # Every line that is commented out works too.
    (tmp_path / "all.toml").write_text(re.sub(r"(?m)^#(?!cert|key| )", "", config.read_text()))
    assert weirmq("check", "--config", tmp_path / "all.toml").returncode == 0
    host = unique_loopback_address()
    edited = config.read_text().replace("127.0.0.1", host).replace('"/var/lib', f'"{root}/var/lib')
    config.write_text(edited)
    run(*dpkg, "--install", deb)
    assert config.read_text() == edited

    words = re.search("ExecStart=(.*)", unit)[1].split()
    spawn(*(f"{root}{word}" if word.startswith("/") else word for word in words)).wait_for("Ready.")
    page = fetch(f"http://{host}:8080/")[1]
    assert len(fetch(f"http://{host}:8080" + re.search(r'src="(/assets/.*?)"', page)[1])[1]) > 1000
    assert weirmq("pub", "-h", host, "-t", "t", "-m", "x", "-q", 1).returncode == 0
    run(*dpkg, "--purge", "weirmq")
    assert not config.exists() and (root / "var/lib/weirmq/log").exists()


def public_configuration(pebble, https_port, challenge_port=None):
    """`public.toml` on loopback, with the test's CA and with ports that need no privilege."""
    text = (ROOT / "packaging/public.toml").read_text().replace("mqtt.example.com", "localhost")
    text = text.replace("[acme]\n", f"[acme]\n{pebble.keys(challenge_port)}").replace(
        ":443", f":{https_port}"
    )
    return re.sub(r":(1883|8883|8084)", ":0", text.replace("[::]", "127.0.0.1"))


def sign_up_and_use_the_sandbox(server, pebble, site, context):
    eventually(lambda: len(server.api.get("/server")["certificates"]) == 2, 60)
    assert f"{site}/login#" in server.out
    body = json.dumps({"name": "ada", "password": PASSWORD}).encode()
    assert "Secure" in fetch(f"{site}/api/v1/sign-up", context, body)[0]["set-cookie"]
    created = server.command("credential", "create", "--broker", "ada", "--data-dir", "data")
    assert f"mqtts://localhost:{server.ports['mqtts']}" in created
    assert tls.Visit(server.ports["mqtts"], tls.context(trust=pebble.root)).code == 0
    url = f"{site.replace('https', 'wss')}/mqtt"
    link = websocket.create_connection(url, 30, subprotocols=["mqtt"], sslopt={"context": context})
    link.send_binary(raw.connect("page"))
    assert link.recv()[3] == 0


def test_the_public_configuration_serves_sign_up_and_a_sandbox(tmp_path, serve, pebble):
    assert weirmq("check", "--config", ROOT / "packaging/public.toml").returncode == 0
    port = free_port()
    (tmp_path / "c.toml").write_text(public_configuration(pebble, port))
    server = serve("--config", "c.toml", "--data-dir", "data", http=None)
    context = ssl.create_default_context(cafile=pebble.root)
    sign_up_and_use_the_sandbox(server, pebble, f"https://localhost:{port}", context)


def test_the_guides_variant_works_behind_the_shipped_nginx_configuration(tmp_path, serve, spawn, pebble):
    inner, outer = free_port(), free_port()
    cert, key = issue(tmp_path, "localhost", None, "subjectAltName=DNS:localhost")
    site = re.sub(r".*listen \[::\].*", "", (ROOT / "packaging/nginx.conf").read_text())
    site = re.sub(r"/etc/\S+/privkey.pem", str(key), re.sub(r"/etc/\S+/fullchain.pem", str(cert), site))
    for old, port in [("listen 80", pebble.challenge_port), ("listen 443", outer)]:
        site = site.replace(old, f"listen 127.0.0.1:{port}")
    start_nginx(spawn, tmp_path, site.replace("8080", str(inner)), outer)

    variant = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/guide-service.md").read_text(), re.S)[-1]
    variant = variant.replace("8080", str(inner)).replace(
        "https://mqtt.example.com", f"https://localhost:{outer}"
    )
    variant = variant.replace("mqtt.example.com", "localhost")
    variant = variant.replace("[acme]\n", f"[acme]\n{pebble.keys().rsplit('listen', 1)[0]}")
    rest = public_configuration(pebble, 0)
    (tmp_path / "c.toml").write_text(variant + rest[rest.index("[accounts]") :])
    server = serve("--config", "c.toml", "--data-dir", "data", http=None)
    server.ports["http"] = inner
    context = ssl.create_default_context(cafile=cert)
    sign_up_and_use_the_sandbox(server, pebble, f"https://localhost:{outer}", context)


def test_the_certbot_hook_hands_the_server_each_renewal(tmp_path, serve_config):
    ca = make_pair(tmp_path, "ca")
    live = tmp_path / "live"
    live.mkdir()

    def renew(name):
        cert, key = make_signed_pair(tmp_path, name, ca)
        (live / "fullchain.pem").write_text(cert.read_text() + ca[0].read_text())
        shutil.copy(key, live / "privkey.pem")
        hook = {"RENEWED_LINEAGE": live, "WEIRMQ_TLS_DIR": tmp_path / "tls", "WEIRMQ_GROUP": os.getgid()}
        run(ROOT / "packaging/certbot-deploy-hook", **hook)
        return openssl("x509 -outform DER -in", cert)

    first = renew("first")
    listener = 'cert = "tls/fullchain.pem"\nkey = "tls/privkey.pem"\nanonymous = "default"'
    server = serve_config(listener=listener, schemes=["mqtts", "wss"])
    server.ca = ca[0]
    visitor = Raw(server, "mqtts").connect().subscribe("hello")
    assert visitor.sock.getpeercert(binary_form=True) == first

    second = renew("second")
    for scheme in "mqtts", "wss":
        eventually(lambda scheme=scheme: Raw(server, scheme).sock.getpeercert(binary_form=True) == second)
    assert Raw(server, "wss").connect().publish_qos1("hello") == 0
    assert visitor.message()[1] == b"x"
    assert (tmp_path / "tls/privkey.pem").stat().st_mode & 0o777 == 0o640
