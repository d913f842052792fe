"""Three nodes and three NATS servers under load, and each way to lose some of them."""

import select

import pytest
from harness.cluster import TcpProxy, frozen
from harness.load import Load
from harness.raw import PUBACK, Raw, publish
from harness.server import eventually

pytestmark = pytest.mark.timeout(300)
# The broker `default` has the id 1.
STREAM = "WEIRMQ_LOG_01"
DURABLE_PUBLISH = publish("probe", b"x", 1, retain=True)


def readiness(node):
    status, _, response = node.api.request("GET", "/readyz")
    return response["detail"] if status == 503 else "ready"


def packet_types_until_closed(raw):
    """Reads until the server closes the connection, and returns the type of each packet."""
    kinds = []
    try:
        while True:
            kinds.append(raw.receive()[0] >> 4)
    except (EOFError, ConnectionResetError):
        return kinds


def test_a_rolling_restart_and_then_a_killed_owner_lose_nothing(make_cluster):
    cluster = make_cluster(3).start("a", "b", "c")
    assert Raw(cluster.live[0]).connect().publish_qos1("state", b"on", retain=True) == 0x10
    with Load(cluster) as load:
        for name in "abc":
            client = Raw(cluster.nodes[name]).connect()
            cluster.nodes[name].stop()
            assert client.disconnect_code() == 0x8B
            # The node hands over its partitions before it exits, so no lease has to expire.
            status = cluster.live[0].api.get("/cluster")
            assert all(one["state"] != "silent" for one in status["nodes"])
            cluster.start(name)
            load.wait_for_progress()

        owner = cluster.owner()
        (entry, _) = cluster.others()
        direct = Raw(owner).connect("direct", will="wills", keep_alive=1)
        relayed = Raw(entry).connect("relayed", persistent=True).subscribe("wills", 1)
        owner.kill()
        assert relayed.disconnect_code() == 0x8B and direct
        assert Raw(entry).try_connect() == 0x89
        load.wait_for_progress()
        cluster.wait_until_balanced()
        assert Raw(entry).connect("relayed", persistent=True).message()[1] == b"gone"
        assert Raw(entry).connect().subscribe("state").message()[1] == b"on"


def test_an_owner_that_is_frozen_past_its_lease_acknowledges_nothing_afterwards(make_cluster):
    cluster = make_cluster(3).start("a", "b", "c")
    with Load(cluster) as load:
        owner = cluster.owner()
        (entry, _) = cluster.others()
        direct = [Raw(owner).connect() for _ in range(2)]
        relayed = Raw(entry).connect()
        with frozen(owner):
            direct[0].send(DURABLE_PUBLISH)
            direct[1].send(publish("nobody/listens", b"x", 1))
            assert relayed.disconnect_code() == 0x8B
            load.wait_for_progress()
        assert all(PUBACK not in packet_types_until_closed(raw) for raw in direct)
        cluster.wait_until_balanced()
        load.wait_for_progress()


def test_an_owner_that_is_cut_off_from_nats_steps_down_and_comes_back(make_cluster):
    cluster = make_cluster(3)
    proxies = dict(zip("abc", (TcpProxy(address, "tls") for address in cluster.nats.addresses), strict=True))
    for node in [cluster.launch(name, proxy.url) for name, proxy in proxies.items()]:
        node.ready()
    with Load(cluster.wait_until_balanced()) as load:
        owner = cluster.owner()
        direct = Raw(owner).connect()
        proxies[owner.name].is_cut = True
        assert PUBACK not in packet_types_until_closed(direct.send(DURABLE_PUBLISH))
        eventually(lambda: "quorum" in readiness(owner))
        assert Raw(owner).try_connect() == 0x89
        load.wait_for_progress()
        proxies[owner.name].is_cut = False
        cluster.wait_until_balanced()
        assert readiness(owner) == "ready"
        load.wait_for_progress()


