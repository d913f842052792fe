"""What a server tells its operator: findings and metrics."""

from prometheus_client.parser import text_string_to_metric_families

from .api import quote_segment
from .server import ROOT, eventually


def wait_for_finding(server, client_id, code, containing="", broker="default"):
    """Waits for a finding with these words, and returns its message."""

    def found():
        path = f"/api/v1/brokers/{broker}/clients/{quote_segment(client_id)}"
        findings = server.api.request("GET", path)[2].get("findings", [])
        return [one["message"] for one in findings if one["code"] == code and containing in one["message"]]

    assert f"`{code}`" in (ROOT / "docs/troubleshooting.md").read_text()
    return eventually(found)[0]


def metrics(server, path="/metrics"):
    """Each sample's value, by its name and the values of its labels."""
    families = text_string_to_metric_families(server.api.request("GET", path)[2].decode())
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}
