#!/usr/bin/env python3
"""Has Mosquitto retain a million messages, and measures `weirmq import mosquitto` and the first start."""

import argparse
import json
import os
import subprocess
import time

from connectors import client, mebibytes, mosquitto
from packets import field, packet, receive
from servers import CORES, Broker, running, weirmq_binary

RUN = 10_000


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="WEIRMQ names a binary to use in place of a fresh build."
    )
    parser.add_argument("--messages", type=int, default=1_000_000)
    parser.add_argument("--bytes", type=int, default=256)
    args = parser.parse_args()
    command = [
        weirmq_binary(),
        "import",
        "mosquitto",
        "config",
        "--data-dir",
        "new",
        "--output",
        "new.toml",
        "--json",
    ]
    with running(mosquitto("persistence true\npersistence_location $folder/")) as old:
        with client(old) as sock:
            for first in range(0, args.messages, RUN):
                numbers = range(first, min(first + RUN, args.messages))
                topics = (field(f"site/{number % 1000}/device/{number}/state") for number in numbers)
                sock.sendall(
                    b"".join(packet(0x31, topic, bytes(args.bytes)) for topic in topics) + packet(0xC0)
                )
                receive(sock)
        old.process.terminate()
        old.process.wait()
        began = time.monotonic()
        with subprocess.Popen(command, cwd=old.folder, stdout=subprocess.PIPE) as importing:
            assert importing.stdout
            moved = json.load(importing.stdout)["moved"]["retained_messages"]
            peak = os.wait4(importing.pid, 0)[2].ru_maxrss / 1024
        seconds = time.monotonic() - began
        print(f"Imported {moved:,} messages of {args.bytes} B in {seconds:.1f} s and {peak:.0f} MiB")
        began = time.monotonic()
        flags = "--listen mqtt://127.0.0.1:$port --http 127.0.0.1:0 --allow-anonymous"
        serve = Broker("WeirMQ", f"{weirmq_binary()} serve --data-dir {old.folder}/new {flags}", "")
        with running(serve, len(CORES)) as new, client(new):
            seconds = time.monotonic() - began
            print(f"The first start took {seconds:.1f} s and {mebibytes(new, 'VmHWM'):.0f} MiB")


if __name__ == "__main__":
    main()
