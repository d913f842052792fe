"""Real NATS servers and WeirMQ nodes on loopback."""

import contextlib
import functools
import json
import os
import random
import re
import signal
import socket
import subprocess
import threading
import urllib.request

from .server import ROOT, Process, Server, eventually


@functools.cache
def nats_binary():
    return subprocess.check_output([ROOT / "scripts/install-nats"], text=True).strip()


def unique_loopback_address():
    """A loopback address for one test, on which it can use fixed ports, also after a restart."""
    return f"127.{100 + os.getpid() % 100}.{random.randrange(256)}.{random.randrange(1, 255)}"


class Nats:
    def __init__(self, folder, processes, count=3, extra=""):
        self.folder = folder / f"nats-{len(processes)}"
        self._processes = processes
        self.host = unique_loopback_address()
        self.folder.mkdir()
        self.addresses = [(self.host, 4222 + number) for number in range(count)]
        self.url = ",".join(f"nats://{host}:{port}" for host, port in self.addresses)
        self.monitor = ",".join(f"http://{self.host}:{8222 + number}" for number in range(count))
        self.servers = [None] * count
        routes = ", ".join(f"nats://{self.host}:{6222 + number}" for number in range(count))
        for number in range(count):
            cluster = (
                f"name: test, listen: '{self.host}:{6222 + number}', no_advertise: true, routes: [{routes}]"
            )
            lines = [
                f"server_name: n{number}",
                f"listen: '{self.host}:{4222 + number}'",
                f"http: '{self.host}:{8222 + number}'",
                f"jetstream {{ store_dir: 'data-{number}', sync_interval: always }}",
                f"cluster {{ {cluster} }}" if count > 1 else "",
                extra,
            ]
            (self.folder / f"{number}.conf").write_text("\n".join(lines))

    def start(self, *numbers):
        for number in numbers or range(len(self.servers)):
            self.servers[number] = Process(self.folder, [nats_binary(), "-c", f"{number}.conf"])
            self._processes.append(self.servers[number].wait_for("Server is ready"))
        return self

    def wait_until_formed(self):
        """Waits until a stream can have a replica on every server. A server that starts during the first
        election is sometimes left out for minutes, and they are then all started again."""

        def has_formed():
            config = {"name": "PROBE", "num_replicas": len(self.servers)}
            with contextlib.suppress(TimeoutError):
                return "error" not in self.request("STREAM.CREATE.PROBE", config, 1)

        try:
            eventually(has_formed, 20)
        except AssertionError:
            for server in self.servers:
                server.kill()
            self.start()
            eventually(has_formed)
        self.request("STREAM.DELETE.PROBE", None)
        return self

    def restart(self, number, sync_interval):
        self.servers[number].kill()
        path = self.folder / f"{number}.conf"
        path.write_text(re.sub(r"sync_interval: \S+", f"sync_interval: {sync_interval}", path.read_text()))
        return self.start(number)

    def stream(self, name, number=0):
        """A stream's state, from one server's monitoring port."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.host}:{8222 + number}/jsz?streams=1", timeout=30) as response:
            (account,) = json.load(response)["account_details"]
        return next(one for one in account["stream_detail"] if one["name"] == name)

    def leader_of(self, name):
        return int(eventually(lambda: self.stream(name)["cluster"].get("leader"))[1:])

    def request(self, subject, body, seconds=30):
        """Calls the JetStream API, as an operator's tool would."""
        text = "" if body is None else json.dumps(body)
        with socket.create_connection(self.addresses[0], seconds) as sock, sock.makefile() as lines:
            handshake = 'CONNECT {"verbose":false}\r\nSUB answer 1\r\n'
            sock.sendall(f"{handshake}PUB $JS.API.{subject} answer {len(text)}\r\n{text}\r\n".encode())
            return json.loads(next(line for line in lines if line.startswith("{")))


class Cluster:
    def __init__(self, folder, processes, nats):
        self.folder = folder
        self._processes = processes
        self.nats = nats
        self.nodes = {}
        self.url = nats.url

    def launch(self, name, url=None, config="", schemes=("mqtt",), monitor=None, **kwargs):
        """Starts a node, or starts it again, without waiting for it."""
        folder = self.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "c.toml").write_text(config)
        args = ["--config", "c.toml", "--cluster", url or self.url, "--node-name", name, "--workers", 2]
        args += [word for scheme in schemes for word in ("--listen", f"{scheme}://127.0.0.1:0")]
        monitor = self.nats.monitor if monitor is None else monitor
        args += ["--cluster-monitor", monitor] if monitor else []
        args += ["--http", "127.0.0.1:0", "--allow-anonymous"]
        self.nodes[name] = node = Server(folder, args, **kwargs)
        node.name = name
        node.port = None
        self._processes.append(node)
        return node

    def start(self, *names, **kwargs):
        for node in [self.launch(name, **kwargs) for name in names]:
            node.ready()
        return self.wait_until_balanced()

    @property
    def live(self):
        return [node for node in self.nodes.values() if node.popen.poll() is None and node.port]

    def wait_until_balanced(self):
        """Waits until every live node lists exactly the live nodes, with the partitions spread evenly."""

        def agrees(node):
            status = node.api.get("/cluster")
            shares = [one["partitions"] for one in status["nodes"]]
            return (
                status["in_touch"]
                and sorted(one["name"] for one in status["nodes"]) == sorted(one.name for one in self.live)
                and all(one["state"] == "serving" for one in status["partitions"])
                and max(shares) - min(shares) <= 1
            )

        eventually(lambda: all(map(agrees, self.live)), 60)
        return self

    def owner(self, broker="default"):
        return self.nodes[eventually(lambda: self.live[0].api.get(f"/brokers/{broker}")["node"])]

    def others(self, broker="default"):
        owner = self.owner(broker)
        return [node for node in self.live if node is not owner]


@contextlib.contextmanager
def frozen(process):
    process.popen.send_signal(signal.SIGSTOP)
    os.waitpid(process.popen.pid, os.WUNTRACED)
    yield
    process.popen.send_signal(signal.SIGCONT)


class TcpProxy:
    """Forwards TCP connections to one address. While `is_cut` is set, it discards their bytes."""

    def __init__(self, target):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.is_cut = False
        self.url = f"nats://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=[target], daemon=True).start()

    def _accept(self, target):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                upstream = socket.create_connection(target)
                for ends in (client, upstream), (upstream, client):
                    threading.Thread(target=self._forward, args=ends, daemon=True).start()

    def _forward(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if not self.is_cut:
                    sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
