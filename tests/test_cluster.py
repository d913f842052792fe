"""A cluster behaves as one server, whichever node is asked."""

import json
import random
import shutil
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.accounts import Browser
from harness.api import Api, rules
from harness.certificates import make_pair, make_signed_pair
from harness.cluster import Cluster, Nats, nats_binary, unique_loopback_address
from harness.nkeys import NKey
from harness.raw import PUBACK, Raw, ack, packet
from harness.server import BINARY, ROOT, SCHEMES, eventually, weirmq
from test_durability import ANONYMOUS_FLAGS, check_format_1


def test_clients_of_every_transport_exchange_messages_through_any_node(make_cluster, paho):
    cluster = make_cluster().start("a", "b", "c", schemes=SCHEMES)
    owner = cluster.owner()
    (entry, third) = cluster.others()
    assert owner.ca.read_text() == entry.ca.read_text() and owner.api.token == entry.api.token
    readers = [paho(entry, scheme).subscribe("t", 2) for scheme in SCHEMES]
    large = random.Random(1).randbytes(3 << 20)
    for scheme in SCHEMES:
        paho(third, scheme).publish("t", scheme, 2)
    paho(owner).publish("t", large)
    for reader in readers:
        assert reader.texts(4) == SCHEMES and reader.take(1)[0].payload == large

    first = Raw(entry, source="127.0.0.9").connect("twin")
    assert third.api.client("twin")["address"].startswith("127.0.0.9:")
    Raw(third).connect("twin")
    assert first.disconnect_code() == 0x8E and first.has_ended()


def test_a_will_is_published_when_its_client_is_lost_and_delayed_when_its_node_is(make_cluster):
    cluster = make_cluster().start("a", "b")
    owner = cluster.owner()
    (entry,) = cluster.others()
    watcher = Raw(owner).connect().subscribe("wills/#")
    Raw(entry).connect("polite", will="wills/polite").send(packet(0xE0)).close()
    Raw(entry).connect("lost", will="wills/lost").close()
    assert b"wills/lost" in watcher.receive()[1]

    clients = [
        Raw(entry).connect("back", will="wills/back"),
        Raw(entry).connect("never", will="wills/never", keep_alive=2),
    ]
    entry.kill()
    eventually(lambda: not owner.api.client("back")["connected"])
    Raw(owner).connect("back").ping()
    assert b"wills/never" in watcher.receive()[1] and clients
    watcher.ping()


def test_a_change_through_one_node_applies_on_all_before_the_response(make_cluster):
    cluster = make_cluster().start("a", "b", "c")
    a, b, c = cluster.live
    login = b.api.broker("acme")
    clients = [Raw(node).connect(node.name, **login) for node in cluster.live]
    assert [node.api.get("/brokers/acme")["connections"] for node in cluster.live] == [3, 3, 3]
    assert c.api.get("/brokers")["items"][0]["connections"] == 3

    c.api.patch(f"/brokers/acme/credentials/{login['username']}", acl=rules("allow all open/#"))
    assert [client.publish_qos1("closed") for client in clients] == [0x87] * 3
    a.api.post("/server/bans", client_id="noisy")
    assert [Raw(node).try_connect("noisy", **login) for node in cluster.live] == [0x8A] * 3
    b.api.delete("/server/bans/client:noisy")
    assert [Raw(node).try_connect("noisy", **login) for node in cluster.live] == [0] * 3
    c.api.delete(f"/brokers/acme/credentials/{login['username']}")
    assert [Raw(node).try_connect(**login) for node in cluster.live] == [0x86] * 3
    assert [client.disconnect_code() for client in clients] == [0x87] * 3

    login = a.api.credential("acme")
    assert Raw(b).connect(**login).publish_qos1("kept", retain=True) == 0x10
    c.api.delete("/brokers/acme")
    assert all(node.api.get("/brokers/acme", status=404) for node in cluster.live)
    b.api.broker("acme")
    assert a.api.get("/brokers/acme/retained")["items"] == []

    def claim(number):
        return cluster.live[number % 3].api.request("POST", "/api/v1/brokers", {"name": f"b{number // 3}"})[0]

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(claim, range(30))) == [201] * 10 + [409] * 20
    assert {one["node"] for one in a.api.get("/brokers")["items"]} == {"a", "b", "c"}


