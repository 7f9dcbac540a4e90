"""A TCP relay on loopback that simulates the network between two machines."""

import contextlib
import socket
import threading


class Relay:
    """Passes connections to `target`: the path of a Unix socket, or a port on loopback.

    Its own kernel goes on acknowledging, so keepalives never reveal a partition here, as behind any TCP proxy.
    """

    def __init__(self, target):
        self._target = target
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        self._changed = threading.Condition()
        self._state = "passing"
        self._sockets = set()
        self._forgotten = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def partition(self):
        """Nothing passes, not even a close, on old and new connections alike. Neither side gets an error."""
        self._become("silent")

    def refuse(self):
        """Ends every connection, and each new one at once."""
        self._become("refusing")

    def heal(self):
        """What was held up arrives late, as TCP would have it."""
        self._become("passing")

    def forget(self):
        """The connections open now stay silent for good, as when a NAT drops them. New ones are not affected."""
        with self._changed:
            self._forgotten |= self._sockets

    def close(self):
        self._become("closed")
        _hang_up(self._listener)
        self._listener.close()

    def _become(self, state):
        with self._changed:
            self._state = state
            if state in ("refusing", "closed"):
                _hang_up(*self._sockets)
                self._forgotten.clear()
            self._changed.notify_all()

    def _passes(self, client):
        with self._changed:
            self._changed.wait_for(lambda: self._state != "silent" and client not in self._forgotten)
            return self._state == "passing"

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        is_port = isinstance(self._target, int)
        with client, socket.socket(socket.AF_INET if is_port else socket.AF_UNIX) as server:
            with self._changed:
                self._sockets.add(client)
            with contextlib.suppress(OSError):
                if self._passes(client):
                    server.connect(("127.0.0.1", self._target) if is_port else str(self._target))
                    for end in (client, server) if is_port else (client,):
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    answers = threading.Thread(target=self._pump, args=[client, server, client], daemon=True)
                    answers.start()
                    self._pump(client, client, server)
                    answers.join()
            with self._changed:
                self._sockets.discard(client)

    def _pump(self, client, source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(256 * 1024)) and self._passes(client):
                sink.sendall(data)
        self._passes(client)
        _hang_up(source, sink)


def _hang_up(*sockets):
    for end in sockets:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
