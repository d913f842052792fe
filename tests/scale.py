"""At ten times the size, each piece of work costs about the same. See docs/testing.md."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness.raw import PUBACK, Raw, packet, publish

OPEN = ("--listen", "mqtt://127.0.0.1:0", "--allow-anonymous", "--workers", 1)
# Caches miss more often at ten times the size. Work that grows with the size would come to 10.
MOST = 2.5


def cpu_seconds(server):
    tasks = Path(f"/proc/{server.popen.pid}/task").iterdir()
    running = sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9
    # That misses threads which have ended, and this counts only in ticks.
    ticks = Path(f"/proc/{server.popen.pid}/stat").read_text().rsplit(")")[-1].split()[11:13]
    return max(running, sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"))


def post_all(raw, topics, **more):
    for start in range(0, len(topics), 500):
        batch = topics[start : start + 500]
        raw.send(b"".join(publish(topic, b"x" * 64, 1, n + 1, **more) for n, topic in enumerate(batch)))
        for _ in batch:
            raw.expect(PUBACK)


def subscriptions(server, count):
    raw = Raw(server).hello("many", lasting=True)
    for number in range(count):
        raw.subscribe(f"site/{number % 100}/+/{number}/#")
    yield "subscribe"
    raw.close()
    post_all(Raw(server).hello(), [f"site/{number % 100}/x/{number}/y" for number in range(count)])
    yield "publish to each"


def retained_topics(server, count):
    post_all(Raw(server).hello(), [f"site/{number % 100}/{number}" for number in range(count)], retain=True)
    yield "store"
    raw = Raw(server).hello().subscribe("site/+/#")
    for _ in range(count):
        raw.message()
    yield "replay"


def offline_sessions(server, count):
    def leave_one(number):
        Raw(server).hello(f"device{number}", lasting=True).subscribe("all", 1).send(packet(0xE0)).has_ended()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(leave_one, range(count)))
    yield "make"
    post_all(Raw(server).hello(), ["all"] * 20)
    yield "queue 20 for each"


def brokers(server, count):
    logins = [server.api.broker(f"b{number}", "serverless") for number in range(count)]
    yield "make, with a credential"
    for login in logins:
        assert Raw(server).hello(**login).post("t", retain=True) == 0x10
    yield "connect and retain"


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("steps", "count"),
    [(subscriptions, 20_000), (retained_topics, 50_000), (offline_sessions, 2000), (brokers, 500)],
)
def test_ten_times_the_size_costs_about_ten_times_as_much(serve, steps, count):
    def costs(count):
        """Microseconds of CPU time for each, and bytes of memory."""
        server, found = serve(*OPEN, "--data-dir", f"data{count}"), {}
        used, memory = cpu_seconds(server), server.status("VmRSS")
        for step in steps(server, count):
            found[step], used = (cpu_seconds(server) - used) * 1e6 / count, cpu_seconds(server)
        found["bytes of memory"] = (server.status("VmRSS") - memory) * 1024 / count
        server.kill()
        server = serve(*OPEN, "--data-dir", f"data{count}")
        found["start after a kill"] = cpu_seconds(server) * 1e6 / count
        server.kill()
        return found

    small, large = costs(count), costs(10 * count)
    print(f"\n{count:,} and {10 * count:,} {steps.__name__.replace('_', ' ')}:")
    for step in small:
        print(f"  {step:<24} {small[step]:9.1f} {large[step]:9.1f} {large[step] / small[step]:6.2f}")
    assert all(large[step] <= MOST * small[step] for step in small)
