"""A wall panel subscribes to chat, alarms and configuration, each with the option that suits it."""

from common import TAG, Client

CHAT, ALARM, CONFIG = f"{TAG}/chat", f"{TAG}/alarm", f"{TAG}/config"

with Client("panel") as panel, Client("office") as office:
    # Retained messages expire here, so that an interrupted run leaves none for long.
    office.publish(ALARM, "old smoke", retain=True, MessageExpiryInterval=60)

    panel.subscribe(CHAT, noLocal=True)  # No echo of its own messages.
    panel.subscribe(ALARM, retainHandling=2)  # No alarm from before it subscribed.
    panel.subscribe(CONFIG, retainAsPublished=True)  # Live messages keep their retain flag.

    panel.publish(CHAT, "hello from the panel")
    office.publish(CHAT, "hello from the office")
    office.publish(ALARM, "new smoke", retain=True, MessageExpiryInterval=60)
    office.publish(CONFIG, "brightness 70", retain=True, MessageExpiryInterval=60)

    for _ in range(3):
        message = panel.receive()
        topic = message.topic.removeprefix(f"{TAG}/")
        print(f"{topic}: '{message.payload.decode()}', retain flag {message.retain:d}")

    for topic in (ALARM, CONFIG):
        office.publish(topic, "", retain=True)  # An empty message clears the retained one.
