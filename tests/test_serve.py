"""Starting, configuring, reloading and stopping."""

import http.client
import socket

import pytest
from harness import raw
from harness.certificates import make_pair, openssl
from harness.raw import Raw
from harness.server import SCHEMES, weirmq

LISTENER = '[[listeners]]\nurl = "mqtt://127.0.0.1:0"\n'


def connack(server, **fields):
    return Raw(server).send(raw.connect(**fields)).expect(raw.CONNACK)[1]


def test_healthz_is_open(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.ports["http"])
    connection.request("GET", "/healthz")
    assert connection.getresponse().status == 200


def test_named_listeners_refuse_anonymous_clients_unless_told(serve):
    closed = serve("--listen", "mqtt://127.0.0.1:0")
    assert connack(closed) == 0x87 and "--allow-anonymous" in closed.out
    closed.stop()
    opened = serve("--listen", "mqtt://127.0.0.1:0", "--allow-anonymous")
    assert [connack(opened), connack(opened, username=""), connack(opened, username="someone")] == [
        0,
        0,
        0x86,
    ]


def test_flags_override_variables_which_override_the_file(serve, tmp_path):
    (tmp_path / "c.toml").write_bytes(
        b"\xef\xbb\xbf" + f"  workers = 3 \n{LISTENER}".replace("\n", "\r\n").encode()
    )
    for flags, env, workers in [
        ((), {}, 3),
        ((), {"WEIRMQ_WORKERS": "4"}, 4),
        (("--workers", 5), {"WEIRMQ_WORKERS": "4"}, 5),
    ]:
        server = serve("--config", "c.toml", *flags, env=env)
        assert f"with {workers} workers" in server.out
        server.stop()


def test_sigterm_tells_every_client_and_exits_with_0(server):
    clients = [Raw(server, scheme).connect() for scheme in SCHEMES]
    server.popen.terminate()
    assert [client.expect(raw.DISCONNECT)[0] for client in clients] == [0x8B] * 4
    server.finish()


def test_sighup_reloads_the_whole_file_or_nothing(serve, tmp_path):
    config = tmp_path / "c.toml"
    opened = LISTENER + 'anonymous = "default"\n'
    config.write_text(opened)
    server = serve("--config", config)
    client = Raw(server).connect()
    for text, expected_error in [
        (LISTENER + "colour = 1\n", "c.toml:3"),
        ("workers = 77\n" + LISTENER, "needs a restart"),
    ]:
        config.write_text(text)
        assert expected_error in server.reload()
        assert connack(server) == 0
    config.write_text(LISTENER)
    assert "reloaded the configuration" in server.reload()
    assert connack(server) == 0x87
    client.ping()


@pytest.mark.parametrize(
    ("text", "line", "fix"),
    [
        ("\nwokers = 2\n", 2, "`workers`"),
        ("workers = 0\n", 1, "from 1 to 128"),
        ('allow_anonymous = "yes"\n', 1, "expected a boolean"),
        ('[http]\nlisten = "8080"\n', 2, "like 127.0.0.1:8080"),
        ('[listeners]\nurl = "mqtt://127.0.0.1:1"\n', 1, "[["),
        ('[[listeners]]\nurl = "tcp://127.0.0.1:1"\n', 2, "mqtt://"),
        ("[[listeners]]\nurl = mqtt://127.0.0.1:1\n", 2, "quoted"),
        ('[[listeners]]\nurl = "mqtts://127.0.0.1:1"\ncert = "c.pem"\n', 2, "both `cert` and `key`"),
        (LISTENER + 'cert = "c.pem"\nkey = "k.pem"\n', 2, "use mqtts://"),
        (LISTENER + "anonymous = true\n", 3, '"default"'),
        (LISTENER + 'anonymous = "No Where"\n', 3, "a-z, 0-9 and -"),
        (LISTENER + 'client_ca = "ca.pem"\n', 2, "use mqtts://"),
        (LISTENER + 'trusted_proxies = ["10.0.0.0/33"]\n', 3, "10.0.0.0/8"),
        ('[http]\ncert = "c.pem"\n', 2, "both `cert` and `key`"),
        ('[default_broker]\nplan = "gold"\n', 2, "choose from sandbox, serverless, unlimited"),
        ("[plans.Gold]\n", 1, "a-z, 0-9 and -"),
        ("[plans.a]\n\nmax_conections = 1\n", 3, "`max_connections`"),
        ("[plans.a]\nmax_connections = -1\n", 2, "from 0 up"),
        ("[plans.a]\nmax_qos = 3\n", 2, "from 0 to 2"),
        ("[plans.a]\nreceive_maximum = 0\n", 2, "from 1 to 65535"),
        ('[plans.a]\nmax_packet_size = "1 GiB"\n', 2, "at most 256 MiB"),
        ('[plans.a]\nmax_session_expiry = "soon"\n', 2, '"30m"'),
        ('[plans.a]\nqueue_full = "drop"\n', 2, "`drop-oldest`"),
        ('[plans.a]\nretain = "no"\n', 2, "boolean"),
        ("[per_address]\nunauthenticated_sockets = 0\n", 2, "from 1 up"),
    ],
)
def test_a_mistake_in_the_file_names_its_line_and_fix(tmp_path, text, line, fix):
    (tmp_path / "c.toml").write_text(text)
    for command in ("check", "serve"):
        result = weirmq(command, "--config", "c.toml", cwd=tmp_path)
        assert result.returncode == 1 and len(result.stderr.splitlines()) == 1
        assert f"c.toml:{line}: " in result.stderr and fix in result.stderr


def test_a_bad_key_is_named_with_its_fix(tmp_path):
    (cert, key) = make_pair(tmp_path, "good")
    (_, other_key) = make_pair(tmp_path, "other")
    config = tmp_path / "c.toml"
    tried = tmp_path / "tried.pem"
    config.write_text('[[listeners]]\nurl = "mqtts://127.0.0.1:0"\ncert = "good.crt"\nkey = "tried.pem"\n')
    for content, fix in [
        (None, "Check the path"),
        (cert.read_bytes(), "holds no private key"),
        (other_key.read_bytes(), "matching pair"),
        (openssl("pkey -outform DER -in", key), "convert it"),
        (openssl("pkey -aes128 -passout pass:secret -in", key), "passphrase"),
    ]:
        if content:
            tried.write_bytes(content)
        for command in (["check"], ["serve", "--http", "127.0.0.1:0", "--data-dir", tmp_path / "data"]):
            result = weirmq(*command, "--config", config)
            assert result.returncode == 1 and str(tried) in result.stderr and fix in result.stderr
    tried.write_bytes(key.read_bytes())
    assert "is valid" in weirmq("check", "--config", config).stdout


def test_a_port_in_use_is_named_with_its_fix(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        for mqtt, web, flag in [(address, "127.0.0.1:0", "--listen"), ("127.0.0.1:0", address, "--http")]:
            result = weirmq("serve", "--listen", f"mqtt://{mqtt}", "--http", web, cwd=tmp_path)
            assert (
                result.returncode == 1
                and address in result.stderr
                and f"another port with {flag}" in result.stderr
            )


@pytest.mark.parametrize(
    "args", [["serve", "--workers", "many"], ["serve", "--listen", "1883"], ["check"], ["sevre"]]
)
def test_invalid_arguments_exit_with_2(args, tmp_path):
    assert weirmq(*args, cwd=tmp_path).returncode == 2
