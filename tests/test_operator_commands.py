"""The commands that call the HTTP API, and backups."""

import io
import json
import os
import subprocess
import tarfile
import threading
from pathlib import Path

import pytest
from harness import raw
from harness.certificates import make_pair, make_signed_pair
from harness.raw import Raw
from harness.server import BINARY, ENV, eventually, weirmq


def run_printed_commands(printed):
    """Runs each printed publish command in a shell, and returns how many there were."""
    lines = [line for line in printed.splitlines() if line.startswith(("  weirmq pub", "  mosquitto_pub"))]
    env = {**ENV, "PATH": f"{Path(BINARY).parent}{os.pathsep}{ENV['PATH']}"}
    for line in lines:
        subprocess.run(line, shell=True, check=True, env=env, timeout=30)
    return len(lines)


@pytest.mark.parametrize(("scheme", "commands"), [("mqtt", 2), ("mqtts", 2), ("wss", 1)])
def test_creating_a_broker_prints_commands_that_work(serve_config, scheme, commands):
    server = serve_config(schemes=[scheme])
    assert (
        run_printed_commands(server.command("broker", "create", "acme", "--plan", "serverless")) == commands
    )
    odd = ["--username", "it's $(odd)", "--client-id", "a b;c", "--rule", "allow publish d/%c/+"]
    assert run_printed_commands(server.command("credential", "create", "--broker", "acme", *odd)) == commands
    assert server.api.get("/brokers/acme/usage")["items"][0]["messages_published"] == 2 * commands


def test_lan_prints_a_working_credential_once(serve):
    flags = ["--lan", "--listen", "mqtt://127.0.0.1:0"]
    server = serve(*flags)
    assert run_printed_commands(server.out) == 2 and Raw(server).try_connect() == 0x87
    [created] = server.api.get("/brokers/default/credentials")["items"]
    server.command("credential", "revoke", created["username"])
    server.stop()
    assert "Password" not in serve(*flags).out
    assert "credentials only" in server.command("serve", *flags, "--allow-anonymous", status=2)


def test_each_command_does_what_it_says(server, tmp_path):
    def run(words, *more, **options):
        is_server_wide = words.startswith(("plan", "broker list")) or "--all-brokers" in more
        broker = [] if is_server_wide else ["--broker", "acme"]
        return server.command(*words.split(), *more, *broker, **options)

    def data(words, *more):
        return json.loads(run(words, *more, "--json"))

    created = data("broker create acme --plan sandbox")
    login = {"username": created["username"], "password": created["password"]}
    assert (
        "serverless" in run("broker update --plan serverless") and data("broker show")["plan"] == "serverless"
    )
    assert "100.0 MiB" in run("plan show serverless") and "sandbox" in run("plan list")

    client = (
        Raw(server)
        .connect(created["client_id"], persistent=True, **login)
        .subscribe("t", 1)
        .subscribe("$share/g/t", 1)
    )
    assert "$share/g/t" in run("client show", created["client_id"])
    assert "disconnected" in run("client kick", created["client_id"]) and client.disconnect_code() == 0x98
    assert data("publish -t t -q 1 -r -m", "red\x1b[31m")["recipients"] == 2
    assert "red\\u{1b}[31m" in run("retained list") and data("retained delete #")["deleted"] == 1
    assert [one["queued"] for kind in ["client", "group"] for one in data(f"{kind} list")["items"]] == [1, 1]
    assert data("client purge", created["client_id"]) == data("group purge $share/g/t") == {"purged": 1}
    run("group delete $share/g/t")
    run("client delete", created["client_id"])
    assert (run("client list"), run("group list")) == ("There are no clients.\n", "There are no groups.\n")
    assert "MESSAGES PUBLISHED" in run("usage --period hour")

    run(
        "credential create -u dev --password-stdin --expires-in 1d --rule", "allow  all a b/#", input="pw\r\n"
    )
    dev = Raw(server).connect(username="dev@acme", password="pw")
    assert (dev.publish_qos1("a b/c"), dev.publish_qos1("t")) == (0x10, 0x87) and "a b/#" in run(
        "credential show dev"
    )
    assert data("credential update dev --remove rules --remove expiry")["expires_at"] is None
    assert dev.publish_qos1("t") == 0x10 and "dev@acme" in run("credential list")
    server.command("credential", "revoke", "dev@acme")
    assert dev.disconnect_code() == 0x87
    cert, key = make_signed_pair(tmp_path, "device", make_pair(tmp_path, "devices"))
    (tmp_path / "both.pem").write_text(key.read_text() + cert.read_text())
    assert len(data("credential create --certificate both.pem")["certificate_sha256"]) == 64

    for scope in [[], ["--all-brokers"]]:
        run("ban add --address 127.0.0.1 --expires-in 1h --reason testing", *scope)
        assert Raw(server).try_connect(**login) == 0x8A and "testing" in run("ban list", *scope)
        run("ban remove --address 127.0.0.1", *scope)
    for action, code in [("suspend", 0x8A), ("resume", 0), ("delete", 0x86)]:
        server.command("broker", action, "acme", stdin=subprocess.DEVNULL)
        assert Raw(server).try_connect(**login) == code
    assert [one["name"] for one in data("broker list")["items"]] == ["default"]


