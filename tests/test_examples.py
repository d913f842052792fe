"""Every program in examples/, run as a user runs it."""

import json
import os
import re
import socket
import sys

import pytest
from harness.server import BINARY, ROOT, eventually, weirmq

LANGUAGES = {"shell": ([], "sh"), "python": ([sys.executable], "py"), "node": (["node"], "js")}
EXAMPLES = ["expiring_command", "request_response", "shared_jobs", "slow_device", "subscription_options"]


@pytest.fixture
def sandbox(serve, tmp_path):
    config = tmp_path / "sandbox.toml"
    config.write_text('[[listeners]]\nurl = "mqtt://127.0.0.1:0"\nanonymous = "sandbox"\n')
    return serve("--config", config)


@pytest.fixture(params=LANGUAGES)
def language(request):
    return request.param


@pytest.fixture
def start(language, spawn, tmp_path):
    interpreter, suffix = LANGUAGES[language]
    (tmp_path / "weirmq").symlink_to(os.path.abspath(BINARY))
    env = {"MQTT_HOST": "127.0.0.1", "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}

    def start(name, port):
        program = ROOT / "examples" / language / f"{name}.{suffix}"
        return spawn(*interpreter, program, env={**env, "MQTT_PORT": str(port)})

    return start


@pytest.fixture
def run(sandbox, start, spawn):
    """Runs an example and returns its lines, after checking that it leaves nothing behind."""

    def publish(topic):
        return weirmq("pub", *sandbox.flags(), "-d", "-q", 1, "-t", topic, "-m", "probe", check=True).stderr

    def watch():
        return spawn(BINARY, "sub", *sandbox.flags(), "-d", "--json", "-q", 1, "-t", "#").wait_for("SUBACK")

    def topics_seen(watcher):
        publish("the/end")
        eventually(lambda: "the/end" in watcher.out)
        watcher.kill()
        return {json.loads(line)["topic"] for line in watcher.out.splitlines()} - {"the/end"}

    def run(name):
        watcher = watch()
        example = start(name, sandbox.port)
        lines = example.finish()
        assert example.err == ""

        topics = topics_seen(watcher)
        (prefix,) = {topic.split("/")[0] for topic in topics}
        assert re.fullmatch("example-[0-9a-f]{12}", prefix)
        assert not topics_seen(watch()), "retained messages were left"
        # A session that was left would still be subscribed.
        eventually(lambda: all("No matching subscribers" in publish(topic) for topic in topics))
        return lines

    return run


def test_slow_device(run, language):
    first, *lines = run("slow_device")
    assert first == "sent 30 commands before the device finished one"
    if language == "shell":
        outcomes = ["was unacknowledged"] * 5 + ["waited at the broker"] * 25
        assert lines == [f"command {number} {outcome}" for number, outcome in enumerate(outcomes, 1)]
    else:
        done = [re.fullmatch(r"command (\d+) done, (\d+) unacknowledged", line) for line in lines]
        assert [int(line[1]) for line in done] == list(range(1, 31))
        assert max(int(line[2]) for line in done) == 5


def test_shared_jobs(run):
    shares = {"A": (1, 3, 5), "B": (2, 4, 6)}
    assert run("shared_jobs") == [f"worker {name} got job {job}" for name in shares for job in shares[name]]


def test_expiring_command(run):
    *before, last = run("expiring_command")
    assert before == [
        "the device is offline",
        "sent 'unlock the door', good for 1 s",
        "sent 'report the battery', good for 60 s",
    ]
    got = re.fullmatch(r"the device is back and got 'report the battery', with (\d+) s left", last)
    assert got and int(got[1]) < 60, last


def test_request_response(run):
    assert run("request_response") == [
        "sensor got 'temperature?' with unit:celsius",
        "caller got '21.5' for request-1 with room:kitchen",
    ]


def test_subscription_options(run):
    assert run("subscription_options") == [
        "chat: 'hello from the office', retain flag 0",
        "alarm: 'new smoke', retain flag 0",
        "config: 'brightness 70', retain flag 1",
    ]


def test_a_missing_broker_is_a_clear_error(start):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        port = not_listening.getsockname()[1]
        for example in [start(name, port) for name in EXAMPLES]:
            assert example.finish(status=1) == []
            assert example.err.splitlines()[-1].startswith(f"Cannot connect to 127.0.0.1:{port}")


def test_no_example_goes_untested(language):
    programs = (ROOT / "examples" / language).glob(f"*.{LANGUAGES[language][1]}")
    assert {program.stem for program in programs} == {"common", *EXAMPLES}
