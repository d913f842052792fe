"""paho-mqtt over every transport."""

import paho.mqtt.client as mqtt


def test_a_slow_subscriber_gets_five_at_a_time(server, scheme, paho):
    paho(server, scheme, "device", SessionExpiryInterval=600).subscribe("commands").close()
    publisher = paho(server, scheme)
    for number in range(200):
        publisher.client.publish("commands", str(number), 1)
    publisher.publish("elsewhere", "after all of those")
    device = paho(server, scheme, "device", manual_ack=True, SessionExpiryInterval=600, ReceiveMaximum=5)
    for start in range(0, 200, 5):
        held = device.take(5)
        assert [int(message.payload) for message in held] == list(range(start, start + 5))
        if start < 20:
            assert device.subscribe("a/round/trip").messages.empty()
        for message in held:
            device.client.ack(message.mid, 1)


def test_two_workers_share_six_messages(server, scheme, paho):
    workers = [paho(server, scheme).subscribe("$share/workers/jobs") for _ in range(2)]
    publisher = paho(server, scheme)
    for job in "123456":
        publisher.publish("jobs", job)
    assert [worker.texts(3) for worker in workers] == [["1", "3", "5"], ["2", "4", "6"]]


def test_a_request_gets_its_response(server, scheme, paho):
    device = paho(server, scheme).subscribe("ask")
    caller = paho(server, scheme).subscribe("answers/7")
    pairs = [("b", "1"), ("a", "2"), ("b", "3")]
    caller.publish("ask", "status", ResponseTopic="answers/7", CorrelationData=b"\0\xff", UserProperty=pairs)
    request = device.take(1)[0].properties
    assert request.UserProperty == pairs
    device.publish(request.ResponseTopic, "up", CorrelationData=request.CorrelationData)
    (response,) = caller.take(1)
    assert (response.payload, response.properties.CorrelationData) == (b"up", b"\0\xff")


def test_the_three_subscription_options(server, scheme, paho):
    client = paho(server, scheme)
    other = paho(server, scheme)
    other.publish("alarms", "stale", retain=True)
    client.subscribe("chat", noLocal=True).subscribe("alarms", retainHandling=2)
    client.subscribe("config", retainAsPublished=True).publish("chat", "own")
    for topic in ("chat", "alarms", "config"):
        other.publish(topic, "fresh", retain=True)
    got = [(message.topic, message.payload, message.retain) for message in client.take(3)]
    assert got == [("chat", b"fresh", False), ("alarms", b"fresh", False), ("config", b"fresh", True)]


def test_every_version_receives_from_every_other(server, scheme, paho):
    versions = [mqtt.MQTTv31, mqtt.MQTTv311, mqtt.MQTTv5]
    clients = [
        paho(server, scheme, f"v{version}", protocol=version).subscribe("t", 2) for version in versions
    ]
    for qos, sender in enumerate(clients):
        sender.publish("t", str(qos), qos)
        assert [client.texts(1) for client in clients] == [[str(qos)]] * 3