def test_sign_ins_and_tokens_work_and_end_on_every_node(make_cluster):
    cluster = make_cluster().start("a", "b", config="[accounts]\nsign_up = true")
    a, b = cluster.live
    (link,) = [line for node in cluster.live for line in node.out.splitlines() if "/login#" in line]
    Browser(b).follow(link)
    Browser(a).follow(link, status=401)

    ada = Browser(b).sign_up("ada")
    elsewhere = Browser(a, cookie=ada.cookie)
    token = ada.with_token().token
    login = elsewhere.credential("ada")
    device = Raw(cluster.others("ada")[0]).connect("device", **login)
    for node in cluster.live:
        own = Api(node.ports["http"], token)
        assert own.client("device", "ada")["connected"]
        own.get("/brokers/default/clients", status=404)
        own.get("/cluster", status=403)
        forged = {
            "X-WeirMQ-Operator": "1",
            "X-WeirMQ-Peer": "127.0.0.1:1",
            "Authorization": f"Bearer {token}",
        }
        assert own.request("POST", "/api/v1/accounts", {"name": "eve"}, forged)[0] == 403
        assert own.request("POST", "/link/settle", "null")[0] == 404
    b.api.patch("/accounts/ada", suspended=True)
    assert all(browser.get("/account", status=401) for browser in (ada, elsewhere))
    assert device.disconnect_code() == 0x98


def test_findings_trace_status_and_metrics_cover_brokers_that_run_elsewhere(make_cluster, spawn):
    cluster = make_cluster()
    cluster.launch("a").ready()
    cluster.launch("b", env={"WEIRMQ_ADMIN_TOKEN": "b" * 30}).ready()
    a, b = cluster.nodes.values()
    (b.data / "admin-token").write_text("b" * 30)
    cluster.wait_until_balanced()
    logins = {f"b{number}": b.api.broker(f"b{number}") for number in range(16)}
    for entry in a, b:
        broker = next(name for name in logins if cluster.owner(name) is not entry)
        trace = spawn(BINARY, "trace", "--broker", broker, "--data-dir", entry.data, "--json").wait_for(
            "Tracing"
        )
        assert Raw(entry).try_connect("valve", username=logins[broker]["username"], password="wrong") == 0x86
        eventually(lambda e=entry, name=broker: e.api.get(f"/brokers/{name}/clients", all="true")["items"])
        assert "password" in entry.command("why", "valve", "--broker", broker)
        reader = Raw(entry).connect("pump", **logins[broker]).subscribe("hello")
        entry.command("publish", "-t", "hello", "-m", "there", "--broker", broker)
        assert reader.message()[1] == b"there"
        trace.wait_for("delivered")
        assert entry.api.get(f"/brokers/{broker}/ledger")["delivered"] == 1

    status = json.loads(a.command("cluster", "status", "--json"))
    assert [(one["name"], one["partitions"], one["coordinator"]) for one in status["nodes"]] == [
        ("a", 8, True),
        ("b", 8, False),
    ]
    assert sum(one["brokers"] for one in status["partitions"]) == 17
    assert "LAG BYTES" in b.command("cluster", "status")
    metrics = b.api.request("GET", "/metrics")[2].decode()
    assert "weirmq_cluster_nodes 2\n" in metrics and "weirmq_cluster_partitions_owned 8\n" in metrics

    b.stop()
    cluster.wait_until_balanced()
    assert sum(a.api.get(f"/brokers/{name}/usage")["items"][0]["messages_delivered"] for name in logins) == 2
    assert a.api.get("/server")["memory"] < 1 << 20


