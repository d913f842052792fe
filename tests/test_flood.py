"""Limits for each address, bans, the PROXY protocol, and overload."""

import os
import resource
import socket
import ssl

import pytest
import websocket
from harness import raw
from harness.api import quote_segment
from harness.raw import Raw, fill_memory
from harness.server import eventually

ANONYMOUS_KEY = 'anonymous = "default"'
CONNECTION_ERRORS = (EOFError, ConnectionError, ssl.SSLError, websocket.WebSocketException)


def proxy_v1_header(address):
    return f"PROXY TCP{6 if ':' in address else 4} {address} {address} 4660 1883\r\n".encode()


def proxy_v2_header(address):
    return b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c" + socket.inet_aton(address) * 2 + b"\x12\x34\x07\x5b"


def is_served(server, scheme="mqtt", **route):
    try:
        return Raw(server, scheme, **route).try_connect() == 0
    except CONNECTION_ERRORS:
        return False


def test_a_rate_slows_real_clients_and_loses_nothing(serve_config, paho):
    server = serve_config(
        '[default_broker]\nplan = "slow"\n[plans.slow]\nclient_messages_per_second = 200', ANONYMOUS_KEY
    )
    watcher = paho(server).subscribe("t")
    publisher = paho(server)
    texts = [str(number) for number in range(400)]
    for number, text in enumerate(texts):
        publisher.client.publish("t", text, qos=int(number >= 300))
    assert watcher.texts(400) == texts


def test_an_address_that_connects_too_fast_is_told_so(serve_config, scheme):
    server = serve_config("[per_address]\nconnections_per_minute = 1", ANONYMOUS_KEY)
    assert [Raw(server, scheme).try_connect() for _ in range(2)] == [0, 0x9F]
    assert is_served(server, scheme, source="127.0.0.2")
    assert "connections_per_minute" in server.err


def test_unauthenticated_sockets_are_capped_for_each_address(serve_config, scheme):
    server = serve_config("[per_address]\nunauthenticated_sockets = 3", ANONYMOUS_KEY)
    clients = [Raw(server, scheme).connect() for _ in range(5)]
    silent = [raw.open_socket(server, "mqtt") for _ in range(4)]
    server.wait_for("unauthenticated_sockets")
    assert not is_served(server, scheme) and is_served(server, scheme, source="127.0.0.2")
    clients[0].ping()
    for sock in silent:
        sock.close()
    eventually(lambda: is_served(server, scheme))


