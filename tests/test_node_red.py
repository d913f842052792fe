"""Real Node-RED, whose `mqtt in` nodes share one connection."""

import json
import re

import pytest
from harness.server import ROOT, eventually

NODE_RED = ROOT / "tests/node_modules/node-red/red.js"
FILTERS = ["home/#", "home/+/temperature", "home/hall/temperature", "garden/#"]
# It opens no port, and contacts no other host.
SETTINGS = {
    "uiHost": "127.0.0.1",
    "httpAdminRoot": False,
    "httpNodeRoot": False,
    "telemetry": {"enabled": False},
    "externalModules": {"autoInstall": False},
    "credentialSecret": False,
}


def flow(port, version):
    """Each filter has an `mqtt in` node, wired to a `debug` node that prints under the filter's name."""
    broker = {"broker": "127.0.0.1", "port": port, "clientid": "flows", "protocolVersion": version}
    nodes = [{"id": "tab", "type": "tab"}, {"id": "broker", "type": "mqtt-broker", **broker}]
    for index, name in enumerate(FILTERS):
        source = {"type": "mqtt in", "broker": "broker", "topic": name, "qos": "1", "datatype": "utf8"}
        nodes.append({"id": f"in{index}", "z": "tab", "wires": [[f"out{index}"]], **source})
        nodes.append({"id": f"out{index}", "z": "tab", "type": "debug", "name": name, "console": True})
    return nodes


@pytest.mark.parametrize("version", ["4", "5"])
def test_each_of_several_overlapping_nodes_gets_a_message_once(server, spawn, paho, tmp_path, version):
    (tmp_path / "settings.js").write_text(f"module.exports = {json.dumps(SETTINGS)};")
    (tmp_path / "flows.json").write_text(json.dumps(flow(server.port, version)))
    node_red = spawn("node", NODE_RED, "--userDir", tmp_path, "--settings", "settings.js", "flows.json")
    node_red.wait_for("Connected to broker", 90)
    eventually(lambda: len(server.api.get("/brokers/default/clients/flows")["subscriptions"]) == len(FILTERS))

    publisher = paho(server)
    publisher.publish("home/hall/temperature", "warm")
    publisher.publish("garden/gate", "shut")
    node_red.wait_for("shut")
    printed = re.findall(r"\[debug:(\S+)\] (\w+)", node_red.out)
    assert sorted(printed) == sorted([*((name, "warm") for name in FILTERS[:3]), ("garden/#", "shut")])
