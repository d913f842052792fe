"""What NATS can run out of or lose, and a node whose own disk is too small."""

import json
import re
import shutil

import pytest
from harness.raw import Raw
from harness.server import BINARY, eventually, weirmq
from test_durability import ANONYMOUS_FLAGS

pytestmark = pytest.mark.timeout(300)
QUOTA_EXCEEDED = 0x97
LIMITED_ACCOUNT = "accounts { APP { jetstream { max_file: 32MB }, users: [{user: app}] } }\nno_auth_user: app"


def fill(node, login):
    """Publishes retained messages of 100 kB until the storage is full, and returns their number."""
    writer = Raw(node).connect("writer", **login)
    count = 0

    def is_full():
        nonlocal count
        while (code := writer.publish_qos1(f"t/{count}", bytes(100_000), retain=True)) != QUOTA_EXCEEDED:
            assert code == 0x10
            count += 1
        return node.api.get("/cluster")["storage"]["fault"]

    eventually(is_full)
    return count


def queue_messages(node, login, count, size):
    Raw(node).connect("away", persistent=True, **login).subscribe("t", 1).close()
    writer = Raw(node).connect("writer", **login)
    assert {writer.publish_qos1("t", bytes(size)) for _ in range(count)} == {0}


@pytest.mark.parametrize("limit", [{"jetstream": "max_file_store: 32MB"}, {"extra": LIMITED_ACCOUNT}])
def test_full_storage_refuses_new_state_and_leaves_a_way_out(make_cluster, limit):
    cluster = make_cluster(**limit).start("a", "b")
    a, b = cluster.live
    big, other = a.api.broker("big"), a.api.broker("other")
    queue_messages(a, other, 5, 1000)
    bystander = Raw(b).connect("bystander", **other).subscribe("live")

    assert fill(a, big) * 100_000 > 0.7 * (32 << 20)
    status = a.api.get("/cluster")
    assert status["in_touch"] and status["storage"]["used_bytes"] < 0.9 * status["storage"]["limit_bytes"]
    assert "max_file_store" in a.command("cluster", "status") and "storage of NATS is full" in a.err
    eventually(lambda: Raw(a).connect(**other).publish_qos1("state", retain=True) == QUOTA_EXCEEDED)
    assert Raw(a).connect(**other).publish_qos1("live", b"on") == 0 and bystander.message()[1] == b"on"
    # A takeover needs room for its fences.
    b.stop()
    cluster.wait_until_balanced()
    returning = Raw(a).connect("away", persistent=True, **other)
    assert [len(returning.message()[1]) for _ in range(5)] == [1000] * 5

    a.api.call("DELETE", "/brokers/big", status=204)
    eventually(lambda: a.api.get("/cluster")["storage"]["used_bytes"] < 2 << 20)
    eventually(lambda: Raw(a).connect(**other).publish_qos1("state", retain=True) == 0x10)


def test_bursts_in_every_partition_are_slowed_and_not_refused_until_the_storage_is_full(
    make_cluster, spawn, tmp_path
):
    node = make_cluster(jetstream="max_file_store: 64MB").start("a").nodes["a"]
    logins = [node.api.broker(f"b{number}") for number in range(16)]
    (tmp_path / "lines").write_text(("x" * 9999 + "\n") * 200)

    def burst(topic):
        writers = []
        for login in logins:
            flags = [
                *node.flags(),
                "-u",
                login["username"],
                "-P",
                login["password"],
                "-t",
                topic,
                "-q",
                1,
                "-l",
            ]
            with (tmp_path / "lines").open() as lines:
                writers.append(spawn(BINARY, "pub", *flags, stdin=lines))
        return {writer.popen.wait(120) for writer in writers}

    for login in logins:
        for topic in "first", "second":
            Raw(node).connect(topic, persistent=True, **login).subscribe(topic, 1).close()
    # Each burst is nearly half of the limit.
    assert burst("first") == {0}
    assert 1 in burst("second")
    storage = node.api.get("/cluster")["storage"]
    assert storage["used_bytes"] < 0.91 * storage["limit_bytes"] and "lease" not in node.err


def test_a_restore_that_would_not_fit_says_so_and_can_be_repeated(make_cluster, serve, tmp_path):
    single = serve(*ANONYMOUS_FLAGS)
    queue_messages(single, {}, 30, 100_000)
    single.command("backup", tmp_path / "all.tar")
    cluster = make_cluster(jetstream="max_file_store: 2MB")
    (tmp_path / "node.toml").write_text(
        f"[cluster]\nnats = ['{cluster.url}']\nmonitor = '{cluster.nats.monitor}'"
    )
    restore = ("restore", tmp_path / "all.tar", "--config", tmp_path / "node.toml")
    assert "Raise max_file_store" in weirmq(*restore).stderr
    cluster.nats.restart(0, max_file_store="32MB")
    assert weirmq(*restore).returncode == 0
    returning = Raw(cluster.start("a").nodes["a"]).connect("away", persistent=True)
    assert [len(returning.message()[1]) for _ in range(30)] == [100_000] * 30


