import pytest
from harness.cluster import Cluster, Nats
from harness.paho import Paho
from harness.server import SCHEMES, Process, Server

EVERY_TRANSPORT = [word for scheme in SCHEMES for word in ("--listen", f"{scheme}://127.0.0.1:0")]


@pytest.fixture
def started():
    """Every process that a test starts. They are killed when it ends."""
    processes = []
    yield processes
    for process in processes:
        process.kill()
    assert not [process.err for process in processes if "panicked" in process.err]


@pytest.fixture
def spawn(tmp_path, started):
    def start(*command, **more):
        started.append(Process(tmp_path, command, **more))
        return started[-1]

    return start


@pytest.fixture
def serve(tmp_path, started):
    """Starts a server with these flags, or else with every transport open to anonymous clients."""

    def start(*args, http="127.0.0.1:0", **more):
        args = args or (*EVERY_TRANSPORT, "--allow-anonymous", "--workers", 2)
        started.append(Server(tmp_path, [*args, *(["--http", http] if http else [])], **more))
        return started[-1].ready()

    return start


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def configured(serve, tmp_path):
    """Starts a server with two workers from `c.toml`: this text, and a listener for each of `schemes`
    with the `listener` text in it."""

    def start(text="", listener="", schemes=SCHEMES, **more):
        tables = [f'[[listeners]]\nurl = "{scheme}://127.0.0.1:0"\n{listener}\n' for scheme in schemes]
        (tmp_path / "c.toml").write_text("\n".join([text, *tables]))
        return serve("--config", "c.toml", "--workers", 2, **more)

    return start


@pytest.fixture
def clustered(tmp_path, started):
    """Starts this many NATS servers with `extra` in their configuration, and no node yet."""

    def start(count=1, extra=""):
        nats = Nats(tmp_path, started, count, extra).start()
        return Cluster(nats.folder / "nodes", started, nats.form() if count > 1 else nats)

    return start


@pytest.fixture(params=SCHEMES)
def scheme(request):
    return request.param


@pytest.fixture
def paho():
    clients = []

    def connect(*args, **more):
        clients.append(Paho(*args, **more))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()
