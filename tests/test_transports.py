"""TCP, TLS and WebSocket, over IPv4 and IPv6."""

import os
import random
import socket
import ssl
import urllib.error
import urllib.request

import pytest
import websocket
from harness import raw
from harness.certificates import KEYS, make_pair, openssl
from harness.raw import Raw
from harness.server import eventually


def serve_with(serve, tmp_path, cert, key):
    config = tmp_path / "weirmq.toml"
    files = f'cert = "{cert.name}"\nkey = "{key.name}"\n'
    config.write_text(f'[[listeners]]\nurl = "mqtts://127.0.0.1:0"\nanonymous = "default"\n{files}')
    return serve("--config", config)


def server_certificate(server):
    return ssl.get_server_certificate(("127.0.0.1", server.ports["mqtts"]))


def test_large_and_small_messages_cross_transports_intact(server, scheme):
    subscriber = Raw(server, scheme).connect().subscribe("t", 1)
    publisher = Raw(server, {"mqtt": "wss", "mqtts": "ws", "ws": "mqtts", "wss": "mqtt"}[scheme]).connect()
    payloads = [random.Random(size).randbytes(size) for size in (0, 126, 8191, 8192, 70_000, 9_000_000, 1)]
    for number, payload in enumerate(payloads, 1):
        publisher.send(raw.publish("t", payload, 1, number)).expect(raw.PUBACK)
    assert [subscriber.message()[1] for _ in payloads] == payloads


@pytest.mark.parametrize("secure", ["mqtt", "mqtts"])
def test_ipv6(serve, secure):
    server = serve("--listen", f"{secure}://[::1]:0", "--allow-anonymous")
    assert f"{secure}://[::1]:" in server.out
    Raw(server, secure, "::1").connect().ping()


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_the_generated_certificate_passes_strict_checks(serve, tmp_path, version):
    config = tmp_path / "weirmq.toml"
    config.write_text('[[listeners]]\nurl = "mqtts://127.0.0.1:0"\n')
    first = serve("--config", config)
    ca = first.ca.read_text()
    first.stop()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config.write_text(
        f'[[listeners]]\nurl = "mqtts://127.0.0.1:{port}"\npublic_url = "mqtts://mq.example:{port}"\n'
    )
    server = serve("--config", config)
    assert server.ca.read_text() == ca and f"mqtts://mq.example:{port}" in server.out
    assert os.stat(server.ca.with_name("ca-key.pem")).st_mode & 0o777 == 0o600
    openssl(
        "verify -x509_strict -purpose sslserver -CAfile", server.ca, input=server_certificate(server).encode()
    )
    context = ssl.create_default_context(cafile=server.ca)
    context.minimum_version = context.maximum_version = version
    for name in ("localhost", "127.0.0.1", "mq.example"):
        context.wrap_socket(socket.create_connection(("127.0.0.1", port)), server_hostname=name).close()


@pytest.mark.parametrize("kind", KEYS)
def test_each_key_format_loads(serve, tmp_path, kind):
    cert, key = make_pair(tmp_path, "server", kind)
    server = serve_with(serve, tmp_path, cert, key)
    server.ca = cert
    Raw(server, "mqtts").connect().ping()


def test_pem_files_load_as_editors_leave_them(serve, tmp_path):
    cert, key = make_pair(tmp_path, "server", "PKCS#1")
    original = cert.read_text()
    for path in (cert, key):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n  ").rstrip())
    assert server_certificate(serve_with(serve, tmp_path, cert, key)) == original


def test_a_renewed_certificate_is_loaded_once_it_is_complete_and_matches_its_key(serve, tmp_path):
    (cert, key) = make_pair(tmp_path, "old")
    (new_cert, new_key) = make_pair(tmp_path, "new", "PKCS#1")
    server = serve_with(serve, tmp_path, cert, key)
    old = cert.read_text()
    server.ca = cert
    client = Raw(server, "mqtts").connect()
    for written, expected_error in [
        (new_cert.read_text()[:300], "cut short"),
        (new_cert.read_text(), "does not belong"),
    ]:
        cert.write_text(written)
        server.wait_for(expected_error)
        assert "nothing was reloaded" in server.reload()
        assert server_certificate(server) == old
    key.write_text(new_key.read_text())
    eventually(lambda: server_certificate(server) == new_cert.read_text())
    client.ping()


# 5.0 [MQTT-6.0.0-4]
# 3.1.1 [MQTT-6.0.0-4]
@pytest.mark.parametrize(
    ("offered", "chosen"), [(["chat", "mqttv3.1", "mqtt"], "mqtt"), (["mqttv3.1"], "mqttv3.1")]
)
def test_websocket_takes_any_path_and_picks_the_subprotocol(server, offered, chosen):
    assert raw.open_websocket(server, "ws", offered, "/any/path?x=1").getsubprotocol() == chosen


def test_websocket_says_what_a_wrong_request_lacks(server):
    with pytest.raises(websocket.WebSocketBadStatusException, match="subprotocol mqtt"):
        raw.open_websocket(server, "ws", ["chat"])
    with pytest.raises(urllib.error.HTTPError) as refused:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{server.ports['ws']}/"
        )
    assert refused.value.code == 400 and b"MQTT over WebSocket" in refused.value.read()


# 5.0 [MQTT-6.0.0-2]
# 3.1.1 [MQTT-6.0.0-2]
def test_websocket_frames_and_packets_need_not_line_up(server):
    client = Raw(server, "ws")
    stream = raw.connect() + raw.PING * 2
    for start in range(0, len(stream), 3):
        client.ws.ping("between")
        client.send(stream[start : start + 3])
    assert [client.receive()[0] >> 4 for _ in range(3)] == [raw.CONNACK, raw.PINGRESP, raw.PINGRESP]


# 5.0 [MQTT-6.0.0-1]
# 3.1.1 [MQTT-6.0.0-1]
def test_a_websocket_text_frame_ends_the_connection(server):
    client = Raw(server, "ws").connect()
    client.ws.send("hello")
    assert client.has_ended()
