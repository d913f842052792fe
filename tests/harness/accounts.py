"""The HTTP API as a signed-in browser calls it."""

from .api import Api

SIGN_UP = "[accounts]\nsign_up = true\n"
PASSWORD = "correct horse battery"


class Browser(Api):
    """An API client that authenticates with the last cookie that the server set."""

    def __init__(self, server, source="127.0.0.1", cookie=None):
        super().__init__(server.ports["http"], None)
        self.source = source
        self.cookie = cookie

    def request(self, method, path, body=None, headers=None):
        own = {"X-WeirMQ-Portal": "1", **({"Cookie": self.cookie} if self.cookie else {})}
        response = super().request(method, path, body, own if headers is None else headers, self.source)
        self.cookie = response[1].get("set-cookie", self.cookie or "").split(";")[0]
        return response

    def sign_up(self, name):
        self.post("/sign-up", name=name, password=PASSWORD)
        return self

    def sign_in(self, name, password=PASSWORD, status=200):
        self.call("POST", "/sign-in", {"name": name, "password": password}, status=status)
        return self

    def follow(self, link, status=200):
        self.call("POST", "/sign-in", {"link": link.split("#")[1].split()[0]}, status=status)
        return self

    def with_token(self, **body):
        return Api(self.port, self.post("/account/tokens", name="a test", **body)["token"])
