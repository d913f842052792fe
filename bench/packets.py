"""The few MQTT 5 packets that the benchmarks send by themselves."""

import socket
from collections.abc import Iterable

PING = b"\xc0\0"


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(text: str) -> bytes:
    return len(text.encode()).to_bytes(2, "big") + text.encode()


def packet(first: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return bytes([first]) + varint(len(body)) + body


def connect(client_id: str, username: str = "", password: str = "", is_persistent: bool = False) -> bytes:
    """A CONNECT with Clean Start set. Without a username it is anonymous."""
    properties = b"\5\x11\0\0\x0e\x10" if is_persistent else b"\0"
    flags, login = (b"\xc2", [username, password]) if username else (b"\x02", [])
    return packet(0x10, field("MQTT"), b"\5", flags, b"\0\0", properties, *map(field, [client_id, *login]))


def publish(topic: str, payload: bytes, qos: int = 0, retain: bool = False, properties: bytes = b"") -> bytes:
    packet_id = b"\0\1" if qos else b""
    return packet(
        0x30 | qos << 1 | retain, field(topic), packet_id, varint(len(properties)), properties, payload
    )


def subscribe(filters: Iterable[str], qos: int = 0) -> bytes:
    return packet(0x82, b"\0\1\0", *(field(one) + bytes([qos]) for one in filters))


def unsubscribe(filters: Iterable[str]) -> bytes:
    return packet(0xA2, b"\0\1\0", *map(field, filters))


def receive(sock: socket.socket) -> bytes:
    """The body of the next packet."""
    length = 0
    shift = 0
    byte = sock.recv(2, socket.MSG_WAITALL)[1]
    while byte >= 128:
        length = length | (byte & 127) << shift
        shift = shift + 7
        byte = sock.recv(1)[0]
    length |= byte << shift
    return sock.recv(length, socket.MSG_WAITALL) if length else b""
