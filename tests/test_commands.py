"""`weirmq pub`, `sub` and `bench`."""

import contextlib
import itertools
import json
import shlex
import socket
import threading

import pytest
from harness import raw
from harness.raw import Raw
from harness.server import BINARY, eventually, weirmq


def pub(server, words, scheme="mqtt", **kwargs):
    return weirmq("pub", *server.flags(scheme), *shlex.split(words), **kwargs)


@pytest.fixture
def sub(server, spawn):
    def start(words, scheme="mqtt"):
        return spawn(BINARY, "sub", "-d", *server.flags(scheme), *shlex.split(words)).wait_for("< SUBACK")

    return start


@pytest.mark.parametrize("version", ["31", "mqttv311", "5"])
def test_pub_reaches_sub(server, sub, scheme, version):
    subscriber = sub(f"-V {version} -t a/# -q 2 -C 3 -v", scheme)
    for qos in range(3):
        assert pub(server, f"-V {version} -t a/{qos} -q {qos} -m 'héllo {qos}'", scheme).returncode == 0
    assert subscriber.finish() == [f"a/{qos} héllo {qos}" for qos in range(3)]


def test_payloads_come_from_lines_files_and_repeats(server, sub, tmp_path):
    lines = [str(number) for number in range(3000)]
    subscriber = sub(f"-t t -q 1 -C {len(lines) + 5}")
    (tmp_path / "file").write_text("from a file")
    pub(server, "-t t -q 2 -l", input="\r\n".join(lines))
    for words in (f"-f {tmp_path}/file", "-s", "-n", "-m again --repeat 2 --repeat-delay 10ms"):
        pub(server, f"-t t {words}", input="piped")
    assert subscriber.finish() == [*lines, "from a file", "piped", "", "again", "again"]


def test_properties_and_subscription_options_are_sent(server, sub):
    pub(server, "-t t -m stale -r")
    subscriber = sub("-t t -C 1 --json --retain-handling 2 --retain-as-published --subscription-id 9")
    flags = "--user-property b=1=1 -D publish user-property a 2 --response-topic r --correlation-data c"
    pub(server, f"-t t -m fresh -r {flags} -D publish content-type text/plain")
    properties = {"user_property": [["a", "2"], ["b", "1=1"]], "response_topic": "r", "correlation_data": "c"}
    properties |= {"content_type": "text/plain", "subscription_identifier": [9]}
    expected = {"topic": "t", "payload": "fresh", "qos": 0, "retain": True, "properties": properties}
    assert json.loads(subscriber.finish()[0]) == expected


def test_a_will_and_a_persistent_session(server, sub):
    sub("-i watcher -c -q 1 -t state -E").finish()
    sub("-t x --will-topic state --will-payload lost --will-qos 1").kill()
    assert (
        weirmq("sub", *server.flags(), *["-i", "watcher", "-c", "-q", "1", "-t", "state", "-C", "1"]).stdout
        == "lost\n"
    )


@pytest.mark.parametrize("flags", ["-d", "-v", "--verbose", "-d -v"])
def test_pub_describes_packets_with_limits_and_reason_codes(server, flags):
    shown = pub(server, f"{flags} -t nobody -m x -q 1").stderr
    assert "Receive Maximum: 1024" in shown and "Maximum Packet Size: 16777216" in shown
    assert "PUBACK #1 0x10 No matching subscribers" in shown


def test_sub_v_prints_what_mosquitto_sub_does_and_no_packet(server, spawn):
    flags = ["-h", "127.0.0.1", "-p", server.port, "-t", "a/#", "-v", "-C", 2]
    pub(server, "-t a/kept -m 'two words' -r -q 1")
    ours, theirs = (spawn(*words, *flags) for words in [(BINARY, "sub"), ("stdbuf", "-oL", "mosquitto_sub")])
    for subscriber in ours, theirs:
        subscriber.wait_for("two words")
    pub(server, "-t a/empty -n")
    assert ours.finish() == theirs.finish() == ["a/kept two words", "a/empty (null)"] and ours.err == ""


def test_control_characters_in_another_brokers_topic_are_escaped(spawn):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        subscriber = spawn(BINARY, "sub", "-h", "127.0.0.1", "-p", port, "-t", "#", "-v", "-d", "-C", 1)
        with listener.accept()[0] as broker:
            broker.sendall(raw.packet(raw.CONNACK << 4, b"\0\0\0") + raw.publish("a\x1b[2J\nb", b"x"))
            while broker.recv(1 << 16):
                pass
    assert subscriber.finish() == [r"a\u{1b}[2J\nb x"]
    assert "< PUBLISH" in subscriber.err and "\x1b" not in subscriber.err


@pytest.mark.parametrize("qos", [0, 1])
def test_an_oversized_message_is_given_with_its_packets_size(serve_config, qos):
    plan = '[default_broker]\nplan = "p"\n[plans.p]\nmax_packet_size = "1 KiB"'
    server = serve_config(f"allow_anonymous = true\n{plan}")
    content_type = b"\x03" + raw.field("a/b")
    fitting = 2024 - len(raw.publish("t", b"x" * 1000, qos, properties=content_type))
    words = f"-t t -s -q {qos} --content-type a/b"
    assert pub(server, words, input="x" * fitting).returncode == 0
    for size in fitting + 1, 20_000:
        expected = len(raw.publish("t", b"x" * size, qos, properties=content_type))
        refused = pub(server, words, input="x" * size)
        assert refused.returncode == 1 and f"of {expected} bytes" in refused.stderr
        assert "Maximum Packet Size of 1024" in refused.stderr


