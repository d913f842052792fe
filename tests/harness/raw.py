"""MQTT 5 byte by byte, for what a real client would not send or would not show."""

import socket
import ssl

import websocket

from .server import TIMEOUT_SECONDS

CONNACK = 2
PUBLISH = 3
PUBACK = 4
PUBREC = 5
PUBREL = 6
PUBCOMP = 7
SUBACK = 9
PINGRESP = 13
DISCONNECT = 14
AUTH = 15
PING = b"\xc0\0"


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(text):
    data = text.encode() if isinstance(text, str) else text
    return len(data).to_bytes(2, "big") + data


def packet(first, *parts):
    body = b"".join(parts)
    return bytes([first]) + varint(len(body)) + body


def connect(
    client_id="",
    *,
    persistent=False,
    username=None,
    password=None,
    keep_alive=0,
    will=None,
    receive_maximum=None,
    properties=b"",
    version=5,
):
    login = [(flag, text) for flag, text in [(0x80, username), (0x40, password)] if text is not None]
    flags = (0 if persistent else 2) | sum(flag for flag, _ in login) | (0x0C if will else 0)
    properties += b"\x11\0\0\x0e\x10" if persistent else b""
    properties += b"\x21" + receive_maximum.to_bytes(2, "big") if receive_maximum else b""
    head = field("MQTT") + bytes([version, flags]) + keep_alive.to_bytes(2, "big")
    head += varint(len(properties)) + properties if version == 5 else b""
    will_fields = b"\0" * (version == 5) + field(will) + field("gone") if will else b""
    return packet(0x10, head, field(client_id), will_fields, *(field(text) for _, text in login))


def publish(topic, payload, qos=0, packet_id=1, *, properties=b"", retain=False):
    number = packet_id.to_bytes(2, "big") if qos else b""
    return packet(
        0x30 | qos << 1 | retain, field(topic), number, varint(len(properties)), properties, payload
    )


def ack(kind, packet_id):
    return packet(kind << 4 | (2 if kind == PUBREL else 0), packet_id.to_bytes(2, "big"))


def open_socket(server, scheme, host="127.0.0.1", *, source=None, preamble=b"", pair=None, server_name=None):
    """A TCP or TLS socket to a listener. `source` is the loopback address to bind, `preamble` is sent
    first, and `pair` is a client certificate and its key."""
    sock = socket.create_connection((host, server.ports[scheme]), TIMEOUT_SECONDS, source and (source, 0))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.sendall(preamble)
    if scheme in ("mqtts", "wss"):
        context = ssl.create_default_context(cafile=server.ca)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        if pair:
            context.load_cert_chain(*pair)
        sock = context.wrap_socket(sock, server_hostname=server_name or host)
    return sock


def open_websocket(server, scheme, subprotocols=("mqtt",), path="/mqtt", origin=None, **route):
    sock = open_socket(server, scheme, **route)
    url = server.url(scheme) + path
    return websocket.create_connection(
        url, TIMEOUT_SECONDS, socket=sock, subprotocols=list(subprotocols), origin=origin
    )


class Raw:
    def __init__(self, server, scheme="mqtt", host="127.0.0.1", **route):
        self.ws = open_websocket(server, scheme, **route) if scheme.startswith("ws") else None
        self.sock = self.ws.sock if self.ws else open_socket(server, scheme, host, **route)
        self._buffer = bytearray()

    def send(self, data):
        if self.ws:
            self.ws.send_binary(data)
        else:
            self.sock.sendall(data)
        return self

    def _take(self, count):
        while len(self._buffer) < count:
            if not (data := self.ws.recv() if self.ws else self.sock.recv(1 << 18)):
                raise EOFError
            self._buffer += data
        taken = bytes(self._buffer[:count])
        del self._buffer[:count]
        return taken

    def receive(self):
        """The next packet's first byte and body."""
        first = self._take(1)[0]
        length = 0
        shift = 0
        while (byte := self._take(1)[0]) >= 128:
            length = length | (byte & 127) << shift
            shift = shift + 7
        return first, self._take(length | byte << shift)

    def expect(self, kind):
        first, body = self.receive()
        assert first >> 4 == kind, (hex(first), body[:100])
        return body

    def connect(self, *args, **kwargs):
        connack = self.send(connect(*args, **kwargs)).expect(CONNACK)
        assert connack[1] == 0, connack
        self.session_present = bool(connack[0])
        return self

    def try_connect(self, *args, **kwargs):
        """Sends CONNECT, and returns the reason code of the CONNACK."""
        return self.send(connect(*args, **kwargs)).expect(CONNACK)[1]

    def publish_qos1(self, topic, payload=b"x", **kwargs):
        """Publishes at QoS 1, and returns the code of the PUBACK."""
        return (self.send(publish(topic, payload, 1, **kwargs)).expect(PUBACK) + b"\0")[2]

    def disconnect_code(self):
        """Waits for the server's DISCONNECT, and returns its reason code."""
        return self.expect(DISCONNECT)[0]

    def try_subscribe(self, name, options, version=5):
        """Subscribes, and returns the code of the SUBACK."""
        head = b"\0\1\0" if version == 5 else b"\0\1"
        return self.send(packet(0x82, head, field(name), bytes([options]))).expect(SUBACK)[-1]

    def subscribe(self, name, options=0, version=5):
        assert self.try_subscribe(name, options, version) == options & 3
        return self

    def message(self):
        """The packet id and payload of a PUBLISH with under 128 bytes of properties."""
        first, body = self.receive()
        assert first >> 4 == PUBLISH, (hex(first), body[:100])
        rest = body[2 + int.from_bytes(body[:2], "big") :]
        packet_id, rest = (int.from_bytes(rest[:2], "big"), rest[2:]) if first & 6 else (0, rest)
        return packet_id, rest[1 + rest[0] :]

    def ping(self):
        """Fails if any other packet arrives before the PINGRESP."""
        self.send(PING).expect(PINGRESP)

    def has_ended(self):
        try:
            self.receive()
        except EOFError:
            return True
        return False

    def close(self):
        self.sock.close()


def fill_memory(server):
    """Retains messages until one is refused. It is their topics that take the memory."""
    client = Raw(server).connect()
    assert any(client.publish_qos1(f"{n}/{'x' * 1000}", retain=True) == 0x97 for n in range(2000))
