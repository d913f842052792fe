"""Each finding, provoked over a real connection, beside a client that differs only in being healthy."""

import re

import pytest
from harness import raw
from harness.api import rules
from harness.observe import wait_for_finding
from harness.raw import Raw
from harness.server import eventually

NO_LOCAL = 4
RETAIN_IF_NEW = 16


def finding_codes(server, client_id):
    return [finding["code"] for finding in server.api.client(client_id)["findings"]]


def burst(server, topic, count, qos=1, payload=b"x"):
    writer = Raw(server).connect()
    for start in range(0, count, 500):
        numbers = range(start + 1, min(start + 500, count) + 1)
        writer.send(b"".join(raw.publish(topic, payload, qos, number) for number in numbers))
        assert all(writer.expect(raw.PUBACK) for _ in numbers if qos)
    writer.ping()


def acknowledge(client, count):
    for _ in range(count):
        client.send(raw.ack(raw.PUBACK, client.message()[0]))
    client.ping()


def disconnect(server, client, client_id):
    client.close()
    eventually(lambda: not server.api.client(client_id)["connected"])


@pytest.fixture
def serve_with_plan(serve_config):
    return lambda *keys: serve_config(
        'allow_anonymous = true\n[default_broker]\nplan = "p"\n[plans.p]\n' + "\n".join(keys),
        schemes=["mqtt"],
    )


def test_a_stalled_window_is_found_with_its_age_and_a_drained_one_is_not(server):
    stuck, brisk = (
        Raw(server).connect(name, receive_maximum=5).subscribe("t", 1) for name in ["stuck", "brisk"]
    )
    burst(server, "t", 200)
    acknowledge(brisk, 200)
    message = wait_for_finding(server, "stuck", "window_full", "stalled")
    assert re.search(r"Receive Maximum is 5 .* unacknowledged for \d+ m?s\. 195 are waiting", message)
    client = server.api.client("stuck")
    assert (client["receive_maximum"], client["in_flight"], client["queued"]) == (5, 5, 195)
    assert finding_codes(server, "brisk") == []
    assert "window_full" in server.command("why", "stuck")
    acknowledge(stuck, 200)
    assert finding_codes(server, "stuck") == []


def test_a_slow_window_is_reported_as_a_rate_and_a_time_to_drain(server):
    slow = Raw(server).connect("slow", receive_maximum=5).subscribe("t", 1)
    burst(server, "t", 5000)

    def acknowledges_one_more():
        slow.send(raw.ack(raw.PUBACK, slow.message()[0]))
        return [one for one in server.api.client("slow")["findings"] if "gets about" in one["message"]]

    (found,) = eventually(acknowledges_one_more)
    assert found["code"] == "window_full"
    assert re.search(
        r"is 5 and acknowledgements take \d+ m?s, .* \d+ are waiting, about \d+ ", found["message"]
    )


def test_a_forgotten_acknowledgement_is_found_though_the_window_has_room(server):
    forgetful, careful = (Raw(server).connect(name).subscribe("t", 1) for name in ["forgetful", "careful"])
    burst(server, "t", 1)
    assert forgetful.message()
    acknowledge(careful, 1)
    wait_for_finding(server, "forgetful", "not_acknowledging", "1 message is unacknowledged")
    assert finding_codes(server, "careful") == []


def test_a_client_that_does_not_read_is_a_slow_consumer(server):
    _deaf = Raw(server).connect("deaf").subscribe("t")
    idle = Raw(server).connect("idle").subscribe("other")
    burst(server, "t", 1000, 0, bytes(100_000))
    wait_for_finding(server, "deaf", "slow_consumer")
    assert server.api.client("deaf")["dropped"]["slow_consumer"] > 0
    idle.ping()
    assert finding_codes(server, "idle") == []


def test_a_small_window_does_not_limit_qos_0(server):
    small = Raw(server).connect("small", receive_maximum=5).subscribe("many", 1)
    large = Raw(server).connect("large").subscribe("many", 1)
    seldom = Raw(server).connect("seldom", receive_maximum=5).subscribe("few", 1)
    burst(server, "many", 50, 0)
    burst(server, "few", 3, 0)
    assert all(
        client.message() for client, count in [(small, 50), (large, 50), (seldom, 3)] for _ in range(count)
    )
    wait_for_finding(server, "small", "qos0_unlimited_by_window", "Its window is 5")
    assert finding_codes(server, "large") == finding_codes(server, "seldom") == []


