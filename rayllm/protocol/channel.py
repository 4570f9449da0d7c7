"""A blocking, typed connection between two of the service's processes."""

import contextlib
import secrets
import socket
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic, sleep
from typing import Any, Generic, TypeVar

from rayllm.protocol.codec import MessageDecoder, encode
from rayllm.protocol.handshake import CONNECT_TIMEOUT_S, Handshake

In = TypeVar("In")
Out = TypeVar("Out")

SECRET_BYTES = 32


@dataclass(frozen=True, slots=True)
class Address:
    """A listener. It reads nothing from a peer whose first bytes are not the secret, which travels only through Ray."""

    host: str
    port: int
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(SECRET_BYTES), repr=False)


def listen(host: str, port: int = 0) -> tuple[socket.socket, Address]:
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; asyncio would not set it
    return listener, Address(host, listener.getsockname()[1])


class Listener:
    """Serves each connection in a thread of its own."""

    def __init__(self, host: str, serve: Callable[[socket.socket], None], name: str) -> None:
        self._socket, self.address = listen(host)
        self._closed = False
        threading.Thread(target=self._accept, args=(serve, name), name=name, daemon=True).start()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # which wakes the thread
        self._socket.close()

    def _accept(self, serve: Callable[[socket.socket], None], name: str) -> None:
        while not self._closed:
            try:
                threading.Thread(target=serve, args=(self._socket.accept()[0],), name=name, daemon=True).start()
            except (OSError, RuntimeError):  # closed, or out of descriptors or threads
                sleep(0.1)


class Channel(Generic[In, Out]):
    """Raises OSError (ConnectionError when the peer has gone) from any call that touches the socket.

    Any thread may send.
    """

    def __init__(self, connection: socket.socket, incoming: Any, secret: bytes = b"") -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.handshake = Handshake(secret, monotonic())
        self._decoder: MessageDecoder[In] = MessageDecoder(incoming)
        self._inbox: deque[In] = deque()
        self._sending = threading.Lock()

    @classmethod
    def connect(cls, address: Address, incoming: Any) -> "Channel[In, Out]":
        connection = socket.create_connection((address.host, address.port), CONNECT_TIMEOUT_S)
        connection.sendall(address.secret)
        connection.settimeout(None)
        return cls(connection, incoming)

    def send(self, message: Out) -> None:
        data = encode(message)
        with self._sending:
            self.socket.sendall(data)

    def receive(self) -> In:
        while not self._inbox:
            self._inbox.extend(self.read())
        return self._inbox.popleft()

    def read(self) -> list[In]:
        """One read of the socket, for callers that wait with `select`. Do not mix it with `receive`."""
        data = self.socket.recv(1 << 16)
        if not data:
            raise ConnectionError("the peer closed the channel")
        return list(self._decoder.feed(self.handshake.feed(data)))

    def close(self) -> None:
        self.socket.close()
