"""MQTT.js over every transport."""

import pytest
from harness.server import ROOT


@pytest.mark.parametrize(
    "scenario", ["slowSubscriber", "sharedSubscription", "requestResponse", "subscriptionOptions"]
)
def test_scenario(server, scheme, spawn, scenario):
    script = ROOT / "tests/mqttjs/scenarios.js"
    assert spawn("node", script, scenario, server.url(scheme), server.ca).finish() == ["held"]