def test_publishers_that_fill_or_ignore_the_servers_receive_maximum(serve_with_plan):
    server = serve_with_plan("receive_maximum = 4")
    _keeper = Raw(server).connect("keeper", persistent=True).subscribe("t", 1)
    for name, at_once in [("modest", 3), ("full", 4), ("heedless", 40)]:
        client = Raw(server).connect(name)
        for _ in range(5):
            client.send(b"".join(raw.publish("t", b"x", 1, number + 1) for number in range(at_once)))
            assert all(client.expect(raw.PUBACK) for _ in range(at_once))
    wait_for_finding(server, "heedless", "ignores_receive_maximum", "Receive Maximum of 4")
    wait_for_finding(server, "full", "held_back_by_window", "server's 4 publishes")
    assert [finding_codes(server, name) for name in ["modest", "full"]] == [[], ["held_back_by_window"]]


def test_a_publisher_disconnected_with_0x93(serve_with_plan):
    server = serve_with_plan("receive_maximum = 2")
    client = (
        Raw(server).connect("eager").send(b"".join(raw.publish("t", b"x", 2, number) for number in [1, 2, 3]))
    )
    eventually(lambda: client.receive()[0] >> 4 == raw.DISCONNECT)
    wait_for_finding(server, "eager", "ignores_receive_maximum", "0x93")


def test_a_widened_window_before_mqtt_5_is_fixed_by_max_in_flight(server):
    capped = server.api.credential(max_in_flight=20)
    for name, login in [("old", {}), ("capped", capped)]:
        client = Raw(server).connect(name, persistent=True, version=4, **login).subscribe(name, 1, 4)
        disconnect(server, client, name)
        burst(server, name, 2000)
        assert finding_codes(server, name) == []
    clients = [Raw(server).connect("old", persistent=True, version=4)]
    clients.append(Raw(server).connect("capped", persistent=True, version=4, **capped))
    for client in clients:
        for _ in range(1000):
            client.send(raw.ack(raw.PUBACK, client.message()[0]))
    assert "max_in_flight" in wait_for_finding(
        server, "old", "mqtt5_features_unavailable", "has not acknowledged"
    )
    assert "mqtt5_features_unavailable" not in finding_codes(server, "capped")


def test_a_queue_that_fills_is_found_before_its_publishers_are_refused(serve_with_plan):
    server = serve_with_plan('max_queued_bytes = "100 kB"')
    for name, filter_ in [("filling", "t"), ("member", "$share/g/t"), ("calm", "u")]:
        disconnect(server, Raw(server).connect(name, persistent=True).subscribe(filter_, 1), name)
    burst(server, "t", 60, payload=bytes(1000))
    burst(server, "u", 10, payload=bytes(1000))
    wait_for_finding(server, "filling", "queue_filling", "63% full")
    assert finding_codes(server, "calm") == []
    assert "queue_filling" in server.command("group", "show", "$share/g/t")
    ratio = re.search(
        r"^weirmq_queue_fill_ratio (\S+)", server.api.request("GET", "/metrics")[2].decode(), re.M
    )
    assert 0.6 < float(ratio[1]) < 0.7
    publisher = Raw(server).connect("publisher")
    assert [publisher.publish_qos1("t", bytes(1000)) for _ in range(40)][-1] == 0x97
    assert "is full" in wait_for_finding(server, "publisher", "quota_exceeded", "max_queued_bytes")


def test_echoes_before_mqtt_5(server, paho):
    for name, protocol, topic in [("old", 4, "old"), ("apart", 4, "elsewhere"), ("new", 5, "new")]:
        client = paho(server, client_id=name, protocol=protocol).subscribe(name)
        client.publish(topic, "x")
        client.take(int(name == topic))
    wait_for_finding(server, "old", "mqtt5_features_unavailable", "No Local")
    assert finding_codes(server, "apart") == finding_codes(server, "new") == []


