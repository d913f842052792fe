"""A cluster acknowledges nothing persistent unless every NATS server is known to sync."""

import select

from harness.cluster import TcpProxy
from harness.raw import PUBACK, Raw, publish
from harness.server import eventually

SYSTEM_ACCOUNT = """
accounts { SYS { users: [{user: sys, password: secret}] }, APP { jetstream: enabled, users: [{user: app}] } }
system_account: SYS
no_auth_user: app
"""


def is_ready(node):
    return node.api.request("GET", "/readyz")[0] == 200


def test_a_node_without_monitors_says_what_it_needs(make_cluster):
    node = make_cluster().launch("a", monitor="")
    node.finish(2)
    assert all(words in node.err for words in ["sync_interval", "--cluster-monitor", "--durability os"])


def test_a_node_waits_until_nats_is_configured_to_sync(make_cluster):
    cluster = make_cluster()
    cluster.nats.restart(0, sync_interval="2m")
    node = cluster.launch("a").wait_for("`sync_interval: always`")
    assert "Ready." not in node.out
    cluster.nats.restart(0, sync_interval="always")
    assert Raw(node.ready()).connect("p").publish_qos1("state", retain=True) == 0x10


def test_durability_os_accepts_any_setting(make_cluster):
    cluster = make_cluster()
    cluster.nats.restart(0, sync_interval="2m")
    node = cluster.launch("a", config='durability = "os"', monitor="").ready()
    assert Raw(node).connect("p").publish_qos1("state", retain=True) == 0x10


def test_a_nats_server_without_a_monitor_is_named(make_cluster):
    cluster = make_cluster(3)
    node = cluster.launch("a", monitor=cluster.nats.monitor.rsplit(",", 1)[0])
    node.wait_for('the sync_interval of the NATS server "nats-3" is unknown')
    assert "Ready." not in node.out


def test_a_system_account_serves_in_place_of_monitoring_ports(make_cluster):
    cluster = make_cluster(3, SYSTEM_ACCOUNT)
    cluster.nats.restart(2, sync_interval="2m")
    node = cluster.launch("a", monitor=cluster.url.replace("nats://", "nats://sys:secret@"))
    node.wait_for('the NATS server "nats-3" acknowledges what a power cut would lose')
    cluster.nats.restart(2, sync_interval="always")
    node.ready()
    assert "secret" not in node.err


def test_acknowledgements_wait_while_a_server_that_has_returned_does_not_sync(make_cluster):
    cluster = make_cluster(3).start("a")
    node = cluster.nodes["a"]
    # An election in the stream of leases would add another reason for not being ready.
    number = (cluster.nats.leader_of("WEIRMQ_LEASES") + 1) % 3
    client = Raw(node).connect("p")
    cluster.nats.restart(number, sync_interval="2m")
    node.wait_for(f'the NATS server "nats-{number + 1}" acknowledges what a power cut would lose')
    client.send(publish("state", b"on", 1, retain=True))
    assert not is_ready(node)
    assert Raw(node).try_connect("new") == 0x89
    assert "sync_interval" in node.api.call("POST", "/brokers", {"name": "acme"}, status=503)["detail"]
    assert "sync_interval" in node.command("cluster", "status")
    assert not select.select([client.sock], [], [], 0)[0]

    cluster.nats.restart(number, sync_interval="always")
    client.expect(PUBACK)
    eventually(lambda: is_ready(node))


def test_a_node_that_alone_cannot_verify_the_setting_gives_its_partitions_to_another(make_cluster):
    cluster = make_cluster()
    monitor = TcpProxy((cluster.nats.host, 8222), "http")
    a, _ = cluster.start("a").start("b", monitor=monitor.url).live

    def nodes():
        return [(one["state"], one["partitions"]) for one in a.api.get("/cluster")["nodes"]]

    monitor.is_cut = True
    eventually(lambda: nodes() == [("up", 16), ("standby", 0)], 90)
    monitor.is_cut = False
    eventually(lambda: nodes() == [("up", 8), ("up", 8)])