def test_a_long_list_is_fetched_whole(server):
    Raw(server).connect().send(b"".join(raw.publish(f"t/{n}", b"x", retain=True) for n in range(2500))).ping()
    assert len(server.command("retained", "list").splitlines()) == 2501
    assert "There are more" in server.command("retained", "list", "--limit", 1200)


def test_failures_name_their_fix(server, tmp_path):
    assert "choose from sandbox" in server.command("broker", "create", "a", "--plan", "gold", status=1)
    assert "no such broker" in server.command("client", "list", "--broker", "nope", status=1)
    assert "token is wrong" in server.command("broker", "list", "--token", "nope", status=1)
    assert "allow publish" in server.command("credential", "create", "--rule", "allow", status=2)
    assert "--token" in server.command("broker", "list", "--server", "http://server.invalid", status=1)
    assert "name the broker" in server.command("broker", "suspend", status=2)
    replace = ["credential", "update", "u", "--rule", "deny all #", "--remove", "rules"]
    assert "leave out --remove" in server.command(*replace, status=2)
    assert "cannot find" in server.command("broker", "list", "--data-dir", "no", "--token", "t", status=1)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    assert "--data-dir" in weirmq("broker", "list", cwd=elsewhere).stderr
    remote = ["broker", "list", "--server", server.url("http"), "--token", server.api.token]
    assert "default" in weirmq(*remote, cwd=elsewhere).stdout
    server.stop()
    assert "weirmq serve" in server.command("broker", "list", status=1)
    assert "cannot reach" in server.command(*remote, status=1)


def test_updating_rules_says_that_it_replaces_them(server):
    server.command("credential", "create", "-u", "dev", "--rule", "allow publish old/#")
    shown = server.command("credential", "update", "dev", "--rule", "allow subscribe new/#")
    before, now = shown.split("Now:")
    assert before.startswith("Replaced all the rules") and "old/#" in before
    assert "new/#" in now and "old/#" not in now
    assert "Replaced" not in server.command("credential", "update", "dev", "--max-in-flight", 5)
    changed = json.loads(server.command("credential", "update", "dev", "--rule", "deny all #", "--json"))
    assert changed["acl"] == [{"effect": "deny", "action": "all", "filter": "#"}]
    helps = [" ".join(weirmq("credential", verb, "--help").stdout.split()) for verb in ("update", "create")]
    assert ["replaces all the credential's rules" in text for text in helps] == [True, False]


def test_the_wrong_word_in_a_rule_is_named(server):
    for rule, expected in [
        ("allow write a/#", '"write" is not a verb: after allow comes publish, subscribe or all'),
        ("deny a/#", '"a/#" is not a verb'),
        ("permit publish a/#", '"permit" is not an effect: a rule begins with allow or deny'),
        ("publish a/#", '"publish" is not an effect'),
        ("allow", "the verb is missing"),
        ("allow publish ", "the topic filter is missing"),
        ("", "the rule is empty"),
    ]:
        for command in ["create"], ["update", "dev"]:
            assert expected in server.command("credential", *command, "--rule", rule, status=2)


