"""WebSocket clients behind a real nginx, as an HTTP proxy."""

from types import SimpleNamespace

import pytest
import websocket
from harness import peers, raw
from harness.observe import wait_for_finding
from harness.peers import free_port
from harness.raw import Raw
from harness.server import TIMEOUT_SECONDS

TRUSTING = 'anonymous = "default"\ntrusted_proxies = ["127.0.0.1"]'


@pytest.fixture
def start_nginx(spawn, tmp_path):
    def start(upstream, forwarded_for="$proxy_add_x_forwarded_for"):
        port = free_port()
        site = f"""
            server {{
                listen 127.0.0.1:{port};
                location / {{
                    proxy_pass {upstream.replace("ws", "http")};
                    proxy_http_version 1.1;
                    proxy_set_header Upgrade $http_upgrade;
                    proxy_set_header Connection upgrade;
                    proxy_set_header X-Forwarded-For "{forwarded_for}";
                }}
            }}"""
        peers.start_nginx(spawn, tmp_path, site, port)
        return SimpleNamespace(ports={"ws": port}, url=lambda _: f"ws://127.0.0.1:{port}")

    return start


def connect_with_header(server, source, forwarded_for):
    sock = raw.open_socket(server, "ws", source=source)
    options = {"socket": sock, "subprotocols": ["mqtt"], "header": {"X-Forwarded-For": forwarded_for}}
    link = websocket.create_connection(server.url("ws"), TIMEOUT_SECONDS, **options)
    link.send_binary(raw.connect("forger"))
    assert link.recv()[3] == 0
    return link


@pytest.mark.parametrize("upstream", ["ws", "wss"])
def test_each_visitor_has_its_own_address(serve_config, start_nginx, upstream):
    plan = '[default_broker]\nplan = "one"\n[plans.one]\nmax_connections_per_address = 1'
    server = serve_config(plan, TRUSTING)
    nginx = start_nginx(server.url(upstream))
    reader = Raw(nginx, "ws", source="127.0.0.5").connect("reader").subscribe("t", 1)
    assert Raw(nginx, "ws", source="127.0.0.6").connect("writer").publish_qos1("t") == 0
    assert reader.message()
    assert server.api.client("reader")["address"].startswith("127.0.0.5:")
    assert Raw(nginx, "ws", source="127.0.0.5").try_connect() == 0x97
    server.api.post("/server/bans", address="127.0.0.9")
    assert Raw(nginx, "ws", source="127.0.0.9").try_connect() == 0x8A


def test_the_header_may_have_a_port(serve_config, start_nginx):
    server = serve_config(listener=TRUSTING)
    nginx = start_nginx(server.url("ws"), "$remote_addr:$remote_port")
    client = Raw(nginx, "ws", source="127.0.0.5").connect("a")
    assert server.api.client("a")["address"] == f"127.0.0.5:{client.sock.getsockname()[1]}"


def test_a_visitor_cannot_forge_its_address(serve_config, start_nginx):
    server = serve_config(listener=TRUSTING)
    for entrance, source in [(start_nginx(server.url("ws")), "127.0.0.5"), (server, "127.0.0.6")]:
        _link = connect_with_header(entrance, source, "192.0.2.1")
        assert server.api.client("forger")["address"].startswith(f"{source}:")


def test_a_trusted_proxy_that_names_no_client_is_refused_with_the_reason(serve_config, start_nginx):
    server = serve_config(listener=TRUSTING)
    with pytest.raises(websocket.WebSocketBadStatusException, match="400"):
        Raw(start_nginx(server.url("ws"), ""), "ws")
    wait_for_finding(server, "127.0.0.1", "handshake_failed", "neither X-Forwarded-For nor a PROXY header")
