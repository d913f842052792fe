"""Which web pages may connect without a password."""

import types

import pytest
from harness.raw import Raw
from harness.server import weirmq

FOREIGN = "https://elsewhere.example"


def attempt(server, origin, scheme="ws", **login):
    return Raw(server, scheme, origin=origin).try_connect("page", **login)


def http_port(server):
    """The HTTP port, as if it were a `ws` listener."""
    port = server.ports["http"]
    return types.SimpleNamespace(ports={"ws": port}, url=lambda _: f"ws://127.0.0.1:{port}")


@pytest.mark.parametrize("scheme", ["ws", "wss"])
def test_a_foreign_page_needs_a_password(server, scheme):
    assert [attempt(server, origin, scheme) for origin in (FOREIGN, "null")] == [0x87, 0x87]
    refusal = server.command("why", "page")
    assert "allowed_origins" in refusal
    assert attempt(server, "http://localhost:5173", scheme) == 0
    assert attempt(server, None, scheme) == 0
    login = server.api.credential()
    assert Raw(server, scheme, origin=FOREIGN).try_connect("app", **login) == 0


def test_a_list_of_origins_replaces_the_default_and_reloads(serve_config, tmp_path):
    server = serve_config(listener=f'anonymous = "default"\nallowed_origins = ["{FOREIGN}"]', schemes=["ws"])
    assert [attempt(server, origin) for origin in (FOREIGN, "http://localhost:5173")] == [0, 0x87]
    config = tmp_path / "c.toml"
    config.write_text(config.read_text().replace(FOREIGN, "*"))
    server.reload()
    assert attempt(server, "https://any.example") == 0


def test_the_http_port_has_its_own_list(serve_config):
    server = serve_config('[http]\nanonymous = "default"\npublic_url = "https://mqtt.example.com"')
    server.ports["http"] = int((server.data / "local-url").read_text().rsplit(":", 1)[1])
    assert [attempt(http_port(server), one) for one in (FOREIGN, "https://mqtt.example.com")] == [0x87, 0]


def test_any_page_may_use_the_sandbox(serve_config):
    server = serve_config(listener='anonymous = "sandbox"', schemes=["ws"])
    assert [attempt(server, FOREIGN), attempt(http_port(server), FOREIGN)] == [0, 0]


def test_an_origin_with_a_path_is_explained(tmp_path):
    (tmp_path / "c.toml").write_text('[http]\nallowed_origins = ["app.example.com/page"]\n')
    result = weirmq("check", "--config", tmp_path / "c.toml")
    assert result.returncode == 1
    assert "c.toml:2" in result.stderr
    assert "https://app.example.com" in result.stderr
