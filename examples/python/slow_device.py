"""A slow device asks for five commands at a time, and the broker holds the rest of a burst of 30."""

import time

from common import TAG, Client

COMMANDS = f"{TAG}/commands"

with Client("device", manual_ack=True, ReceiveMaximum=5) as device:
    device.subscribe(COMMANDS)

    # Each command has a connection of its own, under one client id, as from a cron job.
    for number in range(1, 31):
        with Client("sender") as sender:
            sender.publish(COMMANDS, f"command {number}")
    print("sent 30 commands before the device finished one")

    for _ in range(30):
        command = device.receive()
        time.sleep(0.03)  # The work.
        print(f"{command.payload.decode()} done, {1 + device.inbox.qsize()} unacknowledged")
        device.paho.ack(command.mid, command.qos)  # This makes room for one more.
