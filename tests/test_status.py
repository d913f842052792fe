"""`weirmq status`."""

import http.server
import json
import threading

from harness.accounts import Browser
from harness.cluster import frozen
from harness.raw import Raw, fill_memory
from harness.server import eventually, weirmq


def status(server, *flags):
    """The exit status, and what --json prints."""
    done = weirmq("status", "--json", *flags, cwd=server.folder)
    return done.returncode, json.loads(done.stdout)


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_a_ready_server_is_shown_with_what_it_holds(serve_config):
    server = serve_config('allow_anonymous = true\nmax_memory = "64 MiB"\nmax_disk = "32 MiB"')
    server.api.broker("acme")
    Raw(server).connect("away", persistent=True).close()
    client = Raw(server).connect()
    client.publish_qos1("big", b"x" * (1 << 20), retain=True)
    eventually(lambda: (found := status(server)[1])["connections"] == 1 and found["log_bytes"] > 1 << 20)
    code, found = status(server)
    assert (code, found["state"], found["url"]) == (0, "ready", server.url("http"))
    assert (found["brokers"], found["connections"], found["sessions"]) == (2, 1, 2)
    assert found["reason"] is found["cluster"] is found["details_error"] is None
    assert weirmq("--version").stdout.split()[1] == found["version"] and found["uptime"] >= 0
    assert 1 << 20 <= found["memory"] < found["max_memory"] == 64 << 20
    assert 16 << 20 < found["disk_room_bytes"] < 32 << 20
    assert server.url("wss") in [listener["url"] for listener in found["listeners"]]

    shown = server.command("status")
    listener = f"Listener {server.url()} admits anonymous clients to default"
    assert {"State ready", "Brokers 2", "Connections 1", "Sessions 2", listener} <= set(rows(shown))
    assert all(text in shown for text in ["Uptime", "of 64.0 MiB", "1.0 MiB in the log, and room for"])


def test_a_server_that_is_not_ready_gives_its_reason(serve_config):
    server = serve_config('allow_anonymous = true\nmax_memory = "1 MiB"')
    fill_memory(server)
    eventually(lambda: status(server)[0] == 1)
    found = status(server)[1]
    assert found["state"] == "not_ready" and found["memory"] >= found["max_memory"]
    shown = rows(server.command("status", status=1))
    assert "State not ready: the server is short of memory (max_memory)" in shown


def test_a_server_that_is_frozen_killed_or_stopped_is_down(serve):
    def check_down(reason):
        code, found = status(server)
        assert (code, found["state"], found["version"]) == (1, "down", None) and reason in found["reason"]

    server = serve()
    with frozen(server):
        check_down("timeout")
    server.kill()
    check_down("cannot reach")
    serve().stop()
    check_down("weirmq serve")
    assert rows(server.command("status", status=1))[0].startswith("State down: cannot find")


def test_another_web_server_is_not_taken_for_a_ready_one(tmp_path):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.append(self.headers["Authorization"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<html>")

    tokens = []
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        done = weirmq("status", "--server", f"http://127.0.0.1:{other.server_port}", "--token", "secret")
    assert done.returncode == 1 and "did not answer as WeirMQ" in done.stdout and tokens == [None]


def test_readiness_needs_no_token_and_missing_details_are_explained(serve):
    server = serve("--listen", "mqtt://127.0.0.1:0", "--sign-up")
    account = Browser(server).sign_up("ada").with_token()
    code, found = status(server, "--token", account.token)
    assert (code, found["connections"]) == (0, None) and found["version"]
    assert "operator" in found["details_error"]
    assert "token is wrong" in status(server, "--token", "nope")[1]["details_error"]
    (server.data / "admin-token").unlink()
    shown = rows(server.command("status"))
    assert shown[0] == "State ready" and shown[-1].startswith("No details give the operator's token")


def test_a_node_shows_its_cluster(make_cluster):
    cluster = make_cluster().start("a", "b")
    node = cluster.nodes["b"]
    count = len(node.api.get("/cluster")["partitions"])
    summary = {"node": "b", "in_touch": True, "nodes": 2, "nodes_up": 2}
    summary |= {"partitions": count, "partitions_serving": count, "storage_fault": None}
    eventually(lambda: status(node)[1]["cluster"] == summary)
    assert "this is the node b; 2 of 2 nodes up" in node.command("status")
