"""The connector for PostgreSQL, against a real one."""

import json
import re
import subprocess
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from harness.certificates import make_pair
from harness.connectors import Connector, Events, publish_all
from harness.peers import PEER_ENV, peer_program
from harness.raw import Raw
from harness.server import BINARY, ENV, ROOT, eventually


@pytest.fixture
def server(serve_config):
    return serve_config("allow_anonymous = true", schemes=["mqtt"])


def test_the_default_table_takes_any_payload(server, postgres):
    connector = Connector(server, type="postgres", url=postgres.url, filter="t/#")
    payloads = [b"21.5", b"", b"'); DROP TABLE mqtt_messages; --", b"\xff\xfe", b"a\0b"]
    publish_all(server, "t/é", payloads, client_id="pump")
    connector.wait_for(state="connected", delivered=5, queued=0, findings=[])
    rows = postgres.query("SELECT payload, payload_base64 FROM mqtt_messages ORDER BY id")
    assert rows == [*((text.decode(), None) for text in payloads[:3]), (None, "//4="), (None, "YQBi")]
    key, time, *rest = postgres.query("SELECT * FROM mqtt_messages")[0]
    assert (uuid.UUID(str(key)).version, rest[:4]) == (7, ["t/é", "pump", 1, False])
    assert abs(datetime.now(UTC) - time) < timedelta(minutes=5)
    shown = json.dumps(connector.get()) + server.command("export") + server.err
    assert "word" not in shown.replace("password", "")


def test_templates_fill_an_existing_table_and_what_does_not_fit_becomes_a_dead_letter(server, postgres):
    postgres.query(
        'CREATE TABLE "Odd ""name""; --" (id uuid, at timestamptz, "Room name" varchar(7), celsius real'
        " CHECK (celsius < 100), battery int, whole jsonb, raw bytea, serial bigserial, UNIQUE (at, id))"
    )
    columns = {
        "id": "${id}",
        "at": "${time}",
        "Room name": "${topic.2}",
        "celsius": "${payload/celsius}",
        "battery": "${payload/battery?}",
        "whole": "${payload}",
        "raw": "${payload}",
    }
    letters = Events(server)
    table = 'public.Odd "name"; --'
    connector = Connector(
        server, type="postgres", url=postgres.url, filter="t/#", table=table, columns=columns, paused=True
    )
    assert "no second row" in connector.test()["text"]
    good = ['{"celsius": 21.5, "battery": 80}', '{"celsius": "19"}']
    bad = {
        "not JSON": "warm",
        "no such value": "{}",
        "22P02": '{"celsius": true}',
        "23514": '{"celsius": 150}',
    }
    publish_all(server, "t/kitchen", [good[0], *bad.values()])
    publish_all(server, "t/conservatory", good[:1])
    publish_all(server, "t/hall", good[1:])
    connector.change(paused=False).wait_for(delivered=2, dead_letters=5, queued=0, dropped={"refused": 5})
    rows = postgres.query(
        'SELECT "Room name", celsius, battery, whole, raw FROM "Odd ""name""; --" ORDER BY serial'
    )
    assert rows == [
        ("kitchen", 21.5, 80, json.loads(good[0]), good[0].encode()),
        ("hall", 19, None, json.loads(good[1]), good[1].encode()),
    ]
    for letter, (words, payload) in zip(letters.take(5), [*bad.items(), ("too long", good[0])], strict=True):
        assert (letter["connector"], letter["payload"]) == ("out", payload)
        assert words in letter["reason"]
    connector.finding("dead_letters", "too long")


def test_a_conflict_in_another_key_is_not_taken_for_a_repeat(server, postgres):
    postgres.query("CREATE TABLE latest (id uuid PRIMARY KEY, topic text UNIQUE)")
    columns = {"id": "${id}", "topic": "${topic}"}
    connector = Connector(
        server, type="postgres", url=postgres.url, filter="t", table="latest", columns=columns
    )
    publish_all(server, "t", range(2))
    connector.wait_for(delivered=1, dead_letters=1)


