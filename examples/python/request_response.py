"""A request says where to answer and how to label the answer. User properties travel both ways."""

from common import TAG, Client, properties_of

REQUESTS, RESPONSES = f"{TAG}/requests", f"{TAG}/responses"

with Client("sensor") as sensor, Client("caller") as caller:
    sensor.subscribe(REQUESTS)
    caller.subscribe(RESPONSES)

    caller.publish(
        REQUESTS,
        "temperature?",
        ResponseTopic=RESPONSES,
        CorrelationData=b"request-1",
        UserProperty=[("unit", "celsius")],
    )

    request = sensor.receive()
    asked = properties_of(request)
    print(f"sensor got '{request.payload.decode()}' with unit:{dict(asked['UserProperty'])['unit']}")
    sensor.publish(
        asked["ResponseTopic"],
        "21.5",
        CorrelationData=asked["CorrelationData"],
        UserProperty=[("room", "kitchen")],
    )

    response = caller.receive()
    answered = properties_of(response)
    label, room = answered["CorrelationData"].decode(), dict(answered["UserProperty"])["room"]
    print(f"caller got '{response.payload.decode()}' for {label} with room:{room}")
