"""One connector, through the HTTP API."""

import json

from .raw import PUBACK, Raw, ack
from .server import ROOT, eventually


class Connector:
    def __init__(self, server, name="out", broker="default", **settings):
        self.server = server
        self.name = name
        self.path = f"/brokers/{broker}/connectors/{name}"
        server.api.put(self.path, **settings)

    def get(self):
        return self.server.api.get(self.path)

    def change(self, **members):
        self.server.api.patch(self.path, **members)
        return self

    def test(self):
        return self.server.api.post(f"{self.path}/test")

    def wait_for(self, **expected):
        shown = {}
        try:
            eventually(lambda: shown.update(self.get()) or expected.items() <= shown.items())
        except AssertionError:
            raise AssertionError(f"it never had {expected}: {shown}") from None
        return self

    def connected(self):
        return self.wait_for(state="connected")

    def finding(self, code, containing=""):
        def found():
            findings = self.get()["findings"]
            return [
                one["message"] for one in findings if one["code"] == code and containing in one["message"]
            ]

        assert f"`{code}`" in (ROOT / "docs/troubleshooting.md").read_text()
        return eventually(found)[0]


class Events:
    """A client with a credential, which subscribes under `$events`."""

    def __init__(self, server, topics="dead-letter/#", broker="default"):
        self._client = Raw(server).connect(**server.api.credential(broker)).subscribe(f"$events/{topics}", 1)

    def take(self, count):
        events = []
        for _ in range(count):
            packet_id, payload = self._client.message()
            self._client.send(ack(PUBACK, packet_id))
            events.append(json.loads(payload))
        return events

    def expect_nothing(self):
        self._client.ping()


def publish_all(server, topic, payloads, **login):
    client = Raw(server).connect(**login)
    for payload in payloads:
        assert (
            client.publish_qos1(topic, payload if isinstance(payload, bytes) else str(payload).encode()) == 0
        )
    client.close()
