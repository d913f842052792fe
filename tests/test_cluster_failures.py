"""Three nodes and three NATS servers under load, and each way to lose some of them."""

import pytest
from harness.cluster import Wire, frozen
from harness.load import Load
from harness.raw import PUBACK, Raw, publish
from harness.server import eventually

pytestmark = pytest.mark.timeout(300)
# The broker `default` has the id 1.
STREAM = "WEIRMQ_LOG_01"
LASTING = publish("probe", b"x", 1, retain=True)


def readiness(node):
    status, _, answer = node.api.request("GET", "/readyz")
    return answer["detail"] if status == 503 else "ready"


def answers(raw):
    """The kinds of all packets up to the end of a connection."""
    kinds = []
    try:
        while True:
            kinds.append(raw.receive()[0] >> 4)
    except (EOFError, ConnectionResetError):
        return kinds


def test_a_rolling_restart_and_then_a_killed_owner_lose_nothing(clustered):
    cluster = clustered(3).start("a", "b", "c")
    assert Raw(cluster.live[0]).hello().post("state", b"on", retain=True) == 0x10
    with Load(cluster) as load:
        for name in "abc":
            witness = Raw(cluster.nodes[name]).hello()
            cluster.nodes[name].stop()
            assert witness.farewell() == 0x8B
            # It has handed over before it exits, so no lease has to run out.
            status = cluster.live[0].api.get("/cluster")
            assert all(one["state"] != "silent" for one in status["nodes"])
            cluster.start(name)
            load.flows()

        owner, (entry, _) = cluster.owner(), cluster.others()
        direct = Raw(owner).hello("direct", will="wills", keep_alive=1)
        relayed = Raw(entry).hello("relayed", lasting=True).subscribe("wills", 1)
        owner.kill()
        assert relayed.farewell() == 0x8B and direct
        assert Raw(entry).attempt() == 0x89
        load.flows()
        cluster.settled()
        assert Raw(entry).hello("relayed", lasting=True).message()[1] == b"gone"
        assert Raw(entry).hello().subscribe("state").message()[1] == b"on"


def test_an_owner_that_is_frozen_past_its_lease_acknowledges_nothing_afterwards(clustered):
    cluster = clustered(3).start("a", "b", "c")
    with Load(cluster) as load:
        owner, (entry, _) = cluster.owner(), cluster.others()
        direct, relayed = [Raw(owner).hello() for _ in range(2)], Raw(entry).hello()
        with frozen(owner):
            direct[0].send(LASTING)
            direct[1].send(publish("nobody/listens", b"x", 1))
            assert relayed.farewell() == 0x8B
            load.flows()
        assert all(PUBACK not in answers(raw) for raw in direct)
        cluster.settled()
        load.flows()


def test_an_owner_that_is_cut_off_from_nats_steps_down_and_comes_back(clustered):
    cluster = clustered(3)
    wires = {name: Wire(address) for name, address in zip("abc", cluster.nats.addresses, strict=True)}
    for node in [cluster.launch(name, wire.url) for name, wire in wires.items()]:
        node.ready()
    with Load(cluster.settled()) as load:
        owner = cluster.owner()
        direct = Raw(owner).hello()
        wires[owner.name].is_cut = True
        assert PUBACK not in answers(direct.send(LASTING))
        eventually(lambda: "quorum" in readiness(owner))
        assert Raw(owner).attempt() == 0x89
        load.flows()
        wires[owner.name].is_cut = False
        cluster.settled()
        assert readiness(owner) == "ready"
        load.flows()


def test_losing_the_nats_leader_and_then_the_quorum_only_stalls_it(clustered):
    cluster = clustered(3).start("a", "b", "c")
    nats, node = cluster.nats, cluster.nodes["a"]
    with Load(cluster) as load:
        leader = nats.leader_of(STREAM)
        nats.servers[leader].kill()
        load.flows()

        cluster.settled()
        late, second = eventually(lambda: (raw := Raw(node)).attempt() == 0 and raw), (leader + 1) % 3
        nats.servers[second].kill()
        assert PUBACK not in answers(late.send(LASTING))
        for one in cluster.live:
            eventually(lambda one=one: "quorum" in readiness(one))
            assert Raw(one).attempt() == 0x89
        node.api.call("POST", "/brokers", {"name": "late"}, status=503)
        assert "cannot reach a quorum" in node.command("cluster", "status")
        nats.start(leader, second)
        load.flows()
        cluster.settled()


def test_killing_everything_and_starting_the_nodes_first_loses_nothing(clustered):
    cluster = clustered(3).start("a", "b", "c")
    login = cluster.nodes["b"].api.broker("acme")
    with Load(cluster) as load:
        for process in cluster.nats.servers + cluster.live:
            process.kill()
        nodes = [cluster.launch(name).wait_for("waiting for a quorum") for name in "abd"]
        cluster.nats.start()
        for node in nodes:
            node.ready()
        load.flows()
        cluster.settled()
    Raw(cluster.nodes["d"]).hello(**login).ping()
