"""Verified addresses, password resets and quota notices, through a real SMTP server."""

import pytest
from harness import tls
from harness.accounts import PASSWORD, Browser
from harness.observe import metrics
from harness.raw import Raw
from harness.server import eventually

ADDRESS = "ada@example.com"
SETTINGS = """
[accounts]
sign_up = true
plans = ["small"]
[plans.small]
monthly_traffic = "100 KiB"
max_connections = 5
"""


@pytest.fixture
def server(serve_config, mailbox):
    return serve_config(SETTINGS + mailbox.start().table(), schemes=["mqtt"])


def sign_up(server, mailbox, name="ada"):
    browser = Browser(server)
    address = f"{name}@example.com"
    assert (
        browser.post("/sign-up", name=name, password=PASSWORD, email=address)["account"]["pending_email"]
        == address
    )
    Browser(server).post("/verify-email", link=mailbox.take_secret(address, "Confirm"))
    assert browser.get("/account")["email"] == address
    return browser


def ask_for_reset(server, name):
    Browser(server).call("POST", "/password-reset", {"name": name}, status=202)


def finish_reset(server, link, status=200):
    Browser(server).call(
        "POST", "/password-reset/finish", {"link": link, "password": "a new one"}, status=status
    )


@pytest.mark.parametrize("security", ["starttls", "tls", "none"])
def test_a_reset_works_once_and_ends_the_other_sign_ins(serve_config, mailbox, security):
    server = serve_config(SETTINGS + mailbox.start(security).table(security), schemes=["mqtt"])
    ada = sign_up(server, mailbox)
    token = ada.with_token()
    ask_for_reset(server, " Ada@Example.com")
    link = mailbox.take_secret(ADDRESS, "Reset")
    # The link is no sign-in, and asking for it changes nothing.
    Browser(server).follow(f"#{link}", 401).sign_in("ada")
    finish_reset(server, link)
    finish_reset(server, link, 403)
    ada.get("/account", status=401)
    assert token.get("/account")
    Browser(server).sign_in("ada", PASSWORD, 401).sign_in("ada", "a new one")
    assert link not in server.err


def test_only_a_verified_address_gets_a_reset(server, mailbox):
    # Somebody else's address, both as a name and as an address.
    Browser(server).sign_up("victim@example.com")
    verification = mailbox.take_secret("victim@example.com", "Confirm")
    finish_reset(server, verification, 403)
    ada = sign_up(server, mailbox)
    for name in ["victim@example.com", "nobody", "operator", "ada"]:
        ask_for_reset(server, name)
    old_link = mailbox.take_secret(ADDRESS, "Reset")

    change = {"email": "new@example.com", "current_password": PASSWORD}
    ada.with_token().call("POST", "/account/email", change, status=403)
    ada.call("POST", "/account/email", change | {"current_password": "a guess"}, status=403)
    ada.post("/account/email", **change)
    assert ada.get("/account")["email"] == ADDRESS
    Browser(server).post("/verify-email", link=mailbox.take_secret("new@example.com", "Confirm"))
    finish_reset(server, old_link, 403)
    assert mailbox.messages == []

    server.command("account", "login-link", "ada", "--reset-password")
    assert server.api.get("/accounts/ada")["email"] is None


def test_a_reset_link_expires(serve_config, mailbox, tmp_path):
    clock = tls.Clock(tmp_path)
    server = serve_config(SETTINGS + mailbox.start("none").table("none"), schemes=["mqtt"], env=clock.env)
    sign_up(server, mailbox)
    ask_for_reset(server, "ada")
    link = mailbox.take_secret(ADDRESS, "Reset")
    clock.set_ahead(3601)
    finish_reset(server, link, 403)


def test_addresses_are_checked_and_nobody_can_be_flooded(server, mailbox):
    for email in [
        "",
        "ada",
        "a@example.com\r\nBcc: b@example.com",
        "Ada <a@example.com>",
        "a" * 300 + "@example.com",
    ]:
        body = {"name": "ada", "password": PASSWORD, "email": email}
        assert Browser(server).call("POST", "/sign-up", body, status=400)["field"] == "email"
    ada = sign_up(server, mailbox)
    change = {"email": "victim@example.com", "current_password": PASSWORD}
    assert [ada.request("POST", "/api/v1/account/email", change)[0] for _ in range(6)] == [204] * 5 + [429]
    answers = [Browser(server).request("POST", "/api/v1/password-reset", {"name": "x"})[0] for _ in range(21)]
    assert answers == [202] * 20 + [429]


def test_mail_waits_for_a_server_that_is_down(serve_config, mailbox):
    server = serve_config(SETTINGS + mailbox.table("none"), schemes=["mqtt"])
    Browser(server).sign_up(ADDRESS)
    eventually(lambda: metrics(server)[("weirmq_mail_failures_total",)] > 0)
    mailbox.start("none")
    server.wait_for("will be tried again")
    assert "/verify-email#" in mailbox.take(ADDRESS, "Confirm")


def test_no_mail_goes_in_the_clear_to_a_server_without_starttls(serve_config, mailbox):
    table = mailbox.start("none").table("none").replace('security = "none"', "")
    server = serve_config(SETTINGS + table, schemes=["mqtt"])
    Browser(server).sign_up(ADDRESS)
    server.wait_for("STARTTLS")
    assert mailbox.messages == []


def test_the_owner_and_admins_are_told_once_as_a_quota_nears(server, serve_config, mailbox):
    ada = sign_up(server, mailbox)
    for name, role in [("bob", "admin"), ("cy", "viewer")]:
        sign_up(server, mailbox, name)
        ada.put(f"/brokers/ada/members/{name}", role=role)
    login = ada.credential("ada")
    Raw(server).connect(**login).publish_qos1("t", bytes(85_000))
    for address in [ADDRESS, "bob@example.com"]:
        assert "100.0 KiB" in mailbox.take(address, "ada is near its monthly_traffic")

    server.stop()
    server = serve_config(SETTINGS + mailbox.table(), schemes=["mqtt"])
    devices = [Raw(server).connect(f"d{number}", **login) for number in range(4)]
    for address in [ADDRESS, "bob@example.com"]:
        assert "4 of the 5" in mailbox.take(address, "near its max_connections")
    devices[0].publish_qos1("t", bytes(20_000))
    for address in [ADDRESS, "bob@example.com"]:
        mailbox.take(address, "has reached its monthly_traffic")
    assert mailbox.messages == []


def test_without_mail_there_is_no_reset_and_sign_up_needs_no_address(serve_config):
    server = serve_config('[accounts]\nsign_up = true\ncontact = "ops@example.com"', schemes=["mqtt"])
    ada = Browser(server).sign_up("ada")
    options = ada.get("/sign-in")
    assert (options["mail"], options["sso"], options["contact"]) == (False, None, "ops@example.com")
    ada.call("POST", "/password-reset", {"name": "ada"}, status=409)
    ada.call("POST", "/sso", status=409)
