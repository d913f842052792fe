"""What `weirmq repair` says of each kind of damage, against what is really lost."""

import random
import re

import pytest
from harness.raw import Raw
from harness.server import weirmq

FLAGS = ("--listen", "mqtt://127.0.0.1:0", "--allow-anonymous", "--max-disk", "8 MiB")
SEGMENT_HEADER_BYTES = 28


def fill(server, count):
    """Each message is retained, and queued for a session."""
    Raw(server).connect("away", persistent=True).subscribe("#", 1).close()
    writer = Raw(server).connect()
    for number in range(count):
        assert writer.publish_qos1(f"shelf/{number}", b"x" * 10_000, retain=True) == 0


def segments(server):
    found = sorted((server.data / "log").glob("*.log"))
    return [path for path in found if path.stat().st_size > SEGMENT_HEADER_BYTES]


def record_starts(content):
    log_id = content[16:24]
    return [found.start() for found in re.finditer(re.escape(log_id), content)][1:]


def overwrite(content, at, new):
    return content[:at] + new + content[at + len(new) :]


# Each gives a segment's new content, or None to delete it, and what the report calls that.
DAMAGE = {
    "flipped bit": (lambda old: overwrite(old, 15_000, b"y"), "are unreadable"),
    "zeroed records": (lambda old: overwrite(old, 15_000, bytes(40_000)), "are unreadable"),
    "zeroed entries": (lambda old: overwrite(old, record_starts(old)[5], bytes(2000)), "are unreadable"),
    "random bytes": (lambda old: overwrite(old, 15_000, random.Random(1).randbytes(40_000)), "unreadable"),
    "cut within a record": (lambda old: old[: len(old) // 2], "cut short"),
    "cut between records": (lambda old: old[: record_starts(old)[5]], "cut short"),
    "cut after the header": (lambda old: old[:SEGMENT_HEADER_BYTES], "cut short"),
    "cut within the header": (lambda old: old[:10], "whole file is unreadable"),
    "emptied": (lambda old: b"", "whole file is unreadable"),
    "all zeros": (lambda old: bytes(len(old)), "whole file is unreadable"),
    "deleted": (lambda old: None, "is missing"),
    "header only": (lambda old: overwrite(old, 0, b"?"), "loses nothing"),
}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize(("count", "index"), [(20, 0), (70, 0), (70, 1), (70, -1)])
def test_the_report_is_true_of_what_is_lost(serve, kind, count, index):
    server = serve(*FLAGS)
    fill(server, count)
    server.stop()
    assert len(segments(server)) == (1 if count == 20 else 3)
    segment = segments(server)[index]
    change, name = DAMAGE[kind]
    if (content := change(segment.read_bytes())) is None:
        segment.unlink()
    else:
        segment.write_bytes(content)
    report = server.command("repair")
    assert re.search(f"{segment.name}: .*{name}", report), report

    server = serve(*FLAGS)
    retained = server.api.get("/brokers/default")["retained_messages"]
    sessions = server.api.get("/brokers/default/clients")["items"]
    queued = sum(session["queued"] for session in sessions)
    assert (retained == queued == count) == (kind == "header only")
    assert f"Messages lost: {'none' if kind == 'header only' else 'unknown'}." in report
    # Every other count of messages in it is exact.
    counts = [int(number) for number in re.findall(r"(\d+) (?:readable |retained )?messages", report)]
    orphaned = [retained] if retained and not sessions else []
    assert counts == [*orphaned, queued, retained] and f"\n{len(sessions)} sessions" in report


def test_every_missing_segment_is_named(serve):
    server = serve(*FLAGS)
    fill(server, 70)
    server.stop()
    gone = segments(server)[1:]
    for path in gone:
        path.unlink()
    assert re.findall(r"(\d+\.log): the file is missing", server.command("repair")) == [p.name for p in gone]


def test_a_cut_that_passes_for_a_crash_is_not_called_harmless(serve):
    server = serve(*FLAGS)
    fill(server, 20)
    server.kill()
    (segment,) = segments(server)
    cut = segment.read_bytes()[:105_000]
    segment.write_bytes(cut)
    report = server.command("repair")
    assert "messages lost is unknown" in report and "No damage" not in report and segment.read_bytes() == cut
    assert serve(*FLAGS).api.get("/brokers/default")["retained_messages"] == 10


def test_a_second_repair_finds_nothing(serve):
    server = serve(*FLAGS)
    fill(server, 70)
    server.stop()
    segments(server)[1].unlink()
    server.command("repair")
    assert "No damage was found" in weirmq("repair", "--data-dir", server.data).stdout
