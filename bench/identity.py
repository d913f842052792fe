#!/usr/bin/env python3
"""Measures logins by password, by token and without any, `weirmq apply`, and a hook that hangs."""

import argparse
import resource
import secrets
import selectors
import socket
import statistics
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from packets import connect, receive
from servers import Running, apply, cpu_seconds, one_worker, rounded, table

DEVICES = 15_000
CREDENTIALS = 50_000
# Connections that await their CONNACK at any time.
WINDOW = 500


def storm(target: Running, connects: list[bytes]) -> tuple[float, float]:
    """Logins a second, and the server's CPU time for each in microseconds. All of them stay connected."""
    socks: list[socket.socket] = []
    waiting = selectors.DefaultSelector()
    began, cpu_before = time.monotonic(), cpu_seconds(target.process)
    while len(socks) < len(connects) or waiting.get_map():
        while len(socks) < len(connects) and len(waiting.get_map()) < WINDOW:
            sock = socket.socket()
            sock.connect(("127.0.0.1", target.ports["port"]))
            sock.send(connects[len(socks)])
            waiting.register(sock, selectors.EVENT_READ, sock)
            socks.append(sock)
        for key, _ in waiting.select():
            if code := key.data.recv(1024)[3]:
                raise SystemExit(f"A device was refused with {code:#x}.")
            waiting.unregister(key.data)
    seconds, cpu = time.monotonic() - began, cpu_seconds(target.process) - cpu_before
    # With the server's end closed first, this machine's ports are free again at once.
    target.process.kill()
    target.process.wait()
    for sock in socks:
        sock.close()
    return len(socks) / seconds, cpu * 1e6 / len(socks)


def anonymously() -> tuple[float, float]:
    with one_worker() as target:
        return storm(target, [connect(f"d{n}") for n in range(DEVICES)])


def by_password() -> tuple[float, float]:
    with one_worker() as target:
        made = apply(target, "".join(f"[brokers.default.credentials.d{n}]\n" for n in range(DEVICES)))
        return storm(target, [connect(one["name"], one["name"], one["password"]) for one in made])


def by_token() -> tuple[float, float]:
    key = ec.generate_private_key(ec.SECP256R1())
    pem = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()
    claims = {"iss": "fleet", "aud": "mqtt", "exp": int(time.time()) + 3600}
    tokens = {f"d{n}": jwt.encode({**claims, "sub": f"d{n}"}, key, "ES256") for n in range(DEVICES)}
    settings = f'type = "jwt"\nissuer = "fleet"\naudience = "mqtt"\npublic_key = """{pem}"""'
    with one_worker() as target:
        apply(target, f"[brokers.default.authenticators.tokens]\n{settings}")
        return storm(target, [connect(name, name, token) for name, token in tokens.items()])


def logins(rounds: int) -> None:
    runs = [(anonymously(), by_password(), by_token()) for _ in range(rounds)]
    rows = [
        [name, *(rounded([run[kind][figure] for run in runs]) for figure in (0, 1))]
        for kind, name in enumerate(["Anonymous", "Generated password", "ES256 token"])
    ]
    print(table([f"{DEVICES:,} devices", "Logins a second", "Server's CPU time for each, µs"], rows))
    print(f"Passwords over anonymous: {statistics.median(run[1][0] / run[0][0] for run in runs):.2f}")
    print(f"Tokens over passwords: {statistics.median(run[2][0] / run[1][0] for run in runs):.2f}")


def large_apply(_rounds: int) -> None:
    lines = ['[brokers.default.roles.device]\nacl = ["allow all devices/%u/#"]']
    for number in range(CREDENTIALS):
        lines.append(f'[brokers.default.credentials.d{number}]\nrole = "device"')
        lines.append(f'password = "{secrets.token_hex()}"')
    with one_worker() as target:
        for run in ("first", "second"):
            began = time.monotonic()
            changes = apply(target, "\n".join(lines))
            seconds = time.monotonic() - began
            print(
                f"The {run} apply of {CREDENTIALS:,} passwords: {len(changes):,} changes in {seconds:.1f} s"
            )


def hanging_hook(_rounds: int) -> None:
    def login_p99(target: Running, login: bytes) -> float:
        times = []
        for _ in range(1000):
            began = time.perf_counter()
            with socket.create_connection(("127.0.0.1", target.ports["port"])) as sock:
                sock.sendall(login)
                if receive(sock)[1]:
                    raise SystemExit("The quiet broker has refused a login.")
            times.append(time.perf_counter() - began)
        return statistics.quantiles(times, n=100)[-1] * 1000

    with socket.create_server(("127.0.0.1", 0), backlog=128) as hook, one_worker() as target:
        secret = secrets.token_hex()
        made = apply(
            target,
            f'[brokers.stuck.authenticators.hook]\ntype = "http"\nurl = "http://127.0.0.1:{hook.getsockname()[1]}"\n'
            f'[brokers.quiet.authenticators.tokens]\ntype = "jwt"\nsecret = "{secret}"\n'
            "[brokers.quiet.credentials.probe]",
        )
        password = next(one["password"] for one in made if "password" in one)
        token = jwt.encode({"sub": "probe", "exp": time.time() + 600}, secret)
        probes = {"password": connect("a", "probe@quiet", password), "token": connect("b", "x@quiet", token)}
        alone = {name: login_p99(target, login) for name, login in probes.items()}
        stuck = [socket.create_connection(("127.0.0.1", target.ports["port"])) for _ in range(2000)]
        for number, sock in enumerate(stuck):
            sock.sendall(connect(f"c{number}", f"u{number}@stuck", "password"))
        for name, login in probes.items():
            beside = login_p99(target, login)
            print(f"A login by {name}, p99: {alone[name]:.2f} ms alone, {beside:.2f} ms beside the hook")


def main() -> None:
    parts = {part.__name__: part for part in (logins, large_apply, hanging_hook)}
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="WEIRMQ names a binary to use in place of a fresh build."
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    for name in args.only:
        parts[name](args.rounds)


if __name__ == "__main__":
    main()