def test_a_nats_server_that_starts_over_its_limit_is_named_as_the_cause(make_cluster):
    cluster = make_cluster(jetstream="max_file_store: 64MB").start("a")
    node = cluster.nodes["a"]
    queue_messages(node, {}, 30, 100_000)
    cluster.nats.restart(0, max_file_store="2MB")
    assert "storage of NATS is full" in eventually(lambda: node.api.get("/cluster")["lease_fault"])
    assert "max_file_store" in node.api.request("GET", "/readyz")[2]["detail"]

    cluster.nats.restart(0, max_file_store="64MB")
    returning = eventually(lambda: (raw := Raw(node)).try_connect("away", persistent=True) == 0 and raw)
    assert [len(returning.message()[1]) for _ in range(30)] == [100_000] * 30


def test_replaying_every_partition_at_once_stays_within_the_pending_limit_of_nats(make_cluster):
    cluster = make_cluster(extra="max_pending: 32MB").start("a")
    logins = [cluster.nodes["a"].api.broker(f"b{number}") for number in range(16)]
    for login in logins:
        queue_messages(cluster.nodes["a"], login, 40, 200_000)
    cluster.nodes["a"].stop()
    node = cluster.start("a").nodes["a"]
    assert cluster.nats.ask("varz")["slow_consumers"] == 0
    assert "connection to NATS has ended" not in node.err
    names = {one["name"] for one in cluster.nats.ask("connz")["connections"]}
    assert names == {"weirmq data", "weirmq lease", "weirmq replay"}
    assert len(Raw(node).connect("away", persistent=True, **logins[-1]).message()[1]) == 200_000


def test_partitions_move_off_a_node_that_has_no_room_for_them(make_cluster):
    cluster = make_cluster()
    roomy = cluster.launch("roomy", flags=["--cluster-partitions", 4]).ready()
    logins = [roomy.api.broker(f"b{number}") for number in range(4)]
    for login in logins:
        queue_messages(roomy, login, 20, 500_000)
    small = cluster.launch("small", config='max_disk = "8 MiB"').ready()
    status = small.api.get("/cluster")
    assert [(one["node"], one["state"]) for one in status["partitions"]] == [("roomy", "serving")] * 4
    assert [one["failed_partitions"] for one in status["nodes"]] == [0, 2]
    assert "of disk for it" in small.err
    assert [Raw(small).try_connect(**login) for login in logins] == [0] * 4
    small.stop()
    cluster.start("small")


def test_nodes_stop_when_nats_goes_back_in_time_and_say_how_to_go_on(make_cluster):
    cluster = make_cluster().start("a", "b")
    nats, (a, b) = cluster.nats, cluster.live
    store, snapshot = nats.folder / "data-0", nats.folder / "snapshot"
    assert Raw(a).connect().publish_qos1("state", b"old", retain=True) == 0x10
    nats.servers[0].kill()
    shutil.copytree(store, snapshot)
    nats.start()
    assert Raw(a).connect().publish_qos1("state", b"new", retain=True) == 0x10
    a.api.broker("lost")
    b.stop()
    nats.servers[0].kill()
    shutil.rmtree(store)
    snapshot.rename(store)
    nats.start()

    # One node is running, and the other starts.
    for node in a, cluster.launch("b"):
        node.finish(1)
        assert "the stream WEIRMQ_DIRECTORY has gone back from message" in node.err
        assert "WEIRMQ_LOG_01 has gone back" in node.err and "weirmq restore" in node.err
    shutil.rmtree(a.folder / re.search(r"delete the folder (\S+) on each", a.err)[1])
    node = cluster.start("a").nodes["a"]
    assert Raw(node).connect().subscribe("state").message()[1] == b"old"


def test_a_node_never_founds_or_joins_another_cluster_when_nats_has_lost_its_streams(make_cluster, tmp_path):
    cluster = make_cluster().start("a")
    nats, running = cluster.nats, cluster.nodes["a"]
    login = running.api.broker("acme")
    running.command("backup", tmp_path / "all.tar")

    def wipe():
        nats.servers[0].kill()
        shutil.rmtree(nats.folder / "data-0")
        nats.start()

    wipe()
    running.finish(1)
    restarted = cluster.launch("a")
    restarted.finish(1)
    assert all("NATS has lost the streams" in node.err for node in (running, restarted))
    assert nats.ask("jsz")["streams"] == 0

    cluster.launch("new").wait_for("has been founded").ready().stop()
    stranger = cluster.launch("a")
    stranger.finish(1)
    assert "NATS holds another cluster" in stranger.err

    wipe()
    weirmq("restore", tmp_path / "all.tar", "--cluster", cluster.url).check_returncode()
    assert Raw(cluster.start("a").nodes["a"]).try_connect(**login) == 0


def test_one_lost_log_stops_only_its_partition(make_cluster):
    cluster = make_cluster().start("a")
    cluster.nodes["a"].stop()
    config = cluster.nats.request("STREAM.INFO.WEIRMQ_LOG_01", None)["config"]
    assert cluster.nats.request("STREAM.DELETE.WEIRMQ_LOG_01", None)["success"]
    assert "error" not in cluster.nats.request("STREAM.CREATE.WEIRMQ_LOG_01", config)
    node = cluster.launch("a").wait_for("the stream WEIRMQ_LOG_01 has gone back")

    def states():
        return [one["state"] for one in json.loads(node.command("cluster", "status", "--json"))["partitions"]]

    eventually(lambda: states() == ["serving", "failing", *["serving"] * 14])
    assert cluster.nats.stream("WEIRMQ_LOG_01")["state"]["last_seq"] == 0
