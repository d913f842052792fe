"""Two commands wait for a device that is offline. One expires before the device is back."""

import time

from common import TAG, Client, properties_of

COMMANDS = f"{TAG}/commands"

with Client("device", SessionExpiryInterval=60) as device:
    device.subscribe(COMMANDS)
print("the device is offline")

with Client("sender") as sender:
    for text, seconds in [("unlock the door", 1), ("report the battery", 60)]:
        sender.publish(COMMANDS, text, MessageExpiryInterval=seconds)
        print(f"sent '{text}', good for {seconds} s")

time.sleep(2)

# With no Session Expiry Interval this time, the session ends with the connection.
with Client("device", clean_start=False) as device:
    command = device.receive()
    left = properties_of(command)["MessageExpiryInterval"]
    print(f"the device is back and got '{command.payload.decode()}', with {left} s left")
