"""Limits for each address, bans, the PROXY protocol, and overload."""

import os
import resource
import socket
import ssl

import pytest
import websocket
from harness import raw
from harness.api import part
from harness.raw import Raw
from harness.server import eventually

OPEN = 'anonymous = "default"'
CUT_OFF = (EOFError, ConnectionError, ssl.SSLError, websocket.WebSocketException)


def version_1(address):
    return f"PROXY TCP{6 if ':' in address else 4} {address} {address} 4660 1883\r\n".encode()


def version_2(address):
    return b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c" + socket.inet_aton(address) * 2 + b"\x12\x34\x07\x5b"


def is_served(server, scheme="mqtt", **route):
    try:
        return Raw(server, scheme, **route).attempt() == 0
    except CUT_OFF:
        return False


def test_a_rate_slows_real_clients_and_loses_nothing(configured, paho):
    server = configured(
        '[default_broker]\nplan = "slow"\n[plans.slow]\nclient_messages_per_second = 200', OPEN
    )
    watcher, publisher = paho(server).subscribe("t"), paho(server)
    texts = [str(number) for number in range(400)]
    for number, text in enumerate(texts):
        publisher.client.publish("t", text, qos=int(number >= 300))
    assert watcher.texts(400) == texts


def test_an_address_that_connects_too_fast_is_told_so(configured, scheme):
    server = configured("[per_address]\nconnections_per_minute = 1", OPEN)
    assert [Raw(server, scheme).attempt() for _ in range(2)] == [0, 0x9F]
    assert is_served(server, scheme, source="127.0.0.2")
    assert "connections_per_minute" in server.err


def test_unauthenticated_sockets_are_capped_for_each_address(configured, scheme):
    server = configured("[per_address]\nunauthenticated_sockets = 3", OPEN)
    clients = [Raw(server, scheme).hello() for _ in range(5)]
    silent = [raw.open_socket(server, "mqtt") for _ in range(4)]
    server.wait_for("unauthenticated_sockets")
    assert not is_served(server, scheme) and is_served(server, scheme, source="127.0.0.2")
    clients[0].ping()
    for sock in silent:
        sock.close()
    eventually(lambda: is_served(server, scheme))


@pytest.fixture
def many_files():
    """Lets the test itself open more sockets than the usual 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_by_default_a_fleet_behind_one_address_can_connect_at_once(server, many_files):
    login = server.api.credential(password="shared by the whole fleet")
    fleet = [Raw(server) for _ in range(1100)]
    for client in fleet:
        client.send(raw.connect(**login))
    assert {client.expect(raw.CONNACK)[1] for client in fleet} == {0}


def test_failed_logins_lock_only_what_could_be_guessed(configured):
    server = configured("[per_address]\nfailed_logins_per_minute = 2")
    guessed, other = (server.api.credential(password=password) for password in ["one", "two"])
    generated = server.api.credential()
    assert [Raw(server).attempt(**{**guessed, "password": "guess"}) for _ in range(3)] == [0x86, 0x86, 0x9F]
    assert [Raw(server).attempt(**login) for login in [guessed, other, generated]] == [0x9F, 0, 0]
    assert Raw(server, source="127.0.0.2").attempt(**guessed) == 0
    assert [Raw(server).attempt(**login) for login in [{**other, "password": "guess"}, other]] == [0x9F, 0x9F]


def test_more_logins_than_can_be_checked_get_busy_and_hold_up_no_one_else(configured, many_files):
    one_core = ("taskset", "-c", min(os.sched_getaffinity(0)))
    server = configured('[per_address]\nfailed_logins_per_minute = "unlimited"', wrapper=one_core)
    slow, quick = server.api.credential(password="chosen"), server.api.credential()
    crowd = [Raw(server) for _ in range(2000)]
    for client in crowd:
        client.send(raw.connect(**{**slow, "password": "wrong"}))
    assert Raw(server).attempt(**quick) == 0
    assert {client.expect(raw.CONNACK)[1] for client in crowd} == {0x86, 0x89}
    assert Raw(server).attempt(**slow) == 0


def test_the_memory_budget_answers_busy(configured):
    server = configured('max_memory = "1 MiB"', OPEN)
    assert Raw(server).hello().post("big", b"x" * (1 << 20), retain=True) == 0x10
    eventually(lambda: Raw(server).attempt() == 0x89)
    assert server.api.request("GET", "/readyz")[0] == 503
    server.api.delete("/brokers/default/retained", filter="#")
    eventually(lambda: is_served(server))
    assert server.api.request("GET", "/readyz")[0] == 200


@pytest.mark.parametrize("scope", ["/brokers/default", "/server"])
def test_bans_last_through_a_restart_until_they_are_lifted_or_expire(serve, scope):
    server = serve()
    elsewhere = server.api.broker("elsewhere")
    by_id, by_address = Raw(server).hello("a/b"), Raw(server, "wss", source="127.0.0.9").hello()
    ban = server.api.post(f"{scope}/bans", client_id="a/b", reason="noisy")
    assert server.api.post(f"{scope}/bans", address="127.0.0.9/29")["address"] == "127.0.0.8/29"
    assert (by_id.farewell(), by_address.farewell()) == (0x98, 0x98)
    server.kill()
    server = serve()
    assert (Raw(server).attempt("a/b"), Raw(server, source="127.0.0.15").attempt()) == (0x8A, 0x8A)
    assert Raw(server).attempt("a/b", **elsewhere) == (0x8A if scope == "/server" else 0)
    server.api.delete(f"{scope}/bans/{part(ban['id'])}", status=204)
    assert Raw(server).attempt("a/b") == 0
    server.api.post(f"{scope}/bans", address="127.0.0.8/29", expires_in=1)
    eventually(lambda: is_served(server, source="127.0.0.15"))
    assert server.api.get(f"{scope}/bans")["items"] == []


@pytest.mark.parametrize("header", [version_1, version_2])
def test_only_a_trusted_proxy_names_its_client(configured, scheme, header):
    server = configured(listener=f'{OPEN}\ntrusted_proxies = ["127.0.0.2"]')
    server.api.post("/server/bans", address="192.0.2.66")
    client = Raw(server, scheme, source="127.0.0.2", preamble=header("192.0.2.7")).hello("a")
    assert server.api.get("/brokers/default/clients/a")["address"] == "192.0.2.7:4660"
    assert Raw(server, scheme, source="127.0.0.2", preamble=header("192.0.2.66")).attempt() == 0x8A
    assert not is_served(server, scheme, source="127.0.0.2")
    assert not is_served(server, scheme, preamble=header("192.0.2.7"))
    assert is_served(server, scheme)
    client.ping()


def test_limits_count_the_client_behind_a_proxy(configured):
    plan = '[default_broker]\nplan = "one"\n[plans.one]\nmax_connections_per_address = 1'
    server = configured(plan, f'{OPEN}\ntrusted_proxies = ["127.0.0.0/8"]')
    clients = []
    for address, code in [("192.0.2.1", 0), ("192.0.2.2", 0), ("2001:db8::1", 0), ("2001:db8::2", 0x97)]:
        clients.append(Raw(server))
        for byte in version_1(address):
            clients[-1].send(bytes([byte]))
        assert clients[-1].attempt() == code
