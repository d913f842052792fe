"""Real NATS servers and WeirMQ nodes on loopback."""

import contextlib
import functools
import json
import os
import queue
import random
import re
import signal
import socket
import subprocess
import threading
import time
import tomllib
import urllib.request

from .server import ROOT, Process, Server, eventually, weirmq


@functools.cache
def nats_binary():
    return subprocess.check_output([ROOT / "scripts/install-nats"], text=True).strip()


def unique_loopback_address():
    """A loopback address for one test, on which it can use fixed ports, also after a restart."""
    return f"127.{100 + os.getpid() % 100}.{random.randrange(256)}.{random.randrange(1, 255)}"


class Nats:
    """Servers without TLS or logins, and with `extra` in their configuration."""

    def __init__(self, folder, processes, count=3, extra="", jetstream=""):
        self.folder = folder / f"nats-{len(processes)}"
        self._processes = processes
        self.host = unique_loopback_address()
        self.folder.mkdir()
        self.addresses = [(self.host, 4222 + number) for number in range(count)]
        self.monitor = ",".join(f"http://{self.host}:{8222 + number}" for number in range(count))
        self.servers = [None] * count
        self.configure(extra, jetstream)

    def configure(self, extra, jetstream):
        count = len(self.servers)
        self.url = ",".join(f"nats://{host}:{port}" for host, port in self.addresses)
        self.files = [self.folder / f"{number}.conf" for number in range(count)]
        # What a node needs besides the URL and the monitors.
        self.node_settings = ""
        self.node_monitor = self.monitor
        routes = ", ".join(f"nats://{self.host}:{6222 + number}" for number in range(count))
        for number in range(count):
            cluster = (
                f"name: test, listen: '{self.host}:{6222 + number}', no_advertise: true, routes: [{routes}]"
            )
            lines = [
                f"server_name: nats-{number + 1}",
                f"listen: '{self.host}:{4222 + number}'",
                f"http: '{self.host}:{8222 + number}'",
                f"jetstream {{ store_dir: 'data-{number}'\n sync_interval: always\n {jetstream} }}",
                f"cluster {{ {cluster} }}" if count > 1 else "",
                extra,
            ]
            self.files[number].write_text("\n".join(lines))

    def start(self, *numbers):
        for number in numbers or range(len(self.servers)):
            self.servers[number] = Process(self.folder, [nats_binary(), "-c", self.files[number]])
            self._processes.append(self.servers[number].wait_for("Server is ready"))
        return self

    def wait_until_formed(self):
        """Waits until the servers' leader knows them all. A server that starts during the first election is
        sometimes left out for minutes, and they are then all started again."""

        def has_formed():
            views = [self.ask("jsz", number).get("meta_cluster", {}) for number in range(len(self.servers))]
            followers = [one for view in views for one in view.get("replicas", []) if one["current"]]
            return len(followers) == len(self.servers) - 1

        try:
            eventually(has_formed, 20)
        except AssertionError:
            for server in self.servers:
                server.kill()
            self.start()
            eventually(has_formed)
        return self

    def restart(self, number, **settings):
        """Kills a server, and starts it with other values for some of the settings in its file."""
        self.servers[number].kill()
        text = self.files[number].read_text()
        for name, value in settings.items():
            text = re.sub(rf"{name}: \S+", f"{name}: {value}", text)
        self.files[number].write_text(text)
        return self.start(number)

    def ask(self, path, number=0):
        """Reads from one server's monitoring port."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.host}:{8222 + number}/{path}", timeout=30) as response:
            return json.load(response)

    def stream(self, name, number=0):
        accounts = self.ask("jsz?streams=1", number)["account_details"]
        return next(
            one for account in accounts for one in account.get("stream_detail", []) if one["name"] == name
        )

    def leader_of(self, name):
        leader = eventually(lambda: self.stream(name)["cluster"].get("leader"))
        return int(leader.removeprefix("nats-")) - 1

    def request(self, subject, body):
        """Calls the JetStream API without a login, as an operator's tool would."""
        text = "" if body is None else json.dumps(body)
        with socket.create_connection(self.addresses[0], 30) as sock, sock.makefile() as lines:
            handshake = 'CONNECT {"verbose":false}\r\nSUB answer 1\r\n'
            sock.sendall(f"{handshake}PUB $JS.API.{subject} answer {len(text)}\r\n{text}\r\n".encode())
            return json.loads(next(line for line in lines if line.startswith("{")))


class InitializedNats(Nats):
    """Servers that run what `weirmq cluster init` has written, with TLS and logins."""

    def configure(self, *_):
        hosts = [self.host] * len(self.servers)
        weirmq("cluster", "init", *hosts, "--output", self.folder).check_returncode()
        self.files = [self.folder / f"node-{number + 1}/nats.conf" for number in range(len(hosts))]
        first = self.folder / "node-1"
        settings = tomllib.loads((first / "weirmq.toml").read_text())["cluster"]
        self.url = ",".join(settings["nats"])
        self.node_monitor = ",".join(settings["monitor"])
        paths = [f"{key} = '{first / settings[key]}'" for key in ("ca", "credentials")]
        self.node_settings = "\n".join(["", "[cluster]", *paths])


class Cluster:
    def __init__(self, folder, processes, nats):
        self.folder = folder
        self._processes = processes
        self.nats = nats
        self.nodes = {}
        self.url = nats.url

    def launch(self, name, url=None, config="", schemes=("mqtt",), monitor=None, flags=(), **kwargs):
        """Starts a node, or starts it again, without waiting for it."""
        folder = self.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "c.toml").write_text(config + self.nats.node_settings)
        args = ["--config", "c.toml", "--cluster", url or self.url, "--node-name", name, "--workers", 2]
        args += [word for scheme in schemes for word in ("--listen", f"{scheme}://127.0.0.1:0")]
        monitor = self.nats.node_monitor if monitor is None else monitor
        args += ["--cluster-monitor", monitor] if monitor else []
        args += ["--http", "127.0.0.1:0", "--allow-anonymous", *flags]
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
    """Forwards TCP connections to one address, from the same host, with a delay in each direction. While
    `is_cut` is set, it discards their bytes."""

    def __init__(self, target, scheme="nats", delay=0):
        self._listener = socket.create_server((target[0], 0))
        self.is_cut = False
        self.delay = delay
        self.address = "{}:{}".format(*self._listener.getsockname())
        self.url = f"{scheme}://{self.address}"
        threading.Thread(target=self._accept, args=[target], daemon=True).start()

    def _accept(self, target):
        while client := self._listener.accept()[0]:
            try:
                upstream = socket.create_connection(target)
            except OSError:
                client.close()
                continue
            for source, sink in (client, upstream), (upstream, client):
                in_transit = queue.SimpleQueue()
                threading.Thread(target=self._receive, args=[source, in_transit], daemon=True).start()
                threading.Thread(target=self._send, args=[in_transit, sink], daemon=True).start()

    def _receive(self, source, in_transit):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not self.is_cut:
                    in_transit.put((time.monotonic() + self.delay, data))
        in_transit.put(None)

    def _send(self, in_transit, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for due, data in iter(in_transit.get, None):
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
