"""Starting brokers on loopback, and measuring them with `weirmq bench`."""

import json
import os
import shlex
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from string import Template

ROOT = Path(__file__).parents[1]
CORES = sorted(os.sched_getaffinity(0))
START_SECONDS = 30

Result = dict[str, float]


@dataclass(frozen=True)
class Broker:
    """`command` and `config` (the text of the configuration file) may contain
    $config, $folder, $port, $tls_port, $ws_port and $threads."""

    name: str
    command: str
    config: str


@dataclass(frozen=True)
class Running:
    process: subprocess.Popen[bytes]
    folder: Path
    ports: dict[str, int]


def cpu_seconds(process: subprocess.Popen[bytes]) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rsplit(")")[-1].split()
    user_ticks, system_ticks = map(int, fields[11:13])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")


def weirmq_binary() -> str:
    if "WEIRMQ" not in os.environ:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
        os.environ["WEIRMQ"] = f"{os.environ.get('CARGO_TARGET_DIR', ROOT / 'target')}/release/weirmq"
    return os.path.abspath(os.environ["WEIRMQ"])


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder on the checkout's disk. /tmp may be memory, where a sync costs nothing."""
    (ROOT / "target").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "target", prefix="bench-") as name:
        yield Path(name)


@contextmanager
def running(broker: Broker, threads: int = 1) -> Iterator[Running]:
    """A fresh broker, which may use as many cores as it has threads."""
    with scratch() as folder:
        ports = dict(zip(["port", "tls_port", "ws_port"], free_ports(3), strict=True))
        values = {**ports, "folder": folder, "config": folder / "config", "threads": threads}
        (folder / "config").write_text(Template(broker.config).substitute(values))
        openssl = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=bench"
        openssl += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        openssl += " -keyout key.pem -out cert.pem"
        subprocess.run(openssl.split(), cwd=folder, check=True, capture_output=True)
        words = [Template(word).substitute(values) for word in shlex.split(broker.command)]
        with (folder / "log").open("w") as log:
            cores = ",".join(map(str, CORES[:threads]))
            process = subprocess.Popen(["taskset", "-c", cores, *words], cwd=folder, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_listening(ports["port"]):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{broker.name} did not start:\n{(folder / 'log').read_text()}")
                time.sleep(0.05)
            # Let startup finish, so that its allocations do not count as memory for connections.
            time.sleep(0.3)
            yield Running(process, folder, ports)
        finally:
            process.kill()
            process.wait()


@contextmanager
def one_worker() -> Iterator[Running]:
    """WeirMQ with one worker, whose other threads may use every core."""
    command = f"{shlex.quote(weirmq_binary())} serve --config $config --workers 1"
    config = (ROOT / "bench/weirmq.toml").read_text()
    with running(Broker("WeirMQ", command, config), len(CORES)) as started:
        yield started


def apply(target: Running, description: str) -> list[dict[str, str]]:
    (target.folder / "fleet.toml").write_text(description)
    command = [weirmq_binary(), "apply", "fleet.toml", "--json"]
    changes: list[dict[str, str]] = json.loads(subprocess.check_output(command, cwd=target.folder))["changes"]
    return changes


def bench(flags: Sequence[object], is_pinned: bool = True) -> Result:
    """Runs `weirmq bench`, and exits if a message was lost, repeated or reordered."""
    pin = ["taskset", "-c", str(CORES[-1])] if is_pinned else []
    command = [*pin, weirmq_binary(), "bench", "--json", *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{shlex.join(command)} has failed:\n{done.stdout}{done.stderr}")
    result: Result = json.loads(done.stdout)
    return result


def rounded(values: Sequence[float]) -> str:
    """The median, to three figures."""
    return f"{float(f'{statistics.median(values):.3g}'):,.0f}"


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(head) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, rule, *rows])