def test_why_tells_a_missing_client_from_a_missing_broker(server):
    missing = server.command("why", "pump", status=1)
    assert "the device's address" in missing and "client list --all" in missing
    assert server.command("why", "pump", "--broker", "nope", status=1) == "weirmq: there is no such broker\n"
    assert "IP address" in " ".join(weirmq("why", "--help").stdout.split())


def test_bash_completes_subcommands():
    ask = 'COMP_WORDS=(weirmq broker su); COMP_CWORD=2; _weirmq weirmq su broker; echo "${COMPREPLY[@]}"'
    script = weirmq("completions", "bash").stdout + ask
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout == "suspend\n"


def test_a_backup_under_load_restores_elsewhere_with_the_old_credentials(serve, tmp_path):
    listeners = ["--listen", "mqtt://127.0.0.1:0", "--listen", "mqtts://127.0.0.1:0", "--max-disk", "64 MiB"]
    server = serve(*listeners)
    login = server.api.broker("acme")
    revoked = server.api.credential("acme", password="chosen")
    server.api.post("/server/bans", client_id="banned")
    Raw(server).connect("away", persistent=True, **login).subscribe("numbers", 1).close()
    acknowledged = []
    done = threading.Event()

    def load():
        # The retained message is replaced all the time, which keeps log compaction busy.
        writer = Raw(server).connect(**login)
        while not done.is_set():
            writer.publish_qos1("churn", b"x" * 200_000, retain=True)
            assert writer.publish_qos1("numbers", str(len(acknowledged)).encode()) == 0
            acknowledged.append(True)

    thread = threading.Thread(target=load)
    thread.start()
    before = eventually(lambda: len(acknowledged) > 100 and len(acknowledged))
    assert "verified" in server.command("backup", "all.tar")
    done.set()
    thread.join()
    server.command("credential", "revoke", revoked["username"])

    output = server.command("restore", "all.tar", "--data-dir", "copy")
    assert "delivered again" in output and "revoked since work again" in output
    copy = serve(*listeners, "--data-dir", "copy", "--workers", 3)
    assert (copy.ca.read_text(), copy.api.token) == (server.ca.read_text(), server.api.token)
    assert copy.api.get("/brokers/acme/usage")["items"][0]["messages_published"] >= before
    count = copy.api.get("/brokers/acme/clients/away")["queued"]
    reader = Raw(copy, "mqtts").connect("away", persistent=True, **login)
    assert count >= before and [int(reader.message()[1]) for _ in range(count)] == list(range(count))
    assert (Raw(copy).try_connect(**revoked), Raw(copy).try_connect("banned", **login)) == (0, 0x8A)
    assert "is not empty" in server.command("restore", "all.tar", "--data-dir", "copy", status=1)


def test_restore_writes_nothing_from_a_bad_backup(server, tmp_path):
    Raw(server).connect().publish_qos1("t", b"needle", retain=True)
    server.command("backup", "good.tar")
    good = (tmp_path / "good.tar").read_bytes()
    escape = io.BytesIO()
    with tarfile.open(fileobj=escape, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("log/../../escaped"))
    for content, expected_error in [
        (good.replace(b"needle", b"noodle"), "does not match the manifest"),
        (good[: len(good) // 2], "cut short"),
        (b"", "no manifest"),
        (b"hello\n" * 1000, "not a whole, uncompressed tar"),
        (escape.getvalue()[:512] + good, "does not belong"),
        (good.replace(b'"format": 2', b'"format": 9'), "newer WeirMQ"),
    ]:
        (tmp_path / "bad.tar").write_bytes(content)
        assert expected_error in server.command("restore", "bad.tar", "--data-dir", "copy", status=1)
        assert not (tmp_path / "copy").exists() and not (tmp_path / "escaped").exists()


def test_common_mistakes_are_named(server, tmp_path):
    assert "'$share/GROUP/FILTER'" in weirmq("group", "show", "g").stderr
    other = tmp_path / "other"
    assert "no such directory" in weirmq("client", "list", "--data-dir", other).stderr
    other.mkdir()
    assert "has stopped, or is still starting" in weirmq("client", "list", "--data-dir", other).stderr
    (other / "admin-token").write_text("x" * 43)
    url = f"http://127.0.0.1:{server.ports['http']}"
    assert f"read from {other}" in weirmq("client", "list", "--data-dir", other, "--server", url).stderr
