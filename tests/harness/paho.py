"""A paho-mqtt client whose callbacks feed queues."""

import queue

import paho.mqtt.client as mqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from .server import TIMEOUT_SECONDS


def properties(packet_type, **values):
    created = Properties(packet_type)
    for name, value in values.items():
        setattr(created, name, value)
    return created


class Paho:
    def __init__(
        self, server, scheme="mqtt", client_id="", *, protocol=mqtt.MQTTv5, manual_ack=False, **connect
    ):
        transport = "websockets" if scheme.startswith("ws") else "tcp"
        self.client = client = mqtt.Client(
            mqtt.CallbackAPIVersion.VERSION2,
            client_id,
            protocol=protocol,
            transport=transport,
            manual_ack=manual_ack,
        )
        if scheme in ("mqtts", "wss"):
            client.tls_set(str(server.ca))
        self.messages = queue.Queue()
        self._reason_codes = queue.Queue()
        client.on_message = lambda _client, _data, message: self.messages.put(message)
        client.on_connect = lambda _client, _data, _flags, code, _properties: self._reason_codes.put(code)
        client.on_subscribe = lambda _client, _data, _id, codes, _properties: self._reason_codes.put(codes[0])
        if protocol == mqtt.MQTTv5:
            clean_start = "SessionExpiryInterval" not in connect
            connect = {"clean_start": clean_start, "properties": properties(PacketTypes.CONNECT, **connect)}
        client.connect("127.0.0.1", server.ports[scheme], **connect)
        client.loop_start()
        self._expect_success()

    def _expect_success(self):
        code = self._reason_codes.get(timeout=TIMEOUT_SECONDS)
        assert not code.is_failure, code
        return self

    def subscribe(self, name, qos=1, **options):
        """Waits for the SUBACK, so everything that the server sent before it has arrived too."""
        self.client.subscribe(
            (name, mqtt.SubscribeOptions(qos, **options) if self.client.protocol == 5 else qos)
        )
        return self._expect_success()

    def publish(self, topic, payload, qos=1, retain=False, **values):
        extra = properties(PacketTypes.PUBLISH, **values) if values else None
        sent = self.client.publish(topic, payload, qos, retain, extra)
        sent.wait_for_publish(TIMEOUT_SECONDS)
        assert sent.is_published()

    def take(self, count):
        return [self.messages.get(timeout=TIMEOUT_SECONDS) for _ in range(count)]

    def texts(self, count):
        return [message.payload.decode() for message in self.take(count)]

    def close(self):
        self.client.disconnect()
        self.client.loop_stop()
