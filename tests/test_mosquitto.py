"""mosquitto-clients over every transport. Before 2.1 they have no WebSocket, so a tunnel adds it."""

import pytest
from harness.tunnel import Tunnel


@pytest.fixture
def mosquitto(server, scheme, spawn):
    tunnel = Tunnel(server, scheme) if scheme.startswith("ws") else None
    flags = ["-h", "127.0.0.1", "-p", tunnel.port if tunnel else server.ports[scheme], "-V", "5", "-q", "1"]
    flags += ["--cafile", server.ca] if scheme == "mqtts" else []
    yield lambda tool, words, **kwargs: spawn(
        "stdbuf", "-oL", f"mosquitto_{tool}", *flags, *words.split(), **kwargs
    )
    if tunnel:
        tunnel.close()


def listen(mosquitto, words, form="%p"):
    return mosquitto("sub", f"-d -F got:{form} {words}").wait_for("received SUBACK")


def received_lines(subscriber):
    return [line.removeprefix("got:") for line in subscriber.finish() if line.startswith("got:")]


def test_a_backlog_drains_through_a_window_of_five(mosquitto, tmp_path):
    numbers = [str(number) for number in range(200)]
    (tmp_path / "lines").write_text("\n".join(numbers) + "\n")
    mosquitto("sub", "-i device -c -x 600 -t commands -E").finish()
    with (tmp_path / "lines").open() as lines:
        mosquitto("pub", "-t commands -l", stdin=lines).finish()
    assert (
        mosquitto("sub", "-i device -c -x 600 -t commands -C 200 -D connect receive-maximum 5").finish()
        == numbers
    )


def test_two_workers_share_six_messages(mosquitto):
    workers = [listen(mosquitto, "-t $share/workers/jobs -C 3") for _ in range(2)]
    for job in "123456":
        mosquitto("pub", f"-i shell -t jobs -m {job}").finish()
    assert [received_lines(worker) for worker in workers] == [["1", "3", "5"], ["2", "4", "6"]]


def test_a_request_gets_its_response(mosquitto):
    device = listen(mosquitto, "-t ask -C 1", "%R,%P")
    caller = mosquitto("rr", "-t ask -e answers/7 -m status -D publish user-property trace a")
    assert received_lines(device) == ["answers/7,trace:a"]
    mosquitto("pub", "-t answers/7 -m up").finish()
    assert caller.finish() == ["up"]


def test_retain_as_published(mosquitto):
    """The only one of the three subscription options that mosquitto_sub 2.0 has a flag for."""
    subscribers = [
        listen(mosquitto, f"-t config -C 1 {flag}", "%r") for flag in ("--retain-as-published", "")
    ]
    mosquitto("pub", "-t config -m fresh -r").finish()
    assert [received_lines(subscriber) for subscriber in subscribers] == [["1"], ["0"]]
