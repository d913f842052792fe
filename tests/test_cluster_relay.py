"""Clients that connect to one node while their broker runs on another."""

import socket

import pytest
from harness.cluster import TcpProxy
from harness.raw import Raw, publish
from harness.server import eventually

pytestmark = pytest.mark.timeout(300)


def test_many_relayed_clients_share_a_few_descriptors_and_may_all_leave_at_once(make_cluster):
    cluster = make_cluster().start("a", "b")
    owner, (entry,) = cluster.owner(), cluster.others()
    bystander = Raw(entry).connect("bystander")
    before = owner.open_files()
    clients = [Raw(entry).connect(f"c{number}").subscribe("all") for number in range(500)]
    assert owner.open_files() < before + 10
    assert bystander.publish_qos1("all", b"hello") == 0
    assert {client.message()[1] for client in clients} == {b"hello"}
    for client in clients:
        client.close()
    eventually(lambda: sum(one["connections"] for one in owner.api.get("/cluster")["nodes"]) == 1)
    bystander.ping()


def test_a_relayed_client_that_does_not_read_holds_up_no_other_and_loses_nothing(make_cluster):
    cluster = make_cluster().start("a", "b")
    (entry,) = cluster.others()
    # There are more of them than links, so each link has one.
    stalled = [Raw(entry).connect(f"slow{number}").subscribe("bulk", 1) for number in range(4)]
    reader = Raw(entry).connect("reader").subscribe("bulk", 1)
    writer = Raw(entry).connect("writer")
    payloads = [bytes([number]) * 700_000 for number in range(30)]
    for payload in payloads:
        assert writer.publish_qos1("bulk", payload) == 0
        assert reader.message()[1] == payload
    for client in stalled:
        assert all(client.message()[1] == payload for payload in payloads)


def test_what_a_relayed_client_sends_before_it_closes_arrives(make_cluster):
    cluster = make_cluster().start("a", "b")
    reader = Raw(cluster.owner()).connect().subscribe("last")
    writer = Raw(cluster.others()[0]).connect("writer")
    writer.send(publish("last", bytes(900_000), 0) + publish("last", b"end", 0))
    writer.sock.shutdown(socket.SHUT_WR)
    assert [len(reader.message()[1]) for _ in range(2)] == [900_000, 3]


def test_two_nodes_that_cannot_reach_each_other_keep_their_partitions_and_direct_clients(make_cluster):
    cluster = make_cluster()
    proxies = []
    for name, port in ("a", 7222), ("b", 7223):
        proxies.append(TcpProxy((cluster.nats.host, port)))
        flags = [
            "--cluster-listen",
            f"{cluster.nats.host}:{port}",
            "--cluster-advertise",
            proxies[-1].address,
        ]
        cluster.start(name, flags=flags)
    owner, (entry,) = cluster.owner(), cluster.others()
    direct = Raw(owner).connect("direct")
    relayed = Raw(entry).connect("relayed", persistent=True).subscribe("t", 1)

    for proxy in proxies:
        proxy.is_cut = True
    assert direct.publish_qos1("t", b"kept") == 0
    assert relayed.disconnect_code() == 0x8B
    assert Raw(entry).try_connect() == 0x89
    entry.wait_for("no client can be relayed to the node")
    assert direct.publish_qos1("t", b"too") == 0
    assert [one["partitions"] for one in entry.api.get("/cluster")["nodes"]] == [8, 8]

    for proxy in proxies:
        proxy.is_cut = False
    back = eventually(lambda: (raw := Raw(entry)).try_connect("relayed", persistent=True) == 0 and raw)
    assert [back.message()[1] for _ in range(2)] == [b"kept", b"too"]
