"""Single sign-on, through a real OpenID provider. `web/tests` has the same in a browser."""

import http.cookiejar
import urllib.error
import urllib.request
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from harness.accounts import PASSWORD, Browser
from harness.peers import free_port
from harness.server import ROOT

SECRET = "a secret: with + and %"


@pytest.fixture
def start(serve_config, spawn):
    def start(accounts="sign_up = true", more="", secret=SECRET):
        port = free_port()
        oidc = (
            f'issuer = "http://localhost:{port}/"\nclient_id = "weirmq"\nclient_secret = "{secret}"\n{more}'
        )
        server = serve_config(f"[accounts]\n{accounts}\n[oidc]\n{oidc}", schemes=["mqtt"])
        server.provider = spawn(
            "node", ROOT / "tests/oidc/sign-in-provider.js", port, f"{server.url('http')}/sso"
        )
        server.provider.wait_for("listening")
        return server

    return start


def visit_provider(url, login):
    """The `code` and `state` with which the provider sends a browser back."""
    cookies = urllib.request.HTTPCookieProcessor(http.cookiejar.CookieJar())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), cookies)
    opener.addheaders = [("Accept", "text/html")]
    back = opener.open(opener.open(url).url, urlencode({"login": login}).encode()).url
    return {name: value for name, value in parse_qsl(urlsplit(back).query) if name != "iss"}


def sign_in(server, login, status=200, **more):
    browser = Browser(server)
    answer = visit_provider(browser.post("/sso")["url"], login)
    return browser, browser.call("POST", "/sso/finish", answer | more, status=status)


def connect(browser, login, status=200):
    answer = visit_provider(browser.post("/account/sso", current_password=PASSWORD)["url"], login)
    return browser.call("POST", "/sso/finish", answer, status=status)


def test_a_user_gets_an_account_and_finds_it_again(start):
    server = start()
    browser, first = sign_in(server, "ada")
    account = browser.get("/account")
    assert (first["broker"], account["name"], account["email"]) == ("ada", "ada", "ada@example.com")
    assert (account["has_sso"], account["has_password"]) == (True, False)
    assert sign_in(server, "ada")[1] == {"account": account, "broker": None}
    assert sign_in(server, "unverified")[1]["account"]["email"] is None
    browser.delete("/account/sso", status=409)
    server.command("account", "suspend", "ada")
    assert "suspended" in sign_in(server, "ada", 403)[1]["detail"]


@pytest.mark.parametrize("name", ["operator", "ada", "Ada"])
def test_a_matching_name_takes_over_no_account(start, name):
    server = start()
    for taken in ["ada", "ada@example.com"]:
        Browser(server).sign_up(taken)
    browser, answer = sign_in(server, name)
    assert answer["account"]["name"].startswith(f"{name.lower()}-") and not answer["account"]["operator"]
    assert [one["name"] for one in browser.get("/brokers")["items"]] == [answer["broker"]]


def test_an_existing_account_connects_with_its_password_and_an_identity_serves_one(start):
    server = start(more="sign_up = false")
    ada, bob = Browser(server).sign_up("ada"), Browser(server).sign_up("bob")
    assert "connect single sign-on" in sign_in(server, "lovelace", 403)[1]["detail"]
    ada.call("POST", "/account/sso", {"current_password": "a guess"}, status=403)
    ada.with_token().call("POST", "/account/sso", {"current_password": PASSWORD}, status=403)
    assert connect(ada, "lovelace")["account"]["has_sso"]
    connect(bob, "lovelace", 409)
    assert sign_in(server, "lovelace")[1]["account"]["name"] == "ada"
    ada.delete("/account/sso")
    sign_in(server, "lovelace", 403)


@pytest.mark.parametrize("accounts", ["", 'sign_up = true\ninvite_code = "x"'])
def test_where_sign_up_is_closed_only_an_invitation_makes_an_account(start, accounts):
    server = start(accounts)
    sign_in(server, "ada", 403)
    invitation = server.api.post("/brokers/default/invitations", role="viewer")["url"].split("#")[1]
    answer = sign_in(server, "ada", invitation=invitation)[1]
    assert (answer["broker"], answer["account"]["max_brokers"]) == ("default", 0)


def test_a_code_works_once_and_only_in_the_browser_that_asked_for_it(start):
    server = start()
    intruder, victim = Browser(server), Browser(server)
    answer = visit_provider(intruder.post("/sso")["url"], "eve")
    Browser(server).call("POST", "/sso/finish", answer, status=403)
    own_state = dict(parse_qsl(urlsplit(victim.post("/sso")["url"]).query))["state"]
    victim.call("POST", "/sso/finish", answer, status=403)
    assert (
        "invalid_grant"
        in victim.call("POST", "/sso/finish", answer | {"state": own_state}, status=502)["detail"]
    )

    answer = visit_provider(intruder.post("/sso")["url"], "eve")
    again = Browser(server, cookie=intruder.cookie)
    intruder.post("/sso/finish", **answer)
    again.call("POST", "/sso/finish", answer, status=502)


def test_a_wrong_secret_or_a_provider_that_is_down_is_named_and_passwords_go_on(start):
    server = start(more='name = "Example ID"', secret="wrong")
    assert "invalid_client" in sign_in(server, "ada", 502)[1]["detail"]
    server.provider.kill()
    assert (
        "Example ID has failed: cannot connect" in Browser(server).call("POST", "/sso", status=502)["detail"]
    )
    Browser(server).sign_up("ada")
