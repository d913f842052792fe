"""A TCP forwarder whose connections a test can cut, to make a network outage."""

import contextlib
import select
import socket
import threading


class Forwarder:
    def __init__(self, target_port):
        self._target_port = target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._clients = []
        self._is_cut = False
        # Given bytes from a client, it may return an answer, with which that connection then ends.
        self.refuse = lambda _data: None
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Ends every connection, and closes new ones at once until `restore`."""
        with self._lock:
            self._is_cut = True
            for client in self._clients:
                with contextlib.suppress(OSError):
                    client.shutdown(socket.SHUT_RDWR)

    def restore(self):
        with self._lock:
            self._is_cut = False

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                with self._lock:
                    if self._is_cut:
                        client.close()
                        continue
                    self._clients.append(client)
                threading.Thread(target=self._forward, args=(client,), daemon=True).start()

    def _forward(self, client):
        address = ("127.0.0.1", self._target_port)
        with client, contextlib.suppress(OSError), socket.create_connection(address) as target:
            while True:
                for source in select.select([client, target], [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    if source is client and (answer := self.refuse(data)):
                        return client.sendall(answer)
                    (target if source is client else client).sendall(data)
