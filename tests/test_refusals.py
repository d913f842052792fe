"""Each way in which a connection can fail shows in the findings, the log and the metrics."""

import contextlib
import socket
import ssl
import subprocess

import pytest
import websocket
from harness import raw
from harness.api import rules
from harness.certificates import make_pair, make_signed_pair
from harness.observe import metrics, wait_for_finding
from harness.raw import Raw
from harness.server import TIMEOUT_SECONDS, eventually

ADDRESS = "127.0.0.7"
UPGRADE = b"GET /mqtt HTTP/1.1\r\nHost: x\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
PROXY_HEADER = b"PROXY TCP4 192.0.2.7 192.0.2.1 4660 1883\r\n"


def dial(server, scheme):
    return socket.create_connection(("127.0.0.1", server.ports[scheme]), TIMEOUT_SECONDS, (ADDRESS, 0))


def send_and_close(sock, data):
    """Returns once the server has closed too."""
    with sock, contextlib.suppress(ssl.SSLError, ConnectionError):
        sock.sendall(data)
        if not isinstance(sock, ssl.SSLSocket):
            sock.shutdown(socket.SHUT_WR)
        while sock.recv(4096):
            pass


def client_hello():
    outgoing = ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="x").do_handshake()
    return outgoing.read()


def assert_reported(server, key, code, words):
    """Checks that one refusal, and no other, shows everywhere. Returns its finding."""
    message = wait_for_finding(server, key, code, words)
    assert words in " ".join(server.command("why", key).split())
    assert key in server.command("client", "list", "--all")
    (line,) = [line for line in server.err.splitlines() if "refused a connection" in line]
    assert words in line
    assert f'client="{key}"' in line
    counts = [
        count for name, count in metrics(server).items() if name[0] == "weirmq_connections_refused_total"
    ]
    assert sum(counts) == 1
    return message