def test_failures_say_why(server):
    for result, why in [
        (pub(server, "-t t -m x -u nobody -P wrong"), "0x86 Bad User Name or Password: unknown username"),
        (pub(server, "-t $SYS/x -m x -q 1"), "0x87 Not authorized: topics under $SYS"),
        (pub(server, "-t t -s", input="x" * (17 << 20)), "Maximum Packet Size"),
        (weirmq("pub", "-L", server.url("mqtts") + "/t", "-n"), "--cafile"),
        (weirmq("sub", *server.flags(), "-t", "#/a"), "0x8F Topic Filter invalid: filter 1: # must"),
        (weirmq("sub", *server.flags(), "-t", "t", "-C", 1, "-W", 0.1), "timed out with 0 of 1"),
    ]:
        assert result.returncode == 1 and why in result.stderr


@pytest.mark.parametrize(
    "words", ["-m x", "-t a/# -m x", "-t t", "-t t -n -V 311 --content-type a", "-t t -n -D publish no 1"]
)
def test_invalid_pub_arguments_exit_with_2(server, words):
    assert pub(server, words).returncode == 2


def bench(*args):
    return weirmq("bench", *args, "--seconds", 0.2, "--warmup", 0, "--publishers", 3, "--subscribers", 3)


@pytest.mark.parametrize(
    "scenario", ["pairs-q0", "pairs-q2", "durable-q1", "fanout", "fanin-shared", "large", "latency", "churn"]
)
def test_bench_reports_no_faults(server, scenario):
    result = bench(scenario, *server.flags(), "--json", "--pid", server.popen.pid)
    report = json.loads(result.stdout)
    assert (
        result.returncode == 0
        and report["delivered"] == report["sent"] * (3 if scenario == "fanout" else 1) > 0
    )


@pytest.mark.parametrize("scenario", ["suite-fanout", "suite-pairs", "suite-fanin"])
def test_bench_runs_the_suites_scenarios_at_their_rates(server, scenario):
    result = bench(scenario, *server.flags(), "--json", "--pid", server.popen.pid)
    report = json.loads(result.stdout)
    assert (result.returncode, report["protocol"], report["payload_bytes"]) == (0, "3.1.1", 16)
    assert report["delivered"] == report["sent"] * (3 if scenario == "suite-fanout" else 1) > 0
    assert None not in (report["latency_p90_us"], report["cpu_percent"])


@pytest.mark.parametrize(("flags", "resumed"), [([], 100), (["--no-resume"], 0)])
def test_bench_reconnects_devices_and_leaves_no_session(server, flags, resumed):
    result = weirmq("bench", "reconnect", *server.flags("mqtts"), "--subscribers", 100, "--json", *flags)
    report = json.loads(result.stdout)
    assert (result.returncode, report["resumed"], report["lost_sessions"]) == (0, resumed, 0)
    eventually(lambda: server.api.get("/brokers/default")["sessions"] == 0)


def test_bench_prints_a_table_over_any_transport(server, scheme):
    rows = [line.split() for line in bench(*server.flags(scheme)).stdout.splitlines()]
    assert ["Lost", "0"] in rows and ["Reordered", "0"] in rows


def test_bench_counts_a_faulty_brokers_faults(server):
    """A relay drops the subscriber's second message, repeats its third, and swaps the next two."""

    def forward(client, upstream):
        with contextlib.suppress(OSError):
            while data := client.recv(1 << 16):
                upstream.send(data)

    def corrupt(client, upstream):
        seen = 0
        held = b""
        with contextlib.suppress(OSError, EOFError):
            while True:
                data = raw.packet(*upstream.receive())
                seen += data[0] >> 4 == raw.PUBLISH
                client.sendall({2: b"", 3: data * 2, 4: b"", 5: data + held}.get(seen, data))
                held = data

    def accept(listener):
        for _ in range(2):
            ends = (listener.accept()[0], Raw(server))
            for work in (forward, corrupt):
                threading.Thread(target=work, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=(listener,), daemon=True).start()
        words = (
            f"bench pairs-q0 -h 127.0.0.1 -p {listener.getsockname()[1]} --publishers 1 --seconds 0.2 --json"
        )
        result = weirmq(*words.split())
    report = json.loads(result.stdout)
    assert (result.returncode, report["lost"], report["repeated"], report["reordered"]) == (1, 1, 1, 1)


@pytest.mark.parametrize("command", [["pub", "-t", "t", "-m", "x"], ["bench", "latency"]])
def test_the_wrong_kind_of_port_is_named_as_the_likely_cause(server, command):
    for scheme, port in itertools.product(["mqtt", "mqtts", "ws"], ["mqtt", "mqtts", "ws", "http"]):
        if scheme != port and (scheme, port) != ("ws", "http"):
            url = f"{scheme}://127.0.0.1:{server.ports[port]}"
            done = weirmq(*command, "-L", url)
            assert done.returncode == 1 and "Check the port" in done.stderr, (scheme, port, done.stderr)
