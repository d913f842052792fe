"""The .deb, the tarball, and the configurations that ship in them."""

import os
import re
import shutil
import socket
import ssl
import subprocess
import tarfile
import urllib.request

import pytest
from harness.accounts import PASSWORD
from harness.certificates import make_pair, make_signed_pair, openssl
from harness.cluster import unique_loopback_address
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


def test_the_public_configuration_serves_sign_up_and_a_sandbox_and_takes_a_renewal(tmp_path, serve):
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
    text = (ROOT / "packaging/public.toml").read_text()
    (tmp_path / "c.toml").write_text(text)
    assert weirmq("check", "--config", tmp_path / "c.toml").returncode == 0
    # The same on loopback, with ports that need no privilege.
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        ports = {"443": one.getsockname()[1], "8883": two.getsockname()[1]}
    text = re.sub(r"\[::\]:(\d+)", lambda found: f"127.0.0.1:{ports.get(found[1], 0)}", text)
    (tmp_path / "c.toml").write_text(text)
    server = serve("--config", "c.toml", "--data-dir", "data", http=None)
    assert "https://mqtt.example.com/login#" in server.out
    server.ca = ca[0]
    server.ports = {"mqtts": ports["8883"], "wss": ports["443"]}
    context = ssl.create_default_context(cafile=ca[0])
    site = f"https://127.0.0.1:{ports['443']}"

    headers, _ = fetch(
        f"{site}/api/v1/sign-up", context, f'{{"name": "ada", "password": "{PASSWORD}"}}'.encode()
    )
    assert "Secure" in headers["set-cookie"]
    created = server.command("credential", "create", "--broker", "ada", "--data-dir", "data")
    assert "mqtts://mqtt.example.com:8883" in created
    visitor = Raw(server, "mqtts").connect().subscribe("hello")
    assert visitor.sock.getpeercert(binary_form=True) == first

    second = renew("second")
    for scheme in "mqtts", "wss":
        eventually(lambda scheme=scheme: Raw(server, scheme).sock.getpeercert(binary_form=True) == second)
    assert Raw(server, "wss").connect().publish_qos1("hello") == 0
    assert visitor.message()[1] == b"x"
    assert (tmp_path / "tls/privkey.pem").stat().st_mode & 0o777 == 0o640
