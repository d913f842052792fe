"""How the portal is built and served, and MQTT on its port. `web/tests` has the portal itself."""

import gzip
import os
import re
import subprocess

import websocket
from harness.raw import Raw
from harness.server import ENV, ROOT, TIMEOUT_SECONDS, eventually


def on_http_port(server):
    client = Raw(server, "http")
    url = f"ws://127.0.0.1:{server.ports['http']}/mqtt"
    client.ws = websocket.create_connection(url, TIMEOUT_SECONDS, socket=client.sock, subprotocols=["mqtt"])
    return client


def test_pages_have_a_strict_content_security_policy_and_unknown_paths_get_404(server):
    def get(path, **headers):
        return server.api.request("GET", path, headers=headers)

    status, headers, page = get("/brokers/default/clients", accept="text/html")
    policy = headers["content-security-policy"]
    assert status == 200 and "default-src 'none'" in policy and "unsafe" not in policy
    script = re.search(r'src="(/assets/[^"]+)"', page.decode())[1]
    _, headers, packed = get(script, **{"accept-encoding": "gzip"})
    assert "immutable" in headers["cache-control"] and gzip.decompress(packed) == get(script)[2]
    for path in ["/api/v1/nothing", "/assets/nothing.js", "/assets/../../admin-token"]:
        assert get(path, accept="text/html")[2]["status"] == 404


def test_mqtt_on_the_http_port_has_the_same_authentication_and_releases_its_sockets(serve_config):
    server = serve_config(schemes=["mqtt"])
    login = server.api.broker("acme")
    before = server.open_files()
    assert on_http_port(server).try_connect() == 0x87
    assert on_http_port(server).try_connect(**login | {"password": "wrong"}) == 0x86
    client = on_http_port(server).connect("browser", **login).subscribe("t")
    assert Raw(server).connect(**login).publish_qos1("t", b"x" * 300_000) == 0
    assert client.message()[1] == b"x" * 300_000
    server.api.post("/brokers/acme/bans", address="127.0.0.1")
    assert client.disconnect_code() == 0x98
    client.close()
    eventually(lambda: server.open_files() <= before)
    assert "WebSocket" in server.api.request("GET", "/mqtt")[2]["detail"]


def test_without_node_the_build_warns_and_leaves_a_page_that_says_how_to_get_it(tmp_path):
    script = max(ROOT.glob("target/debug/build/weirmq-portal-*/build-script-build"), key=os.path.getmtime)

    def build(**kwargs):
        env = {**ENV, "PATH": str(tmp_path), "OUT_DIR": str(tmp_path), **kwargs}
        return subprocess.run(script, cwd=ROOT / "crates/portal", env=env, capture_output=True, text=True)

    assert build(WEIRMQ_PORTAL="require").returncode == 1
    result = build()
    assert result.returncode == 0 and "cargo::warning=building without the web portal" in result.stdout
    assert "Node.js" in (tmp_path / "files/index.html").read_text()
