"""What the examples share: where the broker is, and a paho client that waits for each acknowledgement."""

import os
import secrets
import sys
from queue import Empty, Queue
from typing import Any, Self, TypeVar

import paho.mqtt.client as mqtt
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

HOST = os.environ.get("MQTT_HOST", "127.0.0.1")
PORT = int(os.environ.get("MQTT_PORT", "1883"))
TIMEOUT = 10

# A sandbox is shared with other users, so topics and client ids start with a random tag.
TAG = f"example-{secrets.token_hex(6)}"

T = TypeVar("T")


class Client:
    """An anonymous MQTT 5 connection at QoS 1. Capitalised keywords are paho's property names."""

    def __init__(self, name: str, clean_start: bool = True, manual_ack: bool = False, **values: Any) -> None:
        self.inbox: Queue[mqtt.MQTTMessage] = Queue()
        self._reason_codes: Queue[ReasonCode] = Queue()
        self.paho = mqtt.Client(
            CallbackAPIVersion.VERSION2,
            client_id=f"{TAG}-{name}",
            protocol=mqtt.MQTTv5,
            manual_ack=manual_ack,
            reconnect_on_failure=False,
        )
        self.paho.on_connect = lambda _client, _data, _flags, code, _properties: self._reason_codes.put(code)
        self.paho.on_publish = lambda _client, _data, _id, code, _properties: self._reason_codes.put(code)
        self.paho.on_subscribe = lambda _client, _data, _id, codes, _properties: self._reason_codes.put(
            codes[0]
        )
        self.paho.on_message = lambda _client, _data, message: self.inbox.put(message)
        properties = _properties(PacketTypes.CONNECT, values)
        try:
            self.paho.connect(HOST, PORT, clean_start=clean_start, properties=properties)
        except OSError as error:
            sys.exit(f"Cannot connect to {HOST}:{PORT}: {error}")
        self.paho.loop_start()
        self._expect("CONNACK")

    def subscribe(self, topic: str, **options: Any) -> None:
        self.paho.subscribe(topic, options=SubscribeOptions(qos=1, **options))
        self._expect("SUBACK")

    def publish(self, topic: str, text: str, retain: bool = False, **values: Any) -> None:
        properties = _properties(PacketTypes.PUBLISH, values)
        self.paho.publish(topic, text, qos=1, retain=retain, properties=properties)
        self._expect("PUBACK")

    def receive(self) -> mqtt.MQTTMessage:
        return _take(self.inbox, "message")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.paho.disconnect()
        self.paho.loop_stop()

    def _expect(self, packet: str) -> None:
        code = _take(self._reason_codes, packet)
        if code.is_failure:
            sys.exit(f"{HOST}:{PORT} refused with {packet} {code}")


def properties_of(message: mqtt.MQTTMessage) -> dict[str, Any]:
    """A message's properties, by paho's names for them."""
    return vars(message.properties)


def _properties(packet_type: int, values: dict[str, Any]) -> Properties:
    properties = Properties(packet_type)  # type: ignore[no-untyped-call]
    for name, value in values.items():
        setattr(properties, name, value)
    return properties


def _take(queue: Queue[T], what: str) -> T:
    try:
        return queue.get(timeout=TIMEOUT)
    except Empty:
        sys.exit(f"No {what} from {HOST}:{PORT} in {TIMEOUT} s")
