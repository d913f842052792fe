"""At ten times the size, each piece of work costs about the same. See docs/testing.md."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness.raw import PUBACK, Raw, packet, publish

ANONYMOUS_FLAGS = ("--listen", "mqtt://127.0.0.1:0", "--allow-anonymous", "--workers", 1)
# Caches miss more often at ten times the size. A cost that is linear in the size would give 10.
MAX_RATIO = 2.5


def cpu_seconds(server):
    tasks = Path(f"/proc/{server.popen.pid}/task").iterdir()
    running = sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9
    # schedstat misses threads that have exited. stat includes them, but only has the resolution of a tick.
    ticks = Path(f"/proc/{server.popen.pid}/stat").read_text().rsplit(")")[-1].split()[11:13]
    return max(running, sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"))


def publish_all(raw, topics, **kwargs):
    for start in range(0, len(topics), 500):
        batch = topics[start : start + 500]
        raw.send(b"".join(publish(topic, b"x" * 64, 1, n + 1, **kwargs) for n, topic in enumerate(batch)))
        for _ in batch:
            raw.expect(PUBACK)


def subscriptions(server, count):
    raw = Raw(server).connect("many", persistent=True)
    for number in range(count):
        raw.subscribe(f"site/{number % 100}/+/{number}/#")
    yield "subscribe"
    raw.close()
    publish_all(Raw(server).connect(), [f"site/{number % 100}/x/{number}/y" for number in range(count)])
    yield "publish to each"


def retained_topics(server, count):
    publish_all(
        Raw(server).connect(), [f"site/{number % 100}/{number}" for number in range(count)], retain=True
    )
    yield "store"
    raw = Raw(server).connect().subscribe("site/+/#")
    for _ in range(count):
        raw.message()
    yield "replay"


def offline_sessions(server, count):
    def create_session(number):
        Raw(server).connect(f"device{number}", persistent=True).subscribe("all", 1).send(
            packet(0xE0)
        ).has_ended()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(create_session, range(count)))
    yield "make"
    publish_all(Raw(server).connect(), ["all"] * 20)
    yield "queue 20 for each"


def brokers(server, count):
    logins = [server.api.broker(f"b{number}", "serverless") for number in range(count)]
    yield "make, with a credential"
    for login in logins:
        assert Raw(server).connect(**login).publish_qos1("t", retain=True) == 0x10
    yield "connect and retain"


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("steps", "count"),
    [(subscriptions, 20_000), (retained_topics, 50_000), (offline_sessions, 2000), (brokers, 500)],
)
def test_ten_times_the_size_costs_about_ten_times_as_much(serve, steps, count):
    def costs(count):
        """Microseconds of CPU time for each item, and bytes of memory."""
        server = serve(*ANONYMOUS_FLAGS, "--data-dir", f"data{count}")
        found = {}
        used = cpu_seconds(server)
        memory = server.status("VmRSS")
        for step in steps(server, count):
            found[step] = (cpu_seconds(server) - used) * 1e6 / count
            used = cpu_seconds(server)
        found["bytes of memory"] = (server.status("VmRSS") - memory) * 1024 / count
        server.kill()
        server = serve(*ANONYMOUS_FLAGS, "--data-dir", f"data{count}")
        found["start after a kill"] = cpu_seconds(server) * 1e6 / count
        server.kill()
        return found

    small = costs(count)
    large = costs(10 * count)
    print(f"\n{count:,} and {10 * count:,} {steps.__name__.replace('_', ' ')}:")
    for step in small:
        print(f"  {step:<24} {small[step]:9.1f} {large[step]:9.1f} {large[step] / small[step]:6.2f}")
    assert all(large[step] <= MAX_RATIO * small[step] for step in small)