def test_large_messages_move_with_their_partition_and_streams_are_trimmed(make_cluster):
    cluster = make_cluster(extra="max_payload: 100KB").start("a")
    payloads = [random.Random(seed).randbytes(3 << 20) for seed in range(5)]
    Raw(cluster.owner()).connect("reader", persistent=True).subscribe("t", 1).close()
    Raw(cluster.owner()).connect("idle", persistent=True).subscribe("old", 1).close()
    writer = Raw(cluster.owner()).connect()
    assert [
        writer.publish_qos1("old", b"kept"),
        *(writer.publish_qos1("t", payload) for payload in payloads),
    ] == [0] * 6
    cluster.nodes["a"].kill()
    reader = Raw(cluster.start("a").owner()).connect("reader", persistent=True)
    assert cluster.nats.stream("WEIRMQ_LOG_01")["state"]["bytes"] > 15 << 20
    for payload in payloads:
        packet_id, got = reader.message()
        assert got == payload
        reader.send(ack(PUBACK, packet_id))
    eventually(lambda: cluster.nats.stream("WEIRMQ_LOG_01")["state"]["bytes"] < 1 << 20)
    cluster.nodes["a"].kill()
    node = cluster.start("a").owner()
    assert Raw(node).connect("idle", persistent=True).message()[1] == b"kept"
    Raw(node).connect("reader", persistent=True).ping()


def test_the_metadata_stream_is_trimmed_and_a_new_node_still_gets_every_row(make_cluster):
    cluster = make_cluster().start("a")
    api = cluster.nodes["a"].api
    login = api.broker("acme")
    revoked = api.credential("acme")
    api.delete(f"/brokers/acme/credentials/{revoked['username']}")
    for number in range(8):
        acl = rules(*(f"allow all {number}/{index}/{'x' * 900}" for index in range(200)))
        api.patch(f"/brokers/acme/credentials/{login['username']}", acl=acl)
    eventually(lambda: cluster.nats.stream("WEIRMQ_DIRECTORY")["state"]["first_seq"] > 1)
    node = cluster.start("b").nodes["b"]
    assert node.api.get(f"/brokers/acme/credentials/{login['username']}")["acl"] == acl
    assert (Raw(node).try_connect(**login), Raw(node).try_connect(**revoked)) == (0, 0x86)


def test_a_stream_that_has_lost_messages_is_reported_and_never_served(make_cluster):
    cluster = make_cluster().start("a")
    node = cluster.nodes["a"]
    login = node.api.broker("acme")
    Raw(node).connect("reader", persistent=True).subscribe("t", 1).close()
    node.stop()
    assert cluster.nats.request("STREAM.PURGE.WEIRMQ_LOG_01", {})["success"]
    node = cluster.launch("a").wait_for("the stream WEIRMQ_LOG_01 lacks its message 1")
    port = int(eventually(lambda: (node.data / "local-url").read_text()).split(":")[2])
    api = Api(port, (node.data / "admin-token").read_text().strip())
    eventually(lambda: api.get("/cluster")["partitions"][1]["state"] == "failing")
    eventually(lambda: api.get("/brokers/acme")["node"])
    assert api.get("/brokers/default")["node"] is None and login


def test_a_hole_in_a_long_stream_is_found(make_cluster):
    cluster = make_cluster().start("a")
    writer = Raw(cluster.nodes["a"]).connect()
    assert {writer.publish_qos1(f"t/{number}", retain=True) for number in range(200)} == {0x10}
    cluster.nodes["a"].stop()
    assert cluster.nats.request("STREAM.MSG.DELETE.WEIRMQ_LOG_01", {"seq": 50})["success"]
    cluster.launch("a").wait_for("the stream WEIRMQ_LOG_01 lacks its message 50")


def test_a_node_that_lacks_a_plan_suspends_its_brokers_until_it_has_it(make_cluster):
    cluster = make_cluster()
    plan = "[plans.gold]\nmax_connections = 5"
    a, b = cluster.start("a", config=plan).start("b").live
    login = a.api.broker("acme", "gold")
    b.wait_for("Add [plans.gold] here")
    a.stop()
    cluster.wait_until_balanced()
    assert Raw(b).try_connect(**login) == 0x8A
    (b.folder / "c.toml").write_text(plan)
    assert "reloaded the configuration" in b.reload()
    assert Raw(b).try_connect(**login) == 0


