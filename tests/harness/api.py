"""The HTTP API of a server that a test has started."""

import http.client
import json
from urllib.parse import quote, urlencode


def quote_segment(text):
    return quote(text, safe="")


class Api:
    def __init__(self, port, token):
        self.port = port
        self.token = token

    def request(self, method, path, body=None, headers=None, source="127.0.0.1"):
        """The status, the headers, and the body, which is parsed if it is JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, 30, (source, 0))
        headers = {"Authorization": f"Bearer {self.token}"} if headers is None else headers
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        response = connection.getresponse()
        data = response.read()
        connection.close()
        is_json = "json" in response.headers.get("content-type", "")
        return response.status, response.headers, json.loads(data) if is_json else data

    def call(self, method, path, body=None, *, status=None, **query):
        found, _, response = self.request(method, f"/api/v1{path}?{urlencode(query)}", body)
        assert found == status if status else found < 300, (found, response)
        return response

    def get(self, path, **kwargs):
        return self.call("GET", path, **kwargs)

    def post(self, path, **body):
        return self.call("POST", path, body)

    def put(self, path, **body):
        return self.call("PUT", path, body)

    def patch(self, path, **body):
        return self.call("PATCH", path, body)

    def delete(self, path, **kwargs):
        return self.call("DELETE", path, **kwargs)

    def pages(self, path, **query):
        page = self.get(path, **query)
        if not page["next"]:
            return [page["items"]]
        return [page["items"], *self.pages(path, **{**query, "cursor": page["next"]})]

    def client(self, client_id, broker="default"):
        return self.get(f"/brokers/{broker}/clients/{quote_segment(client_id)}")

    def credential(self, broker="default", **body):
        """Creates a credential, and returns its username and password."""
        created = self.call("POST", f"/brokers/{broker}/credentials", body, status=201)
        return {"username": created["username"], "password": created.get("password", body.get("password"))}

    def broker(self, name, plan="unlimited"):
        """Creates a broker with a credential, and returns the username and password."""
        created = self.call("POST", "/brokers", {"name": name, "plan": plan}, status=201)
        assert (created["name"], created["plan"]) == (name, plan)
        return self.credential(name)


def rules(*texts):
    return [dict(zip(["effect", "action", "filter"], text.split(), strict=True)) for text in texts]
