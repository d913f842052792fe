"""MQTT's keep alive on a stalled server, and TCP keepalive, which finds a vanished device that has none."""

import signal
import time
from pathlib import Path

from harness.raw import CONNACK, PING, PINGRESP, Raw, connect
from harness.server import eventually

KEEPALIVE_TIMER = 2


def kernel_timer(client):
    """The kind of timer on the server's end of a connection, and its seconds."""
    ports = [f":{port:04X}" for port in (client.sock.getpeername()[1], client.sock.getsockname()[1])]
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    row = next(row for row in rows if [row[1][-5:], row[2][-5:]] == ports)
    kind, hundredths = (int(number, 16) for number in row[5].split(":"))
    return kind, hundredths / 100


def test_only_a_client_without_a_keep_alive_is_probed(server, scheme):
    silent = Raw(server, scheme).connect(keep_alive=0)
    sleeper = Raw(server, scheme).connect(keep_alive=3600)
    eventually(lambda: kernel_timer(silent)[0] == KEEPALIVE_TIMER)
    assert kernel_timer(silent)[1] <= 120
    eventually(lambda: kernel_timer(sleeper)[0] == 0)


def test_no_keep_alive_expires_for_a_packet_that_the_server_has_yet_to_read(serve):
    server = serve("--listen", "mqtt://127.0.0.1:0", "--allow-anonymous", "--workers", 1)
    clients = [Raw(server) for _ in range(400)]
    for client in clients:
        client.send(connect("", keep_alive=3))
    for client in clients:
        client.expect(CONNACK)
    server.popen.send_signal(signal.SIGSTOP)
    all_overdue = time.monotonic() + 5
    silent = clients.pop()
    for client in reversed(clients):
        client.send(PING)
    eventually(lambda: time.monotonic() > all_overdue)
    server.popen.send_signal(signal.SIGCONT)
    for client in clients:
        client.expect(PINGRESP)
    assert silent.disconnect_code() == 0x8D