@pytest.mark.parametrize(
    ("listener", "data", "key", "words"),
    [
        ("mqtt", client_hello(), ADDRESS, "it speaks TLS, and this listener does not"),
        ("ws", client_hello(), ADDRESS, "it speaks TLS, and this listener does not"),
        ("mqtt", UPGRADE, ADDRESS, "the port of a ws or wss listener"),
        ("mqtt", PROXY_HEADER, ADDRESS, "not among the listener's trusted_proxies"),
        ("mqtts", PROXY_HEADER, ADDRESS, "not among the listener's trusted_proxies"),
        ("mqtts", raw.connect("pump"), "pump", "it does not speak TLS"),
        ("wss", UPGRADE, ADDRESS, "it does not speak TLS"),
        ("ws", raw.connect("pump"), "pump", "MQTT without WebSocket"),
        ("http", raw.connect("pump"), "pump", "MQTT without WebSocket"),
        ("http", client_hello(), ADDRESS, "it speaks TLS, and this listener does not"),
        ("ws", b"GET / HTTP/1.0\r\n\r\n", ADDRESS, "HTTP/1.1"),
        ("mqtts", client_hello(), ADDRESS, "during the TLS handshake"),
        ("mqtt", raw.connect("pump", username="u", password="p")[:-1], "pump", "a whole CONNECT"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_client_of_the_wrong_protocol(server, listener, data, key, words):
    send_and_close(dial(server, listener), data)
    assert ADDRESS in assert_reported(server, key, "handshake_failed", words)


@pytest.mark.parametrize("listener", ["ws", "wss", "http"])
def test_an_upgrade_without_the_subprotocol(server, listener):
    server.ports["ws"] = server.ports["http" if listener == "http" else "ws"]
    with pytest.raises(websocket.WebSocketBadStatusException):
        raw.open_websocket(server, listener.replace("http", "ws"), subprotocols=(), source=ADDRESS)
    assert_reported(server, ADDRESS, "handshake_failed", "must offer the subprotocol mqtt")


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_client_that_does_not_trust_the_server(server, version):
    context = ssl.create_default_context()
    context.maximum_version = version
    with pytest.raises(ssl.SSLCertVerificationError):
        context.wrap_socket(dial(server, "mqtts"), server_hostname="127.0.0.1")
    message = assert_reported(server, ADDRESS, "handshake_failed", "rejected the server's certificate")
    assert "UnknownCA" in message


def test_mqtt_over_tls_on_a_wss_listener(server):
    send_and_close(raw.open_socket(server, "wss"), raw.connect("pump"))
    assert_reported(server, "pump", "handshake_failed", "MQTT without WebSocket")


@pytest.mark.parametrize("path", ["/", "/ws"])
def test_the_http_port_serves_a_websocket_on_any_free_path(server, path):
    server.ports["ws"] = server.ports["http"]
    assert Raw(server, "ws", path=path).try_connect(**server.api.credential()) == 0


def test_the_list_has_the_username_and_address_that_were_refused_and_why_takes_that_address(server):
    assert Raw(server, source=ADDRESS).try_connect(username="sam", password="x") == 0x86
    wait_for_finding(server, ADDRESS, "bad_credentials")
    client = server.api.client(ADDRESS)
    assert all(text in server.command("client", "list", "--all") for text in ["sam", client["address"]])
    assert "bad_credentials" in server.command("why", client["address"])
    assert "client list --all" in server.command("why", "192.0.2.1", status=1)


def test_a_server_name_with_a_port(server):
    command = f"openssl s_client -servername localhost:8883 -connect 127.0.0.1:{server.ports['mqtts']}"
    subprocess.run(command.split(), input=b"", capture_output=True)
    assert_reported(server, "127.0.0.1", "handshake_failed", "host name alone")


def test_a_client_with_no_cipher_in_common(server):
    command = f"openssl s_client -tls1_2 -cipher AES128-SHA -connect 127.0.0.1:{server.ports['mqtts']}"
    assert subprocess.run(command.split(), input=b"", capture_output=True).returncode != 0
    assert_reported(server, "127.0.0.1", "handshake_failed", "offers no TLS version, cipher suite")


def test_a_client_certificate_of_another_ca(serve_config, tmp_path):
    ca = make_pair(tmp_path, "ca")
    stranger = make_signed_pair(tmp_path, "device", make_pair(tmp_path, "other"))
    server = serve_config(listener=f'client_ca = "{ca[0]}"', schemes=["mqtts"])
    send_and_close(raw.open_socket(server, "mqtts", source=ADDRESS, pair=stranger), raw.connect("pump"))
    assert_reported(server, ADDRESS, "handshake_failed", "its issuer is not among the trusted CAs")


def test_a_trusted_proxy_without_its_header(serve_config):
    server = serve_config(listener=f'trusted_proxies = ["{ADDRESS}"]', schemes=["mqtt"])
    send_and_close(dial(server, "mqtt"), b"")
    send_and_close(dial(server, "mqtt"), raw.connect("pump"))
    assert_reported(server, ADDRESS, "handshake_failed", "sent no valid PROXY protocol header")


def with_reserved_flag(packet):
    return packet[:9] + bytes([packet[9] | 1]) + packet[10:]


@pytest.mark.parametrize(
    ("packet", "key", "words"),
    [
        (with_reserved_flag(raw.connect("pump", username="sam")), "pump", 'as "sam" was refused with 0x81'),
        (raw.connect("pump", will="a/#"), "pump", "its will cannot be published"),
        (raw.connect("pump", will="a\n"), "pump", "its will cannot be published"),
        (raw.connect("pump", version=6), ADDRESS, "protocol level 6"),
        (raw.connect("pump\x1b[2J"), ADDRESS, "control character"),
        (raw.connect("", version=4, persistent=True), ADDRESS, "Give it a client id"),
        (raw.publish("t", b"x"), ADDRESS, "not CONNECT"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_connect_that_is_not_valid(server, packet, key, words):
    send_and_close(dial(server, "mqtt"), packet)
    wait_for_finding(server, key, "connection_refused", words)
    assert_reported(server, key, "connection_refused", words.removeprefix('as "sam" was refused with '))
    assert "\x1b" not in server.err


def test_a_client_without_an_id_is_recorded_under_its_address_in_its_broker(server):
    server.api.broker("farm")
    login = server.api.credential("farm", acl=rules("allow publish a"))
    assert Raw(server, source=ADDRESS).try_connect(will="b", **login) == 0x87
    assert login["username"] in wait_for_finding(server, ADDRESS, "connection_refused", "will", broker="farm")
    assert Raw(server, source=ADDRESS).try_connect(username="nobody@farm", password="x") == 0x86
    wait_for_finding(server, ADDRESS, "bad_credentials", '"nobody@farm"', broker="farm")
    assert server.api.get("/brokers/default/clients", all="true")["items"] == []


def test_a_password_in_the_place_of_the_username_is_not_kept(server):
    generated = server.api.credential()
    chosen = server.api.credential(password="planted by hand")
    attempts = {
        "swapped": {"username": chosen["password"], "password": chosen["username"]},
        "joined": {"username": f"{chosen['username']}:{chosen['password']}"},
        "alone": {"username": generated["password"]},
    }
    for client_id, login in attempts.items():
        assert Raw(server).try_connect(client_id, **login) == 0x86
        wait_for_finding(server, client_id, "bad_credentials", "looks like a password")
        assert login["username"] not in str(server.api.client(client_id)) + server.err


def test_the_owner_of_a_session_is_named_to_the_operator_with_a_command_that_frees_it(server):
    owner = server.api.broker("farm")
    newcomer = server.api.credential("farm")
    Raw(server).connect("barn door", persistent=True, **owner).close()
    connack = Raw(server).send(raw.connect("barn door", **newcomer)).expect(raw.CONNACK)
    assert connack[1] == 0x87
    assert owner["username"].encode() not in connack
    message = wait_for_finding(server, "barn door", "connection_refused", owner["username"], broker="farm")
    assert "`weirmq client delete --broker farm 'barn door'`" in message
    assert "`weirmq client delete --broker farm 'barn door'`" in server.err
    server.command("client", "delete", "--broker", "farm", "barn door")
    Raw(server).connect("barn door", **newcomer)


def test_repeats_are_all_counted_and_logged_once_and_a_health_check_is_neither(server):
    for scheme in ["mqtt", "mqtts", "ws"]:
        send_and_close(dial(server, scheme), b"")
    for _ in range(50):
        send_and_close(dial(server, "mqtt"), UPGRADE)
    wait_for_finding(server, ADDRESS, "handshake_failed", "50 times")
    assert metrics(server)["weirmq_connections_refused_total", "0x80"] == 50
    assert server.err.count("refused a connection") == 1


def test_a_publish_that_is_acknowledged_and_dropped_is_counted(server):
    refused = ("weirmq_publishes_refused_total", "0x87")
    assert metrics(server)[refused] == 0
    client = Raw(server).connect(version=4, **server.api.credential(acl=rules("allow publish a")))
    for topic in ["a", "b", "$SYS/broker/uptime"]:
        client.send(raw.packet(0x32, raw.field(topic), b"\0\1x")).expect(raw.PUBACK)
    eventually(lambda: metrics(server)[refused] == 2)