def test_a_single_servers_backup_restores_into_a_cluster_and_back(make_cluster, serve, paho, tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/format-1.tar.gz", tmp_path)
    logins = json.loads((tmp_path / "logins.json").read_text())
    cluster = make_cluster()
    restore = ("restore", tmp_path / "backup.tar", "--cluster", cluster.url)
    assert "restored it into a new cluster" in weirmq(*restore).stdout
    cluster.start("a", "b")
    assert "has a cluster already" in weirmq(*restore).stderr
    node = cluster.others()[0]
    # Sessions created in two partitions must stay distinct when the restore merges them into one log.
    for login in {}, logins[0]:
        Raw(node).connect("new", persistent=True, **login).subscribe("fresh", 1).close()
    node.command("backup", tmp_path / "cluster.tar")
    check_format_1(node, paho, logins)

    assert weirmq("restore", "cluster.tar", "--data-dir", "single", cwd=tmp_path).returncode == 0
    single = serve(*ANONYMOUS_FLAGS, "--data-dir", "single")
    assert single.api.token == node.api.token
    check_format_1(single, paho, logins)
    for login in {}, logins[0]:
        assert Raw(single).connect(**login).publish_qos1("fresh") == 0
        assert Raw(single).connect("new", persistent=True, **login).message()[1] == b"x"


@pytest.mark.parametrize("version", [1, 2])
def test_streams_of_each_cluster_format_load_completely(tmp_path, processes, paho, version):
    nats = Nats(tmp_path, processes, 1)
    shutil.unpack_archive(ROOT / "tests/fixtures/format-1.tar.gz", tmp_path)
    shutil.unpack_archive(ROOT / f"tests/fixtures/cluster-format-{version}.tar.gz", nats.folder)
    node = Cluster(nats.folder / "nodes", processes, nats.start()).start("a").nodes["a"]
    check_format_1(node, paho, json.loads((tmp_path / "logins.json").read_text()))
    assert len(Raw(node).connect().subscribe("large").message()[1]) == 600_000


def test_the_cluster_port_admits_only_the_clusters_own_nodes(make_cluster, tmp_path):
    node = make_cluster().start("a").nodes["a"]
    host, port = node.api.get("/cluster")["nodes"][0]["address"].split(":")
    request = b"GET /api/v1/brokers HTTP/1.1\r\nHost: a\r\nX-WeirMQ-Operator: 1\r\n\r\n"
    for mark in b"H", b"":
        for pair in None, make_pair(tmp_path, "node.weirmq.invalid"):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
            if pair:
                context.load_cert_chain(*pair)
            sock = socket.create_connection((host, port), 30)
            sock.sendall(mark)
            with pytest.raises((ssl.SSLError, ConnectionError)), context.wrap_socket(sock) as stranger:
                stranger.sendall(request)
                stranger.recv(1)


def test_nats_passwords_tokens_and_mutual_tls(make_cluster, tmp_path):
    cluster = make_cluster(extra="authorization { user: weir, password: 'p@ss/word' }")
    address = cluster.url.removeprefix("nats://")
    refused = cluster.launch("a", f"nats://weir:secret-guess@{address}")
    refused.finish(1)
    assert "NATS has refused this node" in refused.err and "secret-guess" not in refused.err
    cluster.start("a", url=f"nats://weir:p%40ss%2Fword@{address}")

    ca = make_pair(tmp_path, "ca")
    server, client = (make_signed_pair(tmp_path, name, ca) for name in ("nats", "node"))
    files = f"cert_file: '{server[0]}', key_file: '{server[1]}', ca_file: '{ca[0]}'"
    tls = f"tls {{ {files}, verify: true }}"
    cluster = make_cluster(extra=f"{tls}\nauthorization {{ token: sesame }}\nlisten: '127.0.0.1:-1'")
    port = cluster.nats.servers[0].err.split("client connections on 127.0.0.1:")[1].split()[0]
    url = f"tls://sesame@127.0.0.1:{port}"
    cluster.launch("a", url, f"[cluster]\nca = '{client[0]}'").wait_for("invalid peer certificate").stop()
    cluster.start(
        "a", url=url, config=f"[cluster]\nca = '{ca[0]}'\ncert = '{client[0]}'\nkey = '{client[1]}'"
    )


def test_an_nkey_logs_in_however_its_file_was_saved(make_cluster, tmp_path):
    user = NKey(tmp_path, "user")
    cluster = make_cluster(extra=f"authorization {{ users: [{{ nkey: {user.public} }}] }}")
    (tmp_path / "user.nk").write_text(f"\ufeff  {user.seed} \r\n\r\n")
    cluster.start("a", config=f"[cluster]\ncredentials = '{tmp_path / 'user.nk'}'")


def test_a_creds_file_logs_in_to_an_operators_account(make_cluster, tmp_path):
    kinds = ("operator", "account", "account", "user")
    operator, system, account, user = (NKey(tmp_path, kind) for kind in kinds)
    free = dict.fromkeys(("subs", "data", "payload"), -1)
    stored = dict.fromkeys(("conn", "mem_storage", "disk_storage", "streams", "consumer"), -1)
    accounts = {
        system.public: operator.sign_jwt(system),
        account.public: operator.sign_jwt(account, limits=free | stored),
    }
    cluster = make_cluster(
        extra=f'operator: "{operator.sign_jwt(operator)}"\nsystem_account: {system.public}\n'
        f"resolver: MEMORY\nresolver_preload: {json.dumps(accounts)}"
    )
    parts = {"NATS USER JWT": account.sign_jwt(user, **free), "USER NKEY SEED": user.seed}
    blocks = [f"-----BEGIN {name}-----\n{text}\n------END {name}------\n" for name, text in parts.items()]
    (tmp_path / "user.creds").write_text("\n".join(blocks), encoding="utf-8-sig", newline="\r\n")
    cluster.launch("stranger").finish(1)
    cluster.start("a", config=f"[cluster]\ncredentials = '{tmp_path / 'user.creds'}'")


def test_a_node_without_nats_says_so_and_joins_when_nats_starts(tmp_path, processes, spawn):
    nats = Nats(tmp_path, processes, 1)
    host = unique_loopback_address()
    flags = (
        "--cluster",
        nats.url,
        "--cluster-monitor",
        nats.monitor,
        "--listen",
        f"mqtt://{host}:1883",
        "--http",
        "127.0.0.1:0",
        "--allow-anonymous",
    )
    node = spawn(BINARY, "serve", *flags).wait_for("waiting for a quorum")
    refused = weirmq("pub", "-h", host, "-t", "t", "-m", "x")
    assert "0x89" in refused.stderr and "yet to join" in refused.stderr
    nats.start()
    node.wait_for("Ready.")
    assert weirmq("pub", "-h", host, "-t", "t", "-m", "x").returncode == 0


def test_mistakes_in_setting_up_a_node_name_their_fix(serve, tmp_path):
    server = serve(*ANONYMOUS_FLAGS)
    assert "started without --cluster" in server.command("cluster", "status", status=1)
    server.stop()
    (tmp_path / "node/cluster").mkdir(parents=True)
    (tmp_path / "c.toml").write_text("[cluster]\nnats = ['nats://127.0.0.1:9']\ncredentials = 'c.toml'")
    for flags, status, fix in [
        (["--cluster", "nats://127.0.0.1:9"], 1, "holds a single server's data"),
        (["--data-dir", "node"], 1, "Give --cluster"),
        (["--cluster", "http://127.0.0.1:9"], 2, "like nats://"),
        (["--node-name", "a"], 2, "give --cluster"),
        (["--data-dir", "node", "--config", "c.toml"], 1, "neither a NATS .creds file"),
    ]:
        result = weirmq("serve", *ANONYMOUS_FLAGS, "--http", "127.0.0.1:0", *flags, cwd=tmp_path)
        assert (result.returncode, fix in result.stderr) == (status, True), result.stderr


def test_one_command_starts_a_cluster_to_try(spawn, tmp_path):
    shift = 10_000 + random.randrange(1000) * 3
    env = {"WEIRMQ": BINARY, "PORT_SHIFT": str(shift), "NATS_SERVER": nats_binary()}
    script = spawn(ROOT / "scripts/try-cluster", tmp_path / "try", env=env)
    try:
        script.wait_for("Ready.", 90)
        status = json.loads(
            weirmq("cluster", "status", "--json", "--data-dir", tmp_path / "try/node-2").stdout
        )
        assert len(status["nodes"]) == 3 and "/login#" in script.out
    finally:
        script.popen.terminate()
        script.finish()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", 4222 + shift))
