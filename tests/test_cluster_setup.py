"""`weirmq cluster init`, the number of partitions, and the upgrade from cluster format 1."""

import json
import shutil
import socket
import ssl
import struct
import threading
import tomllib

import pytest
from harness.cluster import Cluster, Nats, nats_binary, unique_loopback_address
from harness.raw import Raw
from harness.server import BINARY, ROOT, eventually, weirmq

pytestmark = pytest.mark.timeout(300)


def test_init_writes_valid_files_for_names_and_addresses(tmp_path, spawn):
    output = tmp_path / 'a "cluster" $HOME'
    hosts = ["MQ1.localhost", "[::1]", "127.0.0.3", "127.0.0.4", "127.0.0.5"]
    result = weirmq("cluster", "init", *hosts, "--output", output, "--storage", "1 GiB", "--json")
    report = json.loads(result.stdout)
    assert report["partitions"] == 20
    assert [one["nats"] is not None for one in report["hosts"]] == [True, True, True, False, False]
    for number in 1, 2, 3:
        spawn(nats_binary(), "-t", "-c", output / f"node-{number}/nats.conf").finish()
    assert "max_file_store: 1073741824" in (output / "node-1/nats.conf").read_text()
    settings = tomllib.loads((output / "node-5/weirmq.toml").read_text())["cluster"]
    assert settings["nats"] == ["tls://mq1.localhost:4222", "tls://[::1]:4222", "tls://127.0.0.3:4222"]
    assert weirmq("check", "--config", output / "node-5/weirmq.toml").returncode == 0
    readable = {path.name for path in output.glob("*/*") if path.stat().st_mode & 0o044}
    assert readable == {"nats-ca.pem", "nats.pem"}


@pytest.mark.parametrize(
    ("words", "status", "fix"),
    [
        (["a", "b"], 2, "three hosts"),
        (["a,b,c"], 2, "spaces between hosts"),
        (["a:4222"], 2, "without a port"),
        (["0.0.0.0"], 2, "wildcard"),
        (["a", "--partitions", "1000"], 2, "1 to 256"),
        (["a", "b", "c", "--partitions", "2"], 2, "more hosts than partitions"),
        (["a", "--port-offset", "60000"], 2, "too large"),
        (["a", "--data-dir", "x"], 2, "does not apply"),
        (["a", "--output", "."], 1, "not an empty folder"),
    ],
)
def test_mistakes_in_init_name_their_fix_and_write_nothing(tmp_path, words, status, fix):
    (tmp_path / "kept").touch()
    output = [] if "--output" in words else ["--output", "new"]
    result = weirmq("cluster", "init", *words, *output, cwd=tmp_path)
    assert (result.returncode, fix in result.stderr) == (status, True), result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


def test_the_files_of_init_run_as_they_are_and_keep_strangers_out(tmp_path, spawn):
    host = unique_loopback_address()
    folder = tmp_path / "made/node-1"
    weirmq("cluster", "init", host, "--output", "made", "--partitions", 3, cwd=tmp_path).check_returncode()
    spawn(nats_binary(), "--config", folder / "nats.conf")
    spawn(BINARY, "serve", "--config", folder / "weirmq.toml").wait_for("Ready.")
    status = json.loads(weirmq("cluster", "status", "--json", "--config", folder / "weirmq.toml").stdout)
    assert len(status["partitions"]) == 3 and status["storage"]["limit_bytes"] == 10 << 30
    assert "0x8" in weirmq("pub", "-h", host, "-t", "t", "-m", "x").stderr

    with socket.create_connection((host, 4222), 30) as plain:
        assert json.loads(plain.recv(4096).removeprefix(b"INFO"))["tls_required"]
        context = ssl.create_default_context(cafile=folder / "nats-ca.pem")
        with context.wrap_socket(plain, server_hostname=host) as stranger:
            stranger.sendall(b"CONNECT {}\r\n")
            assert b"Authorization Violation" in stranger.recv(4096)


def test_more_than_16_nodes_run_partitions_and_the_number_stays_as_founded(make_cluster):
    cluster = make_cluster()
    cluster.start("first", flags=["--cluster-partitions", 20])
    cluster.start(*(f"n{number}" for number in range(16)), flags=["--cluster-partitions", 16])
    status = cluster.nodes["n0"].api.get("/cluster")
    assert len(status["partitions"]) == 20 and all(one["partitions"] for one in status["nodes"])
    assert "founded with 20" in cluster.nodes["n0"].err
    login = cluster.nodes["n1"].api.broker("acme")
    assert Raw(cluster.nodes["n2"]).connect(**login).publish_qos1("state", retain=True) == 0x10


def test_a_node_refuses_to_run_beside_nodes_of_format_1_and_upgrades_once_they_stop(tmp_path, processes):
    nats = Nats(tmp_path, processes, 1)
    shutil.unpack_archive(ROOT / "tests/fixtures/cluster-format-1.tar.gz", nats.folder)
    cluster = Cluster(tmp_path / "nodes", processes, nats.start())
    has_stopped = threading.Event()

    def write_membership(members):
        # A whole commit in one message, as a node of format 1 renews its lease.
        message = struct.pack("<BQQ", 3, 0, 0) + json.dumps({"members": members, "seats": []}).encode()
        with socket.create_connection(nats.addresses[0], 30) as sock, sock.makefile("rb") as lines:
            header = b'CONNECT {"verbose":false}\r\nSUB ack 1\r\nPUB weirmq.roster ack %d\r\n' % len(message)
            sock.sendall(header + message + b"\r\n")
            assert b"seq" in next(line for line in lines if line.startswith(b"{"))

    def renew():
        while not has_stopped.wait(0.2):
            write_membership([{"name": "old-1"}])

    write_membership([{"name": "old-1"}])
    old_node = threading.Thread(target=renew, daemon=True)
    old_node.start()
    refused = cluster.launch("a")
    refused.finish(1)
    assert "nodes of an earlier release are running (old-1)" in refused.err
    assert "error" in nats.request("STREAM.INFO.WEIRMQ_LEASES", None)

    has_stopped.set()
    old_node.join()
    write_membership([])
    cluster.start("a", "b")
    assert eventually(lambda: any("now in format 2" in node.err for node in cluster.live))
