"""Carries a plain MQTT client's bytes to a WebSocket listener, in frames cut wherever reads end."""

import contextlib
import select
import socket
import threading

import websocket

from .raw import open_websocket


class Tunnel:
    def __init__(self, server, scheme):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=(server, scheme), daemon=True).start()

    def _accept(self, server, scheme):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                threading.Thread(
                    target=_relay, args=(client, open_websocket(server, scheme)), daemon=True
                ).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def _relay(client, ws):
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with client, contextlib.closing(ws), contextlib.suppress(OSError, websocket.WebSocketException):
        while True:
            is_buffered = hasattr(ws.sock, "pending") and ws.sock.pending()
            ready = [ws.sock] if is_buffered else select.select([client, ws.sock], [], [])[0]
            if ws.sock in ready:
                data = ws.recv()
                send = client.sendall
            else:
                data = client.recv(100)
                send = ws.send_binary
            if not data:
                return
            send(data)
