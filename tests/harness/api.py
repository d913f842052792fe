"""The HTTP API of a server that a test has started."""

import http.client
import json
from urllib.parse import quote, urlencode


def part(text):
    return quote(text, safe="")


class Api:
    def __init__(self, port, token):
        self.port, self.token = port, token

    def request(self, method, path, body=None, headers=None, source="127.0.0.1"):
        """The status, the headers, and the body, which is parsed if it is JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, 30, (source, 0))
        headers = {"Authorization": f"Bearer {self.token}"} if headers is None else headers
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        answer = connection.getresponse()
        data = answer.read()
        connection.close()
        is_json = "json" in answer.headers.get("content-type", "")
        return answer.status, answer.headers, json.loads(data) if is_json else data

    def call(self, method, path, body=None, *, status=None, **query):
        found, _, answer = self.request(method, f"/api/v1{path}?{urlencode(query)}", body)
        assert found == status if status else found < 300, (found, answer)
        return answer

    def get(self, path, **more):
        return self.call("GET", path, **more)

    def post(self, path, **body):
        return self.call("POST", path, body)

    def patch(self, path, **body):
        return self.call("PATCH", path, body)

    def delete(self, path, **more):
        return self.call("DELETE", path, **more)

    def pages(self, path, **query):
        page = self.get(path, **query)
        return [
            page["items"],
            *(self.pages(path, **{**query, "cursor": page["next"]}) if page["next"] else []),
        ]

    def client(self, client_id, broker="default"):
        return self.get(f"/brokers/{broker}/clients/{part(client_id)}")

    def credential(self, broker="default", **body):
        """Makes one, and returns what a client logs in with."""
        made = self.call("POST", f"/brokers/{broker}/credentials", body, status=201)
        return {"username": made["username"], "password": made.get("password", body.get("password"))}

    def broker(self, name, plan="unlimited"):
        """Makes one with a credential, and returns what a client logs in with."""
        made = self.call("POST", "/brokers", {"name": name, "plan": plan}, status=201)
        assert (made["name"], made["plan"]) == (name, plan)
        return self.credential(name)


def rules(*texts):
    return [dict(zip(["effect", "action", "filter"], text.split(), strict=True)) for text in texts]
