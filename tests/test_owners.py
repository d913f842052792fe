"""What root writes in the data directory of a server that runs as another user."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from harness.raw import Raw
from harness.server import weirmq

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")

USER, GROUP = 61883, 61884
AS_USER = ("setpriv", f"--reuid={USER}", f"--regid={GROUP}", "--clear-groups")
FLAGS = ("--listen", "mqtt://127.0.0.1:0", "--listen", "mqtts://127.0.0.1:0", "--allow-anonymous")


@pytest.fixture
def base():
    """Like /var/lib, it is root's and open to all. The folders above `tmp_path` are closed to others."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture
def data(base):
    """An empty data directory, as the package makes it."""
    (base / "weirmq").mkdir()
    os.chown(base / "weirmq", USER, GROUP)
    return base / "weirmq"


@pytest.fixture
def serve_as_user(serve):
    def start(data):
        server = serve(*FLAGS, "--data-dir", str(data), wrapper=AS_USER)
        assert server.status("Uid") == USER and server.status("CapEff") == 0
        return server

    return start


@pytest.fixture
def backup(serve, tmp_path):
    server = serve(*FLAGS)
    Raw(server).connect().publish_qos1("kept", b"needle", retain=True)
    server.command("backup", "all.tar")
    server.stop()
    return tmp_path / "all.tar"


def owners(folder):
    return {(path.lstat().st_uid, path.lstat().st_gid) for path in [folder, *folder.rglob("*")]}


def retained(server):
    return Raw(server, "mqtts").connect().subscribe("kept").message()[1]


def damage(data):
    (segment,) = (data / "log").iterdir()
    segment.write_bytes(b"\xff" + segment.read_bytes()[1:])
    return segment


@pytest.mark.parametrize("place", ["existing", "new, inside", "behind a link"])
def test_the_service_starts_from_what_root_has_restored(backup, base, data, serve_as_user, place):
    # With DynamicUser=, systemd makes the state directory a link.
    (base / "link").symlink_to(data)
    target = {"existing": data, "new, inside": data / "a/b", "behind a link": base / "link"}[place]
    done = weirmq("restore", backup, "--data-dir", target, umask=0o077)
    assert done.returncode == 0 and "chown" not in done.stderr
    assert owners(data) == {(USER, GROUP)} and owners(base) == {(USER, GROUP), (0, 0)}
    modes = [(target / name).stat().st_mode & 0o777 for name in ("admin-token", "tls", "tls/ca.pem")]
    assert modes == [0o600, 0o755, 0o644]
    assert retained(serve_as_user(target)) == b"needle"


def test_a_restore_that_finds_no_owner_says_how_to_give_one(backup, base):
    done = weirmq("restore", backup, "--data-dir", base / "new")
    assert f"chown -R USER: {base}/new" in done.stderr
    # systemd changes the owners in a state directory only if that of the directory itself is wrong.
    assert owners(base / "new") == {(0, 0)}


@pytest.mark.parametrize("is_log_gone", [False, True])
def test_the_service_starts_from_what_root_has_repaired(data, serve_as_user, is_log_gone):
    serve_as_user(data).stop()
    damage(data)
    if is_log_gone:
        shutil.rmtree(data / "log")
        for name in "lock", "reserve":
            (data / name).unlink()
    assert "Damage found" in weirmq("repair", "--data-dir", data).stdout
    assert owners(data) == {(USER, GROUP)}
    assert Raw(serve_as_user(data)).connect().publish_qos1("t", retain=True) == 0x10


def test_the_service_starts_after_root_has_run_a_server_in_its_directory(data, serve, serve_as_user):
    server = serve(*FLAGS, "--data-dir", str(data), "--max-disk", "8 MiB")
    writer = Raw(server).connect()
    for number in range(10):
        writer.publish_qos1(f"large/{number}", b"x" * 100_000, retain=True)
    writer.publish_qos1("kept", b"needle", retain=True)
    server.stop()
    assert len(list((data / "log").iterdir())) > 1 and owners(data) == {(USER, GROUP)}
    serve(*FLAGS, "--data-dir", str(data)).kill()
    assert (data / "local-url").stat().st_uid == USER
    assert retained(serve_as_user(data)) == b"needle"


def test_a_node_of_roots_leaves_working_copies_that_the_service_can_delete(data, serve, make_cluster):
    cluster = make_cluster()
    flags = [*FLAGS, "--cluster", cluster.url, "--cluster-monitor", cluster.nats.monitor]
    serve(*flags, "--data-dir", str(data)).kill()
    folders = [path for path in data.rglob("*") if path.is_dir()]
    assert len(folders) > 3 and {path.stat().st_uid for path in folders} == {USER}
    node = serve(*flags, "--data-dir", str(data), wrapper=AS_USER)
    assert Raw(node, "mqtts").connect().publish_qos1("t", retain=True) == 0x10


def test_a_backup_stays_roots_own(data, serve_as_user):
    serve_as_user(data)
    assert weirmq("backup", data / "all.tar", "--data-dir", data).returncode == 0
    assert (data / "all.tar").stat().st_uid == 0


@pytest.mark.parametrize("name", ["lock", "damaged", "segment", "hard link", "dangling"])
def test_root_follows_no_link_in_the_services_directory(base, data, serve_as_user, name):
    serve_as_user(data).stop()
    segment = damage(data)
    (outside := base / "outside").mkdir()
    (secret := outside / "secret").write_text("only for root")
    link, target = {
        "lock": (data / "lock", secret),
        "damaged": (data / "damaged", outside),
        "segment": (segment, secret),
        "hard link": (segment, secret),
        "dangling": (data / "lock", outside / "new"),
    }[name]
    link.unlink(missing_ok=True)
    (link.hardlink_to if name == "hard link" else link.symlink_to)(target)
    done = weirmq("repair", "--data-dir", data)
    assert done.returncode == 1 and f"{link.name} is a link" in done.stderr and "sudo -u" in done.stderr
    assert owners(outside) == {(0, 0)} and list(outside.iterdir()) == [secret]
    assert secret.read_text() == "only for root"