def test_retain_handling_1_on_a_session_that_is_new_each_time(server):
    _clients = [
        Raw(server).connect(name, persistent=persistent).subscribe("t", options)
        for name, persistent, options in [
            ("new", False, RETAIN_IF_NEW),
            ("kept", True, RETAIN_IF_NEW),
            ("plain", False, 0),
        ]
    ]
    wait_for_finding(server, "new", "retain_handling_with_clean_session", '"t"')
    assert finding_codes(server, "kept") == finding_codes(server, "plain") == []


def test_no_local_on_a_shared_subscription(server):
    client = (
        Raw(server)
        .connect("worker")
        .send(raw.packet(0x82, b"\0\1\0", raw.field("$share/g/t"), bytes([NO_LOCAL])))
    )
    assert client.disconnect_code() == 0x82
    wait_for_finding(server, "worker", "no_local_on_shared", "$share/g/t")
    assert finding_codes(server, "worker") == ["no_local_on_shared"]
    _fixed = Raw(server).connect("worker").subscribe("$share/g/t").subscribe("t", NO_LOCAL)
    assert finding_codes(server, "worker") == []


def test_what_access_rules_refuse(server):
    login = server.api.credential(acl=rules("allow all mine/#"))
    nosy, proper = (Raw(server).connect(name, **login) for name in ["nosy", "proper"])
    assert (nosy.try_subscribe("theirs", 0), nosy.publish_qos1("theirs")) == (0x87, 0x87)
    assert proper.subscribe("mine/a").publish_qos1("mine/b") < 0x80
    wait_for_finding(server, "nosy", "subscription_refused", '"theirs" was refused with 0x87')
    wait_for_finding(server, "nosy", "publish_denied", '"theirs"')
    assert finding_codes(server, "proper") == []


def test_qos_lowered_by_the_subscription_or_the_plan(serve_with_plan):
    server = serve_with_plan("max_qos = 1")
    low, same, high = (Raw(server).connect(name) for name in ["low", "same", "high"])
    assert (low.try_subscribe("t", 0), same.try_subscribe("t", 1), high.try_subscribe("u", 2)) == (0, 1, 1)
    burst(server, "t", 3)
    acknowledge(same, 3)
    wait_for_finding(server, "low", "qos_downgraded", "3 messages were")
    wait_for_finding(server, "high", "qos_downgraded", "max_qos")
    assert finding_codes(server, "same") == []
    assert all(low.message() for _ in range(3))
    low.subscribe("t", 1)
    assert finding_codes(server, "low") == []


def test_two_devices_with_one_client_id_are_both_named(server):
    _twins = [Raw(server, source=f"127.0.0.{2 + turn % 2}").connect("twin") for turn in range(6)]
    _moved = [Raw(server).connect("moved") for _ in range(2)]
    message = wait_for_finding(server, "twin", "takeover_loop", "5 times")
    assert "127.0.0.2:" in message and "127.0.0.3:" in message
    assert finding_codes(server, "moved") == []


def test_silence_past_the_keep_alive_or_the_session_expiry(server):
    Raw(server).connect("brief", properties=b"\x11\0\0\0\1").close()
    Raw(server).connect("polite", keep_alive=1).send(b"\xe0\0")
    assert Raw(server).connect("silent", keep_alive=1).disconnect_code() == 0x8D
    wait_for_finding(server, "silent", "keep_alive_timeout", "0x8D")
    wait_for_finding(server, "brief", "session_expired", "1 s")
    assert finding_codes(server, "polite") == []


def test_packets_over_either_sides_limit(serve_with_plan):
    server = serve_with_plan('max_packet_size = "2 KiB"')
    _small = Raw(server).connect("small", properties=b"\x27\0\0\0\x64").subscribe("t")
    roomy = Raw(server).connect("roomy").subscribe("t")
    burst(server, "t", 1, 0, bytes(1000))
    assert roomy.message()
    assert Raw(server).connect("wordy").send(raw.publish("t", bytes(3000))).disconnect_code() == 0x95
    wait_for_finding(server, "small", "packet_too_large", "of 100 bytes")
    wait_for_finding(server, "wordy", "packet_too_large", "2048")
    assert finding_codes(server, "roomy") == []