def test_losing_the_nats_leader_and_then_the_quorum_only_stalls_it(make_cluster):
    cluster = make_cluster(3).start("a", "b", "c")
    nats = cluster.nats
    node = cluster.nodes["a"]
    with Load(cluster) as load:
        leader = nats.leader_of(STREAM)
        nats.servers[leader].kill()
        load.wait_for_progress()

        cluster.wait_until_balanced()
        late = eventually(lambda: (raw := Raw(node)).try_connect() == 0 and raw)
        second = (leader + 1) % 3
        nats.servers[second].kill()
        late.sock.settimeout(90)
        assert PUBACK not in packet_types_until_closed(late.send(DURABLE_PUBLISH))
        for one in cluster.live:
            eventually(lambda one=one: "quorum" in readiness(one))
            assert Raw(one).try_connect() == 0x89
        node.api.call("POST", "/brokers", {"name": "late"}, status=503)
        assert "cannot reach a quorum" in node.command("cluster", "status")
        nats.start(leader, second)
        load.wait_for_progress()
        cluster.wait_until_balanced()


def test_losing_the_nats_server_that_leads_the_leases_disconnects_nobody(make_cluster):
    cluster = make_cluster(3).start("a", "b", "c")
    nats = cluster.nats
    clients = [Raw(node).connect(node.name) for node in cluster.live]

    def everyone_is_served():
        assert [client.publish_qos1("state", retain=True) for client in clients] == [0x10] * 3
        # Each node has renewed its lease since.
        eventually(lambda: all(one["state"] == "up" for one in cluster.live[0].api.get("/cluster")["nodes"]))

    for client in clients:
        client.sock.settimeout(90)
    leader = nats.leader_of("WEIRMQ_LEASES")
    with frozen(nats.servers[leader]):
        other = (leader + 1) % 3
        old_name = f"nats-{leader + 1}"
        eventually(lambda: nats.stream("WEIRMQ_LEASES", other)["cluster"].get("leader", old_name) != old_name)
        everyone_is_served()
    nats.wait_until_formed()
    nats.servers[nats.leader_of("WEIRMQ_LEASES")].kill()
    everyone_is_served()
    assert not any("has left the cluster" in node.err for node in cluster.live)


def test_an_outage_of_nats_that_outlasts_the_lease_only_pauses_the_clients(make_cluster):
    cluster = make_cluster().start("a", "b")
    clients = [Raw(node).connect(node.name, keep_alive=60) for node in cluster.live]
    cluster.nats.servers[0].kill()
    # Like a server during an election, this one takes connections and answers for no stream.
    settings = cluster.nats.files[0].read_text()
    host = cluster.nats.host
    member = f"cluster {{ name: x, listen: '{host}:6222', routes: ['nats://{host}:6223'] }}"
    cluster.nats.files[0].write_text(settings.replace("data-0", "other-data") + member)
    cluster.nats.start()
    for node in cluster.live:
        node.wait_for("its brokers are paused")
    for client in clients:
        client.send(publish("nobody/listens", b"x", 1))
    assert "quorum" in readiness(cluster.live[0])
    assert {one["state"] for one in cluster.live[0].api.get("/cluster")["partitions"]} == {"unknown"}
    assert not select.select([client.sock for client in clients], [], [], 0)[0]

    cluster.nats.files[0].write_text(settings)
    cluster.nats.restart(0)
    for client in clients:
        client.expect(PUBACK)
        assert client.publish_qos1("state", retain=True) == 0x10


def test_clients_stay_connected_at_a_round_trip_to_nats_of_600_ms(make_cluster):
    cluster = make_cluster()
    far = TcpProxy(cluster.nats.addresses[0], delay=0.3)
    cluster.start("near").start("far", "further", url=far.url)
    clients = [Raw(node).connect(node.name) for node in cluster.live]

    def renewals():
        return cluster.nats.stream("WEIRMQ_LEASES")["state"]["last_seq"]

    # That is more than the time of a lease, for each of three nodes.
    goal = renewals() + 3 * 12
    while renewals() < goal:
        assert [client.publish_qos1("state", retain=True) for client in clients] == [0x10] * 3
    assert not any("lease" in node.err for node in cluster.live)


def test_killing_everything_and_starting_the_nodes_first_loses_nothing(make_cluster):
    cluster = make_cluster(3).start("a", "b", "c")
    login = cluster.nodes["b"].api.broker("acme")
    with Load(cluster) as load:
        for process in cluster.nats.servers + cluster.live:
            process.kill()
        nodes = [cluster.launch(name).wait_for("waiting for a quorum") for name in "abd"]
        cluster.nats.start()
        for node in nodes:
            node.ready()
        load.wait_for_progress()
        cluster.wait_until_balanced()
    Raw(cluster.nodes["d"]).connect(**login).ping()
