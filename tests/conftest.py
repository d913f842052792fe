import pytest
from harness.accounts import Browser
from harness.acme import Pebble
from harness.cluster import Cluster, InitializedNats, Nats
from harness.far_sides import Mosquitto, Postgres
from harness.mailbox import Mailbox
from harness.old_broker import OldBroker
from harness.paho import Paho
from harness.receiver import Receiver
from harness.server import SCHEMES, Process, Server

EVERY_TRANSPORT = [word for scheme in SCHEMES for word in ("--listen", f"{scheme}://127.0.0.1:0")]


@pytest.fixture
def processes():
    """Every process that a test starts. They are killed when it ends."""
    running = []
    yield running
    for process in running:
        process.kill()
    assert not [process.err for process in running if "panicked" in process.err]


@pytest.fixture
def spawn(tmp_path, processes):
    def start(*command, **kwargs):
        processes.append(Process(tmp_path, command, **kwargs))
        return processes[-1]

    return start


@pytest.fixture
def serve(tmp_path, processes):
    """Starts a server with these flags, or else with every transport open to anonymous clients."""

    def start(*args, http="127.0.0.1:0", **kwargs):
        args = args or (*EVERY_TRANSPORT, "--allow-anonymous", "--workers", 2)
        processes.append(Server(tmp_path, [*args, *(["--http", http] if http else [])], **kwargs))
        return processes[-1].ready()

    return start


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def serve_config(serve, tmp_path):
    """Starts a server with two workers from `c.toml`, which holds `text` and one listener for each of
    `schemes`. `listener` is added to each listener's table."""

    def start(text="", listener="", schemes=SCHEMES, **kwargs):
        tables = [f'[[listeners]]\nurl = "{scheme}://127.0.0.1:0"\n{listener}\n' for scheme in schemes]
        (tmp_path / "c.toml").write_text("\n".join([text, *tables]))
        return serve("--config", "c.toml", "--workers", 2, **kwargs)

    return start


@pytest.fixture
def ada(server):
    """A browser that has signed up, for modules whose `server` allows that."""
    return Browser(server).sign_up("ada")


@pytest.fixture
def make_cluster(tmp_path, processes):
    """Starts this many NATS servers, and no node yet. Several get the configuration of `weirmq cluster init`,
    unless the test has settings of its own."""

    def start(count=1, extra="", jetstream=""):
        kind = InitializedNats if count > 1 and not extra else Nats
        nats = kind(tmp_path, processes, count, extra, jetstream).start()
        return Cluster(nats.folder / "nodes", processes, nats.wait_until_formed() if count > 1 else nats)

    return start


@pytest.fixture
def receiver():
    started = Receiver()
    yield started
    started.close()


@pytest.fixture
def mailbox(tmp_path):
    """It has not been started."""
    made = Mailbox(tmp_path)
    yield made
    made.close()


@pytest.fixture
def pebble(spawn, tmp_path):
    return Pebble(spawn, tmp_path).start()


@pytest.fixture
def start_mosquitto(spawn, tmp_path):
    return lambda *args, **kwargs: Mosquitto(spawn, tmp_path, *args, **kwargs)


@pytest.fixture
def old(tmp_path, spawn, serve):
    return OldBroker(tmp_path, spawn, serve)


@pytest.fixture(scope="session")
def shared_postgres():
    started = Postgres()
    yield started
    started.close()


@pytest.fixture
def postgres(shared_postgres):
    """It is running, and has no tables."""
    shared_postgres.start()
    shared_postgres.query("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return shared_postgres


@pytest.fixture(params=SCHEMES)
def scheme(request):
    return request.param


@pytest.fixture
def paho():
    clients = []

    def connect(*args, **kwargs):
        clients.append(Paho(*args, **kwargs))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()