def test_a_wrong_password_is_reported_until_the_client_logs_in(server):
    login = server.api.credential()
    for _ in range(3):
        assert (
            Raw(server).try_connect("device", username=login["username"], password="planted-secret") == 0x86
        )
    assert Raw(server).try_connect("stranger", username="nobody", password="planted-secret") == 0x86
    wait_for_finding(server, "device", "bad_credentials", "3 times")
    wait_for_finding(server, "stranger", "bad_credentials", 'No credential has its username, "nobody"')
    assert "planted" not in str([server.api.client(name) for name in ["device", "stranger"]])
    _logged_in = Raw(server).connect("device", **login)
    assert finding_codes(server, "device") == []


def test_the_limits_of_a_plan(serve_with_plan):
    server = serve_with_plan("max_connections = 2", "client_messages_per_second = 20", "max_qos = 1")
    hasty = Raw(server).connect("hasty")
    calm = Raw(server).connect("calm")
    assert Raw(server).try_connect("third") == 0x97
    wait_for_finding(server, "third", "quota_exceeded", "max_connections")
    hasty.send(raw.publish("t", b"x") * 30).publish_qos1("t")
    calm.send(raw.publish("t", b"x") * 10).publish_qos1("t")
    wait_for_finding(server, "hasty", "rate_limited", "client_messages_per_second")
    assert finding_codes(server, "calm") == []
    assert calm.send(raw.publish("t", b"x", 2)).disconnect_code() == 0x9B
    wait_for_finding(server, "calm", "not_in_plan", "0x9B")


def test_kicks_and_bans_are_reported(server):
    kicked = Raw(server).connect("kicked")
    server.api.post("/brokers/default/clients/kicked/kick")
    assert kicked.disconnect_code() == 0x98
    server.api.post("/brokers/default/bans", client_id="banned")
    assert Raw(server).try_connect("banned") == 0x8A
    wait_for_finding(server, "kicked", "disconnected_by_server", "0x98")
    wait_for_finding(server, "banned", "connection_refused", "0x8A")


def test_messages_dropped_while_a_client_is_offline(serve_with_plan):
    server = serve_with_plan("max_queued_messages = 5", 'queue_full = "drop-oldest"')
    for name in ["over", "within", "plain"]:
        disconnect(server, Raw(server).connect(name, persistent=True).subscribe(name, 1), name)
    for name, count, qos in [("over", 8, 1), ("within", 5, 1), ("plain", 2, 0)]:
        burst(server, name, count, qos)
    wait_for_finding(server, "over", "messages_dropped", "3 messages for it were dropped")
    wait_for_finding(server, "plain", "messages_dropped", "QoS 0")
    dropped = [server.api.client(name)["dropped"] for name in ["over", "within", "plain"]]
    assert dropped == [{"queue_full": 3}, {}, {"offline": 2}]
    assert finding_codes(server, "within") == ["queue_filling"]


def test_topics_that_nearly_match(server):
    near = [
        "Home/Hall/temp",
        "/home/hall/temp",
        "home/hall/temp/",
        "home/hall /temp",
        " /HOME/+/temp/ ",
        "Home/#",
    ]
    quiet = ["home/hall/temp", "home/hall/tem", "home//hall/temp", "office/#"]
    _clients = [Raw(server).connect(f"c{wanted}").subscribe(wanted) for wanted in near + quiet]
    burst(server, "home/hall/temp", 1, 0)
    for wanted in near:
        wait_for_finding(server, f"c{wanted}", "topic_near_miss", '"home/hall/temp" was published')
    assert [finding_codes(server, f"c{wanted}") for wanted in quiet] == [[]] * len(quiet)
    burst(server, "Home/Hall/temp", 1, 0)
    eventually(lambda: finding_codes(server, "cHome/Hall/temp") == [])


def test_sorting_by_trouble_lists_findings_first_and_offline_clients_last(server):
    Raw(server).connect("away", persistent=True).close()
    clients = [Raw(server).connect(name) for name in ["healthy", "refused"]]
    assert clients[1].try_subscribe("$share//t", 0) >= 0x80

    def listed():
        pages = server.api.pages("/brokers/default/clients", sort="trouble", limit=1)
        return [one["client_id"] for page in pages for one in page]

    eventually(lambda: listed() == ["refused", "healthy", "away"])