def test_a_row_that_was_committed_without_an_answer_is_not_inserted_again(server, postgres, serve_config):
    connector = Connector(server, type="postgres", url=postgres.url, filter="t").connected()
    with postgres.connect() as blocker:
        blocker.execute("BEGIN; LOCK mqtt_messages")
        publish_all(server, "t", ["once"])
        eventually(lambda: postgres.query("SELECT 1 FROM pg_locks WHERE NOT granted"))
        server.kill()
    eventually(lambda: postgres.query("SELECT 1 FROM mqtt_messages"))
    connector.server = serve_config("allow_anonymous = true", schemes=["mqtt"])
    connector.wait_for(delivered=1, queued=0, dead_letters=0)
    assert postgres.query("SELECT payload FROM mqtt_messages") == [("once",)]


def test_a_mistake_in_the_settings_keeps_the_messages_until_it_is_mended(server, postgres):
    columns = {"valeu": "${payload}"}
    connector = Connector(
        server, type="postgres", url=postgres.url, filter="t", table="later", columns=columns
    )
    publish_all(server, "t", range(3))
    connector.finding("connector_failing", 'relation "later" does not exist')
    postgres.query("CREATE TABLE later (value int)")
    assert "valeu" in server.command("connector", "test", "out", status=1)
    connector.change(columns={"value": "${payload}"}, password="not the password")
    connector.finding("connector_failing", "password authentication failed")
    connector.wait_for(state="retrying", queued=3, dead_letters=0)
    connector.change(password=postgres.PASSWORD).wait_for(state="connected", queued=0, findings=[])
    assert postgres.query("SELECT value FROM later") == [(0,), (1,), (2,)]
    assert "would make a second row" in server.command("connector", "test", "out")


def test_a_wrong_column_type_loses_nothing_while_nobody_gets_the_dead_letters(server, postgres):
    postgres.query("CREATE TABLE typed (id bigint, value int)")
    columns = {"id": "${id}", "value": "${payload}"}
    connector = Connector(
        server, type="postgres", url=postgres.url, filter="t", table="typed", columns=columns
    )
    publish_all(server, "t", ["no number", *range(150)])
    connector.finding("connector_failing", "22P02")
    connector.wait_for(queued=151, dead_letters=0)
    connector.change(columns={"value": "${payload}"})
    connector.wait_for(state="connected", queued=0, delivered=150, dead_letters=1)
    assert postgres.query("SELECT value FROM typed") == [(number,) for number in range(150)]


def test_tls_is_verified_where_that_is_asked_for(server, postgres, tmp_path):
    def is_encrypted():
        sql = (
            "SELECT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'weirmq'"
        )
        return postgres.query(sql)

    connector = Connector(
        server, type="postgres", url=postgres.url + "?sslmode=disable", filter="t"
    ).connected()
    assert is_encrypted() == [(False,)]
    connector.change(url=postgres.url).connected()
    eventually(lambda: is_encrypted() == [(True,)])
    for change in [
        {"url": postgres.url + "?sslmode=verify-full"},
        {"ca": make_pair(tmp_path, "x")[0].read_text()},
    ]:
        connector.change(**change).finding("connector_failing", "certificate")
    connector.change(ca=postgres.authority[0].read_text()).connected()


def test_the_guide_leads_from_a_sensor_to_a_row(server, postgres, tmp_path):
    steps = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/guide-postgres.md").read_text(), re.S)
    path = f"{Path(BINARY).parent}:{Path(peer_program('initdb')).parent}:{ENV['PATH']}"
    env = {**ENV, **PEER_ENV, "PATH": path, "DATABASE_URL": postgres.url}

    def run(script):
        script = script.replace("weirmq pub", f"weirmq pub -L {server.url()}")
        return subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=env, text=True)

    run("".join(steps[:3]))
    eventually(lambda: re.search(r"kitchen +\| +21.5", run(steps[3])))
    assert Raw(server).connect().publish_qos1("sensors/hall", b"warm") == 0
    eventually(lambda: "not JSON" in server.command("connector", "show", "readings"))
