"""Flags such as --broker, in each place and on commands that have no use for them."""

import json

import pytest
from harness.server import BINARY, weirmq


def test_global_flags_work_before_between_and_after_the_command(server, tmp_path):
    username = server.api.broker("acme")["username"]
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (config := tmp_path / "c.toml").write_text(f'data_dir = "{server.data}"')
    for flags in [
        ["--server", server.url("http"), "--token", server.api.token, "--broker", "acme", "--json"],
        [f"--data-dir={server.data}", "--json", "--broker=acme"],
        ["-c", config, "-bacme", "--json"],
        ["--json", "--config", config, "-b=acme"],
    ]:
        for words in [
            [*flags, "credential", "list"],
            ["credential", *flags, "list"],
            ["credential", "list", *flags],
            [*flags[:-1], "credential", flags[-1], "list", "--limit", 1],
        ]:
            done = weirmq(*words, cwd=elsewhere)
            assert done.returncode == 0, (words, done.stderr)
            assert [one["username"] for one in json.loads(done.stdout)["items"]] == [username]


def test_a_value_that_is_also_a_command_or_a_flag_stays_a_value(server):
    server.api.broker("client")
    assert server.command("--broker", "client", "client", "list") == "There are no clients.\n"
    server.command("--broker", "client", "publish", "-t", "t", "-r", "-m", "--json")
    assert server.api.get("/brokers/client/retained")["items"][0]["payload"] == "--json"


def test_global_flags_reach_the_commands_that_do_not_call_the_api(spawn, tmp_path):
    (tmp_path / "c.toml").write_text('[[listeners]]\nurl = "mqtt://127.0.0.1:0"\nanonymous = "default"')
    assert "is valid" in weirmq("-c", "c.toml", "check", cwd=tmp_path).stdout
    server = spawn(BINARY, "--data-dir", "d", "--config", "c.toml", "serve", "--http", "127.0.0.1:0")
    url = next(word for word in server.wait_for("Ready.").out.split() if word.startswith("mqtt://"))
    weirmq("pub", "-L", url, "-t", "t", "-m", "x", "-r", "-q", 1, check=True)
    assert json.loads(weirmq("--json", "sub", "-L", url, "-t", "t", "-C", 1).stdout)["payload"] == "x"
    weirmq("--data-dir", "d", "backup", "all.tar", cwd=tmp_path, check=True)
    weirmq("--data-dir", "copy", "restore", "all.tar", cwd=tmp_path, check=True)
    assert "No damage was found" in weirmq("--data-dir", "copy", "repair", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("flag", "command"),
    [
        ("--token t", "pub -L {mqtt} -t t -n"),
        ("--server {http}", "sub -L {mqtt} -t t -E"),
        ("--config c.toml", "sub -L {mqtt} -t t -i me -E"),
        ("--json", "repair"),
        ("--data-dir d", "openapi"),
        ("--data-dir d", "restore all.tar --cluster nats://127.0.0.1:{port}"),
        ("--cafile ca.pem", "client list"),
        ("--broker default", "status"),
        ("--broker default", "backup all.tar"),
        ("--broker default", "account list"),
        ("--broker default", "plan list"),
        ("--broker default", "cluster status"),
        ("--broker default", "broker list"),
        ("--broker default", "ban list --all-brokers"),
    ],
)
def test_a_flag_that_does_not_apply_is_refused(server, flag, command):
    for line in f"{flag} {command}", f"{command} {flag}":
        words = line.format(mqtt=server.url(), http=server.url("http"), port=server.port).split()
        assert f"{flag.split()[0]} does not apply" in server.command(*words, status=2)


def test_other_mistakes_with_global_flags_are_named(server):
    for line, expected in [
        # In `sub` itself, -c keeps the session.
        (f"-c c.toml sub -L {server.url()} -t t -i me -E", "--config does not apply to `weirmq sub`"),
        ("--broker a client list --broker b", "cannot be used multiple times"),
        ("--broker a broker delete default", "two different brokers"),
        ("--broker --json client list", "a value is required for '--broker"),
        ("--json clients", "unrecognized subcommand 'clients'"),
        ("--json", "requires a subcommand"),
        ("--jsno client list", "unexpected argument '--jsno'"),
    ]:
        assert expected in server.command(*line.split(), status=2)


def test_a_variable_that_does_not_apply_is_no_mistake(server):
    assert "sandbox" in server.command("plan", "list", env={"WEIRMQ_BROKER": "acme"})
    server.command("pub", *server.flags(), "-t", "t", "-n", env={"WEIRMQ_SERVER": "not a URL"})


def test_help_lists_a_global_flag_where_it_applies():
    shows = ["--broker" in weirmq(*words.split(), "--help").stdout for words in ["", "why", "plan list"]]
    assert shows == [True, True, False]
