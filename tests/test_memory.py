"""Resident memory stays within 1.25 times `max_memory` and a constant, whatever clients do."""

import contextlib
import os
from pathlib import Path

import pytest
from harness.raw import PUBACK, Raw, publish
from harness.server import eventually

MAX_MEMORY_MIB = 64
# As stated in docs/configuration.md for one worker, plus 24 MiB for a debug build's larger code.
BOUND_KIB = (MAX_MEMORY_MIB * 1.25 + 64 + 24) * 1024
FLAGS = ["--listen", "mqtt://127.0.0.1:0", "--listen", "ws://127.0.0.1:0", "--allow-anonymous"]
FLAGS += ["--workers", 1, "--max-memory", f"{MAX_MEMORY_MIB}MiB"]


@pytest.mark.parametrize("scheme", ["mqtt", "ws"])
def test_connections_with_the_largest_unfinished_packets_are_closed(serve, scheme):
    server = serve(*FLAGS)
    bystander = Raw(server).connect("bystander")
    hogs = [Raw(server, scheme).connect() for _ in range(20)]
    for hog in hogs:
        with contextlib.suppress(OSError):
            hog.send(publish("t", bytes(15 << 20))[:-1])
    bystander.ping()
    assert server.status("VmHWM") < BOUND_KIB
    assert 'cause="quota"' in server.api.request("GET", "/metrics")[2].decode()


def test_stalled_readers_are_closed_before_their_publisher(serve):
    server = serve(*FLAGS)
    _readers = [Raw(server).connect().subscribe(f"t{number}", 1) for number in range(100)]
    publisher = Raw(server).connect()
    assert {publisher.publish_qos1(f"t{number % 100}", bytes(1_500_000)) for number in range(400)} <= {
        0,
        0x10,
    }
    server.wait_for("closing the connections whose buffers hold the most")


def test_an_idle_websocket_keeps_no_buffer(serve):
    server = serve(*FLAGS)
    clients = [Raw(server, "ws").connect() for _ in range(20)]
    for client in clients:
        assert client.publish_qos1("t", bytes(8 << 20)) == 0x10
    eventually(lambda: server.api.get("/server")["memory"] < 1 << 20)
    assert server.status("VmHWM") < BOUND_KIB


def test_retained_messages_stay_within_the_bound_across_a_restart(serve):
    server = serve(*FLAGS)
    client = Raw(server).connect()
    kept = 0
    for batch in range(100):
        messages = [
            publish(f"{batch}/{n}/{'x' * 2500}", bytes(5000), 1, n + 1, retain=True) for n in range(200)
        ]
        client.send(b"".join(messages))
        kept += sum(client.expect(PUBACK)[2] == 0x10 for _ in messages)
    assert 8000 < kept < 20_000
    server.wait_for("the server is at max_memory")
    assert server.status("VmHWM") < BOUND_KIB
    server.kill()
    again = serve(*FLAGS)
    again.wait_for(f"retained={kept}")
    assert again.status("VmHWM") < BOUND_KIB


def test_a_restart_does_not_fill_the_memory_with_cached_messages(serve):
    flags = [*FLAGS[:-1], "8MiB"]
    server = serve(*flags)
    client = Raw(server).connect()
    client.send(b"".join(publish(f"t/{n}", bytes(200), retain=True) for n in range(25_000)))
    assert client.publish_qos1("last", retain=True) == 0x10
    server.stop()
    server = serve(*flags)
    Raw(server).connect()
    assert server.api.get("/server")["memory"] < 6 << 20
    assert "at max_memory" not in server.err


def test_an_idle_broker_gives_up_its_retained_cache_when_memory_is_short(serve):
    server = serve(*FLAGS)
    login = server.api.broker("idle")
    idle = Raw(server).connect("filler", **login)
    idle.send(b"".join(publish(f"t/{n}", b"%240d" % n, retain=True) for n in range(30_000))).ping()
    eventually(lambda: server.api.get("/server")["memory"] > 12 << 20)
    cached = server.api.get("/brokers/idle")["memory"]
    other = Raw(server).connect()
    other.send(b"".join(publish(f"{n}/{'x' * 2500}", bytes(300), retain=True) for n in range(5000))).ping()
    eventually(lambda: server.api.get("/brokers/idle")["memory"] < cached - (8 << 20))
    assert idle.subscribe("t/7").message()[1] == b"%240d" % 7


@pytest.fixture
def cgroup():
    """A cgroup inside this process's own, whose parent has a memory limit of 600 MiB."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    root, file = ("/memory", "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    parent = Path(f"/sys/fs/cgroup{root}{own.get('memory', own.get(''))}/weirmq-test-{os.getpid()}")
    try:
        (parent / "leaf").mkdir(parents=True)
        (parent / file).write_text(str(600 << 20))
        if not root:
            (parent / "cgroup.subtree_control").write_text("+memory")
    except OSError as error:
        pytest.skip(f"this user cannot limit a cgroup: {error}")
    else:
        yield parent / "leaf"
    finally:
        for folder in parent / "leaf", parent:
            with contextlib.suppress(OSError):
                folder.rmdir()


def test_the_default_is_half_of_the_limit_of_the_servers_own_cgroup(cgroup, serve):
    server = serve(wrapper=["sh", "-c", f'echo $$ >{cgroup}/cgroup.procs && exec "$@"', "sh"])
    assert server.api.get("/server")["max_memory"] == 300 << 20