@pytest.fixture
def raised_file_limit():
    """Lets the test itself open more sockets than the usual 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_by_default_a_fleet_behind_one_address_can_connect_at_once(server, raised_file_limit):
    login = server.api.credential(password="shared by the whole fleet")
    fleet = [Raw(server) for _ in range(1100)]
    for client in fleet:
        client.send(raw.connect(**login))
    assert {client.expect(raw.CONNACK)[1] for client in fleet} == {0}


def test_failed_logins_lock_out_only_the_chosen_passwords_that_were_tried(serve_config):
    server = serve_config("[per_address]\nfailed_logins_per_minute = 2")
    guessed, other = (server.api.credential(password=password) for password in ["one", "two"])
    generated = server.api.credential()
    assert [Raw(server).try_connect(**{**guessed, "password": "guess"}) for _ in range(3)] == [
        0x86,
        0x86,
        0x9F,
    ]
    assert [Raw(server).try_connect(**login) for login in [guessed, other, generated]] == [0x9F, 0, 0]
    assert Raw(server, source="127.0.0.2").try_connect(**guessed) == 0
    assert [Raw(server).try_connect(**login) for login in [{**other, "password": "guess"}, other]] == [
        0x9F,
        0x9F,
    ]


def test_more_logins_than_can_be_checked_get_busy_and_hold_up_no_one_else(serve_config, raised_file_limit):
    one_core = ("taskset", "-c", min(os.sched_getaffinity(0)))
    server = serve_config('[per_address]\nfailed_logins_per_minute = "unlimited"', wrapper=one_core)
    slow = server.api.credential(password="chosen")
    quick = server.api.credential()
    crowd = [Raw(server) for _ in range(2000)]
    for client in crowd:
        client.send(raw.connect(**{**slow, "password": "wrong"}))
    assert Raw(server).try_connect(**quick) == 0
    assert {client.expect(raw.CONNACK)[1] for client in crowd} == {0x86, 0x89}
    assert Raw(server).try_connect(**slow) == 0


def test_connections_get_server_busy_at_max_memory(serve_config):
    server = serve_config('max_memory = "1 MiB"', ANONYMOUS_KEY)
    fill_memory(server)
    eventually(lambda: Raw(server).try_connect() == 0x89)
    assert server.api.request("GET", "/readyz")[0] == 503
    server.api.delete("/brokers/default/retained", filter="#")
    eventually(lambda: is_served(server))
    assert server.api.request("GET", "/readyz")[0] == 200


@pytest.mark.parametrize("scope", ["/brokers/default", "/server"])
def test_bans_last_through_a_restart_until_they_are_lifted_or_expire(serve, scope):
    server = serve()
    elsewhere = server.api.broker("elsewhere")
    by_id = Raw(server).connect("a/b")
    by_address = Raw(server, "wss", source="127.0.0.9").connect()
    ban = server.api.post(f"{scope}/bans", client_id="a/b", reason="noisy")
    assert server.api.post(f"{scope}/bans", address="127.0.0.9/29")["address"] == "127.0.0.8/29"
    assert (by_id.disconnect_code(), by_address.disconnect_code()) == (0x98, 0x98)
    server.kill()
    server = serve()
    assert (Raw(server).try_connect("a/b"), Raw(server, source="127.0.0.15").try_connect()) == (0x8A, 0x8A)
    assert Raw(server).try_connect("a/b", **elsewhere) == (0x8A if scope == "/server" else 0)
    server.api.delete(f"{scope}/bans/{quote_segment(ban['id'])}", status=204)
    assert Raw(server).try_connect("a/b") == 0
    server.api.post(f"{scope}/bans", address="127.0.0.8/29", expires_in=1)
    eventually(lambda: is_served(server, source="127.0.0.15"))
    assert server.api.get(f"{scope}/bans")["items"] == []


@pytest.mark.parametrize("header", [proxy_v1_header, proxy_v2_header])
def test_only_a_trusted_proxy_names_its_client(serve_config, scheme, header):
    server = serve_config(listener=f'{ANONYMOUS_KEY}\ntrusted_proxies = ["127.0.0.2"]')
    server.api.post("/server/bans", address="192.0.2.66")
    client = Raw(server, scheme, source="127.0.0.2", preamble=header("192.0.2.7")).connect("a")
    assert server.api.get("/brokers/default/clients/a")["address"] == "192.0.2.7:4660"
    assert Raw(server, scheme, source="127.0.0.2", preamble=header("192.0.2.66")).try_connect() == 0x8A
    assert not is_served(server, scheme, source="127.0.0.2")
    assert not is_served(server, scheme, preamble=header("192.0.2.7"))
    assert is_served(server, scheme)
    client.ping()


def test_limits_count_the_client_behind_a_proxy(serve_config):
    plan = '[default_broker]\nplan = "one"\n[plans.one]\nmax_connections_per_address = 1'
    server = serve_config(plan, f'{ANONYMOUS_KEY}\ntrusted_proxies = ["127.0.0.0/8"]')
    clients = []
    for address, code in [("192.0.2.1", 0), ("192.0.2.2", 0), ("2001:db8::1", 0), ("2001:db8::2", 0x97)]:
        clients.append(Raw(server))
        for byte in proxy_v1_header(address):
            clients[-1].send(bytes([byte]))
        assert clients[-1].try_connect() == code
