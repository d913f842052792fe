"""TCP keepalive, which finds a vanished device that has no MQTT keep alive."""

from pathlib import Path

from harness.raw import Raw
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
